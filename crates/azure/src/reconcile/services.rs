//! Brings a batch of Services into line, and answers for each as soon as it is done.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kubelane_controller::{Batch, Outcome, Service};
use kubelane_rest::{Error, ErrorKind};
use serde_json::Value;

use super::{
    Job, Next,
    attempts::{Attempts, Hopeless},
    blame::{Inquiry, may_be_one_services},
};
use crate::{
    arm::ResourceId,
    failure::{Failure, Warning},
    json::{Body, STATE, field},
    observed::Observed,
    plan::{self, Lessons, Plan, survey::POOLS, task},
    scope::Scope,
    settings::Settings,
    step::{Step, Verb},
};

pub struct Services<'a> {
    settings: &'a Settings,
    batch: &'a Batch,
    answer: &'a (dyn Fn(&Service, Outcome) + Sync),
    /// Those without an answer, oldest first. The cloud keeps what it holds for all others.
    open: Vec<Arc<Service>>,
    lessons: Lessons,
    attempts: Attempts,
    inquiry: Inquiry,
    /// Resources as they were before an operation of ours failed on them.
    last_good: BTreeMap<ResourceId, Value>,
    warned: BTreeSet<(String, Warning)>,
    recorded: BTreeMap<String, BTreeSet<String>>,
    /// What Services were told to wait for, which membership is to bring about.
    pub awaiting: BTreeSet<ResourceId>,
}

impl<'a> Services<'a> {
    pub fn new(
        settings: &'a Settings,
        batch: &'a Batch,
        lessons: Lessons,
        answer: &'a (dyn Fn(&Service, Outcome) + Sync),
    ) -> Self {
        Self {
            settings,
            batch,
            answer,
            open: batch.services.clone(),
            lessons,
            attempts: Attempts::default(),
            inquiry: Inquiry::default(),
            last_good: BTreeMap::new(),
            warned: BTreeSet::new(),
            recorded: BTreeMap::new(),
            awaiting: BTreeSet::new(),
        }
    }

    fn close(&mut self, uid: &str, outcome: Outcome) {
        if let Some(index) = self.open.iter().position(|service| service.uid == uid) {
            (self.answer)(&self.open.remove(index), outcome);
        }
    }

    fn warn(&mut self, plan: &mut Plan) {
        for (uid, warning) in std::mem::take(&mut plan.warnings) {
            let service = self.open.iter().find(|service| service.uid == uid);
            if let Some(service) = service.filter(|_| self.warned.insert((uid, warning.clone()))) {
                self.batch.reporter.warn(service, warning.0, warning.1);
            }
        }
    }

    fn record_groups(&mut self, plan: &Plan) {
        for service in &self.open {
            let Some(groups) = plan.groups.get(&service.uid) else { continue };
            let known = self.recorded.entry(service.uid.clone());
            let known = known.or_insert_with(|| task::recorded_groups(service).collect());
            if known != groups {
                known.clone_from(groups);
                let list = groups.iter().cloned().collect::<Vec<_>>().join(",");
                let value = Some(&*list).filter(|list| !list.is_empty());
                self.batch.reporter.annotate(service, task::RECORDED_GROUPS, value);
            }
        }
    }

    /// A failed operation leaves its body in place. Planning from the body before it takes the
    /// culprit's part out again.
    fn restore(&mut self, observed: &mut Observed) {
        self.lessons.restored.clear();
        self.last_good.retain(|id, good| {
            let Some(body) = observed.body_mut(id).filter(|body| body.has_failed()) else {
                return false;
            };
            *field(body, "properties") = good["properties"].clone();
            body.set(STATE, "Failed".into());
            self.lessons.restored.insert(id.clone());
            true
        });
    }

    fn give_up(&mut self, step: &Step, outcome: &Outcome) {
        let concerned: Vec<_> = step.holds_up().cloned().collect();
        if step.causes.is_empty() {
            self.lessons.stubborn.insert(step.id.clone());
        }
        concerned.iter().for_each(|uid| self.close(uid, outcome.clone()));
    }
}

