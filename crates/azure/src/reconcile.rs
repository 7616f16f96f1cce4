//! Observes, plans and applies in rounds, until a job has nothing left to do.

mod attempts;
mod blame;
mod services;
mod upkeep;

use std::time::Duration;

use kubelane_controller::Permit;
use kubelane_rest::Error;

use crate::{
    apply::apply,
    arm::Arm,
    observe::read,
    observed::{Observed, Read},
    step::Step,
};
pub use services::Services;
pub use upkeep::Upkeep;

/// Keeps our own writers of balancers from cancelling each other.
pub type Turn = tokio::sync::Mutex<()>;

/// Runs the job to its end, and returns what was read last. With a `turn`, that is held for every
/// write but those to machines, which are slow.
pub async fn run(
    arm: &Arm,
    job: &mut (impl Job + Send),
    permit: &Permit,
    turn: Option<&Turn>,
) -> Observed {
    let (mut observed, mut held) = (Observed::default(), None);
    loop {
        match job.next(&mut observed) {
            Next::Read(reads) => {
                read(arm, &mut observed, reads).await;
                continue;
            }
            Next::Apply(steps) => match turn {
                Some(turn) if held.is_none() && !steps.iter().all(Step::is_on_machine) => {
                    held = Some(turn.lock().await);
                }
                _ => {
                    held = held.filter(|_| !steps.iter().all(Step::is_on_machine));
                    apply(arm, job, &observed, permit, &steps).await;
                }
            },
            Next::Pause => {
                held = None;
                tokio::time::sleep(PAUSE).await;
            }
            Next::Done => return observed,
        }
        let again = observed.reads();
        read(arm, &mut observed, again).await;
    }
}

/// Turns what was read into what to do next. It owns no socket and no clock.
pub trait Job {
    fn next(&mut self, observed: &mut Observed) -> Next;

    /// Called just before a step is taken.
    fn announce(&mut self, step: &Step);

    /// Called with the result of each step.
    fn finished(&mut self, step: &Step, observed: &Observed, result: Result<(), Error>);
}

pub enum Next {
    Read(Vec<Read>),
    /// These do not depend on each other. All that was read is stale afterwards.
    Apply(Vec<Step>),
    /// Someone else is at work: wait a little, and read again.
    Pause,
    Done,
}

const PAUSE: Duration = Duration::from_secs(1);
