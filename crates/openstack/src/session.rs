//! Calls to Octavia, Neutron and Barbican. Bodies are bare objects: the envelope is added here.

mod call;
mod keystone;
mod metrics;
mod paging;
mod resource;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use kubelane_controller::Permit;
use kubelane_rest::{Client, ErrorKind, Method, Request, Result, TokenCache, Url, url};
pub use metrics::Metrics;
pub use resource::Resource;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use self::{
    call::{absent_as_none, decode},
    keystone::Token,
    resource::Service,
};
use crate::settings::Connection;

/// Logs in on first use, before the token expires, and when it is refused.
pub struct Session {
    connection: Connection,
    client: Client,
    token: TokenCache<Token>,
    version: tokio::sync::Mutex<Option<(Version, Instant)>>,
    metrics: Arc<Metrics>,
}

/// A version of Octavia's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Session {
    pub fn new(connection: &Connection, metrics: Arc<Metrics>) -> Result<Self> {
        let client = Client::new(connection.http.clone(), connection.backoff)?;
        let (token, version) = Default::default();
        Ok(Self { connection: connection.clone(), client, token, version, metrics })
    }

    /// The newest that Octavia offers. If it cannot be read, the last one known stands; with none
    /// known that is an error, never a guess.
    pub async fn octavia_version(&self) -> Result<Version> {
        self.version_within(VERSION_STANDS).await
    }

    async fn version_within(&self, age: Duration) -> Result<Version> {
        let mut known = self.version.lock().await;
        if let Some((version, _)) = known.filter(|(_, asked)| asked.elapsed() < age) {
            return Ok(version);
        }
        let ask = async {
            let root = self.token().await?.root(Service::Octavia, &self.connection)?;
            let response = self.client.send(self, &Request::get(root)).await?;
            Version::newest(&response.json()?)
                .ok_or_else(|| response.unexpected("lists no API version"))
        };
        let read = self.metrics.observe("version", "list", ask).await;
        let version = read.or_else(|error| known.map(|(version, _)| version).ok_or(error))?;
        *known = Some((version, Instant::now()));
        Ok(version)
    }

    /// The project that the token is for.
    pub async fn project_id(&self) -> Result<Option<String>> {
        Ok(self.token().await?.project_id.clone())
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        resource: Resource<'_>,
        id: &str,
    ) -> Result<Option<T>> {
        let request = Request::get(self.url(resource, &[id], &[]).await?);
        let response = absent_as_none(self.send(resource.label(), "get", request).await)?;
        response.map(|response| decode(&response, &[resource.singular()])).transpose()
    }

    /// The states of a balancer and all its children.
    pub async fn statuses<T: DeserializeOwned>(&self, load_balancer: &str) -> Result<Option<T>> {
        let url = self.url(Resource::LoadBalancer, &[load_balancer, "status"], &[]).await?;
        let response =
            absent_as_none(self.send("loadbalancer_status", "get", Request::get(url)).await)?;
        response.map(|response| decode(&response, &["statuses", "loadbalancer"])).transpose()
    }

    /// Never sent twice: after a lost answer the error's kind is `OutcomeUnknown`.
    pub async fn create<T: DeserializeOwned>(
        &self,
        permit: &Permit,
        resource: Resource<'_>,
        body: &(impl Serialize + Sync),
    ) -> Result<T> {
        let request = write(permit, Method::POST, self.url(resource, &[], &[]).await?);
        self.send_object(resource, "create", request, body).await
    }

    /// With a `revision`, Neutron refuses the write if the object has changed since.
    pub async fn update<T: DeserializeOwned>(
        &self,
        permit: &Permit,
        resource: Resource<'_>,
        id: &str,
        body: &(impl Serialize + Sync),
        revision: Option<u64>,
    ) -> Result<T> {
        let mut request = write(permit, Method::PUT, self.url(resource, &[id], &[]).await?);
        if let Some(revision) = revision {
            request = request.header("if-match", &format!("revision_number={revision}"))?;
        }
        self.send_object(resource, "update", request, body).await
    }

    /// What is already gone counts as deleted.
    pub async fn delete(
        &self,
        permit: &Permit,
        resource: Resource<'_>,
        id: &str,
        query: &[(&str, &str)],
    ) -> Result<()> {
        let request = write(permit, Method::DELETE, self.url(resource, &[id], query).await?);
        absent_as_none(self.send(resource.label(), "delete", request).await).map(drop)
    }

    /// Replaces all of a pool's members.
    pub async fn set_members(
        &self,
        permit: &Permit,
        pool: &str,
        members: &(impl Serialize + Sync),
    ) -> Result<()> {
        let request =
            write(permit, Method::PUT, self.url(Resource::Member { pool }, &[], &[]).await?);
        let request = request.json(&call::envelope("members", members))?;
        self.send("loadbalancer_members", "update", request).await.map(drop)
    }

    /// For Neutron's objects. Their other tags stay.
    pub async fn remove_tag(
        &self,
        permit: &Permit,
        resource: Resource<'_>,
        id: &str,
        tag: &str,
    ) -> Result<()> {
        let request =
            write(permit, Method::DELETE, self.url(resource, &[id, "tags", tag], &[]).await?);
        absent_as_none(self.send(&format!("{}_tag", resource.label()), "delete", request).await)
            .map(drop)
    }

    /// Whether Barbican has this among its `containers` or `secrets`.
    pub async fn key_manager_has(&self, collection: &str, id: &str) -> Result<bool> {
        let root = self.token().await?.root(Service::Barbican, &self.connection)?;
        let request = Request::get(url::join(&root, &["v1", collection, id], &[])?);
        let label = if collection == "secrets" { "secret" } else { "container" };
        Ok(absent_as_none(self.send(label, "get", request).await)?.is_some())
    }

    async fn send_object<T: DeserializeOwned>(
        &self,
        resource: Resource<'_>,
        verb: &str,
        request: Request<'_>,
        body: &(impl Serialize + Sync),
    ) -> Result<T> {
        let request = request.json(&call::envelope(resource.singular(), body))?;
        let response = self.send(resource.label(), verb, request).await?;
        decode(&response, &[resource.singular()])
            .map_err(|error| error.with_kind(ErrorKind::OutcomeUnknown))
    }

    async fn url(
        &self,
        resource: Resource<'_>,
        rest: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Url> {
        let root = self.token().await?.root(resource.service(), &self.connection)?;
        url::join(&root, &[&resource.path(), rest].concat(), query)
    }
}

impl Version {
    fn newest(document: &Value) -> Option<Self> {
        let versions = &document["versions"];
        let parse = |entry: &Value| {
            let (major, minor) = entry["id"].as_str()?.strip_prefix('v')?.split_once('.')?;
            Some(Self(major.parse().ok()?, minor.parse().ok()?))
        };
        versions.as_array().or(versions["values"].as_array())?.iter().filter_map(parse).max()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

fn write(permit: &Permit, method: Method, url: Url) -> Request<'_> {
    let repeatable = method != Method::POST;
    Request::write(method, url, || permit.check()).repeatable(repeatable)
}

const VERSION_STANDS: Duration = Duration::from_secs(600);
