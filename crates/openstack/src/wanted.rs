//! What a Service asks for, once its annotations and the config have been checked.

pub mod annotations;
mod matcher;
pub mod placement;
mod present;

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use kubelane_controller::{AddressKind, Node};
use kubelane_model::{Family, parse_cidr, parse_ip};

use self::{
    annotations::{Annotations, Invalid, Setting, is_id},
    placement::Networks,
    present::{Misread, Present},
};
use crate::{
    resources::{Listener, Monitor, Tree},
    scope::Scope,
    settings::ContainerStore,
};

#[derive(Clone, Debug)]
pub struct Wanted<'a> {
    pub family: Family,
    pub second_family: Option<Family>,
    pub exposure: Exposure,
    /// `spec.loadBalancerIP`.
    pub requested: Option<IpAddr>,
    /// Empty for no limit.
    pub source_ranges: BTreeSet<IpNet>,
    pub networks: Networks,
    pub flavor: Option<String>,
    pub zone: Option<String>,
    pub method: Method,
    pub nodes: Vec<&'a Node>,
    pub connection_limit: i64,
    pub timeouts: Timeouts,
    pub forwarded_for: bool,
    /// The pool's protocol, `PROXY` or `PROXYV2`.
    pub proxy: Option<&'static str>,
    pub certificate: Option<Certificate>,
    /// None where neither the annotation nor the config turns it on or off.
    pub monitor: Option<bool>,
    pub timing: Timing,
    pub hostname: Option<String>,
    /// False if the source ranges are among the faults.
    pub knows_ranges: bool,
    pub misread: Misread,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exposure {
    External,
    Internal,
    /// Internal because of `internal-lb`, though the Service does not say so.
    Forced,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Method {
    pub name: &'static str,
    pub annotated: bool,
}

/// In milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeouts {
    pub client_data: i64,
    pub member_data: i64,
    pub member_connect: i64,
    pub tcp_inspect: i64,
}

impl Timeouts {
    pub const DEFAULT: Self =
        Self { client_data: 50_000, member_data: 50_000, member_connect: 5_000, tcp_inspect: 0 };
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub delay: i64,
    pub timeout: i64,
    pub max_retries: i64,
    /// 0 leaves it to Octavia.
    pub max_retries_down: i64,
}

#[derive(Clone, Debug)]
pub struct Certificate {
    pub reference: String,
    /// Barbican's collection and id, unless another store holds it.
    pub in_barbican: Option<(String, String)>,
}

impl<'a> Wanted<'a> {
    /// `tree` is the balancer that serves. A field that is among the faults holds its default.
    pub fn of(scope: &Scope<'a>, tree: Option<&Tree>) -> Self {
        let (service, settings, notes) =
            (scope.service, scope.settings, Annotations(scope.service));
        let present = tree.and_then(|tree| Present::of(scope, tree));
        let mut misread = Misread::default();
        misread.need(notes.filled(annotations::ID).map(|id| id.id()).transpose());
        misread.or_keep(notes.flag("keep-floatingip"), present.map(|_| None));

        let family = service.families.first().copied().unwrap_or(Family::V4);
        let internal = present.and_then(|present| present.internal).map(Some);
        let exposure = match misread.or_keep(notes.flag(annotations::INTERNAL), internal) {
            Some(true) => Exposure::Internal,
            _ if settings.internal_lb => Exposure::Forced,
            _ => Exposure::External,
        };
        let forwards = present.map(|present| Some(present.listener.forwards_for()));
        let forwarded_for = misread.or_keep(notes.flag("x-forwarded-for"), forwards) == Some(true);
        let flavor = notes.or_config("flavor-id", &settings.flavor_id);
        let zone = notes.or_config("availability-zone", &settings.availability_zone);
        let ranges = source_ranges(scope);
        let limit = notes.number("connection-limit", -1..=LARGEST);
        let monitored = present.map(|present| Some(present.monitor.is_some()));
        let inward = exposure != Exposure::External || family == Family::V6;
        Self {
            family,
            second_family: service.families.get(1).copied(),
            exposure,
            requested: misread.need(requested(scope, family)),
            knows_ranges: ranges.is_ok(),
            source_ranges: misread.need(ranges),
            networks: misread.need(Networks::new(scope, inward)),
            flavor: misread.need(flavor.map(|flavor| flavor.id()).transpose()),
            zone: zone.map(|zone| zone.value.to_owned()),
            method: method(scope, present, &mut misread),
            nodes: misread.need(nodes(scope)),
            connection_limit: misread
                .or_keep(limit, present.map(|present| present.listener.connection_limit))
                .unwrap_or(-1),
            timeouts: timeouts(notes, present, &mut misread),
            forwarded_for,
            proxy: proxy(notes, forwarded_for, present, &mut misread),
            certificate: misread.need(certificate(scope)),
            monitor: misread
                .or_keep(notes.flag("enable-health-monitor"), monitored)
                .or(settings.create_monitor.then_some(true)),
            timing: timing(scope, present, &mut misread),
            hostname: misread.need(notes.filled("hostname").map(|n| hostname(&n)).transpose()),
            misread,
        }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        self.misread.faults.first().cloned().map_or(Ok(()), Err)
    }

