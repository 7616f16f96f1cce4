//! Looks for what is wrong with a Service or may surprise.

mod drift;
mod endpoints;
mod service;
mod source_ranges;
mod steering;
mod traffic;

pub use self::{
    drift::{cloud_findings, data_plane_finding, obstacle_finding},
    service::service_findings,
};
use super::on_node::ServiceOnNode;
use crate::{report::Finding, wording::group};

impl ServiceOnNode<'_> {
    /// Each finding once. It names its ports, unless it holds for all.
    pub fn findings(&self) -> Vec<Finding> {
        let (ports, mut of_ports) = (self.ports(), Vec::new());
        for port in &ports {
            let (number, protocol) = (port.report.numbers(), port.state.protocol);
            let label = match self.service.cluster_ips.len() {
                1 => format!("{number}/{protocol}"),
                _ => format!("{number}/{protocol} over {}", port.state.family),
            };
            let mut found = vec![
                self.endpoint_finding(port),
                self.ignored_hints(port),
                self.backend_is_node(port),
                self.no_ipv6(port),
            ];
            found.extend(self.unusable_parts(port).map(Some));
            for frontend in &port.report.frontends {
                found.push(self.no_local_endpoints(port, frontend));
                found.push(self.source_ranges(port, frontend));
                found.push(self.closed_node_port(frontend));
            }
            of_ports.extend(found.into_iter().flatten().map(|finding| (finding, label.clone())));
        }
        let mut findings = Vec::new();
        for (finding, mut labels) in group(of_ports) {
            labels.dedup();
            let is_everywhere = labels.len() == ports.len();
            findings.push(if is_everywhere {
                finding
            } else {
                Finding { ports: labels, ..finding }
            });
        }
        findings.extend(self.slice_findings());
        findings.extend(self.problem_findings());
        findings.extend(self.unserved_family());
        findings.extend(self.proxied_source_ranges());
        findings.extend(self.annotated_source_ranges());
        findings
    }
}
