//! The static chains in iptables-nft.

use kubelane_model::{Family, Protocol};
use kubelane_netlink::{
    Error as NetlinkError, Writer,
    flags::{APPEND, CREATE},
};

use super::{
    Found, Repair,
    wanted::{Entrance, Extension, Target, Wanted, XtRule},
};
use crate::{
    takeover::{
        Error,
        nft::{self, Batch, Ruleset, Step},
    },
    wire,
};

/// Commits what `survey` finds, unless the ruleset changes in between.
pub fn repair<'a>(
    family: Family,
    survey: impl Fn(&mut Ruleset) -> Result<Vec<Repair<'a>>, NetlinkError>,
) -> Result<Vec<Repair<'a>>, Error> {
    Ruleset::transact(family, "write kube-proxy's static chains in iptables-nft", survey)
}

/// Reads only the wanted chains. On a host that uses legacy iptables no table is made here: other
/// programs choose their back end by which one has tables.
pub fn survey<'a>(
    ruleset: &mut Ruleset,
    wanted: &'a [Wanted],
    create: bool,
    on_legacy: bool,
) -> Result<Vec<Repair<'a>>, NetlinkError> {
    let mut repairs = Vec::new();
    for chain in wanted {
        let create = create && (!on_legacy || ruleset.has_table(chain.table)?);
        let Some(mut repair) = Repair::plan(chain, find(ruleset, chain)?, create) else { continue };
        if let Some(entrance) = &chain.entrance {
            repair.needs_hook = ruleset.chain(chain.table, entrance.chain)?.is_none();
        }
        repairs.push(repair);
    }
    Ok(repairs)
}

fn find(ruleset: &mut Ruleset, wanted: &Wanted) -> Result<Option<Found>, NetlinkError> {
    let Some(chain) = ruleset.chain(wanted.table, wanted.name)? else { return Ok(None) };
    let rules = ruleset.rules(wanted.table, wanted.name)?;
    let is_jumped_to = chain.uses as usize > rules.len();
    Ok(Some(Found { rules: rules.into_iter().map(|(_, rule)| rule).collect(), is_jumped_to }))
}

impl Step for Repair<'_> {
    fn encode(&self, batch: &mut Batch) {
        let Wanted { table, name, rules, entrance } = self.chain;
        if self.is_new {
            // This leaves an existing table as it is.
            batch.add(libc::NFT_MSG_NEWTABLE, CREATE, table, |_| {});
            batch.add(libc::NFT_MSG_NEWCHAIN, CREATE, table, |chain| {
                chain.string(wire::CHAIN_NAME, name);
            });
        }
        if self.needs_rules {
            batch
                .add(libc::NFT_MSG_DELRULE, 0, table, |all| _ = all.string(wire::RULE_CHAIN, name));
            rules.iter().for_each(|rule| add_rule(batch, APPEND, table, name, rule));
        }
        if let Some(entrance) = entrance.as_ref().filter(|_| self.needs_jump) {
            if self.needs_hook {
                add_hook(batch, table, entrance);
            }
            add_rule(batch, 0, table, entrance.chain, &entrance.rule);
        }
    }
}

fn add_hook(batch: &mut Batch, table: &str, entrance: &Entrance) {
    batch.add(libc::NFT_MSG_NEWCHAIN, CREATE, table, |chain| {
        chain.string(wire::CHAIN_NAME, entrance.chain).string(wire::CHAIN_TYPE, "filter");
        chain.nested(wire::CHAIN_HOOK, |hook| {
            hook.be32(wire::HOOK_NUMBER, entrance.hook).be32(wire::HOOK_PRIORITY, 0);
        });
        chain.nested(nft::CHAIN_COUNTERS, |counters| {
            counters.be64(nft::COUNTER_BYTES, 0).be64(nft::COUNTER_PACKETS, 0);
        });
    });
}

fn add_rule(batch: &mut Batch, flags: u16, table: &str, chain: &str, rule: &XtRule) {
    batch.add(libc::NFT_MSG_NEWRULE, CREATE | flags, table, |message| {
        message.string(wire::RULE_CHAIN, chain);
        if rule.is_tcp {
            // The kernel takes the match `tcp` only in a rule that says so here.
            message.nested(RULE_COMPAT, |compat| {
                compat.be32(COMPAT_PROTOCOL, libc::IPPROTO_TCP as u32).be32(COMPAT_FLAGS, 0);
            });
        }
        message.nested(wire::RULE_EXPRESSIONS, |list| expressions(list, rule));
    });
}

fn expressions(list: &mut Writer, rule: &XtRule) {
    if rule.is_tcp {
        // The test is the same in both families.
        let is_tcp = wire::rule::Rule::new(Family::V4).carrying(Protocol::Tcp);
        list.raw(is_tcp.as_bytes());
    }
    rule.matches.iter().for_each(|one| extension(list, "match", one));
    // Every iptables rule counts its packets.
    expression(list, "counter", |_| {});
    match &rule.target {
        Target::Accept => verdict(list, libc::NF_ACCEPT, None),
        Target::Jump(chain) => verdict(list, libc::NFT_JUMP, Some(chain)),
        Target::Extension(target) => extension(list, "target", target),
    }
}

fn extension(list: &mut Writer, kind: &str, extension: &Extension) {
    expression(list, kind, |data| {
        data.string(nft::XT_NAME, extension.name).be32(nft::XT_REVISION, extension.revision.into());
        data.bytes(nft::XT_INFO, &extension.data);
    });
}

fn verdict(list: &mut Writer, code: i32, chain: Option<&str>) {
    expression(list, "immediate", |immediate| {
        immediate.be32(nft::IMMEDIATE_REGISTER, libc::NFT_REG_VERDICT as u32);
        wire::verdict(immediate, nft::IMMEDIATE_DATA, code, chain);
    });
}

fn expression(list: &mut Writer, name: &str, data: impl FnOnce(&mut Writer)) {
    list.nested(wire::LIST_ELEMENT, |element| {
        element.string(wire::EXPRESSION_NAME, name).nested(wire::EXPRESSION_DATA, data);
    });
}

const RULE_COMPAT: u16 = 5;
const COMPAT_PROTOCOL: u16 = 1;
const COMPAT_FLAGS: u16 = 2;
