//! `cargo xtask test --quick`: the tests that need no server, and nothing installed.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{
    binaries::{self, Built, TestBinary},
    host::{self, Host},
    skips,
    steps::Steps,
    test,
};

/// Runs the test binaries side by side. Cargo would run them in turn, and some mostly wait.
pub fn run(host: &Host, steps: &mut Steps, filters: &[&str]) -> Result<()> {
    let runner = test::namespace_runner(host)?;
    let mut wanted = binaries::all(host)?;
    wanted.retain(|binary| !is_left_out_whole(binary));
    let mut built = steps.run("Linux build", || binaries::build(host, &wanted))?;
    built.sort_by_key(|built| !LONGEST.iter().any(|start| built.binary.source.starts_with(start)));

    let mut runs = Vec::new();
    for built in built {
        let mut tests = built.tests(host, filters)?;
        tests.retain(|test| includes(&built.binary, test));
        if !tests.is_empty() {
            runs.push((built, tests));
        }
    }
    ensure!(!runs.is_empty(), "no quick test matches the filters");
    steps.side_by_side(2 * host::cores(), runs, |steps, (built, tests)| {
        let source = &built.binary.source;
        let name = source.strip_prefix("crates").unwrap_or(source).display().to_string();
        steps.check(&name, || {
            let command = command(host, &runner, &built, &tests);
            skips::check(&test::follow(command, &format!("[{name}] "), None)?)
        });
    });
    Ok(())
}

/// Whether a quick run takes this test.
pub fn includes(binary: &TestBinary, test: &str) -> bool {
    let mut names = left_out_of(binary).flatten();
    !is_left_out_whole(binary) && !names.any(|name| test.contains(name))
}

fn is_left_out_whole(binary: &TestBinary) -> bool {
    left_out_of(binary).any(<[_]>::is_empty)
}

fn left_out_of(binary: &TestBinary) -> impl Iterator<Item = &'static [&'static str]> {
    let entries = LEFT_OUT.iter().filter(|(path, _)| binary.source.starts_with(path));
    entries.map(|(_, names)| *names)
}

fn command(host: &Host, runner: &Path, built: &Built, tests: &[String]) -> Command {
    let mut command = host.command(runner);
    command.arg(&built.executable).args(["--quiet", "--show-output", "--exact"]).args(tests);
    command.arg(format!("--test-threads={}", 2 * host::cores()));
    command.current_dir(&built.folder).env("CARGO_MANIFEST_DIR", &built.folder);
    // The testbed then fails any test that looks for an installed program.
    command.env("KUBELANE_QUICK", "1").env_remove(test::FULL);
    command
}

/// The tests that need a server or an installed program: a path, and parts of their names, or none
/// for all that is there. Any other test is quick, a new one included.
const LEFT_OUT: &[(&str, &[&str])] = &[
    ("crates/controller/tests/cluster", &[]),
    ("crates/kubelane/tests/azure", &[]),
    ("crates/kubelane/tests/cli.rs", &["it_runs_from_a_file", "without_an_api_server"]),
    ("crates/kubelane/tests/controller", &[]),
    ("crates/kubelane/tests/demo.rs", &["_terminal_"]),
    ("crates/kubelane/tests/deploy", &[]),
    ("crates/kubelane/tests/explain", &["cloud::", "node::", "server::"]),
    ("crates/kubelane/tests/explain", &["_terminal_", "bash_", "kubectl_takes"]),
    (
        "crates/kubelane/tests/explain",
        &["check_of_the_kernel", "the_kernel_sends", "no_memory_beyond"],
    ),
    ("crates/kubelane/tests/image", &[]),
    ("crates/kubelane/tests/ipvs", &[]),
    ("crates/kubelane/tests/kubelets", &[]),
    ("crates/kubelane/tests/live", &[]),
    ("crates/kubelane/tests/manual", &["metrics::each_metric_of_the_controller"]),
    ("crates/kubelane/tests/old_nft.rs", &[]),
    ("crates/kubelane/tests/openstack", &[]),
    ("crates/kubelane/tests/packets", &[]),
    ("crates/hns/tests/wine.rs", &[]),
    ("crates/nftables/src", &["convert::tests", "diverted::tests"]),
    ("crates/nftables/tests", &[]),
    ("crates/proxy/src", &["upstream::", "promtool"]),
    ("crates/source/tests", &["api_server::", "restores::"]),
    (
        "crates/testbed/src/bin/bench",
        &["a_real_proxy", "kube_proxy_lists", "side_by_side_needs", "a_dead_backend_hangs"],
    ),
    ("crates/testbed/tests/arm", &["sdk::"]),
    ("crates/testbed/tests/testbed.rs", &[]),
    ("crates/testbed/tests/wine", &[]),
    ("xtask", &["a_windows_program"]),
];
/// These start first, so that the run does not end by waiting for one of them.
const LONGEST: [&str; 4] = [
    "crates/kubelane/tests/demo.rs",
    "crates/source/tests",
    "crates/azure/src",
    "crates/openstack/src",
];
