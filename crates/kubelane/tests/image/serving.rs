//! The Linux image as a pod on a kubeadm node.

use std::{net::UdpSocket, thread};

use kubelane_testbed::{
    Cluster, Family, Host, PATIENCE, Pod, Protocol, Service, Value, eventually,
};
use rustix::{
    process::{Signal, kill_process},
    thread::CapabilitySet,
};

use crate::{
    container::Container,
    dist::Dist,
    manifests::{API_SERVER, kubeadm, only, pod_of, shipped},
};

#[test]
fn kubeadms_pod_serves_with_only_the_charts_capabilities() {
    let Some(dist) = Dist::find() else { return };
    let (image, cluster) = (dist.linux_image(), Cluster::start());
    let objects = kubeadm(&cluster, API_NAME);
    let context = pod_of(&shipped("proxy-linux"))["containers"][0]["securityContext"].take();
    let mut pod = admit(&cluster, &objects);
    pod["containers"][0]["securityContext"] = context.clone();

    let etc = [("hosts", &*format!("{API_SERVER} {API_NAME}\n"))];
    let container = Container::start(&cluster, &image, &pod, only(&objects, "ConfigMap"), &etc);
    expect_service(&cluster, &container);

    let granted = context["capabilities"]["add"].as_array().unwrap().iter();
    let granted = granted.map(|name| CapabilitySet::from_name(name.as_str().unwrap()).unwrap());
    let granted = format!("{:016x}", CapabilitySet::from_iter(granted).bits());
    assert_eq!([container.status("CapPrm"), container.status("NoNewPrivs")], [&*granted, "1"]);
    // The first process of a namespace gets only the signals that it handles.
    kill_process(container.pid(), Signal::TERM).unwrap();
    assert_eq!(container.proxy.wait().code(), Some(0));
}

#[test]
fn kubeadms_pod_needs_no_change_but_the_image() {
    let Some(dist) = Dist::find() else { return };
    let (image, cluster) = (dist.linux_image(), Cluster::start());
    let objects = kubeadm(&cluster, API_NAME);
    let pod = admit(&cluster, &objects);

    // A static binary in an image with no libraries must still resolve names.
    serve_dns(&cluster.node1);
    let etc = [("hosts", ""), ("resolv.conf", "nameserver 127.0.0.1\n")];
    let container = Container::start(&cluster, &image, &pod, only(&objects, "ConfigMap"), &etc);
    let (web, _backend) = expect_service(&cluster, &container);

    // Both take a sysctl.
    let port = web.node_port_on(&cluster.node1, Family::V4).port();
    assert_eq!(cluster.node1.tcp(([127, 0, 0, 1], port).into()).answer().name, "backend");
    let timeout = "cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";
    assert_eq!(cluster.node1.run(timeout), "86400\n");
}

#[test]
fn the_charts_pod_takes_over_from_legacy_iptables() {
    let Some(dist) = Dist::find() else { return };
    let (image, cluster) = (dist.linux_image(), Cluster::start());
    let objects = kubeadm(&cluster, &API_SERVER.to_string());
    let mut pod = admit(&cluster, &shipped("proxy-linux"));
    // The proxy's own container must manage without the privileged one.
    pod["initContainers"].take();
    let stale = r#"*nat
:KUBE-SERVICES -
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.10 -j DNAT --to-destination 10.244.2.250
COMMIT
"#;
    cluster.node1.run_with_input("iptables-legacy-restore", stale);

    let container = Container::start(&cluster, &image, &pod, only(&objects, "ConfigMap"), &[]);
    eventually("the stale rule is reached", false, || {
        cluster.node1.run("iptables-legacy -t nat -S").contains("-j KUBE-SERVICES")
    });
    expect_service(&cluster, &container);
}

/// Creates the service account and its rights, and returns the pod's spec.
fn admit(cluster: &Cluster, objects: &[Value]) -> Value {
    let kinds = ["ServiceAccount", "ClusterRole", "ClusterRoleBinding"];
    for object in objects.iter().filter(|object| kinds.iter().any(|kind| object["kind"] == *kind)) {
        cluster.api.apply(object);
    }
    pod_of(objects)
}

/// Writes a Service, and reaches it at every frontend from every origin.
fn expect_service(cluster: &Cluster, container: &Container) -> (Service, Pod) {
    let web = Service::new("web", 10).exposed();
    let (client, backend) =
        (cluster.pod("client", &cluster.node1), cluster.pod("backend", &cluster.node2));
    cluster.api.serve(&web, [&backend]);
    container.proxy.settle();
    container.proxy.wait_until_ready();
    for from in [&*client, &*cluster.node1, &cluster.outside] {
        for to in Family::BOTH.into_iter().flat_map(|family| web.frontends(&cluster.node1, family))
        {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                assert_eq!(from.probe(protocol, to).answer().name, "backend");
            }
        }
    }
    (web, backend)
}

/// Answers every question for an IPv4 address with the API server's, until none has come for long.
fn serve_dns(node: &Host) {
    let socket = node.enter(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((size, asker)) = socket.recv_from(&mut buffer) {
            let mut reply = buffer[..size].to_vec();
            reply[2..4].copy_from_slice(&[0x81, 0x80]);
            if reply.ends_with(&[0, 1, 0, 1]) {
                // One record: the question's name, type and class, a minute to live, four bytes.
                reply[7] = 1;
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
                reply.extend(API_SERVER.octets());
            }
            socket.send_to(&reply, asker).unwrap();
        }
    });
}

/// One of the names in the API server's certificate.
const API_NAME: &str = "kubernetes.default.svc";
