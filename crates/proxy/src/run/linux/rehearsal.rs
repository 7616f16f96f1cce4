//! Goes through a start on nftables, asking each part what it would write.

use kubelane_daemon::logs::chain;
use kubelane_model::{Abilities, Family, ServiceRoutes};
use kubelane_nftables::{DataPlane, Janitor, Settings, takeover};

use super::{
    firewall::static_chains,
    settings::{drops_invalid, settings},
};
use crate::{
    config::{Config, Mode},
    host::{Host, HostError, Sysctl},
    preview::{
        Action, Change, Preview,
        nftables::{self as words, Owners},
    },
    run::{RunError, dry::read_cluster, inbox::Delivery},
};

pub fn preview(config: &Config, preview: &mut Preview) -> Result<(), RunError> {
    preview.data_plane = "nftables";
    let (plane, host) = (DataPlane::open()?, Host::real());
    match takeover::refuse_ipvs() {
        Err(refusal @ takeover::Error::Ipvs) => preview.refusals.push(refusal.to_string()),
        outcome => outcome?,
    }
    preview.warn(host.foresee_oom_score(config.oom_score_adj));
    kubelane_nftables::load_conntrack();
    let mut turns_liberal = config.conntrack.tcp_be_liberal;
    for sysctl in host.conntrack_sysctls(&config.conntrack) {
        if let Err(error) = rehearse(&host, &sysctl, preview) {
            turns_liberal = false;
            preview.warn([error.to_string()]);
        }
    }

    let Delivery { checkout, identity, service_ranges } =
        read_cluster(config, Abilities::default(), preview)?;
    preview.warn(identity.warnings(config));
    let services = || checkout.updates.iter().filter_map(|update| update.new.as_deref());
    let (owners, janitor) = (Owners::new(services()), Janitor::default());
    janitor.announce(&checkout.udp);
    let (families, drop_invalid) =
        (plane.families(), drops_invalid(config, &host) && !turns_liberal);
    let lane = |&family| settings(config, family, &identity, &service_ranges, drop_invalid);
    let lanes: Vec<_> = families.iter().map(lane).collect();
    for settings in &lanes {
        let table = plane.preview(settings, services())?;
        preview.changes.extend(words::table(settings.family, &table));
        preview.changes.extend(words::services(&table, &owners));
        janitor.release_all(settings, &table.udp_removed);
        match janitor.count_due(settings.family) {
            Ok(counts) => {
                let flows = counts.into_iter().map(|(at, count)| words::flows(at, count, &owners));
                preview.changes.extend(flows);
            }
            Err(error) => preview.warn([chain(&error)]),
        }
    }
    if lanes.iter().any(|settings| settings.loopback_node_ports)
        && let Some(sysctl) = host.localnet_sysctl()
        && let Err(error) = rehearse(&host, &sysctl, preview)
    {
        preview.warn([format!("node ports will not answer on 127.0.0.1: {error}")]);
    }
    let chains = static_chains(config, &checkout.updates).preview(families)?;
    preview.changes.extend(chains.iter().map(words::static_chain));
    take_over(config, families, loss(config, &lanes, services()), preview)
}

fn rehearse(host: &Host, sysctl: &Sysctl, preview: &mut Preview) -> Result<(), HostError> {
    host.may_set(sysctl)?;
    let old = sysctl.old.map_or("unreadable".into(), |old| old.to_string());
    let change = Change::new(Action::Update, "sysctl", sysctl.name());
    preview.changes.push(change.detail(format!("{old} -> {}", sysctl.value)));
    Ok(())
}

fn take_over(
    config: &Config,
    families: &[Family],
    loss: Option<&str>,
    preview: &mut Preview,
) -> Result<(), RunError> {
    preview.changes.extend(words::kube_proxy(&takeover::preview_removal(families)?, loss));
    preview.warn(takeover::firewall_warnings(families, config.static_chains));
    Ok(())
}

/// What a node loses if it comes from kube-proxy's iptables mode with that mode's defaults.
fn loss<'a>(
    config: &Config,
    lanes: &[Settings],
    mut services: impl Iterator<Item = &'a ServiceRoutes>,
) -> Option<&'static str> {
    let has_node_port =
        |service: &ServiceRoutes| service.routes().any(|(_, route)| route.frontend.is_node_port());
    if config.mode != Mode::Nftables || !services.any(has_node_port) {
        return None;
    }
    let keeps_loopback = lanes.iter().any(|settings| settings.loopback_node_ports);
    match (keeps_loopback, lanes.iter().all(Settings::has_node_ports_everywhere)) {
        (true, true) => None,
        (true, false) => Some("in nftables mode node ports close outside nodePortAddresses"),
        (false, true) => Some("in nftables mode node ports close on 127.0.0.1"),
        (false, false) => {
            Some("in nftables mode node ports close on 127.0.0.1, and outside nodePortAddresses")
        }
    }
}
