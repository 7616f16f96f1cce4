//! What else on a node breaks Service traffic, made by the real programs in a namespace of its own.

use std::{path::Path, process::Command};

use kubelane_testbed::{Namespace, Value, json, say_skipped};

use crate::{kubelane, run_in};

/// It has no proxy, and `shop.yaml` says what it would serve as node `a1`.
struct Node(Namespace);

impl Node {
    fn after(commands: &str) -> Self {
        let node = Self(Namespace::new().unwrap());
        node.run(commands);
        node
    }

    #[track_caller]
    fn run(&self, commands: &str) {
        run_in(&self.0, Command::new("sh").args(["-ec", commands])).text();
    }

    fn report(&self, question: &str) -> Value {
        let line = format!("explain {question} --manifests shop.yaml --node a1 --live -o json");
        run_in(&self.0, &mut kubelane(&line)).json()
    }

    /// The findings about the node, but for the lack of a proxy.
    fn obstacles(&self, question: &str) -> Vec<Value> {
        let mut findings =
            self.report(question)["services"][0]["findings"].as_array().unwrap().clone();
        findings
            .retain(|it| !["dataPlane", "sourceRanges"].contains(&it["code"].as_str().unwrap()));
        findings
    }

    #[track_caller]
    fn expect(&self, question: &str, code: &str, words: &str) -> Value {
        let found = self.obstacles(question);
        let [finding] = &found[..] else { panic!("not one finding with {words:?}: {found:#?}") };
        assert_eq!(finding["code"], code);
        assert!(finding["message"].as_str().unwrap().contains(words), "{finding:#}");
        finding.clone()
    }

    #[track_caller]
    fn expect_none(&self, question: &str) {
        assert_eq!(json!(self.obstacles(question)), json!([]));
    }

    fn run_command_of(&self, finding: &Value) {
        self.run(finding["command"].as_str().unwrap());
    }
}

/// The commands that make the base chain `inet fw CHAIN`.
fn nft(hook: &str, policy: &str, rules: &str) -> String {
    format!(
        "nft 'add table inet fw; add chain inet fw {hook} {{ type filter hook {hook} priority 0; \
         policy {policy}; {rules} }}'"
    )
}

#[test]
fn a_chain_that_drops_by_default_is_named_and_its_fix_ends_the_finding() {
    for (firewall, service, chain) in [
        (nft("forward", "drop", ""), API, "nftables chain inet fw forward"),
        (nft("output", "accept", "reject;"), API, "the node's own Service traffic"),
        (nft("input", "drop", "tcp dport 22 accept;"), WEB, "health checks at port 32000"),
        ("iptables-nft -P FORWARD DROP".into(), API, "iptables-nft chain FORWARD"),
        ("iptables-legacy -w -P INPUT DROP".into(), WEB, "iptables-legacy chain INPUT"),
        (
            "iptables-legacy -w -N last; iptables-legacy -w -A last -j REJECT
             iptables-legacy -w -A FORWARD -j last"
                .into(),
            API,
            "iptables-legacy chain FORWARD",
        ),
    ] {
        let node = Node::after(&firewall);
        let finding = node.expect(service, "firewall", chain);
        // Other tests may hold the lock.
        node.run(&finding["command"].as_str().unwrap().replace("-legacy", "-legacy -w"));
        node.expect_none(service);
    }
}

#[test]
fn a_rule_that_drops_a_backend_is_found_behind_a_jump_and_spares_other_services() {
    for program in ["iptables-nft", "iptables-legacy -w"] {
        let node = Node::after(&format!(
            "{program} -N guard; {program} -A FORWARD -d 10.244.1.3 -j guard
             {program} -A guard -p tcp --dport 8080 -j DROP"
        ));
        node.expect(API, "firewall", "chain guard drops or rejects Service traffic");
        node.expect_none(WEB);
    }
}

