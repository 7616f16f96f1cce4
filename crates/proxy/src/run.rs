//! The running proxy.
//!
//! The runtime's one thread follows the cluster and answers HTTP. A writer thread carries what has
//! gathered to the kernel or to HNS. On Linux a few more clean up behind it, so that nothing slow
//! delays a rule.

#[cfg(any(target_os = "linux", windows))]
mod dry;
#[cfg(any(target_os = "linux", windows))]
mod inbox;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(target_os = "linux", windows))]
mod report;
#[cfg(any(target_os = "linux", windows))]
mod start;
#[cfg(windows)]
mod windows;

use std::{io, path::PathBuf};

use kubelane_daemon::http::BindError;
use kubelane_source::{ConnectError, ManifestError};
#[cfg(target_os = "linux")]
use linux as platform;
#[cfg(windows)]
use windows as platform;
#[cfg(any(target_os = "linux", windows))]
pub use {dry::dry_run, platform::cleanup, start::run};

#[cfg(target_os = "linux")]
pub use linux::is_serving;

use crate::{
    host::{Host, HostError},
    identity::NoName,
};

/// `--init-only`. Windows has no sysctls to set.
pub fn init_only(config: &crate::config::Config) -> Result<(), RunError> {
    #[cfg(target_os = "linux")]
    kubelane_nftables::load_conntrack();
    if !cfg!(windows) {
        Host::real().prepare(config);
    }
    Ok(())
}

#[cfg(not(any(target_os = "linux", windows)))]
pub fn run(_config: crate::config::Config) -> Result<(), RunError> {
    Err(RunError::NoDataPlane)
}

#[cfg(not(any(target_os = "linux", windows)))]
pub fn cleanup(_config: &crate::config::Config) -> Result<(), RunError> {
    Err(RunError::NoDataPlane)
}

#[cfg(not(any(target_os = "linux", windows)))]
pub fn dry_run(_config: &crate::config::Config) -> Result<crate::preview::Preview, RunError> {
    Err(RunError::NoDataPlane)
}

#[cfg(not(target_os = "linux"))]
pub fn is_serving() -> Result<(), RunError> {
    Err(RunError::NoHandover)
}

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("the proxy runs only on Linux and Windows")]
    NoDataPlane,
    #[error("{} has changed; exiting, to be restarted with it", .0.display())]
    ConfigChanged(PathBuf),
    #[error("cannot start the proxy's threads")]
    Start(#[source] io::Error),
    #[error("no proxy of this container holds the node")]
    NotServing,
    #[error("--is-serving works only on Linux")]
    NoHandover,
    #[error("cannot start anew to stand by")]
    StandBy(#[source] io::Error),
    #[error("the thread that writes the rules has died")]
    WriterDied,
    /// A list that failed, in a run that does not retry.
    #[error("{0}")]
    Cluster(String),
    #[error(transparent)]
    Name(#[from] NoName),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Manifests(#[from] ManifestError),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[cfg(target_os = "linux")]
    #[error(transparent)]
    Kernel(#[from] kubelane_nftables::Error),
    #[cfg(target_os = "linux")]
    #[error(transparent)]
    Takeover(#[from] kubelane_nftables::takeover::Error),
    #[cfg(windows)]
    #[error("name the HNS network in --network-name, winkernel.networkName or KUBE_NETWORK")]
    NoNetworkName,
    #[cfg(windows)]
    #[error(transparent)]
    Hns(#[from] kubelane_hns::Error),
}
