//! Decides what to write for a batch of Services. No I/O happens here, or in any planner.
//!
//! A plan lists steps in stages. Only the first stage that has any is taken; then Azure is read
//! and planned for again. So a restart at any point picks up exactly where a running process
//! would.

mod address;
pub mod balancer;
mod departure;
mod lessons;
mod limits;
pub mod link;
pub mod machines;
pub mod membership;
pub mod nodes;
mod orphans;
mod placement;
mod pools;
pub mod public_ip;
mod release;
pub mod security;
mod selection;
pub mod survey;
pub mod task;
pub mod upgrade;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use departure::{Departures, Phase};
use kubelane_controller::{Ingress, Intent, Outcome, Service};
use kubelane_rest::Error;
pub use lessons::{Landed, Lessons};
use limits::Ledger;
use nodes::Nodes;
use placement::Placer;
use serde_json::{Value, json};
use survey::{Frontend, Survey};
use task::{Past, Task};

use crate::{
    arm::ResourceId,
    failure::{Failure, Warning},
    json::field,
    names,
    scope::{BALANCERS, Scope},
    step::Step,
    tags::{self, Tags},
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
    /// Services that are ready, and have a public IP to release once this balancer has gone.
    pub unfinished: BTreeMap<String, ResourceId>,
    pub pasts: BTreeMap<String, Past>,
    /// The resource groups of its own choosing in which a Service has something.
    pub groups: BTreeMap<String, BTreeSet<String>>,
}

pub struct Context<'a> {
    scope: &'a Scope<'a>,
    survey: &'a Survey<'a>,
    nodes: &'a Nodes<'a>,
    lessons: &'a Lessons,
    warnings: RefCell<Vec<(String, Warning)>>,
}

pub fn plan(scope: &Scope, services: &[&Service], lessons: &Lessons) -> Plan {
    let mut plan = Plan::default();
    // Asked for now, so that the first round of reads has all that is always needed.
    let _ = (scope.security_group(), scope.public_ips(&scope.settings.resource_group));
    let survey = match confirm_balancers(scope, services).and_then(|()| Survey::of(scope)) {
        Ok(survey) => survey,
        // Even an empty status does not prove that a Service has nothing: a change of type wipes it.
        Err(error) => {
            let failure = Failure::from(error);
            plan.refusals = services.iter().map(|s| (s.uid.clone(), failure.clone())).collect();
            return plan;
        }
    };
    upgrade::hold(scope, &survey, services, &mut plan);
    if !plan.refusals.is_empty() || !plan.awaiting.is_empty() {
        return plan;
    }
    // With no status, only its frontend tells where a Service is open. So it goes in a plan of its
    // own, which shuts the security group first.
    let mut unpublished = services.to_vec();
    unpublished.retain(|service| {
        let stamp = names::stamp(service);
        let is_open = |frontend: &Frontend| frontend.users().any(|user| *user == stamp);
        service.intent == Intent::Remove
            && service.ingress.is_empty()
            && survey.stamped(&stamp).any(is_open)
    });
    let services = if unpublished.is_empty() { services } else { &unpublished };
    let nodes = Nodes::of(scope, survey.balancers);
    let warnings = RefCell::default();
    let context = Context { scope, survey: &survey, nodes: &nodes, lessons, warnings };
    let tasks = tasks(&context, services, &mut plan);
    if plan.refusals.is_empty() {
        stages(&context, &tasks, &mut plan);
    }
    plan.warnings.append(&mut context.warnings.borrow_mut());
    plan
}

/// No finalizer goes on the word of a list alone.
fn confirm_balancers(scope: &Scope, services: &[&Service]) -> Result<(), Error> {
    if services.iter().all(|service| service.intent != Intent::Remove) {
        return Ok(());
    }
    let others = scope.settings.multiple_load_balancers.iter().map(|config| config.name.as_str());
    let stems = others.chain([scope.main_balancer()]);
    let all = stems.flat_map(|stem| [false, true].map(|internal| names::balancer(stem, internal)));
    // Each is asked for before any answer is judged, so that they are read side by side.
    let found: Vec<_> =
        all.map(|name| scope.confirm(BALANCERS, &scope.balancer_id(&name))).collect();
    found.into_iter().try_for_each(|found| found.map(drop))
}

impl Context<'_> {
    fn warn(&self, service: &Service, warning: Warning) {
        self.warnings.borrow_mut().push((service.uid.clone(), warning));
    }

    /// Applies the users' tags, and returns the keys that changed. Tags that a policy has already
    /// overruled are not sent again: the Services get a Warning.
    fn retag<'s>(
        &self,
        id: &ResourceId,
        body: &mut Value,
        wanted: &Tags,
        services: impl IntoIterator<Item = &'s Service>,
    ) -> Vec<String> {
        let mut before = json!({ "tags": body["tags"] });
        let keys = tags::apply(body, wanted, &self.scope.settings.system_tags);
        let is_overruled = |[sent, kept]: &[Value; 2]| {
            keys.iter().all(|key| tags::agree(sent, body, key) && tags::agree(kept, &before, key))
        };
        if keys.is_empty() || !self.lessons.overruled.get(id).is_some_and(is_overruled) {
            return keys;
        }
        *field(body, "tags") = before["tags"].take();
        let (keys, kind, name) = (tags::describe(&keys), id.kind(), id.name());
        let text =
            format!("Azure does not keep the {keys} of {kind}/{name} as set; is there a policy?");
        services
            .into_iter()
            .for_each(|service| self.warn(service, ("TagsOverruled", text.clone())));
        Vec::new()
    }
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
    // An address cannot move until the balancer that it was the last frontend of has gone.
    let vacating: BTreeSet<_> = vacated.iter().flat_map(Step::holds_up).collect();
    for task in tasks.iter().filter(|task| !vacating.contains(&task.service.uid)) {
        let last = task.frontends.iter().find(|f| f.is_spare() && task.moves_from(f));
        plan.awaiting.extend(last.map(|f| (task.service.uid.clone(), f.balancer.id.clone())));
    }
    plan.stages.extend([vacated, balancers, unaddressed, pools]);

    // The old side of a flip serves until the new one can.
    let pending = plan.pending();
    for task in tasks.iter().filter(|task| !pending.contains(&task.service.uid)) {
        plan.awaiting
            .extend(pools::awaited(context, task).map(|id| (task.service.uid.clone(), id)));
    }
    let flips = tasks.iter().any(|task| task.frontends.iter().any(|f| task.flips_from(f)));
    // Pools are written one by one, so each Service is done as soon as its own is.
    plan.stages.insert(plan.stages.len() - usize::from(!flips), security);
    plan.stages.extend([subnets, links]);
    if flips {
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
    for task in tasks {
        let uid = &task.service.uid;
        let stuck = stuck.remove(uid);
        let spare = departure::spare(context.survey, task);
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
        let going = spare.map(|frontend| frontend.balancer);
        let going = going.filter(|lb| membership::is_deserted(context.scope, context.nodes, lb));
        if let Some(frontend) = spare.filter(|_| going.is_none()) {
            plan.warn(task.service, [departure::kept_warning(frontend)]);
        }
        let outcome = match (&task.place, stuck.filter(|_| spare.is_none()), going) {
            (None, _, Some(balancer)) => {
                plan.awaiting.insert(uid.clone(), balancer.id.clone());
                continue;
            }
            (None, Some(why), None) => Failure::blocked(why).into(),
            (None, None, None) => Outcome::Removed,
            (Some(place), stuck, going) => {
                plan.unfinished.extend(going.map(|balancer| (uid.clone(), balancer.id.clone())));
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
