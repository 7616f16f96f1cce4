//! Finds the clients of kube-proxy's `nftables` and `iptables` modes by following its rules.
//!
//! In both a Service port has a chain for each traffic policy in use. That begins with a rule for each
//! endpoint, which sends the clients in the endpoint's list to the endpoint's chain, where the DNAT is
//! (`writeServiceToEndpointRules`). A list is a set in one mode, and in the other belongs to
//! `xt_recent`. The names hold a hash of the port's name, which we do not keep, and only the rules
//! tell in which order the lists are tried.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::IpAddr,
    time::Instant,
};

use kubelane_model::{Family, Frontend};

use super::{Timeouts, recent};
use crate::{
    affinity::clients::{Remembered, read_expiry},
    takeover::{
        Error, cannot, legacy,
        marker::has_kube_proxys_table,
        nft::ForeignTables,
        remove::OWN_TABLE,
        rule::{Rule, Verdict},
    },
    wire::{ELEMENT_KEY, Fields, read_ip, read_value},
};

pub fn nftables(
    family: Family,
    timeouts: &Timeouts,
    found: &mut Vec<Remembered>,
) -> Result<(), Error> {
    ForeignTables::read(family, "read kube-proxy's affinity sets", |tables| {
        if !has_kube_proxys_table(tables)? {
            return Ok(());
        }
        let mut ports = HashMap::new();
        for &frontend in timeouts.keys() {
            let (map, key) = if frontend.is_node_port() {
                ("service-nodeports", Fields::new())
            } else {
                ("service-ips", Fields::new().then_ip(frontend.ip))
            };
            let key = key.then(&[frontend.protocol as u8]).then(&frontend.port.to_be_bytes());
            // Such as `external-ULMVA6XW-ns1/svc1/tcp/p80`.
            if let Verdict::Jump(chain) = tables.verdict(OWN_TABLE, map, key.as_bytes())?
                && let Some((_, port)) = chain.split_once('-')
            {
                ports.insert(port.to_owned(), frontend);
            }
        }
        let mut sets = ForeignTables::open(family)?;
        let mut list = |set: &str| {
            let mut clients = Vec::new();
            sets.elements(OWN_TABLE, set, |element| {
                let address = read_value(&element, ELEMENT_KEY).and_then(read_ip);
                clients.extend(address.zip(read_expiry(&element)));
            })?;
            Ok(clients)
        };
        let mut rules = |chain: &str| tables.bare_rules(OWN_TABLE, chain);
        for (port, frontend) in ports {
            let chains = [format!("service-{port}"), format!("local-{port}")];
            found.extend(of_port(frontend, chains, &mut rules, &mut list)?);
        }
        Ok(())
    })
}

pub fn iptables_nft(
    family: Family,
    timeouts: &Timeouts,
    found: &mut Vec<Remembered>,
) -> Result<(), Error> {
    let failed = &cannot(format!("read kube-proxy's iptables-nft rules for {family}"));
    let mut tables = ForeignTables::open(family).map_err(failed)?;
    iptables(family, timeouts, found, |chain| tables.bare_rules("nat", chain).map_err(failed))
}

pub fn iptables_legacy(
    family: Family,
    timeouts: &Timeouts,
    found: &mut Vec<Remembered>,
) -> Result<(), Error> {
    let Some(table) = legacy::read(family, "nat")? else { return Ok(()) };
    let rules = table.rules_by_chain();
    iptables(family, timeouts, found, |chain| Ok(rules(chain)))
}

fn iptables(
    family: Family,
    timeouts: &Timeouts,
    found: &mut Vec<Remembered>,
    mut rules: impl FnMut(&str) -> Result<Vec<Rule>, Error>,
) -> Result<(), Error> {
    let mut ports = HashMap::new();
    for rule in rules("KUBE-SERVICES")?.into_iter().chain(rules("KUBE-NODEPORTS")?) {
        let ip = rule.destination.map_or(family.unspecified(), |it| it.addr());
        // All chains of a port end in the same hash.
        if let Some((protocol, port)) = rule.protocol.zip(rule.port)
            && let Some(port) = timeouts.get_key_value(&Frontend { ip, protocol, port })
            && let Verdict::Jump(chain) = &rule.verdict
            && let Some((_, hash)) = chain.rsplit_once('-')
        {
            ports.insert(hash.to_owned(), port);
        }
    }
    // A list that cannot be read costs only its own clients.
    let mut outcome = Ok(());
    for (hash, (&frontend, &seconds)) in ports {
        let chains = [format!("KUBE-SVC-{hash}"), format!("KUBE-SVL-{hash}")];
        let list = |list: &str| {
            Ok(recent::read(list, seconds)
                .map_err(|error| outcome = Err(error))
                .unwrap_or_default())
        };
        found.extend(of_port(frontend, chains, &mut rules, list)?);
    }
    outcome
}

/// The clients of the port that has these chains, for the Cluster and the Local policy.
///
/// A chain takes the first list that has the client. The two chains can disagree, while we keep one
/// backend for a client: it is the one that the client used last.
fn of_port<E>(
    frontend: Frontend,
    chains: [String; 2],
    mut rules: impl FnMut(&str) -> Result<Vec<Rule>, E>,
    mut list: impl FnMut(&str) -> Result<Vec<(IpAddr, Instant)>, E>,
) -> Result<Vec<Remembered>, E> {
    let mut latest = HashMap::<IpAddr, Remembered>::new();
    for chain in chains {
        let mut first = HashMap::new();
        for rule in rules(&chain)? {
            let (Some(name), Verdict::Jump(endpoint)) = (rule.list, rule.verdict) else { continue };
            let mut clients = list(&name)?;
            clients.retain(|(address, _)| frontend.family().holds(*address));
            if clients.is_empty() {
                continue;
            }
            let Some(backend) = rules(&endpoint)?.iter().find_map(|it| it.dnat) else { continue };
            for (address, expires) in clients {
                first.entry(address).or_insert(Remembered { address, frontend, backend, expires });
            }
        }
        for (address, client) in first {
            match latest.entry(address) {
                Entry::Occupied(other) if other.get().expires >= client.expires => {}
                entry => _ = entry.insert_entry(client),
            }
        }
    }
    Ok(latest.into_values().collect())
}
