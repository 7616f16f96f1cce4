//! On a node where something else passes itself off as the proxy.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Write},
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Command, Stdio},
    thread,
};

use kubelane_testbed::{Namespace, Value, json, say_skipped};
use tempfile::TempDir;

use crate::{kubelane, run_in};

#[test]
fn a_listener_on_the_proxys_port_gets_no_program_run() {
    let node = Node::new(|folder| json!({"exec": plugin(folder)}));
    node.answer_configz();
    node.assert_left_alone();
}

#[test]
fn a_listener_on_the_proxys_port_gets_no_file_sent() {
    let node = Node::new(|folder| json!({"tokenFile": folder.path().join("secret")}));
    node.answer_configz();
    node.assert_left_alone();
}

#[test]
fn a_process_with_the_proxys_name_counts_only_if_it_is_ours() {
    let node = Node::new(|folder| json!({"exec": plugin(folder)}));
    // A shell that runs the script `proxy` has just the command line of the real thing.
    let program = node.file("kubelane");
    assert!(Command::new("install").arg("/bin/sh").arg(&program).status().unwrap().success());
    fs::write(node.file("proxy"), "echo started; read -r _\n").unwrap();
    let beside = |user: u32, check: &dyn Fn()| {
        let mut command = Command::new(&program);
        command.args(["proxy", "--kubeconfig=kubeconfig"]).current_dir(&node.folder).uid(user);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = node.namespace.enter(|| command.spawn()).unwrap().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        check();
        child.wait().unwrap();
    };

    if fs::read_to_string("/proc/self/uid_map").unwrap().trim_end().ends_with(" 1") {
        say_skipped("this user namespace has no other user to run the impostor");
    } else {
        beside(NOBODY, &|| node.assert_left_alone());
    }
    beside(0, &|| {
        let errors = node.explain();
        assert!(node.file("ran").exists(), "{errors}");
    });
}

/// Has a kubeconfig whose server is a listener of this test.
struct Node {
    namespace: Namespace,
    server: TcpListener,
    folder: TempDir,
}

impl Node {
    fn new(user: impl FnOnce(&TempDir) -> Value) -> Self {
        let (namespace, folder) = (Namespace::new().unwrap(), tempfile::tempdir().unwrap());
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let server = namespace.enter(|| TcpListener::bind("127.0.0.1:6443")).unwrap().unwrap();
        server.set_nonblocking(true).unwrap();
        let cluster = json!({"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true});
        let kubeconfig = json!({
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user(&folder)}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        });
        let node = Self { namespace, server, folder };
        fs::write(node.file("kubeconfig"), kubeconfig.to_string()).unwrap();
        fs::write(node.file("secret"), "secret").unwrap();
        node
    }

    /// Answers one request as a proxy with that kubeconfig would.
    fn answer_configz(&self) {
        let body = json!({"kubeproxy.config.k8s.io": {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "clusterCIDR": "", "clientConnection": {"kubeconfig": self.file("kubeconfig")},
        }});
        let listener = self.namespace.enter(|| TcpListener::bind("127.0.0.1:10249"));
        let listener = listener.unwrap().unwrap();
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}").unwrap();
        });
    }

    #[track_caller]
    fn assert_left_alone(&self) {
        let errors = self.explain();
        assert!(!self.file("ran").exists(), "the plugin ran");
        let called = self.server.accept().map(drop).map_err(|error| error.kind());
        assert_eq!(called, Err(ErrorKind::WouldBlock), "the kubeconfig's server was called");
        assert!(errors.contains("found no kubeconfig"), "{errors}");
    }

    fn explain(&self) -> String {
        run_in(&self.namespace, &mut kubelane("explain web")).errors
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

/// A credential plugin that leaves the file `ran`, and fails.
fn plugin(folder: &TempDir) -> Value {
    json!({
        "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never",
        "command": "/bin/sh", "args": ["-c", r#": >"$0"; exit 1"#, folder.path().join("ran")],
    })
}

const NOBODY: u32 = 65534;
