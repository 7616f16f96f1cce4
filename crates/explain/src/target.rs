//! What the user asks about.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use kubelane_model::{
    Frontend, Origin, PortRange, PortState, Protocol, ServicePort, parse_ip, quote,
};
use kubelane_source::wire;

#[derive(Clone, Debug, PartialEq)]
pub enum TargetArg {
    /// The port is a name or a number.
    Service {
        namespace: Option<String>,
        name: String,
        port: Option<String>,
        /// As in `svc/web`, but not in the DNS name `web.svc`.
        namespace_may_be_kind: bool,
    },
    Address(AddressArg),
}

/// With no IP, a node port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressArg {
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
}

impl FromStr for TargetArg {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let target = AddressArg::parse(text).map(Self::Address).or_else(|| Self::service(text));
        target.ok_or_else(|| {
            format!("{} is not NAMESPACE/NAME, a Service's name, IP:PORT or :NODEPORT", quote(text))
        })
    }
}

/// Whether kubectl takes this word for the kind Service. It may be a namespace's name too.
pub fn names_the_kind(word: &str) -> bool {
    ["svc", "service", "services"].contains(&word)
}

impl TargetArg {
    fn service(text: &str) -> Option<Self> {
        let (text, port) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let text = text.to_lowercase();
        let labels: Vec<_> = text.split('.').collect();
        let (namespace, name) = match (text.split_once('/'), &labels[..]) {
            (Some((namespace, name)), _) => (Some(namespace), name),
            (None, [name]) => (None, *name),
            (None, [name, namespace] | [name, namespace, "svc", ..]) => (Some(*namespace), *name),
            _ => return None,
        };
        let is_label = |text: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
            (1..=253).contains(&text.len()) && text.chars().all(is_allowed)
        };
        let is_valid = [namespace, Some(name), port].into_iter().flatten().all(is_label);
        let namespace_may_be_kind = text.contains('/') && namespace.is_some_and(names_the_kind);
        let (namespace, port) = (namespace.map(Into::into), port.map(Into::into));
        is_valid.then(|| Self::Service {
            namespace,
            name: name.into(),
            port,
            namespace_may_be_kind,
        })
    }
}

impl AddressArg {
    fn parse(text: &str) -> Option<Self> {
        let (text, protocol) = match text.split_once('/') {
            Some((text, name)) => (text, Some(Protocol::from_name(name)?)),
            None => (text, None),
        };
        let host = |text: &str| {
            let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
            parse_ip(bare.unwrap_or(text))
        };
        if let Some(ip) = host(text) {
            return Some(Self { ip: Some(ip), port: None, protocol });
        }
        let (ip, port) = text.rsplit_once(':')?;
        let ip = if ip.is_empty() { None } else { Some(host(ip)?) };
        Some(Self { ip, port: Some(port.parse().ok().filter(|port| *port != 0)?), protocol })
    }

    /// Whether the Service names this address, even if another Service has won it.
    pub fn is_claimed_by(&self, service: &wire::Service) -> bool {
        let is_port = |number: i32| self.port.is_none_or(|port| number == i32::from(port));
        let has_protocol = |port| self.protocol.is_none_or(|own| own.as_str() == protocol_of(port));
        let mut ports = service.spec.ports.iter().filter(|port| has_protocol(port));
        match self.ip {
            Some(ip) => addresses(service).any(|own| own == ip) && ports.any(|p| is_port(p.port)),
            None => {
                is_port(service.spec.health_check_node_port) || ports.any(|p| is_port(p.node_port))
            }
        }
    }

    /// Whether one of these ranges holds the port, in a protocol that is not `taken`.
    pub fn is_in(&self, ranges: &[PortRange], taken: &[Protocol]) -> bool {
        ranges.iter().any(|PortRange { protocol, ports }| {
            self.port.is_none_or(|port| ports.contains(&port))
                && self.protocol.is_none_or(|own| own == *protocol)
                && !taken.contains(protocol)
        })
    }
}

impl fmt::Display for AddressArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.ip, self.port) {
            (Some(ip), Some(port)) => SocketAddr::new(ip, port).fmt(f)?,
            (Some(ip), None) => ip.fmt(f)?,
            (None, port) => write!(f, "node port {}", port.unwrap_or_default())?,
        }
        self.protocol.map_or(Ok(()), |protocol| write!(f, "/{protocol}"))
    }
}

pub fn protocol_of(port: &wire::ServicePort) -> &str {
    if port.protocol.is_empty() { "TCP" } else { &port.protocol }
}

/// The protocols in which the spec has a port of this number.
pub fn protocols_at(service: &wire::Service, number: u16) -> impl Iterator<Item = Protocol> {
    let ports = service.spec.ports.iter().filter_map(|port| port.parse().ok());
    ports.filter(move |port| port.port == number).map(|port| port.protocol)
}

