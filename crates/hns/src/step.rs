//! The steps of a plan.

use std::{fmt, net::IpAddr};

use kubelane_model::{Frontend, Name};

use crate::{Balancer, Endpoint, Guid, Role, pace::Subject, plan::Place};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Deletes the `old` ones first, since HNS may allow an address only once.
    WriteEndpoint {
        ip: IpAddr,
        old: Vec<Guid>,
        new: Endpoint,
    },
    WriteBalancer {
        service: Name,
        role: Role,
        way: Way,
        new: Balancer,
    },
    DeleteBalancer {
        id: Guid,
        frontend: Frontend,
        role: Role,
    },
    DeleteEndpoint {
        id: Guid,
        ip: IpAddr,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Create,
    Modify(Guid),
    /// Delete and create, back to back.
    Replace(Guid),
}

impl Step {
    pub(crate) fn place(&self) -> Place {
        match self {
            Self::WriteEndpoint { ip, .. } | Self::DeleteEndpoint { ip, .. } => Place::Address(*ip),
            Self::WriteBalancer { new, .. } => Place::Frontend(new.shape.frontend),
            Self::DeleteBalancer { frontend, .. } => Place::Frontend(*frontend),
        }
    }

    pub(crate) fn subject(&self) -> Subject {
        match self {
            Self::WriteEndpoint { ip, .. } => Subject::Endpoint(*ip),
            Self::WriteBalancer { new, .. } => Subject::Balancer(new.shape.frontend),
            Self::DeleteBalancer { id, .. } | Self::DeleteEndpoint { id, .. } => {
                Subject::Removal(*id)
            }
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WriteEndpoint { old, new, .. } if old.is_empty() => write!(f, "create {new}"),
            Self::WriteEndpoint { new, .. } => write!(f, "replace {new}"),
            Self::WriteBalancer { service, way, new, .. } => {
                let verb = match way {
                    Way::Create => "create",
                    Way::Modify(_) => "modify",
                    Way::Replace(_) => "replace",
                };
                write!(f, "{verb} load balancer of {service}: {new}")
            }
            Self::DeleteBalancer { frontend, .. } => write!(f, "delete load balancer {frontend}"),
            Self::DeleteEndpoint { ip, .. } => write!(f, "delete remote endpoint {ip}"),
        }
    }
}
