//! The API for a reader that has views of its own, and writes.

use std::convert::Infallible;

use bytes::{Bytes, BytesMut};
use http::Method;
use kubelane_model::Change;
use serde_json::Value;

use super::{
    ApiError, Client, Watcher,
    answer::Answer,
    client::{Call, JSON},
    name_selector,
    split::{MAX_OBJECT, WireError, unwrap_envelope},
    url_escape,
};
use crate::{Progress, wire::Listed};

/// Which objects of a kind to list. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    namespace: Option<String>,
    name: Option<String>,
    labels: Vec<String>,
    fields: Vec<String>,
}

impl Selection {
    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub fn fields(mut self, selector: &str) -> Self {
        self.fields.push(format!("fieldSelector={}", url_escape(selector)));
        self
    }

    pub fn labels(mut self, selector: &str) -> Self {
        self.labels.push(format!("labelSelector={}", url_escape(selector)));
        self
    }

    /// Keeps the namespace and the name, on which a reader's rights may depend.
    pub(super) fn without_filters(&self) -> Self {
        Self { labels: Vec::new(), ..self.without_fields() }
    }

    pub(super) fn without_fields(&self) -> Self {
        Self { fields: Vec::new(), ..self.clone() }
    }

    pub(super) fn url<R: Listed>(&self, query: Option<String>) -> String {
        let api = match R::GROUP {
            "" => "api".into(),
            group => format!("apis/{group}"),
        };
        let scope = self.namespace.as_ref().map(|name| format!("/namespaces/{}", url_escape(name)));
        let name = self.name.as_deref().map(name_selector);
        let filters = self.labels.iter().chain(&self.fields).cloned();
        let parameters: Vec<_> = filters.chain(name).chain(query).collect();
        format!("/{api}/v1{}/{}?{}", scope.unwrap_or_default(), R::RESOURCE, parameters.join("&"))
    }
}

/// A strategic merge patch.
pub struct Patch {
    pub path: String,
    pub body: Value,
}

impl Client {
    /// Gives `sink` a list and then every change, until the future is dropped. Failures are logged,
    /// shown in `progress` and retried. A list holds every write that ended before its `ListStart`.
    pub async fn watch<R: Listed>(
        &self,
        selection: &Selection,
        progress: &Progress,
        sink: impl Fn(Change<R>),
    ) -> Infallible {
        Watcher::new(self, selection, progress, &sink).run().await
    }

    /// Gives `sink` one list, and retries nothing.
    pub async fn list<R: Listed>(
        &self,
        selection: &Selection,
        sink: impl Fn(Change<R>),
    ) -> Result<(), ApiError> {
        Watcher::new(self, selection, &Progress::default(), &sink).list(None).await
    }

    /// Gives the object as the patch left it.
    pub async fn patch<R: Listed>(&self, patch: &Patch) -> Result<R, ApiError> {
        let content_type = "application/strategic-merge-patch+json";
        let (method, json) = (Method::PATCH, patch.body.to_string().into());
        let answer =
            self.send(Call { method, content_type, json, ..Call::get(&patch.path) }).await?;
        Ok(R::decode(unwrap_envelope(&whole(answer).await?)?).map_err(WireError::Decode)?)
    }

    /// For a single object whose every field must be kept. A `PATCH` is a merge patch.
    pub async fn json(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, ApiError> {
        let content_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { JSON };
        let json = body.map(Value::to_string).unwrap_or_default().into();
        let call = Call { method, accept: JSON, content_type, json, ..Call::get(path) };
        let answer = whole(self.send(call).await?).await?;
        let object = serde_json::from_slice(&answer).map_err(|_| WireError::Malformed)?;
        Ok(Value::Object(object))
    }
}

async fn whole(mut answer: Answer) -> Result<Bytes, ApiError> {
    let mut body = BytesMut::new();
    while let Some(chunk) = answer.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() as u64 > MAX_OBJECT {
            return Err(WireError::TooLarge(body.len() as u64).into());
        }
    }
    Ok(body.freeze())
}
