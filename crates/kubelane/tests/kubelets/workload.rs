//! The pods and Services that each node has, and the servers in those pods.
//!
//! A pod's container only sleeps. Its server is a thread of the test, whose sockets are in the
//! pod's network namespace.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::AsFd,
    thread,
};

use kubelane_testbed::{Value, json};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{client::Netns, rig::Node};

/// Each node has one Service of each kind, whose backend is that node's pod `web`.
#[derive(Clone, Copy)]
pub enum Service {
    Plain = 1,
    /// Its external traffic policy is Local.
    Local,
    /// On the other node, its node port and its external IP's port are hostPorts too.
    Contested,
    /// A load balancer with source ranges, whose address is routed to the other node.
    Guarded,
    /// It is deleted once kube-proxy is back.
    Doomed,
}

impl Service {
    pub fn name(self, node: Node) -> String {
        let kinds = ["plain", "local", "contested", "guarded", "doomed"];
        format!("{}-{node}", kinds[self as usize - 1])
    }

    pub fn cluster_ip(self, node: Node) -> SocketAddr {
        ([10, 96, self as u8, node.0], PORT).into()
    }

    pub fn node_port(self, node: Node) -> u16 {
        30000 + 10 * self as u16 + u16::from(node.0)
    }

    fn object(self, node: Node) -> Value {
        let port = |protocol: &str| {
            json!({
                "name": protocol.to_lowercase(), "protocol": protocol,
                "port": PORT, "targetPort": WEB_PORT, "nodePort": self.node_port(node),
            })
        };
        let mut spec = match self {
            Self::Plain | Self::Doomed => json!({"type": "NodePort"}),
            Self::Local => json!({
                "type": "LoadBalancer", "externalTrafficPolicy": "Local",
                "healthCheckNodePort": health_check_port(node),
            }),
            Self::Contested => {
                json!({"type": "NodePort", "externalIPs": [node.other().virtual_ip()]})
            }
            Self::Guarded => json!({
                "type": "LoadBalancer",
                "loadBalancerSourceRanges": [format!("{TRUSTED}/32"), format!("{OUTSIDER}/32")],
            }),
        };
        spec["clusterIP"] = json!(self.cluster_ip(node).ip());
        spec["selector"] = json!({"pod": web(node)});
        spec["ports"] = json!([port("TCP"), port("UDP")]);
        let metadata = json!({"name": self.name(node)});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    }
}

pub fn health_check_port(node: Node) -> u16 {
    32000 + u16::from(node.0)
}

pub fn web(node: Node) -> String {
    format!("web-{node}")
}

/// The pod with the hostPorts, as an ingress controller has.
pub fn ingress(node: Node) -> String {
    format!("ingress-{node}")
}

/// The commands that create a node's pods and Services.
pub fn create(node: Node) -> String {
    let host_ports = [PORT, Service::Contested.node_port(node.other())];
    let host_ports =
        host_ports.map(|port| json!({"containerPort": INGRESS_PORT, "hostPort": port}));
    let pod = |name: String, ports: &[Value]| {
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"pod": name}},
            "spec": {
                "nodeName": node.to_string(), "automountServiceAccountToken": false,
                "containers": [{"name": "sleep", "image": "localhost/pause:1", "ports": ports}],
            },
        })
    };
    let mut items = vec![pod(web(node), &[]), pod(ingress(node), &host_ports)];
    let services =
        [Service::Plain, Service::Local, Service::Contested, Service::Guarded, Service::Doomed];
    items.extend(services.map(|service| service.object(node)));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    let status =
        json!({"status": {"loadBalancer": {"ingress": [{"ip": node.other().routed_ip()}]}}});
    format!(
        "kubectl create -f - <<<'{list}'\nkubectl patch service {} --subresource=status -p '{status}'",
        Service::Guarded.name(node)
    )
}

/// Answers each byte over TCP, and each datagram, with `NAME CLIENT-ADDRESS`. Stops when dropped.
pub struct Server {
    _running: PipeWriter,
}

impl Server {
    pub fn start(netns: &Netns, name: String, port: u16) -> Self {
        let address = (Ipv4Addr::UNSPECIFIED, port);
        let bind = || (TcpListener::bind(address).unwrap(), UdpSocket::bind(address).unwrap());
        let ((tcp, udp), (stop, running)) = (netns.enter(bind), io::pipe().unwrap());
        thread::spawn(move || serve(&name, &tcp, &udp, &stop));
        Self { _running: running }
    }
}

fn serve(name: &str, tcp: &TcpListener, udp: &UdpSocket, stop: &PipeReader) {
    let line = |client: SocketAddr| format!("{name} {}", client.ip());
    loop {
        let mut watched = [tcp.as_fd(), udp.as_fd(), stop.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut watched, None);
        let [connection, datagram, stopped] = watched.map(|fd| !fd.revents().is_empty());
        if stopped {
            return;
        }
        if connection && let Ok((stream, client)) = tcp.accept() {
            let line = line(client);
            thread::spawn(move || converse(stream, &line));
        }
        if datagram && let Ok((_, client)) = udp.recv_from(&mut [0]) {
            let _ = udp.send_to(line(client).as_bytes(), client);
        }
    }
}

fn converse(mut stream: TcpStream, line: &str) {
    while stream.read_exact(&mut [0]).is_ok() && stream.write_all(line.as_bytes()).is_ok() {}
}

/// The Services' port.
pub const PORT: u16 = 80;
pub const WEB_PORT: u16 = 8080;
/// The firewalls admit this one.
pub const INGRESS_PORT: u16 = 8081;

/// The one client that the nodes' firewalls admit by themselves.
pub const TRUSTED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const OUTSIDER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// It is outside the source ranges too.
pub const STRANGER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 3);
