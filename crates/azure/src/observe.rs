//! Reads what a planner has asked for, and no more.

use futures_util::future::join_all;
use kubelane_controller::Cluster;
use kubelane_rest::Error;
use serde_json::Value;

use crate::{
    arm::Arm,
    observed::{Observed, Read},
    plan::machines::INSTANCES,
    scope::{INTERFACES, Scope},
    settings::Settings,
};

pub async fn read(arm: &Arm, observed: &mut Observed, reads: Vec<Read>) {
    let fetch = async |read: Read| {
        let result = match &read {
            Read::One(id) | Read::Named(id) => arm.get(id).await.map(Vec::from_iter),
            Read::List(id)
                if id.is_kind(INSTANCES)
                    && id.as_str().to_lowercase().contains("/virtualmachinescalesets/") =>
            {
                arm.list_with(id, &[("$expand", "instanceView")]).await
            }
            Read::List(id) => arm.list(id).await,
            Read::Zones(location) => {
                arm.zones(location).await.map(|all| all.into_iter().map(Value::from).collect())
            }
        };
        (read, result)
    };
    for (read, result) in join_all(reads.into_iter().map(fetch)).await {
        observed.record(read, result);
    }
}

/// Reads again after a round of writes. The long lists of machines are read only if asked, since
/// each write to a machine has put its own result in them.
pub async fn refresh(arm: &Arm, observed: &mut Observed, with_machines: bool) {
    let mut reads = observed.reads();
    reads.retain(|read| {
        with_machines
            || !matches!(read, Read::List(id) if id.is_kind(INSTANCES) || id.is_kind(INTERFACES))
    });
    read(arm, observed, reads).await;
    let doubts = observed.doubts();
    read(arm, observed, doubts).await;
}

/// Reads until `view` has all that it asks for.
pub async fn look<T>(
    arm: &Arm,
    settings: &Settings,
    cluster: &Cluster,
    observed: &mut Observed,
    view: impl Fn(&Scope) -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        let unread = {
            let scope = Scope::new(settings, cluster, observed);
            let seen = view(&scope);
            if scope.unread().is_empty() {
                return seen;
            }
            scope.unread()
        };
        read(arm, observed, unread).await;
    }
}
