//! The plan for a Service that goes. It needs no valid annotation.

use kubelane_controller::Harm;

use super::{
    BALANCER, FLOATING_IP, LISTENER, MONITOR, POOL, Plan, balancer::update, checks, edits::Edits,
    groups, reason,
};
use crate::{
    failure::{Failure, refuse},
    names::{self, SERVICE_PREFIX},
    observed::Remains,
    resources::{Balancer, FloatingIp, Listener, Pool, State, Tree},
    scope::Scope,
    session::Resource,
    step::{Ref, Write},
};

/// Each kind of resource goes on its own evidence, whatever else is already gone.
pub fn remove(scope: &Scope<'_>, remains: &Remains) -> Result<Plan, Failure> {
    let mut plan = Plan::new(&scope.service.name);
    check_cluster_name(scope, remains)?;
    let stays = |tree: &Tree| {
        let named = scope.balancer_id() == Some(&tree.balancer.id);
        named && !scope.is_owner(&tree.balancer) && !goes(scope, tree)
    };
    plan.forgets_id = !remains.trees.iter().any(stays);

    // A swap cut short can leave either address detached. Only the balancer's age vouches for a
    // requested one that was never published.
    let (spared, trees): (Vec<_>, Vec<_>) =
        remains.trees.iter().partition(|tree| scope.is_doubtful(tree) && goes(scope, tree));
    let owned = trees.iter().map(|tree| &tree.balancer).find(|b| scope.is_owner(b));
    let loose = &remains.loose;
    let unpublished = |f: &&FloatingIp| loose.published.as_ref().is_none_or(|p| p.id != f.id);
    let requested = loose.requested.iter().filter(|_| owned.is_some()).filter(unpublished);
    for floating in loose.published.iter().chain(requested) {
        if floating.port_id.is_none() {
            release(&mut plan, scope, floating, owned);
        }
    }
    for tree in trees {
        if goes(scope, tree) && scope.rests_on_status(&tree.balancer) {
            // The floating IP is the proof that the balancer is ours, so it goes last.
            balancer(&mut plan, scope, tree);
            if let Some(floating) = &tree.floating {
                release(&mut plan, scope, floating, Some(&tree.balancer));
            }
        } else {
            withdraw(&mut plan, scope, tree)?;
        }
    }
    for tree in spared {
        let message = format!(
            "load balancer {} looks like this Service's, but nothing proves that, so it stays; remove it by hand",
            tree.balancer.id
        );
        plan.warn(reason::LEFTOVER, message);
    }
    for group in &remains.groups.groups {
        groups::remove(&mut plan, group, &remains.groups.ports);
    }
    Ok(plan)
}

/// Takes the Service off a balancer, and deletes that if nobody else needs it.
pub fn withdraw(plan: &mut Plan, scope: &Scope<'_>, tree: &Tree) -> Result<(), Failure> {
    if goes(scope, tree) {
        if let Some(floating) = &tree.floating {
            release(plan, scope, floating, Some(&tree.balancer));
        }
        balancer(plan, scope, tree);
        return Ok(());
    }
    // The last sharer would go by the description, and know nothing of the owner's wish.
    let kept =
        |floating: &&FloatingIp| scope.keeps_floating_ip() && scope.allocated(floating, None);
    if let Some(floating) = tree.floating.as_ref().filter(kept) {
        floating.describe(plan, &names::kept_description(&scope.cluster.name, &scope.service.name));
    }
    leave(plan, scope, tree)
}

/// Deletes the floating IP if that is allowed, and tells whether it is.
pub fn release(
    plan: &mut Plan,
    scope: &Scope<'_>,
    floating: &FloatingIp,
    balancer: Option<&Balancer>,
) -> bool {
    let allowed = scope.may_delete(floating, balancer);
    if allowed {
        let write = Write::Delete(Resource::FloatingIp, (&floating.id).into());
        plan.push(FLOATING_IP, floating.label(), write).harm(Harm::ChangesAddress);
    }
    allowed
}

pub fn balancer(plan: &mut Plan, scope: &Scope<'_>, tree: &Tree) {
    let balancer = &tree.balancer;
    let id = Ref::from(&balancer.id);
    // The children of a failed balancer cannot be written to.
    let cascade = scope.settings.cascade_delete || balancer.provisioning_status == State::Error;
    if !cascade {
        children(plan, &Vec::from_iter(&tree.listeners), &Vec::from_iter(&tree.pools), &id);
    }
    let write = Write::DeleteBalancer { id: balancer.id.clone(), cascade };
    plan.push(BALANCER, &balancer.name, write).harm(Harm::CutsTraffic).on(&id);
}

