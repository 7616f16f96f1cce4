//! Reads and writes other programs' nftables tables, iptables-nft's among them.

use std::{thread, time::Duration};

use kubelane_model::{Backend, Family};
use kubelane_netlink::{Attribute, Attributes, Errno, Error as NetlinkError, Writer, flags::DUMP};

use super::{
    Error, cannot,
    rule::{Rule, Verdict, until_nul},
};
use crate::wire::{
    self, CHAIN_HOOK, CHAIN_NAME, CHAIN_POLICY, CMP_DATA, DATA_VALUE, DATA_VERDICT,
    EXPRESSION_DATA, EXPRESSION_NAME, HOOK_NUMBER, IMMEDIATE_DATA, RULE_CHAIN, RULE_EXPRESSIONS,
    STATUS_DNAT, TABLE, VERDICT_CHAIN, VERDICT_CODE, family_number, inside, message_kind, read_ip,
    read_text, read_value,
};
use crate::{kernel::Kernel, step::name_elements};

/// One family's part of the ruleset.
pub struct ForeignTables {
    kernel: Kernel,
    family: u8,
}

pub struct Chain {
    pub table: String,
    pub name: String,
    /// Its rules, plus the jumps to it.
    pub uses: u32,
    pub hook: Option<u32>,
    pub priority: i32,
    pub is_nat: bool,
    pub policy_drops: bool,
}

/// A change to the ruleset.
pub trait Step {
    fn encode(&self, batch: &mut Batch);
}

impl<F: Fn(&mut Batch)> Step for F {
    fn encode(&self, batch: &mut Batch) {
        self(batch);
    }
}

pub struct Batch {
    writer: Writer,
    family: u8,
}

impl Batch {
    /// Appends a message about `table`.
    pub fn add(&mut self, kind: i32, flags: u16, table: &str, body: impl FnOnce(&mut Writer)) {
        self.writer.message(message_kind(kind), flags, &[self.family, 0, 0, 0], |message| {
            body(message.string(TABLE, table));
        });
    }
}

impl ForeignTables {
    /// With None, the tables that see both families.
    pub fn open(family: impl Into<Option<Family>>) -> Result<Self, NetlinkError> {
        let family = family.into().map_or(libc::NFPROTO_INET as u8, family_number);
        Ok(Self { kernel: Kernel::open()?, family })
    }

    /// `action` says, for an error, what was tried.
    pub fn read<T>(
        family: Family,
        action: &str,
        read: impl FnOnce(&mut Self) -> Result<T, NetlinkError>,
    ) -> Result<T, Error> {
        let outcome = Self::open(family).and_then(|mut ruleset| read(&mut ruleset));
        outcome.map_err(cannot(format!("{action} for {family}")))
    }

    /// Plans and commits one batch, and starts again if the ruleset changed in between.
    /// Returns the steps that were applied; with none, nothing was written.
    pub fn transact<S: Step>(
        family: Family,
        action: &str,
        plan: impl Fn(&mut Self) -> Result<Vec<S>, NetlinkError>,
    ) -> Result<Vec<S>, Error> {
        let action = format!("{action} for {family}");
        let failed = &cannot(action.clone());
        let mut ruleset = Self::open(family).map_err(failed)?;
        for attempt in 0..ATTEMPTS {
            let generation = ruleset.kernel.generation().map_err(failed)?;
            let outcome = plan(&mut ruleset).and_then(|steps| {
                ruleset.commit(&steps, Some(generation))?;
                Ok(steps)
            });
            match outcome {
                Err(error) if error.errno() == Some(Errno::RESTART) => {
                    thread::sleep(Duration::from_millis(attempt));
                }
                outcome => return outcome.map_err(failed),
            }
        }
        Err(Error::Contended { action })
    }

