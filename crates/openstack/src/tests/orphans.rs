//! What a Service that went without its finalizer left open is closed, if it is proven ours.

use std::sync::Arc;

use kubelane_controller::Intent;
use serde_json::json;

use super::{
    takeover::{LOOKALIKES, add_lookalike},
    world::{NONE, WEB, World},
};
use crate::{failure::Failure, names};

fn with_group() -> World {
    let mut world = World::new();
    world.settings.manage_security_groups = true;
    world.apply(&[]);
    world
}

#[test]
fn its_listener_and_group_go_and_its_address_waits_for_a_service_of_the_same_name() {
    let mut adopted = World::new();
    adopted.inherit(WEB, &[WEB]);
    for (mut world, writes) in
        [(with_group(), &CLOSE[..]), (adopted, &["update pool", "delete listener"])]
    {
        let address = world.address("web");
        world.force_delete("web");
        assert_eq!(world.sweep().unwrap(), writes);
        assert_eq!(world.sweep().unwrap(), NONE);
        let kinds: Vec<_> = world.orphans().iter().map(|orphan| orphan.kind).collect();
        assert_eq!(kinds, ["load balancer", "floating IP"]);

        world.add_service("web", 80);
        world.converge("web");
        assert_eq!((world.address("web"), world.all("pool").len()), (address, 1));
        world.delete("web");
        world.assert_empty();
    }
}

#[test]
fn a_sharers_listener_goes_alone_and_so_does_the_owners() {
    for (gone, port_left) in [("api", 80), ("web", 81)] {
        let mut world = World::serving(&[]);
        world.add_sharer("api", 81);
        world.converge("api");
        world.force_delete(gone);
        assert_eq!(world.sweep().unwrap(), ["delete listener"]);
        assert_eq!(world.one("listener")["protocol_port"], port_left);
    }
}

#[test]
fn a_legacy_balancer_is_closed_unless_a_service_has_the_name_in_its_description() {
    let mut world = World::new();
    let legacy = names::legacy_balancer(world.web());
    world.inherit(&legacy, &[&legacy]);
    world.force_delete("web");
    world.add_service("web", 80);
    assert_eq!(world.sweep().unwrap(), NONE);
    world.force_delete("web");
    assert_eq!(world.sweep().unwrap(), ["update pool", "delete listener"]);
}

#[test]
fn a_cluster_of_the_same_name_is_never_touched() {
    for kind in LOOKALIKES {
        let mut world = World::new();
        add_lookalike(&mut world, kind);
        world.force_delete("web");
        assert_eq!(world.sweep().unwrap(), NONE, "{kind:?}");
    }
    // Its nodes are on our network, or have taken over the addresses of Nodes whose servers are gone.
    let changes: [fn(&mut World); 2] = [World::replace_nodes, |world| {
        for id in ["port1", "port2"] {
            world.state().find(id).unwrap()["device_id"] = "their-server".into();
        }
    }];
    for change in changes {
        let mut world = with_group();
        world.force_delete("web");
        change(&mut world);
        assert_eq!(world.sweep().unwrap(), NONE);
    }
}

#[test]
fn a_member_whose_server_is_gone_keeps_a_listener_open_unless_this_cluster_built_it() {
    let mut adopted = World::new();
    adopted.inherit(WEB, &[WEB]);
    let mut built = with_group();
    built.add_node(3);
    built.converge("web");
    for (mut world, writes) in [
        (adopted, &[][..]),
        (built, &["delete listener", "update port", "update port", "delete group"]),
    ] {
        world.force_delete("web");
        let node = world.cluster.nodes.pop().unwrap();
        world.state().erase(&node.name.replace("node", "port"));
        assert_eq!(world.sweep().unwrap(), writes);
    }
}

#[test]
fn a_restored_copys_own_worker_keeps_its_listener_open_but_its_address_elsewhere_does_not() {
    for (member_subnet, port_subnet, writes) in
        [("v4", "v4", &[][..]), ("other", "v4", &[]), ("v4", "apart", &["delete listener"])]
    {
        // The copy has the original's id and two Nodes, and a third of its own.
        let mut world = World::new();
        world.add_node(3);
        world.converge("web");
        let member = world.state().with("member", "address", "10.6.0.3").remove(0);
        world.state().find(member["id"].as_str().unwrap()).unwrap()["subnet_id"] =
            member_subnet.into();
        world.state().find("port3").unwrap()["fixed_ips"][0]["subnet_id"] = port_subnet.into();

        world.cluster.nodes.pop();
        world.cluster.services.clear();
        world.restart();
        assert_eq!(world.sweep().unwrap(), writes, "{member_subnet} {port_subnet}");
    }
}

