//! Explanations from manifests.

use std::fs;

use insta::assert_snapshot;
use kubelane_testbed::{Value, json, say_skipped, scratch_dir};

use crate::{Ran, folder, kubelane, run};

fn explain(arguments: &str) -> Ran {
    run(&mut kubelane(&format!("explain --manifests shop.yaml {arguments}")))
}

fn session(lines: &[&str]) -> String {
    let one = |line: &&str| {
        let ran = explain(line);
        let is_too_wide = |line: &&str| line.chars().count() > 80 && !line.contains("$ ");
        assert_eq!(ran.out.lines().find(is_too_wide), None);
        ran.transcript(format!("explain {line}").trim_end())
    };
    lines.iter().map(one).collect()
}

#[test]
fn the_table() {
    assert_snapshot!(session(&["", "-n default", "-A --node a1", "-n empty"]));
}

#[test]
fn origins_and_nodes() {
    assert_snapshot!(session(&[
        "shop/web",
        "web -n shop --node c1 --from outside",
        "shop/api --cluster-cidr 10.244.0.0/16 --masquerade-all",
        "shop/api --from 10.244.1.3 --detect-local-mode NodeCIDR",
        "shop/api --from fd00::1",
        "shop/agent",
        "shop/zoned",
        "shop/half-hinted --node a1",
    ]));
}

#[test]
fn addresses() {
    assert_snapshot!(session(&[
        "10.96.0.2:53/udp",
        "[fd00:96::2]:53",
        "203.0.113.1:80 --node b1 --from 198.51.100.7",
        "203.0.113.1:80 --from 10.244.3.9",
        "203.0.113.16:80",
        ":30014",
        "192.0.2.2:30080 --from outside",
        "198.51.100.1:30080 -- --proxy-mode=nftables",
    ]));
}

#[test]
fn kubectls_words_and_a_pods_address() {
    assert_snapshot!(session(&[
        "10.244.2.10",
        "shop/api --from pod/web-2",
        "shop/api --from pod/x"
    ]));
    for line in ["svc/api -n shop", "service/api -n shop", "services api -n shop"] {
        assert_eq!(explain(line).text(), explain("shop/api").text());
    }
    assert!(explain("svc/dns:tcp").text().starts_with("default/dns"));
    assert_eq!(explain("dns.services").code, 1, "a DNS name has no kind in it");

    let scratch = scratch_dir();
    let file = scratch.path().join("more.yaml");
    fs::write(&file, "kind: Service\nmetadata: {name: dns, namespace: services}\n").unwrap();
    let shown = explain(&format!("services/dns --manifests {}", file.display())).text();
    assert!(shown.starts_with("services/dns"), "a namespace wins over the kind: {shown}");
}

#[test]
fn probes_from_a_host_with_no_route_prove_nothing() {
    assert_snapshot!(session(&["shop/web --probe", "dns:udp --probe"]));
}

#[test]
fn at_most_64_probes_are_sent() {
    let ports = Vec::from_iter((1..=70).map(|n| json!({"name": format!("p{n}"), "port": n})));
    let spec = json!({"clusterIP": "10.96.1.1", "ports": ports});
    let scratch = scratch_dir();
    let file = scratch.path().join("wide.json");
    let service = json!({"kind": "Service", "metadata": {"name": "wide"}, "spec": spec});
    fs::write(&file, service.to_string()).unwrap();
    let report = explain(&format!("wide --probe -o json --manifests {}", file.display())).json();
    assert_eq!(report["services"][0]["probes"].as_array().unwrap().len(), 64);
    assert!(report["notChecked"].to_string().contains("6 more connections"));
}

#[test]
fn missing_endpoints() {
    assert_snapshot!(session(&["shop/sliceless", "shop/unready", "misnamed.shop.svc:http"]));
}

#[test]
fn services_that_no_proxy_serves() {
    assert_snapshot!(session(&["shop/meshed", "shop/db", "shop/alias", "shop/invalid"]));
}