#[test]
fn a_rule_for_a_prefix_counts_only_if_it_asks_nothing_that_is_not_understood() {
    let forward = |rule| Node::after(&nft("forward", "accept", rule));
    forward("ip daddr 10.244.0.0/16 drop;").expect(API, "firewall", "drops or rejects");
    forward("ip daddr 10.244.0.0/16 ct state invalid drop;").expect_none(API);
    for program in ["iptables-nft", "iptables-legacy -w"] {
        let node = |rules: &[&str]| {
            let commands = rules.iter().map(|rule| format!("{program} {rule}"));
            let node = Node::after(&Vec::from_iter(commands).join(";"));
            node.run("ip link add one type veth peer two; ip address add 192.168.1.5/24 dev one");
            node
        };
        node(&["-A FORWARD -d 10.244.0.0/16 -j DROP"]).expect(API, "firewall", "drops or rejects");
        node(&["-P FORWARD DROP", "-A FORWARD -d 10.244.0.0/15 -j ACCEPT"]).expect_none(API);
        node(&["-A FORWARD -d 10.244.0.0/16 -s 192.0.2.0/24 -j DROP"]).expect_none(API);
        node(&["-A FORWARD -d 10.244.0.0/16 -i other -j DROP"]).expect_none(API);

        let guard = ["-N guard", "-A guard -d 10.244.0.0/16 -j DROP"];
        let guarded = node(&[guard[0], guard[1], "-A FORWARD -d 10.244.1.3 -j guard"]);
        guarded.expect(API, "firewall", "chain guard");
        guarded.expect_none(WEB);

        let closed = node(&["-A INPUT -d 192.168.0.0/16 -p tcp --dport 32000 -j DROP"]);
        closed.expect(WEB, "firewall", "health checks at port 32000");
        node(&["-A INPUT -d 172.16.0.0/12 -p tcp --dport 32000 -j DROP"]).expect_none(WEB);

        let bridged = node(&["-P INPUT DROP", "-A INPUT -d 192.168.0.0/16 -j ACCEPT"]);
        bridged.expect(WEB, "firewall", "health checks at port 32000");
        node(&["-A FORWARD -d 10.244.0.0/16 -f -j DROP"]).expect_none(API);

        let dnat =
            |more| format!("-t nat -A PREROUTING -d 10.96.0.0/12 {more} -j DNAT --to 192.0.2.9");
        node(&[&dnat("")]).expect(API, "foreignDnat", "chain PREROUTING");
        node(&[&dnat("-p tcp -m multiport --dports 25,587")]).expect_none(API);
        node(&[&dnat("-p tcp --dport 20:25")]).expect_none(API);
    }
}

#[test]
fn a_drop_of_another_protocol_or_of_every_other_address_is_no_finding() {
    for program in ["iptables-nft", "iptables-legacy -w"] {
        let rules = ["-d 10.244.1.3 -p icmp", "-d 10.244.1.3 -p udp", "! -d 10.244.1.3"];
        let rules = rules.map(|rule| format!("{program} -A FORWARD {rule} -j DROP"));
        Node::after(&rules.join(";")).expect_none(API);
    }
}

#[test]
fn a_firewall_that_cannot_be_judged_is_listed_as_not_checked() {
    let node = Node::after(&nft("input", "drop", "tcp dport 30000-32767 accept;"));
    node.expect_none(WEB);
    let skipped = node.report(WEB)["notChecked"].to_string();
    assert!(skipped.contains("Whether nftables chain inet fw input admits"), "{skipped}");
}

#[test]
fn a_drop_at_the_end_of_an_allow_list_does_not_hide_the_rules_after_it() {
    for program in ["iptables-nft", "iptables-legacy -w"] {
        // As ufw begins its input chain.
        let node = Node::after(&format!(
            "{program} -N not-local; {program} -A INPUT -j not-local
             {program} -A not-local -m addrtype --dst-type LOCAL -j RETURN
             {program} -A not-local -j DROP"
        ));
        node.expect_none(WEB);
        let skipped = || node.report(WEB)["notChecked"].to_string();
        assert!(skipped().contains("chain not-local admits"), "{}", skipped());
        node.run(&format!("{program} -P INPUT DROP"));
        node.expect(WEB, "firewall", "chain INPUT drops by default");
        node.run(&format!("{program} -A INPUT -p tcp --dport 32000 -j ACCEPT"));
        node.expect_none(WEB);
    }
}