/// Every IP address that a Service names as its own.
pub fn addresses(service: &wire::Service) -> impl Iterator<Item = IpAddr> {
    let cluster = service.spec.cluster_ips.iter().chain([&service.spec.cluster_ip]);
    cluster.filter_map(|text| parse_ip(text)).chain(external_addresses(service))
}

/// Those that the API server lets several Services have.
pub fn external_addresses(service: &wire::Service) -> impl Iterator<Item = IpAddr> {
    let ingress = service.status.load_balancer.ingress.iter().map(|ingress| &ingress.ip);
    service.spec.external_ips.iter().chain(ingress).filter_map(|text| parse_ip(text))
}

/// The part of a Service that is explained. The default is all of it.
#[derive(Clone, Debug, Default)]
pub struct PathFilter {
    pub port: Option<String>,
    pub address: Option<AddressArg>,
    /// The node's own address, at which a node port was asked for.
    pub node_ip: Option<IpAddr>,
    pub from: Option<ClientArg>,
    /// Whether that client was named as a pod.
    pub is_from_pod: bool,
    /// The protocols in which some spec has the port that was asked for. It wins over any range.
    pub taken: Vec<Protocol>,
}

impl PathFilter {
    pub fn has_port(&self, port: &ServicePort, state: &PortState) -> bool {
        let is_taken = state.ranges.is_some() && self.taken.contains(&state.protocol);
        let has = |number| state.covers(number) && !is_taken;
        let at_address = self.address.filter(|_| state.ranges.is_some()).and_then(|it| it.port);
        at_address.is_none_or(has)
            && self.port.as_deref().is_none_or(|it| *it == *port.name || it.parse().is_ok_and(has))
    }

    pub fn has_frontend(&self, frontend: Frontend) -> bool {
        self.address.is_none_or(|AddressArg { ip, port, protocol }| {
            ip.map_or(frontend.is_node_port(), |ip| ip == frontend.ip)
                && port.is_none_or(|port| port == frontend.port || frontend.is_range())
                && protocol.is_none_or(|protocol| protocol == frontend.protocol)
                && self.node_ip.is_none_or(|ip| frontend.family().holds(ip))
        })
    }

    pub fn source(&self) -> Option<IpAddr> {
        if let Some(ClientArg::At(ip, _)) = self.from { Some(ip) } else { None }
    }

    pub fn source_port(&self) -> Option<u16> {
        if let Some(ClientArg::At(_, port)) = self.from { port } else { None }
    }
}

/// The value of `--from`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClientArg {
    Any(Origin),
    /// Only the scheduler `hash-flow` needs the port.
    At(IpAddr, Option<u16>),
}

impl FromStr for ClientArg {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text {
            "pod" => Self::Any(Origin::Pod),
            "node" => Self::Any(Origin::Node),
            "outside" => Self::Any(Origin::Outside),
            _ => match AddressArg::parse(text) {
                Some(AddressArg { ip: Some(ip), port, protocol: None }) => Self::At(ip, port),
                _ => {
                    let expected = "pod, node, outside, pod/NAME, IP or IP:PORT";
                    return Err(format!("--from: expected {expected}, found {text:?}"));
                }
            },
        })
    }
}

/// `--from pod/NAME`, or `pod/NAMESPACE/NAME`.
pub struct PodArg {
    pub namespace: Option<String>,
    pub name: String,
}

impl PodArg {
    pub fn parse(text: &str) -> Option<Self> {
        let (_, rest) = text.split_once('/').filter(|it| ["po", "pod", "pods"].contains(&it.0))?;
        let (namespace, name) = rest.split_once('/').map_or((None, rest), |(a, b)| (Some(a), b));
        let is_whole = namespace != Some("") && !name.is_empty();
        is_whole.then(|| Self { namespace: namespace.map(Into::into), name: name.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_target_is_read() {
        let read = |text: &str| match text.parse() {
            Ok(TargetArg::Address(address)) => address.to_string(),
            Ok(TargetArg::Service { namespace, name, port, .. }) => {
                [namespace, Some(name), port].map(Option::unwrap_or_default).join("|")
            }
            Err(_) => "refused".into(),
        };
        for (text, meaning) in [
            ("web", "|web|"),
            ("Shop/Web", "shop|web|"),
            ("shop/udp", "shop|udp|"),
            ("web.shop:http", "shop|web|http"),
            ("web.shop.svc.cluster.local.:80", "shop|web|80"),
            ("10.96.0.1", "10.96.0.1"),
            ("10.96.0.1:53/udp", "10.96.0.1:53/UDP"),
            ("[fd00::1]:80", "[fd00::1]:80"),
            ("fd00::1:80", "fd00::1:80"),
            (":30080", "node port 30080"),
        ] {
            assert_eq!(read(text), meaning);
        }
        for text in ["", ":", ":0", "10.0.0.1:65536", "10.0.0.256:80", "a/b/c", "a/", "a,b=c"] {
            assert_eq!(read(text), "refused", "{text}");
        }
    }
}