    pub fn families(&self) -> impl Iterator<Item = Family> + use<> {
        [self.family].into_iter().chain(self.second_family)
    }

    /// Whether the Service calls for a floating IP.
    pub fn floats(&self) -> bool {
        self.exposure == Exposure::External && self.family == Family::V4
    }
}

pub fn node_address(node: &Node, family: Family) -> Option<IpAddr> {
    node.address(AddressKind::Internal, family).or(node.address(AddressKind::External, family))
}

/// Reads `openstack://[region]/id`, or `/id`.
pub fn server_id(node: &Node) -> Option<&str> {
    let path = node.provider_id.strip_prefix("openstack://").unwrap_or(&node.provider_id);
    path.split_once('/').map(|(_, id)| id).filter(|id| is_id(id))
}

fn requested(scope: &Scope<'_>, family: Family) -> Result<Option<IpAddr>, Invalid> {
    let text = scope.service.load_balancer_ip.as_deref().filter(|text| !text.is_empty());
    let parse = |text: &str| {
        let allowed = format!("an {} address, as the Service's first family is", family.as_str());
        let address = parse_ip(text.trim()).filter(|address| family.holds(*address));
        address.ok_or_else(|| Setting::new("spec.loadBalancerIP", text).invalid(allowed))
    };
    text.map(parse).transpose()
}

fn source_ranges(scope: &Scope<'_>) -> Result<BTreeSet<IpNet>, Invalid> {
    let annotation = Annotations(scope.service).get(annotations::SOURCE_RANGES);
    let (field, entries): (_, Vec<_>) = match (&scope.service.source_ranges[..], &annotation) {
        ([], Some(list)) if list.value.trim().is_empty() => return Ok(BTreeSet::new()),
        ([], Some(list)) => (list.field.as_str(), list.value.split(',').collect()),
        (spec, _) => ("spec.loadBalancerSourceRanges", spec.iter().map(String::as_str).collect()),
    };
    let parse = |entry: &str| {
        let setting = || Setting::new(format!("an entry of {field}"), entry);
        parse_cidr(entry.trim()).ok_or_else(|| setting().invalid("a CIDR, such as 192.0.2.0/24"))
    };
    entries.into_iter().map(parse).collect()
}

fn nodes<'a>(scope: &Scope<'a>) -> Result<Vec<&'a Node>, Invalid> {
    let selector =
        Annotations(scope.service).or_config("node-selector", &scope.settings.node_selector);
    let terms = selector.as_ref().map(selector_terms).transpose()?.unwrap_or_default();
    let is_chosen = |node: &&Node| {
        let holds = |(key, value): &(&str, &str)| {
            node.labels.get(*key).is_some_and(|held| value.is_empty() || held == value)
        };
        terms.iter().all(holds)
    };
    Ok(scope.cluster.members().filter(is_chosen).collect())
}

/// Each key with its value, which is empty if any will do.
pub fn selector_terms<'a>(selector: &Setting<'a>) -> Result<Vec<(&'a str, &'a str)>, Invalid> {
    let plain =
        |text: &str| text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b));
    let parse = |term: &'a str| {
        let (key, value) = term.split_once('=').unwrap_or((term, ""));
        let (key, value) = (key.trim(), value.trim());
        if key.is_empty() || !plain(key) || !plain(value) {
            return Err(selector.invalid("a comma list of labels, each as key=value or key"));
        }
        Ok((key, value))
    };
    selector.value.split(',').filter(|term| !term.trim().is_empty()).map(parse).collect()
}

fn method(scope: &Scope<'_>, present: Option<Present<'_>>, misread: &mut Misread) -> Method {
    let annotation = Annotations(scope.service).filled("lb-method");
    let configured = Setting::new("lb-method in the cloud config", &scope.settings.lb_method);
    let read = annotation.as_ref().unwrap_or(&configured).one_of(&METHODS);
    let pool = present.and_then(|present| present.pool);
    let held = pool.and_then(|pool| METHODS.into_iter().find(|name| *name == pool.lb_algorithm));
    Method { annotated: annotation.is_some() && read.is_ok(), name: misread.or_keep(read, held) }
}

