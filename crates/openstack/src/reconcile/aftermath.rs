//! After a step has failed that it would be harmful simply to repeat.

use std::time::{Duration, Instant};

use kubelane_controller::{Intent, Outcome, Reporter};
use kubelane_rest::ErrorKind;

use crate::{
    failure::Failure,
    memory::{Memory, Unattachable},
    resources::FloatingIp,
    scope::Scope,
};

/// Notes how the create of a balancer ended.
///
/// One that got no answer may still be waiting for Octavia's lock on the project, and bring forth
/// its balancer after the next pass has looked for it.
pub fn of_create(memory: &Memory, scope: &Scope<'_>, done: &Result<(), Failure>) {
    memory.note(&scope.service.uid, |recollection| {
        recollection.created_again |= recollection.lost_create.is_some();
        if done.as_ref().is_err_and(Failure::is_unanswered) {
            recollection.lost_create = Some(Instant::now());
        }
    });
}

/// Has a Service that is done looked at again while such a balancer may yet appear. Returns the
/// answer that then takes the place of `Removed`.
pub fn await_latecomer(memory: &Memory, scope: &Scope<'_>, reporter: &Reporter) -> Option<Outcome> {
    let (uid, recollection) = (&scope.service.uid, memory.recall(&scope.service.uid));
    let removed = scope.service.intent == Intent::Remove;
    let recent = recollection.lost_create.is_some_and(|at| at.elapsed() < LATEST_ARRIVAL);
    // A Service that serves without a second create has found the balancer of the first.
    if !recent || !(removed || recollection.created_again) {
        memory.note(uid, |noted| (noted.lost_create, noted.created_again) = (None, false));
        return None;
    }
    if removed {
        let on = "a load balancer whose create got no answer".into();
        return Some(Outcome::Waiting { on, after: NEXT_LOOK });
    }
    reporter.revisit(scope.service, NEXT_LOOK);
    None
}

/// Notes that `floating` cannot take the place of the published address, and tells whether that
/// is certain.
pub fn of_swap(
    memory: &Memory,
    scope: &Scope<'_>,
    floating: &FloatingIp,
    failure: &Failure,
) -> bool {
    use ErrorKind::{Conflict, Forbidden, Invalid, NotFound, PreconditionFailed};

    let certain = [Conflict, Forbidden, Invalid, NotFound, PreconditionFailed];
    if !matches!(failure, Failure::Cloud { error, .. } if certain.contains(&error.kind())) {
        return false;
    }
    let (id, revision) = (floating.id.clone(), floating.revision_number);
    let note = Unattachable { id, revision, why: failure.to_string() };
    memory.note(&scope.service.uid, |recollection| recollection.unattachable = Some(note));
    true
}

/// Octavia gives up on the project's lock after 60 s.
const LATEST_ARRIVAL: Duration = Duration::from_secs(75);
const NEXT_LOOK: Duration = Duration::from_secs(15);
