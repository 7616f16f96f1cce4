//! What the table holds for the cluster, and the steps that bring it to new routes. No I/O.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use kubelane_model::{Family, Frontend, Policy, PortRoutes, Protocol, ServiceRoutes};

use crate::{
    affinity::{Ids, StickyChain, chain_name},
    element::{Element, Single},
    entry::{self, Entry},
    step::Step,
};

/// The part of a table that follows the Services.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub entries: HashMap<Frontend, Entry>,
    pub singles: HashSet<Single>,
    pub sticky: HashMap<Arc<str>, StickyChain>,
}

impl Contents {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.entries.values().map(Entry::len).sum::<usize>() + self.singles.len()
    }

    pub fn holds(&self, element: &Element) -> bool {
        match element {
            Element::Of(frontend, part) => {
                self.entries.get(frontend).is_some_and(|e| e.holds(part))
            }
            Element::Single(single) => self.singles.contains(single),
        }
    }
}

/// Our picture of one family's table. It is right only while every step that it gave is applied.
#[derive(Debug)]
pub struct Mirror {
    pub contents: Contents,
    /// Chains that nothing refers to. Some kernels refuse to delete one in the commit that frees it.
    pub retired_chains: BTreeSet<Arc<str>>,
    pub retired_sets: BTreeSet<Arc<str>>,
    family: Family,
    ids: Ids,
}

/// Takes steps in order. Those of one call belong in one commit, but any prefix of them is safe.
pub trait Sink {
    type Error;

    fn take(&mut self, steps: &[Step]) -> Result<(), Self::Error>;
}

impl Mirror {
    pub fn new(family: Family, first_id: u32) -> Self {
        Self {
            contents: Contents::default(),
            retired_chains: BTreeSet::new(),
            retired_sets: BTreeSet::new(),
            family,
            ids: Ids(first_id),
        }
    }

    /// Takes from `found` the entries that these Services will [settle](Self::settle) in. They stay
    /// in their hash table, because a second one would set the process's peak of memory.
    pub fn adopt(&mut self, found: &mut Contents, services: &[&ServiceRoutes]) {
        let ports = services.iter().flat_map(|service| &service.ports);
        let routes = ports.filter(|port| port.family == self.family).flat_map(|port| &port.routes);
        let mut wanted: Vec<_> = routes.map(|route| route.frontend).collect();
        wanted.sort_unstable();
        let mut entries = std::mem::take(&mut found.entries);
        found.entries = entries.extract_if(|key, _| wanted.binary_search(key).is_err()).collect();
        entries.reserve(wanted.len() - entries.len());
        self.contents.entries = entries;
    }

