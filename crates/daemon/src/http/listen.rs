//! Opens a listening socket as Go does.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

#[derive(Clone, Copy, Debug, Default)]
pub struct BindOptions {
    /// Otherwise `0.0.0.0` and `[::]` each stand for both families, as in Go.
    pub one_family: bool,
    /// On Linux, allows an address that the host does not have yet.
    pub free_bind: bool,
}

/// Must be called inside the runtime.
pub fn bind(address: SocketAddr, options: BindOptions) -> Result<TcpListener, BindError> {
    listen(address, options).map_err(|source| BindError { address, source })
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}")]
pub struct BindError {
    pub address: SocketAddr,
    pub source: io::Error,
}

fn listen(address: SocketAddr, options: BindOptions) -> io::Result<TcpListener> {
    let open = |address| {
        Socket::new(Domain::for_address(address), Type::STREAM, None)
            .map(|socket| (socket, address))
    };
    let (socket, address) = if address.ip().is_unspecified() && !options.one_family {
        // A kernel without IPv6 refuses the socket.
        open((Ipv6Addr::UNSPECIFIED, address.port()).into())
            .or_else(|_| open((Ipv4Addr::UNSPECIFIED, address.port()).into()))?
    } else {
        open(address)?
    };
    if address.is_ipv6() {
        socket.set_only_v6(options.one_family)?;
    }
    // On Windows this option would let two programs share the port.
    #[cfg(unix)]
    socket.set_reuse_address(true)?;
    // The IPv4 option covers IPv6 sockets too.
    #[cfg(target_os = "linux")]
    socket.set_freebind_v4(options.free_bind)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

const BACKLOG: i32 = 1024;
