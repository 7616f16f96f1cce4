//! Each listener's pool, and its health monitor.

use kubelane_controller::Port;
use kubelane_model::Protocol;
use kubelane_rest::printable;
use serde_json::{Value, json};

use super::{MONITOR, POOL, Plan, edits::Edits, ensure::Planner, listeners::Lane, reason};
use crate::{
    features::{Driver, Feature},
    names,
    resources::{Monitor, Pool, Tree},
    session::Resource,
    step::{Body, Ref, Write},
};

#[derive(Clone, Copy)]
struct Probe {
    kind: &'static str,
    /// The health check node port, where that is probed in place of the member's own.
    port: Option<u16>,
}

impl<'a> Planner<'a> {
    /// Takes the lane's pool out of `unused`, or builds one detached, and makes it ready to serve.
    pub fn pool(
        &self,
        plan: &mut Plan,
        lane: Lane<'a>,
        unused: &mut Vec<&'a Pool>,
        balancer: &Ref,
    ) -> Ref {
        let name = names::child("pool", lane.index, &self.scope.name);
        let fits = |pool: &Pool| pool.protocol == self.pool_protocol(lane.port);
        let serving =
            unused.iter().position(|p| fits(p) && lane.pool.is_some_and(|s| s.id == p.id));
        let half_built =
            || unused.iter().position(|p| fits(p) && p.listeners.is_empty() && p.name == name);
        let old = serving.or_else(half_built).map(|index| unused.remove(index));
        let id = match old {
            Some(old) => {
                self.update_pool(plan, old, balancer);
                (&old.id).into()
            }
            None => {
                let body = Body::new(self.new_pool(lane)).link("loadbalancer_id", balancer);
                let step = plan.push(POOL, name, Write::Create(Resource::Pool, body));
                step.detail(self.pool_protocol(lane.port)).on(balancer).id()
            }
        };

        // No monitor runs while the members change ports, or it would take them all down.
        let probe = self.probe(plan, lane);
        let monitor = old.and_then(|old| old.monitor.as_ref());
        let kept = monitor.filter(|old| probe.is_some_and(|probe| probe.kind == old.kind));
        if let (Some(old), None) = (monitor, kept) {
            let write = Write::Delete(Resource::HealthMonitor, (&old.id).into());
            plan.push(MONITOR, &old.name, write).detail(&old.kind).on(balancer);
        }
        self.members(plan, lane, probe.and_then(|probe| probe.port), (old, &id), balancer);
        match (kept, probe) {
            (Some(old), Some(probe)) => self.update_monitor(plan, old, probe, balancer),
            (None, Some(probe)) => {
                let body = Body::new(self.new_monitor(lane, probe)).link("pool_id", &id);
                let name = names::child("monitor", lane.index, &self.scope.name);
                let write = Write::Create(Resource::HealthMonitor, body);
                let unasked = self.wanted.monitor.is_none().then_some(reason::NO_MONITOR);
                plan.push(MONITOR, name, write).detail(probe.kind).optional(unasked).on(balancer);
            }
            (_, None) => {}
        }
        id
    }

    /// Says why the provider cannot balance by the wanted method.
    pub fn method_lack(&self) -> Option<String> {
        match (self.wanted.method.name, self.features.driver) {
            ("SOURCE_IP_PORT", _) => self.features.lack(Feature::SourceIpPort),
            ("ROUND_ROBIN" | "LEAST_CONNECTIONS", Driver::Ovn) => {
                Some("the ovn provider takes only SOURCE_IP_PORT and SOURCE_IP".into())
            }
            _ => None,
        }
    }

    /// Whether any of the Service's pools has or gets a monitor.
    pub fn is_monitored(&self) -> bool {
        let mut lanes = self.lanes().into_iter();
        lanes.any(|lane| self.wants_monitor(lane))
    }

