//! Where the cluster's changes coalesce until the sync loop takes them.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use kubelane_model::{
    Capabilities, Delta, Endpoint, Event, Frontend, Lookup, Name, Node, Route, ServiceState,
    Tracker,
};
use parking_lot::{Condvar, Mutex};

use crate::{
    config::Config, health::Health, metrics::Metrics, network::NodeNetwork, plane::SyncInput,
};

pub struct ChangeQueue {
    state: Mutex<State>,
    has_changes: Condvar,
    health: Arc<Health>,
    metrics: Arc<Metrics>,
}

impl ChangeQueue {
    pub fn new(health: Arc<Health>, metrics: Arc<Metrics>) -> Self {
        let tracker = Tracker::new(SystemTime::now());
        health.set_waiting_for(awaited(&tracker));
        let state = State { tracker, last_node: None, has_changes: false, is_woken: false };
        Self { state: Mutex::new(state), has_changes: Condvar::new(), health, metrics }
    }

    pub fn put(&self, event: Event) {
        let metrics = &*self.metrics;
        let counted = match &event {
            Event::Service(Delta::Apply(_) | Delta::Delete(_)) => {
                Some((&metrics.service_changes, &metrics.service_changes_pending))
            }
            Event::Slice(Delta::Apply(_) | Delta::Delete(_)) => {
                Some((&metrics.endpoint_changes, &metrics.endpoint_changes_pending))
            }
            _ => None,
        };
        let about_node = matches!(event, Event::Node(_));
        let state = &mut *self.state.lock();
        if !state.tracker.apply(event) {
            return;
        }
        if let Some((total, pending)) = counted {
            total.inc();
            pending.inc();
        } else {
            self.health.set_waiting_for(awaited(&state.tracker));
        }
        if about_node && state.tracker.unlisted().all(|kind| kind != "Nodes") {
            self.health.set_node(state.tracker.node());
        }
        if let Some(node) = state.tracker.node().filter(|_| about_node) {
            state.last_node = Some(node.clone());
        }
        // A write from half a list would delete the other half's rules.
        if !state.has_changes && state.tracker.unlisted().next().is_none() {
            state.has_changes = true;
            self.health.queued(Instant::now());
            self.metrics.queued(SystemTime::now());
            self.has_changes.notify_one();
        }
    }

    /// Ends the wait in [`Self::take`], or the next one.
    pub fn wake(&self) {
        self.state.lock().is_woken = true;
        self.has_changes.notify_one();
    }

    /// Waits for a change, for at most `timeout`, and resolves it for a data plane that can do this.
    pub fn take(
        &self,
        config: &Config,
        capabilities: Capabilities,
        timeout: Duration,
    ) -> Option<SyncInput> {
        let mut state = self.state.lock();
        self.has_changes.wait_while_for(&mut state, |it| !it.has_changes && !it.is_woken, timeout);
        state.is_woken = false;
        if !std::mem::take(&mut state.has_changes) {
            return None;
        }
        self.health.write_started(Instant::now());
        self.metrics.service_changes_pending.set(0.0);
        self.metrics.endpoint_changes_pending.set(0.0);
        let network = NodeNetwork::new(config, state.last_node.as_ref());
        state.tracker.set_capabilities(config.restrict(capabilities));
        let changes = state.tracker.take_changes(&network.node_ips());
        Some(SyncInput { changes, network, service_ranges: state.tracker.service_ranges() })
    }

    pub fn has_node(&self) -> bool {
        self.state.lock().last_node.is_some()
    }

    /// Every Service as of the last input.
    pub fn services(&self) -> Vec<Arc<ServiceState>> {
        self.state.lock().tracker.services().cloned().collect()
    }
}

impl Lookup for ChangeQueue {
    fn route(&self, frontend: Frontend) -> Option<Route> {
        self.state.lock().tracker.route(frontend)
    }

    fn endpoints(&self, service: &Name) -> Vec<Endpoint> {
        self.state.lock().tracker.endpoints(service)
    }

    fn backed_by(&self, addresses: &BTreeSet<IpAddr>) -> Vec<Arc<ServiceState>> {
        self.state.lock().tracker.backed_by(addresses)
    }
}

struct State {
    tracker: Tracker,
    /// It outlives the Node's deletion: traffic still comes to those addresses.
    last_node: Option<Node>,
    has_changes: bool,
    is_woken: bool,
}

fn awaited(tracker: &Tracker) -> impl Iterator<Item = String> {
    tracker.unlisted().map(|kind| format!("the list of {kind}"))
}
