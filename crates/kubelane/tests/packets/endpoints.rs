//! Which endpoints get traffic.

use std::collections::BTreeSet;

use crate::scene::*;

#[test]
fn ready_endpoints_come_first_and_terminating_ones_that_serve_come_last() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    let third = s.pod("third", &s.node2);
    s.serve(&web, [s.near.terminating(), s.far.ready(), third.unready()]);
    expect(&s.client, &cluster_ips(&web), &["far"]);
    s.serve(&web, [s.near.terminating(), s.far.terminating(), third.stopped()]);
    expect(&s.client, &cluster_ips(&web), BOTH_PODS);
    s.serve(&web, [s.near.stopped(), s.far.ready().conditions(false, true, false)]);
    expect(&s.client, &cluster_ips(&web), &["refused"]);
}

#[test]
fn absent_conditions_mean_ready_and_serving() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    let with = |pod: &Pod, conditions| pod.ready().with("/conditions", conditions);
    let draining = with(&s.far, json!({"ready": false, "terminating": true}));
    s.serve(&web, [with(&s.near, json!({})), draining.clone()]);
    expect(&s.client, &cluster_ips(&web), &["near"]);
    s.serve(&web, [with(&s.near, json!({"ready": false})), draining]);
    expect(&s.client, &cluster_ips(&web), &["far"]);
}

#[test]
fn the_local_and_cluster_sets_fall_back_independently() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().external_local());
    let third = s.pod("third", &s.node1);
    s.serve(&web, [s.near.terminating(), s.far.ready()]);
    expect(&s.outside, &s.external(&web), &["near"]);
    expect(&s.client, &s.frontends(&web), &["far"]);
    s.serve(&web, [s.near.terminating(), third.ready()]);
    expect(&s.outside, &s.external(&web), &["third"]);
    s.serve(&web, [s.near.stopped(), s.far.terminating()]);
    expect(&s.outside, &s.external(&web), &["dropped"]);
    expect(&s.client, &s.frontends(&web), &["far"]);
}

#[test]
fn zone_hints_count_when_every_ready_endpoint_has_one_and_one_names_this_zone() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    let (near, far, third) = (s.near.ready(), s.far.ready(), s.pod("third", &s.node2));
    let hinted = |endpoint: &Endpoint, zone| endpoint.clone().for_zone(zone);
    for (endpoints, fates) in [
        (vec![hinted(&near, "b"), hinted(&far, "a"), third.unready()], &["far"][..]),
        (vec![near.clone(), hinted(&far, "a")], BOTH_PODS),
        (vec![hinted(&near, "b"), hinted(&far, "c"), hinted(&third.unready(), "a")], BOTH_PODS),
        (vec![hinted(&s.near.terminating(), "b"), hinted(&s.far.terminating(), "a")], BOTH_PODS),
        (vec![near.with("/zone", "a"), far.with("/zone", "b")], BOTH_PODS),
    ] {
        s.serve(&web.clone().with("/spec/trafficDistribution", "PreferClose"), endpoints);
        expect(&s.client, &cluster_ips(&web), fates);
    }
}

#[test]
fn node_hints_come_before_zone_hints() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    if s.api.lacks("node hints", 34) {
        return;
    }
    let (near, far) = (s.near.ready().for_zone("a"), s.far.ready().for_zone("b"));
    for (endpoints, fate) in [
        ([near.clone().for_node(&s.node2), far.clone().for_node(&s.node1)], "far"),
        ([near.clone(), far.clone().for_node(&s.node1)], "near"),
        ([near.for_node(&s.node2), far.for_node(&s.node2)], "near"),
    ] {
        s.serve(&web, endpoints);
        expect(&s.client, &cluster_ips(&web), &[fate]);
    }
}

#[test]
fn hints_follow_the_nodes_zone_and_never_narrow_the_local_set() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().external_local());
    s.serve(&web, [s.near.ready().for_zone("b"), s.far.ready().for_zone("a")]);
    expect(&s.client, &s.frontends(&web), &["far"]);
    expect(&s.outside, &s.external(&web), &["near"]);
    s.api.apply(&s.node1.object().zone("b"));
    expect_soon(&s.client, &s.frontends(&web), &["near"]);
    s.api.apply(&s.node1.object().with("/metadata/labels", json!({})));
    expect_soon(&s.client, &s.frontends(&web), BOTH_PODS);
}

