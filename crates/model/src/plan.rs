//! A plan as people read it. Dry runs, `explain` and reports of drift all use these types, for both
//! data planes and both clouds. Their JSON is documented in docs/dry-run.md.

use std::fmt;

use serde::Serialize;

use crate::Name;

/// What a back end would change, warn of or refuse.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct DryRun {
    pub changes: Vec<Change>,
    /// What a real run would warn of, and go on.
    pub warnings: Vec<Remark>,
    /// Why a Service has no plan, or why the proxy would not start or never get ready.
    pub refusals: Vec<Remark>,
    pub orphans: Vec<Orphan>,
}

impl DryRun {
    /// Whether nothing is refused and nothing would change.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.refusals.is_empty()
    }

    /// Adds warnings that concern no single Service.
    pub fn warn(&mut self, messages: impl IntoIterator<Item = String>) {
        self.warnings.extend(messages.into_iter().map(|message| Remark::new(None, message)));
    }
}

/// The kind of a [`Change`] that takes kube-proxy off a node.
pub const KUBE_PROXYS_RULES: &str = "kube-proxy's rules";

/// One change to a kernel, to HNS or to a cloud.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    /// None for what belongs to the node, to all Services, or to a Service that is gone.
    pub service: Option<Name>,
    pub action: Action,
    /// Such as `frontend`, `sysctl` or `listener`.
    pub kind: &'static str,
    /// Known before the object exists: a name or an address, never an id that a cloud will choose.
    pub name: String,
    /// What differs, such as `timeout 5 -> 10`. May be empty.
    pub detail: String,
    /// Backends, source ranges and the like.
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub harm: Option<Harm>,
}

impl Change {
    /// The kind of a change that only follows the nodes into or out of a cloud's backend pool.
    pub const MEMBERS: &str = "members";

    pub fn new(action: Action, kind: &'static str, name: impl ToString) -> Self {
        let (name, (detail, added, removed)) = (name.to_string(), Default::default());
        Self { service: None, action, kind, name, detail, added, removed, harm: None }
    }

    pub fn of(self, service: Option<&Name>) -> Self {
        Self { service: service.cloned(), ..self }
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    pub fn cutting(self, cuts_traffic: bool) -> Self {
        Self { harm: cuts_traffic.then_some(Harm::CutsTraffic), ..self }
    }

    pub fn adding(self, items: impl IntoIterator<Item: ToString>) -> Self {
        Self { added: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }

    pub fn removing(self, items: impl IntoIterator<Item: ToString>) -> Self {
        Self { removed: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Create,
    Update,
    Delete,
}

impl Action {
    pub fn label(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Harm {
    CutsTraffic,
    ChangesAddress,
}

/// A warning or a refusal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Remark {
    /// None if it concerns no single Service.
    pub service: Option<Name>,
    pub message: String,
}

impl Remark {
    pub fn new(service: Option<&Name>, message: impl ToString) -> Self {
        Self { service: service.cloned(), message: message.to_string() }
    }
}

/// A cloud resource that is marked as this cluster's, and belongs to no Service.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Orphan {
    pub kind: &'static str,
    pub name: String,
    /// The mark, and the Service that it names.
    pub detail: String,
}

/// How many changes a report of drift describes.
pub const MAX_DRIFT: usize = 10;
