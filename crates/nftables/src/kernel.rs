//! The kernel's side of our table: each request that we make of it.

use kubelane_model::Family;
use kubelane_netlink::{Attributes, Bus, Error, Socket, Traffic, Writer, flags::DUMP};

use crate::{
    element::{Element, Stray},
    frame::{Frame, Table},
    layout::{HOOKS, Hook},
    step,
    wire::{
        self, HEADER, inside, read_number, read_text,
        set::{Set, Shape},
    },
};

pub struct Kernel {
    socket: Socket,
    /// The most that one commit can carry.
    pub batch_bytes: usize,
    /// Each moved the ruleset's generation on by one.
    commits: u32,
    /// Lets tests meet a kernel that does not count elements.
    #[cfg(test)]
    pub hides_counts: bool,
    /// Lets tests end a write after so many commits, as a kill would.
    #[cfg(test)]
    pub most_commits: u32,
}

impl Kernel {
    pub fn open() -> Result<Self, Error> {
        let mut socket = Socket::open(Bus::Netfilter)?;
        let batch_bytes = socket.reserve(LARGEST_BATCH)?.saturating_sub(BATCH_FRAMING);
        Ok(Self {
            socket,
            batch_bytes,
            commits: 0,
            #[cfg(test)]
            hides_counts: false,
            #[cfg(test)]
            most_commits: u32::MAX,
        })
    }

    pub fn port(&self) -> u32 {
        self.socket.port()
    }

    pub fn traffic(&self) -> Traffic {
        self.socket.traffic()
    }

    /// A number that moves with each commit to any table, except those made here.
    pub fn commits_by_others(&mut self) -> Result<u32, Error> {
        let read = |reply: Attributes| read_number(&reply, wire::GENERATION_ID);
        let mut request = Writer::new();
        request.message(wire::message_kind(libc::NFT_MSG_GETGEN), 0, &[0; HEADER], |_| {});
        Ok(self.get(&request, read)?.ok_or(Error::Unfinished)?.wrapping_sub(self.commits))
    }

    pub fn table(&mut self, family: Family) -> Result<Option<Table>, Error> {
        self.get(&request(family, libc::NFT_MSG_GETTABLE, 0, |_| {}), |table| {
            Some(Table {
                handle: table.get(wire::TABLE_HANDLE)?.be64()?,
                flags: read_number(&table, wire::TABLE_FLAGS)?,
                members: read_number(&table, wire::TABLE_USE)?,
            })
        })
    }

    pub fn frame(&mut self, family: Family) -> Result<Frame, Error> {
        let mut frame = Frame { table: self.table(family)?, ..Frame::default() };
        let Some(table) = frame.table else { return Ok(frame) };
        self.dump(&request(family, libc::NFT_MSG_GETSET, DUMP, |_| {}), |set| {
            let named =
                read_text(&set, wire::SET_NAME).map(|name| (name.into(), Shape::read(&set)));
            frame.sets.extend(named);
        })?;
        self.dump(&request(family, libc::NFT_MSG_GETRULE, DUMP, |_| {}), |rule| {
            let chain = read_text(&rule, wire::RULE_CHAIN).unwrap_or_default();
            frame.chains.entry(chain.into()).or_default().rules.push(rule_body(&rule));
        })?;
        for (name, _) in HOOKS {
            let named = |chain: &mut Writer| _ = chain.string(wire::CHAIN_NAME, name);
            let request = request(family, libc::NFT_MSG_GETCHAIN, 0, named);
            self.get(&request, |chain| note_chain(&mut frame, &chain))?;
        }
        // A dump of chains holds every table's, so it is left for when ours do not add up.
        if frame.sets.len() + frame.chains.len() != table.members as usize {
            self.dump(&request(family, libc::NFT_MSG_GETCHAIN, DUMP, |_| {}), |chain| {
                note_chain(&mut frame, &chain);
            })?;
        }
        frame.sets.retain(|_, shape| !shape.is_anonymous());
        Ok(frame)
    }

    /// None if there is no such chain.
    pub fn rules(&mut self, family: Family, chain: &str) -> Result<Option<Vec<Box<[u8]>>>, Error> {
        let named = |message: &mut Writer| _ = message.string(wire::CHAIN_NAME, chain);
        let exists = request(family, libc::NFT_MSG_GETCHAIN, 0, named);
        let Some(mut rules) = self.get(&exists, |_| Some(Vec::new()))? else { return Ok(None) };
        let within = |message: &mut Writer| _ = message.string(wire::RULE_CHAIN, chain);
        let list = request(family, libc::NFT_MSG_GETRULE, DUMP, within);
        self.dump(&list, |rule| rules.push(rule_body(&rule)))?;
        Ok(Some(rules))
    }

    /// Streams a set. While the set changes, an element may be missed or repeated.
    pub fn elements(
        &mut self,
        family: Family,
        set: &str,
        mut each: impl FnMut(Attributes),
    ) -> Result<(), Error> {
        let named = |message: &mut Writer| _ = message.string(wire::SET_NAME, set);
        self.dump(&request(family, libc::NFT_MSG_GETSETELEM, DUMP, named), |message| {
            inside(&message, wire::SET_ELEMENTS).for_each(|element| each(element.nested()));
        })
    }

