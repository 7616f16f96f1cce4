//! One test's tenant, and direct calls in its name.

use std::{
    collections::BTreeMap,
    sync::LazyLock,
    thread,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

use super::{CLOUD_PATIENCE, Call, Reply, Rig, Server, items, text};
use crate::{Must, wait_within};

/// Collections are named as in URLs, without the version: `listeners`, `security-groups`, `users`.
pub struct Project {
    pub id: String,
    /// Also its user's name and password.
    pub name: String,
    pub user_id: String,
    pub token: String,
}

impl Project {
    /// A new project, whose user has the role `member` and no other.
    pub fn create() -> Self {
        let admin = Self::admin();
        let now = SystemTime::UNIX_EPOCH.elapsed().must("read the clock").as_nanos();
        let name = format!("test-{now:x}");
        let project = admin.add("projects", json!({"name": name, "domain_id": "default"}));
        let user = json!({"name": name, "password": name, "domain_id": "default"});
        let user = admin.add("users", user);
        grant(&project, &user, "member");
        Self::log_in(&name)
    }

    /// From its next login on, the user is shown every project's objects.
    pub fn make_admin(&self) {
        grant(&self.id, &self.user_id, "admin");
    }

    pub fn admin() -> &'static Self {
        static ADMIN: LazyLock<Project> = LazyLock::new(|| Project::log_in("admin"));
        // Each test then fails with the rig's reason, not with a poisoned lock.
        Rig::shared();
        &ADMIN
    }

    /// Creates an object, and returns its id.
    #[track_caller]
    pub fn add(&self, collection: &str, fields: Value) -> String {
        let key = singular(collection);
        text(&self.demand("POST", collection, json!({&key: fields}))[&key]["id"])
    }

    #[track_caller]
    pub fn show(&self, collection: &str, id: &str) -> Value {
        self.demand("GET", &format!("{collection}/{id}"), Value::Null)[singular(collection)].take()
    }

    #[track_caller]
    pub fn update(&self, collection: &str, id: &str, fields: Value) {
        self.demand("PUT", &format!("{collection}/{id}"), json!({singular(collection): fields}));
    }

    #[track_caller]
    pub fn remove(&self, collection: &str, id: &str) {
        let cascade = if collection == "loadbalancers" { "?cascade=true" } else { "" };
        self.demand("DELETE", &format!("{collection}/{id}{cascade}"), Value::Null);
    }

    /// Every page. Octavia's own links drop the filter, so it is repeated with a marker.
    #[track_caller]
    pub fn list(&self, collection: &str, filter: &str) -> Vec<Value> {
        let key = format!("{}s", singular(collection));
        let (mut all, mut marker) = (Vec::new(), String::new());
        loop {
            let page = self.demand("GET", &format!("{collection}?{filter}{marker}"), Value::Null);
            all.extend_from_slice(items(&page[&key]));
            let more = items(&page[format!("{key}_links")]).iter().any(|l| l["rel"] == "next");
            match items(&page[&key]).last() {
                Some(last) if more => marker = format!("&marker={}", text(&last["id"])),
                _ => return all,
            }
        }
    }

    /// What this project owns in a collection.
    #[track_caller]
    pub fn own(&self, collection: &str) -> Vec<Value> {
        self.list(collection, &format!("project_id={}", self.id))
    }

    /// A call that must succeed. A balancer that is busy is waited for.
    #[track_caller]
    pub fn demand(&self, method: &str, path: &str, body: Value) -> Value {
        let reply = wait_within(CLOUD_PATIENCE, &format!("{method} {path}"), || {
            let reply = send(&self.token, method, path, body.clone());
            let busy = reply.status == 409 && reply.body.to_string().contains("immutable");
            let busy = busy || reply.status == 409 && reply.body.to_string().contains("PENDING");
            thread::sleep(if busy { BREATH } else { Duration::ZERO });
            (!busy).then_some(reply)
        });
        assert!(reply.status < 300, "{method} {path}: {} {}", reply.status, reply.body);
        reply.body
    }

    /// A balancer with its `floating_ip` and `listeners`, each listener with its `pool`, and each
    /// pool with its `members` and `monitor`. None if it is pending, before or after the reading.
    pub fn tree(&self, id: &str) -> Option<Value> {
        let read = |collection: &str, id: &Value| {
            let path = format!("{collection}/{}", id.as_str()?);
            let mut reply = send(&self.token, "GET", &path, Value::Null);
            (reply.status == 200).then(|| reply.body[singular(collection)].take())
        };
        let settled = || read("loadbalancers", &id.into()).filter(|b| !is_pending(b));
        let mut balancer = settled()?;
        let mut listeners = Vec::new();
        for link in items(&balancer["listeners"]) {
            let mut listener = read("listeners", &link["id"])?;
            if let Some(mut pool) = read("pools", &listener["default_pool_id"]) {
                let members = format!("pools/{}/members", text(&pool["id"]));
                let members = items(&pool["members"]).iter().map(|m| read(&members, &m["id"]));
                pool["members"] = sorted(members.collect::<Option<_>>()?);
                pool["monitor"] = json!(read("healthmonitors", &pool["healthmonitor_id"]));
                listener["pool"] = pool;
            }
            listeners.push(listener);
        }
        balancer["listeners"] = sorted(listeners);
        balancer["pools"] = sorted(items(&balancer["pools"]).into());
        let on_port = format!("port_id={}", text(&balancer["vip_port_id"]));
        balancer["floating_ip"] = json!(self.list("floatingips", &on_port).pop());
        // A write that began meanwhile shows in the parts before it is done.
        settled().map(|_| balancer)
    }

    #[track_caller]
    pub fn settled_tree(&self, id: &str) -> Value {
        wait_within(CLOUD_PATIENCE, "a balancer to settle", || {
            self.tree(id).or_else(|| {
                thread::sleep(BREATH);
                None
            })
        })
    }

    /// All that could leak or be harmed, by collection and id. Waits until nothing is pending.
    #[track_caller]
    pub fn snapshot(&self) -> BTreeMap<String, Value> {
        let balancers = wait_within(CLOUD_PATIENCE, "the balancers to settle", || {
            Some(self.own("loadbalancers")).filter(|all| !all.iter().any(is_pending))
        });
        let trees = balancers.iter().map(|balancer| self.settled_tree(&text(&balancer["id"])));
        let others = ["ports", "floatingips", "security-groups"].map(|c| (c, self.own(c)));
        let mut snapshot = BTreeMap::new();
        for (collection, objects) in others.into_iter().chain([("loadbalancers", trees.collect())])
        {
            // Neutron makes this group when it likes.
            for object in objects.into_iter().filter(|object| object["name"] != "default") {
                snapshot.insert(format!("{collection}/{}", text(&object["id"])), object);
            }
        }
        snapshot
    }

    /// Keeps each write to one of this project's balancers pending for so long.
    pub fn delay(&self, seconds: u32) {
        Rig::shared().tell_worker(&self.id, "delay", &seconds.to_string());
    }

    /// Keeps balancers whose names match a regular expression pending. An empty one frees them.
    pub fn hold(&self, names: &str) {
        Rig::shared().tell_worker(&self.id, "hold", names);
    }

    /// Ends pending objects whose names match in ERROR. An empty expression stops that.
    pub fn fail(&self, names: &str) {
        Rig::shared().tell_worker(&self.id, "fail", names);
    }

    /// The servers' own record of the writes that came through this project's fault proxy.
    pub fn logged_writes(&self) -> Vec<String> {
        let lines = Rig::shared().access_log(&self.name);
        assert!(!lines.is_empty(), "the access logs do not know {}", self.name);
        lines.into_iter().filter(|line| !line.starts_with("GET ")).collect()
    }

    fn log_in(name: &str) -> Self {
        let project = json!({"name": name, "domain": {"id": "default"}});
        let user = json!({"name": name, "password": name, "domain": {"id": "default"}});
        let identity = json!({"methods": ["password"], "password": {"user": user}});
        let body = json!({"auth": {"identity": identity, "scope": {"project": project}}});
        let reply = send("", "POST", "auth/tokens", body);
        assert_eq!(reply.status, 201, "logging in as {name}: {}", reply.body);
        let [id, user_id] = ["project", "user"].map(|key| text(&reply.body["token"][key]["id"]));
        Self { id, name: name.into(), user_id, token: reply.headers["x-subject-token"].clone() }
    }
}

