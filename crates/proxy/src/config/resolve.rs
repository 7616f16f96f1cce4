//! Checks the settings against each other, and gives them types.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use kubelane_daemon::{GoDuration, flags::Value, logs, settings::Values};
use kubelane_model::{Family, Scheduler, parse_cidr, parse_ip, quote};

use super::{
    Config, ConfigError, Conntrack, DetectLocal, Mode, NodePortAddresses, Os, Windows,
    fields::{gate, module_level},
    gates,
};

pub fn resolve(mut settings: Values, os: Os) -> Result<Config, ConfigError> {
    let mode = mode(&mut settings, os)?;
    let (sync_period, min_sync_period) = sync_period(&mut settings, mode)?;
    let bind_address = ip(&settings, "bindAddress")?.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let (any, loopback) = default_hosts(&settings, bind_address);
    let healthz_address = listen_address(&mut settings, "healthzBindAddress", any, 10256)?;
    let metrics_address = listen_address(&mut settings, "metricsBindAddress", loopback, 10249)?;
    check_unused(&settings)?;
    if mode == Mode::Nftables && settings.list("nodePortAddresses").is_empty() {
        settings.rewrite("nodePortAddresses", Value::List(vec!["primary".into()]));
    }

    let masquerade = if mode == Mode::Nftables { "nftables" } else { "iptables" };
    let conntrack = conntrack(&settings, mode)?;
    let node_port_addresses = node_port_addresses(&settings)?;
    let like_iptables = matches!(mode, Mode::Iptables | Mode::Ipvs);
    Ok(Config {
        mode,
        kubeconfig: settings.optional_text("clientConnection.kubeconfig").map(Into::into),
        master: None,
        manifests: Vec::new(),
        hostname_override: hostname(&settings)?,
        node_ip: Some(bind_address).filter(|ip| !ip.is_unspecified()),
        healthz_address,
        metrics_address,
        bind_hard_fail: settings.is_on("bindAddressHardFail"),
        detect_local: detect_local(&settings)?,
        localhost_node_ports: match mode {
            Mode::Iptables => settings.is_on("iptables.localhostNodePorts"),
            Mode::Nftables => {
                gates::allows_localhost_node_ports(&settings)
                    && node_port_addresses.names_loopback(Family::V4)
            }
            Mode::Ipvs | Mode::Kernelspace => false,
        },
        node_port_addresses: match mode {
            Mode::Kernelspace => NodePortAddresses::default(),
            _ => node_port_addresses,
        },
        external_ips: gates::allows_external_ips(&settings),
        scheduler: scheduler(&settings, mode),
        ipvs_excluded: (settings.list("ipvs.excludeCIDRs").iter())
            .filter_map(|it| parse_cidr(it.trim()))
            .collect(),
        masquerade_all: settings.is_on(&format!("{masquerade}.masqueradeAll")),
        masquerade_bit: settings.number(&format!("{masquerade}.masqueradeBit"), 0, 31)? as u8,
        drop_invalid: like_iptables,
        static_chains: like_iptables,
        failover: os == Os::Linux,
        sync_period,
        min_sync_period,
        conntrack,
        assumes_init: false,
        oom_score_adj: settings.number("oomScoreAdj", -1000, 1000)?,
        logs: logs::Options::read(&settings, "logging.format", "logging.verbosity")?,
        windows: windows(&settings)?,
        file: None,
        warnings: Vec::new(),
        overridden_flags: Vec::new(),
        settings,
    })
}

/// Random unless `ipvs.scheduler` applies, and names one that can be honoured.
fn scheduler(settings: &Values, mode: Mode) -> Scheduler {
    match settings.text("ipvs.scheduler").trim() {
        _ if mode != Mode::Ipvs => Scheduler::Random,
        "rr" | "wrr" => Scheduler::RoundRobin,
        "sh" => Scheduler::HashClient,
        // kube-proxy has IPVS hash the client's port too.
        "mh" => Scheduler::HashFlow,
        _ => Scheduler::Random,
    }
}

/// The system that the settings were written for, if they name a mode.
pub fn os_of_mode(settings: &Values) -> Option<Os> {
    let mode = settings.optional_text("mode")?;
    Some(if mode == "kernelspace" { Os::Windows } else { Os::Linux })
}

fn mode(settings: &mut Values, os: Os) -> Result<Mode, ConfigError> {
    let (default, expected) = match os {
        Os::Linux => ("iptables", "iptables, ipvs or nftables on Linux"),
        Os::Windows => ("kernelspace", "kernelspace on Windows"),
    };
    if !settings.is_given("mode") {
        settings.rewrite("mode", Value::Text(default.into()));
    }
    match (settings.text("mode").as_str(), os) {
        ("iptables", Os::Linux) => Ok(Mode::Iptables),
        ("ipvs", Os::Linux) => Ok(Mode::Ipvs),
        ("nftables", Os::Linux) => Ok(Mode::Nftables),
        ("kernelspace", Os::Windows) => Ok(Mode::Kernelspace),
        (other, _) => Err(settings.mismatch("mode", expected, other)),
    }
}

