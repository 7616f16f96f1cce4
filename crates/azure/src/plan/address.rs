//! Chooses the public IP or the private address of one family of a Service.

use std::net::IpAddr;

use ipnet::IpNet;
use kubelane_model::Family;
use serde_json::Value;

use super::{
    Context,
    survey::{Frontend, address_of, family_of},
    task::{Site, Task, published, recorded_groups},
    upgrade,
};
use crate::{
    arm::ResourceId,
    failure::Failure,
    json::{Body, same, strings},
    names,
    observed::Resource,
    scope::{PUBLIC_IPS, Scope},
    tags,
    wanted::{self, Annotations, Pin, Side, Wanted},
};

/// An address, and the frontend that has it now.
pub struct Address<'a> {
    pub site: Site,
    pub known: Option<IpAddr>,
    pub holder: Option<&'a Frontend<'a>>,
}

pub fn public<'a>(
    context: &Context<'a>,
    task: &Task<'a>,
    wanted: &Wanted,
    side: &Side,
) -> Result<Address<'a>, Failure> {
    let (scope, group) = (context.scope, &wanted.group);
    let all = scope.public_ips(group)?;
    let missing = |what: &dyn std::fmt::Display| {
        Failure::blocked(format!("there is no public IP {what} in resource group {group}"))
    };
    let ip = match &side.pin {
        Pin::Name(name) => scope
            .confirm(PUBLIC_IPS, &scope.network_id(group, PUBLIC_IPS, name))?
            .ok_or_else(|| missing(name))?,
        Pin::Address(address) => {
            let has_it = |ip: &&Resource| address_of(&ip.body) == Some(*address);
            all.values().find(has_it).ok_or_else(|| missing(address))?
        }
        Pin::None | Pin::Prefix(_) => match managed(context, task, wanted, side)? {
            Ok(ip) => ip,
            Err(id) => return Ok(Address { site: Site::Public(id), known: None, holder: None }),
        },
    };
    let holder = context.survey.holder(&ip.id);
    let problem = if family_of(&ip.body) != side.family {
        format!("is not {}", side.family.as_str())
    } else if !(scope.has_our_sku(&ip.body) || holder.is_none() && upgrade::takes(scope, task, ip))
    {
        format!("is not of the {} SKU; upgrade it, or change loadBalancerSku", scope.sku())
    } else if let Some(user) = stranger(scope, &ip.body) {
        format!("is in use by {user}")
    } else {
        let (site, known) = (Site::Public(ip.id.clone()), address_of(&ip.body));
        return Ok(Address { site, known, holder });
    };
    Err(Failure::blocked(format!("public IP {} {problem}", ip.id.name())))
}

pub fn private<'a>(
    context: &Context<'a>,
    task: &Task<'a>,
    wanted: &Wanted,
    side: &Side,
) -> Result<Address<'a>, Failure> {
    let Context { scope, survey, .. } = *context;
    let subnet = scope.subnet_id(wanted.subnet.as_deref().unwrap_or(&scope.settings.subnet_name));
    let stamp = names::stamp(task.service);
    let mut present = task.frontends.clone();
    present.retain(|frontend| frontend.is_internal() && frontend.family == side.family);
    present.sort_by_key(|frontend| !frontend.users().any(|user| *user == stamp));
    // A change of `subnetName` is not the Service's wish, so its frontend stays where it is.
    let is_plain = |frontend: &Frontend| {
        names::candidates(&stamp, task.service, side.family)
            .any(|name| same(&name, frontend.name()))
            || same(&stamp, frontend.name())
    };
    let fits = |frontend: &&Frontend| {
        subnet.is(frontend.body.property("subnet").id())
            || wanted.subnet.is_none() && is_plain(frontend)
    };
    let holder = match side.pin {
        Pin::Address(address) => survey.at(address).filter(|frontend| {
            frontend.is_internal() && (wanted.subnet.is_none() || fits(frontend))
        }),
        _ => present.iter().copied().filter(|frontend| frontend.stamp == stamp).find(fits),
    };
    let zones_of = |frontend: &Frontend| strings(&frontend.body["zones"]).map(Into::into).collect();
    if let Some(frontend) = holder {
        let subnet = ResourceId::parse(frontend.body.property("subnet").id()).unwrap_or(subnet);
        let site = Site::Private { subnet, fixed: frontend.address, zones: zones_of(frontend) };
        return Ok(Address { site, known: frontend.address, holder });
    }
    let ranges = ranges(&existing_subnet(scope, &subnet)?.body, side.family);
    let inside = |address: &IpAddr| ranges.iter().any(|range| range.contains(address));
    let lacks = |what: &dyn std::fmt::Display| {
        Err(Failure::blocked(format!("subnet {} does not contain {what}", subnet.name())))
    };
    let fixed = match side.pin {
        Pin::Address(address) if !inside(&address) => return lacks(&address),
        Pin::Address(address) => Some(address),
        _ if ranges.is_empty() => return lacks(&format!("an {} range", side.family.as_str())),
        // The status is only a hint: it may show an address that is another's by now.
        _ => task.past.addresses.iter().copied().chain(published(task.service)).find(|address| {
            let is_ours = |frontend: &Frontend| {
                present.iter().any(|own| std::ptr::eq(*own, frontend))
                    && frontend.is_only_for(&task.stamps)
            };
            inside(address)
                && !wanted.additional.contains(address)
                && survey.at(*address).is_none_or(is_ours)
        }),
    };
    let zones = match present.first() {
        Some(previous) => zones_of(previous),
        None => scope.zones()?.to_vec(),
    };
    Ok(Address { site: Site::Private { subnet, fixed, zones }, known: fixed, holder: None })
}

