//! Which frontends go, and when.
//!
//! Azure refuses a write that leaves a balancer without a frontend, so the last one goes only with
//! its balancer. Until then it stays without rules, and a tag on the balancer says whose it was.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::Intent;

use super::{
    Context, Plan, membership,
    survey::{FRONTENDS, Frontend, Survey, has_interfaces, pools},
    task::{Site, Task, published},
};
use crate::{
    arm::ResourceId,
    failure::{Failure, Warning},
    json::{Body, same},
    names,
    observed::Resource,
    wanted::wants_no_rules,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Early,
    /// Also takes away the old side of a Service that went from public to internal, or back.
    Late,
}

pub struct Departures<'a> {
    phase: Phase,
    pub frontends: Vec<Departure<'a>>,
    /// Those that stay as their balancer's last, and whether that balancer is then to be deleted.
    pub last: Vec<(Departure<'a>, bool)>,
    /// The ids of `frontends`.
    going: BTreeSet<ResourceId>,
}

/// A frontend, and the Services that leave it.
pub type Departure<'a> = (&'a Frontend<'a>, Vec<&'a Task<'a>>);

impl<'a> Departures<'a> {
    pub fn of(context: &Context<'a>, tasks: &'a [Task<'a>], phase: Phase) -> Self {
        let mut departures =
            Self { phase, frontends: Vec::new(), last: Vec::new(), going: BTreeSet::new() };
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
            for task in editors.iter().copied() {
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
            let mut leaving: Vec<_> = leaving.into_values().collect();
            let is_emptied = leaving.len() == balancer.body.items(FRONTENDS).len()
                && !editors.iter().any(|task| task.is_bound_for(&balancer.id));
            if is_emptied && !leaving.is_empty() {
                let is_spent = is_spent_without(context, balancer, &editors);
                // Azure deletes no balancer that a scale set is in, so membership goes first.
                let is_held = pools(&balancer.body).values().any(|(pool, _)| has_interfaces(pool))
                    || context.lessons.stubborn.contains(&balancer.id);
                if !is_spent || is_held {
                    // A Service that moves needs its address free, so another's frontend stays.
                    leaving.sort_by_key(|(f, leavers)| leavers.iter().any(|t| t.moves_from(f)));
                    departures.last.push((leaving.remove(0), is_spent));
                }
            }
            departures.frontends.extend(leaving);
        }
        departures.going = departures.frontends.iter().map(|(frontend, _)| frontend.id()).collect();
        departures
    }

    /// Every frontend that Services leave, whether it can go or not.
    pub fn all(&self) -> impl Iterator<Item = &Departure<'a>> {
        self.frontends.iter().chain(self.last.iter().map(|(departure, _)| departure))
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
        self.going.contains(&frontend.id())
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
                    let last = self.last.iter().find(|((f, _), _)| std::ptr::eq(*f, holder));
                    if let Some((_, is_spent)) = last {
                        if !is_spent {
                            let text = format!(
                                "the address is on the last frontend of load balancer {balancer}, \
                                 which has pools that this cluster does not manage; add a frontend \
                                 to it, or delete it"
                            );
                            plan.refuse(task, Failure::blocked(text));
                        }
                        continue;
                    }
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

/// The frontend that the Service has left, or that holds its former public IP, as a balancer's last.
pub fn spare<'a>(survey: &'a Survey<'a>, task: &Task<'a>) -> Option<&'a Frontend<'a>> {
    let holders = task.public_ips.iter().filter_map(|ip| survey.holder(&ip.id));
    let mut all = task.frontends.iter().copied().chain(holders);
    all.find(|frontend| frontend.is_spare() && !task.is_bound_for(&frontend.balancer.id))
}

pub fn kept_warning(frontend: &Frontend) -> Warning {
    let (name, balancer) = (frontend.name(), frontend.balancer.id.name());
    let text = format!(
        "frontend {name} and its address stay, without rules: load balancer {balancer} has pools \
         that this cluster does not manage, and Azure keeps no pool without a frontend"
    );
    ("FrontendKept", text)
}

/// Whether the balancer could be deleted once these Services have taken their own pools along.
fn is_spent_without(context: &Context, balancer: &Resource, editors: &[&Task]) -> bool {
    let own: BTreeSet<_> = editors.iter().flat_map(|task| task.own_pools(&balancer.id)).collect();
    let rest = pools(&balancer.body).into_keys().filter(|name| !own.contains(name));
    membership::is_spent(context.scope, &balancer.id, rest)
}
