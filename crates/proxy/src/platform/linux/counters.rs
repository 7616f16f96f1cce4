//! Turns the kernel's counters for frontends into totals for Service ports.
//!
//! A thread of its own reads them, and only when asked: by a scrape, or because a frontend has left
//! its port and its counters are to go. The sync loop itself reads in the two rare cases where its
//! next write would make counters ambiguous: those of a frontend that changes hands, and all of
//! them before the table may be made anew.

mod ledger;
mod owners;
mod pages;
#[cfg(test)]
pub mod tests;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, OnceLock,
        mpsc::{self, Receiver, Sender},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use kubelane_daemon::{http::Response, logs::chain};
use kubelane_model::{Family, Frontend, ServiceState, Update};
use kubelane_nftables::{Error, Outcome, Proxier};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::{
    ledger::Ledger,
    owners::{Due, Owners, Tidy},
    pages::Reading,
};
use super::host::Host;
use crate::{error::LastError, traffic::Query};

#[derive(Default)]
pub struct Counters {
    /// Never held for long, since every change takes it.
    owners: Mutex<Owners>,
    /// Held for the whole of a reading.
    books: Mutex<Books>,
    requests: OnceLock<Sender<Request>>,
}

#[derive(Default)]
struct Books {
    ledger: Ledger,
    last_error: LastError,
    failures: u64,
    /// Whether the ledger knows what was counted before this process.
    has_baseline: bool,
    /// The kernel has counters that nobody owns, and that could not be deleted.
    has_leftovers: bool,
}

impl Books {
    fn note<T>(&mut self, reading: Result<&T, &Error>) {
        self.last_error.check("cannot read the Services' counters", reading);
        self.failures += u64::from(reading.is_err());
        self.has_leftovers |= reading.is_err();
    }
}

/// None asks only that the counters of departed frontends go soon.
pub type Request = Option<(Query, oneshot::Sender<Response>)>;

impl Counters {
    /// Returns what [`Self::serve`] takes.
    pub fn open(&self) -> Receiver<Request> {
        let (sender, receiver) = mpsc::channel();
        self.requests.get_or_init(|| sender);
        receiver
    }

    pub fn ask(&self, query: Query) -> oneshot::Receiver<Response> {
        let (sender, receiver) = oneshot::channel();
        self.send(Some((query, sender)));
        receiver
    }

    /// Call it before the changes are written.
    pub fn update(&self, proxier: &Proxier, updates: &[Update]) {
        let handed_over = self.owners.lock().update(updates);
        if !handed_over.is_empty() {
            let books = &mut *self.books.lock();
            let outcome = self.hand_over(proxier, books, handed_over);
            books.note(outcome.as_ref());
        }
    }

    /// Call it before a write that may make the table anew, as the first does. A counter that was
    /// lost, and has passed its old value by the next scrape, would look as if it had only grown a little.
    pub fn before_rewrite(&self, proxier: &Proxier) {
        let books = &mut *self.books.lock();
        if !std::mem::replace(&mut books.has_baseline, true) {
            for &family in proxier.families() {
                let listing = proxier.counts(family);
                books.note(listing.as_ref());
                books.ledger.start_from(&listing.unwrap_or_default());
            }
        } else if !books.ledger.is_empty() {
            _ = self.read(proxier, books);
        }
    }

    /// Call it once every change so far is in the family's table.
    pub fn written(&self, family: Family) {
        match self.owners.lock().written(family) {
            // Any question brings a reading at once, and nobody need wait for the answer.
            Tidy::Now => drop(self.ask(Query::Metrics)),
            Tidy::Soon => self.send(None),
            Tidy::No => {}
        }
    }

