//! What a rule does, in either back end, and which rules and chains are kube-proxy's.

use ipnet::IpNet;
use kubelane_model::{Backend, Family, Protocol};

use crate::wire::{address_bytes, read_ip};

/// As much of a rule as we need to know.
#[derive(Debug, Default)]
pub struct Rule {
    pub verdict: Verdict,
    /// Whether some packets do not match.
    pub conditional: bool,
    /// Whether it tests more than the destination, the protocol and one port.
    pub has_other_conditions: bool,
    /// Whether it asks for connections whose destination was translated.
    pub matches_dnat: bool,
    /// The packet mark that it tests or sets.
    pub mark: Option<u32>,
    /// The one destination port that it tests.
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
    /// Whether it is only for a protocol that no Service has, such as ICMP.
    pub is_for_other_protocol: bool,
    /// The destination address, or prefix, that it tests.
    pub destination: Option<IpNet>,
    /// The set, or the list of the match `recent`, that it looks in.
    pub list: Option<String>,
    /// Where it does DNAT to, if that is one fixed address. The port is 0 if it names none.
    pub dnat: Option<Backend>,
    /// Whether it does NAT or redirects, to anywhere.
    pub translates: bool,
    /// Whether that is to the node itself.
    pub redirects: bool,
    /// By its comment, IPVS mode's masquerade of hairpin packets, which looks in an ipset.
    pub is_ipvs_hairpin: bool,
    comment_is_kubernetes: bool,
}

#[derive(Debug, Default, PartialEq)]
pub enum Verdict {
    Accept,
    /// Drop or reject.
    Refuse,
    Jump(String),
    #[default]
    Other,
}

impl Rule {
    /// Takes in one xtables match, which both back ends store alike.
    pub fn note_match(&mut self, name: &[u8], revision: u32, data: &[u8]) {
        if name == b"comment" {
            return self.note_comment(data);
        }
        self.conditional = true;
        if name == b"mark" {
            self.note_mark(data);
        }
        let word = |at| data.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes);
        let ports = match name {
            b"tcp" => Some((Protocol::Tcp, 4)),
            b"udp" => Some((Protocol::Udp, 4)),
            b"sctp" => Some((Protocol::Sctp, 0)),
            _ => None,
        };
        if let Some((protocol, at)) = ports {
            self.protocol = Some(protocol);
            self.port = word(at).filter(|first| word(at + 2) == Some(*first));
        }
        // In `xt_tcp` and `xt_udp`: any source port, and neither flags nor a negation.
        let is_only_port = matches!(name, b"tcp" | b"udp")
            && self.port.is_some()
            && (word(0), word(2)) == (Some(0), Some(u16::MAX))
            && data.iter().skip(8).all(|byte| *byte == 0);
        self.has_other_conditions |= !is_only_port;
        if name == b"recent" {
            let list = until_nul(data.get(RECENT_NAME..).unwrap_or_default());
            self.list = Some(String::from_utf8_lossy(list).into());
        }
        if name == b"conntrack" && revision >= 2 {
            let has = |at, bit| word(at).is_some_and(|word| word & bit != 0);
            self.matches_dnat |= has(conntrack::STATES, conntrack::DNAT)
                && !has(conntrack::INVERTED, conntrack::BY_STATE);
        }
    }

    /// Takes in a test of the destination against `address`, or against its first bytes.
    pub fn note_destination(&mut self, family: Family, address: &[u8], mask: &[u8]) {
        let padded = |bytes: &[u8]| read_ip(&[bytes, &[0; 16]].concat()[..address_bytes(family)]);
        let prefix = padded(address).zip(padded(mask));
        let prefix = prefix.and_then(|(address, mask)| IpNet::with_netmask(address, mask).ok());
        self.has_other_conditions |= prefix.is_none();
        self.destination = prefix.filter(|it| it.prefix_len() > 0);
    }

    pub fn note_protocol(&mut self, number: u8) {
        self.protocol = Protocol::from_number(number);
        self.is_for_other_protocol = self.protocol.is_none();
    }

    /// Takes in an xtables target.
    pub fn note_target(&mut self, family: Family, name: &[u8], data: &[u8]) {
        self.redirects = name == b"REDIRECT";
        self.translates = self.redirects || matches!(name, b"DNAT" | b"NETMAP");
        match name {
            b"REJECT" => self.verdict = Verdict::Refuse,
            b"MARK" => self.note_mark(data),
            b"DNAT" => self.dnat = read_nat_range(family, data),
            _ => {}
        }
    }

    /// The mark comes first in the match, the target and a native mask.
    pub fn note_mark(&mut self, data: &[u8]) {
        self.mark = data.first_chunk().copied().map(u32::from_ne_bytes);
    }

    pub fn note_comment(&mut self, text: &[u8]) {
        self.comment_is_kubernetes |=
            text.starts_with(b"kubernetes ") || text.starts_with(b"kube-proxy firewall rules");
        self.is_ipvs_hairpin |= text.starts_with(b"Kubernetes endpoints dst ip:port, source ip ");
    }

    pub fn jumps_to(&self, chain: &str) -> bool {
        matches!(&self.verdict, Verdict::Jump(target) if target == chain)
    }

    /// For a rule of a built-in chain: whether kube-proxy put it there to reach its Service rules.
    pub fn is_service_jump(&self, table: &str) -> bool {
        self.comment_is_kubernetes
            && matches!(&self.verdict, Verdict::Jump(chain) if is_service_chain(table, chain))
    }
}

