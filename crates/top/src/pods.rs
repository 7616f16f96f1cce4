//! The pods behind one Service's backends, from its EndpointSlices. The proxy keeps no such names.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    panic::resume_unwind,
    path::PathBuf,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use kubelane_daemon::logs::chain;
use kubelane_model::{Backend, Delta, Name, printable};
use kubelane_proxy::{config::Config, running::BoxError};
use kubelane_source::{
    Client, ClientSettings, ConnectError, Object, Selection, read_objects_lazily, wire,
};
use tokio::runtime::Builder;

use crate::{
    options::Options,
    report::{BackendRow, PortRows, ServiceRow, State},
};

pub enum Source {
    Files(Vec<PathBuf>),
    Server(ClientSettings),
}

impl Source {
    /// Our own flags come first, then the proxy's, then the pod's service account.
    pub fn choose(options: &Options, proxy: Option<Config>) -> Self {
        let (mut kubeconfig, mut manifests, mut master) =
            (options.kubeconfig.clone(), options.manifests.clone(), None);
        if let Some(proxy) = proxy.filter(|_| kubeconfig.is_none() && manifests.is_empty()) {
            (kubeconfig, manifests, master) = (proxy.kubeconfig, proxy.manifests, proxy.master);
        }
        if !manifests.is_empty() {
            return Self::Files(manifests);
        }
        let settings = ClientSettings { kubeconfig, master, ..ClientSettings::default() };
        Self::Server(ClientSettings { idle_limit: IDLE_LIMIT, ..settings })
    }

    /// Gives `sink` the slices of one Service, or of the whole namespace.
    async fn slices(
        &self,
        namespace: &str,
        service: Option<&str>,
        mut sink: impl FnMut(&wire::Slice),
    ) -> Result<(), BoxError> {
        let settings = match self {
            Self::Server(settings) => settings,
            Self::Files(paths) => {
                let mut outcome = Ok(());
                read_objects_lazily(paths, |object, endpoints| {
                    if let Object::Slice(mut slice) = object
                        && slice.metadata.namespace == namespace
                        && (service.is_none() || slice.service_name() == service)
                    {
                        match endpoints.map_or(Ok(()), |it| it.read_into(&mut slice)) {
                            Ok(()) => sink(&slice),
                            error => outcome = error,
                        }
                    }
                })?;
                return Ok(outcome?);
            }
        };
        let client = Client::connect(settings).await.map_err(|error| match error {
            ConnectError::NotInCluster => {
                "found no kubeconfig; pass --kubeconfig or --manifests".into()
            }
            error => BoxError::from(error),
        })?;
        let value = service.map(|name| format!("={name}")).unwrap_or_default();
        let label = format!("kubernetes.io/service-name{value}");
        let (selection, sink) =
            (Selection::default().within(namespace).labels(&label), RefCell::new(sink));
        let each = |change| {
            if let Delta::Apply(slice) = change {
                sink.borrow_mut()(&slice);
            }
        };
        Ok(client.list(&selection, each).await?)
    }
}

/// Asks on a thread of its own, since a slow server or a large manifest must not hold the figures
/// up, and asks again only when a backend has come that it has not asked about.
#[derive(Default)]
pub struct PodNames {
    names: Names,
    asking: Option<JoinHandle<Result<Names, BoxError>>>,
    /// When it last failed to ask, and why.
    failure: Option<(Instant, String)>,
}

/// None where no slice names a pod.
type Names = HashMap<Backend, Option<String>>;

impl PodNames {
    /// Names the pods that it knows. Returns why it does not know others, if it could not ask.
    pub fn fill(
        &mut self,
        source: &Arc<Source>,
        service: &ServiceRow,
        ports: &mut [PortRows],
        may_wait: bool,
    ) -> Option<String> {
        let rows = || ports.iter().flat_map(|port| &port.backends);
        let shown: HashSet<_> = rows().map(backend).collect();
        self.collect(may_wait);
        // An address that has gone may come back as another pod's.
        self.names.retain(|backend, _| shown.contains(backend));
        let may_ask = self.failure.as_ref().is_none_or(|(time, _)| time.elapsed() > RETRY);
        if may_ask && self.asking.is_none() && self.names.len() < shown.len() {
            let listed = rows().filter(|row| row.state != State::Draining).map(backend);
            let needed = Vec::from_iter(listed.filter(|it| !self.names.contains_key(it)));
            let (source, name) = (source.clone(), Name::new(&service.namespace, &service.name));
            match thread::Builder::new().spawn(move || read(&source, &name, &shown, &needed)) {
                Ok(thread) => self.asking = Some(thread),
                Err(error) => self.failure = Some((Instant::now(), error.to_string())),
            }
            self.collect(may_wait);
        }
        for row in ports.iter_mut().flat_map(|port| &mut port.backends) {
            row.pod = self.names.get(&backend(row)).cloned().flatten();
        }
        self.failure.as_ref().map(|(_, why)| format!("Pods are not named: {}", printable(why)))
    }

    fn collect(&mut self, may_wait: bool) {
        let Some(thread) = self.asking.take_if(|it| may_wait || it.is_finished()) else { return };
        let found = thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        self.failure = found.as_ref().err().map(|error| (Instant::now(), chain(&**error)));
        for (backend, name) in found.unwrap_or_default() {
            let known = self.names.entry(backend).or_default();
            *known = name.or(known.take());
        }
    }
}

/// Has an entry for each of `shown`. It looks beyond the Service's own slices only for the `needed`.
fn read(
    source: &Source,
    service: &Name,
    shown: &HashSet<Backend>,
    needed: &[Backend],
) -> Result<Names, BoxError> {
    let (runtime, mut found) = (Builder::new_current_thread().enable_all().build()?, Names::new());
    // The backends of a traffic split are in the slices of other Services.
    for owner in [Some(service.name()), None] {
        let sink = |slice: &wire::Slice| note(slice, shown, &mut found);
        runtime.block_on(source.slices(service.namespace(), owner, sink))?;
        if needed.iter().all(|backend| found.contains_key(backend)) {
            break;
        }
    }
    Ok(shown.iter().map(|backend| (*backend, found.remove(backend).flatten())).collect())
}

/// Pods on the host's network share an address, so the port counts too.
fn note(slice: &wire::Slice, wanted: &HashSet<Backend>, found: &mut Names) {
    for endpoint in &slice.endpoints {
        let Some(ip) = endpoint.ip() else { continue };
        let ports = slice.ports.iter().filter_map(|port| port.port.try_into().ok()).chain([0]);
        for backend in ports.map(|port| Backend { ip, port }).filter(|it| wanted.contains(it)) {
            found.entry(backend).or_insert_with(|| endpoint.pod().map(Into::into));
        }
    }
}

fn backend(row: &BackendRow) -> Backend {
    Backend { ip: row.address, port: row.port.unwrap_or(0) }
}

/// Short, since a snapshot waits for it.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(30);
