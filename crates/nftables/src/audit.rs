//! Finds elements that another program added, changed or removed.
//!
//! Writes go on meanwhile, so what the audit reads only raises suspects. Each is then looked up by
//! itself, between two writes, when the cache and the kernel must agree.

use kubelane_model::{Family, Frontend};
use kubelane_netlink::{Attributes, Error as NetlinkError};

use crate::{
    Error, Proxier,
    element::{Element, RawKey},
    kernel::{Kernel, LOOKUPS},
    plan::Contents,
    repair::Suspect,
    wire::set::{CLIENTS_IN_SHARD, Set},
};

impl Proxier {
    /// Returns whether the family's elements have drifted, so that it now needs a repair.
    /// Reads nothing unless another program has touched the table since the last audit.
    pub fn audit(&self, family: Family) -> Result<bool, Error> {
        self.lock().notice_others().map_err(Error::Read)?;
        let is_due = self.with_table(family, |table| {
            table.audit_is_urgent = false;
            std::mem::take(&mut table.elements_unchecked)
        });
        if !is_due {
            return Ok(false);
        }
        let outcome = Audit { proxier: self, reader: &mut self.reader(), family }.run();
        outcome.map_err(|error| {
            self.with_table(family, |table| table.elements_unchecked = true);
            Error::Read(error)
        })
    }

    /// Whether the next audit should not wait for its period.
    pub fn audit_is_urgent(&self, family: Family) -> bool {
        self.with_table(family, |table| table.audit_is_urgent)
    }

    /// How full the fullest map of affinity clients is, from 0 to 1. A kernel that does not count
    /// elements has to list them, which takes seconds for a full map.
    pub fn affinity_fill(&self, family: Family) -> Result<f64, Error> {
        let shards = self.lock().table(family).map(|it| Vec::from_iter(it.cache.numbers.shards()));
        let (mut reader, mut most) = (self.counter.lock(), 0);
        for map in shards.into_iter().flatten().map(Set::Clients) {
            most = most.max(reader.count_or_list(family, map).map_err(Error::Read)?);
        }
        Ok(f64::from(most) / f64::from(CLIENTS_IN_SHARD))
    }
}

struct Audit<'a> {
    proxier: &'a Proxier,
    reader: &'a mut Kernel,
    family: Family,
}

