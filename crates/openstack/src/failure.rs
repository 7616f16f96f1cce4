//! Why a pass over a Service stops short.

use std::time::Duration;

use kubelane_controller::{Outcome, Retry};
use kubelane_rest::{Error, ErrorKind};

use crate::wanted::annotations::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// No safe plan exists until someone changes the Service, the config or the cloud.
    #[error("{0}")]
    Refused(String),
    #[error("no load balancer is created, since it would be open to all: {0}")]
    Exposed(String),
    #[error("cannot {attempt}: {error}")]
    Cloud { attempt: String, error: Error },
    #[error("load balancer {0} is busy")]
    Busy(String),
}

impl Failure {
    /// Whether the cloud failed us, and not just this Service.
    pub fn is_outage(&self) -> bool {
        let own = [ErrorKind::Invalid, ErrorKind::Forbidden, ErrorKind::NotFound];
        matches!(self, Self::Cloud { error, .. } if !own.contains(&error.kind()))
    }

    /// Whether the cloud has turned the request down, and would do so again.
    pub fn is_refusal(&self) -> bool {
        let kinds = [ErrorKind::Invalid, ErrorKind::Forbidden, ErrorKind::Quota];
        // 501 is how Octavia says that the provider lacks a feature.
        matches!(self, Self::Cloud { error, .. }
            if kinds.contains(&error.kind()) || error.status() == Some(501))
    }

    /// Whether the request may still be under way, since the service itself gave no answer.
    pub fn is_unanswered(&self) -> bool {
        matches!(self, Self::Cloud { error, .. } if error.kind() == ErrorKind::OutcomeUnknown
            && matches!(error.status(), None | Some(502 | 504)))
    }

    /// Whether no other write can succeed now either.
    pub fn stops_all_writes(&self) -> bool {
        match self {
            Self::Busy(_) => true,
            Self::Cloud { error, .. } => {
                [ErrorKind::NotPermitted, ErrorKind::Throttled].contains(&error.kind())
            }
            _ => false,
        }
    }

    pub fn outcome(&self) -> Outcome {
        let retry = match self {
            Self::Busy(id) => {
                let on = format!("load balancer {id} to leave PENDING");
                return Outcome::Waiting { on, after: Duration::from_secs(3) };
            }
            Self::Invalid(_) => Retry::WhenTriggered,
            Self::Refused(_) | Self::Exposed(_) => Retry::Backoff,
            Self::Cloud { error, .. } => error.retry_after().map_or(Retry::Backoff, Retry::After),
        };
        Outcome::Failed { message: self.to_string(), retry }
    }
}

pub trait Attempt<T> {
    /// Says what was tried, as in "read the listeners".
    fn attempt(self, attempt: impl Into<String>) -> Result<T, Failure>;
}

impl<T> Attempt<T> for Result<T, Error> {
    fn attempt(self, attempt: impl Into<String>) -> Result<T, Failure> {
        self.map_err(|error| Failure::Cloud { attempt: attempt.into(), error })
    }
}

/// Returns early with a [`Failure::Refused`].
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::failure::Failure::Refused(format!($($message)*))) };
}
pub(crate) use refuse;
