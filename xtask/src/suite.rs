//! The steps of `cargo xtask test`, in order.

use crate::{
    clouds,
    dist::{self, Request},
    host::Host,
    lint, packages, shipped,
    steps::Steps,
    test, wine,
};

pub fn run(mut host: Host, steps: &mut Steps, full: bool, filters: &[&str]) {
    let (lints, windows) = (filters.is_empty(), wine::wanted(filters));
    // Installers use one core at most. They share one series, since apt does not wait its turn.
    let compile = |steps: &mut Steps| {
        if lints {
            lint::with_cargo_alone(&host, steps);
        }
        steps.check("Linux build", || test::build(&host));
    };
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
        if lints {
            lint::with_other_programs(&host, steps);
        }
        steps.check("Azure's client", || clouds::azure_python(&host))
    };
    host.azure_python = steps.together(compile, install);

    if lints {
        lint::for_windows(&host, steps);
    }
    let built_windows = windows && steps.check("Windows build", || wine::build(&host)).is_some();
    let images = match (shipped::wanted(filters), full) {
        (false, _) => None,
        (true, false) => steps.check("images", || shipped::pack_debug_builds(&host, built_windows)),
        (true, true) => {
            steps.check("cargo install", || shipped::install_and_run_demo(&host));
            steps.check("dist", || dist::run(&host, &mut Steps::default(), Request::usual()?))
        }
    };
    steps.check("tests", || test::run(&host, full, filters, images));
}
