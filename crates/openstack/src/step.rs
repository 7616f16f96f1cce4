//! One request that changes the cloud, with what it needs and what it waits for.

use kubelane_controller::Change;
use serde_json::Value;

use crate::{resources::Port, session::Resource};

#[derive(Debug)]
pub struct Step {
    pub change: Change,
    pub write: Write,
    /// The pool that is to take over, and so must not have failed.
    pub needs: Option<Ref>,
    /// The balancer that is PENDING after the write.
    pub awaits: Option<Ref>,
    /// Nobody asked for it, so a refusal earns a Warning with this reason, and the plan goes on.
    pub optional: Option<&'static str>,
}

#[derive(Debug)]
pub enum Write {
    Create(Resource<'static>, Body),
    Update {
        resource: Resource<'static>,
        id: Ref,
        body: Body,
        revision: Option<u64>,
    },
    Delete(Resource<'static>, Ref),
    DeleteBalancer {
        id: String,
        cascade: bool,
    },
    SetMembers {
        pool: Ref,
        members: Vec<Value>,
    },
    AddMember {
        pool: Ref,
        member: Value,
    },
    UpdateMember {
        pool: String,
        id: String,
        body: Value,
    },
    RemoveMember {
        pool: String,
        id: String,
    },
    /// Creates a floating IP in the first of the subnets that has room, or in any if none is given.
    Allocate {
        body: Body,
        subnets: Vec<String>,
    },
    /// Deletes the rules that Neutron put into the security group made by this step.
    EmptyGroup(usize),
    /// Adds or removes one security group, and leaves the port's others as they then are.
    SetGroup {
        port: Port,
        group: Ref,
        present: bool,
    },
    Untag {
        port: String,
        tag: String,
    },
}

/// An id or an address, which an earlier step may have yet to create.
#[derive(Clone, Debug, PartialEq)]
pub enum Ref {
    Known(String),
    /// A JSON pointer into that step's answer.
    Made(usize, &'static str),
}

impl Ref {
    pub fn id_of(step: usize) -> Self {
        Self::Made(step, "/id")
    }
}

impl From<&String> for Ref {
    fn from(id: &String) -> Self {
        Self::Known(id.clone())
    }
}

/// A JSON object, and the fields to add to it once their values are known.
#[derive(Debug)]
pub struct Body {
    pub fields: Value,
    pub links: Vec<(&'static str, Ref)>,
}

impl Body {
    pub fn new(fields: Value) -> Self {
        Self { fields, links: Vec::new() }
    }

    pub fn link(mut self, field: &'static str, target: &Ref) -> Self {
        self.links.push((field, target.clone()));
        self
    }
}
