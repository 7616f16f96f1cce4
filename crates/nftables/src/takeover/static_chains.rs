//! Keeps the iptables chains that hosts expect of kube-proxy's iptables and IPVS modes.
//!
//! An accept in our own table cannot undo a drop in a firewall's. So these chains must be in the
//! firewall's table, in whichever back end of iptables that is.

mod nft;
pub(super) mod wanted;

use std::{collections::BTreeSet, fmt};

use kubelane_model::{Action, Family, HealthCheckChanges, plan::Change};

use self::wanted::Wanted;
use super::{Error, cannot, legacy, nft::ForeignTables, rule::Rule};
use crate::kernel::Kernel;

/// What `KUBE-FORWARD`, `KUBE-NODEPORTS` and `KUBE-MARK-MASQ` are to hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StaticChains {
    /// The masquerade mask, such as `0x4000`.
    pub mark: u32,
    /// The health check node ports of each family.
    pub health_ports: [BTreeSet<u16>; 2],
    /// Otherwise only the chains that kube-proxy left are kept right, and none is added.
    pub create: bool,
}

impl StaticChains {
    /// Puts right what is missing or wrong, and returns those chains.
    pub fn ensure(&self, families: &[Family]) -> Result<Vec<StaticChain>, Error> {
        self.reconcile(families, false)
    }

    /// The chains that [`Self::ensure`] would write now.
    pub fn diff(&self, families: &[Family]) -> Result<Vec<StaticChain>, Error> {
        self.reconcile(families, true)
    }

    /// Opens and closes health check node ports. Returns whether that changed any.
    pub fn follow(&mut self, changes: &HealthCheckChanges) -> bool {
        let mut changed = false;
        for (port, check) in changes {
            for (family, ports) in self.health_ports.iter_mut().enumerate() {
                let is_open = check.as_ref().is_some_and(|it| it.local_ready[family].is_some());
                changed |= if is_open { ports.insert(*port) } else { ports.remove(port) };
            }
        }
        changed
    }

    fn reconcile(&self, families: &[Family], dry_run: bool) -> Result<Vec<StaticChain>, Error> {
        let in_use = legacy::is_in_use(families);
        let on_legacy = matches!(in_use, Ok(true));
        let (mut written, mut failure) = (Vec::new(), in_use.err());
        for &family in families {
            let wanted = wanted::chains(self, family);
            let plan_repairs = |rules: &mut ForeignTables| {
                nft::plan_repairs(rules, &wanted, self.create, on_legacy)
            };
            let in_nft = if dry_run {
                ForeignTables::read(family, "read the iptables-nft chains", plan_repairs)
            } else {
                ForeignTables::transact(
                    family,
                    "write kube-proxy's static chains in iptables-nft",
                    plan_repairs,
                )
            };
            let in_legacy = legacy::repair(family, &wanted, self.create && on_legacy, dry_run);
            // A back end that is stuck must not keep the other's firewall closed.
            for (back_end, outcome) in [(BackEnd::Nft, in_nft), (BackEnd::Legacy, in_legacy)] {
                let describe = |Repair { chain, is_new, .. }| StaticChain {
                    name: chain.name,
                    family,
                    back_end,
                    is_new,
                };
                match outcome {
                    Ok(repairs) => written.extend(repairs.into_iter().map(describe)),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
        }
        failure.map_or(Ok(written), Err)
    }
}

/// Changes whenever a rule is added to or removed from either back end, and reads no rule.
#[derive(PartialEq)]
pub struct Revision {
    generation: u32,
    legacy: Vec<legacy::TableSize>,
}

impl Revision {
    pub fn read(families: &[Family]) -> Result<Self, Error> {
        let generation = Kernel::open().and_then(|mut kernel| kernel.generation());
        let generation = generation.map_err(cannot("read the ruleset"))?;
        Ok(Self { generation, legacy: legacy::table_sizes(families)? })
    }
}

/// A chain that is written.
#[derive(Debug, PartialEq)]
pub struct StaticChain {
    pub name: &'static str,
    pub family: Family,
    pub back_end: BackEnd,
    /// Otherwise its rules or the jump to it are put right.
    pub is_new: bool,
}

impl StaticChain {
    pub fn change(&self) -> Change {
        let action = if self.is_new { Action::Create } else { Action::Update };
        let place = format!("{}, in {}", self.family, self.back_end);
        Change::new(action, "iptables chain", self.name).detail(place)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackEnd {
    Nft,
    Legacy,
}

impl fmt::Display for BackEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Nft { "iptables-nft" } else { "iptables-legacy" })
    }
}

/// A chain as a back end has it.
pub(crate) struct Found {
    pub rules: Vec<Rule>,
    /// From anywhere: an operator may have moved the jump into a chain of their own.
    pub is_jumped_to: bool,
}

/// What one chain needs.
pub(crate) struct Repair<'a> {
    pub chain: &'a Wanted,
    pub is_new: bool,
    pub needs_rules: bool,
    pub needs_jump: bool,
    /// iptables-nft makes a built-in chain only when it is first used.
    pub needs_hook: bool,
}

impl<'a> Repair<'a> {
    /// None if nothing is to be written.
    pub fn plan(chain: &'a Wanted, found: Option<Found>, create: bool) -> Option<Self> {
        let is_new = found.is_none();
        let needs_rules = found.as_ref().map_or(create, |found| !chain.is_met_by(&found.rules));
        let needs_jump =
            create && chain.jump.is_some() && !found.is_some_and(|found| found.is_jumped_to);
        let repair = Self { chain, is_new, needs_rules, needs_jump, needs_hook: false };
        (needs_rules || needs_jump).then_some(repair)
    }
}
