//! The Azure implementation of the controller's `Provider`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use kubelane_controller::{
    Batch, BoxError, CloudConfig, CloudFuture, CloudLock, Cluster, DryRun, Hop, Intent, Needs,
    Orphan, Outcome, PoolSyncOutcome, Provider, Reconciler, Service,
};
use kubelane_daemon::metrics::Page;
use parking_lot::Mutex;

use crate::{
    arm::{self, Arm, ResourceId},
    dry_run::dry_run,
    input::PlanInput,
    memory::Memory,
    metrics::Operations,
    observe::read_for,
    observed::Observed,
    orphans::orphans,
    plan::{nodes, pool_sync},
    reconcile::{self, PoolSync, ServiceSync, SyncTimeouts, WriteLock},
    resources::BALANCERS,
    settings::Config,
    trace,
};

pub struct Azure {
    source: CloudConfig,
    /// The settings, and the client made from them. A job keeps those that it started with.
    current: Mutex<(Arc<Config>, Arc<Arm>)>,
    memory: Mutex<Memory>,
    write_lock: WriteLock,
    pub(crate) timeouts: SyncTimeouts,
    requests: Arc<arm::Metrics>,
    operations: Operations,
    has_logged_orphans: AtomicBool,
}

impl Provider for Azure {
    const NAME: &'static str = "azure";

    fn load(source: CloudConfig) -> Result<Self, BoxError> {
        let (config, requests) = (Config::load(&source)?, Arc::<arm::Metrics>::default());
        let arm = Arc::new(Arm::new(&config.connection, requests.clone())?);
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Self {
            source,
            current: Mutex::new((Arc::new(config), arm)),
            memory: Mutex::default(),
            write_lock: WriteLock::default(),
            timeouts: SyncTimeouts::default(),
            requests,
            operations: Operations::default(),
            has_logged_orphans: false.into(),
        })
    }

    fn dry_run(&self, cluster: Arc<Cluster>) -> CloudFuture<'_, DryRun> {
        Box::pin(async move {
            let (config, arm) = self.current();
            dry_run(&arm, &config.settings, cluster).await
        })
    }

    fn trace(&self, cluster: Arc<Cluster>, service: Arc<Service>) -> CloudFuture<'_, Vec<Hop>> {
        Box::pin(async move {
            let (config, arm) = self.current();
            let describe = |input: &PlanInput| trace::trace(input, &service);
            let observed = &mut Observed::default();
            Ok(read_for(&arm, &config.settings, &cluster, observed, describe).await?)
        })
    }
}

impl Reconciler for Azure {
    fn reload(&self) -> Result<bool, BoxError> {
        let config = Config::load(&self.source)?;
        let (current, arm) = &mut *self.current.lock();
        if config == **current {
            return Ok(false);
        }
        if config.connection != current.connection {
            *arm = Arc::new(Arm::new(&config.connection, self.requests.clone())?);
        }
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        *current = Arc::new(config);
        Ok(true)
    }

    /// Whether or not the balancer exists, the response proves that the login works, that the
    /// resource group exists and that we may read it.
    fn check(&self) -> CloudFuture<'_, ()> {
        Box::pin(async move {
            let (config, arm) = self.current();
            let settings = &config.settings;
            let name = settings.load_balancer_name.as_deref().unwrap_or("kubernetes");
            let (subscription, group) =
                (&settings.network_subscription_id, &settings.load_balancer_resource_group);
            arm.get(&ResourceId::new(subscription, group, BALANCERS, name)).await?;
            Ok(())
        })
    }

    fn node_labels(&self, _: Option<&Service>) -> Option<Vec<String>> {
        Some(nodes::labels(&self.current().0.settings))
    }

    fn needs(&self) -> Needs {
        let (config, _) = self.current();
        let balancers = &config.settings.multiple_load_balancers;
        Needs {
            endpoints: !balancers.is_empty(),
            namespaces: balancers.iter().any(|config| config.service_namespace_selector.is_some()),
            lock: Some(AKS_LOCK),
            debounce: BATCH_WINDOW,
            shares_balancers: true,
        }
    }

    /// Any Service may need the one NSG, or move to any balancer. So there is one batch at a time,
    /// and it leaves its operations running when other Services are due.
    fn shared(&self, _: &Service) -> Vec<String> {
        vec!["security group".into()]
    }

    fn reconcile(&self, batch: Batch) -> BoxFuture<'_, ()> {
        Box::pin(self.run_service_sync(batch))
    }

    fn sync_pools(&self, batch: Batch) -> CloudFuture<'_, PoolSyncOutcome> {
        Box::pin(self.run_pool_sync(batch))
    }

    fn write_metrics(&self, page: &mut Page) {
        page.add(&self.requests.registry);
        page.add(&self.operations.registry);
    }
}

