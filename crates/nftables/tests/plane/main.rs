//! The data plane against the real kernel, in private network namespaces.
#![cfg(target_os = "linux")]

mod convergence;
mod cost;
mod node;
mod repair;
mod traffic;
