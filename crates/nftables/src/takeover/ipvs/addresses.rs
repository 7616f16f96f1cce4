//! The device `kube-ipvs0`, and the Services' addresses on it.
//!
//! A program on the node that called such an address got it as its own source too, and its socket
//! works only while the address is local. So a local route stands in for each address until no
//! socket has it. The route gives new sockets another source. Keeping the addresses themselves would
//! not, and deleting them one by one makes the kernel walk conntrack for each (`masq_inet_event`).

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use kubelane_model::Family;
use kubelane_netlink::{
    Bus, Errno, Error as NetlinkError, Message, Socket, Writer, allow,
    flags::{CREATE, DUMP},
};
use libc::{RT_SCOPE_HOST, RT_TABLE_LOCAL, RTA_DST, RTA_OIF, RTA_PREFSRC, RTN_LOCAL};

use super::cannot;
use crate::{
    apply::set_addresses,
    kernel::Kernel,
    takeover::Error,
    wire::{Fields, family_number, read_ip, set::Set},
};

/// Its index, if it is there.
pub fn device() -> Result<Option<u32>, Error> {
    let (mut request, mut index) = (Writer::new(), None);
    request.message(libc::RTM_GETLINK, 0, &link_header(0), |link| {
        link.string(libc::IFLA_IFNAME, DEVICE);
    });
    let note =
        |link: Message| index = link.payload[4..].first_chunk().copied().map(u32::from_ne_bytes);
    let asked = Socket::open(Bus::Route).and_then(|mut socket| socket.query(&request, note));
    allow(Errno::NODEV, asked).map_err(cannot("look for kube-ipvs0"))?;
    Ok(index)
}

pub fn delete_device(index: u32) -> Result<(), Error> {
    let mut request = Writer::new();
    request.message(libc::RTM_DELLINK, 0, &link_header(index), |_| {});
    let asked = Socket::open(Bus::Route).and_then(|mut socket| socket.execute(&request));
    allow(Errno::NODEV, asked).map(drop).map_err(cannot("delete kube-ipvs0"))
}

/// The source that the node takes by its default route. It asks for the route to an address that is
/// kept for documentation, and sends nothing there.
pub fn node_source(family: Family) -> Option<IpAddr> {
    let far: IpAddr = match family {
        Family::V4 => Ipv4Addr::new(203, 0, 113, 254).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into(),
    };
    look_up_route(&mut Socket::open(Bus::Route).ok()?, far).ok()?
}

/// Returns the route's source. The kernel refuses if it has no route, or one that drops.
fn look_up_route(socket: &mut Socket, to: IpAddr) -> Result<Option<IpAddr>, NetlinkError> {
    let (mut request, mut source) = (Writer::new(), None);
    let mut header = [0; ROUTE_HEADER];
    header[..2].copy_from_slice(&[family_number(Family::of(to)), IpNet::from(to).prefix_len()]);
    request.message(libc::RTM_GETROUTE, 0, &header, |route| write_ip(route, RTA_DST, to));
    socket.query(&request, |route| source = read_route_ip(&route, RTA_PREFSRC))?;
    Ok(source)
}

/// What is local in one family, and why.
pub struct LocalAddresses {
    pub family: Family,
    pub on_device: BTreeSet<IpAddr>,
    /// Those that have a route of ours.
    pub routed: BTreeSet<IpAddr>,
    pub others: Vec<IpNet>,
}

impl LocalAddresses {
    pub fn read(family: Family, device: Option<u32>) -> Result<Self, Error> {
        let (on_device, routed, others) = Default::default();
        let mut local = Self { family, on_device, routed, others };
        let mut request = Writer::new();
        let header = [family_number(family), 0, 0, 0, RT_TABLE_LOCAL, 0, 0, RTN_LOCAL, 0, 0, 0, 0];
        request.message(libc::RTM_GETROUTE, DUMP, &header, |_| {});
        let mut note = |route: Message| {
            let [_, length, _, _, _, protocol, ..] = *route.payload else { return None };
            let ip = read_route_ip(&route, RTA_DST)?;
            let link = route.attributes(ROUTE_HEADER).get(RTA_OIF).and_then(|it| it.ne32());
            match protocol {
                PROTOCOL => _ = local.routed.insert(ip),
                _ if device.is_some() && link == device => _ = local.on_device.insert(ip),
                _ => local.others.push(IpNet::new(ip, length).ok()?),
            }
            Some(())
        };
        let listed = Socket::open(Bus::Route).and_then(|mut socket| {
            socket.filter_dumps()?;
            // A namespace with no address has no such table.
            allow(Errno::NOENT, socket.dump(&request, |route| _ = note(route)).map(drop))
        });
        listed.map_err(cannot("list the node's own addresses"))?;
        Ok(local)
    }

