//! The host's settings: sysctls, the OOM score and the limit on open files.

use std::{
    fs::{self, OpenOptions},
    io::{self, ErrorKind, Write},
    path::PathBuf,
    thread::available_parallelism,
};

use kubelane_model::Family;
use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities},
};

use crate::{
    config::{Config, Mode},
    network::NodeNetwork,
    traffic::ConntrackFill,
};

/// A file system with `proc` and `sys` in it.
pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn real() -> Self {
        Self::at("/")
    }

    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// `--init-only`: every sysctl that the proxy would set, so that it can run unprivileged.
    pub fn prepare(&self, config: &Config) {
        self.set_sysctls(config);
        if NodeNetwork::new(config, None).family(Family::V4).loopback_node_ports
            && let Err(error) = self.route_localnet()
        {
            tracing::warn!("{error}");
        }
    }

    /// Writes only what differs, so it needs no privilege once an init container has run it.
    ///
    /// One that cannot be set keeps the host's value, with a warning. After a reboot, a proxy or an
    /// init container that failed would leave the node with no Services at all.
    pub fn set_sysctls(&self, config: &Config) {
        for sysctl in self.sysctls(config) {
            if let Err(error) = self.set(&sysctl) {
                tracing::warn!("{error}");
            }
        }
    }

    /// Those that differ from what is asked for, but for [`Self::localnet_sysctl`].
    pub fn sysctls(&self, config: &Config) -> Vec<Sysctl> {
        let (conntrack, mut sysctls) = (&config.conntrack, Vec::new());
        let mut want =
            |path: &str, value, off: &str| sysctls.extend(self.differing(path, value, off));
        if conntrack.max_per_core > 0 {
            let scaled = u64::from(conntrack.max_per_core) * self.cpus();
            let max = scaled.max(conntrack.min.into()).min(i32::MAX as u64) as i64;
            let off = &setting("conntrack.maxPerCore", "conntrack-max-per-core", "0");
            want(&format!("{CONNTRACK}max"), max, off);
            if !self.read(HASH_SIZE).is_ok_and(|size| size >= max / 4) {
                want(HASH_SIZE, max / 4, off);
            }
        }
        for (name, field, timeout) in [
            ("tcp_timeout_established", "tcpEstablishedTimeout", conntrack.tcp_established),
            ("tcp_timeout_close_wait", "tcpCloseWaitTimeout", conntrack.tcp_close_wait),
            ("udp_timeout", "udpTimeout", conntrack.udp),
            ("udp_timeout_stream", "udpStreamTimeout", conntrack.udp_stream),
        ] {
            if !timeout.is_zero() {
                let flag = format!("conntrack-{}", name.replace('_', "-"));
                let off = setting(&format!("conntrack.{field}"), &flag, "0s");
                want(&format!("{CONNTRACK}{name}"), timeout.as_secs().max(1) as i64, &off);
            }
        }
        if conntrack.tcp_be_liberal {
            let off = setting("conntrack.tcpBeLiberal", "conntrack-tcp-be-liberal", "false");
            want(&format!("{CONNTRACK}tcp_be_liberal"), 1, &off);
        }
        // IPVS's timeout was for Services alone, and this one is for every flow of the node. So it
        // is never made shorter.
        let stream = format!("{CONNTRACK}udp_timeout_stream");
        if let Some(least) = conntrack.ipvs_udp.map(|timeout| timeout.as_secs() as i64)
            && let Some(old) = self.read(&stream).ok().filter(|old| *old < least)
        {
            let (field, flag) = ("conntrack.udpStreamTimeout", "conntrack-udp-timeout-stream");
            want(&stream, least, &setting(field, flag, &format!("{old}s")));
        }
        // kube-proxy sets it in this mode alone, and not for IPv6 (pkg/proxy/ipvs/proxier.go).
        if config.mode == Mode::Ipvs {
            want(IP_FORWARD, 1, &setting("mode", "proxy-mode", "iptables"));
        }
        sysctls
    }

    /// None until the kernel has loaded conntrack.
    pub fn conntrack_fill(&self) -> Option<ConntrackFill> {
        let read = |name| self.read(&format!("{CONNTRACK}{name}")).ok()?.try_into().ok();
        Some(ConntrackFill { entries: read("count")?, limit: read("max")? })
    }

    /// Whether conntrack accepts packets outside the TCP window, whoever asked it to.
    pub fn tcp_is_liberal(&self) -> bool {
        self.read(&format!("{CONNTRACK}tcp_be_liberal")).is_ok_and(|value| value != 0)
    }

    /// Lets connections to 127.0.0.1 leave the host, for node ports there.
    ///
    /// It also opens loopback to the network, so the rule that drops such packets must be in first.
    pub fn route_localnet(&self) -> Result<(), HostError> {
        self.localnet_sysctl().iter().try_for_each(|sysctl| self.set(sysctl))
    }

    /// None if it is set already.
    pub fn localnet_sysctl(&self) -> Option<Sysctl> {
        let off = setting("iptables.localhostNodePorts", "iptables-localhost-nodeports", "false");
        let off = format!("{off}, or in nftables mode by no localhost in nodePortAddresses");
        self.differing("proc/sys/net/ipv4/conf/all/route_localnet", 1, &off)
    }

    /// Fails as a write would for lack of the file or the right, and writes nothing.
    pub fn may_set(&self, sysctl: &Sysctl) -> Result<(), HostError> {
        accessat(CWD, self.root.join(&sysctl.path), Access::WRITE_OK, AtFlags::EACCESS)
            .map_err(|cause| self.failure(sysctl, cause.into()))
    }

    /// The proxy works without it, so a failure is only logged.
    pub fn set_oom_score(&self, score: i32) {
        if self.read(OOM_SCORE).ok() != Some(score.into())
            && let Err(error) = self.write(OOM_SCORE, score.into())
        {
            tracing::warn!(%error, score, "{NO_OOM_SCORE}");
        }
    }

    /// The warning that [`Self::set_oom_score`] would give.
    pub fn oom_score_warning(&self, score: i32) -> Option<String> {
        let lowers = self.read(OOM_SCORE).is_ok_and(|old| i64::from(score) < old);
        let may = capabilities(None).ok()?.effective.contains(CapabilitySet::SYS_RESOURCE);
        (lowers && !may).then(|| NO_OOM_SCORE.into())
    }

    /// All of the host's, whatever share this process may use.
    fn cpus(&self) -> u64 {
        let list = fs::read_to_string(self.root.join("sys/devices/system/cpu/online"));
        (list.ok().and_then(|list| count_cpus(&list)))
            .unwrap_or_else(|| available_parallelism().map_or(1, |count| count.get() as u64))
    }

    fn differing(&self, path: &str, value: i64, off: &str) -> Option<Sysctl> {
        let old = self.read(path).ok();
        (old != Some(value)).then(|| Sysctl { path: path.into(), old, value, off: off.into() })
    }

    fn set(&self, sysctl: &Sysctl) -> Result<(), HostError> {
        self.write(&sysctl.path, sysctl.value).map_err(|cause| self.failure(sysctl, cause))
    }

    fn failure(&self, Sysctl { path, value, off, .. }: &Sysctl, cause: io::Error) -> HostError {
        let fix = match cause.kind() {
            ErrorKind::NotFound => "load the nf_conntrack module",
            ErrorKind::InvalidInput => "choose a smaller value",
            ErrorKind::ReadOnlyFilesystem => {
                "set it on the host, or with --init-only in a privileged container"
            }
            _ => "run as root in a privileged container on the host's network",
        };
        let fix = format!("{fix}, or do without by {off}");
        HostError { path: self.root.join(path), value: *value, cause, fix }
    }

    fn write(&self, path: &str, value: i64) -> io::Result<()> {
        let path = self.root.join(path);
        let mut file = OpenOptions::new().write(true).truncate(true).open(&path)?;
        file.write_all(value.to_string().as_bytes())?;
        tracing::info!(path = %path.display(), value, "changed a kernel setting");
        Ok(())
    }

    fn read(&self, path: &str) -> io::Result<i64> {
        fs::read_to_string(self.root.join(path))?.trim().parse().map_err(io::Error::other)
    }
}

