//! What stands in for a value that cannot be read.
//!
//! cloud-provider-openstack takes its default for a flag, a number or a word that it cannot
//! parse, so Services with such values are in use. Their balancer keeps the setting that it has.
//! With no balancer there is nothing to keep, and a default could be the opposite of what was
//! meant, as for `internal: "True"`, so then the value is a fault.

use super::annotations::Invalid;
use crate::{
    resources::{Listener, Monitor, Pool, Tree},
    scope::{Scope, published},
};

/// The settings that a Service has on its balancer.
#[derive(Clone, Copy)]
pub struct Present<'t> {
    /// A TCP one if there is any, since only those show every setting.
    pub listener: &'t Listener,
    pub pool: Option<&'t Pool>,
    pub monitor: Option<&'t Monitor>,
    /// None if no address tells.
    pub internal: Option<bool>,
}

impl<'t> Present<'t> {
    pub fn of(scope: &Scope<'_>, tree: &'t Tree) -> Option<Self> {
        let listener = scope.listeners(tree).into_iter().min_by_key(|l| l.socket())?;
        let is_vip = |address: &_| tree.balancer.vips().any(|(vip, _)| vip == *address);
        let internal = match (&tree.floating, &published(scope.service)[..]) {
            (Some(_), _) => Some(false),
            (None, []) => None,
            (None, addresses) => Some(addresses.iter().all(is_vip)),
        };
        let monitor = scope.pools(tree).into_iter().find_map(|pool| pool.monitor.as_ref());
        Some(Self { listener, pool: tree.pool_of(listener), monitor, internal })
    }
}

/// The values that could not be read.
#[derive(Clone, Debug, Default)]
pub struct Misread {
    /// With any of these, nothing changes but members and narrowed access.
    pub faults: Vec<Invalid>,
    /// For these the present setting stands in.
    pub kept: Vec<Invalid>,
}

impl Misread {
    pub fn need<T: Default>(&mut self, read: Result<T, Invalid>) -> T {
        self.or_keep(read, None)
    }

    pub fn or_keep<T: Default>(&mut self, read: Result<T, Invalid>, present: Option<T>) -> T {
        read.unwrap_or_else(|invalid| {
            if present.is_some() { &mut self.kept } else { &mut self.faults }.push(invalid);
            present.unwrap_or_default()
        })
    }
}
