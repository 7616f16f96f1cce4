//! Picks this operating system's data plane.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod no_handover;
#[cfg(not(any(target_os = "linux", windows)))]
mod unsupported;
#[cfg(windows)]
mod windows;

use std::path::PathBuf;

use kubelane_model::{Capabilities, ServiceState, plan::DryRun};
use kubelane_source::FirstList;

#[cfg(all(test, target_os = "linux"))]
pub use self::linux::sample_of_counters;
#[cfg(target_os = "linux")]
pub use self::linux::{Nftables as Native, NodeLock};
#[cfg(not(target_os = "linux"))]
pub use self::no_handover::NodeLock;
#[cfg(not(any(target_os = "linux", windows)))]
pub use self::unsupported::Unsupported as Native;
#[cfg(windows)]
pub use self::windows::Hns as Native;
use crate::{
    RunError,
    check::{Comparison, NodeCheck, Unchecked},
    config::{Config, Os},
    plane::{Cluster, DataPlane, PlaneError, Waker},
    preflight::{Check, Topic},
    traffic::Counters,
};

/// What the commands need of an operating system, beyond the sync loop's [`DataPlane`].
pub trait Platform: DataPlane + Sized {
    /// As JSON output spells it.
    const NAME: &str;
    /// Whose defaults the settings get.
    const OS: Os;

    /// Changes nothing.
    fn open(config: &Config) -> Result<Self, PlaneError>;

    /// Checks the node and sets this process up, while another proxy may still be active.
    /// Returns how fresh the first lists must be.
    fn prepare(&self) -> Result<FirstList, PlaneError> {
        Ok(FirstList::Consistent)
    }

    /// For the proxy that has become the active one on its node. Returns what to call before the process exits.
    fn start(&mut self, wake: Waker, cluster: Cluster) -> Result<Box<dyn FnOnce()>, RunError>;

    /// None if the data plane counts no traffic. Call it once.
    fn counters(&self) -> Result<Option<Counters>, RunError> {
        Ok(None)
    }

    /// `--init-only`: sets all that takes more privilege than the proxy needs afterwards.
    fn init_only(_config: &Config) {}

    /// `--preflight`: checks this system, and takes the warnings that it has judged out of `plan`.
    fn preflight(_config: &Config, _plan: &mut DryRun) -> Vec<Check> {
        Vec::new()
    }

    /// `--cleanup`: removes what the proxy has written, and nothing else.
    fn cleanup(config: &Config) -> Result<(), PlaneError>;

    /// What this machine's data plane can do, whatever the settings.
    fn capabilities() -> Result<Capabilities, PlaneError>;

    /// Compares each Service with what is programmed, in one read.
    fn check(services: &[ServiceState]) -> Result<Vec<Comparison>, PlaneError>;

    /// Looks for what else on the node breaks these Services' traffic.
    fn check_node(_config: &Config, _services: &[&ServiceState]) -> NodeCheck {
        let what = "the node's firewall and other programs' rules".into();
        let why = "they are read only on Linux".into();
        let unchecked = vec![Unchecked { topic: Topic::Firewall, what, why }];
        NodeCheck { obstacles: Vec::new(), unchecked }
    }

    /// The programs on this host that may be the proxy, and that no ordinary user could have started.
    fn invocations() -> Vec<Invocation>;
}

/// How a program that may be the proxy was started.
pub struct Invocation {
    /// Without the program's name.
    pub arguments: Vec<String>,
    /// Its working directory.
    pub folder: PathBuf,
    /// Where we see its root directory, if that may differ from ours.
    pub root: Option<PathBuf>,
}
