//! Keeps TCP connections from hanging on a backend that is dead.
//!
//! [The rules](crate::layout::failover) report two kinds of packet, and nothing while all is well.
//!
//! - A SYN that its client repeats. Its flow is deleted in time for a later SYN to draw another
//!   backend (`retry`), and the backend is checked, and perhaps ejected (`ejection`).
//! - Data for a backend that has left its list (`departed`). If no slice has the address any more,
//!   and it stays silent, the rules reset the connection (`reset`).

mod departed;
mod ejection;
mod report;
mod reset;
mod retry;
mod table;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use kubelane_model::{
    Backend, Family, Frontend, Lookup, Name, PortState, Protocol, Route, Scheduler,
};

pub use self::{
    departed::{DepartureSweep, note_departures},
    ejection::Return,
    report::Report,
};
use self::{
    ejection::{Complaint, Ejections, Pin, Sibling, Verdict},
    report::Reports,
    reset::Resets,
    retry::{Attempt, Retries},
};
use crate::{
    Error, Proxier,
    conntrack::{Connection, Filter, Flow, Flows, frontends_at},
    kernel::Kernel,
};

/// Acts on the network namespace that it was opened in. It needs a thread of its own.
pub struct Failover {
    reports: Reports,
    flows: Flows,
    watch: Kernel,
    retries: Retries,
    ejections: Ejections,
    /// The addresses that the proxier has been told to keep out.
    out: BTreeSet<IpAddr>,
    /// Newly ejected addresses whose unanswered flows are yet to be deleted, and when to try.
    stranded: Option<(BTreeSet<IpAddr>, Instant)>,
    next_walk: Instant,
    resets: Resets,
    events: Vec<FailoverEvent>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FailoverEvent {
    /// So many flows were deleted, for their next SYN to draw again.
    Retried(Family, u64),
    /// With the Service whose clients got no answer.
    Ejected(Backend, Option<Name>),
    Returned(IpAddr, Return),
    /// So many connections to backends that have vanished will be reset.
    Reset(Family, u64),
}

impl Failover {
    pub fn open() -> Result<Self, Error> {
        let mut flows = Flows::open().map_err(Error::Flows)?;
        // A kernel that lacks the module says so only when asked.
        let nowhere = Backend { ip: Family::V4.unspecified(), port: 0 };
        flows.get(Connection { client: nowhere, destination: nowhere }).map_err(Error::Flows)?;
        Ok(Self {
            reports: Reports::open().map_err(Error::Listen)?,
            flows,
            watch: Kernel::open().map_err(Error::opening)?,
            retries: Retries::default(),
            ejections: Ejections::new(Instant::now()),
            out: BTreeSet::new(),
            stranded: None,
            next_walk: Instant::now(),
            resets: Resets::default(),
            events: Vec::new(),
        })
    }

    /// Blocks until [`Self::step`] has something to do.
    pub fn wait(&self) {
        let dues = [
            self.retries.next_due(),
            self.ejections.next_due(),
            self.stranded.as_ref().map(|(_, due)| *due),
            self.resets.next_due(),
        ];
        let due = dues.into_iter().flatten().min();
        self.reports.wait(due.map(|due| due.saturating_duration_since(Instant::now())));
    }

    /// Afterwards the proxier may [need an ejection](Proxier::needs_ejection). A part that fails does
    /// not hold the others up.
    pub fn step(&mut self, proxier: &Proxier, cluster: &dyn Lookup) -> Result<(), Error> {
        let reports = self.take_reports(proxier, cluster);
        let outcomes = [
            self.judge(proxier, cluster),
            self.retry(cluster),
            self.free_stranded(proxier, cluster),
            self.reset_vanished(proxier, cluster),
        ];
        outcomes.into_iter().fold(reports, Result::and)
    }

    pub fn take_events(&mut self) -> Vec<FailoverEvent> {
        std::mem::take(&mut self.events)
    }

    fn take_reports(&mut self, proxier: &Proxier, cluster: &dyn Lookup) -> Result<(), Error> {
        let (reports, now) = (self.reports.take().map_err(Error::Listen)?, Instant::now());
        for report in reports {
            match report {
                Report::RepeatedSyn(connection) => {
                    self.on_syn(now, connection, proxier, cluster)?
                }
                Report::DataToDeparted(connection) => {
                    let flow = self.flows.get(connection).map_err(Error::Flows)?;
                    flow.inspect(|flow| self.resets.note(now, connection, flow.responder.ip));
                }
            }
        }
        Ok(())
    }

