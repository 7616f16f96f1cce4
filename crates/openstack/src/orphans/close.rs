//! Closes what is left open by Services that went without their finalizer.
//!
//! Such a listener still leads to a node port, which Kubernetes will give to some other Service,
//! and such a security group still admits traffic to it. The balancer and its floating IP stay:
//! the Service may be on its way back from a backup, and a released address is lost for good.
//!
//! A name or a tag only makes something a candidate. To a second cluster in the project with the
//! same `--cluster-name`, each Service of the first looks like one that is gone. So Neutron must
//! show that a listener's members are our nodes, and that a group is on our nodes' ports and no
//! others. A copy restored from a backup has the same Node objects too, so those nodes must also
//! pass [`Cluster::check_heartbeats`].

use std::{collections::BTreeSet, sync::Arc};

use kubelane_controller::{Batch, Cluster, Intent, Service};
use kubelane_model::printable;

use crate::{
    apply::Executor,
    cloud::{Cloud, Resource, list_own},
    context::balancer_id,
    failure::{Attempt, Failure, Result, refuse},
    memory::{LastPass, Memory},
    names,
    observe::{find, neutron::ports_with_group, proof},
    plan::{self, Plan},
    resources::{Balancer, Group, Listener, Member, NeutronPort, Pool, Status, service_tags},
    settings::Settings,
    wanted::placement::Networks,
};

/// Something that has the name of a Service that the cluster does not have.
pub struct Candidate {
    /// The name that the balancer of such a Service would have.
    pub balancer_name: String,
    pub object: Object,
}

pub enum Object {
    /// The listeners with this tag, on the balancer with this id.
    Listeners {
        balancer: String,
        tag: String,
    },
    Group(Group),
}

/// A listener that stays open only because a port has the address of one of these members.
#[derive(Clone)]
pub struct Spared {
    pub balancer: Balancer,
    pub members: Vec<Member>,
}

/// Decides what of a candidate may be closed, from fresh reads.
pub struct Closer<'a, C> {
    cloud: &'a C,
    cluster: &'a Cluster,
    settings: &'a Settings,
    memory: &'a Memory,
    /// The ids of the listeners that are planned to go, since a dry run still finds them when it
    /// comes to their security group.
    closed: BTreeSet<String>,
    pub spared: Vec<Spared>,
}

impl<'a, C: Cloud> Closer<'a, C> {
    pub fn new(
        cloud: &'a C,
        cluster: &'a Cluster,
        settings: &'a Settings,
        memory: &'a Memory,
    ) -> Self {
        Self { cloud, cluster, settings, memory, closed: BTreeSet::new(), spared: Vec::new() }
    }

    /// Plans, and applies that. Fails if the candidate cannot be closed yet.
    pub async fn close(&mut self, candidate: &Candidate, batch: &Batch) -> Result<()> {
        let Self { cloud, memory, .. } = *self;
        // A Service of that name may have come since the batch began. Its pass takes this lock too.
        let _guard = memory.lock(&candidate.balancer_name).await;
        let plan = self.plan(candidate).await?;
        let done = Executor::new(cloud, batch, memory).run_all(&plan.steps).await;
        if !plan.steps.is_empty() {
            // No Service's pass knows of these writes, so each would go on using the cached lists.
            memory.drop_list_cache_if(|_| true);
        }
        done
    }

    pub async fn plan(&mut self, candidate: &Candidate) -> Result<Plan> {
        let Self { cluster, settings, memory, .. } = *self;
        let name = &candidate.balancer_name;
        let mut services = cluster.services.iter();
        // One that is back with another UID serves through the old group, until it has its own.
        let must_wait = match services.find(|s| names::balancer(&cluster.name, &s.name) == *name) {
            None => memory.has_seen(name),
            Some(successor)
                if successor.intent == Intent::Ensure && settings.manage_security_groups =>
            {
                !matches!(memory.state_of(&successor.uid).last_pass, LastPass::Served(_))
            }
            Some(_) => return Ok(Plan::default()),
        };
        if must_wait {
            let why = format!(
                "what is left of {name} stays until the new Service of that name is served"
            );
            return Err(Failure::Postponed(why));
        }
        match &candidate.object {
            Object::Listeners { balancer, tag } => self.plan_listeners(balancer, tag).await,
            Object::Group(group) => self.plan_group(group).await,
        }
    }

