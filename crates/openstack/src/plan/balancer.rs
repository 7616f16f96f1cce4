//! The balancer itself: creating, tagging and renaming it.

use kubelane_model::{Family, Protocol};
use serde_json::{Value, json};

use super::{BALANCER, FLOATING_IP, Plan, edits::Edits, ensure::Planner, reason, remove};
use crate::{
    failure::{Failure, refuse},
    features::Feature,
    names::{self, CLUSTER_ID_PREFIX},
    resources::{Balancer, FloatingIp, State},
    session::Resource,
    step::{Body, Ref, Write},
};

/// How later steps refer to the balancer.
pub struct Handle {
    pub id: Ref,
    pub vip_port: Ref,
    vips: Vec<(Family, Ref)>,
}

impl Handle {
    pub fn vip(&self, family: Family) -> Option<Ref> {
        self.vips.iter().find(|(of, _)| *of == family).map(|(_, address)| address.clone())
    }
}

impl Planner<'_> {
    pub fn discard(&self, plan: &mut Plan) {
        for tree in &self.observed.discarded {
            let balancer = &tree.balancer;
            let why = match balancer.provisioning_status {
                State::Error => "is in ERROR and never served",
                _ if self.is_owner() => "was created twice",
                _ => "has been replaced by a shared one",
            };
            plan.warn(reason::REPAIR, format!("load balancer {} {why}; deleting it", balancer.id));
            plan.forgets_id |= self.scope.balancer_id() == Some(&balancer.id);
            let wanted_again = |address| self.wanted.requested == address;
            if let Some(floating) = &tree.floating
                && !wanted_again(floating.floating_ip_address)
            {
                remove::release(plan, self.scope, floating, Some(balancer));
            }
            remove::balancer(plan, self.scope, tree);
        }
    }

    /// Also tells whether the plan now holds the balancer's listeners and all below them.
    pub fn balancer(&self, plan: &mut Plan) -> Result<(Handle, bool), Failure> {
        let Some(tree) = self.tree else { return self.create(plan) };
        let balancer = &tree.balancer;
        let known = |(address, _)| (Family::of(address), Ref::Known(format!("{address}")));
        let handle = Handle {
            id: (&balancer.id).into(),
            vip_port: (&balancer.vip_port_id).into(),
            vips: balancer.vips().map(known).collect(),
        };
        let enabled = balancer.admin_state_up.filter(|_| self.is_owner());
        let mut edits = Edits::reviving(State::Active, enabled);
        // A sharer's tag goes on first, so that the owner's deletion spares the balancer.
        if self.tags_are_due() && !self.scope.has_own_tag(&balancer.tags) {
            edits.compare("tags", &balancer.tags, self.with_own_tag(&balancer.tags));
        }
        update(plan, edits, balancer);
        Ok((handle, false))
    }

    /// Releases older than tags made the legacy names, and their balancers are left as they are.
    pub fn tags_are_due(&self) -> bool {
        let legacy = self.tree.is_some_and(|tree| tree.balancer.name == self.scope.legacy_name);
        self.features.has(Feature::Tags) && !legacy
    }

    pub fn with_own_tag(&self, tags: &[String]) -> Vec<String> {
        let others = tags.iter().filter(|tag| !tag.is_empty() && !self.scope.is_own_tag(tag));
        others.chain([&self.scope.name]).cloned().collect()
    }

    /// Comes last, so that a rename cut short still shows as one to do.
    pub fn rename(&self, plan: &mut Plan) {
        let (scope, Some(tree), Some(former)) = (self.scope, self.tree, &self.scope.former_name)
        else {
            return;
        };
        let (balancer, cluster) = (&tree.balancer, &scope.cluster.name);
        let mut edits = Edits::default();
        if balancer.name == *former {
            edits.compare("name", former, &scope.name);
            edits.compare("description", &balancer.description, self.description());
            let description = names::floating_description(cluster, &scope.service.name);
            let stays = |floating: &&FloatingIp| {
                let touched = plan.steps.iter().any(|step| step.change.kind == FLOATING_IP);
                !touched && floating.description != description && scope.allocated(floating, None)
            };
            if let Some(floating) = tree.floating.as_ref().filter(stays) {
                floating.describe(plan, &description);
            }
        }
        if balancer.tags.contains(former) {
            edits.compare("tags", &balancer.tags, self.with_own_tag(&balancer.tags));
        }
        if !edits.is_empty() {
            let message =
                format!("renaming {former} to {} on load balancer {}", scope.name, balancer.id);
            plan.warn(reason::RENAME, message);
        }
        update(plan, edits, balancer);
    }

    fn create(&self, plan: &mut Plan) -> Result<(Handle, bool), Failure> {
        let (scope, wanted) = (self.scope, self.wanted);
        let mut body = self.site.request.clone();
        body["name"] = json!(scope.name);
        body["description"] = json!(self.description());
        body["provider"] = json!(scope.settings.lb_provider);
        if self.features.has(Feature::Tags) {
            body["tags"] = [scope.name.clone()].into_iter().chain(self.cluster_tag()).collect();
        }
        let fixed = [
            ("flavor_id", &wanted.flavor, Feature::Flavors),
            ("availability_zone", &wanted.zone, Feature::Zones),
        ];
        for (field, value, feature) in fixed {
            if let Some(value) = value.as_ref().filter(|_| self.features.has(feature)) {
                body[field] = json!(value);
            }
        }
        let mut tree = body.clone();
        tree["listeners"] = self.whole_listeners(plan);
        let refused = scope.recollection.refused.as_ref().and_then(|r| r.request.as_ref());
        if let Some((_, why)) = refused.filter(|(refused, _)| *refused == tree) {
            refuse!("{why}; not asking again until the Service or the config changes");
        }
        if !scope.service.ingress.is_empty() {
            plan.warn(reason::REPAIR, "the load balancer is gone; building it again".into());
        }

        let whole = self.is_safe_in_one_call();
        let ports: Vec<_> = scope
            .service
            .ports
            .iter()
            .map(|port| format!("{}/{}", port.port, port.protocol))
            .collect();
        let (body, detail): (Value, _) = match whole {
            true => (tree.clone(), format!("with listeners on {}", ports.join(", "))),
            false => (body, String::new()),
        };
        plan.creation = Some(tree);
        let step = plan.steps.len();
        let write = Write::Create(Resource::LoadBalancer, Body::new(body));
        let id = plan.push(BALANCER, &scope.name, write).detail(detail).on(&Ref::id_of(step)).id();
        let pointers = ["/vip_address", "/additional_vips/0/ip_address"];
        let vips =
            self.site.vips.iter().zip(pointers).map(|(v, at)| (v.family, Ref::Made(step, at)));
        Ok((Handle { id, vip_port: Ref::Made(step, "/vip_port_id"), vips: vips.collect() }, whole))
    }

    /// Octavia leaks the VIP port when it refuses a child in the balancer's own POST. So where
    /// we cannot foresee its verdict, or the leak would hold a chosen address, children go apart.
    fn is_safe_in_one_call(&self) -> bool {
        let (scope, wanted) = (self.scope, self.wanted);
        let has_udp = scope.service.ports.iter().any(|port| port.protocol != Protocol::Tcp);
        let chosen = self.site.vips.iter().any(|vip| vip.address.is_some());
        let risky = wanted.certificate.is_some()
            || (has_udp && wanted.timing.delay < SHORTEST_UDP_DELAY)
            || (chosen && wanted.networks.vip_port.is_none());
        !(risky
            || scope.recollection.refused.is_some()
            || scope.settings.provider_requires_serial_api_calls)
    }

    fn cluster_tag(&self) -> Option<String> {
        let id = &self.scope.cluster.id;
        (!id.is_empty()).then(|| format!("{CLUSTER_ID_PREFIX}{id}"))
    }

    /// Where there are no tags, it carries the cluster's id.
    fn description(&self) -> String {
        let text = names::balancer_description(&self.scope.cluster.name, &self.scope.service.name);
        match self.cluster_tag().filter(|_| !self.features.has(Feature::Tags)) {
            Some(tag) => {
                let room = text.floor_char_boundary(252_usize.saturating_sub(tag.len()));
                format!("{} ({tag})", &text[..room])
            }
            None => text,
        }
    }
}

pub fn update(plan: &mut Plan, edits: Edits, balancer: &Balancer) {
    let label = (BALANCER, balancer.name.clone());
    if let Some(step) = edits.write(plan, label, Resource::LoadBalancer, &balancer.id) {
        step.on(&(&balancer.id).into());
    }
}

/// In seconds: Octavia's default for `udp_connect_min_interval_health_monitor`.
const SHORTEST_UDP_DELAY: i64 = 3;
