//! The heartbeat, as the proxy's threads share it.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    thread::sleep,
};

use kubelane_model::Family;
use kubelane_nftables::{Error, Heartbeat};

use crate::run::report::Trouble;

pub struct Pulse(Mutex<State>);

impl Pulse {
    pub fn open() -> Result<Self, Error> {
        let heartbeat = Some(Heartbeat::open()?);
        Ok(Self(Mutex::new(State { heartbeat, started: false, trouble: Trouble::default() })))
    }

    pub fn run(&self, families: &[Family]) -> ! {
        loop {
            sleep(Heartbeat::PERIOD);
            self.beat(families);
        }
    }

    /// Returns whether those tables are in force. They must be up to date.
    pub fn beat(&self, families: &[Family]) -> bool {
        let State { heartbeat: Some(heartbeat), started, trouble } = &mut *self.lock() else {
            return false;
        };
        *started = true;
        let outcome = families.iter().try_for_each(|&family| heartbeat.beat(family));
        trouble.check("our tables may have stepped aside for kube-proxy", outcome).is_some()
    }

    /// No beat follows. A proxy that never held the node leaves the holder's flag alone.
    pub fn stop(&self) {
        let mut state = self.lock();
        if let Some(heartbeat) = state.heartbeat.take().filter(|_| state.started) {
            heartbeat.stop();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct State {
    heartbeat: Option<Heartbeat>,
    started: bool,
    trouble: Trouble,
}
