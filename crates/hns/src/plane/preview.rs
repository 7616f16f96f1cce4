//! What a sync would do, with what each step would replace. Nothing here writes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Instant,
};

use kubelane_model::{Family, Frontend, Name, ServiceRoutes, Update};

use super::{DataPlane, READ};
use crate::{
    Api, Balancer, Error, Finding, Guid, Kind, Role, Settings, Step, Version, Way,
    client::Client,
    document,
    object::Network,
    observed::Observed,
    plan::{Host, Intent, Scope},
    wanted::Wanted,
};

pub struct Preview {
    pub effects: Vec<Effect>,
    pub findings: Vec<Finding>,
}

pub struct Effect {
    pub step: Step,
    /// None for what no Service needs, or several do.
    pub service: Option<Name>,
    /// The load balancer that the step changes or deletes, less any endpoints that are gone.
    pub before: Option<Balancer>,
    /// Whether something that carries traffic is deleted, if only for a moment.
    pub interrupts: bool,
}

impl<A: Api> DataPlane<A> {
    /// Reads everything, and tells what the first sync would do if HNS took every write.
    pub fn preview(&mut self, now: Instant) -> Result<Preview, Error> {
        // The second read sets aside an object that failed the first.
        let plan = self.plan(now).or_else(|_| self.plan(now))?;
        let findings = plan.findings().into_iter().cloned().collect();
        let observed = self.observed.as_ref().expect(READ);
        let deleted = plan.steps.iter().filter_map(|step| match step {
            Step::DeleteBalancer { id, .. } => Some(*id),
            _ => None,
        });
        let deleted: BTreeSet<_> = deleted.collect();
        let effect = |step: Step| {
            let (service, old, interrupts) = match &step {
                Step::WriteEndpoint { ip, old, .. } => {
                    let used = old.iter().any(|id| observed.users(*id).next().is_some());
                    (self.sole_user(*ip), None, used)
                }
                Step::DeleteEndpoint { ip, .. } => (self.sole_user(*ip), None, false),
                Step::WriteBalancer { service, way, .. } => match way {
                    Way::Create => (Some(service.clone()), None, false),
                    Way::Modify(id) => (Some(service.clone()), Some(*id), false),
                    Way::Replace(id) => (Some(service.clone()), Some(*id), true),
                },
                Step::DeleteBalancer { id, frontend, .. } => {
                    let owner = self.wanted.demand(*frontend).map(|d| d.service.name.clone());
                    let last = observed.balancers_at(*frontend).all(|id| deleted.contains(&id));
                    (owner.or_else(|| self.sole_user(frontend.ip)), Some(*id), last)
                }
            };
            Effect {
                step,
                service,
                before: old.and_then(|id| by_address(observed, id)),
                interrupts,
            }
        };
        Ok(Preview { effects: plan.steps.into_iter().map(effect).collect(), findings })
    }

    fn sole_user(&self, ip: IpAddr) -> Option<Name> {
        let mut users = self.wanted.users(ip);
        users.next().filter(|first| users.all(|user| user == *first)).cloned()
    }
}

/// The load balancers at one frontend, and the one that should be there.
#[derive(Debug, Default)]
pub struct Pairing {
    pub held: Vec<Balancer>,
    pub wanted: Option<Balancer>,
}

/// Pairs each Service's load balancers with those in HNS, whichever network they are on. What
/// depends on the proxy's settings is taken to be right. None for a Service that needs a load
/// balancer, if HNS has none at all.
pub fn compare(
    api: impl Api,
    services: &[ServiceRoutes],
) -> Result<Vec<Option<BTreeMap<Frontend, Pairing>>>, Error> {
    let client = Client::new(api);
    let version = client.version()?;
    let mut all = Vec::from_iter(services.iter().map(|one| wanted_pairings(version, one)));
    let (mut by_frontend, mut by_cluster_ip) = (BTreeMap::new(), BTreeMap::new());
    for (index, (service, pairings)) in services.iter().zip(&all).enumerate() {
        by_frontend.extend(pairings.keys().map(|at| (*at, index)));
        by_cluster_ip.extend(service.cluster_ips.iter().map(|ip| (*ip, index)));
    }
    let ids = client.list(Kind::Balancer, None)?;
    let is_empty = ids.is_empty();
    for id in ids {
        let Some(read) = client.read(Kind::Balancer, id)? else { continue };
        let document::Listed { shape, backends } = document::read_balancer(&read);
        let Some(shape) = shape else { continue };
        let owner = by_frontend.get(&shape.frontend).or(by_cluster_ip.get(&shape.frontend.ip));
        let Some(&owner) = owner else { continue };
        let mut held = Balancer { shape, backends: BTreeSet::new() };
        for id in backends {
            let endpoint = client.read(Kind::Endpoint, id)?.map(|e| document::read_endpoint(&e));
            let ips = endpoint.into_iter().flat_map(|endpoint| endpoint.ips);
            held.backends.extend(ips.filter(|ip| shape.frontend.family().holds(*ip)));
        }
        let pairing = all[owner].entry(shape.frontend).or_default();
        if let Some(wanted) = &mut pairing.wanted {
            wanted.shape.source_vip = shape.source_vip;
            wanted.shape.dsr |= shape.dsr && wanted.shape.role() == Role::ClusterIp;
        }
        pairing.held.push(held);
    }
    let needs_one = |all: &BTreeMap<_, Pairing>| all.values().any(|one| one.wanted.is_some());
    Ok(all.into_iter().map(|own| Some(own).filter(|own| !(is_empty && needs_one(own)))).collect())
}

/// As a proxy with the plainest settings would have them, on a node with both families.
fn wanted_pairings(version: Version, service: &ServiceRoutes) -> BTreeMap<Frontend, Pairing> {
    let settings = Settings::default();
    let (mut wanted, mut scope) = (Wanted::new(&settings), Scope::default());
    wanted.update(&Update { old: None, new: Some(service.clone().into()) }, &mut scope);
    let host = Host { ips: Family::ALL.map(Family::unspecified).into(), ..Host::default() };
    let network =
        Network { id: Guid::MIN, name: String::new(), overlay: false, providers: BTreeMap::new() };
    let intent =
        Intent { settings: &settings, version, host: &host, network: &network, wanted: &wanted };
    let pairing = |frontend| {
        let wanted = wanted.demand(frontend).and_then(|demand| intent.balancer(demand).ok()?);
        (frontend, Pairing { held: Vec::new(), wanted })
    };
    scope.frontends.into_iter().map(pairing).collect()
}

fn by_address(observed: &Observed, id: Guid) -> Option<Balancer> {
    let listed = observed.balancer(id);
    let shape = listed.shape?;
    let endpoints = listed.backends.iter().filter_map(|id| observed.endpoints().get(id));
    let ips = endpoints.flat_map(|endpoint| &endpoint.value().ips).copied();
    Some(Balancer {
        shape,
        backends: ips.filter(|ip| shape.frontend.family().holds(*ip)).collect(),
    })
}
