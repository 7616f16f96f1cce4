//! Private link services. One lives as long as its frontend.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_controller::Harm;
use kubelane_model::Family;
use kubelane_rest::{Error, ErrorKind};
use serde_json::{Value, json};

use super::{
    Context, Plan,
    address::existing_subnet,
    departure::Departures,
    survey::FRONTENDS,
    task::{Place, Task},
};
use crate::{
    arm::ResourceId,
    failure::Failure,
    json::{Body, field, reference, same, strings},
    names,
    observed::Resource,
    scope::{LINKS, Scope},
    step::{Step, Verb, What},
    tags::{CLUSTER, LINK_OWNER},
    wanted::{self, Link},
};

/// The connections of the links on departing frontends, then those links.
pub fn remove(context: &Context, departures: &Departures, plan: &mut Plan) -> [Vec<Step>; 2] {
    let (scope, mut stages) = (context.scope, [Vec::new(), Vec::new()]);

    for (frontend, leavers) in departures.all() {
        if frontend.family != Family::V4 {
            continue;
        }
        let found = leavers.iter().map(|task| {
            let link = known(scope, task)?.into_iter().find(|link| is_on(link, &frontend.id()));
            link.map(|link| check_managed(scope, link)).transpose()
        });
        let link = match found.collect::<Result<Vec<_>, Failure>>() {
            Ok(links) => links.into_iter().flatten().next(),
            Err(failure) => {
                leavers.iter().for_each(|task| plan.refuse(task, failure.clone()));
                continue;
            }
        };
        let Some(link) = link else { continue };
        let delete = |id: &ResourceId, present: &Value, kind| {
            let mut step = Step::to(id, Some(present));
            for task in leavers {
                step.note(
                    Some(task.service),
                    What::delete(kind, id.name()).harm(Harm::CutsTraffic),
                );
            }
            step.finish(kind, Some(&link.body), Verb::Delete)
        };
        for connection in link.body.items(CONNECTIONS) {
            let id = link.id.child(CONNECTIONS, connection.name());
            stages[0].extend(delete(&id, connection, "private endpoint connection"));
        }
        stages[1].extend(delete(&link.id, &link.body, KIND));
    }
    stages
}

/// The subnets that must first allow links, then the links.
pub fn ensure(
    context: &Context,
    tasks: &[Task],
    leaving: &Departures,
    plan: &mut Plan,
) -> [Vec<Step>; 2] {
    let mut planner =
        Planner { context, leaving, subnets: BTreeMap::new(), links: Vec::new(), new: Vec::new() };
    for task in tasks {
        if let Some(place) = &task.place
            && let Some(link) = &place.wanted.link
            && let Err(failure) = planner.serve(task, place, link)
        {
            plan.refuse(task, failure);
        }
    }
    let open = |(subnet, step): (&Resource, Step)| {
        let mut body = subnet.body.clone();
        body.set(POLICIES, "Disabled".into());
        step.finish("subnet", Some(&subnet.body), Verb::Put(body))
    };
    [planner.subnets.into_values().filter_map(open).collect(), planner.links]
}

