//! Who counts as a pod, and what the masquerade mark does.

use crate::scene::*;

#[test]
fn the_cluster_cidr_detector_knows_the_pods_of_every_node() {
    detects(|proxy| proxy, &["client", "bridged", "far"]);
}

#[test]
fn the_node_cidr_detector_knows_the_pods_of_this_node() {
    detects(|proxy| proxy.flag("--detect-local-mode=NodeCIDR"), &["client", "bridged"]);
}

#[test]
fn the_bridge_detector_knows_the_pods_on_that_bridge() {
    let flags = ["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cbr0"];
    detects(|proxy| proxy.flags(flags), &["bridged"]);
}

#[test]
fn the_prefix_detector_knows_the_pods_behind_such_links() {
    let flags = ["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=pod"];
    detects(|proxy| proxy.flags(flags), &["client"]);
}

#[test]
fn with_no_detector_cluster_ips_never_masquerade_and_pods_count_as_outside() {
    let s = Scene::with(|proxy| proxy.without("--cluster-cidr"));
    let web = Service::new("web", 10).exposed().external_local();
    s.serve(&web, [Endpoint::new(s.near.ips, "node2")]);
    for origin in s.origins() {
        expect(origin, &cluster_ips(&web), &["near"]);
    }
    expect(&s.client, &s.external(&web), &["dropped"]);
    expect(&s.node1.second, &s.external(&web), &["near masqueraded"]);
    if !program().skips("whose warning has other words") {
        s.proxy.wait_for_log(&["WARN", "outside"]);
    }
}

#[test]
fn a_family_with_no_cidr_has_no_detector() {
    let s = Scene::with(|proxy| proxy.flag("--cluster-cidr=10.244.0.0/16"));
    let web = Service::new("web", 10);
    s.serve(&web, [&s.near]);
    expect(&s.outside, &[web.cluster_ip(V4)], &["near masqueraded"]);
    expect(&s.outside, &[web.cluster_ip(V6)], &["near"]);
}

#[test]
fn masquerade_all_covers_cluster_ips_and_spares_the_local_external_policy() {
    let s = Scene::with(|proxy| proxy.flag("--masquerade-all"));
    let web = Service::new("web", 10).exposed().external_local();
    s.serve(&web, [&s.near, &s.far]);
    for origin in s.origins() {
        expect(origin, &cluster_ips(&web), BOTH_MASQUERADED);
    }
    expect(&s.client, &s.external(&web), BOTH_PODS);
    expect(&s.outside, &s.external(&web), &["near"]);
}

#[test]
fn a_pod_that_is_sent_to_itself_is_masqueraded() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().external_local());
    let bridged = s.bridged_pod("bridged", &s.node1);
    s.serve(&web, [&s.near, &bridged, &s.far]);
    expect(&s.near, &s.frontends(&web), &["near masqueraded", "bridged", "far"]);
    expect(&bridged, &s.frontends(&web), &["near", "bridged masqueraded", "far"]);

    s.serve(&web.clone().affinity(600).internal_local(), [&s.near]);
    expect(&s.near, &s.frontends(&web), &["near masqueraded"]);
}

#[test]
fn a_packet_that_another_program_marks_is_masqueraded() {
    let s = Scene::start();
    s.proxy.settle();
    let far = both(|family| (s.far.ip(family), 8080).into());
    add_rule(&s.node1, "plugin", "prerouting priority -150", "th dport 8081 meta mark set 0x4000");
    expect(&s.client, &far, &["far"]);
    expect(&s.client, &on_port(8081, &far), &["far masqueraded"]);
}

#[test]
fn the_mark_is_cleared_before_a_tunnel_and_other_bits_are_kept() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    let ends = Pair([172, 31, 0, 0].into(), "fd00:31::".parse().unwrap());
    for (node, other, end) in [(&s.node1, &s.node2, 1), (&s.node2, &s.node1, 2)] {
        node.namespace.add_vxlan("tunnel", 1, other.ip(V4)).unwrap();
        for family in Family::BOTH {
            node.namespace.add_address("tunnel", ends.plus(end).net(family, 8)).unwrap();
            let via = Some(ends.plus(3 - end).ip(family));
            node.namespace.add_route(other.pod_cidr(family), via, "tunnel").unwrap();
        }
    }
    s.serve(&web, [&s.far]);
    add_rule(&s.node1, "plugin", "prerouting priority -150", "th dport 80 meta mark set 0x10001");
    // After a reboot the network plugin starts later than the proxy, and so runs first at a tie.
    if !program().skips("whose nftables mode ties with a network plugin's masquerading") {
        let chain =
            "chain out { type nat hook postrouting priority 100; oifname tunnel masquerade; }";
        for table in Family::BOTH.map(Family::nft) {
            s.node1.run_with_input("nft -f -", &format!("table {table} overlay {{ {chain}; }}"));
        }
    }
    let count = |name, matches| Counter::new(&s.node1, name, "postrouting priority 200", matches);
    let kept = count("kept", "udp dport 4789 meta mark 0x10001");
    let twice = count("twice", "udp dport 4789 ct status snat");
    let marked = count("marked", "meta mark & 0x4000 != 0");

    expect(&s.outside, &cluster_ips(&web), &["far masqueraded"]);
    assert!(kept.packets() > 0);
    assert_eq!((twice.packets(), marked.packets()), (0, 0));
}

/// Checks that of a routed pod, a bridged pod and a pod of the other node, just these count.
fn detects(adjust: impl FnOnce(Launch) -> Launch, pods: &[&str]) {
    let mut by_link = false;
    let s = Scene::with(|proxy| {
        let proxy = adjust(proxy);
        by_link = ["--pod-bridge-interface", "--pod-interface-name-prefix"]
            .iter()
            .any(|flag| proxy.has_flag(flag));
        proxy
    });
    let web = Service::new("web", 10).node_port().external_local();
    let bridged = s.bridged_pod("bridged", &s.node1);
    for family in Family::BOTH {
        let to = web.cluster_ip(family).ip().into();
        s.node2.namespace.add_route(to, Some(s.node1.ip(family)), "eth0").unwrap();
    }
    // Listed as remote, it is no part of the Local set, yet its replies pass this node.
    s.serve(&web, [Endpoint::new(s.near.ips, "node2")]);
    for from in [&*s.client, &bridged, &s.far, &s.outside] {
        let is_pod = pods.contains(&from.name.as_str());
        if by_link {
            prediction::inform(|oracle| {
                oracle.count_as(from, if is_pod { "pod" } else { "outside" })
            });
        }
        expect(from, &cluster_ips(&web), &[if is_pod { "near" } else { "near masqueraded" }]);
        expect(from, &s.node_ports(&web), &[if is_pod { "near" } else { "dropped" }]);
    }
    expect(&s.node1.second, &cluster_ips(&web), &["near masqueraded"]);
    expect(&s.node1.second, &s.node_ports(&web), &["near masqueraded"]);
}
