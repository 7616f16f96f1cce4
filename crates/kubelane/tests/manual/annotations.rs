//! The tables of annotations against the names in the source, since no value lists them all.

use std::collections::BTreeSet;

use regex::Regex;

use crate::{assert_same, page::Page, tree};

#[test]
fn kubelanes_own_are_listed() {
    let mut names = find(r#""(service\.kubelane\.io/[\w-]+)""#, &tree::code("crates"));
    assert!(names.remove("service.kubelane.io/load-balancer-cleanup"), "the finalizer");
    assert_same(&listed("kubelanes-own"), &names);
}

#[test]
fn the_proxys_are_listed() {
    // A name with a prefix is on a slice, not on a Service.
    let names = find(r#"\.annotation\("([\w-]+)"\)"#, &tree::code("crates/source"));
    assert_same(&listed("windows"), &names);
}

#[test]
fn openstacks_are_listed() {
    let code = tree::code("crates/openstack");
    let table = find(r"const KEYS: [^=]+= &?\[([^\]]+)\]", &code).pop_first().unwrap();
    let whole = find(r#""(service\.beta\.kubernetes\.io/[\w-]+)""#, &code);
    assert_same(&listed("openstack"), &(&find(r#""([\w-]+)""#, &table) | &whole));
}

#[test]
fn azures_are_listed() {
    let code = tree::code("crates/azure");
    let mut names = find(r#""((?:azure|load-balancer)-[a-z-]+)""#, &code);
    assert!(names.remove("azure-asyncoperation"), "the header");

    // Other names are put together: from a family, a port's number or a setting of a probe.
    if code.contains(r#""azure-load-balancer-{}""#) {
        names.extend(["ipv4", "ipv6"].map(|family| format!("azure-load-balancer-{family}")));
    }
    let switches = find(r#""port_\{\w*\}_(\w+)""#, &code);
    let settings = |function| find(&format!(r#"{function}\([\w.]+, "([\w-]+)"\)"#), &code);
    let (general, of_port) = (settings(r"\.key"), settings("(?:port_|\\.)key"));
    names.extend(switches.iter().map(|switch| format!("port_N_{switch}")));
    names.extend(general.iter().map(|name| format!("azure-load-balancer-health-probe-{name}")));
    names.extend(of_port.iter().map(|name| format!("port_N_health-probe_{name}")));
    assert_same(&listed("azure"), &names);
}

fn listed(section: &str) -> BTreeSet<String> {
    Page::read("docs/annotations.md").names(section).collect()
}

/// The first group of each match.
fn find(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}
