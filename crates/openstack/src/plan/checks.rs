//! What stops a plan before its first step, and what only earns a warning.

use kubelane_model::{Family, Protocol};
use kubelane_rest::printable;

use super::{Plan, edits::warn_of_disabled, ensure::Planner, reason};
use crate::{
    failure::{Failure, refuse},
    features::Feature,
    names::{self, CLUSTER_ID_PREFIX},
    resources::{Balancer, State, Tree, service_tags},
    scope::Scope,
    wanted::{
        Exposure, Timeouts,
        annotations::{Annotations, ID, RENAME},
    },
};

impl Planner<'_> {
    pub fn check(&self, plan: &mut Plan) -> Result<(), Failure> {
        if self.scope.service.ports.is_empty() {
            refuse!("the Service has no ports");
        }
        match self.tree {
            Some(tree) => {
                self.check_balancer(tree)?;
                self.warn_of_fixed_settings(plan, &tree.balancer);
                warn_of_disabled(plan, self.scope, tree);
            }
            None => self.check_new()?,
        }
        self.check_features()?;
        if let Some(certificate) = &self.wanted.certificate
            && self.observed.certificate_missing
        {
            let reference = printable(&certificate.reference);
            refuse!("the key manager has no {reference} (default-tls-container-ref)");
        }
        if !self.wanted.source_ranges.is_empty() && self.source_ranges().is_empty() {
            refuse!("none of the source ranges is of the load balancer's address family");
        }
        self.warn_of_ignored_settings(plan);
        Ok(())
    }

    fn check_new(&self) -> Result<(), Failure> {
        if let Some(why) = self.unenforced() {
            return Err(Failure::Exposed(why));
        }
        if let Some(id) = self.observed.member_subnet(self.wanted)
            && !self.observed.subnets.contains_key(id)
        {
            refuse!("subnet {id} (for the members) does not exist");
        }
        Ok(())
    }

    fn check_balancer(&self, tree: &Tree) -> Result<(), Failure> {
        let (scope, balancer) = (self.scope, &tree.balancer);
        let id = &balancer.id;
        if scope.is_namesake(tree) {
            refuse!(
                "load balancer {id} belongs to a Service of the same name in another cluster. Remove the annotation {ID} to get a new one; to take it over, make {CLUSTER_ID_PREFIX}{} its only cluster id tag",
                scope.cluster.id
            );
        }
        check_cluster_name(scope, tree, scope.publishes(tree) || has_rival_port(scope, tree))?;
        if balancer.provisioning_status == State::Error {
            refuse!(
                "load balancer {id} is in ERROR, and is not rebuilt since its address may be in use. Have the cloud's operator fail it over, or delete it"
            );
        }
        if self.site.vips.is_empty() {
            refuse!("load balancer {id} has no address");
        }
        for listener in tree.listeners.iter().filter(|l| !scope.owns_listener(balancer, l)) {
            if scope
                .service
                .ports
                .iter()
                .any(|port| (port.protocol, port.port) == listener.socket())
            {
                let ((protocol, port), name) = (listener.socket(), printable(&listener.label()));
                refuse!(
                    "{protocol} port {port} of load balancer {id} is taken by listener {name}, which is not this Service's"
                );
            }
        }
        if self.is_owner() { Ok(()) } else { self.check_sharing(tree) }
    }

    fn check_sharing(&self, tree: &Tree) -> Result<(), Failure> {
        let (id, limit) = (&tree.balancer.id, self.scope.settings.max_shared_lb);
        let joined = self.scope.has_own_tag(&tree.balancer.tags);
        let users = service_tags(&tree.balancer.tags).count();
        let needs_floating = self.families().first() == Some(&Family::V4);
        let why = if let Some(lack) = self.features.lack(Feature::Tags) {
            lack
        } else if self.wanted.exposure != Exposure::External {
            "an internal Service cannot share".into()
        } else if needs_floating && tree.floating.is_none() {
            "it has no floating IP, and only its owner may add one".into()
        } else if !joined && users >= limit {
            format!("it already serves {users} Services, and max-shared-lb is {limit}")
        } else {
            return Ok(());
        };
        refuse!("cannot share load balancer {id}: {why}")
    }

    fn check_features(&self) -> Result<(), Failure> {
        let wanted = self.wanted;
        let uses = |protocol| self.scope.service.ports.iter().any(|port| port.protocol == protocol);
        let tcp = uses(Protocol::Tcp);
        let needs = [
            (uses(Protocol::Sctp), Feature::Sctp, "an SCTP port"),
            (tcp && wanted.proxy.is_some(), Feature::Layer7, "proxy-protocol"),
            (tcp && wanted.proxy == Some("PROXYV2"), Feature::ProxyV2, "proxy-protocol v2"),
            (tcp && wanted.forwarded_for, Feature::Layer7, "x-forwarded-for"),
            (tcp && wanted.certificate.is_some(), Feature::Layer7, "default-tls-container-ref"),
        ];
        for (needed, feature, setting) in needs {
            if let Some(why) = self.features.lack(feature).filter(|_| needed) {
                refuse!("cannot serve {setting}: {why}");
            }
        }
        match self.method_lack() {
            Some(why) if wanted.method.annotated => {
                refuse!("cannot serve lb-method {}: {why}", wanted.method.name)
            }
            _ => Ok(()),
        }
    }

    fn warn_of_ignored_settings(&self, plan: &mut Plan) {
        let wanted = self.wanted;
        for key in Annotations(self.scope.service).unknown() {
            plan.warn(reason::SETTING_IGNORED, format!("annotation {} is unknown", printable(key)));
        }
        let ignored = reason::SETTING_IGNORED;
        for invalid in &wanted.misread.kept {
            let is_method = invalid.field.contains("lb-method");
            let reason = if is_method { reason::METHOD_UNKNOWN } else { ignored };
            plan.warn(reason, format!("{invalid}; the present setting stays"));
        }
        let settings = [
            (wanted.zone.is_some(), Feature::Zones, "availability-zone", reason::ZONES_IGNORED),
            (wanted.flavor.is_some(), Feature::Flavors, "flavor-id", ignored),
            (wanted.timeouts != Timeouts::DEFAULT, Feature::Timeouts, "a timeout", ignored),
        ];
        for (set, feature, setting, reason) in settings {
            if let Some(why) = self.features.lack(feature).filter(|_| set) {
                plan.warn(reason, format!("{setting} is ignored: {why}"));
            }
        }
        // ROUND_ROBIN is the default, so it says nothing of what the operator wants.
        if let Some(why) = self.method_lack().filter(|_| wanted.method.name != "ROUND_ROBIN") {
            plan.warn(ignored, format!("lb-method {} is ignored: {why}", wanted.method.name));
        }
        if let Some(why) = self.unenforced() {
            plan.warn(reason::SOURCE_RANGES_IGNORED, format!("the ports are open to all: {why}"));
        }
        for family in wanted.families().filter(|family| self.site.vip(*family).is_none()) {
            let why = match (self.tree, self.features.lack(Feature::AdditionalVips)) {
                (_, Some(lack)) => lack,
                (Some(_), _) => "the load balancer was created without one".into(),
                (None, _) => "the VIP's network or port offers none".into(),
            };
            plan.warn(ignored, format!("the Service gets no {} address: {why}", family.as_str()));
        }
    }

    /// Octavia cannot change these, and a new balancer would cut the traffic.
    fn warn_of_fixed_settings(&self, plan: &mut Plan, balancer: &Balancer) {
        if self.scope.balancer_id().is_some_and(|id| id != balancer.id) {
            let message = format!("{ID} names no load balancer; the Service keeps its own");
            plan.warn(reason::SETTING_IGNORED, message);
        }
        if !self.is_owner() {
            return;
        }
        let (wanted, networks) = (self.wanted, &self.wanted.networks);
        let placed = networks.vip_port.is_none();
        // An IPv6 Service takes the sibling of an IPv4 subnet.
        let subnet = networks.vip_subnet.clone().filter(|_| placed && wanted.family == Family::V4);
        let network =
            networks.vip_network.clone().filter(|_| placed && networks.vip_subnet.is_none());
        let address = wanted.requested.filter(|_| !wanted.floats() && !self.keeps_floating());
        let vip = balancer.vip_address.map(|vip| vip.to_string()).unwrap_or_default();
        let if_has =
            |feature, value: &Option<String>| value.clone().filter(|_| self.features.has(feature));
        let settings = [
            ("port-id", networks.vip_port.clone(), &balancer.vip_port_id),
            ("subnet-id", subnet, &balancer.vip_subnet_id),
            ("network-id", network, &balancer.vip_network_id),
            ("flavor-id", if_has(Feature::Flavors, &wanted.flavor), &balancer.flavor_id),
            (
                "availability-zone",
                if_has(Feature::Zones, &wanted.zone),
                &balancer.availability_zone,
            ),
            ("spec.loadBalancerIP", address.map(|address| address.to_string()), &vip),
        ];
        for (setting, value, actual) in settings {
            if let Some(value) = value.filter(|value| value != actual) {
                let (value, actual) = (printable(&value), printable(actual));
                let message = format!(
                    "{setting} is \"{value}\", but the load balancer was created with \"{actual}\" and keeps it; recreate the Service to change it"
                );
                plan.warn(reason::SETTING_IGNORED, message);
            }
        }
    }
}

