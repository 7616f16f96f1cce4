//! On a node, beside a running proxy.

use std::{fs, net::UdpSocket};

use kubelane_testbed::{
    Cluster,
    Family::V4,
    Port, Program,
    Protocol::{Tcp, Udp},
    Service, Value, eventually, json,
};
use socket2::{Domain, Socket, Type};

use crate::{binary, kubelane, run_in};

#[test]
fn with_no_flags_it_asks_the_proxy_and_checks_the_kernel() {
    let cluster = Cluster::start();
    let (web, pod) = (Service::new("web", 10), cluster.pod("backend", &cluster.node2));
    cluster.api.serve(&web, [&pod]);
    let proxy = cluster.proxy(&cluster.node1, Program::under_test(binary!())).start();
    proxy.settle();
    let explain = |line: &str| run_in(&cluster.node1.namespace, &mut kubelane(line));

    let report = explain("explain web -o json").json();
    assert_eq!((&report["node"]["name"], &report["assumptions"]), (&json!("node1"), &json!([])));
    assert!(report["settings"].as_str().unwrap().starts_with("From the running proxy"));
    assert_eq!(report["services"][0]["differences"], json!([]));
    assert!(report["notChecked"].to_string().contains("Masquerading, and node ports"), "{report}");
    // This kernel says nothing about another node.
    assert!(!explain("explain web --node node2").text().contains("kernel"));
    assert!(explain("explain web --node node2 --live").errors.contains("is not node node2"));

    proxy.paused(|| {
        cluster.api.serve(&web, [pod.unready()]);
        let flags =
            format!("--hostname-override=node1 --kubeconfig={}", cluster.kubeconfig().display());
        let shown = explain(&format!("explain web --live -- {flags}")).text();
        assert!(
            shown.contains("the kernel differs") && shown.contains("node out of step"),
            "{shown}"
        );
    });
}

#[test]
fn the_proxys_kubeconfig_may_be_named_in_its_file() {
    let cluster = Cluster::start();
    cluster.api.serve(&Service::new("web", 10), [&cluster.pod("backend", &cluster.node2)]);
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": cluster.kubeconfig()}, "conntrack": {"maxPerCore": 0},
    });
    let file = cluster.file("config.conf");
    fs::write(&file, config.to_string()).unwrap();
    let launch = cluster.proxy(&cluster.node1, Program::Kubelane(binary!().into()));
    let proxy = launch.without("--kubeconfig").flag(format!("--config={}", file.display())).start();
    proxy.settle();

    let report = run_in(&cluster.node1.namespace, &mut kubelane("explain web -o json")).json();
    assert_eq!(report["services"][0]["differences"], json!([]));
    let elsewhere = run_in(&cluster.node2.namespace, &mut kubelane("explain web"));
    assert!(elsewhere.errors.contains("found no kubeconfig"), "{}", elsewhere.errors);
}

#[test]
fn in_the_table_each_service_has_its_own_differences() {
    let cluster = Cluster::start();
    let [old, new] = ["old", "new"].map(|name| cluster.pod(name, &cluster.node2));
    let [kept, moved] = [Service::new("kept", 10), Service::new("moved", 11)];
    cluster.api.serve(&kept, [&old]);
    cluster.api.serve(&moved, [&old]);
    let launch = || cluster.proxy(&cluster.node1, Program::under_test(binary!()));
    let running = launch().start();
    running.settle();
    running.kill();
    cluster.api.serve(&moved, [&new]);

    let output = launch().explain(&["--live", "-o", "json"]);
    let table: Value = str::from_utf8(&output.stdout).unwrap().parse().unwrap();
    let mut services = table["services"].as_array().unwrap().clone();
    services.retain(|service| service["differences"] != json!([]));
    let [service] = &services[..] else { panic!("{table}") };
    assert_eq!(service["service"], "default/moved");
    assert!(service["differences"][0].as_str().unwrap().contains("lacks the backend"), "{table}");
}

