//! A provider whose cloud is a map. A Service steers it by annotations.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::future::BoxFuture;
use kubelane_controller::*;
use kubelane_daemon::metrics::Page;

/// Written by the provider.
pub const ID: &str = "fake/id";
/// Services with one value share a balancer.
pub const SHARE: &str = "fake/share";
/// Holds the controller's thread still for so many seconds, just before the write.
pub const FREEZE: &str = "fake/freeze";
/// The answer to the write never comes.
pub const HANG: &str = "fake/hang";
/// Asks for another reconcile after each write.
pub const REVISIT: &str = "fake/revisit";
/// Has [`ID`] recorded before the write.
pub const RECORD: &str = "fake/record";
/// The one node label that the Service reads.
pub const LABEL: &str = "fake/label";
/// The Service waits, without a write, until `sync_pools` has run after its first reconcile.
pub const NEEDS_POOL: &str = "fake/needs-pool";
/// While it is blocked, the Service makes way for others that are due.
pub const YIELD: &str = "fake/yield";
pub const WARN: &str = "fake/warn";

/// Clones are handles to the same one.
#[derive(Clone)]
pub struct Cloud {
    /// The first line of a cloud config that leads here.
    pub key: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// By UID.
    pub balancers: BTreeMap<String, Balancer>,
    pub calls: Vec<Call>,
    /// Each as `replica: change`.
    pub writes: Vec<String>,
    pub refusals: Vec<Forbidden>,
    pub pool_syncs: usize,
    /// Names of Services on which work hangs, just before the write.
    pub blocked: BTreeSet<String>,
    /// What to answer next, in place of doing the work. The last answer is repeated.
    pub scripts: BTreeMap<String, Vec<Outcome>>,
    pub pool_sync_failures: usize,
    /// How often a Service with [`YIELD`] has been told that no other is due.
    pub empty_backlogs: usize,
    /// The value of `pool_syncs` at the first reconcile of a Service with [`NEEDS_POOL`].
    pool_created_at: Option<usize>,
    addresses: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Balancer {
    pub ip: IpAddr,
    pub ports: Vec<u16>,
    pub members: Vec<String>,
}

#[derive(Clone)]
pub struct Call {
    pub services: Vec<Arc<Service>>,
    pub cluster: Arc<Cluster>,
}

impl Cloud {
    pub fn new() -> Self {
        let mut clouds = CLOUDS.lock().unwrap();
        let cloud = Self { key: clouds.len(), state: Arc::default() };
        clouds.push(cloud.clone());
        cloud
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The Services of this name, as each reconcile got them.
    pub fn reconciles(&self, name: &str) -> Vec<Arc<Service>> {
        let calls = self.state().calls.clone();
        calls.into_iter().flat_map(|call| call.services).filter(|s| s.name.name() == name).collect()
    }

    pub fn writes(&self) -> Vec<String> {
        self.state().writes.clone()
    }

    pub fn block(&self, name: &str) {
        self.state().blocked.insert(name.into());
    }

    pub fn unblock(&self, name: &str) {
        self.state().blocked.remove(name);
    }

    pub fn fail(&self, name: &str, retry: Retry) {
        let failure = Outcome::Failed { message: "quota exceeded".into(), retry };
        self.state().scripts.insert(name.into(), vec![failure]);
    }

    pub fn clear_scripts(&self) {
        self.state().scripts.clear();
    }
}

/// Its config is the cloud's key, the replica's name, and then words that ask for [`Needs`].
pub struct Fake {
    cloud: Cloud,
    config: CloudConfig,
    words: Mutex<Vec<String>>,
}

impl Provider for Fake {
    const NAME: &'static str = "fake";

    fn load(config: CloudConfig) -> Result<Self, BoxError> {
        let words = read(&config)?;
        let cloud = CLOUDS.lock().unwrap()[words[0].parse::<usize>()?].clone();
        Ok(Self { cloud, config, words: words.into() })
    }

    fn dry_run(&self, cluster: Arc<Cluster>) -> CloudFuture<'_, DryRun> {
        Box::pin(async move {
            let state = self.cloud.state();
            let changes = cluster.services.iter().filter_map(|one| plan(&state, &cluster, one));
            Ok(DryRun { changes: changes.collect(), ..DryRun::default() })
        })
    }

    fn trace(&self, _: Arc<Cluster>, _: Arc<Service>) -> CloudFuture<'_, Vec<Hop>> {
        Box::pin(async move { Ok(Vec::new()) })
    }
}

impl Reconciler for Fake {
    fn reload(&self) -> Result<bool, BoxError> {
        let words = read(&self.config)?;
        Ok(std::mem::replace(&mut *self.words.lock().unwrap(), words.clone()) != words)
    }

