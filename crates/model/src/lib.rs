//! Services, EndpointSlices and Nodes in compact form; change tracking; the choice of backends; and
//! the words in which every back end describes a change. No I/O and no clock.

mod address;
mod address_filter;
mod capabilities;
mod change_set;
mod claims;
pub mod diff;
mod event;
mod hash;
mod limits;
mod lookup;
mod name;
mod object;
mod packed;
pub mod plan;
mod pools;
mod resolve;
mod review;
#[cfg(feature = "samples")]
pub mod samples;
mod scheduler;
mod select;
mod shares;
mod split;
mod splitters;
mod state;
mod text;
mod tracker;

pub use address::{Backend, Family, Frontend, Protocol, parse_cidr, parse_ip};
pub use capabilities::{Affinity, Capabilities, ClientAddress};
pub use change_set::{ChangeSet, HealthCheck, HealthCheckChanges, Trigger, UdpChange, Update};
pub use event::{Delta, Event};
pub use hash::{HASH_SEED, HASH_SLOTS, hash_slot};
pub use limits::{
    MAX_BAD_ANNOTATIONS, MAX_FRONTENDS, MAX_PARTS, MAX_PORT_RANGES, MAX_RANGE_PAIRS, MAX_SPLITTERS,
    MAX_TURNS, RANGE_STEP, stored_length,
};
pub use lookup::{Lookup, Route};
pub use name::Name;
pub use object::{
    Endpoint, Node, NodeHint, Part, Policy, PortRange, Service, ServiceCidr, ServicePort, Slice,
    SlicePort,
};
pub use plan::{Action, Harm};
pub use pools::{DEFAULT_HASH_TABLES, ROUND_ROBIN_COUNTERS};
pub use review::{PortReview, Review, Reviewer, Standing};
pub use scheduler::Scheduler;
pub use select::{IgnoredHints, MAX_BACKENDS, MAX_PAIRS, Omission, Reason, Selection};
pub use state::{
    Detector, Forwarding, FrontendState, Kind, Lack, Masquerading, Origin, Path, Placement,
    PortState, Problem, ServiceState, Target,
};
pub use text::{at_most, escape, printable, quote, shell_quote, shorten};
pub use tracker::Tracker;
