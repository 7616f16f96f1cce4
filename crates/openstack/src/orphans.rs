//! Finds what carries this cluster's marks and belongs to no Service.

mod close;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use kubelane_controller::{Batch, Cluster, DryRun, Intent, Orphan, Remark, Service};
use kubelane_model::printable;
use parking_lot::Mutex;

use self::close::{Candidate, Closer, Object, Spared};
use crate::{
    cloud::{Cloud, Resource, list_own},
    context::{balancer_id, published, requested},
    failure::{Attempt, Failure, Result},
    list_cache::Cached,
    memory::Memory,
    names::{self, GROUP_PREFIX},
    observe::{neutron::search_groups, proof::any_has_port},
    resources::{Balancer, FloatingIp, Group, service_tags},
    settings::Settings,
};

/// Looks for orphans at the start, whenever a Service has gone without being cleaned up, and when
/// the ports have gone that kept one open.
#[derive(Default)]
pub struct Sweeper {
    /// The UIDs of the Services that may have had a balancer at the last call. They only tell when
    /// to look again, and prove nothing.
    known: Mutex<BTreeSet<String>>,
    last_sweep_succeeded: AtomicBool,
    spared: Mutex<Vec<Spared>>,
    /// The orphans of the last sweep, so that the next logs only new ones.
    logged: Mutex<BTreeSet<String>>,
}

impl Sweeper {
    /// Logs all orphans, and closes those that are proven to be ours. One that fails, or has to
    /// wait, holds up no other. The error is the first failure, or else the first wait.
    pub async fn sweep(
        &self,
        cloud: &impl Cloud,
        batch: &Batch,
        settings: &Settings,
        memory: &Memory,
    ) -> Result<()> {
        let cluster = &*batch.cluster;
        // Beside cloud-controller-manager, a seeming orphan may be of a Service too new for us.
        if !cluster.default_class {
            return Ok(());
        }
        if self.forget_gone(cluster, memory) {
            // The cached lists may be older than what those have left.
            memory.drop_list_cache_if(|_| true);
        } else if self.last_sweep_succeeded.load(Relaxed)
            && self.all_stay_spared(cloud, memory).await?
        {
            return Ok(());
        }
        self.last_sweep_succeeded.store(false, Relaxed);
        let cache = memory.list_cache();
        let orphans = Orphans::find(&Cached { cloud, cache: &cache }, cluster).await?;
        let mut errors = Vec::new();
        let mut spared = Vec::new();
        for candidate in &orphans.candidates {
            let mut closer = Closer::new(cloud, cluster, settings, memory);
            errors.extend(closer.close(candidate, batch).await.err());
            spared.extend(closer.spared);
        }
        *self.spared.lock() = spared;
        self.log_new(&orphans.listed);
        self.last_sweep_succeeded.store(errors.is_empty(), Relaxed);
        errors.into_iter().min_by_key(Failure::is_wait).map_or(Ok(()), Err)
    }

