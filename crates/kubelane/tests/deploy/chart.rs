//! Renders the chart, and reads what is in `deploy/`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use kubelane_testbed::{Value, arm::Resource, find_program};

pub fn deploy(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy").join(name)
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    assert!(!files.is_empty(), "{} is empty", folder.display());
    files
}

pub fn template(flags: &[&str]) -> Output {
    let mut helm = Command::new(find_program("helm"));
    helm.args(["template", "kubelane", "--namespace=kube-system"]).arg(deploy("chart"));
    helm.args(flags).output().unwrap()
}

/// The objects of each plain manifest, and of the chart with each file of values in `ci/`.
pub fn variants() -> Vec<(PathBuf, Vec<Value>)> {
    let plain = files_in(&deploy("manifests")).into_iter().map(|file| {
        let text = fs::read_to_string(&file).unwrap();
        (file, text)
    });
    let rendered = files_in(&deploy("chart/ci")).into_iter().map(|file| {
        let text = success(template(&["--values", file.to_str().unwrap()]));
        (file, text)
    });
    let read = |(file, text): (_, String)| (file, serde_saphyr::from_multiple(&text).unwrap());
    plain.chain(rendered).map(read).collect()
}

/// What a program printed, if it succeeded.
#[track_caller]
pub fn success(Output { status, stdout, stderr }: Output) -> String {
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{status}: {stdout}{stderr}");
    stdout
}

pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    pod["initContainers"].items().iter().chain(pod["containers"].items())
}

/// The number of a container's port, given by name or number.
#[track_caller]
pub fn port(container: &Value, which: &Value) -> u16 {
    let named = container["ports"].items().iter().find(|port| port["name"] == *which);
    let number = named.map_or(which, |port| &port["containerPort"]).as_u64();
    number.unwrap_or_else(|| panic!("there is no port {which} in {container}")).try_into().unwrap()
}

/// The objects that the chart renders with these flags.
#[track_caller]
pub fn objects(flags: &[&str]) -> Vec<Value> {
    serde_saphyr::from_multiple(&success(template(flags))).unwrap()
}
