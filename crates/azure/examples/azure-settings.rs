//! Prints an `azure.json` as Kubelane reads it, with secrets masked. Calls no cloud.

use std::{env, process::ExitCode};

use kubelane_azure::settings::Config;
use kubelane_controller::CloudConfig;

fn main() -> ExitCode {
    let Some(path) = env::args_os().nth(1) else {
        eprintln!("usage: azure-settings AZURE_JSON");
        return ExitCode::from(2);
    };
    match Config::load(&CloudConfig::File(path.into())) {
        Ok(Config { connection, settings, warnings }) => {
            warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
            println!("{connection:#?}\n{settings:#?}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
