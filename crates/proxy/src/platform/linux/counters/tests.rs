//! The accounting, against a made-up kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use kubelane_model::{Delta, Event, Frontend, Protocol, Service, Tracker, samples::*};
use kubelane_nftables::Outcome::{self, *};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{ledger::MAX_EXPORTED, owners::PortId, *};
use crate::traffic::ConntrackFill;

/// Calls the accounting as [`Counters`] does.
struct Node {
    tracker: Tracker,
    owners: Owners,
    ledger: Ledger,
    kernel: BTreeMap<(Frontend, Outcome), u64>,
    ejected: BTreeSet<IpAddr>,
    readings: usize,
}

impl Node {
    fn new(events: impl IntoIterator<Item = Event>) -> Self {
        let (owners, ledger, kernel, ejected, readings) = Default::default();
        let mut node = Self { tracker: tracker([]), owners, ledger, kernel, ejected, readings };
        node.change(events);
        node
    }

    fn announce(&mut self, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| _ = self.tracker.apply(event));
        let frontends = self.owners.update(&self.tracker.take_changes(&[]).updates);
        if !frontends.is_empty() {
            let mut listing = self.listing();
            listing.retain(|(frontend, ..)| frontends.contains(frontend));
            let due = Due { families: Family::ALL.into(), frontends };
            let unowned = self.ledger.record(&listing, &self.owners.view_of_departed(), &due);
            self.close(&due, &unowned);
        }
    }

    /// Returns whether the reader is woken.
    fn change(&mut self, events: impl IntoIterator<Item = Event>) -> bool {
        self.announce(events);
        Family::ALL.map(|family| self.owners.written(family)).contains(&Tidy::Soon)
    }

    fn send(&mut self, address: &str, outcome: Outcome, count: u64) {
        let frontend = Frontend { ip: ip(address), protocol: Protocol::Tcp, port: 80 };
        *self.kernel.entry((frontend, outcome)).or_default() += count;
    }

    fn read(&mut self) -> Vec<Arc<ServiceState>> {
        self.readings += 1;
        let (due, view) = (self.owners.due(), self.owners.view());
        let unowned = self.ledger.record_all(&self.listing(), &view, &due);
        self.close(&due, &unowned);
        self.owners.is_untidy();
        view.services
    }

    fn listing(&self) -> Vec<(Frontend, Outcome, u64)> {
        self.kernel.iter().map(|(key, count)| (key.0, key.1, *count)).collect()
    }

    fn close(&mut self, due: &Due, unowned: &[(Frontend, Outcome)]) {
        unowned.iter().for_each(|key| assert!(self.kernel.remove(key).is_some()));
        self.ledger.forget(unowned);
        self.owners.close(due);
    }

    fn page(&mut self, query: Query) -> String {
        let (services, conntrack) = (Ok(self.read()), Some(ConntrackFill { entries: 1, limit: 2 }));
        let (ledger, ejected, uptime) = (&self.ledger, self.ejected.clone(), Duration::ZERO);
        Reading { services, ledger, failures: 0, ejected, conntrack, uptime }.page(&query).body
    }

    fn service(&mut self, name: &str) -> Value {
        self.page(Query::Service(name.into())).parse().unwrap()
    }

    fn served(&mut self) -> String {
        self.read();
        let totals = self.ledger.totals();
        Vec::from_iter(totals.map(|(id, it)| format!("{}={}", id.service.name(), it.counts[0])))
            .join(" ")
    }
}

fn named(name: &str, address: &str) -> Service {
    service(name, address, Protocol::Tcp)
}

fn exposed(name: &str, address: &str) -> Service {
    Service { external_ips: [ip(EXTERNAL)].into(), ..named(name, address) }
}

fn delete(service: &Service) -> Event {
    Event::Service(Delta::Delete(service.name.clone()))
}

/// Has a sample of every metric.
pub fn sample() -> String {
    let mut node = Node::new([named("web", WEB).into()]);
    Outcome::ALL.into_iter().for_each(|outcome| node.send(WEB, outcome, 1));
    node.page(Query::Metrics)
}

#[test]
fn a_change_of_backends_reads_nothing_and_wakes_nobody() {
    let web = named("web", WEB);
    let mut node = Node::new([web.clone().into()]);
    assert!(!node.change([slice(&web, [ready("10.244.0.1")]).into()]));
    assert!(!node.change([exposed("web", WEB).into(), named("db", DB).into()]));
    assert!(node.change([delete(&web)]));
    assert!(!node.change([delete(&named("db", DB))]), "it has been woken already");
    assert_eq!(node.readings, 0);
}

#[test]
fn a_frontend_counts_for_its_old_port_until_its_removal_is_written() {
    let mut node = Node::new([exposed("web", WEB).into()]);
    node.send(EXTERNAL, Served, 5);
    node.announce([named("web", WEB).into()]);
    assert_eq!((node.served().as_str(), node.kernel.len()), ("web=5", 1));
    node.send(EXTERNAL, Served, 2);
    node.change([]);
    assert_eq!((node.served().as_str(), node.kernel.len()), ("web=7", 0));
}

