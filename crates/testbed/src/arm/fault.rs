//! Trouble that a test arranges.

use std::time::Duration;

use super::{Call, Cloud, Refusal};

/// Acts on the requests that match. Where several faults match, the oldest acts.
pub struct Fault {
    method: &'static str,
    path: String,
    body: String,
    skip: usize,
    times: usize,
    pub(super) effect: Effect,
}

pub enum Effect {
    /// Answers so, and applies nothing.
    Refuse(Refusal),
    /// A 429 with this `Retry-After`.
    Throttle(u32),
    /// Applies the request, then closes the connection.
    LoseReply,
    /// Applies the request, then answers 504.
    TimeOut,
    /// The operation starts, and ends as Failed.
    FailOperation,
    /// The operation runs for this long, or until [`Cloud::hurry`].
    Slow(Duration),
    /// Gives no answer until [`Arm::heal`](super::Arm::heal) closes the connection.
    Hold { applied: bool },
    /// Another writer gets in just before the request.
    Race(Box<dyn FnMut(&mut Cloud) + Send>),
}

impl Effect {
    pub fn status(status: u16, code: &str) -> Self {
        Self::Refuse(Refusal::new(status, code, format!("The simulator was told to say {code}.")))
    }

    pub fn race(writer: impl FnMut(&mut Cloud) + Send + 'static) -> Self {
        Self::Race(Box::new(writer))
    }
}

impl Fault {
    /// Acts once, on a request whose path holds `path` in any case. `method` may be
    /// [`Self::WRITE`] or [`Self::ANY`].
    pub fn on(method: &'static str, path: &str, effect: Effect) -> Self {
        Self { method, path: path.to_lowercase(), body: String::new(), skip: 0, times: 1, effect }
    }

    /// Only where the body holds this text.
    pub fn holding(self, text: &str) -> Self {
        Self { body: text.into(), ..self }
    }

    /// Lets so many matching requests pass first.
    pub fn after(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    pub fn always(self) -> Self {
        self.times(usize::MAX)
    }

    /// Counts the request, and tells whether the fault acts on it.
    pub(super) fn strikes(&mut self, call: &Call) -> bool {
        let method = match self.method {
            Self::ANY => true,
            Self::WRITE => call.is_write(),
            method => method == call.method,
        };
        let body = || self.body.is_empty() || call.body.to_string().contains(&self.body);
        if self.times == 0 || !method || !call.path.to_lowercase().contains(&self.path) || !body() {
            return false;
        }
        let strikes = self.skip == 0;
        *(if strikes { &mut self.times } else { &mut self.skip }) -= 1;
        strikes
    }

    pub const ANY: &'static str = "any";
    /// PUT, DELETE or POST of a resource.
    pub const WRITE: &'static str = "write";
}
