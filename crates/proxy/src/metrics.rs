//! The proxy's metrics: kube-proxy's under their own names, and Kubelane's.

mod hns;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::{
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, SystemTime},
};

use kubelane_daemon::metrics::{ApiRequests, Counter, Gauge, Histogram, Kind, Page};
use kubelane_model::{Checkout, Family, Policy, PortRoutes, Target};

pub use hns::HnsMetrics;

/// Shared between threads. Set the public fields directly.
#[derive(Default)]
pub struct Metrics {
    pub service_changes: Counter,
    pub endpoint_changes: Counter,
    pub service_changes_pending: Gauge,
    pub endpoint_changes_pending: Gauge,
    /// Batches that the kernel accepted.
    pub kernel_writes: Counter,
    /// Times that the kernel's rules had drifted and were put right.
    pub repairs: Counter,
    /// Times that kube-proxy's rules were in force again after the takeover.
    pub kube_proxy_returns: Counter,
    /// Replies of 200, and of 503.
    pub(crate) healthz: [Counter; 2],
    pub(crate) livez: [Counter; 2],
    families: [FamilyMetrics; 2],
    requests: ApiRequests,
    staleness: OnceLock<Box<Staleness>>,
    hns: OnceLock<HnsMetrics>,
}

impl Metrics {
    pub fn family(&self, family: Family) -> &FamilyMetrics {
        &self.families[family as usize]
    }

    /// They are served from the first call on.
    pub fn hns(&self) -> &HnsMetrics {
        self.hns.get_or_init(HnsMetrics::default)
    }

    /// A change waits for the writer.
    pub fn queued(&self, time: SystemTime) {
        self.families.iter().for_each(|family| family.last_queued.set_time(time));
    }

    /// The kernel matches the cluster as of `time`. One sync covers both families.
    pub fn synced(&self, scope: Scope, took: Duration, time: SystemTime) {
        for family in &self.families {
            family.sync.observe(took);
            match scope {
                Scope::Full => family.full_sync.observe(took),
                Scope::Partial => family.partial_sync.observe(took),
            }
            family.last_sync.set_time(time);
        }
    }

    pub fn sync_failed(&self) {
        self.families.iter().for_each(|family| family.sync_failures.inc());
    }

    /// Call it once for every checkout, when the kernel has it.
    pub fn programmed(&self, checkout: &Checkout, time: SystemTime) {
        for update in &checkout.updates {
            for (routes, sign) in [(&update.old, -1), (&update.new, 1)] {
                for port in routes.iter().flat_map(|routes| &routes.ports) {
                    lock(&self.family(port.family).totals).add(port, sign);
                }
            }
        }
        for (family, triggered) in &checkout.triggers {
            // The trigger time comes from another machine's clock.
            let took = time.duration_since(*triggered).unwrap_or_default();
            self.family(*family).programming.observe(took);
        }
    }

    /// Counts a request to the API server. It has no status if no reply came.
    pub fn api_request(&self, host: &str, method: &str, status: Option<u16>, took: Duration) {
        self.requests.observe(host, method, status, took);
    }

