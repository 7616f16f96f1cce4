//! Edits the security group once for all the Services of a batch, address by address.

mod claims;
mod group;
mod narrow;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

pub use claims::{Claims, port};
pub use group::{Effect, Group, RULES, Rule};
use ipnet::IpNet;
use kubelane_controller::{AddressKind, Harm, Service};
use kubelane_model::Family;
use kubelane_rest::Error;
pub use narrow::narrow;

use super::{
    Context, Plan,
    limits::Gauge,
    task::{Place, Task, published},
};
use crate::{
    failure::Failure,
    names,
    observed::Resource,
    step::{Step, Verb, What},
    tags,
    wanted::Source,
};

pub fn plan(context: &Context, tasks: &[Task], plan: &mut Plan) -> Vec<Step> {
    let needs_it =
        |task: &&Task| task.place.as_ref().is_some_and(|p| p.wanted.access.needs_rules());
    match context.scope.security_group() {
        Ok(Some(present)) => return edit(context, tasks, present, plan).into_iter().collect(),
        Ok(None) => {
            let name = &context.scope.settings.security_group_name;
            let text = format!("the security group {name:?} (securityGroupName) does not exist");
            tasks
                .iter()
                .filter(needs_it)
                .for_each(|task| plan.refuse(task, Failure::blocked(&text)));
        }
        Err(error) => {
            let is_unborn = |task: &&Task| {
                task.is_removed()
                    && task.past.addresses.is_empty()
                    && task.service.ingress.is_empty()
            };
            tasks
                .iter()
                .filter(|task| !is_unborn(task))
                .for_each(|task| plan.refuse(task, error.clone()));
        }
    }
    Vec::new()
}

/// The Services of the batch that have to do with one address, and what each wants there.
#[derive(Default)]
struct Stake<'a> {
    tasks: Vec<&'a Task<'a>>,
    wanted: Vec<(&'a Service, Effect)>,
}

fn edit(context: &Context, tasks: &[Task], present: &Resource, plan: &mut Plan) -> Option<Step> {
    let scope = context.scope;
    let claims = Claims::of(scope, context.survey, tasks);
    let mut group = Group::read(&present.body);
    let mut step = Step::to(&present.id, Some(&present.body));
    let mut stakes = BTreeMap::<_, Stake>::new();
    let on_nodes = OnNodes::of(context, &group);
    for task in tasks {
        let mut former: BTreeSet<_> = former(task, &on_nodes).collect();
        let wanted = task.place.as_ref().map(|place| destinations(context, task, place, &former));
        let wanted = wanted.transpose().unwrap_or_else(|error| {
            plan.refuse(task, error);
            None
        });
        let wanted = wanted.unwrap_or_default();
        let denies = |place: &Place| place.wanted.access.to_nodes && place.wanted.access.deny;
        // A deny has no port by which to tell that it was this Service's.
        if !task.past.backend_ports.is_empty() && !task.place.as_ref().is_some_and(denies) {
            former.extend(&on_nodes.denied);
        }
        for address in former.union(&wanted).copied() {
            let stake = stakes.entry(address).or_default();
            stake.tasks.push(task);
            if let Some(place) = task.place.as_ref().filter(|_| wanted.contains(&address)) {
                let access = &place.wanted.access;
                let allowed = access.grants(Family::of(address)).into_iter().map(Effect::Allow);
                for effect in allowed.chain(access.deny.then_some(Effect::Deny)) {
                    step.dependants.insert(task.service.uid.clone());
                    stake.wanted.push((task.service, effect));
                }
            }
        }
    }
    for (address, stake) in &stakes {
        settle(&mut group, &claims, *address, stake, &mut step);
    }
    tasks.iter().for_each(|task| retire(&mut group, task, &mut step));

    // Leftovers do no harm that is worth a write of their own. Beside a stock controller, or with
    // a frontend unread, we cannot tell them from what is about to be someone's. And an address that
    // was never a Node of ours may be another cluster's.
    let stubborn = context.lessons.stubborn.contains(&present.id);
    let sees_all =
        scope.cluster.default_class && context.survey.frontends.iter().all(|f| f.unread.is_none());
    if !step.changes.is_empty() && sees_all && !stubborn {
        let is_ours = |ip: &IpAddr| on_nodes.all.contains(ip) && !stakes.contains_key(ip);
        for address in claims.strays(&group).into_iter().filter(is_ours) {
            group.rules.iter_mut().for_each(|rule| _ = rule.destinations.remove(&address));
            step.note(None, What::delete(DESTINATION, &address.to_string()));
        }
    }
    let adds = |task: &&Task| {
        step.causes.contains_key(&task.service.uid) && step.dependants.contains(&task.service.uid)
    };
    let (youngest, name) = (tasks.iter().rfind(adds), present.id.name());
    let Some(mut body) = group.into_body() else {
        let text = format!("security group {name} has no free priority from 500 to 4095");
        tasks.iter().filter(adds).for_each(|task| plan.refuse(task, Failure::blocked(&text)));
        return None;
    };
    if let Some(task) = youngest {
        let counts = group::counts(&present.body).into_iter().zip(group::counts(&body));
        for ((before, after), (what, limit)) in counts.zip(LIMITS) {
            match Gauge::new(format!("{what} in security group {name}"), after, limit).check(before)
            {
                Ok(warning) => plan.warn(task.service, warning),
                Err(failure) => plan.refuse(largest(tasks, &step, what).unwrap_or(task), failure),
            }
        }
    }
    if !scope.settings.tags.is_empty() && !stubborn && tasks.iter().any(|task| !task.is_removed()) {
        let services = tasks.iter().filter(|task| !task.is_removed()).map(|task| task.service);
        let keys = context.retag(&present.id, &mut body, &scope.settings.tags, services);
        if !keys.is_empty() {
            step.note(None, What::update(KIND, name).detail(tags::describe(&keys)));
        }
    }
    context.lessons.undo(KIND, &mut step);
    step.finish(KIND, Some(&present.body), Verb::Put(body))
}

