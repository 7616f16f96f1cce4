//! Two Kubelanes on one node, as a DaemonSet with `maxSurge` runs them.

use std::{
    fs,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::stage::*;

#[test]
fn the_node_and_its_ports_pass_from_one_to_the_next_and_back_with_no_gap() {
    let (s, local) = (Stage::new(), Service::new("local", 11).load_balancer().external_local());
    s.api.serve(&local, [&s.near]);
    let launch = || s.kubelane().flag("--bind-address-hard-fail");
    let old = serving(launch());
    let load = s.load();
    let mut checks = both(|family| local.health_check_on(&s.node1, family));
    checks.push((s.node1.ip(V4), 10256).into());

    while_probing(&s, &checks, || {
        let new = launch().start();
        new.wait_for_log(&["serving"]);
        old.wait_for_log(&["another Kubelane holds this node"]);
        s.shift(&s.near, &s.far);
        s.expect_served_by(&s.far);
        assert_eq!(
            [&old, &new].map(|proxy| lines_with(proxy, "Service changed").is_empty()),
            [true, false]
        );

        // The rollout is undone.
        assert!(new.terminate().success());
        s.shift(&s.far, &s.near);
        s.expect_served_by(&s.near);

        // Without probes, the old pod is told to stop as soon as the new one runs.
        let newest = launch().start();
        newest.wait_for_log(&["another Kubelane holds this node"]);
        assert!(old.terminate().success());
        newest.wait_until_ready();
        assert_eq!(lines_with(&newest, "WARN"), [""; 0]);
        newest
    });
    load.stop().assert_no_loss();
}

#[test]
fn one_that_cannot_list_the_cluster_takes_nothing_until_the_other_has_gone() {
    let s = Stage::new();
    let old = serving(s.kubelane());
    let kubeconfig = fs::read_to_string(s.kubeconfig()).unwrap();
    fs::write(s.file("bad-token"), "unknown").unwrap();
    let [good, bad] = [s.token_file(), s.file("bad-token")].map(|path| path.display().to_string());
    fs::write(s.file("locked-out"), kubeconfig.replace(&good, &bad)).unwrap();
    let new = s.kubelane().flag(format!("--kubeconfig={}", s.file("locked-out").display())).start();
    new.wait_for_log(&["cannot list"]);
    s.shift(&s.near, &s.far);
    s.expect_served_by(&s.far);
    assert_eq!(lines_with(&old, "handing"), [""; 0]);

    old.kill();
    eventually("the new one's /readyz", 503, || s.health("/readyz").status);
    s.expect_served_by(&s.far);
}

#[test]
fn the_one_that_stands_by_serves_again_when_the_holder_is_killed() {
    let s = Stage::new();
    let launch = |seconds: u32| s.kubelane().flag(format!("--conntrack-udp-timeout={seconds}s"));
    let timeout = || s.node1.run("cat /proc/sys/net/netfilter/nf_conntrack_udp_timeout");
    let old = serving(launch(41));
    let new = launch(42).start();
    old.wait_for_log(&["another Kubelane holds this node"]);
    new.wait_for_log(&["serving"]);
    assert_eq!(timeout(), "42\n");
    new.kill();
    s.shift(&s.near, &s.far);
    s.expect_served_by(&s.far);
    old.wait_until_ready();
    assert_eq!(timeout(), "41\n");
}

#[test]
fn another_program_that_has_the_sockets_name_does_not_keep_the_node_from_being_served() {
    let s = Stage::new();
    let name = rustix::net::SocketAddrUnix::new_abstract_name(b"kubelane-proxy").unwrap();
    let open = || socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let other = s.node1.enter(open).unwrap();
    rustix::net::bind(&other, &name).unwrap();
    let proxy = serving(s.kubelane());
    proxy.wait_for_log(&["another program has the socket"]);
    s.expect_served_by(&s.near);
    drop(other);
    let is_serving = || s.kubelane().flag("--is-serving").output().status.success();
    eventually("the startup probe", true, is_serving);
}

/// Asks each port all the while that `work` runs. Every request must get a 200.
fn while_probing<T>(s: &Stage, ports: &[SocketAddr], work: impl FnOnce() -> T) -> T {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (done, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for &to in ports {
            let (done, outside) = (&done, &s.outside);
            scope.spawn(move || {
                while !done.load(Relaxed) && start.elapsed() < PATIENCE * 10 {
                    assert_eq!(outside.get(to, "/healthz").map(|r| r.status), Some(200), "{to}");
                    thread::sleep(Duration::from_millis(2));
                }
            });
        }
        let _done = Done(&done);
        work()
    })
}
