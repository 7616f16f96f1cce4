//! What the cloud holds for one Service.

use std::collections::BTreeMap;

use crate::{
    features::Features,
    resources::{Balancer, FloatingIp, Group, Port, Subnet, Tree},
    scope::Scope,
    wanted::Wanted,
};

#[derive(Debug, Default)]
pub struct Observed {
    pub tree: Option<Tree>,
    /// Balancers to delete first: twins, and one that failed before it ever served.
    pub discarded: Vec<Tree>,
    /// Other balancers that serve the Service, which has moved from them.
    pub former: Vec<Tree>,
    pub loose: Loose,
    /// Another balancer whose VIP is in the Service's status.
    pub holder: Option<Balancer>,
    /// Those that were asked for by id and exist.
    pub subnets: BTreeMap<String, Subnet>,
    /// Where a new balancer's VIPs may go, the best first.
    pub vip_subnets: Vec<Subnet>,
    pub vip_port: Option<Port>,
    /// The subnet of the nodes, where no setting names one.
    pub node_subnet: Option<String>,
    /// Read only if a floating IP may have to be allocated.
    pub floating_network: Option<String>,
    pub floating_subnets: Vec<Subnet>,
    pub certificate_missing: bool,
    pub groups: Groups,
}

impl Observed {
    /// What an existing balancer can do depends on its own provider, not on the config's.
    pub fn features(&self, scope: &Scope<'_>, configured: Features) -> Features {
        let provider = self.tree.as_ref().map(|tree| &tree.balancer.provider);
        let provider = provider.filter(|name| !name.is_empty());
        Features::new(configured.version, provider.unwrap_or(&scope.settings.lb_provider))
    }

    pub fn member_subnet<'a>(&'a self, wanted: &'a Wanted<'_>) -> Option<&'a String> {
        wanted.networks.member_subnet.as_ref().or(self.node_subnet.as_ref())
    }
}

/// Floating IPs that the Service names but that are not on its balancer.
#[derive(Debug, Default)]
pub struct Loose {
    pub published: Option<FloatingIp>,
    pub requested: Option<FloatingIp>,
}

/// All that a Service leaves behind.
#[derive(Debug, Default)]
pub struct Remains {
    pub trees: Vec<Tree>,
    pub loose: Loose,
    /// Read only if the Service has no balancer.
    pub holder: Option<Balancer>,
    pub groups: Groups,
}

#[derive(Debug, Default)]
pub struct Groups {
    /// The oldest first. A lost answer can leave more than one.
    pub groups: Vec<Group>,
    /// The nodes' ports, and any other that has one of the groups.
    pub ports: Vec<Port>,
}
