//! Services of type LoadBalancer on Azure, compatible with cloud-provider-azure ("upstream").
//!
//! | Stage | Module | What it does |
//! |---|---|---|
//! | Settings | `settings` | Reads `azure.json` and the environment |
//! | Want | `wanted` | Validates a Service's spec and annotations |
//! | Observe | `observe`, `observed`, `input` | Reads the resources that a planner asks for |
//! | Plan | `plan`, `step` | Decides the writes for a batch of Services, or for the backend pools |
//! | Apply | `apply` | Sends one stage of writes concurrently |
//! | Drive | `provider`, `reconcile`, `job` | Repeats those three until nothing is left to write |
//! | Show | `dry_run`, `trace`, `orphans` | Reports without writing |
//!
//! Calls to Azure Resource Manager (ARM) go through `arm`, with tokens from `auth`. `plan::task`
//! explains ownership, that is, which resources may be changed or deleted for a Service.
//!
//! "Frontend" is short for a load balancer's frontend IP configuration, "pool" for a backend pool,
//! "NSG" for the network security group, and "PLS" for a Private Link Service. A Service's "prefix"
//! is `a<UID>`, which starts its rule names. "Pool sync" is the job that keeps the backend pools in
//! step with the Nodes, which the controller runs as `Reconciler::sync_pools`.

mod apply;
mod arm;
mod auth;
mod certificate;
mod dry_run;
mod failure;
mod input;
mod job;
mod json;
mod memory;
mod metrics;
mod names;
mod observe;
mod observed;
mod orphans;
mod plan;
mod provider;
mod reconcile;
mod resources;
pub mod settings;
mod status;
mod step;
mod tags;
#[cfg(test)]
mod tests;
mod trace;
mod wanted;

pub use provider::Azure;
