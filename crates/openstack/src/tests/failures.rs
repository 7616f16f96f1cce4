use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kubelane_controller::{Forbidden, Intent, Outcome, Permit};
use kubelane_rest::ErrorKind;
use serde_json::json;

use super::{
    memory_cloud::PENDING,
    world::{NONE, WEB, World},
};
use crate::wanted::annotations::{ADDRESS, ID};

#[test]
fn f14_a_balancer_in_error_is_rebuilt_only_if_it_never_had_a_published_address() {
    let mut world = World::new();
    world.state().fate = Some("ERROR");
    world.pass("web").failed("went into ERROR");
    world.state().fate = None;
    // As cloud-provider-openstack leaves it.
    let id = world.one("balancer")["id"].as_str().unwrap().to_owned();
    let writes = world.apply(&[(ID, &id)]).writes;
    assert_eq!(writes, ["delete balancer", "create balancer", "create floating"]);

    world.tamper("balancer", json!({ "provisioning_status": "ERROR" }));
    world.refuses("web", "in ERROR");
    world.settings.cascade_delete = false;
    world.delete("web");
    world.assert_empty();
}

#[test]
fn f14_a_stuck_balancer_is_waited_for_and_is_no_failure() {
    let mut world = World::new();
    world.state().fate = Some(PENDING);
    for writes in [&["create balancer"][..], &[]] {
        let pass = world.pass("web");
        assert!(matches!(pass.outcome, Outcome::Waiting { .. }) && pass.reads < 30, "{pass:#?}");
        assert_eq!(pass.writes, writes);
    }
    world.state().fate = None;
    assert_eq!(world.apply(&[]).writes, ["create floating"]);
}

#[test]
fn a_write_that_meets_someone_elses_is_no_failure() {
    let mut world = World::serving(&[]);
    world.add_node(3);
    world.state().meanwhile = Some(|state| {
        let balancer = state.objects.iter_mut().find(|object| object["kind"] == "balancer");
        balancer.unwrap()["provisioning_status"] = PENDING.into();
    });
    assert!(matches!(world.pass("web").outcome, Outcome::Waiting { .. }));
    assert_eq!(world.apply(&[]).writes, ["set members"]);
}

#[test]
fn f14_a_refused_create_is_not_repeated_until_an_input_changes() {
    let mut world = World::new();
    world.state().refuse = Some(("listener", ErrorKind::Invalid));
    world.pass("web").failed("refused");
    world.refuses("web", "not asking again");
    world.state().refuse = None;
    let writes = world.apply(&[("connection-limit", "5")]).writes;
    assert_eq!(writes[..2], ["create balancer", "create pool"]);
}

#[test]
fn f14_the_port_of_a_refused_create_is_named_and_no_port_is_deleted() {
    let mut world = World::new();
    world.state().refuse = Some(("listener", ErrorKind::Invalid));
    world.state().meanwhile = Some(|state| {
        state.add_vip_port("leaked-long-ago")["created_at"] = "2020-01-01T00:00:00Z".into();
        state.add_vip_port("theirs");
        state.add("balancer", json!({ "id": "theirs" }));
    });
    let pass = world.pass("web");
    assert_eq!(pass.writes, ["create balancer"]);
    pass.warned("LoadBalancerLeftover").warned("Look at octavia-lb-never-made,");
}

#[test]
fn f14_a_refusal_that_left_no_port_spares_the_port_of_a_create_under_way() {
    let mut world = World::new();
    world.state().refuse = Some(("listener", ErrorKind::Invalid));
    world.state().leaks_nothing = true;
    world.state().meanwhile = Some(|state| _ = state.add_vip_port("under-way"));
    assert_eq!(world.pass("web").writes, ["create balancer"]);
}

#[test]
fn f14_after_a_full_quota_the_children_go_apart() {
    let mut world = World::new();
    world.state().refuse = Some(("pool", ErrorKind::Quota));
    assert_eq!(world.pass("web").writes, ["create balancer"]);
    assert_eq!(world.pass("web").writes, ["create balancer", "create pool"]);
    assert_eq!(world.pass("web").writes, ["create pool"]);
}

