//! Troubles that must not pass in silence, and work that must not be done in vain.

use std::time::Duration;

use kubelane_controller::Outcome;
use kubelane_testbed::{eventually, json};

use crate::{fake::*, stage::*};

#[test]
fn a_service_that_waits_for_too_long_fails_until_the_cloud_moves() {
    let stage = Stage::new();
    let after = Duration::from_millis(50);
    let waiting = Outcome::Waiting { on: "balancer b1, which is PENDING_UPDATE".into(), after };
    stage.cloud.state().scripts.insert("web".into(), vec![waiting]);
    let (controller, web) = (stage.start("a impatient", ""), stage.service("web", json!({})));
    web.wait_for_event("SyncLoadBalancerFailed", &["PENDING_UPDATE", "too long"]);
    let failing = || controller.metric("kubelane_controller_failing_services");
    eventually("the failing Services", 1.0, failing);
    assert!(controller.metric("kubelane_controller_passes_total{result=\"waiting\"}") > 0.0);

    stage.cloud.mend();
    web.wait_for_address();
    eventually("the failing Services", 0.0, failing);
}

#[test]
fn neither_a_leader_nor_a_standby_is_ready_with_a_wrong_secret() {
    let stage = Stage::new();
    let leader = stage.start("a", "--leader-elect=true");
    leader.settle();
    let standby = stage.start("b wrong-secret", "--leader-elect=true");
    standby.wait_for_health(503, &["standing by", "the secret is wrong"]);
    let logged_in = |replica: &Replica| replica.metric("kubelane_controller_logged_in");
    assert_eq!([&leader, &standby].map(logged_in), [1.0, 0.0]);

    stage.configure("b");
    stage.configure("a wrong-secret");
    standby.wait_for_health(200, &[]);
    leader.wait_for_health(503, &["the secret is wrong"]);
}

#[test]
fn two_classes_that_come_to_one_lease_name_do_not_wait_for_each_other_in_silence() {
    let stage = Stage::new();
    let start = |name, class| {
        let flags =
            format!("--leader-elect=true --default-class=false --load-balancer-class={class}");
        stage.start(name, &flags)
    };
    let leader = start("a", "a.io/x-y");
    leader.settle();
    start("b", "a.io/x-y").wait_for_health(200, &["standing by"]);
    start("c", "a.io/x.y").wait_for_health(503, &["another class", "--leader-elect-resource-name"]);
}

#[test]
fn a_node_label_starts_a_pass_only_for_the_services_that_read_it() {
    let stage = Stage::new();
    stage.service("picky", json!({"metadata": {"annotations": {LABEL: "edge"}}}));
    stage.service("plain", json!({}));
    let controller = stage.start("a picky", "");
    controller.settle();
    let work = || {
        let passes = ["picky", "plain"].map(|name| stage.cloud.passes(name).len());
        (passes, stage.cloud.state().upkeeps)
    };
    let label = |key: &str| {
        let patch = json!({"metadata": {"labels": {key: "yes"}}});
        stage.api.request("PATCH", "/api/v1/nodes/node1", Some(&patch)).unwrap();
    };
    let ([picky, plain], upkeeps) = work();
    label("unread");
    label("edge");
    stage.wait_for_passes("picky", picky + 1);
    controller.settle();
    assert_eq!(work(), ([picky + 1, plain], upkeeps));
}

#[test]
fn a_write_that_relies_on_an_annotation_waits_until_that_has_landed() {
    let stage = Stage::new();
    let _controller = stage.run("");
    // With the annotation that is to be recorded, they are more than the API server allows.
    let filler = "x".repeat((256 << 10) - RECORD.len() - "filler".len() - 4);
    let web =
        stage.service("web", json!({"metadata": {"annotations": {RECORD: "", "filler": filler}}}));
    web.wait_for_event("SyncLoadBalancerFailed", &["annotat"]);
    assert_eq!(stage.cloud.writes(), [""; 0]);

    web.patch(json!({"metadata": {"annotations": {"filler": null}}}));
    web.wait_for_address();
    let annotations =
        &stage.api.get("/api/v1/namespaces/default/services/web")["metadata"]["annotations"];
    assert_eq!(annotations["fake/place"], "here");
}
