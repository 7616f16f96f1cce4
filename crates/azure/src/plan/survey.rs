//! An index of the balancers: each frontend, its address, and who uses it.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use kubelane_controller::Service;
use kubelane_model::Family;
use kubelane_rest::Error;
use serde_json::Value;

use crate::{
    arm::ResourceId,
    json::{Body, leaf, same},
    names,
    observed::{Found, Resource},
    scope::{PUBLIC_IPS, Scope},
    tags::{LAST_FRONTEND, SERVICES},
};

pub struct Survey<'a> {
    pub balancers: &'a Found,
    pub frontends: Vec<Frontend<'a>>,
    /// Every Service that has or wants a balancer, by stamp.
    pub services: BTreeMap<String, &'a Service>,
    /// The frontends that bear a stamp, or carry a rule that does.
    by_stamp: BTreeMap<String, BTreeSet<usize>>,
    /// By the id of the public IP, in lower case.
    by_public_ip: BTreeMap<String, usize>,
    by_address: BTreeMap<IpAddr, usize>,
    /// By the names of the balancer and the frontend, in lower case.
    by_name: BTreeMap<(String, String), usize>,
    /// By the name of the balancer, in lower case.
    pools: BTreeMap<&'a str, Pools<'a>>,
    /// For each resource group and Service, the names of the public IPs whose tag lists it.
    tagged: RefCell<BTreeMap<String, BTreeMap<String, Vec<String>>>>,
}

/// A balancer's pools by name, in lower case, each with the rules of every kind that use it.
pub type Pools<'a> = BTreeMap<String, (&'a Value, Vec<&'a Value>)>;

pub struct Frontend<'a> {
    pub balancer: &'a Resource,
    pub body: &'a Value,
    pub stamp: String,
    pub family: Family,
    pub address: Option<IpAddr>,
    pub public_ip: Option<&'a Resource>,
    /// Why its public IP could not be read.
    pub unread: Option<Error>,
    /// Its load balancing rules, each with its stamp.
    pub rules: Vec<(String, &'a Value)>,
    pub nat: Vec<&'a Value>,
    pub outbound: Vec<&'a Value>,
    /// The stamp of the Service that left it as its balancer's last, which Azure does not remove.
    pub left_by: Option<String>,
}