    /// Applies all of `steps` or none. Given a generation, it fails if that has moved.
    pub fn commit(&mut self, steps: &[impl Step], since: Option<u32>) -> Result<(), NetlinkError> {
        if steps.is_empty() {
            return Ok(());
        }
        let mut batch = Batch { writer: Writer::new(), family: self.family };
        wire::begin_batch(&mut batch.writer, since);
        for step in steps {
            step.encode(&mut batch);
        }
        wire::end_batch(&mut batch.writer);
        self.kernel.reserve(batch.writer.len())?;
        self.kernel.commit(&batch.writer)
    }

    pub fn has_table(&mut self, table: &str) -> Result<bool, NetlinkError> {
        let request = wire::query(self.family, libc::NFT_MSG_GETTABLE, 0, &[(TABLE, table)]);
        Ok(self.kernel.get(&request, |_| Some(()))?.is_some())
    }

    /// Looks one chain up by name, at a cost that does not depend on the others.
    pub fn chain(&mut self, table: &str, name: &str) -> Result<Option<Chain>, NetlinkError> {
        let names = [(TABLE, table), (CHAIN_NAME, name)];
        let request = wire::query(self.family, libc::NFT_MSG_GETCHAIN, 0, &names);
        self.kernel.get(&request, decode_chain)
    }

    /// Lists the chains that are `wanted`. A busy ruleset may never hold still for a long list,
    /// so a chain can be missed or repeated if another program writes meanwhile.
    pub fn chains(&mut self, wanted: impl Fn(&Chain) -> bool) -> Result<Vec<Chain>, NetlinkError> {
        let request = wire::query(self.family, libc::NFT_MSG_GETCHAIN, DUMP, &[]);
        let mut chains = Vec::new();
        self.kernel.dump(&request, |reply| chains.extend(decode_chain(reply).filter(&wanted)))?;
        Ok(chains)
    }

    /// A chain's rules and their handles; none if it does not exist.
    pub fn rules(&mut self, table: &str, chain: &str) -> Result<Vec<(u64, Rule)>, NetlinkError> {
        let names = [(TABLE, table), (RULE_CHAIN, chain)];
        let request = wire::query(self.family, libc::NFT_MSG_GETRULE, DUMP, &names);
        let mut rules = Vec::new();
        let family = if self.family == family_number(Family::V6) { Family::V6 } else { Family::V4 };
        self.kernel.dump(&request, |reply| rules.extend(decode_rule(family, reply)))?;
        Ok(rules)
    }

    /// The same without the handles.
    pub fn bare_rules(&mut self, table: &str, chain: &str) -> Result<Vec<Rule>, NetlinkError> {
        Ok(self.rules(table, chain)?.into_iter().map(|(_, rule)| rule).collect())
    }

    /// Streams a set. While the set changes, an element may be missed or repeated.
    pub fn elements(
        &mut self,
        table: &str,
        set: &str,
        mut each: impl FnMut(Attributes),
    ) -> Result<(), NetlinkError> {
        let names = [(TABLE, table), (wire::SET_NAME, set)];
        let request = wire::query(self.family, libc::NFT_MSG_GETSETELEM, DUMP, &names);
        self.kernel.dump(&request, |reply| {
            inside(&reply, wire::SET_ELEMENTS).for_each(|element| each(element.nested()));
        })
    }

    /// What a verdict map has for a key.
    pub fn verdict(&mut self, table: &str, map: &str, key: &[u8]) -> Result<Verdict, NetlinkError> {
        let mut request = Batch { writer: Writer::new(), family: self.family };
        request.add(libc::NFT_MSG_GETSETELEM, 0, table, |message| {
            name_elements(message, map, [key], |key, item| {
                wire::value(item, wire::ELEMENT_KEY, key)
            });
        });
        let found = self.kernel.get(&request.writer, |reply| {
            let element = inside(&reply, wire::SET_ELEMENTS).next()?.nested();
            Some(decode_verdict(&inside(&element, wire::ELEMENT_DATA)))
        });
        Ok(found?.unwrap_or_default())
    }
}

/// The family as `nft` spells it.
pub fn keyword(family: Family) -> &'static str {
    if family == Family::V4 { "ip" } else { "ip6" }
}

