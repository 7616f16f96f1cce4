//! The proxy on Windows' Host Network Service.

mod rehearsal;
mod writer;

use std::{
    convert::Infallible,
    env,
    net::IpAddr,
    sync::{
        Arc, Mutex, TryLockError,
        atomic::{AtomicBool, Ordering},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use kubelane_daemon::http::Listeners;
use kubelane_hns::{Dll, Error, Settings};
use kubelane_model::Family;
use tracing::{debug, info, warn};

use super::{RunError, start::Wiring};
use crate::{config::Config, health::Health, identity::Identity};
pub use rehearsal::preview;
use writer::Writer;

/// Removes the network's load balancers and remote endpoints.
pub fn cleanup(config: &Config) -> Result<(), RunError> {
    match kubelane_hns::cleanup(Dll::load()?, &network(config)?, config.windows.source_vip) {
        Ok(steps) => {
            steps.iter().for_each(|step| debug!("{step}"));
            info!(objects = steps.len(), "removed the load balancers and remote endpoints");
        }
        Err(error @ Error::NoNetwork(_)) => info!("{error}, so there is nothing to remove"),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

/// Proxies do not take turns on Windows: each holds the node from its start to its end.
pub struct Tenure;

impl Tenure {
    pub async fn acquire(_health: &Health, _listeners: Listeners) -> Self {
        Self
    }

    pub async fn hold(
        self,
        shutdown: impl Future<Output = &'static str>,
    ) -> Result<&'static str, RunError> {
        Ok(shutdown.await)
    }
}

/// A node that has HNS. Dropping it lets the writer finish its step.
pub struct Platform {
    dll: Dll,
    settings: Settings,
    stop: Arc<AtomicBool>,
    /// The writer holds it while it calls HNS.
    busy: Arc<Mutex<()>>,
}

impl Platform {
    pub fn open(config: &Config) -> Result<Self, RunError> {
        let settings = settings(config)?;
        Ok(Self { dll: Dll::load()?, settings, stop: Arc::default(), busy: Arc::default() })
    }

    /// Returns the writer's work.
    pub fn start(
        &self,
        config: Config,
        wiring: Wiring,
        _tenure: &Tenure,
    ) -> Result<impl FnOnce() -> Result<Infallible, RunError> + Send + use<>, RunError> {
        let (dll, settings) = (self.dll, self.settings.clone());
        let writer = Writer { config, wiring, stop: self.stop.clone(), busy: self.busy.clone() };
        Ok(move || writer.run(dll, &settings))
    }
}

/// An exit between a delete and its create would leave a Service without a load balancer.
impl Drop for Platform {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + STOP_PATIENCE;
        while matches!(self.busy.try_lock(), Err(TryLockError::WouldBlock)) {
            if Instant::now() >= deadline {
                return warn!("HNS does not answer; stopping in the middle of a call");
            }
            sleep(Duration::from_millis(50));
        }
    }
}

fn settings(config: &Config) -> Result<Settings, RunError> {
    let windows = &config.windows;
    let root = || windows.root_hns_endpoint_name.clone().unwrap_or_else(|| "cbr0".into());
    Ok(Settings {
        network: network(config)?,
        source_vip: windows.source_vip,
        dsr: windows.enable_dsr,
        health_endpoint: windows.forward_health_check_vip.then(root),
        healthz_port: config.healthz_address.port(),
        audit_period: config.sync_period,
        replace_period: config.min_sync_period,
    })
}

/// Only those that the node has.
fn node_ips(identity: &Identity) -> Vec<IpAddr> {
    Family::ALL.into_iter().filter_map(|family| identity.family(family).node_ip).collect()
}

fn network(config: &Config) -> Result<String, RunError> {
    let inherited = || env::var("KUBE_NETWORK").ok().filter(|name| !name.is_empty());
    config.windows.network_name.clone().or_else(inherited).ok_or(RunError::NoNetworkName)
}

/// On a full node, one call has been seen to take 30 s, and a step makes up to three writes.
const STOP_PATIENCE: Duration = Duration::from_secs(100);
