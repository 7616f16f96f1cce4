//! Takes one sample after another, of the table or of one Service.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::{Duration, Instant},
};

use kubelane_daemon::{flags::closest, http::StatusCode};
use kubelane_model::printable;
use kubelane_nftables::list_flows;
use kubelane_proxy::{
    running::{self, METRICS_PORT, reachable},
    traffic::{PATH, Page, Refusal},
};
use tokio::runtime::{Builder, Runtime};

use crate::{
    Error,
    options::Options,
    pods::{PodNames, Source},
    report::Report,
    tally::Tally,
};

pub struct Sampler {
    runtime: Runtime,
    address: SocketAddr,
    namespace: Option<String>,
    source: Arc<Source>,
    table: Option<Page>,
    watched: Option<Watched>,
    /// How long to wait after the last sample, so that walking conntrack takes at most a tenth of
    /// a core, however many flows there are.
    pub rest: Duration,
    /// Otherwise the names of pods come with a later sample.
    pub waits_for_pods: bool,
}

/// What is kept between two samples of one Service.
#[derive(Default)]
struct Watched {
    name: String,
    page: Option<Page>,
    tally: Tally,
    pods: PodNames,
}

impl Sampler {
    pub fn new(options: &Options) -> Result<Self, Error> {
        let is_meant = |port: u16| options.address.is_none_or(|address| address.port() == port);
        let proxy = running::trusted().into_iter().find(|it| is_meant(it.metrics_address.port()));
        let address = options.address.or(proxy.as_ref().map(|proxy| proxy.metrics_address));
        Ok(Self {
            runtime: Builder::new_current_thread().enable_all().build().map_err(Error::Start)?,
            address: reachable(address.unwrap_or((Ipv4Addr::LOCALHOST, METRICS_PORT).into())),
            namespace: options.namespace.clone(),
            source: Arc::new(Source::choose(options, proxy)),
            table: None,
            watched: None,
            rest: Duration::ZERO,
            waits_for_pods: false,
        })
    }

    pub fn sample(&mut self, service: Option<&str>) -> Result<Report, Error> {
        let watched = self.watched.take().filter(|it| Some(it.name.as_str()) == service);
        self.rest = Duration::ZERO;
        let Some(service) = service else {
            let (earlier, page) = (self.table.take(), self.ask(PATH)?);
            let report = Report::new(&page, earlier.as_ref(), self.namespace.as_deref());
            self.table = Some(page);
            return Ok(report);
        };
        if is_elsewhere(self.address.ip()) {
            return Err(Error::Elsewhere(self.address.ip()));
        }
        let (mut watched, page) =
            (watched.unwrap_or_default(), self.ask(&format!("{PATH}/{service}"))?);
        let mut report = Report::new(&page, watched.page.as_ref(), None);
        let [row] = &report.services[..] else { return Err(Error::NoCounters(self.address)) };
        watched.name = row.full_name();

        let (started, frontends) = (Instant::now(), watched.tally.begin(&page.ports));
        list_flows(&frontends, |flow| watched.tally.add(flow)).map_err(|error| match error {
            kubelane_nftables::Error::Forbidden => Error::Forbidden,
            error => Error::Flows(error),
        })?;
        report.ports = watched.tally.finish();
        self.rest = started.elapsed() * 9;

        let note = watched.pods.fill(&self.source, row, &mut report.ports, self.waits_for_pods);
        report.notes.extend(note);
        self.watched = Some(Watched { page: Some(page), ..watched });
        Ok(report)
    }

    /// For a name that the proxy does not know. It suggests only Services that have had traffic.
    pub fn advice(&self, wanted: &str) -> String {
        let services = self.ask(PATH).unwrap_or_default().services.into_iter();
        let names = Vec::from_iter(services.map(|it| match wanted.contains('/') {
            true => format!("{}/{}", it.namespace, it.name),
            false => it.name,
        }));
        match closest(wanted, names.iter().map(String::as_str)) {
            Some(other) => format!("did you mean {}?", printable(other)),
            None => "headless and ExternalName Services pass no proxy".into(),
        }
    }

    fn ask(&self, path: &str) -> Result<Page, Error> {
        let address = self.address;
        let reply = self.runtime.block_on(running::fetch(address, path, TIMEOUT, MAX_PAGE_BYTES));
        let (status, body) = reply.map_err(|source| Error::NoProxy { address, source })?;
        if status.is_success() {
            return serde_json::from_str(&body).map_err(|_| Error::NoCounters(address));
        }
        Err(match serde_json::from_str::<Refusal>(&body).map(|it| printable(&it.error)) {
            Ok(words) if status == StatusCode::NOT_FOUND => Error::NoMatch(words),
            Ok(words) => Error::Unavailable(words),
            Err(_) => Error::NoCounters(address),
        })
    }
}

/// A host can bind only its own addresses.
fn is_elsewhere(ip: IpAddr) -> bool {
    let is_foreign = |error: std::io::Error| error.kind() == ErrorKind::AddrNotAvailable;
    !ip.is_loopback() && UdpSocket::bind((ip, 0)).is_err_and(is_foreign)
}

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE_BYTES: usize = 128 << 20;
