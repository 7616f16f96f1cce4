//! The proxy on nftables.

mod background;
mod check;
mod counters;
mod dry_run;
mod failover;
mod firewall;
mod handover;
mod host;
mod obstacles;
mod plane;
mod preflight;
mod processes;
mod settings;

use std::sync::{Arc, atomic::Ordering};

use kubelane_model::{Capabilities, ServiceState, plan::DryRun};
use kubelane_nftables::{Proxier, takeover};
use kubelane_source::FirstList;
use tracing::info;

#[cfg(test)]
pub use self::counters::tests::sample as sample_of_counters;
use self::host::Host;
pub use self::{handover::NodeLock, plane::Nftables};
use super::{Invocation, Platform};
use crate::{
    RunError,
    check::{Comparison, NodeCheck},
    config::{Config, Os},
    error::spawn,
    plane::{Cluster, PlaneError, Waker},
    preflight::Check,
    traffic::Counters,
};

impl Platform for Nftables {
    const NAME: &str = "nftables";
    const OS: Os = Os::Linux;

    fn open(config: &Config) -> Result<Self, PlaneError> {
        Ok(Self::new(config, Proxier::open()?))
    }

    fn prepare(&self) -> Result<FirstList, PlaneError> {
        Host::real().set_oom_score(self.shared.config.oom_score_adj);
        host::raise_file_limit();
        // A list that lags would take live Services from a node that serves them, by our rules or by
        // kube-proxy's. A node with neither has nothing to lose, and needs its rules soon.
        let proxier = &self.shared.proxier;
        let is_bare = matches!(proxier.has_table(), Ok(false))
            && matches!(takeover::kube_proxy_serves(proxier.families()), Ok(false));
        self.shared.was_bare.store(is_bare, Ordering::Relaxed);
        Ok(if is_bare { FirstList::Cached } else { FirstList::Consistent })
    }

    fn start(&mut self, wake: Waker, cluster: Cluster) -> Result<Box<dyn FnOnce()>, RunError> {
        let (host, shared) = (Host::real(), self.shared.clone());
        kubelane_nftables::load_conntrack();
        host.set_sysctls(&shared.config);
        self.drop_invalid = settings::drops_invalid(&shared.config, &host);
        shared.start(wake)?;
        self.cluster = Some(cluster);
        Ok(Box::new(move || {
            shared.stop_failover();
            shared.stop_heartbeat();
        }))
    }

    fn counters(&self) -> Result<Option<Counters>, RunError> {
        let (shared, requests) = (self.shared.clone(), self.shared.counters.open());
        spawn("counters", move || shared.counters.serve(&shared.proxier, &requests))?;
        let shared = self.shared.clone();
        Ok(Some(Arc::new(move |query| shared.counters.ask(query))))
    }

    fn init_only(config: &Config) {
        kubelane_nftables::load_conntrack();
        Host::real().prepare(config);
    }

    fn cleanup(_config: &Config) -> Result<(), PlaneError> {
        let proxier = Proxier::open()?;
        takeover::Ipvs::clean_up(proxier.families())?;
        for &family in proxier.families() {
            if takeover::remove_marker(family)? {
                info!(%family, "removed what was kept of the table kube-proxy for Calico");
            }
        }
        let removed = proxier.remove()?;
        for family in &removed {
            info!(%family, "removed the table kubelane");
        }
        if removed.is_empty() {
            info!("there is no table kubelane to remove");
        }
        Ok(())
    }

    fn capabilities() -> Result<Capabilities, PlaneError> {
        Ok(Capabilities::default())
    }

    fn check(services: &[ServiceState]) -> Result<Vec<Comparison>, PlaneError> {
        check::check(services)
    }

    fn check_node(config: &Config, services: &[&ServiceState]) -> NodeCheck {
        obstacles::check_node(config, services)
    }

    fn preflight(config: &Config, plan: &mut DryRun) -> Vec<Check> {
        preflight::checks(config, plan)
    }

    fn invocations() -> Vec<Invocation> {
        processes::invocations()
    }
}

impl From<kubelane_nftables::Error> for PlaneError {
    fn from(error: kubelane_nftables::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<takeover::Error> for PlaneError {
    fn from(error: takeover::Error) -> Self {
        Self::Failed(error.into())
    }
}