/// The Service that asks the most of a limit, the youngest among equals.
fn largest<'a>(tasks: &'a [Task<'a>], step: &Step, what: &str) -> Option<&'a Task<'a>> {
    let size = |place: &Place| -> usize {
        let grants = place.fronts.iter().flat_map(|front| place.wanted.access.grants(front.family));
        grants.map(|grant| if what == "sources" { grant.sources.len() } else { 1 }).sum()
    };
    let adding = tasks.iter().filter(|task| step.causes.contains_key(&task.service.uid));
    adding.filter(|task| task.place.is_some()).max_by_key(|task| match what {
        // Each address that it adds is among its clues.
        "destinations" => step.causes.get(&task.service.uid).map(BTreeSet::len),
        _ => task.place.as_ref().map(size),
    })
}

/// Where the Service's traffic is addressed when it reaches the security group.
fn destinations(
    context: &Context,
    task: &Task,
    place: &Place,
    former: &BTreeSet<IpAddr>,
) -> Result<BTreeSet<IpAddr>, Error> {
    let mut all: BTreeSet<_> = place.wanted.additional.iter().copied().collect();
    for front in &place.fronts {
        if place.wanted.access.to_nodes {
            let nodes = context.nodes.serving(task.service, place.balancer.name(), &front.pool)?;
            all.extend(
                nodes.iter().filter_map(|node| node.address(AddressKind::Internal, front.family)),
            );
            // Upstream opens a node's other addresses too. That is useless, and not worth a write.
            let others = nodes.iter().flat_map(|node| &node.addresses).map(|(_, address)| *address);
            all.extend(others.filter(|address| former.contains(address)));
        } else {
            // The stand-in counts against the limits; the write waits for the real address.
            all.insert(front.address.unwrap_or_else(|| names::stand_in(&front.name, front.family)));
        }
    }
    Ok(all)
}

/// The addresses at which the Service may have been opened: its own, and nodes on its nodePorts.
fn former<'a>(task: &'a Task, on_nodes: &'a OnNodes) -> impl Iterator<Item = IpAddr> {
    let asked = task.service.ports.iter().filter_map(|port| port.node_port);
    let ports = asked.chain(task.past.backend_ports.iter().copied());
    let nodes = ports.filter_map(|port| on_nodes.by_port.get(&port)).flatten().copied();
    task.past.addresses.iter().copied().chain(published(task.service)).chain(nodes)
}

/// What the group does at this cluster's nodes. Another cluster may use the same ports at its own.
struct OnNodes {
    /// The addresses of Nodes, and of those that this process has seen go.
    all: BTreeSet<IpAddr>,
    by_port: BTreeMap<u16, Vec<IpAddr>>,
    denied: Vec<IpAddr>,
}

impl OnNodes {
    fn of(context: &Context, group: &Group) -> Self {
        let nodes = context.scope.cluster.nodes.iter().flat_map(|node| &node.addresses);
        let all = nodes.map(|(_, ip)| ip).chain(&context.lessons.former_nodes).copied().collect();
        let mut found = Self { all, by_port: BTreeMap::new(), denied: Vec::new() };
        for rule in &group.rules {
            let nodes: Vec<_> = rule.destinations.intersection(&found.all).copied().collect();
            for (_, port) in rule.effect.ports() {
                found.by_port.entry(port).or_default().extend(&nodes);
            }
            found.denied.extend(nodes.iter().filter(|_| rule.effect == Effect::Deny));
        }
        found
    }
}

