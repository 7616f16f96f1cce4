//! The provider as the loop sees it.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use kubelane_controller::{
    Batch, Cause, CloudConfig, Cluster, Hop, Intent, Lock, Needs, Outcome, Preview, Provider,
    Service,
};
use kubelane_daemon::metrics::Page;
use kubelane_rest::lock;

use crate::{
    arm::{self, Arm, ResourceId},
    memory::Memory,
    metrics::Operations,
    observe::look,
    observed::Observed,
    orphans::orphans,
    plan::membership,
    preview::preview,
    reconcile::{self, Services, Turn, Upkeep},
    scope::Scope,
    settings::Config,
    trace,
};

pub struct Azure {
    source: CloudConfig,
    state: Mutex<State>,
    turn: Turn,
    requests: Arc<arm::Metrics>,
    operations: Operations,
    orphans_sought: AtomicBool,
}

struct State {
    config: Arc<Config>,
    arm: Arc<Arm>,
    memory: Memory,
}

impl Provider for Azure {
    const NAME: &'static str = "azure";

    fn load(source: CloudConfig) -> Result<Self, Cause> {
        let (config, requests) = (Config::load(&source)?, Arc::<arm::Metrics>::default());
        let arm = Arc::new(Arm::new(&config.connection, requests.clone())?);
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let state = Mutex::new(State { config: Arc::new(config), arm, memory: Memory::default() });
        Ok(Self {
            source,
            state,
            turn: Turn::default(),
            requests,
            operations: Operations::default(),
            orphans_sought: false.into(),
        })
    }

    fn reload(&self) -> Result<bool, Cause> {
        let config = Config::load(&self.source)?;
        let mut state = self.state();
        if config == *state.config {
            return Ok(false);
        }
        if config.connection != state.config.connection {
            state.arm = Arc::new(Arm::new(&config.connection, self.requests.clone())?);
        }
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        state.config = Arc::new(config);
        Ok(true)
    }

    fn needs(&self) -> Needs {
        let (config, _) = self.current();
        let balancers = &config.settings.multiple_load_balancers;
        Needs {
            endpoints: !balancers.is_empty(),
            namespaces: balancers.iter().any(|config| config.service_namespace_selector.is_some()),
            lock: Some(AKS_LOCK),
            gather: GATHER,
        }
    }

    /// Any Service may need the one security group, or move to any balancer.
    fn shared(&self, _: &Service) -> Vec<String> {
        vec!["security group".into()]
    }

    fn reconcile(&self, batch: Batch) -> impl Future<Output = ()> + Send {
        self.serve(batch).boxed()
    }

    fn maintain(&self, batch: Batch) -> impl Future<Output = Result<(), Cause>> + Send {
        self.keep_up(batch).boxed()
    }

    fn preview(
        &self,
        cluster: Arc<Cluster>,
    ) -> impl Future<Output = Result<Preview, Cause>> + Send {
        async move {
            let (config, arm) = self.current();
            preview(&arm, &config.settings, cluster).await
        }
        .boxed()
    }

    fn trace(
        &self,
        cluster: Arc<Cluster>,
        service: Arc<Service>,
    ) -> impl Future<Output = Result<Vec<Hop>, Cause>> + Send {
        async move {
            let (config, arm) = self.current();
            let describe = |scope: &Scope| trace::trace(scope, &service);
            Ok(look(&arm, &config.settings, &cluster, &mut Observed::default(), describe).await?)
        }
        .boxed()
    }

    fn write_metrics(&self, page: &mut Page) {
        self.requests.write(page);
        self.operations.write(page);
    }
}

impl Azure {
    async fn serve(&self, batch: Batch) {
        let ((config, arm), started) = (self.current(), Instant::now());
        self.state().memory.see(&batch.cluster);
        let answer = |service: &Service, outcome: Outcome| {
            let removed = service.intent == Intent::Remove;
            let request =
                if removed { "ensure_loadbalancer_deleted" } else { "ensure_loadbalancer" };
            if !matches!(outcome, Outcome::Waiting { .. }) {
                let (name, failed) =
                    (service.name.as_str(), matches!(outcome, Outcome::Failed { .. }));
                self.operations.observe(&config.settings, request, name, started.elapsed(), failed);
            }
            if let Some(after) = self.state().memory.revisit(service, &outcome, Instant::now()) {
                batch.reporter.revisit(service, after);
            }
            batch.reporter.answer(service, outcome);
        };
        let _turn = self.turn.lock().await;
        let lessons = self.state().memory.lessons(Instant::now());
        let mut job = Services::new(&config.settings, &batch, lessons, &answer);
        let observed = reconcile::run(&arm, &mut job, &batch.permit, None).await;
        self.state().memory.read(&config.settings, &observed);
        self.state().memory.start_waiting(job.awaiting, Instant::now());
    }

    async fn keep_up(&self, batch: Batch) -> Result<(), Cause> {
        let ((config, arm), started) = (self.current(), Instant::now());
        self.state().memory.see(&batch.cluster);
        let cluster = || self.state().memory.cluster();
        let mut job = Upkeep::new(&config.settings, &cluster, &batch.reporter);
        let agenda = self.state().memory.agenda();
        let mut observed = reconcile::run(&arm, &mut job, &batch.permit, Some(&self.turn)).await;
        let (outcome, skipped) = (job.outcome(), job.skipped);
        self.state().memory.read(&config.settings, &observed);
        let is_resolved = |id: &ResourceId| membership::is_resolved(&observed, id);
        self.state().memory.kept_up(agenda, outcome.is_ok(), is_resolved, Instant::now());
        for node in self.state().memory.newly_skipped(skipped) {
            tracing::warn!("left out of its pools: {node}");
        }
        self.operations.observe(
            &config.settings,
            "update_loadbalancer",
            "",
            started.elapsed(),
            outcome.is_err(),
        );
        if !self.orphans_sought.swap(true, Relaxed) {
            let found = look(&arm, &config.settings, &cluster(), &mut observed, orphans).await;
            for orphan in found.unwrap_or_default() {
                tracing::warn!(
                    "{} {} belongs to no Service: {}",
                    orphan.kind,
                    orphan.name,
                    orphan.detail
                );
            }
        }
        Ok(outcome?)
    }

    /// A job keeps the settings that it started with.
    fn current(&self) -> (Arc<Config>, Arc<Arm>) {
        let state = self.state();
        (state.config.clone(), state.arm.clone())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

const AKS_LOCK: Lock = Lock {
    namespace: "kube-system",
    name: "aks-managed-resource-locker",
    holder: "cloud-controller-manager",
    duration: Duration::from_secs(900),
};
const GATHER: Duration = Duration::from_secs(1);