#[test]
fn connections_spread_evenly() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    let pods = Vec::from_iter((0..5).map(|n| s.pod(&format!("pod{n}"), &s.node2)));
    s.serve(&web, &pods);
    for to in cluster_ips(&web) {
        let names = Vec::from_iter(s.client.sample(Tcp, to, 2000).iter().map(Outcome::label));
        for pod in &pods {
            // Six standard deviations on either side of 400.
            let share = names.iter().filter(|name| **name == pod.name).count();
            assert!((292..=508).contains(&share), "{} got {share} of 2000 to {to}", pod.name);
        }
    }
}

#[test]
fn a_port_takes_the_slice_ports_of_its_name_and_protocol() {
    let (http, admin) = (Port::new(Tcp, 80).named("http"), Port::new(Tcp, 81).named("admin"));
    let (s, web) = (Scene::start(), Service::new("web", 10).ports([http.clone(), admin.clone()]));
    s.api.apply(&web.slice([&s.near]).ports([admin.target(8081), http]));
    s.api.apply(&web.slice([&s.far]).named("udp").ports([Port::new(Udp, 80).named("http")]));
    s.apply(&web);
    for to in cluster_ips(&web) {
        assert_eq!(backends(&s, to), ["near:8080"]);
        assert_eq!(backends(&s, (to.ip(), 81).into()), ["near:8081"]);
    }
}

#[test]
fn an_address_in_two_slices_gets_traffic_on_each_port() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    let second = web.slice([&s.near]).named("second").ports([Port::new(Tcp, 80).target(8081)]);
    s.api.apply(&second);
    s.serve(&web, [&s.near]);
    for to in cluster_ips(&web) {
        assert_eq!(backends(&s, to), ["near:8080", "near:8081"]);
    }
    s.delete(&second);
    assert_eq!(backends(&s, web.cluster_ip(V4)), ["near:8080"]);
}

#[test]
fn an_address_listed_as_terminating_and_as_ready_gets_traffic() {
    if program().skips("which before 1.36 keeps either of two duplicates") {
        return;
    }
    let (s, web) = (Scene::start(), Service::new("web", 10));
    let reused = Endpoint::new(s.near.ips, "node2");
    for [first, second] in [[s.near.stopped(), reused.clone()], [reused, s.near.terminating()]] {
        s.api.apply(&web.slice([second]).named("second"));
        s.serve(&web, [first, s.far.ready()]);
        expect(&s.client, &cluster_ips(&web), BOTH_PODS);
    }
}

#[test]
fn an_endpoint_that_leaves_and_returns_at_once_fails_no_write() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed());
    let sticky = Service::new("sticky", 11).exposed().affinity(600);
    s.api.serve(&sticky, [&s.near, &s.far]);
    s.serve(&web, [&s.near, &s.far]);
    let targets = [s.frontends(&web), s.frontends(&sticky)].concat();
    let load = Load::start(&s.outside, targets.into_iter().map(|to| (Tcp, to)));
    for round in 0..20 {
        for pods in [&[&s.near][..], &[&s.near, &s.far]] {
            s.api.apply(&web.slice(pods.iter().copied()));
            s.api.apply(&sticky.slice(pods.iter().copied()));
            // Some changes are written one by one, and some gather.
            if round % 4 == 0 {
                s.proxy.settle();
            }
        }
    }
    s.proxy.settle();
    let tally = load.stop();
    expect(&s.client, &cluster_ips(&web), BOTH_PODS);
    if !program().skips("which may lose a packet that meets a write") {
        assert_eq!(s.proxy.metric("kubeproxy_sync_proxy_rules_nftables_sync_failures_total"), 0.0);
        tally.assert_no_loss();
    }
}

fn backends(s: &Scene, to: std::net::SocketAddr) -> Vec<String> {
    let answers = s.client.sample(Tcp, to, 40).into_iter().map(Outcome::answer);
    Vec::from_iter(BTreeSet::from_iter(answers.map(|a| format!("{}:{}", a.name, a.port))))
}
