//! Public addresses and prefixes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use kubelane_sandbox::IpNet;
use serde_json::{Value, json};

use super::{
    id::{self, Kind},
    refusal::Result,
    resource::{Resource, keep, settle_sku, spell},
    store::Store,
};

pub fn accept(store: &Store, ip: &mut Value, old: &Value) -> Result {
    let id = ip.id().to_owned();
    // Microsoft's "Upgrade a public IP address": it must be static, and attached to nothing.
    let may_upgrade = old["sku"]["name"] == "Basic"
        && old.at(METHOD) == "Static"
        && old.at("ipConfiguration").is_null();
    settle_sku(ip, if may_upgrade { &Value::Null } else { old })?;
    ip.fill(json!({
        VERSION: "IPv4", METHOD: "Dynamic", "idleTimeoutInMinutes": 4, "ipTags": [],
    }));
    spell(&mut ip["properties"][VERSION], &["IPv4", "IPv6"])?;
    spell(&mut ip["properties"][METHOD], &["Static", "Dynamic"])?;
    keep(ip, old, "ipAddress");
    keep(ip, old, "ipConfiguration");
    if ip.is_standard() {
        ip.fill(json!({"ddosSettings": {"protectionMode": "VirtualNetworkInherited"}}));
        demand!(
            ip.at(METHOD) == "Static",
            "StandardAndStaticPublicIpMustBeUsedTogether",
            "Standard sku publicIp {id} must have AllocationMethod set to Static."
        );
    } else {
        demand!(
            ip.at(VERSION) == "IPv4" || ip.at(METHOD) == "Dynamic",
            "IPv6BasicPublicIPMustBeDynamic",
            "Basic IPv6 publicIp {id} must be allocated dynamically."
        );
    }
    check_zones(store, ip, old, ip.is_standard())?;
    let prefix = store.follow(ip, "publicIPPrefix", Kind::Prefix)?;
    if old.is_null() {
        let quota = store.behaviour.public_ip_quota;
        demand!(
            store.all(Kind::PublicIp).count() < quota,
            "PublicIPCountLimitReached",
            "Cannot create more than {quota} public IP addresses for this subscription in this region."
        );
        if let Some(prefix) = prefix {
            check_prefix(store, ip, prefix)?;
        }
    } else {
        for field in [VERSION, "publicIPPrefix"] {
            let same = ip.at(field) == old.at(field);
            demand!(same, "PropertyChangeNotAllowed", "The {field} of {id} cannot be changed.");
        }
    }
    name_in_dns(store, ip)
}

pub fn accept_prefix(prefix: &mut Value, old: &Value) -> Result {
    settle_sku(prefix, old)?;
    prefix.fill(json!({VERSION: "IPv4", "prefixLength": 28, "ipTags": []}));
    keep(prefix, old, "ipPrefix");
    Ok(())
}

pub fn check_unused(ip: &Value) -> Result {
    let holder = ip.at("ipConfiguration").id();
    demand!(
        holder.is_empty(),
        "PublicIPAddressCannotBeDeleted",
        "Public IP address {} can not be deleted since it is still allocated to resource {holder}.",
        ip.id()
    );
    Ok(())
}

/// Zones are the region's, need the standard SKU, and never change.
pub fn check_zones(store: &Store, new: &Value, old: &Value, standard: bool) -> Result {
    let zones = |of: &Value| {
        let mut zones: Vec<_> = of["zones"].items().iter().map(Value::to_string).collect();
        zones.sort();
        zones
    };
    for zone in new["zones"].items() {
        let known = standard && store.behaviour.zones.contains(&zone.text());
        demand!(
            known,
            "InvalidAvailabilityZone",
            "Resource {} cannot be in zone {zone}.",
            new.id()
        );
    }
    demand!(
        old.is_null() || zones(new) == zones(old),
        "ResourceAvailabilityZonesCannotBeModified",
        "Resource {} has an existing availability zone constraint, which cannot be changed.",
        new.id()
    );
    Ok(())
}

