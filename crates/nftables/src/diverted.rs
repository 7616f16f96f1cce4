//! Keeps another program's standing DNAT rule from [retiring](crate::layout::retirement) our table.
//!
//! To the rules, whoever translates a cluster IP ahead of them is kube-proxy. A running proxy knows
//! better, since it can read those rules. It notes their addresses in the table ahead of time,
//! because a proxy that is killed has no chance to.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use kubelane_model::Family;

use crate::{
    Proxier,
    apply::set_addresses,
    plane::State,
    survey::ForeignChains,
    takeover::{Error, cannot},
    wire::set::Set,
};

impl Proxier {
    /// Leaves in [`Set::Diverted`] the cluster IPs that other programs' rules translate now.
    pub fn note_diverted_addresses(&self, family: Family) -> Result<(), Error> {
        let prefixes = IpNet::aggregate(&ForeignChains::diverted_addresses(family)?);
        let State { kernel, tables, .. } = &mut *self.lock();
        let Some(table) = &tables[family as usize] else { return Ok(()) };
        let is_named = |ip: &IpAddr| {
            let next = prefixes.partition_point(|prefix| prefix.broadcast() < *ip);
            prefixes.get(next).is_some_and(|prefix| prefix.contains(ip))
        };
        let mut diverted = BTreeSet::new();
        if !prefixes.is_empty() {
            diverted.extend(table.cache.contents.cluster_ips().filter(is_named));
        }
        set_addresses(kernel, family, Set::Diverted, &diverted)
            .map_err(cannot(format!("write the {family} table")))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use kubelane_model::{
        Protocol,
        samples::{service, tracker},
    };
    use kubelane_sandbox::Namespace;

    use super::*;
    use crate::Settings;

    #[test]
    fn the_cluster_ips_that_a_rule_names_are_noted_for_as_long_as_it_stands() {
        let nft = |table: &str, rule: &str| {
            let chain = "type nat hook prerouting priority -100";
            format!("nft 'table {table} theirs {{ chain in {{ {chain}; {rule}; }}; }}'")
        };
        let iptables = |program: &str, rule: &str| format!("{program} -t nat -A PREROUTING {rule}");
        let mut cases = vec![
            (nft("ip", "ip daddr 10.96.0.0/24 dnat to 192.0.2.9"), &V4[..2]),
            (nft("ip", "ip daddr != 10.96.0.0/24 dnat to 192.0.2.9"), &[]),
            (nft("ip", "ip daddr 10.96.0.0/24 redirect"), &[]),
            (nft("inet", "ip daddr 10.96.1.0/25 dnat ip to 192.0.2.9"), &V4[2..]),
            (nft("inet", "ip6 daddr fd00::/120 dnat ip6 to 2001:db8::9"), &V6[..1]),
        ];
        for back_end in ["nft", "legacy"] {
            let [v4, v6] = ["ip", "ip6"].map(|family| format!("{family}tables-{back_end}"));
            cases.extend([
                (iptables(&v4, "-d 10.96.0.200 -j DNAT --to 192.0.2.9"), &V4[1..2]),
                (iptables(&v4, "-d 10.96.0.0/25 -j DNAT --to 192.0.2.9"), &V4[..1]),
                (iptables(&v4, "-d 10.96.0.0/16 -j REDIRECT"), &[]),
                (iptables(&v6, "-d fd00::100/121 -j DNAT --to 2001:db8::9"), &V6[1..]),
            ]);
        }
        let objects = (0..).zip(V4.iter().chain(&V6));
        let objects = objects.map(|(n, ip)| service(&format!("web-{n}"), ip, Protocol::Tcp).into());
        let updates = tracker(objects).take_changes(&[]).updates;
        let services: Vec<_> = updates.into_iter().filter_map(|update| update.new).collect();
        let test = || {
            let proxier = Proxier::open().unwrap();
            for family in Family::ALL {
                proxier.sync(&Settings::new(family), &services).unwrap();
            }
            let noted = || {
                Family::ALL.iter().for_each(|it| proxier.note_diverted_addresses(*it).unwrap());
                let sets =
                    run("nft list set ip kubelane diverted; nft list set ip6 kubelane diverted");
                let words = Vec::from_iter(sets.split([' ', ',']));
                Vec::from_iter(V4.into_iter().chain(V6).filter(|ip| words.contains(ip)))
            };
            for (command, wanted) in cases {
                run(&command);
                assert_eq!(noted(), wanted, "{command}");
                match command.split_once(" theirs") {
                    Some((table, _)) => run(&format!("{} theirs", table.replace('\'', "delete "))),
                    None => run(&command.replace(" -A ", " -D ")),
                };
                assert_eq!(noted(), [""; 0], "after {command}");
            }
        };
        Namespace::new().unwrap().enter(test).unwrap();
    }

    fn run(command: &str) -> String {
        let output = Command::new("sh").args(["-c", command]).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    const V4: [&str; 3] = ["10.96.0.1", "10.96.0.200", "10.96.1.1"];
    const V6: [&str; 2] = ["fd00::1", "fd00::101"];
}
