//! Keeps the iptables chains that let Service traffic and health checks through a firewall.

use std::{
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use kubelane_model::{Family, ServiceRoutes, Update};
use kubelane_nftables::takeover::{Revision, StaticChain, StaticChains};
use tracing::info;

use super::settings::masquerade_mark;
use crate::{config::Config, run::report::Trouble};

/// What the chains are to hold for the Services that `updates` add.
pub fn static_chains(config: &Config, updates: &[Update]) -> StaticChains {
    let (mark, create) = (masquerade_mark(config), config.static_chains);
    let mut chains = StaticChains { mark, create, ..StaticChains::default() };
    follow(&mut chains, updates);
    chains
}

/// The writer's side: it says which ports to open, and never waits for iptables.
pub struct Firewall {
    wanted: Mutex<StaticChains>,
    changed: Condvar,
}

impl Firewall {
    pub fn new(config: &Config) -> Self {
        Self { wanted: Mutex::new(static_chains(config, &[])), changed: Condvar::new() }
    }

    pub fn update(&self, updates: &[Update]) {
        if follow(&mut self.wanted(), updates) {
            self.changed.notify_one();
        }
    }

    fn wanted(&self) -> MutexGuard<'_, StaticChains> {
        self.wanted.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The side that writes.
#[derive(Default)]
pub struct Keeper {
    written: StaticChains,
    /// The rulesets as the last check found them, if it found them right, and when that was.
    /// Legacy tables are known only by their sizes, so the same revision is not trusted for long.
    checked: Option<(Revision, Instant)>,
    trouble: Trouble,
}

impl Keeper {
    /// Follows each change of the ports at once, and a firewall's reload within a second.
    pub fn run(mut self, firewall: &Firewall, families: &[Family]) -> ! {
        loop {
            let same = |wanted: &mut StaticChains| *wanted == self.written;
            drop(firewall.changed.wait_timeout_while(firewall.wanted(), PERIOD, same));
            self.check(firewall, families);
        }
    }

    pub fn check(&mut self, firewall: &Firewall, families: &[Family]) {
        let (wanted, revision) = (firewall.wanted().clone(), Revision::read(families).ok());
        let trusted = self.checked.as_ref().filter(|(_, at)| at.elapsed() < LONGEST_TRUST);
        if wanted == self.written && trusted.is_some_and(|(it, _)| Some(it) == revision.as_ref()) {
            return;
        }
        let effect = "a firewall that drops by default would cut Services";
        let outcome = self.trouble.check(effect, wanted.ensure(families));
        let was_right = outcome.as_ref().is_some_and(Vec::is_empty);
        (self.written, self.checked) = (wanted, revision.zip(was_right.then(Instant::now)));
        for StaticChain { name, family, back_end, is_new } in outcome.into_iter().flatten() {
            info!(%family, "{} the {back_end} chain {name}", if is_new { "created" } else { "updated" });
        }
    }
}

/// Returns whether any Service's health check node port changed.
fn follow(chains: &mut StaticChains, updates: &[Update]) -> bool {
    let mut changed = false;
    for (family, ports) in Family::ALL.into_iter().zip(&mut chains.health_ports) {
        let port = |routes: Option<&ServiceRoutes>| {
            routes.filter(|r| r.local_ready[family as usize].is_some())?.health_check_node_port
        };
        let pairs = updates.iter().map(|u| (port(u.old.as_deref()), port(u.new.as_deref())));
        let moves: Vec<_> = pairs.filter(|(old, new)| old != new).collect();
        // Closing comes first, since another Service of the batch may have taken the port over.
        moves.iter().filter_map(|(old, _)| *old).for_each(|old| _ = ports.remove(&old));
        ports.extend(moves.iter().filter_map(|(_, new)| *new));
        changed |= !moves.is_empty();
    }
    changed
}

const LONGEST_TRUST: Duration = Duration::from_secs(30);
const PERIOD: Duration = Duration::from_secs(1);
