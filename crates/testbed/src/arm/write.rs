//! What a PUT or a DELETE does to the store. The caller undoes one that is refused.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    Refusal,
    balancer::{self, POOLS},
    compute,
    id::{self, Kind},
    links, network, pool, private_link, public_ip,
    refusal::Result,
    resource::{Resource, children, remove},
    security,
    store::Store,
};

/// Stores the body, in the state of a running operation.
pub fn put(store: &mut Store, id: &str, mut body: Value) -> Result {
    check_shape(&mut body)?;
    if id::kind(id).is_embedded() {
        body["name"] = id::name(id).into();
        return put_child(store, id, Some(body));
    }
    put_whole(store, id, body, None)
}

/// Starts a deletion, which [`finish`] ends. A child goes at once.
pub fn delete(store: &mut Store, id: &str) -> Result {
    let resource = store.get(id)?;
    match id::kind(id) {
        kind if kind.is_embedded() => return put_child(store, id, None),
        Kind::PublicIp => public_ip::check_unused(resource)?,
        Kind::Balancer => balancer::check_unused(store, resource)?,
        Kind::PrivateLink => private_link::check_unused(resource)?,
        Kind::Network => resource.list("subnets").iter().try_for_each(network::check_unused)?,
        _ => {
            for field in ["virtualMachine", "subnets", "publicIPAddresses"] {
                demand!(
                    resource.at(field).is_null(),
                    "InUseResourceCannotBeDeleted",
                    "{id} is in use."
                );
            }
        }
    }
    store.touch(id, Some("Deleting"));
    Ok(())
}

/// Ends the running operation on a resource well.
pub fn finish(store: &mut Store, id: &str) {
    let Some(resource) = store.find(id).cloned() else { return };
    let kind = id::kind(id);
    if resource.at("provisioningState") == "Deleting" {
        store.remove(id);
        match kind {
            Kind::Balancer => pool::leave(store, |pool| id::same(id::top(pool.id()), id)),
            Kind::Endpoint => private_link::disconnect(store, resource.id()),
            Kind::PrivateLink => {
                private_link::balancers(&resource).for_each(|id| store.touch(id, None))
            }
            _ => {}
        }
        return relink(store, &resource);
    }
    store.touch(id, Some("Succeeded"));
    match kind {
        Kind::PublicIp | Kind::Prefix => public_ip::allocate(store, id),
        Kind::Instance => store.touch(id::top(id), None),
        _ => {}
    }
}

/// A child's PUT or DELETE is an edit of its parent.
fn put_child(store: &mut Store, id: &str, child: Option<Value>) -> Result {
    let (kind, name) = (id::kind(id), id::name(id));
    let mut parent = store.get(id::parent(id))?.clone();
    let field = id::name(kind.type_name());
    let mut list = parent.list(field).to_vec();
    let place = list.iter().position(|other| id::same(other.name(), name));
    list.splice(place.map_or(list.len()..list.len(), |place| place..place + 1), child);
    parent.set(field, list);
    if kind == Kind::Connection {
        store.insert(parent, "Updating");
        return Ok(());
    }
    put_whole(store, id::parent(id), parent, Some(name))
}

fn put_whole(store: &mut Store, id: &str, mut new: Value, child: Option<&str>) -> Result {
    let kind = id::kind(id);
    let old = match kind {
        Kind::Instance => store.get(id)?.clone(),
        _ => store.find(id).cloned().unwrap_or_default(),
    };
    identify(store, id, &mut new, &old)?;
    name_children(&mut new)?;
    accept_tags(store, &mut new, &old)?;
    for (key, value) in &store.behaviour.policy_tags {
        if let Some(tags) = new["tags"].as_object_mut() {
            tags.retain(|known, _| !id::same(known, key));
        }
        new["tags"][*key] = (*value).into();
    }
    match kind {
        Kind::Balancer => balancer::accept(store, &mut new, &old, child)?,
        Kind::PublicIp => public_ip::accept(store, &mut new, &old)?,
        Kind::Prefix => public_ip::accept_prefix(&mut new, &old)?,
        Kind::SecurityGroup => security::accept(&mut new)?,
        Kind::Network => network::accept(store, &mut new, &old)?,
        Kind::Nic => compute::accept_nic(store, &mut new, &old)?,
        Kind::PrivateLink => private_link::accept(store, &mut new, &old)?,
        Kind::Endpoint => private_link::accept_endpoint(store, &mut new)?,
        Kind::Machine => compute::accept_machine(store, &mut new, &old)?,
        Kind::ScaleSet => compute::accept_scale_set(store, &mut new, &old)?,
        Kind::Instance => compute::accept_instance(store, &mut new, &old)?,
        Kind::AvailabilitySet => {}
        _ => return Err(Refusal::new(405, "MethodNotAllowed", format!("{id} cannot be written."))),
    }
    let state = if old.is_null() && kind.is_compute() { "Creating" } else { "Updating" };
    store.insert(new.clone(), state);
    for gone in old.list(POOLS).iter().filter(|pool| new.child(POOLS, pool.name()).is_none()) {
        pool::leave(store, |pool| pool.key() == gone.key());
    }
    relink(store, &new);
    if !matches!(kind, Kind::PublicIp | Kind::SecurityGroup) {
        pool::check_members(store)?;
        compute::check_health_probes(store)?;
        private_link::check_pools(store)?;
    }
    Ok(())
}

