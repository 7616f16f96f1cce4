//! The controller's pods at work. Azure is the simulator, and no OpenStack answers.

use std::fs;

use kubelane_testbed::{
    Value,
    arm::{Arm, Behaviour, Effect, Fault},
    controller::{ControlPlane, SecurePort},
    eventually, json, wait_for,
};

use crate::{chart::template, kubelet::Container, metrics::unexported, site::Site};

#[test]
fn the_manifests_serve_a_class_and_export_what_the_alerts_need() {
    let (site, arm) = azure();
    let plane = ControlPlane::of(site.server(), &site.node1.namespace);
    // That has installed the rights for either cloud.
    site.kubectl("delete -n kube-system clusterrole,role kubelane-controller");
    let class = json!({"spec": {"loadBalancerClass": "kubelane.io/load-balancer"}});

    add_secret(&site, "kube-system", "azure-cloud-provider", "cloud-config", &arm.config());
    site.apply("manifests/controller-azure.yaml");
    arm.inject(Fault::on("PUT", "publicIPAddresses", Effect::status(400, "InvalidParameter")));
    let azure = Container::start(&site, &site.node1, &site.workload("kube-system", CONTROLLER));
    let (stock, web) = (plane.service("stock", json!({})), plane.service("web", class.clone()));
    web.wait_for_address();
    assert_eq!(stock.finalizers(), [""; 0]);
    azure.expect_probes(200, 200);
    let mut pages = metrics(&site);
    drop(azure);

    let config = "[Global]\nauth-url=http://127.0.0.1:9/v3\n\
                  application-credential-id=id\napplication-credential-secret=hush\n";
    add_secret(&site, "kube-system", "cloud-config", "cloud.conf", &config.into());
    site.apply("manifests/controller-openstack.yaml");
    let openstack = Container::start(&site, &site.node1, &site.workload("kube-system", CONTROLLER));
    plane.service("shop", class).wait_for_event("SyncLoadBalancerFailed", &["127.0.0.1:9"]);
    openstack.expect_probes(200, 503);
    pages += &metrics(&site);
    assert_eq!(unexported("kubelane-controller", &pages), [""; 0]);

    // A pod that cannot read the cluster waits, and is not killed.
    site.kubectl("delete clusterrolebinding kubelane-controller");
    let waiting = Container::start(&site, &site.node2, &site.workload("kube-system", CONTROLLER));
    waiting.expect_probes(200, 503);
}

#[test]
fn the_charts_replicas_use_every_right_that_they_have_and_no_other() {
    let (site, arm) = azure();
    let values = json!({"proxy": {"enabled": false}, "controller": {
        "enabled": true, "provider": "azure", "defaultClass": true,
        "loadBalancerClass": "Example.com/kube_lane",
        "cloudConfig": {"watch": true}, "rbac": {"readNamespaces": true},
    }});
    site.helm("network", &values);
    let mut config = arm.config();
    config["loadBalancerBackendPoolConfigurationType"] = "nodeIP".into();
    config["multipleStandardLoadBalancerConfigurations"] = json!([
        {"name": "kubernetes", "primaryVMSet": "pool"},
        {"name": "gold", "primaryVMSet": "fast",
         "serviceNamespaceSelector": {"matchLabels": {"tier": "gold"}}},
    ]);
    add_secret(&site, "network", "azure-cloud-provider", "cloud-config", &config);

    let deployment = site.workload("network", CONTROLLER);
    let leader = Container::start(&site, &site.node1, &deployment);
    site.kubectl("create service loadbalancer web --tcp=80");
    let web = "/api/v1/namespaces/default/services/web";
    let ingress = || site.api.get(web).pointer("/status/loadBalancer/ingress/0/ip").cloned();
    wait_for("an address", ingress);
    let standby = Container::start(&site, &site.node2, &deployment);
    leader.expect_probes(200, 200);
    // The simulator is on the other node's loopback, so this one could not take over.
    standby.expect_probes(200, 503);
    eventually("the standby", true, || standby.log().contains("standing by"));
    eventually("the guard", Some(401), || Some(leader.get("https", "/metrics", true)?.0));

    // The controller records this group in an annotation, and repeats an Event. Both are patches.
    arm.with(|cloud| cloud.add_group("elsewhere"));
    let key = "service.beta.kubernetes.io/azure-load-balancer-resource-group";
    site.kubectl(&format!("annotate service web {key}=elsewhere"));
    site.expect_exact_rights("network", "kubelane-controller");
}

/// The simulator listens on `node1`, and the Nodes are its machines.
fn azure() -> (Site, Arm) {
    let site = Site::start();
    [&site.node1, &site.node2].iter().for_each(|node| site.api.delete(&node.object()));
    let arm = site.node1.enter(|| Arm::start(Behaviour::default()));
    arm.with(|cloud| cloud.add_scale_set("pool", 2)).iter().for_each(|node| site.api.apply(node));
    (site, arm)
}

fn add_secret(site: &Site, namespace: &str, name: &str, key: &str, content: &Value) {
    let text = content.as_str().map_or_else(|| content.to_string(), Into::into);
    site.api.apply(&json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": namespace},
        "stringData": {key: text},
    }));
}

/// Scrapes the controller on `node1` with the account that the chart gives its PodMonitor.
fn metrics(site: &Site) -> String {
    let values =
        "controller.enabled=true,controller.provider=azure,monitoring.podMonitors.enabled=true";
    let render = |file: &str| {
        let only = format!("templates/{file}.yaml");
        String::from_utf8(template(&["--set", values, "--show-only", &only]).stdout).unwrap()
    };
    assert!(render("monitoring").contains("name: kubelane-scraper\n          key: token"));
    fs::write(site.file("scraper.yaml"), render("controller-scraper")).unwrap();
    site.kubectl(&format!("apply -f {}", site.file("scraper.yaml").display()));
    let token = site.kubectl("create token -n kube-system kubelane-scraper");
    let port = SecurePort::at(&site.node1.namespace, 10268);
    assert_eq!(port.get("/metrics").unwrap().0, 401);
    let scrape =
        || port.get_as(Some(token.trim()), "/metrics").filter(|(status, _)| *status == 200);
    wait_for("the scraper's rights", scrape).1
}

const CONTROLLER: &str = "deployment/kubelane-controller";