fn grant(project: &str, user: &str, role: &str) {
    let admin = Project::admin();
    let role = text(&admin.list("roles", &format!("name={role}"))[0]["id"]);
    admin.demand("PUT", &format!("projects/{project}/users/{user}/roles/{role}"), Value::Null);
}

fn send(token: &str, method: &str, path: &str, body: Value) -> Reply {
    let (server, root) = match path.split(['/', '?']).next().unwrap_or_default() {
        "auth" | "projects" | "users" | "roles" | "OS-TRUST" => (Server::Keystone, "v3"),
        "secrets" | "containers" => (Server::Barbican, "v1"),
        "ports"
        | "floatingips"
        | "security-groups"
        | "security-group-rules"
        | "subnets"
        | "networks"
        | "quotas" => (Server::Neutron, "v2.0"),
        "lbaas" => (Server::Octavia, "v2.0"),
        _ => (Server::Octavia, "v2.0/lbaas"),
    };
    let headers = [("x-auth-token", token), ("content-type", "application/json")];
    let headers = headers.map(|(name, value)| (name.into(), value.into())).into();
    let call =
        Call { server, method: method.into(), path: format!("/{root}/{path}"), headers, body };
    Rig::shared().send(&call).must(&format!("{method} {path}"))
}

/// The key under which one object of a collection travels.
fn singular(collection: &str) -> String {
    let last = collection.rsplit('/').next().unwrap_or(collection);
    match last {
        "availabilityzones" => "availability_zone".into(),
        "availabilityzoneprofiles" => "availability_zone_profile".into(),
        _ => last.trim_end_matches('s').replace('-', "_"),
    }
}

fn is_pending(balancer: &Value) -> bool {
    text(&balancer["provisioning_status"]).starts_with("PENDING")
}

fn sorted(mut objects: Vec<Value>) -> Value {
    objects.sort_by_key(|object| (object["protocol_port"].as_u64(), text(&object["id"])));
    objects.into()
}

/// Each call costs the servers CPU that the work being waited for needs.
const BREATH: Duration = Duration::from_millis(200);
