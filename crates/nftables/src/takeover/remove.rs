//! Removes kube-proxy's own nftables table, and its Service rules in iptables-nft.

use std::collections::BTreeSet;

use kubelane_model::Family;
use kubelane_netlink::{Errno, Error as NetlinkError};

use super::{
    Error, Removed, cannot, marker,
    nft::{Batch, Chain, ForeignTables, RULE_HANDLE, Step},
    rule::{KUBE_POSTROUTING, Verdict, is_service_chain},
};
use crate::wire::{CHAIN_NAME, RULE_CHAIN};

/// Takes kube-proxy off the packet path in one small batch, however many Services it had.
pub fn unhook(family: Family, removed: &mut Removed) -> Result<(), Error> {
    let steps = ForeignTables::transact(family, "unhook kube-proxy's rules", plan_unhooking)?;
    count(&steps, family, removed);
    Ok(())
}

/// Counts what [`unhook`] would remove.
pub fn count_hooks(family: Family, removed: &mut Removed) -> Result<(), Error> {
    let steps = ForeignTables::read(family, "read kube-proxy's rules", plan_unhooking)?;
    count(&steps, family, removed);
    Ok(())
}

/// Counts what [`unhook`] and [`sweep`] would remove.
pub fn count_all(family: Family, removed: &mut Removed) -> Result<(), Error> {
    ForeignTables::read(family, "read kube-proxy's rules", |ruleset| {
        let unhooking = plan_unhooking(ruleset)?;
        count(&unhooking, family, removed);
        let all = ruleset.chains(|_| true)?.into_iter();
        let (theirs, others): (Vec<_>, Vec<_>) =
            all.partition(|chain| is_service_chain(&chain.table, &chain.name));
        let tables: BTreeSet<_> = theirs.iter().map(|chain| &chain.table).collect();
        let mut in_use = BTreeSet::new();
        for Chain { table, name: chain, .. } in others.iter().filter(|c| tables.contains(&c.table))
        {
            for (handle, rule) in ruleset.rules(table, chain)? {
                if let Verdict::Jump(target) = rule.verdict
                    && is_service_chain(table, &target)
                    && !unhooking.contains(&Removal::Jump { table, chain, handle })
                {
                    in_use.insert((table, target));
                }
            }
        }
        removed.iptables_nft.chains += theirs.len().saturating_sub(in_use.len());
        if any_has_rules(ruleset, &theirs)? {
            removed.iptables_nft.emptied += in_use.len();
        }
        Ok(())
    })
}

/// Empties the Service chains, then deletes those that nothing jumps to any more.
///
/// The kernel's count of each chain's uses tells which those are, so the rules, which can number
/// millions, are never read. The steps go by name, so others may write in between.
pub fn sweep(family: Family, removed: &mut Removed) -> Result<(), Error> {
    let action = format!("remove kube-proxy's iptables-nft chains for {family}");
    let failed = &cannot(action.clone());
    let mut ruleset = ForeignTables::open(family).map_err(failed)?;
    let mut flushed = false;
    for _ in 0..ROUNDS {
        let chains = ruleset.chains(|c| is_service_chain(&c.table, &c.name)).map_err(failed)?;
        let has_rules = any_has_rules(&mut ruleset, &chains).map_err(failed)?;
        let steps = plan_round(&chains, has_rules);
        if steps.is_empty() {
            removed.iptables_nft.emptied += if flushed { chains.len() } else { 0 };
            return Ok(());
        }
        flushed |= has_rules;
        for batch in steps.chunks(STEPS_PER_BATCH) {
            match ruleset.commit(batch, None) {
                Ok(()) if has_rules => {}
                Ok(()) => removed.iptables_nft.chains += batch.len(),
                // Another program deleted one of them, or jumps to it now: look again.
                Err(error) if matches!(error.errno(), Some(Errno::NOENT | Errno::BUSY)) => {}
                Err(error) => return Err(failed(error)),
            }
        }
    }
    Err(Error::Contended { action })
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Removal<'a> {
    OwnTable { leaves_marker: bool },
    Jump { table: &'a str, chain: &'a str, handle: u64 },
    Rules { table: &'a str, chain: &'a str },
    Chain { table: &'a str, chain: &'a str },
}

