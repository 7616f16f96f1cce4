//! What other programs' rules, in nftables and in legacy iptables, do to a new connection.
//!
//! Only a rule's destination address or prefix, protocol and port are understood. So a rule counts if
//! it names the connection's address or port, if it goes by a prefix and nothing else, or if it holds
//! for every packet. One that goes by source, device, port range or set, as those of a NetworkPolicy
//! do, is passed over.

use std::{
    collections::{BTreeSet, HashMap},
    fmt, io,
    net::IpAddr,
    rc::Rc,
};

use ipnet::IpNet;
use kubelane_model::{Family, Protocol, shell_quote as quote};

use crate::{
    layout::hook,
    takeover::{
        Error, cannot, keyword, legacy,
        nft::{Chain, ForeignTables},
        remove::OWN_TABLE,
        rule::{Rule, Verdict, is_service_chain},
    },
    wire::TABLE_NAME,
};

/// The base chains that see one family's packets, other than ours and kube-proxy's.
pub struct ForeignChains(Vec<BaseChain>);

#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    Input = libc::NF_INET_LOCAL_IN as isize,
    Forward = libc::NF_INET_FORWARD as isize,
    Output = libc::NF_INET_LOCAL_OUT as isize,
}

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub ip: Address<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Copy)]
pub enum Address<'a> {
    One(IpAddr),
    /// Any of these, which are the node's own.
    Node(&'a [IpAddr]),
}

/// What a firewall's base chain does to a connection that it does not clearly accept.
pub enum Fate<'a> {
    /// A rule in this chain names the destination, and drops or rejects.
    Refused(&'a ChainName),
    /// The chain drops by default, and no rule is seen to accept the connection.
    NotAccepted(&'a ChainName),
    /// It drops by default, and has a rule that accepts by mark or by a range of ports.
    Unknown(&'a ChainName),
    /// This chain, which another jumps to, ends in a drop. Its earlier rules may return first.
    MayReturn(&'a ChainName),
}

/// It prints as people would name it, such as `iptables-legacy chain FORWARD`.
#[derive(Clone, PartialEq)]
pub struct ChainName {
    /// The iptables program that edits it. None for a chain of `nft`.
    pub(crate) program: Option<String>,
    family: &'static str,
    pub(crate) table: String,
    chain: String,
}

impl ForeignChains {
    pub fn read(family: Family) -> Result<Self, Error> {
        Self::read_where(family, Scope::All)
    }

    /// The addresses by which the flows of DNAT rules ahead of our own can be told: where a rule
    /// sends them or, if that is not fixed, the one address that it takes them from.
    pub(crate) fn diverted_addresses(family: Family) -> Result<BTreeSet<IpAddr>, Error> {
        let all = Self::read_where(family, Scope::Dnat)?;
        let rules = all.translators(false).filter(|step| !step.rule.redirects);
        let addresses = rules.filter_map(|step| step.rule.dnat.map(|to| to.ip).or(step.address()));
        Ok(addresses.filter(|ip| family.holds(*ip)).collect())
    }

    fn read_where(family: Family, scope: Scope) -> Result<Self, Error> {
        let mut chains = read_nftables(Some(family), scope)?;
        chains.extend(read_nftables(None, scope)?);
        chains.extend(read_legacy(family, scope)?);
        Ok(Self(chains))
    }

    fn translators(&self, is_local: bool) -> impl Iterator<Item = &Step> {
        let ours = hook(if is_local { "early-prerouting" } else { "nat-prerouting" });
        let is_ahead = move |it: &&BaseChain| {
            it.is_nat && ours.is_some_and(|ours| it.priority < ours.priority)
        };
        self.0.iter().filter(is_ahead).flat_map(|it| &it.steps).filter(|it| it.rule.translates)
    }

    /// The chain of a DNAT rule that takes this frontend's connections before our rules see them.
    /// `is_local` says whether its address is the node's own, which we translate earlier.
    pub fn translator(&self, to: Destination, is_local: bool) -> Option<&ChainName> {
        // A hostPort's rule names only a port, behind a jump that asks for a local address.
        let takes = |step: &&Step| {
            let by_port = step.port.is_some() && (is_local || step.is_always_reached);
            step.fits(to) && (step.names_destination() || by_port)
        };
        self.translators(is_local).find(takes).map(|step| &*step.chain)
    }

    /// What the firewalls at a hook do. `is_translated` says whether the connection got DNAT.
    pub fn fates(
        &self,
        hook: Hook,
        to: Destination,
        is_translated: bool,
    ) -> impl Iterator<Item = Fate<'_>> {
        let chains = self.0.iter().filter(move |it| !it.is_nat && it.hook == hook as u32);
        chains.filter_map(move |chain| chain.fate(to, is_translated))
    }
}

impl ChainName {
    /// The command that lists its rules.
    pub fn list_command(&self) -> String {
        let Self { family, table, chain, .. } = self;
        match &self.program {
            Some(program) => format!("{program} -t {} -S {}", quote(table), quote(chain)),
            None => format!("nft list chain {family} {} {}", quote(table), quote(chain)),
        }
    }

    /// The command that makes it accept a TCP port, or with None all that got DNAT.
    pub fn accept_command(&self, port: Option<u16>) -> String {
        let (table, chain) = (quote(&self.table), quote(&self.chain));
        let in_table = if table == "filter" { String::new() } else { format!(" -t {table}") };
        match (&self.program, port) {
            (Some(program), Some(port)) => {
                format!("{program}{in_table} -I {chain} -p tcp --dport {port} -j ACCEPT")
            }
            (Some(program), None) => {
                format!("{program}{in_table} -I {chain} -m conntrack --ctstate DNAT -j ACCEPT")
            }
            (None, _) => {
                let what = port.map_or("ct status dnat".into(), |port| format!("tcp dport {port}"));
                format!("nft insert rule {} {table} {chain} {what} accept", self.family)
            }
        }
    }
}

impl fmt::Display for ChainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { family, table, chain, .. } = self;
        match &self.program {
            Some(program) if table == "filter" => write!(f, "{program} chain {chain}"),
            Some(program) => write!(f, "{program} chain {chain} of table {table}"),
            None => write!(f, "nftables chain {family} {table} {chain}"),
        }
    }
}