/// The rules of Kubernetes 1.28 and older go with the Service's next change here, or at once if
/// they let in more than it asks for.
fn retire(group: &mut Group, task: &Task, step: &mut Step) {
    let own = task.frontends.iter().filter(|frontend| frontend.is_only_for(&task.stamps));
    let addresses = own.filter_map(|frontend| frontend.address).collect();
    for stamp in &task.stamps {
        let old = group.old_effects(stamp, &addresses);
        let is_wide = |place: &Place| {
            let grants =
                Family::ALL.into_iter().flat_map(|family| place.wanted.access.grants(family));
            let open = Openings::of(&grants.map(Effect::Allow).collect());
            place.wanted.access.needs_rules()
                && old.iter().any(|old| old.ports().any(|port| !open.covers(old, port)))
        };
        if !old.is_empty()
            && (step.causes.contains_key(&task.service.uid)
                || task.place.as_ref().is_none_or(is_wide))
        {
            for name in group.retire(stamp, &addresses) {
                step.note(Some(task.service), What::delete(RULE, &name).detail("of an older form"));
            }
        }
    }
}

fn settle(group: &mut Group, claims: &Claims, address: IpAddr, stake: &Stake, step: &mut Step) {
    let present = group.effects_at(address);
    let wanted: BTreeSet<_> = stake.wanted.iter().map(|(_, effect)| effect.clone()).collect();
    let (have, want) = (Openings::of(&present), Openings::of(&wanted));
    let is_extra = |effect: &Effect| match effect {
        Effect::Allow(_) => {
            effect.ports().any(|port| !claims.has_port(address, port) && !want.covers(effect, port))
        }
        _ => !wanted.contains(effect) && claims.kept(address, effect).is_none(),
    };
    let is_lacking = |effect: &Effect| match effect {
        Effect::Allow(_) => effect.ports().any(|port| !have.covers(effect, port)),
        _ => !present.contains(effect),
    };
    if !present.iter().any(is_extra) && !wanted.iter().any(is_lacking) {
        return;
    }
    let mut narrowed = Vec::new();
    for rule in group.rules.iter_mut().filter(|rule| !wanted.contains(&rule.effect)) {
        if !rule.destinations.contains(&address) {
            continue;
        }
        let kept = claims.kept(address, &rule.effect);
        if kept.as_ref() == Some(&rule.effect) {
            continue;
        }
        rule.destinations.remove(&address);
        narrowed.extend(kept);
        let cuts = rule.effect != Effect::Deny && is_extra(&rule.effect);
        let what = What::delete(RULE, &rule.name).detail(rule.effect.describe());
        for task in concerned(stake, &rule.effect) {
            step.note(Some(task.service), what.clone().harm(cuts.then_some(Harm::CutsTraffic)));
        }
    }
    narrowed.iter().for_each(|effect| group.add(effect, address));
    for (service, effect) in stake.wanted.iter().filter(|(_, effect)| !present.contains(effect)) {
        group.add(effect, address);
        let name = effect.rule_name(Family::of(address));
        step.note(Some(service), What::create(RULE, &name).detail(effect.describe()));
        step.clue(service, &address.to_string());
    }
}

/// Of the Services at an address, those that a rule is about.
fn concerned<'a>(stake: &Stake<'a>, effect: &Effect) -> Vec<&'a Task<'a>> {
    let has_port = |task: &&Task, number| {
        task.service.ports.iter().any(|port| port.port == number || port.node_port == Some(number))
            || task.past.backend_ports.contains(&number)
    };
    let by_port = |task: &&Task| effect.ports().any(|(_, number)| has_port(task, number));
    let found: Vec<_> = stake.tasks.iter().copied().filter(by_port).collect();
    if found.is_empty() { stake.tasks.clone() } else { found }
}

/// The sources that may reach each port, however the rules are grouped.
struct Openings(BTreeMap<(&'static str, u16), Sources>);

/// Tags in lower case, and ranges merged and in order.
type Sources = (BTreeSet<String>, Vec<IpNet>);

impl Openings {
    fn of(effects: &BTreeSet<Effect>) -> Self {
        let mut open = BTreeMap::<_, (BTreeSet<_>, Vec<_>)>::new();
        for effect in effects {
            let Effect::Allow(grant) = effect else { continue };
            for port in effect.ports() {
                let (tags, ranges) = open.entry(port).or_default();
                for source in &grant.sources {
                    match source {
                        Source::Tag(tag) => drop(tags.insert(tag.to_ascii_lowercase())),
                        Source::Range(range) => ranges.push(*range),
                    }
                }
            }
        }
        open.values_mut().for_each(|(_, ranges)| *ranges = IpNet::aggregate(ranges));
        Self(open)
    }

    fn covers(&self, effect: &Effect, port: (&'static str, u16)) -> bool {
        let (Effect::Allow(grant), Some((tags, ranges))) = (effect, self.0.get(&port)) else {
            return false;
        };
        grant.sources.iter().all(|source| match source {
            Source::Tag(tag) => tags.contains(&tag.to_ascii_lowercase()),
            Source::Range(range) => {
                let after = ranges.partition_point(|open| open.addr() <= range.addr());
                ranges[..after].last().is_some_and(|open| open.contains(range))
            }
        })
    }
}

pub const KIND: &str = "security group";
pub const RULE: &str = "security rule";
pub const DESTINATION: &str = "security rule destination";
const LIMITS: [(&str, usize); 3] = [("rules", 1000), ("sources", 4000), ("destinations", 4000)];
