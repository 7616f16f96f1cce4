//! The command line, as an operator meets it.
#![cfg(target_os = "linux")]

use std::{
    fs,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Output},
};

use kubelane_testbed::{
    ApiServer, Cluster, Namespace, Node, Objects, Program, Value, binary, say_skipped, scratch_dir,
    wait_for,
};

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

struct Ran {
    code: i32,
    out: String,
    log: String,
}

/// Runs a command line, whose first word is the name that the binary is started under.
fn run_in(namespace: &Namespace, folder: &Path, line: &str) -> Ran {
    let mut words = line.split_whitespace();
    let mut command = Command::new(binary!());
    command.arg0(words.next().unwrap()).args(words).current_dir(folder).env_clear();
    let Output { status, stdout, stderr } = namespace.enter(|| command.output()).unwrap().unwrap();
    let [out, log] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: status.code().unwrap(), out, log }
}

fn run(line: &str) -> Ran {
    run_in(&Namespace::new().unwrap(), scratch_dir().path(), line)
}

/// Has the proxy load `file` and print its settings.
fn load(file: impl AsRef<[u8]>, flags: &str) -> Ran {
    let folder = scratch_dir();
    fs::write(folder.path().join("config.conf"), file).unwrap();
    let line = format!("kubelane proxy --config config.conf --write-config-to /dev/stdout {flags}");
    run_in(&Namespace::new().unwrap(), folder.path(), &line)
}

#[test]
fn help_leads_with_what_matters() {
    assert!(run("kubelane").out.contains("\n  proxy "));
    let help = run("kubelane proxy --help");
    assert_eq!((help.code, &help.out), (0, &run("kubelane help proxy").out));
    let first_screen: String = help.out.lines().take(24).collect();
    for flag in ["--config ", "--kubeconfig ", "--manifests ", "--cleanup", "--write-config-to "] {
        assert!(first_screen.contains(flag), "{flag} in {}", help.out);
    }
    assert!(!help.out.contains("--ipvs-") && help.out.lines().all(|line| line.len() <= 100));
}

#[test]
fn under_kube_proxys_name_it_is_the_proxy() {
    assert!(run("/usr/local/bin/kube-proxy -h").out.contains("Usage: kube-proxy [FLAGS]"));
    let version = format!("kubelane {}", env!("CARGO_PKG_VERSION"));
    for line in ["kubelane --version", "kubelane proxy --version"] {
        assert_eq!(run(line).out, format!("{version}\n"), "{line}");
    }
    assert!(run("kube-proxy --version=raw").out.contains("following kube-proxy 1.34"));
}

/// Calico's start script for Windows throws unless it finds one.
#[test]
fn under_kube_proxys_name_the_version_names_a_release_of_kubernetes() {
    let own = run("kubelane --version").out;
    for line in ["kube-proxy --version", "kube-proxy.exe --version"] {
        assert_eq!(run(line).out, format!("Kubernetes v1.34.0 ({})\n", own.trim()), "{line}");
    }
}

#[test]
fn a_mistake_gets_one_line() {
    for (ran, message) in [
        (run("kubelane porxy"), "did you mean proxy?"),
        (run("kube-proxy --kubconfig=k"), "did you mean --kubeconfig?"),
        (run("kube-proxy --config=absent"), "cannot read absent: No such file"),
        (run("kube-proxy --proxy-mode=nftables --write-config-to=a/b"), "cannot write a/b"),
        (load(format!("{HEAD}oomScoreAdj: low"), ""), "config.conf:3: oomScoreAdj: expected"),
        (load("#".repeat((1 << 20) + 1), ""), "larger than the limit"),
    ] {
        assert_eq!(
            (ran.code, ran.out.as_str(), ran.log.lines().count()),
            (1, "", 1),
            "{}",
            ran.log
        );
        assert!(ran.log.contains(message), "{}", ran.log);
    }
}

