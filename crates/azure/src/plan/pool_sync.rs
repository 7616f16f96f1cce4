//! Plans pool sync, the work that belongs to no single Service: the members of the backend pools,
//! deleting unused balancers, and garbage collection.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kubelane_controller::{Action::Delete, AddressKind, Intent, Service};
use kubelane_rest::Error;

use super::{
    garbage,
    inventory::Inventory,
    machines::{self, PoolChanges},
    nodes::{BackendNodes, NodeReport},
    pools::BackendPool,
    removal::is_unused,
    upgrade,
};
use crate::{
    arm::ResourceId,
    input::PlanInput,
    json::ArmJson,
    names,
    observed::{ArmResource, Observed},
    resources::{POOLS, has_interfaces, is_empty_pool, pool_users},
    step::{Step, Verb},
};

#[derive(Default)]
pub struct PoolSyncPlan {
    pub stages: Vec<Vec<Step>>,
    pub pools: Vec<ManagedPool>,
    pub report: NodeReport,
    pub collects_garbage: bool,
    /// Why Basic balancers cannot be recreated as Standard.
    pub upgrade_error: Option<String>,
}

/// A backend pool whose members we manage.
pub struct ManagedPool {
    pub id: ResourceId,
    pub services: Vec<Arc<Service>>,
    /// Always false for a Service's own pool, which is rightly empty if there is no endpoint.
    pub is_empty: bool,
}

/// The Services that want a balancer from us, by resource name prefix.
type Ours<'a> = BTreeMap<String, &'a Arc<Service>>;

type UsedPool<'a> = (BackendPool<'a>, Vec<Arc<Service>>);

pub fn plan(input: &PlanInput) -> Result<PoolSyncPlan, Error> {
    let balancers = input.balancers()?;
    let nodes = BackendNodes::of(input, balancers);
    let ours = input.cluster.services.iter().filter(|service| service.intent == Intent::Ensure);
    let ours: Ours = ours.map(|service| (names::prefix(service), service)).collect();
    let (mut plan, mut changes) = (PoolSyncPlan::default(), PoolChanges::default());
    let (mut filled, mut deleted) = (Vec::new(), Vec::new());
    for balancer in balancers.values() {
        let pools = plan.report.tolerate(managed_pools(input, &nodes, &ours, balancer));
        for (pool, services) in pools.unwrap_or_default() {
            let is_empty = pool.service.is_none() && is_empty_pool(pool.body);
            plan.pools.push(ManagedPool { id: pool.id.clone(), services, is_empty });
            filled.extend(sync_pool(input, pool, &mut changes, &mut plan.report.skipped));
        }
    }
    let mut to_delete = BTreeMap::new();
    if balancers.values().any(|balancer| upgrade::is_basic(input, balancer)) {
        let outdated = upgrade::outdated(input, &Inventory::of(input)?);
        plan.upgrade_error = outdated.clone().err();
        for balancer in outdated.unwrap_or_default() {
            to_delete.insert(&balancer.id, (balancer, "recreating it with the Standard SKU", true));
        }
    }
    for balancer in balancers.values().filter(|balancer| is_unused(input, &nodes, balancer)) {
        to_delete.insert(&balancer.id, (balancer, "no Service is left on it", false));
    }
    for (balancer, why, cuts_traffic) in to_delete.into_values() {
        let pools = balancer.body.items(POOLS).iter();
        changes.leave.extend(pools.map(|pool| (balancer.id.child(POOLS, pool.name()), pool)));
        let mut step = Step::of(balancer);
        step.note(None, step.change(Delete).detail(why).cutting(cuts_traffic));
        deleted.extend(step.finish(Verb::Delete));
    }
    let [models, machines, waits] = machines::plan(input, &changes, &mut plan.report);
    let garbage = garbage::plan(input, &nodes, &mut plan.report);
    let garbage = plan.report.tolerate(garbage).unwrap_or_default();
    plan.collects_garbage = !garbage.is_empty();
    plan.stages = vec![filled, models, machines, deleted, garbage, waits];
    Ok(plan)
}

