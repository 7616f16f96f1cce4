//! Where Azure may act in more than one way, or nobody has confirmed how it acts.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Behaviour {
    /// How long each operation runs.
    pub write_delay: Duration,
    /// `Retry-After`, in seconds, on an operation that has not ended.
    pub poll_after: Option<u32>,
    /// Deletions are followed by `Location` alone.
    pub polls_by_location: bool,
    pub page_size: usize,
    pub limits: Option<Limits>,
    pub sends_rate_headers: bool,
    /// A write that meets a running one cancels it. Otherwise it gets a 429.
    pub cancels_overlap: bool,
    /// The network provider honours `If-None-Match`, and `If-Match` on deletions and absent things.
    pub honours_all_conditions: bool,
    /// A balancer's PUT sets its pools' addresses. Otherwise only a pool's own PUT does.
    pub balancer_sets_addresses: bool,
    /// A pool can be removed from under machines' interfaces, as in 2019. Never from a scale set's.
    pub drops_pools_of_machines: bool,
    /// Rules come back with `backendAddressPools` beside `backendAddressPool`.
    pub lists_rule_pools: bool,
    /// Group names in IDs, and tag keys, come back in another case.
    pub changes_case: bool,
    /// A refusal whose code is unconfirmed has another, and names no resource.
    pub vague_refusals: bool,
    pub rules_per_nic: usize,
    pub public_ip_quota: usize,
    /// The region's zones.
    pub zones: Vec<&'static str>,
    /// Tags that an Azure Policy sets on every write.
    pub policy_tags: Vec<(&'static str, &'static str)>,
    /// Lists lag: they leave out each resource whose ID holds this text, in lower case.
    pub unlisted: Option<String>,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            write_delay: Duration::ZERO,
            poll_after: None,
            polls_by_location: false,
            page_size: 100,
            limits: Some(Limits::DOCUMENTED),
            sends_rate_headers: true,
            cancels_overlap: true,
            honours_all_conditions: true,
            balancer_sets_addresses: true,
            drops_pools_of_machines: true,
            lists_rule_pools: true,
            changes_case: false,
            vague_refusals: false,
            rules_per_nic: 300,
            public_ip_quota: 1000,
            zones: vec!["3", "1", "2"],
            policy_tags: Vec::new(),
            unlisted: None,
        }
    }
}

impl Behaviour {
    /// Every open question, answered the other way.
    pub fn contrary() -> Self {
        Self {
            polls_by_location: true,
            page_size: 7,
            sends_rate_headers: false,
            cancels_overlap: false,
            honours_all_conditions: false,
            balancer_sets_addresses: false,
            drops_pools_of_machines: false,
            lists_rule_pools: false,
            changes_case: true,
            vague_refusals: true,
            rules_per_nic: 299,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub reads: Bucket,
    pub writes: Bucket,
    pub deletes: Bucket,
}

impl Limits {
    pub const DOCUMENTED: Self = Self {
        reads: Bucket { size: 250.0, per_second: 25.0 },
        writes: Bucket { size: 200.0, per_second: 10.0 },
        deletes: Bucket { size: 200.0, per_second: 10.0 },
    };
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub size: f64,
    pub per_second: f64,
}
