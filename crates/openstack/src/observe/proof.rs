//! Asks Neutron whether members that look like our nodes are our nodes.

use std::net::IpAddr;

use super::neutron::ports_of_servers;
use crate::{
    cloud::{Cloud, get},
    failure::{Attempt, Failure},
    resources::{Subnet, Tree},
    scope::Scope,
    session::Resource,
    wanted::placement::Networks,
};

/// An address names one machine only together with the subnet from which it is reached. So a
/// member is a node if its subnet is that of the node's own port, or is the one from which the
/// settings would have us reach the node.
pub async fn reaches_nodes(
    cloud: &impl Cloud,
    scope: &Scope<'_>,
    tree: &Tree,
) -> Result<bool, Failure> {
    let mut pairs = scope.lookalikes(tree);
    pairs.truncate(WITNESSES);
    let nodes: Vec<_> = pairs.iter().map(|(_, node)| *node).collect();
    let ports = ports_of_servers(cloud, &nodes, WITNESSES).await?;
    let (balancer, networks) = (&tree.balancer, Networks::new(scope, false).unwrap_or_default());
    for (member, _) in pairs {
        let Some(address) = member.address else { continue };
        // A member with no subnet is reached from the VIP.
        let from_vip = member.subnet_id.is_none();
        let via = member.subnet_id.as_ref().unwrap_or(&balancer.vip_subnet_id);
        let port = ports.iter().find(|port| port.subnet_of(address).is_some());
        if port.is_some_and(|port| {
            port.subnet_of(address) == Some(via)
                || (from_vip && port.network_id == balancer.vip_network_id)
        }) {
            return Ok(true);
        }
        let configured = [&networks.member_subnet, &networks.vip_subnet]
            .iter()
            .any(|named| named.as_ref() == Some(via))
            || (from_vip && networks.vip_network.as_ref() == Some(&balancer.vip_network_id));
        // If the node is known to be in another subnet, the address must lead out of this one.
        if configured && (port.is_none() || !holds(cloud, via, address).await?) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn holds(cloud: &impl Cloud, subnet: &str, address: IpAddr) -> Result<bool, Failure> {
    let subnet = get(cloud, Resource::Subnet, subnet).await.attempt("read the subnet")?;
    Ok(subnet.is_some_and(|subnet: Subnet| subnet.holds(address)))
}

/// How many members are examined. One that passes is enough.
const WITNESSES: usize = 3;
