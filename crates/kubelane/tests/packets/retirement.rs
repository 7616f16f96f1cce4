//! When the tables step aside for another proxy, and when they must not.
//!
//! A rule at kube-proxy's priority stands in for it here. The real one is in `live/takeover.rs`.

use std::net::SocketAddr;

use crate::scene::*;

#[test]
fn a_stopped_proxys_tables_retire_at_the_first_flow_that_another_translates() {
    let Some((mut s, web, other)) = scene() else { return };
    s.proxy.terminate();
    let trial = Counter::new(&s.node1, "trial", "postrouting priority 0", "mark & 0x8000 != 0");
    without_explain(|| {
        for from in s.origins() {
            expect(from, &s.external(&web), &["near masqueraded"]);
        }
        expect(&s.client, &cluster_ips(&web), &["near"]);

        divert(&s, &cluster_ips(&other), s.far.ips);
        expect(&s.client, &cluster_ips(&other), &["far"]);
        for from in [&s.client, &s.outside] {
            let addresses = [cluster_ips(&web), external_ips(&web), balancer_ips(&web)].concat();
            expect(from, &addresses, &[GATEWAY]);
            expect(from, &on_port(81, &cluster_ips(&web)), &[GATEWAY]);
            expect(from, &s.node_ports(&web), &["refused"]);
        }
    });
    assert_eq!(trial.packets(), 0);
    let explained = launch(&s, &s.node1).explain(&["default/web", "--live"]);
    assert!(String::from_utf8_lossy(&explained.stdout).contains("retired"), "{explained:?}");

    s.proxy.restart();
    s.proxy.wait_until_ready();
    expect(&s.outside, &s.frontends(&web), &["near masqueraded"]);
}

#[test]
fn a_running_proxy_is_never_retired_and_a_killed_one_is_once_its_heartbeat_has_expired() {
    let Some((s, web, other)) = scene() else { return };
    divert(&s, &cluster_ips(&other), s.far.ips);
    let fates = || {
        without_explain(|| expect(&s.client, &cluster_ips(&other), &["far"]));
        Vec::from_iter(cluster_ips(&web).into_iter().map(|to| s.client.tcp(to).label()))
    };
    assert_eq!(fates(), ["near"; 2]);
    // Calico clears these bits of every packet that the node sends.
    add_rule(&s.node1, "calico", "output priority -300", "meta mark set mark & 0xfff0ffff");
    lapse(&s, "running");
    let generation = s.node1.generation();
    let is_beating = || s.node1.run("nft list set ip6 kubelane running").contains("expires");
    eventually("the next beat", true, is_beating);
    assert_eq!((fates(), s.node1.generation()), (vec!["near".into(); 2], generation));

    s.node1.namespace.remove_address("lo", "::1/128".parse().unwrap()).unwrap();
    lapse(&s, "running");
    eventually("a beat with no loopback address", true, is_beating);
    s.proxy.kill();
    eventually("the tables", [GATEWAY; 2], fates);
}

#[test]
fn a_rule_that_stood_before_the_proxy_stopped_retires_nothing_but_a_later_one_does() {
    let Some((mut s, web, other)) = scene() else { return };
    divert(&s, &cluster_ips(&other), s.far.ips);
    let serves_on = |s: &Scene| {
        without_explain(|| {
            expect(&s.client, &cluster_ips(&other), &["far"]);
            expect(&s.client, &cluster_ips(&web), &["near"]);
        });
    };
    s.proxy.terminate();
    serves_on(&s);

    Family::BOTH.iter().for_each(|it| flush(&s, *it, "diverted"));
    s.proxy.restart();
    s.proxy.wait_until_ready();
    s.proxy.kill();
    lapse(&s, "running");
    serves_on(&s);

    divert(&s, &on_port(81, &cluster_ips(&other)), s.near.ips);
    without_explain(|| {
        expect(&s.client, &on_port(81, &cluster_ips(&other)), &["near"]);
        expect(&s.outside, &external_ips(&web), &[GATEWAY]);
    });
}

#[test]
fn a_flow_to_a_load_balancer_ip_shows_another_proxy_too() {
    let Some((s, web, _)) = scene() else { return };
    s.proxy.terminate();
    let trial = Counter::new(&s.node1, "trial", "postrouting priority 0", "mark & 0x8000 != 0");
    without_explain(|| {
        expect(&s.outside, &balancer_ips(&web), &["near masqueraded"]);
        expect(&s.outside, &external_ips(&web), &["near masqueraded"]);
        divert(&s, &balancer_ips(&web), s.near.ips);
        expect(&s.outside, &balancer_ips(&web), &["near"]);
        expect(&s.outside, &external_ips(&web), &[GATEWAY]);
    });
    assert_eq!(trial.packets(), 0);
}

