//! Implements the controller's [`Provider`] trait.

use std::{sync::Arc, time::Instant};

use futures_util::future::BoxFuture;
use kubelane_controller::{
    Batch, BoxError, CloudConfig, CloudFuture, Cluster, DryRun, Hop, Intent, Needs, Outcome,
    PoolSyncOutcome, Provider, Reconciler, Service,
};
use kubelane_daemon::metrics::{Kind, Page};
use parking_lot::Mutex;

use crate::{
    annotations::{Annotations, from_config},
    cloud::Cloud,
    context::{Context, balancer_id, requested},
    dry_run::dry_run,
    failure::Attempt,
    list_cache::ListCache,
    memory::Memory,
    metrics::{self, Metrics},
    orphans::{self, Sweeper},
    reconcile::reconcile,
    session::Session,
    settings::Config,
    trace::trace,
    wanted::selector_terms,
};

pub struct OpenStack {
    source: CloudConfig,
    current: Mutex<Arc<Setup>>,
    metrics: Arc<Metrics>,
    sweeper: Sweeper,
}

/// What one version of the settings gives. A pass keeps the one it began with.
struct Setup {
    config: Config,
    session: Arc<Session>,
    memory: Memory,
}

impl Setup {
    fn new(
        source: &CloudConfig,
        config: Config,
        session: Arc<Session>,
    ) -> Result<Arc<Self>, BoxError> {
        if !config.load_balancer.enabled {
            let problem = "has enabled=false in [LoadBalancer], so there is nothing to do";
            return Err(format!("{source} {problem}").into());
        }
        for warning in &config.warnings {
            tracing::warn!("{warning}");
        }
        Ok(Arc::new(Self { config, session, memory: Memory::default() }))
    }

    fn context<'a>(&'a self, service: &'a Service, cluster: &'a Cluster) -> Context<'a> {
        Context::new(service, cluster, &self.config.load_balancer, &self.memory)
    }
}

impl OpenStack {
    fn current(&self) -> Arc<Setup> {
        self.current.lock().clone()
    }
}

impl Provider for OpenStack {
    const NAME: &'static str = "openstack";

    fn load(source: CloudConfig) -> Result<Self, BoxError> {
        let (config, metrics) = (Config::load(&source)?, Arc::<Metrics>::default());
        let session = Arc::new(Session::new(&config.connection, metrics.clone())?);
        let current = Mutex::new(Setup::new(&source, config, session)?);
        Ok(Self { source, current, metrics, sweeper: Sweeper::default() })
    }

    fn dry_run(&self, cluster: Arc<Cluster>) -> CloudFuture<'_, DryRun> {
        Box::pin(async move {
            let setup = self.current();
            let ours = cluster.services.iter().filter(|service| service.intent != Intent::Leave);
            let services: Vec<_> = ours.map(|service| setup.context(service, &cluster)).collect();
            let mut result = dry_run(&*setup.session, &services).await?;
            let settings = &setup.config.load_balancer;
            orphans::dry_run(&*setup.session, &cluster, settings, &mut result).await?;
            Ok(result)
        })
    }

    fn trace(&self, cluster: Arc<Cluster>, service: Arc<Service>) -> CloudFuture<'_, Vec<Hop>> {
        Box::pin(async move {
            let setup = self.current();
            Ok(trace(&*setup.session, &setup.context(&service, &cluster)).await?)
        })
    }
}

impl Reconciler for OpenStack {
    fn reload(&self) -> Result<bool, BoxError> {
        let old = self.current();
        old.memory.drop_list_cache_if(ListCache::is_expired);
        let config = Config::load(&self.source)?;
        if config == old.config {
            return Ok(false);
        }
        let session = match config.connection == old.config.connection {
            true => old.session.clone(),
            false => Arc::new(Session::new(&config.connection, self.metrics.clone())?),
        };
        *self.current.lock() = Setup::new(&self.source, config, session)?;
        Ok(true)
    }

    /// The version is asked of the endpoint that the catalog has for the region.
    fn check(&self) -> CloudFuture<'_, ()> {
        Box::pin(async move {
            self.current().session.version().await.attempt("log in and reach Octavia")?;
            Ok(())
        })
    }

    fn node_labels(&self, service: Option<&Service>) -> Option<Vec<String>> {
        let setup = self.current();
        let configured = &setup.config.load_balancer.node_selector;
        let selector = match service {
            Some(service) => Annotations(service).or_config("node-selector", configured),
            None => from_config("node-selector", configured.as_ref()),
        };
        let terms = selector.and_then(|selector| selector_terms(&selector).ok());
        Some(terms.into_iter().flatten().map(|(key, _)| key.to_owned()).collect())
    }

    fn needs(&self) -> Needs {
        Needs::default()
    }

    fn shared(&self, service: &Service) -> Vec<String> {
        let balancer = balancer_id(service).map(|id| format!("balancer {id}"));
        let address = requested(service).map(|address| format!("address {address}"));
        // A Service that is recreated has a new UID, but the same balancer name.
        [format!("name {}", service.name)].into_iter().chain(balancer).chain(address).collect()
    }

    /// The Services of a batch share a balancer, which takes one write at a time.
    fn reconcile(&self, batch: Batch) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let setup = self.current();
            for service in &batch.services {
                let (ctx, start) = (setup.context(service, &batch.cluster), Instant::now());
                let (outcome, only_members) =
                    reconcile(&*setup.session, &ctx, &batch, &setup.memory).await;
                let operation = match service.intent {
                    Intent::Remove => metrics::DELETE,
                    _ if only_members => metrics::UPDATE,
                    _ => metrics::ENSURE,
                };
                let failed = matches!(outcome, Outcome::Failed { .. });
                self.metrics.passes.observe(operation, start, failed);
                if outcome == Outcome::Removed {
                    self.sweeper.forget(service);
                }
                batch.reporter.answer(service, outcome);
            }
        })
    }

    fn sync_pools(&self, batch: Batch) -> CloudFuture<'_, PoolSyncOutcome> {
        Box::pin(async move {
            let Setup { config, session, memory } = &*self.current();
            match self.sweeper.sweep(&**session, &batch, &config.load_balancer, memory).await {
                Ok(()) => Ok(PoolSyncOutcome::Done),
                Err(wait) if wait.is_wait() => Ok(PoolSyncOutcome::Waiting(wait.to_string())),
                Err(failure) => Err(failure.into()),
            }
        })
    }

    fn write_metrics(&self, page: &mut Page) {
        page.add(&self.metrics.registry);
        page.begin(
            Kind::Gauge,
            "kubelane_openstack_services_without_members",
            "Services with a port for which no node can be a member.",
        );
        page.sample(&[], self.current().memory.services_lacking_members() as u64);
    }
}
