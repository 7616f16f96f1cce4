//! The load balancing rules of a Service, and the probe of each.

use kubelane_controller::{Port, Service};
use kubelane_model::{Family, Protocol};

use super::{Annotations, NO_FLOATING_IP, annotations::invalid};
use crate::{failure::Failure, json::same, names, scope::Scope, settings::ProbeMode};

pub struct Rule {
    pub name: String,
    pub protocol: &'static str,
    /// 0 for all ports.
    pub port: u16,
    pub backend_port: u16,
    pub floating: bool,
    /// None where Azure has no such setting.
    pub tcp_reset: Option<bool>,
    pub idle_minutes: u16,
    pub probe: Option<Probe>,
}

pub struct Probe {
    pub name: String,
    pub protocol: &'static str,
    pub port: u16,
    pub path: Option<String>,
    pub interval: u16,
    pub threshold: u16,
    /// A wrong annotation has left the timing, or the port, at its default. A probe that exists
    /// keeps what it has.
    pub keeps_timing: bool,
    pub keeps_port: bool,
}

pub struct Planner<'a> {
    pub scope: &'a Scope<'a>,
    pub notes: &'a Annotations<'a>,
    pub internal: bool,
    pub subnet: Option<&'a str>,
    /// A private link sends the PROXY protocol, which the node's health server does not speak.
    pub proxied: bool,
}

