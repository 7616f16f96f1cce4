//! What a data plane can do, as an input to routing.

use crate::{Forwarding, Kind, Policy, Problem, Service};

/// The default is nftables'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// Every data plane can serve them, but the operator may forbid it.
    pub external_ips: bool,
    pub source_ranges: bool,
    pub affinity: Affinity,
    pub client_address: ClientAddress,
    /// Whether the backends of one frontend may listen on different ports.
    pub mixed_target_ports: bool,
    /// Whether routes come with a [`Placement`](crate::Placement).
    pub placement: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    Timed,
    Untimed,
    Absent,
}

/// How a backend gets to see an outside client's address, as the Local policy promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAddress {
    Unmasqueraded,
    DirectReturn,
    Lost,
}

impl Default for Abilities {
    fn default() -> Self {
        Self {
            external_ips: true,
            source_ranges: true,
            affinity: Affinity::Timed,
            client_address: ClientAddress::Unmasqueraded,
            mixed_target_ports: true,
            placement: false,
        }
    }
}

impl Abilities {
    /// Which backends serve a frontend of this kind, and how packets get to them.
    pub(crate) fn treatment(self, service: &Service, kind: Kind) -> (Policy, Forwarding) {
        let (policy, preserve) = (service.external_policy, service.preserve_destination);
        let forwarding = if policy == Policy::Local { Forwarding::Direct } else { Forwarding::Nat };
        match (kind, self.client_address) {
            (Kind::ClusterIp, _) => (service.internal_policy, Forwarding::Nat),
            (_, ClientAddress::Unmasqueraded) => (policy, Forwarding::Nat),
            (_, ClientAddress::Lost) => (Policy::Cluster, Forwarding::Nat),
            (Kind::LoadBalancerIp, _) if preserve => (Policy::Local, Forwarding::Untranslated),
            (Kind::NodePort, _) if preserve => (Policy::Local, forwarding),
            _ => (policy, forwarding),
        }
    }

    /// What the Service asks for in vain.
    pub(crate) fn shortfalls(self, service: &Service) -> Vec<Problem> {
        let sticky = service.affinity_seconds.is_some();
        let indirect = self.client_address == ClientAddress::Lost;
        let checks = [
            (!self.external_ips && !service.external_ips.is_empty(), Problem::NoExternalIps),
            (!self.source_ranges && !service.source_ranges.is_empty(), Problem::NoSourceRanges),
            (sticky && self.affinity == Affinity::Absent, Problem::NoAffinity),
            (sticky && self.affinity == Affinity::Untimed, Problem::NoAffinityTimeout),
            (indirect && service.external_policy == Policy::Local, Problem::NoLocalPolicy),
            (indirect && service.preserve_destination, Problem::NoPreservedDestination),
        ];
        checks.into_iter().filter(|(applies, _)| *applies).map(|(_, problem)| problem).collect()
    }
}