    /// Reads only the members' ports, and through the cache, since a sweep follows each batch that
    /// wrote as well as each resync. The answer closes nothing: a sweep reads all again.
    async fn all_stay_spared(&self, cloud: &impl Cloud, memory: &Memory) -> Result<bool> {
        let spared = self.spared.lock().clone();
        for Spared { balancer, members } in &spared {
            let cached = Cached { cloud, cache: &memory.list_cache() };
            if !any_has_port(&cached, balancer, &Vec::from_iter(members)).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn log_new(&self, orphans: &[Orphan]) {
        let mut logged = self.logged.lock();
        let before = std::mem::take(&mut *logged);
        for Orphan { kind, name, detail } in orphans {
            let line = format!("{kind} {name} belongs to no Service: {detail}");
            if !before.contains(&line) {
                tracing::warn!("{line}");
            }
            logged.insert(line);
        }
    }

    /// For a Service that has left nothing to close.
    pub fn forget(&self, service: &Service) {
        self.known.lock().remove(&service.uid);
    }

    /// Notes the present Services, and forgets those that have gone. Returns whether any has.
    fn forget_gone(&self, cluster: &Cluster, memory: &Memory) -> bool {
        let mut known = self.known.lock();
        let present: BTreeSet<_> = cluster.services.iter().map(|service| &service.uid).collect();
        let gone: Vec<_> = known.extract_if(.., |uid| !present.contains(uid)).collect();
        gone.iter().for_each(|uid| memory.forget(uid));
        let ours = cluster.services.iter().filter(|service| match service.intent {
            Intent::Ensure => true,
            Intent::Remove => false,
            Intent::Leave => balancer_id(service).is_some(),
        });
        // A Service in `memory` may be newer than `cluster`, so it is left for the next call.
        known.extend(ours.map(|service| service.uid.clone()).chain(memory.uids()));
        !gone.is_empty()
    }
}

/// Adds the orphans to a dry run, with what a sweep would close and what it would have to put off.
pub async fn dry_run(
    cloud: &impl Cloud,
    cluster: &Cluster,
    settings: &Settings,
    result: &mut DryRun,
) -> Result<()> {
    let orphans = Orphans::find(cloud, cluster).await?;
    result.orphans = orphans.listed;
    if !cluster.default_class {
        return Ok(());
    }
    let memory = &Memory::default();
    let mut closer = Closer::new(cloud, cluster, settings, memory);
    for candidate in &orphans.candidates {
        match closer.plan(candidate).await {
            Ok(plan) => result.changes.extend(plan.steps.into_iter().map(|step| step.change)),
            Err(failure) if failure.is_outage() => return Err(failure),
            Err(failure) => result.warnings.push(Remark::new(None, failure)),
        }
    }
    Ok(())
}

#[derive(Default)]
struct Orphans {
    listed: Vec<Orphan>,
    /// Those that may still be open, and may be ours. Listeners come before groups.
    candidates: Vec<Candidate>,
}

impl Orphans {
    async fn find(cloud: &impl Cloud, cluster: &Cluster) -> Result<Self> {
        let balancers =
            list_own(cloud, Resource::LoadBalancer, &[]).await.attempt("list load balancers")?;
        let floating =
            list_own(cloud, Resource::FloatingIp, &[]).await.attempt("list floating IPs")?;
        let groups = search_groups(cloud, &[]).await?;
        let mut orphans = Self::default();
        let used_ports = orphans.add_balancers(cluster, &balancers);
        orphans.add_floating_ips(cluster, &floating, &used_ports);
        orphans.add_groups(cluster, &groups);
        Ok(orphans)
    }

    /// Returns the VIP ports of the balancers that someone still uses.
    fn add_balancers<'a>(
        &mut self,
        cluster: &Cluster,
        balancers: &'a [Balancer],
    ) -> BTreeSet<&'a str> {
        // Paused Services are among these, and so are those of other classes.
        let live: BTreeSet<_> =
            cluster.services.iter().map(|s| names::balancer(&cluster.name, &s.name)).collect();
        let legacy_names: BTreeSet<_> =
            cluster.services.iter().map(|service| names::legacy_balancer(service)).collect();
        let named: BTreeSet<_> = cluster.services.iter().filter_map(|s| balancer_id(s)).collect();
        let gone = |tag: &str| {
            let (of, service) = names::parse_balancer(tag)?;
            (of == cluster.name && !live.contains(tag)).then_some(service)
        };
        let mut used_ports = BTreeSet::new();
        for balancer in balancers.iter().filter(|found| !found.provisioning_status.is_deleting()) {
            if balancer.cluster_id().is_some_and(|id| id != cluster.id) {
                used_ports.insert(balancer.vip_port_id.as_str());
                continue;
            }
            let is_legacy =
                names::is_legacy(&balancer.name) && !legacy_names.contains(&balancer.name);
            let described = names::parse_balancer_description(&balancer.description);
            let legacy = described.filter(|(of, _)| is_legacy && *of == cluster.name);
            let owner = gone(&balancer.name).or(legacy.map(|(_, service)| service));
            let sharers = service_tags(&balancer.tags).filter_map(|tag| Some((tag, gone(tag)?)));
            let mut departed: BTreeMap<_, _> = sharers.collect();

            let used = named.contains(balancer.id.as_str())
                || service_tags(&balancer.tags).any(|tag| gone(tag).is_none());
            let name = printable(&balancer.name);
            if let Some(owner) = owner.as_ref().filter(|_| !used) {
                let detail = format!("{} is named for Service {owner}", balancer.id);
                self.listed.push(Orphan { kind: "load balancer", name, detail });
                departed.insert(&balancer.name, owner.clone());
            } else {
                used_ports.insert(balancer.vip_port_id.as_str());
                for service in departed.values() {
                    let (kind, name) = ("share of load balancer", name.clone());
                    let detail = format!("{} is tagged for Service {service}", balancer.id);
                    self.listed.push(Orphan { kind, name, detail });
                }
            }
            for (tag, service) in departed {
                let balancer_name = names::balancer(&cluster.name, &service);
                // A legacy name holds a UID. The Service may be back with another, or be one that
                // cannot be decoded, whose UID we do not know.
                if !live.contains(&balancer_name) {
                    let object =
                        Object::Listeners { balancer: balancer.id.clone(), tag: tag.into() };
                    self.candidates.push(Candidate { balancer_name, object });
                }
            }
        }
        used_ports
    }

    fn add_floating_ips(
        &mut self,
        cluster: &Cluster,
        all: &[FloatingIp],
        used_ports: &BTreeSet<&str>,
    ) {
        let services = cluster.services.iter();
        let named: BTreeSet<_> =
            services.flat_map(|s| published(s).into_iter().chain(requested(s))).collect();
        for floating in all {
            let used = floating.port_id.as_deref().is_some_and(|port| used_ports.contains(port))
                || floating.floating_ip_address.is_some_and(|address| named.contains(&address));
            if let Some((of, service)) = names::parse_floating_description(&floating.description)
                && of == cluster.name
                && !used
            {
                let detail = format!(
                    "its description names Service {service}; it may have been kept on purpose"
                );
                self.listed.push(Orphan { kind: "floating IP", name: floating.label(), detail });
            }
        }
    }

    fn add_groups(&mut self, cluster: &Cluster, all: &[Group]) {
        let live: BTreeSet<_> = cluster.services.iter().map(|s| names::group(s)).collect();
        for group in all.iter().filter(|g| g.name.starts_with(GROUP_PREFIX)) {
            let described = names::parse_group_description(&group.description);
            let Some((of, service)) = described else { continue };
            if of != cluster.name || live.contains(&group.name) {
                continue;
            }
            let (name, shown) = (printable(&group.name), printable(service.as_str()));
            let detail = format!("{} is described as for Service {shown}", group.id);
            self.listed.push(Orphan { kind: "security group", name, detail });
            let balancer_name = names::balancer(&cluster.name, &service);
            self.candidates.push(Candidate { balancer_name, object: Object::Group(group.clone()) });
        }
    }
}
