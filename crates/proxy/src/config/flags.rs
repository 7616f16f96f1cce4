//! The flags, and the fields that they set.

use std::{env, net::SocketAddr, path::PathBuf};

use kubelane_daemon::flags::{
    self, Flag,
    Kind::{self, Bool, Duration, Float, Int, List, OptionalText, Repeated, Text},
    Value,
};
use kubelane_daemon::logs::FileOptions;
use kubelane_model::parse_ip;

use super::{ConfigError, Platform, fields, quote, settings::Settings};

/// The text of `--help`, for a command started as `name`.
pub fn help(name: &str) -> String {
    let default = |target: &Target| match target {
        Target::Field(path) => Some(fields::find(path)?.default())
            .filter(|value| !value.is_zero())
            .map(|value| value.to_string()),
        _ => None,
    };
    let groups = GROUPS.iter().map(|(title, flags)| flags::help(title, flags, default));
    format!(
        "Sends the traffic of Kubernetes Services to their pods. Runs on each node, in place of\n\
         kube-proxy, and takes its flags and its configuration file.\n\n\
         Usage: {name} [FLAGS]\n\n  \
         {name} --config /var/lib/kube-proxy/config.conf --hostname-override node-1\n  \
         {name} --kubeconfig kubeconfig --proxy-mode nftables --cluster-cidr 10.244.0.0/16\n\n\
         {}\n\
         kube-proxy's other flags are accepted too; docs/configuration.md lists them.\n",
        groups.collect::<Vec<_>>().join("\n")
    )
}

pub fn all() -> impl Iterator<Item = &'static Flag<Target>> {
    GROUPS.iter().flat_map(|(_, flags)| *flags).chain(UNLISTED).chain(RETIRED)
}

