//! What the loop asks of a cloud.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use kubelane_daemon::metrics::Page;

use crate::{Batch, CloudConfig, Cluster, DryRun, Hop, Service};

/// An error whose chain of causes is shown to the user.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Work that calls the cloud. A future is compiled in the crate that boxes it, so this also keeps
/// a provider's code out of the binary's crate, which waits for every other.
pub type CloudFuture<'a, T> = BoxFuture<'a, Result<T, BoxError>>;

/// One cloud. It keeps nothing that a restart would miss: the cloud is the only store.
///
/// Two rules are the provider's to keep, since only it can tell. A published address never changes
/// unless the Service asked for it: the Service fails instead. And a cluster with no members never
/// empties a pool.
pub trait Provider: Reconciler + Sized + 'static {
    /// The value of `--cloud-provider`.
    const NAME: &'static str;

    /// Reads the settings and logs a warning for each that has no effect. Calls no cloud.
    fn load(config: CloudConfig) -> Result<Self, BoxError>;

    /// The dry run: lists what `reconcile` and `sync_pools` would change. Only reads.
    fn dry_run(&self, cluster: Arc<Cluster>) -> CloudFuture<'_, DryRun>;

    /// Describes the path to the nodes as the cloud holds it now. Only reads.
    fn trace(&self, cluster: Arc<Cluster>, service: Arc<Service>) -> CloudFuture<'_, Vec<Hop>>;
}

/// The part of a [`Provider`] that the loop calls. The loop holds it as a trait object, and so is
/// compiled once, not for each cloud.
pub trait Reconciler: Send + Sync {
    /// Reads the settings again, and tells whether they changed. Called every few seconds. After
    /// an error the last good settings stay.
    fn reload(&self) -> Result<bool, BoxError>;

    /// Logs in, and reads something cheap. A replica is not ready until this has passed with its
    /// present settings, so that a rollout with a wrong secret does not replace one that works.
    fn check(&self) -> CloudFuture<'_, ()>;

    /// The keys of the node labels that a Service's members depend on; with no Service, those that
    /// [`Self::sync_pools`] reads. A change of any other label causes no reconcile. `None` means all.
    fn node_labels(&self, service: Option<&Service>) -> Option<Vec<String>>;

    /// Asked at start and after a reload.
    fn needs(&self) -> Needs;

    /// Names the cloud resources that a Service shares with others. Services with a name in common
    /// go into one batch when both are due, and are never in two batches at once.
    fn shared(&self, service: &Service) -> Vec<String>;

    /// Moves the cloud towards what the batch wants, and answers for each of its Services.
    ///
    /// Batches run side by side on one thread, so one that waits delays only the Services that
    /// share a resource with it. The future may be dropped at any await.
    fn reconcile(&self, batch: Batch) -> BoxFuture<'_, ()>;

    /// Syncs the backend pools that Services share, and does any other work that is no single
    /// Service's, such as closing orphans. Runs beside batches, never twice at once: at start, when
    /// the nodes change, after a batch that wrote or asked for it, and at each resync. The batch
    /// holds no Service. An error is retried with backoff.
    fn sync_pools(&self, batch: Batch) -> CloudFuture<'_, PoolSyncOutcome>;

    fn write_metrics(&self, page: &mut Page);
}

/// How a [`Reconciler::sync_pools`] ended in which nothing failed.
#[derive(Clone, Debug, PartialEq)]
pub enum PoolSyncOutcome {
    Done,
    /// An orphan cannot be closed yet, for this reason. The end of that wait queues nothing, so the
    /// sync is repeated at a fixed interval. The wait may last for good, and as a failure it would
    /// keep the backoff at its maximum for the next write that really fails.
    Waiting(String),
}

/// What a provider wants from the loop besides Services and Nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs {
    /// Fills [`Cluster::endpoint_nodes`]; a change there queues a Service with the Local policy.
    pub endpoints: bool,
    /// Fills [`Cluster::namespaces`].
    pub namespaces: bool,
    /// Held while any batch runs.
    pub lock: Option<CloudLock>,
    /// How long a due Service waits for others to join its batch.
    pub debounce: Duration,
    /// Services share their balancers, so a competing controller proven on one stops them all.
    pub shares_balancers: bool,
}

/// A Lease that other programs also take before they write to the cloud.
#[derive(Clone, Debug, PartialEq)]
pub struct CloudLock {
    pub namespace: &'static str,
    pub name: &'static str,
    pub holder: &'static str,
    pub duration: Duration,
}
