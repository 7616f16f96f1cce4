//! Saves flows, and makes them again with the NAT that their tuples call for. The kernel gives NAT
//! only to an entry that it is creating (`ctnetlink_change_conntrack`).

use std::collections::{HashMap, HashSet};

use kubelane_model::{Backend, Family, Frontend};
use kubelane_netlink::{
    Attributes, Bus, Errno, Error, Message, Socket, Writer, allow,
    flags::{CREATE, DUMP, EXCLUSIVE},
};

use super::flow::{
    GET, INFO_TCP, Name, ORIGINAL, PROTOCOL_INFO, REPLY, STATUS, ZONE, copy, delete, name_of,
    read_ends, request, write_ends,
};
use crate::wire::{Fields, HEADER, STATUS_DNAT, header, inside, read_number};

/// Knows the flows to some destinations: from one walk of conntrack, and then from its events.
pub struct FlowIndex {
    family: Family,
    socket: Socket,
    events: Socket,
    names: Names,
}

/// By destination. Some of the flows may have ended.
type Names = HashMap<Frontend, HashSet<Name>>;

pub struct SavedFlow {
    name: Name,
    creation: Writer,
    /// Another address answers than the one that it is sent to, and yet it has no DNAT.
    lacks_dnat: bool,
}

impl FlowIndex {
    pub fn open(family: Family, to: impl Iterator<Item = Frontend>) -> Result<Self, Error> {
        let open = || Socket::open(Bus::Netfilter);
        let names = to.map(|destination| (destination, HashSet::new())).collect();
        let mut index = Self { family, socket: open()?, events: open()?, names };
        index.events.subscribe(NEW_FLOWS, EVENT_BYTES)?;
        index.walk().map(|()| index)
    }

    /// Takes in the flows that have begun since the last call.
    pub fn catch_up(&mut self) -> Result<(), Error> {
        match self.events.receive(|event| _ = note(self.family, &mut self.names, event)) {
            Err(error) if error.errno() == Some(Errno::NOBUFS) => self.walk(),
            outcome => outcome,
        }
    }

    pub fn count(&self, destination: Frontend) -> usize {
        self.names.get(&destination).map_or(0, HashSet::len)
    }

    /// Reads a destination's flows as they are now, and from then on ignores it.
    pub fn save(&mut self, destination: Frontend) -> Result<Vec<SavedFlow>, Error> {
        self.catch_up()?;
        let (family, mut saved) = (self.family, Vec::new());
        for name in self.names.remove(&destination).unwrap_or_default() {
            let save =
                |reply: Message| saved.extend(SavedFlow::new(family, &reply.attributes(HEADER)));
            allow(Errno::NOENT, self.socket.query(&request(family, GET, 0, &name), save))?;
        }
        Ok(saved)
    }

    /// Makes the flow again if it is gone.
    pub fn restore(&mut self, flow: &SavedFlow) -> Result<bool, Error> {
        allow(Errno::EXIST, self.socket.execute(&flow.creation))
    }

    /// Also makes it again if it is there, but lacks its DNAT.
    pub fn restore_with_dnat(&mut self, flow: &SavedFlow) -> Result<bool, Error> {
        let was_gone = self.restore(flow)?;
        if was_gone || !flow.lacks_dnat {
            return Ok(was_gone);
        }
        delete(&mut self.socket, self.family, &flow.name)?;
        self.restore(flow)
    }

    fn walk(&mut self) -> Result<(), Error> {
        let request = request(self.family, GET, DUMP, &[]);
        self.socket.dump(&request, |entry| _ = note(self.family, &mut self.names, entry)).map(drop)
    }
}

impl SavedFlow {
    fn new(family: Family, entry: &Attributes) -> Option<Self> {
        let (protocol, [client, destination]) = read_ends(family, &inside(entry, ORIGINAL))?;
        let reply = inside(entry, REPLY);
        let (_, [responder, seen_client]) = read_ends(family, &reply)?;
        let (name, status) = (name_of(entry, &[ZONE])?, read_number(entry, STATUS)?);

        let mut creation = Writer::new();
        creation.message(NEW, CREATE | EXCLUSIVE, &header(family), |flow| {
            // The kernel starts from the reply of a flow with no NAT, and applies each NAT to it.
            flow.raw(&name).nested(REPLY, |tuple| {
                write_ends(tuple, protocol, destination, client);
                copy(&reply, &[TUPLE_ZONE], tuple);
            });
            for (kind, from, to) in [(DNAT, destination, responder), (SNAT, client, seen_client)] {
                if from != to {
                    flow.nested(kind, |nat| write_nat(nat, to));
                }
            }
            copy(entry, &[STATUS, TIMEOUT, MARK, LABELS], flow);
            if let Some(info) = entry.get(PROTOCOL_INFO) {
                flow.nested(PROTOCOL_INFO, |new| write_state(new, info.nested()));
            }
        });
        let lacks_dnat = responder != destination && status & STATUS_DNAT == 0;
        Some(Self { name, creation, lacks_dnat })
    }
}

fn note(family: Family, names: &mut Names, message: Message) -> Option<bool> {
    let entry = message.attributes(HEADER);
    let (protocol, [_, Backend { ip, port }]) = read_ends(family, &inside(&entry, ORIGINAL))?;
    Some(names.get_mut(&Frontend { ip, protocol, port })?.insert(name_of(&entry, &[ZONE])?))
}

fn write_nat(nat: &mut Writer, Backend { ip, port }: Backend) {
    nat.bytes(if ip.is_ipv4() { NAT_V4 } else { NAT_V6 }, Fields::new().then_ip(ip).as_bytes());
    nat.nested(NAT_PORTS, |ports| _ = ports.bytes(FIRST_PORT, &port.to_be_bytes()));
}

/// The kernel does not tell the sequence numbers that it expects of TCP. So the new entry accepts
/// any, as one does that the kernel picks up in the middle of a connection.
fn write_state(new: &mut Writer, old: Attributes) {
    for protocol in old {
        new.nested(protocol.kind, |state| {
            for part in protocol.nested() {
                match (protocol.kind, part.kind, part.value) {
                    (INFO_TCP, TCP_FLAGS_ORIGINAL | TCP_FLAGS_REPLY, [flags, _]) => {
                        state.bytes(part.kind, &[flags | TCP_LIBERAL, TCP_LASTING | TCP_LIBERAL])
                    }
                    _ => state.bytes(part.kind, part.value),
                };
            }
        });
    }
}

/// Some 50,000 events. Beyond that the table is walked again.
const EVENT_BYTES: usize = 32 << 20;

// Numbers of linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_tcp.h.
const NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const NEW_FLOWS: u32 = libc::NFNLGRP_CONNTRACK_NEW as u32;
const SNAT: u16 = 6;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const DNAT: u16 = 13;
const LABELS: u16 = 22;
const TUPLE_ZONE: u16 = 3;
const NAT_V4: u16 = 1;
const NAT_PORTS: u16 = 3;
const NAT_V6: u16 = 4;
const FIRST_PORT: u16 = 1;
const TCP_FLAGS_ORIGINAL: u16 = 4;
const TCP_FLAGS_REPLY: u16 = 5;
/// Window scaling, selective acknowledgements, and who closed first. The other flags speak of
/// sequence numbers.
const TCP_LASTING: u8 = 1 | 2 | 4;
const TCP_LIBERAL: u8 = 8;
