//! Finds what else on a Linux node breaks Service traffic, and words it.

use std::{collections::BTreeSet, error::Error, fs, net::IpAddr};

use if_addrs::{IfAddr, Interface};
use ipnet::IpNet;
use kubelane_daemon::logs::chain;
use kubelane_model::{Backend, Family, PortState, Protocol, ServiceState};
use kubelane_nftables::survey::{self, Address, Bridge, Destination, Fate, ForeignChains, Hook};

use super::host::Host;
use crate::{
    check::{NodeCheck, Obstacle, ObstacleKind as Kind, Unchecked, list},
    config::Config,
    preflight::Topic,
    traffic::ConntrackFill,
};

pub fn check_node(config: &Config, services: &[&ServiceState]) -> NodeCheck {
    let mut check = NodeCheck::default();
    let interfaces = check.read("the node's addresses", if_addrs::get_if_addrs());
    let interfaces = interfaces.unwrap_or_default();
    let bridges = check.read("br_netfilter and hairpin mode", survey::bridges());
    check.obstacles.extend(Host::real().conntrack_fill().and_then(full_conntrack));
    for family in Family::ALL {
        let services = Vec::from_iter(services.iter().copied().filter(|it| it.uses(family)));
        if services.is_empty() {
            continue;
        }
        let addresses = interfaces.iter().map(Interface::ip);
        let addresses =
            Vec::from_iter(addresses.filter(|ip| family.holds(*ip) && !ip.is_loopback()));
        let node =
            Node { family, services: &services, interfaces: &interfaces, addresses: &addresses };
        for bridge in bridges.iter().flatten() {
            node.check_bridge(bridge, config, &mut check);
        }
        match ForeignChains::read(family) {
            Ok(chains) => node.check_chains(&chains, &mut check),
            Err(error) => check.skip(Topic::Firewall, "firewalls and others' DNAT", &chain(&error)),
        }
        if check.read("a second proxy", survey::has_two_proxies(family)) == Some(true) {
            services.iter().for_each(|service| check.add(two_proxies(), service));
        }
        node.check_affinity(&mut check);
    }
    check
}

/// The node, in one IP family.
struct Node<'a> {
    family: Family,
    services: &'a [&'a ServiceState],
    interfaces: &'a [Interface],
    /// Those of the interfaces, loopback aside.
    addresses: &'a [IpAddr],
}

