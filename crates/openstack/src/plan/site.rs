//! Where a balancer's VIPs are, or will be.

use std::net::IpAddr;

use kubelane_controller::Ingress;
use kubelane_model::Family;
use kubelane_rest::printable;
use serde_json::{Value, json};

use crate::{
    failure::{Failure, refuse},
    features::{Feature, Features},
    observed::Observed,
    resources::{Balancer, Subnet},
    scope::{Scope, balancer_id, published},
    wanted::{
        Exposure, Wanted,
        annotations::{ID, RELEASE, RENAME},
    },
};

pub struct Site {
    /// The main one first.
    pub vips: Vec<Vip>,
    /// The fields that place a new balancer.
    pub request: Value,
    /// A published second address that a new balancer cannot have again.
    pub forfeits: Option<IpAddr>,
}

pub struct Vip {
    pub family: Family,
    /// None where Neutron is to choose.
    pub address: Option<IpAddr>,
    pub subnet: String,
}

impl Vip {
    fn at((address, subnet): (IpAddr, &str)) -> Self {
        Self { family: Family::of(address), address: Some(address), subnet: subnet.into() }
    }
}

impl Site {
    pub fn of(balancer: &Balancer) -> Self {
        Self { vips: balancer.vips().map(Vip::at).collect(), request: Value::Null, forfeits: None }
    }

    pub fn choose(
        scope: &Scope<'_>,
        wanted: &Wanted<'_>,
        observed: &Observed,
        features: Features,
    ) -> Result<Self, Failure> {
        check_none_exists(scope, observed)?;
        if wanted.nodes.is_empty() {
            refuse!("no node can be a member; check the nodes' labels and the node-selector");
        }
        let site = match &wanted.networks.vip_port {
            Some(port) => Self::on_port(port, wanted, observed)?,
            None => Self::in_subnets(scope, wanted, observed, features)?,
        };
        for address in scope.promised() {
            let floating = observed.loose.published.as_ref().and_then(|f| f.floating_ip_address);
            let family = Family::of(address);
            let asked = (wanted.requested).is_some_and(|r| r != address && family.holds(r))
                || wanted.families().all(|wanted| wanted != family);
            if !site.holds(address) && ![floating, site.forfeits].contains(&Some(address)) && !asked
            {
                refuse!(
                    "no load balancer is named {}, and a new one could not have the published address {address}. Check --cluster-name; to accept a new address, annotate the Service with {RELEASE}={address}",
                    scope.name
                );
            }
        }
        Ok(site)
    }

    pub fn vip(&self, family: Family) -> Option<&Vip> {
        self.vips.iter().find(|vip| vip.family == family)
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.vips.iter().any(|vip| vip.address == Some(address))
    }

    fn on_port(id: &str, wanted: &Wanted<'_>, observed: &Observed) -> Result<Self, Failure> {
        let Some(port) = &observed.vip_port else { refuse!("port {id} (port-id) does not exist") };
        let Some(fixed) = port.addresses().find(|(address, _)| wanted.family.holds(*address))
        else {
            refuse!("port {id} (port-id) has no {} address", wanted.family.as_str());
        };
        let mut request = json!({ "vip_port_id": id });
        if port.fixed_ips.len() > 1 {
            request["vip_subnet_id"] = fixed.1.into();
        }
        Ok(Self { vips: vec![Vip::at(fixed)], request, forfeits: None })
    }

    fn in_subnets(
        scope: &Scope<'_>,
        wanted: &Wanted<'_>,
        observed: &Observed,
        features: Features,
    ) -> Result<Self, Failure> {
        let networks = &wanted.networks;
        let requested = wanted
            .requested
            .filter(|_| !wanted.floats() && !keeps_floating(scope, wanted, observed));
        let Some(main) = pick(scope, observed, wanted.family, requested) else {
            let family = wanted.family.as_str();
            match (&networks.vip_subnet, &networks.vip_network, requested) {
                (.., Some(address)) if !observed.vip_subnets.is_empty() => {
                    refuse!("spec.loadBalancerIP {address} is outside the subnet of the VIP")
                }
                (Some(id), ..) if observed.vip_subnets.is_empty() => {
                    refuse!("subnet {id} (subnet-id) does not exist")
                }
                (Some(id), ..) => refuse!("the network of subnet {id} has no {family} subnet"),
                (_, Some(id), _) => refuse!("network {id} (network-id) has no {family} subnet"),
                _ => refuse!(
                    "cannot tell the nodes' subnet: no port of the server in their providerID has their {family} address; set subnet-id"
                ),
            }
        };
        let second = wanted.second_family.filter(|_| features.has(Feature::AdditionalVips));
        let second = second.and_then(|family| pick(scope, observed, family, None));

        // Given only a network, Octavia picks an IPv4 subnet that has room.
        let free_choice = networks.vip_subnet.is_none()
            && networks.vip_network.is_some()
            && (main.family, main.address) == (Family::V4, None)
            && !scope.settings.manage_security_groups;
        let mut request = match &networks.vip_network {
            Some(network) if free_choice => json!({ "vip_network_id": network }),
            _ => json!({ "vip_subnet_id": main.subnet }),
        };
        if let Some(address) = main.address {
            request["vip_address"] = json!(address);
        }
        if let Some(second) = &second {
            request["additional_vips"] = json!([{ "subnet_id": second.subnet }]);
            if let Some(address) = second.address {
                request["additional_vips"][0]["ip_address"] = json!(address);
            }
        }
        // The first address must not stay down for the sake of one that is lost for good.
        let derived = second.as_ref().and_then(|vip| observed.subnets.get(&vip.subnet));
        let derived = derived.filter(|subnet| subnet.derives_addresses());
        let forfeits = scope.promised().into_iter().find(|a| derived.is_some_and(|s| s.holds(*a)));
        Ok(Self { vips: [main].into_iter().chain(second).collect(), request, forfeits })
    }
}

