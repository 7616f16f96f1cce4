//! Applies a step to what was read, as Azure would, so that a dry run can plan the next round.

use serde_json::Value;

use crate::{
    arm::ResourceId,
    json::{Body, STATE, field, object, reference, same},
    names,
    observed::Observed,
    plan::{
        machines::pools_joined,
        survey::{FRONTENDS, POOL_ADDRESSES, POOL_INTERFACES, POOLS, address_of, family_of},
    },
    step::{Step, Verb},
};

pub fn apply(observed: &mut Observed, step: &Step) {
    let id = &step.id;
    let mut body = match &step.verb {
        Verb::Put(body) | Verb::Migrate(body) => Some(body.clone()),
        Verb::Delete => None,
        Verb::Wait => return,
    };
    if let Some(body) = &mut body {
        complete(id, body);
    }
    if let (true, Some(body)) = (step.is_on_machine(), &mut body) {
        let mut whole = observed.body(id).cloned().unwrap_or_default();
        rejoin(observed, id, &pools_joined(id, &whole), &pools_joined(id, body));
        object(field(&mut whole, "properties")).append(object(field(body, "properties")));
        *body = whole;
    }
    match id
        .parent()
        .filter(|_| observed.body(id).is_none())
        .and_then(|parent| observed.body_mut(&parent))
    {
        Some(parent) => {
            let children = parent.items_mut(id.kind());
            children.retain(|child| !same(child.name(), id.name()));
            children.extend(body);
        }
        None => observed.replace(id, body),
    }
}

/// Fills in what Azure chooses.
fn complete(id: &ResourceId, body: &mut Value) {
    *field(body, "id") = id.as_str().into();
    *field(body, "name") = id.name().into();
    body.set(STATE, "Succeeded".into());
    let address = |body: &mut Value, key, seed: &str| {
        if address_of(body).is_none() {
            body.set(key, names::stand_in(seed, family_of(body)).to_string().into());
        }
    };
    if id.is_kind("publicIPAddresses") {
        address(body, "ipAddress", id.as_str());
    } else if id.is_kind("loadBalancers") {
        for frontend in
            body.items_mut(FRONTENDS).iter_mut().filter(|f| !f.property("subnet").is_null())
        {
            let seed = format!("{}{}", frontend.name(), frontend.target("subnet"));
            address(frontend, "privateIPAddress", &seed);
        }
    }
}

/// Keeps the pools' lists of their interfaces true.
fn rejoin(
    observed: &mut Observed,
    machine: &ResourceId,
    before: &[ResourceId],
    after: &[ResourceId],
) {
    for id in before.iter().chain(after) {
        let pools = observed.body_mut(&id.root()).map(|balancer| balancer.items_mut(POOLS));
        let Some(pool) =
            pools.and_then(|all| all.iter_mut().find(|pool| same(pool.name(), id.name())))
        else {
            continue;
        };
        pool.items_mut(POOL_ADDRESSES).retain(|member| address_of(member).is_some());
        let members = pool.items_mut(POOL_INTERFACES);
        members.retain(|member| {
            !ResourceId::parse(member.id()).is_some_and(|own| machine.contains(&own))
        });
        if after.contains(id) {
            members.push(reference(machine.child("ipConfigurations", "primary")));
        }
    }
}
