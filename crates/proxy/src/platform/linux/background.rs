//! The jobs that run on threads of their own, so that nothing slow delays a change: the conntrack
//! clean-up, the heartbeat, the iptables chains, the takeover from kube-proxy, and the audit. Each
//! sleeps for as long as it can, since waking is most of what an idle proxy costs.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc::Sender,
    },
    thread::{self, Thread, sleep},
    time::{Duration, Instant},
};

use kubelane_daemon::logs::chain;
use kubelane_model::Family;
use kubelane_nftables::{
    ConntrackCleaner, Error, Heartbeat, Proxier, Swept,
    takeover::{self, Ipvs},
};
use parking_lot::Mutex;
use tracing::{debug, info, warn};

use super::{
    counters::Counters,
    firewall::{Firewall, FirewallSync},
};
use crate::{
    RunError,
    config::Config,
    error::{LastError, spawn},
    plane::{PlaneError, Stat, Waker},
};

/// The process is about to exit. Held while failover, or the move from IPVS, takes a step that must
/// not be cut short.
pub static IS_STOPPING: Mutex<bool> = Mutex::new(false);

/// What the sync loop's thread shares with those.
pub struct Shared {
    pub config: Config,
    pub proxier: Proxier,
    pub firewall: Firewall,
    pub conntrack: ConntrackCleaner,
    pub counters: Counters,
    /// None unless this process holds the node.
    heartbeat: Mutex<Option<(Heartbeat, LastError)>>,
    /// The node had no proxy's rules at the start, and so no connection through a Service.
    pub was_bare: AtomicBool,
    has_taken_over: AtomicBool,
    /// The kernel has told of a commit that the sync loop is yet to look at.
    has_news_of_commit: AtomicBool,
    auditor: OnceLock<Thread>,
    wake_loop: OnceLock<Waker>,
    stats: Sender<Stat>,
}

impl Shared {
    pub fn new(config: Config, proxier: Proxier, stats: Sender<Stat>) -> Self {
        Self {
            firewall: Firewall::new(&config),
            config,
            proxier,
            conntrack: ConntrackCleaner::default(),
            counters: Counters::default(),
            heartbeat: Mutex::default(),
            was_bare: AtomicBool::default(),
            has_taken_over: AtomicBool::default(),
            has_news_of_commit: AtomicBool::default(),
            auditor: OnceLock::new(),
            wake_loop: OnceLock::new(),
            stats,
        }
    }

    /// For the node's active proxy.
    pub fn start(self: &Arc<Self>, wake_loop: Waker) -> Result<(), RunError> {
        self.wake_loop.get_or_init(|| wake_loop);
        self.proxier.follow_kube_proxy();
        let shared = self.clone();
        spawn("monitor", move || shared.watch_commits())?;
        let heartbeat = Heartbeat::open().map_err(PlaneError::from)?;
        *self.heartbeat.lock() = Some((heartbeat, LastError::default()));
        let shared = self.clone();
        spawn("conntrack", move || shared.clean_conntrack())
    }

    /// Removes kube-proxy's rules, so ours must be in. From then on it keeps them right.
    pub fn take_over(self: &Arc<Self>, families: Vec<Family>) -> Result<(), RunError> {
        let (shared, beating) = (self.clone(), families.clone());
        spawn("heartbeat", move || {
            loop {
                sleep(Heartbeat::PERIOD);
                shared.beat(&beating);
            }
        })?;
        let (shared, counted) = (self.clone(), families.clone());
        spawn("clients", move || shared.count_clients(&counted))?;
        let shared = self.clone();
        spawn("audit", move || Auditor::run(shared, families))
    }

    pub fn ipvs(&self, families: &[Family]) -> Ipvs {
        Ipvs::new(families, &self.config.ipvs_excluded, self.config.scheduler)
    }

    pub fn has_taken_over(&self) -> bool {
        self.has_taken_over.load(Ordering::Acquire)
    }

    /// Tells these tables that a proxy runs, and returns whether they are in force. A table that has
    /// retired serves again, so it must be up to date.
    pub fn beat(&self, families: &[Family]) -> bool {
        let Some((heartbeat, last_error)) = &mut *self.heartbeat.lock() else { return false };
        let outcome = families.iter().try_for_each(|&family| heartbeat.beat(family));
        last_error.check("our tables may have stepped aside for kube-proxy", outcome).is_some()
    }

    /// No beat follows.
    pub fn stop_heartbeat(&self) {
        if let Some((heartbeat, _)) = self.heartbeat.lock().take() {
            self.note_diverted_addresses(&mut LastError::default());
            heartbeat.stop();
        }
    }

