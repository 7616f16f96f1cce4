//! Lets go of public IPs.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::{Harm, Intent};

use super::{
    Context,
    address::stranger,
    departure::Departures,
    public_ip::KIND,
    task::{Site, Task},
};
use crate::{
    arm::ResourceId,
    json::{Body, same},
    step::{Step, Verb, What},
    tags::{self, LABEL_OWNER, SERVICES},
};

/// Takes Services off the public IPs that they no longer use, and deletes those left to no one.
/// Also tells, by UID, why a public IP cannot go.
pub fn plan(
    context: &Context,
    tasks: &[Task],
    departures: &Departures,
) -> (Vec<Step>, BTreeMap<String, String>) {
    let uses = |task: &Task, id: &ResourceId| {
        task.fronts().iter().any(|front| matches!(&front.site, Site::Public(own) if own == id))
    };
    let mut released = BTreeMap::new();
    for task in tasks {
        for ip in task.public_ips.iter().filter(|ip| !uses(task, &ip.id)) {
            released.entry(&ip.id).or_insert((*ip, Vec::new())).1.push(task.service);
        }
    }
    let (mut steps, mut stuck) = (Vec::new(), BTreeMap::new());
    for (ip, leavers) in released.into_values() {
        let leaves = |name: &str| leavers.iter().any(|service| same(service.name.as_str(), name));
        let mut rest = tags::services(&ip.body, &context.scope.cluster.name);
        rest.retain(|name| !leaves(name));
        let holder = context.survey.holder(&ip.id).filter(|holder| !departures.includes(holder));
        if rest.is_empty() {
            // Sharers whose names never reached the tag inherit it.
            let users = holder.iter().flat_map(|holder| holder.users());
            let users = users.filter_map(|stamp| context.survey.services.get(stamp).copied());
            let arriving = tasks.iter().filter(|task| uses(task, &ip.id)).map(|task| task.service);
            let heirs = users.chain(arriving).map(|service| service.name.as_str());
            rest.extend(heirs.filter(|name| !leaves(name)).collect::<BTreeSet<_>>());
        }
        let user =
            holder.map(|holder| holder.id().to_string()).or(stranger(context.scope, &ip.body));
        let (name, mut step) = (ip.id.name(), Step::to(&ip.id, Some(&ip.body)));
        if !rest.is_empty() {
            let mut body = ip.body.clone();
            SERVICES.set(&mut body, &rest.join(","));
            if leaves(LABEL_OWNER.of(&body)) {
                LABEL_OWNER.remove(&mut body);
            }
            for service in leavers {
                step.note(
                    Some(service),
                    What::update(KIND, name).detail("leaving it to the others"),
                );
            }
            steps.extend(step.finish(KIND, Some(&ip.body), Verb::Put(body)));
        } else if let Some(user) = user {
            let why =
                format!("public IP {name} cannot be deleted while something else uses it: {user}");
            stuck.extend(leavers.iter().map(|service| (service.uid.clone(), why.clone())));
        } else {
            for service in leavers {
                let harm = (service.intent != Intent::Remove).then_some(Harm::ChangesAddress);
                step.note(Some(service), What::delete(KIND, name).harm(harm));
            }
            // It stays attached until the balancer's operation has ended.
            let attached = ResourceId::parse(ip.body.property("ipConfiguration").id());
            let balancer = attached.and_then(|id| context.survey.balancer(id.root().name()));
            let gate = balancer.filter(|balancer| balancer.body.is_busy()).unwrap_or(ip);
            steps.extend(step.finish(KIND, Some(&gate.body), Verb::Delete));
        }
    }
    (steps, stuck)
}
