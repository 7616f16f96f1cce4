//! Keeps another program's standing DNAT rule from [retiring](crate::layout::retirement) our table.
//!
//! To the rules, whoever translates a Service's address ahead of them is kube-proxy. A running proxy
//! knows better, since it can read those rules. It notes them in the table ahead of time, because a
//! proxy that is killed has no chance to. A rule is known by the address that it translates to: that
//! holds whatever the rule matches by, and leaves kube-proxy's flows from the same Services in sight.

use kubelane_model::Family;

use crate::{
    Proxier,
    apply::set_addresses,
    survey::ForeignChains,
    takeover::{Error, cannot},
    wire::set::Set,
};

impl Proxier {
    /// Brings [`Set::Diverted`] up to date with other programs' rules.
    pub fn note_diverted_addresses(&self, family: Family) -> Result<(), Error> {
        let addresses = ForeignChains::diverted_addresses(family)?;
        set_addresses(&mut self.lock().kernel, family, Set::Diverted, &addresses)
            .map_err(cannot(format!("write the {family} table")))
    }
}

#[cfg(test)]
mod tests {
    use std::{net::IpAddr, process::Command};

    use kubelane_sandbox::Namespace;

    use super::*;
    use crate::Settings;

    #[test]
    fn a_rule_is_noted_by_its_target_or_else_its_destination_for_as_long_as_it_stands() {
        let nft = |table: &str, rule: &str| {
            let chain = "type nat hook prerouting priority -100";
            format!("nft 'table {table} theirs {{ chain in {{ {chain}; {rule}; }}; }}'")
        };
        let iptables = |program: &str, rule: &str| format!("{program} -t nat -A PREROUTING {rule}");
        let mut cases = vec![
            (nft("ip", "ip daddr { 10.96.0.1, 10.96.0.2 } dnat to 192.0.2.9"), "192.0.2.9"),
            (nft("ip", "udp dport 53 meta mark set 1 dnat to 192.0.2.9:5353"), "192.0.2.9"),
            (nft("ip", "ip daddr 10.96.0.1 dnat to 192.0.2.8-192.0.2.9"), "10.96.0.1"),
            (
                nft("ip", "ip daddr 10.96.0.1 dnat to ip saddr map { 10.0.0.1 : 192.0.2.9 }"),
                "10.96.0.1",
            ),
            (nft("ip", "ip daddr 10.96.0.1 redirect"), ""),
            (nft("inet", "ip6 daddr fd00::/120 dnat ip6 to 2001:db8::9"), "2001:db8::9"),
        ];
        for back_end in ["nft", "legacy"] {
            let [v4, v6] = ["ip", "ip6"].map(|family| format!("{family}tables-{back_end} -w"));
            cases.extend([
                (iptables(&v4, "-d 10.96.0.0/12 -j DNAT --to 192.0.2.9"), "192.0.2.9"),
                (iptables(&v4, "-d 10.96.0.1 -j DNAT --to 192.0.2.8-192.0.2.9"), "10.96.0.1"),
                (iptables(&v4, "-d 10.96.0.1 -p tcp -j DNAT --to :8080"), "10.96.0.1"),
                (iptables(&v4, "-d 10.96.0.1 -j REDIRECT"), ""),
                (iptables(&v6, "-d fd00::1 -j DNAT --to 2001:db8::9"), "2001:db8::9"),
            ]);
        }
        let test = || {
            let proxier = Proxier::open().unwrap();
            for family in Family::ALL {
                proxier.sync(&Settings::new(family), &[]).unwrap();
            }
            let noted = || {
                Family::ALL.iter().for_each(|it| proxier.note_diverted_addresses(*it).unwrap());
                let sets =
                    run("nft list set ip kubelane diverted; nft list set ip6 kubelane diverted");
                String::from_iter(sets.split([' ', ',']).filter(|it| it.parse::<IpAddr>().is_ok()))
            };
            for (command, wanted) in cases {
                run(&command);
                assert_eq!(noted(), wanted, "{command}");
                match command.split_once(" theirs") {
                    Some((table, _)) => run(&format!("{} theirs", table.replace('\'', "delete "))),
                    None => run(&command.replace(" -A ", " -D ")),
                };
                assert_eq!(noted(), "", "after {command}");
            }
        };
        Namespace::new().unwrap().enter(test).unwrap();
    }

    fn run(command: &str) -> String {
        let output = Command::new("sh").args(["-c", command]).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}