    async fn plan_listeners(&mut self, id: &str, tag: &str) -> Result<Plan> {
        let Self { cloud, cluster, settings, .. } = *self;
        let Some(balancer) = find::by_id(cloud, id).await? else { return Ok(Plan::default()) };
        match balancer.provisioning_status {
            Status::Active => {}
            Status::Error => {
                refuse!("cannot close what is left of {tag}: load balancer {id} is in ERROR")
            }
            _ => return Err(Failure::Busy(balancer.id)),
        }
        let (listeners, pools) = find::children(cloud, &balancer).await?;
        let networks = Networks::configured(&settings.placement);
        // What this cluster built may also have members whose servers have since been deleted. But
        // a restored copy tags with the same id, and keeps our Nodes as members beside its own
        // workers. So a member that is not our Node is overlooked only if nothing is at its address.
        let has_our_id = balancer.name == tag && balancer.cluster_id() == Some(&cluster.id);
        let mut open = Vec::new();
        for listener in listeners.iter().filter(|listener| is_only_for(listener, tag)) {
            let Some(pool) = pools.iter().find(|pool| listener.uses(pool)) else { continue };
            let members = find::members(cloud, &pool.id).await?;
            let (nodes, others) =
                proof::split_members(cloud, cluster, &networks, &balancer, &members).await?;
            if nodes.is_empty() || (!others.is_empty() && !has_our_id) {
                continue;
            }
            if proof::any_has_port(cloud, &balancer, &others).await? {
                let members = others.into_iter().cloned().collect();
                self.spared.push(Spared { balancer: balancer.clone(), members });
                continue;
            }
            if let Err(why) = cluster.check_heartbeats(&nodes, members.len()) {
                let name = listener.label();
                return Err(Failure::Postponed(format!(
                    "listener {name} belongs to no Service; {why}"
                )));
            }
            open.push((listener, pool));
        }
        self.closed.extend(open.iter().map(|(listener, _)| listener.id.clone()));
        Ok(plan::orphans::close_listeners(&balancer, tag, &open))
    }

    async fn plan_group(&self, group: &Group) -> Result<Plan> {
        let Self { cloud, cluster, .. } = *self;
        let ports = ports_with_group(cloud, group).await?;
        let nodes: Vec<_> = ports.iter().filter_map(|port| proof::node_of(port, cluster)).collect();
        let is_ours = !ports.is_empty() && nodes.len() == ports.len();
        if !is_ours || self.is_needed(group, &ports).await? {
            return Ok(Plan::default());
        }
        if let Err(why) = cluster.check_heartbeats(&nodes, ports.len()) {
            let name = printable(&group.name);
            return Err(Failure::Postponed(format!(
                "security group {name} belongs to no Service; {why}"
            )));
        }
        Ok(plan::orphans::close_group(group, &ports))
    }

    /// Whether a listener still leads to a node port that the group opens. One that is kept by hand
    /// may have any name, so this goes by the members of every pool that is no live Service's.
    async fn is_needed(&self, group: &Group, ports: &[NeutronPort]) -> Result<bool> {
        let Self { cloud, cluster, .. } = *self;
        let pools: Vec<Pool> =
            list_own(cloud, Resource::Pool, &[]).await.attempt("read the pools")?;
        let is_open =
            |pool: &&Pool| pool.listeners.iter().any(|one| !self.closed.contains(&one.id));
        for pool in pools.iter().filter(is_open) {
            let is_owner = |service: &Arc<Service>| {
                let name = names::balancer(&cluster.name, &service.name);
                pool.loadbalancers.iter().any(|balancer| balancer_id(service) == Some(&balancer.id))
                    && names::is_child(&pool.name, "pool", &name)
            };
            if cluster.services.iter().any(is_owner) {
                continue;
            }
            for member in find::members(cloud, &pool.id).await? {
                if group.admits(member.protocol_port) && proof::port_of(&member, ports).is_some() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

/// An L7 policy is someone's work by hand, and may lead anywhere.
fn is_only_for(listener: &Listener, tag: &str) -> bool {
    let marked = listener.tags.iter().any(|held| held == tag)
        || names::is_child(&listener.name, "listener", tag);
    marked && service_tags(&listener.tags).all(|held| held == tag) && listener.l7policies.is_empty()
}
