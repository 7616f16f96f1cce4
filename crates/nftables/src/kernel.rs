//! The netlink socket to nftables, and each request that we make about our table.

use std::time::Duration;

use kubelane_model::Family;
use kubelane_netlink::{Attributes, Bus, Error, Socket, Traffic, Writer, flags::DUMP};

use crate::{
    element::{Element, RawKey},
    layout::{HOOKS, Hook},
    ruleset::{Ruleset, Table},
    step::{self, Step},
    wire::{
        self, HEADER, inside, read_number, read_text,
        set::{Names, Set, SetType},
    },
};

pub struct Kernel {
    socket: Socket,
    /// The most that one commit can carry.
    pub batch_bytes: usize,
    /// Each moved the ruleset's generation on by one.
    pub commits: u32,
    /// For each family, a number that moves whenever we remove elements.
    pub removals: [u32; 2],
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
            removals: [0; 2],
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
        Ok(self.generation()?.wrapping_sub(self.commits))
    }

    /// A number that moves with each commit to any table.
    pub fn generation(&mut self) -> Result<u32, Error> {
        let request = wire::query(0, libc::NFT_MSG_GETGEN, 0, &[]);
        self.get(&request, |reply| read_number(&reply, wire::GENERATION_ID))?
            .ok_or(Error::Unfinished)
    }

    pub fn table(&mut self, family: Family) -> Result<Option<Table>, Error> {
        self.get(&request(family, libc::NFT_MSG_GETTABLE, 0, None), |table| {
            Some(Table {
                handle: table.get(wire::TABLE_HANDLE)?.be64()?,
                flags: read_number(&table, wire::TABLE_FLAGS)?,
                members: read_number(&table, wire::TABLE_USE)?,
            })
        })
    }

    pub fn ruleset(&mut self, family: Family) -> Result<Ruleset, Error> {
        let mut ruleset = Ruleset { table: self.table(family)?, ..Ruleset::default() };
        let Some(table) = ruleset.table else { return Ok(ruleset) };
        self.dump(&request(family, libc::NFT_MSG_GETSET, DUMP, None), |set| {
            let named =
                read_text(&set, wire::SET_NAME).map(|name| (name.into(), SetType::read(&set)));
            ruleset.sets.extend(named);
        })?;
        self.dump(&request(family, libc::NFT_MSG_GETRULE, DUMP, None), |rule| {
            let chain = read_text(&rule, wire::RULE_CHAIN).unwrap_or_default();
            ruleset.chains.entry(chain.into()).or_default().rules.push(rule_body(&rule));
        })?;
        for (name, _) in HOOKS {
            let request =
                request(family, libc::NFT_MSG_GETCHAIN, 0, Some((wire::CHAIN_NAME, name)));
            self.get(&request, |chain| note_chain(&mut ruleset, &chain))?;
        }
        // A dump of chains holds every table's, so it is left for when ours do not add up.
        if ruleset.sets.len() + ruleset.chains.len() != table.members as usize {
            self.dump(&request(family, libc::NFT_MSG_GETCHAIN, DUMP, None), |chain| {
                note_chain(&mut ruleset, &chain);
            })?;
        }
        ruleset.sets.retain(|_, set_type| !set_type.is_anonymous());
        Ok(ruleset)
    }

    /// None if there is no such chain.
    pub fn rules(&mut self, family: Family, chain: &str) -> Result<Option<Vec<Box<[u8]>>>, Error> {
        let exists = request(family, libc::NFT_MSG_GETCHAIN, 0, Some((wire::CHAIN_NAME, chain)));
        let Some(mut rules) = self.get(&exists, |_| Some(Vec::new()))? else { return Ok(None) };
        let list = request(family, libc::NFT_MSG_GETRULE, DUMP, Some((wire::RULE_CHAIN, chain)));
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
        let named = Some((wire::SET_NAME, set));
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
        let named = Some((wire::SET_NAME, set.name()));
        self.get(&request(family, libc::NFT_MSG_GETSET, 0, named), |set| {
            // The two came together, and a count of zero is left out.
            set.get(wire::SET_BACKEND).map(|_| read_number(&set, wire::SET_COUNT).unwrap_or(0))
        })
    }

    /// The same on any kernel. One that does not count takes seconds to list a large set.
    pub fn count_or_list(&mut self, family: Family, set: Set) -> Result<u32, Error> {
        let mut listed = 0;
        match self.count(family, set)? {
            Some(count) => Ok(count),
            None => self.elements(family, set.name(), |_| listed += 1).map(|()| listed),
        }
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
            let catch_all = self.element(family, &RawKey::catch_all(set))?;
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
        let request = element_request(family, |message| {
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
        key: &RawKey,
    ) -> Result<Option<Option<Element>>, Error> {
        self.read_element(family, key, |element| Some(Element::read(family, key.set, &element)))
    }

    /// Looks up one key, and gives what `read` makes of its element. None if there is none.
    pub fn read_element<T>(
        &mut self,
        family: Family,
        key: &RawKey,
        read: impl Fn(Attributes) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let request = element_request(family, |message| step::name_element(message, key));
        self.get(&request, |reply| read(inside(&reply, wire::SET_ELEMENTS).next()?.nested()))
    }

    /// False if there is no table.
    pub fn is_raised(&mut self, family: Family, flag: Set) -> Result<bool, Error> {
        Ok(self.element(family, &RawKey::flag(family, flag))?.is_some())
    }

    /// The time until an element expires. None if there is none.
    pub fn time_left(&mut self, family: Family, key: &RawKey) -> Result<Option<Duration>, Error> {
        self.read_element(family, key, |element| {
            element.get(wire::ELEMENT_EXPIRATION)?.be64().map(Duration::from_millis)
        })
    }

    /// Has the kernel check the steps. It undoes a batch that has no end.
    pub fn rehearse(&mut self, family: Family, steps: &[Step]) -> Result<(), Error> {
        let mut batch = Writer::new();
        wire::begin_batch(&mut batch, None);
        step::encode(family, Names::Usual, steps, &mut batch);
        self.socket.execute(&batch)
    }

    /// Asks for room to send a batch of this size.
    pub fn reserve(&mut self, bytes: usize) -> Result<usize, Error> {
        self.socket.reserve(bytes.max(LARGEST_BATCH))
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

    /// None if there is no such object.
    pub fn get<T>(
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
    /// ever pass, so that is ignored: a wrong cache makes the next write or audit fail instead.
    pub fn dump(
        &mut self,
        request: &Writer,
        mut each: impl FnMut(Attributes),
    ) -> Result<(), Error> {
        self.socket.dump(request, |reply| each(reply.attributes(HEADER))).map(drop)
    }
}

/// A request about our table, or about the object in it that has this name.
fn request(family: Family, kind: i32, flags: u16, name: Option<(u16, &str)>) -> Writer {
    let names = Vec::from_iter([(wire::TABLE, wire::TABLE_NAME)].into_iter().chain(name));
    wire::query(wire::family_number(family), kind, flags, &names)
}

fn element_request(family: Family, keys: impl FnOnce(&mut Writer)) -> Writer {
    let mut request = Writer::new();
    wire::message(&mut request, family, libc::NFT_MSG_GETSETELEM, 0, keys);
    request
}

fn rule_body(rule: &Attributes) -> Box<[u8]> {
    rule.get(wire::RULE_EXPRESSIONS).map(|list| list.value.into()).unwrap_or_default()
}

fn note_chain(ruleset: &mut Ruleset, chain: &Attributes) -> Option<()> {
    read_text(chain, wire::TABLE).filter(|table| *table == wire::TABLE_NAME)?;
    let known = ruleset.chains.entry(read_text(chain, wire::CHAIN_NAME)?.into()).or_default();
    let hook = inside(chain, wire::CHAIN_HOOK);
    known.drops_by_default = read_number(chain, wire::CHAIN_POLICY) == Some(libc::NF_DROP as u32);
    known.hook = Some(Hook {
        number: read_number(&hook, wire::HOOK_NUMBER)?.cast_signed(),
        priority: read_number(&hook, wire::HOOK_PRIORITY)?.cast_signed(),
        is_nat: read_text(chain, wire::CHAIN_TYPE)? == "nat",
    });
    Some(())
}

/// Each answer is a datagram, of up to 8 KiB of the socket's buffer.
pub const LOOKUPS: usize = 16;
/// A change of rules stays whole up to this size, if we may raise the socket's limit.
const LARGEST_BATCH: usize = 16 << 20;
const BATCH_FRAMING: usize = 64;
