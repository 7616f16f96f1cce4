//! What makes the proxy fast and small, pinned by counting. The benchmark does the timing.

use allocation_counter::measure;
use kubelane_model::{
    Delta, Endpoint, Event,
    Family::V4,
    Protocol, Service,
    samples::{self, net, ready},
};
use kubelane_nftables::Proxier;

use crate::node::Node;

#[test]
fn a_change_takes_the_same_steps_among_thousands_of_services() {
    let steps = [1, SERVICES].map(|count| {
        let mut node = Node::start(cluster(count, 10));
        let changes = [1..10, 1..11, 1..18, 0..0].map(|numbers| backends(0, numbers));
        let steps = changes.map(|change| node.apply([change]));
        assert_eq!(node.restart(), 0);
        steps
    });
    // A move and a removal; an addition; seven and a new size class; everything.
    assert_eq!(steps, [[2, 1, 9, 18]; 2]);
}

#[test]
fn replacing_a_backend_is_one_write_and_a_few_allocations_whatever_the_cluster() {
    let costs = [1, SERVICES].map(|count| {
        let mut node = Node::start(cluster(count, 10));
        let (before, change) = (node.plane.traffic(), backends(0, 1..11));
        let allocations = measure(|| assert_eq!(node.apply([change]), 1)).count_total;
        let after = node.plane.traffic();
        (after.writes - before.writes, after.messages_sent - before.messages_sent, allocations)
    });
    assert_eq!(costs[0], costs[1]);
    // The start of a batch, a removal, an addition, the end. Nothing is read.
    assert_eq!((costs[0].0, costs[0].1), (1, 4));
    assert!(costs[0].2 <= 60, "{} allocations", costs[0].2);
}

#[test]
fn a_change_to_a_large_service_allocates_nothing_for_each_backend() {
    let allocations = [100, 5000].map(|count| {
        let mut node = Node::start(cluster(1, count));
        let change = backends(0, 1..count + 1);
        measure(|| assert_eq!(node.apply([change]), 1)).count_total
    });
    assert!(allocations[1] <= allocations[0] + 20, "{allocations:?}");
}

#[test]
fn a_service_and_each_of_its_backends_take_few_bytes() {
    let bytes = |each| {
        let mut node = Node::start([]);
        let mut load = || cluster(SERVICES, each).for_each(|event| _ = node.tracker.apply(event));
        let held = measure(&mut load).bytes_current + measure(|| _ = node.apply([])).bytes_current;
        held / i64::from(SERVICES)
    };
    let (few, many) = (bytes(10), bytes(30));
    assert!(few <= 1150, "{few} bytes for a Service of 10 backends");
    assert!(many - few <= 20 * 32, "{} bytes for 20 more backends", many - few);
}

#[test]
fn a_restart_holds_little_more_than_it_keeps() {
    let mut node = Node::start(cluster(SERVICES, 10));
    node.plane = node.namespace.enter(Proxier::open).unwrap().unwrap();
    let counted = measure(|| assert_eq!(node.apply([]), 0));
    let passing = (counted.bytes_max as i64 - counted.bytes_current) / i64::from(SERVICES);
    assert!(passing <= 330, "{passing} bytes for a Service of 10 backends");
}

#[test]
fn a_start_writes_in_bulk_and_a_restart_does_not_list_the_backends() {
    let dump_parts = [2, 40].map(|each| {
        let mut node = Node::start(cluster(SERVICES, each));
        let writes = node.plane.traffic().writes;
        assert!(writes < 150, "{writes} writes");
        assert_eq!(node.restart(), 0);
        node.plane.traffic().dump_parts
    });
    assert_eq!(dump_parts[0], dump_parts[1]);
}

#[test]
fn a_restart_does_not_list_the_ids_of_backends_with_affinity() {
    let dump_parts = [9, 16].map(|each| {
        let slices = (0..300).map(|number| backends(number, 0..each));
        let mut node = Node::start(sticky_cluster(300).chain(slices));
        assert_eq!(node.restart(), 0);
        node.plane.traffic().dump_parts
    });
    assert_eq!(dump_parts[0], dump_parts[1]);
}

#[test]
fn an_idle_proxy_reads_no_rule_and_no_element_while_others_write_their_own_tables() {
    let node = Node::start(cluster(10, 10));
    let look = || {
        let (before, background) = (node.plane.traffic(), node.plane.background_traffic());
        assert_eq!(node.plane.inspect().unwrap(), []);
        assert!(!node.plane.audit(V4).unwrap());
        assert_eq!(node.plane.background_traffic(), background);
        let after = node.plane.traffic();
        (after.writes - before.writes, after.dump_parts - before.dump_parts)
    };
    node.plane.inspect().unwrap();
    node.plane.audit(V4).unwrap();
    node.nft("add table ip theirs");
    // Whether each table is still there.
    assert_eq!(look(), (node.plane.families().len(), 0));
}