#[test]
fn windows() {
    assert_snapshot!(session(&[
        "shop/web --node win",
        "shop/sticky --node win -- --proxy-mode=kernelspace --enable-dsr",
        "shop/unready --node win",
        "dns:tcp --node win",
    ]));
}

fn explain_with(object: &Value, arguments: &str) -> Value {
    let scratch = scratch_dir();
    let file = scratch.path().join("more.json");
    fs::write(&file, object.to_string()).unwrap();
    explain(&format!("{arguments} -o json --manifests {}", file.display())).json()
}

#[test]
fn a_windows_nodes_network_is_listed_as_not_checked_where_ipv6_depends_on_it() {
    let node = json!({
        "kind": "Node", "metadata": {"name": "win6", "labels": {"kubernetes.io/os": "windows"}},
        "status": {"addresses": [{"type": "InternalIP", "address": "fd00::66"}]},
    });
    for (arguments, is_listed) in [
        ("dns --node win6", true),
        ("dns", true),
        ("dns --node a1", false),
        ("dns --node win", false),
        ("shop/api --node win6", false),
    ] {
        let skipped = explain_with(&node, arguments)["notChecked"].to_string();
        assert_eq!(skipped.contains("overlay"), is_listed, "{arguments}: {skipped}");
    }
}

#[test]
fn source_ranges_in_an_annotation_are_left_to_the_cloud() {
    for (key, mode, arguments, wanted) in [
        ("load-balancer-source-ranges", "VIP", "lb", Some("note")),
        ("load-balancer-source-ranges", "VIP", "lb --from 198.18.0.1", Some("warning")),
        ("load-balancer-source-ranges", "VIP", "lb --from 198.18.2.1", None),
        ("load-balancer-source-ranges", "VIP", "lb --from pod/web-2", Some("note")),
        ("load-balancer-source-ranges", "Proxy", "lb --from pod/web-2", Some("warning")),
        ("load-balancer-source-ranges", "VIP", "10.96.1.1:80 --from 198.18.0.1", None),
        ("azure-allowed-ip-ranges", "VIP", "lb --from 198.18.0.1", Some("warning")),
    ] {
        let key = format!("service.beta.kubernetes.io/{key}");
        let annotations = json!({&key: "198.18.1.0/24, 198.18.2.0/24"});
        let service = json!({
            "kind": "Service",
            "metadata": {"name": "lb", "namespace": "shop", "annotations": annotations},
            "spec": {"type": "LoadBalancer", "clusterIP": "10.96.1.1", "ports": [{"port": 80}]},
            "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.99", "ipMode": mode}]}},
        });
        let report = explain_with(&service, &format!("{arguments} -n shop"));
        let findings = report["services"][0]["findings"].as_array().unwrap().iter();
        let found = Vec::from_iter(findings.filter(|it| it["code"] == "sourceRanges"));
        let severities = Vec::from_iter(found.iter().map(|it| it["severity"].as_str().unwrap()));
        assert_eq!(severities, wanted.as_slice(), "{mode} {arguments}: {found:?}");
        for message in found.iter().map(|it| it["message"].as_str().unwrap()) {
            assert!(message.contains(&key), "{message}");
            assert_eq!(message.contains("Nodes do not enforce"), mode == "VIP", "{message}");
        }
    }
}

#[test]
fn mistakes() {
    assert_snapshot!(session(&[
        "shop/wbe",
        "web",
        "shpo/web",
        "shop/hinted",
        "shop/zzz",
        "shop/web:https",
        "10.96.0.1:81",
        "10.244.1.1:81",
        "192.0.2.1:30999",
        ":30999",
        "10.96.0.1:99999",
        "shop/web shop/api",
        "shop/web -n default",
        "shop/web --node winn",
        "shop/web --form pod",
        "shop/web --from mars",
        "shop/web -o yaml",
        "--probe",
        "shop/web --as-group dev",
        "shop/web --context=",
        "shop/web --context other",
        "shop/web --cluster-cidr nonsense",
        "shop/web --cloud-provider aws",
        "shop/web --cloud-provider azure",
        "shop/web -- --cleanup",
        "shop/web --manifests absent.yaml",
    ]));
}

