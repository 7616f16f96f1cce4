//! The workload in protobuf, with the fields that objects have in a live cluster: owners, field
//! managers and a pod behind each backend. Like the API server, it writes empty fields too.

use kubelane_testbed::{Family, Node, Port};

use super::protobuf::Message;
use crate::workload::{AFFINITY_SECONDS, App, Backend, FRONTEND_BITS, FRONTENDS, Shape};

pub fn service(app: &App, version: u64) -> Message {
    let (name, mut service) = (app.name(), Message::default());
    service.nested(1, |meta| {
        identity(meta, &name, "default", version).text(5, &uid(1, app.number));
        meta.entry(11, "app.kubernetes.io/name", &name);
        managed(meta, "helm", "v1", SERVICE_FIELDS)
    });
    service.nested(2, |spec| {
        for Port { name, protocol, port, target } in app.ports() {
            spec.nested(1, |entry| {
                entry.text(1, &name).text(2, protocol.name()).number(3, port);
                entry.nested(4, |to| to.number(1, 0u8).number(2, target).text(3, ""));
                entry.number(5, app.node_port().unwrap_or(0))
            });
        }
        let ip = |family| app.cluster_ips().ip(family).to_string();
        let (local, sticky) = (app.shape == Shape::Local, app.shape == Shape::Affinity);
        spec.entry(2, "app.kubernetes.io/name", &name).text(3, &ip(Family::V4));
        spec.text(4, if local { "NodePort" } else { "ClusterIP" });
        spec.text(7, if sticky { "ClientIP" } else { "None" }).text(8, "").text(10, "");
        spec.text(11, if local { "Local" } else { "" }).number(12, 0u8).number(13, false);
        if sticky {
            spec.nested(14, |config| config.nested(1, |ip| ip.number(1, AFFINITY_SECONDS)));
        }
        spec.text(17, if app.families().len() == 1 { "SingleStack" } else { "RequireDualStack" });
        for family in app.families() {
            spec.text(18, &ip(*family)).text(19, family.name());
        }
        spec.text(22, "Cluster")
    });
    service.nested(3, |status| status.text(1, ""));
    service
}

pub fn slice(app: &App, version: u64) -> Message {
    let (service, mut slice) = (app.name(), Message::default());
    slice.nested(1, |meta| {
        let name = format!("{}-{}", app.slice_name(), app.family.pick("ipv4", "ipv6"));
        let unique = uid(app.family.pick(4, 6) << 8 | app.part, app.number);
        identity(meta, &name, "default", version).text(2, &format!("{service}-")).text(5, &unique);
        meta.entry(11, "app.kubernetes.io/name", &service)
            .entry(11, "endpointslice.kubernetes.io/managed-by", "endpointslice-controller.k8s.io")
            .entry(11, "kubernetes.io/service-name", &service);
        meta.nested(13, |owner| {
            owner.text(1, "Service").text(3, &service).text(4, &uid(1, app.number));
            owner.text(5, "v1").number(6, true).number(7, true)
        });
        managed(meta, "kube-controller-manager", "discovery.k8s.io/v1", SLICE_FIELDS)
    });
    for Backend { ips, local } in app.backends() {
        let pod = ips.0.to_bits();
        slice.nested(2, |endpoint| {
            endpoint.text(1, &ips.ip(app.family).to_string());
            endpoint.nested(2, |is| is.number(1, true).number(2, true).number(3, false));
            endpoint.nested(4, |target| {
                let name = format!("{service}-7c9d8b6f54-{:05x}", pod & 0xf_ffff);
                target.text(1, "Pod").text(2, "default").text(3, &name).text(4, &uid(2, pod));
                target.text(5, "").text(6, "").text(7, "")
            });
            let (node, zone) = if local { ("node1", "a") } else { ("node2", "b") };
            endpoint.text(6, node).text(7, zone)
        });
    }
    for Port { name, protocol, target, .. } in app.ports() {
        slice.nested(3, |port| port.text(1, &name).text(2, protocol.name()).number(3, target));
    }
    slice.text(4, app.family.name());
    slice
}

pub fn node(node: &Node, version: u64) -> Message {
    let [v4, v6] = Family::BOTH.map(|family| node.pod_cidr(family).to_string());
    let mut object = Message::default();
    object.nested(1, |meta| {
        identity(meta, &node.name, "", version).text(5, &uid(3, 1));
        meta.entry(11, "topology.kubernetes.io/zone", "a")
    });
    object.nested(2, |spec| spec.text(1, &v4).text(7, &v4).text(7, &v6));
    object.nested(3, |status| {
        for ip in Family::BOTH.map(|family| node.ip(family).to_string()) {
            status.nested(5, |address| address.text(1, "InternalIP").text(2, &ip));
        }
        status
    });
    object
}

pub fn service_cidr(version: u64) -> Message {
    let [v4, v6] = Family::BOTH.map(|family| FRONTENDS.net(family, FRONTEND_BITS).to_string());
    let mut object = Message::default();
    object.nested(1, |meta| identity(meta, "kubernetes", "", version).text(5, &uid(3, 2)));
    object.nested(2, |spec| spec.text(1, &v4).text(1, &v6));
    object
}

fn identity<'a>(meta: &'a mut Message, name: &str, space: &str, version: u64) -> &'a mut Message {
    meta.text(1, name).text(3, space).text(4, "").text(6, &version.to_string());
    meta.number(7, 1u8).nested(8, time)
}

fn managed<'a>(meta: &'a mut Message, by: &str, api: &str, fields: &str) -> &'a mut Message {
    meta.nested(17, |entry| {
        entry.text(1, by).text(2, "Update").text(3, api).nested(4, time).text(6, "FieldsV1");
        entry.nested(7, |set| set.text(1, fields)).text(8, "")
    })
}

fn time(time: &mut Message) -> &mut Message {
    time.number(1, CREATED).number(2, 0u8)
}

fn uid(kind: u32, number: u32) -> String {
    format!("{number:08x}-{kind:04x}-4000-8000-000000000000")
}

/// The start of 2026.
const CREATED: u64 = 1_767_225_600;
const SERVICE_FIELDS: &str = concat!(
    r#"{"f:metadata":{"f:labels":{".":{},"f:app.kubernetes.io/name":{}}},"f:spec":{"#,
    r#""f:internalTrafficPolicy":{},"f:ports":{".":{},"k:{\"port\":8000,\"protocol\":\"TCP\"}":{"#,
    r#"".":{},"f:name":{},"f:port":{},"f:protocol":{},"f:targetPort":{}}},"f:selector":{},"#,
    r#""f:sessionAffinity":{},"f:type":{}}}"#,
);
const SLICE_FIELDS: &str = concat!(
    r#"{"f:addressType":{},"f:endpoints":{},"f:metadata":{"f:generateName":{},"f:labels":{".":{},"#,
    r#""f:app.kubernetes.io/name":{},"f:endpointslice.kubernetes.io/managed-by":{},"#,
    r#""f:kubernetes.io/service-name":{}},"f:ownerReferences":{".":{},"#,
    r#""k:{\"uid\":\"00000000-0001-4000-8000-000000000000\"}":{}}},"f:ports":{}}"#,
);
