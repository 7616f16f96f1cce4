//! Machines, scale sets, and their network interfaces.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    id::{self, Kind},
    network::{self, VERSION},
    pool::{self, JOINED},
    refusal::Result,
    resource::{Resource, keep, link, remove},
    store::Store,
};

pub fn accept_nic(store: &Store, nic: &mut Value, old: &Value) -> Result {
    let id = nic.id().to_owned();
    nic["kind"] = "Regular".into();
    nic.fill(json!({
        "dnsSettings": {
            "dnsServers": [], "appliedDnsServers": [], "internalDomainNameSuffix": "simulated.invalid",
        },
        "enableAcceleratedNetworking": false, "vnetEncryptionSupported": false,
        "enableIPForwarding": false, "disableTcpStateTracking": false, "hostedWorkloads": [],
        "tapConfigurations": [], "nicType": "Standard", "allowPort25Out": true,
        "defaultOutboundConnectivityEnabled": false, "auxiliaryMode": "None", "auxiliarySku": "None",
    }));
    demand!(!nic.list(CONFIGS).is_empty(), "NicMustHaveIpConfiguration", "{id} has no address.");
    for (index, config) in nic.list_mut(CONFIGS).iter_mut().enumerate() {
        config.fill(json!({"primary": index == 0}));
        store.follow(config, "publicIPAddress", Kind::PublicIp)?;
        let before = old.child(CONFIGS, config.name()).map_or(&[][..], |old| old.list(JOINED));
        for joined in config.list_mut(JOINED) {
            *joined = match before.iter().find(|pool| pool.key() == joined.key()) {
                Some(known) => known.clone(),
                None => link(store.resolve(joined, Kind::Pool, &id)?.id()),
            };
        }
    }
    let configs: Vec<_> = nic.list(CONFIGS).iter().collect();
    pool::check_joined(
        store,
        &configs,
        &id,
        "NetworkInterfaceUsesMultipleLoadBalancersOfSameType",
    )?;
    network::assign_addresses(store, nic, old, CONFIGS)
}

pub fn accept_machine(store: &mut Store, machine: &mut Value, old: &Value) -> Result {
    overlay(machine, old);
    remove(machine, "identity");
    machine.fill(json!({"vmId": store.guid(), "timeCreated": CREATED, "instanceView": running()}));
    for nic in machine.at("networkProfile")["networkInterfaces"].items() {
        store.resolve(nic, Kind::Nic, machine.id())?;
        store.amend(nic.id(), |nic| nic.fill(json!({"macAddress": "00-00-5E-00-53-00"})));
    }
    Ok(())
}

/// Instances are made from the model, and do not follow its later changes.
pub fn accept_scale_set(store: &mut Store, set: &mut Value, old: &Value) -> Result {
    overlay(set, old);
    set.fill(json!({
        "orchestrationMode": "Uniform", "singlePlacementGroup": true, "uniqueId": store.guid(),
        "doNotRunExtensionsOnOverprovisionedVMs": false, "platformFaultDomainCount": 5,
        "timeCreated": CREATED,
    }));
    set["sku"]["tier"] = "Standard".into();
    let id = set.id().to_owned();
    let Some(profile) = set.pointer_mut("/properties/virtualMachineProfile/networkProfile") else {
        return Ok(());
    };
    accept_profile(store, profile, &id)?;
    let is_spread = set.at("singlePlacementGroup") == false || set["zones"].items().len() > 1;
    for joined in ip_configurations(set).flat_map(|config| config.list(JOINED)) {
        demand!(
            !is_spread || store.find(id::top(joined.id())).is_some_and(Resource::is_standard),
            "VMScaleSetCannotReferenceLoadbalancerWhenLargeScaleOrCrossAZ",
            "{id} spans placement groups or zones, so it cannot use a basic load balancer."
        );
    }
    if set.at("orchestrationMode") != "Uniform" {
        return Ok(());
    }
    let capacity = |set: &Value| set["sku"]["capacity"].as_u64().unwrap_or(0).min(1000);
    for index in capacity(old)..capacity(set) {
        let mut instance = instance_of(set, index, store.guid());
        accept_instance(store, &mut instance, &Value::Null)?;
        store.insert(instance, "Succeeded");
    }
    Ok(())
}

pub fn accept_instance(store: &mut Store, instance: &mut Value, old: &Value) -> Result {
    overlay(instance, old);
    if !old.is_null() {
        instance["name"] = old["name"].clone();
        remove(instance, "tags");
        keep(instance, old, "networkProfile");
    }
    let id = instance.id().to_owned();
    accept_profile(store, &mut instance["properties"][PROFILE], id::top(&id))?;
    for model in instance.at(PROFILE)[NICS].items() {
        let id = format!("{id}/networkInterfaces/{}", model.name());
        let mut nic = json!({
            "id": id, "name": model.name(), "type": Kind::InstanceNic.type_name(),
            "properties": {
                CONFIGS: model.at(CONFIGS), "primary": model.at("primary"),
                "virtualMachine": link(instance.id()),
            },
        });
        for config in nic.list_mut(CONFIGS) {
            config["id"] = format!("{id}/{CONFIGS}/{}", config.name()).into();
        }
        accept_nic(store, &mut nic, store.find(&id).unwrap_or(&Value::Null))?;
        store.insert(nic, "Succeeded");
    }
    Ok(())
}

