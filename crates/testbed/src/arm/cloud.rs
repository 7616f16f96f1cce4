//! The resources and their running operations. Tests act on it directly, as another writer would.

use std::time::Instant;

use serde_json::{Value, json};

use super::{
    Behaviour, Refusal, SUBSCRIPTION,
    id::{self, Kind},
    links, pool,
    refusal::Result,
    resource::{Resource, remove, unstamp},
    security,
    store::Store,
    write,
};

/// An ID here may be short: `loadBalancers/web` is in the cluster's group (see [`full_id`]).
#[derive(Default)]
pub struct Cloud {
    pub(super) store: Store,
    pub(super) operations: Vec<Operation>,
    pub(super) nodes: Vec<Value>,
}

impl Cloud {
    pub fn behaviour(&mut self) -> &mut Behaviour {
        &mut self.store.behaviour
    }

    /// The Node object of each machine, in order of creation.
    pub fn nodes(&self) -> Vec<Value> {
        self.nodes.clone()
    }

    /// Null if it is absent.
    pub fn get(&self, id: &str) -> Value {
        self.store.find(&full_id(id)).cloned().unwrap_or_default()
    }

    /// Everything of a type such as `loadBalancers`, in any group.
    pub fn all(&self, type_name: &str) -> Vec<Value> {
        self.store.all(id::kind(&full_id(type_name))).cloned().collect()
    }

    /// A PUT that has ended when this returns. The location is filled in.
    pub fn try_put(&mut self, id: &str, mut body: Value) -> Result<Value> {
        let id = full_id(id);
        if body["location"].is_null() && !id::kind(&id).is_embedded() {
            body["location"] = super::LOCATION.into();
        }
        self.at_once(&id, |store| write::put(store, &id, body))?;
        Ok(self.get(&id))
    }

    #[track_caller]
    pub fn put(&mut self, id: &str, body: Value) -> Value {
        match self.try_put(id, body) {
            Ok(resource) => resource,
            Err(refusal) => panic!("cannot put {id}: {refusal:?}"),
        }
    }

    #[track_caller]
    pub fn edit(&mut self, id: &str, change: impl FnOnce(&mut Value)) -> Value {
        let mut resource = self.get(id);
        assert!(!resource.is_null(), "there is no {id} to edit");
        change(&mut resource);
        self.put(id, resource)
    }

    pub fn try_delete(&mut self, id: &str) -> Result {
        let id = full_id(id);
        self.at_once(&id, |store| write::delete(store, &id))
    }

    /// Sets a `provisioningState`, such as `Failed`.
    pub fn set_state(&mut self, id: &str, state: &str) {
        self.store.touch(&full_id(id), Some(state));
    }

    /// Takes a name, or the ID of a group in any subscription.
    pub fn add_group(&mut self, group: &str) {
        let id = match group.starts_with('/') {
            true => group.into(),
            false => format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{group}"),
        };
        self.store.insert(json!({"id": id, "name": id::name(&id)}), "");
    }

    /// The resources, one a line, without what ARM computes. `~` stands for the cluster's group.
    pub fn dump(&self) -> String {
        let lines = self.store.everything().map(|(_, resource)| {
            let mut resource = resource.clone();
            unstamp(&mut resource);
            remove(&mut resource, "type");
            resource.unset("defaultSecurityRules");
            links::strip(&mut resource);
            format!("{resource}\n").replace(&providers(), "~")
        });
        lines.collect()
    }

    /// Replaces all resources with those of a [dump](Self::dump).
    pub fn load(&mut self, dump: &str) -> serde_json::Result<()> {
        let text = dump.replace("\"~", &format!("\"{}", providers()));
        let resources = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
        let resources = resources.collect::<serde_json::Result<Vec<_>>>()?;
        self.operations.iter_mut().for_each(|operation| operation.ends = None);
        self.store.remove("");
        for mut resource in resources {
            let kind = id::kind(resource.id());
            resource["type"] = kind.type_name().into();
            if kind == Kind::SecurityGroup {
                resource.set("defaultSecurityRules", security::default_rules());
            }
            let state = resource.at("provisioningState").text().to_owned();
            self.store.insert(resource, &state);
        }
        links::relink(&mut self.store);
        self.find_nodes();
        // Past the numbers that the dump's addresses were made from.
        self.store.serial += 10_000;
        Ok(())
    }

