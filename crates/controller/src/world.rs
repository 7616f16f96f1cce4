//! What we know of the cluster. No I/O happens here.

mod ledger;
mod mirror;
#[cfg(test)]
mod tests;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use kubelane_model::{Change, Name};
use kubelane_source::wire;

use self::mirror::Mirror;
pub use self::{ledger::Ledger, view::View};
use crate::{Cluster, Labels, Needs, Node, ownership::Scope};

pub struct World {
    name: String,
    id: String,
    ledger: Ledger,
    nodes: Mirror<Arc<Node>>,
    slices: Mirror<view::Hosts>,
    /// For each Service and node, the number of slices that name it.
    hosts: HashMap<Name, BTreeMap<String, usize>>,
    namespaces: Mirror<Labels>,
    /// With the revision of the Services in it. Any other change drops it.
    snapshot: Option<(u64, Arc<Cluster>)>,
    /// The keys of the members' labels that have changed since this was last taken.
    pub changed_labels: BTreeSet<String>,
}

/// What a change of Nodes has touched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeNews {
    #[default]
    None,
    Excluded,
    Members,
}

impl World {
    pub fn new(name: &str, id: String, scope: Scope) -> Self {
        Self {
            name: name.into(),
            id,
            ledger: Ledger::new(scope),
            nodes: Mirror::default(),
            slices: Mirror::default(),
            hosts: HashMap::new(),
            namespaces: Mirror::default(),
            snapshot: None,
            changed_labels: BTreeSet::new(),
        }
    }

    pub fn services(&self) -> &Ledger {
        &self.ledger
    }

    pub fn services_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// The first list is no news. Nor are a member's labels, which go to `changed_labels`.
    pub fn apply_node(&mut self, change: Change<wire::Node>) -> NodeNews {
        let was_listed = self.nodes.is_listed;
        let edits = self.nodes.apply(change, |node| view::node(node).into());
        self.snapshot.take_if(|_| !edits.is_empty());
        let mut news = NodeNews::None;
        for (_, versions) in edits.into_iter().filter(|_| was_listed) {
            match versions {
                [Some(old), Some(new)] if !new.excluded && differ_only_in_labels(&old, &new) => {
                    let keys = old.labels.keys().chain(new.labels.keys());
                    let changed = keys.filter(|key| old.labels.get(*key) != new.labels.get(*key));
                    self.changed_labels.extend(changed.cloned());
                }
                _ if versions.iter().flatten().all(|node| node.excluded) => {
                    news = news.max(NodeNews::Excluded);
                }
                _ => news = NodeNews::Members,
            }
        }
        news
    }

    /// Gives the Services whose endpoints are now on other nodes.
    pub fn apply_slice(&mut self, change: Change<wire::Slice>) -> Vec<Name> {
        let (was_listed, mut moved) = (self.slices.is_listed, Vec::new());
        for (_, [old, new]) in self.slices.apply(change, view::hosts) {
            // Adding first keeps a node that stays from counting as news.
            for ((service, nodes), step) in new.zip(Some(1)).into_iter().chain(old.zip(Some(-1))) {
                let counts = self.hosts.entry(service.clone()).or_default();
                let before = counts.len();
                for node in nodes {
                    let count = counts.entry(node).or_default();
                    *count = count.saturating_add_signed(step);
                }
                counts.retain(|_, count| *count > 0);
                moved.extend((counts.len() != before).then(|| service.clone()));
                if counts.is_empty() {
                    self.hosts.remove(&service);
                }
            }
        }
        moved.retain(|service| self.ledger.first(service).is_some());
        self.snapshot.take_if(|_| !moved.is_empty());
        if was_listed { moved } else { Vec::new() }
    }

    /// Gives the namespaces whose labels have changed.
    pub fn apply_namespace(&mut self, change: Change<wire::Namespace>) -> Vec<Name> {
        let was_listed = self.namespaces.is_listed;
        let edits = self.namespaces.apply(change, |one| view::labels(&one.metadata.labels));
        self.snapshot.take_if(|_| !edits.is_empty());
        edits.into_iter().filter(|_| was_listed).map(|(name, _)| name).collect()
    }

    /// Whether all that the provider needs has been listed.
    pub fn is_complete(&self, needs: &Needs) -> bool {
        self.ledger.is_listed
            && self.nodes.is_listed
            && (self.slices.is_listed || !needs.endpoints)
            && (self.namespaces.is_listed || !needs.namespaces)
    }

    pub fn cluster(&mut self) -> Arc<Cluster> {
        let revision = self.ledger.revision;
        let current = self.snapshot.take().filter(|(of, _)| *of == revision);
        let snapshot = current.unwrap_or_else(|| (revision, self.build().into()));
        self.snapshot.insert(snapshot).1.clone()
    }

    fn build(&self) -> Cluster {
        let services: Vec<_> = self.ledger.entries().map(|entry| entry.service.clone()).collect();
        let hosts = services.iter().filter_map(|service| self.hosts.get_key_value(&service.name));
        let namespaces = self.namespaces.items.iter();
        Cluster {
            name: self.name.clone(),
            id: self.id.clone(),
            default_class: self.ledger.scope.default_class
                && !self.ledger.entries().any(|entry| entry.is_contested),
            nodes: self.nodes.items.values().cloned().collect(),
            endpoint_nodes: hosts
                .map(|(name, on)| (name.clone(), on.keys().cloned().collect()))
                .collect(),
            namespaces: namespaces
                .map(|(name, labels)| (name.name().into(), labels.clone()))
                .collect(),
            services,
        }
    }
}

fn differ_only_in_labels(old: &Node, new: &Node) -> bool {
    let Node { name: _, labels: _, provider_id, addresses, excluded } = old;
    (provider_id, addresses, excluded) == (&new.provider_id, &new.addresses, &new.excluded)
}