fn timeouts(
    notes: Annotations<'_>,
    present: Option<Present<'_>>,
    misread: &mut Misread,
) -> Timeouts {
    let mut read = |key, held: fn(&Listener) -> Option<i64>, default| {
        let held = present.map(|present| held(present.listener));
        misread.or_keep(notes.number(key, 0..=LONGEST_TIMEOUT), held).unwrap_or(default)
    };
    let Timeouts { client_data, member_data, member_connect, tcp_inspect } = Timeouts::DEFAULT;
    Timeouts {
        client_data: read("timeout-client-data", |l| l.timeout_client_data, client_data),
        member_data: read("timeout-member-data", |l| l.timeout_member_data, member_data),
        member_connect: read(
            "timeout-member-connect",
            |l| l.timeout_member_connect,
            member_connect,
        ),
        tcp_inspect: read("timeout-tcp-inspect", |l| l.timeout_tcp_inspect, tcp_inspect),
    }
}

fn proxy(
    notes: Annotations<'_>,
    forwarded_for: bool,
    present: Option<Present<'_>>,
    misread: &mut Misread,
) -> Option<&'static str> {
    let setting = notes.get("proxy-protocol")?;
    let read = setting.one_of(&["true", "false", "v1", "v2"]).map(|word| match word {
        "false" => None,
        "v2" => Some("PROXYV2"),
        _ => Some("PROXY"),
    });
    let pool = present.and_then(|present| present.pool);
    let held = pool.map(|pool| ["PROXY", "PROXYV2"].into_iter().find(|p| *p == pool.protocol));
    let proxy = misread.or_keep(read, held);
    if proxy.is_some() && forwarded_for {
        misread.faults.push(setting.invalid("false while x-forwarded-for is true"));
    }
    proxy
}

fn certificate(scope: &Scope<'_>) -> Result<Option<Certificate>, Invalid> {
    let default = &scope.settings.default_tls_container_ref;
    let setting = Annotations(scope.service).or_config("default-tls-container-ref", default);
    let Some(setting) = setting else { return Ok(None) };
    let mut parts = setting.value.rsplit('/');
    let in_barbican = match (parts.next(), parts.next()) {
        _ if scope.settings.container_store == ContainerStore::External => None,
        (Some(id), Some(collection @ ("containers" | "secrets"))) if is_id(id) => {
            Some((collection.to_owned(), id.to_owned()))
        }
        _ => return Err(setting.invalid("a URL that ends in containers/<id> or secrets/<id>")),
    };
    Ok(Some(Certificate { reference: setting.value.to_owned(), in_barbican }))
}

fn timing(scope: &Scope<'_>, present: Option<Present<'_>>, misread: &mut Misread) -> Timing {
    let mut read =
        |key: &str, held: fn(&Monitor) -> i64, default: u64, range: RangeInclusive<_>| {
            let annotated =
                Annotations(scope.service).number(&format!("health-monitor-{key}"), range);
            let held = present.map(|present| present.monitor.map(held));
            misread.or_keep(annotated, held).unwrap_or(default.try_into().unwrap_or(LARGEST))
        };
    let settings = scope.settings;
    let (up, down) = (settings.monitor_max_retries, settings.monitor_max_retries_down);
    Timing {
        delay: read("delay", |m| m.delay, settings.monitor_delay.as_secs(), 0..=LARGEST),
        timeout: read("timeout", |m| m.timeout, settings.monitor_timeout.as_secs(), 0..=LARGEST),
        max_retries: read("max-retries", |m| m.max_retries, up.into(), 1..=10),
        max_retries_down: read("max-retries-down", |m| m.max_retries_down, down.into(), 1..=10),
    }
}

/// The API server refuses any other status.
fn hostname(setting: &Setting<'_>) -> Result<String, Invalid> {
    let is_label = |label: &str| {
        let plain =
            label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
        plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    let name = setting.value;
    if name.len() <= 253 && name.split('.').all(is_label) && parse_ip(name).is_none() {
        return Ok(name.to_owned());
    }
    Err(setting.invalid("a DNS name in lower case"))
}

const METHODS: [&str; 4] = ["ROUND_ROBIN", "LEAST_CONNECTIONS", "SOURCE_IP", "SOURCE_IP_PORT"];

/// Octavia stores its numbers in 32 bits.
const LARGEST: i64 = i32::MAX as i64;
/// Octavia's `MAX_TIMEOUT`: 24 days, in milliseconds.
const LONGEST_TIMEOUT: i64 = 2_073_600_000;
