//! What the HTTPS port shows: health and metrics.

use std::{
    convert::Infallible,
    future::pending,
    sync::{Arc, OnceLock},
};

use kubelane_daemon::{
    http::{self, BindOptions, Head, Limits, Response, Server, Tls},
    metrics::{ApiRequests, Kind, Page},
};
use kubelane_source::{Client, ConnectError};

use super::{RunError, engine::Engine};
use crate::{Config, gate::Gate, health::Health};

pub struct Site {
    gate: Gate,
    pub health: Health,
    requests: Arc<ApiRequests>,
    lease: Option<String>,
    pub engine: OnceLock<Arc<Engine>>,
}

impl Site {
    pub async fn new(config: &Config, client: &Client) -> Result<Self, ConnectError> {
        let (health, requests) = (Health::default(), Arc::<ApiRequests>::default());
        health.block(Health::START, "waiting for the API server");
        let counted = requests.clone();
        client.stats().on_request(move |request| {
            counted.observe(request.host, request.method, request.code, request.duration);
        });
        let lease = config.election.as_ref().map(|election| election.name.clone());
        let gate = Gate::new(&config.access, client, &health).await?;
        Ok(Self { gate, health, requests, lease, engine: OnceLock::new() })
    }

    pub fn listen(
        self: Arc<Self>,
        config: &Config,
    ) -> Result<impl Future<Output = Infallible>, RunError> {
        let mut parts = None;
        if let Some(address) = config.secure_address {
            let server = Server::new(Limits::default()).secure(Tls::new(config.tls.clone())?);
            parts = Some((server, http::bind(address, BindOptions::default())?));
        }
        Ok(async move {
            let Some((server, listener)) = parts else { return pending().await };
            server.serve_async(listener, move |request| self.clone().respond(request)).await
        })
    }

    async fn respond(self: Arc<Self>, request: Head) -> Response {
        if let Some(refusal) = self.gate.refusal(&request).await {
            return refusal;
        }
        match request.uri.path() {
            "/healthz" | "/livez" => self.health.respond(false),
            "/readyz" => self.health.respond(true),
            "/metrics" => self.metrics().into_response(),
            _ => Response::not_found(),
        }
    }

    fn metrics(&self) -> Page {
        let (mut page, engine) = (Page::default(), self.engine.get());
        engine.iter().for_each(|engine| engine.write_metrics(&mut page));
        if let Some(lease) = &self.lease {
            let leads = engine.is_some_and(|engine| engine.leader.is_valid());
            page.begin(Kind::Gauge, "leader_election_master_status", "Whether this replica leads.")
                .sample(&[("name", lease)], u8::from(leads));
        }
        self.requests.write(&mut page);
        page.process();
        page
    }
}
