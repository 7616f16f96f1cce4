//! The little that is kept between batches. A restart loses it, and still converges.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use kubelane_controller::{Cluster, Node, Outcome, Service};

use crate::{arm::ResourceId, observed::Observed, plan::Lessons, scope::Scope, settings::Settings};

#[derive(Default)]
pub struct Memory {
    /// As the loop showed it last.
    cluster: Arc<Cluster>,
    /// Deleted Nodes whose machines may still be in a pool, by providerID in lower case.
    departed: BTreeMap<String, Arc<Node>>,
    /// Until when Services wait for membership to fill a pool, or to delete a balancer.
    patience: BTreeMap<ResourceId, Instant>,
    /// Until when a Service with a new address is looked at again, by UID.
    watched: BTreeMap<String, Instant>,
    skipped: BTreeSet<String>,
    had_access: bool,
}

/// What a run of membership knew of when it started.
pub struct Agenda {
    awaited: Vec<ResourceId>,
    departed: Vec<String>,
}

impl Memory {
    pub fn see(&mut self, cluster: &Arc<Cluster>) {
        let previous = std::mem::replace(&mut self.cluster, cluster.clone());
        let key = |node: &Node| node.provider_id.to_ascii_lowercase();
        let known = previous.nodes.iter().filter(|node| !node.provider_id.is_empty());
        self.departed.extend(known.map(|node| (key(node), node.clone())));
        cluster.nodes.iter().for_each(|node| _ = self.departed.remove(&key(node)));
    }

    /// The cluster, with deleted Nodes as excluded ones.
    pub fn cluster(&self) -> Arc<Cluster> {
        let mut cluster = self.cluster.clone();
        for node in self.departed.values() {
            // Another machine may have the name by now.
            let name = format!("{} (deleted)", node.name);
            let node = Node { name, excluded: true, ..Node::clone(node) };
            Arc::make_mut(&mut cluster).nodes.push(node.into());
        }
        cluster
    }

    /// Takes note of what a job could read.
    pub fn read(&mut self, settings: &Settings, observed: &Observed) {
        self.had_access |= Scope::new(settings, &self.cluster, observed).balancers().is_ok();
    }

    /// What a batch starts with.
    pub fn lessons(&self, now: Instant) -> Lessons {
        Lessons {
            awaited: Some(self.awaited(now)),
            had_access: self.had_access,
            ..Lessons::default()
        }
    }

    /// What no Service should wait for any longer.
    pub fn awaited(&self, now: Instant) -> BTreeSet<ResourceId> {
        self.patience.iter().filter(|(_, until)| **until <= now).map(|(id, _)| id.clone()).collect()
    }

    pub fn start_waiting(&mut self, ids: BTreeSet<ResourceId>, now: Instant) {
        ids.into_iter().for_each(|id| _ = self.patience.entry(id).or_insert(now + PATIENCE));
    }

    pub fn agenda(&self) -> Agenda {
        let awaited = self.patience.keys().cloned().collect();
        Agenda { awaited, departed: self.departed.keys().cloned().collect() }
    }

    /// What membership has tried and not brought about is not waited for again.
    pub fn kept_up(
        &mut self,
        agenda: Agenda,
        succeeded: bool,
        is_resolved: impl Fn(&ResourceId) -> bool,
        now: Instant,
    ) {
        self.patience.extend(agenda.awaited.into_iter().map(|id| (id, now)));
        self.patience.retain(|id, until| *until > now || !is_resolved(id));
        if succeeded && self.cluster.members().next().is_some() {
            agenda.departed.iter().for_each(|key| _ = self.departed.remove(key));
        }
    }

    /// Each skipped node is logged once.
    pub fn newly_skipped(&mut self, skipped: BTreeSet<String>) -> Vec<String> {
        let known = std::mem::replace(&mut self.skipped, skipped);
        self.skipped.difference(&known).cloned().collect()
    }

    /// A stock controller beside us prunes from the security group each address that it sees in no
    /// status, so a new one needs another look once its status is out.
    pub fn revisit(
        &mut self,
        service: &Service,
        outcome: &Outcome,
        now: Instant,
    ) -> Option<Duration> {
        self.watched.retain(|_, until| *until > now);
        let Outcome::Ready(ingress) = outcome else { return None };
        if !self.cluster.default_class && *ingress != service.ingress {
            self.watched.insert(service.uid.clone(), now + 2 * REVISIT);
        }
        self.watched.contains_key(&service.uid).then_some(REVISIT)
    }
}

const PATIENCE: Duration = Duration::from_secs(120);
const REVISIT: Duration = Duration::from_secs(2);
