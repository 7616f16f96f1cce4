//! Decides which nodes belong behind which load balancer, and which may be taken out of a pool.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use kubelane_controller::{AddressKind, Node, Service};
use kubelane_daemon::flags::parse_bool;
use kubelane_model::Family;
use kubelane_rest::Error;
use serde_json::Value;

use crate::{
    arm::ResourceId,
    input::{PlanInput, node_addresses},
    json::{ArmJson, same},
    names,
    observed::Listing,
    resources::{FRONTENDS, MACHINES, POOL_ADDRESSES, POOLS, address_of, is_in_scale_set, linked},
    settings::{LoadBalancerConfig, Selector, Settings},
};

pub struct BackendNodes<'a> {
    input: &'a PlanInput<'a>,
    balancers: &'a Listing,
    /// The nodes that may be in a pool at all.
    pub eligible: Vec<&'a Node>,
    by_name: BTreeMap<&'a str, &'a Node>,
    /// With multiple Standard balancers, the configuration that each node is assigned to.
    assigned: OnceCell<Result<BTreeMap<String, String>, Error>>,
}

/// What pool sync found out about the nodes.
#[derive(Default)]
pub struct NodeReport {
    /// A message for each node that cannot join a pool.
    pub skipped: BTreeSet<String>,
    /// Those of `skipped` whose cause can end with no change to the Node, and so with no event.
    pub transient: BTreeSet<String>,
    /// The providerIDs of the members that have no Node, in lower case.
    pub nodeless: BTreeSet<String>,
    /// A message for each orphan that stays until its nodes are seen reporting to this cluster.
    pub unproven: BTreeSet<String>,
    /// The reads that failed.
    pub errors: BTreeSet<String>,
}

impl NodeReport {
    pub fn skip_for_now(&mut self, message: String) {
        self.transient.insert(message.clone());
        self.skipped.insert(message);
    }

    /// Reports a failed read, so that the plan can go on without it.
    pub fn tolerate<T>(&mut self, read: Result<T, Error>) -> Option<T> {
        read.inspect_err(|error| _ = self.errors.insert(error.to_string())).ok()
    }
}

impl<'a> BackendNodes<'a> {
    pub fn of(input: &'a PlanInput<'a>, balancers: &'a Listing) -> Self {
        let eligible: Vec<_> =
            input.cluster.members().filter(|node| is_eligible(input, node)).collect();
        let by_name = eligible.iter().map(|node| (node.name.as_str(), *node)).collect();
        Self { input, balancers, eligible, by_name, assigned: OnceCell::new() }
    }

