//! kube-proxy's flags and configuration file, resolved into one typed value.

mod fields;
mod file;
mod flags;
mod gates;
mod native;
mod resolve;
#[cfg(test)]
mod tests;
mod warnings;
mod watch;

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use ipnet::IpNet;
pub use kubelane_daemon::settings::ConfigError;
use kubelane_daemon::{files::ReadError, logs, settings::Values};
use kubelane_model::{Capabilities, Family, Scheduler};

pub use fields::flags;
use flags::CommandLine;
pub use flags::{OverriddenFlag, help};
pub use native::{parse, parse_for_any_os};
pub use watch::ConfigFile;

/// Runs every parser on `data`: as a file, and as arguments separated by NUL. Touches no file.
#[doc(hidden)]
pub fn fuzz(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let arguments: Vec<_> = text.split('\0').map(String::from).collect();
    let from_file = ["--config=fuzz".to_owned()];
    for os in [Os::Linux, Os::Windows] {
        for arguments in [&arguments[..], &from_file] {
            let command = parse_with(arguments, os, |_| Ok(text.to_string()));
            let Ok(Command::Run(config)) = command else { continue };
            let written = config.to_yaml();
            match parse_with(&from_file, os, |_| Ok(written.clone())) {
                // A flag can hold a 0 that in a file means the default.
                _ if config.file.is_none() => {}
                Ok(Command::Run(again)) => assert_eq!(again.configz(), config.configz()),
                other => panic!("{other:?} from {written}"),
            }
        }
    }
}

/// What the command line asks for.
#[derive(Debug)]
pub enum Command {
    Help,
    Version { raw: bool },
    IsServing,
    WriteConfig { path: PathBuf, config: Config },
    Cleanup(Config),
    InitOnly(Config),
    DryRun { config: Config, json: bool },
    Preflight { config: Config, json: bool },
    Run(Config),
}

/// The proxy's settings, with the defaults of the configured mode applied.
#[derive(Clone, Debug)]
pub struct Config {
    /// The mode that the settings were written for. On Linux all of them run on nftables.
    pub mode: Mode,
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
    /// If not empty, these stand in for the API server.
    pub manifests: Vec<PathBuf>,
    pub hostname_override: Option<String>,
    /// Overrides the Node's address in its family. Never all zeros.
    pub node_ip: Option<IpAddr>,
    pub healthz_address: SocketAddr,
    pub metrics_address: SocketAddr,
    pub bind_hard_fail: bool,
    pub detect_local: DetectLocal,
    pub node_port_addresses: NodePortAddresses,
    /// Whether 127.0.0.1 may serve node ports, if `node_port_addresses` covers it.
    pub localhost_node_ports: bool,
    /// Whether Services' `externalIPs` are served.
    pub external_ips: bool,
    /// For Services that name none.
    pub scheduler: Scheduler,
    /// A takeover from IPVS leaves the virtual servers in these ranges.
    pub ipvs_excluded: Vec<IpNet>,
    pub masquerade_all: bool,
    /// From 0 to 31.
    pub masquerade_bit: u8,
    /// Drop Service packets that conntrack finds invalid, unless the host is liberal.
    pub drop_invalid: bool,
    /// Keep the iptables chains `KUBE-FORWARD` and `KUBE-MARK-MASQ` in place.
    pub static_chains: bool,
    /// Steer new TCP connections away from backends that do not answer. Never on Windows.
    pub failover: bool,
    pub sync_period: Duration,
    /// Only Windows heeds it.
    pub min_sync_period: Duration,
    pub conntrack: Conntrack,
    /// For a dry run: a privileged `--init-only` will set the sysctls that this process cannot.
    pub assumes_init: bool,
    pub oom_score_adj: i32,
    pub logs: logs::Options,
    pub windows: Windows,
    pub file: Option<ConfigFile>,
    /// One line for each setting that is not honoured.
    pub warnings: Vec<String>,
    pub overridden_flags: Vec<OverriddenFlag>,
    settings: Values,
}

impl Config {
    /// What the proxy does on a data plane that has `capabilities`.
    pub fn restrict(&self, capabilities: Capabilities) -> Capabilities {
        Capabilities {
            external_ips: capabilities.external_ips && self.external_ips,
            default_scheduler: self.scheduler,
            ..capabilities
        }
    }

    /// Whether they say if direct server return is on. Settings written for Linux do not.
    pub fn decides_dsr(&self) -> bool {
        self.mode == Mode::Kernelspace || self.windows.enable_dsr
    }

    /// The settings as a KubeProxyConfiguration file.
    pub fn to_yaml(&self) -> String {
        let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
        serde_saphyr::to_string_with_options(&fields::to_json(&self.settings), options)
            .expect("JSON can be written as YAML")
    }

    /// The body of `/configz`.
    pub fn configz(&self) -> String {
        serde_json::json!({ "kubeproxy.config.k8s.io": fields::to_json(&self.settings) })
            .to_string()
    }

