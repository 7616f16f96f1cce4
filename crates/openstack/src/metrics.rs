//! Upstream's `cloudprovider_openstack_reconcile_*` metrics.

use std::time::Duration;

use kubelane_daemon::metrics::{Counter, Histogram, Kind, Page};

pub struct Operations([Series; 3]);

#[derive(Clone, Copy)]
pub enum Operation {
    Ensure,
    /// A pass that changed members and nothing else.
    Update,
    Delete,
}

struct Series {
    labels: [(&'static str, &'static str); 1],
    duration: Histogram,
    total: Counter,
    errors: Counter,
}

impl Default for Operations {
    fn default() -> Self {
        Self(["loadbalancer_ensure", "loadbalancer_update", "loadbalancer_delete"].map(|name| {
            Series {
                labels: [("operation", name)],
                duration: Histogram::new(BOUNDS),
                total: Counter::default(),
                errors: Counter::default(),
            }
        }))
    }
}

impl Operations {
    pub fn observe(&self, operation: Operation, duration: Duration, failed: bool) {
        let series = &self.0[operation as usize];
        series.duration.observe(duration);
        series.total.inc();
        series.errors.add(failed.into());
    }

    pub fn write(&self, page: &mut Page) {
        let name = |suffix| format!("cloudprovider_openstack_reconcile_{suffix}");
        page.begin(
            Kind::Histogram,
            &name("duration_seconds"),
            "Time taken by a pass over a Service.",
        );
        for series in &self.0 {
            page.histogram(&series.labels, &series.duration);
        }
        page.begin(Kind::Counter, &name("total"), "Passes over a Service.");
        for series in &self.0 {
            page.sample(&series.labels, series.total.get());
        }
        page.begin(Kind::Counter, &name("errors_total"), "Passes over a Service that failed.");
        for series in &self.0 {
            page.sample(&series.labels, series.errors.get());
        }
    }
}

const BOUNDS: [f64; 21] = [
    0.01, 0.05, 0.1, 0.5, 1.0, 2.5, 5.0, 7.5, 10.0, 12.5, 15.0, 17.5, 20.0, 22.5, 25.0, 27.5, 30.0,
    50.0, 75.0, 100.0, 1000.0,
];