    fn check(&self) -> CloudFuture<'_, ()> {
        Box::pin(async move {
            let is_wrong = self.words.lock().unwrap().iter().any(|word| word == "wrong-secret");
            if is_wrong { Err("the secret is wrong".into()) } else { Ok(()) }
        })
    }

    fn node_labels(&self, service: Option<&Service>) -> Option<Vec<String>> {
        let is_selective = self.words.lock().unwrap().iter().any(|word| word == "selective");
        let key = service.and_then(|service| service.annotation(LABEL));
        is_selective.then(|| key.map(Into::into).into_iter().collect())
    }

    fn needs(&self) -> Needs {
        let has = |word| self.words.lock().unwrap().iter().any(|found| found == word);
        let duration = Duration::from_secs(900);
        let lock = CloudLock { namespace: "kube-system", name: "locker", holder: "us", duration };
        Needs {
            endpoints: has("endpoints"),
            namespaces: has("namespaces"),
            shares_balancers: has("shares-balancers"),
            lock: has("lock").then_some(lock),
            debounce: Duration::from_millis(if has("debounce") { 100 } else { 0 }),
        }
    }

    fn shared(&self, service: &Service) -> Vec<String> {
        service.annotation(SHARE).map(Into::into).into_iter().collect()
    }

    fn reconcile(&self, batch: Batch) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let Batch { services, cluster, .. } = batch.clone();
            self.cloud.state().calls.push(Call { services, cluster });
            'services: for service in &batch.services {
                while self.cloud.state().blocked.contains(service.name.name()) {
                    if service.annotation(YIELD).is_some() {
                        if batch.reporter.has_backlog() {
                            let (on, after) = ("a slow write".into(), Duration::from_secs(3600));
                            batch.reporter.answer(service, Outcome::Waiting { on, after });
                            continue 'services;
                        }
                        self.cloud.state().empty_backlogs += 1;
                    }
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                if let Some(seconds) = service.annotation(FREEZE) {
                    std::thread::sleep(Duration::from_secs(seconds.parse().unwrap()));
                }
                if service.annotation(RECORD).is_some()
                    && let Err(message) =
                        batch.reporter.record(service, "fake/place", Some("here")).await
                {
                    batch
                        .reporter
                        .answer(service, Outcome::Failed { message, retry: Retry::Backoff });
                    continue;
                }
                let outcome = self.converge(&batch, service);
                if service.annotation(HANG).is_some() {
                    std::future::pending::<()>().await;
                }
                batch.reporter.answer(service, outcome);
            }
        })
    }

    fn sync_pools(&self, _: Batch) -> CloudFuture<'_, PoolSyncOutcome> {
        Box::pin(async move {
            let mut state = self.cloud.state();
            state.pool_syncs += 1;
            let Some(left) = state.pool_sync_failures.checked_sub(1) else {
                return Ok(PoolSyncOutcome::Done);
            };
            state.pool_sync_failures = left;
            Err("the scale set is busy".into())
        })
    }

    fn write_metrics(&self, _: &mut Page) {}
}

impl Fake {
    fn converge(&self, batch: &Batch, service: &Service) -> Outcome {
        let mut state = self.cloud.state();
        if let Some(script) = state.scripts.get_mut(service.name.name()) {
            return if script.len() > 1 { script.remove(0) } else { script[0].clone() };
        }
        if service.annotation(NEEDS_POOL).is_some() {
            let pool_syncs = state.pool_syncs;
            if *state.pool_created_at.get_or_insert(pool_syncs) == pool_syncs {
                batch.reporter.request_pool_sync();
                return Outcome::Waiting { on: "nodes".into(), after: Duration::from_millis(50) };
            }
        }
        if let Some(text) = service.annotation(WARN) {
            batch.reporter.warn(service, "SettingIgnored", text.into());
        }
        if let Some(change) = plan(&state, &batch.cluster, service) {
            if let Err(refusal) = batch.permit.check() {
                state.refusals.push(refusal);
                return Outcome::Failed { message: refusal.to_string(), retry: Retry::Backoff };
            }
            state.writes.push(format!("{}: {change}", self.words.lock().unwrap()[1]));
            batch.reporter.changing(change);
            if service.annotation(REVISIT).is_some() {
                batch.reporter.requeue(service, Duration::from_millis(100));
            }
            let old = state.balancers.remove(&service.uid);
            if service.intent == Intent::Ensure {
                state.addresses += u32::from(old.is_none());
                let fresh =
                    Ipv4Addr::from_bits(Ipv4Addr::new(198, 51, 100, 0).to_bits() + state.addresses);
                let ip = old.map_or(fresh.into(), |old| old.ip);
                state.balancers.insert(service.uid.clone(), wanted(&batch.cluster, service, ip));
            }
        }
        let ip = state.balancers.get(&service.uid).map(|balancer| balancer.ip);
        batch.reporter.annotate(service, ID, ip.map(|ip| format!("lb-{ip}")).as_deref());
        ip.map_or(Outcome::Removed, |ip| Outcome::Ready(vec![Ingress::Ip(ip, None)]))
    }
}

fn plan(state: &State, cluster: &Cluster, service: &Service) -> Option<Change> {
    let (action, kind) = match (service.intent, state.balancers.get(&service.uid)) {
        (Intent::Ensure, None) => (Action::Create, "balancer"),
        (Intent::Remove, Some(_)) => (Action::Delete, "balancer"),
        (Intent::Ensure, Some(found)) => match wanted(cluster, service, found.ip) {
            wanted if wanted == *found => return None,
            wanted if wanted.ports == found.ports => (Action::Update, Change::MEMBERS),
            _ => (Action::Update, "listeners"),
        },
        _ => return None,
    };
    let (service, name) = (Some(service.name.clone()), "lb");
    Some(Change { service, ..Change::new(action, kind, name) })
}

fn wanted(cluster: &Cluster, service: &Service, ip: IpAddr) -> Balancer {
    let members = cluster.members().map(|node| node.name.clone()).collect();
    Balancer { ip, ports: service.ports.iter().map(|port| port.port).collect(), members }
}

fn read(config: &CloudConfig) -> Result<Vec<String>, BoxError> {
    let words: Vec<_> = config.read()?.split_whitespace().map(String::from).collect();
    if words.len() < 2 { Err(format!("{config} is cut short").into()) } else { Ok(words) }
}

static CLOUDS: Mutex<Vec<Cloud>> = Mutex::new(Vec::new());
