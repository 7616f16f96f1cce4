//! Gathers the fields of one resource that differ, as a request and as words.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Added, Plan, reason};
use crate::{
    resources::State,
    session::Resource,
    step::{Body, Ref, Write},
};

#[derive(Default)]
pub struct Edits {
    fields: Map<String, Value>,
    links: Vec<(&'static str, Ref)>,
    words: Vec<String>,
    failed: bool,
}

impl Edits {
    /// Turns a disabled resource on again, and has Octavia try a failed one again.
    pub fn reviving(state: State, admin_state_up: Option<bool>) -> Self {
        let mut edits = Self { failed: state == State::Error, ..Self::default() };
        edits.compare("admin_state_up", admin_state_up.unwrap_or(true), true);
        if edits.failed {
            edits.fields.insert("admin_state_up".into(), true.into());
            edits.words.push("in ERROR".into());
        }
        edits
    }

    pub fn compare(&mut self, field: &str, old: impl Serialize, new: impl Serialize) {
        let (old, new) = (json!(old), json!(new));
        if old != new {
            self.words.push(format!("{field} {old} -> {new}"));
            self.fields.insert(field.into(), new);
        }
    }

    pub fn link(&mut self, field: &'static str, target: &Ref, words: &str) {
        self.links.push((field, target.clone()));
        self.words.push(words.into());
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Adds the update to the plan, unless nothing differs.
    pub fn write<'p>(
        self,
        plan: &'p mut Plan,
        (kind, name): (&'static str, String),
        resource: Resource<'static>,
        id: &str,
    ) -> Option<Added<'p>> {
        if self.is_empty() {
            return None;
        }
        if self.failed {
            plan.warn(reason::REPAIR, format!("{kind} {name} is in ERROR; writing it again"));
        }
        let body = Body { fields: self.fields.into(), links: self.links };
        let write = Write::Update { resource, id: Ref::Known(id.into()), body, revision: None };
        Some(plan.push(kind, name, write).detail(self.words.join(", ")))
    }
}