    /// Whether no operation is running.
    pub fn is_idle(&self) -> bool {
        self.operations.iter().all(|operation| operation.ends.is_none())
    }

    /// Ends every running operation now.
    pub fn hurry(&mut self) {
        let running = self.operations.iter_mut().filter_map(|operation| operation.ends.as_mut());
        running.for_each(|ends| *ends = Instant::now());
        self.advance();
    }

    /// Makes a change, whole or not at all, and returns the number of its operation.
    pub(super) fn begin(
        &mut self,
        id: &str,
        change: impl FnOnce(&mut Store) -> Result,
    ) -> Result<usize> {
        let before = self.store.clone();
        if let Err(refusal) = change(&mut self.store) {
            self.store = before;
            return Err(refusal);
        }
        if let Some(running) = self.running(id) {
            let message = "Operation was canceled: it was superseded by another operation.";
            let code = "CanceledAndSupersededDueToAnotherOperation";
            let details = json!([{"code": code, "message": message}]);
            running.ends = None;
            running.error = Some(Refusal::new(409, "Canceled", message).with_details(details));
        }
        let ends = Some(Instant::now() + self.store.behaviour.write_delay);
        self.operations.push(Operation { target: target(id).into(), ends, error: None });
        Ok(self.operations.len() - 1)
    }

    pub(super) fn running(&mut self, id: &str) -> Option<&mut Operation> {
        let on_it = |operation: &&mut Operation| id::same(&operation.target, target(id));
        self.operations.iter_mut().filter(|operation| operation.ends.is_some()).find(on_it)
    }

    /// Ends the operations whose time has come.
    pub(super) fn advance(&mut self) {
        let now = Instant::now();
        for number in 0..self.operations.len() {
            if self.operations[number].ends.is_some_and(|ends| ends <= now) {
                self.end(number);
            }
        }
    }

    pub(super) fn end(&mut self, number: usize) {
        let operation = &mut self.operations[number];
        operation.ends = None;
        match operation.error {
            // What was asked for stays, as the goal that ARM did not reach.
            Some(_) => self.store.touch(&operation.target, Some("Failed")),
            None => write::finish(&mut self.store, &operation.target),
        }
    }

    pub(super) fn migrate(&mut self, balancer: &str, pools: &[Value]) -> Result {
        self.at_once(balancer, |store| {
            for name in pools {
                pool::migrate(store, &format!("{balancer}/backendAddressPools/{}", name.text()))?;
            }
            links::relink(store);
            Ok(())
        })
    }

    fn at_once(&mut self, id: &str, change: impl FnOnce(&mut Store) -> Result) -> Result {
        self.begin(id, change).map(|number| self.end(number))
    }
}

pub(super) struct Operation {
    target: String,
    /// None once it has ended.
    pub ends: Option<Instant>,
    /// How it ended, or will.
    pub error: Option<Refusal>,
}

/// Completes an ID such as `loadBalancers/web`, which is in the cluster's group.
pub fn full_id(id: &str) -> String {
    if id.starts_with('/') {
        return id.into();
    }
    let compute = id.starts_with("virtualMachine") || id.starts_with("availabilitySets");
    format!("{}.{}/{id}", providers(), if compute { "Compute" } else { "Network" })
}

fn providers() -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{}/providers/Microsoft", super::GROUP)
}

/// The resource that an operation on `id` keeps busy.
fn target(id: &str) -> &str {
    if id::kind(id).is_embedded() { id::parent(id) } else { id }
}
