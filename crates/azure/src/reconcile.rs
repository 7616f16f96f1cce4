//! Observes, plans and applies in rounds, until a job has nothing left to do.

mod attempts;
mod background;
mod blame;
mod narrowing;
mod salvage;
mod services;
mod upkeep;

use std::{future::pending, sync::Arc, time::Duration};

pub use attempts::is_race;
pub use background::Background;
use futures_util::future::join_all;
use kubelane_controller::{Batch, Permit, Service};
use serde_json::Value;
pub use services::Services;
use tokio::time::sleep;
pub use upkeep::Upkeep;

use crate::{
    apply::{Deadlines, Written, apply},
    arm::Arm,
    observe::{read, refresh},
    observed::{Observed, Read},
    plan::task::RECORDED_GROUPS,
    step::Step,
};

/// Keeps our own writers of balancers from cancelling each other.
pub type Turn = tokio::sync::Mutex<Background>;

/// How long one piece of work may keep all others waiting.
#[derive(Clone, Copy)]
pub struct Pace {
    /// For an operation to end.
    pub stall: Duration,
    /// For a row of writes to one balancer's pools.
    pub pools: Duration,
    /// For a row of writes to machines, after which the nodes are looked at again.
    pub machines: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        let [stall, pools, machines] = [3, 10, 30].map(Duration::from_secs);
        Self { stall, pools, machines }
    }
}

/// Runs a batch to its end. Operations that are slow are left to `background`, and only the
/// Services that need them wait.
pub async fn serve(
    arm: &Arc<Arm>,
    job: &mut Services<'_>,
    batch: &Batch,
    background: &mut Background,
    pace: Pace,
) {
    let mut observed = Observed::default();
    for (sent, result) in background.collect(batch) {
        job.finished(&sent.step, sent.before.as_ref(), result);
    }
    job.slow.extend(background.busy());
    job.in_flight.extend(background.causes());
    loop {
        match job.next(&mut observed) {
            Next::Read(reads) => read(arm, &mut observed, reads).await,
            Next::Record(records) => {
                let landings = records.iter().map(|(service, groups)| {
                    batch.reporter.record(service, RECORDED_GROUPS, Some(groups))
                });
                for ((service, _), landed) in records.iter().zip(join_all(landings).await) {
                    landed.unwrap_or_else(|why| job.unrecorded(service, why));
                }
            }
            Next::Apply(steps) => {
                let stall = (!job.is_isolating()).then_some(pace.stall);
                let deadlines = Deadlines { round: pace.pools, stall };
                let (running, unfinished) =
                    apply(arm, job, &mut observed, &batch.permit, steps, deadlines).await;
                background.adopt(running, batch);
                job.slow.extend(background.busy().chain(unfinished));
                refresh(arm, &mut observed, false).await;
            }
            Next::Pause => {
                sleep(PAUSE).await;
                refresh(arm, &mut observed, false).await;
            }
            Next::Done => return,
        }
    }
}

/// Runs membership to its end, and returns what was read last. The turn is held for every write
/// but those to machines, until Azure shows that the write is running.
pub async fn keep_up(
    arm: &Arc<Arm>,
    job: &mut Upkeep<'_>,
    permit: &Permit,
    turn: &Turn,
    pace: Pace,
) -> Observed {
    let (mut observed, mut held) = (Observed::default(), None);
    loop {
        let with_machines = match job.next(&mut observed) {
            Next::Read(reads) => {
                read(arm, &mut observed, reads).await;
                continue;
            }
            Next::Apply(steps) if steps.iter().all(Step::is_on_machine) => {
                held = None;
                let deadlines = Deadlines { round: pace.machines, stall: None };
                apply(arm, job, &mut observed, permit, steps, deadlines).await;
                false
            }
            Next::Apply(_) if held.is_none() => {
                held = Some(turn.lock().await);
                false
            }
            Next::Apply(steps) => {
                let deadlines = Deadlines { round: pace.stall, stall: None };
                let give_way = async {
                    sleep(pace.stall).await;
                    held = None;
                    pending().await
                };
                tokio::select! {
                    _ = apply(arm, job, &mut observed, permit, steps, deadlines) => {}
                    () = give_way => {}
                }
                true
            }
            Next::Pause => {
                held = None;
                sleep(PAUSE).await;
                job.waits_for_machine
            }
            Next::Record(_) | Next::Done => return observed,
        };
        refresh(arm, &mut observed, with_machines).await;
    }
}

/// Turns what was read into what to do next. It owns no socket and no clock.
pub trait Job {
    fn next(&mut self, observed: &mut Observed) -> Next;

    /// Called just before a step is taken.
    fn announce(&mut self, step: &Step);

    /// Called with the result of each step, and the resource as it was read before.
    fn finished(&mut self, step: &Step, before: Option<&Value>, result: Written);
}

pub enum Next {
    Read(Vec<Read>),
    /// These resource groups must be on their Services before anything is made in them.
    Record(Vec<(Arc<Service>, String)>),
    /// These do not depend on each other. What was read is stale afterwards.
    Apply(Vec<Step>),
    /// Someone else is at work: wait a little, and read again.
    Pause,
    Done,
}

const PAUSE: Duration = Duration::from_secs(1);
