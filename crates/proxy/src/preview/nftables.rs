//! The kernel's plans, in words.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use kubelane_model::{Family, Frontend, Kind, Name, ServiceRoutes};
use kubelane_nftables::{
    Conduct, Preview, Shift, Standing,
    takeover::{Removed, StaticChain, Tally, keyword},
};

use super::{
    Action::{Create, Delete, Update},
    Change,
    frontend::{self, State},
    kind,
};

/// Whose each frontend is. The kernel does not say.
#[derive(Default)]
pub struct Owners<'a> {
    frontends: HashMap<Frontend, (&'a Name, Kind)>,
    cluster_ips: HashMap<IpAddr, &'a Name>,
}

impl<'a> Owners<'a> {
    pub fn new(services: impl Iterator<Item = &'a ServiceRoutes>) -> Self {
        let mut owners = Self::default();
        for service @ ServiceRoutes { name, cluster_ips, .. } in services {
            let routes = service.routes().map(|(_, route)| (route.frontend, (name, route.kind)));
            owners.frontends.extend(routes);
            owners.cluster_ips.extend(cluster_ips.iter().map(|ip| (*ip, name)));
        }
        owners
    }

    /// A port that is gone still belongs to the Service that has its address.
    fn of(&self, frontend: Frontend) -> Option<&'a Name> {
        let current = self.frontends.get(&frontend).map(|(name, _)| *name);
        current.or_else(|| self.cluster_ips.get(&frontend.ip).copied())
    }

    fn role(&self, frontend: Frontend) -> &'static str {
        match self.frontends.get(&frontend) {
            Some((_, Kind::ClusterIp)) => "cluster IP",
            Some((_, Kind::LoadBalancerIp)) => "load balancer IP",
            Some((_, Kind::ExternalIp)) => "external IP",
            Some((_, Kind::NodePort)) => "node port",
            None => "no Service has it",
        }
    }
}

pub fn table_name(family: Family) -> String {
    format!("{} kubelane", keyword(family))
}

/// The changes to the table itself, and to its fixed rules.
pub fn table(family: Family, preview: &Preview) -> Vec<Change> {
    let about = |action, kind| Change::new(action, kind, table_name(family));
    let mut changes = Vec::new();
    match preview.standing {
        Standing::Absent => return vec![about(Create, "table").detail("with the fixed rules")],
        Standing::Unfit => {
            let why = "deleted and made anew, since a set has another type or a chain another hook";
            return vec![about(Update, "table").detail(why).cutting(true)];
        }
        Standing::Flagged => {
            changes.push(about(Update, "table").detail("its dormant or owner flag is cleared"))
        }
        Standing::InForce => {}
    }
    if preview.to_convert {
        changes.push(about(Update, "table").detail("converted to format 3 while it serves"));
    }
    if preview.retired {
        changes.push(about(Update, "table").detail("put back in force, having retired"));
    }
    let chains = preview.chains_lacking.iter().map(|name| format!("chain {name}"));
    let sets = preview.sets_lacking.iter().map(|name| format!("set {name}"));
    let mut rules = about(Update, "rules").adding(chains.chain(sets)).removing(&preview.unused);
    if !preview.chains_rewritten.is_empty() {
        let harms = [
            (preview.narrows_node_ports, "; node ports may close on some addresses"),
            (preview.strands_pods, STRANDS_PODS),
        ];
        let effect: String = harms.iter().filter(|(holds, _)| *holds).map(|harm| harm.1).collect();
        let chains = preview.chains_rewritten.join(", ");
        rules = rules.detail(format!("rewritten for these settings: {chains}{effect}"));
        rules = rules.cutting(!effect.is_empty());
    }
    changes.extend((rules != about(Update, "rules")).then_some(rules));
    if preview.foreign_elements > 0 {
        let detail = format!("{} that Kubelane did not write", preview.foreign_elements);
        changes.push(about(Delete, "elements").detail(detail));
    }
    changes
}