/// A kernel setting that must change.
pub struct Sysctl {
    path: String,
    /// None if it cannot be read.
    pub old: Option<i64>,
    pub value: i64,
    /// The setting that does without the write.
    off: String,
}

impl Sysctl {
    /// As `sysctl` spells it; for a module's parameter, its file.
    pub fn name(&self) -> String {
        let dotted = self.path.strip_prefix("proc/sys/").map(|name| name.replace('/', "."));
        dotted.unwrap_or_else(|| format!("/{}", self.path))
    }
}

/// Each health check node port takes a socket for each address, and the usual soft limit is 1,024.
pub fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// The cause is part of the message, so that the fix can follow it.
#[derive(Debug, thiserror::Error)]
#[error("cannot set {} to {value}: {cause}; {fix}", path.display())]
pub struct HostError {
    path: PathBuf,
    value: i64,
    cause: io::Error,
    fix: String,
}

/// Names both spellings, since the flag is ignored beside `--config`.
fn setting(field: &str, flag: &str, value: &str) -> String {
    format!("\"{field}: {value}\" in the configuration file (with no file, --{flag}={value})")
}

/// Counts a list such as `0-3,8`.
fn count_cpus(list: &str) -> Option<u64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(u64::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    list.trim().split(',').map(count).sum()
}