fn decode_chain(chain: Attributes) -> Option<Chain> {
    Some(Chain {
        table: chain.get(TABLE)?.string()?.into(),
        name: chain.get(CHAIN_NAME)?.string()?.into(),
        uses: chain.get(CHAIN_USE)?.be32()?,
        hook: inside(&chain, CHAIN_HOOK).get(HOOK_NUMBER).and_then(Attribute::be32),
        priority: number(&inside(&chain, CHAIN_HOOK), wire::HOOK_PRIORITY).unwrap_or(0),
        is_nat: read_text(&chain, wire::CHAIN_TYPE) == Some("nat"),
        policy_drops: number(&chain, CHAIN_POLICY) == Some(libc::NF_DROP),
    })
}

fn decode_rule(family: Family, attributes: Attributes) -> Option<(u64, Rule)> {
    let mut rule = Rule::default();
    // Where `nft` and early iptables-nft keep a comment: type 0, length, text.
    if let Some([0, _, comment @ ..]) = attributes.get(RULE_USERDATA).map(|data| data.value) {
        rule.note_comment(comment);
    }
    let (mut reads_status, mut reads_mark, mut reads_port) = (false, false, false);
    let (mut reads_protocol, mut reads_family, mut constants) = (false, false, Vec::new());
    // The family of the destination address that was just loaded, and the mask that it has got.
    let mut destination: Option<(Family, Option<&[u8]>)> = None;
    for expression in inside(&attributes, RULE_EXPRESSIONS).map(Attribute::nested) {
        let data = inside(&expression, EXPRESSION_DATA);
        let bytes = |kind| data.get(kind).map_or(&[][..], |attribute| attribute.value);
        match expression.get(EXPRESSION_NAME).and_then(Attribute::string).unwrap_or_default() {
            "counter" | "log" => {}
            "immediate" => {
                rule.verdict = decode_verdict(&inside(&data, IMMEDIATE_DATA));
                constants.extend(read_value(&data, IMMEDIATE_DATA));
            }
            "reject" => rule.verdict = Verdict::Refuse,
            "target" => rule.note_target(family, until_nul(bytes(XT_NAME)), bytes(XT_INFO)),
            "match" => {
                let revision = number(&data, XT_REVISION).unwrap_or(0) as u32;
                rule.note_match(until_nul(bytes(XT_NAME)), revision, bytes(XT_INFO));
            }
            name => {
                rule.conditional = true;
                rule.translates |= matches!(name, "nat" | "redir");
                rule.redirects |= name == "redir";
                let is_equality = name == "cmp" && number(&data, CMP_OP) == Some(libc::NFT_CMP_EQ);
                if reads_status && name == "bitwise" {
                    let mask =
                        inside(&data, BITWISE_MASK).get(DATA_VALUE).and_then(Attribute::ne32);
                    rule.matches_dnat |= mask.is_some_and(|mask| mask & STATUS_DNAT != 0);
                }
                if reads_mark && name == "bitwise" {
                    // A test keeps the mark's bits; setting them keeps the others, and flips these.
                    let flipped = read_value(&data, BITWISE_XOR).filter(|bits| *bits != [0; 4]);
                    rule.note_mark(flipped.or(read_value(&data, BITWISE_MASK)).unwrap_or_default());
                }
                let compared = read_value(&data, CMP_DATA).filter(|_| is_equality);
                if let Some(port) = compared.filter(|_| reads_port) {
                    rule.port = port.try_into().ok().map(u16::from_be_bytes);
                }
                // For a prefix of whole bytes, only those are loaded.
                if let Some(((family, mask), address)) = destination.zip(compared) {
                    rule.note_destination(
                        family,
                        address,
                        mask.unwrap_or(&vec![0xff; address.len()]),
                    );
                }
                if let Some(&[number]) = compared.filter(|_| reads_protocol) {
                    rule.note_protocol(number);
                }
                let is_known =
                    reads_port || reads_protocol || reads_family || destination.is_some();
                rule.has_other_conditions |= match name {
                    "payload" | "meta" | "ct" | "bitwise" | "nat" | "redir" => false,
                    _ => !(is_equality && is_known),
                };
                // A constant is loaded just before the statement that uses it.
                match (name, &std::mem::take(&mut constants)[..]) {
                    ("lookup", _) => rule.list = read_text(&data, LOOKUP_SET).map(String::from),
                    ("nat", [ip, rest @ ..]) => rule.dnat = decode_nat(&data, ip, rest),
                    _ => {}
                }
                let place = [PAYLOAD_BASE, PAYLOAD_OFFSET].map(|kind| number(&data, kind));
                reads_port = name == "payload" && place == DESTINATION_PORT.map(Some);
                let in_header = |at| name == "payload" && place == [NETWORK_HEADER, at].map(Some);
                // By the offset, since a table of the family `inet` has rules for both.
                destination = match destination {
                    _ if in_header(16) => Some((Family::V4, None)),
                    _ if in_header(24) => Some((Family::V6, None)),
                    Some((family, None)) if name == "bitwise" => {
                        Some((family, read_value(&data, BITWISE_MASK)))
                    }
                    _ => None,
                };
                let is_meta = |key| name == "meta" && number(&data, META_KEY) == Some(key);
                reads_protocol = in_header(if family == Family::V4 { 9 } else { 6 })
                    || is_meta(libc::NFT_META_L4PROTO);
                reads_family = is_meta(libc::NFT_META_NFPROTO);
                reads_mark = is_meta(libc::NFT_META_MARK);
                reads_status = name == "ct" && number(&data, CT_KEY) == Some(libc::NFT_CT_STATUS);
            }
        }
    }
    Some((attributes.get(RULE_HANDLE)?.be64()?, rule))
}

