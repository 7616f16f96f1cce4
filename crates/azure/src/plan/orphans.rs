//! Closes what Services have left behind that vanished without their finalizer.
//!
//! Their openings in the security group go, then their rules, probes and pools. Frontends and
//! public IPs stay: the Service may be on its way back from a backup, and an address that is
//! released is lost for good.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use kubelane_controller::{Harm, Intent};
use kubelane_rest::Error;
use serde_json::Value;

use super::{
    balancer,
    nodes::{Nodes, is_instance, machine_of},
    security::{self, Group, port},
    survey::{
        Frontend, POOL_ADDRESSES, POOL_INTERFACES, POOLS, PROBES, RULES, Survey, address_of,
        has_interfaces, pools, pools_of,
    },
    task::published,
};
use crate::{
    arm::ResourceId,
    json::Body,
    names,
    observed::Resource,
    scope::{INTERFACES, Scope},
    step::{Step, Verb, What},
    tags,
};

/// A frontend, and those of its rules that are proven to be this cluster's and no Service's.
type Orphaned<'a> = (&'a Frontend<'a>, Vec<&'a Value>);

pub fn plan(scope: &Scope, nodes: &Nodes) -> Result<Vec<Step>, Error> {
    let services = &scope.cluster.services;
    let live: BTreeSet<_> = services.iter().map(|service| names::stamp(service)).collect();
    let is_gone = |rule: &Value| {
        let stamp = names::stamp_of(rule.name());
        names::is_stamp(&stamp) && !live.contains(&stamp)
    };
    // Beside a stock controller a rule may be of a Service too new for us to know. Nor do we know
    // the UID of a Service that cannot be decoded.
    let knows_all = scope.cluster.default_class
        && !services
            .iter()
            .any(|service| service.intent == Intent::Leave && service.ports.is_empty());
    let mut rules = scope.balancers()?.values().flat_map(|balancer| balancer.body.items(RULES));
    if !knows_all || !rules.any(is_gone) {
        return Ok(Vec::new());
    }
    let (survey, mut proof) = (Survey::of(scope)?, Proof::new(scope));
    let mut orphaned = Vec::new();
    for frontend in &survey.frontends {
        let mut rules: Vec<_> = frontend.rules.iter().map(|(_, rule)| *rule).collect();
        rules.retain(|rule| is_gone(rule));
        if rules.is_empty()
            || !nodes.is_known(frontend.balancer.id.name())?
            || has_heir(scope, frontend)
        {
            continue;
        }
        frontend.unread.clone().map_or(Ok(()), Err)?;
        rules.retain(|rule| {
            pools_of(rule).any(|pool| proof.holds_only_nodes(&survey, frontend.balancer, pool))
        });
        orphaned.extend((!rules.is_empty()).then_some((frontend, rules)));
    }
    // Only the rules tell which openings were theirs, so they go last.
    if let Some(step) = scope.security_group()?.and_then(|group| shut(scope, group, &orphaned)) {
        return Ok(vec![step]);
    }
    Ok(survey
        .balancers
        .values()
        .filter_map(|balancer| remove(scope, balancer, &orphaned))
        .collect())
}

/// A stamp may be another cluster's. A pool that holds only our Nodes is not; two clusters of one
/// name in one resource group share theirs.
struct Proof<'a> {
    scope: &'a Scope<'a>,
    addresses: BTreeSet<IpAddr>,
    machines: BTreeSet<ResourceId>,
    judged: BTreeMap<ResourceId, bool>,
}

impl<'a> Proof<'a> {
    fn new(scope: &'a Scope<'a>) -> Self {
        let nodes = &scope.cluster.nodes;
        let addresses = nodes.iter().flat_map(|node| &node.addresses).map(|(_, ip)| *ip).collect();
        let named = nodes.iter().filter(|node| !node.provider_id.is_empty());
        let machines = named.filter_map(|node| machine_of(scope, node)).collect();
        Self { scope, addresses, machines, judged: BTreeMap::new() }
    }

    fn holds_only_nodes(&mut self, survey: &Survey, balancer: &Resource, name: &str) -> bool {
        let (scope, id) = (self.scope, balancer.id.child(POOLS, name));
        let Some((pool, _)) = survey.pool(&balancer.id, name) else { return false };
        let network = scope.subnet_id("any").root();
        let by_address = |member: &Value| {
            [pool, member].iter().any(|part| network.is(part.property("virtualNetwork").id()))
                && address_of(member).is_some_and(|address| self.addresses.contains(&address))
        };
        let by_interface = |member: &Value| {
            let Some(mut id) = ResourceId::parse(member.id()) else { return false };
            if !is_instance(&id) {
                let interface = scope.find(INTERFACES, &id.root()).unwrap_or_default();
                let machine = interface.map(|found| found.body.property("virtualMachine").id());
                return machine
                    .and_then(ResourceId::parse)
                    .is_some_and(|id| self.machines.contains(&id));
            }
            while let Some(parent) = id.parent().filter(|_| !self.machines.contains(&id)) {
                id = parent;
            }
            self.machines.contains(&id)
        };
        *self.judged.entry(id).or_insert_with(|| {
            let (addresses, interfaces) = (pool.items(POOL_ADDRESSES), pool.items(POOL_INTERFACES));
            // Azure also lists each interface of a pool as an entry with no address.
            let addresses: Vec<_> = addresses.iter().filter(|m| address_of(m).is_some()).collect();
            addresses.len() + interfaces.len() > 0
                && addresses.into_iter().all(by_address)
                && interfaces.iter().all(by_interface)
        })
    }
}