/// The changes to what follows the Services.
pub fn services(preview: &Preview, owners: &Owners) -> Vec<Change> {
    let mut changes = Vec::new();
    let (mut coming, mut going) = (HashSet::new(), HashSet::new());
    for (&at, Shift { before, after }) in &preview.frontends {
        coming.extend(before.is_none().then_some(at.ip));
        going.extend(after.is_none().then_some(at.ip));
        let [mut old, mut new] = [before, after].map(|conduct| conduct.as_ref().map(state));
        // Where it is new or gone, the role says as much.
        if before.as_ref().zip(after.as_ref()).is_some_and(|(a, b)| a.external != b.external) {
            let is_external = after.as_ref().is_some_and(|after| after.external);
            let side = if is_external { &mut new } else { &mut old };
            side.iter_mut().for_each(|side| _ = side.forwarding.insert(EXTERNAL.into()));
        }
        let found = frontend::changes(at, owners.role(at), old.as_ref(), new.as_ref());
        changes.extend(found.into_iter().map(|change| change.of(owners.of(at))));
    }
    // An address comes and goes with its frontends, and then needs no line of its own.
    for (action, ips, implied) in [
        (Create, &preview.cluster_ips_added, coming),
        (Delete, &preview.cluster_ips_removed, going),
    ] {
        changes.extend(ips.iter().filter(|ip| !implied.contains(ip)).map(|ip| {
            Change::new(action, kind::CLUSTER_IP, ip).of(owners.cluster_ips.get(ip).copied())
        }));
    }
    changes
}

pub fn flows(frontend: Frontend, count: u64, owners: &Owners) -> Change {
    let change = Change::new(Delete, "UDP flows", frontend).of(owners.of(frontend));
    change.detail(format!("{count} that no serving backend answers"))
}

pub fn static_chain(chain: &StaticChain) -> Change {
    let action = if chain.is_new { Create } else { Update };
    let place = format!("{}, in {}", chain.family, chain.back_end);
    Change::new(action, "iptables chain", chain.name).detail(place)
}

/// `loss` says what kube-proxy's iptables mode serves, and the new settings do not.
pub fn kube_proxy(removed: &Removed, loss: Option<&str>) -> Vec<Change> {
    let about = |name| Change::new(Delete, "kube-proxy's rules", name);
    let table = |family: &Family| about(format!("table {} kube-proxy", keyword(*family)));
    let mut changes: Vec<_> = removed.tables.iter().map(table).collect();
    for (name, tally) in [("nft", removed.iptables_nft), ("legacy", removed.iptables_legacy)] {
        if tally == Tally::default() {
            continue;
        }
        let Tally { jumps, chains, emptied } = tally;
        let emptied =
            (emptied > 0).then(|| format!("emptied, since others jump to them: {emptied}"));
        let parts =
            [Some(format!("chains: {chains}, jumps: {jumps}")), emptied, loss.map(Into::into)];
        let detail = Vec::from_iter(parts.into_iter().flatten()).join("; ");
        changes.push(about(format!("iptables-{name}")).detail(detail).cutting(loss.is_some()));
    }
    changes
}

fn state(conduct: &Conduct) -> State {
    State {
        backends: conduct.backends.clone(),
        outside: conduct.outside.clone(),
        source_ranges: conduct.source_ranges.clone(),
        affinity: conduct.affinity.map(|seconds| match seconds {
            Some(seconds) => format!("ClientIP for {seconds} s"),
            None => "by rules that another program wrote".into(),
        }),
        forwarding: conduct.drops.then(|| DROPS.into()).into_iter().collect(),
    }
}

const STRANDS_PODS: &str = "; pods that are no longer recognised lose the external addresses of \
    Services with externalTrafficPolicy Local and no backend here";
const EXTERNAL: &str = "masquerading as for an external address";
const DROPS: &str = "a drop for lack of a local backend";
