//! Finds what bears this cluster's marks and belongs to no Service.
//!
//! This is the report. `plan::orphans` closes what can be closed without losing an address.

use std::collections::BTreeSet;

use kubelane_controller::Orphan;
use kubelane_rest::{Error, printable};

use crate::{
    json::{Body, same},
    names,
    plan::{
        link, public_ip,
        security::{self, Claims, Group},
        survey::{POOLS, PROBES, RULES, Survey},
        task::recorded_groups,
    },
    scope::Scope,
    tags::{self, CLUSTER, LINK_OWNER},
};

pub fn orphans(scope: &Scope) -> Result<Vec<Orphan>, Error> {
    let (survey, cluster, settings) = (Survey::of(scope)?, scope.cluster, scope.settings);
    let live: BTreeSet<_> = cluster.services.iter().map(|service| service.name.as_str()).collect();
    let is_live = |name: &str| live.contains(&*name.to_lowercase());
    let is_dead = |stamp: &str| survey.is_gone(stamp);
    let mut orphans = Vec::new();
    let mut report = |kind, name: String, detail: &str| {
        orphans.push(Orphan { kind, name, detail: printable(detail) });
    };

    let is_ours =
        |pool: &serde_json::Value| names::cluster_pool_family(&cluster.name, pool.name()).is_some();
    for balancer in survey.balancers.values().filter(|lb| lb.body.items(POOLS).iter().any(is_ours))
    {
        let frontends = survey.frontends.iter().filter(|frontend| frontend.is_on(&balancer.id));
        let unused = frontends.filter(|frontend| frontend.users().all(|stamp| is_dead(stamp)));
        let children = |key, kind| balancer.body.items(key).iter().map(move |item| (kind, item));
        let all = unused
            .map(|f| ("frontend", f.body))
            .chain(children(RULES, "rule"))
            .chain(children(PROBES, "probe"));
        for (kind, item) in all.filter(|(_, item)| is_dead(&names::stamp_of(item.name()))) {
            let name = format!("{}/{}", balancer.id.name(), item.name());
            report(kind, name, "named after the UID of a Service that is gone");
        }
    }

    let mut groups: BTreeSet<_> =
        cluster.services.iter().flat_map(|s| recorded_groups(s)).collect();
    groups.extend(
        [&settings.resource_group, &settings.private_link_service_resource_group]
            .map(|g| g.to_lowercase()),
    );
    for group in &groups {
        for ip in scope.public_ips(group).into_iter().flat_map(|found| found.values()) {
            let services = tags::services(&ip.body, &cluster.name);
            if !services.is_empty() && !services.iter().any(|name| is_live(name)) {
                let detail = format!("tag {} names {}", tags::SERVICES.key(), services.join(","));
                report(public_ip::KIND, ip.id.name().into(), &detail);
            }
        }
        for found in scope.links(group).into_iter().flat_map(|found| found.values()) {
            let owner = LINK_OWNER.of(&found.body);
            let mut frontends =
                survey.frontends.iter().filter(|frontend| link::is_on(found, &frontend.id()));
            let is_used = frontends.any(|frontend| frontend.users().any(|stamp| !is_dead(stamp)));
            if same(CLUSTER.of(&found.body), &cluster.name) && !is_live(owner) && !is_used {
                report(
                    link::KIND,
                    found.id.name().into(),
                    &format!("tag {} names {owner}", LINK_OWNER.key()),
                );
            }
        }
    }

    if let Some(group) = scope.security_group()? {
        for address in Claims::of(scope, &survey, &[]).strays(&Group::read(&group.body)) {
            let detail = "on no frontend in this resource group; it may be another cluster's";
            report(security::DESTINATION, address.to_string(), detail);
        }
        for rule in group.body.items(security::RULES) {
            let stamp = names::stamp_of(rule.name());
            if survey.services.contains_key(&stamp) || names::is_stamp(&stamp) || stamp == "shared"
            {
                report(
                    security::RULE,
                    rule.name().into(),
                    "made by Kubernetes 1.28 or older; it goes when its Service's rules change",
                );
            }
        }
    }
    Ok(orphans)
}
