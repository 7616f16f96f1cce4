//! With an API server of its own, since every explanation would see these DaemonSets.

use std::{fs, process::Command};

use kubelane_testbed::{
    ApiServer, Cluster, Service, Value, eventually, find_program, json, wait_for,
};

use crate::{kubelane, run_in};

#[test]
fn the_settings_are_the_running_daemon_sets_and_kubectls_dumps_are_read() {
    let cluster = Cluster::with_own(ApiServer::new(&[]));
    let (api, namespace) = (&cluster.api, &cluster.server().namespace);
    api.serve(&Service::new("web", 10), [&cluster.pod("backend", &cluster.node2)]);
    let ask = |flags: &str| {
        let mut command = kubelane(&format!("explain web -o json {flags}"));
        run_in(namespace, command.env("KUBECONFIG", cluster.kubeconfig()))
    };
    let settings = || ask("").json()["settings"].take();
    let skipped = ask("").json()["notChecked"].to_string();
    assert!(skipped.contains("ConfigMaps in kube-system may not be listed"), "{skipped}");

    let group = "rbac.authorization.k8s.io";
    api.apply(&json!({
        "apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": "admin"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"apiGroup": group, "kind": "User", "name": ApiServer::PROXY_USER}],
    }));
    api.apply(&config_map("kube-proxy", "clusterCIDR: 10.1.0.0/16"));
    api.apply(&config_map(
        "lane-proxy",
        "clusterCIDR: 10.2.0.0/16\niptables: {masqueradeAll: true}",
    ));
    eventually(
        "the role counts",
        json!(["From ConfigMap kube-system/kube-proxy: pods are 10.1.0.0/16.", []]),
        || json!([settings(), ask("").json()["assumptions"]]),
    );

    let stock = |nodes| {
        let container = json!({
            "command": ["kube-proxy", "--cluster-cidr", "10.3.0.0/16"],
            "args": ["--masquerade-all=$(ALL)", "--hostname-override=$(NODE_NAME)"],
        });
        daemon_set("kube-proxy", json!({"k8s-app": "kube-proxy"}), container, nodes)
    };
    let ours = |nodes| {
        let file = "/var/lib/kube-proxy/config.conf";
        let container = json!({
            "args": ["proxy", format!("--config={file}"), "--hostname-override=$(NODE_NAME)"],
            "volumeMounts": [{"name": "config", "mountPath": file, "subPath": "config.conf"}],
        });
        let labels =
            json!({"app.kubernetes.io/name": "kubelane", "app.kubernetes.io/component": "proxy"});
        daemon_set("lane-proxy", labels, container, nodes)
    };
    let script = json!({"args": ["start.ps1"]});
    let on_windows = daemon_set("kube-proxy-windows", json!({"k8s-app": "kube-proxy"}), script, 9);
    [stock(2), ours(0), on_windows].iter().for_each(|set| api.apply(set));
    assert_eq!(settings(), "From DaemonSet kube-system/kube-proxy: pods are 10.3.0.0/16.");
    let assumed = "The proxy acts as without --masquerade-all=$(ALL), which each node fills in.";
    assert_eq!(ask("").json()["assumptions"], json!([assumed]));
    [stock(1), ours(1)].iter().for_each(|set| api.apply(set));
    let from_ours =
        "From DaemonSet kube-system/lane-proxy: pods are 10.2.0.0/16, and masqueradeAll is on.";
    assert_eq!(settings(), from_ours);
    assert!(ask("").text().contains("kube-proxy is still on 1 node"));

    let refused = ask("--as guest").errors;
    assert!(refused.contains("User \"guest\" cannot list"), "{refused}");
    assert_eq!(ask("--as guest --as-group system:masters").json()["settings"], from_ours);

    // A pod puts the marks of its log between the lists.
    let metadata = json!({"name": "default", "namespace": "default"});
    let spec = json!({"containers": [{"name": "c", "image": "c"}]});
    api.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    api.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    let folder = cluster.file("dump");
    for (flags, path) in [
        ("-o json".into(), cluster.file("json")),
        ("-o yaml".into(), cluster.file("yaml")),
        (format!("--output-directory={}", folder.display()), folder),
    ] {
        let mut kubectl = Command::new(find_program("kubectl"));
        kubectl.args(["cluster-info", "dump", "-A"]).args(flags.split(' '));
        kubectl.env("KUBECONFIG", cluster.kubeconfig()).env("HOME", cluster.file("home"));
        let printed =
            wait_for("a dump", || Some(run_in(namespace, &mut kubectl)).filter(|it| it.code == 0));
        if !path.exists() {
            assert!(printed.out.contains("==== START logs for container c"));
            fs::write(&path, printed.out).unwrap();
        }
        let shown = run_in(namespace, kubelane("explain web --manifests").arg(&path)).text();
        assert!(shown.contains("unknown: the files lack its endpoints"), "{shown}");
        assert!(!shown.contains("error") && !shown.contains("no Kubernetes objects"), "{shown}");
    }
}

fn config_map(name: &str, settings: &str) -> Value {
    let head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
    json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "kube-system"},
        "data": {"config.conf": format!("{head}{settings}\n")},
    })
}

/// Its volume is the ConfigMap of its own name.
fn daemon_set(name: &str, labels: Value, mut container: Value, nodes: u32) -> Value {
    (container["name"], container["image"]) = ("proxy".into(), "proxy".into());
    let volume = json!({"name": "config", "configMap": {"name": name}});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": [volume]}});
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": "kube-system", "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": pod},
        "status": {"currentNumberScheduled": nodes},
    })
}
