//! A cluster, a simulated Azure and the controller between them.

use std::{env, thread};

use kubelane_testbed::{
    Value,
    arm::{Arm, Behaviour, Call, Cloud, Resource},
    controller::{Balanced, ControlPlane, Controller, Event, Launch},
    json, wait_for,
};

use crate::{node_ports::NodePorts, schema};

/// When it is dropped, every body that was sent is checked against Microsoft's schemas.
pub struct Stage {
    pub plane: ControlPlane,
    pub arm: Arm,
    /// Added to the simulator's `azure.json`.
    pub settings: Value,
    pub node_ports: NodePorts,
}

impl Stage {
    /// With a scale set `pool` of three nodes.
    pub fn new(behaviour: Behaviour, settings: Value) -> Self {
        let stage = Self::empty(Arm::start, behaviour, settings);
        stage.add_nodes(|cloud| cloud.add_scale_set("pool", 3));
        stage
    }

    /// With no node. `start` is [`Arm::start`] or [`Arm::start_tls`].
    pub fn empty(start: fn(Behaviour) -> Arm, behaviour: Behaviour, settings: Value) -> Self {
        let plane = ControlPlane::start();
        let arm = plane.enter(|| start(behaviour));
        Self { plane, arm, settings, node_ports: NodePorts::default() }
    }

    pub fn add_nodes(&self, make: impl FnOnce(&mut Cloud) -> Vec<Value>) {
        self.arm.with(make).iter().for_each(|node| self.plane.api.apply(node));
    }

    pub fn config(&self) -> Value {
        let mut config = self.arm.config();
        for (key, value) in self.settings.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        config
    }

    pub fn launch(&self) -> Launch {
        let program = env::var_os("KUBELANE_BINARY");
        let launch =
            self.plane.controller(program.unwrap_or(env!("CARGO_BIN_EXE_kubelane").into()));
        let launch = launch.flags(["--cloud-provider=azure", "--retry-delay=200ms"]);
        let launch = launch.cloud_config(self.config().to_string());
        match self.arm.certificate() {
            Some(pem) => launch.clone().env("SSL_CERT_FILE", launch.write("ca.pem", pem)),
            None => launch,
        }
    }

    pub fn start(&self) -> Controller {
        self.launch().start()
    }

    /// Creates a Service from a [short description](Self::expand). It has port 80 unless told.
    #[track_caller]
    pub fn service(&self, name: &str, mut short: Value) -> Balanced {
        if short["ports"].is_null() {
            short["ports"] = json!([80]);
        }
        let service = self.plane.service(name, self.expand(&short));
        if let Some(nodes) = short["endpoints"].as_array() {
            service.endpoints_on(&Vec::from_iter(nodes.iter().filter_map(Value::as_str)));
        }
        service
    }

    /// Creates a Service, and waits for its first address.
    #[track_caller]
    pub fn serve(&self, name: &str, short: Value) -> (Balanced, String) {
        let service = self.service(name, short);
        let address = service.wait_for_address();
        (service, address)
    }

    #[track_caller]
    pub fn change(&self, service: &Balanced, short: Value) {
        service.patch(self.expand(&short));
    }

    /// The summaries of the writes that were sent while `work` ran.
    pub fn writes_during(&self, work: impl FnOnce()) -> Vec<String> {
        let before = self.arm.count(Call::is_write);
        work();
        self.arm.writes()[before..].iter().map(Call::summary).collect()
    }

    /// Turns a flat map into a Service. Keys with a dash are annotations, less their prefix, and
    /// ports may be `80` or `"53/UDP"`.
    fn expand(&self, short: &Value) -> Value {
        let mut service = json!({});
        let next = || self.node_ports.take();
        for (key, value) in short.as_object().into_iter().flatten() {
            match key.as_str() {
                "endpoints" => {}
                "labels" => service["metadata"]["labels"] = value.clone(),
                "status" => {
                    let ips = value.as_array().into_iter().flatten().map(|ip| json!({"ip": ip}));
                    service["status"]["loadBalancer"]["ingress"] = ips.collect();
                }
                "ports" => {
                    let ports = value.as_array().into_iter().flatten();
                    service["spec"]["ports"] =
                        ports.map(|port| expand_port(port, next())).collect();
                }
                key if key.contains('-') || key.contains('_') => {
                    let text = match value {
                        Value::Bool(_) | Value::Number(_) => value.to_string().into(),
                        _ => value.clone(),
                    };
                    service["metadata"]["annotations"][format!("{PREFIX}{key}")] = text;
                }
                _ => service["spec"][key] = value.clone(),
            }
        }
        if short["externalTrafficPolicy"] == "Local" {
            service["spec"]["healthCheckNodePort"] = next().into();
        }
        service
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if !thread::panicking() {
            return schema::check(&self.arm.writes());
        }
        let writes = self.arm.writes();
        for write in &writes[writes.len().saturating_sub(30)..] {
            eprintln!("ARM: {} {} {}", write.summary(), write.status, write.code);
        }
    }
}

