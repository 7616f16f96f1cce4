//! Reads and writes API objects as plain JSON.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::Result;
use kubelane_sandbox::Namespace;
use serde_json::Value;
use ureq::{Agent, http::Request, tls::TlsConfig};

use crate::{Endpoint, Must, Service, say_skipped};

/// Whatever stands for one or more API objects.
pub trait Objects {
    fn objects(&self) -> Vec<Value>;
}

impl Objects for Value {
    fn objects(&self) -> Vec<Value> {
        vec![self.clone()]
    }
}

/// A client of one API server. Clones share its connections.
#[derive(Clone)]
pub struct Api {
    namespace: Namespace,
    url: String,
    token: &'static str,
    agent: Arc<Mutex<Agent>>,
}

impl Api {
    /// Writes a Service, and slices that hold exactly these endpoints.
    #[track_caller]
    pub fn serve(&self, service: &Service, endpoints: impl IntoIterator<Item: Into<Endpoint>>) {
        self.apply(&service.slice(endpoints));
        self.apply(service);
    }

    /// Creates or replaces, status included.
    #[track_caller]
    pub fn apply(&self, objects: &impl Objects) {
        for object in objects.objects() {
            let (collection, path) = paths(&object);
            match self.request("PUT", &path, Some(&object)).must("reach the API server") {
                (200 | 201, _) => {}
                (404, _) => _ = self.demand("POST", &collection, Some(&object)),
                (code, reply) => panic!("PUT {path}: {code} {}", reply["message"]),
            }
            if object.get("status").is_some() {
                self.demand("PUT", &format!("{path}/status"), Some(&object));
            }
        }
    }

    /// For objects that are known to be new and have no status: one request each.
    #[track_caller]
    pub fn create(&self, objects: &impl Objects) {
        for object in objects.objects() {
            self.demand("POST", &paths(&object).0, Some(&object));
        }
    }

    #[track_caller]
    pub fn delete(&self, objects: &impl Objects) {
        for object in objects.objects() {
            self.demand("DELETE", &paths(&object).1, None);
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.demand("GET", path, None)
    }

    /// The messages of [our Events](Self::our_events) about the objects of this name.
    pub fn events(&self, name: &str) -> Vec<String> {
        let events = self.our_events(&format!("involvedObject.name={name}"));
        events.iter().filter_map(|event| Some(event["message"].as_str()?.into())).collect()
    }

    /// The Events that match a field selector, and that a program under test has posted.
    ///
    /// Tests read Events through this alone. The API server posts its own whenever a repair loop
    /// happens to meet a Service that is being made, such as "Cluster IP is not allocated".
    pub fn our_events(&self, selector: &str) -> Vec<Value> {
        let mut events = self.items(&format!("/api/v1/events?fieldSelector={selector}"));
        events.retain(|event| {
            // Each of the two Event APIs names the reporter in another field.
            let reporters = [&event["source"]["component"], &event["reportingComponent"]];
            reporters.iter().any(|reporter| UNDER_TEST.iter().any(|name| *reporter == name))
        });
        events
    }

    /// Whether the server is older than Kubernetes 1.`minor`.
    pub fn predates(&self, minor: u32) -> bool {
        let version = self.get("/version");
        let own = version["gitVersion"].as_str().and_then(|text| text.split('.').nth(1));
        own.unwrap_or_default().parse::<u32>().must("read the server's version") < minor
    }

    /// For a check that needs what came with Kubernetes 1.`minor`: true if the server is older, and
    /// says so.
    pub fn lacks(&self, feature: &str, minor: u32) -> bool {
        let is_older = self.predates(minor);
        if is_older {
            say_skipped(&format!("before 1.{minor}, the API server has no {feature}"));
        }
        is_older
    }

    /// Any request. A `PATCH` is a merge patch; a reply that is not JSON comes as a string.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<(u16, Value)> {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        self.send(method, path, kind, body.map(Value::to_string).unwrap_or_default())
    }

    /// `kind` is the content type, less `application/`.
    pub(crate) fn send(
        &self,
        method: &str,
        path: &str,
        kind: &str,
        body: String,
    ) -> Result<(u16, Value)> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Content-Type", format!("application/{kind}"))
            .body(body)?;
        let agent = self.agent.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut response = self.namespace.enter(|| agent.run(request))??;
        let text = response.body_mut().with_config().limit(LARGEST_REPLY).read_to_string()?;
        Ok((response.status().as_u16(), serde_json::from_str(&text).unwrap_or(text.into())))
    }

    pub(crate) fn new(namespace: &Namespace, url: String, token: &'static str) -> Self {
        Self { namespace: namespace.clone(), url, token, agent: Arc::new(agent().into()) }
    }

    /// Forgets the connections to a server that has gone.
    pub(crate) fn disconnect(&self) {
        *self.agent.lock().unwrap_or_else(PoisonError::into_inner) = agent();
    }

    /// Removes what an earlier scenario left for a proxy to see.
    pub(crate) fn wipe(&self) {
        for (version, kind, plural) in [
            ("v1", "Service", "services"),
            ("discovery.k8s.io/v1", "EndpointSlice", "endpointslices"),
            ("v1", "Node", "nodes"),
            ("networking.k8s.io/v1", "ServiceCIDR", "servicecidrs"),
            ("v1", "Event", "events"),
        ] {
            if kind == "ServiceCIDR" && self.predates(33) {
                continue;
            }
            for mut item in self.items(&format!("{}/{plural}", root(version))) {
                (item["apiVersion"], item["kind"]) = (version.into(), kind.into());
                if item["metadata"]["name"] == "kubernetes" {
                    continue;
                }
                self.delete(&item);
                if item["metadata"]["finalizers"].is_array() {
                    let release = serde_json::json!({"metadata": {"finalizers": null}});
                    self.demand("PATCH", &paths(&item).1, Some(&release));
                }
            }
        }
    }

    pub(crate) fn items(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path)["items"].take()).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn demand(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (code, reply) = self.request(method, path, body).must("reach the API server");
        assert!(code < 300, "{method} {path}: {code} {}", reply.get("message").unwrap_or(&reply));
        reply
    }
}

pub(crate) fn agent() -> Agent {
    // Nothing but the testbed is in its namespaces, and the certificate is made at start.
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .disable_verification(true);
    let config = Agent::config_builder().tls_config(tls.build()).proxy(None);
    config.http_status_as_error(false).timeout_global(Some(TIMEOUT)).build().into()
}

/// The paths of an object's collection, and of itself.
pub(crate) fn paths(object: &Value) -> (String, String) {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let need = |pointer| text(pointer).unwrap_or_else(|| panic!("no {pointer} in {object}"));
    let scope = text("/metadata/namespace").map(|name| format!("/namespaces/{name}"));
    let (root, kind) = (root(need("/apiVersion")), need("/kind").to_lowercase());
    let collection = format!("{root}{}/{kind}s", scope.unwrap_or_default());
    let path = format!("{collection}/{}", need("/metadata/name"));
    (collection, path)
}

fn root(version: &str) -> String {
    if version.contains('/') { format!("/apis/{version}") } else { format!("/api/{version}") }
}

/// Kubelane, and the programs that tests compare it with.
const UNDER_TEST: [&str; 3] = ["kubelane", "kube-proxy", "service-controller"];
const TIMEOUT: Duration = Duration::from_secs(60);
const LARGEST_REPLY: u64 = 1 << 30;