#[test]
fn f14_what_can_be_checked_is_checked_before_the_post() {
    for key in ["subnet-id", "member-subnet-id", "port-id", "floating-subnet-id"] {
        let mut world = World::new();
        world.annotate("web", &[(key, "no-such")]);
        world.refuses("web", "no-such");
    }
}

#[test]
fn a_balancer_that_was_created_twice_loses_its_twin() {
    for annotated in [true, false] {
        let mut world = World::serving(&[]);
        let kept = world.one("balancer");
        let twin = json!({ "name": WEB, "tags": kept["tags"], "vip_subnet_id": "v4" });
        world.state().create("balancer", twin).unwrap();
        world.state().objects.last_mut().unwrap()["created_at"] = "1969".into();
        if !annotated {
            world.annotate("web", &[(ID, "-")]);
        }
        assert_eq!(world.apply(&[]).warned("twice").writes, ["delete balancer"]);
        assert_eq!(world.one("balancer"), kept);
    }
}

#[test]
fn a_failed_read_writes_nothing_and_releases_no_finalizer() {
    for intent in [Intent::Ensure, Intent::Remove] {
        for kind in ["balancer", "listener", "pool", "member", "monitor", "floating", "group"] {
            let mut world = World::serving(&[("enable-health-monitor", "true")]);
            world.settings.manage_security_groups = true;
            (world.web().intent, world.state().broken) = (intent, Some(kind));
            world.refuses("web", "503");
        }
    }
}

#[test]
fn no_write_follows_the_loss_of_the_permit() {
    for checks in 0..8 {
        let mut world = World::new();
        world.settings.manage_security_groups = true;
        let asked = AtomicUsize::new(0);
        world.permit = Permit::new(move || match asked.fetch_add(1, Relaxed) < checks {
            true => Ok(()),
            false => Err(Forbidden::LeaseLost),
        });
        assert!(world.pass("web").failed("lease").writes.len() <= checks);
        assert_eq!(world.pass("web").writes, NONE);
    }
}

#[test]
fn a_create_costs_six_calls_and_its_polls_and_an_idle_pass_five() {
    let mut world = World::new();
    let (create, polls) = (world.pass("web"), 1);
    assert_eq!(create.reads + create.writes.len(), 6 + polls);
    let idle = world.pass("web");
    assert_eq!((idle.reads, idle.writes.len()), (5, 0));
}

#[test]
fn f14_a_failed_balancer_that_served_is_kept_when_a_restore_has_dropped_the_status() {
    let mut world = World::serving(&[]);
    world.web().ingress.clear();
    world.tamper("balancer", json!({ "provisioning_status": "ERROR" }));
    assert!(world.web().annotations.contains_key(ADDRESS));
    world.refuses("web", "in ERROR");
}

#[test]
fn a_stuck_twin_does_not_hold_up_a_service_that_serves() {
    let mut world = World::serving(&[]);
    let tags = world.one("balancer")["tags"].clone();
    let twin = json!({ "name": WEB, "tags": tags, "vip_subnet_id": "v4", "stuck": true });
    world.state().create("balancer", twin).unwrap();
    world.add_node(3);
    assert_eq!(world.apply(&[]).writes, ["set members"]);
}

#[test]
fn a_new_pool_that_failed_does_not_replace_the_one_that_serves() {
    for (spoils, change) in [
        (("protocol", "PROXY"), "proxy-protocol"),
        (("protocol", "HTTP"), "x-forwarded-for"),
        (("kind", "member"), "proxy-protocol"),
    ] {
        let mut world = World::serving(&[]);
        let listener = world.one("listener");
        world.state().spoils = Some(spoils);
        world.annotate("web", &[(change, "true")]);
        for _ in 0..2 {
            world.pass("web").failed("in ERROR");
            assert_eq!((&world.one("listener"), world.all("pool").len()), (&listener, 2));
        }
        world.state().spoils = None;
        world.converge("web");
        assert_ne!(world.one("pool")["protocol"], "TCP");
    }
}

#[test]
fn the_id_of_another_projects_balancer_does_not_block_deletion() {
    let mut world = World::new();
    world.state().foreign = Some("theirs");
    world.annotate("web", &[(ID, "theirs")]);
    world.refuses("web", "403");
    assert_eq!(world.delete("web").writes, NONE);
}