impl Azure {
    async fn run_service_sync(&self, batch: Batch) {
        let ((config, arm), started) = (self.current(), Instant::now());
        let settings = &config.settings;
        self.memory.lock().update_cluster(&batch.cluster, started);
        let answer = |service: &Service, mut outcome: Outcome| {
            self.memory.lock().answered(service, &mut outcome, Instant::now());
            let removed = service.intent == Intent::Remove;
            let request =
                if removed { "ensure_loadbalancer_deleted" } else { "ensure_loadbalancer" };
            if !matches!(outcome, Outcome::Waiting { .. }) {
                let failed = matches!(outcome, Outcome::Failed { .. });
                self.operations.observe(settings, request, service.name.as_str(), started, failed);
            }
            if let Some(after) = self.memory.lock().requeue_after(service, &outcome, Instant::now())
            {
                batch.reporter.requeue(service, after);
            }
            batch.reporter.answer(service, outcome);
        };
        let mut background = self.write_lock.lock().await;
        let retry = self.memory.lock().retry_state(Instant::now());
        let mut job = ServiceSync::new(settings, &batch, retry, &answer);
        reconcile::sync_services(&arm, &mut job, &batch, &mut background, self.timeouts).await;
        // The batch that sent the balancer's write may have ended before it could be listed, so the
        // pool sync that followed that batch is not enough.
        if !job.awaiting.is_empty() {
            batch.reporter.request_pool_sync();
        }
        let retry = job.take_retry_state();
        self.memory.lock().finish_batch(retry, job.awaiting, job.recovered, Instant::now());
    }

    async fn run_pool_sync(&self, batch: Batch) -> Result<PoolSyncOutcome, BoxError> {
        let ((config, arm), started) = (self.current(), Instant::now());
        let settings = &config.settings;
        self.memory.lock().update_cluster(&batch.cluster, started);
        let cluster = || self.memory.lock().cluster();
        let mut job = PoolSync::new(settings, &cluster, &batch.reporter);
        let start = self.memory.lock().begin_pool_sync();
        let mut observed =
            reconcile::sync_pools(&arm, &mut job, &batch.permit, &self.write_lock, self.timeouts)
                .await;
        let (outcome, now) = (job.outcome(), Instant::now());
        let is_resolved = |id: &ResourceId| pool_sync::is_resolved(&observed, id);
        let (succeeded, errors) = (outcome.is_ok(), job.pool_errors);
        let due = self.memory.lock().finish_pool_sync(start, succeeded, errors, is_resolved, now);
        for service in &due {
            batch.reporter.requeue(service, Duration::ZERO);
        }
        self.memory.lock().found_nodeless(&job.plan.report.nodeless, now);
        for node in self.memory.lock().newly_skipped(job.plan.report.skipped, now) {
            tracing::warn!("left out of its pools: {node}");
        }
        self.operations.observe(settings, "update_loadbalancer", "", started, !succeeded);
        if !self.has_logged_orphans.swap(true, Relaxed) || job.has_collected_garbage {
            let found = read_for(&arm, settings, &cluster(), &mut observed, orphans).await;
            for Orphan { kind, name, detail } in found.unwrap_or_default() {
                tracing::warn!("{kind} {name} belongs to no Service: {detail}");
            }
        }
        outcome?;
        if let Some(error) = job.plan.upgrade_error {
            return Err(error.into());
        }
        // A Node is missing from its pool, and a VM that appears or starts queues no pool sync.
        let is_recent = |why: &&String| self.memory.lock().is_recently_skipped(why, now);
        if let Some(why) = job.plan.report.transient.iter().find(is_recent) {
            return Err(format!("{why}; looking again").into());
        }
        Ok(job
            .plan
            .report
            .unproven
            .pop_first()
            .map_or(PoolSyncOutcome::Done, PoolSyncOutcome::Waiting))
    }

    pub(crate) fn current(&self) -> (Arc<Config>, Arc<Arm>) {
        self.current.lock().clone()
    }
}

const AKS_LOCK: CloudLock = CloudLock {
    namespace: "kube-system",
    name: "aks-managed-resource-locker",
    holder: "cloud-controller-manager",
    duration: Duration::from_secs(900),
};
const BATCH_WINDOW: Duration = Duration::from_secs(1);
