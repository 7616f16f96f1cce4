mod manual;
#[cfg(target_os = "linux")]
mod upstream;

use kubelane_model::samples::{ip, net, seeded};
use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

pub const HEAD: &str =
    "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

/// `file` is what `--config` finds.
fn command(flags: &str, file: &str, os: Os) -> Result<Command, String> {
    let arguments: Vec<_> = flags.split_whitespace().map(String::from).collect();
    parse_with(&arguments, os, |_| Ok(file.into())).map_err(|error| error.to_string())
}

fn load(flags: &str, file: &str) -> Result<Config, String> {
    command(flags, file, Os::Linux).map(|command| match command {
        Command::Run(config) => config,
        other => panic!("{other:?}"),
    })
}

fn from_flags(flags: &str) -> Config {
    load(flags, "").unwrap()
}

/// `body` begins at line 3 of the file `f`.
fn from_file(body: &str) -> Config {
    load("--config=f", &format!("{HEAD}{body}")).unwrap()
}

#[test]
fn only_a_dry_run_takes_the_flags_kubeconfig_over_the_files() {
    let file = format!("{HEAD}mode: nftables\nclientConnection: {{kubeconfig: /in/the/pod}}");
    for (flags, kubeconfig, warnings) in [
        ("--kubeconfig=mine --dry-run", "mine", 0),
        ("--kubeconfig=mine --dry-run --preflight", "mine", 0),
        ("--dry-run", "/in/the/pod", 0),
        ("--kubeconfig=mine --dry-run=false", "/in/the/pod", 1),
    ] {
        let command = command(&format!("--config=f {flags}"), &file, Os::Linux).unwrap();
        let (Command::Run(config)
        | Command::DryRun { config, .. }
        | Command::Preflight { config, .. }) = command
        else {
            panic!("{command:?}")
        };
        assert_eq!((config.kubeconfig, config.warnings.len()), (Some(kubeconfig.into()), warnings));
    }
}

#[test]
fn a_flag_of_the_dry_run_never_starts_the_proxy() {
    for flag in ["--preflight", "--assume-init"] {
        assert!(load(flag, "").unwrap_err().contains("it needs --dry-run"), "{flag}");
    }
}

#[test]
fn the_mode_decides_the_defaults() {
    let all = NodePortAddresses::default();
    let primary = NodePortAddresses { primary: true, cidrs: Vec::new() };
    for (flags, mode, addresses, [localhost, invalid, chains]) in [
        ("", Mode::Iptables, &all, [true; 3]),
        ("--proxy-mode=ipvs", Mode::Ipvs, &all, [false, true, true]),
        ("--proxy-mode=nftables", Mode::Nftables, &primary, [false; 3]),
    ] {
        let config = from_flags(flags);
        assert_eq!((config.mode, &config.node_port_addresses), (mode, addresses), "{flags}");
        let found = [config.localhost_node_ports, config.drop_invalid, config.static_chains];
        assert_eq!(found, [localhost, invalid, chains], "{flags}");
    }
}

#[test]
fn only_the_section_of_the_mode_is_read() {
    let sections = "iptables: {masqueradeAll: true, masqueradeBit: 1, syncPeriod: 1m}\n\
                    ipvs: {syncPeriod: 2m}\n\
                    nftables: {masqueradeBit: 3, syncPeriod: 3m}\n";
    for (mode, wanted) in
        [("''", (true, 1, 60)), ("ipvs", (true, 1, 120)), ("nftables", (false, 3, 180))]
    {
        let config = from_file(&format!("{sections}mode: {mode}"));
        let found = (config.masquerade_all, config.masquerade_bit, config.sync_period.as_secs());
        assert_eq!(found, wanted, "{mode}");
    }
}

#[test]
fn zero_is_the_default_except_where_null_is() {
    let body = |number: &str, time: &str, switch: &str| {
        from_file(&format!(
            "oomScoreAdj: {number}\n\
             conntrack: {{maxPerCore: {number}, min: {number}, \
                          tcpEstablishedTimeout: {time}, tcpCloseWaitTimeout: {time}}}\n\
             iptables: {{masqueradeBit: {number}, localhostNodePorts: {switch}, syncPeriod: {time}}}"
        ))
    };
    assert_eq!(body("null", "~", "").configz(), from_flags("").configz());
    let zero = body("0", "0s", "false");
    assert_eq!(zero.conntrack, Conntrack::default());
    assert_eq!((zero.oom_score_adj, zero.masquerade_bit, zero.localhost_node_ports), (0, 0, false));
    assert_eq!(zero.sync_period, Duration::from_secs(30));
}