    /// The members of a balancer's cluster pool.
    pub fn behind(&self, balancer: &str) -> Result<Vec<&'a Node>, Error> {
        let (input, (base, _)) = (self.input, names::split_balancer(balancer));
        let mut nodes = self.eligible.clone();
        if input.has_multiple_balancers() {
            let assigned =
                self.assigned.get_or_init(|| self.assign()).as_ref().map_err(Clone::clone)?;
            nodes.retain(|node| assigned.get(&node.name).is_some_and(|config| same(config, base)));
        } else if !input.is_standard() {
            let primary = input.settings.primary_vm_set.as_deref();
            let set = if same(base, input.main_balancer()) { primary } else { Some(base) };
            if let Some(set) = set {
                let mut in_set = Vec::new();
                for node in nodes {
                    if node_set(input, node)?.is_some_and(|own| same(own.name(), set)) {
                        in_set.push(node);
                    }
                }
                return Ok(in_set);
            }
        }
        Ok(nodes)
    }

    /// The members of a Service's own pool.
    pub fn hosting(&self, service: &Service) -> Vec<&'a Node> {
        let hosts = self.input.cluster.endpoint_nodes.get(&service.name).into_iter().flatten();
        hosts.filter_map(|host| self.by_name.get(host.as_str()).copied()).collect()
    }

    /// The members of a pool that the Service uses.
    pub fn serving(
        &self,
        service: &Service,
        balancer: &str,
        pool: &str,
    ) -> Result<Vec<&'a Node>, Error> {
        if self.input.is_cluster_pool(pool) {
            self.behind(balancer)
        } else {
            Ok(self.hosting(service))
        }
    }

    /// The names of the availability sets and scale sets that have a node, in lower case.
    pub fn sets(&self) -> Result<BTreeSet<String>, Error> {
        let mut sets = BTreeSet::new();
        for node in self.eligible.iter().filter(|node| !is_control_plane(node)) {
            sets.extend(node_set(self.input, node)?.map(|set| set.name().to_ascii_lowercase()));
        }
        Ok(sets)
    }

    /// The base name of a VM set's Basic balancer.
    pub fn balancer_of_set<'s>(&'s self, set: &'s str) -> &'s str {
        let primary = self.input.settings.primary_vm_set.as_deref();
        if primary.is_some_and(|primary| same(primary, set)) {
            self.input.main_balancer()
        } else {
            set
        }
    }

    /// Whether the settings give this cluster a balancer of that name.
    pub fn is_known(&self, balancer: &str) -> Result<bool, Error> {
        let (input, (base, _)) = (self.input, names::split_balancer(balancer));
        Ok(same(base, input.main_balancer())
            || same(balancer, input.main_balancer())
            || input.settings.multiple_load_balancers.iter().any(|config| same(&config.name, base))
            || !input.is_standard() && self.sets()?.iter().any(|set| same(set, base)))
    }

    /// Assigns each node to a configuration whose balancers are in use. Among several candidates, a
    /// node stays where it is a member already, or else goes to the smallest.
    fn assign(&self) -> Result<BTreeMap<String, String>, Error> {
        let configs = &self.input.settings.multiple_load_balancers;
        let in_use =
            |c: &&LoadBalancerConfig| self.pair(c).any(|lb| !lb.items(FRONTENDS).is_empty());
        let configs: Vec<_> = configs.iter().filter(in_use).collect();
        let members: BTreeSet<_> = configs.iter().flat_map(|config| self.members(config)).collect();
        let mut choices = Vec::new();
        for node in &self.eligible {
            let all = candidates(&configs, node, node_set(self.input, node)?);
            let addresses = Family::ALL.map(|family| node.address(AddressKind::Internal, family));
            let is_member =
                |name: &&str| addresses.iter().flatten().any(|ip| members.contains(&(*name, *ip)));
            let current = all.iter().copied().find(is_member);
            choices.push((node, current.map_or(all, |name| vec![name])));
        }
        // The nodes that have no choice go first, so that the others even out the sizes.
        choices.sort_by_key(|(_, names)| names.len() > 1);
        let (mut assigned, mut sizes) = (BTreeMap::new(), BTreeMap::<_, usize>::new());
        for (node, names) in choices {
            if let Some(name) = names.into_iter().min_by_key(|name| sizes.get(name).copied()) {
                *sizes.entry(name).or_default() += 1;
                assigned.insert(node.name.clone(), name.to_owned());
            }
        }
        Ok(assigned)
    }

    /// The addresses in a configuration's cluster pools, each with the configuration's name.
    fn members(&self, config: &'a LoadBalancerConfig) -> impl Iterator<Item = (&'a str, IpAddr)> {
        let pools = self.pair(config).flat_map(|balancer| balancer.items(POOLS));
        let pools = pools.filter(|pool| self.input.is_cluster_pool(pool.name()));
        let addresses = pools.flat_map(|pool| pool.items(POOL_ADDRESSES)).filter_map(address_of);
        addresses.map(|address| (config.name.as_str(), address))
    }

    /// The public and the internal balancer of a configuration, where they exist.
    fn pair(&self, config: &LoadBalancerConfig) -> impl Iterator<Item = &'a Value> {
        let names = [false, true].map(|internal| names::balancer(&config.name, internal));
        let found = names.map(|name| self.balancers.get(&name.to_ascii_lowercase()));
        found.into_iter().flatten().map(|balancer| &balancer.body)
    }
}

/// The configurations that a node may join: that of its VM set, or else those whose `nodeSelector`
/// matches, or else those without a selector.
fn candidates<'a>(
    configs: &[&'a LoadBalancerConfig],
    node: &Node,
    set: Option<ResourceId>,
) -> Vec<&'a str> {
    let (mut by_set, mut by_selector, mut unselective) = (Vec::new(), Vec::new(), Vec::new());
    for LoadBalancerConfig { name, primary_vm_set, node_selector, .. } in configs {
        let is_for_set = set.as_ref().is_some_and(|set| same(set.name(), primary_vm_set));
        match node_selector.as_ref().filter(|selector| !selector.is_empty()) {
            _ if is_for_set => by_set.push(name.as_str()),
            Some(selector) if selector.matches(&node.labels) => by_selector.push(name.as_str()),
            Some(_) => {}
            None => unselective.push(name.as_str()),
        }
    }
    [by_set, by_selector].into_iter().find(|all| !all.is_empty()).unwrap_or(unselective)
}