pub(crate) struct BaseChain {
    pub name: ChainName,
    pub hook: u32,
    priority: i32,
    is_nat: bool,
    pub policy_drops: bool,
    pub rules: Vec<Rc<Rule>>,
    /// The rules that decide something, with those of each chain in place of the jump to it.
    steps: Vec<Step>,
}

impl BaseChain {
    fn fate(&self, to: Destination, is_translated: bool) -> Option<Fate<'_>> {
        let (mut drops, mut may_accept, mut may_drop) = (self.policy_drops, false, None);
        for step in self.steps.iter().filter(|step| step.fits(to)) {
            let rule = &step.rule;
            let names_it = step.names_destination() || step.port.is_some();
            let is_for_all = step.is_always_reached && !rule.conditional;
            let is_for_prefix = step.destination.is_some() && !step.has_other_conditions;
            match rule.verdict {
                Verdict::Accept if names_it => return None,
                Verdict::Accept if is_for_all => return may_drop,
                Verdict::Accept if is_translated && rule.matches_dnat => return None,
                Verdict::Accept => may_accept |= rule.mark.is_some() || step.protocol.is_some(),
                Verdict::Refuse if names_it => return Some(Fate::Refused(&step.chain)),
                Verdict::Refuse if (is_for_all || is_for_prefix) && step.may_have_returned => {
                    may_drop = Some(Fate::MayReturn(&step.chain));
                }
                Verdict::Refuse if is_for_all => {
                    drops = true;
                    break;
                }
                _ => {}
            }
        }
        match (drops, may_accept) {
            (false, _) => may_drop,
            (true, true) => Some(Fate::Unknown(&self.name)),
            (true, false) => Some(Fate::NotAccepted(&self.name)),
        }
    }

    /// Fills `steps`, if the scope goes so far. `rules_of` gives the rules of a chain of its table.
    fn walk(
        mut self,
        scope: Scope,
        mut rules_of: impl FnMut(&str) -> Result<Vec<Rule>, Error>,
    ) -> Result<Self, Error> {
        if scope == Scope::Defaults {
            return Ok(self);
        }
        let entry = Step {
            chain: Rc::new(self.name.clone()),
            rule: Rc::default(),
            destination: None,
            protocol: None,
            port: None,
            has_other_conditions: false,
            is_always_reached: true,
            may_have_returned: false,
        };
        let mut waiting = Vec::from_iter(self.rules.iter().rev().filter_map(|it| entry.then(it)));
        let mut known = HashMap::new();
        for _ in 0..MAX_RULES {
            let Some(step) = waiting.pop() else { return Ok(self) };
            match &step.rule.verdict {
                _ if step.rule.is_for_other_protocol => {}
                Verdict::Jump(target) if is_service_chain(&self.name.table, target) => {}
                Verdict::Jump(target) => {
                    if !known.contains_key(target) {
                        known.insert(target.clone(), shared(rules_of(target)?));
                    }
                    let chain = Rc::new(ChainName { chain: target.clone(), ..self.name.clone() });
                    let (mut jump, start) = (Step { chain, ..step.clone() }, waiting.len());
                    for rule in &known[target] {
                        waiting.extend(jump.then(rule));
                        jump.may_have_returned |=
                            rule.conditional && rule.verdict == Verdict::Other && !rule.translates;
                    }
                    waiting[start..].reverse();
                }
                Verdict::Other if !step.rule.translates => {}
                _ => self.steps.push(step),
            }
        }
        let source = io::Error::other(format!("it leads to more than {MAX_RULES} rules"));
        Err(Error::Io { action: format!("follow {}", self.name), source })
    }
}

