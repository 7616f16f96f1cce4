//! The slow jobs, which run beside the writer.

use std::{
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use kubelane_model::Family;
use kubelane_nftables::{DataPlane, Error, Janitor, Swept, takeover};
use tracing::{debug, info, warn};

use super::settings::masquerade_mark;
use crate::{config::Config, health::Health, metrics::Metrics, run::report::Trouble};

/// What the writer shares with the slow jobs.
pub struct Node {
    pub config: Config,
    pub plane: DataPlane,
    pub janitor: Janitor,
    pub metrics: Arc<Metrics>,
}

impl Node {
    pub fn sweep_flows(&self) -> ! {
        let mut trouble = Trouble::default();
        loop {
            let mut rest = Duration::ZERO;
            for Swept { family, took, deleted } in self.janitor.sweep() {
                let Some(flows) = trouble.check("cannot clean up UDP flows", deleted) else {
                    sleep(SWEEP_RETRY);
                    continue;
                };
                debug!(%family, flows, ?took, "swept UDP flows");
                self.metrics.family(family).conntrack_cleaned(took, flows);
                rest += took * 3;
            }
            // Each sweep walks all of the node's flows. Changes gather for the next meanwhile.
            sleep(rest.min(LONGEST_SWEEP_PAUSE));
        }
    }

    /// The writer sees for itself that these families need a sync.
    pub fn note_damage(&self, trouble: &mut Trouble, damaged: Result<Vec<Family>, Error>) {
        for family in trouble.check("cannot check our tables", damaged).into_iter().flatten() {
            warn!(%family, "another program changed or removed our table; repairing");
            self.metrics.repairs.inc();
        }
    }
}

/// Keeps the rest of the node's firewall as we need it, and checks our own rules and elements.
pub struct Housekeeper {
    node: Arc<Node>,
    families: Vec<Family>,
    chains: Trouble,
    takeover: Trouble,
    inspection: Trouble,
    audit: Trouble,
}

impl Housekeeper {
    pub fn new(node: Arc<Node>, families: Vec<Family>) -> Self {
        let [chains, takeover, inspection, audit] = Default::default();
        Self { node, families, chains, takeover, inspection, audit }
    }

    /// Takes the node over first, so our own rules must be in.
    pub fn run(mut self, health: &Health) -> ! {
        self.keep_static_chains();
        self.remove_kube_proxy();
        for line in takeover::firewall_warnings(&self.families, self.node.config.static_chains) {
            warn!("{line}");
        }
        health.set_unfinished(None);

        // Early enough that what an audit finds is mended within the period.
        let period = (self.node.config.sync_period / 4 * 3).max(SHORTEST_AUDIT_PERIOD);
        let mut last_round = Instant::now();
        loop {
            sleep(period.saturating_sub(last_round.elapsed()).min(TICK));
            self.node.note_damage(&mut self.inspection, self.node.plane.inspect());
            self.keep_static_chains();
            self.measure_affinity();
            let due = last_round.elapsed() >= period;
            if due {
                last_round = Instant::now();
                self.audit();
                // A first packet that waited in a queue across a commit escapes that commit's sweep.
                self.node.janitor.recheck();
            }
            // A kube-proxy that outlived our start, or a restored firewall, would shadow us.
            if due || self.takeover.persists() {
                self.remove_kube_proxy();
            }
        }
    }

    fn keep_static_chains(&mut self) {
        if !self.node.config.static_chains {
            return;
        }
        let wrote =
            takeover::ensure_static_chains(&self.families, masquerade_mark(&self.node.config));
        if self.chains.check("a FORWARD policy of DROP would cut Services", wrote) == Some(true) {
            info!("created the iptables chains KUBE-FORWARD and KUBE-MARK-MASQ");
        }
    }

    fn remove_kube_proxy(&mut self) {
        let outcome = takeover::remove_kube_proxy(&self.families);
        let was_stuck = self.takeover.persists();
        let Some(removed) = self.takeover.check("kube-proxy's rules may shadow ours", outcome)
        else {
            let count = |family: &Family| self.node.metrics.family(*family).cleanup_failures.inc();
            return self.families.iter().for_each(count);
        };
        if was_stuck || !removed.is_empty() {
            info!(%removed, "took over from kube-proxy");
            // Its rules may have sent flows to backends that have since gone.
            self.node.janitor.recheck();
        }
    }

    /// A read that fails leaves no sample, rather than an old one.
    fn measure_affinity(&self) {
        for &family in &self.families {
            let fill = self.node.plane.affinity_fill(family).ok().flatten();
            self.node.metrics.family(family).set_affinity_fill(fill);
        }
    }

    fn audit(&mut self) {
        for &family in &self.families {
            if self.audit.check("the audit failed", self.node.plane.audit(family)) == Some(true) {
                warn!(%family, "another program changed elements of our table; repairing");
                self.node.metrics.repairs.inc();
            }
        }
    }
}

const TICK: Duration = Duration::from_secs(1);
const SHORTEST_AUDIT_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_millis(250);
const SWEEP_RETRY: Duration = Duration::from_secs(1);
