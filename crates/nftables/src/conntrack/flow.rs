//! Lists, looks up and deletes the kernel's flows.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr},
};

use kubelane_model::{Backend, Family, Frontend, Protocol};
use kubelane_netlink::{
    Attributes, Bus, Errno, Error, Message, Socket, Writer, allow, flags::DUMP,
};

use crate::wire::{
    Fields, HEADER, STATUS_DNAT, STATUS_SEEN_REPLY, header, inside, read_ip, read_number,
};

/// Has the kernel load its conntrack modules, without which their sysctls do not exist.
pub fn load_conntrack() {
    // Any request does it. This one names no flow, and is refused.
    let request = request(Family::V4, GET, 0, &[]);
    _ = Socket::open(Bus::Netfilter).and_then(|mut socket| socket.execute(&request));
}

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// Where the client sends.
    pub destination: Backend,
    /// Who answers. The same unless the flow is translated.
    pub responder: Backend,
    pub is_answered: bool,
}

/// A TCP connection, as its client sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Connection {
    pub client: Backend,
    pub destination: Backend,
}

/// The frontends that may take what is sent to a destination: its own, a node port, and port ranges.
pub fn frontends_at(Backend { ip, port }: Backend, protocol: Protocol) -> [Frontend; 3] {
    let own = Frontend { ip, protocol, port };
    [own, Frontend::node_port(Family::of(ip), protocol, port), Frontend { port: 0, ..own }]
}

pub fn local_addresses() -> Result<HashSet<IpAddr>, Error> {
    Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
}

/// Looks up and deletes flows.
pub struct Flows(Socket);

impl Flows {
    pub fn open() -> Result<Self, Error> {
        Socket::open(Bus::Netfilter).map(Self)
    }

    /// Deletes as it walks, and returns how many went.
    pub fn delete_where(
        &mut self,
        family: Family,
        filter: Filter,
        mut is_stale: impl FnMut(&Flow) -> bool,
    ) -> Result<u64, Error> {
        let (mut deleted, mut failure) = (0, None);
        filter.walk(family, |flow, entry| {
            let Some(name) = is_stale(&flow).then(|| name_of(entry, EXACTLY)).flatten() else {
                return;
            };
            match delete(&mut self.0, family, &name) {
                Ok(was_there) => deleted += u64::from(was_there),
                Err(error) => failure = Some(error),
            }
        })?;
        failure.map_or(Ok(deleted), Err)
    }

    /// Returns whether the flow was there and has been deleted.
    pub fn delete_if(
        &mut self,
        connection: Connection,
        is_stale: impl FnOnce(&Flow) -> bool,
    ) -> Result<bool, Error> {
        match self.look_up(connection)? {
            Some((flow, name)) if is_stale(&flow) => {
                delete(&mut self.0, Family::of(connection.client.ip), &name)
            }
            _ => Ok(false),
        }
    }

    pub fn get(&mut self, connection: Connection) -> Result<Option<Flow>, Error> {
        Ok(self.look_up(connection)?.map(|(flow, _)| flow))
    }

    /// In the default zone.
    fn look_up(&mut self, connection: Connection) -> Result<Option<(Flow, Name)>, Error> {
        let Connection { client, destination } = connection;
        let (family, mut name, mut found) = (Family::of(client.ip), Writer::new(), None);
        name.nested(ORIGINAL, |tuple| write_ends(tuple, Protocol::Tcp, client, destination));
        let note = |reply: Message| {
            let entry = reply.attributes(HEADER);
            found = read_flow(family, Protocol::Tcp, &entry).zip(name_of(&entry, EXACTLY));
        };
        allow(Errno::NOENT, self.0.query(&request(family, GET, 0, name.as_bytes()), note))?;
        Ok(found)
    }
}

/// The flows that a walk is about. The kernel leaves out the others, as far as it knows how.
#[derive(Clone, Copy)]
pub struct Filter {
    pub protocol: Protocol,
    /// It cannot be an IPv6 address: many kernels would list all flows but that address's.
    pub ip: Option<Ipv4Addr>,
    pub port: Option<u16>,
    pub only_translated: bool,
    /// Only for translated flows.
    pub is_answered: Option<bool>,
}

impl Filter {
    pub fn translated(protocol: Protocol, is_answered: Option<bool>) -> Self {
        Self { protocol, ip: None, port: None, only_translated: true, is_answered }
    }

    /// Walks all of the node's flows. Each that fits comes with its whole entry.
    pub fn walk(
        self,
        family: Family,
        mut each: impl FnMut(Flow, &Attributes),
    ) -> Result<(), Error> {
        let request = request(family, GET, DUMP, self.attributes().as_bytes());
        let read = |message: Message| {
            let entry = message.attributes(HEADER);
            if let Some(flow) =
                read_flow(family, self.protocol, &entry).filter(|it| self.admits(it))
            {
                each(flow, &entry);
            }
        };
        Socket::open(Bus::Netfilter)?.dump(&request, read).map(drop)
    }

    fn admits(self, flow: &Flow) -> bool {
        (!self.only_translated || flow.responder != flow.destination)
            && self.is_answered.is_none_or(|is_answered| is_answered == flow.is_answered)
            // The kernel compares no port of SCTP's.
            && self.port.is_none_or(|port| port == flow.destination.port)
    }