    fn note_diverted_addresses(&self, last_error: &mut LastError) {
        let each = self.proxier.families().iter();
        let outcome =
            each.map(|&it| self.proxier.note_diverted_addresses(it)).fold(Ok(()), Result::and);
        last_error.check("another program's DNAT could retire our table", outcome);
    }

    /// For the sync loop's own thread.
    pub fn report(&self, stat: Stat) {
        // The receiver goes only when the process is about to exit.
        let _ = self.stats.send(stat);
    }

    pub fn report_and_wake(&self, stat: Stat) {
        self.report(stat);
        self.wake();
    }

    pub fn wake(&self) {
        if let Some(wake) = self.wake_loop.get() {
            wake();
        }
    }

    pub fn take_news_of_commit(&self) -> bool {
        self.has_news_of_commit.swap(false, Ordering::AcqRel)
    }

    pub fn wake_auditor_if_needed(&self) {
        if let Some(auditor) = self.auditor.get().filter(|_| self.proxier.needs_inspection()) {
            auditor.unpark();
        }
    }

    /// On a busy node commits never cease, so the loop hears of them a few times a second at most.
    fn watch_commits(&self) -> ! {
        loop {
            self.proxier.wait_for_commit();
            self.has_news_of_commit.store(true, Ordering::Release);
            self.wake();
            sleep(Duration::from_millis(240));
        }
    }

    /// Where the kernel has to list the clients, that takes at most a twentieth of the time.
    fn count_clients(&self, families: &[Family]) -> ! {
        let mut reported = [None; 2];
        loop {
            let started = Instant::now();
            for &family in families {
                // A read that fails leaves no sample, rather than an old one.
                let fill = self.proxier.affinity_fill(family).ok();
                if std::mem::replace(&mut reported[family as usize], fill) != fill {
                    self.report_and_wake(Stat::AffinityFill(family, fill));
                }
            }
            let period = self.config.sync_period.clamp(MIN_AUDIT_PERIOD, MAX_COUNT_PERIOD);
            sleep(period.max(started.elapsed() * 20));
        }
    }

    /// The proxier has marked these families for a repair or a full sync, which the loop finds due.
    pub fn report_drift(&self, last_error: &mut LastError, drifted: Result<Vec<Family>, Error>) {
        for family in last_error.check("cannot check our tables", drifted).unwrap_or_default() {
            warn!(%family, "another program changed or removed our table; repairing");
            self.report_and_wake(Stat::Drift);
        }
    }

    fn clean_conntrack(&self) -> ! {
        let mut last_error = LastError::default();
        loop {
            let mut pause = Duration::ZERO;
            for Swept { family, took, deleted } in self.conntrack.sweep() {
                let Some(flows) = last_error.check("cannot clean up UDP flows", deleted) else {
                    sleep(TICK);
                    continue;
                };
                debug!(%family, flows, ?took, "swept UDP flows");
                self.report_and_wake(Stat::ConntrackCleaned { family, took, flows });
                pause += took * 3;
            }
            // Each sweep walks all of the node's flows. Changes gather for the next meanwhile.
            sleep(pause.min(MAX_SWEEP_PAUSE));
        }
    }
}

/// Keeps kube-proxy's rules off the node, and checks our own rules and elements.
struct Auditor {
    shared: Arc<Shared>,
    families: Vec<Family>,
    ipvs: Ipvs,
    has_copied_clients: bool,
    has_removed: bool,
    removal_error: LastError,
}

