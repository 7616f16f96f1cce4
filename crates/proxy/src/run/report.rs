//! Tells operators and the owners of Services what a write changed.

use std::collections::BTreeMap;

use kubelane_daemon::logs::chain;
use kubelane_model::{Backend, Checkout, Name, ServiceRoutes, Update};
use kubelane_source::{EventType, ObjectRef, Recorder};
use tracing::{info, warn};

/// Adds a checkout to one whose write failed. The result holds one update for each Service.
pub fn merge(earlier: Checkout, later: Checkout) -> Checkout {
    let mut updates: BTreeMap<Name, Update> = BTreeMap::new();
    for update in earlier.updates.into_iter().chain(later.updates) {
        let Some(name) = name(&update).cloned() else { continue };
        let new = update.new.clone();
        updates.entry(name).or_insert(update).new = new;
    }
    let triggers = earlier.triggers.into_iter().chain(later.triggers).take(MAX_TRIGGERS).collect();
    let updates = updates.into_values().filter(|update| update.old != update.new).collect();
    Checkout { updates, triggers, udp: Vec::new() }
}

pub fn log_changes(updates: &[Update]) {
    if updates.len() > MAX_NAMED {
        return info!(services = updates.len(), "Services changed");
    }
    for update in updates {
        let Some(service) = name(update) else { continue };
        let [old, new] = [&update.old, &update.new].map(|routes| backends(routes.as_deref()));
        let frontends = update.new.as_ref().map_or(0, |new| new.routes().count());
        let kept = new.iter().filter(|backend| old.binary_search(backend).is_ok()).count();
        let (backends, added, removed) = (new.len(), new.len() - kept, old.len() - kept);
        match update {
            Update { old: None, .. } => info!(%service, frontends, backends, "Service added"),
            Update { new: None, .. } => info!(%service, "Service removed"),
            _ => info!(%service, frontends, backends, added, removed, "Service changed"),
        }
    }
}

/// Names each problem once, when it appears.
pub fn report_problems(updates: &[Update], recorder: &Recorder) {
    for Update { old, new } in updates {
        let Some(new) = new else { continue };
        let known = old.as_ref().map_or(&[][..], |old| &old.problems);
        for problem in new.problems.iter().filter(|problem| !known.contains(problem)) {
            warn!(service = %new.name, "{problem}");
            let service = ObjectRef::Service(new.name.clone());
            recorder.record(service, EventType::Warning, NOT_SERVED, &problem.to_string());
        }
    }
}

/// The last failure of a job that is retried, so that it is logged once.
#[derive(Default)]
pub struct Trouble(Option<String>);

impl Trouble {
    pub fn check<T>(
        &mut self,
        effect: &str,
        outcome: Result<T, impl std::error::Error>,
    ) -> Option<T> {
        let error = outcome.as_ref().err().map(|error| chain(error));
        if let Some(error) = error.as_ref().filter(|_| error != self.0) {
            warn!(error, "{effect}; retrying");
        }
        self.0 = error;
        outcome.ok()
    }

    pub fn persists(&self) -> bool {
        self.0.is_some()
    }
}

fn name(update: &Update) -> Option<&Name> {
    update.new.as_ref().or(update.old.as_ref()).map(|routes| &routes.name)
}

/// Sorted and distinct.
fn backends(routes: Option<&ServiceRoutes>) -> Vec<Backend> {
    let ports = routes.into_iter().flat_map(|routes| &routes.ports);
    let sets = ports.flat_map(|port| [&port.cluster, &port.local]);
    let mut all: Vec<_> = sets.flat_map(|set| set.backends.iter().copied()).collect();
    all.sort();
    all.dedup();
    all
}

/// The reason of the Events.
pub const NOT_SERVED: &str = "NotFullyServed";
/// A write of more Services than this is logged as one line.
const MAX_NAMED: usize = 10;
const MAX_TRIGGERS: usize = 100_000;

#[cfg(test)]
mod tests {
    use kubelane_model::{
        Change, Event, Protocol,
        samples::{ready, service, slice, tracker},
    };

    use super::*;

    #[test]
    fn failed_writes_add_up_to_the_one_that_would_have_done() {
        let [stays, passes] = [("a", "10.96.0.1"), ("b", "10.96.0.2")]
            .map(|(name, ip)| service(name, ip, Protocol::Tcp));
        let mut stepwise = tracker([stays.clone().into(), passes.clone().into()]);
        let first = stepwise.checkout(&[]);
        let backends = slice(&stays, [ready("10.244.0.1")]);
        stepwise.apply(backends.clone().into());
        stepwise.apply(Event::Service(Change::Delete(passes.name)));
        let at_once = tracker([stays.into(), backends.into()]).checkout(&[]);
        assert_eq!(merge(first, stepwise.checkout(&[])), at_once);
    }
}
