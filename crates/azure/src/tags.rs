//! Tags: those that prove ownership, and those that users ask for.

use std::collections::BTreeMap;

use kubelane_model::Name;
use serde_json::Value;

use crate::json::{field, object, same};

pub type Tags = BTreeMap<String, String>;

/// A tag that says whose a resource is. Older versions of upstream used the second key.
#[derive(Clone, Copy)]
pub struct Mark(&'static str, Option<&'static str>);

pub const SERVICES: Mark = Mark("k8s-azure-service", Some(EVERYDAY));
pub const CLUSTER: Mark = Mark("k8s-azure-cluster-name", Some("kubernetes-cluster-name"));
pub const LABEL_OWNER: Mark =
    Mark("k8s-azure-dns-label-service", Some("kubernetes-dns-label-service"));
pub const LINK_OWNER: Mark = Mark("k8s-azure-owner-service", None);
/// On a balancer: the stamp of the Service that left last, and the frontend that had to stay.
pub const LAST_FRONTEND: Mark = Mark("kubelane-last-frontend", None);

impl Mark {
    pub fn key(self) -> &'static str {
        self.0
    }

    /// Empty if absent.
    pub fn of(self, body: &Value) -> &str {
        let mark = |key| get(body, key).filter(|value| is_mark(key, value));
        self.keys().find_map(mark).unwrap_or_default().trim()
    }

    pub fn set(self, body: &mut Value, value: &str) {
        // An old key left behind would go on naming Services that have gone.
        if let Some(old) = self.1.filter(|old| get(body, old) == Some(self.of(body))) {
            set(body, old, value);
        }
        set(body, self.0, value);
    }

    pub fn remove(self, body: &mut Value) {
        object(field(body, "tags")).retain(|key, _| !self.keys().any(|own| same(own, key)));
    }

    fn keys(self) -> impl Iterator<Item = &'static str> {
        [self.0].into_iter().chain(self.1)
    }
}

/// The Services that a public IP was made for or is shared by, if this cluster manages it.
/// Empty for a user's, and for another cluster's.
pub fn services<'a>(body: &'a Value, cluster: &str) -> Vec<&'a str> {
    if !(CLUSTER.of(body).is_empty() || same(CLUSTER.of(body), cluster)) {
        return Vec::new();
    }
    SERVICES.of(body).split(',').map(str::trim).filter(|name| !name.is_empty()).collect()
}

pub fn is_only_for(body: &Value, cluster: &str, service: &Name) -> bool {
    matches!(services(body, cluster)[..], [only] if same(only, service.as_str()))
}

pub fn get<'a>(body: &'a Value, key: &str) -> Option<&'a str> {
    let (_, value) = body["tags"].as_object()?.iter().find(|(known, _)| same(known, key))?;
    Some(value.as_str().unwrap_or_default())
}

/// Sets `wanted`. With `system` tags, also removes those that are neither. Never touches a mark.
/// Returns the keys that changed.
pub fn apply(body: &mut Value, wanted: &Tags, system: &[String]) -> Vec<String> {
    let mut changed = Vec::new();
    for (key, value) in wanted.iter().filter(|(key, value)| !is_mark(key, value)) {
        if !get(body, key).is_some_and(|present| same(present, value)) {
            // A mark under the old key moves to the new one.
            let services = SERVICES.of(body).to_owned();
            if same(key, EVERYDAY) && !services.is_empty() {
                set(body, SERVICES.key(), &services);
            }
            set(body, key, value);
            changed.push(key.clone());
        }
    }
    if let Some(tags) = body.get_mut("tags").and_then(Value::as_object_mut) {
        tags.retain(|key, value| {
            let starts = |start: &String| key.to_lowercase().starts_with(&start.to_lowercase());
            let keep = system.is_empty()
                || is_mark(key, value.as_str().unwrap_or_default())
                || system.iter().any(starts)
                || wanted.keys().any(|wanted| same(wanted, key));
            changed.extend((!keep).then(|| key.clone()));
            keep
        });
    }
    changed
}

pub fn describe(keys: &[String]) -> String {
    format!("tags {}", keys.join(", "))
}

pub fn is_mark(key: &str, value: &str) -> bool {
    if same(key, EVERYDAY) {
        let is_label = |text: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        let is_service = |entry: &str| {
            entry.trim().split_once('/').is_some_and(|(a, b)| is_label(a) && is_label(b))
        };
        return value.split(',').all(is_service);
    }
    [SERVICES, CLUSTER, LABEL_OWNER, LINK_OWNER, LAST_FRONTEND]
        .iter()
        .any(|mark| mark.keys().any(|k| same(k, key)))
}

/// Whether both resources have the same value for a key, or both lack it.
pub fn agree(one: &Value, other: &Value, key: &str) -> bool {
    get(one, key).map(str::to_lowercase) == get(other, key).map(str::to_lowercase)
}

fn set(body: &mut Value, key: &str, value: &str) {
    let tags = object(field(body, "tags"));
    let key = tags.keys().find(|known| same(known, key)).map_or(key, String::as_str).to_owned();
    tags.insert(key, value.into());
}

pub const LONGEST_VALUE: usize = 256;
/// Users give this key meanings of their own, so it is a mark only if it lists Services.
const EVERYDAY: &str = "service";