const OOM_SCORE: &str = "proc/self/oom_score_adj";
const NO_OOM_SCORE: &str = "cannot set the OOM score; it takes CAP_SYS_RESOURCE";
const CONNTRACK: &str = "proc/sys/net/netfilter/nf_conntrack_";
const IP_FORWARD: &str = "proc/sys/net/ipv4/ip_forward";
const HASH_SIZE: &str = "sys/module/nf_conntrack/parameters/hashsize";

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::testing::config;

    /// Prepares a host of 8 CPUs whose settings are all 7, and lists those that changed.
    fn changes(flags: &str) -> String {
        let root = TempDir::new().unwrap();
        let conntrack = [
            "max",
            "tcp_timeout_established",
            "tcp_timeout_close_wait",
            "tcp_be_liberal",
            "udp_timeout",
            "udp_timeout_stream",
        ];
        let mut paths = conntrack.map(|name| format!("{CONNTRACK}{name}")).to_vec();
        let localnet = "proc/sys/net/ipv4/conf/all/route_localnet";
        paths.extend([HASH_SIZE, localnet, IP_FORWARD].map(String::from));
        paths.iter().for_each(|path| put(&root, path, "7\n"));
        put(&root, "sys/devices/system/cpu/online", "0-5,8,10\n");
        Host::at(root.path()).prepare(&config(flags));
        let changed = paths.iter().filter_map(|path| {
            let value = fs::read_to_string(root.path().join(path)).unwrap();
            let name = path.trim_start_matches(CONNTRACK).rsplit('/').next().unwrap();
            (value != "7\n").then(|| format!("{name}={value}"))
        });
        changed.collect::<Vec<_>>().join(" ")
    }

    fn put(root: &TempDir, path: &str, text: &str) {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn the_defaults_are_kube_proxys() {
        assert_eq!(
            changes(""),
            "max=262144 tcp_timeout_established=86400 tcp_timeout_close_wait=3600 \
             hashsize=65536 route_localnet=1"
        );
    }

    #[test]
    fn only_what_is_asked_for_and_differs_is_written() {
        let nothing = "--proxy-mode=nftables --conntrack-max-per-core=0 \
            --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0";
        for (flags, wanted) in [
            ("", ""),
            ("--conntrack-udp-timeout=7s", ""),
            ("--conntrack-udp-timeout-stream=2m", "udp_timeout_stream=120"),
            ("--conntrack-tcp-be-liberal", "tcp_be_liberal=1"),
            ("--conntrack-max-per-core=1", "max=131072 hashsize=32768"),
            // The hash table is never made smaller.
            ("--conntrack-max-per-core=1 --conntrack-min=0", "max=8"),
            ("--proxy-mode=iptables --nodeport-addresses=primary", ""),
            ("--proxy-mode=ipvs", "udp_timeout_stream=300 ip_forward=1"),
            ("--proxy-mode=ipvs --ipvs-udp-timeout=9s", "udp_timeout_stream=9 ip_forward=1"),
            ("--proxy-mode=ipvs --ipvs-udp-timeout=3s", "ip_forward=1"),
            ("--proxy-mode=ipvs --conntrack-udp-timeout-stream=7s", "ip_forward=1"),
            ("--ipvs-udp-timeout=9s", ""),
        ] {
            assert_eq!(changes(&format!("{nothing} {flags}")), wanted, "{flags}");
        }
    }

    #[test]
    fn a_failure_names_the_setting_and_the_fix() {
        let root = TempDir::new().unwrap();
        let host = Host::at(root.path());
        let error = host.set(&host.sysctls(&config(""))[0]).unwrap_err().to_string();
        for part in ["nf_conntrack_max", "load the nf_conntrack module", "max-per-core=0"] {
            assert!(error.contains(part), "{error}");
        }
    }

    #[test]
    fn each_fix_works_as_a_flag_and_in_a_file() {
        let root = TempDir::new().unwrap();
        let host = Host::at(root.path());
        let all = "--conntrack-tcp-be-liberal --conntrack-udp-timeout=1s \
                   --conntrack-udp-timeout-stream=1s";
        let sysctls = host.sysctls(&config(all));
        let (mut flags, mut fields) = (all.to_owned(), String::new());
        for Sysctl { off, .. } in &sysctls {
            flags += &format!(" {}", off.rsplit(' ').next().unwrap().trim_end_matches(')'));
            fields += &off.split('"').nth(1).unwrap().replace("conntrack.", "\n  ");
        }
        let head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration";
        put(&root, "config.conf", &format!("{head}\nconntrack:{fields}"));
        for flags in [flags, format!("--config={}/config.conf", root.path().display())] {
            let fixed = config(&flags);
            assert!(host.sysctls(&fixed).is_empty(), "{flags} {fields}");
            assert!(!fixed.warnings.concat().contains("unknown"), "{:?}", fixed.warnings);
        }
    }

    #[test]
    fn the_oom_score_is_best_effort() {
        let root = TempDir::new().unwrap();
        let host = Host::at(root.path());
        host.set_oom_score(-999);
        put(&root, "proc/self/oom_score_adj", "0\n");
        host.set_oom_score(-999);
        assert_eq!(host.read("proc/self/oom_score_adj").unwrap(), -999);
    }
}