impl Node<'_> {
    /// A bridge matters to the Services that have a backend in its subnet.
    fn check_bridge(&self, bridge: &Bridge, config: &Config, check: &mut NodeCheck) {
        let own = self.interfaces.iter().filter(|interface| interface.name == bridge.name);
        let subnets = Vec::from_iter(own.filter_map(subnet));
        let is_behind = |backend: Backend| {
            !self.is_local(backend.ip) && subnets.iter().any(|net| net.contains(&backend.ip))
        };
        let Some(obstacle) = bridge_obstacle(bridge, self.family, config) else { return };
        for service in self.services {
            if self.ports(service).flat_map(PortState::backends).any(is_behind) {
                check.add(obstacle.clone(), service);
            }
        }
    }

    fn check_chains(&self, chains: &ForeignChains, check: &mut NodeCheck) {
        for service in self.services {
            for port in self.ports(service) {
                self.check_frontends(chains, service, port, check);
                for Backend { ip, port: number } in port.backends() {
                    let to =
                        Destination { ip: Address::One(ip), protocol: port.protocol, port: number };
                    let hook = if self.is_local(ip) { Hook::Input } else { Hook::Forward };
                    let fates = chains.fates(hook, to, true).map(|fate| (fate, "Service traffic"));
                    let own = chains.fates(Hook::Output, to, true);
                    let own = own.map(|fate| (fate, "the node's own Service traffic"));
                    for (fate, traffic) in fates.chain(own) {
                        note_fate(fate, traffic, None, service, check);
                    }
                }
            }
            let Some(port) = service.health_check_node_port else { continue };
            let to =
                Destination { ip: Address::Node(self.addresses), protocol: Protocol::Tcp, port };
            for fate in chains.fates(Hook::Input, to, false) {
                let traffic = format!("a load balancer's health checks at port {port}");
                note_fate(fate, &traffic, Some(port), service, check);
            }
        }
    }

    fn check_frontends(
        &self,
        chains: &ForeignChains,
        service: &ServiceState,
        port: &PortState,
        check: &mut NodeCheck,
    ) {
        for frontend in port.frontends.iter().map(|it| it.frontend) {
            let ip = (!frontend.is_node_port()).then_some(frontend.ip);
            let address = ip.map_or(Address::Node(self.addresses), Address::One);
            let to = Destination { ip: address, protocol: frontend.protocol, port: frontend.port };
            let Some(chain) = chains.translator(to, ip.is_none_or(|ip| self.is_local(ip))) else {
                continue;
            };
            let message = format!(
                "A rule in {chain} translates {frontend} before Kubelane's rules see it. The \
                 connections that it matches never reach the Service."
            );
            let fix = "Remove that rule, or give the Service another address or port.";
            check.add(obstacle(Kind::ForeignDnat, message, fix, chain.list_command()), service);
        }
    }

    fn check_affinity(&self, check: &mut NodeCheck) {
        let has_affinity =
            |it: &&&ServiceState| self.ports(it).any(|port| port.affinity_seconds.is_some());
        let mut services = self.services.iter().filter(has_affinity).peekable();
        if services.peek().is_none() {
            return;
        }
        let full = check.read("the room for affinity", survey::full_affinity_map(self.family));
        let Some((map, size)) = full.flatten() else { return };
        let message = format!(
            "The map {map} has room for {size} clients, and is full. The new clients of the \
             Services that share it are served without affinity."
        );
        let fix = "Shorten sessionAffinityConfig.clientIP.timeoutSeconds where a Service has many \
                   clients, or use the scheduler hash-client, which remembers nobody.";
        let obstacle = obstacle(Kind::AffinityFull, message, fix, None);
        services.for_each(|service| check.add(obstacle.clone(), service));
    }

    fn ports<'s>(
        &self,
        service: &'s ServiceState,
    ) -> impl Iterator<Item = &'s PortState> + use<'s> {
        let family = self.family;
        service.ports.iter().filter(move |port| port.family == family)
    }

    fn is_local(&self, ip: IpAddr) -> bool {
        self.interfaces.iter().any(|interface| interface.ip() == ip)
    }
}

impl NodeCheck {
    fn read<T>(&mut self, what: &str, outcome: Result<T, impl Error + 'static>) -> Option<T> {
        outcome.map_err(|error| self.skip(Topic::Node, what, &chain(&error))).ok()
    }

    fn skip(&mut self, topic: Topic, what: &str, why: &str) {
        if self.unchecked.iter().all(|known| known.what != what) {
            self.unchecked.push(Unchecked { topic, what: what.into(), why: why.into() });
        }
    }

    /// What hurts several Services in the same way is one obstacle.
    fn add(&mut self, obstacle: Obstacle, service: &ServiceState) {
        let at = self.obstacles.iter().rposition(|known| known.message == obstacle.message);
        let at = at.unwrap_or_else(|| {
            self.obstacles.push(obstacle);
            self.obstacles.len() - 1
        });
        self.obstacles[at].services.insert(service.name.clone());
    }
}

/// `port` is the TCP port to open, if the traffic gets no DNAT.
fn note_fate(
    fate: Fate,
    traffic: &str,
    port: Option<u16>,
    service: &ServiceState,
    check: &mut NodeCheck,
) {
    let (message, fix, command) = match fate {
        Fate::Refused(chain) => (
            format!(
                "A rule in {chain} drops or rejects {traffic}, by its address or port. It may hold \
                 for only some clients."
            ),
            "Unless that is meant, remove the rule.",
            chain.list_command(),
        ),
        Fate::NotAccepted(chain) => (
            format!(
                "The {chain} drops by default, and has no rule that accepts {traffic} as such. \
                 Only the clients that its other rules admit get through."
            ),
            "Add this rule, and keep it in that firewall's own settings.",
            chain.accept_command(port),
        ),
        Fate::Unknown(chain) | Fate::MayReturn(chain) => {
            let why = match fate {
                Fate::MayReturn(_) => "it ends in a drop, and its other rules may return first",
                _ => "it drops by default, and accepts by mark or by a range of ports",
            };
            let what = format!("whether {chain} admits {traffic} from every client");
            return check.skip(Topic::Firewall, &what, why);
        }
    };
    check.add(obstacle(Kind::Firewall, message, fix, command), service);
}

