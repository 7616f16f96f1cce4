//! Plans and paths, in words that any cloud can use.

use std::fmt;

use kubelane_model::{Action, Harm, Name};

/// One change to the cloud. A dry run lists the same values that a real run announces.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Change {
    /// None for what all Services share.
    pub service: Option<Name>,
    pub action: Action,
    /// Such as `listener`. Changes of the kind [`Change::MEMBERS`] are a member refresh.
    pub kind: &'static str,
    /// Known before the resource exists: a name, not an id that the cloud will choose.
    pub name: String,
    /// What differs, such as `timeout 5 -> 10`. May be empty.
    pub detail: String,
    pub harm: Option<Harm>,
}

impl Change {
    pub const MEMBERS: &'static str = "members";
}

/// Such as `default/web: update listener http: timeout 5 -> 10 (cuts traffic)`.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(service) = &self.service {
            write!(f, "{service}: ")?;
        }
        write!(f, "{} {} {}", self.action.label(), self.kind, self.name)?;
        if !self.detail.is_empty() {
            write!(f, ": {}", self.detail)?;
        }
        f.write_str(match self.harm {
            Some(Harm::CutsTraffic) => " (cuts traffic)",
            Some(Harm::ChangesAddress) => " (changes the address)",
            None => "",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preview {
    pub changes: Vec<Change>,
    /// What a real run would put in a Warning Event, and go on.
    pub warnings: Vec<(Name, String)>,
    /// Why a Service has no plan.
    pub refusals: Vec<(Name, String)>,
    pub orphans: Vec<Orphan>,
}

impl Preview {
    /// Whether every Service has a plan, and all the plans are empty.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.refusals.is_empty()
    }
}

/// A resource that carries this cluster's marks and belongs to no Service.
#[derive(Clone, Debug, PartialEq)]
pub struct Orphan {
    pub kind: &'static str,
    pub name: String,
    /// The mark, and whom it names.
    pub detail: String,
}

/// One stage of the way from an address to the nodes: address, listener or rule, probe, member.
#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
    pub kind: &'static str,
    pub text: String,
    /// What is wrong here, and its cure.
    pub trouble: Option<String>,
    pub next: Vec<Hop>,
}
