//! Services, slices and nodes in compact form; change tracking; routing. No I/O and no clock.

mod abilities;
mod action;
mod address;
mod checkout;
mod claims;
mod event;
mod name;
mod object;
mod packed;
mod review;
mod route;
mod router;
#[cfg(feature = "samples")]
pub mod samples;
mod select;
mod text;
mod tracker;

pub use abilities::{Abilities, Affinity, ClientAddress};
pub use action::{Action, Harm};
pub use address::{Backend, Family, Frontend, Protocol, parse_cidr, parse_ip};
pub use checkout::{Checkout, UdpChange, Update};
pub use event::{Change, Event};
pub use name::Name;
pub use object::{
    Endpoint, Node, NodeHint, Policy, Service, ServiceCidr, ServicePort, Slice, SlicePort,
};
pub use review::{PortReview, Review, Reviewer, Standing};
pub use route::{
    Detector, Forwarding, Kind, Masquerading, Origin, Path, Placement, PortRoutes, Problem, Route,
    ServiceRoutes, Target,
};
pub use select::{IgnoredHints, MAX_BACKENDS, MAX_PAIRS, Omission, Reason, Selection};
pub use text::escape;
pub use tracker::Tracker;
