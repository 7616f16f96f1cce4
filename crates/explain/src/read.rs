//! Reads what an explanation needs, from the API server or from files.
//!
//! A selection only spares the server and the network. What is kept is decided here, so files and
//! servers that ignore a selector give the same answer.

mod client;
mod cloud;
mod connect;
mod names;
mod no_match;
mod nodes;
mod search;
mod settings;

use std::{
    any::Any,
    borrow::Cow,
    cell::RefCell,
    collections::{BTreeMap, HashSet},
    path::PathBuf,
};

use kubelane_model::{Delta, Name};
use kubelane_source::{
    Client, ManifestError, Object, Selection, UnreadEndpoints, name_of, read_objects_lazily,
    wire::{self, Listed},
};

pub use self::{
    cloud::CloudProvider, connect::ClusterSource, names::Wanted, nodes::NodeChoice, search::Matches,
};
use crate::{
    error::Error,
    report::{Check, NotChecked},
    terminal::Progress,
    wording::count,
};

pub struct ClusterReader<'a> {
    /// None if the cluster is read from files.
    client: Option<Client>,
    manifests: Manifests,
    /// `--namespace`, or else the context's.
    default_namespace: String,
    progress: &'a Progress,
    /// What could not be read, and what was assumed instead.
    pub assumptions: RefCell<Vec<String>>,
    pub not_checked: RefCell<Vec<NotChecked>>,
}

impl<'a> ClusterReader<'a> {
    pub async fn open(
        source: &ClusterSource,
        namespace: Option<&str>,
        progress: &'a Progress,
    ) -> Result<Self, Error> {
        let (client, manifests) = match source {
            ClusterSource::Server(settings) => {
                (Some(connect::connect(settings).await?), Manifests::default())
            }
            ClusterSource::Files(paths) => {
                progress.say("Reading the manifests");
                (None, Manifests::read(paths)?)
            }
        };
        let of_context = client.as_ref().and_then(Client::namespace);
        let default_namespace = namespace.or(of_context).unwrap_or("default").into();
        let (assumptions, not_checked) = Default::default();
        let reader =
            Self { client, manifests, default_namespace, progress, assumptions, not_checked };
        if let errors @ [first, ..] = &reader.manifests.passed_over[..] {
            let what = format!("{} with no Kubernetes objects", count(errors.len(), "file"));
            let lead = if errors.len() > 1 { "for example, " } else { "" };
            reader.skip(Check::Files, &what, &format!("{lead}{first}."));
        }
        Ok(reader)
    }

    /// Keeps what `pick` makes of each object, as it arrives.
    async fn list<R: Listed + Clone + 'static, T>(
        &self,
        selection: Selection,
        pick: impl Fn(Cow<R>) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let Some(client) = &self.client else {
            let of_kind =
                self.manifests.objects.values().filter_map(|object| object.downcast_ref::<R>());
            return Ok(of_kind.map(Cow::Borrowed).filter_map(pick).collect());
        };
        self.progress.say(format!("Listing {}s", R::NAME));
        let kept = RefCell::new(Vec::new());
        let sink = |change| {
            let Delta::Apply(object) = change else { return };
            kept.borrow_mut().extend(pick(Cow::Owned(object)));
        };
        let listed = client.list(&selection, sink).await;
        listed.map_err(|source| Error::List { resource: R::RESOURCE, source })?;
        Ok(kept.into_inner())
    }

    /// Keeps what `pick` makes of each slice that `may_fit`. Only their endpoints are decoded from JSON.
    async fn slices<T>(
        &self,
        selection: Selection,
        may_fit: impl Fn(&wire::Slice) -> bool,
        pick: impl Fn(wire::Slice) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let of_server = |it: Cow<wire::Slice>| may_fit(&it).then(|| pick(it.into_owned()))?;
        let mut kept = self.list(selection, of_server).await?;
        for (slice, endpoints) in self.manifests.slices.values().filter(|it| may_fit(&it.0)) {
            let mut slice = wire::Slice::clone(slice);
            endpoints.iter().try_for_each(|endpoints| endpoints.read_into(&mut slice))?;
            kept.extend(pick(slice));
        }
        Ok(kept)
    }

    fn skip(&self, check: Check, what: &str, why: &str) {
        self.not_checked.borrow_mut().push(check.not_made(what, why));
    }

    /// Lets the explanation go on where RBAC forbids a list.
    fn or_assume<T>(&self, read: Result<T, Error>, assumption: &str) -> Result<Option<T>, Error> {
        if read.as_ref().is_err_and(Error::is_forbidden) {
            self.assume(assumption.into());
            return Ok(None);
        }
        read.map(Some)
    }

    fn assume(&self, assumption: String) {
        if !self.assumptions.borrow().contains(&assumption) {
            self.assumptions.borrow_mut().push(assumption);
        }
    }
}

/// Of two objects with the same kind and name, the later one counts.
#[derive(Default)]
struct Manifests {
    objects: BTreeMap<(&'static str, Name), Box<dyn Any>>,
    slices: BTreeMap<Name, (Box<wire::Slice>, Option<UnreadEndpoints>)>,
    /// The Services whose slices were made from legacy Endpoints.
    mirrored: HashSet<Name>,
    passed_over: Vec<ManifestError>,
}

impl Manifests {
    fn read(paths: &[PathBuf]) -> Result<Self, Error> {
        let (mut all, mut legacy) = (Self::default(), BTreeMap::new());
        let passed_over = read_objects_lazily(paths, |object, endpoints| match object {
            Object::Service(service) => all.insert(service),
            Object::Node(node) => all.insert(node),
            Object::Slice(slice) => {
                all.slices.insert(name_of(&slice.metadata), (slice, endpoints));
            }
            Object::Endpoints(slices) => {
                legacy.extend(slices.first().and_then(service_of).zip(Some(slices)))
            }
            Object::ServiceCidr(_) | Object::Namespace(_) => {}
        })?;
        all.stand_in(legacy);
        Ok(Self { passed_over, ..all })
    }

    /// Legacy Endpoints count only for a Service that has no slice.
    fn stand_in(&mut self, mut legacy: BTreeMap<Name, Vec<wire::Slice>>) {
        if legacy.is_empty() {
            return;
        }
        for service in self.slices.values().filter_map(|(slice, _)| service_of(slice)) {
            legacy.remove(&service);
        }
        for (service, slices) in legacy {
            let entry = |slice: wire::Slice| (name_of(&slice.metadata), (slice.into(), None));
            self.slices.extend(slices.into_iter().map(entry));
            self.mirrored.insert(service);
        }
    }

    fn insert<R: Listed + 'static>(&mut self, object: Box<R>) {
        self.objects.insert((R::NAME, name_of(object.metadata())), object);
    }
}

fn service_of(slice: &wire::Slice) -> Option<Name> {
    Some(Name::new(&slice.metadata.namespace, slice.service_name()?))
}

fn within(namespace: Option<&str>) -> Selection {
    namespace.map_or_else(Selection::default, |namespace| Selection::default().within(namespace))
}
