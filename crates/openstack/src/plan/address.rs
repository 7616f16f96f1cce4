//! The floating IP.

use std::net::IpAddr;

use kubelane_controller::Harm;
use kubelane_model::Family;
use serde_json::{Value, json};

use super::{FLOATING_IP, Plan, balancer::Handle, ensure::Planner, reason, remove, site};
use crate::{
    failure::{Failure, refuse},
    names,
    resources::FloatingIp,
    scope::published,
    session::Resource,
    step::{Body, Ref, Write},
    wanted::{Exposure, annotations::RELEASE, placement::FloatingSubnet},
};

/// What happens on the VIP port.
pub enum Shift<'a> {
    Stay,
    Drop,
    Attach(&'a FloatingIp),
    Allocate { network: &'a str, subnets: Vec<String>, address: Option<IpAddr> },
}

impl FloatingIp {
    /// Neutron would move an address that someone has attached meanwhile, so the revision goes too.
    pub(super) fn update(&self, body: Body) -> Write {
        let (id, revision) = ((&self.id).into(), self.revision_number);
        Write::Update { resource: Resource::FloatingIp, id, body, revision }
    }

    pub(super) fn describe(&self, plan: &mut Plan, description: &str) {
        // Without the port, Neutron may take the update for a detach.
        let body = Body::new(json!({ "description": description, "port_id": self.port_id }));
        plan.push(FLOATING_IP, self.label(), self.update(body)).detail("description");
    }
}

impl<'a> Planner<'a> {
    pub fn keeps_floating(&self) -> bool {
        site::keeps_floating(self.scope, self.wanted, self.observed)
    }

    pub fn choose_shift(&self, plan: &mut Plan) -> Result<Shift<'a>, Failure> {
        let held = self.attached().and_then(|floating| floating.floating_ip_address);
        let requested = self.wanted.requested.filter(|address| !self.site.holds(*address));
        if !self.is_owner() {
            if let Some(address) = requested.filter(|address| held != Some(*address)) {
                let message =
                    format!("spec.loadBalancerIP {address} is ignored on a shared load balancer");
                plan.warn(reason::SETTING_IGNORED, message);
            }
            return Ok(Shift::Stay);
        }
        let main = self.site.vips.first().map(|vip| vip.family);
        if self.wanted.family == Family::V6 || main != Some(Family::V4) {
            return Ok(Shift::Stay);
        }
        let shift = match self.wanted.exposure {
            Exposure::Forced if self.keeps_floating() => {
                let message = format!(
                    "internal-lb is set, but the published floating IP stays until the Service is annotated as internal or with {RELEASE}"
                );
                plan.warn(reason::FORCED_INTERNAL, message);
                self.keep_promise(plan, held)?
            }
            Exposure::Forced | Exposure::Internal => {
                if self.wanted.exposure == Exposure::Forced {
                    let message = "internal-lb in the cloud config makes this Service internal";
                    plan.warn(reason::FORCED_INTERNAL, message.into());
                }
                if held.is_some() { Shift::Drop } else { Shift::Stay }
            }
            Exposure::External => match requested {
                Some(address) if held == Some(address) => Shift::Stay,
                Some(address) => match self.inherited_address().filter(|old| *old != address) {
                    Some(old) => {
                        let message = format!(
                            "spec.loadBalancerIP is {address}, but the adopted address {old} stays. To move, annotate the Service with {RELEASE}={old}; to stay, correct the field"
                        );
                        plan.warn(reason::SETTING_IGNORED, message);
                        self.keep_promise(plan, held)?
                    }
                    None => self.obtain(plan, address)?,
                },
                None => self.keep_promise(plan, held)?,
            },
        };
        if let (Some(address), Some(tree)) = (held, self.tree)
            && !matches!(shift, Shift::Stay)
            && self.scope.is_shared(tree)
        {
            refuse!("floating IP {address} stays, since other Services share the load balancer");
        }
        Ok(shift)
    }

    /// Returns the floating address that the Service ends up with.
    pub fn shift(&self, plan: &mut Plan, shift: Shift<'_>, balancer: &Handle) -> Option<Ref> {
        let old = self.attached();
        let owner = self.tree.map(|tree| &tree.balancer);
        let known = |floating: &FloatingIp| Ref::Known(floating.label());
        let mut reused = None;
        let address = match shift {
            Shift::Stay => old.map(known),
            Shift::Drop => {
                if let Some(old) = old.filter(|old| !remove::release(plan, self.scope, old, owner))
                {
                    detach(plan, old);
                }
                None
            }
            Shift::Attach(new) => {
                reused = Some(&new.id);
                let body = Body::new(json!({})).link("port_id", &balancer.vip_port);
                let mut write = new.update(body);
                if let (Write::Update { revision, .. }, Some(_)) = (&mut write, &new.port_id) {
                    // Deleting the failed balancer that holds it moves the revision on.
                    *revision = None;
                }
                let step = self.swap(plan, new.label(), write);
                plan.swap = self.displaces(new).then(|| (step, new.clone()));
                Some(known(new))
            }
            Shift::Allocate { network, subnets, address } => {
                Some(self.allocate(plan, network, subnets, address, balancer))
            }
        };
        // A swap that was cut short, or a vanished balancer, left the published one detached.
        let stray = self.observed.loose.published.as_ref().filter(|_| self.is_owner());
        if let Some(stray) = stray.filter(|f| f.port_id.is_none() && reused != Some(&f.id)) {
            remove::release(plan, self.scope, stray, owner);
        }
        address
    }

    /// Puts back the published address, where a swap took it off and cannot go on.
    pub fn restore(&self, plan: &mut Plan, balancer: &Handle) {
        if let Some(floating) = self.detached().filter(|_| self.attached().is_none()) {
            let body = Body::new(json!({})).link("port_id", &balancer.vip_port);
            self.swap(plan, floating.label(), floating.update(body));
        }
    }

    /// The published floating IP, if it is free.
    fn detached(&self) -> Option<&'a FloatingIp> {
        self.observed.loose.published.as_ref().filter(|floating| floating.port_id.is_none())
    }

    /// The floating address of a balancer that we adopted, unless the Service has released it.
    ///
    /// cloud-provider-openstack ignores a change of `loadBalancerIP`, so on its balancers the
    /// field may have been wrong for years, and is no request to move.
    fn inherited_address(&self) -> Option<IpAddr> {
        self.tree.filter(|tree| self.scope.made_here(&tree.balancer) != Some(true))?;
        let address = self.attached().or(self.detached())?.floating_ip_address?;
        (!self.scope.releases(address)).then_some(address)
    }

    fn displaces(&self, new: &FloatingIp) -> bool {
        self.attached().or(self.detached()).is_some_and(|old| old.id != new.id)
    }

    fn attached(&self) -> Option<&'a FloatingIp> {
        self.tree?.floating.as_ref()
    }

    /// With no `loadBalancerIP`, the address is the one that was published.
    fn keep_promise(&self, plan: &mut Plan, held: Option<IpAddr>) -> Result<Shift<'a>, Failure> {
        let missing = |a: &IpAddr| a.is_ipv4() && held != Some(*a) && !self.site.holds(*a);
        let Some(address) = self.scope.promised().into_iter().find(missing) else {
            return if held.is_some() { Ok(Shift::Stay) } else { self.source(plan, None) };
        };
        let fate = match (&self.observed.loose.published, held) {
            (Some(floating), None) if floating.port_id.is_none() => {
                return Ok(Shift::Attach(floating));
            }
            (_, Some(other)) => format!("has been replaced by {other}"),
            (Some(_), None) => "is attached to another port".into(),
            (None, None) => "no longer exists".into(),
        };
        refuse!(
            "the published floating IP {address} {fate}. Set spec.loadBalancerIP, or accept another address with the annotation {RELEASE}={address}"
        )
    }

    fn obtain(&self, plan: &mut Plan, address: IpAddr) -> Result<Shift<'a>, Failure> {
        let Some(floating) = &self.observed.loose.requested else {
            return self.source(plan, Some(address));
        };
        let discarded =
            |port| self.observed.discarded.iter().any(|t| t.balancer.vip_port_id == port);
        if let Some(port) = floating.port_id.as_deref().filter(|port| !discarded(*port)) {
            refuse!("floating IP {address} (spec.loadBalancerIP) is in use on port {port}");
        }
        if let Some(other) = self.scope.others().find(|other| published(other).contains(&address))
            && !published(self.scope.service).contains(&address)
        {
            refuse!("floating IP {address} (spec.loadBalancerIP) is published by {}", other.name);
        }
        if let Some(tried) = &self.scope.recollection.unattachable
            && (&tried.id, tried.revision) == (&floating.id, floating.revision_number)
            && self.displaces(floating)
        {
            refuse!("{}; to try again, clear spec.loadBalancerIP and set it anew", tried.why);
        }
        Ok(Shift::Attach(floating))
    }

    fn source(&self, plan: &mut Plan, address: Option<IpAddr>) -> Result<Shift<'a>, Failure> {
        let Some(network) = self.observed.floating_network.as_deref() else {
            if let Some(address) = address {
                refuse!("floating IP {address} does not exist, and there is no external network");
            }
            let message = "there is no external network, so the VIP is published; set floating-network-id, or make the Service internal";
            plan.warn(reason::FLOATING_IP_SKIPPED, message.into());
            return Ok(Shift::Stay);
        };
        let subnets = match &self.wanted.networks.floating_subnet {
            FloatingSubnet::Id(id) => match self.observed.subnets.get(id) {
                Some(subnet) if subnet.network_id == network => vec![id.clone()],
                Some(_) => refuse!("subnet {id} (floating-subnet-id) is not in network {network}"),
                None => refuse!("subnet {id} (floating-subnet-id) does not exist"),
            },
            FloatingSubnet::Matching(matcher) if address.is_none() => {
                let all = self.observed.floating_subnets.iter();
                let matching =
                    all.filter(|subnet| subnet.is(Family::V4) && matcher.matches(subnet));
                let ids: Vec<_> = matching.map(|subnet| subnet.id.clone()).collect();
                if ids.is_empty() {
                    refuse!(
                        "no subnet of network {network} matches floating-subnet and floating-subnet-tags"
                    );
                }
                ids
            }
            _ => Vec::new(),
        };
        Ok(Shift::Allocate { network, subnets, address })
    }

    fn allocate(
        &self,
        plan: &mut Plan,
        network: &str,
        subnets: Vec<String>,
        address: Option<IpAddr>,
        balancer: &Handle,
    ) -> Ref {
        let scope = self.scope;
        let description = names::floating_description(&scope.cluster.name, &scope.service.name);
        let mut fields = json!({ "floating_network_id": network, "description": description });
        if let Some(address) = address {
            fields["floating_ip_address"] = json!(address);
        }
        let name = address.map_or_else(|| format!("for {}", scope.name), |a| a.to_string());
        let harm = (!scope.service.ingress.is_empty()).then_some(Harm::ChangesAddress);
        // Attached from the start, it cannot get lost. A swap must know first that it can be had.
        let body = match self.attached() {
            Some(_) => Body::new(fields),
            None => Body::new(fields).link("port_id", &balancer.vip_port),
        };
        let step = plan.push(FLOATING_IP, &name, Write::Allocate { body, subnets });
        let step = step.detail(format!("from network {network}")).harm(harm).index;
        if self.attached().is_some() {
            let (resource, id) = (Resource::FloatingIp, Ref::id_of(step));
            let body = Body::new(json!({})).link("port_id", &balancer.vip_port);
            self.swap(plan, name, Write::Update { resource, id, body, revision: None });
        }
        Ref::Made(step, "/floating_ip_address")
    }

    /// The old address is deleted only once the new one is in place. Returns the attaching step.
    fn swap(&self, plan: &mut Plan, name: String, attach: Write) -> usize {
        let old = self.attached();
        if let Some(old) = old {
            detach(plan, old);
        }
        let step = plan.push(FLOATING_IP, name, attach).detail("attach").index;
        if let Some(old) = old {
            remove::release(plan, self.scope, old, self.tree.map(|tree| &tree.balancer));
        }
        step
    }
}

fn detach(plan: &mut Plan, floating: &FloatingIp) {
    let write = floating.update(Body::new(json!({ "port_id": Value::Null })));
    plan.push(FLOATING_IP, floating.label(), write).detail("detach").harm(Harm::ChangesAddress);
}