#[test]
fn the_file_wins_over_all_but_a_few_flags() {
    let flags = "--config=f --kubeconfig=k --cluster-cidr=10.0.0.0/8 --hostname-override=Flag \
                 -v4 --logging-format=json --master=https://api";
    let file = format!("{HEAD}mode: nftables\nhostnameOverride: file\nclusterCIDR: 10.1.0.0/16");
    let config = load(flags, &file).unwrap();
    assert_eq!(config.kubeconfig, None);
    assert_eq!(config.detect_local, DetectLocal::ClusterCidr(vec![net("10.1.0.0/16")]));
    assert_eq!(config.hostname_override.as_deref(), Some("flag"));
    assert_eq!(config.master.as_deref(), Some("https://api"));
    assert_eq!(config.logs, logs::Options { format: logs::Format::Json, verbosity: 4 });
    assert_eq!(config.warnings.len(), 2);
    assert!(config.warnings[0].starts_with("--kubeconfig: ignored beside --config"));
}

#[test]
fn yaml_reads_as_kubernetes_reads_it() {
    for (body, plain) in [
        ("bindAddressHardFail: yes", "bindAddressHardFail: true"),
        ("conntrack: {min: 0x10}", "conntrack:\n  min: 16"),
        ("conntrack: {min: 1e+06}", "conntrack: {min: 1000000}"),
        ("logging: {flushFrequency: 1000000000}", "logging: {flushFrequency: 1s}"),
        ("oomScoreAdj: 1\noomScoreAdj: 2", "oomScoreAdj: 2"),
        ("a: &a {syncPeriod: 9s}\niptables: {<<: *a}", "iptables: {syncPeriod: 9s}"),
        ("Mode: ipvs\niptables:\n---\nmode: ipvs", ""),
        ("metricsBindAddress: 0.0.0.0", "metricsBindAddress: 0.0.0.0:10249"),
    ] {
        assert_eq!(from_file(body).configz(), from_file(plain).configz(), "{body}");
    }
    let config = from_file("bindAddress: fd00::1");
    assert_eq!(config.node_ip, Some(ip("fd00::1")));
    assert_eq!(config.healthz_address.to_string(), "[::]:10256");
    assert_eq!(config.metrics_address.to_string(), "[::1]:10249");
}

#[test]
fn in_ipvs_mode_its_scheduler_is_the_default_for_services() {
    for (mode, name, wanted, warning) in [
        ("ipvs", "", "random", None),
        ("ipvs", "wrr", "round-robin", Some("round robin serves up to 512 frontends")),
        ("ipvs", "sh", "hash-client", Some("the hash serves up to 1024 frontends")),
        ("ipvs", "mh", "hash-flow", Some("the hash serves up to 1024 frontends")),
        ("ipvs", "dh", "random", Some("ignored; it is not rr, wrr, sh or mh")),
        ("iptables", "rr", "random", Some("ignored; only ipvs mode reads it")),
    ] {
        let config = from_flags(&format!("--proxy-mode={mode} --ipvs-scheduler={name}"));
        assert_eq!(config.restrict(Default::default()).default_scheduler.as_str(), wanted);
        // The first is about the mode.
        let rest = &config.warnings[1..];
        assert_eq!(rest.len(), warning.iter().len(), "{rest:?}");
        assert!(rest.iter().zip(warning).all(|(line, text)| line.contains(text)), "{rest:?}");
    }
}

#[test]
fn the_warning_of_ipvs_udp_timeout_says_what_becomes_of_it() {
    for (flags, words) in [
        ("--proxy-mode=ipvs", "it can only lengthen"),
        ("--proxy-mode=ipvs --conntrack-udp-timeout-stream=1m", "ignored; conntrack.udpStream"),
        ("--proxy-mode=iptables", "ignored; only ipvs mode reads it"),
    ] {
        let warnings = from_flags(&format!("{flags} --ipvs-udp-timeout=10m")).warnings;
        assert!(matches!(&warnings[..], [_mode, only] if only.contains(words)), "{warnings:?}");
    }
}