/// Whether a pool that a Service waits for has a member, or a balancer that it waits for is gone.
pub fn is_resolved(observed: &Observed, id: &ResourceId) -> bool {
    match observed.body(&id.root()) {
        Some(balancer) => {
            id.is_kind(POOLS)
                && balancer.item(POOLS, id.name()).is_none_or(|pool| !is_empty_pool(pool))
        }
        None => observed.covers(&id.root()),
    }
}

/// Returns the write for an IP-based pool. A NIC-based one is added to `changes` instead.
fn sync_pool<'a>(
    input: &PlanInput,
    pool: BackendPool<'a>,
    changes: &mut PoolChanges<'a>,
    skipped: &mut BTreeSet<String>,
) -> Option<Step> {
    let migrates = input.settings.enable_migrate_to_ip_based_backend_pool_api;
    // A change of type empties a pool for a while, which others' rules must not suffer.
    let keeps_addresses = pool.is_shared && pool.has_addresses();
    let keeps_interfaces = pool.is_shared && has_interfaces(pool.body) && !migrates;
    let by_address = keeps_addresses || input.has_ip_pools() && !keeps_interfaces;
    if !by_address {
        if pool.has_addresses() {
            return pool.drain(input).filter(|_| !pool.nodes.is_empty());
        }
        changes.join.push(pool);
        return None;
    }
    for node in &pool.nodes {
        if node.address(AddressKind::Internal, pool.family).is_none() {
            let (name, family) = (&node.name, pool.family.as_str());
            skipped.insert(format!("node {name} has no internal {family} address"));
        }
    }
    if !has_interfaces(pool.body) {
        // `migrateToIpBased` leaves the pool in the scale set models, so it is removed from those.
        if migrates {
            changes.leave.push((pool.id.clone(), pool.body));
        }
        return pool.fill(input);
    }
    if migrates {
        return pool.migrate(input);
    }
    if !pool.addresses().is_empty() {
        changes.leave.push((pool.id, pool.body));
    }
    None
}

/// The pools of a balancer that are ours to fill, each with its Services. A pool that none of our
/// Services uses is left alone, whatever it is called.
fn managed_pools<'a>(
    input: &PlanInput<'a>,
    nodes: &BackendNodes<'a>,
    ours: &Ours<'a>,
    balancer: &'a ArmResource,
) -> Result<Vec<UsedPool<'a>>, Error> {
    let (name, cluster) = (balancer.id.name(), input.cluster);
    if input.is_preconfigured(&balancer.id)
        || !input.has_configured_sku(&balancer.body)
        || !nodes.is_known(name)?
    {
        return Ok(Vec::new());
    }
    let mut pools = Vec::new();
    for (body, users) in pool_users(&balancer.body).into_values() {
        let users: BTreeSet<_> = users.iter().map(|rule| names::prefix_of(rule.name())).collect();
        let services: Vec<_> =
            users.iter().filter_map(|prefix| ours.get(prefix).copied()).collect();
        let Some(first) = services.first().copied() else { continue };
        let own = names::own_pool_family(first, body.name())
            .filter(|_| first.local && users.len() == 1 && input.has_multiple_balancers());
        let (family, nodes, service) =
            match (names::cluster_pool_family(&cluster.name, body.name()), own) {
                (Some(family), _) => (family, nodes.behind(name)?, None),
                (None, Some(family)) => (family, nodes.hosting(first), Some(&**first)),
                (None, None) => continue,
            };
        let id = balancer.id.child(POOLS, body.name());
        let is_shared =
            users.iter().any(|prefix| !names::is_prefix(prefix) && !ours.contains_key(prefix));
        let pool = BackendPool { balancer, id, body, family, nodes, service, is_shared };
        pools.push((pool, services.into_iter().cloned().collect()));
    }
    Ok(pools)
}
