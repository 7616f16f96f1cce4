//! Makes and edits public IPs. None is ever made anew to apply a setting.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::{Intent, Service};
use serde_json::{Value, json};

use super::{
    Context, Plan,
    survey::{FRONTENDS, Frontend, family_of},
    task::{Site, Task},
};
use crate::{
    arm::ResourceId,
    failure::Failure,
    json::{Body, field, object, reference, same},
    observed::Resource,
    scope::{PUBLIC_IPS, Scope},
    settings::parse_tags,
    step::{Step, Verb, What},
    tags::{self, CLUSTER, LABEL_OWNER, SERVICES, Tags},
    wanted::{self, Annotations, Pin, Side, Wanted},
};

/// The writes that free a DNS label for its next public IP, then those that make and edit.
pub fn ensure(context: &Context, tasks: &[Task], plan: &mut Plan) -> [Vec<Step>; 2] {
    let (scope, mut freed) = (context.scope, Vec::new());
    let mut editors = BTreeMap::new();
    for task in tasks {
        let Some(place) = &task.place else { continue };
        for (side, front) in place.wanted.sides.iter().zip(&place.fronts) {
            let Site::Public(id) = &front.site else { continue };
            let editor =
                editors.entry(id).or_insert_with(|| Editor::new(context, id, task.service, side));
            if let Err(failure) = editor.serve(task.service, &place.wanted) {
                plan.refuse(task, failure);
            }
            let old = task
                .public_ips
                .iter()
                .filter(|ip| ip.id != *id && family_of(&ip.body) == side.family);
            freed.extend(old.filter_map(|ip| free_label(scope, task.service, &place.wanted, ip)));
        }
    }
    [freed, editors.into_values().filter_map(Editor::finish).collect()]
}

/// Azure refuses a balancer while any public IP on it is failed or busy, whoever that belongs to.
pub fn repair(context: &Context, stages: &[Vec<Step>]) -> Vec<Step> {
    let Context { survey, lessons, .. } = context;
    let repair = |frontend: &Frontend| {
        let ip = frontend.public_ip.filter(|ip| ip.body.has_failed() || ip.body.is_busy())?;
        let keeps_it = |step: &&Step| {
            let Verb::Put(body) = &step.verb else { return false };
            body.items(FRONTENDS).iter().any(|f| ip.id.is(f.property("publicIPAddress").id()))
        };
        let writes: Vec<_> = stages.iter().flatten().filter(keeps_it).collect();
        let is_needed = lessons.restored.contains(&ip.id) || !writes.is_empty();
        let mut step = Step::to(&ip.id, Some(&ip.body));
        if ip.body.is_busy() {
            step.dependants = writes.into_iter().flat_map(Step::holds_up).cloned().collect();
        } else if is_needed && !lessons.stubborn.contains(&ip.id) {
            step.repair(KIND);
        }
        step.finish(KIND, Some(&ip.body), Verb::Put(ip.body.clone()))
    };
    survey.frontends.iter().filter_map(repair).collect()
}

struct Editor<'a> {
    context: &'a Context<'a>,
    scope: &'a Scope<'a>,
    present: Option<&'a Value>,
    body: Value,
    step: Step,
    users: Vec<&'a Service>,
    /// The Services on its frontend, of this batch or not.
    neighbours: Vec<&'a Service>,
    /// The Services of this batch that have had their say on a setting.
    labelled_by: Option<&'a Service>,
    ip_tagged_by: Option<&'a Service>,
}

impl<'a> Editor<'a> {
    fn new(context: &'a Context<'a>, id: &ResourceId, service: &Service, side: &Side) -> Self {
        let Context { scope, survey, .. } = *context;
        let stamps = survey.holder(id).into_iter().flat_map(Frontend::users);
        let neighbours = stamps.filter_map(|stamp| survey.services.get(stamp).copied()).collect();
        let present = scope.find(PUBLIC_IPS, id).unwrap_or_default().map(|ip| &ip.body);
        let mut step = Step::to(id, present);
        let body = present.cloned().unwrap_or_else(|| {
            step.note(Some(service), What::create(KIND, id.name()));
            new_body(scope, service, side)
        });
        Self {
            context,
            scope,
            present,
            body,
            step,
            users: Vec::new(),
            neighbours,
            labelled_by: None,
            ip_tagged_by: None,
        }
    }

