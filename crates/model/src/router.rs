//! Turns a Service and its slices into routes.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;

use crate::{
    Abilities, Affinity, Family, Kind, MAX_BACKENDS, MAX_PAIRS, Placement, Policy, PortRoutes,
    Problem, Protocol, Route, Selection, Service, ServicePort, ServiceRoutes, Slice,
    claims::{self, Claim, Claims},
    select::Candidates,
};

/// What routing knows of the node that it routes for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Vantage {
    pub zone: Option<Box<str>>,
    pub node_ips: Vec<IpAddr>,
    pub abilities: Abilities,
}

pub(crate) fn route(
    service: &Service,
    slices: &[Slice],
    vantage: &Vantage,
    claims: &Claims,
) -> ServiceRoutes {
    let abilities = vantage.abilities;
    let mut router = Router { service, claims, abilities, problems: abilities.shortfalls(service) };
    let mut placement = abilities.placement.then(Box::<Placement>::default);
    let mut ports = Vec::with_capacity(service.ports.len());
    let mut local_ready = [None; 2];
    for family in claims::families(service) {
        let admitted = source_ranges(service, family, &vantage.node_ips);
        let admitted = admitted.filter(|_| abilities.source_ranges);
        let mut local_ips = Vec::new();
        for (index, port) in (0..).zip(&service.ports) {
            let candidates = Candidates::merge(slices, family, port, vantage.zone.as_deref());
            local_ips.extend(candidates.local_ready().map(|backend| backend.ip));
            let routes = router.won_frontends(index, port, family, admitted.as_ref());
            if let Some(placement) = &mut placement {
                candidates.place(placement, routes.iter().any(|r| r.policy == Policy::Cluster));
            }
            ports.push(router.port(port, family, &candidates, routes));
        }
        local_ips.sort_unstable();
        local_ips.dedup();
        local_ready[family as usize] = Some(local_ips.len().try_into().unwrap_or(u16::MAX));
    }
    router.problems.extend(limit_pairs(&mut ports));
    for ips in placement.iter_mut().flat_map(|p| [&mut p.local, &mut p.terminating]) {
        ips.sort_unstable();
        ips.dedup();
    }
    let owns = |ip: &IpAddr| {
        claims.winner(Claim::ClusterIp(*ip)).is_some_and(|bid| bid.service == service.name)
    };
    ServiceRoutes {
        name: service.name.clone(),
        ports: ports.into(),
        cluster_ips: service.cluster_ips.iter().copied().filter(owns).collect(),
        health_check_node_port: router.won_health_port(),
        local_ready,
        problems: router.problems.into(),
        placement,
    }
}

struct Router<'a> {
    service: &'a Service,
    claims: &'a Claims,
    abilities: Abilities,
    problems: Vec<Problem>,
}

