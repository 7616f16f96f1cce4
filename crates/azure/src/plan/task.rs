//! One Service of a batch: what it holds in Azure now, and where it is to be.

use std::{collections::BTreeSet, net::IpAddr};

use kubelane_controller::{Ingress, Intent, Service};
use kubelane_model::Family;
use kubelane_rest::{Error, ErrorKind};

use super::{
    Context,
    address::stranger,
    survey::{Frontend, address_of, pools_of},
};
use crate::{
    arm::ResourceId,
    failure::Failure,
    json::{Body, same},
    names,
    observed::{Found, Resource},
    scope::{PUBLIC_IPS, Scope},
    tags,
    wanted::{self, Annotations, Wanted},
};

pub struct Task<'a> {
    pub service: &'a Service,
    /// Its own, and those of vanished Services whose public IP is tagged with its name alone.
    pub stamps: BTreeSet<String>,
    pub frontends: Vec<&'a Frontend<'a>>,
    /// The managed public IPs whose tag names it.
    pub public_ips: Vec<&'a Resource>,
    pub past: Past,
    /// None if the Service is to be removed.
    pub place: Option<Place>,
}

/// What a Service was seen to hold during this batch, and may have lost since.
#[derive(Clone, Default)]
pub struct Past {
    pub addresses: BTreeSet<IpAddr>,
    /// Those of its rules without floating IP.
    pub backend_ports: BTreeSet<u16>,
    pub groups: BTreeSet<String>,
}

pub struct Place {
    pub wanted: Wanted,
    pub balancer: ResourceId,
    /// One for each of `wanted.sides`.
    pub fronts: Vec<Front>,
}

/// The frontend that one family of a Service is to use.
#[derive(Clone)]
pub struct Front {
    pub family: Family,
    pub name: String,
    pub site: Site,
    /// Whether the frontend is on the balancer as it should be.
    pub exists: bool,
    pub address: Option<IpAddr>,
    pub pool: String,
}

#[derive(Clone, PartialEq)]
pub enum Site {
    Public(ResourceId),
    Private { subnet: ResourceId, fixed: Option<IpAddr>, zones: Vec<String> },
}

impl<'a> Task<'a> {
    /// Finds what the Service holds. This needs no valid annotation.
    pub fn of(context: &Context<'a>, service: &'a Service, past: Past) -> Result<Self, Failure> {
        let Context { scope, survey, .. } = *context;
        let stamp = names::stamp(service);
        let stamps = BTreeSet::from([stamp.clone()]);
        let mut task =
            Self { service, stamps, frontends: vec![], public_ips: vec![], past, place: None };
        for frontend in survey.stamped(&stamp) {
            frontend.unread.clone().map_or(Ok(()), Err)?;
            task.past.groups.extend(frontend.public_ip.map(|ip| ip.id.group().to_lowercase()));
            task.check_balancer(context, frontend)?;
        }
        let home = &scope.settings.resource_group;
        let lists = task.search(home, wanted::GROUP, |group| scope.public_ips(group))?;
        for ip in lists.into_iter().flat_map(|all| survey.tagged(all, service)) {
            task.consider(context, ip)?;
        }
        if task.is_removed() && task.public_ips.is_empty() {
            task.confirm_no_public_ip(scope)?;
        }
        // With no rule of its own, only its status leads to a frontend that it has inherited.
        if wanted::wants_no_rules(service) {
            let is_unused = |f: &&Frontend| f.rules.is_empty() && survey.is_gone(&f.stamp);
            let held = published(service).next().and_then(|address| survey.at(address));
            task.stamps.extend(held.filter(is_unused).map(|frontend| frontend.stamp.clone()));
        }
        for frontend in task.stamps.iter().flat_map(|stamp| survey.stamped(stamp)) {
            if !task.frontends.iter().any(|known| std::ptr::eq(*known, frontend)) {
                task.frontends.push(frontend);
            }
        }
        let addresses = task.frontends.iter().filter_map(|frontend| frontend.address);
        let public = task.public_ips.iter().filter_map(|ip| address_of(&ip.body));
        task.past.addresses.extend(addresses.chain(public));
        let to_nodes = task.rules().filter(|rule| !rule.flag("enableFloatingIP"));
        let ports: Vec<_> = to_nodes.filter_map(|rule| rule.number("backendPort")).collect();
        task.past.backend_ports.extend(ports);
        Ok(task)
    }

