//! ARM's verbs: reads, lists, conditional writes and operations.

use serde_json::{Value, json};

use super::{
    Cloud, Refusal,
    compute::CREATED,
    http::{Reply, Request},
    id::{self, Kind},
    private_link,
    refusal::Result,
    resource::{Resource, stamp},
    store::Store,
    write,
};

/// One request on its way through.
pub struct Protocol<'a> {
    pub cloud: &'a mut Cloud,
    pub url: &'a str,
    pub request: &'a Request,
    /// The operation that it starts will fail.
    pub doomed: bool,
}

impl Protocol<'_> {
    pub fn answer(&mut self, body: &Value) -> Result<Reply> {
        let path = self.request.path.trim_end_matches('/');
        let version = self.request.parameter("api-version");
        demand!(
            !version.is_empty(),
            "MissingApiVersionParameter",
            "The api-version query parameter is required."
        );
        let known = version.len() == 10 && ("2016-01-01"..="2026-05-01").contains(&version);
        demand!(known, "InvalidApiVersionParameter", "The api-version '{version}' is invalid.");
        let segments: Vec<_> = path.split('/').skip(3).collect();
        let (kind, collection) = (id::kind(path), id::is_collection(path));
        match (self.request.method.as_str(), segments.as_slice()) {
            ("GET", ["providers", "Microsoft.Compute"]) => Ok(self.zones()),
            ("GET", ["providers", provider, "locations", _, style, name]) => {
                self.poll(provider, style, name)
            }
            ("GET", [.., "instanceView"]) if collection => {
                let machine = self.cloud.store.get(path.trim_end_matches("/instanceView"))?;
                Ok(Reply::new(200, machine.at("instanceView").clone()))
            }
            ("POST", [.., "migrateToIpBased"]) => {
                let balancer = id::top(path);
                self.check_overlap(balancer)?;
                self.cloud.migrate(balancer, body["pools"].items())?;
                Ok(Reply::new(200, json!({"migratedPools": body["pools"]})))
            }
            _ if kind == Kind::Other => Err(Refusal::new(
                404,
                "InvalidResourceType",
                format!("No resource type is at {path}."),
            )),
            ("GET", _) if collection => self.list(path),
            _ if kind == Kind::Instance && id::name(path).parse::<u32>().is_err() => {
                let message = "Virtual Machine Scale Set VM instanceId must be a number.";
                let mut reply = Reply::from(Refusal::new(400, "InvalidParameter", message));
                reply.body["error"]["target"] = "instanceId".into();
                Ok(reply)
            }
            ("GET", _) => {
                let resource = self.shown(self.cloud.store.get(path)?);
                let etag = resource["etag"].as_str().map(str::to_owned);
                Ok(Reply::new(200, resource).with("etag", etag))
            }
            ("PUT", _) if !collection => self.put(path, body),
            ("DELETE", _) if !collection => self.delete(path),
            (method, _) => Err(Refusal::new(
                405,
                "MethodNotAllowed",
                format!("{method} is not supported here."),
            )),
        }
    }

    fn list(&self, path: &str) -> Result<Reply> {
        let (store, kind) = (&self.cloud.store, id::kind(path));
        let holder = path.rsplit_once('/').map_or("", |(holder, _)| holder);
        let parent = if id::top(path) == path { store.group(path)? } else { store.get(holder)? };
        let mut all: Vec<_> = parent.list(id::name(kind.type_name())).iter().collect();
        if !kind.is_embedded() {
            let prefix = format!("{}/", path.to_ascii_lowercase());
            all = store.all(kind).filter(|resource| resource.key().starts_with(&prefix)).collect();
        }
        // The only filter there is: 'virtualMachineScaleSet/id' eq 'ID'.
        if let Some(set) = self.request.parameter("$filter").split('\'').nth(3) {
            all.retain(|machine| id::same(machine.at("virtualMachineScaleSet").id(), set));
        }
        if let Some(text) = &store.behaviour.unlisted {
            all.retain(|resource| !resource.key().contains(text));
        }
        let after = self.request.parameter("$skiptoken");
        all.sort_by_key(|resource| resource.key());
        all.retain(|resource| resource.key().as_str() > after);
        let page = &all[..all.len().min(store.behaviour.page_size)];
        let mut body =
            json!({"value": Value::from_iter(page.iter().map(|found| self.shown(found)))});
        if let Some(last) = page.last().filter(|_| page.len() < all.len()) {
            let mut query = self.request.query.clone();
            query.insert("$skiptoken".into(), last.key());
            let query =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
            body["nextLink"] = format!("{}{path}?{query}", self.url).into();
        }
        Ok(Reply::new(200, body))
    }

    fn put(&mut self, id: &str, body: &Value) -> Result<Reply> {
        let kind = id::kind(id);
        let old = self.admit(id)?;
        let number = self.begin(id, |store| write::put(store, id, body.clone()))?;
        let plain = |resource: &Value| {
            let mut resource = resource.clone();
            stamp(&mut resource, "", "");
            resource
        };
        // As recorded, these have ended by the time of the reply.
        let prompt = match (kind, &old) {
            (Kind::Nic | Kind::AvailabilitySet, _) | (Kind::Balancer, None) => true,
            (_, Some(old)) if !kind.is_compute() => plain(old) == plain(self.cloud.store.get(id)?),
            _ => false,
        };
        let quick = !self.doomed && self.cloud.store.behaviour.write_delay.is_zero();
        if prompt && quick {
            self.cloud.end(number);
        }
        let resource = self.shown(self.cloud.store.get(id)?);
        let etag = resource["etag"].as_str().filter(|_| kind.is_compute()).map(str::to_owned);
        let created = old.is_none() && kind != Kind::AvailabilitySet;
        let reply = Reply::new(if created { 201 } else { 200 }, resource).with("etag", etag);
        if quick
            && (matches!(kind, Kind::Nic | Kind::AvailabilitySet)
                || kind == Kind::Machine && !created)
        {
            return Ok(reply);
        }
        let reply = reply.with("azure-asyncoperation", Some(self.link(id, "operations", number)));
        Ok(reply.with("retry-after", self.cloud.store.behaviour.poll_after))
    }

    fn delete(&mut self, id: &str) -> Result<Reply> {
        if self.cloud.store.find(id).is_none() {
            self.cloud.store.group(id)?;
            return Ok(Reply::new(204, Value::Null));
        }
        let old = self.admit(id)?.unwrap_or_default();
        let never_used = id::kind(id) == Kind::Nic && old.at("macAddress").is_null();
        let number = self.begin(id, |store| write::delete(store, id))?;
        let behaviour = &self.cloud.store.behaviour;
        let operation =
            Some(self.link(id, "operations", number)).filter(|_| !behaviour.polls_by_location);
        Ok(Reply::new(if never_used { 200 } else { 202 }, Value::Null)
            .with("azure-asyncoperation", operation)
            .with("location", Some(self.link(id, "operationResults", number)))
            .with("retry-after", behaviour.poll_after))
    }

    fn begin(&mut self, id: &str, change: impl FnOnce(&mut Store) -> Result) -> Result<usize> {
        let number = self.cloud.begin(id, change)?;
        let failure = || Refusal::new(500, "InternalServerError", "An error occurred.");
        self.cloud.operations[number].error = self.doomed.then(failure);
        Ok(number)
    }

    /// Checks a write's conditions, and returns what it would replace.
    fn admit(&mut self, id: &str) -> Result<Option<Value>> {
        let store = &self.cloud.store;
        store.group(id)?;
        let (old, compute) = (store.find(id).cloned(), id::kind(id).is_compute());
        let strict = compute || store.behaviour.honours_all_conditions;
        let etag = old.as_ref().map(|old| old["etag"].text());
        let stale = self.request.header("if-match").filter(|wanted| match etag {
            Some(etag) => {
                *wanted != "*" && *wanted != etag && (strict || self.request.method == "PUT")
            }
            None => strict,
        });
        let exists = strict && old.is_some() && self.request.header("if-none-match") == Some("*");
        if stale.is_some() || exists {
            let (sent, etag) = (stale.unwrap_or("*"), etag.unwrap_or_default());
            let message = format!(
                "Etag provided in header {sent} does not suit etag {etag} of resource {id}."
            );
            let details = json!([{"code": "PreconditionFailedEtagMismatch", "message": message}]);
            return Err(match compute {
                true => Refusal::new(412, "PreconditionFailed", message),
                false => Refusal::new(412, "PreconditionFailed", "Precondition failed.")
                    .with_details(details),
            });
        }
        self.check_overlap(id)?;
        Ok(old)
    }

    fn check_overlap(&mut self, id: &str) -> Result {
        if self.cloud.store.behaviour.cancels_overlap || self.cloud.running(id).is_none() {
            return Ok(());
        }
        let message = format!("Another operation on {id} is in progress.");
        let details = json!([{"code": "RetryableErrorDueToAnotherOperation", "message": message}]);
        Err(Refusal::new(429, "RetryableError", "A retryable error occurred.")
            .with_details(details))
    }

    fn poll(&self, provider: &str, style: &str, name: &str) -> Result<Reply> {
        let number = name.rsplit('-').next().and_then(|digits| digits.parse::<usize>().ok());
        let signed = number.filter(|number| self.request.parameter("s") == signature(*number));
        let Some(operation) = signed.and_then(|number| self.cloud.operations.get(number)) else {
            return Err(Refusal::new(404, "NotFound", format!("Operation {name} not found.")));
        };
        let pause = self.cloud.store.behaviour.poll_after.filter(|_| operation.ends.is_some());
        let mut body = match (style, operation.ends, &operation.error) {
            ("operations", Some(_), _) => json!({"status": "InProgress"}),
            ("operations", None, None) => json!({"status": "Succeeded"}),
            ("operations", None, Some(error)) => {
                let status = if error.code == "Canceled" { "Canceled" } else { "Failed" };
                json!({"status": status, "error": error.body()["error"]})
            }
            (_, Some(_), _) => return Ok(Reply::new(202, Value::Null).with("retry-after", pause)),
            (_, None, None) => return Ok(Reply::new(204, Value::Null)),
            (_, None, Some(error)) => return Err(error.clone()),
        };
        if provider == "Microsoft.Compute" {
            (body["name"], body["startTime"]) = (name.into(), CREATED.into());
            if operation.ends.is_none() {
                body["endTime"] = CREATED.into();
            }
        }
        Ok(Reply::new(200, body).with("retry-after", pause))
    }

    fn link(&self, id: &str, style: &str, number: usize) -> String {
        let subscription = id::parent(id::group(id));
        let provider = if id::kind(id).is_compute() { "Compute" } else { "Network" };
        format!(
            "{}{subscription}/providers/Microsoft.{provider}/locations/{}/{style}/\
             00000000-0000-4000-9000-{number:012}?api-version={}&s={number:x}%2B%3D",
            self.url,
            super::LOCATION,
            self.request.parameter("api-version"),
        )
    }

    fn zones(&self) -> Reply {
        let zones = &self.cloud.store.behaviour.zones;
        let mappings = json!([
            {"location": "West Europe", "zones": ["4"]},
            {"location": "East US", "zones": zones},
        ]);
        let types = json!([
            {"resourceType": "availabilitySets"},
            {"resourceType": "virtualMachines", "zoneMappings": mappings},
        ]);
        Reply::new(200, json!({"namespace": "Microsoft.Compute", "resourceTypes": types}))
    }

    /// A machine's `instanceView` comes only when asked for.
    fn shown(&self, resource: &Value) -> Value {
        let mut resource = resource.clone();
        if !id::same(self.request.parameter("$expand"), "instanceView") {
            resource.unset("instanceView");
        }
        if matches!(id::kind(resource.id()), Kind::PrivateLink | Kind::Endpoint) {
            private_link::disguise(&mut resource);
        }
        resource
    }
}

/// As [`Protocol::link`] writes it. It does not survive being decoded or encoded twice.
fn signature(number: usize) -> String {
    format!("{number:x}+=")
}