/// Whether `internal-lb` has to leave a published floating IP in place.
pub fn keeps_floating(scope: &Scope<'_>, wanted: &Wanted<'_>, observed: &Observed) -> bool {
    let attached = observed.tree.iter().flat_map(|tree| &tree.floating);
    let mut addresses =
        attached.chain(&observed.loose.published).filter_map(|f| f.floating_ip_address);
    wanted.exposure == Exposure::Forced
        && addresses.any(|address| scope.promised().contains(&address))
}

/// Takes the requested address, else a published one that lies in a subnet, else any.
fn pick(
    scope: &Scope<'_>,
    observed: &Observed,
    family: Family,
    requested: Option<IpAddr>,
) -> Option<Vip> {
    let mut subnets = observed.vip_subnets.iter().filter(|subnet| subnet.is(family));
    let around = |address| {
        let subnet: &Subnet = subnets.clone().find(|subnet| subnet.holds(address))?;
        let can_choose = requested.is_some() || !subnet.derives_addresses();
        Some(Vip { family, address: can_choose.then_some(address), subnet: subnet.id.clone() })
    };
    if let Some(address) = requested {
        return around(address);
    }
    let kept = scope.promised().into_iter().find_map(around);
    kept.or_else(|| Some(Vip { family, address: None, subnet: subnets.next()?.id.clone() }))
}

/// Refuses a new balancer where the signs are that the Service has one, or means another's.
fn check_none_exists(scope: &Scope<'_>, observed: &Observed) -> Result<(), Failure> {
    let promised = scope.promised();
    let floating = observed.loose.published.as_ref();
    let floating =
        floating.filter(|f| f.floating_ip_address.is_some_and(|a| promised.contains(&a)));
    let taken = match (floating, &observed.holder) {
        (Some(floating), _) => floating.port_id.as_ref().map(|port| format!("port {port}")),
        (_, Some(holder)) => Some(format!("load balancer {}", printable(&holder.name))),
        _ => None,
    };
    if let (Some(holder), Some(address)) = (taken, promised.first()) {
        refuse!(
            "no load balancer of this cluster is named {}, but the published address {address} is in use on {holder}. Check --cluster-name (after a change, annotate the Service with {RENAME}), or name the balancer in {ID}; to accept a new address, annotate with {RELEASE}={address}",
            scope.name
        );
    }
    if let ([Ingress::Hostname(name), ..], []) =
        (&scope.service.ingress[..], &published(scope.service)[..])
        && scope.released().all(|released| released != name)
    {
        refuse!(
            "no load balancer is named {}, though the Service publishes {name}. Check --cluster-name; to accept a new address, annotate the Service with {RELEASE}={name}",
            scope.name
        );
    }
    let Some(id) = scope.balancer_id() else { return Ok(()) };
    // Only its owner may build a vanished balancer again.
    let alone = scope.others().all(|other| balancer_id(other) != Some(id));
    let was_owner = match &observed.loose.published {
        Some(floating) => {
            scope.allocated(floating, None)
                || (alone && floating.floating_ip_address == scope.requested())
        }
        None => alone && !scope.service.ingress.is_empty(),
    };
    if !was_owner && observed.discarded.iter().all(|tree| tree.balancer.id != id) {
        refuse!(
            "load balancer {id} does not exist; correct the annotation {ID}, or remove it to get a balancer of the Service's own"
        );
    }
    Ok(())
}