#[test]
fn dnat_counts_only_where_it_comes_before_ours() {
    let native = |priority: i32, rule: &str| {
        format!(
            "nft 'add table ip other; add chain ip other pre {{ type nat hook prerouting priority \
             {priority}; {rule}; }}'"
        )
    };
    let steal = "ip daddr 10.96.0.3 dnat to 10.9.9.9";
    let node = Node::after(&native(-100, steal));
    node.run_command_of(&node.expect(
        API,
        "foreignDnat",
        "chain ip other pre translates 10.96.0.3:80",
    ));
    node.expect_none(WEB);
    Node::after(&native(-98, steal)).expect_none(API);
    Node::after(&native(-102, "tcp dport 30080 redirect")).expect(WEB, "foreignDnat", "port 30080");

    for program in ["iptables-nft -t nat", "iptables-legacy -w -t nat"] {
        // As hostPorts are made. Ours come first at a local address, and these take no other.
        let node = Node::after(&format!(
            "{program} -N HOSTPORTS; {program} -A PREROUTING -m addrtype --dst-type LOCAL -j HOSTPORTS
             {program} -A HOSTPORTS -p tcp --dport 80 -j DNAT --to-destination 10.9.9.9:80
             {program} -A HOSTPORTS -p tcp --dport 30080 -j DNAT --to-destination 10.9.9.9:80"
        ));
        node.expect_none(WEB);
        node.run(&format!("{program} -A OUTPUT -d 203.0.113.1 -j DNAT --to-destination 10.9.9.9"));
        node.expect(WEB, "foreignDnat", "chain OUTPUT of table nat translates 203.0.113.1:80");
    }
}

#[test]
fn a_bridge_needs_netfilter_and_hairpin_mode_if_a_backend_is_on_it() {
    let node = Node::after(
        "ip link add cni0 up type bridge; ip address add 10.244.1.254/24 dev cni0
         ip link add veth1 up master cni0 type veth peer name eth0",
    );
    if !Path::new("/proc/sys/net/bridge").exists() {
        node.expect(API, "bridgeNetfilter", "br_netfilter is not loaded");
        return say_skipped("this kernel has not loaded br_netfilter");
    }
    let set = |value: &str| node.0.set_sysctl("net.bridge.bridge-nf-call-iptables", value).unwrap();
    set("0");
    node.expect(API, "bridgeNetfilter", "net.bridge.bridge-nf-call-iptables is 0");
    node.expect_none("shop/api --masquerade-all");
    node.run("ip link set cni0 type bridge nf_call_iptables 1");
    node.expect(API, "hairpin", "off for veth1 on the bridge cni0");

    node.run("ip link set cni0 type bridge nf_call_iptables 0; ip link set cni0 promisc on");
    set("1");
    node.expect_none(API);
    node.run("ip link set cni0 promisc off; bridge link set dev veth1 hairpin on");
    node.expect_none(API);

    // As Docker's bridge is.
    set("0");
    node.run("ip address flush dev cni0; ip address add 172.17.0.1/16 dev cni0");
    node.expect_none(API);
}

#[test]
fn a_full_map_of_clients_matters_to_services_with_affinity() {
    let node = Node::after(
        "nft 'add table ip kubelane; add map ip kubelane affinity-clients-7 \
         { type ipv4_addr : mark; size 2; elements = { 10.0.0.1 : 1 }; }'",
    );
    node.expect_none("shop/sticky");
    node.run("nft 'add element ip kubelane affinity-clients-7 { 10.0.0.2 : 1 }'");
    node.expect("shop/sticky", "affinityFull", "affinity-clients-7 has room for 2 clients");
    node.expect_none(API);
}

#[test]
fn kube_proxy_is_a_second_proxy_only_beside_our_table() {
    let node = Node::after("nft add table ip kube-proxy");
    node.expect_none(API);
    node.run("nft add table ip kubelane");
    node.expect(API, "secondProxy", "Both kube-proxy and Kubelane");
}

#[test]
fn without_net_admin_the_firewall_is_listed_as_not_checked() {
    let node = Node::after(&nft("forward", "drop", ""));
    let explain = kubelane("explain shop/api --manifests shop.yaml --node a1 --live");
    let mut command = Command::new("setpriv");
    command.args([
        "--bounding-set=-net_admin",
        "--inh-caps=-net_admin",
        "--ambient-caps=-net_admin",
    ]);
    command.arg(explain.get_program()).args(explain.get_args()).current_dir(crate::folder());
    let shown = run_in(&node.0, &mut command).text();
    assert!(shown.contains("- Firewalls and others' DNAT: cannot"), "{shown}");
}

/// 10.96.0.3:80, to 10.244.1.3:8080.
const API: &str = "shop/api";
/// 203.0.113.1:80 and node port 30080, with the health check at 32000.
const WEB: &str = "shop/web";
