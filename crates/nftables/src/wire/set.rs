//! The table's sets and maps, and how each is declared.

use std::{array, sync::LazyLock};

use kubelane_model::Family;
use kubelane_netlink::{Attributes, Writer};

use super::{SET_NAME, address_bytes, read_number};
use crate::{MAX_COUNTED, affinity::SHARDS, ranges};

macro_rules! sets {
    ($($(#[$doc:meta])* $set:ident = $name:literal,)*) => {
        /// A frontend's key is its address, protocol and port. A node port's address is all zeros.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Set {
            $($(#[$doc])* $set,)*
            /// Frontend and an admitted [range](crate::ranges) of this prefix length.
            SourceRanges(u8),
            /// Client and port number, to the id of its backend, in this shard. Filled by packets.
            Clients(u8),
        }

        impl Set {
            const UNNUMBERED: [Self; [$($name),*].len()] = [$(Self::$set),*];

            pub fn name(self) -> &'static str {
                static RANGES: LazyLock<[String; 129]> = LazyLock::new(|| numbered("allowed"));
                static CLIENTS: LazyLock<[String; SHARDS as usize]> =
                    LazyLock::new(|| numbered("affinity-clients"));
                match self {
                    $(Self::$set => $name,)*
                    Self::SourceRanges(length) => &RANGES[usize::from(length)],
                    Self::Clients(shard) => &CLIENTS[usize::from(shard)],
                }
            }
        }
    };
}

fn numbered<const N: usize>(stem: &str) -> [String; N] {
    array::from_fn(|number| format!("{stem}-{number}"))
}

// The names are part of the stored format. A frontend joins the sets in this order.
sets! {
    /// Frontend and slot, to a backend.
    Backends = "backends",
    /// Frontend and the size class of one of its lists.
    Sizes = "sizes",
    /// Frontend with affinity and a backend's number, to that backend, if it is in the main list.
    AffinityBackends = "affinity-backends",
    /// The same for the list for outside clients.
    AffinityOutsideBackends = "affinity-outside-backends",
    /// Frontend with affinity and a backend, to that backend's id.
    AffinityIds = "affinity-ids",
    /// Frontend with affinity, to its port's number and timeout.
    AffinityPorts = "affinity-ports",
    /// Frontend and a slot of its hash table, to a backend.
    Hashed = "hashed",
    /// Frontend and a turn of its round robin, to a backend.
    Turns = "turns",
    /// The same maps for [port ranges](crate::port_blocks), whose backends have no port.
    RangeBackends = "range-backends",
    RangeAffinityBackends = "range-affinity-backends",
    RangeAffinityOutsideBackends = "range-affinity-outside-backends",
    RangeHashed = "range-hashed",
    RangeTurns = "range-turns",
    RangeAffinityIds = "range-affinity-ids",
    RangeAffinityPorts = "range-affinity-ports",
    /// Address, protocol, and the first and last port of one of its ranges.
    PortRanges = "port-ranges",
    /// Address, protocol, and the first port and size of a block of its port ranges.
    PortBlocks = "port-blocks",
    /// Frontend, to the chain with the round-robin counter of its main list.
    RoundRobin = "round-robin",
    RoundRobinOutside = "round-robin-outside",
    /// Frontends with that scheduler.
    HashClient = "hash-client",
    HashFlow = "hash-flow",
    /// Frontends with any scheduler but the random one.
    Scheduled = "scheduled",
    /// Frontends that have affinity, and a backend in their main list.
    Affinity = "affinity",
    /// The same for the list for outside clients.
    AffinityOutside = "affinity-outside",
    /// Frontends that have source ranges.
    Firewalled = "firewalled",
    /// Frontends whose Local backends are all on other nodes.
    NoLocalEndpoints = "elsewhere",
    /// Frontends with an address that is no cluster IP.
    External = "external",
    /// Frontends with `externalTrafficPolicy: Local`: outside clients have a list of their own.
    LocalPolicy = "split",
    Frontends = "frontends",
    /// [Plain](Self::plain) frontends of each size class.
    Plain1 = "plain-1",
    Plain2 = "plain-2",
    Plain4 = "plain-4",
    Plain8 = "plain-8",
    Plain16 = "plain-16",
    Plain32 = "plain-32",
    Plain64 = "plain-64",
    ClusterIps = "cluster-ips",
    /// Each pair of equal bytes, to find a packet whose source is its destination. nftables cannot
    /// compare two fields of a packet by itself.
    Hairpin = "twins",
    /// Shard and timeout, to the chain that remembers a client there for that long.
    AffinityTimeouts = "affinity-timeouts",
    /// Addresses that [failover](crate::failover) keeps out of the lists. No rule looks here.
    Ejected = "ejected",
    /// Addresses that have left a list, while connections to them may be open.
    Departed = "departed",
    /// The same, for a few seconds.
    JustDeparted = "just-departed",
    /// Client, its port and the departed backend, of connections that are to be reset.
    Vanished = "vanished",
    /// Addresses whose replies are noted. Filled by packets, as are the next four.
    Watched = "watched",
    /// What is left of an element's timeout tells when the address last sent a reply.
    Heard = "heard",
    /// The same for its answers to this node's own SYNs.
    HeardByNode = "heard-by-node",
    /// Client and watched address that has answered its SYN.
    HeardByClient = "heard-by-client",
    /// Watched addresses that have replied within a second.
    JustHeard = "just-heard",
    /// Frontends that have had such traffic, each with a counter. Filled by packets.
    Served = "served",
    Refused = "refused",
    Dropped = "dropped",
    /// Flow, to the conntrack mark that it is to get back. Filled by packets.
    CtMarks = "ct-marks",
    /// Address and port of backends that TCP was sent to, filled by packets.
    DnatBackends = "translated",
    /// Addresses of IPVS mode that we [keep local](crate::takeover::Ipvs) for now.
    IpvsAddresses = "ipvs-addresses",
    /// Addresses that [rules of other programs](crate::diverted) translate to, or from.
    Diverted = "diverted",
    /// A flag of [`crate::layout::retirement`], as are the next two.
    Running = "running",
    Ahead = "ahead",
    Retired = "retired",
}

/// By which names rules and messages call the sets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Names {
    Usual,
    /// Those of [`Set::RETYPED`] are replaced by temporary copies during a [conversion](crate::convert).
    Spare,
}

impl Names {
    pub fn of(self, set: Set) -> &'static str {
        match (self, set) {
            (Self::Spare, Set::Backends) => "backends-spare",
            (Self::Spare, Set::Sizes) => "sizes-spare",
            (Self::Spare, Set::Hairpin) => "twins-spare",
            _ => set.name(),
        }
    }
}

