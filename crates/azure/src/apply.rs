//! Takes steps that do not depend on each other, side by side. It chooses nothing.

use std::{collections::BTreeMap, sync::Mutex};

use futures_util::{StreamExt, stream};
use kubelane_controller::Permit;
use kubelane_rest::{Error, lock};
use serde_json::json;

use crate::{
    arm::Arm,
    observed::Observed,
    reconcile::Job,
    step::{Step, Verb},
};

pub async fn apply(
    arm: &Arm,
    job: &mut (impl Job + Send),
    observed: &Observed,
    permit: &Permit,
    steps: &[Step],
) {
    let job = &Mutex::new(job);
    let job = || lock(job);
    let mut lanes = BTreeMap::<_, Vec<_>>::new();
    for step in steps {
        lanes.entry(step.id.root()).or_default().push(step);
    }
    let one = async |step: &Step| {
        if permit.check().is_ok() {
            job().announce(step);
        }
        let result = send(arm, permit, step).await;
        job().finished(step, observed, result);
    };
    let mut running = Vec::new();
    for lane in lanes.into_values() {
        let width = lane.first().map_or(1, |step| step.width);
        let sends: Vec<_> = lane.into_iter().map(&one).collect();
        running.push(stream::iter(sends).buffer_unordered(width).collect::<()>());
    }
    stream::iter(running).buffer_unordered(MOST_AT_ONCE).collect::<()>().await;
}

/// The client checks the permit before each try.
async fn send(arm: &Arm, permit: &Permit, step: &Step) -> Result<(), Error> {
    let Step { id, condition, .. } = step;
    match &step.verb {
        Verb::Put(body) => arm.put(permit, id, body, condition.clone()).await.map(drop),
        Verb::Delete => arm.delete(permit, id, condition.clone()).await,
        Verb::Migrate(_) => {
            arm.post(permit, &id.root(), "migrateToIpBased", &json!({ "pools": [id.name()] })).await
        }
        Verb::Wait => Ok(()),
    }
}

/// Half of ARM's bucket of writes.
const MOST_AT_ONCE: usize = 100;
