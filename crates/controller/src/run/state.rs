//! Turns changes in the cluster into keys on the work queue. No I/O happens here.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use kubelane_model::{Delta, Name};
use kubelane_source::wire;
use tracing::{info, warn};

use crate::{
    Forbidden, Intent, Needs, Service,
    cache::{ClusterCache, NodeChanges},
    competitor::{self, CompetitorDetector, WATCH_LAG},
    ownership::is_paused,
    queue::{ReadyBatch, SyncReason, SyncResult, WorkKey, WorkQueue},
};

pub struct LoopState {
    pub queue: WorkQueue,
    pub competitor: CompetitorDetector,
    pub needs: Needs,
    pub cache: ClusterCache,
    /// For the node sync latency: when the members changed, and the keys not reconciled since.
    node_sync: Option<(Instant, HashSet<WorkKey>)>,
}

impl LoopState {
    pub fn new(cache: ClusterCache, queue: WorkQueue, needs: Needs) -> Self {
        Self { queue, competitor: CompetitorDetector::default(), needs, cache, node_sync: None }
    }

    pub fn apply_service(&mut self, change: Delta<wire::Service>, now: Instant) {
        for name in self.cache.services.apply(change) {
            self.enqueue_if_changed(&name, now);
        }
    }

    pub fn apply_slice(&mut self, change: Delta<wire::Slice>, now: Instant) {
        for name in self.cache.apply_slice(change) {
            let entry = self.cache.services.get(&name);
            if entry.is_some_and(|one| one.view.service.local && one.intent() == Intent::Ensure) {
                self.queue.add(WorkKey::Service(name), SyncReason::Nodes, now);
            }
        }
    }

    pub fn apply_namespace(&mut self, change: Delta<wire::Namespace>, now: Instant) {
        for namespace in self.cache.apply_namespace(change) {
            self.enqueue(SyncReason::Resync, now, |one| one.name.namespace() == namespace.name());
        }
    }

    pub fn resync(&mut self, now: Instant) {
        self.enqueue(SyncReason::Resync, now, |_| true);
        self.queue.add(WorkKey::PoolSync, SyncReason::Resync, now);
    }

    /// Queues all that depends on the Nodes which have changed, even if it is backing off after a
    /// failure. `node_labels` is [`Reconciler::node_labels`](crate::Reconciler::node_labels).
    pub fn enqueue_node_changes(
        &mut self,
        now: Instant,
        node_labels: impl Fn(Option<&Service>) -> Option<Vec<String>>,
    ) {
        let changes = std::mem::take(&mut self.cache.node_changes);
        if changes == NodeChanges::default() {
            return;
        }
        let reads_changed_label = |service: Option<&Service>| match node_labels(service) {
            Some(keys) => keys.iter().any(|key| changes.labels.contains(key)),
            None => !changes.labels.is_empty(),
        };
        let at = now + NODE_DEBOUNCE;
        let keys = self.enqueue(SyncReason::Nodes, at, |one| {
            one.intent == Intent::Ensure && (changes.members || reads_changed_label(Some(one)))
        });
        if changes.members || changes.excluded || reads_changed_label(None) {
            self.queue.add(WorkKey::PoolSync, SyncReason::Nodes, at);
        }
        if changes.members {
            let (_, pending) = self.node_sync.get_or_insert_with(|| (now, HashSet::new()));
            pending.extend(keys.into_iter().chain([WorkKey::PoolSync]));
        }
    }

    /// Stops work where a competing controller has shown itself, and resumes it where that has gone
    /// quiet. Returns the Services that have just been stopped, each with the reason.
    pub fn detect_competitor(&mut self, now: Instant) -> Vec<(Arc<Service>, String)> {
        let mut stopped = Vec::new();
        for event in self.competitor.confirm(now, |event| event.is_on_ours(&self.cache.services)) {
            warn!("{}", event.message());
            if let Some(entry) = self.cache.services.get(&event.service) {
                stopped.push((entry.view.service.clone(), event.message()));
            }
            self.cache.services.set_contested(&event.service, true);
            self.enqueue_if_changed(&event.service, now);
        }
        if self.competitor.is_active()
            && self.needs.shares_balancers
            && self.cache.services.take_foreign_address()
        {
            if !self.competitor.is_proven() {
                for entry in self.cache.services.list().filter(|e| e.intent() != Intent::Leave) {
                    warn!("Service {}: {}", entry.view.service.name, competitor::PROVEN);
                    stopped.push((entry.view.service.clone(), competitor::PROVEN.into()));
                }
            }
            self.competitor.mark_proven(now);
        }
        for name in self.competitor.expire(now) {
            info!("the other controller has gone quiet on Service {name}; writing again");
            self.cache.services.set_contested(&name, false);
            self.enqueue_if_changed(&name, now);
            self.queue.add(WorkKey::PoolSync, SyncReason::Resync, now);
        }
        stopped
    }

    /// Whether all work stops: a competing controller is proven, or every Service of ours is
    /// contested (also managed by the cloud-controller-manager). A tenant who forged the latter
    /// would stop nobody's Services but their own.
    pub fn is_all_contested(&self) -> bool {
        let services = &self.cache.services;
        self.competitor.is_proven()
            || (self.competitor.is_active()
                && services.list().all(|entry| entry.intent() == Intent::Leave)
                && services.list().any(|entry| entry.is_contested))
    }

