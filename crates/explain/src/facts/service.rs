//! One Service, with all that was read about it.

use std::{borrow::Cow, net::IpAddr, rc::Rc};

use kubelane_model::{Name, PortRange, Service, Slice, shell_quote};
use kubelane_source::{Flaw, Resource, name_of, wire};

use super::{
    kinds::{Event, Pod},
    slice::{EndpointFacts, SliceFacts},
};
use crate::{report::EndpointReport, target::external_addresses};

pub struct ServiceFacts {
    pub name: Name,
    pub service: wire::Service,
    /// The other Services of its traffic split.
    pub parts: Box<[Name]>,
    pub port_ranges: Box<[PortRange]>,
    /// Its own, and its parts'.
    pub slices: Vec<Rc<SliceFacts>>,
    /// It is from a dump that lacks its slices, which is not to say that it has none.
    pub endpoints_are_unknown: bool,
    /// Oldest first. None if they could not be read.
    pub events: Option<Vec<Event>>,
    /// One of its pods or, if it has no endpoint, all in its namespace. None if none were read.
    pub pods: Option<Vec<Pod>>,
}

impl ServiceFacts {
    pub fn new(service: wire::Service) -> Self {
        let name = name_of(&service.metadata);
        let annotated = Some(&service).filter(|it| !it.metadata.annotations.is_empty());
        let model = annotated.and_then(served);
        let (parts, port_ranges) =
            model.map(|model| (model.parts().collect(), model.port_ranges)).unwrap_or_default();
        let (slices, endpoints_are_unknown, events, pods) = Default::default();
        Self { name, service, parts, port_ranges, slices, endpoints_are_unknown, events, pods }
    }

    pub fn is_load_balancer(&self) -> bool {
        self.service.spec.r#type == "LoadBalancer"
    }

    pub fn is_headless(&self) -> bool {
        let spec = &self.service.spec;
        spec.cluster_ips.first().unwrap_or(&spec.cluster_ip) == "None"
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &EndpointFacts> {
        self.slices.iter().flat_map(|slice| &slice.endpoints)
    }

    /// Whether a Local policy or topology hints may give each node other backends, or a node may
    /// have to leave its port ranges out.
    pub fn depends_on_node(&self) -> bool {
        self.depends_on_placement()
            || self.has_zone_hints()
            || self.ranged_addresses().next().is_some()
    }

    /// The addresses of its port ranges that could be a node's.
    pub fn ranged_addresses(&self) -> impl Iterator<Item = IpAddr> {
        external_addresses(&self.service).filter(|_| !self.port_ranges.is_empty())
    }

    /// Whether it matters that an endpoint is on the node, or hinted for it.
    pub fn depends_on_placement(&self) -> bool {
        let spec = &self.service.spec;
        spec.internal_traffic_policy == "Local"
            || spec.external_traffic_policy == "Local"
            || self.service.metadata.annotation("preserve-destination") == Some("true")
            || self.endpoints().any(|endpoint| !endpoint.for_nodes.is_empty())
    }

    pub fn has_zone_hints(&self) -> bool {
        self.endpoints().any(|endpoint| endpoint.has_zone_hint)
    }

    /// As kubectl's `-l` takes it. Empty if there is none.
    pub fn selector(&self) -> String {
        let pair = |entry: &wire::Entry| format!("{}={}", text(&entry.key), text(&entry.value));
        self.service.spec.selector.iter().map(pair).collect::<Vec<_>>().join(",")
    }

    /// Those that the proxy uses.
    pub fn used_slices(&self) -> impl Iterator<Item = &Slice> {
        self.slices.iter().flat_map(|slice| &slice.model)
    }

    /// A kubectl command in the Service's namespace.
    pub fn kubectl(&self, words: &[&str]) -> String {
        let words =
            ["kubectl", "-n", self.name.namespace()].into_iter().chain(words.iter().copied());
        words.map(shell_quote).collect::<Vec<_>>().join(" ")
    }
}

/// The Service as the proxy takes it; None if the proxy does not serve it.
pub fn convert(service: &wire::Service, skipped: &mut Vec<Flaw>) -> Result<Option<Service>, Flaw> {
    service.clone().convert(&name_of(&service.metadata), "", skipped)
}

/// The same, where the flaws do not matter.
pub fn served(service: &wire::Service) -> Option<Service> {
    convert(service, &mut Vec::new()).ok()?
}

/// Finds the pod and the node behind an address.
pub struct EndpointIndex<'a>(Vec<(&'a SliceFacts, &'a EndpointFacts)>);

impl<'a> EndpointIndex<'a> {
    pub fn new(facts: &'a ServiceFacts) -> Self {
        let of_slice = |slice: &'a SliceFacts| slice.endpoints.iter().map(move |it| (slice, it));
        let mut entries = Vec::from_iter(facts.slices.iter().map(Rc::as_ref).flat_map(of_slice));
        entries.sort_by_key(|(_, endpoint)| endpoint.address);
        Self(entries)
    }

    /// An address may be shared by pods on the host's network, or by an old pod and a new one.
    pub fn find(
        &self,
        address: IpAddr,
        port: Option<u16>,
        terminating: bool,
    ) -> Option<&'a EndpointFacts> {
        let mismatches = |(slice, endpoint): &&(&SliceFacts, &EndpointFacts)| {
            let mut ports = slice.model.iter().flat_map(|model| &model.ports);
            (!ports.any(|own| Some(own.port) == port), endpoint.is_terminating != terminating)
        };
        let start = self.0.partition_point(|(_, endpoint)| endpoint.address < Some(address));
        let all = self.0[start..].iter().take_while(|(_, it)| it.address == Some(address));
        all.min_by_key(mismatches).map(|(_, endpoint)| *endpoint)
    }

    pub fn describe(
        &self,
        address: IpAddr,
        port: Option<u16>,
        terminating: bool,
    ) -> EndpointReport {
        let found = self.find(address, port, terminating);
        let pod = found.and_then(|endpoint| endpoint.pod.as_deref()).map(Into::into);
        let node = found.and_then(|endpoint| endpoint.node.as_deref()).map(Into::into);
        EndpointReport { address, port, pod, node }
    }
}

pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}
