//! The metrics of API requests and of passes, under cloud-provider-openstack's names.

use std::time::Instant;

use kubelane_daemon::metrics::Registry;
use kubelane_rest::{ErrorKind, Result};
use prometheus::{DEFAULT_BUCKETS, HistogramVec, IntCounterVec};

/// Outlives sessions, so that a reload resets no counter.
pub struct Metrics {
    requests: OperationMetrics,
    pub passes: OperationMetrics,
    pub registry: Registry,
}

/// Values of the label `operation`.
pub const ENSURE: &str = "loadbalancer_ensure";
/// A pass that changed members and nothing else.
pub const UPDATE: &str = "loadbalancer_update";
pub const DELETE: &str = "loadbalancer_delete";

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::default();
        let (name, label) = (|ending| format!("openstack_api_{ending}"), &["request"]);
        let (timed, failed) =
            ("Time taken by OpenStack API calls.", "OpenStack API calls that failed.");
        let requests = OperationMetrics {
            durations: registry.histograms(
                &name("request_duration_seconds"),
                timed,
                label,
                DEFAULT_BUCKETS,
            ),
            total: registry.counters(&name("requests_total"), "OpenStack API calls.", label),
            errors: registry.counters(&name("request_errors_total"), failed, label),
        };
        let name = |ending| format!("cloudprovider_openstack_reconcile_{ending}");
        let label = &["operation"];
        let (timed, failed) =
            ("Time taken by a pass over a Service.", "Passes over a Service that failed.");
        let passes = OperationMetrics {
            durations: registry.histograms(&name("duration_seconds"), timed, label, &BUCKETS),
            total: registry.counters(&name("total"), "Passes over a Service.", label),
            errors: registry.counters(&name("errors_total"), failed, label),
        };
        // These series are there from the start, at zero.
        for operation in [ENSURE, UPDATE, DELETE] {
            passes.durations.with_label_values(&[operation]);
            passes.total.with_label_values(&[operation]);
            passes.errors.with_label_values(&[operation]);
        }
        Self { requests, passes, registry }
    }
}

impl Metrics {
    /// Counts a call once, with all its pages and retries. Finding nothing is no failure.
    pub async fn observe_request<T>(
        &self,
        resource: &str,
        verb: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let started = Instant::now();
        let outcome = call.await;
        let failure = outcome.as_ref().err().map(|error| error.kind());
        if failure != Some(ErrorKind::NotPermitted) {
            let absent = failure == Some(ErrorKind::NotFound) && matches!(verb, "get" | "delete");
            let failed = failure.is_some() && !absent;
            self.requests.observe(&format!("{resource}_{verb}"), started, failed);
        }
        outcome
    }
}

pub struct OperationMetrics {
    durations: HistogramVec,
    total: IntCounterVec,
    errors: IntCounterVec,
}

impl OperationMetrics {
    pub fn observe(&self, label: &str, started: Instant, failed: bool) {
        self.durations.with_label_values(&[label]).observe(started.elapsed().as_secs_f64());
        self.total.with_label_values(&[label]).inc();
        self.errors.with_label_values(&[label]).inc_by(failed.into());
    }
}

const BUCKETS: [f64; 21] = [
    0.01, 0.05, 0.1, 0.5, 1.0, 2.5, 5.0, 7.5, 10.0, 12.5, 15.0, 17.5, 20.0, 22.5, 25.0, 27.5, 30.0,
    50.0, 75.0, 100.0, 1000.0,
];
