//! Holds back the news of a change until its load balancers are in HNS.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::SystemTime,
};

use kubelane_model::{Checkout, Family, Name, Update};

#[derive(Default)]
pub struct Backlog {
    updates: BTreeMap<Name, Update>,
    /// A trigger names no Service, so those of one checkout wait for all of its Services.
    triggers: Vec<(BTreeSet<Name>, Vec<Trigger>)>,
}

type Trigger = (Family, SystemTime);

impl Backlog {
    /// Takes what a sync was given and who [lags](crate::DataPlane::lagging). Returns what may be told.
    pub fn release(&mut self, checkout: Checkout, lagging: &BTreeSet<&Name>) -> Checkout {
        let mut names = BTreeSet::new();
        for update in checkout.updates {
            let Some(routes) = update.new.as_ref().or(update.old.as_ref()) else { continue };
            let (name, new) = (routes.name.clone(), update.new.clone());
            names.insert(name.clone());
            self.updates.entry(name).or_insert(update).new = new;
        }
        let due = |name: &Name, update: &mut Update| !(lagging.contains(name) && invites(update));
        let updates = self.updates.extract_if(.., due).map(|(_, update)| update).collect();

        if !checkout.triggers.is_empty() {
            self.triggers.push((names, checkout.triggers));
        }
        let excess = self.triggers.len().saturating_sub(MAX_CHECKOUTS);
        let mut triggers = Vec::new();
        for (age, (mut names, observed)) in mem::take(&mut self.triggers).into_iter().enumerate() {
            names.retain(|name| lagging.contains(name));
            if names.is_empty() || age < excess {
                triggers.extend(observed);
            } else {
                self.triggers.push((names, observed));
            }
        }
        Checkout { updates, triggers, udp: Vec::new() }
    }
}

/// Whether it turns a health check node port from failing to passing. Nothing else may wait: not
/// the loss of pods, nor giving up a port that another Service may take.
fn invites(Update { old, new }: &Update) -> bool {
    let Some(new) = new.as_ref().filter(|new| new.health_check_node_port.is_some()) else {
        return false;
    };
    let passes = |ready: &[Option<u16>]| ready.iter().flatten().any(|pods| *pods > 0);
    let was_failing = old.as_ref().is_none_or(|old| {
        old.health_check_node_port.is_none_or(|port| {
            Some(port) == new.health_check_node_port && !passes(&old.local_ready)
        })
    });
    was_failing && passes(&new.local_ready)
}

const MAX_CHECKOUTS: usize = 1000;