/// Waits for a Warning of any reason that holds all of `words`, in any case.
#[track_caller]
pub fn warning(service: &Balanced, words: &[&str]) -> Event {
    let matches = |event: &Event| {
        let message = event.message.to_lowercase();
        event.warning && words.iter().all(|word| message.contains(&word.to_lowercase()))
    };
    let what = format!("a Warning with {words:?} on {}", service.name);
    wait_for(&what, || service.events().into_iter().rfind(matches))
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Adds a child to a list of a resource.
pub fn push(resource: &mut Value, list: &str, name: &str, properties: Value) {
    let child = json!({"name": name, "properties": properties});
    resource.set(list, [resource.list(list), &[child]].concat());
}

pub fn standard_ip() -> Value {
    json!({"sku": {"name": "Standard"}, "properties": {"publicIPAllocationMethod": "Static"}})
}

/// A public balancer that someone else has made, with one pool.
pub fn foreign_balancer(cloud: &mut Cloud, pool: &str) -> Value {
    let ip = cloud.put("publicIPAddresses/foreign", standard_ip());
    let mut balancer = json!({"sku": {"name": "Standard"}});
    let frontend = json!({"publicIPAddress": {"id": ip.id()}});
    push(&mut balancer, "frontendIPConfigurations", "foreign", frontend);
    push(&mut balancer, "backendAddressPools", pool, json!({}));
    balancer
}

pub fn remove<'a>(services: impl IntoIterator<Item = &'a Balanced> + Clone) {
    services.clone().into_iter().for_each(Balanced::delete);
    services.into_iter().for_each(Balanced::wait_until_gone);
}

/// `P` in the names of a Service's resources.
pub fn prefix(service: &Balanced) -> String {
    format!("a{}", service.uid.replace('-', ""))[..32].into()
}

/// Tests pack into seconds what would take minutes, so they lift the rate limits.
pub fn usual() -> Behaviour {
    Behaviour { limits: None, ..Behaviour::default() }
}

pub fn contrary() -> Behaviour {
    Behaviour { limits: None, ..Behaviour::contrary() }
}

/// Makes two tests of a function, for the two ways in which Azure may behave.
macro_rules! both_ways {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn usual() {
                super::$name(crate::stage::usual());
            }

            #[test]
            fn contrary() {
                super::$name(crate::stage::contrary());
            }
        }
    )+};
}

/// Makes one test of a function: on the cloud that is named, and in a full run on both.
macro_rules! sampled {
    ($($name:ident: $way:ident),+ $(,)?) => {
        mod sampled {$(
            #[test]
            fn $name() {
                if kubelane_testbed::is_full() {
                    [crate::stage::usual(), crate::stage::contrary()].into_iter().for_each(super::$name);
                } else {
                    super::$name(crate::stage::$way());
                }
            }
        )+}
    };
}

fn expand_port(short: &Value, node_port: u16) -> Value {
    let mut port = match short.as_str().and_then(|text| text.split_once('/')) {
        Some((port, protocol)) => {
            json!({"port": port.parse::<u16>().unwrap(), "protocol": protocol})
        }
        None if short.is_object() => short.clone(),
        None => json!({"port": short}),
    };
    if port["name"].is_null() {
        let protocol = port["protocol"].as_str().unwrap_or("tcp").to_lowercase();
        port["name"] = format!("{protocol}-{}", port["port"]).into();
    }
    port["nodePort"] = node_port.into();
    port
}

const PREFIX: &str = "service.beta.kubernetes.io/";
