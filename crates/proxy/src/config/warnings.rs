//! Names the settings that are accepted and not honoured.

use kubelane_model::{
    DEFAULT_HASH_TABLES, Family, ROUND_ROBIN_COUNTERS, Scheduler, parse_cidr, quote,
};

use super::{Config, Mode, gates};

impl Config {
    /// The one of its warnings that every start in iptables or ipvs mode gives.
    pub(crate) fn mode_note(&self) -> Option<String> {
        let (place, mode) = (self.settings.place("mode"), self.settings.text("mode"));
        matches!(self.mode, Mode::Iptables | Mode::Ipvs)
            .then(|| format!("{place}: using nftables, with the defaults of {mode} mode"))
    }
}

pub fn unhonoured(config: &Config) -> Vec<String> {
    let settings = &config.settings;
    let mut warnings = Vec::from_iter(config.mode_note());
    let mut ignore = |path: &str, why: &str| {
        if !settings.is_default(path) {
            warnings.push(format!("{}: ignored; {why}", settings.place(path)));
        }
    };
    if config.mode != Mode::Ipvs {
        ignore("ipvs.scheduler", "only ipvs mode reads it");
        ignore("ipvs.udpTimeout", "only ipvs mode reads it");
    } else if config.scheduler == Scheduler::Random {
        ignore("ipvs.scheduler", "it is not rr, wrr, sh or mh, so backends are picked at random");
    }
    if config.mode == Mode::Ipvs && config.conntrack.ipvs_udp.is_none() {
        ignore("ipvs.udpTimeout", "conntrack.udpStreamTimeout is set, and applies instead");
    }
    for (path, why) in NEVER_HONOURED {
        ignore(path, why);
    }
    if config.mode == Mode::Kernelspace {
        ignore("nodePortAddresses", "HNS serves node ports on the node's own addresses");
        ignore("iptables.masqueradeAll", "HNS decides what is masqueraded");
    }
    let (read, unread) = match config.mode {
        Mode::Nftables => ("nftables", "iptables"),
        _ => ("iptables", "nftables"),
    };
    for key in ["masqueradeAll", "masqueradeBit"] {
        let (read, unread) = (format!("{read}.{key}"), format!("{unread}.{key}"));
        if settings.get(&read) != settings.get(&unread) {
            ignore(&unread, &format!("this mode reads {read}"));
        }
    }
    if !config.manifests.is_empty() {
        let why = "--manifests stands in for the API server";
        ignore("clientConnection.kubeconfig", why);
        warnings.extend(config.master.as_ref().map(|_| format!("--master: ignored; {why}")));
    }
    let path = "ipvs.excludeCIDRs";
    for item in settings.list(path).iter().filter(|item| parse_cidr(item.trim()).is_none()) {
        warnings.push(format!(
            "{}: {} is ignored; it is no CIDR",
            settings.place(path),
            quote(item)
        ));
    }
    if config.conntrack.ipvs_udp.is_some() && !settings.is_default("ipvs.udpTimeout") {
        warnings.push(format!(
            "{}: it can only lengthen conntrack's timeout for UDP streams; to shorten that, use \
             conntrack.udpStreamTimeout, and for brief or unanswered flows conntrack.udpTimeout",
            settings.place("ipvs.udpTimeout")
        ));
    }
    let pool = match config.scheduler {
        Scheduler::Random => None,
        Scheduler::RoundRobin => Some(("round robin", ROUND_ROBIN_COUNTERS)),
        Scheduler::HashClient | Scheduler::HashFlow => Some(("the hash", DEFAULT_HASH_TABLES)),
    };
    if let Some((scheduler, size)) = pool {
        warnings.push(format!(
            "{}: {scheduler} serves up to {size} frontends, the oldest Services' \
             first; the others' backends are picked at random",
            settings.place("ipvs.scheduler")
        ));
    }
    warnings.extend(gates::unhonoured(settings));
    let place = settings.place("nodePortAddresses");
    warnings.extend(closed_loopback(config).map(|text| format!("{place}: {text}")));
    warnings
}

/// Only where kube-proxy's nftables mode would serve, or might be expected to.
fn closed_loopback(config: &Config) -> Option<String> {
    let names = |family| config.node_port_addresses.names_loopback(family);
    if config.mode != Mode::Nftables {
        None
    } else if gates::allows_localhost_node_ports(&config.settings) {
        names(Family::V6).then(|| "node ports never answer on ::1; use 127.0.0.1".into())
    } else {
        let gate = gates::LOCALHOST_NODE_PORTS;
        names(Family::V4)
            .then(|| format!("in nftables mode, node ports on 127.0.0.1 need the gate {gate}"))
    }
}

const NEVER_HONOURED: [(&str, &str); 7] = [
    (
        "ipvs.strictARP",
        "Service IPs are on no interface, so the node answers no ARP for them, which is all that \
         MetalLB and kube-vip ask",
    ),
    ("ipvs.tcpTimeout", "use conntrack.tcpEstablishedTimeout"),
    ("ipvs.tcpFinTimeout", "use conntrack.tcpCloseWaitTimeout"),
    ("enableProfiling", "there is no /debug/pprof"),
    ("logging.vmodule", "one verbosity applies to all logs"),
    ("logging.options.json.splitStream", "all logs go to standard error"),
    ("logging.options.text.splitStream", "all logs go to standard error"),
];
