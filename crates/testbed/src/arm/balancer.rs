//! Load balancers and their frontends.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    id::{self, Kind},
    network, pool, private_link, public_ip,
    refusal::Result,
    resource::{Resource, children, settle_sku},
    rules,
    store::Store,
};

/// `edited` names the pool whose own PUT this is.
pub fn accept(store: &Store, balancer: &mut Value, old: &Value, edited: Option<&str>) -> Result {
    settle_sku(balancer, old)?;
    let standard = balancer.is_standard();
    for field in children(balancer.id()) {
        if standard || *field != "outboundRules" {
            balancer.fill(json!({*field: []}));
        }
    }
    if edited.is_none() {
        accept_frontends(store, balancer, old)?;
    }
    for frontend in old.list(FRONTENDS) {
        if balancer.child(FRONTENDS, frontend.name()).is_none() {
            private_link::check_absent(store, frontend)?;
        }
    }
    check_has_frontend(balancer, old)?;
    for gone in old.list(POOLS).iter().filter(|pool| balancer.child(POOLS, pool.name()).is_none()) {
        pool::check_unused(store, gone)?;
    }
    for pool in balancer.list_mut(POOLS) {
        let before = old.child(POOLS, pool.name()).unwrap_or(&Value::Null);
        let direct = edited.is_some_and(|name| id::same(name, pool.name()));
        pool::accept(store, pool, before, standard, direct)?;
    }
    rules::accept(&store.behaviour, balancer)
}

pub fn check_unused(store: &Store, balancer: &Value) -> Result {
    for frontend in balancer.list(FRONTENDS) {
        private_link::check_absent(store, frontend)?;
    }
    for pool in balancer.list(POOLS) {
        if let Some(set) = pool::scale_set_using(store, pool) {
            refuse!(
                "LoadBalancerInUseByVirtualMachineScaleSet",
                "Cannot delete load balancer {} since its child resources {} are in use by \
                 virtual machine scale set {set}.",
                balancer.id(),
                pool.name()
            );
        }
    }
    Ok(())
}

pub fn is_internal(balancer: &Value) -> bool {
    balancer.list(FRONTENDS).iter().any(|frontend| !frontend.at("subnet").is_null())
}

/// The first refusal is quoted in terraform-provider-azurerm's pull request 31245, and the second
/// is in Microsoft's list of common deployment errors.
fn check_has_frontend(balancer: &Value, old: &Value) -> Result {
    let id = balancer.id();
    if balancer.list(FRONTENDS).is_empty() {
        demand!(
            old.list(FRONTENDS).is_empty(),
            "DeletingAllIpConfigsInLoadbalancerNotSupported",
            "Deleting all frontend IP configurations of load balancer {id} is not supported."
        );
        demand!(
            children(id).iter().all(|field| balancer.list(field).is_empty()),
            "LoadBalancerWithoutFrontendIPCantHaveChildResources",
            "Load balancer {id} has no frontend IP configuration, so it cannot have child resources."
        );
    }
    Ok(())
}

fn accept_frontends(store: &Store, balancer: &mut Value, old: &Value) -> Result {
    let (id, standard) = (balancer.id().to_owned(), balancer.is_standard());
    let (internal, limit) = (is_internal(balancer), if standard { 600 } else { 200 });
    demand!(
        balancer.list(FRONTENDS).len() <= limit,
        "LoadBalancerFrontendIPConfigurationCountLimitReached",
        "A load balancer cannot have more than {limit} frontend IP configurations: {id}."
    );
    let mut used = BTreeSet::new();
    for frontend in balancer.list_mut(FRONTENDS) {
        let name = frontend.id().to_owned();
        let before = old.child(FRONTENDS, frontend.name()).unwrap_or(&Value::Null);
        let private = !frontend.at("subnet").is_null();
        public_ip::check_zones(store, frontend, before, standard && private)?;
        let Some(ip) = store.follow(frontend, "publicIPAddress", Kind::PublicIp)? else {
            demand!(
                private,
                "FrontendIPConfigurationHasNoSubnetOrPublicIP",
                "{name} has no address."
            );
            continue;
        };
        demand!(
            !private,
            "FrontendIPConfigHasBothSubnetAndPublicIP",
            "Frontend IP configuration {name} references both a subnet and a public IP address."
        );
        demand!(
            !internal,
            "LoadBalancerHasBothPublicAndPrivateFrontends",
            "Load balancer {id} cannot have the public frontend {name} beside private ones."
        );
        demand!(
            used.insert(ip.id()),
            "PublicIPReferencedByMultipleIPConfigs",
            "Public IP address {} is referenced by multiple ipconfigs in resource {id}.",
            ip.id()
        );
        let holder = ip.at("ipConfiguration").id();
        demand!(
            holder.is_empty() || id::parent(holder) == id,
            "PublicIPAddressInUse",
            "Resource {name} is referencing public IP address {} that is already allocated to resource {holder}.",
            ip.id()
        );
        demand!(
            ip.is_standard() == standard,
            "PublicIPAndLBSkuDoNotMatch",
            "Load balancer {id} cannot reference publicIP {}, which has another sku.",
            ip.id()
        );
        frontend.set(network::METHOD, "Dynamic");
        frontend.unset(network::ADDRESS);
    }
    network::assign_addresses(store, balancer, old, FRONTENDS)
}

pub const FRONTENDS: &str = "frontendIPConfigurations";
pub const POOLS: &str = "backendAddressPools";
