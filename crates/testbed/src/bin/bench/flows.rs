//! Fills conntrack with UDP flows, and times how soon they leave a backend that is removed.

use std::{
    io, iter,
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use kubelane_testbed::{IpNet, POD_PORTS, Proxy};
use socket2::{Domain, Socket, Type};

use crate::{
    kernel,
    measure::FLOWS,
    probe::move_to,
    stage::{Stage, join},
};

pub struct Flows<'a> {
    stage: &'a Stage,
    /// Takes what comes for any backend that has no socket of its own.
    backends: UdpSocket,
    /// [`FLOWS`], or as many as fit.
    wanted: u32,
    opened: u32,
}

impl<'a> Flows<'a> {
    pub fn new(stage: &'a Stage) -> Result<Self> {
        let node = &stage.cluster.node1;
        // Ended connections would count as flows.
        kernel::forget_flows(node)?;
        node.namespace.set_sysctl("net.netfilter.nf_conntrack_udp_timeout", "86400")?;
        stage.probe.client.namespace.add_local_range(IpNet::new(SENDERS.into(), 24)?)?;
        let wanted = match kernel::conntrack(node, "max")? {
            0 => FLOWS,
            most => FLOWS.min(most - most / 10),
        };
        Ok(Self {
            stage,
            backends: backend(stage, Ipv4Addr::UNSPECIFIED.into())?,
            wanted,
            opened: 0,
        })
    }

    /// Leaves flows that are for no Service, and so stay. Returns how many conntrack holds.
    pub fn fill_with_bystanders(&mut self) -> Result<u32> {
        kernel::forget_flows(&self.stage.cluster.node1)?;
        let to = (self.stage.app(0).oldest(), POD_PORTS[0]).into();
        self.fill(to)?;
        kernel::conntrack(&self.stage.cluster.node1, "count")
    }

    /// Replaces one backend of the UDP Service, to which all the flows belong. Returns the seconds
    /// until the last of a few flows that were pinned to it arrives at another. Meanwhile it times
    /// changes to another Service, and adds those to `beside`.
    pub fn roll(&mut self, proxy: &Proxy, beside: &mut Vec<f64>) -> Result<f64> {
        let stage = self.stage;
        let mut app = stage.app(stage.timed);
        self.fill(app.frontend())?;
        let doomed = backend(stage, app.oldest())?;
        let pinned = self.pin(app.frontend(), &doomed)?;
        app.replace_one();

        let (app, start) = (&*app, Instant::now());
        thread::scope(|scope| {
            let follow = || self.follow(proxy, pinned, app.frontend(), start);
            let following = scope.spawn(follow);
            stage.server.write(app);
            loop {
                beside.push(stage.change(proxy, 0)?);
                thread::sleep(Duration::from_millis(2));
                if following.is_finished() {
                    return join(following);
                }
            }
        })
    }

    fn fill(&mut self, to: SocketAddr) -> Result<()> {
        let held = kernel::conntrack(&self.stage.cluster.node1, "count")?;
        move_to(&self.stage.probe.client)?;
        (held..self.wanted).try_for_each(|_| self.open(to).map(drop))?;
        Ok(())
    }

    /// Opens flows until enough have arrived at `doomed`.
    fn pin(&mut self, to: SocketAddr, doomed: &UdpSocket) -> Result<Vec<UdpSocket>> {
        let (mut pinned, start) = (Vec::new(), Instant::now());
        move_to(&self.stage.probe.client)?;
        while pinned.len() < PINNED {
            ensure!(start.elapsed() < self.stage.patience, "no flow reaches the oldest backend");
            let flow = self.open(to)?;
            if senders(doomed).contains(&flow.local_addr()?) {
                pinned.push(flow);
            }
        }
        senders(&self.backends);
        Ok(pinned)
    }

    fn follow(
        &self,
        proxy: &Proxy,
        mut pinned: Vec<UdpSocket>,
        to: SocketAddr,
        start: Instant,
    ) -> Result<f64> {
        loop {
            pinned.iter().try_for_each(|flow| flow.send_to(b"?", to).map(drop))?;
            let moved = senders(&self.backends);
            pinned.retain(|flow| !flow.local_addr().is_ok_and(|from| moved.contains(&from)));
            if pinned.is_empty() {
                return Ok(start.elapsed().as_secs_f64());
            }
            self.stage.pause(proxy, start, || "a UDP flow did not leave its backend".into())?;
        }
    }

    /// Sends one datagram from an address and port that are new. Nothing ever answers.
    fn open(&mut self, to: SocketAddr) -> io::Result<UdpSocket> {
        self.opened += 1;
        let (host, port) = (1 + self.opened % HOSTS, FIRST_PORT + self.opened / HOSTS % PORTS);
        let flow = UdpSocket::bind((Ipv4Addr::from_bits(SENDERS.to_bits() + host), port as u16))?;
        flow.send_to(b"?", to).map(|_| flow)
    }
}

fn backend(stage: &Stage, ip: IpAddr) -> io::Result<UdpSocket> {
    let socket = stage.probe.backends.enter(|| Socket::new(Domain::IPV4, Type::DGRAM, None))?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&SocketAddr::from((ip, POD_PORTS[0])).into())?;
    Ok(socket.into())
}

/// Empties the socket's queue.
fn senders(socket: &UdpSocket) -> Vec<SocketAddr> {
    iter::from_fn(|| Some(socket.recv_from(&mut [0]).ok()?.1)).collect()
}

/// Within the cluster's CIDR, so that no flow is masqueraded.
const SENDERS: Ipv4Addr = Ipv4Addr::new(10, 244, 200, 0);
const HOSTS: u32 = 250;
/// Above the ports on which the client pod answers.
const FIRST_PORT: u32 = 10_000;
const PORTS: u32 = 50_000;
/// A clean-up meets flows in no order, so the last of these moves when it is about 95% done.
const PINNED: usize = 20;
