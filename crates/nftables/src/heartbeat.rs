//! Tells our tables that the proxy runs, so that they do not [retire](crate::layout::retirement).
//!
//! A beat is a marked datagram to loopback, which a rule notes and drops. Renewing the flag over
//! netlink would be a commit each time: that makes other programs retry their own, and on some
//! kernels leaves a moment in which the flag is missing. Only a privileged process can mark a packet.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use kubelane_model::Family;
use socket2::{Domain, Socket, Type};

use crate::{
    Error,
    apply::apply,
    element::RawKey,
    kernel::Kernel,
    layout::retirement::{AHEAD_SECONDS, BEAT_MARK, RUNNING_SECONDS, STOP_MARK},
    step::Step,
    wire::set::Set,
};

/// Acts on the network namespace of the calling thread.
pub struct Heartbeat {
    kernel: Kernel,
}

impl Heartbeat {
    pub const PERIOD: Duration = Duration::from_secs(RUNNING_SECONDS as u64 / 4);

    pub fn open() -> Result<Self, Error> {
        Ok(Self { kernel: Kernel::open().map_err(Error::opening)? })
    }

    /// Also puts a retired table back in force, so the table must be up to date.
    pub fn beat(&mut self, family: Family) -> Result<(), Error> {
        send(family, BEAT_MARK);
        let mut is_raised = |flag| self.kernel.is_raised(family, flag).map_err(Error::Read);
        let mut steps = Vec::new();
        // The datagram cannot be sent on a host that has IPv6, but not on loopback.
        if !is_raised(Set::Running)? {
            steps.push(Step::AddFor(RawKey::flag(family, Set::Running), RUNNING_SECONDS));
            steps.push(Step::AddFor(RawKey::flag(family, Set::Ahead), AHEAD_SECONDS));
        }
        steps.extend(is_raised(Set::Retired)?.then_some(Step::FlushSet(Set::Retired)));
        match apply(&mut self.kernel, family, &[steps]) {
            Err(source) => Err(Error::writing(family, source)),
            Ok(_) => Ok(()),
        }
    }

    /// Lets the table notice kube-proxy from now on, rather than once the last beat has expired.
    pub fn stop(self) {
        Family::ALL.into_iter().for_each(|family| send(family, STOP_MARK));
    }
}

/// The outcome says nothing: our rule's drop is an error too.
fn send(family: Family, mark: u32) {
    let loopback: IpAddr = match family {
        Family::V4 => Ipv4Addr::LOCALHOST.into(),
        Family::V6 => Ipv6Addr::LOCALHOST.into(),
    };
    let to = SocketAddr::new(loopback, DISCARD_PORT);
    let attempt = || -> io::Result<usize> {
        let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
        socket.set_mark(mark)?;
        socket.send_to(&[], &to.into())
    };
    _ = attempt();
}

const DISCARD_PORT: u16 = 9;