    pub fn is_the_nodes(&self, ip: IpAddr) -> bool {
        self.others.iter().any(|range| range.contains(&ip))
    }

    /// Those that are local by the device or by our routes, and for no other reason.
    pub fn local_for_ipvs(&self) -> BTreeSet<IpAddr> {
        self.on_device.union(&self.routed).copied().filter(|ip| !self.is_the_nodes(*ip)).collect()
    }

    pub fn add_routes(&self) -> Result<(), Error> {
        let source = node_source(self.family).filter(|ip| self.is_the_nodes(*ip));
        let missing = &self.local_for_ipvs() - &self.routed;
        change_routes(libc::RTM_NEWROUTE, CREATE, &missing, source, Errno::EXIST)
            .map_err(cannot("keep the addresses of kube-ipvs0 local"))
    }

    /// A Service's address whose network has no route, so that the node can call it only while it
    /// is local.
    ///
    /// A lookup of the address itself finds the local route, and a dump takes long on a node with a
    /// full BGP table. So this looks up the nearest address that is not local: a route that covers
    /// more than Services' addresses covers that one too.
    pub fn unrouted(&self) -> Option<IpAddr> {
        let local = self.local_for_ipvs();
        let is_link_local =
            |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let services = local.iter().filter(|ip| !is_link_local(ip)).map(|ip| IpNet::from(*ip));
        let mut socket = Socket::open(Bus::Route).ok()?;
        IpNet::aggregate(&services.collect()).into_iter().find_map(|block| {
            let around = block.supernet()?.subnets(block.max_prefix_len()).ok()?;
            let nearest = around.map(|host| host.addr()).find(|ip| !local.contains(ip))?;
            let found = look_up_route(&mut socket, nearest);
            matches!(found, Err(NetlinkError::Refused { .. })).then(|| block.addr())
        })
    }

    /// An address on the device that neighbours ask for by ARP, if the node answers for it.
    pub fn answered_by_arp(&self) -> Option<IpAddr> {
        let ignores = fs::read_to_string("/proc/sys/net/ipv4/conf/all/arp_ignore").ok()?;
        let links = if_addrs::get_if_addrs().ok()?.into_iter().filter(|it| it.name != DEVICE);
        let networks = Vec::from_iter(links.filter_map(|link| match link.addr {
            if_addrs::IfAddr::V4(v4) => IpNet::new(v4.ip.into(), v4.prefixlen).ok(),
            if_addrs::IfAddr::V6(_) => None,
        }));
        let is_near = |ip: &IpAddr| networks.iter().any(|network| network.contains(ip));
        self.local_for_ipvs().into_iter().find(is_near).filter(|_| ignores.trim() == "0")
    }
}

pub fn remove_routes(addresses: &BTreeSet<IpAddr>) -> Result<(), Error> {
    change_routes(libc::RTM_DELROUTE, 0, addresses, None, Errno::SRCH)
        .map_err(cannot("release the addresses of kube-ipvs0"))
}

/// Leaves just these in [`Set::IpvsAddresses`]. A table that is lost gets them at the next call.
pub fn guard(family: Family, addresses: &BTreeSet<IpAddr>) -> Result<(), Error> {
    Kernel::open()
        .and_then(|mut kernel| set_addresses(&mut kernel, family, Set::IpvsAddresses, addresses))
        .map_err(cannot("note the addresses of kube-ipvs0"))
}

