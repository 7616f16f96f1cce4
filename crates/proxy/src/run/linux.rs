//! The proxy on nftables.

mod firewall;
mod handover;
mod pulse;
mod rehearsal;
mod settings;
mod upkeep;
mod writer;

use std::{convert::Infallible, sync::Arc};

use kubelane_nftables::{DataPlane, Janitor, takeover};
use kubelane_source::FirstList;
use tracing::info;

use super::{
    RunError,
    start::{Wiring, spawn},
};
use crate::{
    config::Config,
    host::{self, Host},
};
use firewall::Firewall;
pub use handover::{Tenure, is_serving};
use pulse::Pulse;
pub use rehearsal::preview;
use upkeep::Node;
use writer::Writer;

/// Removes Kubelane's tables, and nothing else.
pub fn cleanup(_config: &Config) -> Result<(), RunError> {
    let removed = DataPlane::open()?.remove()?;
    removed.iter().for_each(|family| info!(%family, "removed the table kubelane"));
    if removed.is_empty() {
        info!("there is no table kubelane to remove");
    }
    Ok(())
}

/// A node that can take our rules. Dropping it tells them that the proxy has stopped.
pub struct Platform {
    plane: Arc<DataPlane>,
    pulse: Arc<Pulse>,
}

impl Platform {
    pub fn open(config: &Config) -> Result<Self, RunError> {
        let (plane, pulse) = (Arc::new(DataPlane::open()?), Arc::new(Pulse::open()?));
        takeover::refuse_ipvs()?;
        Host::real().set_oom_score(config.oom_score_adj);
        host::raise_file_limit();
        Ok(Self { plane, pulse })
    }

    /// A list that lags would take live Services from a node that serves them, by our rules or by
    /// kube-proxy's. A node with neither has nothing to lose, and needs its rules soon.
    pub fn first_list(&self) -> FirstList {
        let is_bare = self.plane.has_table().is_ok_and(|has_table| !has_table)
            && takeover::preview_removal(self.plane.families())
                .is_ok_and(|found| !found.was_in_force());
        if is_bare { FirstList::Cached } else { FirstList::Consistent }
    }

    /// Starts the slow jobs, and returns the writer's work.
    pub fn start(
        &self,
        config: Config,
        wiring: Wiring,
        tenure: &Tenure,
    ) -> Result<impl FnOnce() -> Result<Infallible, RunError> + Send + use<>, RunError> {
        let Wiring { inbox, health, metrics, service_health, recorder } = wiring;
        health.set_families(self.plane.families());
        let node = Arc::new(Node {
            plane: self.plane.clone(),
            pulse: self.pulse.clone(),
            firewall: Firewall::new(&config),
            janitor: Janitor::default(),
            config,
            metrics,
            recorder,
        });
        let (drop_invalid, inherited) = (prepare_host(&node.config), tenure.inherited);
        let writer =
            Writer { node: node.clone(), inbox, health, service_health, drop_invalid, inherited };
        spawn("conntrack", move || node.sweep_flows())?;
        Ok(move || writer.run())
    }
}

impl Drop for Platform {
    fn drop(&mut self) {
        self.pulse.stop();
    }
}

/// Only for the proxy that holds the node. Returns whether the rules must drop invalid packets.
fn prepare_host(config: &Config) -> bool {
    let host = Host::real();
    kubelane_nftables::load_conntrack();
    host.set_conntrack(&config.conntrack);
    settings::drops_invalid(config, &host)
}
