//! What the table holds for the Services, and the steps that bring it to their new state. No I/O.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use kubelane_model::{Family, Frontend, FrontendState, PortState, Protocol, ServiceState};

use crate::{
    Settings,
    affinity::{Affinity, Numbers, PortIds, Timeout},
    dynamic_chain::DynamicChain,
    element::{Element, Single},
    entry::{Entry, PortPlan},
    ranges,
    step::Step,
};

/// The part of a table that follows the Services.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub entries: HashMap<Frontend, Entry>,
    /// The elements that belong to no frontend.
    pub singles: HashSet<Single>,
    /// The intact dynamic chains, and how many frontends lead to each.
    pub chains: HashMap<DynamicChain, usize>,
}

impl Contents {
    pub fn ejected(&self) -> BTreeSet<IpAddr> {
        let address = |it: &Single| if let Single::Ejected(ip) = it { Some(*ip) } else { None };
        self.singles.iter().filter_map(address).collect()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.entries.values().map(Entry::len).sum::<usize>() + self.singles.len()
    }

    fn or<'a>(&'a self, other: &'a Self, frontend: Frontend) -> Option<&'a Entry> {
        self.entries.get(&frontend).or_else(|| other.entries.get(&frontend))
    }

    /// Its element that has the same key.
    pub fn find(&self, element: &Element) -> Option<Element> {
        match element {
            Element::Of(at, part) => Some(Element::Of(*at, self.entries.get(at)?.find(part)?)),
            Element::Single(single) => self.singles.get(single).copied().map(Element::Single),
        }
    }
}

/// What one family's table holds, as far as we know. It is right only while every step that it gave
/// is applied.
#[derive(Debug)]
pub struct TableCache {
    pub contents: Contents,
    /// Chains that nothing refers to. Some kernels refuse to delete one in the commit that frees it.
    pub unused_chains: BTreeSet<Arc<str>>,
    pub unused_sets: BTreeSet<Arc<str>>,
    pub numbers: Numbers,
    /// The addresses that the lists do without.
    pub ejected: BTreeSet<IpAddr>,
    family: Family,
    /// How many of the frontends are those of port ranges.
    ranged: usize,
    /// Chains that may have lost their last frontend.
    released: Vec<DynamicChain>,
}

/// Takes steps in order. Those of one call belong in one commit, but any prefix of them is safe.
pub type Sink<'a, E> = dyn FnMut(&[Step]) -> Result<(), E> + 'a;

impl TableCache {
    pub fn new(family: Family, seed: u32) -> Self {
        Self {
            contents: Contents::default(),
            unused_chains: BTreeSet::new(),
            unused_sets: BTreeSet::new(),
            numbers: Numbers::new(seed),
            ejected: BTreeSet::new(),
            ranged: 0,
            family,
            released: Vec::new(),
        }
    }

    /// Takes the entries of these Services from `found`, ahead of [`Self::reconcile`]. They stay in
    /// their hash table, because a second one would set the process's peak of memory.
    pub fn adopt(&mut self, found: &mut Contents, services: &[&ServiceState]) {
        let ports = services.iter().flat_map(|service| &service.ports);
        let frontends =
            ports.filter(|port| port.family == self.family).flat_map(|port| &port.frontends);
        let mut wanted: Vec<_> = frontends.map(|state| state.frontend).collect();
        wanted.sort_unstable();
        found.entries.values().for_each(|entry| self.numbers.hold(entry.affinity()));
        let mut entries = std::mem::take(&mut found.entries);
        found.entries = entries.extract_if(|key, _| wanted.binary_search(key).is_err()).collect();
        entries.reserve(wanted.len() - entries.len());
        self.contents.entries = entries;
        self.contents.chains = std::mem::take(&mut found.chains);
        self.released = self.contents.chains.keys().copied().collect();
    }

