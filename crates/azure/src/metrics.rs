//! Upstream's `cloudprovider_azure_op_*` metrics.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use kubelane_daemon::metrics::{Histogram, Kind, Page};
use kubelane_rest::lock;

use crate::settings::Settings;

#[derive(Default)]
pub struct Operations(Mutex<BTreeMap<[String; 4], Series>>);

struct Series {
    durations: Histogram,
    failures: u64,
}

impl Operations {
    /// `source` is the Service's name, or empty.
    pub fn observe(
        &self,
        settings: &Settings,
        request: &str,
        source: &str,
        took: Duration,
        failed: bool,
    ) {
        let (group, subscription) =
            (settings.resource_group.to_lowercase(), &settings.network_subscription_id);
        let mut labels =
            [format!("services_{request}"), group, subscription.clone(), source.into()];
        let mut all = lock(&self.0);
        if all.len() >= MOST_SERIES && !all.contains_key(&labels) {
            labels[3] = "other".into();
        }
        let new = || Series { durations: Histogram::new(BOUNDS), failures: 0 };
        let series = all.entry(labels).or_insert_with(new);
        series.durations.observe(took);
        series.failures += u64::from(failed);
    }

    pub fn write(&self, page: &mut Page) {
        let all = lock(&self.0);
        let help = "Latency of an Azure service operation.";
        page.begin(Kind::Histogram, "cloudprovider_azure_op_duration_seconds", help);
        for (values, series) in all.iter() {
            page.histogram(&labels(values), &series.durations);
        }
        let help = "Number of failed Azure service operations.";
        page.begin(Kind::Counter, "cloudprovider_azure_op_failure_count", help);
        for (values, series) in all.iter() {
            page.sample(&labels(values), series.failures);
        }
    }
}

fn labels(values: &[String; 4]) -> Vec<(&str, &str)> {
    let names = ["request", "resource_group", "subscription_id", "source"];
    names.into_iter().zip(values.iter().map(String::as_str)).collect()
}

const BOUNDS: [f64; 17] =
    [0.1, 0.2, 0.5, 1., 5., 10., 15., 20., 30., 40., 50., 60., 100., 200., 300., 600., 1200.];
/// Services come and go, and each would leave its series behind.
const MOST_SERIES: usize = 2000;
