//! The work queue: decides which keys run when, and which together. It owns no clock.
//!
//! As in client-go's `workqueue`, a key is queued at most once, never runs twice at a time, and
//! backs off by itself after failures. Unlike there, the number of workers is not fixed. Keys that
//! share a cloud resource run as one batch, and all other batches run side by side.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use kubelane_flowcontrol::Backoff;
use kubelane_model::Name;

use crate::Retry;

pub struct WorkQueue {
    backoff: Backoff,
    recheck_delay: Duration,
    due: BTreeMap<WorkKey, Due>,
    /// Failures since the last success.
    failures: HashMap<WorkKey, u32>,
    running: HashMap<u64, RunningBatch>,
    /// The batch of each key that is running.
    batch_of: HashMap<WorkKey, u64>,
    last_id: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkKey {
    Service(Name),
    /// The backend pool sync, [`Reconciler::sync_pools`](crate::Reconciler::sync_pools).
    PoolSync,
}

impl WorkKey {
    pub fn service(&self) -> Option<&Name> {
        if let Self::Service(name) = self { Some(name) } else { None }
    }
}

/// Why a key is due. If there are several reasons, the last in this list counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SyncReason {
    /// Its last run ended in [`SyncResult::Recheck`].
    Recheck,
    /// The resync period, the start or new settings. Probably nothing needs to change.
    Resync,
    /// Nodes have changed, or the nodes of the Service's endpoints.
    Nodes,
    /// The Service has changed, or its last reconcile failed.
    Service,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Due {
    pub at: Instant,
    pub reason: SyncReason,
}

/// Work queue keys that are ready, and run together.
#[derive(Debug, PartialEq)]
pub struct ReadyBatch {
    pub id: u64,
    pub keys: Vec<(WorkKey, Due)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SyncResult {
    Done,
    /// A success, after which the key runs again at a fixed interval.
    Recheck,
    /// Neither a success nor a failure.
    RequeueAfter(Duration),
    Failed(Retry),
}

impl WorkQueue {
    pub fn new(first_delay: Duration) -> Self {
        let (due, failures, running, batch_of) = Default::default();
        let backoff = Backoff::new(first_delay, MAX_BACKOFF);
        let recheck_delay = first_delay.saturating_mul(RECHECK_FACTOR);
        Self { backoff, recheck_delay, due, failures, running, batch_of, last_id: 0 }
    }

    /// A key that is running will run again. One that is backing off is brought forward to `at`.
    pub fn add(&mut self, key: WorkKey, reason: SyncReason, at: Instant) {
        let due = self.due.entry(key).or_insert(Due { at, reason });
        *due = Due { at: due.at.min(at), reason: due.reason.max(reason) };
    }

    /// Starts all that may start. `shared` names what a key shares with others, such as a
    /// balancer. Keys that share one wait for `debounce` after the first is ready, so that a burst
    /// of changes becomes one batch.
    pub fn take(
        &mut self,
        now: Instant,
        debounce: Duration,
        shared: impl Fn(&WorkKey) -> Vec<String>,
    ) -> Vec<ReadyBatch> {
        let in_use: HashSet<_> = self.running.values().flat_map(|batch| &batch.names).collect();
        let mut ready: Vec<_> = (self.due.iter())
            .filter(|(key, due)| due.at <= now && !self.batch_of.contains_key(key))
            .map(|(key, due)| (key.clone(), *due, shared(key)))
            .filter(|(.., names)| !names.iter().any(|name| in_use.contains(name)))
            .collect();
        ready.sort_by_key(|(_, due, _)| due.at);

        let holding_slots = self.running.values().filter(|batch| now < batch.holds_slot_until);
        let mut free_slots = MAX_BACKGROUND.saturating_sub(holding_slots.count());
        let mut batches = Vec::new();
        for members in group_by_shared(ready) {
            let is_debounced =
                |(_, due, names): &ReadyKey| names.is_empty() || due.at + debounce <= now;
            let is_background = members.iter().all(|(_, due, _)| due.reason < SyncReason::Service);
            if members.iter().any(is_debounced) && (!is_background || free_slots > 0) {
                free_slots -= usize::from(is_background);
                batches.push(self.start(members, now, is_background));
            }
        }
        batches
    }

    /// Reserves more shared names for the batch of a running key.
    pub fn hold(&mut self, key: &WorkKey, names: Vec<String>) {
        if let Some(batch) = self.batch_of.get(key).and_then(|id| self.running.get_mut(id)) {
            batch.names.extend(names);
        }
    }

    /// Whether the batch of a running key holds all these names.
    pub fn holds(&self, key: &WorkKey, names: &[String]) -> bool {
        let batch = self.batch_of.get(key).and_then(|id| self.running.get(id));
        batch.is_some_and(|batch| names.iter().all(|name| batch.names.contains(name)))
    }

