//! Builds the last release's binary, for the tests that upgrade from it.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    host::{self, Host},
    packages,
    steps::Steps,
};

/// The variable that tells the tests where the binary is. The user's own value wins.
pub fn provide(host: &Host, steps: &mut Steps) -> Option<(&'static str, PathBuf)> {
    let binary = host.cache.join("releases").join(COMMIT).join("kubelane");
    if env::var_os(VARIABLE).is_some() {
        return None;
    }
    if !binary.exists() {
        let has_commit = packages::provide(host, &[packages::GIT])
            .and_then(|()| host::output(host.command("git").args(["cat-file", "-e", COMMIT])));
        if let Err(why) = has_commit.context("the checkout lacks that release's commit") {
            steps.skip(STEP, &why);
            return None;
        }
        steps.check(STEP, || build(host, &binary))?;
    }
    Some((VARIABLE, binary))
}

/// Leaves its binaries in the target folder, until the next build there puts today's back.
fn build(host: &Host, binary: &Path) -> Result<()> {
    let (source, archive) = (binary.with_file_name("source"), binary.with_file_name("source.tar"));
    fs::create_dir_all(&source)?;
    host::run(host.command("git").args(["archive", COMMIT, "--output"]).arg(&archive))?;
    // With the commit's own times, Cargo could take what it built of another release for fresh.
    host::run(host.command("tar").args(["--touch", "-xf"]).arg(&archive).arg("-C").arg(&source))?;

    // In the same target folder, and with the tests' features, it reuses the libraries.
    let (mut cargo, target) = (host.cargo(), host.target_folder()?);
    cargo.args(["build", "--workspace", "--locked", "--bin", "kubelane", "--test", "testbed"]);
    cargo.arg("--manifest-path").arg(source.join("Cargo.toml")).arg("--target-dir").arg(&target);
    // Both trees' crates have the same names, and may have the same versions, so the profile keeps them apart.
    host::run(cargo.args(["--config", "profile.dev.debug=false"]))?;

    let draft = binary.with_extension(std::process::id().to_string());
    fs::copy(target.join("debug/kubelane"), &draft)?;
    fs::rename(draft, binary)?;
    fs::remove_file(archive)?;
    Ok(fs::remove_dir_all(source)?)
}

const COMMIT: &str = "e7e5ab8fd6c340a59de3fd35f5339b6f7a06ac9b";
pub const VARIABLE: &str = "KUBELANE_EARLIER";
const STEP: &str = "last release";
