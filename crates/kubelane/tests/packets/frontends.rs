//! Each kind of frontend, from each origin, under each traffic policy.

use crate::scene::*;

#[test]
fn a_cluster_ip_masquerades_all_but_pods() {
    let (s, web) = (Scene::start(), Service::new("web", 10));
    s.serve(&web, [&s.near, &s.far]);
    expect(&s.client, &cluster_ips(&web), BOTH_PODS);
    expect(&s.node1.second, &cluster_ips(&web), BOTH_MASQUERADED);
    expect(&s.outside, &cluster_ips(&web), BOTH_MASQUERADED);
}

#[test]
fn external_policy_cluster_masquerades_every_origin() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed());
    s.serve(&web, [&s.near, &s.far]);
    for origin in s.origins() {
        expect(origin, &s.external(&web), BOTH_MASQUERADED);
    }
}

#[test]
fn external_policy_local_binds_only_outsiders_and_keeps_their_address() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().external_local());
    s.serve(&web, [&s.near, &s.far]);
    expect(&s.outside, &s.external(&web), &["near"]);
    expect(&s.client, &s.external(&web), BOTH_PODS);
    expect(&s.node1.second, &s.external(&web), BOTH_MASQUERADED);
    expect(&s.outside, &cluster_ips(&web), BOTH_MASQUERADED);
}

#[test]
fn with_no_local_endpoint_outsiders_are_dropped_but_pods_and_the_node_are_served() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().external_local());
    let second_proxy = launch(&s, &s.node2).start();
    s.serve(&web, [&s.far]);
    expect(&s.outside, &s.external(&web), &["dropped"]);
    expect(&s.client, &s.external(&web), &["far"]);
    expect(&s.node1.second, &s.external(&web), &["far masqueraded"]);

    second_proxy.settle();
    let on_node2 = both(|family| web.external_frontends(&s.node2, family)).concat();
    expect(&s.outsider("other", &s.node2), &on_node2, &["far"]);
}

#[test]
fn internal_policy_local_binds_the_cluster_ip_alone() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().internal_local());
    s.serve(&web, [&s.near, &s.far]);
    expect(&s.client, &cluster_ips(&web), &["near"]);
    expect(&s.node1.second, &cluster_ips(&web), &["near masqueraded"]);
    expect(&s.outside, &cluster_ips(&web), &["near masqueraded"]);
    expect(&s.client, &s.external(&web), BOTH_MASQUERADED);

    s.serve(&web, [&s.far]);
    for origin in s.origins() {
        expect(origin, &cluster_ips(&web), &["dropped"]);
        expect(origin, &s.external(&web), &["far masqueraded"]);
    }
}

#[test]
fn with_both_policies_local_a_pod_still_reaches_the_cluster_through_external_frontends() {
    let s = Scene::start();
    let web = Service::new("web", 10).exposed().internal_local().external_local();
    s.serve(&web, [&s.near, &s.far]);
    expect(&s.client, &cluster_ips(&web), &["near"]);
    expect(&s.client, &s.external(&web), BOTH_PODS);
    expect(&s.outside, &s.external(&web), &["near"]);

    s.apply(&Service::new("web", 10).exposed());
    expect(&s.client, &cluster_ips(&web), BOTH_PODS);
    expect(&s.outside, &s.external(&web), BOTH_MASQUERADED);
}

#[test]
fn an_external_ip_on_type_cluster_ip_follows_the_external_policy() {
    let (s, web) = (Scene::start(), Service::new("web", 10).external_ips());
    s.serve(&web, [&s.near, &s.far]);
    expect(&s.outside, &external_ips(&web), BOTH_MASQUERADED);
    s.apply(&web.clone().external_local());
    expect(&s.outside, &external_ips(&web), &["near"]);
}

#[test]
fn an_ingress_in_proxy_mode_or_with_only_a_hostname_is_left_to_the_real_balancer() {
    let (s, web) = (Scene::start(), Service::new("web", 10).load_balancer_in_mode("Proxy"));
    s.serve(&web, [&s.near]);
    if !s.api.lacks("ipMode", 30) {
        expect(&s.client, &balancer_ips(&web), &[GATEWAY]);
    }
    expect(&s.outside, &s.node_ports(&web), &["near masqueraded"]);

    s.apply(&web.clone().load_balancer_in_mode("VIP"));
    expect(&s.client, &balancer_ips(&web), &["near masqueraded"]);

    s.apply(&web.clone().with("/status/loadBalancer/ingress", json!([{"hostname": "lb.example"}])));
    expect(&s.client, &balancer_ips(&web), &[GATEWAY]);
}

