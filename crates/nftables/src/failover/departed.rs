//! The addresses that have left a list, and may still have connections from this node.
//!
//! To find those connections would take a walk of all flows for each change. Instead the address
//! goes into a set with the change, and the rules report its packets if it falls silent. It expires
//! there by itself, unless a slow sweep finds a connection that still leads to it.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use kubelane_model::{Family, Lookup, PortState, Protocol, ServiceState, Update};

use super::route;
use crate::{
    Error, Proxier,
    conntrack::{Filter, local_addresses},
    element::RawKey,
    kernel::Kernel,
    step::Step,
    wire::set::Set,
};

/// The steps for the addresses that leave a list with these updates.
pub fn note_departures(family: Family, updates: &[Update]) -> Vec<Step> {
    let mut steps = Vec::new();
    for update in updates.iter().filter(|update| update.old.is_some()) {
        let old = addresses(update.old.as_deref(), |port| port.family == family && port.failover);
        let new = addresses(update.new.as_deref(), |port| port.family == family);
        let gone = old.iter().filter(|it| new.binary_search(it).is_err());
        // A deleted Service has no backend left to retry at.
        let just = update.new.is_some().then_some((Set::JustDeparted, JUST_SECONDS));
        for (set, seconds) in [(Set::Departed, SECONDS)].into_iter().chain(just) {
            let add = |address: &IpAddr| Step::AddFor(RawKey::address(set, *address), seconds);
            steps.extend(gone.clone().map(add).take(MAX_AT_ONCE - steps.len()));
        }
    }
    steps
}

/// Sorted and distinct.
fn addresses(service: Option<&ServiceState>, counts: impl Fn(&PortState) -> bool) -> Vec<IpAddr> {
    let ports = service.into_iter().flat_map(|service| &service.ports);
    let mut all = Vec::new();
    for port in ports.filter(|port| port.protocol == Protocol::Tcp && counts(port)) {
        all.extend(port.cluster.slots.iter().chain(&*port.local.slots).map(|backend| backend.ip));
    }
    all.sort_unstable();
    all.dedup();
    all
}

/// Keeps the departed addresses that an open connection leads to from expiring. It walks the flows
/// only if a backend has left since its last run, or if that found such a connection.
#[derive(Clone, Copy)]
pub struct DepartureSweep {
    has_found: bool,
}

impl DepartureSweep {
    pub const PERIOD: Duration = Duration::from_secs(120);

    /// `may_have_missed` makes the first run walk, for backends that left while no proxy ran.
    pub fn new(may_have_missed: bool) -> Self {
        Self { has_found: may_have_missed }
    }

    pub fn run(
        &mut self,
        proxier: &Proxier,
        family: Family,
        cluster: &dyn Lookup,
    ) -> Result<(), Error> {
        self.has_found |= proxier.with_table(family, |it| std::mem::take(&mut it.has_departures));
        if !self.has_found {
            return Ok(());
        }
        let (departed, unowned) = open_connections(family, cluster)?;
        let (mut kernel, mut steps) = (Kernel::open().map_err(Error::opening)?, Vec::new());
        let mut has_found = false;
        for address in departed.union(&unowned) {
            let key = RawKey::address(Set::Departed, *address);
            let left = kernel.time_left(family, &key).map_err(Error::Read)?;
            // A flow that no Service owns is a deleted Service's only if its address is still here.
            if left.is_some() || departed.contains(address) {
                has_found = true;
                if left.is_none_or(|left| left < RENEWAL) {
                    // Before Linux 6.12 adding renews nothing, and it may expire before the removal.
                    let add = Step::AddFor(key.clone(), SECONDS);
                    steps.extend([add.clone(), Step::RemoveStray(key), add]);
                }
            }
        }
        steps.chunks(3 * 512).try_for_each(|some| proxier.amend(family, |_| some.into()))?;
        self.has_found = has_found;
        Ok(())
    }
}

/// The addresses that translated connections lead to: those that their Service no longer uses, and
/// those of flows that belong to no Service.
fn open_connections(
    family: Family,
    cluster: &dyn Lookup,
) -> Result<(BTreeSet<IpAddr>, BTreeSet<IpAddr>), Error> {
    let local = local_addresses().map_err(Error::Flows)?;
    let (mut departed, mut unowned) = (BTreeSet::new(), BTreeSet::new());
    let walk = Filter::translated(Protocol::Tcp, Some(true)).walk(family, |flow, _| {
        let is_local = local.contains(&flow.destination.ip);
        match route(cluster, flow.destination).filter(|(at, _)| is_local || !at.is_node_port()) {
            Some((_, it)) if !it.port().failover || it.port().has_backend(&flow.responder) => {}
            Some(_) => _ = departed.insert(flow.responder.ip),
            None => _ = unowned.insert(flow.responder.ip),
        }
    });
    walk.map(|()| (departed, unowned)).map_err(Error::Flows)
}

/// Two sweeps fit in it, so a connection that merely lingers in TIME_WAIT causes no write.
const SECONDS: u32 = 300;
const RENEWAL: Duration = Duration::from_secs(150);
/// Until a flow's first repeat, from which on the proxy [follows](super::retry) it. No longer, since
/// the drop goes by address, and so also meets the SYNs of a Service that still has it.
const JUST_SECONDS: u32 = 2;
/// Those beyond it wait for the next sweep, which finds the ones that matter.
const MAX_AT_ONCE: usize = 4096;
