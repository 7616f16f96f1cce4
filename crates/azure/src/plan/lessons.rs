//! What a batch knows beyond the cluster and the cloud: from its earlier rounds, from earlier
//! batches, and from membership.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use kubelane_controller::Change;
use serde_json::{Value, json};

use super::task::Past;
use crate::{
    arm::ResourceId,
    step::{Step, Verb, What},
    tags,
};

#[derive(Default)]
pub struct Lessons {
    pub pasts: BTreeMap<String, Past>,
    /// Resources for which Azure refused a write that was no Service's, or a deletion.
    pub stubborn: BTreeSet<ResourceId>,
    /// Failed resources that are to be put back as they were.
    pub restored: BTreeSet<ResourceId>,
    /// Failed resources that serving Services have lately been left out of.
    pub salvaged: BTreeSet<ResourceId>,
    /// The empty pools that are no longer worth waiting for. None stands for all.
    pub awaited: Option<BTreeSet<ResourceId>>,
    /// Why membership could not fill or empty a pool, or delete a balancer.
    pub troubles: BTreeMap<ResourceId, String>,
    /// The addresses of Nodes that have gone.
    pub former_nodes: BTreeSet<IpAddr>,
    /// The tags that a write sent and those that Azure kept, where a policy made them differ.
    pub overruled: BTreeMap<ResourceId, [Value; 2]>,
    pub landed: Landed,
    pub has_written: bool,
}

/// How often each set of changes has been written to each resource.
pub type Landed = BTreeMap<(ResourceId, BTreeSet<Change>), usize>;

impl Lessons {
    /// Learns from a write that has landed. `after` is what it returned.
    pub fn wrote(&mut self, step: &Step, after: Option<&Value>) {
        self.has_written = true;
        let (Verb::Put(sent), Some(kept)) = (&step.verb, after) else {
            self.overruled.remove(&step.id);
            return;
        };
        let both = [sent, kept].map(|body| json!({ "tags": body["tags"] }));
        let mut keys = both.iter().filter_map(|body| body["tags"].as_object()).flatten();
        if keys.any(|(key, _)| !tags::agree(sent, kept, key)) {
            self.overruled.insert(step.id.clone(), both);
        }
    }

    /// The error that keeps membership from what a Service waits for.
    pub fn trouble(&self, id: &ResourceId) -> Option<&str> {
        self.troubles.iter().find(|(own, _)| id.contains(own)).map(|(_, error)| error.as_str())
    }

    /// A restored resource is written even if no Service is left to change it.
    pub(super) fn undo(&self, kind: &'static str, step: &mut Step) {
        let id = &step.id;
        if step.changes.is_empty() && self.restored.contains(id) && !self.stubborn.contains(id) {
            step.note(None, What::update(kind, id.name()).detail("undoing a failed write"));
        }
    }

    /// An address is never published over a pool that an error keeps empty.
    pub(super) fn may_await(&self, id: &ResourceId) -> bool {
        self.trouble(id).is_some() || self.awaited.as_ref().is_some_and(|over| !over.contains(id))
    }
}
