//! Load balancers on Azure.
//!
//! | Stage | Module | Here |
//! |---|---|---|
//! | Settings | `settings` | `azure.json` and the environment |
//! | Want | `wanted` | A Service's spec and annotations, checked |
//! | Observe | `observe`, `observed` | The resources that a planner has asked `scope` for |
//! | Plan | `plan`, `step` | Stages of steps for a whole batch, whose Services share resources |
//! | Apply | `apply` | The first stage, side by side; then what it may have changed is read, and all is planned again |
//! | Drive | `provider`, `reconcile` | [`Azure`] runs one job for a batch, and one for the pools |
//! | Show | `preview`, `trace`, `orphans` | The dry run, the way to the nodes, and what is left over |
//!
//! Calls go through `arm`, with tokens from `auth`. `names` and `tags` tell what is ours.
//!
//! | Rule | Kept in |
//! |---|---|
//! | Nothing is removed without proof that it is ours | `plan::nodes` for members, `plan::orphans`, `plan::upgrade`, `tags` |
//! | Members and narrowed access always follow | `plan::membership`, `reconcile::narrowing` |
//! | One Service hurts only itself | `reconcile::background`, `reconcile::blame`, `reconcile::salvage` |
//! | Nothing leaks | `observed` for lists that lag, `plan::departure` for a balancer's last frontend |
//! | No failure is silent | `reconcile::upkeep` |
//! | Cost follows the change | `apply`, and the indexes of `plan::survey` |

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