impl Step for Removal<'_> {
    fn encode(&self, batch: &mut Batch) {
        match *self {
            Self::OwnTable { leaves_marker } => {
                batch.add(libc::NFT_MSG_DELTABLE, 0, OWN_TABLE, |_| {});
                if leaves_marker {
                    marker::write(batch);
                }
            }
            Self::Jump { table, chain, handle } => {
                batch.add(libc::NFT_MSG_DELRULE, 0, table, |rule| {
                    rule.string(RULE_CHAIN, chain).be64(RULE_HANDLE, handle);
                });
            }
            Self::Rules { table, chain } => batch.add(libc::NFT_MSG_DELRULE, 0, table, |rules| {
                rules.string(RULE_CHAIN, chain);
            }),
            Self::Chain { table, chain } => batch.add(libc::NFT_MSG_DELCHAIN, 0, table, |body| {
                body.string(CHAIN_NAME, chain);
            }),
        }
    }
}

fn plan_unhooking(ruleset: &mut ForeignTables) -> Result<Vec<Removal<'static>>, NetlinkError> {
    let mut steps = Vec::new();
    if marker::has_kube_proxys_table(ruleset)? {
        steps.push(Removal::OwnTable { leaves_marker: marker::is_wanted(ruleset)? });
    }
    for (table, chain) in BUILT_IN_CHAINS {
        let rules = ruleset.rules(table, chain)?;
        let jumps = rules.iter().filter(|(_, rule)| rule.is_service_jump(table));
        steps.extend(jumps.map(|&(handle, _)| Removal::Jump { table, chain, handle }));
    }
    let (table, chain) = ("nat", KUBE_POSTROUTING);
    let hairpins = ruleset.rules(table, chain)?.into_iter().filter(|(_, it)| it.is_ipvs_hairpin);
    steps.extend(hairpins.map(|(handle, _)| Removal::Jump { table, chain, handle }));
    Ok(steps)
}

fn count(unhooking: &[Removal], family: Family, removed: &mut Removed) {
    for step in unhooking {
        match step {
            Removal::OwnTable { .. } => removed.tables.push(family),
            _ => removed.iptables_nft.jumps += 1,
        }
    }
}

/// A round either empties chains or deletes them.
fn plan_round(chains: &[Chain], has_rules: bool) -> Vec<Removal<'_>> {
    // A set, because a chain can be listed twice.
    let mut steps = BTreeSet::new();
    for Chain { table, name: chain, uses, .. } in chains {
        steps.extend(match (has_rules, uses) {
            (true, 1..) => Some(Removal::Rules { table, chain }),
            (false, 0) => Some(Removal::Chain { table, chain }),
            _ => None,
        });
    }
    steps.into_iter().collect()
}

fn any_has_rules(ruleset: &mut ForeignTables, chains: &[Chain]) -> Result<bool, NetlinkError> {
    // The newest chains are the short ones.
    for chain in chains.iter().rev().filter(|chain| chain.uses > 0) {
        if !ruleset.rules(&chain.table, &chain.name)?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

pub const OWN_TABLE: &str = "kube-proxy";
const BUILT_IN_CHAINS: [(&str, &str); 5] = [
    ("nat", "PREROUTING"),
    ("nat", "OUTPUT"),
    ("filter", "INPUT"),
    ("filter", "FORWARD"),
    ("filter", "OUTPUT"),
];
/// Three do it, unless another program interferes.
const ROUNDS: usize = 10;
/// Under 150 kB, which a stock kernel lets anyone send. Other writers get a turn in between.
const STEPS_PER_BATCH: usize = 2000;
