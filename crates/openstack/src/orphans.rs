//! Finds what carries this cluster's marks and belongs to no Service.

use std::collections::BTreeSet;

use kubelane_controller::{Cluster, Orphan};
use kubelane_rest::{ErrorKind, printable};

use crate::{
    cloud::{Cloud, list_own},
    failure::{Attempt, Failure},
    names::{self, GROUP_PREFIX},
    resources::{Balancer, FloatingIp, Group, service_tags},
    scope::{balancer_id, published, requested},
    session::Resource,
};

pub async fn orphans(cloud: &impl Cloud, cluster: &Cluster) -> Result<Vec<Orphan>, Failure> {
    let balancers =
        list_own(cloud, Resource::LoadBalancer, &[]).await.attempt("list load balancers")?;
    let floating = list_own(cloud, Resource::FloatingIp, &[]).await.attempt("list floating IPs")?;
    let groups = match list_own(cloud, Resource::SecurityGroup, &[]).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        groups => groups.attempt("list security groups")?,
    };
    let (mut orphans, used_ports) = of_balancers(cluster, &balancers);
    orphans.extend(of_floating_ips(cluster, &floating, &used_ports));
    orphans.extend(of_groups(cluster, &groups));
    Ok(orphans)
}

/// Also returns the VIP ports of the balancers that someone still uses.
fn of_balancers<'a>(
    cluster: &Cluster,
    balancers: &'a [Balancer],
) -> (Vec<Orphan>, BTreeSet<&'a str>) {
    let services = cluster.services.iter();
    let live: BTreeSet<_> = services
        .flat_map(|s| [names::balancer(&cluster.name, &s.name), names::legacy_balancer(s)])
        .collect();
    let named: BTreeSet<_> = cluster.services.iter().filter_map(|s| balancer_id(s)).collect();
    let gone = |mark: &str| {
        let (of, service) = names::parse_balancer(mark)?;
        (of == cluster.name && !live.contains(mark)).then_some(service)
    };
    let (mut orphans, mut used_ports) = (Vec::new(), BTreeSet::new());
    for balancer in balancers.iter().filter(|balancer| !balancer.provisioning_status.is_going()) {
        let legacy = names::parse_balancer_description(&balancer.description).filter(|(of, _)| {
            *of == cluster.name
                && names::is_legacy(&balancer.name)
                && !live.contains(&balancer.name)
        });
        let owner = gone(&balancer.name).or(legacy.map(|(_, service)| service));
        let foreign = balancer.cluster_id().is_some_and(|id| id != cluster.id);
        let used = named.contains(balancer.id.as_str())
            || service_tags(&balancer.tags).any(|tag| gone(tag).is_none());
        let name = printable(&balancer.name);
        if let Some(owner) = owner.filter(|_| !used && !foreign) {
            let detail = format!("{} is named for Service {owner}", balancer.id);
            orphans.push(Orphan { kind: "load balancer", name, detail });
            continue;
        }
        used_ports.insert(balancer.vip_port_id.as_str());
        for service in service_tags(&balancer.tags).filter_map(gone).filter(|_| !foreign) {
            let detail = format!("{} is tagged for Service {service}", balancer.id);
            orphans.push(Orphan { kind: "share of load balancer", name: name.clone(), detail });
        }
    }
    (orphans, used_ports)
}

fn of_floating_ips(
    cluster: &Cluster,
    all: &[FloatingIp],
    used_ports: &BTreeSet<&str>,
) -> Vec<Orphan> {
    let services = cluster.services.iter();
    let named: BTreeSet<_> =
        services.flat_map(|s| published(s).into_iter().chain(requested(s))).collect();
    let orphan = |floating: &FloatingIp| {
        let (of, service) = names::parse_floating_description(&floating.description)?;
        let used = floating.port_id.as_deref().is_some_and(|port| used_ports.contains(port))
            || floating.floating_ip_address.is_some_and(|address| named.contains(&address));
        let detail =
            format!("its description names Service {service}; it may have been kept on purpose");
        (of == cluster.name && !used).then(|| Orphan {
            kind: "floating IP",
            name: floating.label(),
            detail,
        })
    };
    all.iter().filter_map(orphan).collect()
}

fn of_groups(cluster: &Cluster, all: &[Group]) -> Vec<Orphan> {
    let live: BTreeSet<_> = cluster.services.iter().map(|service| names::group(service)).collect();
    let ending = format!(" Service LoadBalancer in cluster {}", cluster.name);
    let orphan = |group: &Group| {
        let service =
            group.description.strip_prefix("Security Group for ")?.strip_suffix(&ending)?;
        let detail = format!("{} is described as for Service {}", group.id, printable(service));
        (group.name.starts_with(GROUP_PREFIX) && !live.contains(&group.name)).then(|| Orphan {
            kind: "security group",
            name: printable(&group.name),
            detail,
        })
    };
    all.iter().filter_map(orphan).collect()
}