    /// `results` follows the order of the batch's keys.
    pub fn finish(&mut self, batch: &ReadyBatch, results: &[SyncResult], now: Instant) {
        self.running.remove(&batch.id);
        for ((key, due), result) in batch.keys.iter().zip(results) {
            self.batch_of.remove(key);
            let again = match *result {
                SyncResult::Done => {
                    self.failures.remove(key);
                    None
                }
                SyncResult::Recheck => {
                    self.failures.remove(key);
                    Some((SyncReason::Recheck, self.recheck_delay))
                }
                SyncResult::RequeueAfter(delay) => Some((due.reason, delay)),
                SyncResult::Failed(retry) => {
                    self.fail(key, retry).map(|delay| (SyncReason::Service, delay))
                }
            };
            if let Some((reason, delay)) = again {
                self.add(key.clone(), reason, now + delay.min(MAX_DELAY));
            }
        }
    }

    /// Drops the key of a Service that is no longer ours.
    pub fn forget(&mut self, key: &WorkKey) {
        self.due.remove(key);
        self.failures.remove(key);
    }

    /// The next time at which something may start even if nothing else happens.
    pub fn next_wake(&self, now: Instant, debounce: Duration) -> Option<Instant> {
        let dues = self.due.values().flat_map(|due| [due.at, due.at + debounce]);
        let freed_slots = self.running.values().map(|batch| batch.holds_slot_until);
        dues.chain(freed_slots).filter(|at| *at > now).min()
    }

    pub fn is_running(&self, key: &WorkKey) -> bool {
        self.batch_of.contains_key(key)
    }

    /// Whether nothing is running, and nothing is queued but later retries and rechecks.
    pub fn is_idle(&self, now: Instant) -> bool {
        let is_retry = |(key, due): (&WorkKey, &Due)| {
            due.at > now && (due.reason == SyncReason::Recheck || self.failures.contains_key(key))
        };
        self.running.is_empty() && self.due.iter().all(is_retry)
    }

    pub fn due_by(&self, time: Instant) -> impl Iterator<Item = &WorkKey> {
        self.due.iter().filter(move |(_, due)| due.at <= time).map(|(key, _)| key)
    }

    pub fn failing(&self) -> impl Iterator<Item = &WorkKey> {
        self.failures.keys()
    }

    /// The keys that run, each with its start.
    pub fn running(&self) -> impl Iterator<Item = (&WorkKey, Instant)> {
        self.batch_of.iter().filter_map(|(key, id)| Some((key, self.running.get(id)?.started)))
    }

    fn start(&mut self, members: Vec<ReadyKey>, now: Instant, is_background: bool) -> ReadyBatch {
        self.last_id += 1;
        let holds_slot_until = if is_background { now + BACKGROUND_SLOT_TIME } else { now };
        let mut running = RunningBatch { names: HashSet::new(), started: now, holds_slot_until };
        let mut batch = ReadyBatch { id: self.last_id, keys: Vec::new() };
        for (key, due, names) in members {
            self.due.remove(&key);
            self.batch_of.insert(key.clone(), batch.id);
            running.names.extend(names);
            batch.keys.push((key, due));
        }
        self.running.insert(batch.id, running);
        batch
    }

    fn fail(&mut self, key: &WorkKey, retry: Retry) -> Option<Duration> {
        let failures = self.failures.entry(key.clone()).or_default();
        let backoff = self.backoff.delay(*failures);
        *failures = failures.saturating_add(1);
        match retry {
            Retry::Backoff => Some(backoff),
            Retry::After(delay) => Some(delay),
            Retry::WhenTriggered => None,
        }
    }
}

struct RunningBatch {
    names: HashSet<String>,
    started: Instant,
    /// Until then it counts against [`MAX_BACKGROUND`].
    holds_slot_until: Instant,
}

/// A key that could start, and what it shares.
type ReadyKey = (WorkKey, Due, Vec<String>);

/// Groups the keys that share a name, directly or through others (union-find). Keeps their order.
fn group_by_shared(keys: Vec<ReadyKey>) -> impl Iterator<Item = Vec<ReadyKey>> {
    fn root(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let mut parents: Vec<_> = (0..keys.len()).collect();
    let mut first_users = HashMap::new();
    for (index, (.., names)) in keys.iter().enumerate() {
        for name in names {
            let first = *first_users.entry(name).or_insert(index);
            let [one, other] = [first, index].map(|index| root(&mut parents, index));
            parents[one.max(other)] = one.min(other);
        }
    }
    let mut batches = BTreeMap::<_, Vec<_>>::new();
    for (index, key) in keys.into_iter().enumerate() {
        batches.entry(root(&mut parents, index)).or_default().push(key);
    }
    batches.into_values()
}

/// Limits the batches that no change of a Service has caused. A resync of a thousand Services must
/// not put a thousand cloud calls ahead of a user's change.
const MAX_BACKGROUND: usize = 16;
/// A background batch that takes longer is waiting for the cloud, and gives up its slot.
const BACKGROUND_SLOT_TIME: Duration = Duration::from_secs(2);
/// Times the first retry delay, so 30 s by default.
const RECHECK_FACTOR: u32 = 6;
const MAX_BACKOFF: Duration = Duration::from_secs(300);
const MAX_DELAY: Duration = Duration::from_secs(24 * 3600);
