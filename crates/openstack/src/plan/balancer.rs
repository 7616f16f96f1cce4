//! The balancer itself: creating, tagging and renaming it.

use kubelane_controller::Harm;
use kubelane_model::Family;
use serde_json::json;

use super::{BALANCER, FLOATING_IP, Plan, edits::Edits, ensure::Planner, reason, remove};
use crate::{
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

    pub fn balancer(&self, plan: &mut Plan) -> Handle {
        let Some(tree) = self.tree else { return self.create(plan) };
        let balancer = &tree.balancer;
        let known = |(address, _)| (Family::of(address), Ref::Known(format!("{address}")));
        let handle = Handle {
            id: (&balancer.id).into(),
            vip_port: (&balancer.vip_port_id).into(),
            vips: balancer.vips().map(known).collect(),
        };
        let mut edits = Edits::default();
        // A sharer's tag goes on first, so that the owner's deletion spares the balancer.
        if self.tags_are_due() && !self.scope.has_own_tag(&balancer.tags) {
            edits.compare("tags", &balancer.tags, self.with_own_tag(&balancer.tags));
        }
        update(plan, edits, balancer);
        handle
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

    /// The balancer is created bare, and filled by later steps. Octavia makes the VIP's port
    /// before it looks at children that come in the same request, and if it refuses one it keeps
    /// the port, which bears no mark by which we could ever tell it from someone else's.
    fn create(&self, plan: &mut Plan) -> Handle {
        let (scope, wanted) = (self.scope, self.wanted);
        let mut body = self.site.request.clone();
        body["name"] = json!(scope.name);
        body["description"] = json!(self.description());
        if !scope.settings.lb_provider.is_empty() {
            body["provider"] = json!(scope.settings.lb_provider);
        }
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
        if !scope.service.ingress.is_empty() {
            plan.warn(reason::REPAIR, "the load balancer is gone; building it again".into());
        }
        if let Some(address) = self.site.forfeits {
            let message = format!(
                "{address} gives way to a new address, since its subnet derives them from the port"
            );
            plan.warn(reason::REPAIR, message);
        }
        let harm = self.site.forfeits.map(|_| Harm::ChangesAddress);
        let step = plan.steps.len();
        let write = Write::Create(Resource::LoadBalancer, Body::new(body));
        let id = plan.push(BALANCER, &scope.name, write).harm(harm).on(&Ref::id_of(step)).id();
        let pointers = ["/vip_address", "/additional_vips/0/ip_address"];
        let vips =
            self.site.vips.iter().zip(pointers).map(|(v, at)| (v.family, Ref::Made(step, at)));
        Handle { id, vip_port: Ref::Made(step, "/vip_port_id"), vips: vips.collect() }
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
