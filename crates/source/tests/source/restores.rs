//! The real kube-apiserver over an etcd that is held still, or restored from a backup.

use std::{
    fs,
    process::{Child, Command, Stdio},
    sync::mpsc,
    time::{Duration, Instant},
};

use kubelane_source::{Kind, Timing};
use kubelane_testbed::{ApiServer, Namespace, find_program, scratch_dir};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    api_server::Node,
    follower::{BRIEF, Follower, NODE, PATIENT, describe, wait_until},
};

/// One test, since each start of an API server takes seconds.
#[test]
fn the_source_follows_etcd_through_an_outage_a_stall_and_a_restore() {
    let mut etcd = Etcd::start();
    let server = ApiServer::new(&[&etcd.flag()]);
    write_slice(&server, "kept", 1);
    an_outage_costs_no_list(&server);
    a_cache_that_is_cut_off_is_not_believed(&server, &etcd);
    a_restore_is_noticed_even_once_its_revision_has_caught_up(&server, &mut etcd);
}

fn an_outage_costs_no_list(server: &ApiServer) {
    let node = Node::with_token(server, ApiServer::PROXY_TOKENS[0]);
    let follower = node.follow(NODE, Timing { blip: Duration::ZERO, ..BRIEF });
    assert_eq!(slices_until(&follower, "end"), ["start", "apply kept", "end"]);
    // The change to repeat is an item of the list at first, and then an event.
    for address in [2, 3] {
        lock_out(&node, &follower);
        write_slice(server, "kept", address);
        node.write("token", ApiServer::PROXY_TOKENS[0]);
        assert_eq!(slices_until(&follower, "apply kept"), ["apply kept"]);
    }
}

fn a_cache_that_is_cut_off_is_not_believed(server: &ApiServer, etcd: &Etcd) {
    let node = Node::with_token(server, ApiServer::PROXY_TOKENS[0]);
    let timing = Timing { quiet: Duration::ZERO, verify: Duration::from_secs(1), ..BRIEF };
    let running = node.follow(NODE, timing);
    slices_until(&running, "end");
    etcd.signal(Signal::STOP);
    let started = node.follow(NODE, PATIENT);
    running.problem(Kind::Slice, "nothing came for 1s");
    let noticed = Instant::now();
    let (sender, requests) = mpsc::channel();
    running.stats.on_request(move |sample| _ = sender.send(sample.code));
    assert!(requests.iter().any(|code| code.is_none()));
    assert!(noticed.elapsed() <= running.stats.kind(Kind::Slice).staleness);
    assert!(!started.stats.kind(Kind::Slice).listed);

    etcd.signal(Signal::CONT);
    assert_eq!(slices_until(&started, "end"), ["start", "apply kept", "end"]);
    wait_until(|| running.stats.kind(Kind::Slice).problem, Option::is_none);
}

fn a_restore_is_noticed_even_once_its_revision_has_caught_up(server: &ApiServer, etcd: &mut Etcd) {
    etcd.back_up();
    (1..=5).for_each(|address| write_slice(server, "lost", address));
    let [early, late] = [(); 2].map(|()| {
        let node = Node::with_token(server, ApiServer::PROXY_TOKENS[0]);
        let follower = node.follow(NODE, BRIEF);
        assert!(slices_until(&follower, "end").contains(&"apply lost".into()));
        (node, follower)
    });
    // Their requests are refused, and never fail to connect, as behind an HTTP proxy.
    [&early, &late].into_iter().for_each(|(node, follower)| lock_out(node, follower));
    server.stop();
    etcd.restore();
    server.start();

    write_slice(server, "new", 1);
    early.0.write("token", ApiServer::PROXY_TOKENS[0]);
    assert_eq!(slices_until(&early.1, "end"), ["start", "apply kept", "apply new", "end"]);

    (11..=20).for_each(|address| write_slice(server, "kept", address));
    late.0.write("token", ApiServer::PROXY_TOKENS[0]);
    assert_eq!(slices_until(&late.1, "end"), ["start", "apply kept", "apply new", "end"]);
}

fn lock_out(node: &Node, follower: &Follower) {
    node.write("token", "expired");
    follower.problem(Kind::Slice, "answered 401");
}

/// What is said about slices up to these words. The items of a list come in no set order.
fn slices_until(follower: &Follower, words: &str) -> Vec<String> {
    let events = follower.until(|event| describe(event) == (Kind::Slice, words.into()));
    let about_slices = events.iter().map(describe).filter(|(kind, _)| *kind == Kind::Slice);
    let mut said: Vec<_> = about_slices.map(|(_, words)| words).collect();
    said.split_mut(|words| !words.starts_with("apply")).for_each(<[_]>::sort);
    said
}

fn write_slice(server: &ApiServer, name: &str, address: u8) {
    let labels = json!({"kubernetes.io/service-name": "web"});
    server.api().apply(&json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"namespace": "default", "name": name, "labels": labels},
        "endpoints": [{"addresses": [format!("10.244.1.{address}")]}],
    }));
}

/// A second etcd that holds only the EndpointSlices, so that the test alone moves its revision.
struct Etcd {
    process: Child,
    folder: TempDir,
}

impl Etcd {
    fn start() -> Self {
        let folder = scratch_dir();
        Self { process: Self::run(&folder), folder }
    }

    /// It listens on a Unix socket, which the API server reaches from its own namespace.
    fn run(folder: &TempDir) -> Child {
        let mut etcd = Command::new(find_program("etcd"));
        etcd.current_dir(folder).stderr(Stdio::null()).stdout(Stdio::null());
        // Older releases refuse to start on Arm without it.
        etcd.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        etcd.args(["--data-dir=data", "--heartbeat-interval=10", "--election-timeout=100"]);
        etcd.args(
            ["listen", "advertise"].map(|verb| format!("--{verb}-client-urls=unix://{SOCKET}")),
        );
        Namespace::new().unwrap().spawn(etcd).unwrap()
    }

    fn flag(&self) -> String {
        let socket = self.folder.path().join(SOCKET);
        format!(
            "--etcd-servers-overrides=discovery.k8s.io/endpointslices#unix://{}",
            socket.display()
        )
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    fn back_up(&self) {
        self.signal(Signal::STOP);
        self.copy("data", "backup");
        self.signal(Signal::CONT);
    }

    fn restore(&mut self) {
        self.kill();
        fs::remove_file(self.folder.path().join(SOCKET)).unwrap();
        fs::remove_dir_all(self.folder.path().join("data")).unwrap();
        self.copy("backup", "data");
        self.process = Self::run(&self.folder);
    }

    fn copy(&self, from: &str, to: &str) {
        let mut copy = Command::new("cp");
        assert!(copy.args(["-a", from, to]).current_dir(&self.folder).status().unwrap().success());
    }

    fn kill(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
    }
}

/// etcd wants a host and a port even here.
const SOCKET: &str = "localhost:0";