/// Whether the balancer's owner listens on one of the Service's ports.
pub fn has_rival_port(scope: &Scope<'_>, tree: &Tree) -> bool {
    let of_owner = |tags: &[String]| service_tags(tags).all(|tag| tag == tree.balancer.name);
    let mut sockets = tree.listeners.iter().filter(|l| of_owner(&l.tags)).map(|l| l.socket());
    sockets
        .any(|socket| scope.service.ports.iter().any(|port| (port.protocol, port.port) == socket))
}

/// Refuses a balancer that `serves` this very Service under another cluster name.
pub fn check_cluster_name(scope: &Scope<'_>, tree: &Tree, serves: bool) -> Result<(), Failure> {
    let balancer = &tree.balancer;
    let stranger = !scope.is_owner(balancer) && !scope.has_own_tag(&balancer.tags);
    let mut marks = service_tags(&balancer.tags).chain([balancer.name.as_str()]);
    let other = marks.find_map(|mark| {
        names::parse_balancer(mark).filter(|(_, service)| *service == scope.service.name)
    });
    match other {
        Some((cluster, _)) if stranger && serves => {
            Err(wrong_cluster_name(scope, &format!("load balancer {}", balancer.id), cluster))
        }
        _ => Ok(()),
    }
}

pub fn wrong_cluster_name(scope: &Scope<'_>, thing: &str, cluster: &str) -> Failure {
    let (theirs, ours) = (printable(cluster), &scope.cluster.name);
    Failure::Refused(format!(
        "{thing} serves this Service in a cluster named {theirs}, but --cluster-name is {ours}. Correct the flag or, if this cluster was renamed, annotate the Service with {RENAME}={theirs}"
    ))
}