#[test]
fn after_an_edit_the_rules_are_read_beside_the_writer_and_no_set_is_listed() {
    let node = Node::start(sticky_cluster(100));
    node.nft("add chain ip kubelane theirs ; delete chain ip kubelane theirs");
    let before = node.plane.traffic();
    assert_eq!(node.plane.inspect().unwrap(), []);
    let inspected = node.plane.background_traffic();
    assert!(inspected.dump_parts > 0);
    assert!(!node.plane.audit(V4).unwrap());
    assert_eq!(node.plane.traffic().dump_parts, before.dump_parts);

    let audited = node.plane.background_traffic();
    assert!(audited.writes > inspected.writes);
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    match release.split('.').next().unwrap().parse::<u32>().unwrap() {
        7.. => assert_eq!(audited.dump_parts, inspected.dump_parts),
        _ => println!("SKIPPED: this kernel may count no elements, and then its sets are listed"),
    }
}

/// With a rule or a jump in it, the kernel would check the whole table.
#[test]
fn replacing_a_backend_with_affinity_writes_no_rule() {
    for count in [1, 300] {
        let mut node = Node::start(sticky_cluster(count));
        let rules = |node: &Node| node.nft("-a -t list table ip kubelane");
        let (before, writes) = (rules(&node), node.plane.traffic().writes);
        // Its slot, and two elements for each of the new id and the old.
        assert_eq!(node.apply([backends(0, 1..11)]), 5);
        // Through two size classes.
        assert_eq!(node.apply([backends(0, 1..41)]), 3 * 30 + 2);
        assert_eq!(node.plane.traffic().writes, writes + 2);
        assert_eq!(rules(&node), before);
    }
}

/// Older kernels validate the rules behind each jump, whenever any program adds a rule.
#[test]
fn services_with_affinity_share_their_rules_and_jumps() {
    let size = |count| {
        let node = Node::start(sticky_cluster(count));
        let rules = node.nft("-t list ruleset").lines().count();
        (rules, node.nft("list ruleset").matches("jump").count())
    };
    assert_eq!(size(300), size(16));
}

#[test]
fn a_timeout_of_its_own_costs_a_service_two_rules() {
    let start = |timeouts: u32| {
        let timed = |n| Service { affinity_seconds: Some(1 + n % timeouts), ..service(n) };
        let node = Node::start((0..320).flat_map(|n| [timed(n).into(), backends(n, 0..100)]));
        node.nft("-a -t list table ip kubelane").matches("# handle").count()
    };
    // And their chain.
    assert_eq!(start(320) - start(1), 3 * (320 - 16));
}

/// The kernel validates the whole table in each of these commits.
#[test]
fn eight_times_the_new_timeouts_take_at_most_twice_the_commits() {
    let [few, many] = [500, 4000].map(|count| {
        let timed = |n| Service { affinity_seconds: Some(1 + n), ..service(n) };
        let mut node = Node::start(cluster(count, 1));
        let before = node.plane.traffic().writes;
        node.apply((0..count).map(|n| timed(n).into()));
        node.plane.traffic().writes - before
    });
    assert!(many <= few * 2, "{few} and {many}");
}

#[test]
fn source_ranges_are_loaded_edited_and_deleted_in_as_many_steps_among_thousands() {
    let guarded = |number: u32, first: u32| Service {
        load_balancer_ips: [(0xcb00_0000 + number).to_be_bytes().into()].into(),
        source_ranges: (first..first + 50).map(|n| net(&format!("10.{n}.0.0/23"))).collect(),
        ..service(number)
    };
    let costs = [1, 100].map(|count| {
        let mut node = Node::start((0..count).map(|number| guarded(number, 0).into()));
        assert!(!node.nft("-t list table ip kubelane").contains("flags interval"));
        let deletion = Event::Service(Delta::Delete(service(0).name));
        let writes = node.plane.traffic().writes;
        let steps = [guarded(0, 1).into(), deletion].map(|event| node.apply([event]));
        (steps, node.plane.traffic().writes - writes)
    });
    // Each range is two elements. The rest are the Service's frontends and cluster IP.
    assert_eq!(costs, [([4, 100 + 5], 2); 2]);
}

/// The kernel checks each new element against each of them.
#[test]
fn few_rules_use_the_large_maps() {
    let listing = Node::start(sticky_cluster(100)).nft("-t list table ip kubelane");
    for (map, most) in [("@backends", 80), ("@affinity-ids", 6), ("@affinity-backends", 2)] {
        let rules = listing.matches(map).count();
        assert!((1..=most).contains(&rules), "{map}: {rules}");
    }
}

fn cluster(services: u32, each: u32) -> impl Iterator<Item = Event> {
    (0..services).flat_map(move |number| [service(number).into(), backends(number, 0..each)])
}

fn sticky_cluster(services: u32) -> impl Iterator<Item = Event> {
    let sticky = |number| Service { affinity_seconds: Some(60), ..service(number) };
    (0..services).flat_map(move |number| [sticky(number).into(), backends(number, 0..10)])
}

fn service(number: u32) -> Service {
    let ip = format!("10.96.{}.{}", number / 250, number % 250);
    samples::service(&format!("s{number}"), &ip, Protocol::Tcp)
}

fn backends(of: u32, numbers: std::ops::Range<u32>) -> Event {
    let at = |n: u32| Endpoint { ip: (0x0af4_0001 + n).to_be_bytes().into(), ..ready("::") };
    samples::slice(&service(of), numbers.map(at)).into()
}

const SERVICES: u32 = 3000;
