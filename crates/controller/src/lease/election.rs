//! Chooses the one replica that writes.

use std::time::{Duration, Instant};

use kubelane_source::Client;
use tokio::time::{sleep, sleep_until};
use tracing::{info, warn};

use super::{Candidate, Denial, Lease, Tenure, Term};
use crate::{Election, health::Health};

pub struct Elector {
    /// All must be held. Every replica takes them in this order, so none waits in a circle.
    leases: Vec<Lease>,
    settings: Election,
    tenure: Tenure,
}

impl Elector {
    pub fn new(client: &Client, settings: &Election, host: &str, tenure: Tenure) -> Self {
        let id = fastrand::u128(..);
        let part = |shift: u32, digits: usize| format!("{:032x}", id << shift)[..digits].to_owned();
        let uuid = [part(0, 8), part(32, 4), part(48, 4), part(64, 4), part(80, 12)].join("-");
        // Two classes can come to one Lease name, and then tell each other apart by this.
        let class = settings.class.as_ref().map(|class| format!("{CLASS_MARK}{class}"));
        let identity = format!("{host}_{uuid}{}", class.unwrap_or_default());
        let leases = [&settings.name].into_iter().chain(&settings.class_name).map(|name| {
            let candidate = Candidate::new(identity.clone(), settings.lease_duration);
            Lease::new(client, &settings.namespace, name, candidate)
        });
        Self { leases: leases.collect(), settings: settings.clone(), tenure }
    }

    /// Returns once this replica leads, with the end of its term.
    pub async fn win(&mut self, health: &Health) -> Instant {
        loop {
            match self.try_hold(self.settings.renew_deadline / 2).await {
                Ok(since) => {
                    health.clear(TOPIC);
                    for lease in &self.leases {
                        info!("leading as {}, under {lease}", lease.candidate.identity);
                    }
                    return self.extend(since);
                }
                Err((lease, Denial::Held(holder))) if self.is_namesake(&lease, &holder) => {
                    let cure = "give one of the two a --leader-elect-resource-name";
                    health.fail(
                        TOPIC,
                        &format!("{lease} is held for another class, by {holder}; {cure}"),
                    );
                }
                Err((lease, denial @ (Denial::Held(_) | Denial::Outrun))) => {
                    let text = format!("standing by for {lease}: {denial}");
                    if health.note(TOPIC, &text) {
                        info!("{text}");
                    }
                    health.clear(Health::START);
                }
                Err((lease, denial)) => {
                    health.fail(TOPIC, &format!("cannot take {lease}: {denial}"))
                }
            }
            sleep(self.settings.retry_period.mul_f64(1.0 + fastrand::f64() * 1.2)).await;
        }
    }

    /// Renews the lease, and returns only to say why it is lost.
    pub async fn keep(&mut self, mut end: Instant) -> String {
        let mut last = (self.leases[0].to_string(), "this process stood still".to_owned());
        loop {
            sleep_until(end.min(Instant::now() + self.settings.retry_period).into()).await;
            let left = end.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return format!("{} was not renewed in time: {}", last.0, last.1);
            }
            // A dead connection must leave time for a second try.
            match self.try_hold(left.min(self.settings.renew_deadline / 2)).await {
                Ok(since) => end = self.extend(since),
                Err((lease, denial @ Denial::Held(_))) => {
                    return format!("{lease} is lost: {denial}");
                }
                Err((lease, denial)) => {
                    warn!("cannot renew {lease}: {denial}");
                    last = (lease, denial.to_string());
                }
            }
        }
    }

    pub async fn resign(&mut self) {
        for lease in &mut self.leases {
            lease.release(None).await;
        }
    }

    /// Gives the time from which the term counts, or names the first Lease that is not ours.
    async fn try_hold(&mut self, limit: Duration) -> Result<Instant, (String, Denial)> {
        let started = Instant::now();
        for lease in &mut self.leases {
            let held = lease.try_hold(limit.saturating_sub(started.elapsed())).await;
            held.map_err(|denial| (lease.to_string(), denial))?;
        }
        Ok(started)
    }

    /// Whether the Lease of our class is held by a controller of another, such as `a.io/x-y` beside
    /// `a.io/x.y`. Standing by for it would leave our Services unserved for good.
    fn is_namesake(&self, lease: &str, holder: &str) -> bool {
        let theirs = holder.split_once(CLASS_MARK).map(|(_, class)| class);
        self.leases.last().is_some_and(|of_class| of_class.to_string() == lease)
            && theirs.zip(self.settings.class.as_deref()).is_some_and(|(a, b)| a != b)
    }

    fn extend(&self, since: Instant) -> Instant {
        let end = since + self.settings.renew_deadline;
        self.tenure.set(Term::Until(end));
        end
    }
}

const CLASS_MARK: &str = "_for_";
const TOPIC: &str = "lease";
