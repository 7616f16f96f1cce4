//! The proxy on nftables.

mod rehearsal;
mod settings;
mod upkeep;
mod writer;

use std::{convert::Infallible, sync::Arc};

use kubelane_nftables::{DataPlane, Janitor, takeover};
use tracing::info;

use super::{
    RunError,
    start::{Wiring, spawn},
};
use crate::{
    config::Config,
    host::{self, Host},
};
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

/// A node that can take our rules.
pub struct Platform {
    plane: DataPlane,
    drop_invalid: bool,
}

impl Platform {
    pub fn open(config: &Config) -> Result<Self, RunError> {
        let plane = DataPlane::open()?;
        takeover::refuse_ipvs()?;
        Ok(Self { plane, drop_invalid: prepare_host(config)? })
    }

    /// Starts the slow jobs, and returns the writer's work.
    pub fn start(
        self,
        config: Config,
        wiring: Wiring,
    ) -> Result<impl FnOnce() -> Result<Infallible, RunError> + Send, RunError> {
        let Self { plane, drop_invalid } = self;
        let Wiring { inbox, health, metrics, service_health, recorder } = wiring;
        health.set_families(plane.families());
        let node = Arc::new(Node { config, plane, janitor: Janitor::default(), metrics });
        let writer =
            Writer { node: node.clone(), inbox, health, service_health, recorder, drop_invalid };
        spawn("conntrack", move || node.sweep_flows())?;
        Ok(move || writer.run())
    }
}

/// Returns whether the rules must drop invalid packets.
fn prepare_host(config: &Config) -> Result<bool, RunError> {
    let host = Host::real();
    host.set_oom_score(config.oom_score_adj);
    host::raise_file_limit();
    kubelane_nftables::load_conntrack();
    host.try_conntrack(&config.conntrack)?;
    Ok(settings::drops_invalid(config, &host))
}