    /// Resolves when the file holds other settings that load. Without a file, never.
    pub fn changed(&self) -> impl Future<Output = PathBuf> + Send + use<> {
        watch::changed(self.file.clone(), watch::POLL)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
    Kernelspace,
}

impl Mode {
    /// The data plane that really runs.
    pub fn data_plane(self) -> &'static str {
        if self == Self::Kernelspace { "kernelspace" } else { "nftables" }
    }
}

/// How to recognise a packet from a pod.
#[derive(Clone, Debug, PartialEq)]
pub enum DetectLocal {
    /// At most one of each family.
    ClusterCidr(Vec<IpNet>),
    NodeCidr,
    Bridge(String),
    InterfacePrefix(String),
}

/// A family of which this names nothing accepts on all its addresses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePortAddresses {
    /// Whether the node's own address of each family is among them.
    pub primary: bool,
    pub cidrs: Vec<IpNet>,
}

impl NodePortAddresses {
    /// Whether loopback is asked for by name, and not only as part of a wider range.
    fn names_loopback(&self, family: Family) -> bool {
        self.cidrs.iter().any(|cidr| family.holds(cidr.addr()) && cidr.addr().is_loopback())
    }
}

/// Zero leaves the host's value alone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established: Duration,
    pub tcp_close_wait: Duration,
    pub tcp_be_liberal: bool,
    pub udp: Duration,
    pub udp_stream: Duration,
    /// In ipvs mode with no `udp_stream`: how long IPVS keeps an idle UDP flow.
    pub ipvs_udp: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Windows {
    pub network_name: Option<String>,
    pub source_vip: Option<IpAddr>,
    /// Names the endpoint whose address is the source VIP. On an overlay it wins over `source_vip`.
    pub source_vip_endpoint: Option<String>,
    pub enable_dsr: bool,
    pub root_hns_endpoint_name: Option<String>,
    pub forward_health_check_vip: bool,
    pub run_as_service: bool,
    /// Never on Linux.
    pub log_file: Option<logs::FileOptions>,
}

pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// The system that settings are read for. It decides the valid modes, and the default one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Os {
    Linux,
    Windows,
}

/// Like [`parse`], for either system, and with `read` giving the text of the file.
pub fn parse_with(
    arguments: &[String],
    os: Os,
    read: impl FnOnce(&Path) -> Result<String, ReadError>,
) -> Result<Command, ConfigError> {
    interpret(&CommandLine::parse(arguments)?, os, read)
}

fn interpret(
    line: &CommandLine,
    os: Os,
    read: impl FnOnce(&Path) -> Result<String, ReadError>,
) -> Result<Command, ConfigError> {
    if line.values.is_on("help") {
        return Ok(Command::Help);
    }
    if let Some(raw) = line.version()? {
        return Ok(Command::Version { raw });
    }
    if line.values.is_on("is-serving") {
        return Ok(Command::IsServing);
    }

    let file = match line.values.optional_text("config").map(PathBuf::from) {
        Some(path) => Some(ConfigFile { text: read(&path)?, path, line: line.clone(), os }),
        None => None,
    };
    let config = load(line, file, os)?;
    if let Some(json) = line.dry_run()? {
        return Ok(match line.values.is_on("preflight") {
            true => Command::Preflight { config, json },
            false => Command::DryRun { config, json },
        });
    }
    Ok(match line.values.optional_text("write-config-to") {
        Some(path) => Command::WriteConfig { path: path.into(), config },
        None if line.values.is_on("cleanup") => Command::Cleanup(config),
        None if line.values.is_on("init-only") => Command::InitOnly(config),
        None => Command::Run(config),
    })
}

fn load(line: &CommandLine, file: Option<ConfigFile>, os: Os) -> Result<Config, ConfigError> {
    let mut warnings = Vec::new();
    let mut settings = match &file {
        Some(file) => file::read(&file.path.to_string_lossy(), &file.text, &mut warnings)?,
        None => Values::new(fields::default),
    };
    let overridden_flags = line.apply(&mut settings, file.is_some(), os, &mut warnings)?;
    let os = resolve::os_of_mode(&settings).filter(|_| line.is_for_any_os).unwrap_or(os);
    let mut config = resolve::resolve(settings, os)?;
    config.file = file;
    config.overridden_flags = overridden_flags;
    config.master = line.values.optional_text("master");
    config.assumes_init = line.values.is_on("assume-init");
    config.manifests = line.manifests()?;
    if line.values.is_given("failover") {
        config.failover &= line.values.is_on("failover");
    }
    if os == Os::Windows {
        if line.values.is_on("failover") {
            warnings.push("--failover: ignored; HNS has no failover".into());
        }
        config.windows.source_vip_endpoint = line.values.optional_text("source-vip-endpoint");
        config.windows.log_file = line.log_file(config.windows.run_as_service)?;
    }
    warnings.extend(warnings::unhonoured(&config));
    config.warnings = warnings;
    Ok(config)
}