struct Planner<'a> {
    context: &'a Context<'a>,
    leaving: &'a Departures<'a>,
    subnets: BTreeMap<ResourceId, (&'a Resource, Step)>,
    links: Vec<Step>,
    /// The links that this batch makes, each with its frontend and its owner.
    new: Vec<(ResourceId, ResourceId, &'a str)>,
}

impl<'a> Planner<'a> {
    fn serve(&mut self, task: &'a Task<'a>, place: &Place, link: &Link) -> Result<(), Failure> {
        let (scope, service) = (self.context.scope, task.service);
        let Some(front) = place.fronts.iter().find(|front| front.family == Family::V4) else {
            return Ok(());
        };
        let frontend = place.balancer.child(FRONTENDS, &front.name);
        let in_group = scope.links(&link.group)?;
        let present = known(scope, task)?.into_iter().find(|known| is_on(known, &frontend));
        let present = present
            .filter(|_| front.exists)
            .map(|known| check_managed(scope, known))
            .transpose()?;
        let planned =
            self.new.iter().find(|(_, on, _)| *on == frontend).map(|(_, _, owner)| *owner);
        let owner = present.map(|present| LINK_OWNER.of(&present.body)).or(planned);
        if let Some(owner) =
            owner.filter(|owner| !owner.is_empty() && !same(owner, service.name.as_str()))
        {
            let text = format!(
                "only Service {owner} may configure the private link service of frontend {}; remove \
                 the azure-pls settings here, or change its tag {}",
                front.name,
                LINK_OWNER.key()
            );
            return if link.is_configured { Err(Failure::blocked(text)) } else { Ok(()) };
        }
        let id = match (present, &link.name) {
            (Some(present), Some(name)) if !same(name, present.id.name()) => {
                let old = present.id.name();
                return Err(Failure::invalid(format!(
                    "private link service {old} cannot be renamed to {name}"
                )));
            }
            (Some(present), _) => present.id.clone(),
            (None, name) => {
                let usual = format!("pls-{}", front.name);
                let name = name.as_deref().unwrap_or(names::cut(&usual, names::LONGEST));
                let id = ResourceId::new(&scope.settings.subscription_id, &link.group, LINKS, name);
                let namesake = in_group.get(&name.to_ascii_lowercase());
                // It is made again once the frontend that it is on has gone.
                if namesake.is_some_and(|old| self.leaving.all().any(|(f, _)| is_on(old, &f.id())))
                {
                    return existing_subnet(scope, &scope.subnet_id(&link.subnet)).map(drop);
                }
                if namesake.is_some() || self.new.iter().any(|(other, ..)| *other == id) {
                    return Err(Failure::blocked(format!(
                        "private link service {name} belongs to another frontend"
                    )));
                }
                self.new.push((id.clone(), frontend.clone(), service.name.as_str()));
                id
            }
        };
        let subnet = existing_subnet(scope, &scope.subnet_id(&link.subnet))?;
        let present = present.map(|present| &present.body);
        let mut body = present.cloned().unwrap_or_else(|| {
            let mut body = scope.located();
            body.set(LINK_FRONTENDS, json!([reference(&frontend)]));
            CLUSTER.set(&mut body, &scope.cluster.name);
            body
        });
        let mut differences = configure(&mut body, id.name(), &subnet.id, link);
        if LINK_OWNER.of(&body).is_empty() {
            LINK_OWNER.set(&mut body, service.name.as_str());
            differences.push("owner");
        }
        if !self.context.retag(&id, &mut body, &scope.settings.tags, [service]).is_empty() {
            differences.push("tags");
        }
        let mut step = Step::to(&id, present);
        step.dependants.insert(service.uid.clone());
        if present.is_none() {
            step.note(Some(service), What::create(KIND, id.name()));
        } else if !differences.is_empty() {
            step.note(Some(service), What::update(KIND, id.name()).detail(differences.join(", ")));
        }
        let Some(step) = step.finish(KIND, present, Verb::Put(body)) else { return Ok(()) };
        self.links.push(step);
        if !subnet.body.says(POLICIES, "Disabled") {
            let start = || (subnet, Step::to(&subnet.id, Some(&subnet.body)));
            let (_, step) = self.subnets.entry(subnet.id.clone()).or_insert_with(start);
            step.dependants.insert(service.uid.clone());
            step.note(
                None,
                What::update("subnet", subnet.id.name()).detail(format!("{POLICIES} Disabled")),
            );
        }
        Ok(())
    }
}

/// Applies the settings, and names those that differed.
fn configure(body: &mut Value, name: &str, subnet: &ResourceId, link: &Link) -> Vec<&'static str> {
    let mut differences = Vec::new();
    let wanted = ip_configurations(name, subnet, link);
    if meaning(body.items(IP_CONFIGURATIONS)) != meaning(&wanted) {
        body.set(IP_CONFIGURATIONS, wanted.into());
        differences.push("addresses");
    }
    if body.flag(PROXY_PROTOCOL) != link.proxy_protocol {
        body.set(PROXY_PROTOCOL, link.proxy_protocol.into());
        differences.push(PROXY_PROTOCOL);
    }
    let differ = |present: &Value, wanted: &[String]| {
        let wanted: BTreeSet<_> = wanted.iter().map(|text| text.to_lowercase()).collect();
        wanted != strings(present).map(str::to_lowercase).collect()
    };
    if differ(body.property("fqdns"), &link.fqdns) {
        body.set("fqdns", json!(link.fqdns));
        differences.push("fqdns");
    }
    for (key, wanted) in [("visibility", &link.visibility), ("autoApproval", &link.auto_approval)] {
        if differ(&body.property(key)["subscriptions"], wanted) {
            *field(field(field(body, "properties"), key), "subscriptions") = json!(wanted);
            differences.push(key);
        }
    }
    differences
}

