//! Services beside another program's translation of the node's ports.

use std::net::SocketAddr;

use crate::scene::*;

#[test]
fn a_node_port_or_a_local_service_address_wins_over_a_host_port() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed());
    let (targets, _holder) = contest(&s, &web);
    s.serve(&web, [&s.far]);
    for from in s.origins() {
        expect(from, &targets, &["far masqueraded"]);
    }
    let own = both(|family| SocketAddr::new(s.node1.ip(family), 80));
    without_explain(|| expect(&s.outside, &own, &["holder"]));

    let local = web.clone().external_local().affinity(600);
    s.serve(&local, [&s.near]);
    expect(&s.outside, &targets, &["near"]);
    s.proxy.terminate();
    without_explain(|| expect(&s.outside, &targets, &["near"]));
}

/// kube-proxy has no rule to translate it then, and so neither masquerades nor refuses.
#[test]
fn a_host_port_gets_what_a_service_has_no_backend_for() {
    let (s, web) = (Scene::start(), Service::new("web", 10).exposed());
    let (targets, _holder) = contest(&s, &web);
    s.serve(&web, NONE);
    without_explain(|| expect(&s.outside, &targets, &["holder"]));

    s.serve(&web.external_local(), [&s.far]);
    without_explain(|| expect(&s.outside, &targets, &["holder"]));
    expect(&s.client, &s.node_ports(&Service::new("web", 10)), &["far"]);
}

/// Binds the Service's addresses on the node, and gives its ports to the pod `holder` as the
/// `portmap` plugin would. Returns the frontends that both want, and that pod.
fn contest(s: &Scene, web: &Service) -> (Vec<SocketAddr>, Pod) {
    let holder = s.pod("holder", &s.node1);
    for family in Family::BOTH {
        for to in [web.external_ip(family), web.load_balancer_ip(family)] {
            s.node1.namespace.add_address("lo", to.ip().into()).unwrap();
        }
        let (port, to) = (web.node_port_on(&s.node1, family).port(), holder.ip(family));
        let rule = format!(
            "fib daddr type local meta l4proto {{ tcp, udp }} th dport {{ 80, {port} }} dnat to {}",
            SocketAddr::new(to, POD_PORTS[0])
        );
        let chain =
            |hook| format!("chain {hook} {{ type nat hook {hook} priority -100; {rule}; }}");
        let (table, first, second) = (family.nft(), chain("prerouting"), chain("output"));
        s.node1
            .run_with_input("nft -f -", &format!("table {table} ports {{ {first}; {second}; }}"));
    }
    (s.external(web), holder)
}