    fn serve(&mut self, service: &'a Service, wanted: &Wanted) -> Result<(), Failure> {
        self.step.dependants.insert(service.uid.clone());
        self.users.push(service);
        // Choosing the address has refused the Service unless this is allowed.
        if !self.scope.has_our_sku(&self.body) {
            *field(field(&mut self.body, "sku"), "name") = self.scope.sku().into();
            self.changed(service, "SKU Basic -> Standard");
        }
        let mut sharers = tags::services(&self.body, &self.scope.cluster.name);
        let managed = !sharers.is_empty();
        if managed && !sharers.iter().any(|name| same(name, service.name.as_str())) {
            sharers.push(service.name.as_str());
            let list = sharers.join(",");
            if list.len() > tags::LONGEST_VALUE {
                let why =
                    "has no room in its tag for another Service; share a public IP of your own";
                return Err(self.failure(why));
            }
            SERVICES.set(&mut self.body, &list);
            self.changed(service, "sharing it");
        }
        if let Some(label) = &wanted.label {
            self.set_label(service, label, managed)?;
        }
        if let Some(ip_tags) = wanted.ip_tags.as_ref().filter(|_| managed) {
            self.set_ip_tags(service, ip_tags);
        }
        Ok(())
    }

    fn set_label(
        &mut self,
        service: &'a Service,
        label: &str,
        managed: bool,
    ) -> Result<(), Failure> {
        let tagged = LABEL_OWNER.of(&self.body).to_owned();
        let is_live =
            |name: &&str| self.scope.cluster.services.iter().any(|s| same(s.name.as_str(), name));
        let owner = Some(&*tagged).filter(|name| !name.is_empty() && is_live(name));
        let is_present = |label: &str| same(label_of(&self.body), label.trim());
        let agrees = is_present(label);
        // A user's public IP has no tag to tell whose label it bears.
        let asker = self.neighbour(wanted::LABEL, is_present).filter(|_| !agrees);
        let owner = owner.or(self.labelled_by.or(asker).map(|service| service.name.as_str()));
        match owner.filter(|owner| !same(owner, service.name.as_str())) {
            Some(_) if agrees => return Ok(()),
            Some(owner) => {
                let why = format!("has its DNS label set by Service {owner}");
                if managed {
                    return Err(self.failure(&why));
                }
                self.ignore(service, wanted::LABEL, &why);
                return Ok(());
            }
            None => self.labelled_by = Some(service),
        }
        if !agrees {
            put_label(&mut self.body, label);
            self.changed(service, &format!("DNS label {label:?}"));
        }
        if managed && !label.is_empty() && !same(&tagged, service.name.as_str()) {
            LABEL_OWNER.set(&mut self.body, service.name.as_str());
            self.changed(service, &format!("DNS label {label:?}"));
        }
        Ok(())
    }

    fn set_ip_tags(&mut self, service: &'a Service, wanted: &Tags) {
        let pair = |kind: &str, tag: &str| format!("{kind}={tag}").to_lowercase();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let present = self.body.items("ipTags").iter();
        let present: BTreeSet<_> =
            present.map(|t| pair(&text(&t["ipTagType"]), &text(&t["tag"]))).collect();
        let earlier = self.ip_tagged_by.replace(service);
        let is_present =
            |tags: &Tags| present == tags.iter().map(|(kind, tag)| pair(kind, tag)).collect();
        if is_present(wanted) {
            return;
        }
        let asker = self.neighbour(wanted::IP_TAGS, |list| is_present(&parse_tags(list).0));
        if let Some(earlier) = earlier.or(asker) {
            let why = format!("has its IP tags set by Service {}", earlier.name);
            return self.ignore(service, wanted::IP_TAGS, &why);
        }
        if self.present.is_some()
            && !self.scope.settings.enable_ip_tag_mutation_for_existing_public_ip
        {
            let why = "has other IP tags, and making it anew would change the address; restore the \
                       annotation, or set enableIPTagMutationForExistingPublicIP";
            return self.ignore(service, wanted::IP_TAGS, why);
        }
        let list = wanted.iter().map(|(kind, tag)| json!({ "ipTagType": kind, "tag": tag }));
        self.body.set("ipTags", list.collect());
        self.changed(service, "IP tags");
    }

    /// The public IP keeps what it has, and the Service goes on.
    fn ignore(&self, service: &Service, key: &str, why: &str) {
        let text = format!("annotation {key} has no effect: {}", self.failure(why).message);
        self.context.warn(service, ("IgnoredAnnotation", text));
    }

