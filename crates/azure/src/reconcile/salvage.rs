//! Frees a balancer or security group that was found failed, and that fails every write.
//!
//! A failed operation leaves its body in place, and the process that knew the body before it may be
//! gone. So the resource is written without the parts of one set of Services after another, least
//! harmful first. Once a write succeeds, those Services put their parts back in the usual way, which
//! singles out the one at fault.

use std::collections::{BTreeSet, VecDeque};

use kubelane_controller::{Harm, Intent};
use serde_json::Value;

use crate::{
    arm::ResourceId,
    json::{Body, same},
    names,
    plan::{
        balancer,
        security::{self, Effect, Group},
        survey::{FRONTENDS, Frontend, PROBES, RULES, Survey},
        task::published,
        upgrade::rebuildable,
    },
    scope::{BALANCERS, Scope},
    step::{Step, Verb, What},
};

pub struct Salvage {
    pub id: ResourceId,
    /// As it was found.
    body: Value,
    /// The stamps to leave out of each write. None until the balancers have been read.
    trials: Option<VecDeque<BTreeSet<String>>>,
    /// Whether Services that are serving may be left out too.
    is_thorough: bool,
    /// Every stamp that a write has left out.
    pub tried: BTreeSet<String>,
}

impl Salvage {
    pub fn new(id: ResourceId, body: Value, is_thorough: bool) -> Self {
        Self { id, body, trials: None, is_thorough, tried: BTreeSet::new() }
    }

    /// None once there is nothing left to try.
    pub fn step(&mut self, scope: &Scope, survey: &Survey, present: &Value) -> Option<Step> {
        if self.trials.is_none() {
            self.trials = Some(self.trials(scope, survey));
        }
        let stamps = self.trials.as_ref()?.front()?;
        self.tried.extend(stamps.iter().cloned());
        let (kind, body) = match self.id.is_kind(BALANCERS) {
            true => (balancer::KIND, self.balancer_without(survey, stamps)),
            false => (security::KIND, self.group_without(survey, stamps)?),
        };
        let mut step = Step::to(&self.id, Some(present));
        if stamps.is_empty() {
            step.repair(kind);
        }
        for service in stamps.iter().filter_map(|stamp| survey.services.get(stamp)) {
            let detail = format!("its operations fail; leaving out Service {}", service.name);
            let harm = (!service.ingress.is_empty()).then_some(Harm::CutsTraffic);
            step.note(None, What::update(kind, self.id.name()).detail(detail).harm(harm));
        }
        step.finish(kind, Some(present), Verb::Put(body))
    }

    /// Ends the present trial, and gives the stamps that it left out.
    pub fn advance(&mut self) -> BTreeSet<String> {
        self.trials.as_mut().and_then(VecDeque::pop_front).unwrap_or_default()
    }

    fn trials(&self, scope: &Scope, survey: &Survey) -> VecDeque<BTreeSet<String>> {
        let mut services: Vec<_> = survey.services.iter().collect();
        services.retain(|(stamp, service)| {
            service.intent != Intent::Leave && self.frontends(survey, stamp).next().is_some()
        });
        services.sort_by_key(|(_, service)| -service.created);
        let (idle, mut serving): (Vec<_>, Vec<_>) =
            services.into_iter().partition(|(_, service)| {
                service.intent == Intent::Remove || service.ingress.is_empty()
            });
        serving.retain(|(stamp, service)| {
            self.frontends(survey, stamp).all(|at| rebuildable(scope, service, at).is_ok())
        });
        let groups = serving.chunks(serving.len().div_ceil(GROUPS).max(1));
        let groups = [&idle[..]].into_iter().chain(groups.filter(|_| self.is_thorough));
        let groups = groups.filter(|group| !group.is_empty());
        let mut trials: VecDeque<BTreeSet<_>> =
            groups.map(|group| group.iter().map(|(stamp, _)| (*stamp).clone()).collect()).collect();
        // If no Service is at fault, the last write puts everything back.
        trials.extend((!trials.is_empty()).then(BTreeSet::new));
        trials.push_front(BTreeSet::new());
        trials
    }

    fn frontends<'a>(
        &'a self,
        survey: &'a Survey<'a>,
        stamp: &'a str,
    ) -> impl Iterator<Item = &'a Frontend<'a>> {
        survey.stamped(stamp).filter(|f| !self.id.is_kind(BALANCERS) || f.is_on(&self.id))
    }

    fn balancer_without(&self, survey: &Survey, stamps: &BTreeSet<String>) -> Value {
        let mut body = self.body.clone();
        let stays = |item: &Value| !stamps.contains(&names::stamp_of(item.name()));
        for key in [RULES, PROBES].into_iter().filter(|key| !self.body.items(key).is_empty()) {
            body.items_mut(key).retain(stays);
        }
        // A frontend may itself be the fault. It can go if no one knows its address yet.
        let is_unknown = |frontend: &&Frontend| {
            let mut shown = survey.services.values().flat_map(|service| published(service));
            stamps.contains(&frontend.stamp)
                && survey.services.get(&frontend.stamp).is_some_and(|s| s.intent == Intent::Ensure)
                && frontend.is_only_for(stamps)
                && !shown.any(|address| Some(address) == frontend.address)
        };
        for frontend in stamps.iter().flat_map(|s| self.frontends(survey, s)).filter(is_unknown) {
            if body.items(FRONTENDS).len() > 1 {
                body.items_mut(FRONTENDS).retain(|item| !same(item.name(), frontend.name()));
            }
        }
        body
    }

    fn group_without(&self, survey: &Survey, stamps: &BTreeSet<String>) -> Option<Value> {
        let mut group = Group::read(&self.body);
        let frontends = stamps.iter().flat_map(|stamp| survey.stamped(stamp));
        for frontend in frontends.filter(|frontend| frontend.is_only_for(stamps)) {
            for rule in group.rules.iter_mut().filter(|rule| rule.effect != Effect::Deny) {
                rule.destinations.retain(|address| Some(*address) != frontend.address);
            }
        }
        group.into_body()
    }
}

/// More would take longer, and fewer would interrupt more Services that are not at fault.
const GROUPS: usize = 8;
