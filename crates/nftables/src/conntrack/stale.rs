//! Decides which UDP flows of one family must go, and when. No I/O.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use ipnet::IpNet;
use kubelane_model::{Backend, Frontend, Protocol, UdpChange};

use super::flow::{Flow, frontends_at};
use crate::Settings;

#[derive(Debug, Default)]
pub struct StaleFlows {
    /// Where each frontend's flows may stay. None for one that is gone and not yet swept.
    serving: HashMap<Frontend, Option<Arc<[Backend]>>>,
    /// The ports of the frontends that are ranges.
    ranges: HashMap<Frontend, Arc<[RangeInclusive<u16>]>>,
    /// Waiting for their rules.
    held: HashSet<Frontend>,
    due: HashSet<Frontend>,
    node_port_ranges: Vec<IpNet>,
    loopback_node_ports: bool,
}

impl StaleFlows {
    pub fn note(&mut self, change: &UdpChange) {
        self.serving.insert(change.frontend, change.serving.clone());
        match change.ranges.clone().filter(|_| change.serving.is_some()) {
            Some(ranges) => self.ranges.insert(change.frontend, ranges),
            None => self.ranges.remove(&change.frontend),
        };
        if change.leaves_stale_flows() {
            self.held.insert(change.frontend);
        }
    }

    /// Returns whether that made anything due.
    pub fn release(&mut self) -> bool {
        let held = std::mem::take(&mut self.held);
        self.due.extend(&held);
        !held.is_empty()
    }

    pub fn release_all(&mut self, settings: &Settings, removed: &[Frontend]) {
        self.node_port_ranges.clone_from(&settings.node_port_ranges);
        self.loopback_node_ports = settings.loopback_node_ports;
        self.serving.extend(removed.iter().map(|frontend| (*frontend, None)));
        self.held = HashSet::new();
        self.recheck();
    }

    pub fn recheck(&mut self) {
        self.due.extend(self.serving.keys());
    }

    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn take_due(&mut self) -> HashSet<Frontend> {
        std::mem::take(&mut self.due)
    }

    pub fn finish(&mut self, swept: HashSet<Frontend>, succeeded: bool) {
        if !succeeded {
            return self.due.extend(swept);
        }
        for frontend in swept {
            let waits = self.held.contains(&frontend) || self.due.contains(&frontend);
            if !waits && self.serving.get(&frontend) == Some(&None) {
                self.serving.remove(&frontend);
            }
        }
    }

    /// If the flow must go, the frontend that it was sent to. `local` holds the node's addresses,
    /// if a node port or a range is among those `swept`.
    pub fn stale_at(
        &self,
        flow: &Flow,
        swept: &HashSet<Frontend>,
        local: &HashSet<IpAddr>,
    ) -> Option<Frontend> {
        let Backend { ip, port } = flow.destination;
        let [address, node_port, range] = frontends_at(flow.destination, Protocol::Udp);
        let range = (!local.contains(&ip)).then_some(range);
        let claims = [Some(address), self.takes_node_ports(ip, local).then_some(node_port), range];
        let claims = || claims.into_iter().flatten();
        let frontend = claims().find(|claim| swept.contains(claim))?;
        if claims().any(|claim| self.held.contains(&claim)) {
            return None;
        }
        let covers = |claim: &Frontend| {
            self.ranges.get(claim).is_none_or(|all| all.iter().any(|it| it.contains(&port)))
        };
        // In the order of the rules.
        let mut serving =
            claims().filter(covers).filter_map(|it| Some((it, self.serving.get(&it)?.as_ref()?)));
        let (responder, keeps_port) = (flow.responder, flow.responder.port == port);
        let stale = match serving.next() {
            Some((claim, serving)) if claim.is_range() => {
                !keeps_port || serving.binary_search(&Backend { port: 0, ..responder }).is_err()
            }
            Some((_, serving)) => serving.binary_search(&responder).is_err(),
            // A flow whose port was changed has had another program's DNAT, not a range's.
            None => responder != flow.destination && (keeps_port || !frontend.is_range()),
        };
        stale.then_some(frontend)
    }

    fn takes_node_ports(&self, ip: IpAddr, local: &HashSet<IpAddr>) -> bool {
        if ip.is_loopback() {
            return self.loopback_node_ports;
        }
        local.contains(&ip) && self.node_port_ranges.iter().any(|range| range.contains(&ip))
    }
}

#[cfg(test)]
mod tests {
    use kubelane_model::Family;

    use super::*;

    const DNS: Frontend = Frontend { ip: host(10), protocol: Protocol::Udp, port: 53 };
    const NODE: IpAddr = host(20);

    const fn host(last: u8) -> IpAddr {
        IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, last))
    }

    fn at(last: u8) -> Backend {
        Backend { ip: host(last), port: 53 }
    }

    fn change(frontend: Frontend, serving: Option<&[Backend]>) -> UdpChange {
        UdpChange {
            frontend,
            serving: serving.map(Arc::from),
            ranges: None,
            removed: vec![],
            newly_active: true,
        }
    }

    fn flows() -> StaleFlows {
        let mut flows = StaleFlows::default();
        flows.release_all(&Settings::new(Family::V4), &[]);
        flows
    }

    fn stale(flows: &StaleFlows, swept: &HashSet<Frontend>, to: u8, from: u8) -> bool {
        let flow = Flow { destination: at(to), responder: at(from), is_answered: true };
        flows.stale_at(&flow, swept, &[NODE].into()).is_some()
    }

    #[test]
    fn flows_wait_for_the_rules_even_in_a_sweep_that_has_begun() {
        let mut flows = flows();
        flows.note(&change(DNS, Some(&[at(1)])));
        assert!(!flows.is_due() && flows.release());
        let swept = flows.take_due();
        assert_eq!([1, 2, 10].map(|from| stale(&flows, &swept, 10, from)), [false, true, true]);

        flows.note(&change(DNS, Some(&[at(2)])));
        assert!(!stale(&flows, &swept, 10, 1));
    }

    #[test]
    fn a_frontend_that_went_loses_only_translated_flows_and_is_then_forgotten() {
        let mut flows = flows();
        flows.note(&change(DNS, None));
        flows.release();
        let swept = flows.take_due();
        assert_eq!([1, 10].map(|from| stale(&flows, &swept, 10, from)), [true, false]);

        flows.finish(swept, false);
        let swept = flows.take_due();
        assert_eq!(swept, [DNS].into());
        flows.finish(swept, true);
        assert!(flows.serving.is_empty());
    }

    #[test]
    fn a_node_port_claims_only_the_nodes_addresses_that_no_frontend_has() {
        let mut flows = flows();
        flows.note(&change(Frontend::node_port(Family::V4, Protocol::Udp, 53), Some(&[at(1)])));
        flows.release();
        let swept = flows.take_due();
        assert_eq!([20, 99].map(|to| stale(&flows, &swept, to, 2)), [true, false]);

        flows.note(&change(Frontend { ip: NODE, ..DNS }, Some(&[at(2)])));
        flows.release();
        assert!(!stale(&flows, &swept, 20, 2));
    }
}