impl Auditor {
    fn run(shared: Arc<Shared>, families: Vec<Family>) -> ! {
        // A firewall must let Service traffic through before kube-proxy's own rules for that go.
        let mut firewall = FirewallSync::default();
        firewall.sync(&shared.firewall, &families);
        let (for_firewall, firewall_families) = (shared.clone(), families.clone());
        let keep_synced = move || firewall.run(&for_firewall.firewall, &firewall_families);
        if let Err(error) = spawn("firewall", keep_synced) {
            warn!(%error, "the iptables chains will not follow changes");
        }

        let (removal_error, mut rules_error, mut elements_error, mut diverted_error) =
            Default::default();
        let mut auditor = Self {
            shared: shared.clone(),
            ipvs: shared.ipvs(&families),
            families,
            has_copied_clients: false,
            has_removed: false,
            removal_error,
        };
        shared.note_diverted_addresses(&mut diverted_error);
        auditor.remove_kube_proxy();
        for warning in takeover::firewall_warnings(&auditor.families, shared.config.static_chains) {
            warn!("{warning}");
        }
        shared.has_taken_over.store(true, Ordering::Release);
        shared.wake();
        shared.auditor.get_or_init(thread::current);

        // Early enough that what an audit finds is repaired within the sync period.
        let period = (shared.config.sync_period / 4 * 3).max(MIN_AUDIT_PERIOD);
        let mut last_audit = Instant::now();
        loop {
            let has_work_left = !auditor.has_removed
                || auditor.removal_error.persists()
                || shared.proxier.needs_inspection();
            let until_audit = period.saturating_sub(last_audit.elapsed());
            thread::park_timeout(if has_work_left { until_audit.min(TICK) } else { until_audit });
            shared.report_drift(&mut rules_error, shared.proxier.inspect());
            let is_due = last_audit.elapsed() >= period
                || auditor.families.iter().any(|&family| shared.proxier.audit_is_urgent(family));
            if is_due {
                last_audit = Instant::now();
                auditor.audit_elements(&mut elements_error);
                shared.note_diverted_addresses(&mut diverted_error);
                // A first packet that waited in a queue across a commit escapes that commit's sweep.
                shared.conntrack.recheck();
            }
            // A kube-proxy that outlived our start, or a restored firewall, would shadow us.
            if is_due || !auditor.has_removed || auditor.removal_error.persists() {
                auditor.remove_kube_proxy();
            }
        }
    }

    fn remove_kube_proxy(&mut self) {
        // With our tables retired, its rules are all that serves.
        if !self.shared.beat(&self.families) {
            return;
        }
        if !std::mem::replace(&mut self.has_copied_clients, true) {
            self.copy_clients();
            let with_ipvs =
                self.families.iter().filter(|it| self.shared.proxier.follows_ipvs(**it));
            with_ipvs.for_each(|&family| self.stop_following(family));
        }
        let was_stuck = self.removal_error.persists();
        let outcome = self.ipvs.guard().and_then(|()| takeover::remove_kube_proxy(&self.families));
        self.stop_following_where_removed(outcome.is_ok());
        let outcome = outcome.and_then(|removed| Ok((removed, self.ipvs.take_over(&IS_STOPPING)?)));
        let Some((removed, had_ipvs)) =
            self.removal_error.check("kube-proxy's rules may shadow ours", outcome)
        else {
            for &family in &self.families {
                self.shared.report_and_wake(Stat::CleanupFailed(family));
            }
            return;
        };
        if std::mem::replace(&mut self.has_removed, true) && removed.was_in_force() {
            self.shared.report_and_wake(Stat::KubeProxyReturned { removed: removed.to_string() });
        } else if was_stuck || had_ipvs || !removed.is_empty() {
            info!(%removed, "took over from kube-proxy");
        } else {
            return;
        }
        // Its rules may have sent flows to backends that have since gone.
        self.shared.conntrack.recheck();
    }

    fn copy_clients(&self) {
        for &family in &self.families {
            let (clients, failure) = self.shared.proxier.copy_kube_proxys_clients(family);
            if clients > 0 {
                info!(%family, clients, "copied kube-proxy's clients with affinity");
            }
            if let Some(error) = failure {
                warn!(%family, error = chain(&error), "some clients with affinity may change backend");
            }
        }
    }

    /// A removal can fail for good over what no packet reaches. A table that went on following would
    /// leave its node ports with affinity to hostPorts.
    fn stop_following_where_removed(&self, is_removed: bool) {
        for &family in &self.families {
            if is_removed || !matches!(takeover::kube_proxy_serves(&[family]), Ok(true)) {
                self.stop_following(family);
            }
        }
    }

    fn stop_following(&self, family: Family) {
        if let Err(error) = self.shared.proxier.stop_following(family) {
            warn!(error = chain(&error), "a change was refused; reading the table again");
            self.shared.report_and_wake(Stat::WriteFailed);
        }
    }

    fn audit_elements(&self, last_error: &mut LastError) {
        for &family in &self.families {
            if last_error.check("the audit failed", self.shared.proxier.audit(family)) == Some(true)
            {
                warn!(%family, "another program changed elements of our table; repairing");
                self.shared.report_and_wake(Stat::Drift);
            }
        }
    }
}

const TICK: Duration = Duration::from_secs(1);
const MIN_AUDIT_PERIOD: Duration = Duration::from_millis(100);
const MAX_COUNT_PERIOD: Duration = Duration::from_secs(10);
const MAX_SWEEP_PAUSE: Duration = Duration::from_millis(250);
