//! What failover writes to the tables.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use kubelane_model::{Backend, Family, Frontend, Lookup, ServiceState, Update};

use crate::{
    Error, Proxier, Settings, Written,
    apply::apply,
    element::{RawKey, Single},
    plan::{Contents, TableCache},
    plane::Table,
    step::{Client, Step},
    wire::{self, Fields, rule::Rule, set::Set},
};

impl Proxier {
    /// Whether the kernel refuses the rules for failover. It changes nothing, but is slow.
    pub fn lacks_failover(&self, family: Family) -> bool {
        let mut steps = vec![Step::PutTable];
        let is_refused = |steps: &[Step]| self.reader().rehearse(family, steps).is_err();
        if is_refused(&steps) {
            return false;
        }
        Step::rewrite("failover".into(), None, vec![Rule::new(family).report()], &mut steps);
        is_refused(&steps)
    }

    /// From the next [`Self::eject`] or sync on, the lists do without these addresses.
    pub fn set_ejections(&self, addresses: &BTreeSet<IpAddr>) {
        let of =
            |family: Family| addresses.iter().copied().filter(|ip| family.holds(*ip)).collect();
        *self.ejections.lock() = Family::ALL.map(of);
    }

    pub fn ejections(&self) -> BTreeSet<IpAddr> {
        self.ejections.lock().iter().flatten().copied().collect()
    }

    /// Whether [`Self::eject`] has something to write.
    pub fn needs_ejection(&self, family: Family) -> bool {
        self.with_table(family, |it| it.cache.ejected != self.ejections.lock()[family as usize])
    }

    /// Takes ejected addresses out of the lists, and puts the others back. The table must be up to
    /// date with the last change set of `cluster`.
    pub fn eject(&self, settings: &Settings, cluster: &dyn Lookup) -> Result<Written, Error> {
        let family = settings.family;
        let wanted = self.ejections.lock()[family as usize].clone();
        let changed = self.with_table(family, |table| &table.cache.ejected ^ &wanted);
        let again = |it: Arc<ServiceState>| Update { old: Some(it.clone()), new: Some(it) };
        let updates = Vec::from_iter(cluster.backed_by(&changed).into_iter().map(again));
        self.update_with(settings, &updates, |Table { cache, .. }| {
            let mut steps = Vec::new();
            for &address in &changed {
                let single = Single::Ejected(address);
                if wanted.contains(&address) {
                    cache.put_single(single, &mut Contents::default(), &mut steps);
                } else {
                    cache.remove_single(single, &mut steps);
                }
            }
            cache.ejected = wanted;
            steps
        })
    }

    /// Has the next packet of each client's connection to that address reset. All are of one family.
    pub(super) fn reset(&self, family: Family, all: &[(Backend, IpAddr)]) -> Result<(), Error> {
        let step = |&(client, address): &(Backend, IpAddr)| {
            let key = Fields::new().then_ip(client.ip).then(&client.port.to_be_bytes());
            Step::AddFor(RawKey::new(Set::Vanished, key.then_ip(address)), RESET_SECONDS)
        };
        self.amend(family, |_| all.iter().map(step).collect())
    }

    /// Ends a client's affinity at a frontend. It gets `backend` instead, if the frontend has that.
    pub(super) fn move_client(
        &self,
        frontend: Frontend,
        address: IpAddr,
        backend: Option<Backend>,
    ) -> Result<(), Error> {
        let plan = |cache: &TableCache| {
            let affinity = cache.contents.entries.get(&frontend)?.affinity()?;
            let (port, timeout) = affinity.port.map(|port| (port.number(), port.timeout()))?;
            let key = wire::client_key(address).then(&port.to_ne_bytes());
            let forget = Step::RemoveStray(RawKey::new(Set::Clients(timeout.shard()), key));
            let backend =
                backend.map(|it| if frontend.is_range() { Backend { port: 0, ..it } } else { it });
            let milliseconds_left = u64::from(timeout.seconds()) * 1000;
            let client = |id| Step::Remember(Client { address, id, timeout, milliseconds_left });
            Some(
                [forget]
                    .into_iter()
                    .chain(backend.and_then(|it| affinity.id(it)).map(client))
                    .collect(),
            )
        };
        match self.amend(frontend.family(), |cache| plan(cache).unwrap_or_default()) {
            // It was not remembered.
            Err(Error::Write { source, .. }) if source.is_not_found() => Ok(()),
            outcome => outcome,
        }
    }

    /// Writes to the sets that the cache does not follow, from any thread, unless a sync is due.
    pub(crate) fn amend(
        &self,
        family: Family,
        plan: impl FnOnce(&TableCache) -> Vec<Step>,
    ) -> Result<(), Error> {
        let state = &mut *self.lock();
        let Some(table) = &state.tables[family as usize] else { return Ok(()) };
        let outcome = apply(&mut state.kernel, family, &[plan(&table.cache)]);
        outcome.map(drop).map_err(|source| Error::writing(family, source))
    }
}

/// Longer than the 120 s that a client may wait before its next retransmission.
const RESET_SECONDS: u32 = 130;
