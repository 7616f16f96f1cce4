//! Chooses a Service's balancer.

use super::{Context, survey::Frontend, task::Task};
use crate::{
    failure::Failure,
    json::same,
    names,
    settings::LoadBalancerConfig,
    wanted::{Choice, Wanted},
};

/// `pinned` is the frontend that has the address the Service asks for. `rules` counts a
/// balancer's rules, with those planned so far; None if it is yet to be made.
pub fn select(
    context: &Context,
    task: &Task,
    wanted: &Wanted,
    pinned: Option<&Frontend>,
    rules: impl Fn(&str) -> Option<usize>,
) -> Result<String, Failure> {
    let Context { scope, nodes, .. } = context;
    let name = |stem: &str| names::balancer(stem, wanted.internal);
    let current = task.frontends.iter().find(|frontend| frontend.is_internal() == wanted.internal);
    let current = current.map(|frontend| frontend.balancer.id.name());
    let eligible: Vec<_> = match &wanted.choice {
        _ if scope.is_multiple() => {
            configurations(context, task, wanted)?.iter().map(|config| name(&config.name)).collect()
        }
        Choice::AnySet => match current {
            Some(current) => return Ok(current.into()),
            None => nodes.sets()?.iter().map(|set| name(nodes.balancer_of_set(set))).collect(),
        },
        Choice::Set(set) => {
            let balancer = name(nodes.balancer_of_set(set));
            let stays = current.is_some_and(|current| same(current, &balancer));
            if !stays && !nodes.sets()?.iter().any(|known| same(known, set)) {
                let text = format!("azure-load-balancer-mode: no node is in the VM set {set:?}");
                return Err(Failure::blocked(text));
            }
            return Ok(balancer);
        }
        Choice::Any | Choice::Configurations(_) => return Ok(name(scope.main_balancer())),
    };
    let find = |name: &str| eligible.iter().find(|eligible| same(eligible, name)).cloned();
    if let Some(holder) = pinned.map(|frontend| frontend.balancer.id.name()) {
        return find(holder).ok_or_else(|| {
            Failure::blocked(format!(
                "the address asked for is on load balancer {holder}, which this Service may not \
                 use; it may use {}",
                eligible.join(", ")
            ))
        });
    }
    if let Some(current) = current.and_then(find) {
        return Ok(current);
    }
    let rank = |name: &String| match rules(name) {
        Some(0) if scope.is_multiple() => (0, 0),
        None => (1, 0),
        Some(count) => (2, count),
    };
    let best = eligible.into_iter().min_by_key(rank);
    let best =
        best.ok_or_else(|| Failure::blocked("no node is in a VM set to put a balancer on"))?;
    let most = scope.settings.maximum_load_balancer_rule_count;
    if !scope.is_standard() && rules(&best).is_some_and(|count| count >= most) {
        let text = format!("every load balancer has {most} rules (maximumLoadBalancerRuleCount)");
        return Err(Failure::blocked(text));
    }
    Ok(best)
}

fn configurations<'a>(
    context: &Context<'a>,
    task: &Task,
    wanted: &Wanted,
) -> Result<Vec<&'a LoadBalancerConfig>, Failure> {
    let (scope, service) = (context.scope, task.service);
    let all = &scope.settings.multiple_load_balancers;
    let is_main = |name| same(name, &scope.cluster.name) || same(name, scope.main_balancer());
    if !all.iter().any(|config| is_main(&config.name)) {
        return Err(Failure::invalid(format!(
            "multipleStandardLoadBalancerConfigurations needs an entry named as the cluster is, \
             and --cluster-name is {}",
            scope.cluster.name
        )));
    }
    let unlabelled = Default::default();
    let namespace = scope.cluster.namespaces.get(service.name.namespace());
    if namespace.is_none() && all.iter().any(|c| c.service_namespace_selector.is_some()) {
        return Err(Failure::blocked("the labels of the Service's namespace are not known yet"));
    }
    let obstacle = |config: &LoadBalancerConfig| {
        let is_on =
            |f: &&Frontend| same(names::split_balancer(f.balancer.id.name()).0, &config.name);
        let fails = |selector: &Option<crate::settings::Selector>, labels| {
            selector.as_ref().is_some_and(|selector| !selector.matches(labels))
        };
        match &wanted.choice {
            Choice::Configurations(names) if !names.iter().any(|name| same(name, &config.name)) => {
                Some("is not in azure-load-balancer-configurations")
            }
            _ if !config.allow_service_placement && !task.frontends.iter().any(is_on) => {
                Some("takes no new Service")
            }
            _ if fails(&config.service_label_selector, &service.labels) => {
                Some("selects other Services")
            }
            _ if fails(&config.service_namespace_selector, namespace.unwrap_or(&unlabelled)) => {
                Some("selects other namespaces")
            }
            _ => None,
        }
    };
    let mut open: Vec<_> = all.iter().filter(|config| obstacle(config).is_none()).collect();
    if open.is_empty() {
        let why = |c: &LoadBalancerConfig| Some(format!("{} {}", c.name, obstacle(c)?));
        let why = all.iter().filter_map(why).collect::<Vec<_>>().join("; ");
        return Err(Failure::blocked(format!("no load balancer may take this Service: {why}")));
    }
    let selects = |config: &&LoadBalancerConfig| {
        config.service_label_selector.is_some() || config.service_namespace_selector.is_some()
    };
    if open.iter().any(selects) {
        open.retain(selects);
    }
    Ok(open)
}
