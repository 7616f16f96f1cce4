//! The security group that lets the balancer reach the node ports.

use std::collections::BTreeSet;

use ipnet::IpNet;
use kubelane_controller::Node;
use kubelane_model::{Family, Protocol, parse_cidr};
use serde_json::json;

use super::{GROUP, PORT, Plan, RULE, ensure::Planner, ranges::everyone, reason};
use crate::{
    failure::{Failure, refuse},
    features::Driver,
    names,
    resources::{Group, Port, Rule},
    session::Resource,
    step::{Body, Ref, Write},
    wanted::server_id,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    protocol: Protocol,
    port: u16,
    from: IpNet,
}

impl Planner<'_> {
    /// Adds what is missing. It comes before the balancer, so that a port works once it listens.
    pub fn open_group(&self, plan: &mut Plan) -> Result<(), Failure> {
        let scope = self.scope;
        if !scope.settings.manage_security_groups {
            return Ok(());
        }
        let (name, old) = (names::group(scope.service), self.observed.groups.groups.first());
        let group = old.map(|old| Ref::from(&old.id)).unwrap_or_else(|| {
            let description = names::group_description(&scope.cluster.name, &scope.service.name);
            let body = Body::new(json!({ "name": name, "description": description }));
            let step = plan.push(GROUP, &name, Write::Create(Resource::SecurityGroup, body)).index;
            plan.push(RULE, &name, Write::EmptyGroup(step)).detail("Neutron's default rules");
            Ref::id_of(step)
        });
        let rules = old.iter().flat_map(|old| &old.security_group_rules);
        let present: BTreeSet<_> = rules.filter_map(opening).collect();
        for missing in self.openings(self.is_monitored())?.difference(&present) {
            let Opening { protocol, port, from } = missing;
            let body = Body::new(json!({
                "direction": "ingress",
                "ethertype": Family::of(from.addr()).as_str(),
                "protocol": protocol.as_str().to_lowercase(),
                "port_range_min": port,
                "port_range_max": port,
                "remote_ip_prefix": from.to_string(),
            }));
            let write =
                Write::Create(Resource::SecurityGroupRule, body.link("security_group_id", &group));
            plan.push(RULE, &name, write).detail(format!("{protocol} port {port} from {from}"));
        }
        self.put_on_nodes(plan, &group);
        Ok(())
    }

    /// The part of the work on an existing group that members and narrowed access need.
    pub fn follow_group(&self, plan: &mut Plan) {
        let groups = &self.observed.groups.groups;
        let Some(group) = groups.first().filter(|_| self.scope.settings.manage_security_groups)
        else {
            return;
        };
        // Under ovn the rules are the source ranges. Elsewhere they do not depend on them.
        let ovn = self.features.driver == Driver::Ovn;
        let opened = (!ovn || self.can_narrow()) && self.open_group(plan).is_ok();
        if !opened {
            self.put_on_nodes(plan, &(&group.id).into());
        } else if ovn {
            self.close_rules(plan, group);
        }
        self.take_off_departed(plan, group);
    }

    fn put_on_nodes(&self, plan: &mut Plan, group: &Ref) {
        let (name, old) = (names::group(self.scope.service), self.observed.groups.groups.first());
        let mut done = BTreeSet::new();
        for node in &self.wanted.nodes {
            let ports = self.ports_of(node);
            if ports.is_empty() {
                let message = format!(
                    "node {} gets no security group: no port of the server in its providerID has its address",
                    node.name
                );
                plan.warn(reason::SETTING_IGNORED, message);
            }
            for port in ports.into_iter().filter(|port| is_guarded(port) && done.insert(&port.id)) {
                if old.is_none_or(|old| !port.security_groups.contains(&old.id)) {
                    let write =
                        Write::SetGroup { port: port.clone(), group: group.clone(), present: true };
                    plan.push(PORT, &port.id, write)
                        .detail(format!("add {name} for node {}", node.name));
                }
            }
        }
    }

    /// Removes what is no longer needed.
    pub fn close_group(&self, plan: &mut Plan) {
        let observed = &self.observed.groups;
        let managed = self.scope.settings.manage_security_groups;
        let kept = observed.groups.first().filter(|_| managed);
        if let Some(group) = kept {
            self.close_rules(plan, group);
            self.take_off_departed(plan, group);
        }
        for group in observed.groups.iter().skip(kept.iter().count()) {
            remove(plan, group, &observed.ports);
        }
    }

    fn close_rules(&self, plan: &mut Plan, group: &Group) {
        // The health check port may stay open with no monitor.
        let Ok(mut openings) = self.openings(true) else { return };
        for rule in &group.security_group_rules {
            if !opening(rule).is_some_and(|opening| openings.remove(&opening)) {
                let write = Write::Delete(Resource::SecurityGroupRule, (&rule.id).into());
                plan.push(RULE, &group.name, write).detail(describe(rule));
            }
        }
    }

    /// Older releases put the group on every port of a node's server, and there it stays.
    fn take_off_departed(&self, plan: &mut Plan, group: &Group) {
        let nodes = &self.wanted.nodes;
        let servers: BTreeSet<_> = nodes.iter().filter_map(|node| server_id(node)).collect();
        let addresses: BTreeSet<_> =
            nodes.iter().flat_map(|node| &node.addresses).map(|(_, address)| *address).collect();
        let departed = self.observed.groups.ports.iter().filter(|port| {
            !servers.contains(port.device_id.as_str())
                && port.addresses().all(|(address, _)| !addresses.contains(&address))
        });
        departed.filter(|_| !addresses.is_empty()).for_each(|port| detach(plan, group, port));
    }

    /// Names a node on which the security group would not filter.
    pub fn unguarded_node(&self) -> Option<String> {
        let mut nodes = self.wanted.nodes.iter();
        let node = nodes.find(|node| !self.ports_of(node).into_iter().all(is_guarded))?;
        Some(format!("node {} has port security off, so source ranges cannot hold", node.name))
    }

    fn ports_of(&self, node: &Node) -> Vec<&Port> {
        let families = self.scope.service.ports.iter().flat_map(|port| self.member_families(port));
        let addresses: BTreeSet<_> =
            families.filter_map(|f| self.member_address(node, f)).collect();
        let server = server_id(node);
        let is_member = |port: &&Port| {
            server == Some(&port.device_id) && port.addresses().any(|(a, _)| addresses.contains(&a))
        };
        self.observed.groups.ports.iter().filter(is_member).collect()
    }

    fn openings(&self, health_check: bool) -> Result<BTreeSet<Opening>, Failure> {
        let service = self.scope.service;
        let health_check = service.health_check_node_port.filter(|_| health_check);
        let mut openings = BTreeSet::new();
        for port in &service.ports {
            for family in self.member_families(port) {
                let id =
                    self.member_subnet(family).or(self.site.vip(family).map(|vip| &vip.subnet));
                let Some(subnet) = id.and_then(|id| self.observed.subnets.get(id)?.range()) else {
                    refuse!(
                        "cannot read the members' {} subnet, which the security group must name",
                        family.as_str()
                    );
                };
                // ovn keeps the client's address, and amphorae use their own.
                let mut sources = match self.features.driver {
                    Driver::Ovn => self.source_ranges(),
                    _ => [subnet].into(),
                };
                sources.retain(|from| family.holds(from.addr()));
                let protocol = port.protocol;
                for port in port.node_port.into_iter() {
                    openings.extend(sources.iter().map(|&from| Opening { protocol, port, from }));
                }
                let probe = |port| Opening { protocol: Protocol::Tcp, port, from: subnet };
                openings.extend(health_check.map(probe));
            }
        }
        Ok(openings)
    }
}

