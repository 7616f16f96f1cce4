//! One EndpointSlice, converted once and cut down, since the table holds all of a cluster's.

use std::{mem, net::IpAddr};

use kubelane_model::{Name, NodeHint, Slice};
use kubelane_source::{EXCLUDING_LABELS, Flaw, Resource, name_of, wire};

pub struct SliceFacts {
    pub name: Name,
    /// As the proxy takes it on a node that it does not name. None if the proxy does not use it.
    pub model: Option<Slice>,
    /// The first flaw that the proxy would log.
    pub flaw: Option<Flaw>,
    pub excluding_label: Option<&'static str>,
    pub holds_names: bool,
    pub endpoints: Box<[EndpointFacts]>,
}

pub struct EndpointFacts {
    pub address: Option<IpAddr>,
    pub is_ready: bool,
    pub is_serving: bool,
    pub is_terminating: bool,
    pub pod: Option<Box<str>>,
    pub node: Option<Box<str>>,
    pub for_nodes: Box<[Box<str>]>,
    pub has_zone_hint: bool,
}

impl SliceFacts {
    pub fn new(mut slice: wire::Slice) -> Self {
        let name = name_of(&slice.metadata);
        let endpoints = slice.endpoints.iter_mut().map(EndpointFacts::take).collect();
        let excluding_label =
            EXCLUDING_LABELS.into_iter().find(|key| slice.metadata.label(key).is_some());
        let (holds_names, mut flaws) = (slice.address_type == "FQDN", Vec::new());
        let model = slice.convert(&name, "", &mut flaws).map_err(|flaw| flaws.push(flaw));
        let (model, flaw) = (model.ok().flatten(), flaws.into_iter().next());
        Self { name, model, flaw, excluding_label, holds_names, endpoints }
    }

    /// As the proxy on this node takes it.
    pub fn on_node(&self, node: &str) -> Option<Slice> {
        let (mut slice, mut all) = (self.model.clone()?, self.endpoints.iter());
        for endpoint in &mut slice.endpoints {
            // The model has the same order, and lacks only those with a bad address.
            let facts = all.find(|facts| facts.address == Some(endpoint.ip))?;
            endpoint.local = facts.node.as_deref() == Some(node);
            endpoint.node_hint = match &facts.for_nodes[..] {
                [] => NodeHint::Absent,
                names if names.iter().any(|name| **name == *node) => NodeHint::ThisNode,
                _ => NodeHint::OtherNodes,
            };
        }
        Some(slice)
    }
}

impl EndpointFacts {
    /// Takes the names of nodes out of `endpoint`. As the API defines it, an unset condition means
    /// ready and serving.
    fn take(endpoint: &mut wire::Endpoint) -> Self {
        let (address, pod) = (endpoint.ip(), endpoint.pod().map(Into::into));
        let wire::Endpoint { conditions, node_name, hints, .. } = endpoint;
        Self {
            address,
            is_ready: conditions.ready != Some(false),
            is_serving: conditions.serving != Some(false),
            is_terminating: conditions.terminating == Some(true),
            pod,
            node: node_name.take().map(Into::into),
            for_nodes: mem::take(&mut hints.for_nodes).into_iter().map(|h| h.name.into()).collect(),
            has_zone_hint: !hints.for_zones.is_empty(),
        }
    }
}