    fn on_syn(
        &mut self,
        now: Instant,
        connection: Connection,
        proxier: &Proxier,
        cluster: &dyn Lookup,
    ) -> Result<(), Error> {
        let route = route(cluster, connection.destination);
        let Some((frontend, route)) = route.filter(|(_, it)| it.port().failover) else {
            return Ok(());
        };
        let flow = self.flows.get(connection).map_err(Error::Flows)?;
        let Some(Flow { responder: backend, is_answered: false, .. }) = flow else { return Ok(()) };
        let (port, client) = (route.port(), connection.client.ip);
        let pin = match port.affinity_seconds {
            Some(_) => Some(Pin::Affinity),
            None => (port.scheduler == Scheduler::HashClient).then_some(Pin::Hash),
        };
        if port.has_backend(&backend) {
            let complaint = Complaint { client, frontend, backend, pin };
            self.ejections
                .complain(now, complaint, || siblings(cluster, &route, backend, &self.out));
        }
        if is_gone(port, backend, &self.out) {
            return self.delete(connection, backend);
        }
        // A backend that ignores only this client will never be ejected.
        let attempt = self.retries.repeat(now, connection, backend);
        let attempt = attempt.filter(|_| pin == Some(Pin::Affinity) && has_choice(port));
        if attempt.is_some_and(|it| it.outweighs_affinity(now, &mut self.watch)) {
            let sibling = siblings(cluster, &route, backend, &self.out).last().map(|it| it.backend);
            proxier.move_client(frontend, client, sibling)?;
            self.delete(connection, backend)?;
        }
        Ok(())
    }

    fn judge(&mut self, proxier: &Proxier, cluster: &dyn Lookup) -> Result<(), Error> {
        let (now, mut outcome) = (Instant::now(), Ok(()));
        if self.ejections.next_due().is_none_or(|due| due > now) {
            return outcome;
        }
        let is_backend = |frontend, backend: &Backend| {
            cluster
                .route(frontend)
                .is_some_and(|it| it.port().failover && it.port().has_backend(backend))
        };
        for verdict in self.ejections.advance(now, &mut self.watch, &is_backend) {
            match verdict {
                Verdict::Ejected(backend, frontend) => {
                    let due = self.next_walk.max(now + WRITE_WAIT);
                    self.stranded.get_or_insert((BTreeSet::new(), due)).0.insert(backend.ip);
                    let service = cluster.route(frontend).map(|it| it.service.name.clone());
                    self.events.push(FailoverEvent::Ejected(backend, service));
                }
                Verdict::Returned(address, why) => {
                    self.events.push(FailoverEvent::Returned(address, why))
                }
                Verdict::Moved(client, frontend, backend) => {
                    outcome = outcome.and(proxier.move_client(frontend, client, Some(backend)));
                }
            }
        }
        self.out = self.ejections.out();
        proxier.set_ejections(&self.out);
        outcome
    }

    fn retry(&mut self, cluster: &dyn Lookup) -> Result<(), Error> {
        let now = Instant::now();
        for attempt @ Attempt { connection, backend, .. } in self.retries.take_due(now) {
            let route = route(cluster, connection.destination);
            let is_futile = route.is_none_or(|(_, route)| {
                let port = route.port();
                // Affinity or a hash would only give it the same backend again.
                let draws_anew = port.affinity_seconds.is_none()
                    && matches!(port.scheduler, Scheduler::Random | Scheduler::RoundRobin);
                is_gone(port, backend, &self.out)
                    || has_choice(port)
                        && (self.ejections.looks_dead(backend.ip)
                            || draws_anew && attempt.is_ignored(now, &mut self.watch))
            });
            if is_futile {
                self.delete(connection, backend)?;
            }
        }
        Ok(())
    }

