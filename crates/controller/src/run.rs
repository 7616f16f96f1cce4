//! The controller as a daemon: start-up, election, and shutdown.

mod batch;
mod engine;
mod erased;
mod pass;
mod site;
mod start;
mod state;

use std::{convert::Infallible, io, sync::Arc};

use kubelane_daemon::{
    http::{BindError, TlsError},
    signals,
};
use kubelane_source::{Client, ConnectError, ManifestError};
use tokio::runtime::{self, Runtime};
use tracing::info;

pub use self::start::{SecretFeed, cluster_id};
use self::{engine::Engine, erased::Load, site::Site};
use crate::{
    Cause, CloudConfig, Config, Provider, SettingsSource,
    health::Health,
    lease::{Elector, Term},
};

/// Runs until a signal asks it to stop, or the lease is lost.
pub fn run<P: Provider>(config: &Config) -> Result<(), RunError> {
    run_any(config, erased::load::<P>)
}

/// Like [`run`], on the caller's runtime, which must have one thread.
pub async fn run_until<P: Provider>(
    config: &Config,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    serve(config, erased::load::<P>, stop).await
}

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("cannot start")]
    Start(#[source] io::Error),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Manifests(#[from] ManifestError),
    #[error(transparent)]
    Settings(Cause),
    #[error("{0}")]
    Read(String),
    #[error("cannot read the cloud")]
    Cloud(#[source] Cause),
    #[error("{0}; stopping, so that another replica can lead")]
    LeaseLost(String),
    #[error("the API server is now another cluster's; stopping, and leaving every balancer")]
    OtherCluster,
}

pub fn new_runtime() -> Result<Runtime, RunError> {
    runtime::Builder::new_current_thread().enable_all().build().map_err(RunError::Start)
}

fn run_any(config: &Config, load: Load) -> Result<(), RunError> {
    let runtime = new_runtime()?;
    let result = runtime.block_on(async {
        let signal = signals::shutdown().map_err(RunError::Start)?;
        serve(config, load, async { info!("stopping on {}", signal.await) }).await
    });
    // A name that is being looked up must not delay the exit.
    runtime.shutdown_background();
    result
}

async fn serve(
    config: &Config,
    load: Load,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let client = Client::connect(&config.client).await?;
    let site = Arc::new(Site::new(config, &client).await?);
    let server = site.clone().listen(config)?;
    let host = start::host_name();
    let mut elector = None;

    let work = async |cloud_config| -> Result<Infallible, RunError> {
        let provider = load(cloud_config).map_err(RunError::Settings)?;
        let id = start::wait_for_cluster_id(&client, &site.health).await;
        let engine = Arc::new(Engine::new(provider, &client, config, id, &site.health));
        let engine = site.engine.get_or_init(|| engine);
        let lead = async {
            let Some(election) = &config.election else {
                engine.leader.set(Term::Unlimited);
                match engine.lead(config, &host).await {}
            };
            let elector =
                elector.insert(Elector::new(&client, election, &host, engine.leader.clone()));
            let end = elector.win(&site.health).await;
            site.health.block(Health::START, "starting");
            tokio::select! {
                biased;
                cause = elector.keep(end) => RunError::LeaseLost(cause),
                never = engine.lead(config, &host) => match never {},
            }
        };
        tokio::select! {
            error = lead => Err(error),
            () = engine.astray.notified() => Err(RunError::OtherCluster),
            never = engine.follow_settings() => match never {},
            never = engine.check_login() => match never {},
        }
    };
    let result = tokio::select! {
        () = stop => Ok(()),
        Err(error) = with_cloud_config(config, &client, &site.health, work) => Err(error),
        never = server => match never {},
    };

    if let Some(engine) = site.engine.get() {
        let was_leading = engine.leader.is_valid() && result.is_ok();
        engine.leader.set(Term::None);
        // Otherwise both may be another replica's by now.
        if was_leading {
            engine.locker.release(&client).await;
            // The cloud may not show a write under way yet, and the next leader would repeat it.
            if engine.state().changing_batches > 0 {
                info!("a change was under way, so the lease is left to run out");
            } else if let Some(elector) = &mut elector {
                elector.resign().await;
            }
        }
    }
    result
}

/// Runs `work` once the cloud config can be read, and keeps that fresh meanwhile.
async fn with_cloud_config<T>(
    config: &Config,
    client: &Client,
    health: &Health,
    work: impl AsyncFnOnce(CloudConfig) -> T,
) -> T {
    let feed = match &config.settings {
        SettingsSource::File(path) => return work(CloudConfig::File(path.clone())).await,
        SettingsSource::Secret(key) => SecretFeed::new(key),
    };
    tokio::select! {
        result = async { work(feed.first_text(health).await).await } => result,
        never = feed.follow(client, health) => match never {},
    }
}
