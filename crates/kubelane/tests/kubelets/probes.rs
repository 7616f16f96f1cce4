//! What kube-proxy gives on a node. It passes this table first, and Kubelane must give the same.

use std::{fmt, net::SocketAddr};

use kubelane_testbed::Protocol::{self, Tcp, Udp};

use crate::{
    rig::{Mode, Node},
    workload::{
        PORT,
        Service::{self, Contested, Doomed, Guarded, Local, Plain},
        health_check_port, ingress, web,
    },
};

pub struct Probe {
    pub what: &'static str,
    pub node: Node,
    pub from: Origin,
    pub question: Question,
    pub expected: String,
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { node, what, from, .. } = self;
        match self.question {
            Question::Connect(protocol, to) => {
                write!(f, "{node}: {what}, {from:?} to {to}/{}", protocol.name())
            }
            Question::Healthz(to) => write!(f, "{node}: {what}, {from:?} to {to}"),
            Question::Shell(_) => write!(f, "{node}: {what}"),
        }
    }
}

/// The first three are outside the cluster, and are described with their addresses.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Trusted,
    Outsider,
    Stranger,
    Node,
    /// The node's pod `web`.
    Pod,
}

#[derive(Clone, Copy, Debug)]
pub enum Question {
    Connect(Protocol, SocketAddr),
    Healthz(SocketAddr),
    Shell(&'static str),
}

/// Connections that need no other node.
pub fn near(node: Node) -> Vec<Probe> {
    use Origin::{Outsider, Pod, Trusted};
    let (kept, masqueraded) = (&*web(node), &*format!("{} masqueraded", web(node)));
    let node_port = |service: Service| tcp((node.ip(), service.node_port(node)));
    let rows = [
        ("hairpin", Pod, tcp(Plain.cluster_ip(node)), masqueraded),
        ("node port", Outsider, node_port(Plain), masqueraded),
        ("Local node port", Trusted, node_port(Local), kept),
        ("hostPort", Outsider, tcp((node.ip(), PORT)), &ingress(node)),
    ];
    table(node, &rows)
}

/// Connections that cross the overlay.
pub fn far(node: Node) -> Vec<Probe> {
    use Origin::{Outsider, Pod};
    let far = node.other();
    let (kept, masqueraded) = (&*web(far), &*format!("{} masqueraded", web(far)));
    let node_port = |service: Service| SocketAddr::from((node.ip(), service.node_port(far)));
    let (contested, held) = (tcp(node_port(Contested)), tcp((node.virtual_ip(), PORT)));
    let rows = [
        ("cluster IP", Pod, tcp(Plain.cluster_ip(far)), kept),
        ("cluster IP", Pod, Question::Connect(Udp, Plain.cluster_ip(far)), kept),
        ("cluster IP", Origin::Node, tcp(Plain.cluster_ip(far)), masqueraded),
        ("node port", Outsider, tcp(node_port(Plain)), masqueraded),
        ("node port", Outsider, Question::Connect(Udp, node_port(Plain)), masqueraded),
        ("node port that is a hostPort", Outsider, contested, masqueraded),
        ("node port that is a hostPort", Pod, contested, masqueraded),
        ("node port that is a hostPort", Origin::Node, contested, masqueraded),
        ("local external IP with a hostPort", Outsider, held, masqueraded),
        ("local external IP with a hostPort", Pod, held, masqueraded),
        ("local external IP with a hostPort", Origin::Node, held, masqueraded),
        ("load balancer", Outsider, tcp((node.routed_ip(), PORT)), masqueraded),
    ];
    table(node, &rows)
}

/// What a load balancer asks.
pub fn health(node: Node) -> Vec<Probe> {
    let at = |port| Question::Healthz((node.ip(), port).into());
    let rows = [
        ("the proxy's health", Origin::Trusted, at(10256), "200"),
        ("health check, with a pod", Origin::Trusted, at(health_check_port(node)), "200"),
        ("health check, with none", Origin::Trusted, at(health_check_port(node.other())), "503"),
    ];
    table(node, &rows)
}

/// What the firewall stops, and what a proxy leaves on the host.
pub fn host(node: Node, mode: Mode) -> Vec<Probe> {
    use Origin::{Outsider, Stranger};
    let (kept, masqueraded) = (&*web(node), &*format!("{} masqueraded", web(node)));
    let at = |port| Question::Healthz((node.ip(), port).into());
    let local = tcp((node.ip(), Local.node_port(node)));
    let loopback = tcp(([127, 0, 0, 1], Plain.node_port(node)));
    let has_tables = if node == Node::LEGACY { "no" } else { "yes" };
    let rows = [
        ("INPUT DROP", Outsider, at(10256), "dropped"),
        ("INPUT DROP", Outsider, at(health_check_port(node)), mode.pick("200", "dropped")),
        ("FORWARD DROP", Outsider, local, mode.pick("dropped", kept)),
        ("source ranges", Stranger, tcp((node.routed_ip(), PORT)), "dropped"),
        ("loopback", Origin::Node, loopback, mode.pick(masqueraded, "refused")),
        ("conntrack's timeouts", Origin::Node, Question::Shell(TIMEOUTS), "86400 3600"),
        ("tunnel packets", Origin::Node, Question::Shell(TUNNEL), "sent"),
        ("iptables-nft tables", Origin::Node, Question::Shell(IPTABLES_NFT), has_tables),
    ];
    table(node, &rows)
}

/// What changes once the Service `Doomed` is deleted, and `Guarded` no longer admits `Trusted`.
pub fn withdrawable(node: Node, withdrawn: bool) -> Vec<Probe> {
    let far = node.other();
    let (kept, masqueraded) = (&*web(far), &*format!("{} masqueraded", web(far)));
    let [cluster_ip, node_port, balancer] = match withdrawn {
        false => [kept, masqueraded, masqueraded],
        true => ["dropped", "refused", "dropped"],
    };
    let rows = [
        ("no Service", Origin::Pod, tcp(([10, 96, 99, 1], PORT)), "dropped"),
        ("no Service", Origin::Trusted, tcp((node.ip(), 30999)), "refused"),
        ("deleted Service", Origin::Pod, tcp(Doomed.cluster_ip(far)), cluster_ip),
        ("deleted Service", Origin::Trusted, tcp((node.ip(), Doomed.node_port(far))), node_port),
        ("revoked client", Origin::Trusted, tcp((node.routed_ip(), PORT)), balancer),
    ];
    table(node, &rows)
}

/// The commands that delete and revoke those.
pub fn withdraw(node: Node) -> String {
    let patch = r#"[{"op": "remove", "path": "/spec/loadBalancerSourceRanges/0"}]"#;
    let [doomed, guarded] = [Doomed, Guarded].map(|service| service.name(node));
    format!(
        "kubectl delete service {doomed}\nkubectl patch service {guarded} --type=json -p '{patch}'"
    )
}

fn table(node: Node, rows: &[(&'static str, Origin, Question, &str)]) -> Vec<Probe> {
    let probe = |&(what, from, question, expected): &(_, _, _, &str)| {
        let expected = expected.into();
        Probe { what, node, from, question, expected }
    };
    rows.iter().map(probe).collect()
}

fn tcp(to: impl Into<SocketAddr>) -> Question {
    Question::Connect(Tcp, to.into())
}

const TIMEOUTS: &str =
    "cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_{established,close_wait} | xargs";
/// Names the rig's counters that have counted since the boot: `sent`, `marked` or `masqueraded`.
const TUNNEL: &str = "nft list counters table ip tunnel | awk '/counter/ { c = $2 } /packets [1-9]/ { print c }' | xargs";
const IPTABLES_NFT: &str = "nft list tables | grep -qE 'ip6? (filter|nat)$' && echo yes || echo no";