#[test]
fn of_the_ranges_that_ipvs_excludes_only_a_bad_one_is_ignored() {
    let config = from_flags("--proxy-mode=nftables --ipvs-exclude-cidrs=10.0.0.0/8,10.1,fd00::/8");
    assert_eq!(config.ipvs_excluded, ["10.0.0.0/8", "fd00::/8"].map(|it| it.parse().unwrap()));
    assert!(matches!(&config.warnings[..], [only] if only.contains(r#""10.1" is ignored"#)));
}

#[test]
fn each_setting_that_is_not_honoured_gets_one_warning() {
    let warnings = from_file(
        "mode: ipvs\nipvs:\n  scheduler: lc\n  strictARP: true\n  tcpTimeout: 0s\n\
         clusterCidr: 10.0.0.0/8\nnftables: {masqueradeAll: true}",
    )
    .warnings;
    let wanted = [
        "f:8: unknown field \"clusterCidr\" is ignored; did you mean clusterCIDR?",
        "f:3: mode: using nftables, with the defaults of ipvs mode",
        "f:5: ipvs.scheduler: ignored",
        "f:6: ipvs.strictARP: ignored",
        "f:9: nftables.masqueradeAll: ignored; this mode reads iptables.masqueradeAll",
    ];
    assert_eq!(warnings.len(), wanted.len(), "{warnings:#?}");
    for (warning, wanted) in warnings.iter().zip(wanted) {
        assert!(warning.starts_with(wanted), "{warning}");
    }
    assert_eq!(from_file("mode: nftables\nfeatureGates: {Any: true}").warnings, [""; 0]);
    let retired = "--log-dir /log --logtostderr=true --udp-timeout=250ms --proxy-port-range=0-0";
    assert_eq!(from_flags(&format!("--proxy-mode=nftables {retired}")).warnings.len(), 4);
}

#[test]
fn a_gate_that_changes_routing_is_honoured_or_warned_of() {
    let gated = |gates: &str| from_flags(&format!("--proxy-mode=nftables --feature-gates={gates}"));
    for (gates, external_ips) in [
        ("AllowServiceExternalIPs=false", false),
        ("AllowServiceExternalIPs=false,AllowServiceExternalIPs=true", true),
        ("TopologyAwareHints=true,WinDSR=false", true),
    ] {
        let config = gated(gates);
        assert_eq!((config.external_ips, config.warnings), (external_ips, vec![]), "{gates}");
    }
    let file = format!("{HEAD}featureGates: {{AllowServiceExternalIPs: false}}");
    let windows = command("--config=f", &file, Os::Windows);
    assert!(matches!(windows, Ok(Command::Run(Config { external_ips: false, .. }))), "{windows:?}");

    for (gates, words) in [
        ("PreferSameTrafficDistribution=false", "PreferSameTrafficDistribution=false is ignored"),
        ("LoadBalancerIPMode=false", "--feature-gates: LoadBalancerIPMode=false is ignored"),
        ("AllAlpha=true --nodeport-addresses=localhost", "never answer on ::1"),
        ("AllAlpha=false --nodeport-addresses=localhost", "KubeProxyNFTablesLocalhostNodePorts"),
    ] {
        let warnings = gated(gates).warnings;
        assert!(matches!(&warnings[..], [one] if one.contains(words)), "{gates}: {warnings:?}");
    }
}

#[test]
fn a_port_flag_that_has_no_effect_is_warned_of() {
    for flags in ["--healthz-port=1", "--healthz-bind-address=0.0.0.0 --healthz-port=0"] {
        let config = from_flags(&format!("--proxy-mode=nftables {flags}"));
        assert_eq!(config.healthz_address.port(), 10256, "{flags}");
        assert!(config.warnings[0].starts_with("--healthz-port: ignored"), "{flags}");
    }
}

#[test]
fn a_bad_file_is_refused_by_line_and_field() {
    for (body, message) in [
        ("mode: userspace", "f:3: mode: expected iptables, ipvs or nftables"),
        ("iptables:\n  syncPeriod: 30", "f:4: iptables.syncPeriod: expected a duration"),
        ("iptables: {syncPeriod: 1s, minSyncPeriod: 2s}", "1s is below minSyncPeriod, 2s"),
        ("iptables: {masqueradeBit: 32}", "f:3: iptables.masqueradeBit: 32 is not from 0 to 31"),
        ("conntrack: {min: '1'}", "without quotes"),
        ("conntrack: {udpTimeout: -1s}", "-1s is negative"),
        ("conntrack: 5", "f:3: conntrack: expected a mapping"),
        ("nodePortAddresses: [all, 10.0.0.0/8, all]", "names \"all\" twice"),
        ("nodePortAddresses: [10.0.0.1]", "f:3: nodePortAddresses: expected a CIDR"),
        ("clusterCIDR: 10.0.0.0/8,11.0.0.0/8", "two IPv4 CIDRs"),
        ("metricsBindAddress: ':10249'", "f:3: metricsBindAddress: expected an address"),
        ("detectLocalMode: BridgeInterface", "needs detectLocal.bridgeInterface"),
        ("hostnameOverride: \"a\\e[2J\"", r#"found "a\u{1b}[2J""#),
        ("a:\n\tb: 2", "f:4: "),
        ("mode: ipvs\u{a0}", r#"found "ipvs\u{a0}""#),
        ("a: [\nb: 2", "f:3: "),
        (&format!("a: {}{}", "[".repeat(40), "]".repeat(40)), "limit of 32 levels"),
        (&format!("a: [{}]", "1,".repeat(10_000)), "limit of 10000"),
        (&format!("nodePortAddresses: [{}]", "a".repeat(257)), "limit of 256 bytes"),
    ] {
        let error = load("--config=f", &format!("{HEAD}{body}")).unwrap_err();
        assert!(error.contains(message), "{message}: {error}");
    }
    assert!(load("--config=f", "# Nothing\n").unwrap_err().starts_with("f: is empty"));
    assert!(load("--config=f", "mode: ipvs").unwrap_err().contains("add \"kind: KubeProxy"));
}

#[test]
fn a_bad_flag_is_refused_by_name() {
    for flag in [
        "--healthz-bind-address=localhost",
        "--bind-address=node",
        "--oom-score-adj=1001",
        "--conntrack-min=-1",
        "--iptables-sync-period=0",
        "--feature-gates=A",
        "--logging-format=xml",
        "--proxy-mode=kernelspace",
        "--manifests=",
        "--version=short",
    ] {
        let (name, _) = flag.split_once('=').unwrap();
        let error = load(flag, "").unwrap_err();
        assert!(error.starts_with(&format!("{name}: ")), "{error}");
    }
}

#[test]
fn a_dry_run_goes_with_no_action_that_writes() {
    for (flags, start) in [
        ("--dry-run --cleanup", "--dry-run: "),
        ("--dry-run --init-only", "--dry-run: "),
        ("--dry-run --write-config-to=out", "--dry-run: "),
        ("--dry-run -o yaml", "--output: expected text or json"),
        ("-o json", "--output: it needs --dry-run"),
    ] {
        let error = load(flags, "").unwrap_err();
        assert!(error.starts_with(start), "{flags}: {error}");
    }
}

#[test]
fn actions_are_told_apart() {
    for (flags, action) in [
        ("--config=broken -h", "Help"),
        ("--config=broken --version=raw", "Version { raw: true }"),
        ("--version=false --cleanup=false", "Run"),
        ("--cleanup --init-only", "Cleanup"),
        ("--init-only", "InitOnly"),
        ("--config=broken --is-serving", "IsServing"),
        ("--dry-run -o json --cleanup=false", "DryRun"),
        ("--cleanup --write-config-to=out", "WriteConfig"),
    ] {
        let found = format!("{:?}", command(flags, "[", Os::Linux).unwrap());
        assert!(found.starts_with(action), "{flags}: {found}");
    }
    let manifests = from_flags("--manifests a,b --manifests=c").manifests;
    assert_eq!(manifests, ["a,b", "c"].map(PathBuf::from));
}

#[test]
fn failover_is_on_unless_its_flag_says_otherwise_even_beside_a_file() {
    let file = format!("{HEAD}mode: nftables");
    for (flag, is_on) in [("", true), ("--failover", true), ("--failover=false", false)] {
        for settings in ["--proxy-mode=nftables", "--config=f"] {
            let config = load(&format!("{settings} {flag}"), &file).unwrap();
            assert_eq!((config.failover, &config.warnings[..]), (is_on, &[][..]), "{flag}");
            // kube-proxy must be able to read what is written.
            assert!(!config.to_yaml().contains("failover"));
        }
    }
}

#[test]
fn windows_has_no_failover_and_warns_only_whoever_asks_for_it() {
    for (flag, warnings) in [("", 0), ("--failover=false", 0), ("--failover", 1)] {
        let Ok(Command::Run(config)) = command(flag, "", Os::Windows) else { panic!("{flag}") };
        assert_eq!((config.failover, config.warnings.len()), (false, warnings), "{flag}");
    }
}

#[test]
fn windows_has_its_own_mode_and_settings() {
    let file = format!("{HEAD}winkernel: {{sourceVip: 10.0.0.2, enableDSR: true}}");
    let found = command("--config=f --windows-service", &file, Os::Windows);
    let Ok(Command::Run(Config { mode, windows, .. })) = found else { panic!("{found:?}") };
    assert_eq!((mode, windows.source_vip), (Mode::Kernelspace, Some(ip("10.0.0.2"))));
    assert!(windows.enable_dsr && windows.run_as_service);
}

#[test]
fn windows_takes_the_flags_of_a_log_file_even_beside_a_file() {
    let windows = |flags: &str| match command(flags, HEAD, Os::Windows)? {
        Command::Run(config) => Ok::<_, String>(config),
        other => panic!("{other:?}"),
    };
    let file =
        |flags| windows(flags).unwrap().windows.log_file.map(|f| (f.path, f.max_bytes >> 20));
    assert_eq!(file("--logtostderr=false"), None);
    assert_eq!(file("--config=f --log-dir=d"), Some((Path::new("d").join("kubelane.log"), 20)));
    assert_eq!(file("--log-dir=d --log-file=a --log-file-max-size=3"), Some(("a".into(), 3)));
    let beside = std::env::current_exe().unwrap().with_file_name("kubelane.log");
    assert_eq!(file("--windows-service --log-file-max-size=0"), Some((beside, 20)));
    let error = windows("--log-file-max-size=1G").unwrap_err();
    assert_eq!(error, "--log-file-max-size: expected megabytes, found \"1G\"");

    let logged = "--log-dir=d --logtostderr=false --feature-gates=WinOverlay=true,WinDSR=true";
    assert_eq!(windows(logged).unwrap().warnings, [""; 0]);
    let linux = from_flags(logged);
    assert_eq!((linux.windows.log_file, linux.warnings.len()), (None, 3));
    let config = windows("--nodeport-addresses=primary --masquerade-all").unwrap();
    assert_eq!(config.node_port_addresses, NodePortAddresses::default());
    assert_eq!(config.warnings.len(), 2, "{:?}", config.warnings);
}

#[test]
fn no_field_is_listed_twice_and_a_modes_flag_has_the_kind_of_its_field() {
    let paths = std::collections::BTreeSet::from_iter(fields::all().map(|field| field.path));
    assert_eq!(paths.len(), fields::all().count());
    for flag in fields::flags() {
        let fields::Target::OfMode(key) = flag.target else { continue };
        let field = fields::find(&format!("nftables.{key}")).unwrap();
        assert_eq!(field.kind, flag.kind, "--{}", flag.name);
    }
}

fn any_value() -> impl Strategy<Value = String> {
    #[rustfmt::skip]
    let telling = &[
        "", "0", "-1", "31", "1e99", "0.1", "2147483648", "0x", "yes", "~", "1s", "-1ns", "2562047h",
        "::", "10.0.0.1", "10.0.0.0/8", "[::1]:1", "nftables", "ipvs", "[primary]", "[]", "{}",
        "{A: on}", "[{filePattern: a}]", "&a [*a]", "*a", "{<<: 1}", "!!str 1", "'null'", "'a: b'",
        "|\n  a", "\"\\uFEFF\\x85\\0\"", "1.2.3.4:5", "1_0s", "a=1",
    ][..];
    prop_oneof![4 => select(telling).prop_map(String::from), 1 => "[ -~é\n]{0,8}"]
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn what_loads_is_written_back_alike(entries in vec((0..fields::all().count(), any_value()), 1..3)) {
        let mut file = HEAD.to_owned();
        for (index, value) in entries {
            let keys = fields::all().nth(index).unwrap().path.split('.').enumerate();
            file.extend(keys.map(|(depth, key)| format!("\n{}{key}: ", " ".repeat(depth))));
            file += &value;
        }
        fuzz(file.as_bytes());
    }

    #[test]
    fn no_command_line_panics(
        given in vec((select(fields::flags().collect::<Vec<_>>()), any_value()), 1..3)
    ) {
        let given = given.iter().map(|(flag, value)| format!("--{}={value}\0", flag.name));
        fuzz(given.collect::<String>().as_bytes());
    }
}
