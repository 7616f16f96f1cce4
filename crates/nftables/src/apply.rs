//! Commits steps to the kernel.

use std::{collections::BTreeSet, net::IpAddr};

use kubelane_model::Family;
use kubelane_netlink::{Errno, Error, Writer, allow};

use crate::{
    element::RawKey,
    kernel::Kernel,
    layout::retirement::FOR_EVER,
    monitor::Monitor,
    step::{self, Step},
    wire::{
        self, ELEMENT_KEY, read_ip, read_value,
        set::{Names, Set},
    },
};

/// Keeps each list of steps in one commit unless it is long, and returns how many steps there were.
pub fn apply(kernel: &mut Kernel, family: Family, groups: &[Vec<Step>]) -> Result<usize, Error> {
    let mut batch = Batch::new(kernel, family);
    groups.iter().try_for_each(|steps| batch.take(steps))?;
    batch.finish()
}

/// Leaves just these addresses in a set that the cache does not cover. It writes nothing if they are
/// there, or if the table is lost.
pub fn set_addresses(
    kernel: &mut Kernel,
    family: Family,
    set: Set,
    addresses: &BTreeSet<IpAddr>,
) -> Result<(), Error> {
    let mut write = || {
        let mut held = BTreeSet::new();
        kernel.elements(family, set.name(), |element| {
            held.extend(read_value(&element, ELEMENT_KEY).and_then(read_ip));
        })?;
        let key = |ip: &IpAddr| RawKey::address(set, *ip);
        let added = addresses.difference(&held).map(|ip| Step::AddFor(key(ip), FOR_EVER));
        let removed = held.difference(addresses).map(|ip| Step::RemoveStray(key(ip)));
        apply(kernel, family, &[added.chain(removed).collect()]).map(drop)
    };
    allow(Errno::NOENT, write()).map(drop)
}

/// Gathers steps into as few commits as fit.
pub struct Batch<'a> {
    kernel: &'a mut Kernel,
    family: Family,
    names: Names,
    pending: Writer,
    group: Writer,
    steps: usize,
    committed: usize,
    /// How many of the steps so far made the kernel validate the whole table.
    rules: usize,
}

impl<'a> Batch<'a> {
    pub fn new(kernel: &'a mut Kernel, family: Family) -> Self {
        Self {
            kernel,
            family,
            names: Names::Usual,
            pending: Writer::new(),
            group: Writer::new(),
            steps: 0,
            committed: 0,
            rules: 0,
        }
    }

    /// For the sets that its steps add, and add to.
    pub fn naming(self, names: Names) -> Self {
        Self { names, ..self }
    }

    /// Commits the rest, and returns how many steps there were in all.
    pub fn finish(mut self) -> Result<usize, Error> {
        self.commit().map(|()| self.steps)
    }

    fn commit(&mut self) -> Result<(), Error> {
        if self.pending.is_empty() {
            return Ok(());
        }
        wire::end_batch(&mut self.pending);
        self.kernel.commit(&self.pending)?;
        self.pending.clear();
        self.committed = self.steps;
        Ok(())
    }

    /// Steps of one call go into one commit, unless they are many.
    pub fn take(&mut self, steps: &[Step]) -> Result<(), Error> {
        if steps.is_empty() {
            return Ok(());
        }
        if let Some(at) = steps.iter().position(|step| matches!(step, Step::Commit)) {
            self.take(&steps[..at])?;
            self.commit()?;
            return self.take(&steps[at + 1..]);
        }
        // Elements are safe after any prefix, but a chain must get all its rules in one commit.
        let rules_end = steps.iter().rposition(Step::triggers_validation).map_or(0, |at| at + 1);
        let (with_rules, elements) = steps.split_at(rules_end);
        if elements.len() > ELEMENTS_TOGETHER {
            self.take(with_rules)?;
            return elements.chunks(ELEMENTS_TOGETHER).try_for_each(|some| self.take(some));
        }
        self.group.clear();
        step::encode(self.family, self.names, steps, &mut self.group);
        if self.group.overflowed() {
            return Err(Error::Oversized);
        }
        if self.group.len() > self.kernel.batch_bytes && steps.len() > 1 {
            return steps.chunks(steps.len().div_ceil(2)).try_for_each(|half| self.take(half));
        }
        // Validation takes longer as the table gains rules, so the commits must grow with them.
        self.rules += with_rules.iter().filter(|it| it.triggers_validation()).count();
        // The fixed chains rely on each other, so they change together where they fit.
        let usual = USUAL_BATCH.max(self.rules * BYTES_FOR_RULE);
        let full =
            self.kernel.batch_bytes.min(if elements.is_empty() { usize::MAX } else { usual });
        if self.pending.len() + self.group.len() > full {
            self.commit()?;
        }
        if self.pending.is_empty() {
            wire::begin_batch(&mut self.pending, None);
        }
        self.pending.raw(self.group.as_bytes());
        self.steps += steps.len();
        if steps
            .iter()
            .any(|step| matches!(step, Step::Remove(_) | Step::RemoveStray(_) | Step::Replace(_)))
        {
            let removals = &mut self.kernel.removals[self.family as usize];
            *removals = removals.wrapping_add(1);
        }
        Ok(())
    }
}

/// A batch that keeps the steps which a refusal left unwritten.
pub struct Attempt<'a> {
    batch: Batch<'a>,
    monitor: &'a mut Monitor,
    /// Some of these may have been committed.
    unconfirmed: Vec<Step>,
    refusal: Option<Error>,
}

impl<'a> Attempt<'a> {
    pub fn new(kernel: &'a mut Kernel, monitor: &'a mut Monitor, family: Family) -> Self {
        Self { batch: Batch::new(kernel, family), monitor, unconfirmed: Vec::new(), refusal: None }
    }

    pub fn take(&mut self, steps: &[Step]) {
        if self.refusal.is_none() && self.batch.steps + steps.len() > BULK {
            self.refusal = self.monitor.pause(self.batch.kernel).err();
        }
        if self.refusal.is_none() {
            let before = self.batch.committed;
            self.refusal = self.batch.take(steps).err();
            if self.batch.committed > before {
                self.unconfirmed.clear();
            }
        }
        self.unconfirmed.extend_from_slice(steps);
    }

    pub fn finish(self) -> Result<usize, (Error, Vec<Step>)> {
        let outcome = self.refusal.map_or_else(|| self.batch.finish(), Err);
        outcome.map_err(|error| (error, self.unconfirmed))
    }
}

/// From so many steps on, their notifications cost more than an audit that was not needed.
const BULK: usize = 2048;
/// Many small changes are committed at this size.
///
/// The kernel enlarges a set's hash table in a worker, which may not run before our commit ends.
/// Until it has, every addition to a table that is three quarters full asks for it again, by an
/// interrupt on recent kernels, and that doubles the addition's cost. What a commit removes counts
/// towards that load until its end, so an edit can pay this too, though the table never grows. Much
/// smaller commits lose more, since each visits every chain.
const USUAL_BATCH: usize = 64 << 10;
/// About as many as always fit in that.
const ELEMENTS_TOGETHER: usize = 512;
/// The room that a commit gains for each rule, which keeps validation to a small part of its time.
const BYTES_FOR_RULE: usize = 128;