/// Monitors first, then each pool before the listener that leads to it.
pub fn children(plan: &mut Plan, listeners: &[&Listener], pools: &[&Pool], balancer: &Ref) {
    for pool in pools {
        if let Some(id) = pool.healthmonitor_id.as_ref().filter(|id| !id.is_empty()) {
            let name = pool.monitor.as_ref().map_or(id, |monitor| &monitor.name);
            plan.push(MONITOR, name, Write::Delete(Resource::HealthMonitor, id.into()))
                .on(balancer);
        }
    }
    let mut pools = pools.to_vec();
    let delete_pool = |plan: &mut Plan, pool: &Pool| {
        plan.push(POOL, pool.label(), Write::Delete(Resource::Pool, (&pool.id).into()))
            .on(balancer);
    };
    for listener in listeners {
        let serving = pools.extract_if(.., |p| listener.default_pool_id.as_ref() == Some(&p.id));
        serving.for_each(|pool| delete_pool(plan, pool));
        let write = Write::Delete(Resource::Listener, (&listener.id).into());
        plan.push(LISTENER, listener.label(), write)
            .detail(format!("{} port {}", listener.protocol, listener.protocol_port))
            .harm(Harm::CutsTraffic)
            .on(balancer);
    }
    pools.into_iter().for_each(|pool| delete_pool(plan, pool));
}

/// The last Service to leave deletes a balancer, unless it was made by hand or others listen on it.
fn goes(scope: &Scope<'_>, tree: &Tree) -> bool {
    let balancer = &tree.balancer;
    let described = names::parse_balancer_description(&balancer.description);
    let made_for_a_service = balancer.name.starts_with(SERVICE_PREFIX)
        || (names::is_legacy(&balancer.name)
            && described.is_some_and(|(c, _)| scope.is_own_cluster(c)));
    let alone = tree.listeners.iter().all(|listener| scope.owns_listener(balancer, listener));
    let last_sharer = scope.has_own_tag(&balancer.tags) && made_for_a_service && alone;
    (scope.is_owner(balancer) || last_sharer) && !scope.is_shared(tree)
}

fn leave(plan: &mut Plan, scope: &Scope<'_>, tree: &Tree) -> Result<(), Failure> {
    let (balancer, before) = (&tree.balancer, plan.steps.len());
    children(plan, &scope.listeners(tree), &scope.pools(tree), &(&balancer.id).into());
    if scope.has_own_tag(&balancer.tags) {
        let tags = balancer.tags.iter().map(String::as_str);
        let mut tags: Vec<_> =
            tags.filter(|tag| !tag.is_empty() && !scope.is_own_tag(tag)).collect();
        if tags.is_empty() {
            // Older releases of Octavia take an empty list for no change.
            tags.push("");
        }
        let mut edits = Edits::default();
        edits.compare("tags", &balancer.tags, tags);
        update(plan, edits, balancer);
    }
    if balancer.provisioning_status == State::Error && plan.steps.len() > before {
        refuse!(
            "cannot leave load balancer {}, which others use, while it is in ERROR; have the cloud's operator fail it over",
            balancer.id
        );
    }
    Ok(())
}

/// Under a wrong cluster name nothing would be found, and all of it would be left behind.
fn check_cluster_name(scope: &Scope<'_>, remains: &Remains) -> Result<(), Failure> {
    let promised = scope.promised();
    for tree in &remains.trees {
        let in_status = tree.addresses().any(|address| promised.contains(&address));
        checks::check_cluster_name(scope, tree, in_status && checks::has_rival_port(scope, tree))?;
    }
    let in_use = |f: &&FloatingIp| {
        f.port_id.is_some() && f.floating_ip_address.is_some_and(|a| promised.contains(&a))
    };
    let floating = remains.loose.published.iter().filter(|f| in_use(f) && remains.trees.is_empty());
    let floating = floating
        .map(|f| (FLOATING_IP, f.label(), names::parse_floating_description(&f.description)));
    let holder =
        remains.holder.iter().map(|b| (BALANCER, b.id.clone(), names::parse_balancer(&b.name)));
    for (kind, label, mark) in floating.chain(holder) {
        if let Some((cluster, service)) = mark
            && service == scope.service.name
            && !scope.is_own_cluster(cluster)
        {
            return Err(checks::wrong_cluster_name(scope, &format!("{kind} {label}"), cluster));
        }
    }
    Ok(())
}