/// Whether this chain is kube-proxy's and has to go.
///
/// Four of its chains stay, as none can misdirect traffic and a host may depend on each:
/// `KUBE-FORWARD` and filter's `KUBE-NODEPORTS` let traffic through a firewall, others jump to
/// `KUBE-MARK-MASQ`, and `KUBE-POSTROUTING` acts on that mark ahead of others' source NAT.
pub fn is_service_chain(table: &str, chain: &str) -> bool {
    let Some(name) = chain.strip_prefix("KUBE-") else { return false };
    match (table, name) {
        ("nat" | "filter" | "mangle", "PROXY-CANARY")
        | ("nat", "SERVICES" | "NODEPORTS")
        | ("filter", "SERVICES" | "EXTERNAL-SERVICES" | "PROXY-FIREWALL") => true,
        // Those of IPVS mode.
        ("nat", "NODE-PORT" | "LOAD-BALANCER")
        | ("filter", "NODE-PORT" | "SOURCE-RANGES-FIREWALL" | "IPVS-FILTER" | "IPVS-OUT-FILTER") => {
            true
        }
        // Other programs also name chains KUBE-something, so the whole name must fit.
        ("nat", _) => name.split_once('-').is_some_and(|(kind, hash)| {
            matches!(kind, "SVC" | "SVL" | "EXT" | "FW" | "SEP" | "XLB")
                && hash.len() == 16
                && hash.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'2'..=b'7'))
        }),
        _ => false,
    }
}

/// A C string's bytes.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// The address and first port of a `struct nf_nat_range`, unless it has no address or several.
fn read_nat_range(family: Family, data: &[u8]) -> Option<Backend> {
    let [first, last] = [4, 20].map(|at| read_ip(data.get(at..at + address_bytes(family))?));
    let ip = first.filter(|ip| first == last && !ip.is_unspecified())?;
    Some(Backend { ip, port: u16::from_be_bytes(*data.get(36..)?.first_chunk()?) })
}

/// An offset in `struct xt_recent_mtinfo`.
const RECENT_NAME: usize = 10;
pub const KUBE_NODEPORTS: &str = "KUBE-NODEPORTS";
pub const KUBE_POSTROUTING: &str = "KUBE-POSTROUTING";
pub const KUBE_FORWARD: &str = "KUBE-FORWARD";

/// Offsets and bits of `struct xt_conntrack_mtinfo3`.
pub mod conntrack {
    pub const SIZE: usize = 168;
    pub const MATCHED: usize = 146;
    pub const INVERTED: usize = 148;
    pub const STATES: usize = 150;
    pub const BY_STATE: u16 = 1;
    pub const ESTABLISHED_OR_RELATED: u16 = 0b110;
    pub const DNAT: u16 = 1 << 7;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_in_the_right_table_are_kube_proxys() {
        assert!(is_service_chain("nat", "KUBE-SEP-MQ4W7Q2CV67URU6Q"));
        assert!(is_service_chain("nat", "KUBE-NODEPORTS"));
        for (table, chain) in [
            ("filter", "KUBE-NODEPORTS"),
            ("filter", "KUBE-SEP-MQ4W7Q2CV67URU6Q"),
            ("filter", "KUBE-FIREWALL"),
            ("raw", "KUBE-SERVICES"),
            ("nat", "KUBE-SVC-MINE"),
            ("nat", "KUBE-HP-MQ4W7Q2CV67URU6Q"),
            ("nat", "KUBE-KUBELET-CANARY"),
        ] {
            assert!(!is_service_chain(table, chain), "{table} {chain}");
        }
    }
}
