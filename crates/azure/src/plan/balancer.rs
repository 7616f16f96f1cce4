//! Edits each balancer once for all the Services of a batch: frontends, pools, probes and rules.

mod rules;

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::{Harm, Service};
use serde_json::{Value, json};

use super::{
    Context,
    departure::{Departure, Departures},
    membership,
    survey::{FRONTENDS, POOLS, last_frontend, pools},
    task::{Front, Site, Task},
};
use crate::{
    arm::ResourceId,
    json::{Body, field, reference, same},
    names,
    step::{Step, Verb, What},
    tags::{self, LAST_FRONTEND},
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
    /// The frontends and pools that this edit adds, by list and name in lower case.
    added: BTreeSet<(&'static str, String)>,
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
        let (step, added) = (Step::to(id, present), BTreeSet::new());
        Self { context, id, present, owners, tasks, body, step, added }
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
        self.mind_last_frontend(departures, &bound);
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
            let services = bound.iter().map(|task| task.service);
            let keys = self.context.retag(id, &mut self.body, &scope.settings.tags, services);
            if !keys.is_empty() && self.present.is_some() {
                self.step.note(None, What::update(KIND, id.name()).detail(tags::describe(&keys)));
            }
        }
        let restored = lessons.restored.contains(id);
        if self.body.items(FRONTENDS).is_empty() {
            // Azure takes no such body. Undoing a creation that failed leaves one too.
            let names = self.body.items(POOLS).iter().map(Body::name);
            let is_spent =
                self.body.items(POOLS).is_empty() || membership::is_spent(scope, id, names);
            if !is_spent || stubborn || !restored && self.step.causes.is_empty() {
                return None;
            }
            self.step.note(None, What::delete(KIND, id.name()));
            return self.step.finish(KIND, self.present, Verb::Delete);
        }
        lessons.undo(KIND, &mut self.step);
        self.step.finish(KIND, self.present, Verb::Put(self.body))
    }

    fn add_frontend(&mut self, service: &Service, front: &Front) {
        let what = match self.context.survey.frontend(self.id, &front.name) {
            _ if front.exists => return,
            Some(_) => What::update("frontend", &front.name).harm(Harm::ChangesAddress),
            None => What::create("frontend", &front.name),
        };
        let is_new = self.is_new(FRONTENDS, &front.name);
        let items = self.body.items_mut(FRONTENDS);
        if is_new {
            items.push(json!({ "name": front.name }));
        }
        let Some(frontend) = items.iter_mut().rfind(|item| same(item.name(), &front.name)) else {
            return;
        };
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

    /// Whether the balancer has yet to get this child. It counts as added from then on.
    fn is_new(&mut self, key: &'static str, name: &str) -> bool {
        let survey = self.context.survey;
        let is_present = match key {
            POOLS => survey.pool(self.id, name).is_some(),
            _ => survey.frontend(self.id, name).is_some(),
        };
        !is_present && self.added.insert((key, name.to_ascii_lowercase()))
    }

    fn remove_frontends(&mut self, departures: &Departures, bound: &[&Task]) {
        let fronts = bound.iter().flat_map(|task| task.fronts());
        let wanted: BTreeSet<_> = fronts.map(|front| front.name.to_ascii_lowercase()).collect();
        let mut gone = BTreeSet::new();
        for departure @ (frontend, _) in &departures.frontends {
            if frontend.is_on(self.id) && !wanted.contains(&frontend.name().to_ascii_lowercase()) {
                gone.insert(frontend.name());
                self.note_departure(departure, What::delete("frontend", frontend.name()));
            }
        }
        if !gone.is_empty() {
            self.body.items_mut(FRONTENDS).retain(|item| !gone.contains(item.name()));
        }
    }

    fn note_departure(&mut self, (frontend, leavers): &Departure, what: What) {
        for task in leavers {
            let kept = task.fronts().iter().any(|front| front.address == frontend.address);
            let harm =
                if kept || task.is_removed() { Harm::CutsTraffic } else { Harm::ChangesAddress };
            self.step.note(Some(task.service), what.clone().harm(harm));
        }
    }

    /// Marks the frontend that must stay as the last, or removes one that need not stay any more.
    fn mind_last_frontend(&mut self, departures: &Departures, bound: &[&Task]) {
        let id = self.id;
        let last = departures.last.iter().find(|((frontend, _), _)| frontend.is_on(id));
        if let Some((departure @ (frontend, leavers), is_spent)) = last {
            if let Some(task) = leavers.first().filter(|_| !frontend.is_spare()) {
                let mark = format!("{}/{}", names::stamp(task.service), frontend.name());
                LAST_FRONTEND.set(&mut self.body, &mark);
                let what = match is_spent {
                    true => {
                        What::delete("frontend", frontend.name()).detail("with its load balancer")
                    }
                    false => What::update("frontend", frontend.name()).detail("it stays, unused"),
                };
                self.note_departure(departure, what);
            }
            return;
        }
        let Some((_, name)) = self.present.and_then(last_frontend) else { return };
        if bound.is_empty() && self.body.items(FRONTENDS).len() < 2 {
            return;
        }
        LAST_FRONTEND.remove(&mut self.body);
        let is_wanted = bound.iter().flat_map(|task| task.fronts()).any(|f| same(&f.name, name));
        let spare = self.context.survey.frontend(id, name).filter(|f| f.is_spare() && !is_wanted);
        if spare.is_some() {
            self.body.items_mut(FRONTENDS).retain(|item| !same(item.name(), name));
            self.step.note(None, What::delete("frontend", name).detail("it is no longer the last"));
        } else {
            self.step.note(None, What::update(KIND, id.name()).detail("it is in use again"));
        }
    }

    fn add_pool(&mut self, service: &Service, name: &str) {
        if self.is_new(POOLS, name) {
            self.body.items_mut(POOLS).push(json!({ "name": name, "properties": {} }));
            let shared =
                names::cluster_pool_family(&self.context.scope.cluster.name, name).is_some();
            self.step.note((!shared).then_some(service), What::create("pool", name));
        }
    }

    fn remove_own_pools(&mut self) {
        let mut unused = pools(&self.body);
        unused.retain(|name, (_, users)| {
            users.is_empty()
                && names::cluster_pool_family(&self.context.scope.cluster.name, name).is_none()
        });
        let mut gone = BTreeSet::new();
        for task in self.tasks.iter().filter(|_| !unused.is_empty()) {
            for name in task.own_pools(self.id).into_iter().filter(|own| unused.contains_key(own)) {
                self.step.note(Some(task.service), What::delete("pool", &name));
                gone.insert(name);
            }
        }
        if !gone.is_empty() {
            self.body
                .items_mut(POOLS)
                .retain(|pool| !gone.contains(&pool.name().to_ascii_lowercase()));
        }
    }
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
