//! Makes what is shipped: binaries, image archives, their licences and their checksums.

mod contents;
mod executable;
mod notices;
mod oci;
mod target;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

pub use self::target::Target;
use crate::{
    host::{self, Host},
    release,
    steps::Steps,
};

/// The command line of `dist`.
#[derive(Debug, PartialEq)]
pub enum Request<'a> {
    Build(Vec<Target>),
    Pack(Target, &'a Path),
}

impl<'a> Request<'a> {
    pub fn parse(arguments: &'a [String]) -> Result<Self> {
        let (mut targets, mut binaries) = (Vec::<Target>::new(), Vec::new());
        let mut words = arguments.iter().map(String::as_str);
        while let Some(word) = words.next() {
            let (flag, value) = word.split_once('=').unwrap_or((word, ""));
            ensure!(flag == "--target" || flag == "--binary", "dist has no option {flag}");
            let value = if word == flag { words.next().unwrap_or_default() } else { value };
            ensure!(!value.is_empty(), "{flag} needs a value");
            if flag == "--binary" {
                binaries.push(Path::new(value));
                continue;
            }
            let target = Target::named(value)?;
            let clash = targets.iter().any(|other| other.binary() == target.binary());
            ensure!(!clash, "two targets would both write {}", target.binary());
            targets.push(target);
        }
        Ok(match (&targets[..], &binaries[..]) {
            ([], []) => Self::usual()?,
            (_, []) => Self::Build(targets),
            ([target], [binary]) => Self::Pack(*target, binary),
            _ => bail!("give one --binary, and one --target that says what it was built for"),
        })
    }

    pub fn usual() -> Result<Self> {
        Ok(Self::Build(vec![Target::native()?, Target::WINDOWS]))
    }
}

/// Returns the folder that holds the results.
pub fn run(host: &Host, steps: &mut Steps, request: Request) -> Result<PathBuf> {
    let folder = host.target_folder()?.join("dist");
    let made = match request {
        Request::Pack(target, binary) => {
            steps.run(target.platform(), || pack(host, target, binary, &folder))?;
            vec![target]
        }
        Request::Build(targets) => {
            for &target in &targets {
                steps.run(target.platform(), || {
                    pack(host, target, &release::build(host, target)?, &folder)
                })?;
            }
            targets
        }
    };
    let mut earlier = BTreeSet::from(Target::ALL.map(Target::binary));
    made.iter().for_each(|target| _ = earlier.remove(&target.binary()));
    for name in earlier.iter().filter(|name| folder.join(name).is_file()) {
        eprintln!("note: {name} and its image are from an earlier run, and in SHA256SUMS too");
    }
    Ok(folder)
}

/// Writes the binary, its image and its licences to `folder`, beside those of other targets.
pub fn pack(host: &Host, target: Target, binary: &Path, folder: &Path) -> Result<()> {
    let program = fs::read(binary).with_context(|| format!("reading {}", binary.display()))?;
    executable::check(&program, target)
        .with_context(|| format!("cannot ship {} for {}", binary.display(), target.triple))?;
    let licence = fs::read(host.root.join(LICENCE)).context("reading LICENSE")?;
    let notices = notices::gather(host, target)?;
    let image = contents::image(target, &program, &licence, notices.as_bytes());

    fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
    replace(&folder.join(target.archive()), &image.archive()?)?;
    replace(&folder.join(target.binary()), &program)?;
    host::run(host.command("chmod").arg("755").arg(folder.join(target.binary())))?;
    replace(&folder.join(LICENCE), &licence)?;
    replace(&folder.join(target.notices()), notices.as_bytes())?;
    write_checksums(host, folder)?;
    for name in [target.binary(), target.archive()] {
        println!("{}", folder.join(name).display());
    }
    Ok(())
}

fn write_checksums(host: &Host, folder: &Path) -> Result<()> {
    let names = Target::ALL.map(|target| [target.binary(), target.archive(), target.notices()]);
    let names = names.into_iter().flatten().chain([LICENCE.into()]);
    let names: BTreeSet<_> = names.filter(|name| folder.join(name).is_file()).collect();
    let sums = host::output(host.command("sha256sum").args(names).current_dir(folder))?;
    replace(&folder.join("SHA256SUMS"), sums.as_bytes())
}

/// In one step, so that no half-written file gets a checksum, and a running binary is no obstacle.
fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = path.with_added_extension("part");
    fs::write(&draft, bytes)
        .and_then(|()| fs::rename(draft, path))
        .with_context(|| format!("writing {}", path.display()))
}

const LICENCE: &str = "LICENSE";

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn targets_repeat_and_a_binary_belongs_to_one() {
        let arm = Target::named("aarch64-unknown-linux-gnu").unwrap();
        let both = words("--target aarch64-unknown-linux-gnu --target=x86_64-pc-windows-gnu");
        assert_eq!(Request::parse(&both).unwrap(), Request::Build(vec![arm, Target::WINDOWS]));
        let one = words("--binary a=b --target aarch64-unknown-linux-gnu");
        assert_eq!(Request::parse(&one).unwrap(), Request::Pack(arm, Path::new("a=b")));
    }

    #[test]
    fn mistakes_are_named() {
        for (line, complaint) in [
            ("--targt x", "no option --targt"),
            ("--target", "needs a value"),
            ("--target arm64", "aarch64-unknown-linux-gnu"),
            ("--binary kubelane", "one --target"),
            ("--target x86_64-unknown-linux-gnu --target x86_64-unknown-linux-musl", "both write"),
        ] {
            let error = Request::parse(&words(line)).unwrap_err().to_string();
            assert!(error.contains(complaint), "{line}: {error}");
        }
    }
}
