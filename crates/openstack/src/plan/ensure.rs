//! The plan for a Service that wants a balancer.

use kubelane_model::{Family, Protocol};

use super::{End, Plan, Serving, Status, site::Site};
use crate::{
    failure::Failure, features::Features, observed::Observed, resources::Tree, scope::Scope,
    wanted::Wanted,
};

/// Everything that the choices depend on.
pub struct Planner<'a> {
    pub scope: &'a Scope<'a>,
    pub wanted: &'a Wanted<'a>,
    pub observed: &'a Observed,
    pub features: Features,
    /// None if the balancer has yet to be created.
    pub tree: Option<&'a Tree>,
    pub site: Site,
}

pub fn ensure(
    scope: &Scope<'_>,
    wanted: &Wanted<'_>,
    observed: &Observed,
    configured: Features,
) -> Result<Plan, Failure> {
    let mut plan = Plan::new(&scope.service.name);
    let features = observed.features(scope, configured);
    let tree = observed.tree.as_ref();
    let site = match tree {
        Some(tree) => Site::of(&tree.balancer),
        None => Site::choose(scope, wanted, observed, features)?,
    };
    let planner = Planner { scope, wanted, observed, features, tree, site };
    planner.check(&mut plan)?;
    // A balancer that serves is kept up to date even if its address cannot be had.
    let shift = match planner.choose_shift(&mut plan) {
        Err(failure) if tree.is_none() => return Err(failure),
        shift => shift,
    };

    planner.open_group(&mut plan)?;
    planner.discard(&mut plan);
    let balancer = planner.balancer(&mut plan);
    let withheld = planner.listeners(&mut plan, &balancer.id);
    let floating = shift.map(|shift| planner.shift(&mut plan, shift, &balancer));
    if floating.is_err() {
        planner.restore(&mut plan, &balancer);
    }
    planner.rename(&mut plan);
    planner.close_group(&mut plan);

    plan.end = match (floating, withheld) {
        (Err(failure), _) => End::Unmet(failure.to_string()),
        (_, Some(why)) => End::Unmet(why),
        (Ok(floating), None) => {
            planner.leave_former(&mut plan)?;
            let address = |family| match &floating {
                Some(floating) if family == Family::V4 => Some(floating.clone()),
                _ => balancer.vip(family),
            };
            let addresses = planner.families().into_iter().filter_map(address).collect();
            End::Serving(Serving { balancer: balancer.id, addresses, status: planner.status() })
        }
    };
    Ok(plan)
}

impl Planner<'_> {
    pub fn is_owner(&self) -> bool {
        self.tree.is_none_or(|tree| self.scope.is_owner(&tree.balancer))
    }

    /// The Service's families that the balancer has a VIP for, or else that of its main VIP.
    pub fn families(&self) -> Vec<Family> {
        let served = self.wanted.families().filter(|family| self.site.vip(*family).is_some());
        let mut served: Vec<_> = served.collect();
        if served.is_empty() {
            served.extend(self.site.vips.first().map(|vip| vip.family));
        }
        served
    }

    fn status(&self) -> Status {
        let settings = self.scope.settings;
        let has_tcp = self.scope.service.ports.iter().any(|port| port.protocol == Protocol::Tcp);
        let proxied = self.wanted.proxy.is_some() && has_tcp;
        // An IPv6 address cannot be part of a DNS name.
        let nameable = self.families().first() == Some(&Family::V4);
        match &self.wanted.hostname {
            Some(hostname) => Status::Hostname(hostname.clone()),
            None if proxied && settings.enable_ingress_hostname && nameable => {
                Status::Suffixed(settings.ingress_hostname_suffix.clone())
            }
            None => Status::Addresses { proxied },
        }
    }
}
