//! A simulator of Azure Resource Manager, as strict as the real one. See `docs/azure-simulator.md`.
//!
//! ```
//! use kubelane_testbed::arm::{Arm, Behaviour, Effect, Fault};
//!
//! let arm = Arm::start(Behaviour::default());
//! let nodes = arm.with(|cloud| cloud.add_scale_set("pool", 3));
//! arm.inject(Fault::on("PUT", "/loadBalancers/", Effect::LoseReply));
//! let azure_json = arm.config().to_string();
//! // Run a controller, then look:
//! assert!(arm.get("loadBalancers/kubernetes").is_null() && arm.writes().is_empty());
//! ```

#[macro_use]
mod refusal;

mod balancer;
mod behaviour;
mod cloud;
mod compute;
mod estate;
mod fault;
mod gateway;
mod http;
mod id;
mod links;
mod login;
mod network;
mod pool;
mod private_link;
mod protocol;
mod public_ip;
mod resource;
mod rules;
mod security;
mod store;
mod write;

use std::{
    env,
    fs::File,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak},
    thread,
};

pub use behaviour::{Behaviour, Bucket, Limits};
pub use cloud::{Cloud, full_id};
pub use fault::{Effect, Fault};
pub use gateway::Call;
use gateway::{Answer, Gateway};
pub use refusal::Refusal;
pub use resource::{Resource, link};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::{Value, json};

use crate::{Must, find_program, say_skipped};

/// Serves on the loopback of the calling thread's network namespace, until it is dropped.
///
/// It starts with a group, a security group and a network of two subnets: [`SUBNET`] and `other`.
pub struct Arm {
    shared: Arc<Shared>,
    listener: TcpListener,
    certificate: Option<String>,
}

impl Arm {
    pub fn start(behaviour: Behaviour) -> Self {
        Self::listen(behaviour, None)
    }

