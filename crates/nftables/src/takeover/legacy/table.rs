//! Reads the image of a legacy table. No I/O happens here.
//!
//! An image is a run of entries. A built-in chain is its rules and then its policy; any other is
//! a head that names it, its rules and then a return. A last head ends the table. A jump holds
//! the byte offset of the entry after a head, so adding or removing entries means renumbering the jumps.

use std::{collections::HashMap, ops::Range};

use kubelane_model::Family;

use crate::{
    takeover::{
        rule::{Rule, Verdict, until_nul},
        static_chains::Found,
    },
    wire::address_bytes,
};

/// A table as the kernel hands it over.
pub struct Image {
    /// A bit for each hook that has a built-in chain.
    pub hooks: u32,
    pub starts: [u32; HOOKS],
    pub policies: [u32; HOOKS],
    pub count: u32,
    pub entries: Vec<u8>,
}

pub struct Table {
    pub(super) family: Family,
    pub(super) image: Image,
    pub(super) entries: Vec<Entry>,
}

impl Table {
    pub fn parse(family: Family, image: Image) -> Option<Self> {
        let mut entries = Vec::new();
        let mut start = 0;
        while start < image.entries.len() {
            let entry = Entry::parse(family, &image.entries, start)?;
            start = entry.bytes.end;
            entries.push(entry);
        }
        let whole = matches!(entries.last()?.target, Target::Head(_));
        (whole && entries.len() == image.count as usize).then_some(Self { family, image, entries })
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The rules at a hook, and last its policy.
    pub fn built_in_rules(&self, hook: usize) -> Vec<Rule> {
        self.entries[self.built_in(hook)].iter().map(|entry| self.rule(entry)).collect()
    }

    pub fn find(&self, chain: &str) -> Option<Found> {
        let &(head, tail) = self.chains(|name| name == chain).first()?;
        let start = Some(self.entries[head].bytes.end);
        Some(Found {
            rules: self.entries[head + 1..tail].iter().map(|entry| self.rule(entry)).collect(),
            is_jumped_to: self.entries.iter().any(|entry| entry.jump() == start),
        })
    }

    /// For reading many chains: gives a chain's rules without a search, and none if it is not there.
    pub fn rules_by_chain(&self) -> impl Fn(&str) -> Vec<Rule> {
        let all = self.chains(|_| true).into_iter();
        let index: HashMap<_, _> = all
            .filter_map(|(head, tail)| Some((self.entries[head].head()?, head + 1..tail)))
            .collect();
        move |chain| {
            let entries = &self.entries[index.get(chain).cloned().unwrap_or_default()];
            entries.iter().map(|entry| self.rule(entry)).collect()
        }
    }

    /// The positions of the head and the closing return of each chain that is `wanted`.
    pub(super) fn chains(&self, wanted: impl Fn(&str) -> bool) -> Vec<(usize, usize)> {
        let heads = (0..self.len()).filter_map(|at| Some((at, self.entries[at].head()?)));
        let pairs = heads.clone().zip(heads.skip(1));
        let pairs = pairs.filter(|((head, name), (next, _))| wanted(name) && head + 1 < *next);
        pairs.map(|((head, _), (next, _))| (head, next - 1)).collect()
    }

    pub(super) fn built_in(&self, hook: usize) -> Range<usize> {
        let ends = [self.image.starts[hook], self.image.policies[hook]];
        match ends.map(|offset| self.position(offset as usize)) {
            [Some(first), Some(policy)] if self.image.hooks & 1 << hook != 0 && first <= policy => {
                first..policy + 1
            }
            _ => 0..0,
        }
    }

    fn position(&self, offset: usize) -> Option<usize> {
        self.entries.binary_search_by_key(&offset, |entry| entry.bytes.start).ok()
    }

    pub(super) fn rule(&self, entry: &Entry) -> Rule {
        let (selector, header) = layout(self.family);
        let bytes = &self.image.entries[entry.bytes.start..entry.target_at];
        let mut rule = Rule::default();
        rule.conditional = bytes[..selector].iter().any(|byte| *byte != 0);
        let width = address_bytes(self.family);
        // In `ipt_ip` and `ip6t_ip6`, four addresses and four device names come before the protocol.
        let at = 4 * width + 4 * libc::IFNAMSIZ;
        let protocol = u16::from_ne_bytes([bytes[at], bytes[at + 1]]) as u8;
        let inverted = bytes[at + if self.family == Family::V4 { 3 } else { 4 }];
        let (not_destination, not_protocol) = (inverted & 0x10 != 0, inverted & 0x40 != 0);
        let [source_mask, devices] = [&bytes[2 * width..3 * width], &bytes[4 * width..at]];
        let is_for_fragments = self.family == Family::V4 && bytes[at + 2] & 1 != 0;
        rule.has_other_conditions = inverted != 0
            || is_for_fragments
            || source_mask.iter().chain(devices).any(|byte| *byte != 0);
        if !not_destination {
            let [address, mask] = [1, 3].map(|place| &bytes[place * width..][..width]);
            rule.note_destination(self.family, address, mask);
        }
        if protocol != 0 && !not_protocol {
            rule.note_protocol(protocol);
        }
        let mut matches = &bytes[header..];
        while let Some((name, revision, data)) = extension(matches) {
            rule.note_match(name, revision.into(), data);
            matches = &matches[EXTENSION_HEADER + data.len()..];
        }
        if let Some((name, _, data)) = extension(&self.image.entries[entry.target_at..]) {
            rule.note_target(self.family, name, data);
        }
        rule.verdict = match entry.target {
            Target::Accept => Verdict::Accept,
            Target::Refuse => Verdict::Refuse,
            Target::Jump(offset) => {
                let head = self.position(offset).and_then(|at| at.checked_sub(1));
                let chain = head.and_then(|at| self.entries[at].head());
                chain.map_or(Verdict::Other, |chain| Verdict::Jump(chain.into()))
            }
            _ => rule.verdict,
        };
        rule
    }
}

pub(super) struct Entry {
    pub bytes: Range<usize>,
    pub target_at: usize,
    target: Target,
}

enum Target {
    Head(String),
    /// A rule with no target jumps to the entry after it.
    Jump(usize),
    Accept,
    Refuse,
    Other,
}

impl Entry {
    fn parse(family: Family, image: &[u8], start: usize) -> Option<Self> {
        let (selector, header) = layout(family);
        let bytes = image.get(start..)?;
        let [target_at, end] = [length(bytes, selector + 4)?, length(bytes, selector + 6)?];
        let (name, _, data) =
            extension(bytes.get(target_at..end).filter(|_| target_at >= header)?)?;
        let target = match name {
            b"" => match i32::from_ne_bytes(*data.first_chunk()?) {
                offset @ 0.. => Target::Jump(offset as usize),
                verdict if !verdict == libc::NF_ACCEPT => Target::Accept,
                verdict if !verdict == libc::NF_DROP => Target::Refuse,
                _ => Target::Other,
            },
            b"ERROR" => Target::Head(String::from_utf8_lossy(until_nul(data)).into()),
            _ => Target::Other,
        };
        Some(Self { bytes: start..start + end, target_at: start + target_at, target })
    }

    pub fn head(&self) -> Option<&str> {
        if let Target::Head(name) = &self.target { Some(name) } else { None }
    }

    pub fn jump(&self) -> Option<usize> {
        if let Target::Jump(offset) = self.target { Some(offset) } else { None }
    }
}

/// The name, revision and data of the match or target that `bytes` start with.
fn extension(bytes: &[u8]) -> Option<(&[u8], u8, &[u8])> {
    let data = bytes.get(EXTENSION_HEADER..length(bytes, 0)?)?;
    Some((until_nul(&bytes[2..EXTENSION_HEADER - 1]), bytes[EXTENSION_HEADER - 1], data))
}

fn length(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

/// The sizes of an entry's address selector (`ipt_ip`) and of its whole header (`ipt_entry`).
pub fn layout(family: Family) -> (usize, usize) {
    let selector: usize = if family == Family::V4 { 84 } else { 136 };
    (selector, (selector + 12).next_multiple_of(ALIGNMENT) + 16)
}

pub const HOOKS: usize = 5;
pub const ALIGNMENT: usize = align_of::<u64>();
pub const EXTENSION_HEADER: usize = 32;
