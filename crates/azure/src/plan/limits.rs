//! Refuses what Azure would refuse, before a Service can spoil the write of a whole batch.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    Context,
    survey::{FRONTENDS, NAT_RULES, OUTBOUND_RULES, POOL, RULES},
    task::{Front, Place, Task},
};
use crate::{
    failure::{Failure, Warning},
    json::{Body, same},
    names,
    wanted::Rule,
};

/// What each balancer will hold once the Services admitted so far have landed.
pub struct Ledger<'a> {
    context: &'a Context<'a>,
    /// By name, in lower case.
    loads: BTreeMap<String, Load>,
    /// The ports in use, by balancer and then frontend or pool, in lower case.
    claims: BTreeMap<(String, Spot), Vec<Claim>>,
}

#[derive(Clone, Copy, Default)]
struct Load {
    frontends: usize,
    rules: usize,
    /// NAT and outbound rules.
    others: usize,
    /// The rules of any kind that lead to other machines than the nodes.
    elsewhere: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Spot {
    Frontend(String),
    /// Rules without floating IP also need a backend port to themselves.
    Pool(String),
}

struct Claim {
    protocol: String,
    /// `(0, 0)` is every port.
    ports: (u16, u16),
    stamp: String,
    owner: String,
}

impl<'a> Ledger<'a> {
    /// The rules of `leaving` stamps go in this batch, and count for nothing.
    pub fn new(context: &'a Context<'a>, leaving: &BTreeSet<&String>) -> Self {
        let mut ledger = Self { context, loads: BTreeMap::new(), claims: BTreeMap::new() };
        let stays = |item: &&Value| !leaving.contains(&names::stamp_of(item.name()));
        for (name, balancer) in context.survey.balancers {
            let count = |key| balancer.body.items(key).iter().filter(stays).count();
            let others = count(NAT_RULES) + count(OUTBOUND_RULES);
            let elsewhere = elsewhere(context, &balancer.body);
            let load = Load { frontends: count(FRONTENDS), rules: count(RULES), others, elsewhere };
            ledger.loads.insert(name.clone(), load);
        }
        for frontend in &context.survey.frontends {
            let balancer = frontend.balancer.id.name();
            let rules = frontend.rules.iter().map(|(_, rule)| *rule);
            for rule in rules.chain(frontend.nat.iter().copied()).filter(stays) {
                let claim = |ports| Claim {
                    protocol: rule.text("protocol").into(),
                    ports,
                    stamp: names::stamp_of(rule.name()),
                    owner: context.survey.describe(rule),
                };
                let range =
                    rule.number("frontendPortRangeStart").zip(rule.number("frontendPortRangeEnd"));
                let port = |key| rule.number(key).map(|port| (port, port));
                if let Some(ports) = range.or(port("frontendPort")) {
                    ledger.claim(balancer, Spot::Frontend(lower(frontend.name())), claim(ports));
                }
                if let Some(ports) =
                    port("backendPort").filter(|p| p.0 > 0 && !rule.flag("enableFloatingIP"))
                {
                    ledger.claim(balancer, Spot::Pool(lower(rule.target(POOL))), claim(ports));
                }
            }
        }
        ledger
    }

    pub fn rules(&self, balancer: &str) -> Option<usize> {
        self.loads.get(&lower(balancer)).map(|load| load.rules)
    }

    pub fn admit(&mut self, task: &Task, place: &Place) -> Result<Vec<Warning>, Failure> {
        let name = place.balancer.name();
        let sides = place.wanted.sides.iter().zip(&place.fronts);
        let rules =
            sides.flat_map(|(side, front)| side.rules.iter().map(move |rule| (front, rule)));
        for (front, rule) in rules.clone() {
            self.check(task, name, front, rule)?;
        }
        let here = task.frontends.iter().filter(|frontend| frontend.is_on(&place.balancer));
        let old_rules = here.clone().flat_map(|f| f.users()).filter(|s| task.stamps.contains(*s));
        let old_frontends = here.filter(|frontend| frontend.is_only_for(&task.stamps)).count();
        let kept = place.fronts.iter().filter(|front| front.exists).count();
        let new_frontends =
            (place.fronts.len() - kept).saturating_sub(old_frontends.saturating_sub(kept));
        let before = self.loads.get(&lower(name)).copied().unwrap_or_default();
        let after = Load {
            frontends: before.frontends + new_frontends,
            rules: before.rules.saturating_sub(old_rules.count()) + rules.clone().count(),
            ..before
        };
        let mut warnings = Vec::new();
        for (old, new) in self.gauges(name, before).into_iter().zip(self.gauges(name, after)) {
            warnings.extend(new.check(old.count)?);
        }
        self.loads.insert(lower(name), after);
        for (front, rule) in rules {
            for (spot, port) in spots(front, rule) {
                let (stamp, owner) =
                    (names::stamp(task.service), format!("Service {}", task.service.name));
                self.claim(
                    name,
                    spot,
                    Claim { protocol: rule.protocol.into(), ports: (port, port), stamp, owner },
                );
            }
        }
        Ok(warnings)
    }

