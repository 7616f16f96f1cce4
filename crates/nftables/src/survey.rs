//! Reads what else on a node decides the fate of Service traffic. It writes nothing.
//!
//! Every function blocks, and acts on the network namespace of the calling thread.

mod bridges;
pub(crate) mod chains;

use kubelane_model::Family;
use kubelane_netlink::Error as NetlinkError;

pub use self::{
    bridges::{Bridge, bridges},
    chains::{Address, ChainName, Destination, Fate, ForeignChains, Hook},
};
use crate::{
    affinity::SHARDS,
    kernel::Kernel,
    takeover::{self, Error, cannot},
    wire::{self, inside, read_number, set::Set},
};

/// Whether packets reach both kube-proxy's rules and ours.
pub fn has_two_proxies(family: Family) -> Result<bool, Error> {
    let ours_serve = || -> Result<bool, NetlinkError> {
        let mut kernel = Kernel::open()?;
        Ok(kernel.table(family)?.is_some() && !kernel.is_raised(family, Set::Retired)?)
    };
    Ok(ours_serve().map_err(cannot("read our table"))? && takeover::kube_proxy_serves(&[family])?)
}

/// The name and the size of the first map of affinity clients that has no room for another.
/// A kernel that does not count elements has to list them, which takes seconds for a full map.
pub fn full_affinity_map(family: Family) -> Result<Option<(&'static str, u32)>, Error> {
    let find = || -> Result<_, NetlinkError> {
        let mut kernel = Kernel::open()?;
        for map in (0..SHARDS).map(Set::Clients) {
            let names = [(wire::TABLE, wire::TABLE_NAME), (wire::SET_NAME, map.name())];
            let request = wire::query(wire::family_number(family), libc::NFT_MSG_GETSET, 0, &names);
            let size = kernel.get(&request, |set| read_number(&inside(&set, SET_DESC), DESC_SIZE));
            let Some(size) = size? else { continue };
            // Clients expire all the time, so a map that overflows is seldom full to the last place.
            if kernel.count_or_list(family, map)? >= size - size / 100 {
                return Ok(Some((map.name(), size)));
            }
        }
        Ok(None)
    };
    find().map_err(cannot("count the clients with affinity"))
}

// Attribute numbers of linux/netfilter/nf_tables.h.
const SET_DESC: u16 = 9;
const DESC_SIZE: u16 = 1;