impl Set {
    /// Those that have another key type in format 2.
    pub const RETYPED: [Self; 3] = [Self::Backends, Self::Sizes, Self::Hairpin];

    pub const PLAIN: [Self; 7] = [
        Self::Plain1,
        Self::Plain2,
        Self::Plain4,
        Self::Plain8,
        Self::Plain16,
        Self::Plain32,
        Self::Plain64,
    ];

    /// Those whose key is a frontend and nothing else, in order.
    pub const OF_FRONTENDS: [Self; 17] = [
        Self::HashClient,
        Self::HashFlow,
        Self::Scheduled,
        Self::Affinity,
        Self::AffinityOutside,
        Self::Firewalled,
        Self::NoLocalEndpoints,
        Self::External,
        Self::LocalPolicy,
        Self::Frontends,
        Self::Plain1,
        Self::Plain2,
        Self::Plain4,
        Self::Plain8,
        Self::Plain16,
        Self::Plain32,
        Self::Plain64,
    ];

    /// Each map that gives data, and its twin for port ranges.
    pub const TWINS: [(Self, Self); 7] = [
        (Self::AffinityIds, Self::RangeAffinityIds),
        (Self::AffinityPorts, Self::RangeAffinityPorts),
        (Self::Backends, Self::RangeBackends),
        (Self::AffinityBackends, Self::RangeAffinityBackends),
        (Self::AffinityOutsideBackends, Self::RangeAffinityOutsideBackends),
        (Self::Hashed, Self::RangeHashed),
        (Self::Turns, Self::RangeTurns),
    ];

    /// The set that port ranges use in its place. The kernel could share one, but from a listing of
    /// that `nft` would load rules that translate to port 0. Nor can it load a mask in the middle of
    /// such a map's key, so a twin has the number 0 where the other has the port.
    pub fn for_ranges(self) -> Self {
        Self::TWINS.iter().find(|twins| twins.0 == self).map_or(self, |twins| twins.1)
    }

