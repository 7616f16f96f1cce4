//! What the loop and its batches share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use kubelane_source::{Client, Writer};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use super::state::LoopState;
use crate::{
    Config, Forbidden, Permit, Reconciler, Service,
    cache::{CachedService, ClusterCache},
    cluster_id,
    events::{EventRecorder, ServiceEvent},
    health::Health,
    lease::{LeaseValidity, LockHolder},
    metrics::LoopMetrics,
    queue::WorkQueue,
    writer::new_writer,
};

pub struct LoopContext {
    pub provider: Box<dyn Reconciler>,
    pub client: Client,
    pub writer: Writer,
    pub events: EventRecorder,
    pub health: Health,
    pub metrics: LoopMetrics,
    pub leader: LeaseValidity,
    pub lock: LockHolder,
    /// How long a Service may wait for the cloud before that counts as a failure.
    pub wait_timeout: Duration,
    /// The batches that have announced a change and have not returned. A cancelled one still counts.
    pub writing_batches: AtomicUsize,
    /// Notified when the API server turns out to be another cluster's.
    pub cluster_id_changed: Notify,
    /// Notified by [`Self::update`].
    pub state_changed: Notify,
    cluster_id: String,
    state: Mutex<LoopState>,
}

impl LoopContext {
    pub fn new(
        provider: Box<dyn Reconciler>,
        client: &Client,
        config: &Config,
        cluster_id: String,
        health: &Health,
    ) -> Self {
        let cache =
            ClusterCache::new(&config.cluster_name, cluster_id.clone(), config.scope.clone());
        let state = LoopState::new(cache, WorkQueue::new(config.retry_delay), provider.needs());
        let leader = LeaseValidity::default();
        Self {
            provider,
            client: client.clone(),
            writer: new_writer(client, config, leader.clone()),
            events: EventRecorder::default(),
            health: health.clone(),
            metrics: LoopMetrics::default(),
            leader,
            lock: LockHolder::default(),
            wait_timeout: config.wait_timeout,
            writing_batches: AtomicUsize::new(0),
            cluster_id_changed: Notify::new(),
            state_changed: Notify::new(),
            cluster_id,
            state: Mutex::new(state),
        }
    }

    /// Locks the state for one call, so that the lock is never held across an await.
    pub fn with_state<T>(&self, call: impl FnOnce(&mut LoopState) -> T) -> T {
        call(&mut self.state.lock())
    }

    /// Like [`Self::with_state`], for a change after which something may be due. Wakes the loop.
    pub fn update<T>(&self, change: impl FnOnce(&mut LoopState, Instant) -> T) -> T {
        self.state_changed.notify_one();
        change(&mut self.state.lock(), Instant::now())
    }

    /// Runs `call` on the cache's entry for this Service, if it still has one.
    pub fn with_entry<T>(
        &self,
        service: &Service,
        call: impl FnOnce(&mut CachedService) -> T,
    ) -> Option<T> {
        self.state.lock().cache.services.find_mut(service).map(call)
    }

    /// Posts the Events that `decide` returns, if the cache still has this Service.
    pub fn post_events<E: IntoIterator<Item = ServiceEvent>>(
        &self,
        service: &Service,
        decide: impl FnOnce(&mut CachedService) -> E,
    ) {
        for event in self.with_entry(service, decide).into_iter().flatten() {
            self.events.post(service, event);
        }
    }

    /// The right to write for these Services. It sets `denied` whenever it refuses.
    pub fn permit(
        self: &Arc<Self>,
        services: Vec<Arc<Service>>,
        needs_lock: bool,
        denied: &Arc<AtomicBool>,
    ) -> Permit {
        let (context, denied) = (self.clone(), denied.clone());
        Permit::new(move || {
            let result = if !context.leader.is_valid() {
                Err(Forbidden::LeaseLost)
            } else if needs_lock && !context.lock.is_held() {
                Err(Forbidden::LockLost)
            } else {
                context.state.lock().check_write(&services)
            };
            result.inspect_err(|_| denied.store(true, Relaxed))
        })
    }

    pub fn has_writes_in_flight(&self) -> bool {
        self.writing_batches.load(Relaxed) > 0
    }

    /// Whether the API server is still that of the cluster we began with. A rewritten kubeconfig or
    /// a rebuilt control plane makes every Service vanish, though nobody has deleted one.
    pub async fn is_same_cluster(&self) -> bool {
        match cluster_id::read(&self.client).await {
            Ok(id) if id == self.cluster_id => return true,
            Ok(_) => self.cluster_id_changed.notify_one(),
            Err(problem) => warn!("{problem}"),
        }
        false
    }
}