#[test]
fn an_orphan_that_a_foreign_port_kept_open_is_closed_once_that_port_has_gone() {
    let mut world = World::new();
    world.add_node(3);
    world.converge("web");
    world.force_delete("web");
    world.cluster.nodes.pop();
    assert_eq!(world.sweep().unwrap(), NONE);
    let reads_of_a_sweep = || {
        world.state().reads = 0;
        assert_eq!(world.sweep().unwrap(), NONE);
        world.state().reads
    };
    assert_eq!(reads_of_a_sweep(), 2, "the port and its subnet");

    world.state().erase("port3");
    world.state().broken = Some("port");
    assert!(world.sweep().is_err());
    world.state().broken = None;
    assert_eq!(world.sweep().unwrap(), ["delete listener"]);
    assert_eq!(reads_of_a_sweep(), 0);
}

#[test]
fn an_orphan_that_waits_hides_no_failure_of_another() {
    for broken in [0, 1] {
        let mut world = World::serving(&[]);
        world.add_service("api", 81);
        world.converge("api");
        let balancer = world.all("balancer").remove(broken);
        world.state().find(balancer["id"].as_str().unwrap()).unwrap()["provisioning_status"] =
            "ERROR".into();
        world.cluster.services.clear();
        world.cluster.reporting = Arc::default();
        world.restart();
        assert!(matches!(world.sweep(), Err(Failure::Refused(why)) if why.contains("ERROR")));
    }
}

#[test]
fn a_listener_that_was_made_or_extended_by_hand_stays() {
    for edit in [
        json!({ "name": "ssh", "tags": [] }),
        json!({ "tags": [WEB, "kube_service_test_shop_api"] }),
        json!({ "l7policies": [{ "id": "policy" }] }),
    ] {
        let mut world = World::serving(&[]);
        world.force_delete("web");
        world.tamper("listener", edit);
        assert_eq!(world.sweep().unwrap(), NONE);
    }
}

#[test]
fn nothing_is_closed_for_a_service_that_we_leave_alone_or_beside_another_controller() {
    let mut world = with_group();
    world.web().intent = Intent::Leave;
    assert_eq!(world.sweep().unwrap(), NONE, "paused, or of another class");
    world.web().uid.clear();
    assert_eq!(world.sweep().unwrap(), NONE, "not decoded");

    let mut world = with_group();
    world.force_delete("web");
    world.cluster.default_class = false;
    assert_eq!(world.sweep().unwrap(), NONE);
}

#[test]
fn a_failed_read_closes_nothing_that_depends_on_it() {
    for kind in ["balancer", "floating", "group", "listener", "pool", "member", "port"] {
        let mut world = World::serving(&[]);
        world.force_delete("web");
        let written = world.state().writes.len();
        world.state().broken = Some(kind);
        assert!(world.sweep().is_err(), "{kind}");
        assert_eq!(world.state().writes.len(), written, "{kind}");
    }
}

#[test]
fn a_service_that_went_while_no_controller_ran_is_closed_once_most_of_its_nodes_report() {
    let mut world = with_group();
    world.cluster.services.clear();
    world.restart();
    // So it is for good in a copy from a backup, even one that has taken over a machine.
    for reporting in [&[][..], &["node1"]] {
        let all = std::mem::take(&mut world.cluster.reporting);
        world.cluster.reporting = Arc::new(reporting.iter().map(|name| name.to_string()).collect());
        assert_stays_open(&world, "listener");
        let plan = world.dry_sweep();
        assert_eq!((plan.changes.len(), plan.warnings.len(), plan.orphans.len()), (0, 1, 3));
        world.cluster.reporting = all;
    }
    assert_eq!(world.dry_sweep().changes.len(), CLOSE.len());
    assert_eq!(world.sweep().unwrap(), CLOSE);
}

