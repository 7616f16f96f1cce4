//! The static chains in iptables-nft.

use kubelane_model::{Family, Protocol};
use kubelane_netlink::{
    Error as NetlinkError,
    flags::{APPEND, CREATE},
};

use super::{
    Found, Repair,
    wanted::{Extension, HookJump, Target, Wanted, XtRule},
};
use crate::{
    takeover::nft::{self, Batch, ForeignTables, Step},
    wire::{self, rule::Rule},
};

/// Reads only the wanted chains. On a host that uses legacy iptables no table is made here: other
/// programs choose their back end by which one has tables.
pub fn plan_repairs<'a>(
    ruleset: &mut ForeignTables,
    wanted: &'a [Wanted],
    create: bool,
    on_legacy: bool,
) -> Result<Vec<Repair<'a>>, NetlinkError> {
    let mut repairs = Vec::new();
    for chain in wanted {
        let create = create && (!on_legacy || ruleset.has_table(chain.table)?);
        let Some(mut repair) = Repair::plan(chain, find(ruleset, chain)?, create) else { continue };
        if let Some(jump) = &chain.jump {
            repair.needs_hook = ruleset.chain(chain.table, jump.chain)?.is_none();
        }
        repairs.push(repair);
    }
    Ok(repairs)
}

fn find(ruleset: &mut ForeignTables, wanted: &Wanted) -> Result<Option<Found>, NetlinkError> {
    let Some(chain) = ruleset.chain(wanted.table, wanted.name)? else { return Ok(None) };
    let rules = ruleset.bare_rules(wanted.table, wanted.name)?;
    let is_jumped_to = chain.uses as usize > rules.len();
    Ok(Some(Found { rules, is_jumped_to }))
}

impl Step for Repair<'_> {
    fn encode(&self, batch: &mut Batch) {
        let Wanted { table, name, rules, jump } = self.chain;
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
            for rule in rules {
                add_rule(batch, APPEND, table, name, rule);
            }
        }
        if let Some(jump) = jump.as_ref().filter(|_| self.needs_jump) {
            if self.needs_hook {
                add_hook(batch, table, jump);
            }
            add_rule(batch, 0, table, jump.chain, &jump.rule);
        }
    }
}

fn add_hook(batch: &mut Batch, table: &str, jump: &HookJump) {
    batch.add(libc::NFT_MSG_NEWCHAIN, CREATE, table, |chain| {
        chain.string(wire::CHAIN_NAME, jump.chain).string(wire::CHAIN_TYPE, "filter");
        chain.nested(wire::CHAIN_HOOK, |hook| {
            hook.be32(wire::HOOK_NUMBER, jump.hook).be32(wire::HOOK_PRIORITY, 0);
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
        message.nested(wire::RULE_EXPRESSIONS, |list| _ = list.raw(expressions(rule).as_bytes()));
    });
}

fn expressions(rule: &XtRule) -> Rule {
    // These expressions are the same in both families.
    let mut built = Rule::new(Family::V4);
    if rule.is_tcp {
        built = built.with_protocol(Protocol::Tcp);
    }
    built = rule.matches.iter().fold(built, |built, one| with_extension(built, "match", one));
    // Every iptables rule counts its packets.
    built = built.expression("counter", |_| {});
    match &rule.target {
        Target::Accept => built.accept(),
        Target::Jump(chain) => built.jump(chain),
        Target::Extension(target) => with_extension(built, "target", target),
    }
}

fn with_extension(rule: Rule, kind: &str, extension: &Extension) -> Rule {
    rule.expression(kind, |data| {
        data.string(nft::XT_NAME, extension.name).be32(nft::XT_REVISION, extension.revision.into());
        data.bytes(nft::XT_INFO, &extension.data);
    })
}

const RULE_COMPAT: u16 = 5;
const COMPAT_PROTOCOL: u16 = 1;
const COMPAT_FLAGS: u16 = 2;
