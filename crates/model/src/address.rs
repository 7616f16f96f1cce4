//! Addresses, and reading them as Kubernetes does.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Reads an address. Leading zeros are decimal, and an IPv4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    if text.contains(':') {
        return text.parse::<Ipv6Addr>().ok().map(|ip| ip.to_canonical());
    }
    let mut parts = text.split('.');
    let mut octets = [0; 4];
    for octet in &mut octets {
        *octet = decimal(parts.next()?)?;
    }
    parts.next().is_none().then(|| octets.into())
}

/// Reads a CIDR, clearing any host bits.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, prefix) = text.split_once('/')?;
    let (ip, prefix) = (parse_ip(address)?, decimal(prefix)?);
    let mapped = ip.is_ipv4() && address.contains(':');
    let prefix = if mapped { prefix.checked_sub(96)? } else { prefix };
    IpNet::new(ip, prefix).ok().map(|net| net.trunc())
}

/// Where clients send their traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    /// For a node port, the family's unspecified address.
    pub ip: IpAddr,
    pub protocol: Protocol,
    /// 0 for a Service's [port ranges](crate::PortState::ranges).
    pub port: u16,
}

impl Frontend {
    pub fn node_port(family: Family, protocol: Protocol, port: u16) -> Self {
        Self { ip: family.unspecified(), protocol, port }
    }

    pub fn is_node_port(&self) -> bool {
        self.ip.is_unspecified()
    }

    pub fn is_range(&self) -> bool {
        self.port == 0
    }

    pub fn family(&self) -> Family {
        Family::of(self.ip)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_node_port() {
            return write!(f, "{} node port {}/{}", self.family(), self.port, self.protocol);
        }
        if self.is_range() {
            return write!(f, "{} port ranges/{}", self.ip, self.protocol);
        }
        write!(f, "{}/{}", SocketAddr::new(self.ip, self.port), self.protocol)
    }
}

/// Where traffic ends up. Smaller than a `SocketAddr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Backend {
    pub ip: IpAddr,
    /// 0 behind a port range, where a connection keeps its port.
    pub port: u16,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            0 => self.ip.fmt(f),
            port => SocketAddr::new(self.ip, port).fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn holds(self, ip: IpAddr) -> bool {
        self == Self::of(ip)
    }

    pub fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// The name that Kubernetes uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A transport protocol. The discriminant is its IANA number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| *protocol as u8 == number)
    }

    /// In any case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.as_str().eq_ignore_ascii_case(name))
    }

    /// The name that Kubernetes uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Unlike `str::parse`, refuses a sign.
fn decimal(text: &str) -> Option<u8> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn legacy_spellings_read_as_in_kubernetes() {
        assert_eq!(parse_ip("010.0.0.001"), "10.0.0.1".parse().ok());
        assert_eq!(parse_ip("::ffff:10.0.0.1"), "10.0.0.1".parse().ok());
        assert_eq!(parse_cidr("10.1.2.3/16"), "10.1.0.0/16".parse().ok());
        assert_eq!(parse_cidr("::ffff:10.1.2.3/112"), "10.1.0.0/16".parse().ok());
        assert_eq!(parse_cidr("fd00::1/64"), "fd00::/64".parse().ok());
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in ["", "1.2.3", "1.2.3.4.5", "1.2.3.256", "+1.2.3.4", "1..2.3", "fe80::1%eth0"] {
            assert_eq!(parse_ip(text), None, "{text}");
        }
        for text in ["10.0.0.0", "10.0.0.0/33", "10.0.0.0/", "fd00::/129"] {
            assert_eq!(parse_cidr(text), None, "{text}");
        }
    }
}
