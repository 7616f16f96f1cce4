//! Routes: for each frontend and origin, where a new connection goes.

use std::{fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;

use crate::{
    Backend, Family, Frontend, MAX_BACKENDS, MAX_PAIRS, Name, Policy, Protocol, Reason, Selection,
};

/// All that this node does for one Service.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceRoutes {
    pub name: Name,
    /// One for each port and family.
    pub ports: Box<[PortRoutes]>,
    /// The cluster IPs whose unused ports this Service has rejected.
    pub cluster_ips: Box<[IpAddr]>,
    pub health_check_node_port: Option<u16>,
    /// Distinct addresses of ready local endpoints, for each family that is served.
    pub local_ready: [Option<u16>; 2],
    pub problems: Box<[Problem]>,
    /// Only for a data plane that asks for it.
    pub placement: Option<Box<Placement>>,
}

/// Where a Service's endpoints are, for a data plane that keeps an object for each address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// Those on this node, sorted.
    pub local: Vec<IpAddr>,
    /// Those elsewhere that terminate, and may still have connections from here. Sorted.
    pub terminating: Vec<IpAddr>,
}

impl ServiceRoutes {
    pub fn routes(&self) -> impl Iterator<Item = (&PortRoutes, &Route)> {
        self.ports.iter().flat_map(|port| port.routes.iter().map(move |route| (port, route)))
    }

    pub fn local_ready(&self, family: Family) -> Option<u32> {
        self.local_ready[family as usize].map(u32::from)
    }
}

/// One port of a Service in one family. Its frontends share backends and affinity.
#[derive(Clone, Debug, PartialEq)]
pub struct PortRoutes {
    pub family: Family,
    pub protocol: Protocol,
    pub port: u16,
    pub affinity_seconds: Option<u32>,
    pub cluster: Selection,
    /// Empty unless a traffic policy is Local.
    pub local: Selection,
    /// Where an existing flow may stay, sorted. Empty unless the protocol is UDP.
    pub serving: Arc<[Backend]>,
    /// Only the frontends that this Service won.
    pub routes: Box<[Route]>,
}

impl PortRoutes {
    /// What happens to a new connection that the route's source ranges admit.
    pub fn path(&self, route: &Route, origin: Origin, node: Masquerading) -> Path<'_> {
        let origin = match origin {
            Origin::Pod if !node.detects_pods => Origin::Outside,
            origin => origin,
        };
        let masquerade = match (route.kind, route.policy) {
            (Kind::ClusterIp, _) => node.all || (node.detects_pods && origin != Origin::Pod),
            (_, Policy::Cluster) => true,
            (_, Policy::Local) => origin == Origin::Node,
        };
        let set = route.set(origin);
        Path { target: self.target(set), set, masquerade, reason: self.selection(set).reason }
    }

    /// The path on a data plane that has one balancer for each frontend, whatever the origin, and
    /// none to refuse with. `direct` is whether it does direct server return for cluster IPs.
    pub fn balanced_path(&self, route: &Route, direct: bool) -> Path<'_> {
        let target = match self.target(route.policy) {
            Target::Reject => Target::Drop,
            target => target,
        };
        let reason = self.selection(route.policy).reason;
        Path { target, set: route.policy, masquerade: !route.is_direct(direct), reason }
    }

    pub fn target(&self, set: Policy) -> Target<'_> {
        match self.selection(set) {
            Selection { backends, .. } if !backends.is_empty() => Target::Backends(backends),
            Selection { reason: Reason::NoLocalEndpoints, .. } => Target::Drop,
            _ => Target::Reject,
        }
    }

    pub fn selection(&self, set: Policy) -> &Selection {
        match set {
            Policy::Cluster => &self.cluster,
            Policy::Local => &self.local,
        }
    }
}

/// One frontend of a port.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub frontend: Frontend,
    pub kind: Kind,
    /// The internal policy for a cluster IP, else the external one.
    pub policy: Policy,
    pub forwarding: Forwarding,
    /// The only sources admitted, sorted and disjoint. None admits all.
    pub source_ranges: Option<Arc<[IpNet]>>,
}