#[test]
fn an_ejected_backend_is_named_and_is_no_drift() {
    let cluster = Cluster::start();
    let [dead, live, spare] =
        ["dead", "live", "spare"].map(|name| cluster.pod(name, &cluster.node2));
    let off = json!({"service.kubelane.io/failover": "false"});
    let [web, only] = [Service::new("web", 10), Service::new("only", 11)].map(|it| it.only(V4));
    let manual = Service::new("manual", 12).only(V4).with("/metadata/annotations", off);
    cluster.api.serve(&web, [&dead, &live, &spare]);
    cluster.api.serve(&only, [&dead]);
    cluster.api.serve(&manual, [&dead, &live]);
    let proxy = cluster.proxy(&cluster.node1, Program::under_test(binary!())).start();
    proxy.settle();
    let explain = |line: &str| run_in(&cluster.node1.namespace, &mut kubelane(line));
    let service = |name: &str| {
        let service = explain(&format!("explain {name} -o json")).json()["services"][0].take();
        assert_eq!(service["differences"], json!([]), "{service}");
        service
    };
    let each = |list: &Value, key: &str| -> Value {
        list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
    };
    let shares = |service: &Value| {
        each(&service["ports"][0]["frontends"][0]["paths"][0]["backends"], "share")
    };
    assert_eq!(service("web")["findings"], json!([]));
    assert_eq!(each(&service("manual")["findings"], "code"), json!(["failoverOff"]));

    let silence =
        "table ip dead { chain input { type filter hook input priority 0; policy drop; }; }";
    dead.run_with_input("nft -f -", silence);
    let (client, mut waiting) = (cluster.pod("client", &cluster.node1), Vec::new());
    // One in three goes to the dead pod, so all of these miss it once in 10^10 runs.
    for _ in 0..60 {
        let socket = client.enter(|| Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None));
        let socket = socket.unwrap();
        let _ = socket.connect(&web.cluster_ip(V4).into());
        waiting.push(socket);
    }
    eventually("a backend is ejected", 1.0, || proxy.metric("kubelane_failover_ejected_backends"));
    proxy.settle();

    let web = service("web");
    assert_eq!(
        (each(&web["findings"], "code"), shares(&web)),
        (json!(["ejected"]), json!([0.5, 0.5]))
    );
    let left_out = &web["ports"][0]["leftOut"];
    assert_eq!(each(left_out, "reason"), json!(["ejected"]));
    assert_eq!(each(left_out, "address"), json!([dead.ip(V4)]));
    let shown = explain("explain web").text();
    for words in ["ejected: no answer", "holds exactly this", "warning: backend ejected"] {
        assert!(shown.contains(words), "{shown}");
    }
    for (name, codes, left, why) in [
        ("only", json!(["notEjected"]), json!([1.0]), "half of a list"),
        ("manual", json!(["notEjected", "failoverOff"]), json!([0.5, 0.5]), "has failover off"),
    ] {
        let service = service(name);
        assert_eq!((each(&service["findings"], "code"), shares(&service)), (codes, left));
        assert!(service["findings"][0]["message"].as_str().unwrap().contains(why), "{service}");
    }

    dead.run("nft delete table ip dead");
    eventually("it has returned", json!([]), || service("web")["findings"].take());
}

#[test]
fn probes_tell_which_leg_fails_and_none_is_sent_unasked() {
    let cluster = Cluster::start();
    let [live, dead] = ["live", "dead"].map(|name| cluster.pod(name, &cluster.node2));
    let service = |name, number, protocol, target| {
        Service::new(name, number).only(V4).ports([Port::new(protocol, 80).target(target)])
    };
    let stolen = service("stolen", 11, Tcp, 8080);
    cluster.api.serve(&service("web", 10, Tcp, 8080).node_port(), [&live]);
    cluster.api.serve(&stolen, [&live]);
    cluster.api.serve(&service("closed", 12, Tcp, 9), [&live]);
    cluster.api.serve(&service("walled", 13, Tcp, 8080).without_failover(), [&dead]);
    cluster.api.serve(&service("mute", 14, Udp, 9999), [&live]);
    let local = service("local", 15, Tcp, 8080).node_port().external_local();
    let near = cluster.pod("near", &cluster.node1);
    cluster.api.serve(&local, [&near]);
    let _mute = live.enter(|| UdpSocket::bind("0.0.0.0:9999")).unwrap();
    let wall = "table ip wall { chain input { type filter hook input priority 0; policy drop; }; }";
    dead.run_with_input("nft -f -", wall);
    let (from, to) = (stolen.cluster_ip(V4).ip(), live.ip(V4));
    let theft = format!(
        "table ip thief {{ chain output {{ type nat hook output priority -100; \
         ip daddr {from} tcp dport 80 dnat to {to}:9; }}; }}"
    );
    cluster.node1.run_with_input("nft -f -", &theft);
    let proxy = cluster.proxy(&cluster.node1, Program::under_test(binary!())).start();
    proxy.settle();
    let explain = |line: String| run_in(&cluster.node1.namespace, &mut kubelane(&line)).json();

    assert_eq!(explain("explain web -o json".into())["services"][0]["probes"], Value::Null);
    assert_eq!(live.accepted(), 0);
    for (name, outcomes, codes, not_checked) in [
        ("web", json!(["answered", "answered", "answered"]), json!([]), "from this host only"),
        ("stolen", json!(["refused", "answered"]), json!(["foreignDnat", "frontendFails"]), ""),
        ("closed", json!(["refused", "refused"]), json!(["backendRefuses"]), ""),
        (
            "local --node node2",
            json!(["answered", "refused", "answered"]),
            json!(["noLocalEndpoints"]),
            "",
        ),
        ("mute", json!(["silent", "silent"]), json!([]), "no reply proves nothing"),
        ("walled", json!(["timedOut", "timedOut"]), json!(["backendSilent", "failoverOff"]), ""),
    ] {
        let report = explain(format!("explain {name} --probe -o json"));
        let each = |list: &str, key: &str| -> Value {
            report["services"][0][list]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it[key].clone())
                .collect()
        };
        assert_eq!(
            (each("probes", "outcome"), each("findings", "code")),
            (outcomes, codes),
            "{name}"
        );
        assert!(report["notChecked"].to_string().contains(not_checked), "{report}");
    }
}
