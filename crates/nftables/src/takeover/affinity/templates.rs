//! Reads IPVS's persistence templates: the entries of its table that have no client port
//! (`ip_vs_sched_persist`).

use std::{
    cmp::Reverse,
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use kubelane_model::{Backend, Family, Frontend, Protocol};

use super::Timeouts;
use crate::{
    affinity::clients::Remembered,
    takeover::{Error, ipvs},
};

/// The kernel resumes each page of the file by counting entries, so one that expires meanwhile makes
/// it skip another. The copy reads again for as long as it finds new clients.
pub fn ipvs(family: Family, timeouts: &Timeouts, found: &mut Vec<Remembered>) -> Result<(), Error> {
    if ipvs::device()?.is_none() {
        return Ok(());
    }
    let failed = |source| Error::Io { action: format!("read {PATH}"), source };
    let file = match File::open(PATH) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file.map_err(failed)?,
    };
    let (node, start) = (ipvs::node_source(family), found.len());
    for line in BufReader::new(file).lines() {
        let Some(client) = parse(&line.map_err(failed)?, Instant::now()) else { continue };
        let server @ Frontend { ip, protocol, port } = client.frontend;
        let mut frontends =
            [server, Frontend::node_port(Family::of(ip), protocol, port)].into_iter();
        let Some(frontend) = frontends.find(|it| timeouts.contains_key(it)) else { continue };
        found.push(Remembered { frontend, ..client });
        // The node calls a local address from that address, and a remote one from its own.
        let node = node.filter(|_| client.address == ip && frontend == server);
        found.extend(node.map(|address| Remembered { address, frontend, ..client }));
    }
    // IPVS holds a client to a backend at each frontend. The first counts, so that is the last used.
    found[start..].sort_by_key(|client| Reverse(client.expires));
    Ok(())
}

/// Such as `TCP C0000264 0000 0A60000A 0050 0AF40102 1F90 ASSURED 10795`.
fn parse(line: &str, now: Instant) -> Option<Remembered> {
    let ip = |word: &str| match u32::from_str_radix(word, 16) {
        Ok(bits) => Some(IpAddr::from(Ipv4Addr::from(bits))),
        Err(_) => word.parse().ok(),
    };
    let port = |word| u16::from_str_radix(word, 16).ok();
    let mut words = line.split_ascii_whitespace();
    let mut next = || words.next();
    let (protocol, client, _) = (next()?, next()?, next().filter(|port| *port == "0000")?);
    let protocol = Protocol::from_name(protocol)?;
    let frontend = Frontend { ip: ip(next()?)?, protocol, port: port(next()?)? };
    let backend = Backend { ip: ip(next()?)?, port: port(next()?)? };
    let expires = now.checked_add(Duration::from_secs(words.nth(1)?.parse().ok()?))?;
    Some(Remembered { address: ip(client)?, frontend, backend, expires })
}

const PATH: &str = "/proc/thread-self/net/ip_vs_conn";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_templates_are_clients() {
        let now = Instant::now();
        let read = |line: &str| {
            let Remembered { address, frontend, backend, expires } = parse(line, now)?;
            Some(format!("{address} {frontend} {backend} {:?}", expires - now))
        };
        assert_eq!(
            read("TCP C0000264 0000 0A60000A 0050 0AF40102 1F90 ASSURED       10795").unwrap(),
            "192.0.2.100 10.96.0.10:80/TCP 10.244.1.2:8080 10795s"
        );
        let ip = |last| format!("2001:0db8:0000:0000:0000:0000:0000:000{last}");
        assert_eq!(
            read(&format!("SCTP {} 0000 {} 0050 {} 1F90 NONE 7", ip(1), ip(2), ip(3))).unwrap(),
            "2001:db8::1 [2001:db8::2]:80/SCTP [2001:db8::3]:8080 7s"
        );
        for line in [
            "Pro FromIP   FPrt ToIP     TPrt DestIP   DPrt State       Expires PEName PEData",
            "TCP C0000264 8000 0A60000A 0050 0AF40102 1F90 ESTABLISHED     899",
            "IP  C0000264 0000 00000001 0000 0AF40102 0000 NONE             59",
            "TCP C0000264 0000 0A60000A",
        ] {
            assert_eq!(read(line), None, "{line}");
        }
    }
}
