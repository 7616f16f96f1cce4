//! Plans NIC-based backend pools. Their members are not written to the pool: each VM's NIC, scale
//! set instance and scale set model lists the pools that it is in.

mod profile;

use std::collections::{BTreeMap, BTreeSet};

use kubelane_rest::{Error, ErrorKind};
use serde_json::Value;

use self::profile::{NetworkProfile, ProfileKind, primary};
pub use self::profile::{has_public_ip, pools_joined};
use super::{
    nodes::{NodeReport, machine_of, machine_set, must_leave, node_set},
    pools::BackendPool,
};
use crate::{
    arm::ResourceId,
    input::PlanInput,
    json::{ArmJson, array},
    names,
    observed::ArmResource,
    resources::{
        BALANCERS, INSTANCES, INTERFACES, MACHINES, SCALE_SETS, is_in_scale_set, member_roots,
    },
    step::Step,
    tags,
};

#[derive(Default)]
pub struct PoolChanges<'a> {
    /// The pools that their nodes must be in.
    pub join: Vec<BackendPool<'a>>,
    /// The pools that every interface must leave.
    pub leave: Vec<(ResourceId, &'a Value)>,
}

/// Three stages: the scale set models, so that new instances start in the right pools; the
/// machines; and waits for the balancers whose pools cannot be joined or left yet.
pub fn plan(input: &PlanInput, changes: &PoolChanges, report: &mut NodeReport) -> [Vec<Step>; 3] {
    let mut profiles = Profiles { input, report, all: BTreeMap::new() };
    if !changes.join.is_empty() {
        let sets = profiles.add_nodes(&changes.join);
        // If a Node has no providerID, any machine could be its own, so none counts as nodeless.
        if input.cluster.nodes.iter().all(|node| !node.provider_id.is_empty()) {
            profiles.find_nodeless(sets, &changes.join);
        }
    }
    if !changes.leave.is_empty() {
        profiles.add_members(&changes.leave);
    }
    let Profiles { all, report, .. } = profiles;
    // A node leaves a pool only once another is in it, so that no pool is emptied.
    let is_served = |pool: &ResourceId| {
        let serves = |profile: &NetworkProfile| {
            profile.join.contains_key(pool) && profile.pools().any(|own| own == *pool)
        };
        all.values().any(|profile| profile.kind != ProfileKind::Model && serves(profile))
    };
    let served = changes.join.iter().filter(|pool| is_served(&pool.id));
    let served: BTreeMap<_, _> = served.map(|pool| (&pool.id, pool.is_shared)).collect();
    let (mut stages, mut waits) = ([Vec::new(), Vec::new()], BTreeMap::new());
    for profile in all.values() {
        let leaves = |pool: &ResourceId| {
            let is_unwanted = match (profile.node, served.get(pool)) {
                (Some(node), Some(is_shared)) => must_leave(input, node, *is_shared),
                _ => false,
            };
            is_unwanted && !profile.join.contains_key(pool)
                || changes.leave.iter().any(|(id, _)| id == pool)
        };
        let stage = if profile.kind == ProfileKind::Model { 0 } else { 1 };
        // Azure refuses a machine that names a balancer on which an operation is running.
        let must_wait = |pool: &ResourceId| {
            let balancer = input.find(BALANCERS, &pool.root()).unwrap_or_default();
            let Some(busy) = balancer.filter(|balancer| balancer.body.is_busy()) else {
                return false;
            };
            waits.entry(&busy.id).or_insert_with(|| Step::of(busy));
            true
        };
        stages[stage].extend(profile.edit(input, leaves, must_wait, report));
    }
    let [models, machines] = stages;
    [models, machines, waits.into_values().collect()]
}

/// A machine's instance or primary interface, and its scale set.
type Located<'a> = (&'a ArmResource, Option<&'a ArmResource>);

struct Profiles<'a, 'u> {
    input: &'a PlanInput<'a>,
    report: &'u mut NodeReport,
    all: BTreeMap<&'a ResourceId, NetworkProfile<'a>>,
}