fn sync_period(settings: &mut Values, mode: Mode) -> Result<(Duration, Duration), ConfigError> {
    let (section, least_seconds) = match mode {
        Mode::Nftables => ("nftables", 1),
        Mode::Ipvs if is_from_file(settings) => ("ipvs", 0),
        Mode::Ipvs => ("ipvs", 1),
        Mode::Iptables | Mode::Kernelspace => ("iptables", 1),
    };
    let paths = |section| ["syncPeriod", "minSyncPeriod"].map(|key| format!("{section}.{key}"));
    // The other modes' periods mean nothing, and kube-proxy shows them as zero.
    for other in ["iptables", "ipvs", "nftables"].into_iter().filter(|other| *other != section) {
        for path in paths(other) {
            settings.rewrite(&path, Value::Duration(GoDuration(0)));
        }
    }
    let [path, least_path] = paths(section);
    for (path, seconds) in [(&path, 30), (&least_path, least_seconds)] {
        if !settings.is_given(path) {
            settings.rewrite(path, Value::Duration(GoDuration(seconds * 1_000_000_000)));
        }
    }
    let (period, least) = (settings.period(&path)?, settings.duration(&least_path)?);
    if period < least {
        let (period, least) = (settings.text(&path), settings.text(&least_path));
        return Err(settings.refuse(&path, format!("{period} is below minSyncPeriod, {least}")));
    }
    Ok((period, least))
}

/// Every file has a kind, and no flag sets one.
fn is_from_file(settings: &Values) -> bool {
    settings.is_given("kind")
}

fn default_hosts(settings: &Values, bind_address: IpAddr) -> (IpAddr, IpAddr) {
    if bind_address.is_ipv6() && is_from_file(settings) {
        return (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into());
    }
    (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into())
}

fn listen_address(
    settings: &mut Values,
    path: &str,
    host: IpAddr,
    port: u16,
) -> Result<SocketAddr, ConfigError> {
    let text = settings.text(path);
    let address = match parse_ip(&text) {
        Some(ip) => Some(SocketAddr::new(ip, port)),
        None if text.is_empty() => Some(SocketAddr::new(host, port)),
        None => text.parse().ok().filter(|address: &SocketAddr| address.port() != 0),
    };
    let expected = format!("an address such as 0.0.0.0:{port} or [::]:{port}");
    let address = address.ok_or_else(|| settings.mismatch(path, &expected, &text))?;
    settings.rewrite(path, Value::Text(address.to_string()));
    Ok(address)
}

/// These have no effect here, but kube-proxy would refuse them after a rollback.
fn check_unused(settings: &Values) -> Result<(), ConfigError> {
    settings.period("configSyncPeriod")?;
    settings.count("clientConnection.burst")?;
    let check = |path, expected, good: fn(&str) -> bool| {
        let bad = settings.list(path).into_iter().find(|item| !item.is_empty() && !good(item));
        bad.map_or(Ok(()), |item| Err(settings.mismatch(path, expected, &item)))
    };
    check("featureGates", "Name=true or Name=false", |item| gate(item).is_some())?;
    check("logging.vmodule", "pattern=N", |item| module_level(item).is_some())
}

fn hostname(settings: &Values) -> Result<Option<String>, ConfigError> {
    let Some(name) = settings.optional_text("hostnameOverride") else { return Ok(None) };
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let trimmed = name.trim();
    if (1..=253).contains(&trimmed.len()) && trimmed.chars().all(allowed) {
        return Ok(Some(trimmed.to_lowercase()));
    }
    Err(settings.mismatch("hostnameOverride", "the name of a Node", &name))
}

fn detect_local(settings: &Values) -> Result<DetectLocal, ConfigError> {
    let interface = |path: &str| match settings.optional_text(path) {
        None => Err(settings.refuse("detectLocalMode", format!("this mode needs {path}"))),
        Some(name) if name.len() > 15 || name.contains(char::is_control) => {
            Err(settings.mismatch(path, "an interface name of at most 15 bytes", &name))
        }
        Some(name) => Ok(name),
    };
    match settings.text("detectLocalMode").as_str() {
        "ClusterCIDR" => cluster_cidrs(settings).map(DetectLocal::ClusterCidr),
        "NodeCIDR" => Ok(DetectLocal::NodeCidr),
        "BridgeInterface" => interface("detectLocal.bridgeInterface").map(DetectLocal::Bridge),
        "InterfaceNamePrefix" => {
            interface("detectLocal.interfaceNamePrefix").map(DetectLocal::InterfacePrefix)
        }
        other => {
            let expected = "ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix";
            Err(settings.mismatch("detectLocalMode", expected, other))
        }
    }
}

