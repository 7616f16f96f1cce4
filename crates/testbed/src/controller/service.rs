//! A LoadBalancer Service, as its owner sees it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::text;
use crate::{Api, Must, wait_for};

/// A handle to a Service in the API server. Each method asks afresh.
#[derive(Clone)]
pub struct Balanced {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    api: Api,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub warning: bool,
    pub reason: String,
    pub message: String,
    pub count: u64,
    pub source: String,
}

impl Balanced {
    #[track_caller]
    pub fn get(&self) -> Value {
        self.api.get(&self.path())
    }

    /// A merge patch, in which null removes and a list replaces. It may hold a status.
    #[track_caller]
    pub fn patch(&self, patch: Value) {
        if patch.as_object().is_some_and(|fields| fields.keys().any(|key| key != "status")) {
            self.api.demand("PATCH", &self.path(), Some(&patch));
        }
        if let Some(status) = patch.get("status") {
            let path = format!("{}/status", self.path());
            self.api.demand("PATCH", &path, Some(&json!({"status": status})));
        }
    }

    #[track_caller]
    pub fn annotate(&self, key: &str, value: Option<&str>) {
        self.patch(json!({"metadata": {"annotations": {key: value}}}));
    }

    /// Returns at once; a finalizer keeps the Service for now.
    #[track_caller]
    pub fn delete(&self) {
        self.api.demand("DELETE", &self.path(), None);
    }

    pub fn exists(&self) -> bool {
        let (_, found) = self.api.request("GET", &self.path(), None).must("reach the API server");
        found["metadata"]["uid"] == self.uid
    }

    #[track_caller]
    pub fn wait_until_gone(&self) {
        self.wait_for("to go", || (!self.exists()).then_some(()));
    }

    /// `status.loadBalancer.ingress`.
    pub fn ingress(&self) -> Vec<Value> {
        list(self.get()["status"]["loadBalancer"]["ingress"].take())
    }

    /// The IP, or else the hostname, of each entry in the status.
    pub fn addresses(&self) -> Vec<String> {
        self.ingress().iter().map(|one| text(one.get("ip").unwrap_or(&one["hostname"]))).collect()
    }

    /// Waits for a status, and gives its first address.
    #[track_caller]
    pub fn wait_for_address(&self) -> String {
        self.wait_for("to have an address", || self.addresses().into_iter().next())
    }

    pub fn annotation(&self, key: &str) -> Option<String> {
        self.get()["metadata"]["annotations"].get(key).map(text)
    }

    pub fn finalizers(&self) -> Vec<String> {
        list(self.get()["metadata"]["finalizers"].take()).iter().map(text).collect()
    }

    pub fn node_ports(&self) -> Vec<u16> {
        let ports = list(self.get()["spec"]["ports"].take());
        ports.iter().filter_map(|port| port["nodePort"].as_u64()?.try_into().ok()).collect()
    }

    /// The controllers' Events that `kubectl describe` would show, the least recently written first.
    pub fn events(&self) -> Vec<Event> {
        let Self { namespace, uid, .. } = self;
        let about = format!("metadata.namespace={namespace},involvedObject.uid={uid}");
        let by_version = self.api.our_events(&about).into_iter().map(|item| {
            let event = Event {
                warning: item["type"] == "Warning",
                reason: text(&item["reason"]),
                message: text(&item["message"]),
                count: item["count"].as_u64().unwrap_or(1),
                source: text(&item["source"]["component"]),
            };
            (text(&item["metadata"]["resourceVersion"]).parse::<u64>().ok(), event)
        });
        BTreeMap::from_iter(by_version).into_values().collect()
    }

    pub fn reasons(&self) -> Vec<String> {
        self.events().into_iter().map(|event| event.reason).collect()
    }

    /// Waits for an Event with this reason whose message holds all of `words`.
    #[track_caller]
    pub fn wait_for_event(&self, reason: &str, words: &[&str]) -> Event {
        let matches = |event: &Event| {
            event.reason == reason && words.iter().all(|word| event.message.contains(word))
        };
        let what = format!("to have the Event {reason} with {words:?}");
        self.wait_for(&what, || self.events().into_iter().rfind(matches))
    }

    /// Replaces the Service's one EndpointSlice, with a ready endpoint on each of `nodes`.
    #[track_caller]
    pub fn endpoints_on(&self, nodes: &[&str]) {
        let endpoint =
            |(index, node)| json!({"addresses": [format!("10.244.0.{index}")], "nodeName": node});
        let labels = json!({"kubernetes.io/service-name": self.name});
        self.api.apply(&json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"namespace": self.namespace, "name": self.name, "labels": labels},
            "endpoints": (1..).zip(nodes).map(endpoint).collect::<Value>(),
        }));
    }

    #[track_caller]
    pub(super) fn create(api: &Api, name: &str, changes: Value) -> Self {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        if namespace != "default" {
            let object = json!({"metadata": {"name": namespace}});
            api.request("POST", "/api/v1/namespaces", Some(&object)).must("make a namespace");
        }
        let mut object = json!({
            "metadata": {"name": name},
            "spec": {"type": "LoadBalancer", "ports": [{"name": "http", "port": 80}]},
        });
        merge(&mut object, changes);
        let path = format!("/api/v1/namespaces/{namespace}/services");
        let uid = text(&api.demand("POST", &path, Some(&object))["metadata"]["uid"]);
        let service =
            Self { namespace: namespace.into(), name: name.into(), uid, api: api.clone() };
        if let Some(status) = object.get("status") {
            service.patch(json!({"status": status}));
        }
        service
    }

    fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/services/{}", self.namespace, self.name)
    }

    /// On failure it shows the Service's Events, which usually say why.
    #[track_caller]
    fn wait_for<T>(&self, what: &str, check: impl FnMut() -> Option<T>) -> T {
        struct Witness<'a>(&'a Balanced);
        impl Drop for Witness<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    let path = format!("/api/v1/namespaces/{}/events", self.0.namespace);
                    let mut reply = self.0.api.request("GET", &path, None).unwrap_or_default().1;
                    for event in list(reply.get_mut("items").map(Value::take).unwrap_or_default()) {
                        let about = &event["involvedObject"]["name"];
                        eprintln!("Event on {about}: {} {}", event["reason"], event["message"]);
                    }
                }
            }
        }
        let _witness = Witness(self);
        wait_for(&format!("Service {} {what}", self.name), check)
    }
}

fn list(value: Value) -> Vec<Value> {
    serde_json::from_value(value).unwrap_or_default()
}

fn merge(object: &mut Value, changes: Value) {
    match changes {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(key, value)| merge(&mut object[key], value));
        }
        value => *object = value,
    }
}