impl Audit<'_> {
    /// What is missing cuts traffic, so its repair does not wait for the search for the rest.
    fn run(mut self) -> Result<bool, NetlinkError> {
        let missing = self.missing()?;
        let lacks_any = self.report(missing)?;
        let extra = self.extra()?;
        Ok(self.report(extra)? || lacks_any)
    }

    /// Hands the suspects to the repair, from the first that is no false alarm on.
    fn report(&self, suspects: Vec<Suspect>) -> Result<bool, NetlinkError> {
        let mut suspects = suspects.into_iter();
        while let Some(suspect) = suspects.next() {
            let state = &mut *self.proxier.lock();
            let Some(table) = &mut state.tables[self.family as usize] else { break };
            if table.examine(&mut state.kernel, &suspect)?.is_some() {
                table.damage.elements.extend([suspect].into_iter().chain(suspects));
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn missing(&mut self) -> Result<Vec<Suspect>, NetlinkError> {
        let singles: Vec<_> = self.cache(|all| all.singles.iter().copied().collect());
        let mut suspects = Vec::new();
        self.look_up(singles.into_iter().map(Element::Single), &mut suspects)?;
        let frontends: Vec<Frontend> = self.cache(|all| all.entries.keys().copied().collect());
        for frontend in frontends {
            let entry = self.cache(|all| all.entries.get(&frontend).cloned()).unwrap_or_default();
            self.look_up(entry.parts().map(|part| Element::Of(frontend, part)), &mut suspects)?;
        }
        Ok(suspects)
    }

    fn look_up(
        &mut self,
        expected: impl Iterator<Item = Element>,
        suspects: &mut Vec<Suspect>,
    ) -> Result<(), NetlinkError> {
        let mut expected = expected.peekable();
        let mut run = Vec::with_capacity(LOOKUPS);
        while let Some(set) = expected.peek().map(Element::set) {
            run.extend(std::iter::from_fn(|| expected.next_if(|e| e.set() == set)).take(LOOKUPS));
            let mut right = 0;
            self.reader.look_up(self.family, &run, |found| {
                right += usize::from(found.as_ref() == run.get(right));
            })?;
            suspects.extend(run.drain(..).skip(right).map(Suspect::Ours));
        }
        Ok(())
    }

    /// With none missing, equal numbers mean equal elements. The sets are listed only if the numbers
    /// differ, if some are missing, or if the kernel gives none.
    fn extra(&mut self) -> Result<Vec<Suspect>, NetlinkError> {
        let (family, mut state) = (self.family, self.proxier.lock());
        let Some(table) = state.table(family) else { return Ok(Vec::new()) };
        let expected = table.damage.elements.is_empty().then(|| table.cache.contents.len());
        if expected.is_some() && state.kernel.total(family, Set::written(family))? == expected {
            return Ok(Vec::new());
        }
        drop(state);

        let (proxier, mut suspects) = (self.proxier, Vec::new());
        let is_wanted = |element: Element| {
            proxier.with_table(family, |it| it.cache.contents.find(&element)) == Some(element)
        };
        for set in Set::written(family) {
            self.list(set, |attributes| {
                if !Element::read(family, set, &attributes).is_some_and(is_wanted) {
                    suspects.push(Suspect::Listed(RawKey::read(set, &attributes)));
                }
            })?;
        }
        Ok(suspects)
    }

    /// Gives every element that stays in the set meanwhile, some of them more than once.
    ///
    /// The kernel sends a listing in parts, and begins each by skipping as many elements as it has
    /// sent (`nf_tables_dump_set`). So when we remove one that it has sent, it passes over another.
    /// A listing that one of our removals ran into is therefore made again. On a busy node each may be, so
    /// there is a bound; an element would have to be the one passed over every time.
    fn list(&mut self, set: Set, mut each: impl FnMut(Attributes)) -> Result<(), NetlinkError> {
        let removals = || self.proxier.lock().kernel.removals[self.family as usize];
        for _ in 0..MAX_LISTINGS {
            let before = removals();
            self.reader.elements(self.family, set.name(), &mut each)?;
            if removals() == before {
                break;
            }
        }
        Ok(())
    }

    /// Holds writes back for as long as `read` takes. A table that awaits a sync reads as empty.
    fn cache<T: Default>(&self, read: impl FnOnce(&Contents) -> T) -> T {
        self.proxier.with_table(self.family, |table| read(&table.cache.contents))
    }
}

const MAX_LISTINGS: usize = 3;

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use kubelane_model::{
        Protocol, Update,
        samples::{ready, service, slice, tracker},
    };
    use kubelane_sandbox::Namespace;

    use super::*;
    use crate::Settings;

    #[test]
    fn a_listing_misses_no_element_while_a_change_removes_others() {
        let objects = (1..=40).flat_map(|n| {
            let web = service(&format!("web-{n}"), &format!("10.96.0.{n}"), Protocol::Tcp);
            let backends = slice(&web, (1..=100).map(|pod| ready(&format!("10.244.{n}.{pod}"))));
            [web.into(), backends.into()]
        });
        let updates = tracker(objects).take_changes(&[]).updates;
        let services: Vec<_> = updates.into_iter().filter_map(|update| update.new).collect();
        let test = || {
            let (proxier, settings) = (Proxier::open().unwrap(), Settings::new(Family::V4));
            proxier.sync(&settings, &services).unwrap();
            let deletion = |old: &_| Update { old: Some(Clone::clone(old)), new: None };
            let mut deletions = Some(Vec::from_iter(services[..20].iter().map(deletion)));
            let mut listed = HashSet::new();
            let mut audit =
                Audit { proxier: &proxier, reader: &mut proxier.reader(), family: Family::V4 };
            let note = |element: Attributes| {
                listed.insert(RawKey::read(Set::Backends, &element));
                if let Some(deletions) = deletions.take() {
                    proxier.update(&settings, &deletions).unwrap();
                }
            };
            audit.list(Set::Backends, note).unwrap();

            let mut staying = Vec::new();
            let note = |element: Attributes| staying.push(RawKey::read(Set::Backends, &element));
            audit.list(Set::Backends, note).unwrap();
            assert_eq!(HashSet::<&RawKey>::from_iter(&staying).len(), 2000);
            assert_eq!(staying.iter().filter(|key| !listed.contains(key)).count(), 0);
        };
        Namespace::new().unwrap().enter(test).unwrap();
    }
}