    /// Takes out what these Services own, for [`Self::settle`] to reuse or remove.
    pub fn withdraw<'a>(&mut self, services: impl Iterator<Item = &'a ServiceRoutes>) -> Contents {
        let (held, mut stale) = (&mut self.contents, Contents::default());
        for service in services {
            for port in service.ports.iter().filter(|port| port.family == self.family) {
                let frontends = port.routes.iter().map(|route| route.frontend);
                stale.entries.extend(frontends.filter_map(|key| held.entries.remove_entry(&key)));
                let chains = sticky_names(service, port).into_iter().flatten();
                stale.sticky.extend(chains.filter_map(|name| held.sticky.remove_entry(&name)));
            }
            let addresses = service.cluster_ips.iter().map(|ip| Single::ClusterIp(*ip));
            stale.singles.extend(addresses.filter_map(|single| held.singles.take(&single)));
        }
        stale
    }

    /// Puts the Services in, reusing what `stale` has of theirs, then removes the rest of `stale`.
    /// Returns the UDP frontends that went.
    pub fn settle<'a, S: Sink>(
        &mut self,
        mut stale: Contents,
        services: impl Iterator<Item = &'a ServiceRoutes>,
        sink: &mut S,
    ) -> Result<Vec<Frontend>, S::Error> {
        let mut steps = Vec::new();
        for service in services {
            self.put_service(service, &mut stale, &mut steps);
            sink.take(&steps)?;
            steps.clear();
        }
        for (frontend, entry) in &stale.entries {
            entry.change_to(&Entry::default(), *frontend, &mut steps);
            sink.take(&steps)?;
            steps.clear();
        }
        for single in stale.singles {
            sink.take(&[Step::Remove(Element::Single(single))])?;
        }
        self.retired_chains.extend(stale.sticky.into_keys());
        Ok(stale.entries.into_keys().filter(|gone| gone.protocol == Protocol::Udp).collect())
    }

    pub fn put_single(&mut self, single: Single, stale: &mut Contents, steps: &mut Vec<Step>) {
        if self.contents.singles.insert(single) && !stale.singles.remove(&single) {
            steps.push(Step::Add(Element::Single(single)));
        }
    }

    /// The steps that delete what is retired.
    pub fn burial(&self) -> Vec<Step> {
        let chains = || self.retired_chains.iter().cloned();
        let sets = self.retired_sets.iter().cloned().map(Step::DeleteSet);
        chains().map(Step::FlushChain).chain(sets).chain(chains().map(Step::DeleteChain)).collect()
    }

    fn put_service(
        &mut self,
        service: &ServiceRoutes,
        stale: &mut Contents,
        steps: &mut Vec<Step>,
    ) {
        let family = self.family;
        for port in service.ports.iter().filter(|port| port.family == family) {
            let sticky = sticky_names(service, port);
            self.put_sticky_chains(port, &sticky, stale, steps);
            for route in &port.routes {
                let held = self.contents.entries.entry(route.frontend);
                let old =
                    held.or_insert_with_key(|key| stale.entries.remove(key).unwrap_or_default());
                let new = Entry::wanted(port, route, &sticky, old);
                if new != *old {
                    old.change_to(&new, route.frontend, steps);
                }
                *old = new;
            }
        }
        for ip in service.cluster_ips.iter().filter(|ip| family.holds(**ip)) {
            self.put_single(Single::ClusterIp(*ip), stale, steps);
        }
    }

    /// A backend has one id in both of a port's chains, so that all frontends share affinity.
    fn put_sticky_chains(
        &mut self,
        port: &PortRoutes,
        names: &[Option<Arc<str>>; 2],
        stale: &mut Contents,
        steps: &mut Vec<Step>,
    ) {
        let Some(seconds) = port.affinity_seconds else { return };
        let old = names.each_ref().map(|name| stale.sticky.remove(name.as_ref()?));
        for policy in [Policy::Cluster, Policy::Local] {
            let Some(name) = &names[policy as usize] else { continue };
            let sibling = names.iter().flatten().find_map(|name| self.contents.sticky.get(name));
            let known = || [&old[policy as usize], &old[1 - policy as usize]].into_iter().flatten();
            let members = port.selection(policy).backends.iter().map(|&backend| {
                let id = known().chain(sibling).find_map(|chain| chain.id(backend));
                (backend, id.unwrap_or_else(|| self.ids.next()))
            });
            let chain =
                StickyChain { protocol: port.protocol, seconds, members: members.collect() };
            if old[policy as usize].as_ref() != Some(&chain) {
                Step::rewrite(name.clone(), None, chain.rules(self.family), steps);
            }
            self.retired_chains.remove(name);
            self.contents.sticky.insert(name.clone(), chain);
        }
    }
}

/// The affinity chain that a port needs for each policy.
fn sticky_names(service: &ServiceRoutes, port: &PortRoutes) -> [Option<Arc<str>>; 2] {
    [Policy::Cluster, Policy::Local].map(|policy| {
        let needed = port.affinity_seconds.is_some()
            && !port.selection(policy).backends.is_empty()
            && port.routes.iter().any(|route| entry::policies(route).contains(&Some(policy)));
        needed.then(|| chain_name(service, port, policy))
    })
}
