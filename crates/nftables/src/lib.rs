//! The Linux data plane: the Services' state as elements of nftables sets, and conntrack clean-up.
//!
//! | Stage | Module | Here |
//! |---|---|---|
//! | Settings | `settings` | The node's choices, for one family |
//! | Want | `layout`, `entry`, `affinity`, `schedule`, `ranges`, `port_blocks` | The fixed rules; a frontend's elements |
//! | Observe | `observe`, `ruleset`, `dump` | Chains and elements; `monitor`, `inspect` and `audit` find drift |
//! | Plan | `plan`, `step` | A step writes or deletes one element, rule, chain or set |
//! | Apply | `apply` | As few commits as fit |
//! | Drive | `plane` | [`Proxier`] syncs once, then writes only changes; `repair` undoes drift; `convert` takes over format 2; [`Heartbeat`] and `diverted` keep the table from retiring |
//! | Show | `diff` | What a sync would write, as changes that people read. `counts` reads the traffic |
//!
//! Calls go through `kernel`, in the forms of `wire`. [`takeover`] and `conntrack` tend what lies
//! outside our tables. [`Failover`] acts on connections that get no answer. [`survey`] reads what
//! else on the node can break Service traffic.
#![cfg(target_os = "linux")]

mod affinity;
mod apply;
mod audit;
mod conntrack;
mod convert;
mod counts;
mod diff;
mod diverted;
mod dump;
mod dynamic_chain;
mod element;
mod entry;
mod error;
mod failover;
mod fuzz;
mod heartbeat;
mod inspect;
mod kernel;
mod layout;
mod monitor;
mod observe;
mod plan;
mod plane;
mod port_blocks;
mod ranges;
mod rehearsal;
mod repair;
mod ruleset;
mod schedule;
mod settings;
mod step;
pub mod survey;
pub mod takeover;
mod wire;

pub use conntrack::{ConntrackCleaner, Flow, ServiceFlow, Swept, list_flows, load_conntrack};
pub use counts::{MAX_COUNTED, Outcome};
pub use diff::{Diff, Owners};
pub use error::Error;
pub use failover::{DepartureSweep, Failover, FailoverEvent, Return};
#[doc(hidden)]
pub use fuzz::fuzz;
pub use heartbeat::Heartbeat;
pub use observe::TableState;
pub use plane::{Proxier, Written};
pub use settings::{Following, Settings};