#[test]
fn node_ports_are_on_the_primary_addresses_only() {
    let (s, web) = (Scene::start(), Service::new("web", 10).node_port());
    s.serve(&web, [&s.near]);
    let port = s.node_ports(&web)[0].port();
    expect(&s.outside, &s.node_ports(&web), &["near masqueraded"]);
    expect(&s.outside, &both(|family| (s.node1.second.ip(family), port).into()), &["refused"]);
    expect(&s.node1, &[([127, 0, 0, 1], port).into()], &["refused"]);
    // The same port of another host is none of this node's business.
    expect(&s.client, &both(|family| web.node_port_on(&s.node2, family)), &["refused"]);
}

#[test]
fn node_port_addresses_choose_among_the_local_ones() {
    let s = Scene::with(|proxy| proxy.flag("--nodeport-addresses=198.51.100.0/24,2001:db8:2::/64"));
    let web = Service::new("web", 10).node_port();
    s.serve(&web, [&s.near]);
    let on = |host: &Host| both(|family| (host.ip(family), s.node_ports(&web)[0].port()).into());
    expect(&s.outside, &on(&s.node1.second), &["near masqueraded"]);
    expect(&s.outside, &on(&s.node1), &["refused"]);
    expect(&s.client, &on(&s.node2.second), &["refused"]);
}

#[test]
fn an_endpoint_may_be_on_the_nodes_own_network() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().external_local());
    let _server = Responder::start(&s.node1, POD_PORTS, false);
    s.serve(&web, [Endpoint::new(s.node1.ips, "node1")]);
    // What is delivered locally never reaches postrouting, unless the node sent it.
    expect_over(Tcp, &s.outside, &s.frontends(&web), &["node1"]);
    expect_over(Tcp, &s.client, &s.frontends(&web), &["node1"]);
    for to in s.frontends(&web) {
        assert_eq!(s.node1.tcp(to).label(), "node1", "{to}");
    }
}

#[test]
fn sctp_is_served_on_every_frontend() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed().ports([Port::new(Sctp, 80)]));
    s.serve(&web, [&s.near, &s.far]);
    expect_over(Sctp, &s.client, &cluster_ips(&web), BOTH_PODS);
    expect_over(Sctp, &s.outside, &s.frontends(&web), BOTH_MASQUERADED);
    s.apply(&web.clone().external_local());
    expect_over(Sctp, &s.outside, &s.external(&web), &["near"]);
    s.serve(&web, NONE);
    expect_over(Sctp, &s.client, &cluster_ips(&web), &["refused"]);
}

#[test]
fn a_single_stack_service_takes_nothing_of_the_other_family() {
    let s = Scene::start();
    for (number, family, other) in [(10, V4, V6), (11, V6, V4)] {
        let dual = Service::new(&format!("web{number}"), number).exposed();
        s.api.apply(&dual.slice([&s.near]));
        s.apply(&dual.clone().only(family));
        expect(&s.outside, &dual.frontends(&s.node1, family), &["near masqueraded"]);
        expect(&s.outside, &[dual.external_ip(other), dual.load_balancer_ip(other)], &[GATEWAY]);
        expect(&s.outside, &[dual.node_port_on(&s.node1, other)], &["refused"]);
    }
}

#[test]
fn a_service_that_is_deleted_or_left_to_another_proxy_loses_every_frontend() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed());
    let foreign =
        web.clone().with("/metadata/labels/service.kubernetes.io~1service-proxy-name", "");
    let leaves: [&dyn Fn(); 2] = [&|| s.apply(&foreign), &|| s.delete(&web)];
    for leave in leaves {
        s.serve(&web, [&s.near]);
        expect(&s.outside, &s.frontends(&web), &["near masqueraded"]);
        leave();
        expect(&s.outside, &[external_ips(&web), balancer_ips(&web)].concat(), &[GATEWAY]);
        expect(&s.outside, &s.node_ports(&web), &["refused"]);
        expect(&s.outside, &cluster_ips(&web), &[s.fate_of_unused()]);
    }
}
