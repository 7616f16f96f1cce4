//! Takeover, against rules made by the real iptables and nft programs in private namespaces.
//! These take root, or `unshare -Ur`.
#![cfg(target_os = "linux")]

mod firewalls;
mod ipvs;
mod node;
mod removal;
mod static_chains;
