//! Keeps another program's standing DNAT rule from [retiring](crate::layout::retirement) our table.
//!
//! To the rules, whoever translates a cluster IP ahead of them is kube-proxy. A running proxy knows
//! better, since it can read those rules. It notes their addresses in the table ahead of time,
//! because a proxy that is killed has no chance to.

use std::{collections::BTreeSet, net::IpAddr};

use kubelane_model::Family;

use crate::{
    Proxier,
    apply::set_addresses,
    element::Single,
    plane::State,
    survey::ForeignChains,
    takeover::{Error, cannot},
    wire::set::Set,
};

impl Proxier {
    /// Leaves in [`Set::Diverted`] the cluster IPs that other programs' rules translate now.
    pub fn note_diverted_addresses(&self, family: Family) -> Result<(), Error> {
        let named = ForeignChains::diverted_addresses(family)?;
        let State { kernel, tables, .. } = &mut *self.lock();
        let Some(table) = &tables[family as usize] else { return Ok(()) };
        let is_cluster_ip =
            |ip: &IpAddr| table.cache.contents.singles.contains(&Single::ClusterIp(*ip));
        let diverted = BTreeSet::from_iter(named.into_iter().filter(is_cluster_ip));
        set_addresses(kernel, family, Set::Diverted, &diverted)
            .map_err(cannot(format!("write the {family} table")))
    }
}
