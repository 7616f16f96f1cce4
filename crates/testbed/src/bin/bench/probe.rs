//! Finds which backend a new connection reaches, in well under a millisecond.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsFd,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use kubelane_testbed::{Cluster, Family, Host, Node, POD_PORTS, Pod};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};

use crate::workload::{App, BACKENDS, HOST_BITS};

/// Holds both ends of each connection, so that no answer waits for another thread to run.
pub struct Probe {
    pub client: Pod,
    /// Has every backend's address.
    pub backends: Host,
    /// Node ports are tried from here.
    outside: Host,
    node: Host,
    listeners: [Socket; 2],
    tries: AtomicU16,
}

impl Probe {
    /// Adds a client pod to the node, and the backends behind it.
    pub fn new(cluster: &Cluster, node: &Node) -> Result<Self> {
        let [backends, outside] = ["backends", "outside"].map(|name| cluster.outsider(name, node));
        for family in Family::BOTH {
            let range = BACKENDS.net(family, HOST_BITS);
            backends.namespace.add_local_range(range)?;
            node.namespace.add_route(range, Some(backends.ip(family)), "eth0")?;
            // The Local policy keeps the client's address, and replies must still pass the node.
            backends.namespace.add_route(
                outside.ips.net(family, 0),
                Some(node.ip(family)),
                "eth0",
            )?;
        }
        // kube-proxy lists the conntrack table after a sync, and should not pay for our tries.
        node.namespace.set_sysctl("net.netfilter.nf_conntrack_tcp_timeout_close", "0")?;
        let [v4, v6] = backends.enter(|| Family::BOTH.map(listen));
        let (client, node) = (cluster.pod("client", node), Host::clone(node));
        Ok(Self { client, backends, outside, node, listeners: [v4?, v6?], tries: 0.into() })
    }

    /// The address of the backend that completed the handshake, if one did.
    /// It leaves the calling thread in the client's namespace.
    pub fn reach(&self, app: &App) -> io::Result<Option<IpAddr>> {
        let (from, frontend) = match app.node_port() {
            Some(port) => (&self.outside, (self.node.ip(app.family), port).into()),
            None => (&*self.client, app.frontend()),
        };
        move_to(from)?;
        // A port that was used lately could inherit that flow's translation.
        let port = FIRST_PORT | self.tries.fetch_add(1, Relaxed);
        let socket = bind(app.family, port)?;
        if socket.connect_timeout(&frontend.into(), SILENCE).is_err() {
            return Ok(None);
        }
        loop {
            match self.listeners[app.family.pick(0, 1)].accept() {
                Ok((accepted, peer)) if peer.as_socket().is_some_and(|p| p.port() == port) => {
                    let backend = accepted.local_addr()?.as_socket().map(|address| address.ip());
                    // The client resets first, and that one packet ends the flow everywhere.
                    drop(socket);
                    return Ok(backend);
                }
                // An earlier try, which was given up.
                Ok(_) => {}
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The backends' IPv4 listener. What it accepts closes with a reset.
    pub fn listener(&self) -> &Socket {
        &self.listeners[0]
    }
}

/// Far cheaper than [`Host::enter`], but the calling thread stays there.
pub fn move_to(host: &Host) -> io::Result<()> {
    Ok(move_into_link_name_space(host.namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn listen(family: Family) -> io::Result<Socket> {
    let listener = bind(family, POD_PORTS[0])?;
    listener.listen(1024)?;
    listener.set_read_timeout(Some(SILENCE)).map(|()| listener)
}

fn bind(family: Family, port: u16) -> io::Result<Socket> {
    let any = family.pick(IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into());
    let address = SocketAddr::from((any, port));
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if family == Family::V6 {
        socket.set_only_v6(true)?;
    }
    socket.set_linger(Some(Duration::ZERO))?;
    // A child that is being started holds a copy of every socket for a moment.
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

const FIRST_PORT: u16 = 1 << 15;
/// Over veth links the handshake is done within `connect`, so only a dropped try waits this long.
const SILENCE: Duration = Duration::from_millis(3);