/// A rule, with the conditions of the jumps that lead to it added to its own.
#[derive(Clone)]
struct Step {
    chain: Rc<ChainName>,
    rule: Rc<Rule>,
    destination: Option<IpNet>,
    protocol: Option<Protocol>,
    port: Option<u16>,
    has_other_conditions: bool,
    /// Whether none of those jumps has a condition.
    is_always_reached: bool,
    /// Whether an earlier rule may be a `return` for some packets. That is how an allow-list is
    /// written, as in `ufw-not-local`. A [`Rule`] does not tell it from a rule that logs or marks.
    may_have_returned: bool,
}

impl Step {
    /// A rule that this jump leads to. None if no destination fits both.
    fn then(&self, rule: &Rc<Rule>) -> Option<Self> {
        let destination = match (self.destination, rule.destination) {
            (Some(outer), Some(inner)) if inner.contains(&outer) => Some(outer),
            (Some(outer), Some(inner)) if !outer.contains(&inner) => return None,
            (outer, inner) => inner.or(outer),
        };
        Some(Self {
            chain: self.chain.clone(),
            destination,
            protocol: rule.protocol.or(self.protocol),
            port: rule.port.or(self.port),
            has_other_conditions: self.has_other_conditions || rule.has_other_conditions,
            is_always_reached: self.is_always_reached && !self.rule.conditional,
            may_have_returned: self.may_have_returned,
            rule: rule.clone(),
        })
    }

    /// Its destination, if that is a single address.
    fn address(&self) -> Option<IpAddr> {
        self.destination.filter(|it| it.prefix_len() == it.max_prefix_len()).map(|it| it.addr())
    }

    /// A rule for one address is meant for its traffic, whatever else it asks. One for a prefix may
    /// be about a few packets only, unless it asks nothing that we cannot judge.
    fn names_destination(&self) -> bool {
        let is_plain = !self.has_other_conditions && !self.may_have_returned;
        self.address().is_some() || self.destination.is_some() && is_plain
    }