/// None for a range of addresses, whose ends are in two registers.
fn decode_nat(nat: &Attributes, ip: &[u8], ports: &[&[u8]]) -> Option<Backend> {
    let is_one = number(nat, NAT_FIRST_ADDRESS) == number(nat, NAT_LAST_ADDRESS);
    let port = ports.first().and_then(|port| port.first_chunk().copied());
    Some(Backend { ip: read_ip(ip).filter(|_| is_one)?, port: port.map_or(0, u16::from_be_bytes) })
}

fn decode_verdict(data: &Attributes) -> Verdict {
    let verdict = inside(data, DATA_VERDICT);
    match (number(&verdict, VERDICT_CODE), verdict.get(VERDICT_CHAIN).and_then(Attribute::string)) {
        (_, Some(chain)) => Verdict::Jump(chain.into()),
        (Some(libc::NF_ACCEPT), _) => Verdict::Accept,
        (Some(libc::NF_DROP), _) => Verdict::Refuse,
        _ => Verdict::Other,
    }
}

fn number(attributes: &Attributes, kind: u16) -> Option<i32> {
    attributes.get(kind)?.be32().map(u32::cast_signed)
}

/// With the growing pauses between them, five seconds.
const ATTEMPTS: u64 = 100;
const NETWORK_HEADER: i32 = libc::NFT_PAYLOAD_NETWORK_HEADER;
const DESTINATION_PORT: [i32; 2] = [libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2];

// Further attribute numbers of linux/netfilter/nf_tables.h and nf_tables_compat.h.
const CHAIN_USE: u16 = 6;
pub const CHAIN_COUNTERS: u16 = 8;
pub const COUNTER_BYTES: u16 = 1;
pub const COUNTER_PACKETS: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
const RULE_USERDATA: u16 = 7;
const CMP_OP: u16 = 2;
const BITWISE_MASK: u16 = 4;
const BITWISE_XOR: u16 = 5;
const PAYLOAD_BASE: u16 = 2;
const PAYLOAD_OFFSET: u16 = 3;
const NAT_FIRST_ADDRESS: u16 = 3;
const NAT_LAST_ADDRESS: u16 = 4;
const LOOKUP_SET: u16 = 1;
const META_KEY: u16 = 2;
const CT_KEY: u16 = 2;
pub const XT_NAME: u16 = 1;
pub const XT_REVISION: u16 = 2;
pub const XT_INFO: u16 = 3;