    fn check(
        &self,
        task: &Task,
        balancer: &str,
        front: &Front,
        rule: &Rule,
    ) -> Result<(), Failure> {
        for (spot, port) in spots(front, rule) {
            let clashes = |claim: &&Claim| {
                let (first, last) = claim.ports;
                let protocols = [claim.protocol.as_str(), rule.protocol];
                !task.stamps.contains(&claim.stamp)
                    && (same(protocols[0], protocols[1])
                        || protocols.iter().any(|p| same(p, "All")))
                    && (port == 0 || last == 0 || (first..=last).contains(&port))
            };
            let end = if matches!(spot, Spot::Pool(_)) { "backend port" } else { "port" };
            let claims = self.claims.get(&(lower(balancer), spot));
            if let Some(claim) = claims.into_iter().flatten().find(clashes) {
                let (protocol, name, owner) = (rule.protocol, &front.name, &claim.owner);
                let text =
                    format!("{protocol} {end} {port} of frontend {name} is taken by {owner}");
                return Err(Failure::blocked(text));
            }
        }
        let frontend =
            front.address.filter(|_| front.exists).and_then(|ip| self.context.survey.at(ip));
        match frontend.and_then(|frontend| frontend.outbound.first()) {
            Some(outbound) if !self.context.scope.settings.disable_outbound_snat => {
                Err(Failure::blocked(format!(
                    "frontend {} serves the outbound rule {}, so it takes other rules only with \
                     disableOutboundSNAT in the cloud config",
                    front.name,
                    outbound.name()
                )))
            }
            _ => Ok(()),
        }
    }

    fn gauges(&self, name: &str, load: Load) -> [Gauge; 3] {
        let scope = self.context.scope;
        let (frontends, rules) = if scope.is_standard() { (600, 1500) } else { (200, 250) };
        let (stem, internal) = names::split_balancer(name);
        let twin =
            self.loads.get(&lower(&names::balancer(stem, !internal))).copied().unwrap_or_default();
        let on_node = |load: Load| (load.rules + load.others).saturating_sub(load.elsewhere);
        let on_interface = on_node(load) + on_node(twin);
        let gauge = |what: &str, count, limit| {
            Gauge::new(format!("{what} load balancer {name}"), count, limit)
        };
        [
            gauge("frontends on", load.frontends, frontends),
            gauge("rules on", load.rules + load.others, rules),
            // Which interfaces a pool of addresses counts against is for Azure to say.
            Gauge {
                binding: !scope.has_ip_pools(),
                ..gauge("rules for each node behind", on_interface, 300)
            },
        ]
    }

    fn claim(&mut self, balancer: &str, spot: Spot, claim: Claim) {
        self.claims.entry((lower(balancer), spot)).or_default().push(claim);
    }
}

/// A count that Azure limits.
pub struct Gauge {
    what: String,
    pub count: usize,
    limit: usize,
    binding: bool,
}

impl Gauge {
    pub fn new(what: String, count: usize, limit: usize) -> Self {
        Self { what, count, limit, binding: true }
    }

    /// Only growth is refused or warned about, from nine tenths of the limit on.
    pub fn check(&self, before: usize) -> Result<Option<Warning>, Failure> {
        let Self { what, count, limit, binding } = self;
        if *count <= before || count * 10 < limit * 9 {
            return Ok(None);
        }
        if *binding && count > limit {
            let text = format!("this would make {count} {what}, and Azure allows {limit}");
            return Err(Failure::blocked(text));
        }
        Ok(Some(("NearAzureLimit", format!("there are {count} {what}, and Azure allows {limit}"))))
    }
}

/// Azure's limit is on the rules that reach one interface. A NAT rule without a pool reaches a
/// single one, and another's load balancing rule reaches those of its own pool.
fn elsewhere(context: &Context, balancer: &Value) -> usize {
    let single = balancer.items(NAT_RULES).iter().filter(|rule| rule.target(POOL).is_empty());
    let mut by_interface = BTreeMap::<_, usize>::new();
    let mut count = 0;
    for rule in single {
        count += 1;
        let interface = rule.property("backendIPConfiguration").id();
        *by_interface.entry(lower(interface)).or_default() += usize::from(!interface.is_empty());
    }
    let is_foreign = |rule: &&Value| {
        !names::is_stamp(&names::stamp_of(rule.name()))
            && names::cluster_pool_family(&context.scope.cluster.name, rule.target(POOL)).is_none()
    };
    count - by_interface.into_values().max().unwrap_or(0)
        + balancer.items(RULES).iter().filter(is_foreign).count()
}

fn spots(front: &Front, rule: &Rule) -> impl Iterator<Item = (Spot, u16)> {
    let backend = (!rule.floating && rule.backend_port > 0)
        .then(|| (Spot::Pool(lower(&front.pool)), rule.backend_port));
    [(Spot::Frontend(lower(&front.name)), rule.port)].into_iter().chain(backend)
}

fn lower(text: &str) -> String {
    text.to_ascii_lowercase()
}
