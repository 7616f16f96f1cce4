//! Converts EndpointSlices.

use std::{borrow::Cow, collections::HashMap, net::IpAddr, time::SystemTime};

use kubelane_model::{Delta, Endpoint, Event, Family, Name, NodeHint, Slice, SlicePort, parse_ip};

use super::{
    Flaw, Resource, address, annotations::Annotations, is_excluded, or_skip, port, protocol,
};
use crate::{Kind, wire};

impl Resource for wire::Slice {
    type Model = Slice;
    const KIND: Kind = Kind::Slice;
    const EVENT: fn(Delta<Slice>) -> Event = Event::Slice;

    fn convert(
        self,
        name: &Name,
        node_name: &str,
        skipped: &mut Vec<Flaw>,
    ) -> Result<Option<Slice>, Flaw> {
        let Some(service) = self.service_name().filter(|_| !is_excluded(&self.metadata)) else {
            return Ok(None);
        };
        let family = match self.address_type.as_str() {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            "FQDN" => return Ok(None),
            other => return Err(Flaw::new("addressType", other, "IPv4, IPv6 or FQDN")),
        };
        let mut zones = ZoneLists::default();
        let mut endpoints = Vec::with_capacity(self.endpoints.len());
        for endpoint in &self.endpoints {
            let ip = endpoint.addresses.first().map(|text| endpoint_ip(text, family));
            let Some(ip) = ip.and_then(|ip| or_skip(ip, skipped)) else { continue };
            endpoints.push(Endpoint {
                ip,
                ready: endpoint.conditions.ready.unwrap_or(true),
                serving: endpoint.conditions.serving.unwrap_or(true),
                terminating: endpoint.conditions.terminating.unwrap_or(false),
                local: endpoint.node_name.as_deref() == Some(node_name),
                node_hint: node_hint(&endpoint.hints.for_nodes, node_name),
                zone_hint: zones.index(&endpoint.hints.for_zones),
            });
        }
        let ports = self.ports.iter().filter_map(|port| or_skip(slice_port(port), skipped)?);
        let mut annotations = Annotations::of_slice(&self.metadata);
        Ok(Some(Slice {
            name: name.clone(),
            service: Name::new(&self.metadata.namespace, service),
            family,
            ports: ports.collect(),
            endpoints: endpoints.into(),
            zone_hints: zones.lists.into(),
            triggered: trigger_time(&self.metadata),
            weight: annotations.weight(),
            bad_annotations: annotations.into_bad(),
        }))
    }
}

impl wire::Slice {
    pub fn service_name(&self) -> Option<&str> {
        self.metadata.label("kubernetes.io/service-name").filter(|name| !name.is_empty())
    }
}

impl wire::Endpoint {
    pub fn ip(&self) -> Option<IpAddr> {
        parse_ip(self.addresses.first()?)
    }

    pub fn pod(&self) -> Option<Cow<'_, str>> {
        let wire::Reference { kind, name } = &self.target_ref;
        (matches!(&kind[..], b"Pod" | b"") && !name.is_empty())
            .then(|| String::from_utf8_lossy(name))
    }
}

/// The distinct zone lists of one slice.
#[derive(Default)]
struct ZoneLists<'a> {
    lists: Vec<Box<[Box<str>]>>,
    indexes: HashMap<Vec<&'a str>, u16>,
}

impl<'a> ZoneLists<'a> {
    fn index(&mut self, hints: &'a [wire::Hint]) -> Option<u16> {
        if hints.is_empty() {
            return None;
        }
        let next = u16::try_from(self.lists.len()).ok()?;
        let zones = hints.iter().map(|hint| hint.name.as_str()).collect();
        Some(*self.indexes.entry(zones).or_insert_with_key(|zones| {
            self.lists.push(zones.iter().copied().map(Box::from).collect());
            next
        }))
    }
}

fn endpoint_ip(text: &str, family: Family) -> Result<IpAddr, Flaw> {
    const FIELD: &str = "endpoints.addresses";
    match address(FIELD, text)? {
        ip if family.holds(ip) => Ok(ip),
        _ => Err(Flaw::new(FIELD, text, "of the slice's addressType")),
    }
}

fn node_hint(hints: &[wire::Hint], node_name: &str) -> NodeHint {
    match hints {
        [] => NodeHint::Absent,
        _ if hints.iter().any(|hint| hint.name == node_name) => NodeHint::ThisNode,
        _ => NodeHint::OtherNodes,
    }
}

fn slice_port(wire: &wire::SlicePort) -> Result<Option<SlicePort>, Flaw> {
    let (Some(name), Some(port)) = (&wire.name, port("ports.port", wire.port)?) else {
        return Ok(None);
    };
    let protocol = protocol("ports.protocol", &wire.protocol)?;
    Ok(Some(SlicePort { name: name.as_str().into(), protocol, port }))
}

/// It feeds only a metric, so one that cannot be read is not worth a warning.
fn trigger_time(metadata: &wire::Metadata) -> Option<SystemTime> {
    let text = metadata.annotation("endpoints.kubernetes.io/last-change-trigger-time")?;
    let since_1970 = text.parse::<jiff::Timestamp>().ok()?.as_duration();
    SystemTime::UNIX_EPOCH.checked_add(since_1970.try_into().ok()?)
}
