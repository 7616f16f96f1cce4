use std::net::TcpListener;

use kubelane_model::Family;
use kubelane_nftables::takeover::firewall_warnings;

use crate::node::{CLIENT, LASTING_RULES, Node, POD, PROGRAMS, connect, pod, service};

#[test]
fn each_cure_lets_services_through_and_ends_its_warning() {
    let chain = "add table inet fw; add chain inet fw pass { type filter hook forward priority 9;";
    let mut firewalls = vec![
        (format!("nft '{chain} policy drop; }}'"), Family::V4),
        (format!("nft '{chain} }}; add rule inet fw pass log counter reject'"), Family::V6),
        (format!("nft '{} policy drop; }}'", chain.replace("inet", "ip6")), Family::V6),
    ];
    for (program, family) in PROGRAMS {
        let not_it = format!("{program} -w -A FORWARD -m conntrack ! --ctstate DNAT -j ACCEPT");
        firewalls.push((format!("{not_it}; {program} -w -P FORWARD DROP"), family));
        firewalls.push((format!("{program} -w -A FORWARD -j REJECT"), family));
    }
    for (firewall, family) in firewalls {
        let node = Node::new();
        let (client, server) = (node.neighbour(CLIENT), node.neighbour(POD));
        let _listener = server.enter(|| TcpListener::bind(pod(family, 1))).unwrap();
        node.serve(family, "kubelane", -99, 1);
        node.run(&firewall);
        let [warning] = &warnings(&node, false)[..] else { panic!("{firewall}") };
        let cure = warning.split('`').nth(1).unwrap();
        node.run(&if cure.starts_with("nft") { cure.into() } else { format!("{cure} --wait") });
        client.enter(|| connect(service(family))).unwrap();
        assert_eq!(warnings(&node, false), [""; 0], "{firewall}");
    }
}

#[test]
fn kube_forward_is_enough_only_where_we_keep_it() {
    for (program, _) in PROGRAMS {
        let node = Node::new();
        node.restore(program, LASTING_RULES);
        let unkept = warnings(&node, false);
        assert!(matches!(&unkept[..], [w] if w.contains("once a reboot")), "{unkept:?}");
        assert_eq!(warnings(&node, true), [""; 0]);
    }
}

#[test]
fn a_closed_input_chain_matters_where_kube_proxy_opened_it_and_we_do_not() {
    for (program, _) in PROGRAMS {
        let node = Node::new();
        node.run(&format!("{program} -w -P INPUT DROP"));
        assert_eq!(warnings(&node, false), [""; 0]);
        node.restore(program, &LASTING_RULES.replace("FORWARD DROP", "FORWARD ACCEPT"));
        assert_eq!(warnings(&node, true), [""; 0]);
        let found = warnings(&node, false);
        assert!(matches!(&found[..], [w] if w.contains("health check")), "{found:?}");
    }
}

#[test]
fn firewalls_that_drop_only_some_traffic_get_no_warning() {
    for (program, _) in PROGRAMS {
        let node = Node::new();
        let rules = "*filter\n:FORWARD DROP [0:0]\n-A FORWARD -i guest -j DROP\n\
                     -A FORWARD -m conntrack --ctstate INVALID -j DROP\n-A FORWARD -j ACCEPT\nCOMMIT\n";
        node.restore(program, rules);
        assert_eq!(warnings(&node, false), [""; 0], "{program}");
    }
}

fn warnings(node: &Node, static_chains: bool) -> Vec<String> {
    let all = node.enter(|| firewall_warnings(&Family::ALL, static_chains));
    all.iter().map(ToString::to_string).collect()
}
