//! All that a planner may look at. Asking for something not yet read notes it for reading.

use std::{cell::RefCell, collections::BTreeSet};

use kubelane_controller::Cluster;
use kubelane_rest::{Error, ErrorKind};
use serde_json::{Value, json};

use crate::{
    arm::ResourceId,
    json::{field, same},
    observed::{Found, Observed, Read, Resource},
    settings::{PoolType, Settings, Sku},
};

pub struct Scope<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Cluster,
    observed: &'a Observed,
    unread: RefCell<BTreeSet<Read>>,
}

impl<'a> Scope<'a> {
    pub fn new(settings: &'a Settings, cluster: &'a Cluster, observed: &'a Observed) -> Self {
        Self { settings, cluster, observed, unread: RefCell::default() }
    }

    /// What was asked for in vain. A plan made without it is void.
    pub fn unread(&self) -> Vec<Read> {
        self.unread.borrow().iter().cloned().collect()
    }

    pub fn list(&self, collection: &ResourceId) -> Result<&'a Found, Error> {
        self.answer(self.observed.reading(collection), || Read::List(collection.clone()))
    }

    /// Reads one resource alone, which needs no right to its neighbours.
    pub fn get(&self, id: &ResourceId) -> Result<Option<&'a Resource>, Error> {
        Ok(self.answer(self.observed.reading(id), || Read::One(id.clone()))?.values().next())
    }

    /// Looks for a resource in the list of its group.
    pub fn find(&self, kind: &str, id: &ResourceId) -> Result<Option<&'a Resource>, Error> {
        let found = self.list(&ResourceId::collection(id.subscription(), id.group(), kind))?;
        Ok(found.get(&id.name().to_ascii_lowercase()))
    }

    /// As [`Self::find`], but a resource that the list lacks is asked for by name.
    pub fn confirm(&self, kind: &str, id: &ResourceId) -> Result<Option<&'a Resource>, Error> {
        if let Some(found) = self.find(kind, id)? {
            return Ok(Some(found));
        }
        match self.answer(self.observed.named(id), || Read::Named(id.clone())) {
            // Nothing can have a name that Azure refuses.
            Err(error) if error.kind() != ErrorKind::Invalid => Err(error),
            _ => Ok(None),
        }
    }

    /// The zones of a new public IP or internal frontend.
    pub fn zones(&self) -> Result<&'a [String], Error> {
        let Settings { extended_location, azure_stack, .. } = self.settings;
        if !self.is_standard() || extended_location.is_some() || *azure_stack {
            return Ok(&[]);
        }
        self.answer(self.observed.zones.as_ref(), || Read::Zones(self.settings.location.clone()))
            .map(Vec::as_slice)
    }

    pub fn balancers(&self) -> Result<&'a Found, Error> {
        self.list(&self.network_list(&self.settings.load_balancer_resource_group, BALANCERS))
    }

    pub fn public_ips(&self, group: &str) -> Result<&'a Found, Error> {
        self.list(&self.network_list(group, PUBLIC_IPS))
    }

    pub fn links(&self, group: &str) -> Result<&'a Found, Error> {
        self.list(&ResourceId::collection(&self.settings.subscription_id, group, LINKS))
    }

    pub fn security_group(&self) -> Result<Option<&'a Resource>, Error> {
        match self.settings.security_group_name.as_str() {
            "" => Ok(None),
            name => {
                let group = &self.settings.security_group_resource_group;
                self.get(&self.network_id(group, SECURITY_GROUPS, name))
            }
        }
    }

    pub fn balancer_id(&self, name: &str) -> ResourceId {
        self.network_id(&self.settings.load_balancer_resource_group, BALANCERS, name)
    }

    pub fn subnet_id(&self, name: &str) -> ResourceId {
        let Settings { vnet_resource_group, vnet_name, .. } = self.settings;
        self.network_id(vnet_resource_group, NETWORKS, vnet_name).child("subnets", name)
    }

    pub fn network_id(&self, group: &str, kind: &str, name: &str) -> ResourceId {
        ResourceId::new(&self.settings.network_subscription_id, group, kind, name)
    }

    /// The start of the body of a new resource.
    pub fn located(&self) -> Value {
        let mut body = json!({ "location": self.settings.location, "properties": {} });
        if let Some(edge) = &self.settings.extended_location {
            let kind = if same(&edge.kind, "EdgeZone") { "EdgeZone" } else { &edge.kind };
            *field(&mut body, "extendedLocation") = json!({ "name": edge.name, "type": kind });
        }
        body
    }

    /// The name of the main public balancer.
    pub fn main_balancer(&self) -> &'a str {
        self.settings.load_balancer_name.as_deref().unwrap_or(&self.cluster.name)
    }

    pub fn sku(&self) -> &'static str {
        if self.is_standard() { "Standard" } else { "Basic" }
    }

    /// Azure takes a resource without a SKU for basic.
    pub fn has_our_sku(&self, body: &Value) -> bool {
        let name = body["sku"]["name"].as_str().unwrap_or("Basic");
        same(name, "Basic") != self.is_standard()
    }

    pub fn is_standard(&self) -> bool {
        self.settings.load_balancer_sku == Sku::Standard
    }

    pub fn is_multiple(&self) -> bool {
        !self.settings.multiple_load_balancers.is_empty()
    }

    pub fn has_ip_pools(&self) -> bool {
        self.settings.pool_type == PoolType::NodeIp
    }

    pub fn is_preconfigured(&self, internal: bool) -> bool {
        let settings = self.settings;
        if internal { settings.preconfigured_internal } else { settings.preconfigured_external }
    }

    fn network_list(&self, group: &str, kind: &str) -> ResourceId {
        ResourceId::collection(&self.settings.network_subscription_id, group, kind)
    }

    fn answer<T>(
        &self,
        known: Option<&'a Result<T, Error>>,
        read: impl FnOnce() -> Read,
    ) -> Result<&'a T, Error> {
        let Some(known) = known else {
            self.unread.borrow_mut().insert(read());
            return Err(Error::new(ErrorKind::Unavailable, "not read yet"));
        };
        known.as_ref().map_err(Clone::clone)
    }
}

pub const BALANCERS: &str = "Microsoft.Network/loadBalancers";
pub const PUBLIC_IPS: &str = "Microsoft.Network/publicIPAddresses";
pub const SECURITY_GROUPS: &str = "Microsoft.Network/networkSecurityGroups";
pub const NETWORKS: &str = "Microsoft.Network/virtualNetworks";
pub const INTERFACES: &str = "Microsoft.Network/networkInterfaces";
pub const LINKS: &str = "Microsoft.Network/privateLinkServices";
pub const MACHINES: &str = "Microsoft.Compute/virtualMachines";
pub const SCALE_SETS: &str = "Microsoft.Compute/virtualMachineScaleSets";
