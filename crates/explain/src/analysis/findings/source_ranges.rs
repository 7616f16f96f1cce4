//! Which clients `loadBalancerSourceRanges` and its annotations block, and where.

use kubelane_model::{Kind, Origin, parse_cidr, parse_ip};

use crate::{
    analysis::{on_node::ServiceOnNode, paths::TracedPort},
    report::{Code, Finding, FrontendReport, PathReason, Severity::*},
    target::ClientArg,
    wording::some_of,
};

impl ServiceOnNode<'_> {
    pub fn source_ranges(&self, port: &TracedPort, frontend: &FrontendReport) -> Option<Finding> {
        let allowed = &self.service.source_ranges;
        let is_guarded = frontend.kind == Kind::LoadBalancerIp && !allowed.is_empty();
        if !is_guarded || !self.node.profile.capabilities.source_ranges {
            return None;
        }
        let family = port.state.family;
        if frontend.source_ranges.is_none() {
            let message = format!(
                "loadBalancerSourceRanges has no {family} range, so the node admits every {family} \
                 client."
            );
            let fix = format!("Add an {family} range.");
            return Some(Code::SOURCE_RANGES.finding(Warning, &message, &fix).command(self.edit()));
        }
        let ranges = some_of(allowed.iter().filter(|range| family.holds(range.addr())));
        let is_refused = frontend.paths.iter().any(|path| path.reason == PathReason::SourceRanges);
        let is_certain = is_refused && self.is_only_node;
        let client = match self.filter.from {
            Some(ClientArg::At(source, _)) => is_refused.then(|| source.to_string())?,
            Some(ClientArg::Any(Origin::Pod)) if is_certain => "Every pod".into(),
            Some(ClientArg::Any(Origin::Node)) if is_certain => "The node".into(),
            _ => {
                let message = format!(
                    "The load balancer's address admits only {ranges}. It drops other clients, \
                     pods and nodes too. The Service's other addresses are not guarded."
                );
                return Some(Code::SOURCE_RANGES.finding(Note, &message, TEST_A_CLIENT));
            }
        };
        Some(self.client_blocked(
            &client,
            &ranges,
            "the load balancer's address drops its connections",
        ))
    }

    /// A load balancer that proxies has no frontend on the nodes, so it alone can apply the ranges.
    pub fn proxied_source_ranges(&self) -> Option<Finding> {
        let (allowed, filter) = (&self.service.source_ranges, self.filter);
        if allowed.is_empty()
            || !self.asks_about_load_balancer()
            || !self.service.load_balancer_ips.is_empty()
        {
            return None;
        }
        let ranges = some_of(allowed.iter());
        let Some(source) = filter.source() else {
            let message = format!(
                "The load balancer is asked to admit only {ranges}. No node serves its address, so \
                 that is left to the cloud."
            );
            return Some(Code::SOURCE_RANGES.finding(Note, &message, TEST_A_CLIENT));
        };
        let effect = "the cloud is asked to drop its connections to the load balancer";
        let is_admitted = allowed.iter().any(|range| range.contains(&source));
        (!is_admitted).then(|| self.client_blocked(&source.to_string(), &ranges, effect))
    }

    /// Only a cloud's controller reads these annotations. As under kube-proxy, nodes do not.
    pub fn annotated_source_ranges(&self) -> Option<Finding> {
        if !self.service.source_ranges.is_empty() || !self.asks_about_load_balancer() {
            return None;
        }
        let metadata = &self.facts.service.metadata;
        let given =
            ANNOTATIONS.into_iter().filter_map(|key| Some((key, metadata.annotation(key)?)));
        let (keys, lists): (Vec<_>, Vec<_>) = given.unzip();
        let entries = lists.iter().flat_map(|list| list.split(','));
        let allowed = Vec::from_iter(entries.filter_map(|entry| parse_cidr(entry.trim())));
        if allowed.is_empty() {
            return None;
        }
        let nodes_serve_it = !self.service.load_balancer_ips.is_empty();
        let mut message = format!(
            "By {}, the cloud is asked to admit only {}.",
            some_of(keys),
            some_of(&allowed)
        );
        // Only Azure knows which addresses a tag stands for.
        let tags = metadata.annotation("service.beta.kubernetes.io/azure-allowed-service-tags");
        if tags.is_some() {
            message += " Azure also admits the service tags that another annotation names.";
        }
        if nodes_serve_it {
            message += " Nodes do not enforce that, so the cluster's own pods and nodes get in.";
        }
        let is_outside = |ip: &_| !nodes_serve_it || self.origin_of(*ip) == Origin::Outside;
        let Some(source) = self.filter.source().filter(|ip| tags.is_none() && is_outside(ip))
        else {
            let fix = "Test an outside client with --from IP. To have the nodes enforce the ranges \
                       too, move them to loadBalancerSourceRanges.";
            return Some(Code::SOURCE_RANGES.finding(Note, &message, fix));
        };
        if allowed.iter().any(|range| range.contains(&source)) {
            return None;
        }
        // It is no error, since not every load balancer heeds them.
        let message = format!("{source} is outside the load balancer's source ranges. {message}");
        let fix = "Add a range that holds the client to the annotation.";
        Some(Code::SOURCE_RANGES.finding(Warning, &message, fix).command(self.edit()))
    }

    fn asks_about_load_balancer(&self) -> bool {
        self.facts.service.status.load_balancer.ingress.iter().any(|ingress| {
            self.filter.address.is_none_or(|at| at.ip.is_some() && at.ip == parse_ip(&ingress.ip))
        })
    }

    fn client_blocked(&self, client: &str, ranges: &str, effect: &str) -> Finding {
        let message =
            format!("{client} is outside loadBalancerSourceRanges ({ranges}), so {effect}.");
        let fix = "Add a range that holds the client.";
        Code::SOURCE_RANGES.finding(Error, &message, fix).command(self.edit())
    }
}

const ANNOTATIONS: [&str; 2] = [
    "service.beta.kubernetes.io/load-balancer-source-ranges",
    "service.beta.kubernetes.io/azure-allowed-ip-ranges",
];
const TEST_A_CLIENT: &str =
    "Test a client with --from IP. To let it in, add it to loadBalancerSourceRanges.";