#[test]
fn a_frontend_that_changes_hands_is_settled_without_a_reading_of_the_others() {
    let mut node = Node::new([exposed("web", WEB).into(), named("db", DB).into()]);
    node.send(WEB, Served, 1);
    node.send(DB, Refused, 4);
    node.read();
    node.send(EXTERNAL, Served, 5);
    node.change([named("web", WEB).into(), exposed("db", DB).into()]);
    assert_eq!((node.readings, node.kernel.len()), (1, 2));
    node.send(EXTERNAL, Served, 2);
    assert_eq!(node.served(), "db=2 web=6");
    assert_eq!(node.service("db")["services"][0]["refused"], 4);
}

#[test]
fn a_counter_that_one_listing_skips_is_not_counted_twice() {
    let mut node = Node::new([named("web", WEB).into(), named("db", DB).into()]);
    node.send(WEB, Served, 5);
    node.send(DB, Served, 1);
    node.read();
    node.kernel.pop_first();
    node.read();
    node.send(WEB, Served, 6);
    assert_eq!(node.served(), "db=1 web=6");
}

#[test]
fn a_start_adopts_the_counters_of_its_services_and_deletes_the_rest() {
    let mut node = Node::new([named("web", WEB).into()]);
    node.send(WEB, Served, 5);
    node.send(DB, Refused, 1);
    assert_eq!((node.served().as_str(), node.kernel.len()), ("web=5", 1));
}

#[test]
fn beyond_the_cap_a_port_is_counted_and_waits_for_a_series() {
    let address = |n: usize| format!("10.97.{}.{}", n / 250, n % 250 + 1);
    let all = Vec::from_iter((0..MAX_EXPORTED).map(|n| named(&format!("s{n}"), &address(n))));
    let mut node = Node::new(all.iter().cloned().chain([named("a", WEB)]).map(Event::from));
    (0..MAX_EXPORTED).for_each(|n| node.send(&address(n), Served, 1));
    node.read();
    node.send(WEB, Served, 7);
    let page = node.page(Query::Metrics);
    assert!(page.contains("omitted_ports 1\n") && !page.contains(r#"service="a""#));
    assert_eq!(page.matches("kubelane_service_connections_total{").count(), MAX_EXPORTED);
    node.change([delete(&all[0])]);
    let page = node.page(Query::Metrics);
    assert!(page.contains("omitted_ports 0\n"));
    assert!(page.contains(r#"service="a",port="80",protocol="TCP"} 7"#));
}

#[test]
fn a_services_page_has_the_shares_in_force() {
    let web = named("web", WEB);
    let pods = slice(&web, ["10.244.0.1", "10.244.0.2", "10.244.0.3"].map(ready));
    let mut node = Node::new([web.into(), pods.into()]);
    node.ejected.insert(ip("10.244.0.2"));
    let page = node.service("web");
    let backends = page["ports"][0]["backends"].as_array().unwrap().iter();
    let shares = Value::from_iter(backends.map(|it| json!([it["share"], it["ejected"]])));
    assert_eq!(shares, json!([[0.5, false], [0.0, true], [0.5, false]]));
}

#[test]
fn a_bare_name_must_mean_one_service() {
    let within = |namespace, name, address| {
        let name = kubelane_model::Name::new(namespace, name);
        Event::from(Service { name, ..named("any", address) })
    };
    let mut node = Node::new([within("a", "shop", WEB), within("b", "shop", DB)]);
    assert!(node.service("shop")["error"].to_string().contains("one of a/shop, b/shop"));
    assert_eq!(node.service("shoq")["error"], "this node serves no Service shoq");
    assert_eq!(node.service("b/shop")["services"][0]["namespace"], "b");
    node.change([within("default", "shop", EXTERNAL)]);
    assert_eq!(node.service("shop")["services"][0]["namespace"], "default");
}

proptest! {
    #![proptest_config(seeded(200))]

    /// Each step is a batch of changes, traffic to every frontend, and perhaps a scrape or a flush.
    #[test]
    fn totals_are_exact_through_any_history(
        steps in history(),
        afterwards in prop::collection::vec(0..5, 7),
    ) {
        let (mut node, mut truth) = (Node::new([]), BTreeMap::<PortId, [u64; 3]>::new());
        for (step, events) in steps.into_iter().enumerate() {
            node.change(events);
            let mut earlier = std::mem::take(&mut truth);
            for service in node.tracker.services() {
                for port in &service.ports {
                    let id = PortId::new(service, port);
                    let before = earlier.remove(&id).unwrap_or_default();
                    let total = truth.entry(id).or_insert(before);
                    for state in &port.frontends {
                        let key = (state.frontend, Outcome::ALL[step % 3]);
                        *node.kernel.entry(key).or_default() += step as u64 + 1;
                        total[step % 3] += step as u64 + 1;
                    }
                }
            }
            let then = afterwards[step % afterwards.len()];
            if then <= 1 {
                node.read();
            }
            if then == 0 {
                node.kernel.clear();
                node.read();
            }
        }
        node.read();
        truth.retain(|_, total| *total != [0; 3]);
        let totals = node.ledger.totals().map(|(id, total)| (id.clone(), total.counts));
        prop_assert_eq!(BTreeMap::from_iter(totals), truth);
        let frontends = node.tracker.services().flat_map(|service| service.frontends());
        let live = BTreeSet::from_iter(frontends.map(|(_, state)| state.frontend));
        prop_assert!(node.kernel.keys().all(|(frontend, _)| live.contains(frontend)));
        prop_assert!(!node.owners.is_untidy());
    }
}

const WEB: &str = "10.96.0.1";
const DB: &str = "10.96.0.2";
const EXTERNAL: &str = "192.0.2.1";