    /// All who wait share one reading, which begins after they asked.
    pub fn serve(&self, proxier: &Proxier, requests: &Receiver<Request>) -> ! {
        let (born, mut tidy_at, mut tidy_delay) = (Instant::now(), None::<Instant>, MIN_TIDY_DELAY);
        loop {
            let wait = tidy_at.map(|at| at.saturating_duration_since(Instant::now()));
            let first = requests.recv_timeout(wait.unwrap_or(Duration::MAX));
            let asked = Vec::from_iter(first.into_iter().chain(requests.try_iter()).flatten());
            let started = Instant::now();
            if asked.is_empty() && *tidy_at.get_or_insert(started + tidy_delay) > started {
                continue;
            }
            let has_leftovers = self.answer(proxier, asked, started - born);
            // Within the bounds below, tidying takes a hundredth of a core, and scrapes a fifth.
            let took = started.elapsed();
            tidy_delay = (took * 100).clamp(MIN_TIDY_DELAY, MAX_TIDY_DELAY);
            let is_untidy = self.owners.lock().is_untidy() || has_leftovers;
            tidy_at = is_untidy.then(|| Instant::now() + tidy_delay);
            sleep((took * 4).min(MAX_REST));
        }
    }

    /// Returns whether counters are left that should have gone.
    fn answer(
        &self,
        proxier: &Proxier,
        asked: Vec<(Query, oneshot::Sender<Response>)>,
        uptime: Duration,
    ) -> bool {
        let books = &mut *self.books.lock();
        let reading = Reading {
            services: self.read(proxier, books),
            ledger: &books.ledger,
            failures: books.failures,
            ejected: proxier.ejections(),
            conntrack: Host::real().conntrack_fill(),
            uptime,
        };
        let mut pages = HashMap::new();
        for (query, sender) in asked.into_iter().filter(|(_, sender)| !sender.is_closed()) {
            _ = sender.send(pages.entry(query).or_insert_with_key(|it| reading.page(it)).clone());
        }
        books.has_leftovers
    }

    /// Brings the totals up to date. Returns every Service, or why the totals are out of date.
    fn read(&self, proxier: &Proxier, books: &mut Books) -> Result<Vec<Arc<ServiceState>>, String> {
        let outcome = self.try_read(proxier, books);
        books.note(outcome.as_ref());
        outcome.map_err(|error| chain(&error))?.ok_or_else(|| NOT_SERVING.into())
    }

    fn try_read(
        &self,
        proxier: &Proxier,
        books: &mut Books,
    ) -> Result<Option<Vec<Arc<ServiceState>>>, Error> {
        // In this order: what is due has stopped counting before the listing, and whatever is in
        // the listing was known before the view.
        let due = self.owners.lock().due();
        let mut listing = Vec::new();
        for &family in &due.families {
            listing.append(&mut proxier.counts(family)?);
        }
        let view = self.owners.lock().view();
        let unowned = books.ledger.record_all(&listing, &view, &due);
        books.has_leftovers = false;
        self.close(proxier, books, &due, &unowned);
        Ok((!due.families.is_empty()).then_some(view.services))
    }

    /// Gives what these frontends have counted to their old ports, and deletes their counters.
    fn hand_over(
        &self,
        proxier: &Proxier,
        books: &mut Books,
        frontends: HashSet<Frontend>,
    ) -> Result<(), Error> {
        let listing = proxier.counts_of(frontends.iter().copied())?;
        let due = Due { families: Family::ALL.into(), frontends };
        let view = self.owners.lock().view_of_departed();
        let unowned = books.ledger.record(&listing, &view, &due);
        self.close(proxier, books, &due, &unowned);
        Ok(())
    }

    fn close(
        &self,
        proxier: &Proxier,
        books: &mut Books,
        due: &Due,
        unowned: &[(Frontend, Outcome)],
    ) {
        for &family in &due.families {
            let keys = Vec::from_iter(unowned.iter().copied().filter(|it| it.0.family() == family));
            if keys.is_empty() {
                continue;
            }
            // A table that awaits a sync takes no write.
            match proxier.forget_counts(family, &keys) {
                Ok(()) if !proxier.needs_sync(family) => books.ledger.forget(&keys),
                outcome => {
                    tracing::debug!(%family, ?outcome, "some counters are yet to be deleted");
                    books.has_leftovers = true;
                }
            }
        }
        self.owners.lock().close(due);
    }

    fn send(&self, request: Request) {
        if let Some(requests) = self.requests.get() {
            _ = requests.send(request);
        }
    }
}

const MIN_TIDY_DELAY: Duration = Duration::from_secs(1);
const MAX_TIDY_DELAY: Duration = Duration::from_secs(10);
const MAX_REST: Duration = Duration::from_secs(1);
const NOT_SERVING: &str = "the proxy has not written its rules yet; its /readyz says why";
