//! Prints a `cloud.conf` as Kubelane reads it, with secrets masked. Calls no cloud.

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
};

use kubelane_controller::CloudConfig;
use kubelane_openstack::settings::Config;

fn main() -> ExitCode {
    let Some(path) = env::args_os().nth(1) else {
        eprintln!("usage: openstack-settings CLOUD_CONF");
        return ExitCode::from(2);
    };
    match Config::load(&CloudConfig::File(path.into())) {
        Ok(Config { connection, load_balancer, warnings }) => {
            warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
            let printed = writeln!(io::stdout(), "{connection:#?}\n{load_balancer:#?}");
            printed.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
