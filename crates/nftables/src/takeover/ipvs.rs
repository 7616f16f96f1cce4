//! Takes a node over from kube-proxy's IPVS mode.
//!
//! Our DNAT comes before IPVS, so from our first write on IPVS has only the connections that it had.
//! It cannot be left to drain: when it forgets a connection it deletes the conntrack entry with the
//! same tuple (`ip_vs_conn_drop_conntrack`), even if that is a later flow of ours from the same port.
//! So the steps are:
//!
//! 1. [`Ipvs::guard`] notes the addresses on `kube-ipvs0` in our tables, and kube-proxy's iptables
//!    rules go as in the other modes.
//! 2. The connections [move](connections) to conntrack, one virtual server at a time.
//! 3. kube-proxy's virtual servers go, and then its ipsets, which tell which those are.
//! 4. Each address gets a [local route](addresses), and the device goes.
//! 5. Each route goes once no socket uses its address.
//!
//! The device is there until the fourth step ends, and each step finds what is left for it in the
//! kernel. So a start after a kill begins again with the first.

mod addresses;
mod connections;
mod hold;
mod ipsets;
mod servers;

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use kubelane_model::{
    Action, Family, Frontend, Scheduler,
    plan::{Change, DryRun},
};
use parking_lot::Mutex;
use tracing::{debug, info, warn};

pub use self::addresses::{device, node_source};
use self::{
    addresses::{DEVICE, LocalAddresses},
    hold::Hold,
    servers::{RealServer, Servers, VirtualServer},
};
use super::{Error, cannot};
use crate::Owners;

pub struct Ipvs {
    families: Vec<Family>,
    excluded: Vec<IpNet>,
    scheduler: Scheduler,
    /// False once we have seen that no address has a route of ours.
    may_have_routes: bool,
}

impl Ipvs {
    /// Virtual servers in the `excluded` ranges stay. `scheduler` is our default one.
    pub fn new(families: &[Family], excluded: &[IpNet], scheduler: Scheduler) -> Self {
        Self {
            families: families.into(),
            excluded: excluded.into(),
            scheduler,
            may_have_routes: true,
        }
    }

    /// Whether any address is local by the device or by our routes, or that cannot be read.
    pub fn has_addresses(families: &[Family]) -> bool {
        let is_routed =
            |&family| LocalAddresses::read(family, None).map(|it| !it.routed.is_empty());
        !matches!(device(), Ok(None)) || families.iter().any(|it| is_routed(it).unwrap_or(true))
    }

    /// Call it before kube-proxy's rules go: those keep the Services' addresses from leading to the
    /// node's own ports.
    pub fn guard(&self) -> Result<(), Error> {
        let Some(device) = device()? else { return Ok(()) };
        self.families.iter().try_for_each(|&family| {
            let local = LocalAddresses::read(family, Some(device))?;
            addresses::guard(family, &local.local_for_ipvs())
        })
    }

    /// Call it once kube-proxy's rules are gone, and then now and again, until the last address is.
    /// It holds `is_stopping` while connections are on their way. Returns whether IPVS was there.
    pub fn take_over(&mut self, is_stopping: &Mutex<bool>) -> Result<bool, Error> {
        let device = device()?;
        if let Some(device) = device {
            self.may_have_routes = true;
            self.remove(device, is_stopping)?;
        }
        if self.may_have_routes {
            self.may_have_routes = self.release_addresses()?;
        }
        Ok(device.is_some())
    }

