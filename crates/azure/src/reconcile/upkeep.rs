//! Keeps pools in step with the nodes. A resource that cannot be written holds up no other.

use std::{collections::BTreeSet, sync::Arc};

use kubelane_controller::{Cluster, Reporter};
use kubelane_rest::Error;

use super::{Job, Next, attempts::Attempts};
use crate::{
    arm::ResourceId, observed::Observed, plan::membership, scope::Scope, settings::Settings,
    step::Step,
};

pub struct Upkeep<'a> {
    settings: &'a Settings,
    /// Asked in each round, since this job can run for long beside batches that know better.
    cluster: &'a (dyn Fn() -> Arc<Cluster> + Sync),
    reporter: &'a Reporter,
    attempts: Attempts,
    given_up: BTreeSet<ResourceId>,
    pub errors: BTreeSet<String>,
    /// Nodes that cannot be members, and why.
    pub skipped: BTreeSet<String>,
}

impl<'a> Upkeep<'a> {
    pub fn new(
        settings: &'a Settings,
        cluster: &'a (dyn Fn() -> Arc<Cluster> + Sync),
        reporter: &'a Reporter,
    ) -> Self {
        let (attempts, given_up, errors, skipped) = Default::default();
        Self { settings, cluster, reporter, attempts, given_up, errors, skipped }
    }

    /// The first few errors, on one line.
    pub fn outcome(&self) -> Result<(), String> {
        let errors = &self.errors;
        let shown: Vec<_> = errors.iter().take(3).map(String::as_str).collect();
        let more = Some(errors.len() - shown.len()).filter(|more| *more > 0);
        let more = more.map(|more| format!("; and {more} more")).unwrap_or_default();
        match errors.is_empty() {
            true => Ok(()),
            false => Err(format!("keeping the pools up: {}{more}", shown.join("; "))),
        }
    }
}

impl Job for Upkeep<'_> {
    fn next(&mut self, observed: &mut Observed) -> Next {
        let cluster = (self.cluster)();
        let scope = Scope::new(self.settings, &cluster, observed);
        let plan = membership::plan(&scope);
        if let unread @ [_, ..] = &scope.unread()[..] {
            return Next::Read(unread.to_vec());
        }
        let mut plan =
            plan.inspect_err(|error| _ = self.errors.insert(error.to_string())).unwrap_or_default();
        self.skipped = plan.skipped;
        loop {
            for stage in &mut plan.stages {
                stage.retain(|step| !self.given_up.contains(&step.id));
            }
            match self.attempts.next(plan.stages.clone()) {
                Ok(next) => {
                    self.errors
                        .extend(plan.errors.into_iter().filter(|_| matches!(next, Next::Done)));
                    return next;
                }
                Err(hopeless) => {
                    for (step, why) in hopeless {
                        self.errors.insert(format!("gave up on {}", why.describe(&step)));
                        self.given_up.insert(step.id);
                    }
                }
            }
        }
    }

    fn announce(&mut self, step: &Step) {
        self.attempts.announce(step, self.reporter);
    }

    fn finished(&mut self, step: &Step, _: &Observed, result: Result<(), Error>) {
        if let Err(error) = self.attempts.finished(step, result) {
            let details: Vec<_> =
                step.changes.iter().map(|change| change.detail.as_str()).collect();
            self.errors.insert(format!("{}: {error}", details.join(", ")));
            self.given_up.insert(step.id.clone());
        }
    }
}
