//! The objects that run a proxy: ours, and those of the real kubeadm.

use std::{fs, net::Ipv4Addr};

use kubelane_testbed::{CLUSTER_CIDR, Cluster, SERVICE_CIDR, Value, json};

/// Reads a file of `deploy/manifests`.
pub fn shipped(name: &str) -> Vec<Value> {
    let path = format!("{}/../../deploy/manifests/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    serde_saphyr::from_multiple(&fs::read_to_string(path).unwrap()).unwrap()
}

/// kube-proxy as kubeadm installs it for an API server at `host`, but for one setting: the size of
/// the conntrack table is left alone, because it is host-wide.
pub fn kubeadm(cluster: &Cluster, host: &str) -> Vec<Value> {
    let release = cluster.node1.run("kubeadm version --output=short");
    let version = "kubeadm.k8s.io/v1beta4";
    let documents = [
        json!({
            "apiVersion": version, "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": API_SERVER.to_string()},
            "nodeRegistration": {"criSocket": "unix:///nonexistent"},
        }),
        json!({
            "apiVersion": version, "kind": "ClusterConfiguration",
            // Without it, kubeadm asks the internet.
            "kubernetesVersion": release.trim(),
            "controlPlaneEndpoint": format!("{host}:6443"),
            "networking": {"podSubnet": CLUSTER_CIDR, "serviceSubnet": SERVICE_CIDR},
            "controllerManager": {"extraArgs": [{"name": "node-cidr-mask-size-ipv6", "value": "112"}]},
        }),
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "conntrack": {"maxPerCore": 0},
        }),
    ];
    let config = documents.map(|document| document.to_string()).join("\n---\n");
    let command = "kubeadm init phase addon kube-proxy --print-manifest --config=/dev/stdin";
    let printed = cluster.node1.run_with_input(command, &config);
    assert!(printed.contains("maxPerCore: 0\n"), "{printed}");
    serde_saphyr::from_multiple(&printed).unwrap()
}

pub fn only<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).expect(kind)
}

/// The spec of the DaemonSet's pods.
pub fn pod_of(objects: &[Value]) -> Value {
    only(objects, "DaemonSet")["spec"]["template"]["spec"].clone()
}

/// Where the testbed has it.
pub const API_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