    /// Adds what [`Self::take_over`] would do now.
    pub fn plan(&self, owners: &Owners, plan: &mut DryRun) -> Result<(), Error> {
        let Some(device) = device()? else { return Ok(()) };
        let found = self.find(device)?;
        plan.warn(self.warnings(&found));
        for (VirtualServer { at, .. }, reals) in &found.servers {
            let (count, stays) = (servers::connections(reals), self.is_excluded(at.ip));
            let owner = owners.of(*at).or_else(|| owners.of(as_node_port(*at)));
            let action = if stays { Action::Update } else { Action::Delete };
            let change = Change::new(action, "virtual server", at).of(owner);
            let change = change.detail(format!("connections that move to conntrack: {count}"));
            plan.changes.extend((count > 0 || !stays).then_some(change));
        }
        plan.changes.extend(found.ipsets.iter().map(|it| Change::new(Action::Delete, "ipset", it)));
        let bound =
            BTreeSet::from_iter(found.local.iter().flat_map(LocalAddresses::local_for_ipvs));
        let change = Change::new(Action::Delete, "device", DEVICE);
        plan.changes.push(change.detail(format!("addresses: {}", bound.len())));
        let mut in_use = addresses::of_sockets()?;
        in_use.extend(found.staying);
        plan.changes.extend(bound.intersection(&in_use).map(|ip| {
            Change::new(Action::Create, "local route", ip)
                .detail("while this node uses the address")
        }));
        Ok(())
    }

    /// Removes what a takeover may have left outside our tables.
    pub fn clean_up(families: &[Family]) -> Result<(), Error> {
        families.iter().try_for_each(|&family| {
            Hold::remove(family)?;
            addresses::remove_routes(&LocalAddresses::read(family, None)?.routed)
        })
    }

    fn remove(&self, device: u32, is_stopping: &Mutex<bool>) -> Result<(), Error> {
        let found = self.find(device)?;
        for warning in self.warnings(&found) {
            warn!("{warning}");
        }
        if let Some(mut ipvs) = Servers::open()? {
            for &family in &self.families {
                let servers = found.servers.iter().filter(|(it, _)| it.at.family() == family);
                let counts = servers.map(|(it, reals)| (it.at, servers::connections(reals)));
                connections::move_all(&mut ipvs, family, counts.collect(), is_stopping)?;
            }
            let servers = found.servers.iter().map(|(server, _)| server.at);
            servers.filter(|at| !self.is_excluded(at.ip)).try_for_each(|at| ipvs.delete(at))?;
            debug!("deleted kube-proxy's virtual servers");
        }
        for name in ipsets::destroy(&found.ipsets)? {
            warn!(name, "an ipset of kube-proxy's stays, since another program's rule uses it");
        }
        debug!("deleted kube-proxy's ipsets");
        found.local.iter().try_for_each(LocalAddresses::add_routes)?;
        debug!("gave the addresses of {DEVICE} local routes");
        addresses::delete_device(device)?;
        info!(servers = found.servers.len(), "removed {DEVICE}, and what else IPVS mode had");
        Ok(())
    }

    /// Returns whether any is left.
    fn release_addresses(&self) -> Result<bool, Error> {
        let read = |&family| LocalAddresses::read(family, None);
        let all = self.families.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        let mut in_use = BTreeSet::new();
        if all.iter().any(|local| !local.routed.is_empty()) {
            in_use = addresses::of_sockets()?;
            let servers = Servers::open()?.map(|mut ipvs| ipvs.list()).transpose()?;
            in_use.extend(servers.iter().flatten().map(|server| server.at.ip));
        }
        let mut is_any_left = false;
        for local in all {
            let kept = &local.local_for_ipvs() & &in_use;
            let released = &local.routed - &kept;
            addresses::remove_routes(&released)?;
            addresses::guard(local.family, &kept)?;
            if !released.is_empty() {
                let (family, released) = (local.family, released.len());
                info!(%family, released, in_use = ?kept, "released addresses that IPVS had made local");
            }
            is_any_left |= !kept.is_empty();
        }
        Ok(is_any_left)
    }

    fn find(&self, device: u32) -> Result<Found, Error> {
        let mut found = Found::default();
        let mut ipvs = Servers::open()?;
        let all = ipvs.as_mut().map(Servers::list).transpose()?.unwrap_or_default();
        for &family in &self.families {
            let local = LocalAddresses::read(family, Some(device))?;
            let (names, listed) = ipsets::read(family)?;
            for server in all.iter().filter(|server| server.at.family() == family) {
                let is_theirs = self.is_kube_proxys(server.at, &listed, &local);
                if let Some(ipvs) = ipvs.as_mut().filter(|_| is_theirs) {
                    found.servers.push((server.clone(), ipvs.real_servers(server.at)?));
                }
                if !is_theirs || self.is_excluded(server.at.ip) {
                    found.staying.push(server.at.ip);
                }
            }
            found.ipsets.extend(names);
            found.local.push(local);
        }
        Ok(found)
    }

