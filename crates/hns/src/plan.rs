//! Decides how HNS must change. No I/O happens here.

mod intent;
mod removal;
mod scope;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, iter,
    net::IpAddr,
    time::Instant,
};

use intent::{Need, is_vital};
use kubelane_model::{Frontend, Name};

use crate::{
    Balancer, Endpoint, Finding, Guid, Issue, Role, Shape, Step, Way,
    observed::Observed,
    pace::{Pace, Subject},
    wanted::Demand,
};
pub use intent::{Host, Intent};
pub use removal::removal;
pub use scope::{Place, Scope};

/// Steps in their order: each load balancer after its endpoints, then what is no longer used.
#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub(crate) findings: BTreeSet<(Place, Finding)>,
    /// What has a step that must wait.
    pub(crate) waiting: Scope,
    pub(crate) backing_off: BTreeSet<Subject>,
}

impl Plan {
    pub fn findings(&self) -> BTreeSet<&Finding> {
        self.findings.iter().map(|(_, finding)| finding).collect()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| writeln!(f, "{step}"))
    }
}

/// What HNS has shown of itself beyond its version.
#[derive(Debug)]
pub struct Quirks {
    pub modify_works: bool,
    pub affinity_refused: BTreeSet<Frontend>,
    /// The load balancers that a modify has failed on.
    pub unmodifiable: BTreeSet<Guid>,
}

impl Quirks {
    fn can_modify(&self, balancer: Guid) -> bool {
        self.modify_works && !self.unmodifiable.contains(&balancer)
    }
}

pub struct Planner<'a> {
    pub intent: Intent<'a>,
    pub observed: &'a Observed,
    pub quirks: &'a Quirks,
    pub pace: &'a Pace,
    pub now: Instant,
}

