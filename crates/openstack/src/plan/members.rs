//! The nodes in each pool.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use kubelane_controller::{AddressKind, Node, Port};
use kubelane_model::{Family, Protocol, at_most};
use serde_json::{Value, json};

use super::{
    Plan,
    planner::{Planner, ServedPort},
};
use crate::{
    cloud::drop_nulls,
    features::Driver,
    names, reason,
    resources::{Member, Pool, Status},
    step::{MemberWrite, Ref, Write},
    wanted::node_address,
};

/// Members are known by address and port. The value is the name for a new one.
type Targets = BTreeMap<SocketAddr, String>;

impl Planner<'_> {
    /// `pool` is the one to fill, and `old` is the same pool as observed, unless it is new.
    pub fn ensure_members(
        &self,
        plan: &mut Plan,
        served: ServedPort<'_>,
        monitor_port: Option<u16>,
        old: Option<&Pool>,
        pool: &Ref,
    ) {
        let targets = self.targets(plan, served, old);
        let present = old.map(sockets).unwrap_or_default();
        let joining: Vec<_> = targets.iter().filter(|(at, _)| !present.contains_key(at)).collect();
        let (mut drifted, leaving): (Vec<_>, Vec<_>) =
            present.iter().partition(|(at, _)| targets.contains_key(at));

        // In serial mode upstream gives members no monitor port. They are adopted as they are.
        let serial = self.ctx.settings.provider_requires_serial_api_calls;
        let is_http = old.and_then(|old| old.monitor.as_ref()).is_some_and(|m| m.kind == "HTTP");
        let lacks_port = |member: &Member| {
            serial && is_http && monitor_port.is_some() && member.monitor_port.is_none()
        };
        if present.values().any(|member| lacks_port(member)) {
            let message = "some members have no monitor port, so /healthz is asked of the Service's own port; turn the health monitor off and on again to fix them";
            plan.warn(reason::NO_MONITOR, message);
        }
        let has_failed = |member: &Member| member.provisioning_status == Status::Error;
        drifted
            .retain(|(_, m)| (m.monitor_port != monitor_port && !lacks_port(m)) || has_failed(m));
        if let Some((at, _)) = drifted.iter().find(|(_, member)| has_failed(member)) {
            plan.warn_of_failed_child("member", at);
        }

        // A node that was drained by hand stays so in a new pool, and on a new node port.
        let members = served.pool.into_iter().chain(old).flat_map(|pool| &pool.members);
        let disabled = members.filter(|member| member.admin_state_up == Some(false));
        let drained: BTreeSet<_> = disabled.filter_map(|member| member.address).collect();
        let body = |(at, name): (&SocketAddr, &String)| {
            let old = present.get(at).copied();
            let mut body = self.member(*at, name, monitor_port, old);
            if old.is_none() && drained.contains(&at.ip()) {
                body["admin_state_up"] = false.into();
            }
            body
        };
        let name = old.map_or_else(|| self.child_name("pool", served), |old| old.label().into());
        let mut push = |write, detail: String| {
            plan.push(&name, Write::Members { pool: pool.clone(), write }).detail(detail);
        };
        if serial {
            for (at, name) in joining {
                push(MemberWrite::Add(body((at, name))), format!("add {at}"));
            }
            for (at, member) in drifted {
                let enabled = member.admin_state_up.unwrap_or(true);
                let body = json!({ "monitor_port": monitor_port, "admin_state_up": enabled });
                push(MemberWrite::Update { id: member.id.clone(), body }, format!("update {at}"));
            }
            for (at, member) in leaving {
                push(MemberWrite::Remove { id: member.id.clone() }, format!("remove {at}"));
            }
            return;
        }
        let details =
            [summary("add", &joining), summary("update", &drifted), summary("remove", &leaving)];
        let details: Vec<_> = details.into_iter().flatten().collect();
        if !details.is_empty() {
            push(MemberWrite::SetAll(targets.iter().map(body).collect()), details.join("; "));
        }
    }

    /// An amphora proxies TCP, so clients of both families reach members of the Service's first.
    /// UDP, SCTP and all of ovn are forwarded, and need members in each family.
    pub fn member_families(&self, port: &Port) -> Vec<Family> {
        let forwarded = port.protocol != Protocol::Tcp || self.features.driver == Driver::Ovn;
        let second = self.wanted.second_family.filter(|family| self.vips.get(*family).is_some());
        [self.wanted.family].into_iter().chain(second.filter(|_| forwarded)).collect()
    }

    /// In serial mode upstream takes the node's first InternalIP, of whatever family.
    pub fn member_address(&self, node: &Node, family: Family) -> Option<IpAddr> {
        let single = self.vips.all.len() == 1;
        if !(self.ctx.settings.provider_requires_serial_api_calls && single) {
            return node_address(node, family);
        }
        let internal = node.addresses.iter().find(|(kind, _)| *kind == AddressKind::Internal);
        internal.or(node.addresses.first()).map(|(_, address)| *address)
    }

    /// The subnet from which members of this family are reached, if a setting or the VIP tells.
    pub fn member_subnet(&self, family: Family) -> Option<&String> {
        let named = self.observed.member_subnet(self.wanted)?;
        match self.observed.subnets.get(named) {
            Some(subnet) if !subnet.has_family(family) => {
                self.vips.get(family).map(|vip| &vip.subnet)
            }
            _ => Some(named),
        }
    }

    fn targets(&self, plan: &mut Plan, served: ServedPort<'_>, old: Option<&Pool>) -> Targets {
        let Some(node_port) = served.port.node_port else {
            let message =
                format!("port {} has no nodePort, so its pool is empty", served.port.port);
            plan.warn(reason::NO_MEMBERS, message);
            return Targets::new();
        };
        let mut targets = Targets::new();
        for family in self.member_families(served.port) {
            for node in &self.wanted.nodes {
                let Some(address) = self.member_address(node, family) else { continue };
                let name = match self.ctx.settings.provider_requires_serial_api_calls {
                    true => format!("member_{}_{address}_{node_port}", node.name),
                    false => node.name.clone(),
                };
                targets.entry((address, node_port).into()).or_insert(names::truncate(name));
            }
        }
        if targets.is_empty() {
            // Losing every node at once is more likely a bad selector or label than the truth.
            let family = self.wanted.family.as_str();
            let message =
                format!("no eligible node has an {family} address; the members stay as they are");
            plan.warn(reason::NO_MEMBERS, message);
            let members = served.pool.or(old).map(sockets).unwrap_or_default();
            let kept = |(at, member): (SocketAddr, &Member)| {
                ((at.ip(), node_port).into(), member.name.clone())
            };
            targets.extend(members.into_iter().map(kept));
        }
        targets
    }

    /// A batch update resets what it leaves out, so what was set by hand is carried over.
    fn member(&self, at: SocketAddr, name: &str, port: Option<u16>, old: Option<&Member>) -> Value {
        let subnet = match old {
            Some(old) => old.subnet_id.as_ref(),
            None if self.ctx.settings.provider_requires_serial_api_calls => None,
            None => self.member_subnet(Family::of(at.ip())),
        };
        let mut body = json!({
            "name": name,
            "address": at.ip(),
            "protocol_port": at.port(),
            "subnet_id": subnet,
            "monitor_port": port,
            "weight": old.and_then(|old| old.weight),
            "backup": old.filter(|old| old.backup).map(|_| true),
            "monitor_address": old.and_then(|old| old.monitor_address.as_ref()),
            "admin_state_up": old.map(|old| old.admin_state_up.unwrap_or(true)),
        });
        drop_nulls(&mut body);
        body
    }
}

fn sockets(pool: &Pool) -> BTreeMap<SocketAddr, &Member> {
    pool.members.iter().filter_map(|m| Some(((m.address?, m.protocol_port).into(), m))).collect()
}

fn summary<T>(verb: &str, members: &[(&SocketAddr, T)]) -> Option<String> {
    let sockets: Vec<_> = members.iter().map(|(at, _)| at.to_string()).collect();
    (!sockets.is_empty()).then(|| format!("{verb} {}", at_most(SHOWN, &sockets)))
}

const SHOWN: usize = 5;
