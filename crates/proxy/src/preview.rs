//! What a start would change, in words that people know.

#[cfg(any(target_os = "linux", windows))]
mod frontend;
#[cfg(windows)]
pub(crate) mod hns;
#[cfg(target_os = "linux")]
pub(crate) mod nftables;

pub use kubelane_model::Action;
use kubelane_model::Name;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preview {
    pub node: String,
    /// `nftables` or `HNS`.
    pub data_plane: &'static str,
    /// Those of no Service first, then by Service.
    pub changes: Vec<Change>,
    /// What a start would warn of, and go on.
    pub warnings: Vec<(Option<Name>, String)>,
    /// Why a start would stop, or never get ready.
    pub refusals: Vec<String>,
}

impl Preview {
    pub fn exit_code(&self) -> u8 {
        if self.refusals.is_empty() { u8::from(!self.changes.is_empty()) } else { 2 }
    }

    pub(crate) fn warn(&mut self, lines: impl IntoIterator<Item = String>) {
        self.warnings.extend(lines.into_iter().map(|line| (None, line)));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// None for what is the node's, or no Service's any more.
    pub service: Option<Name>,
    pub action: Action,
    /// Such as `frontend` or `sysctl`.
    pub kind: &'static str,
    pub name: String,
    /// May be empty.
    pub detail: String,
    /// Backends, ranges and the like.
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub cuts_traffic: bool,
}

impl Change {
    pub(crate) fn new(action: Action, kind: &'static str, name: impl ToString) -> Self {
        Self {
            service: None,
            action,
            kind,
            name: name.to_string(),
            detail: String::new(),
            added: Vec::new(),
            removed: Vec::new(),
            cuts_traffic: false,
        }
    }

    pub(crate) fn of(self, service: Option<&Name>) -> Self {
        Self { service: service.cloned(), ..self }
    }

    pub(crate) fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    pub(crate) fn cutting(self, cuts_traffic: bool) -> Self {
        Self { cuts_traffic, ..self }
    }

    pub(crate) fn adding(self, items: impl IntoIterator<Item: ToString>) -> Self {
        Self { added: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }

    pub(crate) fn removing(self, items: impl IntoIterator<Item: ToString>) -> Self {
        Self { removed: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }
}

/// The kinds of change that [`crate::held`] has sentences for.
pub(crate) mod kind {
    pub const FRONTEND: &str = "frontend";
    pub const BACKENDS: &str = "backends";
    pub const OUTSIDE_BACKENDS: &str = "outside backends";
    pub const SOURCE_RANGES: &str = "source ranges";
    pub const AFFINITY: &str = "affinity";
    pub const FORWARDING: &str = "forwarding";
    pub const CLUSTER_IP: &str = "cluster IP";
}
