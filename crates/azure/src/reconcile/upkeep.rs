//! Keeps pools in step with the nodes. A resource that cannot be written holds up no other.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kubelane_controller::{Cluster, Reporter};
use serde_json::Value;

use super::{
    Job, Next,
    attempts::{Attempts, Hopeless},
};
use crate::{
    apply::Written,
    arm::ResourceId,
    observed::Observed,
    plan::{membership, survey::POOLS},
    scope::Scope,
    settings::Settings,
    step::Step,
};

pub struct Upkeep<'a> {
    settings: &'a Settings,
    /// Asked in each round, since this job can run for long beside batches that know better.
    cluster: &'a (dyn Fn() -> Arc<Cluster> + Sync),
    reporter: &'a Reporter,
    attempts: Attempts,
    given_up: BTreeSet<ResourceId>,
    /// Whether the last pause was for an operation on a machine.
    pub waits_for_machine: bool,
    pub errors: BTreeSet<String>,
    /// The first error that each pool or balancer has met.
    pub troubles: BTreeMap<ResourceId, String>,
    /// Nodes that cannot be members, and why.
    pub skipped: BTreeSet<String>,
    /// The providerIDs of members that are no Node.
    pub nodeless: BTreeSet<String>,
    pub has_closed_orphans: bool,
    /// Why basic balancers cannot be made anew. Their Services are told by their own batches.
    pub blocked: Option<String>,
}

impl<'a> Upkeep<'a> {
    pub fn new(
        settings: &'a Settings,
        cluster: &'a (dyn Fn() -> Arc<Cluster> + Sync),
        reporter: &'a Reporter,
    ) -> Self {
        let (attempts, given_up, errors, troubles, skipped, nodeless) = Default::default();
        Self {
            settings,
            cluster,
            reporter,
            attempts,
            given_up,
            waits_for_machine: false,
            errors,
            troubles,
            skipped,
            nodeless,
            has_closed_orphans: false,
            blocked: None,
        }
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

    fn give_up(&mut self, step: &Step, error: String) {
        let own = Some(&step.id).filter(|_| !step.is_on_machine());
        for id in step.pools.iter().chain(own) {
            self.troubles.entry(id.clone()).or_insert_with(|| error.clone());
        }
        self.errors.insert(error);
        self.given_up.insert(step.id.clone());
    }

    /// Tells each Service what is wrong with its pools.
    fn conclude(&mut self, plan: &membership::Upkeep) {
        self.errors.extend(plan.errors.iter().cloned());
        for pool in &plan.pools {
            if let Some(error) = plan.errors.first().filter(|_| pool.is_empty) {
                self.troubles.entry(pool.id.clone()).or_insert_with(|| error.clone());
            }
            let name =
                format!("pool {} of load balancer {}", pool.id.name(), pool.id.root().name());
            let (reason, text) = match (self.troubles.get(&pool.id), self.skipped.first()) {
                (Some(error), _) => (FAILED, format!("{name} cannot follow the nodes: {error}")),
                _ if !pool.is_empty => continue,
                (None, Some(node)) => (EMPTY, format!("{name} has no member: {node}")),
                (None, None) => (EMPTY, format!("{name} has no member: no node may join it")),
            };
            pool.services
                .iter()
                .for_each(|service| self.reporter.warn(service, reason, text.clone()));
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
        self.skipped = std::mem::take(&mut plan.skipped);
        self.nodeless = std::mem::take(&mut plan.nodeless);
        self.blocked = plan.blocked.take();
        self.has_closed_orphans |= plan.closes_orphans;
        for mut stage in std::mem::take(&mut plan.stages) {
            loop {
                // A balancer stays while a machine that could not leave it is in its pools.
                stage.retain(|step| {
                    let holds = |id: &ResourceId| id.is_kind(POOLS) && step.id.contains(id);
                    let is_held = step.is_deletion() && self.troubles.keys().any(holds);
                    !self.given_up.contains(&step.id) && !is_held
                });
                if stage.is_empty() {
                    break;
                }
                self.waits_for_machine =
                    stage.iter().any(|step| step.is_wait() && step.is_on_machine());
                let hopeless = match self.attempts.next(Some(stage.clone()), |_| false) {
                    Ok(next) => return next,
                    Err(hopeless) => hopeless,
                };
                for (step, why) in hopeless {
                    let error = format!("gave up on {}", why.describe(&step));
                    match why {
                        Hopeless::Undone => self.give_up(&step, error),
                        // It is tried again, and nothing is wrong with the pool.
                        Hopeless::Busy => {
                            self.errors.insert(error);
                            self.given_up.insert(step.id);
                        }
                    }
                }
            }
        }
        self.conclude(&plan);
        Next::Done
    }

    fn announce(&mut self, step: &Step) {
        self.attempts.announce(step, self.reporter);
    }

    fn finished(&mut self, step: &Step, _: Option<&Value>, result: Written) {
        if let Err(error) = self.attempts.finished(step, result.map(drop)) {
            let details: Vec<_> =
                step.changes.iter().map(|change| change.detail.as_str()).collect();
            self.give_up(step, format!("{}: {error}", details.join(", ")));
        }
    }
}

const FAILED: &str = "BackendPoolUpdateFailed";
const EMPTY: &str = "BackendPoolEmpty";