pub fn remove(plan: &mut Plan, group: &Group, ports: &[Port]) {
    ports.iter().for_each(|port| detach(plan, group, port));
    plan.push(GROUP, &group.name, Write::Delete(Resource::SecurityGroup, (&group.id).into()));
}

/// The tag that old releases left goes first, since only the group leads to the port.
fn detach(plan: &mut Plan, group: &Group, port: &Port) {
    if !port.security_groups.contains(&group.id) {
        return;
    }
    if port.tags.contains(&group.id) {
        let write = Write::Untag { port: port.id.clone(), tag: group.id.clone() };
        plan.push(PORT, &port.id, write).detail(format!("remove the tag of {}", group.name));
    }
    let write = Write::SetGroup { port: port.clone(), group: (&group.id).into(), present: false };
    plan.push(PORT, &port.id, write).detail(format!("remove {}", group.name));
}

fn is_guarded(port: &Port) -> bool {
    port.port_security_enabled != Some(false)
}

/// None for a rule of a shape that we never write.
fn opening(rule: &Rule) -> Option<Opening> {
    let family = Family::ALL.into_iter().find(|family| family.as_str() == rule.ethertype)?;
    let text = rule.protocol.as_deref()?;
    let is_named =
        |p: &Protocol| p.as_str().eq_ignore_ascii_case(text) || text.parse() == Ok(*p as u8);
    let protocol = Protocol::ALL.into_iter().find(is_named)?;
    let port = rule.port_range_min.filter(|port| rule.port_range_max == Some(*port))?;
    let from = rule.remote_ip_prefix.as_deref().map_or(Some(everyone(family)), parse_cidr)?;
    let by_group = rule.remote_group_id.is_some() || rule.remote_address_group_id.is_some();
    (rule.direction == "ingress" && !by_group).then_some(Opening { protocol, port, from })
}

fn describe(rule: &Rule) -> String {
    match opening(rule) {
        Some(Opening { protocol, port, from }) => format!("{protocol} port {port} from {from}"),
        None => format!("{} {} rule {}", rule.ethertype, rule.direction, rule.id),
    }
}
