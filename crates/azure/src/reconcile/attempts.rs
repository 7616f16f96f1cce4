//! Bounds how often a job waits for, or writes again to, one resource.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::{Change, Reporter};
use kubelane_rest::{Error, ErrorKind};

use super::Next;
use crate::{arm::ResourceId, plan::Landed, step::Step};

#[derive(Default)]
pub struct Attempts {
    pauses: BTreeMap<ResourceId, usize>,
    races: BTreeMap<ResourceId, usize>,
    pub landed: Landed,
    announced: BTreeSet<Change>,
    /// A write lost a race, and the winner may not be finished.
    is_contended: bool,
}

/// Why a write is given up without being sent.
pub enum Hopeless {
    Busy,
    /// Azure accepts it and does not keep it, or another writer keeps undoing it.
    Undone,
}

impl Attempts {
    /// What to do about a stage. `is_put_off` picks the steps that this
    /// job will not wait for.
    pub fn next(
        &mut self,
        stage: Option<Vec<Step>>,
        is_put_off: impl Fn(&Step) -> bool,
    ) -> Result<Next, Vec<(Step, Hopeless)>> {
        let Some(stage) = stage else { return Ok(Next::Done) };
        let judge = |step: &Step| {
            let why = if is_put_off(step) { Hopeless::Busy } else { self.judge(step)? };
            Some((step.clone(), why))
        };
        let hopeless: Vec<_> = stage.iter().filter_map(judge).collect();
        if !hopeless.is_empty() {
            return Err(hopeless);
        }
        let (waits, steps): (Vec<_>, Vec<_>) = stage.into_iter().partition(Step::is_wait);
        if steps.is_empty() || std::mem::take(&mut self.is_contended) {
            waits.into_iter().for_each(|wait| *self.pauses.entry(wait.id).or_default() += 1);
            return Ok(Next::Pause);
        }
        Ok(Next::Apply(steps))
    }

    /// Tells of each change once, however often it is tried.
    pub fn announce(&mut self, step: &Step, reporter: &Reporter) {
        for change in step.changes.iter().filter(|change| self.announced.insert((*change).clone()))
        {
            reporter.changing(change.clone());
        }
    }

    /// Returns the error unless reading and planning again is the answer to it.
    pub fn finished(&mut self, step: &Step, result: Result<(), Error>) -> Result<(), Error> {
        let Err(error) = result else {
            *self.landed.entry((step.id.clone(), step.changes.clone())).or_default() += 1;
            return Ok(());
        };
        if !is_race(&error) {
            return Err(error);
        }
        let races = self.races.entry(step.id.clone()).or_default();
        *races += 1;
        self.is_contended |= *races > 2;
        if *races < MOST_RACES { Ok(()) } else { Err(error) }
    }

    fn judge(&self, step: &Step) -> Option<Hopeless> {
        if step.is_wait() {
            return self
                .pauses
                .get(&step.id)
                .filter(|n| **n >= MOST_PAUSES)
                .map(|_| Hopeless::Busy);
        }
        let landed = self.landed.get(&(step.id.clone(), step.changes.clone()));
        landed.filter(|count| **count >= MOST_REPEATS).map(|_| Hopeless::Undone)
    }
}

impl Hopeless {
    pub fn describe(&self, step: &Step) -> String {
        let (kind, name) = (step.id.kind(), step.id.name());
        match self {
            Self::Busy => format!("an operation on {kind}/{name}"),
            Self::Undone => format!(
                "{kind}/{name} was written {MOST_REPEATS} times and still differs; is another \
                 controller or a policy changing it back?"
            ),
        }
    }
}

pub fn is_race(error: &Error) -> bool {
    use ErrorKind::{Busy, Canceled, OutcomeUnknown, PreconditionFailed};
    matches!(error.kind(), PreconditionFailed | Canceled | OutcomeUnknown | Busy)
        || error.kind() == ErrorKind::Conflict && error.has_code("Conflict")
}

const MOST_PAUSES: usize = 30;
const MOST_RACES: usize = 8;
const MOST_REPEATS: usize = 3;
