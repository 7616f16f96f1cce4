//! Rate limits: those in the settings, and those that ARM has shown us with a 429.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use kubelane_rest::{Bucket, Error, Rate, Response, Result, lock};

use crate::settings::Limits;

#[derive(Default)]
pub struct Throttles {
    configured: Buckets,
    /// A lane gets one at its first 429. Until then ARM may well allow more than it documents.
    learned: Buckets,
}

/// Requests that draw on one bucket.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub subscription: String,
    pub class: Class,
    pub kind: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Read,
    /// A read that follows a write. The settings do not limit it.
    Poll,
    Write,
    Delete,
}

impl Throttles {
    /// Tells whether the request had to wait.
    pub async fn obey_settings(&self, lane: &Lane, limits: &Limits) -> Result<bool> {
        let write = lane.class != Class::Read;
        let Some(rate) = limits.rate(lane.kind, write).filter(|_| lane.class != Class::Poll) else {
            return Ok(false);
        };
        let class = if write { Class::Write } else { Class::Read };
        self.configured.get_or_add(Lane { class, ..lane.clone() }, rate).take().await
    }

    pub async fn obey_arm(&self, lane: &Lane) -> Result<()> {
        for lane in [lane.clone(), lane.whole()] {
            let bucket = lock(&self.learned.0).get(&lane).cloned();
            if let Some(bucket) = bucket {
                bucket.take().await?;
            }
        }
        Ok(())
    }

    /// Pauses the subscription's reads, writes or deletes if those ran out, else just this type's.
    pub fn pause(&self, lane: Lane, response: &Response, error: &Error) {
        let (name, rate) = match lane.class {
            Class::Read | Class::Poll => ("reads", Rate { per_second: 25.0, burst: 250 }),
            Class::Write => ("writes", Rate { per_second: 10.0, burst: 200 }),
            Class::Delete => ("deletes", Rate { per_second: 10.0, burst: 200 }),
        };
        let spent = |scope| {
            response.header(&format!("x-ms-ratelimit-remaining-{scope}-{name}")) == Some("0")
        };
        let whole = spent("subscription")
            || spent("subscription-global")
            || error.code().ends_with("RequestsThrottled");
        let lane = if whole { lane.whole() } else { lane };
        self.learned.get_or_add(lane, rate).pause(error.retry_after().unwrap_or(Duration::ZERO));
    }
}

impl Lane {
    fn whole(&self) -> Self {
        let class = if self.class == Class::Poll { Class::Read } else { self.class };
        Self { subscription: self.subscription.clone(), class, kind: "*" }
    }
}

#[derive(Default)]
struct Buckets(Mutex<BTreeMap<Lane, Arc<Bucket>>>);

impl Buckets {
    fn get_or_add(&self, lane: Lane, rate: Rate) -> Arc<Bucket> {
        lock(&self.0).entry(lane).or_insert_with(|| Bucket::new(rate).into()).clone()
    }
}
