//! Load balancers on Azure.
//!
//! | Stage | Module | Here |
//! |---|---|---|
//! | Settings | `settings` | `azure.json` and the environment |
//! | Want | `wanted` | A Service's spec and annotations, checked |
//! | Observe | `observe`, `observed` | The resources that a planner has asked `scope` for |
//! | Plan | `plan`, `step` | Stages of steps for a whole batch, whose Services share resources |
//! | Apply | `apply` | The first stage, side by side; then all is read and planned again |
//! | Drive | `provider`, `reconcile` | [`Azure`] runs one job for a batch, and one for the pools |
//! | Show | `preview`, `trace`, `orphans` | The dry run, the way to the nodes, and what is left over |
//!
//! Calls go through `arm`, with tokens from `auth`. `names` and `tags` tell what is ours.

mod apply;
pub mod arm;
mod auth;
mod failure;
mod json;
mod memory;
mod metrics;
mod names;
mod observe;
mod observed;
mod orphans;
mod plan;
mod preview;
mod provider;
mod reconcile;
mod scope;
pub mod settings;
mod step;
mod tags;
#[cfg(test)]
mod tests;
mod trace;
mod wanted;

pub use provider::Azure;
pub use settings as config;
