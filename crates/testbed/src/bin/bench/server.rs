//! Where the workload is written: to the real API server, or to its stand-in.

use std::thread;

use anyhow::Result;
use kubelane_testbed::{Api, ApiServer, Cluster, Endpoint, Family::V4, Port, Service, Slice, json};

use crate::{
    recorded::Recorded,
    workload::{AFFINITY_SECONDS, App, FIRST_NUMBER, PORT, Shape},
};

pub enum Server {
    Real(Api),
    Recorded(Recorded),
}

impl Server {
    /// Builds a cluster around a server that holds `apps`.
    pub fn start(recorded: bool, apps: &[App]) -> Result<(Self, Cluster)> {
        if recorded {
            let cluster = Cluster::with_own(ApiServer::absent());
            return Ok((Self::Recorded(Recorded::start(&cluster, apps)?), cluster));
        }
        let cluster = Cluster::with_own(ApiServer::new(&[]));
        let api = &cluster.api;
        let create = |app: &App| {
            if app.leads() {
                api.create(&service(app));
            }
            api.create(&slice(app));
        };
        thread::scope(|scope| {
            for share in apps.chunks(apps.len().div_ceil(CONNECTIONS)) {
                scope.spawn(move || share.iter().for_each(create));
            }
        });
        Ok((Self::Real(api.clone()), cluster))
    }

    /// Writes the app's slice.
    pub fn write(&self, app: &App) {
        match self {
            Self::Real(api) => api.apply(&slice(app)),
            Self::Recorded(recorded) => recorded.write(app),
        }
    }

    /// Runs `watch` without waiting for the write's reply, which its effect may precede.
    pub fn write_and<T>(&self, app: &App, watch: impl FnOnce() -> T) -> T {
        thread::scope(|scope| {
            match self {
                Self::Real(_) => _ = scope.spawn(|| self.write(app)),
                Self::Recorded(recorded) => recorded.write(app),
            }
            watch()
        })
    }
}

fn service(app: &App) -> Service {
    let number = (FIRST_NUMBER + app.number).try_into().expect("the options bound the size");
    let ports = app.protocols().iter().map(|protocol| Port::new(*protocol, PORT));
    let service = Service::new(&app.name(), number).ports(ports.clone());
    match app.shape {
        Shape::DualStack => service,
        Shape::Affinity => service.only(V4).affinity(AFFINITY_SECONDS),
        Shape::Local => {
            let port = |p: Port| json!({"name": p.name, "port": PORT, "nodePort": app.node_port()});
            let ports: Vec<_> = ports.map(port).collect();
            service.only(V4).node_port().external_local().with("/spec/ports", ports)
        }
        Shape::Even | Shape::Large | Shape::Udp => service.only(V4),
    }
}

fn slice(app: &App) -> Slice {
    let node = |local| if local { "node1" } else { "node2" };
    let endpoints = app.backends().map(|backend| Endpoint::new(backend.ips, node(backend.local)));
    service(app).slice(endpoints).named(&app.slice_name()).only(app.family)
}

/// As many as the client keeps open.
pub const CONNECTIONS: usize = 3;
