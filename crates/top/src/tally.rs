//! Counts one Service's flows by backend, from one listing of conntrack to the next.

use std::collections::{BTreeMap, HashMap};

use kubelane_model::{Backend, Frontend, Protocol};
use kubelane_nftables::ServiceFlow;
use kubelane_proxy::traffic::{Port, PortBackend};

use crate::report::{BackendRow, PortRows, State};

#[derive(Default)]
pub struct Tally {
    ports: Vec<Port>,
    /// Each frontend's place in `ports`.
    places: HashMap<Frontend, usize>,
    /// By port.
    counts: Vec<BTreeMap<Backend, Counts>>,
    /// The ids of the last listing's flows, sorted: four bytes a flow. None before the first.
    known: Option<Vec<u32>>,
    listed: Vec<u32>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    /// They add up for as long as the expected shares stay, so that a small share can be judged.
    new: u64,
    open: u64,
}

impl Tally {
    /// Begins a listing, and returns the frontends that it is to be about.
    pub fn begin(&mut self, ports: &[Port]) -> Vec<Frontend> {
        if self.ports != ports {
            let places = ports.iter().enumerate().flat_map(|(place, port)| {
                let protocol = Protocol::from_name(&port.protocol);
                let frontend = move |&(ip, port)| Some(Frontend { ip, protocol: protocol?, port });
                port.frontends.iter().filter_map(frontend).map(move |frontend| (frontend, place))
            });
            let places = places.collect();
            let known = self.known.take().filter(|_| places == self.places);
            let counts = vec![BTreeMap::new(); ports.len()];
            *self = Self { ports: ports.into(), places, counts, known, listed: Vec::new() };
        }
        self.listed.clear();
        self.counts.iter_mut().flat_map(BTreeMap::values_mut).for_each(|it| it.open = 0);
        self.places.keys().copied().collect()
    }

    pub fn add(&mut self, ServiceFlow { frontend, flow, id, is_open }: ServiceFlow) {
        let (place, mut backend) = (self.places[&frontend], flow.responder);
        if frontend.is_range() {
            // Another Service may have a port within the range.
            let port = &self.ports[place];
            let is_within = port.ranges.iter().any(|it| it.contains(&flow.destination.port));
            if !is_within || backend.port != flow.destination.port {
                return;
            }
            backend.port = 0;
        }
        let counts = self.counts[place].entry(backend).or_default();
        counts.open += u64::from(is_open);
        counts.new +=
            u64::from(self.known.as_ref().is_some_and(|it| it.binary_search(&id).is_err()));
        self.listed.push(id);
    }

    /// Ends the listing. The rows have no pods yet.
    pub fn finish(&mut self) -> Vec<PortRows> {
        self.listed.sort_unstable();
        self.known = Some(std::mem::take(&mut self.listed));
        self.ports.iter().zip(&self.counts).map(|(port, counts)| rows(port, counts)).collect()
    }
}

fn rows(port: &Port, counts: &BTreeMap<Backend, Counts>) -> PortRows {
    let in_use = counts.iter().filter(|(_, counts)| counts.new + counts.open > 0);
    let mut backends: BTreeMap<_, _> = in_use.map(|(backend, _)| (*backend, None)).collect();
    let listed = port.backends.iter();
    backends.extend(listed.map(|it| (Backend { ip: it.address, port: it.port }, Some(it))));
    let all_new: u64 = counts.values().map(|counts| counts.new).sum();
    let row = |(backend, listed): (Backend, Option<&PortBackend>)| {
        let Counts { new, open } = counts.get(&backend).copied().unwrap_or_default();
        BackendRow {
            address: backend.ip,
            port: Some(backend.port).filter(|port| *port != 0),
            pod: None,
            state: match listed {
                None => State::Draining,
                Some(listed) if listed.ejected => State::Ejected,
                Some(_) => State::Serving,
            },
            expected_share: listed.map_or(0.0, |listed| listed.share),
            expected_local_share: listed.and_then(|listed| listed.local_share),
            real_share: (all_new > 0).then(|| new as f64 / all_new as f64),
            new,
            open,
        }
    };
    PortRows {
        port: Some(port.port).filter(|port| *port != 0),
        ranges: port.ranges.clone(),
        protocol: port.protocol.clone(),
        family: port.family.clone(),
        backends: backends.into_iter().map(row).collect(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use kubelane_nftables::Flow;

    use super::*;

    fn ip(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    fn port(pods: &[u8]) -> Port {
        let share = 1.0 / pods.len() as f64;
        let backend = |&pod| PortBackend {
            address: ip(pod),
            port: 80,
            share,
            local_share: None,
            ejected: false,
        };
        let (frontends, backends) = (vec![(ip(100), 80)], pods.iter().map(backend).collect());
        Port { port: 80, protocol: "TCP".into(), frontends, backends, ..Port::default() }
    }

    /// Takes the id and the pod of each flow, and gives each backend's state, new and open.
    fn list(tally: &mut Tally, pods: &[u8], flows: &[(u32, u8)]) -> Vec<(State, u64, u64)> {
        let frontend = tally.begin(&[port(pods)])[0];
        for &(id, pod) in flows {
            let [destination, responder] = [100, pod].map(|it| Backend { ip: ip(it), port: 80 });
            let flow = Flow { destination, responder, is_answered: true };
            tally.add(ServiceFlow { frontend, flow, id, is_open: true });
        }
        tally.finish()[0].backends.iter().map(|it| (it.state, it.new, it.open)).collect()
    }

    #[test]
    fn new_flows_add_up_until_the_shares_change() {
        use State::{Draining, Serving};
        let tally = &mut Tally::default();
        assert_eq!(list(tally, &[1, 2], &[(9, 1)]), [(Serving, 0, 1), (Serving, 0, 0)]);
        assert_eq!(list(tally, &[1, 2], &[(9, 1), (3, 2)]), [(Serving, 0, 1), (Serving, 1, 1)]);
        assert_eq!(list(tally, &[1, 2], &[(9, 1), (4, 2)]), [(Serving, 0, 1), (Serving, 2, 1)]);
        assert_eq!(
            list(tally, &[2], &[(9, 1), (4, 2), (5, 2)]),
            [(Draining, 0, 1), (Serving, 1, 2)]
        );
    }
}
