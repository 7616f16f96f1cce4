//! The work that is no single Service's: who is in which pool, and balancers left with no frontend.

use std::collections::BTreeSet;

use kubelane_controller::{AddressKind, Intent};
use kubelane_rest::Error;
use serde_json::Value;

use super::{
    balancer,
    machines::{self, Wishes},
    nodes::Nodes,
    pools::{self, Pool},
    survey::{FRONTENDS, POOLS, pool_users},
};
use crate::{
    arm::ResourceId,
    json::Body,
    names,
    observed::{Observed, Resource},
    scope::Scope,
    step::{Step, Verb, What},
};

#[derive(Default)]
pub struct Upkeep {
    pub stages: Vec<Vec<Step>>,
    /// Nodes that cannot be members, and why. Trying again would not help.
    pub skipped: BTreeSet<String>,
    /// What could not be read.
    pub errors: BTreeSet<String>,
}

pub fn plan(scope: &Scope) -> Result<Upkeep, Error> {
    let balancers = scope.balancers()?;
    let nodes = Nodes::of(scope, balancers);
    let (mut upkeep, mut wishes) = (Upkeep::default(), Wishes::default());
    let (mut filled, mut deleted) = (Vec::new(), Vec::new());
    for balancer in balancers.values() {
        let pools = pools_of(scope, &nodes, balancer).unwrap_or_else(|error| {
            upkeep.errors.insert(error.to_string());
            Vec::new()
        });
        for pool in pools {
            if !scope.has_ip_pools() {
                match pool.has_addresses() {
                    true => filled.extend(pool.drain(scope).filter(|_| !pool.nodes.is_empty())),
                    false => wishes.join.push(pool),
                }
                continue;
            }
            for node in pool
                .nodes
                .iter()
                .filter(|n| n.address(AddressKind::Internal, pool.family).is_none())
            {
                let family = pool.family.as_str();
                upkeep
                    .skipped
                    .insert(format!("node {} has no internal {family} address", node.name));
            }
            let migrates = scope.settings.enable_migrate_to_ip_based_backend_pool_api;
            if !pool.has_interfaces() {
                filled.extend(pool.fill(scope));
                // Migration leaves the pool in the models of scale sets.
                wishes.vacate.extend(migrates.then_some((pool.id, pool.body)));
            } else if migrates {
                filled.extend(pool.migrate(scope));
            } else if !pool.addresses().is_empty() {
                wishes.vacate.push((pool.id, pool.body));
            }
        }
    }
    for balancer in deserted(scope, &nodes) {
        let pools = balancer.body.items(POOLS).iter();
        wishes.vacate.extend(pools.map(|pool| (balancer.id.child(POOLS, pool.name()), pool)));
        let mut step = Step::to(&balancer.id, Some(&balancer.body));
        step.note(
            None,
            What::delete(balancer::KIND, balancer.id.name()).detail("it has no frontend"),
        );
        deleted.extend(step.finish(balancer::KIND, Some(&balancer.body), Verb::Delete));
    }
    let [models, machines] = machines::plan(scope, &wishes, &mut upkeep);
    upkeep.stages = vec![filled, models, machines, deleted];
    Ok(upkeep)
}

/// Our balancers on which nothing is left but the cluster's pools.
pub fn deserted<'a>(scope: &Scope<'a>, nodes: &Nodes) -> Vec<&'a Resource> {
    let all = scope.balancers().into_iter().flat_map(|found| found.values());
    let is_deserted = |balancer: &&Resource| {
        !balancer.body.items(POOLS).is_empty()
            && is_spent(scope, &balancer.id, &balancer.body)
            && scope.has_our_sku(&balancer.body)
            && nodes.is_known(balancer.id.name()).unwrap_or(false)
    };
    all.filter(is_deserted).collect()
}

/// Whether deleting the balancer would take nothing from anyone.
pub fn is_spent(scope: &Scope, id: &ResourceId, body: &Value) -> bool {
    let is_ours =
        |pool: &Value| names::cluster_pool_family(&scope.cluster.name, pool.name()).is_some();
    body.items(FRONTENDS).is_empty()
        && body.items(POOLS).iter().all(is_ours)
        && !scope.is_preconfigured(names::split_balancer(id.name()).1)
}

/// Whether a pool that a Service waits for has a member, or a balancer that it waits for is gone.
pub fn is_resolved(observed: &Observed, id: &ResourceId) -> bool {
    observed.body(&id.root()).is_none_or(|balancer| match id.is_kind(POOLS) {
        true => balancer.item(POOLS, id.name()).is_none_or(|pool| !pools::is_empty(pool)),
        false => !balancer.items(FRONTENDS).is_empty(),
    })
}

/// The pools of a balancer that are ours to fill and that some rule uses.
fn pools_of<'a>(
    scope: &Scope<'a>,
    nodes: &Nodes<'a>,
    balancer: &'a Resource,
) -> Result<Vec<Pool<'a>>, Error> {
    let (name, cluster) = (balancer.id.name(), scope.cluster);
    if scope.is_preconfigured(names::split_balancer(name).1)
        || !scope.has_our_sku(&balancer.body)
        || !nodes.is_known(name)?
    {
        return Ok(Vec::new());
    }
    let ours = cluster.services.iter().filter(|service| service.intent == Intent::Ensure);
    let ours: Vec<_> = ours.map(|service| (names::stamp(service), &**service)).collect();
    let mut pools = Vec::new();
    for body in balancer.body.items(POOLS) {
        let users =
            pool_users(&balancer.body, body.name()).map(|rule| names::stamp_of(rule.name()));
        let users: BTreeSet<_> = users.collect();
        let user =
            ours.iter().find(|(stamp, _)| users.contains(stamp)).map(|(_, service)| *service);
        let id = balancer.id.child(POOLS, body.name());
        if let Some(family) = names::cluster_pool_family(&cluster.name, body.name()) {
            if user.is_some() || cluster.default_class && !users.is_empty() {
                pools.push(Pool {
                    balancer,
                    id,
                    body,
                    family,
                    nodes: nodes.behind(name)?,
                    service: None,
                });
            }
        } else if let Some(service) =
            user.filter(|user| user.local && users.len() == 1 && scope.is_multiple())
            && let Some(family) = names::own_pool_family(service, body.name())
        {
            pools.push(Pool {
                balancer,
                id,
                body,
                family,
                nodes: nodes.hosting(service),
                service: user,
            });
        }
    }
    Ok(pools)
}