impl Router<'_> {
    fn port(
        &mut self,
        port: &ServicePort,
        family: Family,
        candidates: &Candidates,
        routes: Vec<Route>,
    ) -> PortRoutes {
        let mut cluster = candidates.cluster();
        if candidates.count() > MAX_BACKENDS && cluster.backends.len() == MAX_BACKENDS {
            self.problems.push(Problem::TooManyBackends { port: port.port, family });
        }
        let needs_local = routes.iter().any(|route| route.policy == Policy::Local);
        let mut local = if needs_local { candidates.local() } else { Selection::default() };
        if !self.abilities.mixed_target_ports {
            for (set, selection) in [(Policy::Cluster, &mut cluster), (Policy::Local, &mut local)] {
                let Some(used) = selection.narrow_to_one_port() else { continue };
                let problem = Problem::MixedTargetPorts { port: port.port, family, used };
                if routes.iter().any(|r| r.policy == set) && !self.problems.contains(&problem) {
                    self.problems.push(problem);
                }
            }
        }
        let has_affinity = self.abilities.affinity != Affinity::Absent;
        let serving = match (port.protocol == Protocol::Udp).then(|| candidates.serving()) {
            Some(serving) if serving == cluster.backends => cluster.backends.clone(),
            other => other.unwrap_or_default(),
        };
        PortRoutes {
            family,
            protocol: port.protocol,
            port: port.port,
            affinity_seconds: self.service.affinity_seconds.filter(|_| has_affinity),
            cluster,
            local,
            serving,
            routes: routes.into(),
        }
    }

    fn won_frontends(
        &mut self,
        index: u32,
        port: &ServicePort,
        family: Family,
        admitted: Option<&Arc<[IpNet]>>,
    ) -> Vec<Route> {
        let service = self.service;
        let mut asked: Vec<_> = claims::frontends(service, port, family).collect();
        // Their bids can stay, since an external IP never wins against another kind of frontend.
        asked.retain(|(_, kind)| *kind != Kind::ExternalIp || self.abilities.external_ips);
        asked.sort_unstable_by_key(|&(frontend, kind)| (kind, frontend));
        asked.dedup();
        let mut routes = Vec::with_capacity(asked.len());
        for (frontend, kind) in asked {
            let Some(winner) = self.claims.winner(Claim::Frontend(frontend)) else { continue };
            if winner.service != service.name {
                let winner = winner.service.clone();
                self.problems.push(Problem::FrontendTaken { frontend, winner });
            } else if (winner.kind, winner.port) == (kind, index) {
                let (policy, forwarding) = self.abilities.treatment(service, kind);
                let source_ranges = admitted.filter(|_| kind == Kind::LoadBalancerIp).cloned();
                routes.push(Route { frontend, kind, policy, forwarding, source_ranges });
            }
        }
        routes
    }

    fn won_health_port(&mut self) -> Option<u16> {
        let port = self.service.health_check_node_port?;
        let winner = &self.claims.winner(Claim::HealthPort(port))?.service;
        if *winner == self.service.name {
            return Some(port);
        }
        self.problems.push(Problem::HealthPortTaken { port, winner: winner.clone() });
        None
    }
}

/// Keeps every frontend, and as many backends for each as [`MAX_PAIRS`] allows.
fn limit_pairs(ports: &mut [PortRoutes]) -> Option<Problem> {
    let widest = |port: &PortRoutes| port.cluster.backends.len().max(port.local.backends.len());
    if ports.iter().map(|port| port.routes.len() * widest(port)).sum::<usize>() <= MAX_PAIRS {
        return None;
    }
    let kept = (MAX_PAIRS / ports.iter().map(|port| port.routes.len()).sum::<usize>()).max(1);
    for selection in ports.iter_mut().flat_map(|port| [&mut port.cluster, &mut port.local]) {
        selection.backends = selection.backends.iter().take(kept).copied().collect();
    }
    Some(Problem::TooManyPairs { kept })
}

fn source_ranges(service: &Service, family: Family, node_ips: &[IpAddr]) -> Option<Arc<[IpNet]>> {
    let mut ranges: Vec<_> =
        service.source_ranges.iter().copied().filter(|net| family.holds(net.addr())).collect();
    if ranges.is_empty() {
        return None;
    }
    // A node that holds the load balancer's address uses it as the source of its own calls.
    if ranges.iter().any(|range| node_ips.iter().any(|ip| range.contains(ip))) {
        let own = service.load_balancer_ips.iter().filter(|ip| family.holds(**ip));
        ranges.extend(own.map(|ip| IpNet::from(*ip)));
    }
    Some(disjoint(ranges).into())
}

/// Sorts the ranges, and leaves out those that lie inside another.
pub(crate) fn disjoint(mut ranges: Vec<IpNet>) -> Vec<IpNet> {
    ranges.iter_mut().for_each(|range| *range = range.trunc());
    ranges.sort_unstable();
    ranges.dedup_by(|later, kept| kept.contains(&*later));
    ranges
}