    fn method(&self) -> &'static str {
        match (self.method_lack(), self.features.driver) {
            (None, _) => self.wanted.method.name,
            (Some(_), Driver::Ovn) => "SOURCE_IP_PORT",
            (Some(_), _) => "ROUND_ROBIN",
        }
    }

    fn pool_protocol(&self, port: &Port) -> &'static str {
        let wanted = self.wanted;
        match (port.protocol, wanted.proxy) {
            (Protocol::Tcp, Some(proxy)) => proxy,
            (Protocol::Tcp, None) if wanted.forwarded_for || wanted.certificate.is_some() => "HTTP",
            (protocol, _) => protocol.as_str(),
        }
    }

    /// Under the Local policy only a monitor keeps traffic from nodes with no pod. So what we
    /// build gets one unasked, while what we adopted stays as it is.
    fn wants_monitor(&self, lane: Lane<'_>) -> bool {
        let made_here =
            |tree: &Tree| self.is_owner() && self.scope.made_here(&tree.balancer) == Some(true);
        let ours = self.tree.is_none_or(made_here) || lane.pool.is_none_or(|p| p.monitor.is_some());
        // ovn probes from inside the subnet, which the source ranges would shut out.
        let shut_out = self.features.driver == Driver::Ovn && self.is_restricted();
        self.wanted.monitor.unwrap_or(self.scope.service.local && ours && !shut_out)
    }

    fn probe(&self, plan: &mut Plan, lane: Lane<'_>) -> Option<Probe> {
        let service = self.scope.service;
        if !self.wants_monitor(lane) {
            if service.local && self.wanted.monitor.is_none() {
                let message = "externalTrafficPolicy is Local but there is no health monitor, so traffic also goes to nodes with no pod; annotate the Service with loadbalancer.openstack.org/enable-health-monitor=true";
                plan.warn(reason::NO_MONITOR, message.into());
            }
            return None;
        }
        let (kind, http) = match lane.port.protocol {
            Protocol::Tcp => ("TCP", Feature::HttpMonitor),
            Protocol::Udp => ("UDP-CONNECT", Feature::HttpMonitorOnUdp),
            Protocol::Sctp => ("SCTP", Feature::HttpMonitor),
        };
        let port =
            service.health_check_node_port.filter(|_| service.local && self.features.has(http));
        if port.is_some() {
            return Some(Probe { kind: "HTTP", port });
        }
        if let Some(why) = self.features.lack(Feature::SctpMonitor).filter(|_| kind == "SCTP") {
            plan.warn(reason::NO_MONITOR, format!("SCTP ports get no health monitor: {why}"));
            return None;
        }
        Some(Probe { kind, port: None })
    }

    fn persistence(&self) -> Option<Value> {
        self.scope.service.affinity.then(|| json!({ "type": "SOURCE_IP" }))
    }

    fn new_pool(&self, lane: Lane<'_>) -> Value {
        let mut body = json!({
            "name": names::child("pool", lane.index, &self.scope.name),
            "protocol": self.pool_protocol(lane.port),
            "lb_algorithm": self.method(),
        });
        if let Some(persistence) = self.persistence() {
            body["session_persistence"] = persistence;
        }
        if lane.pool.is_some_and(|old| old.admin_state_up == Some(false)) {
            body["admin_state_up"] = false.into();
        }
        body
    }

    fn update_pool(&self, plan: &mut Plan, old: &Pool, balancer: &Ref) {
        let mut edits = Edits::of_child(old.provisioning_status, old.admin_state_up);
        if self.method_lack().is_none() {
            edits.compare("lb_algorithm", &old.lb_algorithm, self.method());
        }
        // A Service can ask only for SOURCE_IP, so any other kind was set by hand.
        match old.session_persistence.as_ref().map(|old| old.kind.as_str()) {
            kind @ (None | Some("SOURCE_IP")) => {
                let persistence = kind.map(|kind| json!({ "type": kind }));
                edits.compare("session_persistence", persistence, self.persistence());
            }
            Some(kind) if self.scope.service.affinity => {
                let (pool, kind) = (&old.id, printable(kind));
                let message = format!(
                    "sessionAffinity is ignored: pool {pool} was given {kind} persistence by hand"
                );
                plan.warn(reason::SETTING_IGNORED, message);
            }
            Some(_) => {}
        }
        if let Some(step) = edits.write(plan, (POOL, old.label()), Resource::Pool, &old.id) {
            step.on(balancer);
        }
    }

    /// Each managed field, with what `old` has for it.
    fn monitor_fields(&self, old: &Monitor, probe: Probe) -> Vec<(&'static str, Value, Value)> {
        let timing = self.wanted.timing;
        let mut fields = vec![
            ("delay", json!(old.delay), json!(timing.delay)),
            ("timeout", json!(old.timeout), json!(timing.timeout)),
            ("max_retries", json!(old.max_retries), json!(timing.max_retries)),
        ];
        if timing.max_retries_down != 0 {
            let down = json!(timing.max_retries_down);
            fields.push(("max_retries_down", json!(old.max_retries_down), down));
        }
        if probe.kind == "HTTP" {
            fields.extend([
                ("http_method", json!(old.http_method), json!("GET")),
                ("url_path", json!(old.url_path), json!("/healthz")),
                ("expected_codes", json!(old.expected_codes), json!("200")),
            ]);
        }
        fields
    }

    fn new_monitor(&self, lane: Lane<'_>, probe: Probe) -> Value {
        let name = names::child("monitor", lane.index, &self.scope.name);
        let mut body = json!({ "name": name, "type": probe.kind });
        for (field, _, value) in self.monitor_fields(&Monitor::default(), probe) {
            body[field] = value;
        }
        body
    }

    fn update_monitor(&self, plan: &mut Plan, old: &Monitor, probe: Probe, balancer: &Ref) {
        let mut edits = Edits::of_child(old.provisioning_status, old.admin_state_up);
        for (field, old, new) in self.monitor_fields(old, probe) {
            edits.compare(field, old, new);
        }
        let label = (MONITOR, old.name.clone());
        if let Some(step) = edits.write(plan, label, Resource::HealthMonitor, &old.id) {
            step.on(balancer);
        }
    }
}
