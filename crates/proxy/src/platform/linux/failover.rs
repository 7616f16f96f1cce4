//! Runs failover on threads of its own, and tells the log and the metrics what it does.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    thread::sleep,
    time::{Duration, Instant},
};

use kubelane_model::Family;
use kubelane_nftables::{DepartureSweep, Failover, FailoverEvent, Return};
use tracing::{debug, info, warn};

use super::background::{IS_STOPPING, Shared};
use crate::{
    RunError,
    error::{LastError, spawn},
    plane::{Cluster, Stat},
};

impl Shared {
    /// For once the tables of these families are written.
    pub fn start_failover(
        self: &Arc<Self>,
        cluster: Cluster,
        families: Vec<Family>,
    ) -> Result<(), RunError> {
        let (shared, for_sweep) = (self.clone(), cluster.clone());
        spawn("departed", move || shared.sweep_departed(&for_sweep, &families))?;
        let shared = self.clone();
        spawn("failover", move || shared.fail_over(&cluster))
    }

    /// Puts the ejected backends back, since nobody would be left to.
    pub fn stop_failover(&self) {
        *IS_STOPPING.lock() = true;
        self.proxier.set_ejections(&BTreeSet::new());
        self.wake();
        let started = Instant::now();
        while self.needs_ejection() && started.elapsed() < RETRY {
            sleep(PACE);
        }
    }

    fn fail_over(&self, cluster: &Cluster) {
        let mut last_error = LastError::default();
        let mut failover = loop {
            match last_error.check("failover is off for now", Failover::open()) {
                Some(failover) => break failover,
                None => sleep(RETRY),
            }
        };
        self.report_and_wake(Stat::FailoverEnabled(true));
        loop {
            failover.wait();
            let is_stopping = IS_STOPPING.lock();
            if *is_stopping {
                return;
            }
            last_error.check("failover is not complete", failover.step(&self.proxier, &**cluster));
            drop(is_stopping);
            let events = failover.take_events();
            let has_news = !events.is_empty();
            events.into_iter().for_each(|event| self.report(announce(event)));
            if has_news || self.needs_ejection() {
                self.wake();
            }
            sleep(PACE);
        }
    }

    fn sweep_departed(&self, cluster: &Cluster, families: &[Family]) -> ! {
        let mut sweeps = [DepartureSweep::new(!self.was_bare.load(Ordering::Relaxed)); 2];
        let mut last_error = LastError::default();
        loop {
            let run = |&family| sweeps[family as usize].run(&self.proxier, family, &**cluster);
            last_error.check("cannot sweep departed backends", families.iter().try_for_each(run));
            sleep(DepartureSweep::PERIOD);
        }
    }

    fn needs_ejection(&self) -> bool {
        Family::ALL.into_iter().any(|family| self.proxier.needs_ejection(family))
    }
}

/// There is no Event: every node would post one at the same moment.
fn announce(event: FailoverEvent) -> Stat {
    match event {
        FailoverEvent::Retried(family, count) => Stat::Retried(family, count),
        FailoverEvent::Ejected(backend, service) => {
            let service = service.map(tracing::field::display);
            warn!(%backend, service, "ejected a backend that answers nobody, from all its Services");
            Stat::Ejected(Family::of(backend.ip))
        }
        FailoverEvent::Returned(address, why) => {
            match why {
                Return::Answered => info!(%address, "a backend is back: it answers again"),
                Return::NotCalled => info!(%address, "a backend is back: no trial found it dead"),
                Return::Denied => {
                    info!(%address, "a backend is back: others ignore its clients too")
                }
                Return::Removed => info!(%address, "an ejected backend has left its Service"),
            }
            Stat::Returned(Family::of(address))
        }
        FailoverEvent::Reset(family, connections) => {
            debug!(%family, connections, "resetting connections to backends that have vanished");
            Stat::Reset(family, connections)
        }
    }
}

/// Lets reports gather, so that a flood does not wake the thread for each.
const PACE: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_secs(1);