    /// Takes out what these Services own, for [`Self::reconcile`] to reuse or remove.
    pub fn take_out<'a>(&mut self, services: impl Iterator<Item = &'a ServiceState>) -> Contents {
        let (held, mut stale) = (&mut self.contents, Contents::default());
        for service in services {
            for port in service.ports.iter().filter(|port| port.family == self.family) {
                let frontends = port.frontends.iter().map(|state| state.frontend);
                stale.entries.extend(frontends.filter_map(|key| held.entries.remove_entry(&key)));
            }
            let addresses = service.cluster_ips.iter().map(|ip| Single::ClusterIp(*ip));
            stale.singles.extend(addresses.filter_map(|single| held.singles.take(&single)));
        }
        for chain in stale.entries.iter().flat_map(|(at, entry)| entry.chains(*at)) {
            held.chains.entry(chain).and_modify(|users| *users = users.saturating_sub(1));
            self.released.push(chain);
        }
        self.ranged -= stale.entries.keys().filter(|at| at.is_range()).count();
        stale
    }

    /// Puts the Services in, reusing what `stale` has of theirs, then removes the rest of `stale`.
    /// Returns the UDP frontends that went.
    pub fn reconcile<'a, E>(
        &mut self,
        mut stale: Contents,
        services: impl Iterator<Item = &'a ServiceState>,
        sink: &mut Sink<E>,
    ) -> Result<Vec<Frontend>, E> {
        let mut steps = Vec::new();
        for service in services {
            self.put_service(service, &mut stale, &mut steps);
            sink(&steps)?;
            steps.clear();
        }
        for (frontend, entry) in &stale.entries {
            self.numbers.release(entry.affinity());
            entry.change_to(&Entry::default(), *frontend, &mut steps);
            sink(&steps)?;
            steps.clear();
        }
        for chain in self.released.drain(..) {
            if self.contents.chains.get(&chain) == Some(&0) {
                self.contents.chains.remove(&chain);
                self.unused_chains.insert(chain.name());
                if let DynamicChain::Timeout(timeout) = chain {
                    stale.singles.extend(self.contents.singles.take(&Single::Timeout(timeout)));
                }
            }
        }
        for single in stale.singles {
            sink(&[Step::Remove(Element::Single(single))])?;
        }
        Ok(stale.entries.into_keys().filter(|gone| gone.protocol == Protocol::Udp).collect())
    }

    pub fn put_single(&mut self, single: Single, stale: &mut Contents, steps: &mut Vec<Step>) {
        if self.contents.singles.insert(single) && !stale.singles.remove(&single) {
            steps.push(Step::Add(Element::Single(single)));
        }
    }

    pub fn remove_single(&mut self, single: Single, steps: &mut Vec<Step>) {
        if self.contents.singles.remove(&single) {
            steps.push(Step::Remove(Element::Single(single)));
        }
    }

    /// The settings, less the rules that no Service needs any more.
    pub fn needs_of(&self, settings: &Settings) -> Settings {
        let is_timeout = |chain: &DynamicChain| matches!(chain, DynamicChain::Timeout(_));
        let affinity = settings.affinity && self.contents.chains.keys().any(is_timeout);
        Settings { affinity, port_ranges: self.ranged > 0, ..settings.clone() }
    }

    /// The steps that delete the unused chains and sets.
    pub fn gc_steps(&self) -> Vec<Step> {
        let chains = || self.unused_chains.iter().cloned();
        let sets = self.unused_sets.iter().cloned().map(Step::DeleteSet);
        // An unused map may jump to an unused chain.
        let pause = (!self.unused_sets.is_empty()).then_some(Step::Commit);
        let emptying = chains().map(Step::FlushChain).chain(sets).chain(pause);
        emptying.chain(chains().map(Step::DeleteChain)).collect()
    }

    fn put_service(&mut self, service: &ServiceState, stale: &mut Contents, steps: &mut Vec<Step>) {
        let (family, mut shard) = (self.family, None);
        let ports = service.ports.iter().filter(|port| port.family == family);
        // Every frontend that has source ranges has the same.
        let mut frontends = ports.clone().flat_map(|port| &port.frontends);
        let ranges = frontends.find_map(|it| it.source_ranges.as_deref()).map(ranges::split);
        for port in ports {
            let ids = port.affinity_seconds.filter(|_| !port.frontends.is_empty()).map(|seconds| {
                let shard = *shard.get_or_insert_with(|| self.shard_of(service, stale));
                self.assign_ids(port, seconds, shard, stale)
            });
            if let Some(timeout) = ids.as_ref().map(|ids| ids.port.timeout()) {
                self.put_chain(DynamicChain::Timeout(timeout), port.frontends.len(), steps);
                self.put_single(Single::Timeout(timeout), stale, steps);
            }
            let plan = PortPlan::new(port, &self.ejected, ids, ranges.as_ref());
            for state @ FrontendState { frontend, .. } in &port.frontends {
                // The place stays taken meanwhile: removals would make the hash table grow.
                let held = self.contents.entries.get_mut(frontend).map(std::mem::take);
                let old = held.or_else(|| stale.entries.remove(frontend)).unwrap_or_default();
                let new = Entry::wanted(&plan, state, &old);
                new.counters(*frontend).for_each(|counter| self.put_chain(counter, 1, steps));
                if new != old {
                    self.numbers.hold(new.affinity());
                    self.numbers.release(old.affinity());
                    old.change_to(&new, *frontend, steps);
                }
                self.ranged += usize::from(frontend.is_range());
                self.contents.entries.insert(*frontend, new);
            }
        }
        for ip in service.cluster_ips.iter().filter(|ip| family.holds(**ip)) {
            self.put_single(Single::ClusterIp(*ip), stale, steps);
        }
    }

    fn put_chain(&mut self, chain: DynamicChain, users: usize, steps: &mut Vec<Step>) {
        *self.contents.chains.entry(chain).or_insert_with(|| {
            self.unused_chains.remove(&chain.name());
            chain.write(self.family, steps);
            0
        }) += users;
    }

    /// A Service stays in the shard that any of its ports is in.
    fn shard_of(&self, service: &ServiceState, stale: &Contents) -> u8 {
        let ports = service.ports.iter().filter(|port| port.family == self.family);
        let mut firsts = ports.filter_map(|port| port.frontends.first());
        let held = firsts.find_map(|first| self.contents.or(stale, first.frontend)?.timeout());
        held.map_or_else(|| self.numbers.emptiest_shard(), Timeout::shard)
    }

    /// Backends keep the ids that they have at any of the port's frontends. The port keeps the number
    /// of its first, the cluster IP: another may have just been another Service's.
    fn assign_ids(
        &mut self,
        port: &PortState,
        seconds: u32,
        shard: u8,
        stale: &Contents,
    ) -> PortIds {
        let all = port.frontends.iter();
        let held = all.map(|state| self.contents.or(stale, state.frontend)?.affinity());
        let number = held.clone().next().flatten().and_then(|first| first.port);
        self.numbers.assign(port, seconds, shard, number, held.flatten().flat_map(Affinity::ids))
    }
}
