//! What saves calls between passes. A restart loses nothing but the saving.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::{Duration, Instant},
};

use kubelane_rest::lock;
use serde_json::Value;

#[derive(Default)]
pub struct Memory {
    services: Mutex<HashMap<String, Recollection>>,
    turns: Mutex<HashMap<String, Weak<Turn>>>,
}

type Turn = tokio::sync::Mutex<()>;

#[derive(Clone, Debug, Default)]
pub struct Recollection {
    /// With security groups unmanaged: none is left from when they were.
    pub groupless: bool,
    pub refused: Option<Refused>,
    pub unattachable: Option<Unattachable>,
}

/// A floating IP that Neutron would not attach. Each try takes the published one off for a moment.
#[derive(Clone, Debug)]
pub struct Unattachable {
    pub id: String,
    pub revision: Option<u64>,
    pub why: String,
}

/// A balancer that Octavia would not create. The next try goes piece by piece.
#[derive(Clone, Debug)]
pub struct Refused {
    /// What was asked and why it failed, unless asking again may help.
    pub request: Option<(Value, String)>,
    pub at: Instant,
}

impl Memory {
    pub fn recall(&self, uid: &str) -> Recollection {
        let mut recollection = self.services().get(uid).cloned().unwrap_or_default();
        if let Some(refused) = &mut recollection.refused {
            refused.request.take_if(|_| refused.at.elapsed() > REFUSAL_LASTS);
        }
        recollection
    }

    /// Every Service's group goes on the same node ports, so the edits of one port take turns.
    pub fn turn_at(&self, port: &str) -> Arc<Turn> {
        let mut turns = lock(&self.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(port).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(port.to_owned(), Arc::downgrade(&turn));
        turn
    }

    pub fn note(&self, uid: &str, edit: impl FnOnce(&mut Recollection)) {
        edit(self.services().entry(uid.to_owned()).or_default());
    }

    pub fn forget(&self, uid: &str) {
        self.services().remove(uid);
    }

    fn services(&self) -> MutexGuard<'_, HashMap<String, Recollection>> {
        lock(&self.services)
    }
}

/// The cause may lie in the cloud, such as a disabled flavor, and be mended there.
const REFUSAL_LASTS: Duration = Duration::from_secs(3600);