#[test]
fn a_file_is_written_back_however_it_was_saved() {
    let file = format!("{HEAD}mode: nftables\nclusterCIDR: 10.244.0.0/16 # é\n");
    let clean = load(&file, "");
    assert_eq!((clean.code, clean.log.as_str()), (0, ""));
    assert!(clean.out.contains("\nclusterCIDR: 10.244.0.0/16\n"), "{}", clean.out);
    let windows = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.as_bytes(), &utf16, clean.out.as_bytes()] {
        assert_eq!(load(saved, "").out, clean.out);
    }
}

#[test]
fn warnings_come_once_and_in_the_chosen_format() {
    let file = format!("{HEAD}mode: ipvs\nipvs: {{scheduler: lc}}");
    let text = load(&file, "--log-dir=/var/log").log;
    let json = load(&file, "--log-dir=/var/log --logging-format=json").log;
    assert_eq!((text.lines().count(), json.lines().count()), (3, 3), "{text}{json}");
    for (text, json) in text.lines().zip(json.lines()) {
        let event: Value = json.parse().unwrap();
        assert_eq!(event["level"], "warn");
        assert!(text.ends_with(&format!(" WARN  {}", event["msg"].as_str().unwrap())), "{text}");
    }
}

#[test]
fn init_only_sets_the_sysctls_once() {
    let (node, folder) = (Namespace::new().unwrap(), scratch_dir());
    let read = |name| node.enter(|| fs::read_to_string(format!("/proc/sys/net/{name}"))).unwrap();
    if read("netfilter/nf_conntrack_udp_timeout").is_err() {
        return say_skipped("this kernel has not loaded nf_conntrack");
    }
    let line = "kube-proxy --init-only --conntrack-max-per-core=0 --conntrack-udp-timeout=77s";
    let first = run_in(&node, folder.path(), line);
    assert!(first.code == 0 && first.log.contains("value=77"), "{}", first.log);
    for (name, value) in [
        ("netfilter/nf_conntrack_udp_timeout", "77\n"),
        ("netfilter/nf_conntrack_tcp_timeout_established", "86400\n"),
        ("ipv4/conf/all/route_localnet", "1\n"),
    ] {
        assert_eq!(read(name).unwrap(), value, "{name}");
    }
    let second = run_in(&node, folder.path(), line);
    assert!(second.code == 0 && !second.log.contains("changed"), "{}", second.log);
}

#[test]
fn in_ipvs_mode_it_turns_forwarding_on_and_keeps_udp_flows_as_long_as_ipvs() {
    let (node, folder) = (Namespace::new().unwrap(), scratch_dir());
    let read = |name| node.enter(|| fs::read_to_string(format!("/proc/sys/net/{name}"))).unwrap();
    node.set_sysctl("net.ipv4.ip_forward", "0").unwrap();
    fs::write(folder.path().join("none.yaml"), "kind: Node\nmetadata: {name: a}\n").unwrap();
    let line = "kube-proxy --proxy-mode=ipvs --conntrack-max-per-core=0 --oom-score-adj=0";
    let dry_run = format!("{line} --dry-run --manifests=none.yaml --hostname-override=a");
    let plan = run_in(&node, folder.path(), &dry_run);
    for words in ["net.ipv4.ip_forward", "nf_conntrack_udp_timeout_stream"] {
        assert!(plan.out.contains(words), "{}{}", plan.out, plan.log);
    }
    assert_eq!(read("ipv4/ip_forward").unwrap(), "0\n");

    assert_eq!(run_in(&node, folder.path(), &format!("{line} --init-only")).code, 0);
    assert_eq!(read("ipv4/ip_forward").unwrap(), "1\n");
    assert_eq!(read("netfilter/nf_conntrack_udp_timeout_stream").unwrap(), "300\n");
}

fn ours() -> Program {
    Program::Kubelane(binary!().into())
}

/// Waits for a reply with this status.
fn page(node: &Node, port: u16, path: &str, status: u16) -> String {
    let get = || node.get(([127, 0, 0, 1], port), path).filter(|reply| reply.status == status);
    wait_for(&format!("{status} from {path}"), get).body
}

