//! Goes through a start on nftables, and asks each part what it would write.

use kubelane_daemon::logs::chain;
use kubelane_model::{
    Action, ServiceState,
    plan::{Change, DryRun},
};
use kubelane_nftables::{Owners, Settings, takeover};

use super::{
    background::Shared,
    host::{Host, HostError, Sysctl},
    settings::drops_invalid,
};
use crate::{
    config::{Config, Mode},
    plane::PlaneError,
};

pub fn diff(
    shared: &Shared,
    mut tables: Vec<Settings>,
    services: &[&ServiceState],
    plan: &mut DryRun,
) -> Result<(), PlaneError> {
    let Shared { config, proxier, conntrack, firewall, .. } = shared;
    let (host, families) = (Host::real(), proxier.families());
    plan.warn(host.oom_score_warning(config.oom_score_adj));
    kubelane_nftables::load_conntrack();
    let mut turns_liberal = config.conntrack.tcp_be_liberal;
    for sysctl in host.sysctls(config) {
        if let Err(error) = plan_sysctl(config, &host, &sysctl, plan) {
            turns_liberal = false;
            plan.warn([error.to_string()]);
        }
    }

    let owners = Owners::new(services.iter().copied());
    for settings in &mut tables {
        settings.drop_invalid = drops_invalid(config, &host) && !turns_liberal;
        let diff = proxier.diff(settings, services)?;
        plan.changes.extend(diff.table.into_iter().chain(diff.services));
        conntrack.release_all(settings, &diff.udp_removed);
        match conntrack.count_due(settings.family) {
            Ok(counts) => plan.changes.extend(counts.into_iter().map(|(frontend, count)| {
                let change = Change::new(Action::Delete, "UDP flows", frontend);
                change
                    .of(owners.of(frontend))
                    .detail(format!("{count} that no serving backend answers"))
            })),
            Err(error) => plan.warn([chain(&error)]),
        }
    }
    if tables.iter().any(|settings| settings.loopback_node_ports)
        && let Some(sysctl) = host.localnet_sysctl()
        && let Err(error) = plan_sysctl(config, &host, &sysctl, plan)
    {
        plan.warn([format!("node ports will not answer on 127.0.0.1: {error}")]);
    }
    plan.changes.extend(firewall.wanted().diff(families)?.iter().map(|chain| chain.change()));
    for &family in families {
        let (change, failure) = takeover::plan_clients(family, services);
        plan.changes.extend(change);
        let warning = |error| format!("some clients with affinity may change backend: {error}");
        plan.warn(failure.map(|error| warning(chain(&error))));
    }
    let loss = lost_node_ports(config, &tables, services);
    plan.changes.extend(takeover::plan_removal(families)?.changes(loss));
    for &family in families {
        plan.changes.extend(takeover::plan_marker(family, !config.static_chains)?);
    }
    shared.ipvs(families).plan(&owners, plan)?;
    let warnings = takeover::firewall_warnings(families, config.static_chains);
    plan.warn(warnings.iter().map(ToString::to_string));
    Ok(())
}

fn plan_sysctl(
    config: &Config,
    host: &Host,
    sysctl: &Sysctl,
    plan: &mut DryRun,
) -> Result<(), HostError> {
    if !config.assumes_init {
        host.may_set(sysctl)?;
    }
    let old = sysctl.old.map_or("unreadable".into(), |old| old.to_string());
    let change = Change::new(Action::Update, "sysctl", sysctl.name());
    plan.changes.push(change.detail(format!("{old} -> {}", sysctl.value)));
    Ok(())
}

/// What a node loses if it comes from kube-proxy's iptables mode with that mode's defaults.
fn lost_node_ports(
    config: &Config,
    tables: &[Settings],
    services: &[&ServiceState],
) -> Option<&'static str> {
    let mut frontends = services.iter().flat_map(|service| service.frontends());
    if config.mode != Mode::Nftables || !frontends.any(|(_, it)| it.frontend.is_node_port()) {
        return None;
    }
    let keeps_loopback = tables.iter().any(|settings| settings.loopback_node_ports);
    match (keeps_loopback, tables.iter().all(Settings::has_node_ports_everywhere)) {
        (true, true) => None,
        (true, false) => Some("in nftables mode node ports close outside nodePortAddresses"),
        (false, true) => Some("in nftables mode node ports close on 127.0.0.1"),
        (false, false) => {
            Some("in nftables mode node ports close on 127.0.0.1, and outside nodePortAddresses")
        }
    }
}