impl<'a> Profiles<'a, '_> {
    /// Adds each Node's profile. Returns the scale sets and availability sets that have a Node.
    fn add_nodes(&mut self, pools: &'a [BackendPool<'a>]) -> BTreeSet<ResourceId> {
        let mut sets = BTreeSet::new();
        let members: Vec<BTreeSet<_>> =
            pools.iter().map(|p| p.nodes.iter().map(|n| &n.name).collect()).collect();
        for node in &self.input.cluster.nodes {
            let wanted = pools.iter().zip(&members).filter(|(_, names)| names.contains(&node.name));
            let join: BTreeMap<_, _> = wanted.map(|(pool, _)| (&pool.id, pool.family)).collect();
            let found = machine_of(self.input, node).map_or(Ok(None), |id| self.locate(&id));
            let (resource, set) = match found {
                Ok(Some(found)) => found,
                _ if join.is_empty() => continue,
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    self.report.errors.insert(error.to_string());
                    continue;
                }
                _ => {
                    self.report.skip_for_now(format!("node {} has no VM in Azure", node.name));
                    continue;
                }
            };
            let is_instance = is_in_scale_set(&resource.id);
            if let Some(set) = set.filter(|_| is_instance || self.input.is_standard()) {
                self.add(set).join.extend(&join);
            }
            let concurrency = self.concurrency(set);
            let profile = self.add(resource);
            profile.label = format!("node {}", node.name);
            profile.node = Some(node);
            profile.concurrency = concurrency;
            profile.join = join;
            sets.extend(node_set(self.input, node).unwrap_or_default());
        }
        sets
    }

    /// Finds the members that have no Node, in sets that do have Nodes. Such a machine may still be
    /// starting, so it is left alone if one of its pools may be its outbound path to the Internet.
    fn find_nodeless(&mut self, sets: BTreeSet<ResourceId>, pools: &[BackendPool]) {
        let input = self.input;
        let is_needed = |pool: &&BackendPool| {
            let is_public = !names::split_balancer(pool.balancer.id.name()).1;
            pool.is_shared || is_public && !input.settings.disable_outbound_snat
        };
        let machines = self.all.values().filter(|profile| profile.kind != ProfileKind::Model);
        let list = |id: &ResourceId| {
            if is_in_scale_set(id) {
                id.root().children(INSTANCES)
            } else {
                ResourceId::collection(id.subscription(), id.group(), MACHINES)
            }
        };
        let lists: BTreeSet<_> = machines.map(|machine| list(&machine.resource.id)).collect();
        for machine in lists.iter().flat_map(|list| input.list(list)).flat_map(|all| all.values()) {
            let Ok(Some((resource, ..))) = self.locate(&machine.id) else { continue };
            if self.all.contains_key(&resource.id)
                || !matches!(machine_set(input, &machine.id), Ok(Some(set)) if sets.contains(&set))
            {
                continue;
            }
            let joined = pools_joined(&resource.id, &resource.body);
            let joined: Vec<_> = pools.iter().filter(|pool| joined.contains(&pool.id)).collect();
            if !joined.is_empty() && !joined.iter().any(is_needed) {
                self.report.nodeless.insert(format!("azure://{}", machine.id).to_ascii_lowercase());
            }
        }
    }

    fn locate(&self, id: &ResourceId) -> Result<Option<Located<'a>>, Error> {
        let input = self.input;
        if is_in_scale_set(id) {
            let Some(set) = input.find(SCALE_SETS, &id.root())? else { return Ok(None) };
            let instance = input.list(&set.id.children(INSTANCES))?.get(id.name());
            return Ok(instance.map(|instance| (instance, Some(set))));
        }
        let Some(machine) = input.find(MACHINES, id)? else { return Ok(None) };
        let find = |kind, link: &Value| {
            ResourceId::parse(link.id()).map_or(Ok(None), |id| input.find(kind, &id))
        };
        let set = find(SCALE_SETS, machine.body.property("virtualMachineScaleSet"))?;
        let interfaces = array(&machine.body.property("networkProfile")["networkInterfaces"]);
        let interface =
            primary(interfaces).map_or(Ok(None), |index| find(INTERFACES, &interfaces[index]))?;
        Ok(interface.map(|interface| (interface, set)))
    }

    /// Finds what is in the pools, and the models that would put new instances there.
    fn add_members(&mut self, pools: &[(ResourceId, &Value)]) {
        let (input, settings) = (self.input, self.input.settings);
        let roots = member_roots(pools.iter().map(|(_, pool)| *pool));
        let home =
            ResourceId::collection(&settings.subscription_id, &settings.resource_group, SCALE_SETS);
        for set in
            self.report.tolerate(input.list(&home)).into_iter().flat_map(|found| found.values())
        {
            self.add(set);
        }
        for root in &roots {
            let kind = if is_in_scale_set(root) { SCALE_SETS } else { INTERFACES };
            let Some(resource) = self.report.tolerate(input.find(kind, root)).flatten() else {
                continue;
            };
            self.add(resource);
            if kind == SCALE_SETS
                && let Some(instances) = self.report.tolerate(input.list(&root.children(INSTANCES)))
            {
                for instance in instances.values() {
                    self.add(instance).concurrency = self.concurrency(Some(resource));
                }
            }
        }
    }

    fn add(&mut self, resource: &'a ArmResource) -> &mut NetworkProfile<'a> {
        self.all.entry(&resource.id).or_insert_with(|| NetworkProfile::new(resource))
    }

    /// `putVMSSVMBatchSize` applies only to scale sets with the tag `aks-managed-coordination`.
    fn concurrency(&self, set: Option<&ArmResource>) -> usize {
        let tag = set.and_then(|set| tags::get(&set.body, "aks-managed-coordination"));
        tag.map_or(1, |_| self.input.settings.put_vmss_vm_batch_size.max(1))
    }
}
