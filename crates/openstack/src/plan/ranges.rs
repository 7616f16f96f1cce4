//! Whom the source ranges admit, and whether the cloud can hold to that.

use std::collections::BTreeSet;

use ipnet::IpNet;
use kubelane_model::Family;

use super::ensure::Planner;
use crate::features::{Driver, Feature};

impl Planner<'_> {
    /// Those of a family that is served.
    pub fn source_ranges(&self) -> BTreeSet<IpNet> {
        let families = self.families();
        if self.wanted.source_ranges.is_empty() {
            return families.into_iter().map(everyone).collect();
        }
        let ranges = self.wanted.source_ranges.iter().copied();
        ranges.filter(|range| families.contains(&Family::of(range.addr()))).collect()
    }

    /// Whether the ranges could be read, and admit anyone at all.
    pub fn can_narrow(&self) -> bool {
        self.wanted.knows_ranges && !self.source_ranges().is_empty()
    }

    pub fn is_restricted(&self) -> bool {
        !self.is_open(&self.source_ranges())
    }

    /// Says why the source ranges would not hold, if there are any.
    pub fn unenforced(&self) -> Option<String> {
        let why = self.features.lack(Feature::AllowedCidrs).filter(|_| self.is_restricted())?;
        match self.features.driver {
            Driver::Ovn if self.scope.settings.manage_security_groups => self.unguarded_node(),
            Driver::Ovn => Some("with ovn, source ranges need manage-security-groups".into()),
            _ => Some(format!("the source ranges cannot be enforced; {why}")),
        }
    }

    pub fn is_open(&self, ranges: &BTreeSet<IpNet>) -> bool {
        self.families().into_iter().all(|family| ranges.contains(&everyone(family)))
    }
}

pub fn everyone(family: Family) -> IpNet {
    IpNet::new_assert(family.unspecified(), 0)
}
