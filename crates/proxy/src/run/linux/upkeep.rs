//! The slow jobs, which run beside the writer.

use std::{
    sync::{Arc, mpsc},
    thread::sleep,
    time::{Duration, Instant},
};

use kubelane_model::Family;
use kubelane_nftables::{DataPlane, Error, Janitor, Swept, takeover};
use kubelane_source::{EventType, ObjectRef, Recorder};
use tracing::{debug, info, warn};

use super::{
    firewall::{Firewall, Keeper},
    pulse::Pulse,
};
use crate::{
    config::Config,
    health::Health,
    metrics::Metrics,
    run::{RunError, report::Trouble, start::spawn},
};

/// What the writer shares with the slow jobs.
pub struct Node {
    pub config: Config,
    pub plane: Arc<DataPlane>,
    pub pulse: Arc<Pulse>,
    pub firewall: Firewall,
    pub janitor: Janitor,
    pub metrics: Arc<Metrics>,
    pub recorder: Recorder,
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

/// Keeps kube-proxy's rules off the node, and checks our own rules and elements.
pub struct Housekeeper {
    node: Arc<Node>,
    families: Vec<Family>,
    taken_over: bool,
    takeover: Trouble,
    inspection: Trouble,
    audit: Trouble,
}

impl Housekeeper {
    pub fn new(node: Arc<Node>, families: Vec<Family>) -> Self {
        let [takeover, inspection, audit] = Default::default();
        Self { node, families, taken_over: false, takeover, inspection, audit }
    }

    /// Takes the node over first, so our own rules must be in.
    pub fn start(self, health: Arc<Health>) -> Result<(), RunError> {
        let (node, families) = (self.node.clone(), self.families.clone());
        let (opened, is_open) = mpsc::channel();
        spawn("firewall", move || {
            let mut keeper = Keeper::default();
            keeper.check(&node.firewall, &families);
            _ = opened.send(());
            keeper.run(&node.firewall, &families)
        })?;
        spawn("audit", move || {
            _ = is_open.recv();
            self.run(&health)
        })
    }

    fn run(mut self, health: &Health) -> ! {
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
            self.measure_affinity();
            let due = last_round.elapsed() >= period;
            if due {
                last_round = Instant::now();
                self.audit();
                // A first packet that waited in a queue across a commit escapes that commit's sweep.
                self.node.janitor.recheck();
            }
            // A kube-proxy that outlived our start, or a restored firewall, would shadow us.
            if due || !self.taken_over || self.takeover.persists() {
                self.remove_kube_proxy();
            }
        }
    }

    fn remove_kube_proxy(&mut self) {
        // With our tables retired, its rules are all that serves.
        if !self.node.pulse.beat(&self.families) {
            return;
        }
        let outcome = takeover::remove_kube_proxy(&self.families);
        let was_stuck = self.takeover.persists();
        let Some(removed) = self.takeover.check("kube-proxy's rules may shadow ours", outcome)
        else {
            let count = |family: &Family| self.node.metrics.family(*family).cleanup_failures.inc();
            return self.families.iter().for_each(count);
        };
        if std::mem::replace(&mut self.taken_over, true) && removed.was_in_force() {
            warn!(%removed, "{RETURNED}");
            self.node.metrics.kube_proxy_returns.inc();
            self.node.recorder.record(
                ObjectRef::Node,
                EventType::Warning,
                "KubeProxyReturned",
                RETURNED,
            );
        } else if was_stuck || !removed.is_empty() {
            info!(%removed, "took over from kube-proxy");
        } else {
            return;
        }
        // Its rules may have sent flows to backends that have since gone.
        self.node.janitor.recheck();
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

const RETURNED: &str = "kube-proxy's rules came back, and were removed again. Stop kube-proxy on \
    this node, or whatever restores saved iptables rules: the two proxies undo each other's work";
const TICK: Duration = Duration::from_secs(1);
const SHORTEST_AUDIT_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_millis(250);
const SWEEP_RETRY: Duration = Duration::from_secs(1);