    /// Undoes [`Self::for_ranges`].
    pub fn for_ports(self) -> Self {
        Self::TWINS.iter().find(|twins| twins.1 == self).map_or(self, |twins| twins.0)
    }

    pub fn all(family: Family) -> impl Iterator<Item = Self> {
        let ranges = ranges::lengths(family).map(Self::SourceRanges);
        Self::UNNUMBERED.into_iter().chain(ranges).chain((0..SHARDS).map(Self::Clients))
    }

    /// A plain frontend is a cluster IP's, without affinity. It is in this set instead of
    /// [`Self::Sizes`], so that one lookup tells all that its packets need. None for a large class.
    pub fn plain(class: u32) -> Option<Self> {
        Self::PLAIN.get(class.checked_ilog2()? as usize).copied()
    }

    /// The sets whose elements we write.
    pub fn written(family: Family) -> impl Iterator<Item = Self> {
        Self::all(family).filter(|set| set.capacity().is_none())
    }

    pub fn set_type(self, family: Family) -> SetType {
        let bytes = |fields: &[Field]| {
            fields.iter().map(|field| field.bytes(family).next_multiple_of(4) as u32).sum()
        };
        let is_map = !self.data().is_empty()
            || matches!(self, Self::AffinityTimeouts | Self::RoundRobin | Self::RoundRobinOutside);
        let mut flags = if is_map { MAP } else { 0 };
        if self.capacity().is_some() {
            let lasts = matches!(self, Self::Served | Self::Refused | Self::Dropped);
            flags |= UPDATED_BY_PACKETS | if lasts { 0 } else { TIMEOUT };
        }
        let key_type = type_number(self.key(family), family);
        SetType {
            flags,
            key_type,
            key_bytes: bytes(self.key(family)),
            data_bytes: bytes(self.data()),
        }
    }

    /// Declares a set with the same key whose elements lapse, for another table.
    pub fn declare_lapsing(self, family: Family, name: &str, message: &mut Writer) {
        let SetType { key_type, key_bytes, .. } = self.set_type(family);
        message.string(SET_NAME, name).be32(ID, 1).be32(FLAGS, TIMEOUT);
        message.be32(KEY_TYPE, key_type).be32(KEY_LENGTH, key_bytes);
    }

    /// Writes the attributes of the message that creates it.
    pub fn declare(self, family: Family, names: Names, message: &mut Writer) {
        let SetType { flags, key_type, key_bytes, data_bytes } = self.set_type(family);
        // The id is required, but only serves to name a set that has no name yet.
        message.string(SET_NAME, names.of(self)).be32(ID, 1).be32(FLAGS, flags);
        message.be32(KEY_TYPE, key_type).be32(KEY_LENGTH, key_bytes);
        if data_bytes > 0 {
            message.be32(DATA_TYPE, type_number(self.data(), family)).be32(DATA_LENGTH, data_bytes);
        } else if flags & MAP != 0 {
            message.be32(DATA_TYPE, VERDICT_TYPE);
        }
        if let Some(capacity) = self.capacity() {
            message.nested(DESCRIPTION, |description| _ = description.be32(CAPACITY, capacity));
            // Each collection walks the whole set, and lookups skip what has expired. A map keeps the
            // kernel's one second, since `nft` 1.0.6 could not load its listing with another.
            if flags & (MAP | TIMEOUT) == TIMEOUT {
                // A key that expires and comes back leaves a copy in its hash chain each time, and
                // the kernel rebuilds a table that has a chain of 16.
                let interval = if self == Self::JustHeard { 10_000 } else { 30_000 };
                message.be32(COLLECTION_INTERVAL, interval);
            }
        }
        // Without this `nft` would list a mark that stands alone with its bytes reversed.
        let alone = [(KEY_BYTE_ORDER, self.key(family)), (DATA_BYTE_ORDER, self.data())];
        let alone = alone.into_iter().filter(|(_, fields)| matches!(fields, [Field::Mark]));
        let mut notes = Vec::from_iter(alone.flat_map(|it| note(it.0, &HOST_ORDER.to_ne_bytes())));
        // It has no name for the type of a bare number, and lists such a set by `typeof`.
        if self.key(family).iter().any(|it| matches!(it, Field::Number | Field::Byte | Field::Word))
        {
            notes.extend(note(KEY_TYPEOF, &describe(self.key(family), family)));
            if data_bytes > 0 {
                notes.extend(note(DATA_TYPEOF, &describe(self.data(), family)));
            }
        }
        if !notes.is_empty() {
            message.bytes(USERDATA, &notes);
        }
    }

