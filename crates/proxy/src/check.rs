//! Whether this node's kernel or HNS holds what some Services need, and what else on the node breaks
//! their traffic. It writes nothing.

use std::{collections::BTreeSet, net::IpAddr};

use kubelane_daemon::logs::chain;
use kubelane_model::{Action, Name, ServiceState, diff::kind, plan::Change};

use crate::{
    config::Config,
    platform::{Native, Platform},
    preflight::Topic,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Comparison {
    Read {
        /// A sentence for each.
        differences: Vec<String>,
        /// The Service's backends that failover has ejected. That is no difference.
        ejected: BTreeSet<IpAddr>,
    },
    /// The proxy has written nothing here.
    Absent(String),
    Unreadable(String),
}

/// An answer for each Service, from one read of the data plane. They must be resolved for this node
/// and its capabilities. It blocks.
pub fn check(services: &[ServiceState]) -> Vec<Comparison> {
    if services.is_empty() {
        return Vec::new();
    }
    Native::check(services)
        .unwrap_or_else(|error| vec![Comparison::Unreadable(chain(&error)); services.len()])
}

/// Looks at the node around the proxy: its bridges, firewalls, other programs' DNAT, the room in its
/// tables, and a second proxy. The Services must be resolved for this node. It judges the node as it
/// is now, whether or not Kubelane runs there, and it blocks.
pub fn check_node(config: &Config, services: &[&ServiceState]) -> NodeCheck {
    Native::check_node(config, services)
}

#[derive(Debug, Default)]
pub struct NodeCheck {
    pub obstacles: Vec<Obstacle>,
    pub unchecked: Vec<Unchecked>,
}

/// Something on the node that breaks Service traffic, or some of it.
#[derive(Clone, Debug)]
pub struct Obstacle {
    pub kind: ObstacleKind,
    /// This and the fix are whole sentences.
    pub message: String,
    pub fix: String,
    /// To run on the node. It shows more, or is the fix.
    pub command: Option<String>,
    /// Those that it hurts. Empty if it hurts every connection of the node.
    pub services: BTreeSet<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ObstacleKind {
    BridgeNetfilter,
    Hairpin,
    Firewall,
    ForeignDnat,
    ConntrackFull,
    AffinityFull,
    SecondProxy,
}

/// A check that could not be made. It has two phrases, as in `not checked: WHAT: WHY`.
#[derive(Debug)]
pub struct Unchecked {
    pub topic: Topic,
    pub what: String,
    pub why: String,
}

/// Logs what a repair found, in the words that `explain` would have used.
pub(crate) fn log_drift(changes: &[Change]) {
    for of_service in changes.chunk_by(|a, b| a.service == b.service) {
        let service = of_service[0].service.as_ref().map(tracing::field::display);
        tracing::info!(service, "repaired drift: {}", sentences(of_service).join("; "));
    }
}

/// Says what is wrong, given the change that would fix it.
fn sentence(change: &Change) -> String {
    let Change { action, kind, name, detail, added, removed, .. } = change;
    let noun = match (*kind, action) {
        (kind::FRONTEND, Action::Create) => return format!("{name} is not served"),
        (kind::FRONTEND, Action::Update) => return format!("{name} has damaged or stray entries"),
        (kind::FRONTEND, Action::Delete) if removed.is_empty() => {
            return format!("{name} is left over");
        }
        (kind::FRONTEND, Action::Delete) => {
            return format!("{name} should not be served, and leads to {}", list(removed));
        }
        (kind::DUPLICATES, _) => return format!("{name} has {detail}"),
        (kind::CLUSTER_IP, _) => return format!("{name} is not known as a cluster IP"),
        (kind::SOURCE_RANGES, Action::Create) => {
            return format!("{name} admits every client, and should admit only {}", list(added));
        }
        (kind::OUTSIDE_BACKENDS, Action::Create) => {
            return format!("{name} does not keep outside clients to this node's backends");
        }
        (kind::SOURCE_RANGES, Action::Delete) => {
            return format!("{name} has source ranges, and should admit every client");
        }
        (kind::OUTSIDE_BACKENDS, Action::Delete) => {
            return format!("{name} keeps outside clients to this node's backends, and should not");
        }
        (kind::AFFINITY | kind::SCHEDULER | kind::SHARES, Action::Update)
            if !added.is_empty() && !removed.is_empty() =>
        {
            return format!("{name} has {kind} {}, and should have {}", list(removed), list(added));
        }
        (kind::SHARES, _) => "share",
        (kind::PORT_RANGES, _) => "range",
        (kind::BACKENDS, _) => "backend",
        (kind::OUTSIDE_BACKENDS, _) => "outside clients' backend",
        (kind::SOURCE_RANGES, _) => "source range",
        (kind::AFFINITY, _) => "affinity",
        (kind::FORWARDING, _) => "",
        _ => return format!("the {kind} {name} is out of date"),
    };
    let clause = |verb, items: &[String]| match (noun, items.len()) {
        (_, 0) => None,
        ("", _) => Some(format!("{verb} {}", list(items))),
        (_, 1) => Some(format!("{verb} the {noun} {}", list(items))),
        _ => Some(format!("{verb} the {noun}s {}", list(items))),
    };
    let clauses = [clause("lacks", added), clause("should not have", removed)];
    format!("{name} {}", Vec::from_iter(clauses.into_iter().flatten()).join(", and "))
}

/// The sentences for one Service's changes. Of a frontend that is missing, the rest goes unsaid.
pub(crate) fn sentences(changes: &[Change]) -> Vec<String> {
    let groups = changes.chunk_by(|a, b| a.name == b.name);
    let told = groups.flat_map(|all| if all[0].kind == kind::FRONTEND { &all[..1] } else { all });
    told.map(sentence).collect()
}

pub(crate) fn list(items: &[String]) -> String {
    kubelane_model::at_most(MAX_NAMED, items)
}

const MAX_NAMED: usize = 8;
