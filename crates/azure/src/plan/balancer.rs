//! Edits each balancer once for all the Services of a batch: frontends, pools, probes and rules.

mod rules;

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::{Harm, Service};
use serde_json::{Value, json};

use super::{
    Context,
    departure::Departures,
    membership,
    survey::{FRONTENDS, POOLS, has_interfaces, pool_users, pools_of},
    task::{Front, Site, Task},
};
use crate::{
    arm::ResourceId,
    json::{Body, field, reference, same},
    names,
    step::{Step, Verb, What},
    tags,
};

/// The balancers that a Service moves away from, then the others.
pub fn plan(context: &Context, tasks: &[Task], departures: &Departures) -> [Vec<Step>; 2] {
    let present = context.survey.balancers.values().map(|balancer| &balancer.id);
    let wanted = tasks.iter().filter_map(|task| Some(&task.place.as_ref()?.balancer));
    let mut stages = [Vec::new(), Vec::new()];
    for id in present.chain(wanted).collect::<BTreeSet<_>>() {
        let editors: Vec<_> = tasks.iter().filter(|task| departures.edits(task, id)).collect();
        let vacates =
            |task: &&Task| task.frontends.iter().any(|f| f.is_on(id) && task.moves_from(f));
        let stage = usize::from(!editors.iter().any(vacates));
        stages[stage].extend(Editor::new(context, id, editors).edit(departures));
    }
    stages
}

struct Editor<'a> {
    context: &'a Context<'a>,
    id: &'a ResourceId,
    present: Option<&'a Value>,
    /// By stamp.
    owners: BTreeMap<&'a str, &'a Service>,
    tasks: Vec<&'a Task<'a>>,
    body: Value,
    step: Step,
}

impl<'a> Editor<'a> {
    fn new(context: &'a Context<'a>, id: &'a ResourceId, tasks: Vec<&'a Task<'a>>) -> Self {
        let present = context.survey.balancer(id.name()).map(|balancer| &balancer.body);
        let body = present.cloned().unwrap_or_else(|| {
            let mut body = context.scope.located();
            *field(&mut body, "sku") = json!({ "name": context.scope.sku() });
            body
        });
        let stamps =
            |task: &&'a Task| task.stamps.iter().map(|stamp| (stamp.as_str(), task.service));
        let owners = tasks.iter().flat_map(stamps).collect();
        Self { context, id, present, owners, tasks, body, step: Step::to(id, present) }
    }

    fn edit(mut self, departures: &Departures) -> Option<Step> {
        let (id, scope, lessons) = (self.id, self.context.scope, self.context.lessons);
        let bound: Vec<_> =
            self.tasks.iter().copied().filter(|task| task.is_bound_for(id)).collect();
        let (mut rules, mut probes) = (Vec::new(), Vec::new());
        for task in &bound {
            self.step.dependants.insert(task.service.uid.clone());
            let sides = task.place.iter().flat_map(|place| &place.wanted.sides);
            for (side, front) in sides.zip(task.fronts()) {
                self.add_frontend(task.service, front);
                for rule in &side.rules {
                    self.add_pool(task.service, &front.pool);
                    rules.push(self.rule(task.service, front, rule));
                    probes.extend(rule.probe.as_ref().map(|probe| self.probe(task.service, probe)));
                }
            }
        }
        self.set_rules(rules, probes);
        self.remove_frontends(departures, &bound);
        self.remove_own_pools();
        for task in &self.tasks {
            if self.step.causes.contains_key(&task.service.uid) {
                clues(task).for_each(|clue| self.step.clue(task.service, &clue));
            }
        }

        let stubborn = lessons.stubborn.contains(id);
        if self.present.is_none() && !bound.is_empty() {
            self.step.note(None, What::create(KIND, id.name()));
        }
        if !bound.is_empty() && !stubborn && !scope.settings.tags.is_empty() {
            let keys =
                tags::apply(&mut self.body, &scope.settings.tags, &scope.settings.system_tags);
            if !keys.is_empty() && self.present.is_some() {
                self.step.note(None, What::update(KIND, id.name()).detail(tags::describe(&keys)));
            }
        }
        let restored = lessons.restored.contains(id);
        // With interfaces in it, it loses its frontends now, and goes when membership has run.
        let is_joined = self.body.items(POOLS).iter().any(has_interfaces);
        let emptied = (restored || !self.step.causes.is_empty())
            && membership::is_spent(scope, id, &self.body);
        if emptied && !is_joined && !stubborn {
            self.step.note(None, What::delete(KIND, id.name()));
            return self.step.finish(KIND, self.present, Verb::Delete);
        }
        lessons.undo(KIND, &mut self.step);
        self.step.finish(KIND, self.present, Verb::Put(self.body))
    }

