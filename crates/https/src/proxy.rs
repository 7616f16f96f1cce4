//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, by the rules of Go's
//! [httpproxy](https://pkg.go.dev/golang.org/x/net/http/httpproxy).

use std::{env, net::IpAddr};

use ipnet::IpNet;

/// The values of the three variables. It has no `Debug`, since a proxy's URL may hold a password.
#[derive(Default)]
pub struct ProxyEnvironment {
    https: String,
    http: String,
    exceptions: String,
}

impl ProxyEnvironment {
    /// A variable in upper case wins over one in lower case, unless it is empty.
    pub fn read() -> Self {
        let [https, http, exceptions] = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"].map(|name| {
            let values = [name, &name.to_lowercase()].map(env::var);
            values.into_iter().flatten().find(|value| !value.is_empty()).unwrap_or_default()
        });
        Self { https, http, exceptions }
    }

    /// The proxy for a scheme, as it was written.
    pub fn proxy(&self, scheme: &str) -> Option<&str> {
        let proxy = if scheme == "https" { &self.https } else { &self.http };
        Some(proxy.as_str()).filter(|proxy| !proxy.is_empty())
    }

    /// Whether a server is reached directly. An IPv6 `host` may be in brackets.
    pub fn bypasses(&self, host: &str, port: u16) -> bool {
        let host = host.trim_matches(['[', ']']).to_lowercase();
        let ip = parse_ip(&host);
        let exceptions = self.exceptions.to_lowercase();
        host == "localhost"
            || ip.is_some_and(|ip| ip.is_loopback())
            || exceptions.split(',').any(|entry| covers(entry.trim(), &host, ip, port))
    }
}

/// Whether one entry of `NO_PROXY` covers a server. An entry that makes no sense covers none.
fn covers(entry: &str, host: &str, ip: Option<IpAddr>, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(range) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| range.contains(&ip));
    }
    let (name, only_port) = split_port(entry);
    if name.is_empty() || !(only_port.is_empty() || only_port == port.to_string()) {
        return false;
    }
    if ip.is_some() {
        return parse_ip(name) == ip;
    }
    // `.example.com` and `*.example.com` cover only what is below that name.
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => is_below(host, domain),
        None => host == name || is_below(host, name),
    }
}

/// The port is empty if there is none. An IPv6 address has one only when it is in brackets.
fn split_port(entry: &str) -> (&str, &str) {
    let bracketed = entry.strip_prefix('[').and_then(|rest| rest.split_once("]:"));
    let plain = entry.split_once(':').filter(|(_, port)| !port.contains(':'));
    bracketed.or(plain).unwrap_or((entry, ""))
}

fn is_below(host: &str, domain: &str) -> bool {
    host.strip_suffix(domain).is_some_and(|start| start.ends_with('.'))
}

fn parse_ip(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_what_it_covers_in_go() {
        for (host, covering, missing) in [
            (
                "Api.corp.example",
                "*|*.corp.example|.corp.example|corp.example|API.corp.example|\
                 api.corp.example:6443|*.example:6443|a, corp.example ,b|a,*|corp.example:",
                "|,|.api.corp.example|*.api.corp.example|orp.example|*corp.example|\
                 corp.example:443|:6443|a corp.example|0.0.0.0/0",
            ),
            (
                "192.0.2.1",
                "*|192.0.2.1|192.0.2.1:6443|192.0.2.0/24|192.0.2.9/24|::ffff:192.0.2.1",
                "192.0.2.1:443|192.0.2.10|192.0.3.0/24|.2.1|192.0.2.*|::/0",
            ),
            (
                "[2001:db8::1]",
                "*|2001:DB8:0::1|[2001:db8::1]:6443|2001:db8::/32",
                "[2001:db8::1]:443|2001:db8::1:6443|0.0.0.0/0",
            ),
        ] {
            let bypasses = |list: &str| {
                ProxyEnvironment { exceptions: list.into(), ..Default::default() }
                    .bypasses(host, 6443)
            };
            covering.split('|').for_each(|list| assert!(bypasses(list), "{host} by {list}"));
            missing.split('|').for_each(|list| assert!(!bypasses(list), "{host} by {list}"));
        }
        for host in ["localhost", "127.0.0.2", "[::1]"] {
            assert!(ProxyEnvironment::default().bypasses(host, 6443));
        }
    }

    #[test]
    fn each_scheme_has_its_own_proxy() {
        let environment = ProxyEnvironment { http: "proxy:3128".into(), ..Default::default() };
        assert_eq!(["http", "https"].map(|s| environment.proxy(s)), [Some("proxy:3128"), None]);
    }
}
