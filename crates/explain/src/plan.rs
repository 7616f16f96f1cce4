//! A dry run of any back end, in one shape. Its JSON is documented in docs/dry-run.md.

use std::collections::BTreeSet;

use kubelane_controller as cloud;
use kubelane_model::{Action, Harm, Name};
use kubelane_proxy::preview as node;
use serde::{Serialize, Serializer};

use crate::{report::VERSION, show, terminal::Look};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    version: u32,
    pub(crate) back_end: String,
    /// The proxy's node.
    pub(crate) node: Option<String>,
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<Remark>,
    pub(crate) refusals: Vec<Remark>,
    pub(crate) orphans: Vec<Orphan>,
    pub(crate) summary: Summary,
    #[serde(skip)]
    exit_code: u8,
}

impl Plan {
    pub fn of_proxy(preview: node::Preview) -> Self {
        let exit_code = preview.exit_code();
        let changes: Vec<_> = preview.changes.into_iter().map(Change::from).collect();
        Self {
            version: VERSION,
            back_end: preview.data_plane.to_lowercase(),
            node: Some(preview.node),
            summary: Summary::of(&changes),
            changes,
            warnings: preview
                .warnings
                .into_iter()
                .map(|(name, text)| Remark::new(name, text))
                .collect(),
            refusals: preview.refusals.into_iter().map(|text| Remark::new(None, text)).collect(),
            orphans: Vec::new(),
            exit_code,
        }
    }

    pub fn of_controller(provider: &str, preview: cloud::Preview) -> Self {
        let exit_code = (!preview.is_empty()).into();
        let changes: Vec<_> = preview.changes.into_iter().map(Change::from).collect();
        let remarks = |all: Vec<_>| {
            all.into_iter().map(|(name, text)| Remark::new(Some(name), text)).collect()
        };
        let orphan = |cloud::Orphan { kind, name, detail }| Orphan { kind, name, detail };
        Self {
            version: VERSION,
            back_end: provider.into(),
            node: None,
            summary: Summary::of(&changes),
            changes,
            warnings: remarks(preview.warnings),
            refusals: remarks(preview.refusals),
            orphans: preview.orphans.into_iter().map(orphan).collect(),
            exit_code,
        }
    }

    pub fn render(&self, as_json: bool, look: Look) -> String {
        if as_json { show::json(self) } else { show::diff(self, look) }
    }

    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }
}

#[derive(Serialize)]
pub struct Change {
    pub service: Option<String>,
    #[serde(serialize_with = "action")]
    pub action: Action,
    pub kind: &'static str,
    pub name: String,
    pub detail: String,
    pub added: Vec<String>,
    pub removed: Vec<String>,
    #[serde(serialize_with = "harm")]
    pub harm: Option<Harm>,
}

impl From<node::Change> for Change {
    fn from(change: node::Change) -> Self {
        let node::Change { service, action, kind, name, detail, added, removed, cuts_traffic } =
            change;
        let (service, harm) = (service.map(text), cuts_traffic.then_some(Harm::CutsTraffic));
        Self { service, action, kind, name, detail, added, removed, harm }
    }
}

impl From<cloud::Change> for Change {
    fn from(cloud::Change { service, action, kind, name, detail, harm }: cloud::Change) -> Self {
        let (service, (added, removed)) = (service.map(text), Default::default());
        Self { service, action, kind, name, detail, added, removed, harm }
    }
}

#[derive(Serialize)]
pub struct Remark {
    pub service: Option<String>,
    pub message: String,
}

impl Remark {
    fn new(service: Option<Name>, message: String) -> Self {
        Self { service: service.map(text), message }
    }
}

#[derive(Serialize)]
pub struct Orphan {
    pub kind: &'static str,
    pub name: String,
    pub detail: String,
}

#[derive(Serialize)]
pub struct Summary {
    pub create: usize,
    pub update: usize,
    pub delete: usize,
    pub harmful: usize,
    /// Those that have a change.
    pub services: usize,
}

impl Summary {
    fn of(changes: &[Change]) -> Self {
        let count = |action| changes.iter().filter(|change| change.action == action).count();
        Self {
            create: count(Action::Create),
            update: count(Action::Update),
            delete: count(Action::Delete),
            harmful: changes.iter().filter(|change| change.harm.is_some()).count(),
            services: changes.iter().flat_map(|c| &c.service).collect::<BTreeSet<_>>().len(),
        }
    }
}

fn text(name: Name) -> String {
    name.as_str().into()
}

fn action<S: Serializer>(action: &Action, to: S) -> Result<S::Ok, S::Error> {
    action.label().serialize(to)
}

fn harm<S: Serializer>(harm: &Option<Harm>, to: S) -> Result<S::Ok, S::Error> {
    let name = harm.map(|harm| match harm {
        Harm::CutsTraffic => "cutsTraffic",
        Harm::ChangesAddress => "changesAddress",
    });
    name.serialize(to)
}
