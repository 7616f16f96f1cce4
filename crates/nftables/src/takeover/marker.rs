//! Lets Calico see that the node's Services are in nftables.
//!
//! With `nftablesMode: Auto`, Felix asks every few seconds whether the table `kube-proxy` has a chain
//! (`KubeProxyNftablesEnabledFn`). If that changes it restarts, and may move the node's policies to
//! iptables. So beside Calico that table stays, with one empty chain that no packet reaches.

use kubelane_model::{Action, Family, plan::Change};
use kubelane_netlink::{Error as NetlinkError, flags::CREATE};

use super::{
    Error, keyword,
    nft::{Batch, ForeignTables},
    remove::{OWN_TABLE, Removal},
};
use crate::wire::CHAIN_NAME;

/// For `nftables` mode, after a reboot or a flush. Returns whether it wrote the marker.
pub fn mark_for_calico(family: Family) -> Result<bool, Error> {
    let plan = |tables: &mut ForeignTables| {
        Ok(Vec::from_iter((has_calico(tables)? && !tables.has_table(OWN_TABLE)?).then_some(write)))
    };
    Ok(!ForeignTables::transact(family, "write the table that Calico looks for", plan)?.is_empty())
}

/// The marker that a takeover would leave now or, if `also_marks`, that [`mark_for_calico`] would write.
pub fn plan_marker(family: Family, also_marks: bool) -> Result<Option<Change>, Error> {
    let is_due = ForeignTables::read(family, "look for Calico", |tables| {
        let is_replaced = has_kube_proxys_table(tables)?;
        let is_missing = is_replaced || !tables.has_table(OWN_TABLE)?;
        Ok(is_replaced && is_wanted(tables)? || also_marks && is_missing && has_calico(tables)?)
    })?;
    let change = Change::new(Action::Create, "table", format!("{} {OWN_TABLE}", keyword(family)));
    Ok(is_due.then(|| change.detail("with one empty chain, by which Calico knows nftables mode")))
}

/// Returns whether it was there. A table that kube-proxy has filled again loses only our chain.
pub fn remove_marker(family: Family) -> Result<bool, Error> {
    let plan = |tables: &mut ForeignTables| {
        let removal = match has_kube_proxys_table(tables)? {
            true => Removal::Chain { table: OWN_TABLE, chain: CHAIN },
            false => Removal::OwnTable { leaves_marker: false },
        };
        Ok(Vec::from_iter(tables.chain(OWN_TABLE, CHAIN)?.and(Some(removal))))
    };
    Ok(!ForeignTables::transact(family, "remove the table that Calico looks for", plan)?.is_empty())
}

/// Felix is on iptables for as long as it has not seen the table.
fn has_calico(tables: &mut ForeignTables) -> Result<bool, NetlinkError> {
    Ok(is_wanted(tables)? || tables.chain("filter", "cali-INPUT")?.is_some())
}

/// Whether Felix is on nftables.
pub(super) fn is_wanted(tables: &mut ForeignTables) -> Result<bool, NetlinkError> {
    tables.has_table("calico")
}

/// Whether the table `kube-proxy` is there, and is more than the marker.
pub(super) fn has_kube_proxys_table(tables: &mut ForeignTables) -> Result<bool, NetlinkError> {
    Ok(tables.has_table(OWN_TABLE)?
        && (tables.chain(OWN_TABLE, CHAIN)?.is_none()
            || tables.chain(OWN_TABLE, "nat-prerouting")?.is_some()))
}

pub(super) fn write(batch: &mut Batch) {
    batch.add(libc::NFT_MSG_NEWTABLE, CREATE, OWN_TABLE, |_| {});
    batch.add(libc::NFT_MSG_NEWCHAIN, CREATE, OWN_TABLE, |chain| {
        chain.string(CHAIN_NAME, CHAIN);
    });
}

const CHAIN: &str = "replaced-by-kubelane";