    /// Lists a kind of resource in each group where the Service may have one.
    pub fn search(
        &self,
        home: &str,
        annotation: &str,
        list: impl Fn(&str) -> Result<&'a Found, Error>,
    ) -> Result<Vec<&'a Found>, Error> {
        let named = Annotations::of(self.service).group(annotation).unwrap_or_default();
        let mut groups: BTreeSet<_> = recorded_groups(self.service).collect();
        groups.extend(self.past.groups.iter().cloned());
        let used = groups.clone();
        groups.extend([home].into_iter().chain(named).map(str::to_lowercase));
        let mut found = Vec::new();
        for group in groups {
            let is_home = group == home.to_lowercase();
            match list(&group) {
                Ok(resources) => found.push(resources),
                Err(error) if is_home => return Err(error),
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => {}
                // A mistyped group is forbidden rather than missing, and holds nothing of ours.
                Err(error) if error.kind() == ErrorKind::Forbidden && !used.contains(&group) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    pub fn rules(&self) -> impl Iterator<Item = &'a serde_json::Value> {
        let rules = self.frontends.iter().flat_map(|frontend| &frontend.rules);
        rules.filter(|(stamp, _)| self.stamps.contains(stamp)).map(|(_, rule)| *rule)
    }

    /// The pools on a balancer that are its own, in lower case. Only its rules prove that.
    pub fn own_pools(&self, balancer: &ResourceId) -> Vec<String> {
        let here = self.frontends.iter().filter(|frontend| frontend.is_on(balancer));
        let rules = here.flat_map(|f| &f.rules).filter(|(stamp, _)| self.stamps.contains(stamp));
        let used = rules.flat_map(|(_, rule)| pools_of(rule));
        let own = used.filter(|name| names::own_pool_family(self.service, name).is_some());
        own.map(str::to_ascii_lowercase).collect()
    }

    pub fn fronts(&self) -> &[Front] {
        self.place.as_ref().map_or(&[], |place| &place.fronts)
    }

    pub fn is_removed(&self) -> bool {
        self.service.intent == Intent::Remove
    }

    pub fn is_bound_for(&self, balancer: &ResourceId) -> bool {
        self.place.as_ref().is_some_and(|place| same(place.balancer.name(), balancer.name()))
    }

    /// Whether it must first leave another balancer of the kind that it wants.
    pub fn is_moving(&self) -> bool {
        self.frontends.iter().any(|frontend| self.moves_from(frontend))
    }

    pub fn moves_from(&self, frontend: &Frontend) -> bool {
        self.place.as_ref().is_some_and(|place| {
            frontend.is_internal() == place.wanted.internal && !frontend.is_on(&place.balancer)
        })
    }

    /// Whether the frontend is of the kind that the Service no longer wants.
    pub fn flips_from(&self, frontend: &Frontend) -> bool {
        self.place.as_ref().is_some_and(|place| frontend.is_internal() != place.wanted.internal)
    }

    /// Asks by name for the public IPs that may have been made for it too lately to be listed.
    /// Any that is found joins its list, and the next plan sees it.
    fn confirm_no_public_ip(&self, scope: &Scope) -> Result<(), Error> {
        let (service, prefixes) = (self.service, wanted::prefixes(self.service));
        let prefixes = prefixes.iter().map(|prefix| Some(prefix.name())).chain([None]);
        let stems = prefixes.map(|prefix| names::public_ip(&scope.cluster.name, service, prefix));
        let ends = if service.families.len() == 1 { &[""][..] } else { &["", "-IPv6"] };
        let all: Vec<_> =
            stems.flat_map(|stem| ends.iter().map(move |end| stem.clone() + end)).collect();
        let groups = recorded_groups(service).chain([scope.settings.resource_group.clone()]);
        let mut answers = Vec::new();
        for group in groups.filter(|group| scope.public_ips(group).is_ok()) {
            let ids = all.iter().map(|name| scope.network_id(&group, PUBLIC_IPS, name));
            answers.extend(ids.map(|id| scope.confirm(PUBLIC_IPS, &id).map(drop)));
        }
        answers.into_iter().collect()
    }

    fn consider(&mut self, context: &Context, ip: &'a Resource) -> Result<(), Failure> {
        let Context { scope, survey, .. } = *context;
        let (name, cluster) = (&self.service.name, &scope.cluster.name);
        let is_named = ip.id.name().to_ascii_lowercase().contains(&names::stamp(self.service));
        if !is_named && self.serves_another_cluster(context, ip)? {
            return Ok(());
        }
        if tags::services(&ip.body, cluster).iter().any(|tagged| same(tagged, name.as_str())) {
            self.public_ips.push(ip);
        } else if is_named && tags::services(&ip.body, cluster).is_empty() {
            let other = kubelane_rest::printable(tags::CLUSTER.of(&ip.body));
            let found = format!("public IP {} was made for the cluster {other}", ip.id.name());
            return Err(wrong_cluster(scope, &found));
        }
        if let Some(frontend) = survey.holder(&ip.id)
            && tags::is_only_for(&ip.body, cluster, name)
        {
            let gone = |stamp: &&String| survey.is_gone(stamp);
            self.stamps.extend(frontend.users().chain([&frontend.stamp]).filter(gone).cloned());
        }
        Ok(())
    }

    /// Many clusters are called `kubernetes`, so their Services can have the very tags of ours.
    fn serves_another_cluster(&self, context: &Context, ip: &Resource) -> Result<bool, Error> {
        let Some(frontend) = context.survey.holder(&ip.id) else {
            return Ok(stranger(context.scope, &ip.body).is_some());
        };
        let is_ours = |stamp| context.survey.services.contains_key(stamp);
        Ok(!frontend.users().chain([&frontend.stamp]).any(is_ours)
            && !context.nodes.is_known(frontend.balancer.id.name())?)
    }

    /// Pools bear the cluster's name, whatever the balancer is called.
    fn check_balancer(&self, context: &Context, frontend: &Frontend) -> Result<(), Failure> {
        let scope = context.scope;
        let mut ours = Family::ALL.into_iter().flat_map(|family| {
            let own = names::own_pools(self.service, family);
            own.into_iter().chain([names::cluster_pool(&scope.cluster.name, family)])
        });
        let has_ours = ours.any(|name| context.survey.pool(&frontend.balancer.id, &name).is_some());
        let own_rules = frontend.rules.iter().filter(|(stamp, _)| self.stamps.contains(stamp));
        let used = own_rules.flat_map(|(_, rule)| pools_of(rule)).next();
        match used.filter(|_| !has_ours) {
            Some(pool) => {
                let balancer = frontend.balancer.id.name();
                let found = format!("the Service is on load balancer {balancer}, with pool {pool}");
                Err(wrong_cluster(scope, &found))
            }
            None => Ok(()),
        }
    }
}

pub fn published(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.ingress.iter().filter_map(|ingress| match ingress {
        Ingress::Ip(address, _) => Some(*address),
        Ingress::Hostname(_) => None,
    })
}

/// The groups that the Service's annotations once named, in lower case.
pub fn recorded_groups(service: &Service) -> impl Iterator<Item = String> {
    let list = service.annotation(RECORDED_GROUPS).unwrap_or_default();
    list.split(',').map(|group| group.trim().to_lowercase()).filter(|g| !g.is_empty()).take(16)
}

fn wrong_cluster(scope: &Scope, found: &str) -> Failure {
    Failure::invalid(format!(
        "{found}, but --cluster-name is {}; nothing is changed until they agree",
        scope.cluster.name
    ))
}

/// Nothing in Azure leads to a public IP in a group that the Service has stopped naming.
pub const RECORDED_GROUPS: &str = "service.kubelane.io/azure-resource-groups";