    /// The flows of an ejected address need not wait for their own repeats, of which a busy node has
    /// more than the rules report. This is the one time that a fault makes us walk all flows.
    fn free_stranded(&mut self, proxier: &Proxier, cluster: &dyn Lookup) -> Result<(), Error> {
        let started = Instant::now();
        let Some((addresses, _)) = self.stranded.take_if(|(_, due)| *due <= started) else {
            return Ok(());
        };
        let families = BTreeSet::from_iter(addresses.iter().copied().map(Family::of));
        // Until the lists are written, a flow could draw the same backend again.
        if families.iter().any(|&family| proxier.needs_ejection(family)) {
            self.stranded = Some((addresses, started + WRITE_WAIT));
            return Ok(());
        }
        let is_stranded = |flow: &Flow| {
            addresses.contains(&flow.responder.ip)
                && route(cluster, flow.destination).is_some_and(|(_, it)| {
                    it.port().failover && is_gone(it.port(), flow.responder, &self.out)
                })
        };
        for family in families {
            let unanswered = Filter::translated(Protocol::Tcp, Some(false));
            let deleted = self.flows.delete_where(family, unanswered, is_stranded);
            self.events.push(FailoverEvent::Retried(family, deleted.map_err(Error::Flows)?));
        }
        self.next_walk = Instant::now() + started.elapsed() * 3;
        Ok(())
    }

    fn reset_vanished(&mut self, proxier: &Proxier, cluster: &dyn Lookup) -> Result<(), Error> {
        let (mut listed, mut vanished) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (Connection { client, destination }, address) in
            self.resets.take_due(Instant::now(), &mut self.watch)
        {
            // While a slice has the address, the pod may be there behind a partition that heals.
            let is_kept = *listed.entry((destination, address)).or_insert_with(|| {
                route(cluster, destination).is_some_and(|(_, it)| {
                    !it.port().failover
                        || cluster.endpoints(&it.service.name).iter().any(|it| it.ip == address)
                })
            });
            if !is_kept {
                vanished.entry(Family::of(address)).or_default().push((client, address));
            }
        }
        for (family, connections) in vanished {
            proxier.reset(family, &connections)?;
            self.events.push(FailoverEvent::Reset(family, connections.len() as u64));
        }
        Ok(())
    }

    fn delete(&mut self, connection: Connection, backend: Backend) -> Result<(), Error> {
        self.retries.forget(connection);
        let is_stuck = |flow: &Flow| !flow.is_answered && flow.responder == backend;
        if self.flows.delete_if(connection, is_stuck).map_err(Error::Flows)? {
            self.events.push(FailoverEvent::Retried(Family::of(backend.ip), 1));
        }
        Ok(())
    }
}

/// The frontend that a TCP flow was addressed to. It has had DNAT or been reported, so for a node
/// port its address is taken to be the node's.
fn route(cluster: &dyn Lookup, to: Backend) -> Option<(Frontend, Route)> {
    let find = |frontend| Some((frontend, cluster.route(frontend)?));
    let [own, node_port, range] = frontends_at(to, Protocol::Tcp);
    find(own)
        .or_else(|| find(range).filter(|(_, range)| range.port().covers(to.port)))
        .or_else(|| find(node_port))
}

/// Whether the port's rules would no longer choose this backend. A flow that is older than its Service
/// had no DNAT, and so has the frontend for a backend.
fn is_gone(port: &PortState, backend: Backend, out: &BTreeSet<IpAddr>) -> bool {
    !port.has_backend(&backend) || (out.contains(&backend.ip) && has_choice(port))
}

fn has_choice(port: &PortState) -> bool {
    port.backends().nth(1).is_some()
}

/// A few others at random, since those with neighbouring addresses share a node and die together.
fn siblings(
    cluster: &dyn Lookup,
    route: &Route,
    suspect: Backend,
    out: &BTreeSet<IpAddr>,
) -> Vec<Sibling> {
    let endpoints = cluster.endpoints(&route.service.name);
    let is_local = |ip| endpoints.iter().any(|it| it.ip == ip && it.local);
    let others = route.port().backends().filter(|it| it.ip != suspect.ip && !out.contains(&it.ip));
    let sibling = |Backend { ip, port }| Sibling {
        // The backends of a port range have no port of their own.
        backend: Backend { ip, port: if port == 0 { suspect.port } else { port } },
        vouches: !is_local(ip) || is_local(suspect.ip),
    };
    let mut chosen = fastrand::choose_multiple(others, 4);
    fastrand::shuffle(&mut chosen);
    // A client that must move gets the last, which should not be a canary.
    let share = |backend: &Backend| route.port().cluster.share(backend);
    chosen.sort_by(|a, b| share(a).total_cmp(&share(b)));
    chosen.into_iter().map(sibling).collect()
}

/// For the sync loop to write an ejection, and for those of a whole node to gather.
const WRITE_WAIT: Duration = Duration::from_millis(20);