pub struct CommandLine(Vec<(&'static Flag<Target>, Value)>);

impl CommandLine {
    pub fn parse(arguments: &[String]) -> Result<Self, ConfigError> {
        Ok(Self(flags::parse(&all().collect::<Vec<_>>(), arguments)?))
    }

    pub fn is_on(&self, action: Action) -> bool {
        self.get(action) == Some(&Value::Bool(true))
    }

    pub fn text(&self, action: Action) -> Option<String> {
        self.get(action).filter(|value| !value.is_zero()).map(Value::to_string)
    }

    /// If the version is asked for, whether raw.
    pub fn version(&self) -> Result<Option<bool>, ConfigError> {
        let Some(text) = self.text(Action::Version) else { return Ok(None) };
        match flags::parse_bool(&text) {
            Some(asked) => Ok(asked.then_some(false)),
            None if text == "raw" => Ok(Some(true)),
            // kube-proxy takes this as the version to report, and runs.
            None if text.starts_with('v') => Ok(None),
            None => Err(ConfigError::invalid("--version", "expected true, false or raw")),
        }
    }

    /// If a dry run is asked for, whether in JSON.
    pub fn dry_run(&self) -> Result<Option<bool>, ConfigError> {
        let output = self.text(Action::Output);
        let refuse = |flag, problem: &str| Err(ConfigError::invalid(flag, problem));
        if !self.is_on(Action::DryRun) {
            return output.map_or(Ok(None), |_| refuse("--output", "it needs --dry-run"));
        }
        // Whoever adds --dry-run to one of these expects that nothing is written.
        let writers = [Action::Cleanup, Action::InitOnly, Action::WriteConfig];
        if writers.into_iter().any(|action| self.text(action).is_some()) {
            let problem = "it previews a start, not --cleanup, --init-only or --write-config-to";
            return refuse("--dry-run", problem);
        }
        match output.as_deref() {
            None | Some("text") => Ok(Some(false)),
            Some("json") => Ok(Some(true)),
            Some(other) => {
                refuse("--output", &format!("expected text or json, found {}", quote(other)))
            }
        }
    }

    pub fn manifests(&self) -> Result<Vec<PathBuf>, ConfigError> {
        let Some(Value::List(paths)) = self.get(Action::Manifests) else { return Ok(Vec::new()) };
        if paths.iter().any(String::is_empty) {
            return Err(ConfigError::invalid("--manifests", "the path is empty"));
        }
        Ok(paths.iter().map(PathBuf::from).collect())
    }

    /// A service has no console, so with no flag it logs beside the program.
    pub fn log_file(&self, is_service: bool) -> Result<Option<FileOptions>, ConfigError> {
        const NAME: &str = "kubelane.log";
        let text = |name| {
            let given = self.0.iter().find(|(flag, value)| flag.name == name && !value.is_zero());
            given.map(|(_, value)| value.to_string())
        };
        let megabytes = match text("log-file-max-size").map(|text| (text.parse::<u32>(), text)) {
            None | Some((Ok(0), _)) => 20,
            Some((Ok(size), _)) => size,
            Some((Err(_), text)) => {
                let problem = format!("expected megabytes, found {}", quote(&text));
                return Err(ConfigError::invalid("--log-file-max-size", problem));
            }
        };
        let in_folder = || text("log-dir").map(|folder| PathBuf::from(folder).join(NAME));
        let beside = || Some(env::current_exe().ok().filter(|_| is_service)?.with_file_name(NAME));
        let path = text("log-file").map(PathBuf::from).or_else(in_folder).or_else(beside);
        Ok(path.map(|path| FileOptions { path, max_bytes: u64::from(megabytes) << 20 }))
    }

    /// Sets the fields that the flags name. Beside a file, few flags count.
    pub fn apply(
        &self,
        settings: &mut Settings,
        has_file: bool,
        platform: Platform,
        warnings: &mut Vec<String>,
    ) -> Result<(), ConfigError> {
        let nftables = |(flag, value): &(&Flag<_>, Value)| {
            flag.name == "proxy-mode" && value.to_string() == "nftables"
        };
        let section = if self.0.iter().any(nftables) { "nftables" } else { "iptables" };
        for (flag, value) in &self.0 {
            let place = format!("--{}", flag.name);
            let path = match flag.target {
                Target::Field(path) => path.to_owned(),
                Target::OfMode(name) => format!("{section}.{name}"),
                Target::LogFile if platform == Platform::Windows => continue,
                Target::Retired | Target::LogFile => {
                    warnings.push(format!("{place}: has no effect; kube-proxy has retired it"));
                    continue;
                }
                Target::Action(_) | Target::Unused | Target::PortOf(_) => continue,
            };
            if *value == Value::Text(String::new()) {
                continue;
            } else if has_file && !overrides_file(&path) {
                warnings.push(format!("{place}: ignored beside --config; set {path} in the file"));
            } else {
                settings.set(&path, value.clone(), place);
            }
        }
        self.add_ports(settings, has_file, warnings)
    }

    /// The deprecated port flags count only beside a flag that gives an address with no port.
    fn add_ports(
        &self,
        settings: &mut Settings,
        has_file: bool,
        warnings: &mut Vec<String>,
    ) -> Result<(), ConfigError> {
        for (flag, value) in &self.0 {
            let (Target::PortOf(path), Value::Int(port)) = (flag.target, value) else { continue };
            let place = format!("--{}", flag.name);
            match parse_ip(&settings.text(path)).filter(|_| !has_file && *port != 0) {
                Some(ip) => {
                    let refuse = |_| ConfigError::invalid(place, format!("{port} is no port"));
                    let address = SocketAddr::new(ip, u16::try_from(*port).map_err(refuse)?);
                    settings.rewrite(path, Value::Text(address.to_string()));
                }
                None => warnings.push(format!("{place}: ignored; give the port in {path}")),
            }
        }
        Ok(())
    }

    fn get(&self, action: Action) -> Option<&Value> {
        let given = self.0.iter().find(|(flag, _)| flag.target == Target::Action(action));
        given.map(|(_, value)| value)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Field(&'static str),
    /// A field of the section `nftables` in that mode, else of `iptables`.
    OfMode(&'static str),
    /// The port of an address field.
    PortOf(&'static str),
    Action(Action),
    /// kube-proxy does nothing with it either.
    Unused,
    Retired,
    /// Retired, but a Windows service needs it.
    LogFile,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Cleanup,
    Config,
    DryRun,
    Help,
    InitOnly,
    IsServing,
    Manifests,
    Master,
    Output,
    Version,
    WriteConfig,
}

fn overrides_file(path: &str) -> bool {
    matches!(path, "hostnameOverride" | "windowsRunAsService") || path.starts_with("logging.")
}

type Row = Flag<Target>;

const fn field(name: &'static str, kind: Kind, path: &'static str, help: &'static str) -> Row {
    Flag::new(name, kind, Target::Field(path), help)
}

const fn action(name: &'static str, kind: Kind, action: Action, help: &'static str) -> Row {
    Flag::new(name, kind, Target::Action(action), help)
}

const fn retired(name: &'static str, kind: Kind) -> Row {
    Flag::new(name, kind, Target::Retired, "")
}

#[rustfmt::skip]
static GROUPS: &[(&str, &[Row])] = &[
    ("Main flags", &[
        action("config", Text, Action::Config, "A KubeProxyConfiguration file; it wins over most flags"),
        field("kubeconfig", Text, "clientConnection.kubeconfig", "How to reach the API server [the pod's account]"),
        action("master", Text, Action::Master, "The API server's URL, over the kubeconfig's"),
        action("manifests", Repeated, Action::Manifests, "A file or folder in place of an API server; repeatable"),
        field("hostname-override", Text, "hostnameOverride", "This Node's name [the host name]"),
        field("cluster-cidr", Text, "clusterCIDR", "The pods' CIDR, or one of each family"),
        field("proxy-mode", Text, "mode", "Whose defaults: iptables, ipvs or nftables [iptables]"),
    ]),
    ("Do one thing and exit", &[
        action("dry-run", Bool, Action::DryRun, "Print what a start would change, and write nothing"),
        action("output", Text, Action::Output, "With --dry-run: text or json").short('o'),
        action("cleanup", Bool, Action::Cleanup, "Remove Kubelane's rules"),
        action("init-only", Bool, Action::InitOnly, "Set the sysctls"),
        action("is-serving", Bool, Action::IsServing, "Exit with 0 if this container's proxy holds the node"),
        action("write-config-to", Text, Action::WriteConfig, "Write the settings to this file"),
        action("version", OptionalText, Action::Version, "Print the version; =raw adds details"),
        action("help", Bool, Action::Help, "Print this text").short('h'),
    ]),
    ("Traffic", &[
        field("nodeport-addresses", List, "nodePortAddresses", "Where node ports are: CIDRs, primary, localhost, all"),
        field("iptables-localhost-nodeports", Bool, "iptables.localhostNodePorts", "Node ports on 127.0.0.1, in iptables mode"),
        field("bind-address", Text, "bindAddress", "This node's IP, over the Node's"),
        field("detect-local-mode", Text, "detectLocalMode", "Or NodeCIDR, BridgeInterface, InterfaceNamePrefix"),
        field("pod-bridge-interface", Text, "detectLocal.bridgeInterface", "The pods' bridge, for BridgeInterface"),
        field("pod-interface-name-prefix", Text, "detectLocal.interfaceNamePrefix", "How pods' interfaces begin, for InterfaceNamePrefix"),
        Flag::new("masquerade-all", Bool, Target::OfMode("masqueradeAll"), "Masquerade all traffic to cluster IPs"),
        field("iptables-masquerade-bit", Int, "iptables.masqueradeBit", "The mark bit that asks for masquerade"),
        Flag::new("iptables-sync-period", Duration, Target::OfMode("syncPeriod"), "How often the kernel's rules are audited [30s]"),
    ]),
    ("Health, metrics and logs", &[
        field("healthz-bind-address", Text, "healthzBindAddress", "Serves /healthz, /livez and /readyz [0.0.0.0:10256]"),
        field("metrics-bind-address", Text, "metricsBindAddress", "Serves /metrics [127.0.0.1:10249]"),
        field("bind-address-hard-fail", Bool, "bindAddressHardFail", "Exit if either address cannot be bound"),
        field("v", Int, "logging.verbosity", "3 adds debug logs, 5 traces").short('v'),
        field("logging-format", Text, "logging.format", "text or json"),
    ]),
    ("Host (0 leaves a conntrack value as it is)", &[
        field("conntrack-max-per-core", Int, "conntrack.maxPerCore", "Tracked connections for each CPU"),
        field("conntrack-min", Int, "conntrack.min", "Tracked connections, at least"),
        field("conntrack-tcp-timeout-established", Duration, "conntrack.tcpEstablishedTimeout", "Life of an idle TCP connection"),
        field("conntrack-tcp-timeout-close-wait", Duration, "conntrack.tcpCloseWaitTimeout", "Life of a half-closed one"),
        field("conntrack-tcp-be-liberal", Bool, "conntrack.tcpBeLiberal", "Accept TCP packets outside the window"),
        field("conntrack-udp-timeout", Duration, "conntrack.udpTimeout", "Life of an unanswered UDP flow"),
        field("conntrack-udp-timeout-stream", Duration, "conntrack.udpStreamTimeout", "Life of an answered one"),
        field("oom-score-adj", Int, "oomScoreAdj", "From -1000 to 1000"),
    ]),
    ("Windows", &[
        field("network-name", Text, "winkernel.networkName", "The HNS network [KUBE_NETWORK]"),
        field("source-vip", Text, "winkernel.sourceVip", "On an overlay, a spare pod address of this node"),
        field("enable-dsr", Bool, "winkernel.enableDSR", "Direct server return for cluster IPs"),
        field("forward-healthcheck-vip", Bool, "winkernel.forwardHealthCheckVip", "Answer health checks sent to ingress IPs"),
        field("root-hnsendpoint-name", Text, "winkernel.rootHnsEndpointName", "The endpoint that gets them [cbr0]"),
        field("windows-service", Bool, "windowsRunAsService", "Run under the service manager"),
        Flag::new("log-file", Text, Target::LogFile, "Log to this file too"),
        Flag::new("log-dir", Text, Target::LogFile, "Or to kubelane.log in this folder"),
        Flag::new("log-file-max-size", Text, Target::LogFile, "Megabytes at which it is rotated [20]"),
    ]),
];

static UNLISTED: &[Row] = &[
    Flag::new("iptables-min-sync-period", Duration, Target::OfMode("minSyncPeriod"), ""),
    field("ipvs-sync-period", Duration, "ipvs.syncPeriod", ""),
    field("ipvs-min-sync-period", Duration, "ipvs.minSyncPeriod", ""),
    field("ipvs-scheduler", Text, "ipvs.scheduler", ""),
    field("ipvs-exclude-cidrs", List, "ipvs.excludeCIDRs", ""),
    field("ipvs-strict-arp", Bool, "ipvs.strictARP", ""),
    field("ipvs-tcp-timeout", Duration, "ipvs.tcpTimeout", ""),
    field("ipvs-tcpfin-timeout", Duration, "ipvs.tcpFinTimeout", ""),
    field("ipvs-udp-timeout", Duration, "ipvs.udpTimeout", ""),
    field("kube-api-burst", Int, "clientConnection.burst", ""),
    field("kube-api-content-type", Text, "clientConnection.contentType", ""),
    field("kube-api-qps", Float, "clientConnection.qps", ""),
    field("config-sync-period", Duration, "configSyncPeriod", ""),
    field("feature-gates", List, "featureGates", ""),
    field("profiling", Bool, "enableProfiling", ""),
    field("show-hidden-metrics-for-version", Text, "showHiddenMetricsForVersion", ""),
    field("log-flush-frequency", Duration, "logging.flushFrequency", ""),
    field("log-json-info-buffer-size", Text, "logging.options.json.infoBufferSize", ""),
    field("log-json-split-stream", Bool, "logging.options.json.splitStream", ""),
    field("log-text-info-buffer-size", Text, "logging.options.text.infoBufferSize", ""),
    field("log-text-split-stream", Bool, "logging.options.text.splitStream", ""),
    field("vmodule", List, "logging.vmodule", ""),
    Flag::new("healthz-port", Int, Target::PortOf("healthzBindAddress"), ""),
    Flag::new("metrics-port", Int, Target::PortOf("metricsBindAddress"), ""),
    Flag::new("alsologtostderr", Bool, Target::LogFile, ""),
    Flag::new("logtostderr", Bool, Target::LogFile, ""),
    Flag::new("boot-id-file", Text, Target::Unused, ""),
    Flag::new("machine-id-file", Text, Target::Unused, ""),
];

static RETIRED: &[Row] = &[
    retired("add-dir-header", Bool),
    retired("cleanup-ipvs", Bool),
    retired("conntrack-max", Int),
    retired("log-backtrace-at", Text),
    retired("one-output", Bool),
    retired("proxy-port-range", Text),
    retired("resource-container", Text),
    retired("skip-headers", Bool),
    retired("skip-log-headers", Bool),
    retired("stderrthreshold", Text),
    retired("udp-timeout", Duration),
];
