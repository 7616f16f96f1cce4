//! Runs the jobs against a cloud in memory: plan, apply, plan again, and expect nothing. Those in
//! `simulated` run the whole provider against the simulator instead.

mod addresses;
mod faults;
mod histories;
mod isolation;
mod links;
mod membership;
mod neighbours;
#[cfg(target_os = "linux")]
mod recorded;
mod rules;
mod security;
mod selection;
#[cfg(target_os = "linux")]
mod simulated;
mod view;
mod world;

use kubelane_controller::{Intent, Port, Service, samples};
use kubelane_model::{Family, Name, Protocol};
use world::World;

use crate::names;

/// A public IPv4 Service on TCP port 80. `name` may have a namespace.
fn service(name: &str, annotations: &[(&str, &str)]) -> Service {
    let (namespace, short) = name.split_once('/').unwrap_or(("default", name));
    let mut service = samples::service(Name::new(namespace, short), names::digest(name));
    annotations.iter().for_each(|(key, value)| service.annotate(key, value));
    service.on(&[(Protocol::Tcp, 80)])
}

trait Build: Sized {
    fn annotate(&mut self, key: &str, value: &str);
    fn forget(&mut self, key: &str);
    /// The nodePort of port N is 30000 + N.
    fn on(self, ports: &[(Protocol, u16)]) -> Self;
    fn tcp(self, port: u16) -> Self {
        self.on(&[(Protocol::Tcp, port)])
    }
    fn of(self, families: &[Family]) -> Self;
    fn local(self) -> Self;
}

impl Build for Service {
    fn annotate(&mut self, key: &str, value: &str) {
        self.annotations.insert(format!("service.beta.kubernetes.io/{key}"), value.into());
    }

    fn forget(&mut self, key: &str) {
        self.annotations.remove(&format!("service.beta.kubernetes.io/{key}"));
    }

    fn on(self, ports: &[(Protocol, u16)]) -> Self {
        let port = |&(protocol, port): &(Protocol, u16)| Port {
            name: format!("p{port}"),
            protocol,
            app_protocol: None,
            port,
            node_port: port.checked_add(30000),
        };
        Self { ports: ports.iter().map(port).collect(), ..self }
    }

    fn of(self, families: &[Family]) -> Self {
        Self { families: families.into(), ..self }
    }

    fn local(self) -> Self {
        Self { local: true, health_check_node_port: Some(32000), ..self }
    }
}

/// A world in which one Service, `web`, has been served.
fn served(annotations: &[(&str, &str)]) -> World {
    let mut world = World::new();
    world.serve(service("web", annotations));
    world
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in {text:?}");
}

const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
const NO_FLOATING_IP: (&str, &str) = ("azure-disable-load-balancer-floating-ip", "true");
const SUBNET: &str = "azure-load-balancer-internal-subnet";
const IPV4: &str = "azure-load-balancer-ipv4";
const PIP_NAME: &str = "azure-pip-name";
const RANGES: &str = "azure-allowed-ip-ranges";
const DUAL: &[Family] = &Family::ALL;
