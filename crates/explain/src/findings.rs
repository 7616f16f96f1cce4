//! What is wrong with a Service or may surprise, each with its cure.

mod endpoints;
mod outside;
mod ranges;
mod routing;
mod service;

use kubelane_model::{Name, Service, Slice};
use kubelane_source::Flaw;
use serde::Serialize;

pub use self::{
    outside::{of_cloud, of_data_plane},
    service::of_service,
};
use crate::{ports::Tracer, show::some_of, subject::Subject, viewpoint::Viewpoint};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub message: String,
    pub cure: String,
    /// A command that shows more, or opens what must change.
    pub command: Option<String>,
    /// Where it holds. Empty for all of them.
    pub ports: Vec<String>,
    pub nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    /// Connections fail.
    Error,
    /// Some may, or a setting has no effect.
    Warning,
    /// It works as written.
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Code {
    NoSlice,
    IgnoredSlice,
    NoEndpoints,
    NoReadyEndpoints,
    OnlyTerminating,
    PortMismatch,
    UndeclaredTargetPort,
    NoLocalEndpoints,
    HintsIgnored,
    SourceRanges,
    FrontendTaken,
    ExternalIpsOff,
    NodePortClosed,
    FamilyUnserved,
    OverLimit,
    Unsupported,
    OtherProxy,
    Headless,
    ExternalName,
    Invalid,
    Deleting,
    PendingLoadBalancer,
    LoadBalancerWarning,
    Cloud,
    CloudDiffers,
    DataPlane,
}

impl Code {
    pub fn title(self) -> &'static str {
        match self {
            Self::NoSlice => "no EndpointSlice",
            Self::IgnoredSlice => "a slice is ignored",
            Self::NoEndpoints => "no endpoint",
            Self::NoReadyEndpoints => "no ready endpoint",
            Self::OnlyTerminating => "all endpoints terminate",
            Self::PortMismatch => "port in no slice",
            Self::UndeclaredTargetPort => "doubtful targetPort",
            Self::NoLocalEndpoints => "no local endpoint",
            Self::HintsIgnored => "hints ignored",
            Self::SourceRanges => "source ranges",
            Self::FrontendTaken => "address taken",
            Self::ExternalIpsOff => "external IPs not served",
            Self::NodePortClosed => "node port closed",
            Self::FamilyUnserved => "IP family not served",
            Self::OverLimit => "too many endpoints",
            Self::Unsupported => "unsupported on Windows",
            Self::OtherProxy => "left to another proxy",
            Self::Headless => "headless",
            Self::ExternalName => "external name",
            Self::Invalid => "invalid field",
            Self::Deleting => "being deleted",
            Self::PendingLoadBalancer => "load balancer pending",
            Self::LoadBalancerWarning => "load balancer warning",
            Self::Cloud => "trouble in the cloud",
            Self::CloudDiffers => "cloud out of step",
            Self::DataPlane => "node out of step",
        }
    }

    fn finding(
        self,
        severity: Severity,
        message: impl Into<String>,
        cure: impl Into<String>,
    ) -> Finding {
        let (message, cure, (ports, nodes)) = (message.into(), cure.into(), Default::default());
        Finding { code: self, severity, message, cure, command: None, ports, nodes }
    }
}

impl Finding {
    fn command(self, command: impl Into<Option<String>>) -> Self {
        Self { command: command.into(), ..self }
    }

    /// The ports and nodes that it is limited to, in words.
    pub fn scope(&self) -> Option<String> {
        let part = |noun: &str, names: &[String]| match names {
            [] => None,
            [one] => Some(format!("{noun} {one}")),
            _ => Some(format!("{noun}s {}", some_of(names))),
        };
        let parts = [part("port", &self.ports), part("node", &self.nodes)];
        parts.into_iter().flatten().reduce(|ports, nodes| format!("{ports}, on {nodes}"))
    }
}

/// A served Service, as one node sees it.
pub struct Seen<'a> {
    pub subject: &'a Subject,
    pub service: &'a Service,
    pub slices: &'a [Slice],
    pub tracer: &'a Tracer<'a, 'a>,
    /// Whether the question is about this node alone.
    pub is_only_node: bool,
}

impl Seen<'_> {
    pub fn findings(&self, flaws: &[(Name, Flaw)]) -> Vec<Finding> {
        let ports = self.tracer.ports();
        let mut found = Vec::<Finding>::new();
        for traced in &ports {
            let (port, protocol) = (traced.port.port, traced.port.protocol);
            let label = match self.service.cluster_ips.len() {
                1 => format!("{port}/{protocol}"),
                _ => format!("{port}/{protocol} over {}", traced.port.family),
            };
            for new in self.of_endpoints(traced).into_iter().chain(self.of_routes(traced)) {
                match found.iter_mut().find(|old| old.message == new.message) {
                    Some(old) if old.ports.contains(&label) => {}
                    Some(old) => old.ports.push(label.clone()),
                    None => found.push(Finding { ports: vec![label.clone()], ..new }),
                }
            }
        }
        found
            .iter_mut()
            .filter(|one| one.ports.len() == ports.len())
            .for_each(|one| one.ports.clear());
        found.extend(self.of_slices(flaws));
        found.extend(self.of_problems());
        found.extend(self.of_families());
        found.extend(self.proxied_ranges());
        found
    }
}

/// Merges what groups of nodes have found.
#[derive(Default)]
pub struct Findings<'a>(Vec<(Finding, Vec<&'a [&'a Viewpoint]>)>);

impl<'a> Findings<'a> {
    pub fn add(&mut self, nodes: &'a [&'a Viewpoint], findings: Vec<Finding>) {
        for finding in findings {
            match self.0.iter_mut().find(|(known, _)| *known == finding) {
                Some((_, groups)) => groups.push(nodes),
                None => self.0.push((finding, vec![nodes])),
            }
        }
    }

    pub fn finish(self, all_nodes: usize) -> Vec<Finding> {
        let place = |(mut finding, groups): (Finding, Vec<&[&Viewpoint]>)| {
            if groups.iter().map(|group| group.len()).sum::<usize>() < all_nodes {
                let names = groups.into_iter().flatten().map(|node| node.name.clone());
                finding.nodes = names.filter(|name| !name.is_empty()).collect();
                finding.nodes.sort();
            }
            finding
        };
        self.0.into_iter().map(place).collect()
    }
}

/// Makes a sentence of a log's or an Event's phrase. A field's name keeps its case.
fn sentence(phrase: &str) -> String {
    let mut text = phrase.trim_end_matches('.').to_owned() + ".";
    let is_word =
        phrase.split(' ').next().is_some_and(|w| w.bytes().all(|b| b.is_ascii_lowercase()));
    if let Some(first) = text.get_mut(..1).filter(|_| is_word) {
        first.make_ascii_uppercase();
    }
    text
}
