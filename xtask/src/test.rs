//! Runs the tests, and shows which of them skipped themselves.

use std::{
    io::{self, BufRead, BufReader},
    path::PathBuf,
    process::Command,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{
    host::{self, Host},
    wine,
};

pub fn build(host: &Host) -> Result<()> {
    host::run(host.cargo().args(TEST).arg("--no-run"))
}

/// What the tests are told through their environment.
pub type Variables = Vec<(&'static str, PathBuf)>;

/// `building` is dropped when the first test starts.
pub fn run(
    host: &Host,
    filters: &[&str],
    variables: &Variables,
    building: Sender<()>,
) -> Result<()> {
    let mut cargo = cargo(host);
    cargo.envs(variables.iter().cloned());
    grant_namespaces(host, &mut cargo)?;
    cargo.args(["--", "--show-output"]).args(filters);
    if wine::wanted(filters) {
        wine::point_at_build(host, &mut cargo)?;
    }
    follow(cargo, "", Some(building))
}

/// `cargo test`, with the features that [`build`] has used.
pub fn cargo(host: &Host) -> Command {
    let mut cargo = host.cargo();
    cargo.args(TEST).arg("--no-fail-fast");
    cargo
}

/// Runs `cargo`, and shows its output with `label` before each line.
pub fn follow(mut cargo: Command, label: &str, mut building: Option<Sender<()>>) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut child = cargo.stderr(writer.try_clone()?).stdout(writer).spawn()?;
    drop(cargo);
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(reader).split(b'\n').map_while(Result::ok).try_for_each(|l| sender.send(l))
    });

    let mut report = Report::default();
    loop {
        match lines.recv_timeout(Duration::from_secs(1)) {
            Ok(line) => {
                let line = String::from_utf8_lossy(&line);
                building.take_if(|_| line.starts_with("running "));
                if report.shows(&line) {
                    println!("{label}{line}");
                }
            }
            Err(RecvTimeoutError::Timeout) if child.try_wait()?.is_none() => {}
            // A process that a test left behind may keep the pipe open for ever.
            Err(_) => break,
        }
    }
    let status = child.wait()?;
    println!("{label}{} passed; {} notices of a skip", report.passed, report.skipped.len());
    report.skipped.iter().for_each(|notice| println!("{label}    {notice}"));
    ensure!(status.success(), "`cargo test` ended with {status}");
    ensure!(report.passed > 0, "no test matches the filters");
    Ok(())
}

/// Lets the programs that `cargo` runs create network namespaces, which takes being root somewhere.
pub fn grant_namespaces(host: &Host, cargo: &mut Command) -> Result<()> {
    if !host.is_root()? {
        host::output(host.command("unshare").args(["-Urn", "true"])).context(
            "tests need root or user namespaces (on Ubuntu: \
             sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0)",
        )?;
    }
    set_runner(cargo, &[host.root.join("xtask/scripts/run-test")])
}

/// Has `cargo` start each program through this command.
pub fn set_runner(cargo: &mut Command, runner: &[PathBuf]) -> Result<()> {
    let runner = serde_json::to_string(runner)?;
    cargo.arg("--config").arg(format!(r#"target.'cfg(target_os = "linux")'.runner = {runner}"#));
    Ok(())
}

/// Reads the test harness's output. What passing tests printed is searched, but not shown.
#[derive(Default)]
struct Report {
    among_successes: bool,
    passed: usize,
    skipped: Vec<String>,
}

impl Report {
    fn shows(&mut self, line: &str) -> bool {
        if line.contains("SKIPPED") {
            self.skipped.push(line.trim().into());
        }
        if let Some(result) = line.strip_prefix("test result: ") {
            self.passed += result.split(' ').nth(1).and_then(|n| n.parse().ok()).unwrap_or(0);
            self.among_successes = false;
        } else if line == "successes:" || line == "failures:" {
            self.among_successes = line == "successes:";
        }
        !self.among_successes
    }
}

/// Makes long sweeps run whole.
pub const FULL: &str = "KUBELANE_FULL";
const TEST: [&str; 3] = ["test", "--workspace", "--locked"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_and_failures_are_reported_and_chatter_is_not() {
        let output = "test a ... ok\nsuccesses:\nchatter\nSKIPPED: no data\nfailures:\nboom\n\
                      test result: FAILED. 3 passed; 1 failed";
        let mut report = Report::default();
        let shown: Vec<_> = output.lines().filter(|line| report.shows(line)).collect();
        assert_eq!(shown[..3], ["test a ... ok", "failures:", "boom"]);
        assert_eq!((report.passed, report.skipped), (3, vec!["SKIPPED: no data".to_owned()]));
    }
}
