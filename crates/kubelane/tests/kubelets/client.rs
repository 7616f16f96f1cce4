//! Makes connections from inside the cluster's network namespaces.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use kubelane_testbed::{PATIENCE, Protocol};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};

#[derive(Clone)]
pub struct Netns(Arc<File>);

impl Netns {
    pub fn open(path: &str) -> io::Result<Self> {
        Ok(Self(File::open(path)?.into()))
    }

    /// Runs `work` on a thread inside. The sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }
}

#[derive(Clone)]
pub struct Client {
    netns: Netns,
    address: Ipv4Addr,
}

impl Client {
    pub fn new(netns: &Netns) -> Self {
        Self::at(netns, Ipv4Addr::UNSPECIFIED)
    }

    pub fn at(netns: &Netns, address: Ipv4Addr) -> Self {
        Self { netns: netns.clone(), address }
    }

    /// Who answers a new connection, as for [`Connection::ask`].
    pub fn ask(&self, protocol: Protocol, to: SocketAddr) -> String {
        self.connect(protocol, to).map_or_else(fate, |connection| connection.ask())
    }

    /// The whole reply to an HTTP GET, or else `refused`, `dropped` or the error.
    pub fn get(&self, to: SocketAddr, path: &str) -> Result<String, String> {
        let get = || {
            let Connection(mut socket) = self.connect(Protocol::Tcp, to)?;
            socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
            io::read_to_string(socket)
        };
        get().map_err(fate)
    }

    /// The status of that reply, or else what became of the connection.
    pub fn status(&self, to: SocketAddr, path: &str) -> String {
        let status = |reply: String| reply.split(' ').nth(1).unwrap_or("closed").into();
        self.get(to, path).map_or_else(|fate| fate, status)
    }

    pub fn connect(&self, protocol: Protocol, to: SocketAddr) -> io::Result<Connection> {
        let tcp = protocol == Protocol::Tcp;
        let kind = if tcp { Type::STREAM } else { Type::DGRAM };
        let socket = self.netns.enter(|| Socket::new(Domain::IPV4, kind, None))?;
        // Ports are taken in turn: a random one may be an earlier flow's, and inherit its fate.
        static FLOWS: AtomicU32 = AtomicU32::new(0);
        let next = || SocketAddr::from((self.address, 32768 | FLOWS.fetch_add(1, Relaxed) as u16));
        assert!((0..100).any(|_| socket.bind(&next().into()).is_ok()), "no port is free");
        if tcp {
            // Closing with a reset leaves no socket waiting, and conntrack soon forgets it.
            socket.set_linger(Some(Duration::ZERO))?;
            socket.set_read_timeout(Some(PATIENCE))?;
            // An ICMP error that comes within `connect` is only noted, and wakes nobody.
            let noted = |error| socket.take_error().ok().flatten().unwrap_or(error);
            socket.connect_timeout(&to.into(), HANDSHAKE).map_err(noted)?;
        } else {
            socket.set_read_timeout(Some(DATAGRAM))?;
            socket.connect(&to.into())?;
        }
        Ok(Connection(socket))
    }
}

pub struct Connection(Socket);

impl Connection {
    /// The name of the pod that answers, followed by `masqueraded` if it sees another address than
    /// ours. Or else `refused`, `dropped` or the error.
    pub fn ask(&self) -> String {
        self.exchange().unwrap_or_else(fate)
    }

    fn exchange(&self) -> io::Result<String> {
        self.0.send(b"?")?;
        let mut buffer = [0; 64];
        let length = loop {
            match (&self.0).read(&mut buffer) {
                // A read with a timeout is not resumed after a signal, such as a child's exit.
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                read => break read?,
            }
        };
        let line = String::from_utf8_lossy(&buffer[..length]);
        let (name, seen) = line.split_once(' ').ok_or(ErrorKind::UnexpectedEof)?;
        let own = self.0.local_addr()?.as_socket().map(|address| address.ip());
        let kept = seen.parse::<IpAddr>().ok() == own;
        Ok(if kept { name.into() } else { format!("{name} masqueraded") })
    }
}

fn fate(error: io::Error) -> String {
    match error.kind() {
        ErrorKind::ConnectionRefused => "refused".into(),
        ErrorKind::TimedOut | ErrorKind::WouldBlock => "dropped".into(),
        _ => error.to_string(),
    }
}

/// The kernel does the handshake by itself, so a busy machine hardly slows it. A second SYN goes
/// out after a second, and would hide the loss of the first.
const HANDSHAKE: Duration = Duration::from_millis(900);
/// A datagram waits for the pod's thread.
const DATAGRAM: Duration = Duration::from_secs(10);
