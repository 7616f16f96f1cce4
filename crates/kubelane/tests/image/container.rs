//! Starts a pod's container on a node, as the kubelet and a runtime would, with bubblewrap.
//!
//! There is no seccomp filter, AppArmor profile or cgroup. `/sys` is always read-only, and so is
//! all of `/proc/sys` but for a privileged container's network settings.

use std::{
    fs,
    path::{Path, PathBuf},
};

use kubelane_testbed::{Cluster, Program, Proxy, Value, find_program, json, scratch_dir};
use rustix::process::Pid;
use tempfile::TempDir;

use crate::dist::Image;

pub struct Container {
    /// Its process is bubblewrap, which ends as the container does.
    pub proxy: Proxy,
    _volumes: TempDir,
}

impl Container {
    /// `etc` has the files that the kubelet puts in `/etc`.
    pub fn start(
        cluster: &Cluster,
        image: &Image,
        pod: &Value,
        config_map: &Value,
        etc: &[(&str, &str)],
    ) -> Self {
        assert!(pod["hostNetwork"] == true && pod["initContainers"].is_null(), "{pod}");
        let (container, volumes) = (&pod["containers"][0], scratch_dir());
        let mut words = Words::default();
        words.add(["--die-with-parent", "--unshare-pid", "--as-pid-1", "--unshare-ipc"]);
        words.add(["--bind", &text_of(&image.root()), "/"]);
        words.add(["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]);
        words.add(["--ro-bind", "/proc/sys", "/proc/sys"]);
        for (name, text) in etc {
            fs::write(volumes.path().join(name), text).unwrap();
            words.mount(&volumes.path().join(name), &format!("/etc/{name}"), false);
        }
        words.mount(&account(cluster, pod, volumes.path()), ACCOUNT, true);
        for mount in list(&container["volumeMounts"]) {
            let volume = list(&pod["volumes"]).find(|volume| volume["name"] == mount["name"]);
            let source = fill(volume.unwrap(), config_map, volumes.path());
            words.mount(&source, text(&mount["mountPath"]), mount["readOnly"] == true);
        }
        words.confine(&container["securityContext"]);

        words.add(["--clearenv"]);
        for (name, value) in
            list(&image.config["config"]["Env"]).flat_map(|v| text(v).split_once('='))
        {
            words.add(["--setenv", name, value]);
        }
        for word in list(&container["command"]).chain(list(&container["args"])) {
            words.add([&*text(word).replace("$(NODE_NAME)", &cluster.node1.name)]);
        }

        // The shell swallows the flags that the testbed adds after these.
        let mut launch = cluster.proxy(&cluster.node1, Program::Bare("/bin/sh".into()));
        for flag in ["--kubeconfig", "--hostname-override", "--cluster-cidr", "--proxy-mode"] {
            launch = launch.without(flag);
        }
        let script = format!("exec '{}'{}", find_program("bwrap").display(), words.0);
        Self { proxy: launch.flags(["-c", &script]).start(), _volumes: volumes }
    }

    /// Its first process, as seen from outside.
    pub fn pid(&self) -> Pid {
        let children = format!("/proc/{0}/task/{0}/children", self.proxy.pid());
        Pid::from_raw(fs::read_to_string(children).unwrap().trim().parse().unwrap()).unwrap()
    }

    /// A field of that process's `status` file.
    pub fn status(&self, field: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.expect(field).trim().into()
    }
}

/// Bubblewrap's arguments, quoted for a shell.
#[derive(Default)]
struct Words(String);

impl Words {
    fn add<'a>(&mut self, words: impl IntoIterator<Item = &'a str>) {
        self.0.extend(words.into_iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''"))));
    }

    fn mount(&mut self, source: &Path, at: &str, read_only: bool) {
        self.add([if read_only { "--ro-bind" } else { "--bind" }, &text_of(source), at]);
    }

    /// Bubblewrap always sets `no_new_privs`, and the root is read-only whatever was asked for.
    fn confine(&mut self, context: &Value) {
        self.add(["--remount-ro", "/"]);
        if context["privileged"] == true {
            // Older kernels let any namespace write this host-wide one.
            let max = "/proc/sys/net/netfilter/nf_conntrack_max";
            self.add(["--bind", "/proc/sys/net", "/proc/sys/net", "--ro-bind-try", max, max]);
            return self.add(["--cap-add", "ALL"]);
        }
        assert_eq!(context["capabilities"]["drop"], json!(["ALL"]));
        self.add(["--cap-drop", "ALL"]);
        for capability in list(&context["capabilities"]["add"]) {
            self.add(["--cap-add", &format!("CAP_{}", text(capability))]);
        }
    }
}

/// Makes a volume under `folder`. What would be the host's is empty, and the test's own.
fn fill(volume: &Value, config_map: &Value, folder: &Path) -> PathBuf {
    let path = folder.join(text(&volume["name"]));
    if volume["hostPath"]["type"] == "FileOrCreate" {
        fs::write(&path, "").unwrap();
        return path;
    }
    fs::create_dir(&path).unwrap();
    if volume["hostPath"].is_null() {
        assert_eq!(volume["configMap"]["name"], config_map["metadata"]["name"]);
        for (name, content) in config_map["data"].as_object().unwrap() {
            fs::write(path.join(name), text(content)).unwrap();
        }
    }
    path
}

/// Makes the volume with a real token of the pod's service account.
fn account(cluster: &Cluster, pod: &Value, folder: &Path) -> PathBuf {
    let name = text(&pod["serviceAccountName"]);
    let path = format!("/api/v1/namespaces/kube-system/serviceaccounts/{name}/token");
    let (_, reply) = cluster.api.request("POST", &path, Some(&json!({}))).unwrap();
    let kubeconfig: Value =
        serde_json::from_slice(&fs::read(cluster.kubeconfig()).unwrap()).unwrap();
    let authority = text(&kubeconfig["clusters"][0]["cluster"]["certificate-authority"]);

    let folder = folder.join("account");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("token"), text(&reply["status"]["token"])).unwrap();
    fs::write(folder.join("namespace"), "kube-system").unwrap();
    fs::copy(authority, folder.join("ca.crt")).unwrap();
    folder
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

fn text_of(path: &Path) -> String {
    path.display().to_string()
}

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
