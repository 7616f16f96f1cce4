//! Finds the Services to blame for a write that Azure refused.

use std::collections::{BTreeMap, BTreeSet};

use kubelane_rest::{Error, ErrorKind};

use super::attempts::is_race;
use crate::{arm::ResourceId, step::Step};

#[derive(Default)]
pub struct Inquiry {
    /// The Services left out for now, to see whether a resource can be written without them.
    /// They are a stack of ever smaller halves.
    deferred: BTreeMap<ResourceId, Vec<Vec<String>>>,
    /// The last refusal of a lone Service, and how many got it in a row.
    streak: BTreeMap<ResourceId, (String, usize)>,
}

impl Inquiry {
    pub fn is_open(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn is_deferred(&self, uid: &str) -> bool {
        self.deferred.values().flatten().flatten().any(|deferred| deferred == uid)
    }

    /// Lets the deferred Services back in, and tells whether there were any.
    pub fn resume(&mut self) -> bool {
        !std::mem::take(&mut self.deferred).is_empty()
    }

    pub fn landed(&mut self, id: &ResourceId) {
        self.streak.remove(id);
        // The half that was left out last has a culprit, so it is halved without being tried whole.
        let Some(stack) = self.deferred.get_mut(id) else { return };
        if let Some(mut guilty) = stack.pop().filter(|guilty| guilty.len() > 1) {
            stack.push(guilty.split_off(guilty.len() / 2));
        }
    }

    /// Returns the culprits, or none while it narrows them down. `suspects` are the UIDs of the
    /// write's causes, oldest first.
    pub fn refused(
        &mut self,
        step: &Step,
        mut suspects: Vec<String>,
        error: &Error,
    ) -> Vec<String> {
        let mut deferred = self.deferred.remove(&step.id).unwrap_or_default();
        if !may_be_one_services(error) {
            return [suspects, deferred.concat()].concat();
        }
        let text = words(error);
        let clues = |uid: &String| -> BTreeSet<_> {
            step.causes
                .get(uid)
                .into_iter()
                .flatten()
                .filter(|clue| mentions(&text, clue))
                .collect()
        };
        // Of two that clash, the younger gives way.
        if let Some(named) = suspects.iter().rev().map(clues).find(|found| !found.is_empty()) {
            return suspects.into_iter().filter(|uid| clues(uid) == named).collect();
        }
        if suspects.len() > 1 {
            // The oldest may all have one fault, so the last of a streak is sought among the young.
            if self.streak.get(&step.id).is_some_and(|(_, count)| count + 1 == LONGEST_STREAK) {
                suspects.reverse();
            }
            deferred.push(suspects.split_off(suspects.len() / 2));
            self.deferred.insert(step.id.clone(), deferred);
            return Vec::new();
        }
        // If Azure says the same to one Service after another, the fault is none of theirs.
        let streak = self.streak.entry(step.id.clone()).or_default();
        *streak = (text.clone(), if streak.0 == text { streak.1 + 1 } else { 1 });
        suspects.extend(deferred.into_iter().flatten().filter(|_| streak.1 >= LONGEST_STREAK));
        suspects
    }
}

pub fn may_be_one_services(error: &Error) -> bool {
    use ErrorKind::{Conflict, Failed, Forbidden, Invalid, NotFound, Quota};
    let of_whole = ["AuthorizationFailed", "ScopeLocked", "ResourceGroupNotFound"];
    matches!(error.kind(), Invalid | Quota | Failed | Forbidden | NotFound | Conflict)
        && !is_race(error)
        && !of_whole.iter().any(|code| error.has_code(code))
}

fn words(error: &Error) -> String {
    let details = error.details().iter().map(|detail| detail.message.as_str());
    [error.message()].into_iter().chain(details).collect::<Vec<_>>().join(" ").to_lowercase()
}

/// As a whole word: `10.0.0.4` is not in `10.0.0.41`.
fn mentions(text: &str, clue: &str) -> bool {
    text.match_indices(clue).any(|(start, _)| {
        let (before, after) = (&text[..start], &text[start + clue.len()..]);
        !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric)
    })
}

const LONGEST_STREAK: usize = 3;