    pub fn capacity(self) -> Option<u32> {
        match self {
            Self::Clients(_) => Some(CLIENTS_IN_SHARD),
            Self::Served | Self::Refused | Self::Dropped => Some(MAX_COUNTED),
            Self::DnatBackends | Self::CtMarks | Self::Vanished => Some(1 << 20),
            Self::Watched | Self::Heard | Self::HeardByNode | Self::JustHeard => Some(1 << 20),
            Self::HeardByClient => Some(1 << 16),
            Self::IpvsAddresses | Self::Diverted => Some(1 << 20),
            // They are written along with changes, which they must never make the kernel refuse.
            Self::Departed | Self::JustDeparted => Some(1 << 30),
            // Expired and deleted elements count until they are collected.
            Self::Running | Self::Ahead | Self::Retired => Some(256),
            _ => None,
        }
    }

    fn key(self, family: Family) -> &'static [Field] {
        use Field::{Byte, Destination, Mark, Number, Port, Protocol, Source, Word};
        let is_v6 = family == Family::V6;
        match self {
            Self::RangeBackends | Self::RangeHashed | Self::RangeTurns => {
                &[Destination, Protocol, Number, Number]
            }
            Self::RangeAffinityBackends | Self::RangeAffinityOutsideBackends => {
                &[Destination, Protocol, Number, Mark]
            }
            Self::RangeAffinityIds => &[Destination, Protocol, Number, Destination],
            Self::RangeAffinityPorts => &[Destination, Protocol, Number],
            Self::Backends | Self::Sizes | Self::Hashed | Self::Turns | Self::PortBlocks => {
                &[Destination, Protocol, Port, Number]
            }
            Self::AffinityBackends | Self::AffinityOutsideBackends => {
                &[Destination, Protocol, Port, Mark]
            }
            Self::AffinityIds => &[Destination, Protocol, Port, Destination, Port],
            Self::PortRanges => &[Destination, Protocol, Port, Number],
            Self::AffinityTimeouts => &[Mark],
            Self::CtMarks if is_v6 => &[Word, Word, Word, Port],
            Self::CtMarks => &[Source, Port],
            Self::SourceRanges(_) => &[Destination, Protocol, Port, Source],
            Self::ClusterIps | Self::Running | Self::Ahead | Self::Retired => &[Destination],
            Self::Ejected | Self::Departed | Self::JustDeparted | Self::Watched => &[Destination],
            Self::Heard | Self::HeardByNode | Self::JustHeard => &[Destination],
            Self::IpvsAddresses | Self::Diverted => &[Destination],
            Self::Vanished => &[Source, Port, Destination],
            Self::HeardByClient => &[Source, Destination],
            Self::Hairpin => &[Byte, Byte],
            Self::Clients(_) if is_v6 => &[Word, Word, Word, Mark],
            Self::Clients(_) => &[Source, Mark],
            Self::DnatBackends => BACKEND,
            _ => &[Destination, Protocol, Port],
        }
    }

    /// Empty for verdicts.
    fn data(self) -> &'static [Field] {
        match self {
            Self::AffinityIds | Self::AffinityPorts | Self::CtMarks | Self::Clients(_) => {
                &[Field::Mark]
            }
            Self::RangeAffinityIds | Self::RangeAffinityPorts => &[Field::Mark],
            _ if self.for_ranges() != self => BACKEND,
            _ if self.for_ports() != self => &[Field::Destination],
            _ => &[],
        }
    }
}

/// How a set is declared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SetType {
    flags: u32,
    key_type: u32,
    key_bytes: u32,
    /// 0 for verdicts.
    data_bytes: u32,
}

impl SetType {
    pub fn read(set: &Attributes) -> Self {
        let number = |kind| read_number(set, kind).unwrap_or(0);
        let data_bytes = if number(DATA_TYPE) == VERDICT_TYPE { 0 } else { number(DATA_LENGTH) };
        let (key_type, key_bytes) = (number(KEY_TYPE), number(KEY_LENGTH));
        Self { flags: number(FLAGS) & !CONCATENATED, key_type, key_bytes, data_bytes }
    }

    /// Whether the same rules and elements fit both. The key's type matters only to `nft`.
    pub fn serves_as(self, other: Self) -> bool {
        Self { key_type: other.key_type, ..self } == other
    }

