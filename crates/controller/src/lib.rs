//! The Service controller that all clouds share, and the [`Provider`] trait that each implements.
//!
//! Watches fill the `cache`, and changes in it put keys on the work `queue`. While this replica
//! holds its `lease` and sees no `competitor`, `run` hands the due Services to the provider as a
//! [`Batch`]. The provider's answers become status (`writer`) and Events (`events`). For a dry run,
//! `snapshot` fills the same cache from one list.
//!
//! | Rule | Where it is kept |
//! |---|---|
//! | Only what is provably ours is changed | `ownership` for Services, [`Permit`] before each write, `heartbeat` for orphans; each provider's planner for cloud resources |
//! | Members and narrowed source ranges always follow | `run::state` queues node changes for failing Services too; providers apply both whatever else they refuse |
//! | One Service hurts only itself | `queue` (backoff and batches by key), `run::reconcile`, `competitor` |
//! | Nothing leaks | Finalizers in `run::reconcile`, tombstones in `cache::services`, [`Reporter::record`]; orphans in [`Reconciler::sync_pools`] |
//! | No failure is silent | `run::reconcile` (Event, metric, timeout on waiting), `health`, [`Reconciler::check`] |
//! | Cost follows the change | `cache` drops updates that change nothing, `queue` debounces, [`Reconciler::node_labels`] |

mod auth;
mod batch;
mod cache;
mod cloud_config;
mod cluster;
mod cluster_id;
mod competitor;
mod config;
mod error;
mod events;
mod health;
mod heartbeat;
mod hop;
mod lease;
mod metrics;
mod ownership;
mod permit;
mod provider;
mod queue;
mod run;
#[cfg(feature = "samples")]
pub mod samples;
mod secret;
mod service;
mod snapshot;
mod writer;

pub use batch::{Batch, Outcome, Report, Reporter, Retry};
pub use cloud_config::CloudConfig;
pub use cluster::{AddressKind, Cluster, Node};
pub use config::{Access, Command, Config, ConfigError, Election, SecretKey, SettingsSource};
pub use error::RunError;
pub use heartbeat::Unproven;
pub use hop::Hop;
pub use kubelane_model::plan::{Action, Change, DryRun, Harm, Orphan, Remark};
pub use ownership::ClassFilter;
pub use permit::{Forbidden, Permit};
pub use provider::{
    BoxError, CloudFuture, CloudLock, Needs, PoolSyncOutcome, Provider, Reconciler,
};
pub use run::{run, run_until};
pub use service::{Ingress, Intent, IpMode, Labels, Port, RANGES_NOT_PASSED, Service, Steering};
pub use snapshot::{Snapshot, dry_run};
