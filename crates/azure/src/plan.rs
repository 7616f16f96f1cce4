//! Decides what to write for a batch of Services. No I/O happens here, or in any planner.
//!
//! A plan lists steps in stages. Only the first stage that has any is taken; then Azure is read
//! and planned for again. So a restart at any point picks up exactly where a running process
//! would.

mod address;
mod balancer;
mod departure;
mod limits;
pub mod link;
pub mod machines;
pub mod membership;
mod nodes;
mod placement;
mod pools;
pub mod public_ip;
mod release;
pub mod security;
mod selection;
pub mod survey;
pub mod task;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use departure::{Departures, Phase};
use kubelane_controller::{Ingress, Intent, Outcome, Service};
use kubelane_rest::ErrorKind;
use limits::Ledger;
use nodes::Nodes;
use placement::Placer;
use survey::Survey;
use task::{Past, Task};

use crate::{
    arm::ResourceId,
    failure::{Failure, Warning},
    scope::Scope,
    step::{Step, What},
    wanted::{Pin, Wanted},
};

/// Services are named by UID throughout.
#[derive(Default)]
pub struct Plan {
    /// If there is any, the rest is void: plan again without these Services.
    pub refusals: BTreeMap<String, Failure>,
    pub warnings: Vec<(String, Warning)>,
    pub stages: Vec<Vec<Step>>,
    /// The Services for which nothing is left to write.
    pub done: BTreeMap<String, Outcome>,
    /// Services that wait for membership: for a first member of a pool, or for the last to leave a
    /// balancer.
    pub awaiting: BTreeMap<String, ResourceId>,
    pub pasts: BTreeMap<String, Past>,
    /// The resource groups of its own choosing in which a Service has something.
    pub groups: BTreeMap<String, BTreeSet<String>>,
}

/// What a batch has learnt from its earlier rounds.
#[derive(Default)]
pub struct Lessons {
    pub pasts: BTreeMap<String, Past>,
    /// Resources for which Azure refused a write that was no Service's, or a deletion.
    pub stubborn: BTreeSet<ResourceId>,
    /// Failed resources that are to be put back as they were.
    pub restored: BTreeSet<ResourceId>,
    /// What is no longer worth waiting for. None stands for everything.
    pub awaited: Option<BTreeSet<ResourceId>>,
    /// This process has read the balancers before.
    pub had_access: bool,
}

pub struct Context<'a> {
    scope: &'a Scope<'a>,
    survey: &'a Survey<'a>,
    nodes: &'a Nodes<'a>,
    lessons: &'a Lessons,
}

pub fn plan(scope: &Scope, services: &[&Service], lessons: &Lessons) -> Plan {
    let mut plan = Plan::default();
    // Asked for now, so that the first round of reads has all that is always needed.
    let _ = (scope.security_group(), scope.public_ips(&scope.settings.resource_group));
    let survey = match Survey::of(scope) {
        Ok(survey) => survey,
        Err(error) => {
            // An empty status proves little: a change of the Service's type wipes it.
            let never = matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotFound)
                && !lessons.had_access;
            for service in services {
                let unborn =
                    never && service.intent == Intent::Remove && service.ingress.is_empty();
                let failed = Failure::from(error.clone()).into();
                plan.done
                    .insert(service.uid.clone(), if unborn { Outcome::Removed } else { failed });
            }
            return plan;
        }
    };
    let nodes = Nodes::of(scope, survey.balancers);
    let context = Context { scope, survey: &survey, nodes: &nodes, lessons };
    let tasks = tasks(&context, services, &mut plan);
    if plan.refusals.is_empty() {
        stages(&context, &tasks, &mut plan);
    }
    plan
}

impl Plan {
    fn refuse(&mut self, task: &Task, failure: impl Into<Failure>) {
        self.refusals.entry(task.service.uid.clone()).or_insert_with(|| failure.into());
    }