/// Gives an address to what is due one. A dynamic address lasts while something holds it.
pub fn allocate(store: &mut Store, id: &str) {
    let serial = store.next();
    let Some(resource) = store.find(id) else { return };
    let v6 = resource.at(VERSION) == "IPv6";
    if id::kind(id) == Kind::Prefix {
        let start = nth(v6, PREFIXES + (store.all(Kind::Prefix).count() as u32) * 256);
        let block = format!("{start}/{}", resource.at("prefixLength"));
        store.amend(id, |prefix| prefix.fill(json!({"ipPrefix": block})));
    } else if resource.at(METHOD) == "Dynamic" && resource.at("ipConfiguration").is_null() {
        store.amend(id, |ip| ip.unset("ipAddress"));
    } else {
        let prefix = store.find(resource.at("publicIPPrefix").id());
        let address = prefix.and_then(|prefix| free_in(store, prefix));
        let address = address.unwrap_or(nth(v6, serial % PREFIXES));
        store.amend(id, |ip| ip.fill(json!({"ipAddress": address})));
    }
}

fn check_prefix(store: &Store, ip: &Value, prefix: &Value) -> Result {
    let (id, from) = (ip.id(), prefix.id());
    demand!(
        ip.is_standard() && ip.at(VERSION) == prefix.at(VERSION),
        "PublicIpAndPrefixDoNotMatch",
        "Public IP {id} must have the SKU and version of prefix {from}."
    );
    let size = block(prefix).map_or(0, |block| 1 << (block.max_prefix_len() - block.prefix_len()));
    let users = store.all(Kind::PublicIp).filter(|ip| ip.at("publicIPPrefix").id() == from);
    demand!(
        users.count() < size,
        "PublicIpPrefixOutOfIpAddressesForPublicIp",
        "No more IP addresses are available in prefix {from} for {id}."
    );
    Ok(())
}

fn name_in_dns(store: &Store, ip: &mut Value) -> Result {
    let label = |ip: &Value| ip.at("dnsSettings")["domainNameLabel"].text().to_owned();
    let wanted = label(ip);
    if wanted.is_empty() {
        ip.unset("dnsSettings");
        return Ok(());
    }
    let plain = wanted.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    let ends = wanted.starts_with(char::is_alphabetic) && !wanted.ends_with('-');
    demand!(
        plain && ends && (3..=63).contains(&wanted.len()),
        "InvalidDomainNameLabel",
        "The domain name label {wanted} is invalid."
    );
    let fqdn = format!("{wanted}.{}.cloudapp.azure.com", ip["location"].text());
    // One name can have an A record and an AAAA record.
    let mut rivals = store.all(Kind::PublicIp).filter(|other| other.at(VERSION) == ip.at(VERSION));
    demand!(
        !rivals.any(|other| other.id() != ip.id() && label(other) == wanted),
        "DnsRecordInUse",
        "DNS record {fqdn} is already used by another public IP."
    );
    ip["properties"]["dnsSettings"]["fqdn"] = fqdn.into();
    Ok(())
}

fn block(prefix: &Value) -> Option<IpNet> {
    prefix.at("ipPrefix").text().parse().ok()
}

fn free_in(store: &Store, prefix: &Value) -> Option<IpAddr> {
    let taken: Vec<_> = store.all(Kind::PublicIp).map(|ip| ip.at("ipAddress").text()).collect();
    let block = block(prefix)?;
    let mut addresses = block.subnets(block.max_prefix_len()).ok()?.map(|one| one.addr());
    addresses.find(|address| !taken.contains(&address.to_string().as_str()))
}

/// From the ranges set aside for benchmarks and for documentation.
fn nth(v6: bool, n: u32) -> IpAddr {
    if v6 {
        Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(n)).into()
    } else {
        Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + n).into()
    }
}

const VERSION: &str = "publicIPAddressVersion";
const METHOD: &str = "publicIPAllocationMethod";
/// Single addresses lie below this offset, and prefixes above.
const PREFIXES: u32 = 1 << 16;
