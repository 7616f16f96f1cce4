//! What can be known about a node's data plane from its Node object, for `explain`.

use std::net::IpAddr;

use kubelane_hns::Version;
use kubelane_model::{Capabilities, Node};

use crate::platform::{Native, Platform};

const WINDOWS_NOUNS: (&str, &str) = ("Windows node", "HNS");

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// `nftables` or `hns`.
    pub name: &'static str,
    /// What messages call such a node, and what holds its rules.
    pub nouns: (&'static str, &'static str),
    pub capabilities: Capabilities,
    pub serves_ipv6: bool,
    /// The system that the capabilities were guessed from, if they depend on its release.
    pub guessed_from: Option<&'static str>,
}

/// That of every node that no label sets apart.
impl Default for Profile {
    fn default() -> Self {
        Self {
            name: "nftables",
            nouns: ("node", "the kernel"),
            capabilities: Capabilities::default(),
            serves_ipv6: true,
            guessed_from: None,
        }
    }
}

impl Profile {
    /// The label selector for the Nodes that do not have the default.
    pub const OTHER_NODES: &str = "kubernetes.io/os=windows";

    pub fn of_node<'a>(label: impl Fn(&str) -> Option<&'a str>, node: &Node) -> Self {
        if label("kubernetes.io/os") != Some("windows") {
            return Self::default();
        }
        let (release, version) = match label("node.kubernetes.io/windows-build") {
            Some("10.0.17763") => ("Windows Server 2019", Version(9, 5)),
            _ => ("Windows Server 2022 or later", Version(13, 0)),
        };
        let has_ipv6 = node.internal_ips.iter().chain(&node.external_ips).any(IpAddr::is_ipv6);
        Self {
            name: "hns",
            nouns: WINDOWS_NOUNS,
            capabilities: version.capabilities(),
            serves_ipv6: has_ipv6 && version.has_ipv6(),
            guessed_from: Some(release),
        }
    }

    /// HNS serves no IPv6 on an overlay, and no Node object tells the type of its network.
    pub fn may_lack_ipv6(&self) -> bool {
        self.name == "hns" && self.serves_ipv6
    }

    /// A Node that has no labels gets the default, and so may be any host.
    pub fn may_be_this_host(&self) -> bool {
        self.name == Native::NAME || *self == Self::default()
    }

    /// For the node that is this host: asks its data plane, and keeps the guess if that fails.
    pub fn confirm(&mut self) {
        if let Ok(capabilities) = Native::capabilities() {
            (self.name, self.capabilities, self.guessed_from) = (Native::NAME, capabilities, None);
            if self.name == "hns" {
                self.nouns = WINDOWS_NOUNS;
            }
        }
    }
}