/// A Service of the same name takes a public IP over, and its rules with it.
fn has_heir(scope: &Scope, frontend: &Frontend) -> bool {
    let is_heir = |ip: &Resource| {
        let mut ours = scope.cluster.services.iter();
        ours.any(|service| tags::is_only_for(&ip.body, &scope.cluster.name, &service.name))
    };
    frontend.public_ip.is_some_and(is_heir)
}

fn shut(scope: &Scope, present: &Resource, orphaned: &[Orphaned]) -> Option<Step> {
    let (mut group, mut step) =
        (Group::read(&present.body), Step::to(&present.id, Some(&present.body)));
    let (services, mut closed) = (&scope.cluster.services, Vec::new());
    let node_ports: BTreeSet<_> =
        services.iter().flat_map(|service| &service.ports).filter_map(|p| p.node_port).collect();
    let shown: BTreeSet<_> = services.iter().flat_map(|service| published(service)).collect();
    for (frontend, rules) in orphaned {
        let is_alone = frontend.rules.len() == rules.len()
            && frontend.nat.is_empty()
            && frontend.address.is_some_and(|address| !shown.contains(&address));
        let ports: BTreeSet<_> =
            rules.iter().filter_map(|rule| port(rule, "frontendPort")).collect();
        if let Some(address) = frontend.address {
            closed.extend(group.close(address, |_, port| is_alone || ports.contains(&port)));
        }
        for rule in rules {
            closed.extend(group.retire(&names::stamp_of(rule.name()), &BTreeSet::new()));
            let backend = port(rule, "backendPort").filter(|_| !rule.flag("enableFloatingIP"));
            let Some(backend) = backend.filter(|(_, port)| !node_ports.contains(port)) else {
                continue;
            };
            for (_, address) in scope.cluster.nodes.iter().flat_map(|node| &node.addresses) {
                closed.extend(group.close(*address, |_, port| port == backend));
            }
        }
    }
    for name in closed {
        step.note(None, What::delete(security::RULE, &name).detail(WHY).harm(Harm::CutsTraffic));
    }
    step.finish(security::KIND, Some(&present.body), Verb::Put(group.into_body()?))
}

fn remove(scope: &Scope, present: &Resource, orphaned: &[Orphaned]) -> Option<Step> {
    let here = orphaned.iter().filter(|(frontend, _)| frontend.is_on(&present.id));
    let rules: Vec<_> = here.flat_map(|(_, rules)| rules).collect();
    let lower = str::to_ascii_lowercase;
    let doomed: BTreeSet<_> = rules.iter().map(|rule| lower(rule.name())).collect();
    let (mut body, mut step) = (present.body.clone(), Step::to(&present.id, Some(&present.body)));
    let mut take = |body: &mut Value, key, kind, doomed: &BTreeSet<String>| {
        for item in body.items_mut(key).extract_if(.., |item| doomed.contains(&lower(item.name())))
        {
            let harm = (key == RULES).then_some(Harm::CutsTraffic);
            step.note(None, What::delete(kind, item.name()).detail(WHY).harm(harm));
        }
    };
    take(&mut body, RULES, "rule", &doomed);
    let mut probes: BTreeSet<_> = rules.iter().map(|rule| lower(rule.target("probe"))).collect();
    probes.retain(|name| names::is_stamp(&names::stamp_of(name)) || name == names::SHARED_PROBE);
    body.items(RULES).iter().for_each(|rule| _ = probes.remove(&lower(rule.target("probe"))));
    take(&mut body, PROBES, "probe", &probes);
    let (mut own, left): (BTreeSet<_>, _) =
        (rules.iter().flat_map(|rule| pools_of(rule)).map(lower).collect(), pools(&body));
    own.retain(|name| {
        scope.is_multiple()
            && names::cluster_pool_family(&scope.cluster.name, name).is_none()
            && left.get(name).is_some_and(|(pool, users)| users.is_empty() && !has_interfaces(pool))
    });
    take(&mut body, POOLS, "pool", &own);
    step.finish(balancer::KIND, Some(&present.body), Verb::Put(body))
}

const WHY: &str = "its Service is gone";
