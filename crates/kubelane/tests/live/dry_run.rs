//! A dry run writes nothing, a start then makes just the changes listed, and none are left.

use std::collections::BTreeSet;

use crate::{
    access::account,
    facts::{Facts, Plan},
    stage::*,
};

#[test]
fn on_an_empty_node_and_beside_the_running_proxy() {
    let s = Stage::new();
    let guarded = Service::new("guarded", 11).exposed().external_local().affinity(45);
    s.api.serve(&guarded.source_ranges(["203.0.113.0/24"]), [&s.near, &s.far]);
    s.api.serve(&Service::new("remote", 12).internal_local(), [&s.far]);
    let flags =
        ["--proxy-mode=iptables", "--conntrack-udp-timeout=77s", "--bind-address-hard-fail"];
    let (plan, _proxy) = rehearse_and_start(&s, &s.kubelane().flags(flags));
    let listed = plan.lines(|_| true);
    for line in [
        "- create table ip6 kubelane",
        "- create iptables chain KUBE-FORWARD",
        "- update sysctl net.netfilter.nf_conntrack_udp_timeout",
        "- update sysctl net.ipv4.conf.all.route_localnet",
        "default/web create frontend IPv6 node port 30040/TCP",
        "default/guarded create source ranges 198.18.0.11:80/UDP",
        "default/guarded create affinity 10.96.0.11:80/TCP",
        "default/remote create frontend 10.96.0.12:80/TCP",
    ] {
        assert!(listed.contains(line), "no {line} in {listed:#?}");
    }
    assert_eq!(plan.harmful(), [].into());
}

#[test]
fn after_the_cluster_has_changed() {
    let s = Stage::new();
    let service = |name, number| Service::new(name, number).only(V4).ports([Port::new(Tcp, 80)]);
    let (gone, emptied) = (service("gone", 11), service("emptied", 12));
    let (guarded, sticky) = (service("guarded", 13).load_balancer(), service("sticky", 14));
    let (local, steady) = (service("local", 15).external_ips(), service("steady", 16).affinity(30));
    for service in [&gone, &emptied, &guarded, &sticky.clone().affinity(30), &local, &steady] {
        s.api.serve(service, [&s.far]);
    }
    let proxy = serving(s.kubelane());
    let flows = [(); 3].map(|()| s.client.connect(Udp, s.web.cluster_ip(V4)));
    flows.iter().for_each(|flow| assert_eq!(flow.ask().label(), "near"));
    proxy.kill();
    // They outlast a slow machine only if conntrack is patient.
    s.node1.namespace.set_sysctl("net.netfilter.nf_conntrack_udp_timeout", "600").unwrap();
    s.node1.namespace.set_sysctl("net.netfilter.nf_conntrack_udp_timeout_stream", "600").unwrap();
    flows.iter().for_each(|flow| assert_eq!(flow.ask().label(), "near"));

    s.api.serve(&s.web, [&s.far]);
    s.api.delete(&gone);
    s.api.serve(&emptied, NONE);
    s.api.apply(&guarded.source_ranges(["203.0.113.0/24"]));
    s.api.apply(&sticky.affinity(50).ports([Port::new(Tcp, 80), Port::new(Tcp, 81)]));
    s.api.apply(&local.external_local());
    let (plan, proxy) = rehearse_and_start(&s, &s.kubelane());
    let harmful = [
        "- delete frontend 10.96.0.11:80/TCP",
        "default/emptied update backends 10.96.0.12:80/TCP",
        "default/guarded create source ranges 198.18.0.13:80/TCP",
        "default/local create outside backends 198.19.0.15:80/TCP",
    ];
    assert_eq!(plan.harmful(), harmful.map(String::from).into());
    assert_eq!(plan.lines(|change| change["service"] == "default/steady"), [].into());
    let swept =
        Vec::from_iter(plan.changes().iter().filter(|change| change["kind"] == "UDP flows"));
    let [swept] = swept[..] else { panic!("{swept:?}") };
    assert_eq!([&swept["service"], &swept["name"]], ["default/web", "10.96.0.10:80/UDP"]);
    assert!(swept["detail"].as_str().unwrap().starts_with("3 "), "{swept}");
    let deleted = || proxy.metric("kubeproxy_conntrack_reconciler_deleted_entries_total");
    eventually("the flows that the start deleted", 3.0, deleted);
}

#[test]
fn after_a_change_of_settings() {
    let s = Stage::new();
    let everywhere = s.kubelane().flag("--nodeport-addresses=0.0.0.0/0,::/0");
    serving(everywhere.clone()).kill();
    let rules = ["- update rules ip kubelane", "- update rules ip6 kubelane"].map(String::from);
    for (launch, cuts) in [(s.kubelane(), true), (everywhere.flag("--masquerade-all"), false)] {
        let (plan, _proxy) = rehearse_and_start(&s, &launch);
        assert_eq!(plan.lines(|_| true), rules.clone().into());
        assert_eq!(plan.harmful().len(), if cuts { 2 } else { 0 });
    }
}