#[test]
fn a_service_that_has_been_paused_since_the_start_is_closed_when_it_goes_but_not_in_a_copy() {
    let mut world = with_group();
    world.web().intent = Intent::Leave;
    world.restart();
    world.force_delete("web");
    let all = std::mem::take(&mut world.cluster.reporting);
    assert_stays_open(&world, "listener");
    world.cluster.reporting = all;
    assert_eq!(world.sweep().unwrap(), CLOSE);
}

#[test]
fn a_service_that_is_served_and_goes_between_two_sweeps_is_closed_by_the_one_after() {
    let mut world = World::new();
    world.settings.manage_security_groups = true;
    let services = std::mem::take(&mut world.cluster.services);
    world.sweep().unwrap();
    world.cluster.services = services;
    world.pass("web");
    world.cluster.services.clear();
    assert_eq!(world.sweep().unwrap(), NONE, "this view may be older than the Service");
    assert_eq!(world.sweep().unwrap(), CLOSE);
}

#[test]
fn a_copy_of_the_cluster_keeps_the_group_of_a_service_that_was_made_again_after_the_backup() {
    let mut world = World::new();
    world.settings.manage_security_groups = true;
    let in_backup = world.cluster.services.clone();
    world.add_service("web", 81);
    world.converge("web");
    world.cluster.services = in_backup;
    world.restart();
    world.cluster.reporting = Arc::default();
    assert!(world.pass("web").is_done());
    assert_stays_open(&world, "security group");
}

#[test]
fn a_service_that_goes_after_the_first_sweep_is_closed_and_then_nothing_is_read() {
    let mut world = World::serving(&[]);
    world.pass("web");
    assert_eq!(world.sweep().unwrap(), NONE);
    world.cluster.services.clear();
    assert_eq!(world.sweep().unwrap(), ["delete listener"]);
    world.state().reads = 0;
    world.sweep().unwrap();
    assert_eq!(world.state().reads, 0);
}

#[test]
fn a_sweep_that_finds_the_balancer_pending_fails_so_that_it_is_tried_again() {
    let mut world = with_group();
    world.force_delete("web");
    world.tamper("balancer", json!({ "stuck": true }));
    let written = world.state().writes.len();
    assert!(matches!(world.sweep(), Err(Failure::Busy(_))));
    assert_eq!(world.state().writes.len(), written);
    world.tamper("balancer", json!({ "stuck": false }));
    assert_eq!(world.sweep().unwrap(), CLOSE);
}

#[test]
fn a_listener_that_is_kept_keeps_its_security_group() {
    for (kind, edit) in [
        ("balancer", json!({ "name": "mine", "tags": [] })),
        ("listener", json!({ "name": "mine", "tags": [] })),
        ("listener", json!({ "l7policies": [{ "id": "policy" }] })),
    ] {
        let mut world = with_group();
        world.force_delete("web");
        world.tamper(kind, edit);
        assert_eq!(world.sweep().unwrap(), NONE, "{kind}");
    }
}

#[test]
fn a_service_that_came_after_the_sweep_began_is_not_taken_for_gone() {
    let mut world = with_group();
    world.force_delete("web");
    world.add_service("web", 80);
    world.pass("web");
    // The provider has made a pass over it, though the sweep's view of the cluster lacks it.
    world.cluster.services.clear();
    let written = world.state().writes.len();
    assert!(world.sweep().is_err());
    assert_eq!(world.state().writes.len(), written);
}

#[test]
fn an_old_group_goes_once_the_service_of_the_same_name_has_its_own() {
    let mut world = with_group();
    world.add_service("web", 80);
    world.restart();
    assert!(world.sweep().unwrap_err().is_wait());
    world.pass("web");
    assert_eq!(world.sweep().unwrap(), CLOSE[1..]);
    assert_eq!(world.one("group")["name"], names::group(world.web()));
}

#[track_caller]
fn assert_stays_open(world: &World, kind: &str) {
    let written = world.state().writes.len();
    let Err(Failure::Postponed(why)) = world.sweep() else { panic!("it should wait") };
    assert!(why.starts_with(kind) && why.contains("seen reporting"), "{why}");
    assert_eq!(world.state().writes.len(), written);
}

const CLOSE: [&str; 4] = ["delete listener", "update port", "update port", "delete group"];