    fn attributes(self) -> Writer {
        let (Self { ip, port, .. }, mut message) = (self, Writer::new());
        message.nested(ORIGINAL, |tuple| {
            if let Some(ip) = ip {
                tuple
                    .nested(TUPLE_IP, |addresses| _ = addresses.bytes(SOURCE_V4 + 1, &ip.octets()));
            }
            tuple.nested(TUPLE_PROTOCOL, |protocol| {
                protocol.bytes(PROTOCOL_NUMBER, &[self.protocol as u8]);
                if let Some(port) = port {
                    protocol.bytes(DESTINATION_PORT, &port.to_be_bytes());
                }
            });
        });
        let compared = BY_PROTOCOL
            | ip.map_or(0, |_| BY_DESTINATION_IP)
            | port.map_or(0, |_| BY_DESTINATION_PORT);
        message.nested(FILTER, |filter| _ = filter.ne32(FILTER_ORIGINAL, compared));
        if let Some(is_answered) = self.is_answered {
            let status = STATUS_DNAT | if is_answered { STATUS_SEEN_REPLY } else { 0 };
            message.be32(STATUS, status).be32(STATUS_MASK, STATUS_DNAT | STATUS_SEEN_REPLY);
        }
        message
    }
}

pub(super) fn request(family: Family, kind: u16, flags: u16, attributes: &[u8]) -> Writer {
    let mut request = Writer::new();
    request.message(kind, flags, &header(family), |message| _ = message.raw(attributes));
    request
}

/// Returns whether the flow was there.
pub(super) fn delete(socket: &mut Socket, family: Family, name: &Name) -> Result<bool, Error> {
    allow(Errno::NOENT, socket.execute(&request(family, DELETE, 0, name)))
}

pub(super) fn write_ends(tuple: &mut Writer, protocol: Protocol, from: Backend, to: Backend) {
    let source_ip = if from.ip.is_ipv4() { SOURCE_V4 } else { SOURCE_V6 };
    tuple.nested(TUPLE_IP, |addresses| {
        for (kind, end) in [(source_ip, from), (source_ip + 1, to)] {
            addresses.bytes(kind, Fields::new().then_ip(end.ip).as_bytes());
        }
    });
    tuple.nested(TUPLE_PROTOCOL, |ports| {
        ports.bytes(PROTOCOL_NUMBER, &[protocol as u8]);
        ports.bytes(SOURCE_PORT, &from.port.to_be_bytes());
        ports.bytes(DESTINATION_PORT, &to.port.to_be_bytes());
    });
}

/// Undoes [`write_ends`].
pub(super) fn read_ends(family: Family, tuple: &Attributes) -> Option<(Protocol, [Backend; 2])> {
    let source_ip = if family == Family::V4 { SOURCE_V4 } else { SOURCE_V6 };
    let (addresses, ports) = (inside(tuple, TUPLE_IP), inside(tuple, TUPLE_PROTOCOL));
    let protocol = Protocol::from_number(*ports.get(PROTOCOL_NUMBER)?.value.first()?)?;
    let end = |ip, port| {
        Some(Backend { ip: read_ip(addresses.get(ip)?.value)?, port: ports.get(port)?.be16()? })
    };
    Some((protocol, [end(source_ip, SOURCE_PORT)?, end(source_ip + 1, DESTINATION_PORT)?]))
}

/// The attributes that name a flow.
pub(super) type Name = Box<[u8]>;

/// It always has the tuple, without which a deletion would take every flow, and then `others`.
pub(super) fn name_of(entry: &Attributes, others: &[u16]) -> Option<Name> {
    let (original, mut name) = (entry.get(ORIGINAL)?, Writer::new());
    name.nested(ORIGINAL, |tuple| _ = tuple.raw(original.value));
    copy(entry, others, &mut name);
    Some(name.as_bytes().into())
}

pub(super) fn copy(from: &Attributes, kinds: &[u16], to: &mut Writer) {
    for attribute in from.clone().filter(|attribute| kinds.contains(&attribute.kind)) {
        to.bytes(attribute.kind, attribute.value);
    }
}

pub fn read_flow(family: Family, wanted: Protocol, entry: &Attributes) -> Option<Flow> {
    let ends = |direction| read_ends(family, &inside(entry, direction)).filter(|it| it.0 == wanted);
    let ((_, [_, destination]), (_, [responder, _])) = (ends(ORIGINAL)?, ends(REPLY)?);
    let is_answered = read_number(entry, STATUS)? & STATUS_SEEN_REPLY != 0;
    Some(Flow { destination, responder, is_answered })
}

/// With the id, a new flow between the same ports is not mistaken for this one.
const EXACTLY: &[u16] = &[ID, ZONE];

// Numbers of linux/netfilter/nfnetlink_conntrack.h.
pub(super) const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
pub(super) const ORIGINAL: u16 = 1;
pub(super) const REPLY: u16 = 2;
pub(super) const STATUS: u16 = 3;
pub(super) const PROTOCOL_INFO: u16 = 4;
pub(super) const INFO_TCP: u16 = 1;
pub(super) const ID: u16 = 12;
pub(super) const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const FILTER_ORIGINAL: u16 = 1;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
/// The destination's number is the next.
const SOURCE_V4: u16 = 1;
const SOURCE_V6: u16 = 3;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const BY_DESTINATION_IP: u32 = 1 << 1;
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;