#[test]
fn pods_that_would_count_as_outside_are_cut_off_from_a_local_service_elsewhere() {
    let s = Stage::new();
    let web = Service::new("elsewhere", 77).only(V4).node_port().external_local();
    let cuts = |launch: Launch| !Plan::of(&s, &launch).harmful().is_empty();
    let blind = || s.kubelane().without("--cluster-cidr");
    serving(s.kubelane()).kill();
    assert!(!cuts(blind()));

    s.api.serve(&web, [&s.pod("elsewhere", &s.node2)]);
    serving(s.kubelane()).kill();
    assert!(cuts(blind()));
    assert!(!cuts(s.kubelane().flag("--masquerade-all")));
    serving(blind()).kill();
    assert!(!cuts(s.kubelane()));
}

#[test]
fn after_kube_proxy_in_nftables_mode() {
    after_kube_proxy("nftables", "nft", &["table ip kube-proxy", "table ip6 kube-proxy"]);
}

#[test]
fn after_kube_proxy_on_iptables_nft() {
    after_kube_proxy("iptables", "nft", &["iptables-nft"]);
}

#[test]
fn after_kube_proxy_on_legacy_iptables() {
    after_kube_proxy("iptables", "legacy", &["iptables-legacy"]);
}

#[test]
fn beside_calico_it_lists_the_table_that_a_start_writes_and_cleanup_removes() {
    let s = Stage::new();
    let has_marker = || s.node1.run("nft list tables").contains("ip kube-proxy");
    s.node1.run("nft add table ip calico");
    let launch = s.kubelane().flag("--proxy-mode=nftables");
    let listed = Plan::of(&s, &launch).lines(|_| true);
    assert!(listed.contains("- create table ip kube-proxy") && !has_marker(), "{listed:#?}");
    let proxy = serving(launch.clone());
    eventually("the table is there", true, has_marker);
    proxy.kill();
    assert!(launch.flag("--cleanup").start().wait().success() && !has_marker());
}

#[test]
fn it_tells_what_a_start_would_warn_of_and_refuse() {
    let s = Stage::new();
    let claimed = json!([s.web.cluster_ip(V4).ip()]);
    s.api.serve(&Service::new("loser", 11).with("/spec/externalIPs", claimed), [&s.far]);
    add_rule(&s.node1, "wall", "forward priority 0", "drop");
    // The API server posts this by itself now and then, and it is not the dry run's doing.
    s.api.create(&json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"namespace": "default", "name": "repair"},
        "involvedObject": {"kind": "Service", "namespace": "default", "name": "loser"},
        "reportingComponent": "ipallocator-repair-controller", "type": "Warning",
        "reason": "ClusterIPNotAllocated", "message": "Cluster IP is not allocated; repairing",
    }));
    let launch = s.kubelane().without("--cluster-cidr").flag("--udp-timeout=1s");
    let plan = Plan::of(&s, &launch);
    assert_eq!([s.api.events("loser"), s.api.events("node1")].concat(), [""; 0]);
    let proxy = serving(launch.clone());
    let warnings = plan.json["warnings"].as_array().unwrap();
    let logged = lines_with(&proxy, " WARN ");
    assert_eq!(warnings.len(), logged.len(), "{warnings:#?} {logged:#?}");
    for words in ["--udp-timeout", "clusterCIDR", "inet wall", "goes to Service default/web"] {
        let said = |warning: &&Value| warning["message"].as_str().unwrap().contains(words);
        let warning = warnings.iter().find(said).unwrap_or_else(|| panic!("{words} {warnings:#?}"));
        assert_eq!(warning["service"] == "default/loser", words.starts_with("goes"));
        proxy.wait_for_log(&["WARN", warning["message"].as_str().unwrap()]);
    }
}

#[test]
fn it_needs_only_to_list_and_says_what_it_may_not_read() {
    let s = Stage::new();
    let fails = |output: std::process::Output, words: &str| {
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(error.contains(words) && output.stdout.is_empty(), "{output:?}");
        assert_eq!(output.status.code(), Some(2));
    };
    let dry = s.kubelane().flag("--dry-run");
    let line = format!("{} proxy --dry-run --kubeconfig={}", binary!(), s.kubeconfig().display());
    fails(s.node1.try_run(&format!("{WITHOUT_NET_ADMIN} {line}"), ""), "NET_ADMIN");
    fails(dry.clone().flag("--cleanup").output(), "previews a start");
    s.set_token(ApiServer::POWERLESS_TOKEN);
    fails(dry.output(), "grant list and watch");

    s.api.apply(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole",
        "metadata": {"name": "lister"},
        "rules": [{"apiGroups": ["*"], "verbs": ["list"],
                   "resources": ["services", "endpointslices", "nodes", "servicecidrs"]}],
    }));
    s.set_token(&account(&s, "lister", "lister").0);
    let listed = Plan::of(&s, &s.kubelane());
    s.set_token(ApiServer::PROXY_TOKENS[0]);
    assert_eq!((listed.code, listed.changes()), (1, Plan::of(&s, &s.kubelane()).changes()));
}