/// A probe by which a scale set judges its instances must be in use by a rule.
pub fn check_health_probes(store: &Store) -> Result {
    for set in store.all(Kind::ScaleSet) {
        let probe = set.at("virtualMachineProfile")["networkProfile"]["healthProbe"].id();
        demand!(
            probe.is_empty()
                || store
                    .find(probe)
                    .is_some_and(|found| !found.list("loadBalancingRules").is_empty()),
            "CannotUseInactiveHealthProbe",
            "{} cannot use probe {probe}, which no load balancing rule uses.",
            set.id()
        );
    }
    Ok(())
}

/// The IP configurations in a scale set's model or in an instance.
pub fn ip_configurations(holder: &Value) -> impl Iterator<Item = &Value> {
    let profiles = [&holder.at("virtualMachineProfile")["networkProfile"], holder.at(PROFILE)];
    profiles.into_iter().flat_map(configurations_in)
}

/// The scale set or availability set that an IP configuration is in, or else its interface.
pub fn set_of<'a>(store: &'a Store, config: &'a str) -> &'a str {
    let top = id::top(config);
    let machine = store.find(top).and_then(|nic| store.find(nic.at("virtualMachine").id()));
    machine.and_then(|machine| machine.at("availabilitySet")["id"].as_str()).unwrap_or(top)
}

fn accept_profile(store: &Store, profile: &mut Value, set: &str) -> Result {
    for nic in profile[NICS].as_array_mut().into_iter().flatten() {
        nic.fill(json!({
            "enableAcceleratedNetworking": false, "disableTcpStateTracking": false,
            "dnsSettings": {"dnsServers": []},
        }));
        for config in nic.list_mut(CONFIGS) {
            config.fill(json!({VERSION: "IPv4"}));
        }
    }
    let configs: Vec<_> = configurations_in(profile).collect();
    demand!(!configs.is_empty(), "InvalidParameter", "The network profile of {set} is empty.");
    let mut versions = BTreeMap::new();
    for config in &configs {
        for joined in config.list(JOINED) {
            let other = versions.insert(joined.key(), config.at(VERSION));
            demand!(
                other.is_none_or(|other| other == config.at(VERSION)),
                pool::MIXED_FAMILIES,
                "All IP configurations of {set} in pool {} must have the same version.",
                joined.id()
            );
        }
    }
    pool::check_joined(store, &configs, set, "VMScaleSetCannotUseMultipleLoadBalancersOfSameType")
}

fn configurations_in(profile: &Value) -> impl Iterator<Item = &Value> {
    profile[NICS].items().iter().flat_map(|nic| nic.list(CONFIGS))
}

fn instance_of(set: &Value, index: u64, guid: String) -> Value {
    let (id, model) =
        (format!("{}/virtualMachines/{index}", set.id()), set.at("virtualMachineProfile"));
    let nics = model["networkProfile"][NICS].items().iter();
    let nics: Vec<_> =
        nics.map(|nic| link(&format!("{id}/networkInterfaces/{}", nic.name()))).collect();
    let mut instance = json!({
        "id": id, "name": format!("{}_{index}", set.name()), "type": Kind::Instance.type_name(),
        "location": set["location"], "instanceId": index.to_string(),
        "sku": {"name": set["sku"]["name"], "tier": "Standard"},
        "properties": {
            "latestModelApplied": true, "modelDefinitionApplied": "VirtualMachineScaleSet",
            "resilientVMDeletionStatus": "Disabled", "vmId": guid, "timeCreated": CREATED,
            "hardwareProfile": {"vmSize": set["sku"]["name"]}, "instanceView": running(),
            "networkProfile": {"networkInterfaces": nics},
            PROFILE: {NICS: model["networkProfile"][NICS]},
        },
    });
    if let Some(prefix) = model["osProfile"]["computerNamePrefix"].as_str() {
        let digits =
            (0..6).rev().filter_map(|n| char::from_digit((index / 36u64.pow(n) % 36) as u32, 36));
        instance.set(
            "osProfile",
            json!({"computerName": format!("{prefix}{}", String::from_iter(digits))}),
        );
    }
    instance
}

/// Unlike the network provider, compute keeps what a PUT leaves out. Lists are replaced whole.
fn overlay(new: &mut Value, old: &Value) {
    if let (Value::Object(new), Value::Object(old)) = (new, old) {
        for (key, before) in old {
            overlay(new.entry(key).or_insert_with(|| before.clone()), before);
        }
    }
}

fn running() -> Value {
    json!({"statuses": [
        {"code": "ProvisioningState/succeeded", "level": "Info", "displayStatus": "Provisioning succeeded"},
        {"code": "PowerState/running", "level": "Info", "displayStatus": "VM running"},
    ]})
}

pub const CREATED: &str = "2026-01-01T00:00:00Z";
const CONFIGS: &str = "ipConfigurations";
const NICS: &str = "networkInterfaceConfigurations";
const PROFILE: &str = "networkProfileConfiguration";