    /// A server has no owner's mark. But kube-proxy has `listed` its own in ipsets, at the end of
    /// each sync, and has the device to itself.
    fn is_kube_proxys(
        &self,
        at: Frontend,
        listed: &BTreeSet<Frontend>,
        local: &LocalAddresses,
    ) -> bool {
        listed.contains(&at)
            || listed.contains(&as_node_port(at)) && local.is_the_nodes(at.ip)
            || local.on_device.contains(&at.ip) && !self.is_excluded(at.ip)
    }

    fn is_excluded(&self, ip: IpAddr) -> bool {
        self.excluded.iter().any(|range| range.contains(&ip))
    }

    /// What the node does otherwise afterwards.
    fn warnings(&self, found: &Found) -> Vec<String> {
        let mut warnings = Vec::new();
        let servers = || found.servers.iter().map(|(server, _)| server);
        if let Some(server) = servers().next().filter(|_| self.scheduler == Scheduler::Random) {
            warnings.push(format!(
                "IPVS's scheduler {} gives way to a random choice of backends, unless the mode is \
                 ipvs and ipvs.scheduler is rr, wrr, sh or mh",
                server.scheduler
            ));
        }
        if let Some(server) = servers().find(|server| self.is_excluded(server.at.ip)) {
            warnings.push(format!(
                "kube-proxy's virtual servers within ipvs.excludeCIDRs stay, such as {}; they get \
                 no connection until their Service is deleted, so remove them with ipvsadm",
                server.at
            ));
        }
        if let Some(ip) = found.local.iter().find_map(LocalAddresses::answered_by_arp) {
            warnings.push(format!(
                "without strictARP this node answers ARP for Service addresses on its own network, \
                 such as {ip}, and after IPVS it does not; they need MetalLB, kube-vip or a route"
            ));
        }
        for ip in found.local.iter().filter_map(LocalAddresses::unrouted) {
            warnings.push(format!(
                "this node has no route to the network of Service addresses such as {ip}, and \
                 after IPVS it cannot call them without one; add a default route, or one for that \
                 network"
            ));
        }
        warnings
    }
}

/// What IPVS mode has on the node.
#[derive(Default)]
struct Found {
    servers: Vec<(VirtualServer, Vec<RealServer>)>,
    /// The addresses of the servers that are excluded, or another program's.
    staying: Vec<IpAddr>,
    ipsets: Vec<String>,
    local: Vec<LocalAddresses>,
}

fn as_node_port(server: Frontend) -> Frontend {
    Frontend::node_port(server.family(), server.protocol, server.port)
}

#[cfg(test)]
mod tests {
    use kubelane_model::Protocol;

    use super::*;

    #[test]
    fn a_server_is_kube_proxys_if_its_ipsets_or_its_device_say_so() {
        let at =
            |ip: &str, port| Frontend { ip: ip.parse().unwrap(), protocol: Protocol::Tcp, port };
        let ipvs = Ipvs::new(&[], &["198.18.0.0/24".parse().unwrap()], Scheduler::Random);
        let listed = [at("0.0.0.0", 30080), at("192.0.2.11", 80), at("198.18.0.1", 80)].into();
        let local = LocalAddresses {
            family: Family::V4,
            on_device: ["10.96.0.1", "198.18.0.1"].map(|ip| ip.parse().unwrap()).into(),
            routed: BTreeSet::new(),
            others: vec!["192.0.2.11/32".parse().unwrap()],
        };
        for (ip, port, is_theirs) in [
            ("192.0.2.11", 30080, true),
            ("192.0.2.11", 80, true),
            ("192.0.2.11", 6443, false),
            ("192.0.2.99", 30080, false),
            ("10.96.0.1", 443, true),
            ("198.18.0.1", 80, true),
            ("198.18.0.1", 81, false),
        ] {
            assert_eq!(
                ipvs.is_kube_proxys(at(ip, port), &listed, &local),
                is_theirs,
                "{ip}:{port}"
            );
        }
    }
}