/// The local addresses of the node's TCP, UDP and SCTP sockets.
pub fn of_sockets() -> Result<BTreeSet<IpAddr>, Error> {
    let mut addresses = BTreeSet::new();
    for name in ["tcp", "tcp6", "udp", "udp6", "sctp/assocs"] {
        let path = format!("/proc/thread-self/net/{name}");
        let mut read = || {
            for line in BufReader::new(File::open(&path)?).lines() {
                match name {
                    "sctp/assocs" => addresses.extend(of_association(&line?)),
                    _ => addresses.extend(of_socket(&line?)),
                }
            }
            io::Result::Ok(())
        };
        match read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            outcome => {
                outcome.map_err(|source| Error::Io { action: format!("read {path}"), source })?
            }
        }
    }
    Ok(addresses)
}

/// The second word is the address, as 32-bit numbers in the host's order, and the port.
fn of_socket(line: &str) -> Option<IpAddr> {
    let (address, _) = line.split_ascii_whitespace().nth(1)?.split_once(':')?;
    let word = |at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let words: Option<Vec<_>> = (0..address.len()).step_by(8).map(word).collect();
    Some(read_ip(words?.as_flattened())?.to_canonical())
}

/// Its local addresses come before an arrow, and one has a star.
fn of_association(line: &str) -> impl Iterator<Item = IpAddr> {
    let words = line.split_ascii_whitespace().take_while(|word| *word != "<->");
    words.filter_map(|word| {
        Some(word.trim_start_matches('*').parse::<IpAddr>().ok()?.to_canonical())
    })
}

/// `done` is how the kernel says that there is nothing to change.
fn change_routes(
    kind: u16,
    flags: u16,
    addresses: &BTreeSet<IpAddr>,
    source: Option<IpAddr>,
    done: Errno,
) -> Result<(), NetlinkError> {
    let mut socket = Socket::open(Bus::Route)?;
    for &ip in addresses {
        let (family, length) = (family_number(Family::of(ip)), IpNet::from(ip).prefix_len());
        let header =
            [family, length, 0, 0, RT_TABLE_LOCAL, PROTOCOL, RT_SCOPE_HOST, RTN_LOCAL, 0, 0, 0, 0];
        let mut request = Writer::new();
        request.message(kind, flags, &header, |route| {
            write_ip(route.ne32(RTA_OIF, LOOPBACK), RTA_DST, ip);
            source.into_iter().for_each(|source| write_ip(route, RTA_PREFSRC, source));
        });
        allow(done, socket.execute(&request))?;
    }
    Ok(())
}

fn write_ip(route: &mut Writer, kind: u16, ip: IpAddr) {
    route.bytes(kind, Fields::new().then_ip(ip).as_bytes());
}

fn read_route_ip(route: &Message, kind: u16) -> Option<IpAddr> {
    read_ip(route.attributes(ROUTE_HEADER).get(kind)?.value)
}

/// An `ifinfomsg`.
fn link_header(index: u32) -> Vec<u8> {
    [0, index, 0, 0].map(u32::to_ne_bytes).concat()
}

pub const DEVICE: &str = "kube-ipvs0";
/// Marks a route as ours. linux/rtnetlink.h gives it to no routing daemon.
const PROTOCOL: u8 = 107;
const LOOPBACK: u32 = 1;
/// The size of an `rtmsg`.
const ROUTE_HEADER: usize = 12;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn a_sockets_own_address_is_read_in_each_form() {
        let read = |address| of_socket(&format!("   3: {address}:9C40 0A00600A:0050 01 0:0"));
        assert_eq!(read("0100600A"), "10.96.0.1".parse().ok());
        assert_eq!(read("0000000000000000FFFF00000100600A"), "10.96.0.1".parse().ok());
        assert_eq!(read("960000FD00000000000000000A000000"), "fd00:96::a".parse().ok());
        assert_eq!(of_socket("  sl  local_address rem_address   st"), None);
        let association =
            "0 0 2 1 3 0 2 0 0 0 9 40000 80 *10.96.0.1 fd00:0:0:0:0:0:0:1 <-> *10.96.0.2";
        let own = Vec::from_iter(of_association(association).map(|ip| ip.to_string()));
        assert_eq!(own, ["10.96.0.1", "fd00::1"]);
    }
}