/// The id of a node's VM or scale set instance. With no providerID, the VM of the node's name.
pub fn machine_of(input: &PlanInput, node: &Node) -> Option<ResourceId> {
    let settings = input.settings;
    if node.provider_id.is_empty() {
        let (subscription, group) = (&settings.subscription_id, &settings.resource_group);
        return Some(ResourceId::new(subscription, group, MACHINES, &node.name));
    }
    let id = ResourceId::parse(node.provider_id.strip_prefix("azure://")?)?;
    // A VM of a flexible scale set may be given by its name under the set.
    if is_in_scale_set(&id) && id.name().parse::<u64>().is_err() {
        return Some(ResourceId::new(id.subscription(), id.group(), MACHINES, id.name()));
    }
    id.is_kind(MACHINES).then_some(id)
}

/// The scale set or availability set that a node is in.
pub fn node_set(input: &PlanInput, node: &Node) -> Result<Option<ResourceId>, Error> {
    machine_of(input, node).map_or(Ok(None), |machine| machine_set(input, &machine))
}

pub fn machine_set(input: &PlanInput, id: &ResourceId) -> Result<Option<ResourceId>, Error> {
    if is_in_scale_set(id) {
        return Ok(Some(id.root()));
    }
    let Some(machine) = input.find(MACHINES, id)? else { return Ok(None) };
    Ok(linked(&machine.body, "availabilitySet").or(linked(&machine.body, "virtualMachineScaleSet")))
}

/// If no node is eligible, the node list is more likely wrong than right, and no pool is emptied.
pub fn is_any_eligible(input: &PlanInput) -> bool {
    input.cluster.members().any(|node| is_eligible(input, node))
}

/// Whether a NIC that we would not add to a pool is also removed from it. That does not follow by
/// itself: the pool may carry the API server's traffic to a control plane node, or the outbound
/// traffic of a node that is draining. If others' rules use the pool too, only a node with the
/// exclusion label is removed.
pub fn must_leave(input: &PlanInput, node: &Node, is_shared: bool) -> bool {
    let belongs_elsewhere = !node.excluded && is_eligible(input, node);
    is_labelled_out(node)
        || !is_shared
            && (node.labels.contains_key(DELETED) || is_foreign(input, node) || belongs_elsewhere)
}

/// The addresses that go even from a pool that others' rules use: those of nodes that are labelled
/// for it, and those of deleted Nodes that we would have added. Azure soon gives such an address to
/// another machine, which may be a Node by now.
pub fn leaving_shared_pools(input: &PlanInput) -> BTreeSet<IpAddr> {
    let nodes = &input.cluster.nodes;
    let (deleted, live): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| node.labels.contains_key(DELETED));
    let live: BTreeSet<_> = node_addresses(live).collect();
    let former = node_addresses(deleted.into_iter().filter(|node| is_eligible(input, node)));
    let labelled = node_addresses(nodes.iter().filter(|node| is_labelled_out(node)));
    former.filter(|address| !live.contains(address)).chain(labelled).collect()
}

fn is_labelled_out(node: &Node) -> bool {
    node.excluded && node.labels.get(EXCLUDED).is_some_and(|value| parse_bool(value) != Some(false))
}

/// The keys of all the labels that decide where a node belongs.
pub fn labels(settings: &Settings) -> Vec<String> {
    let selectors = settings.multiple_load_balancers.iter().flat_map(|c| &c.node_selector);
    let fixed = [EXCLUDED, MANAGED, GROUP, CONTROL_PLANE, MASTER, ROLE];
    fixed.into_iter().chain(selectors.flat_map(Selector::keys)).map(Into::into).collect()
}

fn is_eligible(input: &PlanInput, node: &Node) -> bool {
    let excludes_control_plane = input.has_ip_pools()
        || input.is_standard() && input.settings.exclude_master_from_standard_lb;
    !(is_foreign(input, node) || excludes_control_plane && is_control_plane(node))
}

/// Whether its labels say that it is not this cloud's, or not this resource group's.
fn is_foreign(input: &PlanInput, node: &Node) -> bool {
    let group = node.labels.get(GROUP).filter(|_| !input.has_ip_pools());
    node.labels.get(MANAGED).is_some_and(|text| same(text, "false"))
        || group.is_some_and(|group| !same(group, &input.settings.resource_group))
}

fn is_control_plane(node: &Node) -> bool {
    node.labels.contains_key(CONTROL_PLANE)
        || node.labels.contains_key(MASTER)
        || node.labels.get(ROLE).is_some_and(|role| role == "master")
}

/// The label of the placeholder for a deleted Node. It is not a valid key, so no real Node has it.
pub const DELETED: &str = "(deleted)";
pub const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const MANAGED: &str = "kubernetes.azure.com/managed";
const GROUP: &str = "kubernetes.azure.com/resource-group";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const MASTER: &str = "node-role.kubernetes.io/master";
const ROLE: &str = "kubernetes.io/role";