    fn warn(&mut self, service: &Service, warnings: impl IntoIterator<Item = Warning>) {
        self.warnings.extend(warnings.into_iter().map(|warning| (service.uid.clone(), warning)));
    }

    fn pending(&self) -> BTreeSet<String> {
        self.stages.iter().flatten().flat_map(Step::holds_up).cloned().collect()
    }
}

fn tasks<'a>(context: &'a Context<'a>, services: &[&'a Service], plan: &mut Plan) -> Vec<Task<'a>> {
    let (mut tasks, mut wishes) = (Vec::new(), Vec::new());
    for service in services {
        let past = context.lessons.pasts.get(&service.uid).cloned().unwrap_or_default();
        match Task::of(context, service, past) {
            Ok(task) => tasks.push(task),
            Err(failure) => drop(plan.refusals.insert(service.uid.clone(), failure)),
        }
    }
    for (index, task) in tasks.iter().enumerate() {
        plan.pasts.insert(task.service.uid.clone(), task.past.clone());
        if !task.is_removed() {
            let has_internal = task.frontends.iter().map(|frontend| frontend.is_internal()).max();
            let (wanted, warnings) = Wanted::of(context.scope, task.service, has_internal);
            plan.warn(task.service, warnings);
            wanted.map_or_else(|why| plan.refuse(task, why), |wanted| wishes.push((index, wanted)));
        }
    }
    // A shared frontend bears the name of the Service that did not pin its address.
    wishes.sort_by_key(|(_, wanted)| wanted.sides.iter().any(|side| side.pin != Pin::None));
    let leaving = tasks.iter().filter(|task| task.is_removed()).flat_map(|task| &task.stamps);
    let mut placer = Placer::new(context, Ledger::new(context, &leaving.collect()));
    for (index, wanted) in wishes {
        match placer.place(&tasks[index], wanted) {
            Ok((place, warnings)) => {
                plan.warn(tasks[index].service, warnings);
                tasks[index].place = Some(place);
            }
            Err(failure) => plan.refuse(&tasks[index], failure),
        }
    }
    tasks
}

fn stages(context: &Context, tasks: &[Task], plan: &mut Plan) {
    let early = Departures::of(context, tasks, Phase::Early);
    let late = Departures::of(context, tasks, Phase::Late);
    early.check_moves(context, tasks, plan);

    let [vacated, balancers] = balancer::plan(context, tasks, &early);
    let mut security = security::plan(context, tasks, plan);
    let unaddressed = unaddressed(tasks);
    // What goes is shut before it goes, unless that would cost a second write of the group.
    let staying = tasks.iter().filter(|task| !task.is_removed());
    let staying: BTreeSet<_> = staying.map(|task| &task.service.uid).collect();
    let is_for_stayer = |step: &Step| step.holds_up().any(|uid| staying.contains(uid));
    let only_removals = !balancers.is_empty()
        && !vacated.iter().chain(&balancers).chain(&unaddressed).any(is_for_stayer);
    let shut = if only_removals { std::mem::take(&mut security) } else { Vec::new() };

    let [labels, public_ips] = public_ip::ensure(context, tasks, plan);
    let [connections, unlinked] = link::remove(context, &early, plan);
    let pools = pools::plan(context, tasks, plan);
    let [subnets, links] = link::ensure(context, tasks, &late, plan);
    plan.stages = vec![labels, public_ips, shut, connections, unlinked];
    let first_balancer_stage = plan.stages.len();
    plan.stages.extend([vacated, balancers, unaddressed, pools]);

    // The old side of a flip serves until the new one can.
    let pending = plan.pending();
    for task in tasks.iter().filter(|task| !pending.contains(&task.service.uid)) {
        plan.awaiting
            .extend(pools::awaited(context, task).map(|id| (task.service.uid.clone(), id)));
    }
    plan.stages.extend([security, subnets, links]);
    if tasks.iter().any(|task| task.frontends.iter().any(|frontend| task.flips_from(frontend))) {
        let unlinked = link::remove(context, &late, plan);
        plan.stages.extend(unlinked.into_iter().chain(balancer::plan(context, tasks, &late)));
    }
    let (released, stuck) = release::plan(context, tasks, &late);
    plan.stages.push(released);
    plan.stages.insert(first_balancer_stage, public_ip::repair(context, &plan.stages));
    conclude(context, tasks, stuck, plan);
}