#[test]
fn a_stopped_proxys_own_refusals_retire_nothing() {
    let Some((s, web, _)) = scene() else { return };
    let empty = Service::new("empty", 12);
    s.apply(&empty);
    s.proxy.terminate();
    without_explain(|| {
        for from in [&s.client, &s.node1.second] {
            expect(from, &cluster_ips(&empty), &["refused"]);
            expect(from, &on_port(81, &cluster_ips(&web)), &["refused"]);
        }
        expect(&s.client, &cluster_ips(&web), &["near"]);
    });
}

#[test]
fn another_programs_mark_on_a_flow_to_a_local_load_balancer_ip_retires_nothing() {
    let Some((s, web, _)) = scene() else { return };
    for to in balancer_ips(&web) {
        s.node1.run(&format!("ip address add {} dev lo", to.ip()));
    }
    add_rule(&s.node1, "theirs", "prerouting priority -300", "meta mark set mark | 0x8000");
    s.proxy.terminate();
    without_explain(|| {
        expect(&s.outside, &balancer_ips(&web), &["near masqueraded"]);
        expect(&s.outside, &external_ips(&web), &["near masqueraded"]);
    });
}

#[test]
fn a_cache_on_the_node_that_diverts_a_cluster_ip_retires_nothing() {
    let Some((s, web, other)) = scene() else { return };
    let _cache = Responder::start(&s.node1, POD_PORTS, true);
    s.proxy.terminate();
    divert(&s, &cluster_ips(&other), s.node1.ips);
    without_explain(|| {
        expect_over(Tcp, &s.client, &cluster_ips(&other), &["node1"]);
        expect(&s.outside, &s.frontends(&web), &["near masqueraded"]);
    });
}

#[test]
fn with_no_flow_to_a_cluster_ip_another_proxy_still_gets_the_node_ports_in_the_end() {
    let Some((s, web, _)) = scene() else { return };
    s.proxy.terminate();
    lapse(&s, "ahead");
    without_explain(|| {
        expect(&s.outside, &s.node_ports(&web), &["near masqueraded"]);
        divert(&s, &s.node_ports(&web), s.far.ips);
        let reached = || both(|f| s.client.tcp(web.node_port_on(&s.node1, f)).label());
        assert_eq!(reached(), ["far"; 2]);

        // A flow that we get to translate shows that the other is only a hostPort.
        expect(&s.client, &cluster_ips(&web), &["near"]);
        assert_eq!(reached(), ["near"; 2]);
    });
}

/// Two Services on the pod `near`.
fn scene() -> Option<(Scene, Service, Service)> {
    if program().skips("whose rules never retire") {
        return None;
    }
    // No audit is to find the rule that stands in for kube-proxy.
    let s = Scene::with(|launch| launch.flag("--iptables-sync-period=1h"));
    let web = Service::new("web", 10).exposed();
    let other = Service::new("other", 11);
    s.api.serve(&other, [&s.near]);
    s.serve(&web, [&s.near]);
    s.proxy.wait_until_ready();
    Some((s, web, other))
}

/// Translates an IPv4 and an IPv6 frontend at priority -100.
fn divert(s: &Scene, frontends: &[SocketAddr], to: Pair) {
    for (family, from) in Family::BOTH.into_iter().zip(frontends) {
        let (ip, to) = (family.nft(), SocketAddr::new(to.ip(family), POD_PORTS[0]));
        let matches = format!(
            "{ip} daddr {} meta l4proto {{ tcp, udp }} th dport {}",
            from.ip(),
            from.port()
        );
        let chain = format!(
            "chain in {{ type nat hook prerouting priority -100; {matches} dnat to {to}; }}"
        );
        s.node1.run_with_input("nft -f -", &format!("table {ip} theirs {{ {chain}; }}"));
    }
}

/// Stands in for waiting until a flag's timeout has passed.
fn lapse(s: &Scene, flag: &str) {
    Family::BOTH.iter().for_each(|it| flush(s, *it, flag));
}

fn flush(s: &Scene, family: Family, set: &str) {
    s.node1.run(&format!("nft flush set {} kubelane {set}", family.nft()));
}