#[test]
fn json_keeps_its_shape() {
    assert_snapshot!(explain("203.0.113.1:80 --node a1 --from outside -o json").text());
    let table = explain("-o json").json();
    assert_eq!((&table["checked"], &table["node"]), (&json!(17), &Value::Null));
    let agent = table["services"].as_array().unwrap().iter().find(|s| s["service"] == "shop/agent");
    assert_eq!(agent.unwrap()["findings"][0]["nodes"], json!(["c1", "win"]));
}

#[test]
fn the_proxys_file_decides_who_is_a_pod() {
    let scratch = scratch_dir();
    let file = scratch.path().join("config.conf");
    let head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
    let body = "clusterCIDR: 10.244.0.0/23\nclientConnection: {kubeconfig: /only/in/its/pod}\n";
    fs::write(&file, [head, body].concat()).unwrap();
    let ask =
        |flags: &str| explain(&format!("shop/api -o json --config {} {flags}", file.display()));
    for (client, origin) in
        [("10.244.1.9", "pod"), ("10.244.2.9", "outside"), ("192.0.2.1", "node")]
    {
        let report = ask(&format!("--from {client}")).json();
        assert_eq!(report["services"][0]["ports"][0]["frontends"][0]["paths"][0]["from"], origin);
        assert_eq!(report["assumptions"], json!([]));
    }
    assert!(ask("--masquerade-all").errors.contains("ignored beside --config"));
}

#[test]
fn every_port_of_a_real_cluster_names_its_service_and_backends() {
    let path = folder().join("../../../../../shared/clusters/openshift-windows.yaml");
    let Ok(text) = fs::read_to_string(&path) else { return say_skipped("../shared is absent") };
    let list: Value = serde_saphyr::from_str(&text).unwrap();
    let each = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let word = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (objects, mut ports, mut backends) = (each(&list["items"]), 0, 0);
    for service in objects.iter().filter(|object| object["kind"] == "Service") {
        let (Value::Object(metadata), ip) =
            (&service["metadata"], word(&service["spec"]["clusterIP"]))
        else {
            panic!("{service}")
        };
        let is_own = |slice: &&Value| {
            slice["metadata"]["namespace"] == metadata["namespace"]
                && slice["metadata"]["labels"]["kubernetes.io/service-name"] == metadata["name"]
        };
        for port in each(&service["spec"]["ports"]).iter().filter(|_| ip.starts_with("172.")) {
            let mut command = kubelane(&format!("explain {ip}:{} --node winhost", port["port"]));
            let shown = run(command.arg("--manifests").arg(&path)).text();
            let name = format!("{}/{} ", word(&metadata["namespace"]), word(&metadata["name"]));
            assert!(shown.starts_with(name.trim_end()), "{name} in {shown}");
            for slice in objects.iter().filter(is_own) {
                let mut targets = each(&slice["ports"]).into_iter();
                let Some(target) = targets.find(|one| word(&one["name"]) == word(&port["name"]))
                else {
                    continue;
                };
                for endpoint in each(&slice["endpoints"]) {
                    let backend =
                        format!("%  {}:{}", word(&endpoint["addresses"][0]), target["port"]);
                    assert!(shown.contains(&backend), "{backend} in {shown}");
                    backends += 1;
                }
            }
            ports += 1;
        }
    }
    assert!(ports == 81 && backends > 81, "{ports} ports, {backends} backends");
}

#[test]
fn the_mode_says_which_system_the_proxys_settings_are_for() {
    let ask = |flags: &str| explain(&format!("shop/web --node win -o json -- {flags}"));
    let assumes_no_dsr = |flags| ask(flags).json()["assumptions"].to_string().contains("enableDSR");
    assert!(assumes_no_dsr("--proxy-mode=nftables"));
    assert!(!assumes_no_dsr("--proxy-mode=kernelspace"));

    let errors = ask("--proxy-mode=kernelspace --source-vip=nonsense").errors;
    assert!(errors.contains("--source-vip: expected an IP address"), "{errors}");
}