impl<'a> Survey<'a> {
    pub fn of(scope: &Scope<'a>) -> Result<Self, Error> {
        let balancers = scope.balancers()?;
        let frontends: Vec<_> = balancers.values().flat_map(|lb| frontends(scope, lb)).collect();
        let (mut by_stamp, mut by_public_ip) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeMap::new());
        let (mut by_address, mut by_name) = (BTreeMap::new(), BTreeMap::new());
        for (index, frontend) in frontends.iter().enumerate() {
            frontend.address.inspect(|address| _ = by_address.entry(*address).or_insert(index));
            by_name.insert(key(&frontend.balancer.id, frontend.name()), index);
            for stamp in frontend.users().chain([&frontend.stamp]).chain(&frontend.left_by) {
                by_stamp.entry(stamp.clone()).or_default().insert(index);
            }
            by_public_ip.extend(frontend.public_ip.map(|ip| (lower(&ip.id), index)));
        }
        let services = scope.cluster.services.iter().map(|s| (names::stamp(s), &**s)).collect();
        let pools = balancers.iter().map(|(name, lb)| (name.as_str(), pools(&lb.body))).collect();
        let tagged = RefCell::default();
        Ok(Self {
            balancers,
            frontends,
            services,
            by_stamp,
            by_public_ip,
            by_address,
            by_name,
            pools,
            tagged,
        })
    }

    pub fn stamped(&self, stamp: &str) -> impl Iterator<Item = &Frontend<'a>> {
        self.by_stamp.get(stamp).into_iter().flatten().map(|index| &self.frontends[*index])
    }

    pub fn holder(&self, public_ip: &ResourceId) -> Option<&Frontend<'a>> {
        self.by_public_ip.get(&lower(public_ip)).map(|index| &self.frontends[*index])
    }

    pub fn at(&self, address: IpAddr) -> Option<&Frontend<'a>> {
        self.by_address.get(&address).map(|index| &self.frontends[*index])
    }

    pub fn frontend(&self, balancer: &ResourceId, name: &str) -> Option<&Frontend<'a>> {
        self.by_name.get(&key(balancer, name)).map(|index| &self.frontends[*index])
    }

    /// A pool, and the rules that use it.
    pub fn pool(&self, balancer: &ResourceId, name: &str) -> Option<(&'a Value, &[&'a Value])> {
        let (balancer, name) = key(balancer, name);
        self.pools.get(&*balancer)?.get(&name).map(|(body, users)| (*body, users.as_slice()))
    }

    /// Those of a resource group's public IPs whose tag lists the Service.
    pub fn tagged(&self, all: &'a Found, service: &Service) -> Vec<&'a Resource> {
        let Some(first) = all.values().next() else { return Vec::new() };
        let mut groups = self.tagged.borrow_mut();
        let index = groups.entry(first.id.group().to_lowercase()).or_insert_with(|| {
            let mut index = BTreeMap::<_, Vec<_>>::new();
            for (name, ip) in all {
                for listed in SERVICES.of(&ip.body).split(',') {
                    index.entry(listed.trim().to_ascii_lowercase()).or_default().push(name.clone());
                }
            }
            index
        });
        let names = index.get(service.name.as_str()).into_iter().flatten();
        names.filter_map(|name| all.get(name)).collect()
    }

    /// Whether this is the stamp of a Service that the cluster does not have.
    pub fn is_gone(&self, stamp: &str) -> bool {
        names::is_stamp(stamp) && !self.services.contains_key(stamp)
    }

    pub fn balancer(&self, name: &str) -> Option<&'a Resource> {
        self.balancers.get(&name.to_ascii_lowercase())
    }

    /// How a rule is named to people: by its Service, if there is one.
    pub fn describe(&self, rule: &Value) -> String {
        match self.services.get(&names::stamp_of(rule.name())) {
            Some(service) => format!("Service {}", service.name),
            None => format!("rule {}", rule.name()),
        }
    }
}

impl Frontend<'_> {
    pub fn name(&self) -> &str {
        self.body.name()
    }

    pub fn id(&self) -> ResourceId {
        self.balancer.id.child(FRONTENDS, self.name())
    }

    pub fn is_on(&self, balancer: &ResourceId) -> bool {
        same(self.balancer.id.name(), balancer.name())
    }

    pub fn is_internal(&self) -> bool {
        !self.body.property("subnet").is_null()
    }

    pub fn users(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().map(|(stamp, _)| stamp)
    }

    /// Whether it is only there because its balancer needs one.
    pub fn is_spare(&self) -> bool {
        self.left_by.is_some() && self.is_only_for(&BTreeSet::new())
    }

    /// Whether no one but the bearers of `stamps` uses it.
    pub fn is_only_for(&self, stamps: &BTreeSet<String>) -> bool {
        self.nat.is_empty() && self.outbound.is_empty() && self.users().all(|s| stamps.contains(s))
    }
}

/// The names of the pools that a rule of any kind refers to.
pub fn pools_of(rule: &Value) -> impl Iterator<Item = &str> {
    let several = rule.items(POOLS).iter().map(|pool| leaf(pool.id()));
    several.chain([rule.target(POOL)]).filter(|name| !name.is_empty())
}

pub fn pools(balancer: &Value) -> Pools<'_> {
    let named = |pool| (Body::name(pool).to_ascii_lowercase(), (pool, Vec::new()));
    let mut all: Pools = balancer.items(POOLS).iter().map(named).collect();
    for rule in [RULES, OUTBOUND_RULES, NAT_RULES].into_iter().flat_map(|key| balancer.items(key)) {
        for name in pools_of(rule).map(str::to_ascii_lowercase).collect::<BTreeSet<_>>() {
            all.entry(name).and_modify(|(_, users)| users.push(rule));
        }
    }
    all
}