    fn fits(&self, to: Destination) -> bool {
        let holds = |prefix: IpNet| match to.ip {
            Address::One(ip) => prefix.contains(&ip),
            // A rule for one of the node's addresses says nothing of the others, and one for a
            // prefix with no port may be meant for the pods of a bridge.
            Address::Node(all) => {
                self.address().is_none()
                    && self.port.is_some()
                    && all.iter().any(|ip| prefix.contains(ip))
            }
        };
        self.protocol.is_none_or(|protocol| protocol == to.protocol)
            && self.port.is_none_or(|port| port == to.port)
            && self.destination.is_none_or(holds)
    }
}

/// Which base chains are read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    /// Those that do DNAT, or filter what got it.
    All,
    Dnat,
    /// The filters of input and forwarding, without the chains that they jump to.
    Defaults,
}

impl Scope {
    fn has(self, hook: u32, is_nat: bool) -> bool {
        match (hook as i32, is_nat) {
            (libc::NF_INET_PRE_ROUTING | libc::NF_INET_LOCAL_OUT, true) => self != Self::Defaults,
            (libc::NF_INET_LOCAL_IN | libc::NF_INET_FORWARD, false) => self != Self::Dnat,
            (libc::NF_INET_LOCAL_OUT, false) => self == Self::All,
            _ => false,
        }
    }
}

/// Reads one family's tables, or with None the tables for both.
pub(crate) fn read_nftables(family: Option<Family>, scope: Scope) -> Result<Vec<BaseChain>, Error> {
    let failed = cannot("read other programs' chains");
    let mut tables = ForeignTables::open(family).map_err(&failed)?;
    let listed = tables.chains(|it| {
        it.hook.is_some_and(|hook| scope.has(hook, it.is_nat))
            && ![TABLE_NAME, OWN_TABLE].contains(&&*it.table)
    });
    let read = |Chain { table, name: chain, hook, priority, is_nat, policy_drops, .. }| {
        let mut rules_of = |name: &str| tables.bare_rules(&table, name).map_err(&failed);
        let (hook, rules) = (hook.unwrap_or_default(), shared(rules_of(&chain)?));
        let is_iptables = legacy::TABLES.contains(&&*table) && BUILT_IN.contains(&&*chain);
        let program = family.filter(|_| is_iptables).map(|family| program(family, "nft"));
        let family = family.map_or("inet", keyword);
        let name = ChainName { program, family, table: table.clone(), chain };
        BaseChain { name, hook, priority, is_nat, policy_drops, rules, steps: Vec::new() }
            .walk(scope, rules_of)
    };
    listed.map_err(&failed)?.into_iter().map(read).collect()
}

pub(crate) fn read_legacy(family: Family, scope: Scope) -> Result<Vec<BaseChain>, Error> {
    let mut chains = Vec::new();
    for (name, priority) in [("nat", libc::NF_IP_PRI_NAT_DST), ("filter", libc::NF_IP_PRI_FILTER)] {
        let is_nat = name == "nat";
        let hooks = Vec::from_iter((0..).zip(BUILT_IN).filter(|it| scope.has(it.0, is_nat)));
        if hooks.is_empty() {
            continue;
        }
        let Some(table) = legacy::read(family, name)? else { continue };
        let rules_of = table.rules_by_chain();
        for (hook, chain) in hooks {
            let (program, family) = (Some(program(family, "legacy")), keyword(family));
            let name = ChainName { program, family, table: name.into(), chain: chain.into() };
            // The policy is the last of the rules.
            let (policy_drops, rules) = (false, shared(table.built_in_rules(hook as usize)));
            let chain =
                BaseChain { name, hook, priority, is_nat, policy_drops, rules, steps: Vec::new() };
            chains.push(chain.walk(scope, |name| Ok(rules_of(name)))?);
        }
    }
    Ok(chains)
}

fn shared(rules: Vec<Rule>) -> Vec<Rc<Rule>> {
    rules.into_iter().map(Rc::new).collect()
}

fn program(family: Family, back_end: &str) -> String {
    format!("{}tables-{back_end}", keyword(family))
}

/// The chains of iptables, by the numbers of their hooks.
const BUILT_IN: [&str; 4] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT"];
/// Bounds the walk, since a chain is entered once for each path that leads to it.
const MAX_RULES: usize = 20_000;
