//! The rules that we manage in a security group, by meaning rather than by form.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
};

use kubelane_model::{Family, Protocol};
use serde_json::{Value, json};

use crate::{
    json::{Body, same, strings},
    names,
    wanted::{Grant, Source},
};

pub struct Group {
    body: Value,
    pub rules: Vec<Rule>,
    /// Those of Kubernetes 1.28 and older, by the stamp in their names, or under `shared`.
    old: BTreeMap<String, Vec<Rule>>,
    /// The places of the old rules that go.
    retired: Vec<usize>,
}

pub struct Rule {
    pub name: String,
    pub effect: Effect,
    /// Single addresses. Any other destination is someone's edit, and stays.
    pub destinations: BTreeSet<IpAddr>,
    /// Its place among the group's rules as read.
    index: Option<usize>,
    rewritten: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Allow(Grant),
    Deny,
    /// Named as ours, and edited into something that we never write.
    Other,
}

impl Group {
    pub fn read(body: &Value) -> Self {
        let is_managed = |(_, rule): &(usize, &Value)| {
            rule.name().to_ascii_lowercase().starts_with("k8s-azure-lb")
                && rule.number("priority").is_some_and(|priority| (500..=4096).contains(&priority))
        };
        let rule = |(index, rule): (usize, &Value)| Rule {
            name: rule.name().into(),
            effect: effect(rule).unwrap_or(Effect::Other),
            destinations: listed(rule, DESTINATIONS).filter_map(|text| text.parse().ok()).collect(),
            index: Some(index),
            rewritten: false,
        };
        let rules = body.items(RULES).iter().enumerate().filter(is_managed).map(rule).collect();
        let mut old = BTreeMap::<_, Vec<_>>::new();
        for (index, item) in body.items(RULES).iter().enumerate() {
            let stamp = names::stamp_of(item.name());
            if names::is_stamp(&stamp) || stamp == SHARED && is_old_shared(item.name()) {
                old.entry(stamp).or_default().push(rule((index, item)));
            }
        }
        Self { body: body.clone(), rules, old, retired: Vec::new() }
    }

    /// What the old rules of a Service do. `addresses` are its own, which shared rules may list.
    pub fn old_effects(&self, stamp: &str, addresses: &BTreeSet<IpAddr>) -> Vec<&Effect> {
        let shared = self.old.get(SHARED).into_iter().flatten();
        let shared = shared.filter(|rule| !rule.destinations.is_disjoint(addresses));
        self.old.get(stamp).into_iter().flatten().chain(shared).map(|rule| &rule.effect).collect()
    }

    /// Takes those rules away, and names them.
    pub fn retire(&mut self, stamp: &str, addresses: &BTreeSet<IpAddr>) -> Vec<String> {
        let own = self.old.remove(stamp).unwrap_or_default();
        self.retired.extend(own.iter().filter_map(|rule| rule.index));
        let mut names: Vec<_> = own.into_iter().map(|rule| rule.name).collect();
        for rule in self.old.get_mut(SHARED).into_iter().flatten() {
            if !rule.destinations.is_disjoint(addresses) {
                rule.destinations.retain(|address| !addresses.contains(address));
                names.push(rule.name.clone());
            }
        }
        names
    }