fn cluster_cidrs(settings: &Values) -> Result<Vec<IpNet>, ConfigError> {
    let Some(text) = settings.optional_text("clusterCIDR") else { return Ok(Vec::new()) };
    let refuse = |item| settings.mismatch("clusterCIDR", "a CIDR such as 10.0.0.0/16", item);
    let cidrs = text.split(',').map(|item| parse_cidr(item.trim()).ok_or_else(|| refuse(item)));
    let cidrs = cidrs.collect::<Result<Vec<_>, _>>()?;
    for family in Family::ALL {
        if cidrs.iter().filter(|cidr| family.holds(cidr.addr())).count() > 1 {
            let problem = format!("has two {family} CIDRs; give one, or one of each family");
            return Err(settings.refuse("clusterCIDR", problem));
        }
    }
    Ok(cidrs)
}

fn node_port_addresses(settings: &Values) -> Result<NodePortAddresses, ConfigError> {
    let path = "nodePortAddresses";
    let (items, mut addresses) = (settings.list(path), NodePortAddresses::default());
    for (index, item) in items.iter().enumerate() {
        let is_keyword = ["primary", "localhost", "all"].contains(&item.as_str());
        if is_keyword && items[..index].contains(item) {
            return Err(settings.refuse(path, format!("names {} twice", quote(item))));
        }
        let ranges: &[&str] = match item.as_str() {
            "primary" => &[],
            "localhost" => &["127.0.0.0/8", "::1/128"],
            "all" => &["0.0.0.0/0", "::/0"],
            cidr => &[cidr],
        };
        addresses.primary |= item == "primary";
        for range in ranges {
            let expected = "a CIDR such as 10.0.0.0/16, or primary, localhost or all";
            let cidr = parse_cidr(range.trim());
            addresses.cidrs.push(cidr.ok_or_else(|| settings.mismatch(path, expected, item))?);
        }
    }
    Ok(addresses)
}

fn conntrack(settings: &Values, mode: Mode) -> Result<Conntrack, ConfigError> {
    let udp_stream = settings.duration("conntrack.udpStreamTimeout")?;
    let mut ipvs_udp = None;
    if mode == Mode::Ipvs && udp_stream.is_zero() {
        let given = settings.duration("ipvs.udpTimeout")?;
        ipvs_udp = Some(if given.is_zero() { IPVS_UDP_TIMEOUT } else { given });
    }
    Ok(Conntrack {
        max_per_core: settings.count("conntrack.maxPerCore")?,
        min: settings.count("conntrack.min")?,
        tcp_established: settings.duration("conntrack.tcpEstablishedTimeout")?,
        tcp_close_wait: settings.duration("conntrack.tcpCloseWaitTimeout")?,
        tcp_be_liberal: settings.is_on("conntrack.tcpBeLiberal"),
        udp: settings.duration("conntrack.udpTimeout")?,
        udp_stream,
        ipvs_udp,
    })
}

fn windows(settings: &Values) -> Result<Windows, ConfigError> {
    Ok(Windows {
        network_name: settings.optional_text("winkernel.networkName"),
        source_vip: source_vip(settings)?,
        source_vip_endpoint: None,
        enable_dsr: settings.is_on("winkernel.enableDSR"),
        root_hns_endpoint_name: settings.optional_text("winkernel.rootHnsEndpointName"),
        forward_health_check_vip: settings.is_on("winkernel.forwardHealthCheckVip"),
        run_as_service: settings.is_on("windowsRunAsService"),
        log_file: None,
    })
}

/// Where Calico has left two endpoints of one name, start scripts give both addresses.
fn source_vip(settings: &Values) -> Result<Option<IpAddr>, ConfigError> {
    let path = "winkernel.sourceVip";
    let all: Option<Vec<_>> = settings.text(path).split_whitespace().map(parse_ip).collect();
    all.map_or_else(|| ip(settings, path), |all| Ok(all.first().copied()))
}

fn ip(settings: &Values, path: &str) -> Result<Option<IpAddr>, ConfigError> {
    let Some(text) = settings.optional_text(path) else { return Ok(None) };
    parse_ip(text.trim()).map(Some).ok_or_else(|| settings.mismatch(path, "an IP address", &text))
}

/// The kernel's default.
const IPVS_UDP_TIMEOUT: Duration = Duration::from_secs(300);
