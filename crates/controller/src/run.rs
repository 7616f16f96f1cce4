//! The controller as a daemon: start-up, leader election, and shutdown.
//!
//! Each of these modules uses only those before it: `state`, `context`, `reconcile` (one Service),
//! `worker` (one batch), `dispatch` (the loop), `settings`, `server`.

mod context;
mod dispatch;
mod reconcile;
mod server;
mod settings;
mod state;
mod worker;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use kubelane_daemon::signals;
use kubelane_source::Client;
use tokio::runtime::{self, Runtime};
use tracing::info;

use self::{context::LoopContext, server::SecureServer};
use crate::{
    BoxError, CloudConfig, Config, Provider, Reconciler, RunError, SettingsSource, cluster_id,
    health::Health, lease::LeaderElector, secret::SecretWatcher, writer::new_writer,
};

/// Runs until a signal asks it to stop, or the lease is lost.
pub fn run<P: Provider>(config: &Config) -> Result<(), RunError> {
    run_until_signal(config, load::<P>)
}

/// Like [`run`], on the caller's runtime, which must have one thread.
pub async fn run_until<P: Provider>(
    config: &Config,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    serve(config, load::<P>, stop).await
}

pub fn new_runtime() -> Result<Runtime, RunError> {
    runtime::Builder::new_current_thread().enable_all().build().map_err(RunError::Start)
}

type LoadProvider = fn(CloudConfig) -> Result<Box<dyn Reconciler>, BoxError>;

fn load<P: Provider>(config: CloudConfig) -> Result<Box<dyn Reconciler>, BoxError> {
    Ok(Box::new(P::load(config)?))
}

fn run_until_signal(config: &Config, load: LoadProvider) -> Result<(), RunError> {
    let runtime = new_runtime()?;
    let result = runtime.block_on(async {
        let signal = signals::shutdown().map_err(RunError::Start)?;
        serve(config, load, async { info!("stopping on {}", signal.await) }).await
    });
    // A DNS lookup that is under way must not delay the exit.
    runtime.shutdown_background();
    result
}

async fn serve(
    config: &Config,
    load: LoadProvider,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let client = Client::connect(&config.client).await?;
    let health = Health::default();
    health.fail_readiness(Health::START, "waiting for the API server");
    let server = Arc::new(SecureServer::new(config, &client, &health).await?);
    let serving = server.clone().listen(config)?;
    let host = gethostname::gethostname().to_string_lossy().into_owned();
    let mut elector =
        config.election.as_ref().map(|election| LeaderElector::new(&client, election, &host));

    let work = async |cloud_config| -> Result<Infallible, RunError> {
        let provider = load(cloud_config).map_err(RunError::Settings)?;
        let id = cluster_id::wait_for(&client, &health).await;
        let context = Arc::new(LoopContext::new(provider, &client, config, id, &health));
        let context = server.context.get_or_init(|| context);
        tokio::select! {
            error = elect_and_lead(context, elector.as_mut(), config, &host) => Err(error),
            () = context.cluster_id_changed.notified() => Err(RunError::OtherCluster),
            never = settings::run(context) => match never {},
        }
    };
    let result = tokio::select! {
        () = stop => Ok(()),
        Err(error) = with_cloud_config(config, &client, &health, work) => Err(error),
        never = serving => match never {},
    };

    if let Some(context) = server.context.get() {
        let was_leading = context.leader.is_valid() && result.is_ok();
        context.leader.expire();
        // Otherwise the lock and the lease may be another replica's by now.
        if was_leading {
            context.lock.release(&client).await;
            // The cloud may not show a write under way yet, and the next leader would repeat it.
            if context.has_writes_in_flight() {
                info!("a change was under way, so the lease is left to run out");
            } else if let Some(elector) = &mut elector {
                elector.release().await;
            }
        }
    }
    result
}

/// Waits to become the leader, and then does the leader's work until the lease is lost.
async fn elect_and_lead(
    context: &Arc<LoopContext>,
    elector: Option<&mut LeaderElector>,
    config: &Config,
    host: &str,
) -> RunError {
    let LoopContext { client, leader, health, .. } = &**context;
    let lead = async {
        // Events have a rate limit of their own, so that they never delay a status.
        let event_writer = new_writer(client, config, leader.clone());
        tokio::select! {
            never = dispatch::run(context, config.resync_period) => never,
            never = context.events.run(event_writer, host) => never,
            never = context.lock.run(client, leader, health) => never,
        }
    };
    let Some(elector) = elector else {
        leader.extend(Instant::now(), Duration::MAX);
        match lead.await {}
    };
    let deadline = elector.acquire(leader, health).await;
    health.fail_readiness(Health::START, "starting");
    tokio::select! {
        biased;
        cause = elector.renew(leader, deadline) => RunError::LeaseLost(cause),
        never = lead => match never {},
    }
}

/// Runs `work` once the cloud config can be read, and watches its Secret meanwhile, if it has one.
async fn with_cloud_config<T>(
    config: &Config,
    client: &Client,
    health: &Health,
    work: impl AsyncFnOnce(CloudConfig) -> T,
) -> T {
    let secret = match &config.settings {
        SettingsSource::File(path) => return work(CloudConfig::File(path.clone())).await,
        SettingsSource::Secret(key) => SecretWatcher::new(key),
    };
    tokio::select! {
        result = async { work(secret.wait_for_config(health).await).await } => result,
        never = secret.run(client, health) => match never {},
    }
}
