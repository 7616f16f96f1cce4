//! The part of HNS that a plan looks at, so that a change costs in proportion to itself.

use std::{collections::BTreeSet, net::IpAddr};

use kubelane_model::Frontend;

use crate::{observed::Observed, wanted::Wanted};

#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub frontends: BTreeSet<Frontend>,
    pub addresses: BTreeSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Frontend(Frontend),
    Address(IpAddr),
    /// Every plan looks at it.
    Node,
}

impl Scope {
    pub fn len(&self) -> usize {
        self.frontends.len() + self.addresses.len()
    }

    pub fn holds(&self, place: Place) -> bool {
        match place {
            Place::Frontend(frontend) => self.frontends.contains(&frontend),
            Place::Address(ip) => self.addresses.contains(&ip),
            Place::Node => true,
        }
    }

    pub fn add(&mut self, other: Self) {
        self.frontends.extend(other.frontends);
        self.addresses.extend(other.addresses);
    }

    /// Adds the load balancers that list the addresses, or should.
    pub fn widen(&mut self, wanted: &Wanted, observed: &Observed) {
        let services: BTreeSet<_> =
            self.addresses.iter().flat_map(|ip| wanted.users(*ip)).collect();
        self.frontends.extend(services.into_iter().flat_map(|name| wanted.frontends_of(name)));
        let endpoints = self.addresses.iter().flat_map(|ip| observed.endpoints_at(*ip));
        let shapes =
            endpoints.flat_map(|(id, _)| observed.users(id)).map(|id| observed.balancer(id).shape);
        self.frontends.extend(shapes.flatten().map(|shape| shape.frontend));
    }
}