/// The stamp of the Service that left a balancer last, and the frontend that had to stay.
pub fn last_frontend(balancer: &Value) -> Option<(&str, &str)> {
    LAST_FRONTEND.of(balancer).split_once('/')
}

/// Names a child of a balancer.
pub fn key(balancer: &ResourceId, name: &str) -> (String, String) {
    (balancer.name().to_ascii_lowercase(), name.to_ascii_lowercase())
}

/// Whether a pool's members are interfaces. Azure may list the members of either kind of pool in
/// both ways, but gives no address for an interface.
pub fn has_interfaces(pool: &Value) -> bool {
    let addresses = pool.items(POOL_ADDRESSES);
    !pool.items(POOL_INTERFACES).is_empty()
        && (addresses.is_empty() || addresses.iter().any(|member| address_of(member).is_none()))
}

/// The family of a public IP, a frontend or an IP configuration. Azure's default is IPv4.
pub fn family_of(body: &Value) -> Family {
    let keys = ["publicIPAddressVersion", "privateIPAddressVersion"];
    let v6 = keys.iter().any(|key| body.says(key, "IPv6"));
    address_of(body).map_or(if v6 { Family::V6 } else { Family::V4 }, Family::of)
}

pub fn address_of(body: &Value) -> Option<IpAddr> {
    ["ipAddress", "privateIPAddress"].iter().find_map(|key| body.text(key).parse().ok())
}

fn frontends<'a>(scope: &Scope<'a>, balancer: &'a Resource) -> impl Iterator<Item = Frontend<'a>> {
    let last = last_frontend(&balancer.body);
    let frontend = |body: &'a Value| {
        let id = ResourceId::parse(body.property("publicIPAddress").id());
        let read = id.map_or(Ok(None), |id| scope.confirm(PUBLIC_IPS, &id));
        let public_ip = read.clone().unwrap_or_default();
        let source = public_ip.map_or(body, |ip| &ip.body);
        let frontend = Frontend {
            balancer,
            body,
            stamp: names::stamp_of(body.name()),
            family: family_of(source),
            address: address_of(source),
            public_ip,
            unread: read.err(),
            rules: Vec::new(),
            nat: Vec::new(),
            outbound: Vec::new(),
            left_by: last
                .filter(|(_, name)| same(name, body.name()))
                .map(|(stamp, _)| stamp.into()),
        };
        (body.name().to_ascii_lowercase(), frontend)
    };
    let mut all: BTreeMap<_, _> = balancer.body.items(FRONTENDS).iter().map(frontend).collect();
    for key in [RULES, NAT_RULES, "inboundNatPools", OUTBOUND_RULES] {
        for rule in balancer.body.items(key) {
            for target in rule.items(FRONTENDS).iter().chain([rule.property(FRONTEND)]) {
                let Some(frontend) = all.get_mut(&leaf(target.id()).to_ascii_lowercase()) else {
                    continue;
                };
                match key {
                    RULES => frontend.rules.push((names::stamp_of(rule.name()), rule)),
                    OUTBOUND_RULES => frontend.outbound.push(rule),
                    _ => frontend.nat.push(rule),
                }
            }
        }
    }
    all.into_values()
}

fn lower(id: &ResourceId) -> String {
    id.as_str().to_ascii_lowercase()
}

pub const FRONTENDS: &str = "frontendIPConfigurations";
pub const FRONTEND: &str = "frontendIPConfiguration";
pub const POOLS: &str = "backendAddressPools";
pub const POOL: &str = "backendAddressPool";
pub const RULES: &str = "loadBalancingRules";
pub const PROBES: &str = "probes";
pub const NAT_RULES: &str = "inboundNatRules";
pub const OUTBOUND_RULES: &str = "outboundRules";
/// The interfaces in a pool, and the addresses.
pub const POOL_INTERFACES: &str = "backendIPConfigurations";
pub const POOL_ADDRESSES: &str = "loadBalancerBackendAddresses";