fn conclude(
    context: &Context,
    tasks: &[Task],
    mut stuck: BTreeMap<String, String>,
    plan: &mut Plan,
) {
    let pending = plan.pending();
    let deserted = membership::deserted(context.scope, context.nodes);
    let deserted = deserted.into_iter().find(|balancer| context.lessons.may_await(&balancer.id));
    for task in tasks {
        let uid = &task.service.uid;
        let stuck = stuck.remove(uid);
        let is_tidy = !pending.contains(uid) && !plan.awaiting.contains_key(uid) && stuck.is_none();
        if let Some(place) = &task.place {
            let settings = context.scope.settings;
            let public = (&place.wanted.group, &settings.resource_group);
            let link = place.wanted.link.as_ref();
            let link =
                link.map(|link| (&link.group, &settings.private_link_service_resource_group));
            let groups = [public].into_iter().chain(link).filter(|(group, home)| group != home);
            let is_needed = |group: &String| !is_tidy || link::is_in(context.scope, task, group);
            let former = task::recorded_groups(task.service).filter(is_needed);
            let groups = groups.map(|(group, _)| group.to_lowercase()).chain(former);
            plan.groups.insert(uid.clone(), groups.collect());
        }
        if pending.contains(uid) || plan.awaiting.contains_key(uid) {
            continue;
        }
        let outcome = match (&task.place, stuck, deserted) {
            (None, Some(why), _) => Failure::blocked(why).into(),
            (None, None, Some(balancer)) => {
                plan.awaiting.insert(uid.clone(), balancer.id.clone());
                continue;
            }
            (None, None, None) => Outcome::Removed,
            (Some(place), stuck, _) => {
                plan.warn(task.service, stuck.map(|why| ("PublicIPNotReleased", why)));
                let own = place.fronts.iter().filter_map(|front| front.address);
                Outcome::Ready(status(task.service, own.collect(), &place.wanted.additional))
            }
        };
        plan.done.insert(uid.clone(), outcome);
    }
}

/// Keeps the order that is published, so that a takeover changes no status.
fn status(service: &Service, mut own: Vec<IpAddr>, additional: &[IpAddr]) -> Vec<Ingress> {
    let position = |ip: &IpAddr| task::published(service).position(|known| known == *ip);
    if own.iter().all(|ip| position(ip).is_some()) {
        own.sort_by_key(position);
    }
    own.into_iter().chain(additional.iter().copied()).map(|ip| Ingress::Ip(ip, None)).collect()
}

/// Waits for frontends to which Azure has yet to give an address.
fn unaddressed(tasks: &[Task]) -> Vec<Step> {
    let mut waits = BTreeMap::new();
    for task in tasks.iter().filter(|task| task.fronts().iter().any(|f| f.address.is_none())) {
        let Some(place) = &task.place else { continue };
        let wait = waits.entry(&place.balancer).or_insert_with(|| Step::to(&place.balancer, None));
        wait.dependants.insert(task.service.uid.clone());
    }
    waits.into_values().collect()
}

impl Lessons {
    /// A restored resource is written even if no Service is left to change it.
    fn undo(&self, kind: &'static str, step: &mut Step) {
        let id = &step.id;
        if step.changes.is_empty() && self.restored.contains(id) && !self.stubborn.contains(id) {
            step.note(None, What::update(kind, id.name()).detail("undoing a failed write"));
        }
    }

    fn may_await(&self, id: &ResourceId) -> bool {
        self.awaited.as_ref().is_some_and(|awaited| !awaited.contains(id))
    }
}
