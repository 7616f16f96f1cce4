//! Lists the flows that some frontends have sent to backends.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use kubelane_model::{Family, Frontend, Protocol};
use kubelane_netlink::{Attributes, Error as NetlinkError};

use super::flow::{Filter, Flow, ID, INFO_TCP, PROTOCOL_INFO, frontends_at, local_addresses};
use crate::{
    Error,
    wire::{inside, read_number},
};

#[derive(Clone, Copy, Debug)]
pub struct ServiceFlow {
    /// For port ranges, any flow to the address that no other of the frontends has.
    pub frontend: Frontend,
    pub flow: Flow,
    /// The same in each listing.
    pub id: u32,
    /// For TCP, it is established and at most one side has closed it.
    pub is_open: bool,
}

/// Streams the flows to `each`, and holds none.
pub fn list_flows(frontends: &[Frontend], mut each: impl FnMut(ServiceFlow)) -> Result<(), Error> {
    let known: HashSet<_> = frontends.iter().copied().collect();
    let mut list = || -> Result<(), NetlinkError> {
        let local = local_addresses()?;
        for (family, filter @ Filter { protocol, .. }) in walks(frontends) {
            filter.walk(family, |flow, entry| {
                let [own, node_port, range] = frontends_at(flow.destination, protocol);
                let all = [Some(own), local.contains(&own.ip).then_some(node_port), Some(range)];
                let frontend = all.into_iter().flatten().find(|it| known.contains(it));
                if let Some((frontend, id)) = frontend.zip(read_number(entry, ID)) {
                    let is_open = protocol != Protocol::Tcp || is_established(entry);
                    each(ServiceFlow { frontend, flow, id, is_open });
                }
            })?;
        }
        Ok(())
    };
    list().map_err(Error::opening)
}

/// For each filter the kernel walks all of the node's flows, but that costs it far less than
/// sending them. So there is a narrow filter for each port, unless the ports are many.
fn walks(frontends: &[Frontend]) -> Vec<(Family, Filter)> {
    let group = |by_port: bool| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for it in frontends {
            groups
                .entry((it.family(), it.protocol, by_port.then_some(it.port)))
                .or_default()
                .push(it);
        }
        groups
    };
    let mut groups = group(!frontends.iter().any(Frontend::is_range));
    if groups.len() > MAX_WALKS {
        groups = group(false);
    }
    let walk = |((family, protocol, _), all): (_, Vec<&Frontend>)| {
        let Frontend { ip, port, .. } = *all[0];
        let port = Some(port).filter(|_| port != 0 && all.iter().all(|it| it.port == port));
        let ip = match ip {
            IpAddr::V4(v4) if !v4.is_unspecified() && all.iter().all(|it| it.ip == ip) => Some(v4),
            _ => None,
        };
        (family, Filter { ip, port, ..Filter::translated(protocol, None) })
    };
    groups.into_iter().map(walk).collect()
}

fn is_established(entry: &Attributes) -> bool {
    let state = inside(&inside(entry, PROTOCOL_INFO), INFO_TCP).get(TCP_STATE);
    state.is_some_and(|state| matches!(state.value, [ESTABLISHED..=CLOSE_WAIT]))
}

const MAX_WALKS: usize = 4;

// Numbers of linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_tcp.h.
const TCP_STATE: u16 = 1;
const ESTABLISHED: u8 = 3;
const CLOSE_WAIT: u8 = 5;

#[cfg(test)]
mod tests {
    use kubelane_model::parse_ip;

    use super::*;

    #[test]
    fn the_walks_are_few_and_as_narrow_as_the_frontends_allow() {
        let filters = |frontends: &[(&str, u16)]| {
            let frontend =
                |&(ip, port)| Frontend { ip: parse_ip(ip).unwrap(), protocol: Protocol::Tcp, port };
            let describe = |(_, Filter { ip, port, .. })| (ip.is_some(), port);
            Vec::from_iter(
                walks(&Vec::from_iter(frontends.iter().map(frontend))).into_iter().map(describe),
            )
        };
        let exposed = [("10.96.0.1", 80), ("192.0.2.1", 80), ("0.0.0.0", 30080)];
        assert_eq!(filters(&exposed), [(false, Some(80)), (false, Some(30080))]);
        assert_eq!(
            filters(&[("10.96.0.1", 80), ("fd00::1", 80)]),
            [(true, Some(80)), (false, Some(80))]
        );
        assert_eq!(filters(&[1, 2, 3, 4, 5].map(|port| ("10.96.0.1", port))), [(true, None)]);
        assert_eq!(filters(&[("10.96.0.1", 80), ("10.96.0.1", 0)]), [(true, None)]);
    }
}