/// What a public IP is attached to, unless that is a balancer of our group, which tells for itself.
pub fn stranger(scope: &Scope, ip: &Value) -> Option<String> {
    let user = ["ipConfiguration", "natGateway"]
        .into_iter()
        .find_map(|key| ResourceId::parse(ip.property(key).id()))?;
    (user.root() != scope.balancer_id(user.root().name())).then(|| user.to_string())
}

pub fn existing_subnet<'a>(scope: &Scope<'a>, id: &ResourceId) -> Result<&'a Resource, Failure> {
    let missing = || format!("virtual network {} has no subnet {}", id.root().name(), id.name());
    scope.get(id)?.ok_or_else(|| Failure::blocked(missing()))
}

/// The public IP that we made for the Service, or else the id of the one to make.
fn managed<'a>(
    context: &Context<'a>,
    task: &Task<'a>,
    wanted: &Wanted,
    side: &Side,
) -> Result<Result<&'a Resource, ResourceId>, Failure> {
    let (scope, service, family) = (context.scope, task.service, side.family);
    let prefix = if let Pin::Prefix(id) = &side.pin { Some(id) } else { None };
    let stem = names::public_ip(&scope.cluster.name, service, prefix.map(ResourceId::name));
    let all = scope.public_ips(&wanted.group)?;
    let named = |name: &str| all.get(&name.to_ascii_lowercase());
    let is_right = |ip: &&Resource| {
        let source = ip.body.property("publicIPPrefix").id();
        family_of(&ip.body) == family
            && prefix.filter(|_| scope.is_standard()).map_or(source.is_empty(), |id| id.is(source))
    };
    // A long cluster name leaves no room for the stamp, and then only the tag tells whose it is.
    let is_tagged = |ip: &&Resource| task.public_ips.iter().any(|own| std::ptr::eq(*own, *ip));
    let is_own = |ip: &&Resource| stem.contains(&names::stamp(service)) || is_tagged(ip);
    let is_current = |ip: &&Resource| {
        address_of(&ip.body).is_some_and(|address| published(service).any(|own| own == address))
            || context.survey.holder(&ip.id).is_some_and(|f| task.stamps.contains(&f.stamp))
    };
    // The Service asks to leave a group by naming another, or by no longer naming it.
    let may_stay = |ip: &&Resource| {
        let group = ip.id.group().to_lowercase();
        group == wanted.group.to_lowercase()
            || Annotations::of(service).text(wanted::GROUP).is_none()
                && !recorded_groups(service).any(|recorded| recorded == group)
    };
    // A Service that came to share it later leaves by dropping its pin.
    let came_first = |ip: &&Resource| {
        let sharers = tags::services(&ip.body, &scope.cluster.name);
        sharers.first().is_some_and(|first| same(first, service.name.as_str()))
    };
    let kept = task.public_ips.iter().copied().filter(is_right).filter(came_first);
    let usual = [stem.clone()].into_iter().chain(names::candidates(&stem, service, family).take(4));
    let usual = usual.filter_map(|name| named(&name)).filter(is_right).find(is_own);
    if let Some(ip) = usual.or(kept.filter(may_stay).find(is_current)) {
        return Ok(Ok(ip));
    }
    let is_lost = |address: &IpAddr| {
        family.holds(*address)
            && !wanted.additional.contains(address)
            && context.survey.at(*address).is_none()
    };
    if let Some(address) =
        published(service).find(is_lost).filter(|_| task.past.addresses.is_empty())
    {
        return Err(Failure::blocked(format!(
            "the published address {address} is on no load balancer or public IP of this Service; \
             check --cluster-name and the resource groups in the cloud config. To accept a new \
             address, empty status.loadBalancer or recreate the Service"
        )));
    }
    scope.zones()?;
    // Two new families must not both fall back on one name.
    let mut free = names::candidates(&stem, service, family).filter(|name| named(name).is_none());
    let name = free
        .find(|name| family == Family::V4 || service.families.len() == 1 || name.ends_with('6'));
    let name = name.ok_or_else(|| Failure::blocked(format!("the name {stem} is taken")))?;
    Ok(Err(scope.network_id(&wanted.group, PUBLIC_IPS, &name)))
}

fn ranges(subnet: &Value, family: Family) -> Vec<IpNet> {
    let texts = strings(subnet.property("addressPrefixes")).chain([subnet.text("addressPrefix")]);
    texts.filter_map(|text| text.parse().ok()).filter(|r: &IpNet| family.holds(r.addr())).collect()
}