impl Route {
    pub fn admits(&self, source: IpAddr) -> bool {
        self.source_ranges.as_ref().is_none_or(|ranges| ranges.iter().any(|r| r.contains(&source)))
    }

    /// Whether backends answer clients themselves. For cluster IPs that is a setting of the node.
    pub fn is_direct(&self, for_cluster_ips: bool) -> bool {
        if self.kind == Kind::ClusterIp {
            for_cluster_ips
        } else {
            self.forwarding != Forwarding::Nat
        }
    }

    /// The set of backends that serves this origin.
    pub fn set(&self, origin: Origin) -> Policy {
        // The external policy is about a load balancer's choice of node, which these never met.
        if self.kind != Kind::ClusterIp && origin != Origin::Outside {
            return Policy::Cluster;
        }
        self.policy
    }
}

/// How packets get from a frontend to a backend and back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forwarding {
    Nat,
    /// Direct server return: the backend answers the client itself.
    Direct,
    /// Likewise, and the backend sees the frontend's address as the destination.
    Untranslated,
}

/// The kinds of frontend, the strongest claim first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterIp,
    LoadBalancerIp,
    ExternalIp,
    NodePort,
}

/// Where a connection comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Pod,
    Node,
    Outside,
}

/// The node's settings that decide masquerading, in one family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Masquerading {
    pub all: bool,
    pub detects_pods: bool,
}

/// How the node recognises a packet from a pod, in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detector {
    Source(IpNet),
    Interface(String),
    InterfacePrefix(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path<'a> {
    pub target: Target<'a>,
    pub set: Policy,
    /// A connection that a backend makes to itself is masqueraded whatever this says.
    pub masquerade: bool,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target<'a> {
    /// Never empty. Each has an equal share.
    Backends(&'a [Backend]),
    Reject,
    Drop,
}

/// Something that a Service asks for and does not get. Its owner reads this in an Event.
#[derive(Clone, Debug, PartialEq)]
pub enum Problem {
    FrontendTaken { frontend: Frontend, winner: Name },
    HealthPortTaken { port: u16, winner: Name },
    TooManyBackends { port: u16, family: Family },
    TooManyPairs { kept: usize },
    MixedTargetPorts { port: u16, family: Family, used: u16 },
    NoExternalIps,
    NoSourceRanges,
    NoAffinity,
    NoAffinityTimeout,
    NoLocalPolicy,
    NoPreservedDestination,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FrontendTaken { frontend, winner } => {
                write!(f, "{frontend} goes to Service {winner}, which also claims it")
            }
            Self::HealthPortTaken { port, winner } => {
                write!(f, "health check port {port} goes to Service {winner}, which also claims it")
            }
            Self::TooManyBackends { port, family } => write!(
                f,
                "port {port} has more than {MAX_BACKENDS} {family} endpoints; \
                 only that many get traffic"
            ),
            Self::TooManyPairs { kept } => write!(
                f,
                "its addresses times its ports times its endpoints exceed {MAX_PAIRS}; \
                 only {kept} endpoints of each port get traffic"
            ),
            Self::MixedTargetPorts { port, family, used } => write!(
                f,
                "the {family} endpoints of port {port} listen on several ports, and this node \
                 takes one: only those on {used} get traffic"
            ),
            Self::NoExternalIps => f.write_str(
                "this node does not serve externalIPs: its proxy has the feature gate \
                 AllowServiceExternalIPs off",
            ),
            Self::NoSourceRanges => f.write_str(
                "this node cannot enforce loadBalancerSourceRanges: it admits any client that \
                 the load balancer lets through",
            ),
            Self::NoAffinity => f.write_str(
                "this node cannot do ClientIP affinity: each connection may get another backend",
            ),
            Self::NoAffinityTimeout => f.write_str(
                "this node has no timeout for ClientIP affinity: timeoutSeconds is ignored",
            ),
            Self::NoLocalPolicy => f.write_str(
                "this node lacks direct server return: externalTrafficPolicy Local is served \
                 as Cluster",
            ),
            Self::NoPreservedDestination => {
                f.write_str("this node lacks direct server return: preserve-destination is ignored")
            }
        }
    }
}