impl Job for Services<'_> {
    fn next(&mut self, observed: &mut Observed) -> Next {
        self.restore(observed);
        loop {
            let acting = self.open.iter().filter(|service| !self.inquiry.is_deferred(&service.uid));
            let acting: Vec<_> = acting.map(Arc::as_ref).collect();
            let scope = Scope::new(self.settings, &self.batch.cluster, observed);
            if self.open.is_empty() && self.lessons.restored.is_empty() {
                return Next::Done;
            }
            let mut plan = plan::plan(&scope, &acting, &self.lessons);
            if let unread @ [_, ..] = &scope.unread()[..] {
                return Next::Read(unread.to_vec());
            }
            self.lessons.pasts.append(&mut plan.pasts);
            self.warn(&mut plan);
            if !plan.refusals.is_empty() {
                plan.refusals
                    .into_iter()
                    .for_each(|(uid, failure)| self.close(&uid, failure.into()));
                continue;
            }
            self.record_groups(&plan);
            std::mem::take(&mut plan.done)
                .into_iter()
                .for_each(|(uid, done)| self.close(&uid, done));
            if !plan.awaiting.is_empty() {
                for (uid, id) in plan.awaiting {
                    let (balancer, joins) = (id.root(), id.is_kind(POOLS));
                    let on = format!(
                        "nodes to {} load balancer {}",
                        if joins { "join" } else { "leave" },
                        balancer.name()
                    );
                    self.close(&uid, Outcome::Waiting { on, after: SOON });
                    self.awaiting.insert(id);
                }
                continue;
            }
            match self.attempts.next(plan.stages) {
                Ok(Next::Done) if self.inquiry.resume() => {}
                Ok(next) => return next,
                Err(hopeless) => {
                    let before = (self.open.len(), self.lessons.stubborn.len());
                    for (step, why) in hopeless {
                        let text = why.describe(&step);
                        let outcome = match why {
                            Hopeless::Busy => Outcome::Waiting { on: text, after: LATER },
                            Hopeless::Undone => Failure::blocked(text).into(),
                        };
                        self.give_up(&step, &outcome);
                    }
                    if before == (self.open.len(), self.lessons.stubborn.len()) {
                        return Next::Done;
                    }
                }
            }
        }
    }

    fn announce(&mut self, step: &Step) {
        self.attempts.announce(step, &self.batch.reporter);
    }

    fn finished(&mut self, step: &Step, observed: &Observed, result: Result<(), Error>) {
        if result.is_ok() {
            self.inquiry.landed(&step.id);
        }
        let Err(error) = self.attempts.finished(step, result) else { return };
        let outcome = match error.kind() {
            ErrorKind::Throttled => Outcome::Waiting {
                on: format!("Azure's rate limit: {error}"),
                after: error.retry_after().unwrap_or(LATER),
            },
            _ => Failure::from(error.clone()).into(),
        };
        if error.kind() == ErrorKind::NotPermitted {
            self.last_good.clear();
            return self
                .open
                .clone()
                .iter()
                .for_each(|service| self.close(&service.uid, outcome.clone()));
        }
        let is_balancer = step.id.is_kind("loadBalancers");
        // Something that we cannot see may hold on to it. It can still lose its frontends.
        if is_balancer && matches!(step.verb, Verb::Delete) && may_be_one_services(&error) {
            self.lessons.stubborn.insert(step.id.clone());
            return;
        }
        // A failed public IP blocks its balancer, so it is everyone's concern too.
        let is_shared = is_balancer
            || step.id.is_kind("networkSecurityGroups")
            || step.id.is_kind("publicIPAddresses") && observed.body(&step.id).is_some();
        if error.kind() == ErrorKind::Failed && is_shared && !step.causes.is_empty() {
            let before = observed.body(&step.id).cloned().unwrap_or_default();
            self.last_good.entry(step.id.clone()).or_insert(before);
        }
        if step.causes.is_empty() {
            return self.give_up(step, &outcome);
        }
        let suspects = self.batch.services.iter().map(|service| service.uid.clone());
        let suspects = suspects.filter(|uid| step.causes.contains_key(uid)).collect();
        for uid in self.inquiry.refused(step, suspects, &error) {
            self.close(&uid, outcome.clone());
        }
    }
}

const SOON: Duration = Duration::from_secs(1);
const LATER: Duration = Duration::from_secs(5);
