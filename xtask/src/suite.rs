//! The steps of `cargo xtask test`, in order.

use std::{fs, sync::mpsc};

use crate::{
    clouds,
    dist::{self, Request},
    earlier,
    host::{self, Host},
    kubelets,
    lanes::Lanes,
    lint, packages, shipped,
    steps::Steps,
    test, wine,
};

pub fn run(mut host: Host, steps: &mut Steps, full: bool, filters: &[&str]) {
    let lanes = Lanes::choose(filters);
    if lanes.run_alone() {
        let lanes = lanes.install(&host, steps);
        let variables = variables(&host, steps, &lanes, full);
        return lanes.run(&host, steps, full, &variables);
    }
    let (lints, windows) = (filters.is_empty(), wine::wanted(filters));
    // Installers use one core at most. They share one series, since apt does not wait its turn.
    let compile = |steps: &mut Steps| _ = steps.check("Linux build", || test::build(&host));
    let install = |steps: &mut Steps| {
        let shipping_tools = || packages::provide(&host, packages::FOR_SHIPPING);
        if shipped::wanted(filters) {
            steps.check("shipping tools", shipping_tools);
        } else if let Err(error) = shipping_tools() {
            eprintln!("warning: any test of the chart will fail: {error:#}");
        }
        if windows {
            steps.check("Wine and MinGW", || packages::provide(&host, packages::FOR_WINE));
        }
        if clouds::rig_wanted(filters) {
            steps.check("OpenStack servers", || clouds::install_rig(&host));
        }
        if kubelets::wanted(filters) {
            steps.check("kubelets", || kubelets::provide(&host));
        }
        if lints {
            lint::with_other_programs(&host, steps);
        }
        let lanes = lanes.install(&host, steps);
        (lanes, steps.check("Azure's client", || clouds::azure_python(&host)))
    };
    let lanes;
    (lanes, host.azure_python) = steps.together(compile, install);

    let mut variables = variables(&host, steps, &lanes, full);

    let built_windows = windows && steps.check("Windows build", || wine::build(&host)).is_some();
    let images = match (shipped::wanted(filters) || kubelets::wanted(filters), full) {
        (false, _) => None,
        (true, false) => steps.check("images", || shipped::pack_debug_builds(&host, built_windows)),
        (true, true) => {
            steps.check("cargo install", || shipped::install_and_run_demo(&host));
            steps.check("dist", || dist::run(&host, &mut Steps::default(), Request::usual()?))
        }
    };
    variables.extend(images.map(|folder| ("KUBELANE_DIST", folder)));

    // Tests often wait, so clippy gets the time that they leave. It would lock their build out.
    let (building, built) = mpsc::channel();
    let test = |steps: &mut Steps| {
        steps.check("tests", || test::run(&host, filters, &variables, building));
    };
    let host = &host;
    steps.together(test, move |steps| {
        if lints {
            let _ = built.recv();
            give_way(host);
            lint::with_cargo_alone(host, steps);
            lint::for_windows(host, steps);
        }
    });
    lanes.run(host, steps, full, &variables);
}

fn variables(host: &Host, steps: &mut Steps, lanes: &Lanes, full: bool) -> test::Variables {
    let mut variables = Vec::from_iter(lanes.old_nft(host));
    if full {
        variables.push((test::FULL, "1".into()));
        variables.extend(earlier::provide(host, steps));
    }
    variables
}

/// Gives this thread the lowest priority, and so the programs that it starts.
fn give_way(host: &Host) {
    let thread = fs::read_link("/proc/thread-self").unwrap_or_default();
    let mut renice = host.command("renice");
    renice.args(["19", "-p"]).args(thread.file_name());
    if let Err(error) = host::output(&mut renice) {
        eprintln!("warning: the lints will compete with the tests: {error:#}");
    }
}
