//! Finds the files under test, and unpacks the images.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use kubelane_testbed::{Value, find_program, say_skipped, scratch_dir};
use tempfile::TempDir;

pub struct Dist(pub PathBuf);

impl Dist {
    pub fn find() -> Option<Self> {
        let folder = env::var_os("KUBELANE_DIST");
        if folder.is_none() {
            say_skipped("KUBELANE_DIST is not set; run `cargo xtask test image`");
        }
        Some(Self(fs::canonicalize(folder?).expect("KUBELANE_DIST names a folder")))
    }

    pub fn linux_binary(&self) -> PathBuf {
        self.0.join(format!("kubelane-linux-{ARCHITECTURE}"))
    }

    pub fn linux_archive(&self) -> PathBuf {
        self.linux_binary().with_extension("oci.tar")
    }

    pub fn linux_image(&self) -> Image {
        Image::unpack(&self.linux_archive())
    }
}

pub struct Image {
    /// The whole configuration document.
    pub config: Value,
    folder: TempDir,
}

impl Image {
    /// Both programs check the digests as they go.
    pub fn unpack(archive: &Path) -> Self {
        let folder = scratch_dir();
        let source = format!("oci-archive:{}", archive.display());
        skopeo(folder.path(), &["copy", &source, "oci:layout:image"]);
        let config = skopeo(folder.path(), &["inspect", "--config", "--raw", "oci:layout:image"]);
        let unpack = ["raw", "unpack", "--rootless", "--image=layout:image", "root"];
        run(folder.path(), "umoci", &unpack);
        Self { config: serde_json::from_str(&config).unwrap(), folder }
    }

    pub fn root(&self) -> PathBuf {
        self.folder.path().join("root")
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> Vec<u8> {
        fs::read(self.root().join(path)).expect(path)
    }
}

pub fn skopeo(folder: &Path, arguments: &[&str]) -> String {
    // The policy is about signatures, and a machine need not have one.
    run(folder, "skopeo", &[&["--insecure-policy", "--tmpdir=."], arguments].concat())
}

/// Runs a program that must succeed, and returns what it printed.
pub fn run(folder: &Path, program: &str, arguments: &[&str]) -> String {
    let output = Command::new(find_program(program)).args(arguments).current_dir(folder).output();
    let output = output.unwrap();
    let [shown, errors] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    assert!(output.status.success(), "{program} {arguments:?}: {shown}{errors}");
    shown
}

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