    /// How many elements a set has, without reading them. None if the kernel is too old to say.
    pub fn count(&mut self, family: Family, set: Set) -> Result<Option<u32>, Error> {
        #[cfg(test)]
        if self.hides_counts {
            return Ok(None);
        }
        let named = |message: &mut Writer| _ = message.string(wire::SET_NAME, set.name());
        self.get(&request(family, libc::NFT_MSG_GETSET, 0, named), |set| {
            // The two came together, and a count of zero is left out.
            set.get(wire::SET_BACKEND).map(|_| read_number(&set, wire::SET_COUNT).unwrap_or(0))
        })
    }

    /// How many elements these sets have together, if the kernel says.
    pub fn total(
        &mut self,
        family: Family,
        sets: impl IntoIterator<Item = Set>,
    ) -> Result<Option<usize>, Error> {
        let mut total = 0;
        for set in sets {
            let Some(count) = self.count(family, set)? else { return Ok(None) };
            // The count leaves this one out.
            let catch_all = self.element(family, &Stray::catch_all(set))?;
            total += count as usize + usize::from(catch_all.is_some());
        }
        Ok(Some(total))
    }

    /// Looks up at most [`LOOKUPS`] keys of one set, in order, until one is missing. None is an
    /// element that we could not have written.
    pub fn look_up(
        &mut self,
        family: Family,
        keys: &[Element],
        mut each: impl FnMut(Option<Element>),
    ) -> Result<(), Error> {
        let Some(set) = keys.first().map(Element::set) else { return Ok(()) };
        let request = request(family, libc::NFT_MSG_GETSETELEM, 0, |message| {
            step::name_elements(message, set.name(), keys, Element::write_key);
        });
        let read = |message: Attributes| {
            let element = inside(&message, wire::SET_ELEMENTS).next()?;
            each(Element::read(family, set, &element.nested()));
            Some(())
        };
        self.get(&request, read).map(drop)
    }

    /// Looks up one key. The inner None is an element that we could not have written.
    pub fn element(
        &mut self,
        family: Family,
        key: &Stray,
    ) -> Result<Option<Option<Element>>, Error> {
        let request = request(family, libc::NFT_MSG_GETSETELEM, 0, |m| step::name_element(m, key));
        self.get(&request, |message| {
            let element = inside(&message, wire::SET_ELEMENTS).next()?;
            Some(Element::read(family, key.set, &element.nested()))
        })
    }

    /// False if there is no table.
    pub fn is_raised(&mut self, family: Family, flag: Set) -> Result<bool, Error> {
        let flag = Stray::flag(family, flag);
        let request =
            request(family, libc::NFT_MSG_GETSETELEM, 0, |m| step::name_element(m, &flag));
        Ok(self.get(&request, |_| Some(()))?.is_some())
    }

    /// Sends one whole batch.
    pub fn commit(&mut self, batch: &Writer) -> Result<(), Error> {
        #[cfg(test)]
        if self.commits == self.most_commits {
            return Err(Error::Unfinished);
        }
        self.socket.execute(batch)?;
        self.commits = self.commits.wrapping_add(1);
        Ok(())
    }

    fn get<T>(
        &mut self,
        request: &Writer,
        mut read: impl FnMut(Attributes) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let mut found = None;
        match self.socket.query(request, |reply| found = read(reply.attributes(HEADER))) {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(found),
        }
    }

    /// The kernel calls a dump interrupted after a commit to any table. On a busy node none would
    /// ever pass, so that is ignored: a wrong picture makes the next write or audit fail instead.
    fn dump(&mut self, request: &Writer, mut each: impl FnMut(Attributes)) -> Result<(), Error> {
        self.socket.dump(request, |reply| each(reply.attributes(HEADER))).map(drop)
    }
}

fn request(family: Family, kind: i32, flags: u16, body: impl FnOnce(&mut Writer)) -> Writer {
    let mut request = Writer::new();
    wire::message(&mut request, family, kind, flags, body);
    request
}

fn rule_body(rule: &Attributes) -> Box<[u8]> {
    rule.get(wire::RULE_EXPRESSIONS).map(|list| list.value.into()).unwrap_or_default()
}

fn note_chain(frame: &mut Frame, chain: &Attributes) -> Option<()> {
    read_text(chain, wire::TABLE).filter(|table| *table == wire::TABLE_NAME)?;
    let known = frame.chains.entry(read_text(chain, wire::CHAIN_NAME)?.into()).or_default();
    let hook = inside(chain, wire::CHAIN_HOOK);
    known.drops_by_default = read_number(chain, wire::CHAIN_POLICY) == Some(libc::NF_DROP as u32);
    known.hook = Some(Hook {
        number: read_number(&hook, wire::HOOK_NUMBER)?.cast_signed(),
        priority: read_number(&hook, wire::HOOK_PRIORITY)?.cast_signed(),
        translates: read_text(chain, wire::CHAIN_TYPE)? == "nat",
    });
    Some(())
}

/// Each answer is a datagram, of up to 8 KiB of the socket's buffer.
pub const LOOKUPS: usize = 16;
/// One Service's change stays whole up to this size, if we may raise the socket's limit.
const LARGEST_BATCH: usize = 16 << 20;
const BATCH_FRAMING: usize = 64;