    pub fn may_work(&self) -> bool {
        self.cache.has_synced(&self.needs) && !self.is_all_contested()
    }

    /// Checks that none of these Services has been contested or paused since its batch began.
    pub fn check_write(&self, services: &[Arc<Service>]) -> Result<(), Forbidden> {
        let latest = || services.iter().filter_map(|one| self.cache.services.get(&one.name));
        if latest().any(|entry| entry.is_contested) || self.is_all_contested() {
            Err(Forbidden::CompetingController)
        } else if latest().any(|entry| is_paused(&entry.view.service.annotations)) {
            Err(Forbidden::Paused)
        } else {
            Ok(())
        }
    }

    /// Takes what is due off the queue. A Service that lacks its finalizer is alone in its batch.
    pub fn take(
        &mut self,
        now: Instant,
        shared: impl Fn(&Service) -> Vec<String>,
    ) -> Vec<ReadyBatch> {
        if !self.may_work() {
            return Vec::new();
        }
        self.queue.take(now, self.needs.debounce, |key| {
            match key.service().and_then(|name| self.cache.services.get(name)) {
                Some(entry) if !entry.lacks_finalizer() => shared(&entry.view.service),
                _ => Vec::new(),
            }
        })
    }

    /// Begins the reconcile of a Service that must get its finalizer first, if this is one.
    pub fn begin_finalizer(&mut self, key: &WorkKey) -> Option<Arc<Service>> {
        let name = key.service()?;
        if !self.cache.services.get(name)?.lacks_finalizer() {
            return None;
        }
        Some(self.cache.services.begin_reconcile(name)?.view.service.clone())
    }

    /// The error is the result for a key that the provider must not be given.
    pub fn begin_reconcile(
        &mut self,
        key: &WorkKey,
        shared: impl Fn(&Service) -> Vec<String>,
    ) -> Result<Arc<Service>, SyncResult> {
        let entry = key.service().and_then(|name| self.cache.services.begin_reconcile(name));
        let entry = entry.ok_or(SyncResult::Done)?;
        // It may have been edited while the batch waited for the provider's lock.
        if entry.lacks_finalizer() || !self.queue.holds(key, &shared(&entry.view.service)) {
            return Err(SyncResult::RequeueAfter(Duration::ZERO));
        }
        Ok(entry.view.service.clone())
    }

    /// Returns the node sync latency, if this batch was the last that a change of members queued.
    pub fn finish(
        &mut self,
        ready: &ReadyBatch,
        results: &[SyncResult],
        now: Instant,
    ) -> Option<Duration> {
        self.queue.finish(ready, results, now);
        for (key, _) in &ready.keys {
            self.remove_from_node_sync(key);
            if let Some(name) = key.service() {
                self.enqueue_if_changed(name, now);
            }
        }
        let (since, _) = self.node_sync.take_if(|(_, pending)| pending.is_empty())?;
        Some(now - since)
    }

    /// The UIDs of the batch's Services that are no longer in the cluster.
    pub fn tombstones(&self, ready: &ReadyBatch) -> Vec<String> {
        let entries =
            ready.keys.iter().filter_map(|(key, _)| self.cache.services.get(key.service()?));
        entries.filter(|entry| entry.is_tombstone).map(|entry| entry.uid().into()).collect()
    }

    /// Whether a Service that is not running has been due for longer than the debounce.
    pub fn has_backlog(&self, now: Instant) -> bool {
        let mut due = self.queue.due_by(now - self.needs.debounce);
        due.any(|key| *key != WorkKey::PoolSync && !self.queue.is_running(key))
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        self.may_work()
            && self.cache.node_changes == NodeChanges::default()
            && self.queue.is_idle(now)
    }

    /// Skips a running Service. [`Self::finish`] comes back to it once its own writes are known.
    fn enqueue_if_changed(&mut self, name: &Name, now: Instant) {
        let key = WorkKey::Service(name.clone());
        if self.queue.is_running(&key) {
            return;
        }
        let entry = self.cache.services.get(name).filter(|entry| entry.intent() != Intent::Leave);
        let Some(entry) = entry else {
            self.queue.forget(&key);
            self.remove_from_node_sync(&key);
            return;
        };
        if let Some(reason) = entry.needs_reconcile() {
            // An active competitor would create a balancer for a new Service too. Leave time for
            // its Event to arrive first.
            let may_be_contested = self.competitor.is_active()
                && entry.reconciled.is_none()
                && entry.view.owner.class.is_none();
            self.queue.add(key, reason, if may_be_contested { now + WATCH_LAG } else { now });
        }
    }

    /// Queues those of our Services that pass `filter`, and returns their keys.
    fn enqueue(
        &mut self,
        reason: SyncReason,
        at: Instant,
        filter: impl Fn(&Service) -> bool,
    ) -> Vec<WorkKey> {
        let mut keys = Vec::new();
        for service in self.cache.services.list().map(|entry| &entry.view.service) {
            if service.intent != Intent::Leave && filter(service) {
                let key = WorkKey::Service(service.name.clone());
                self.queue.add(key.clone(), reason, at);
                keys.push(key);
            }
        }
        keys
    }

    fn remove_from_node_sync(&mut self, key: &WorkKey) {
        if let Some((_, pending)) = &mut self.node_sync {
            pending.remove(key);
        }
    }
}

/// Nodes change in bursts: several at once, and each in several steps.
const NODE_DEBOUNCE: Duration = Duration::from_millis(250);
