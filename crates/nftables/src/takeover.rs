//! Takes a node over from kube-proxy, with no other program.
//!
//! Every function blocks, and acts on the network namespace of the calling thread.

mod affinity;
mod firewall;
mod ipvs;
pub(crate) mod legacy;
mod marker;
pub(crate) mod nft;
pub(crate) mod remove;
pub(crate) mod rule;
mod static_chains;

use std::{fmt, io, path::PathBuf};

pub use affinity::plan_clients;
pub use firewall::{FirewallWarning, firewall_warnings};
pub use ipvs::Ipvs;
use kubelane_model::{
    Action, Family, Frontend,
    plan::{Change, KUBE_PROXYS_RULES},
};
use kubelane_netlink::Error as NetlinkError;
pub use marker::{mark_for_calico, plan_marker, remove_marker};
pub use nft::keyword;
pub use static_chains::{BackEnd, Revision, StaticChain, StaticChains};

/// Removes kube-proxy's Service rules from nftables, iptables-nft and legacy iptables.
///
/// Call it once our own tables serve: whatever kube-proxy stops translating falls through to them,
/// so every state on the way is safe. After an error, calling it again finishes the job.
pub fn remove_kube_proxy(families: &[Family]) -> Result<Removed, Error> {
    let mut removed = Removed::default();
    let mut failure = None;
    // Traffic moves in the first two stages; the last only frees memory, and is the slow one.
    let from_legacy = |family, removed: &mut _| legacy::remove(family, removed, false);
    for stage in [remove::unhook, from_legacy, remove::sweep] {
        for &family in families {
            // A back end that is stuck must not keep the others' stale rules in force.
            failure = failure.or(stage(family, &mut removed).err());
        }
    }
    failure.map_or(Ok(removed), Err)
}

/// What [`remove_kube_proxy`] would remove now.
pub fn plan_removal(families: &[Family]) -> Result<Removed, Error> {
    let mut removed = Removed::default();
    for &family in families {
        remove::count_all(family, &mut removed)?;
        legacy::remove(family, &mut removed, true)?;
    }
    Ok(removed)
}

/// Whether packets reach kube-proxy's rules, or its virtual servers.
pub fn kube_proxy_serves(families: &[Family]) -> Result<bool, Error> {
    Ok(rules_are_in_force(families)? || ipvs::device()?.is_some())
}

/// In iptables-nft it reads only the built-in chains.
fn rules_are_in_force(families: &[Family]) -> Result<bool, Error> {
    let mut found = Removed::default();
    for &family in families {
        remove::count_hooks(family, &mut found)?;
        legacy::remove(family, &mut found, true)?;
    }
    Ok(found.was_in_force())
}

/// What [`remove_kube_proxy`] removed. It prints as one line.
#[derive(Debug, Default, PartialEq)]
pub struct Removed {
    /// The families whose nftables table `kube-proxy` was deleted.
    pub tables: Vec<Family>,
    pub iptables_nft: Counts,
    pub iptables_legacy: Counts,
}

impl Removed {
    /// Whether nothing was written.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether packets were reaching kube-proxy's rules.
    pub fn was_in_force(&self) -> bool {
        self.tables.len() + self.iptables_nft.jumps + self.iptables_legacy.jumps > 0
    }

    /// `loss` says what kube-proxy's iptables mode serves, and the new settings do not.
    pub fn changes(&self, loss: Option<&str>) -> Vec<Change> {
        let about = |name| Change::new(Action::Delete, KUBE_PROXYS_RULES, name);
        let table = |family: &Family| about(format!("table {} kube-proxy", keyword(*family)));
        let mut changes: Vec<_> = self.tables.iter().map(table).collect();
        for (name, counts) in [("nft", self.iptables_nft), ("legacy", self.iptables_legacy)] {
            if counts == Counts::default() {
                continue;
            }
            let mut parts = vec![format!("chains: {}, jumps: {}", counts.chains, counts.jumps)];
            if counts.emptied > 0 {
                parts.push(format!("emptied, since others jump to them: {}", counts.emptied));
            }
            parts.extend(loss.map(String::from));
            let change = about(format!("iptables-{name}")).detail(parts.join("; "));
            changes.push(change.cutting(loss.is_some()));
        }
        changes
    }
}

impl fmt::Display for Removed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |change: &Change| match change.detail.as_str() {
            "" => format!("nftables {}", change.name),
            detail => format!("{} rules ({detail})", change.name),
        };
        let parts: Vec<_> = self.changes(None).iter().map(part).collect();
        f.write_str(&if parts.is_empty() { "nothing".into() } else { parts.join(", ") })
    }
}

/// What went from one iptables back end, over all families.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// Rules of built-in chains that led to the Service chains.
    pub jumps: usize,
    pub chains: usize,
    /// Chains that stay, with no rules, because another program's rule jumps to them.
    pub emptied: usize,
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.jumps += other.jumps;
        self.chains += other.chains;
        self.emptied += other.emptied;
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the proxy is stopping, so the next start moves the rest of IPVS's connections")]
    Stopping,
    #[error("IPVS does not let go of the connections to {server}")]
    Remembered { server: Frontend },
    #[error("cannot {action}: another program keeps changing the rules")]
    Contended { action: String },
    #[error("another program has held {} for too long", path.display())]
    Locked { path: PathBuf },
    #[error("cannot {action}")]
    Io { action: String, source: io::Error },
    #[error("cannot {action}")]
    Netlink { action: String, source: NetlinkError },
}

/// For `map_err`: says what was tried.
pub(crate) fn cannot(action: impl ToString) -> impl Fn(NetlinkError) -> Error {
    move |source| Error::Netlink { action: action.to_string(), source }
}
