//! Goes through a start on HNS, as far as its first plan.

use std::time::Instant;

use kubelane_hns::{DataPlane, Dll, Error, Finding};

use super::{node_ips, settings};
use crate::{
    config::Config,
    preview::{Preview, hns},
    run::{RunError, dry::read_cluster},
};

pub fn preview(config: &Config, preview: &mut Preview) -> Result<(), RunError> {
    preview.data_plane = "HNS";
    match rehearse(config, preview) {
        // HNS was read, and a start would stop at this or wait for it.
        Err(RunError::Hns(error)) if !matches!(error, Error::Load { .. } | Error::Call(_)) => {
            preview.refusals.push(error.to_string());
            Ok(())
        }
        outcome => outcome,
    }
}

fn rehearse(config: &Config, preview: &mut Preview) -> Result<(), RunError> {
    let settings = settings(config)?;
    let mut plane = DataPlane::open(Dll::load()?, settings)?;
    let delivery = read_cluster(config, plane.version().abilities(), preview)?;
    plane.set_node_ips(&node_ips(&delivery.identity));
    plane.update(&delivery.checkout.updates);
    let plan = plane.preview(Instant::now())?;
    preview.changes.extend(plan.effects.iter().flat_map(hns::changes));
    let warning = |Finding { service, issue }| (service, issue.to_string());
    preview.warnings.extend(plan.findings.into_iter().map(warning));
    Ok(())
}