/// Without br_netfilter, a reply from one pod of a bridge to another is never translated back. With
/// it, a packet that is translated to its own sender must leave by the port that it came in by.
fn bridge_obstacle(bridge: &Bridge, family: Family, config: &Config) -> Option<Obstacle> {
    let name = &bridge.name;
    let option = if family == Family::V4 { "iptables" } else { "ip6tables" };
    let option = format!("bridge-nf-call-{option}");
    let value = fs::read_to_string(format!("/proc/sys/net/bridge/{option}")).ok();
    let is_on = |value: &String| value.trim() != "0" || bridge.calls_netfilter[family as usize];
    if !value.as_ref().is_some_and(is_on) {
        let cause = match value {
            Some(_) => format!("net.bridge.{option} is 0"),
            None => "the module br_netfilter is not loaded".into(),
        };
        let message = format!(
            "Pods are on the bridge {name}, and {cause}. A pod's {family} connections time out \
             when the backend is on the same node."
        );
        let fix = "Turn it on, and keep it on in /etc/modules-load.d and /etc/sysctl.d.";
        let command = format!("modprobe br_netfilter && sysctl -w net.bridge.{option}=1");
        // The reply to a masqueraded connection is for the node, and so is routed.
        return (!config.masquerade_all)
            .then(|| obstacle(Kind::BridgeNetfilter, message, fix, command));
    }
    let lacking = bridge.ports.iter().filter(|(_, hairpin)| !hairpin && !bridge.is_promiscuous);
    let lacking = Vec::from_iter(lacking.map(|(port, _)| port.clone()));
    let message = format!(
        "Hairpin mode is off for {} on the bridge {name}. A pod there times out when its own \
         Service sends it to itself.",
        list(&lacking)
    );
    let fix = "Set hairpinMode to true in the network plugin's settings, and restart the pods.";
    let command = "bridge -d link show".to_owned();
    (!lacking.is_empty()).then(|| obstacle(Kind::Hairpin, message, fix, command))
}

fn full_conntrack(ConntrackFill { entries, limit }: ConntrackFill) -> Option<Obstacle> {
    let message = format!(
        "Conntrack holds {entries} of at most {limit} connections. Whenever it is full, the kernel \
         drops new ones."
    );
    let fix = "Raise conntrack.maxPerCore in the proxy's settings, or find the client that opens \
               so many with kubelane top.";
    let command = format!("sysctl -w net.netfilter.nf_conntrack_max={}", limit.saturating_mul(2));
    // A limit of 0 is none.
    (limit > 0 && entries >= limit - limit / 20)
        .then(|| obstacle(Kind::ConntrackFull, message, fix, command))
}

fn two_proxies() -> Obstacle {
    let message = "Both kube-proxy and Kubelane have rules on this node. kube-proxy's come first, \
                   and Kubelane's serve what those leave alone.";
    let fix = "If the node is Kubelane's, take kube-proxy's pod off it. If it has gone back to \
               kube-proxy, remove Kubelane's rules with kubelane proxy --cleanup.";
    obstacle(Kind::SecondProxy, message.into(), fix, None)
}

fn obstacle(
    kind: Kind,
    message: String,
    fix: &str,
    command: impl Into<Option<String>>,
) -> Obstacle {
    Obstacle { kind, message, fix: fix.into(), command: command.into(), services: BTreeSet::new() }
}

fn subnet(interface: &Interface) -> Option<IpNet> {
    let length = match &interface.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    IpNet::new(interface.ip(), length).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its limit is the whole machine's, so no test may fill the real one.
    #[test]
    fn conntrack_counts_as_full_from_95_in_100() {
        for (entries, limit, is_full) in
            [(949, 1000, false), (950, 1000, true), (1001, 1000, true), (5, 0, false)]
        {
            assert_eq!(full_conntrack(ConntrackFill { entries, limit }).is_some(), is_full);
        }
    }
}
