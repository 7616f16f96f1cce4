//! Edits a balancer's rules and probes.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::{Harm, Service};
use serde_json::{Value, json};

use super::Editor;
use crate::{
    json::{Body, field, leaf, object, reference, same},
    names,
    plan::{
        survey::{FRONTEND, FRONTENDS, POOL, POOLS, PROBES, RULES},
        task::Front,
    },
    step::What,
    wanted::{Probe, Rule},
};

/// A rule or probe as it should be. A null property must be absent.
pub struct Child<'a> {
    service: Option<&'a Service>,
    name: &'a str,
    properties: Value,
}

impl<'a> Editor<'a> {
    pub fn rule(&self, service: &'a Service, front: &Front, rule: &'a Rule) -> Child<'a> {
        let mut properties = json!({
            "protocol": rule.protocol,
            "frontendPort": rule.port,
            "backendPort": rule.backend_port,
            "enableFloatingIP": rule.floating,
            "idleTimeoutInMinutes": rule.idle_minutes,
            "loadDistribution": if service.affinity { "SourceIP" } else { "Default" },
            "disableOutboundSnat": self.context.scope.settings.disable_outbound_snat,
            FRONTEND: reference(self.id.child(FRONTENDS, &front.name)),
            POOL: reference(self.id.child(POOLS, &front.pool)),
            "probe": rule.probe.as_ref().map(|probe| reference(self.id.child(PROBES, &probe.name))),
        });
        if let Some(reset) = rule.tcp_reset {
            *field(&mut properties, "enableTcpReset") = reset.into();
        }
        Child { service: Some(service), name: &rule.name, properties }
    }

    pub fn probe(&self, service: &'a Service, probe: &'a Probe) -> Child<'a> {
        // Azure Stack's API is older than `probeThreshold`.
        let old_api = self.context.scope.settings.azure_stack;
        let threshold = if old_api { "numberOfProbes" } else { "probeThreshold" };
        let mut properties = json!({
        "protocol": probe.protocol,
            "port": probe.port,
            PATH: probe.path,
            "intervalInSeconds": probe.interval,
            threshold: probe.threshold,
        });
        let timing = probe.keeps_timing.then_some(["intervalInSeconds", threshold]);
        for key in timing.into_iter().flatten().chain(probe.keeps_port.then_some("port")) {
            if let Some(present) = self.present.and_then(|lb| lb.item(PROBES, &probe.name)) {
                *field(&mut properties, key) = present.property(key).clone();
            }
        }
        let service = (probe.name != names::SHARED_PROBE).then_some(service);
        Child { service, name: &probe.name, properties }
    }

    pub fn set_rules(&mut self, rules: Vec<Child>, probes: Vec<Child>) {
        self.sync(RULES, "rule", rules, |_| false);
        let used = probes_in_use(&self.body);
        self.sync(PROBES, "probe", probes, |name| used.contains(name));
        self.remove_shared_probe(&used);
    }

    fn remove_shared_probe(&mut self, used: &BTreeSet<String>) {
        let was_used =
            self.present.is_some_and(|old| probes_in_use(old).contains(names::SHARED_PROBE));
        if was_used && !used.contains(names::SHARED_PROBE) {
            self.body.items_mut(PROBES).retain(|probe| !same(probe.name(), names::SHARED_PROBE));
            self.step.note(None, What::delete("probe", names::SHARED_PROBE));
        }
    }

    /// Leaves the editing Services exactly the `wanted` children, and those that `must_stay`.
    fn sync(
        &mut self,
        key: &str,
        kind: &'static str,
        wanted: Vec<Child>,
        must_stay: impl Fn(&str) -> bool,
    ) {
        if wanted.is_empty() && self.body.items(key).is_empty() {
            return;
        }
        let mut wanted: BTreeMap<_, _> =
            wanted.into_iter().map(|child| (child.name.to_ascii_lowercase(), child)).collect();
        let items = self.body.items_mut(key);
        items.retain_mut(|item| {
            let name = item.name().to_ascii_lowercase();
            if let Some(child) = wanted.remove(&name) {
                let differences = patch(item, child.properties);
                if !differences.is_empty() {
                    self.step
                        .note(child.service, What::update(kind, child.name).detail(differences));
                }
                return true;
            }
            let owner = self.owners.get(&*names::stamp_of(&name)).filter(|_| !must_stay(&name));
            if let Some(owner) = owner {
                let harm = (key == RULES).then_some(Harm::CutsTraffic);
                self.step.note(Some(owner), What::delete(kind, item.name()).harm(harm));
            }
            owner.is_none()
        });
        for Child { service, name, mut properties } in wanted.into_values() {
            object(&mut properties).retain(|_, value| !value.is_null());
            items.push(json!({ "name": name, "properties": properties }));
            self.step.note(service, What::create(kind, name));
        }
    }
}

/// Sets the properties that differ in meaning, and describes them.
fn patch(item: &mut Value, mut properties: Value) -> String {
    let mut differences = Vec::new();
    for (key, wanted) in std::mem::take(object(&mut properties)) {
        let (old, new) = (shown(item.property(&key)), shown(&wanted));
        if old == new || key != PATH && same(&old, &new) || old == "none" && new == "false" {
            continue;
        }
        differences.push(format!("{key} {old} -> {new}"));
        // Azure refuses a rule whose two pool fields disagree.
        if key == POOL && !item.items(POOLS).is_empty() {
            item.set(POOLS, json!([wanted]));
        }
        if wanted.is_null() { item.unset(&key) } else { item.set(&key, wanted) }
    }
    differences.join(", ")
}

fn shown(value: &Value) -> String {
    match value {
        Value::Object(_) => leaf(value.id()).into(),
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::Null | Value::String(_) => "none".into(),
        _ => value.to_string(),
    }
}

fn probes_in_use(balancer: &Value) -> BTreeSet<String> {
    balancer.items(RULES).iter().map(|rule| rule.target("probe").to_ascii_lowercase()).collect()
}

const PATH: &str = "requestPath";
