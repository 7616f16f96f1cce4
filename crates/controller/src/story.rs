//! Decides which Events tell a Service's owner of our work. A pass that changes nothing has none.

use std::{collections::HashSet, time::Instant};

use crate::{Change, Intent, queue::Trigger};

/// What has been told of one Service. It lasts over passes that end in waiting.
#[derive(Default)]
pub struct Story {
    /// The work whose beginning has been told.
    announced: Option<Intent>,
    has_failed: bool,
    has_new_members: bool,
    warned: HashSet<Notice>,
    /// Since when every pass has ended in waiting for the cloud.
    waiting_since: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Notice {
    pub tone: Tone,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tone {
    Normal,
    /// Something has just failed. Repeats are counted.
    Failure,
    /// Something is so, and goes on being so. Repeats are dropped.
    Standing,
}

impl Story {
    pub fn begin(&mut self, intent: Intent, trigger: Trigger) -> Option<Notice> {
        if intent != Intent::Ensure || trigger != Trigger::Change {
            return None;
        }
        // Their Events may have expired, and now someone is looking.
        self.announce(intent).inspect(|_| self.warned.clear())
    }

    pub fn change(&mut self, intent: Intent, trigger: Trigger, change: &Change) -> Option<Notice> {
        self.waiting_since = None;
        if intent == Intent::Ensure && (trigger == Trigger::Nodes || change.kind == Change::MEMBERS)
        {
            self.has_new_members = true;
            return None;
        }
        self.announce(intent)
    }

    /// Takes the start of a pass that ended in waiting, or None for any other end. Gives the start
    /// of the first such pass in a row.
    pub fn note_waiting(&mut self, began: Option<Instant>) -> Option<Instant> {
        self.waiting_since = began.map(|began| self.waiting_since.unwrap_or(began));
        self.waiting_since
    }

    pub fn warn(&mut self, reason: &'static str, message: String) -> Option<Notice> {
        if self.warned.len() >= MAX_WARNINGS {
            self.warned.clear();
        }
        let notice = Notice { tone: Tone::Standing, reason, message };
        self.warned.insert(notice.clone()).then_some(notice)
    }

    pub fn ready(&mut self, wrote_status: bool) -> Vec<Notice> {
        let late =
            if wrote_status || self.has_failed { self.announce(Intent::Ensure) } else { None };
        let end = match self.announced {
            Some(Intent::Ensure) => Some(normal("EnsuredLoadBalancer", "Ensured load balancer")),
            _ => self.has_new_members.then(Notice::updated),
        };
        (self.announced, self.has_failed, self.has_new_members) = (None, false, false);
        late.into_iter().chain(end).collect()
    }

    pub fn failed(&mut self, trigger: Trigger, has_vanished: bool, cause: &str) -> Notice {
        let is_refresh = trigger == Trigger::Nodes && self.announced.is_none();
        (self.announced, self.has_failed, self.has_new_members) = (None, true, false);
        let (reason, work) = match (has_vanished, is_refresh) {
            (true, _) => ("DeleteLoadBalancerFailed", "deleting"),
            (false, true) => ("UpdateLoadBalancerFailed", "updating the members of"),
            (false, false) => ("SyncLoadBalancerFailed", "syncing"),
        };
        let message = format!("Error {work} load balancer: {cause}");
        Notice { tone: Tone::Failure, reason, message }
    }

    fn announce(&mut self, intent: Intent) -> Option<Notice> {
        (self.announced.replace(intent) != Some(intent)).then(|| match intent {
            Intent::Remove => normal("DeletingLoadBalancer", "Deleting load balancer"),
            _ => normal("EnsuringLoadBalancer", "Ensuring load balancer"),
        })
    }
}

impl Notice {
    pub fn updated() -> Self {
        normal("UpdatedLoadBalancer", "Updated load balancer with new hosts")
    }

    pub fn deleted() -> Self {
        normal("DeletedLoadBalancer", "Deleted load balancer")
    }
}

fn normal(reason: &'static str, message: &str) -> Notice {
    Notice { tone: Tone::Normal, reason, message: message.into() }
}

const MAX_WARNINGS: usize = 256;
