//! Operations that outlast their batch, and how they ended.

use std::sync::Arc;

use kubelane_controller::{Batch, Service};
use kubelane_rest::{Error, ErrorKind};

use super::attempts::is_race;
use crate::{
    apply::{Running, Sent, Written},
    arm::ResourceId,
};

/// A restart loses this, and then the resource's `provisioningState` tells the rest.
#[derive(Default)]
pub struct Background {
    /// Each with the Services of its batch, as they were then.
    running: Vec<(Running, Vec<Arc<Service>>)>,
    /// Each with the Services that have yet to hear of it.
    failed: Vec<(Sent, Error, Vec<Arc<Service>>)>,
}

impl Background {
    pub fn adopt(&mut self, running: Running, batch: &Batch) {
        if running.steps().next().is_some() {
            self.running.push((running, batch.services.clone()));
        }
    }

    /// The top-level resources that a write of ours is still running on.
    pub fn busy(&self) -> impl Iterator<Item = ResourceId> {
        self.running.iter().flat_map(|(running, _)| running.steps()).map(|step| step.id.root())
    }

    /// The UIDs of the Services for which a write is still running.
    pub fn causes(&self) -> impl Iterator<Item = String> {
        let steps = self.running.iter().flat_map(|(running, _)| running.steps());
        steps.flat_map(|step| step.causes.keys().cloned())
    }

    /// The results that this batch should know of. A failure counts only while its Services are
    /// as they were; otherwise the write is simply planned again.
    pub fn collect(&mut self, batch: &Batch) -> Vec<(Sent, Written)> {
        let mut results = Vec::new();
        for (running, services) in &mut self.running {
            while let Some((sent, result)) = running.ended() {
                match result {
                    Ok(body) => results.push((sent, Ok(body))),
                    Err(error) if is_race(&error) || error.kind() == ErrorKind::NotPermitted => {}
                    Err(error) => {
                        let is_concerned = |service: &&Arc<Service>| {
                            sent.step.holds_up().any(|uid| *uid == service.uid)
                        };
                        let concerned = services.iter().filter(is_concerned).cloned().collect();
                        self.failed.push((sent, error, concerned));
                    }
                }
            }
        }
        self.running.retain(|(running, _)| running.steps().next().is_some());
        for (sent, error, concerned) in std::mem::take(&mut self.failed) {
            let is_in = |all: &[Arc<Service>], one: &Service| all.iter().any(|s| s.uid == one.uid);
            if concerned.iter().all(|service| batch.services.contains(service)) {
                results.push((sent, Err(error)));
            } else if concerned.iter().all(|service| {
                !is_in(&batch.services, service) && is_in(&batch.cluster.services, service)
            }) {
                // This batch may write the resource, so its earlier body is no way back any more.
                self.failed.push((sent, error.with_kind(ErrorKind::Invalid), concerned));
            }
        }
        results
    }
}