    /// Whether it is part of a rule, and goes with that rule.
    pub fn is_anonymous(self) -> bool {
        self.flags & ANONYMOUS != 0
    }
}

#[derive(Clone, Copy)]
enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    Number,
    Mark,
    Byte,
    /// Four bytes of an address.
    Word,
}

impl Field {
    fn bytes(self, family: Family) -> usize {
        match self {
            Self::Source | Self::Destination => address_bytes(family),
            Self::Protocol | Self::Byte => 1,
            Self::Port => 2,
            Self::Number | Self::Mark | Self::Word => 4,
        }
    }

    /// The number that `nft` gives the type. The kernel only stores it.
    ///
    /// Numbers and bytes borrow a type of their size. Up to 1.0.2 `nft` cannot read their `typeof`
    /// and falls back on this, and with its sizeless `integer` it would abort in every listing.
    fn type_number(self, family: Family) -> u32 {
        match (self, family) {
            (Self::Source | Self::Destination, Family::V4) => 7,
            (Self::Source | Self::Destination, Family::V6) => 8,
            (Self::Protocol | Self::Byte, _) => 12,
            (Self::Port, _) => 13,
            (Self::Number | Self::Mark | Self::Word, _) => 19,
        }
    }

    /// An expression of this type, as `nft` stores it: its kind, then its parameters.
    fn expression(self, family: Family) -> (u32, &'static [u32]) {
        let (payload, meta, numgen) = (7, 9, 23);
        match (self, family) {
            (Self::Source, Family::V4) => (payload, &[12, 11]),
            (Self::Destination, Family::V4) => (payload, &[12, 12]),
            (Self::Source, Family::V6) => (payload, &[13, 8]),
            (Self::Destination, Family::V6) => (payload, &[13, 9]),
            (Self::Port, _) => (payload, &[11, 2]),
            (Self::Byte, _) => (payload, &[0, 0, 2, 0, 8]),
            (Self::Word, _) => (payload, &[0, 0, 2, 0, 32]),
            (Self::Protocol, _) => (meta, &[16]),
            (Self::Mark, _) => (meta, &[3]),
            (Self::Number, _) => (numgen, &[1, 1, 0]),
        }
    }
}

fn type_number(fields: &[Field], family: Family) -> u32 {
    fields.iter().fold(0, |number, field| number << 6 | field.type_number(family))
}

/// The `typeof` of a field, or of a concatenation.
fn describe(fields: &[Field], family: Family) -> Vec<u8> {
    let expression =
        |kind: u32, data: Vec<u8>| [note(0, &kind.to_ne_bytes()), note(1, &data)].concat();
    let of_field = |field: &Field| {
        let (kind, parameters) = field.expression(family);
        let data = (0..).zip(parameters).flat_map(|(key, value)| note(key, &value.to_ne_bytes()));
        expression(kind, data.collect())
    };
    if let [field] = fields {
        return of_field(field);
    }
    let parts = (0..).zip(fields).flat_map(|(place, field)| note(place, &of_field(field)));
    expression(CONCATENATION, parts.collect())
}

/// One item of `nft`'s user data.
fn note(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}

pub const CLIENTS_IN_SHARD: u32 = 1 << 18;
const BACKEND: &[Field] = &[Field::Destination, Field::Port];

const ANONYMOUS: u32 = 0x1;
const MAP: u32 = 0x8;
const TIMEOUT: u32 = 0x10;
const UPDATED_BY_PACKETS: u32 = 0x20;
const CONCATENATED: u32 = 0x80;

const FLAGS: u16 = 3;
const KEY_TYPE: u16 = 4;
const KEY_LENGTH: u16 = 5;
const DATA_TYPE: u16 = 6;
const DATA_LENGTH: u16 = 7;
const DESCRIPTION: u16 = 9;
const ID: u16 = 10;
const COLLECTION_INTERVAL: u16 = 12;
const USERDATA: u16 = 13;
const CAPACITY: u16 = 1;

const VERDICT_TYPE: u32 = 0xffff_ff00;
const CONCATENATION: u32 = 13;
const HOST_ORDER: u32 = 1;
const KEY_BYTE_ORDER: u8 = 0;
const DATA_BYTE_ORDER: u8 = 1;
const KEY_TYPEOF: u8 = 3;
const DATA_TYPEOF: u8 = 4;
