//! Which frontends go, and when.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::Intent;

use super::{
    Context, Plan,
    survey::Frontend,
    task::{Site, Task, published},
};
use crate::{arm::ResourceId, failure::Failure, json::same, names, wanted::wants_no_rules};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Early,
    /// Also takes away the old side of a Service that went from public to internal, or back.
    Late,
}

pub struct Departures<'a> {
    phase: Phase,
    /// Each with the Services that leave it.
    pub frontends: Vec<(&'a Frontend<'a>, Vec<&'a Task<'a>>)>,
}

impl<'a> Departures<'a> {
    pub fn of(context: &Context<'a>, tasks: &'a [Task<'a>], phase: Phase) -> Self {
        let mut departures = Self { phase, frontends: Vec::new() };
        let acting: BTreeSet<_> = tasks.iter().flat_map(|task| &task.stamps).collect();
        // A Service with `no_lb_rule` on every port holds its frontend by no rule.
        let others = context.survey.services.iter().filter(|(stamp, _)| !acting.contains(stamp));
        let ruleless: Vec<_> =
            others.filter(|(_, s)| s.intent != Intent::Remove && wants_no_rules(s)).collect();
        for balancer in context.survey.balancers.values() {
            let editors: Vec<_> =
                tasks.iter().filter(|task| departures.edits(task, &balancer.id)).collect();
            let stamps = editors.iter().flat_map(|task| task.stamps.iter().cloned()).collect();
            let bound = tasks.iter().filter(|task| task.is_bound_for(&balancer.id));
            let kept = bound.flat_map(Task::fronts).filter(|front| front.exists);
            let kept: BTreeSet<_> = kept.map(|front| front.name.as_str()).collect();
            let mut leaving = BTreeMap::new();
            for task in editors {
                for frontend in
                    task.frontends.iter().filter(|frontend| frontend.is_on(&balancer.id))
                {
                    let holds = |(stamp, service): &(&String, &&_)| {
                        **stamp == frontend.stamp
                            || published(service).any(|ip| Some(ip) == frontend.address)
                    };
                    if !kept.contains(frontend.name())
                        && frontend.is_only_for(&stamps)
                        && (names::is_stamp(&frontend.stamp) || stamps.contains(&frontend.stamp))
                        && !ruleless.iter().any(holds)
                    {
                        leaving
                            .entry(frontend.name())
                            .or_insert((*frontend, Vec::new()))
                            .1
                            .push(task);
                    }
                }
            }
            departures.frontends.extend(leaving.into_values());
        }
        departures
    }

    /// Whether the Service's part of a balancer is brought into line in this phase.
    pub fn edits(&self, task: &Task, balancer: &ResourceId) -> bool {
        if task.is_bound_for(balancer) {
            // An address cannot be on two balancers at once.
            return !task.is_moving();
        }
        let old_side = |frontend: &&Frontend| frontend.is_on(balancer) && task.flips_from(frontend);
        self.phase == Phase::Late || !task.frontends.iter().any(old_side)
    }

    pub fn includes(&self, frontend: &Frontend) -> bool {
        self.frontends.iter().any(|(leaving, _)| std::ptr::eq(*leaving, frontend))
    }

    /// Refuses the Services whose address is on a frontend that must stay elsewhere.
    pub fn check_moves(&self, context: &Context, tasks: &[Task], plan: &mut Plan) {
        for task in tasks {
            for front in task.fronts().iter().filter(|front| !front.exists) {
                let holder = match &front.site {
                    Site::Public(id) => context.survey.holder(id),
                    Site::Private { fixed, .. } => fixed.and_then(|ip| context.survey.at(ip)),
                };
                if let Some(holder) = holder.filter(|holder| !self.includes(holder)) {
                    let (name, balancer) = (holder.name(), holder.balancer.id.name());
                    let moved =
                        task.place.as_ref().is_some_and(|p| !same(p.balancer.name(), balancer));
                    let end = if moved { ", and a shared frontend cannot move" } else { "" };
                    let text = format!(
                        "the address is on frontend {name} of load balancer {balancer}, which others use{end}"
                    );
                    plan.refuse(task, Failure::blocked(text));
                }
            }
        }
    }
}