    /// Takes from an address the openings that `goes` picks, and names the rules that had them.
    pub fn close(
        &mut self,
        address: IpAddr,
        goes: impl Fn(&Effect, (&'static str, u16)) -> bool,
    ) -> Vec<String> {
        let (mut names, mut rest) = (Vec::new(), Vec::new());
        for rule in self.rules.iter_mut().filter(|rule| rule.destinations.contains(&address)) {
            let Effect::Allow(grant) = &rule.effect else { continue };
            let mut kept = grant.clone();
            kept.ports.retain(|port| !goes(&rule.effect, (grant.protocol, *port)));
            if kept != *grant {
                rule.destinations.remove(&address);
                names.push(rule.name.clone());
                rest.extend((!kept.ports.is_empty()).then_some(Effect::Allow(kept)));
            }
        }
        rest.iter().for_each(|effect| self.add(effect, address));
        names
    }

    pub fn effects_at(&self, address: IpAddr) -> BTreeSet<Effect> {
        let rules = self.rules.iter().filter(|rule| rule.destinations.contains(&address));
        rules.map(|rule| rule.effect.clone()).collect()
    }

    pub fn add(&mut self, effect: &Effect, address: IpAddr) {
        let name = effect.rule_name(Family::of(address));
        let index =
            self.rules.iter().position(|rule| same(&rule.name, &name)).unwrap_or_else(|| {
                let destinations = BTreeSet::new();
                self.rules.push(Rule {
                    name,
                    effect: Effect::Other,
                    destinations,
                    index: None,
                    rewritten: true,
                });
                self.rules.len() - 1
            });
        let rule = &mut self.rules[index];
        rule.rewritten |= rule.effect != *effect;
        rule.effect = effect.clone();
        rule.destinations.insert(address);
    }

    /// None if the priorities have run out.
    pub fn into_body(mut self) -> Option<Value> {
        let items = self.body.items_mut(RULES);
        let mut new = Vec::new();
        for rule in self.rules.iter().chain(self.old.get(SHARED).into_iter().flatten()) {
            let Some(item) = rule.index.and_then(|index| items.get_mut(index)) else {
                new.extend(Some(rule).filter(|rule| !rule.destinations.is_empty()));
                continue;
            };
            rule.write(item);
        }
        self.retired.iter().for_each(|index| items[*index] = Value::Null);
        items.retain(|item| !item.is_null());
        let mut taken: BTreeSet<_> =
            items.iter().filter_map(|item| item.number("priority")).collect();
        for rule in new {
            let mut free = PRIORITIES.filter(|priority| !taken.contains(priority));
            let priority =
                if rule.effect == Effect::Deny { free.next_back() } else { free.next() }?;
            taken.insert(priority);
            // A rule of this name at a priority that is not ours would make Azure refuse the group.
            let is_taken = items.iter().any(|item| same(item.name(), &rule.name));
            let name =
                if is_taken { format!("{}_{priority}", rule.name) } else { rule.name.clone() };
            let mut item = json!({ "name": name, "properties": { "priority": priority } });
            rule.write(&mut item);
            items.push(item);
        }
        Some(self.body)
    }
}

impl Rule {
    /// Leaves null in place of a rule that has lost its last destination.
    fn write(&self, item: &mut Value) {
        let (present, mut destinations): (Vec<_>, Vec<_>) = listed(item, DESTINATIONS)
            .map(str::to_owned)
            .partition(|text| text.parse::<IpAddr>().is_ok());
        if self.destinations != present.iter().filter_map(|text| text.parse().ok()).collect() {
            destinations.extend(self.destinations.iter().map(IpAddr::to_string));
            if destinations.is_empty() {
                return *item = Value::Null;
            }
            put(item, DESTINATIONS, destinations);
        }
        if !self.rewritten {
            return;
        }
        item.set("direction", "Inbound".into());
        put(item, SOURCE_PORTS, vec!["*".into()]);
        if let Effect::Allow(grant) = &self.effect {
            let (sources, ports) = grant.lists();
            item.set("access", "Allow".into());
            item.set("protocol", grant.protocol.into());
            put(item, SOURCES, sources);
            item.unset(PORTS.0);
            item.set(PORTS.1, ports.into());
        } else {
            item.set("access", "Deny".into());
            item.set("protocol", "*".into());
            put(item, SOURCES, vec!["*".into()]);
            put(item, PORTS, vec!["*".into()]);
        }
    }
}

impl Effect {
    pub fn rule_name(&self, family: Family) -> String {
        match self {
            Self::Allow(grant) => grant.rule_name(family),
            Self::Deny | Self::Other => format!("k8s-azure-lb_deny-all_{}", family.as_str()),
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Allow(grant) => grant.to_string(),
            Self::Deny => "deny all other sources".into(),
            Self::Other => "edited by hand".into(),
        }
    }

    pub fn ports(&self) -> impl Iterator<Item = (&'static str, u16)> {
        let grant = if let Self::Allow(grant) = self { Some(grant) } else { None };
        grant.into_iter().flat_map(|grant| grant.ports.iter().map(|port| (grant.protocol, *port)))
    }
}

/// The numbers of rules, sources and destinations in a group.
pub fn counts(body: &Value) -> [usize; 3] {
    let rules = body.items(RULES);
    let count = |keys| rules.iter().map(|rule| listed(rule, keys).count()).sum();
    [rules.len(), count(SOURCES), count(DESTINATIONS)]
}

/// Such as `shared-TCP-80-Internet`.
fn is_old_shared(name: &str) -> bool {
    matches!(name.splitn(4, '-').collect::<Vec<_>>()[..], [_, protocol, port, _]
        if Protocol::ALL.iter().any(|known| same(known.as_str(), protocol)) && port.parse::<u16>().is_ok())
}

fn effect(rule: &Value) -> Option<Effect> {
    let is_any = |keys| listed(rule, keys).eq(["*"]);
    if !rule.says("direction", "Inbound") || !is_any(SOURCE_PORTS) {
        return None;
    }
    if rule.says("access", "Deny") {
        return (rule.says("protocol", "*") && is_any(SOURCES) && is_any(PORTS))
            .then_some(Effect::Deny);
    }
    Some(Effect::Allow(Grant {
        protocol: Protocol::ALL
            .map(Grant::protocol)
            .into_iter()
            .find(|p| rule.says("protocol", p))?,
        sources: listed(rule, SOURCES).map(Source::parse).collect(),
        ports: listed(rule, PORTS).map(|port| port.parse().ok()).collect::<Option<_>>()?,
    }))
}

fn listed(rule: &Value, (one, several): Keys) -> impl Iterator<Item = &str> {
    strings(rule.property(several)).chain([rule.text(one)]).filter(|text| !text.is_empty())
}

fn put(rule: &mut Value, (one, several): Keys, mut values: Vec<String>) {
    values.sort();
    let (used, unused, value) = match &values[..] {
        [only] => (one, several, json!(only)),
        _ => (several, one, json!(values)),
    };
    rule.unset(unused);
    rule.set(used, value);
}

/// Azure has one field for a single value and another for several.
type Keys = (&'static str, &'static str);

pub const RULES: &str = "securityRules";
const SHARED: &str = "shared";
const SOURCES: Keys = ("sourceAddressPrefix", "sourceAddressPrefixes");
const DESTINATIONS: Keys = ("destinationAddressPrefix", "destinationAddressPrefixes");
const SOURCE_PORTS: Keys = ("sourcePortRange", "sourcePortRanges");
const PORTS: Keys = ("destinationPortRange", "destinationPortRanges");
const PRIORITIES: RangeInclusive<u16> = 500..=4095;