    /// `read` gives, at each scrape, each watched resource and the time since its last sign of life.
    /// Only the first call has an effect.
    pub fn watch_staleness(
        &self,
        read: impl Fn() -> Vec<(&'static str, Duration)> + Send + Sync + 'static,
    ) {
        let _ = self.staleness.set(Box::new(read));
    }

    pub fn page(&self) -> Page {
        let mut page = Page::default();
        self.write_histograms(&mut page);
        self.write_families(&mut page);
        self.write_node(&mut page);
        self.requests.write(&mut page);
        self.hns.get().iter().for_each(|hns| hns.write(&mut page));
        write_build(&mut page);
        page.process();
        page
    }

    fn write_histograms(&self, page: &mut Page) {
        let mut write = |name: &str, help, pick: fn(&FamilyMetrics) -> &Histogram| {
            page.begin(Kind::Histogram, &format!("kubeproxy_{name}_duration_seconds"), help);
            for family in Family::ALL {
                page.histogram(&[label(family)], pick(self.family(family)));
            }
        };
        write("sync_proxy_rules", "Time taken by a sync.", |of| &of.sync);
        write("sync_full_proxy_rules", "Time taken by a sync of everything.", |of| &of.full_sync);
        write("sync_partial_proxy_rules", "Time taken by a sync of changes.", |of| {
            &of.partial_sync
        });
        write("network_programming", "From a pod's change to its rules.", |of| &of.programming);
        write("conntrack_reconciler_sync", "Time taken by a UDP clean-up.", |of| &of.conntrack);
    }

    fn write_families(&self, page: &mut Page) {
        let mut write = |kind, name: &str, help, pick: fn(&FamilyMetrics) -> f64| {
            page.begin(kind, name, help);
            for family in Family::ALL {
                page.sample(&[label(family)], pick(self.family(family)));
            }
        };
        let name = format!("{SYNC}last_timestamp_seconds");
        write(Kind::Gauge, &name, "When the last sync ended.", |of| of.last_sync.get());
        let name = format!("{SYNC}last_queued_timestamp_seconds");
        write(Kind::Gauge, &name, "When a sync was last asked for.", |of| of.last_queued.get());
        let name = format!("{SYNC}nftables_sync_failures_total");
        write(Kind::Counter, &name, "Syncs that failed.", |of| of.sync_failures.get() as f64);
        let name = format!("{SYNC}nftables_cleanup_failures_total");
        write(Kind::Counter, &name, "Failures to remove stale rules.", |of| {
            of.cleanup_failures.get() as f64
        });
        let name = "kubeproxy_conntrack_reconciler_deleted_entries_total";
        write(Kind::Counter, name, "Stale UDP flows deleted.", |of| of.flows_deleted.get() as f64);
        write(Kind::Gauge, "kubelane_frontends", "Frontends programmed.", |of| {
            lock(&of.totals).frontends as f64
        });
        write(Kind::Gauge, "kubelane_backends", "Backends in use, summed over ports.", |of| {
            lock(&of.totals).backends as f64
        });

        let help = "How full the set of affinity clients is. At 1, new clients get no affinity.";
        page.begin(Kind::Gauge, "kubelane_affinity_fill_ratio", help);
        for family in Family::ALL {
            if let Some(fill) = *lock(&self.family(family).affinity_fill) {
                page.sample(&[label(family)], fill);
            }
        }

        let help = "Service ports with a Local policy whose endpoints are all on other nodes.";
        page.begin(Kind::Gauge, &format!("{SYNC}no_local_endpoints_total"), help);
        for family in Family::ALL {
            let counts = lock(&self.family(family).totals).no_local;
            for (policy, count) in ["internal", "external"].into_iter().zip(counts) {
                page.sample(&[label(family), ("traffic_policy", policy)], count);
            }
        }
    }

    fn write_node(&self, page: &mut Page) {
        for (object, total, pending) in [
            ("service", &self.service_changes, &self.service_changes_pending),
            ("endpoint", &self.endpoint_changes, &self.endpoint_changes_pending),
        ] {
            let name = format!("{SYNC}{object}_changes");
            page.begin(Kind::Counter, &format!("{name}_total"), "Changes seen.")
                .sample(&[], total.get())
                .begin(Kind::Gauge, &format!("{name}_pending"), "Changes not yet written.")
                .sample(&[], pending.get());
        }
        for (path, [good, bad]) in [("healthz", &self.healthz), ("livez", &self.livez)] {
            page.begin(Kind::Counter, &format!("kubeproxy_proxy_{path}_total"), "Probes answered.")
                .sample(&[("code", "200")], good.get())
                .sample(&[("code", "503")], bad.get());
        }
        page.begin(Kind::Counter, "kubelane_kernel_writes_total", "Batches the kernel accepted.")
            .sample(&[], self.kernel_writes.get())
            .begin(Kind::Counter, "kubelane_repairs_total", "Times drifted rules were put right.")
            .sample(&[], self.repairs.get());
        let help = "Times kube-proxy's rules came back after the takeover.";
        page.begin(Kind::Counter, "kubelane_kube_proxy_returns_total", help)
            .sample(&[], self.kube_proxy_returns.get());
        let help = "Time since the API server last gave a sign of life on a watch.";
        page.begin(Kind::Gauge, "kubelane_watch_staleness_seconds", help);
        for (resource, age) in self.staleness.get().map(|read| read()).unwrap_or_default() {
            page.sample(&[("resource", resource)], age.as_secs_f64());
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Scope {
    Full,
    Partial,
}

pub struct FamilyMetrics {
    /// Failures to remove stale rules, ours or kube-proxy's.
    pub cleanup_failures: Counter,
    sync_failures: Counter,
    flows_deleted: Counter,
    sync: Histogram,
    full_sync: Histogram,
    partial_sync: Histogram,
    programming: Histogram,
    conntrack: Histogram,
    last_sync: Gauge,
    last_queued: Gauge,
    totals: Mutex<Totals>,
    affinity_fill: Mutex<Option<f64>>,
}

impl FamilyMetrics {
    pub fn conntrack_cleaned(&self, took: Duration, flows_deleted: u64) {
        self.conntrack.observe(took);
        self.flows_deleted.add(flows_deleted);
    }

    /// None if it is unknown.
    pub fn set_affinity_fill(&self, fill: Option<f64>) {
        *lock(&self.affinity_fill) = fill;
    }
}

impl Default for FamilyMetrics {
    fn default() -> Self {
        let doubling = || Histogram::new((0..15).map(|power| 0.001 * f64::from(1 << power)));
        let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
        Self {
            cleanup_failures: Counter::default(),
            sync_failures: Counter::default(),
            flows_deleted: Counter::default(),
            sync: doubling(),
            full_sync: doubling(),
            partial_sync: doubling(),
            programming: Histogram::new([0.25, 0.5].into_iter().chain(seconds.map(f64::from))),
            conntrack: doubling(),
            last_sync: Gauge::default(),
            last_queued: Gauge::default(),
            totals: Mutex::default(),
            affinity_fill: Mutex::default(),
        }
    }
}

type Staleness = dyn Fn() -> Vec<(&'static str, Duration)> + Send + Sync;

#[derive(Default)]
struct Totals {
    frontends: i64,
    backends: i64,
    /// For the internal policy, and the external.
    no_local: [i64; 2],
}

impl Totals {
    fn add(&mut self, port: &PortRoutes, sign: i64) {
        let (cluster, local) = (&port.cluster.backends, &port.local.backends);
        let only_local = local.iter().filter(|one| cluster.binary_search(one).is_err()).count();
        self.frontends += sign * port.routes.len() as i64;
        self.backends += sign * (cluster.len() + only_local) as i64;
        if port.target(Policy::Local) == Target::Drop {
            for (count, internal) in self.no_local.iter_mut().zip([true, false]) {
                let applies = port.routes.iter().any(|route| {
                    let is_internal = route.kind == kubelane_model::Kind::ClusterIp;
                    route.policy == Policy::Local && is_internal == internal
                });
                *count += sign * i64::from(applies);
            }
        }
    }
}

fn write_build(page: &mut Page) {
    let version = concat!("v", env!("CARGO_PKG_VERSION"));
    let (major, minor) = crate::KUBE_PROXY_RELEASE;
    let release = format!("v{major}.{minor}.0+kubelane.{version}");
    page.begin(Kind::Gauge, "kubelane_build_info", "Always 1; the label is the version.")
        .sample(&[("version", version)], 1)
        .begin(Kind::Gauge, "kubernetes_build_info", "Always 1; the release that is followed.")
        .sample(&[("git_version", &release), ("major", major), ("minor", minor)], 1);
}

fn label(family: Family) -> (&'static str, &'static str) {
    ("ip_family", family.as_str())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

const SYNC: &str = "kubeproxy_sync_proxy_rules_";