    fn finish(mut self) -> Option<Step> {
        if !tags::services(&self.body, &self.scope.cluster.name).is_empty() {
            let (wanted, users) = (self.wanted_tags(), self.users.iter().copied());
            let keys = self.context.retag(&self.step.id, &mut self.body, &wanted, users);
            let asks =
                |service: &&Service| asked_tags(service).keys().any(|key| keys.contains(key));
            let asker = self.users.iter().copied().find(asks).or(self.users.first().copied());
            if let Some(asker) = asker.filter(|_| !keys.is_empty()) {
                self.changed(asker, &tags::describe(&keys));
            }
        }
        self.step.finish(KIND, self.present, Verb::Put(self.body))
    }

    /// Every sharer's tags count, and where they disagree the present value wins.
    fn wanted_tags(&self) -> Tags {
        let sharers = tags::services(&self.body, &self.scope.cluster.name);
        let shares = |s: &&Service| sharers.contains(&s.name.as_str());
        let all = if sharers.len() > 1 { &self.scope.cluster.services[..] } else { &[] };
        let others = all.iter().map(|service| &**service).filter(shares);
        let mut asked: Vec<_> =
            others.chain(self.users.iter().copied()).flat_map(asked_tags).collect();
        asked
            .sort_by_key(|(key, value)| tags::get(&self.body, key).is_some_and(|v| same(v, value)));
        let mut wanted = self.scope.settings.tags.clone();
        for (key, value) in asked {
            wanted.retain(|known, _| !same(known, &key));
            wanted.insert(key, value);
        }
        wanted
    }

    /// A Service on the frontend whose annotation asks for what the public IP has now.
    fn neighbour(&self, key: &str, is_present: impl Fn(&str) -> bool) -> Option<&'a Service> {
        let mut staying = self.neighbours.iter().copied().filter(|s| s.intent != Intent::Remove);
        staying.find(|service| Annotations::of(service).raw(key).is_some_and(&is_present))
    }

    fn changed(&mut self, service: &Service, detail: &str) {
        if self.present.is_some() {
            let what = What::update(KIND, self.step.id.name()).detail(detail);
            self.step.note(Some(service), what);
        }
    }

    fn failure(&self, why: &str) -> Failure {
        Failure::blocked(format!("public IP {} {why}", self.step.id.name()))
    }
}

fn new_body(scope: &Scope, service: &Service, side: &Side) -> Value {
    let mut body = scope.located();
    let is_static = scope.is_standard() || side.family == kubelane_model::Family::V4;
    body.set("publicIPAllocationMethod", if is_static { "Static" } else { "Dynamic" }.into());
    body.set("publicIPAddressVersion", side.family.as_str().into());
    *field(&mut body, "sku") = json!({ "name": scope.sku() });
    if let (Pin::Prefix(id), true) = (&side.pin, scope.is_standard()) {
        body.set("publicIPPrefix", reference(id));
    }
    // Choosing the address has refused the Service if the zones are unknown.
    if let Ok(zones @ [_, ..]) = scope.zones() {
        *field(&mut body, "zones") = json!(zones);
    }
    SERVICES.set(&mut body, service.name.as_str());
    CLUSTER.set(&mut body, &scope.cluster.name);
    body
}

/// A label is unique in its region, so the old public IP must give it up before the new one asks.
fn free_label(scope: &Scope, service: &Service, wanted: &Wanted, old: &Resource) -> Option<Step> {
    let label = wanted.label.as_deref().filter(|label| !label.is_empty())?;
    let owns = tags::is_only_for(&old.body, &scope.cluster.name, &service.name)
        || same(LABEL_OWNER.of(&old.body), service.name.as_str());
    if !owns || !same(label_of(&old.body), label) {
        return None;
    }
    let (mut step, mut body) = (Step::to(&old.id, Some(&old.body)), old.body.clone());
    put_label(&mut body, "");
    step.note(Some(service), What::update(KIND, old.id.name()).detail("giving up its DNS label"));
    step.finish(KIND, Some(&old.body), Verb::Put(body))
}

fn asked_tags(service: &Service) -> Tags {
    parse_tags(Annotations::of(service).raw(wanted::PIP_TAGS).unwrap_or_default()).0
}

fn label_of(body: &Value) -> &str {
    body.property(DNS)[LABEL].as_str().unwrap_or_default()
}

fn put_label(body: &mut Value, label: &str) {
    if label.is_empty() {
        return body.unset(DNS);
    }
    let settings = object(field(field(body, "properties"), DNS));
    settings.remove("fqdn");
    settings.insert(LABEL.into(), label.into());
}

pub const KIND: &str = "public IP";
const DNS: &str = "dnsSettings";
const LABEL: &str = "domainNameLabel";