    /// Over HTTPS, with a [certificate](Self::certificate) made now.
    pub fn start_tls(behaviour: Behaviour) -> Self {
        let made = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()]);
        let made = made.must("make a certificate");
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config
                    .with_no_client_auth()
                    .with_single_cert(vec![made.cert.der().clone()], key.into())
            });
        let mut arm = Self::listen(behaviour, Some(config.must("set up TLS").into()));
        arm.certificate = Some(made.cert.pem());
        arm
    }

    /// With no slash at the end.
    pub fn url(&self) -> String {
        self.gateway().url.clone()
    }

    /// In PEM.
    pub fn certificate(&self) -> Option<&str> {
        self.certificate.as_deref()
    }

    /// An `azure.json` that leads here for everything, with a client secret.
    pub fn config(&self) -> Value {
        json!({
            "resourceManagerEndpoint": format!("{}/", self.url()),
            "tenantId": TENANT, "aadClientId": CLIENT_ID, "aadClientSecret": CLIENT_SECRET,
            "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": LOCATION,
            "vnetName": NETWORK, "subnetName": SUBNET, "securityGroupName": SECURITY_GROUP,
            "vmType": "vmss", "loadBalancerSku": "standard",
        })
    }

    /// A bearer token that is valid now.
    pub fn token(&self) -> String {
        self.gateway().login.token()
    }

    pub fn revoke_tokens(&self) {
        self.gateway().login.generation += 1;
    }

    /// Looks at the cloud or changes it, between two requests. Nothing of it is logged.
    pub fn with<T>(&self, work: impl FnOnce(&mut Cloud) -> T) -> T {
        let cloud = &mut self.gateway().cloud;
        cloud.advance();
        work(cloud)
    }

    /// As [`Cloud::get`].
    pub fn get(&self, id: &str) -> Value {
        self.with(|cloud| cloud.get(id))
    }

    pub fn inject(&self, fault: Fault) {
        self.gateway().faults.push(fault);
    }

    /// Applies `count` more writes, and leaves the last of them and all later ones unanswered:
    /// the moment to kill a client.
    pub fn hold_after(&self, count: usize) {
        let hold = |applied| Fault::on(Fault::WRITE, "", Effect::Hold { applied });
        self.inject(hold(true).after(count - 1));
        self.inject(hold(false).after(count - 1).always());
    }

    /// Whether a request has been left unanswered since the last [`Self::heal`].
    pub fn is_holding(&self) -> bool {
        self.gateway().is_holding
    }

    /// Ends every fault, and closes the connections of held requests.
    pub fn heal(&self) {
        let mut gateway = self.gateway();
        gateway.faults.clear();
        gateway.is_holding = false;
        self.shared.healed.notify_all();
    }

    pub fn calls(&self) -> Vec<Call> {
        self.gateway().calls.clone()
    }

    /// The requests that tried to change a resource, refused or not.
    pub fn writes(&self) -> Vec<Call> {
        self.gateway().calls.iter().filter(|call| call.is_write()).cloned().collect()
    }

    /// How many requests so far are of interest.
    pub fn count(&self, matches: impl Fn(&Call) -> bool) -> usize {
        self.gateway().calls.iter().filter(|call| matches(call)).count()
    }

    /// Writes `METHOD PATH STATUS` for each request from now on.
    pub fn log_to(&self, file: File) {
        self.gateway().access_log = Some(file);
    }

    fn listen(behaviour: Behaviour, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).must("listen on loopback");
        let address = listener.local_addr().must("learn the simulator's port");
        let mut gateway = Gateway::default();
        gateway.url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        *gateway.cloud.behaviour() = behaviour;
        gateway.cloud.add_network();
        let shared = Arc::new(Shared { gateway: gateway.into(), healed: Condvar::new() });
        let (weak, incoming) =
            (Arc::downgrade(&shared), listener.try_clone().must("share a socket"));
        thread::spawn(move || {
            for stream in incoming.incoming().map_while(Result::ok) {
                let (weak, tls) = (weak.clone(), tls.clone());
                thread::spawn(move || http::serve(stream, tls, |request| answer(&weak, request)));
            }
        });
        Self { shared, listener, certificate: None }
    }

    fn gateway(&self) -> MutexGuard<'_, Gateway> {
        self.shared.gateway.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Arm {
    fn drop(&mut self) {
        self.heal();
        // Wakes the thread that waits for connections.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

/// A folder of Microsoft's recordings and schemas, beside the checkout. Says so if it is absent.
pub fn yardsticks(folder: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/azure").join(folder);
    if !path.is_dir() {
        say_skipped(&format!("there is no ../shared/azure/{folder} beside the checkout"));
    }
    path.is_dir().then_some(path)
}

/// An interpreter that has Microsoft's network client and `jsonschema`.
pub fn python() -> PathBuf {
    env::var_os("KUBELANE_AZURE_PYTHON").map_or_else(|| find_program("azure-python"), Into::into)
}

struct Shared {
    gateway: Mutex<Gateway>,
    healed: Condvar,
}

fn answer(shared: &Weak<Shared>, request: &http::Request) -> Option<http::Reply> {
    let shared = shared.upgrade()?;
    let mut gateway = shared.gateway.lock().unwrap_or_else(PoisonError::into_inner);
    match gateway.answer(request) {
        Answer::Reply(reply) => return Some(reply),
        Answer::Hold => {
            drop(shared.healed.wait_while(gateway, |gateway| !gateway.faults.is_empty()))
        }
        Answer::Close => {}
    }
    None
}

pub const TENANT: &str = "11111111-1111-4111-8111-111111111111";
pub const SUBSCRIPTION: &str = "22222222-2222-4222-8222-222222222222";
pub const CLIENT_ID: &str = "33333333-3333-4333-8333-333333333333";
pub const CLIENT_SECRET: &str = "simulated-secret";
pub const GROUP: &str = "cluster";
pub const LOCATION: &str = "eastus";
pub const NETWORK: &str = "network";
pub const SUBNET: &str = "nodes";
pub const SECURITY_GROUP: &str = "nodes";