impl Planner<'_> {
    pub fn plan(&self, scope: &Scope) -> Plan {
        let mut draft = Draft::default();
        for (id, (_, error)) in &self.observed.unreadable {
            draft.note(Place::Node, None, Issue::Unreadable(*id, error.clone()));
        }
        scope.addresses.iter().for_each(|ip| self.write_endpoint(*ip, &mut draft));
        self.intent.source_vip().iter().for_each(|ip| draft.bring(*ip));

        let mut unwanted = Vec::new();
        let mut demands = Vec::new();
        for &frontend in &scope.frontends {
            match self.intent.wanted.demand(frontend) {
                Some(demand) => demands.push(demand),
                None => unwanted.push(frontend),
            }
        }
        demands.sort_by_key(|demand| !is_vital(demand));
        for demand in demands {
            match self.balancer(demand, &mut draft) {
                Some(new) => self.write_balancer(demand, new, &mut draft),
                None => unwanted.push(demand.frontend),
            }
        }
        scope.addresses.iter().for_each(|ip| draft.bring(*ip));

        for frontend in unwanted {
            self.ours_at(frontend).for_each(|id| self.delete_balancer(frontend, id, &mut draft));
        }
        scope.addresses.iter().for_each(|ip| self.delete_endpoints(*ip, &mut draft));
        draft.plan
    }

    fn write_endpoint(&self, ip: IpAddr, draft: &mut Draft) {
        let (old, new) = match (self.observed.endpoint_for(ip), self.intent.need(ip)) {
            (None, Need::Remote(new) | Need::Source(new)) => (Vec::new(), new),
            (Some((_, present)), Need::Remote(new)) if !present.serves_as(&new) => {
                if !self.observed.endpoints_at(ip).all(|(_, old)| may_delete(self.observed, old)) {
                    return;
                }
                (self.observed.endpoints_at(ip).map(|(id, _)| id).collect(), new)
            }
            _ => return,
        };
        let step = Step::WriteEndpoint { ip, old, new };
        if self.may_take(&step, draft) {
            draft.endpoints.insert(ip, Some(step));
        }
    }

    /// The endpoint that HNS holds for an address and that will stay.
    fn keeper(&self, ip: IpAddr) -> Option<(Guid, &Endpoint)> {
        self.observed.endpoint_for(ip).filter(|(_, endpoint)| {
            !endpoint.remote || matches!(self.intent.need(ip), Need::Remote(_) | Need::Source(_))
        })
    }

    /// What a frontend should have, of the backends that will have an endpoint.
    fn balancer(&self, demand: Demand, draft: &mut Draft) -> Option<Balancer> {
        let (frontend, service) = (demand.frontend, Some(&demand.service.name));
        let place = Place::Frontend(frontend);
        let found = self.intent.balancer(demand);
        let mut new = found.map_err(|issue| draft.note(place, service, issue)).ok()??;
        if new.shape.distribution != 0 && self.quirks.affinity_refused.contains(&frontend) {
            new.shape.distribution = 0;
            draft.note(place, service, Issue::AffinityRefused);
        }
        new.backends.retain(|&ip| {
            let keeper = self.keeper(ip);
            let is_remote = keeper.is_none_or(|(_, endpoint)| endpoint.remote);
            let doubt = self.intent.doubt(demand, ip).filter(|_| is_remote);
            let absent = matches!(doubt, Some(Issue::NoLocalEndpoint(_)));
            doubt.into_iter().for_each(|issue| draft.note(place, service, issue));
            !absent && (keeper.is_some() || draft.endpoints.contains_key(&ip))
        });
        (!new.backends.is_empty()).then_some(new)
    }

    fn write_balancer(&self, demand: Demand, new: Balancer, draft: &mut Draft) {
        let (frontend, service) = (demand.frontend, &demand.service.name);
        let place = Place::Frontend(frontend);
        if self.ours_at(frontend).any(|id| self.observed.lists_unreadable(id)) {
            return draft.note(place, Some(service), Issue::UnreadableBackend(frontend));
        }
        let ids = new.backends.iter().map(|ip| match draft.endpoints.contains_key(ip) {
            true => None,
            false => self.keeper(*ip).map(|(id, _)| id),
        });
        let ids: Option<BTreeSet<_>> = ids.collect();
        let fit = |id: &Guid| {
            let shaped = self.observed.has_shape(*id, new.shape);
            (shaped, shaped && Some(&self.observed.balancer(*id).backends) == ids.as_ref())
        };
        let best = self.ours_at(frontend).max_by_key(fit);
        // Rivals go first: HNS would refuse the write, or let them compete.
        let rivals = self.ours_at(frontend).filter(|id| Some(*id) != best);
        rivals.for_each(|id| self.delete_balancer(frontend, id, draft));
        let way = match best.map(|id| (id, fit(&id))) {
            Some((id, (_, true))) => {
                let (kept, sent) =
                    (self.observed.balancers()[&id].read.backends.len(), new.backends.len());
                if kept < sent {
                    draft.note(
                        place,
                        Some(service),
                        Issue::BackendsDropped { frontend, kept, sent },
                    );
                }
                return;
            }
            Some((id, (true, _))) if self.quirks.can_modify(id) => Way::Modify(id),
            Some((id, _)) => Way::Replace(id),
            None if self.observed.balancers_at(frontend).next().is_none() => Way::Create,
            None => return draft.note(place, Some(service), Issue::ForeignBalancer(frontend)),
        };
        let missing_source = self.missing_source(new.shape, draft);
        let needs: Vec<_> = iter::once(frontend.ip).chain(new.backends.iter().copied()).collect();
        let step = Step::WriteBalancer { service: service.clone(), role: demand.role, way, new };
        if !self.may_take(&step, draft) {
            return;
        }
        missing_source.iter().for_each(|ip| draft.note(place, Some(service), Issue::NoSource(*ip)));
        if missing_source.is_some() || self.must_rest(frontend, way) {
            draft.plan.waiting.frontends.insert(frontend);
            return;
        }
        needs.into_iter().for_each(|ip| draft.bring(ip));
        draft.released.extend(best);
        draft.plan.steps.push(step);
    }

    /// HNS would refuse the load balancer, perhaps after we had deleted one that works.
    fn missing_source(&self, shape: Shape, draft: &Draft) -> Option<IpAddr> {
        let source = shape.source_vip.filter(|ip| Some(*ip) == self.intent.source_vip());
        source.filter(|ip| self.keeper(*ip).is_none() && !draft.endpoints.contains_key(ip))
    }

    /// One that lists a deleted endpoint drops traffic, so it gains nothing by a rest.
    fn must_rest(&self, frontend: Frontend, way: Way) -> bool {
        let Way::Replace(id) = way else { return false };
        self.pace.is_halted(frontend, self.now)
            || self.pace.is_resting(frontend, self.now) && !self.observed.lists_deleted(id)
    }

    fn ours_at(&self, frontend: Frontend) -> impl Iterator<Item = Guid> {
        self.observed.balancers_at(frontend).filter(|id| !self.observed.is_foreign(*id))
    }

    fn delete_balancer(&self, frontend: Frontend, id: Guid, draft: &mut Draft) {
        let demand = self.intent.wanted.demand(frontend);
        if self.observed.lists_unreadable(id) {
            let service = demand.map(|demand| &demand.service.name);
            let issue = Issue::UnreadableBackend(frontend);
            return draft.note(Place::Frontend(frontend), service, issue);
        }
        let claimed = demand.map(|demand| demand.role);
        let role = claimed.or(self.observed.balancer(id).shape.map(|shape| shape.role()));
        let step = Step::DeleteBalancer { id, frontend, role: role.unwrap_or(Role::ClusterIp) };
        if self.may_take(&step, draft) {
            draft.released.insert(id);
            draft.plan.steps.push(step);
        }
    }

    fn delete_endpoints(&self, ip: IpAddr, draft: &mut Draft) {
        if draft.endpoints.contains_key(&ip) {
            return;
        }
        let keeper = self.keeper(ip).map(|(id, _)| id);
        let spare = self
            .observed
            .endpoints_at(ip)
            .filter(|(id, e)| may_delete(self.observed, e) && Some(*id) != keeper);
        for (id, _) in spare {
            if self.observed.users(id).any(|user| self.observed.is_foreign(user)) {
                continue;
            }
            let step = Step::DeleteEndpoint { id, ip };
            if !self.observed.users(id).all(|user| draft.released.contains(&user)) {
                draft.plan.waiting.addresses.insert(ip);
            } else if self.may_take(&step, draft) {
                draft.plan.steps.push(step);
            }
        }
    }

    /// If the step is backing off, notes that and whom it hurts.
    fn may_take(&self, step: &Step, draft: &mut Draft) -> bool {
        let Some(error) = self.pace.refusal(step, self.now).cloned() else { return true };
        let (place, wanted) = (step.place(), self.intent.wanted);
        let (services, issue): (Vec<_>, _) = match place {
            Place::Frontend(frontend) => {
                draft.plan.waiting.frontends.insert(frontend);
                let service = wanted.demand(frontend).map(|demand| &demand.service.name);
                (service.into_iter().collect(), Issue::BalancerRefused(frontend, error))
            }
            Place::Address(ip) => {
                draft.plan.waiting.addresses.insert(ip);
                (wanted.users(ip).collect(), Issue::EndpointRefused(ip, error))
            }
            Place::Node => return false,
        };
        draft.plan.backing_off.insert(step.subject());
        services.iter().for_each(|service| draft.note(place, Some(service), issue.clone()));
        if services.is_empty() {
            draft.note(place, None, issue);
        }
        false
    }
}

fn may_delete(observed: &Observed, endpoint: &Endpoint) -> bool {
    endpoint.is_disposable() && !observed.has_unreadable_balancer()
}

#[derive(Default)]
struct Draft {
    plan: Plan,
    /// The endpoints to write. A step stays here until it has its turn in the plan.
    endpoints: BTreeMap<IpAddr, Option<Step>>,
    /// The load balancers that the plan deletes or rewrites.
    released: BTreeSet<Guid>,
}

impl Draft {
    fn bring(&mut self, ip: IpAddr) {
        self.plan.steps.extend(self.endpoints.get_mut(&ip).and_then(Option::take));
    }

    fn note(&mut self, place: Place, service: Option<&Name>, issue: Issue) {
        self.plan.findings.insert((place, Finding { service: service.cloned(), issue }));
    }
}