fn metric(node: &Node, series: &str) -> f64 {
    let page = page(node, 10249, "/metrics", 200);
    let value = page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("no {series} in {page}"))
}

#[test]
fn it_runs_from_a_file_until_that_changes_and_its_rules_stay_until_cleanup() {
    let (cluster, folder) = (Cluster::start(), scratch_dir());
    let (node, path) = (&cluster.node1, folder.path().join("config.conf"));
    let file = format!(
        "{HEAD}clientConnection: {{kubeconfig: {}}}\nconntrack: {{maxPerCore: 0}}\n\
         oomScoreAdj: 900\nlogging: {{format: json}}\nhealthzBindAddress: 127.0.0.1:256\n",
        cluster.kubeconfig().display()
    );
    fs::write(&path, &file).unwrap();
    let proxy = cluster.proxy(node, ours()).flag(format!("--config={}", path.display())).start();
    page(node, 256, "/readyz", 200);
    proxy.settle();
    assert!(page(node, 10249, "/configz", 200).contains(r#""mode":"iptables""#));
    assert_eq!(page(node, 10249, "/proxyMode", 200), "nftables");
    assert!(metric(node, r#"kubelane_frontends{ip_family="IPv4"}"#) >= 1.0);
    let score = fs::read_to_string(format!("/proc/{}/oom_score_adj", proxy.pid())).unwrap();
    assert_eq!(score, "900\n");

    fs::write(&path, format!("{file}mode: nft")).unwrap();
    proxy.wait_for_log(&["no longer loads", "config.conf:8: mode"]);
    page(node, 256, "/readyz", 200);
    fs::write(&path, format!("{file}mode: nftables")).unwrap();
    assert_eq!(proxy.wait().code(), Some(1));
    let events: Vec<Value> = proxy.log().lines().map(|line| line.parse().unwrap()).collect();
    assert!(events.last().unwrap()["msg"].as_str().unwrap().contains("has changed"));

    assert!(node.run("nft list tables").contains("kubelane"));
    for _ in 0..2 {
        let cleanup = cluster.proxy(node, ours()).flag("--cleanup").start();
        assert!(cleanup.wait().success() && !node.run("nft list tables").contains("kubelane"));
    }
}

#[test]
fn is_serving_tells_whether_a_proxy_holds_the_node() {
    let (cluster, folder) = (Cluster::with_own(ApiServer::absent()), scratch_dir());
    let ask = |node: &Node| run_in(&node.namespace, folder.path(), "kubelane proxy --is-serving");
    let manifests = folder.path().join("node.json");
    fs::write(&manifests, cluster.node1.object().objects()[0].to_string()).unwrap();
    let launch = cluster.proxy(&cluster.node1, ours()).without("--kubeconfig");
    let proxy = launch.flag(format!("--manifests={}", manifests.display())).start();
    proxy.wait_until_ready();
    assert_eq!([ask(&cluster.node1).code, ask(&cluster.node2).code], [0, 1]);
    proxy.kill();
    let ran = ask(&cluster.node1);
    assert_eq!((ran.code, ran.log.lines().count()), (1, 1), "{}", ran.log);
}

#[test]
fn without_an_api_server_it_is_healthy_and_shows_what_it_lacks() {
    let cluster = Cluster::with_own(ApiServer::new(&[]));
    let node = &cluster.node1;
    cluster.server().stop();
    let proxy = cluster.proxy(node, ours()).start();
    let staleness = || metric(node, r#"kubelane_watch_staleness_seconds{resource="services"}"#);
    wait_for("the watch to grow stale", || (staleness() > 1.0).then_some(()));
    assert!(page(node, 10256, "/readyz", 503).contains("Services"));
    page(node, 10256, "/healthz", 200);

    cluster.server().start();
    page(node, 10256, "/readyz", 200);
    wait_for("the watch to be fresh", || {
        proxy.settle();
        (staleness() < 1.0).then_some(())
    });
    assert!(proxy.terminate().success());
}
