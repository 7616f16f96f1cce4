//! Deletes the UDP flows that lead to no serving backend. A sender that keeps its socket would
//! otherwise keep its old DNAT for ever, since each packet renews the conntrack entry.

mod flow;
mod listing;
mod saved;
mod stale;

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

pub use flow::{
    Connection, Filter, Flow, Flows, frontends_at, load_conntrack, local_addresses, read_flow,
};
use kubelane_model::{Family, Frontend, Protocol, UdpChange};
use kubelane_netlink::Error as NetlinkError;
pub use listing::{ServiceFlow, list_flows};
use parking_lot::{Condvar, Mutex};
pub use saved::{FlowIndex, SavedFlow};
use stale::StaleFlows;

use crate::{Error, Settings};

/// The sync loop tells it of changes and never waits for it; another thread sweeps.
/// Its memory follows the Services, however many flows there are.
#[derive(Default)]
pub struct ConntrackCleaner {
    families: Mutex<[StaleFlows; 2]>,
    released: Condvar,
}

#[derive(Debug)]
pub struct Swept {
    pub family: Family,
    pub took: Duration,
    /// The number of flows. After a failure the same sweep is due again.
    pub deleted: Result<u64, Error>,
}

impl ConntrackCleaner {
    /// Call it before the write. Flows are left alone until [`Self::release`], or they would come
    /// back through the old rules.
    pub fn hold(&self, changes: &[UdpChange]) {
        let mut families = self.families.lock();
        for change in changes {
            families[change.frontend.family() as usize].note(change);
        }
    }

    /// Call it once the family's rules are in.
    pub fn release(&self, family: Family) {
        if self.families.lock()[family as usize].release() {
            self.released.notify_one();
        }
    }

    /// Call it after a sync or a change of settings. Every UDP frontend is swept.
    pub fn release_all(&self, settings: &Settings, removed: &[Frontend]) {
        self.families.lock()[settings.family as usize].release_all(settings, removed);
        self.released.notify_one();
    }

    /// Has every UDP frontend swept whose rules are in.
    pub fn recheck(&self) {
        self.families.lock().iter_mut().for_each(StaleFlows::recheck);
        self.released.notify_one();
    }

    /// Waits until a sweep is due, and does it, in the network namespace of this thread.
    pub fn sweep(&self) -> Vec<Swept> {
        let idle = |families: &mut [StaleFlows; 2]| !families.iter().any(StaleFlows::is_due);
        self.released.wait_while(&mut self.families.lock(), idle);
        self.sweep_due()
    }

    /// Like [`Self::sweep`], but does not wait.
    pub fn sweep_due(&self) -> Vec<Swept> {
        let sweep = |family| {
            let due = Some(self.families.lock()[family as usize].take_due())
                .filter(|due| !due.is_empty())?;
            let started = Instant::now();
            let deleted = self.delete_stale(family, &due, |_| true).map_err(Error::Conntrack);
            self.families.lock()[family as usize].finish(due, deleted.is_ok());
            Some(Swept { family, took: started.elapsed(), deleted })
        };
        Family::ALL.into_iter().filter_map(sweep).collect()
    }

    /// How many flows each frontend would lose in the sweep that is due. That sweep is then forgotten.
    pub fn count_due(&self, family: Family) -> Result<BTreeMap<Frontend, u64>, Error> {
        let due = self.families.lock()[family as usize].take_due();
        let mut counts = BTreeMap::new();
        if !due.is_empty() {
            let count = |frontend| {
                *counts.entry(frontend).or_default() += 1;
                false
            };
            self.delete_stale(family, &due, count).map_err(Error::Conntrack)?;
        }
        Ok(counts)
    }

    /// `may_delete` is asked about each stale flow, by its frontend, and can spare it.
    fn delete_stale(
        &self,
        family: Family,
        due: &HashSet<Frontend>,
        mut may_delete: impl FnMut(Frontend) -> bool,
    ) -> Result<u64, NetlinkError> {
        let has_range = due.iter().any(Frontend::is_range);
        let needs_local = has_range || due.iter().any(Frontend::is_node_port);
        let local = if needs_local { local_addresses()? } else { HashSet::new() };
        let ports: HashSet<u16> = due.iter().map(|frontend| frontend.port).collect();
        let port = ports.iter().next().filter(|_| ports.len() == 1 && !has_range).copied();
        let udp =
            Filter { port, only_translated: false, ..Filter::translated(Protocol::Udp, None) };
        Flows::open()?.delete_where(family, udp, |flow| {
            (has_range || ports.contains(&flow.destination.port))
                && self.families.lock()[family as usize]
                    .stale_at(flow, due, &local)
                    .is_some_and(&mut may_delete)
        })
    }
}
