//! How long to wait before trying again.

use std::time::{Duration, Instant};

use super::Timing;

/// Waits between the few tries of one request. They double, and each is shortened at random so that
/// nodes do not come back in step.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// The next wait: at most `cap`, unless the server has `asked` for more.
    pub fn next(&mut self, cap: Duration, asked: Option<Duration>) -> Duration {
        let full = FIRST.saturating_mul(2u32.saturating_pow(self.failures)).min(cap);
        self.failures = self.failures.saturating_add(1);
        full.mul_f64(0.5 + fastrand::f64() / 2.0) + asked.unwrap_or_default().min(MAX_ASKED)
    }
}

/// Waits between failed lists and watches, as in client-go's reflector. They double, and each is
/// lengthened at random by up to itself. One success does not start them over: a server that has
/// just come back may fall again under the lists of every node.
#[derive(Default)]
pub struct WatchBackoff {
    failures: u32,
    last_failure: Option<Instant>,
}

impl WatchBackoff {
    /// The next wait, plus what the server has `asked` for.
    pub fn next(&mut self, timing: &Timing, asked: Option<Duration>, now: Instant) -> Duration {
        if self.last_failure.replace(now).is_some_and(|last| now - last > timing.backoff_reset) {
            self.failures = 0;
        }
        let doubled = timing.first_backoff.saturating_mul(2u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        let wait = doubled.min(timing.backoff_cap).mul_f64(1.0 + fastrand::f64());
        wait + asked.unwrap_or_default().min(MAX_ASKED)
    }
}

const FIRST: Duration = Duration::from_millis(100);
const MAX_ASKED: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use super::*;

    const CAP: Duration = Duration::from_secs(5);

    #[test]
    fn waits_double_up_to_the_cap() {
        let mut backoff = Backoff::default();
        for millis in [100, 200, 400, 800, 1600, 3200].into_iter().chain([5000; 100]) {
            let full = Duration::from_millis(millis);
            assert!((full / 2..=full).contains(&backoff.next(CAP, None)));
        }
    }

    #[test]
    fn a_watch_waits_as_in_client_go_and_starts_over_after_two_calm_minutes() {
        let (mut backoff, mut now) = (WatchBackoff::default(), Instant::now());
        let rising = [800, 1600, 3200, 6400, 12_800, 25_600].into_iter().chain([30_000; 100]);
        for (calm, millis) in rising.map(|millis| (119, millis)).chain([(121, 800), (1, 1600)]) {
            now += Duration::from_secs(calm);
            let least = Duration::from_millis(millis);
            assert!((least..=least * 2).contains(&backoff.next(&Timing::default(), None, now)));
        }
    }

    #[test]
    fn the_server_may_ask_for_a_longer_wait_within_reason() {
        assert!(Backoff::default().next(CAP, Some(CAP * 2)) > CAP * 2);
        assert!(Backoff::default().next(CAP, Some(Duration::MAX)) <= MAX_ASKED + FIRST);
    }
}
