//! Builds what the testbed runs under Wine.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    host::{self, Host},
    packages,
    steps::Steps,
    test, windows,
};

/// Whether a run of the tests with these filters is meant to include those under Wine.
pub fn wanted(filters: &[&str]) -> bool {
    filters.is_empty() || filters.iter().any(|filter| filter.contains("wine"))
}

/// Installs Wine, and builds the Windows binary and the stand-in DLL.
pub fn build(host: &Host) -> Result<()> {
    packages::provide(host, packages::FOR_WINE)?;
    let mut cargo = host.cargo();
    cargo.args(["build", "--locked", "-p", "kubelane", "-p", "kubelane-hns-relay"]);
    windows::aim(host, &mut cargo)?;
    host::run(&mut cargo)
}

/// Tells the testbed where that build is.
pub fn point_at_build(host: &Host, command: &mut Command) -> Result<()> {
    command.env("KUBELANE_WINDOWS_BUILD", folder(host)?);
    Ok(())
}

pub fn folder(host: &Host) -> Result<PathBuf> {
    Ok(host.target_folder()?.join(windows::TARGET).join("debug"))
}

pub fn replay(host: &Host, steps: &mut Steps, files: [&str; 2]) -> Result<()> {
    // Cargo runs in the repository, which need not be where the user is.
    let find = |file| Path::new(file).canonicalize().with_context(|| format!("finding {file}"));
    let files = [find(files[0])?, find(files[1])?];
    steps.run("Windows build", || build(host))?;
    steps.run("replay", || {
        let mut cargo = host.cargo();
        cargo.args(["run", "--locked", "-p", "kubelane-testbed", "--bin", "hns-replay"]);
        test::grant_namespaces(host, &mut cargo)?;
        point_at_build(host, &mut cargo)?;
        host::run(cargo.arg("--").args(files))
    })
}