#[test]
fn explain_shows_what_was_changed_by_hand() {
    let s = Stage::new();
    let web = s.web.clone().source_ranges(["203.0.113.0/24"]);
    s.api.serve(&web, [&s.near, &s.far]);
    let explain = || {
        let output = s.kubelane().explain(&["default/web", "--live", "-o", "json"]);
        String::from_utf8(output.stdout).unwrap()
    };
    let differences = || explain().parse::<Value>().unwrap()["services"][0]["differences"].take();
    assert!(explain().contains("table ip kubelane is not here"), "{}", explain());
    serving(s.kubelane()).kill();
    assert_eq!(differences(), json!([]));
    let line = format!(
        "explain default/web --live --node=node1 --kubeconfig={}",
        s.kubeconfig().display()
    );
    let blind = s.node1.run(&format!("{WITHOUT_NET_ADMIN} {} {line}", binary!()));
    assert!(blind.contains("NET_ADMIN"), "{blind}");

    let (near, far) = (s.near.ip(V4), s.far.ip(V4));
    let mut wanted = BTreeSet::new();
    for (edit, difference) in [
        (
            "delete element ip kubelane backends { 10.96.0.10 . tcp . 80 . 0 }",
            format!("10.96.0.10:80/TCP lacks the backend {near}:8080"),
        ),
        (
            "add element ip kubelane backends { 10.96.0.10 . udp . 80 . 2 : 10.244.9.9 . 53 }",
            "10.96.0.10:80/UDP should not have the backend 10.244.9.9:53".into(),
        ),
        (
            "delete element ip kubelane backends { 0.0.0.0 . tcp . 30040 . 1 }",
            format!("IPv4 node port 30040/TCP lacks the backend {far}:8080"),
        ),
        (
            "delete element ip kubelane firewalled { 198.18.0.10 . tcp . 80 }",
            "198.18.0.10:80/TCP admits every client, and should admit only 203.0.113.0/24".into(),
        ),
        (
            "delete element ip6 kubelane frontends { fd00:96::a . tcp . 80 }",
            "[fd00:96::a]:80/TCP is not served".into(),
        ),
        (
            "flush chain ip kubelane nat-output",
            "the table ip kubelane lacks the rules of chain nat-output".into(),
        ),
        ("add table ip kube-proxy", "kube-proxy's rules are here too, and come first".into()),
    ] {
        s.node1.run_with_input("nft -f -", &format!("{edit}\n"));
        wanted.insert(difference);
        let found = differences();
        let found = found.as_array().unwrap().iter().map(|line| line.as_str().unwrap().to_owned());
        assert_eq!(BTreeSet::from_iter(found), wanted, "{edit}");
    }
    // Four frontends, the chain and kube-proxy's table.
    assert_eq!(Plan::of(&s, &s.kubelane()).lines(|c| c["kind"] != "source ranges").len(), 6);
    serving(s.kubelane()).kill();
    assert_eq!(differences(), json!([]));
}

fn after_kube_proxy(mode: &str, back_end: &str, leftovers: &[&str]) {
    let s = Stage::new();
    let kube_proxy = images(&s, mode, back_end).0.start();
    kube_proxy.settle();
    kube_proxy.terminate();
    let cuts = Plan::of(&s, &s.kubelane()).harmful().len();
    assert_eq!(cuts, usize::from(mode == "iptables"), "node ports would move to fewer addresses");

    let (plan, _proxy) = rehearse_and_start(&s, &s.kubelane().flag(s.config(mode)));
    let wanted = leftovers.iter().map(|name| format!("- delete kube-proxy's rules {name}"));
    assert_eq!(plan.lines(|change| change["action"] == "delete"), wanted.collect());
    assert_eq!(plan.harmful(), [].into());
}

#[track_caller]
fn rehearse_and_start(s: &Stage, launch: &Launch) -> (Plan, Proxy) {
    let (before, plan) = (Facts::of(&s.node1), Plan::of(s, launch));
    assert_eq!(plan.code, 1);
    let proxy = serving(launch.clone());
    before.assert_lead_to(&plan, &Facts::of(&s.node1));
    // The sweep of flows may end after the proxy is ready.
    wait_for("an empty plan", || Plan::of(s, launch).changes().is_empty().then_some(()));
    Plan::of(s, launch).assert_empty();
    (plan, proxy)
}

const WITHOUT_NET_ADMIN: &str = "setpriv --bounding-set=-net_admin --inh-caps=-net_admin";