    fn add_frontend(&mut self, service: &Service, front: &Front) {
        let what = match self.present.and_then(|balancer| balancer.item(FRONTENDS, &front.name)) {
            _ if front.exists => return,
            Some(_) => What::update("frontend", &front.name).harm(Harm::ChangesAddress),
            None => What::create("frontend", &front.name),
        };
        let frontend = upsert(self.body.items_mut(FRONTENDS), &front.name);
        let detail = match &front.site {
            Site::Public(id) => {
                frontend.set("publicIPAddress", reference(id));
                format!("public IP {}", id.name())
            }
            Site::Private { subnet, fixed, zones } => {
                frontend.set("subnet", reference(subnet));
                frontend.set("privateIPAddressVersion", front.family.as_str().into());
                let method = if fixed.is_some() { "Static" } else { "Dynamic" };
                frontend.set("privateIPAllocationMethod", method.into());
                frontend.unset("privateIPAddress");
                fixed.inspect(|address| frontend.set("privateIPAddress", json!(address)));
                if !zones.is_empty() {
                    *field(frontend, "zones") = json!(zones);
                }
                format!("subnet {}", subnet.name())
            }
        };
        self.step.note(Some(service), what.detail(detail));
    }

    fn remove_frontends(&mut self, departures: &Departures, bound: &[&Task]) {
        for (frontend, leavers) in departures.frontends.iter().filter(|(f, _)| f.is_on(self.id)) {
            let mut fronts = bound.iter().flat_map(|task| task.fronts());
            if fronts.any(|front| same(&front.name, frontend.name())) {
                continue;
            }
            self.body.items_mut(FRONTENDS).retain(|item| item.name() != frontend.name());
            for task in leavers {
                let kept = task.fronts().iter().any(|front| front.address == frontend.address);
                let harm = if kept || task.is_removed() {
                    Harm::CutsTraffic
                } else {
                    Harm::ChangesAddress
                };
                self.step
                    .note(Some(task.service), What::delete("frontend", frontend.name()).harm(harm));
            }
        }
    }

    fn add_pool(&mut self, service: &Service, name: &str) {
        if self.body.item(POOLS, name).is_none() {
            self.body.items_mut(POOLS).push(json!({ "name": name, "properties": {} }));
            let shared =
                names::cluster_pool_family(&self.context.scope.cluster.name, name).is_some();
            self.step.note((!shared).then_some(service), What::create("pool", name));
        }
    }

    /// Only its rules prove a pool to be a Service's.
    fn remove_own_pools(&mut self) {
        for task in &self.tasks {
            let here = task.frontends.iter().filter(|frontend| frontend.is_on(self.id));
            let rules =
                here.flat_map(|f| &f.rules).filter(|(stamp, _)| task.stamps.contains(stamp));
            for name in rules.flat_map(|(_, rule)| pools_of(rule)) {
                if names::own_pool_family(task.service, name).is_some()
                    && names::cluster_pool_family(&self.context.scope.cluster.name, name).is_none()
                    && pool_users(&self.body, name).next().is_none()
                {
                    self.body.items_mut(POOLS).retain(|pool| !same(pool.name(), name));
                    self.step.note(Some(task.service), What::delete("pool", name));
                }
            }
        }
    }
}

fn upsert<'v>(items: &'v mut Vec<Value>, name: &str) -> &'v mut Value {
    let index = items.iter().position(|item| same(item.name(), name)).unwrap_or_else(|| {
        items.push(json!({ "name": name }));
        items.len() - 1
    });
    &mut items[index]
}

/// What else an error about a Service's part may name.
fn clues(task: &Task) -> impl Iterator<Item = String> {
    let public_ips = task.fronts().iter().filter_map(|front| match &front.site {
        Site::Public(id) => Some(id.name().to_owned()),
        Site::Private { .. } => None,
    });
    let addresses = task.fronts().iter().filter_map(|front| Some(front.address?.to_string()));
    task.stamps.iter().cloned().chain(public_ips).chain(addresses)
}

pub const KIND: &str = "load balancer";
