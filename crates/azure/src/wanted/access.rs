//! Who may reach a Service. Whatever is malformed here shuts out more, never less.

use std::{collections::BTreeSet, fmt};

use ipnet::IpNet;
use kubelane_model::{Family, Protocol};

use super::{Annotations, NO_FLOATING_IP, annotations::quoted};
use crate::{failure::Failure, names};

pub struct Access {
    /// Each gets a rule of its own.
    tags: Vec<Source>,
    ranges: Vec<IpNet>,
    /// The ports at the destination, by the security group's name for the protocol.
    pub ports: BTreeSet<(&'static str, u16)>,
    /// Everything not allowed is denied, from the virtual network too.
    pub deny: bool,
    /// Floating IP is off, so the destinations are the nodes.
    pub to_nodes: bool,
}

/// The meaning of one allow rule, without its destinations.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grant {
    pub protocol: &'static str,
    pub sources: BTreeSet<Source>,
    pub ports: BTreeSet<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Range(IpNet),
    Tag(String),
}

impl Access {
    /// A `closed` Service is not opened to the Internet for want of other sources.
    pub fn of(notes: &Annotations, closed: bool) -> Self {
        let service = notes.service;
        let to_nodes = notes.flag(NO_FLOATING_IP);
        let port = |port: &kubelane_controller::Port| {
            let number = if to_nodes { port.node_port? } else { port.port };
            Some((Grant::protocol(port.protocol), number))
        };
        let ports = service.ports.iter().filter_map(port).collect();
        let mut access = Self { tags: vec![], ranges: vec![], ports, deny: false, to_nodes };
        if notes.flag(NO_RULES) {
            if !service.source_ranges.is_empty() || annotated(notes).next().is_some() {
                let text = format!("source ranges are not enforced, since {NO_RULES} is set");
                notes.warn("SourceRangesNotEnforced", text);
            }
            return access;
        }
        let spec = service.source_ranges.iter().map(String::as_str);
        let mut ranges = access.read_ranges(notes, "InvalidSourceRanges", spec);
        ranges.extend(access.read_ranges(notes, "InvalidAllowedIPRanges", annotated(notes)));
        access.ranges = IpNet::aggregate(&ranges);
        access.read_tags(notes);
        if notes.flag(DENY) {
            access.deny |= !ranges.is_empty();
            if !access.deny {
                notes.ignore(&[DENY], "there are no source ranges");
            }
        }
        if !closed && !access.deny && access.tags.is_empty() && ranges.is_empty() {
            access.tags.push(Source::Tag("Internet".into()));
        }
        access
    }

    pub fn check(&self, notes: &Annotations) -> Result<(), Failure> {
        let in_spec = !notes.service.source_ranges.is_empty();
        if in_spec && annotated(notes).any(|text| range(text).is_some()) {
            return Err(Failure::invalid(format!(
                "spec.loadBalancerSourceRanges cannot be set together with the annotation {} or \
                 {}; keep one",
                RANGES[0], RANGES[1]
            )));
        }
        Ok(())
    }

    pub fn needs_rules(&self) -> bool {
        self.deny || !self.tags.is_empty() || !self.ranges.is_empty()
    }

    pub fn grants(&self, family: Family) -> Vec<Grant> {
        let ranges = self.ranges.iter().filter(|range| family.holds(range.addr()));
        let mut sets: Vec<_> = self.tags.iter().map(|tag| BTreeSet::from([tag.clone()])).collect();
        sets.push(ranges.copied().map(Source::Range).collect());
        let mut grants = Vec::new();
        for protocol in Protocol::ALL.map(Grant::protocol) {
            let ports = self.ports.iter().filter(|(own, _)| *own == protocol);
            let ports: BTreeSet<_> = ports.map(|(_, port)| *port).collect();
            for sources in sets.iter().filter(|set| !set.is_empty() && !ports.is_empty()) {
                grants.push(Grant { protocol, sources: sources.clone(), ports: ports.clone() });
            }
        }
        grants
    }

    fn read_ranges<'a>(
        &mut self,
        notes: &Annotations,
        reason: &'static str,
        texts: impl Iterator<Item = &'a str>,
    ) -> Vec<IpNet> {
        let (valid, invalid): (Vec<_>, Vec<_>) = texts.partition(|text| range(text).is_some());
        self.shut(notes, reason, &invalid, "a CIDR without host bits");
        valid.into_iter().filter_map(range).collect()
    }

    fn read_tags(&mut self, notes: &Annotations) {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-*/:".contains(c);
        let (valid, mut invalid): (Vec<_>, Vec<_>) =
            notes.list(TAGS).partition(|tag| tag.chars().all(allowed));
        invalid.extend(notes.raw(TAGS).filter(|_| valid.is_empty() && invalid.is_empty()));
        self.shut(notes, "InvalidAllowedServiceTags", &invalid, "a service tag");
        self.tags = valid.into_iter().map(Source::parse).collect();
    }

    fn shut(&mut self, notes: &Annotations, reason: &'static str, invalid: &[&str], what: &str) {
        if !invalid.is_empty() {
            self.deny = true;
            let list = quoted(&invalid.join(","));
            notes.warn(
                reason,
                format!("{list} is not {what}; all but the valid sources are denied"),
            );
        }
    }
}

impl Grant {
    pub fn protocol(protocol: Protocol) -> &'static str {
        match protocol {
            Protocol::Tcp => "Tcp",
            Protocol::Udp => "Udp",
            Protocol::Sctp => "*",
        }
    }

    pub fn rule_name(&self, family: Family) -> String {
        let (sources, ports) = (sorted(&self.sources).join(","), sorted(&self.ports).join(","));
        let digest = names::digest(&format!("{}_{sources}_{ports}", self.protocol));
        format!("k8s-azure-lb_allow_{}_{digest}", family.as_str())
    }

    /// The sources and the ports, each sorted as text.
    pub fn lists(&self) -> (Vec<String>, Vec<String>) {
        (sorted(&self.sources), sorted(&self.ports))
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sources, ports) = self.lists();
        let from =
            if sources.len() > 4 { format!("{} ranges", sources.len()) } else { sources.join(",") };
        write!(f, "allow {} {} from {from}", self.protocol, ports.join(","))
    }
}

impl Source {
    pub fn parse(text: &str) -> Self {
        range(text).map_or_else(|| Self::Tag(text.into()), Self::Range)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Tag(tag) => tag.fmt(f),
        }
    }
}

/// An empty entry is kept, and counts as invalid: a template that gave nothing must not open all.
fn annotated<'a>(notes: &Annotations<'a>) -> impl Iterator<Item = &'a str> {
    RANGES.into_iter().filter_map(|key| notes.raw(key)).flat_map(|list| list.split(','))
}

fn range(text: &str) -> Option<IpNet> {
    text.trim().parse().ok().filter(|range: &IpNet| range.trunc() == *range)
}

fn sorted(items: &BTreeSet<impl ToString>) -> Vec<String> {
    let mut texts: Vec<_> = items.iter().map(ToString::to_string).collect();
    texts.sort();
    texts
}

const RANGES: [&str; 2] = ["azure-allowed-ip-ranges", "load-balancer-source-ranges"];
const TAGS: &str = "azure-allowed-service-tags";
const DENY: &str = "azure-deny-all-except-load-balancer-source-ranges";
const NO_RULES: &str = "azure-disable-load-balancer-nsg-rule";