fn ip_configurations(name: &str, subnet: &ResourceId, link: &Link) -> Vec<Value> {
    let stem = format!("{}-{name}", subnet.name());
    let configuration = |index: usize| {
        let address = link.addresses.get(index);
        let end = match address {
            Some(address) => format!("-static-{address}"),
            None => format!("-dynamic-{}", index - link.addresses.len()),
        };
        let mut item = json!({
            "name": format!("{}{end}", names::cut(&stem, names::LONGEST - end.len())),
            "properties": {
                "primary": index == 0,
                "subnet": reference(subnet),
                "privateIPAddressVersion": "IPv4",
                METHOD: if address.is_some() { "Static" } else { "Dynamic" },
            },
        });
        address.inspect(|address| item.set("privateIPAddress", json!(address)));
        item
    };
    (0..link.count).map(configuration).collect()
}

fn meaning(configurations: &[Value]) -> Vec<(String, &str, bool)> {
    let mut all = Vec::new();
    for item in configurations {
        let fixed = if item.says(METHOD, "Static") { item.text("privateIPAddress") } else { "" };
        all.push((item.property("subnet").id().to_lowercase(), fixed, item.flag("primary")));
    }
    all.sort();
    all
}

fn known<'a>(scope: &Scope<'a>, task: &Task<'a>) -> Result<Vec<&'a Resource>, Failure> {
    let home = &scope.settings.private_link_service_resource_group;
    match task.search(home, wanted::LINK_GROUP, |group| scope.links(group)) {
        Err(error) if is_denial(&error) => Ok(Vec::new()),
        found => Ok(found?.into_iter().flat_map(|all| all.values()).collect()),
    }
}

fn check_managed<'a>(scope: &Scope, link: &'a Resource) -> Result<&'a Resource, Failure> {
    let text = format!(
        "the frontend has the private link service {}, which this cluster did not make; delete it \
         first",
        link.id.name()
    );
    Some(link)
        .filter(|link| same(CLUSTER.of(&link.body), &scope.cluster.name))
        .ok_or(Failure::blocked(text))
}

/// Whether a resource group may hold a link of one of the Service's frontends.
pub fn is_in(scope: &Scope, task: &Task, group: &str) -> bool {
    let is_its = |link| task.frontends.iter().any(|frontend| is_on(link, &frontend.id()));
    scope.links(group).map_or_else(|error| !is_denial(&error), |all| all.values().any(is_its))
}

/// Where we cannot list links we have made none, and Azure protects anyone else's.
fn is_denial(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotFound | ErrorKind::Invalid)
}

pub fn is_on(link: &Resource, frontend: &ResourceId) -> bool {
    link.body.items(LINK_FRONTENDS).iter().any(|own| frontend.is(own.id()))
}

pub const KIND: &str = "private link service";
const LINK_FRONTENDS: &str = "loadBalancerFrontendIpConfigurations";
const CONNECTIONS: &str = "privateEndpointConnections";
const IP_CONFIGURATIONS: &str = "ipConfigurations";
const POLICIES: &str = "privateLinkServiceNetworkPolicies";
const PROXY_PROTOCOL: &str = "enableProxyProtocol";
const METHOD: &str = "privateIPAllocationMethod";