impl Planner<'_> {
    pub fn rules(&self, family: Family) -> Result<Vec<Rule>, Failure> {
        let (notes, standard) = (self.notes, self.scope.is_standard());
        let is_unused = wants_no_rules(notes.service) && !self.is_all_ports();
        let idle_minutes = self.tolerate(is_unused, notes.number(IDLE_TIMEOUT, 4..=100))?;
        let idle_minutes = idle_minutes.flatten().unwrap_or(4);
        let tcp_reset = standard.then_some(!notes.flag(NO_TCP_RESET));
        if !standard {
            notes.ignore(&[NO_TCP_RESET], "it applies to the standard SKU only");
        }
        // Azure has no floating IP for internal IPv6.
        let may_float = !(self.internal && family == Family::V6);
        if notes.flag(ALL_PORTS) {
            if self.is_all_ports() {
                return self.all_ports(family, may_float, tcp_reset, idle_minutes);
            }
            notes.ignore(&[ALL_PORTS], "it needs an internal Service and the standard SKU");
        }
        let floating = may_float && !notes.flag(NO_FLOATING_IP);
        let mut rules = Vec::new();
        for port in &notes.service.ports {
            if has_no_rule(notes, port.port) {
                continue;
            }
            let name = self.name(port.protocol, port.port, family);
            let unprobed = notes.flag(&format!("port_{}_no_probe_rule", port.port));
            rules.push(Rule {
                protocol: self.protocol(port)?,
                port: port.port,
                backend_port: if floating { port.port } else { node_port(port)? },
                floating,
                tcp_reset: tcp_reset.filter(|_| port.protocol == Protocol::Tcp),
                idle_minutes,
                probe: if unprobed { None } else { self.probe(port, &name, family)? },
                name,
            });
        }
        Ok(rules)
    }

    fn is_all_ports(&self) -> bool {
        self.internal && self.scope.is_standard() && self.notes.flag(ALL_PORTS)
    }

    /// Where upstream passes over a wrong value, it gets a Warning and holds up nothing.
    fn tolerate<T>(&self, may: bool, value: Result<T, Failure>) -> Result<Option<T>, Failure> {
        match value {
            Err(failure) if may => {
                self.notes
                    .warn("IgnoredAnnotation", format!("{}, and is ignored", failure.message));
                Ok(None)
            }
            value => value.map(Some),
        }
    }

    fn all_ports(
        &self,
        family: Family,
        floating: bool,
        tcp_reset: Option<bool>,
        idle_minutes: u16,
    ) -> Result<Vec<Rule>, Failure> {
        let ports = &self.notes.service.ports;
        let Some(first) = ports.first() else { return Ok(Vec::new()) };
        let name = self.name(first.protocol, first.port, family);
        let probe =
            match self.shared_probe().map(Some).map_or_else(|| self.local_probe(family), Ok)? {
                Some(probe) => Some(probe),
                None => {
                    let tcp = ports.iter().find(|port| port.protocol == Protocol::Tcp);
                    tcp.map(|port| self.own_probe(port, &name)).transpose()?
                }
            };
        let (protocol, port, backend_port) = ("All", 0, 0);
        Ok(vec![Rule {
            name,
            protocol,
            port,
            backend_port,
            floating,
            tcp_reset,
            idle_minutes,
            probe,
        }])
    }

    fn protocol(&self, port: &Port) -> Result<&'static str, Failure> {
        let refuse = |why| Err(Failure::invalid(format!("port {}: {why}", port.port)));
        match port.protocol {
            _ if port.port == u16::MAX => refuse("Azure serves no port above 65534"),
            Protocol::Tcp => Ok("Tcp"),
            Protocol::Udp => Ok("Udp"),
            Protocol::Sctp if self.internal && self.scope.is_standard() => Ok("All"),
            Protocol::Sctp => refuse("SCTP needs an internal Service and the standard SKU"),
        }
    }

    fn probe(&self, port: &Port, name: &str, family: Family) -> Result<Option<Probe>, Failure> {
        if let Some(shared) = self.shared_probe() {
            return Ok(Some(shared));
        }
        let tcp = port.protocol == Protocol::Tcp;
        let redirected = tcp && self.notes.text(&port_key(port.port, "port")).is_some();
        match self.local_probe(family)? {
            Some(local) if !redirected => Ok(Some(local)),
            _ => tcp.then(|| self.own_probe(port, name)).transpose(),
        }
    }

    fn shared_probe(&self) -> Option<Probe> {
        let settings = self.scope.settings;
        (settings.probe_mode == ProbeMode::Shared && !self.notes.service.local).then(|| Probe {
            name: names::SHARED_PROBE.into(),
            protocol: "Http",
            port: settings.shared_probe_port,
            path: Some(settings.shared_probe_path.clone()),
            interval: 5,
            threshold: 2,
            keeps_timing: false,
            keeps_port: false,
        })
    }

    fn local_probe(&self, family: Family) -> Result<Option<Probe>, Failure> {
        let service = self.notes.service;
        let port = service.health_check_node_port.filter(|_| service.local && !self.proxied);
        let Some(port) = port else { return Ok(None) };
        let timing = self.tolerate(self.is_all_ports(), self.timing(port))?;
        let ((interval, threshold), keeps_timing) = (timing.unwrap_or(TIMING), timing.is_none());
        let (name, path) = (self.name(Protocol::Tcp, port, family), Some("/healthz".into()));
        Ok(Some(Probe {
            name,
            protocol: "Http",
            port,
            path,
            interval,
            threshold,
            keeps_timing,
            keeps_port: false,
        }))
    }

    fn own_probe(&self, port: &Port, name: &str) -> Result<Probe, Failure> {
        let notes = self.notes;
        let for_port = notes.text(&port_key(port.port, "protocol"));
        let app_protocol = port.app_protocol.as_deref().filter(|_| for_port.is_none());
        let key = self.key(port.port, "protocol");
        let asked = app_protocol.or(notes.text(&key)).unwrap_or("Tcp").trim();
        let protocol = match asked {
            _ if same(asked, "Http") => "Http",
            _ if same(asked, "Https") && self.scope.is_standard() => "Https",
            _ => "Tcp",
        };
        if app_protocol.is_none() && !same(asked, protocol) {
            let why = "is no probe protocol of this SKU, so Tcp is used";
            notes.warn("IgnoredAnnotation", invalid(&key, asked, why).message);
        }
        let path = notes.text(&self.key(port.port, "request-path"));
        if app_protocol.is_some() && protocol != "Tcp" && path.is_none() {
            let (number, key) = (port.port, port_key(port.port, "request-path"));
            let text = format!(
                "port {number} is probed by {protocol} at / because of its appProtocol, and gets no \
                 traffic unless that answers 200; set the annotation {key} to choose the path"
            );
            notes.warn("ProbingRootPath", text);
        }
        let path = (protocol != "Tcp").then(|| path.unwrap_or("/").into());
        let timing = self.tolerate(self.is_all_ports(), self.timing(port.port))?;
        let probed = self.tolerate(self.is_all_ports(), self.probed_port(port))?;
        let (interval, threshold) = timing.unwrap_or(TIMING);
        Ok(Probe {
            name: name.into(),
            protocol,
            port: probed.map_or_else(|| node_port(port), Ok)?,
            path,
            interval,
            threshold,
            keeps_timing: timing.is_none(),
            keeps_port: probed.is_none(),
        })
    }

    fn probed_port(&self, port: &Port) -> Result<u16, Failure> {
        let key = port_key(port.port, "port");
        let Some(text) = self.notes.text(&key) else { return node_port(port) };
        let number = text.parse().ok().filter(|number| *number > 0);
        let meant = |port: &&Port| same(&port.name, text) || Some(port.port) == number;
        match self.notes.service.ports.iter().find(meant) {
            Some(port) => node_port(port),
            None => number.ok_or_else(|| invalid(&key, text, "is no port's name or number")),
        }
    }

    fn timing(&self, port: u16) -> Result<(u16, u16), Failure> {
        let key = self.key(port, "interval");
        let interval = self.notes.number(&key, 5..=59)?.unwrap_or(TIMING.0);
        let threshold =
            self.notes.number(&self.key(port, "num-of-probe"), 2..=23)?.unwrap_or(TIMING.1);
        if interval * threshold >= 120 {
            let why = format!("times {threshold} probes must be under 120 seconds");
            return Err(invalid(&key, &interval.to_string(), &why));
        }
        Ok((interval, threshold))
    }

    /// The port's own annotation if it is set, else the Service's.
    fn key(&self, port: u16, setting: &str) -> String {
        Some(port_key(port, setting))
            .filter(|key| self.notes.text(key).is_some())
            .unwrap_or_else(|| format!("azure-load-balancer-health-probe-{setting}"))
    }

    fn name(&self, protocol: Protocol, port: u16, family: Family) -> String {
        let service = self.notes.service;
        names::rule(service, self.subnet, protocol, port) + names::suffix(service, family)
    }
}

/// Such a Service shares a frontend with nothing on the balancer to show for it.
pub fn wants_no_rules(service: &Service) -> bool {
    let notes = Annotations::of(service);
    !service.ports.is_empty() && service.ports.iter().all(|port| has_no_rule(&notes, port.port))
}

pub fn has_no_rule(notes: &Annotations, port: u16) -> bool {
    notes.flag(&format!("port_{port}_no_lb_rule"))
}

fn port_key(port: u16, setting: &str) -> String {
    format!("port_{port}_health-probe_{setting}")
}

fn node_port(port: &Port) -> Result<u16, Failure> {
    port.node_port.ok_or_else(|| {
        Failure::invalid(format!(
            "port {} has no nodePort for Azure to probe or deliver to; set \
             spec.allocateLoadBalancerNodePorts",
            port.port
        ))
    })
}

/// A probe's default interval and threshold.
const TIMING: (u16, u16) = (5, 2);
const IDLE_TIMEOUT: &str = "azure-load-balancer-tcp-idle-timeout";
const NO_TCP_RESET: &str = "azure-load-balancer-disable-tcp-reset";
const ALL_PORTS: &str = "azure-load-balancer-enable-high-availability-ports";