fn relink(store: &mut Store, changed: &Value) {
    // Addresses come by the hundred, and most point at nothing.
    if id::kind(changed.id()) != Kind::PublicIp || !changed.at("publicIPPrefix").is_null() {
        links::relink(store);
    }
}

/// Writes the fields that say which resource this is, and where.
fn identify(store: &mut Store, id: &str, new: &mut Value, old: &Value) -> Result {
    let (kind, group) = (id::kind(id), store.group(id)?.id());
    if old.is_null() {
        check_name(id::name(id), id)?;
        new["id"] = format!("{group}/providers/{}/{}", kind.type_name(), id::name(id)).into();
        new["name"] = id::name(id).into();
    } else {
        (new["id"], new["name"]) = (old["id"].clone(), old["name"].clone());
    }
    new["type"] = kind.type_name().into();
    if kind != Kind::Instance {
        let location = new["location"].text().replace(' ', "").to_lowercase();
        demand!(!location.is_empty(), "LocationRequired", "The location property is required.");
        let stays = old.is_null() || old["location"] == location;
        demand!(stays, "InvalidResourceLocation", "{id} already exists in another location.");
        demand!(
            old.is_null() || old["extendedLocation"] == new["extendedLocation"],
            "InvalidExtendedLocation",
            "{id} already exists in another extended location."
        );
        new["location"] = location.into();
    }
    if !kind.is_compute() {
        let guid = old.at("resourceGuid").as_str().map_or_else(|| store.guid(), Into::into);
        new.set("resourceGuid", guid);
    }
    Ok(())
}

fn name_children(parent: &mut Value) -> Result {
    let id = parent.id().to_owned();
    for field in children(&id) {
        let mut names = BTreeSet::new();
        for child in parent.list_mut(field) {
            let name = child.name().to_owned();
            let own = format!("{id}/{field}/{name}");
            demand!(child.is_object(), "InvalidRequestFormat", "{field} of {id} holds {child}.");
            if id::kind(&id) != Kind::Pool {
                check_name(&name, &own)?;
            }
            demand!(
                names.insert(name.to_lowercase()),
                "DuplicateResourceName",
                "Resource {id} has two child resources with the same name ({name})."
            );
            child["id"] = own.into();
            child.fill(json!({"provisioningState": "Updating"}));
            name_children(child)?;
        }
    }
    Ok(())
}

fn check_name(name: &str, id: &str) -> Result {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let plain = name.chars().all(|c| word(c) || c == '.' || c == '-');
    demand!(
        plain
            && name.len() <= 80
            && name.starts_with(char::is_alphanumeric)
            && name.ends_with(word),
        "InvalidResourceName",
        "Resource name {name} of {id} is invalid. The name can be up to 80 characters long."
    );
    Ok(())
}

fn accept_tags(store: &Store, new: &mut Value, old: &Value) -> Result {
    let Some(Value::Object(tags)) = remove(new, "tags") else { return Ok(()) };
    demand!(tags.len() <= 50, "TooManyTags", "{} has over 50 tags.", new.id());
    new["tags"] = json!({});
    for (mut key, value) in tags {
        let fits = value.as_str().is_some_and(|text| text.chars().count() <= 256);
        demand!(
            fits,
            "InvalidTagValueLength",
            "The value of tag {key} must be text of at most 256 characters."
        );
        demand!(
            !key.is_empty() && !key.contains(['<', '>', '%', '&', '\\', '?', '/']),
            "InvalidTagNameCharacters",
            "The tag name '{key}' is empty or has reserved characters."
        );
        demand!(new.tag(&key).is_none(), "DuplicateTagName", "The tag {key} is given twice.");
        let known = old["tags"].get(&key).is_some();
        if let Some(first) = key.get_mut(..1).filter(|_| store.behaviour.changes_case && !known) {
            first.make_ascii_uppercase();
        }
        new["tags"][key] = value;
    }
    Ok(())
}

/// Drops nulls, and refuses a body whose objects are something else.
fn check_shape(body: &mut Value) -> Result {
    fn check(value: &mut Value) -> Result {
        match value {
            Value::Array(items) => items.iter_mut().try_for_each(check),
            Value::Object(fields) => {
                fields.retain(|_, value| !value.is_null());
                for (key, value) in fields.iter_mut().filter(|(key, _)| *key != "tags") {
                    let fits = value.is_object() || !["properties", "sku"].contains(&key.as_str());
                    // An image's SKU is text.
                    let image = key == "sku" && value.is_string();
                    demand!(fits || image, "InvalidRequestFormat", "{key} cannot be {value}.");
                    check(value)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
    let fits = body.is_object() && !body["sku"].is_string();
    demand!(fits, "InvalidRequestContent", "The request content is not a resource.");
    check(body)
}
