//! One Service hurts only itself, its members and narrowed access follow, and no failure is silent.

use std::time::Duration;

use kubelane_controller::{Outcome, Reconciler};
use kubelane_testbed::arm::{Call, Cloud, Effect, Fault, Resource};
use serde_json::json;

use super::rig::*;
use crate::tests::*;

const RANGE: &str = "192.0.2.0/24";

/// The rig's timeouts are an hour, so a batch that sat out the operation would end it.
#[test]
fn an_unrelated_service_costs_the_same_beside_a_slow_operation() {
    let cost = |slow: Option<&str>| {
        let mut rig = Rig::new(by_address());
        rig.serve(service("old", &[]));
        rig.add(service("slow", &[]));
        if let Some(kind) = slow {
            rig.arm.inject(Fault::on("PUT", kind, Effect::Slow(SLOW)));
            (rig.azure.timeouts.grace, rig.has_backlog) = (SHORT, true);
        }
        rig.batch_until(|name| name == "slow", |rig| rig.is_busy() || rig.is_ready("slow"));
        assert_eq!(matches!(rig.answers["slow"], Outcome::Waiting { .. }), slow.is_some());

        (rig.azure.timeouts.grace, rig.has_backlog) = (LONG, false);
        let is_counted = |call: &Call| !call.path.contains("/operations/");
        let before = rig.arm.count(is_counted);
        rig.add(service("other", &[INTERNAL]));
        rig.batch(|name| name == "other");
        assert!(rig.is_ready("other") && rig.arm.with(|cloud| cloud.is_idle()) == slow.is_none());
        let calls = rig.arm.count(is_counted) - before;

        rig.arm.with(Cloud::hurry);
        rig.batch(|name| name == "slow");
        assert!(rig.is_ready("slow"));
        calls
    };
    let alone = cost(None);
    for kind in ["/publicIPAddresses/", "/loadBalancers/", "/networkSecurityGroups/"] {
        assert!(cost(Some(kind)) <= alone + 1, "{kind}");
    }
}

#[test]
fn a_slow_public_ip_holds_up_no_other_service_of_its_batch() {
    let mut rig = Rig::new(by_address());
    for (name, kind) in [("slow", &[][..]), ("web", &[]), ("inner", &[INTERNAL])] {
        rig.add(service(name, kind));
    }
    let slow = format!("/publicIPAddresses/k-{}", rig.prefix("slow"));
    rig.arm.inject(Fault::on("PUT", &slow, Effect::Slow(SLOW)));
    (rig.azure.timeouts.grace, rig.has_backlog) = (SHORT, true);
    rig.batch_until(|_| true, |rig| rig.is_ready("web") && rig.is_ready("inner") && rig.is_busy());
    assert!(matches!(rig.answers["slow"], Outcome::Waiting { after: Duration::ZERO, .. }));
    rig.arm.with(Cloud::hurry);
    rig.has_backlog = false;
    rig.batch(|_| true);
    assert!(rig.is_ready("slow"));
    assert_eq!(rig.arm.count(|call| call.is_write() && call.path.contains(&slow)), 1);
}

#[test]
fn the_search_for_a_refused_service_sits_out_no_slow_operation() {
    let mut rig = Rig::new(by_address());
    rig.serve(service("old", &[INTERNAL]));
    rig.add(service("good", &[INTERNAL]));
    rig.add(service("bad", &[INTERNAL]).tcp(23));
    let policy = Effect::status(403, "RequestDisallowedByPolicy");
    rig.arm.inject(Fault::on("PUT", "/loadBalancers/", policy).holding("-TCP-23").always());
    rig.arm.inject(Fault::on("PUT", "/loadBalancers/", Effect::Slow(SLOW)));
    (rig.azure.timeouts.grace, rig.azure.timeouts.stall) = (SHORT, 25 * SHORT);
    rig.batch_until(|_| true, |rig| rig.is_busy() || rig.is_ready("good"));
    assert!(matches!(rig.answers["good"], Outcome::Waiting { .. }));
    rig.arm.with(Cloud::hurry);
    (rig.azure.timeouts.grace, rig.azure.timeouts.stall) = (LONG, LONG);
    rig.batch_until(|_| true, |rig| rig.is_ready("good"));
    assert_says(rig.failure("bad"), "RequestDisallowedByPolicy");
}

#[test]
fn a_narrowing_that_meets_a_busy_security_group_is_tried_again() {
    let mut rig = Rig::new(by_address());
    let address = rig.serve(service("web", &[]));
    rig.service("web").annotate(IPV4, "nonsense");
    rig.service("web").source_ranges = vec![RANGE.into()];
    rig.arm.with(|cloud| cloud.set_state(GROUP, "Updating"));
    rig.requeues.clear();
    rig.batch(|_| true);
    assert_eq!(rig.requeues, ["web"]);
    rig.arm.with(|cloud| cloud.set_state(GROUP, "Succeeded"));
    rig.batch(|_| true);
    assert_eq!(rig.sources(&address, 80), [RANGE]);
}

#[test]
fn a_service_that_fails_narrows_no_port_or_address_of_another() {
    let mut rig = Rig::new(by_address());
    let address = rig.serve(service("web", &[]));
    rig.serve(service("sharer", &[(IPV4, &address)]).tcp(81));
    let own = rig.serve(service("lister", &[("azure-additional-public-ips", &address)]));
    *rig.service("sharer") = rig.service("sharer").clone().tcp(80);
    rig.service("sharer").annotate("port_80_no_lb_rule", "true");
    for name in ["sharer", "lister"] {
        rig.service(name).annotate(IPV4, "nonsense");
        rig.service(name).source_ranges = vec![RANGE.into()];
    }
    rig.batch(|name| name != "web");
    let places = [(&address, 80), (&address, 81), (&own, 80)];
    assert_eq!(places.map(|(ip, port)| rig.sources(ip, port)), [["Internet"], [RANGE], [RANGE]]);
}

#[test]
fn freeing_a_failed_balancer_takes_out_nothing_that_could_not_be_put_back() {
    let mut rig = Rig::new(by_address());
    let names = ["sound", "invalid", "moving", "paused"];
    names.iter().for_each(|name| rig.add(service(name, &[])));
    rig.settle();
    rig.service("invalid").annotate(IPV4, "nonsense");
    rig.service("moving").annotate(PIP_NAME, "absent");
    rig.service("paused").intent = Intent::Leave;
    rig.arm.with(|cloud| cloud.set_state("loadBalancers/k", "Failed"));
    rig.arm.inject(Fault::on("PUT", "/loadBalancers/", Effect::FailOperation).always());
    let start = rig.arm.writes().len();
    rig.batch(|name| name == "sound");
    let writes = rig.arm.writes().split_off(start);
    let is_left_out = names.map(|name| {
        let rule = format!("{}-TCP-80", rig.prefix(name));
        writes.iter().any(|call| call.body.child("loadBalancingRules", &rule).is_none())
    });
    assert_eq!(is_left_out, [true, false, false, false]);
    assert!(writes.iter().all(|call| call.body.list("frontendIPConfigurations").len() == 4));
}

#[test]
fn freeing_a_failed_security_group_lifts_no_deny() {
    let mut rig = Rig::new(by_address());
    let deny = ("azure-deny-all-except-load-balancer-source-ranges", "true");
    rig.serve(service("web", &[(RANGES, RANGE), deny]));
    rig.arm.with(|cloud| cloud.set_state(GROUP, "Failed"));
    rig.arm.inject(Fault::on("PUT", GROUP, Effect::FailOperation).always());
    let start = rig.arm.writes().len();
    rig.batch(|_| true);
    let writes = rig.arm.writes().split_off(start);
    let all_have = |access| {
        let has =
            |call: &Call| call.body.list("securityRules").iter().any(|r| r.at("access") == access);
        writes.iter().all(has)
    };
    assert!(all_have("Deny") && !all_have("Allow"));
}

/// Runs batches of one Service until its write is running, and lets that fail after the last.
fn fail_after_the_batch(rig: &mut Rig, name: &str, fault: Fault) {
    (rig.azure.timeouts.grace, rig.azure.timeouts.stall) = (SHORT, SHORT);
    rig.arm.with(|cloud| cloud.behaviour().write_delay = SLOW);
    rig.arm.inject(fault);
    rig.batch_until(|due| due == name, Rig::is_busy);
    (rig.azure.timeouts.grace, rig.azure.timeouts.stall) = (LONG, LONG);
    rig.arm.with(|cloud| {
        cloud.behaviour().write_delay = Duration::ZERO;
        cloud.hurry();
    });
}

#[test]
fn an_operation_that_fails_after_its_batch_is_undone_by_whichever_batch_comes_next() {
    for (next, is_edited) in [("old", false), ("old", true), ("other", false)] {
        let mut rig = Rig::new(by_address());
        rig.serve(service("old", &[]));
        rig.serve(service("other", &[]));
        *rig.service("old") = rig.service("old").clone().tcp(23);
        let fault = Fault::on("PUT", "/loadBalancers/", Effect::FailOperation);
        fail_after_the_batch(&mut rig, "old", fault.holding("-TCP-23").always());
        if is_edited {
            rig.service("old").labels.insert("team".into(), "a".into());
        }
        rig.batch_until(|name| name == next, |rig| !rig.is_waiting(next));
        let prefix = rig.prefix("old");
        assert_eq!(rig.rules(&prefix), [format!("{prefix}-TCP-80")], "{next} {is_edited}");
        assert_eq!(rig.arm.get("loadBalancers/k").at("provisioningState"), "Succeeded");
        rig.batch_until(|_| true, |rig| !rig.is_waiting("old"));
        assert_says(rig.failure("old"), "InternalServerError");
        assert!(rig.is_ready("other") && !rig.warnings.contains("RulesWithdrawn"));
    }
}

#[test]
fn a_narrowing_that_fails_after_its_batch_is_reported_and_not_undone() {
    let mut rig = Rig::new(by_address());
    let address = rig.serve(service("web", &[]));
    rig.service("web").annotate(IPV4, "nonsense");
    rig.service("web").source_ranges = vec![RANGE.into()];
    rig.requeues.clear();
    fail_after_the_batch(&mut rig, "web", Fault::on("PUT", GROUP, Effect::FailOperation));
    assert!(rig.requeues.contains(&"web".into()));
    let writes = rig.arm.writes().len();
    rig.batch_until(|_| true, |rig| rig.warnings.contains("web: SourceRangesNotEnforced"));
    assert_eq!(rig.sources(&address, 80), [RANGE]);
    assert_eq!(rig.arm.writes().len(), writes);
    rig.requeues.clear();
    rig.batch(|_| true);
    assert_eq!(rig.requeues, [""; 0]);
}

#[test]
fn a_service_that_waits_for_its_pool_has_it_filled_though_its_batch_writes_nothing() {
    let mut rig = Rig::new(json!({}));
    rig.arm.with(|cloud| cloud.behaviour().unlisted = Some("/loadbalancers/".into()));
    rig.add(service("web", &[INTERNAL]));
    rig.batch(|_| true);
    rig.sync_pools().unwrap();
    assert_eq!(rig.members("k-internal"), [0; 0]);

    rig.arm.with(|cloud| cloud.behaviour().unlisted = None);
    rig.wants_pool_sync = false;
    rig.batch(|_| true);
    assert!(rig.is_waiting("web") && rig.wants_pool_sync);
    rig.sync_pools().unwrap();
    rig.wants_pool_sync = false;
    rig.batch(|_| true);
    assert!(rig.is_ready("web") && !rig.wants_pool_sync);
    assert_eq!(rig.members("k-internal"), [0, 1, 2]);
}

#[test]
fn machines_join_one_balancer_while_an_operation_runs_on_another() {
    let mut rig = Rig::new(json!({}));
    rig.add(service("web", &[]));
    rig.add(service("inner", &[INTERNAL]));
    rig.batch(|_| true);
    rig.arm.with(|cloud| cloud.set_state("loadBalancers/k", "Updating"));
    assert_says(&rig.sync_pools().unwrap_err(), "an operation on loadBalancers/k");
    assert_eq!([rig.members("k-internal"), rig.members("k")], [vec![0, 1, 2], vec![]]);
    rig.arm.with(|cloud| cloud.set_state("loadBalancers/k", "Succeeded"));
    rig.sync_pools().unwrap();
    assert_eq!(rig.members("k"), [0, 1, 2]);
}

#[test]
fn an_additional_address_is_published_as_the_api_server_is_read() {
    let mut rig = Rig::new(by_address());
    rig.serve(service("web", &[("azure-additional-public-ips", "::ffff:203.0.113.9")]));
    assert_eq!(rig.addresses("web")[1], "203.0.113.9");
    assert_eq!(rig.sources("203.0.113.9", 80), ["Internet"]);
}

#[test]
fn a_failed_operation_and_a_kill_block_no_other_service() {
    for (kind, poison) in
        [("/loadBalancers/", "\"frontendPort\":23"), ("/networkSecurityGroups/", "[\"23\"]")]
    {
        for was_serving in [false, true] {
            let mut rig = Rig::new(by_address());
            ["healthy", "doomed"].iter().for_each(|name| rig.add(service(name, &[])));
            rig.add(service("bad", &[]));
            rig.batch(|name| was_serving || name != "bad");
            let addresses = rig.addresses("healthy");
            *rig.service("bad") = rig.service("bad").clone().tcp(23);
            let fail = || Fault::on("PUT", kind, Effect::FailOperation).holding(poison).always();
            rig.arm.inject(fail());
            rig.arm.inject(Fault::on("PUT", kind, Effect::Hold { applied: false }));
            rig.batch(|name| name == "bad");
            rig.arm.inject(fail());

            rig.add(service("new", &[]));
            rig.service("doomed").intent = Intent::Remove;
            rig.batch(|name| name != "bad");
            assert!(
                rig.is_ready("new") && rig.is_ready("healthy") && !rig.has("doomed"),
                "{:?}",
                rig.answers
            );
            assert!(rig.requeues.contains(&"bad".into()) && !rig.warnings.contains("healthy"));
            rig.batch(|_| true);
            assert_says(rig.failure("bad"), "InternalServerError");
            assert!(rig.is_ready("healthy") && rig.addresses("healthy") == addresses);
        }
    }
}

#[test]
fn a_failure_that_is_no_services_leaves_every_rule_in_place() {
    let mut rig = Rig::new(by_address());
    ["a", "b"].iter().for_each(|name| rig.add(service(name, &[])));
    rig.settle();
    rig.arm.with(|cloud| cloud.set_state("loadBalancers/k", "Failed"));
    rig.arm.inject(Fault::on("PUT", "/loadBalancers/", Effect::FailOperation).always());
    rig.batch(|name| name == "a");
    assert_eq!(rig.rules("a").len(), 2);
    let start = rig.arm.writes().len();
    rig.batch(|name| name == "a");
    let is_whole = |call: &Call| call.body.list("loadBalancingRules").len() == 2;
    assert!(rig.arm.writes()[start..].iter().all(is_whole));
}

#[test]
fn no_address_is_published_over_a_pool_that_an_error_keeps_empty() {
    let mut rig = Rig::new(json!({}));
    let denied = || Effect::status(403, "LinkedAuthorizationFailed");
    rig.arm.inject(Fault::on("PUT", "/virtualMachineScaleSets/", denied()).always());
    rig.add(service("web", &[]));
    rig.settle();
    assert_says(rig.failure("web"), "LinkedAuthorizationFailed");
    assert_eq!(rig.addresses("web"), [""; 0]);
    rig.arm.heal();
    rig.sync_pools().unwrap();
    assert_eq!(rig.requeues, ["web"]);
    rig.settle();

    rig.warnings.clear();
    rig.arm.inject(Fault::on("PUT", "/virtualMachineScaleSets/", denied()).always());
    rig.add_nodes(|cloud| cloud.add_scale_set("more", 1));
    rig.settle();
    assert!(rig.is_ready("web"));
    assert_says(&rig.warnings, "web: BackendPoolUpdateFailed");
}

#[test]
fn a_node_that_is_ahead_of_its_machine_is_looked_for_again() {
    let mut rig = Rig::new(json!({}));
    rig.arm.with(|cloud| cloud.behaviour().unlisted = Some("/virtualmachines/".into()));
    rig.add(service("web", &[]));
    rig.settle();
    assert_says(&rig.warnings, "web: BackendPoolEmpty");
    assert_says(&rig.sync_pools().unwrap_err(), "has no VM in Azure");
    rig.arm.with(|cloud| cloud.behaviour().unlisted = None);
    rig.sync_pools().unwrap();
    assert_eq!(rig.members("k"), [0, 1, 2]);
}

#[test]
fn a_wrong_login_fails_the_check() {
    for (settings, passes) in [
        (json!({}), true),
        (json!({ "aadClientSecret": "wrong" }), false),
        (json!({ "resourceGroup": "absent" }), false),
    ] {
        let rig = Rig::new(settings);
        assert_eq!(rig.runtime.block_on(rig.azure.check()).is_ok(), passes);
    }
}

#[test]
fn a_policy_that_rewrites_a_tag_holds_up_nothing() {
    let mut rig = Rig::new(json!({ "tags": "env=dev" }));
    rig.arm.with(|cloud| cloud.behaviour().policy_tags = vec![("env", "production")]);
    rig.serve(service("web", &[]));
    assert_says(&rig.warnings, "web: TagsOverruled");
    assert_eq!(
        rig.arm.count(|call| call.is_write() && call.path.contains("/publicIPAddresses/")),
        1
    );
    assert_eq!(rig.settle(), [""; 0]);
}

#[test]
fn what_upstream_passes_over_keeps_its_present_value() {
    let all_ports = ("azure-load-balancer-enable-high-availability-ports", "true");
    let (interval, port) =
        ("azure-load-balancer-health-probe-interval", "port_80_health-probe_port");
    let (timeout, ip_tags) = ("azure-load-balancer-tcp-idle-timeout", "azure-pip-ip-tags");
    for (kind, key) in [
        (&[INTERNAL, all_ports, (interval, "9")][..], interval),
        (&[INTERNAL, all_ports, (port, "10256")], port),
        (&[("port_80_no_lb_rule", "true")], timeout),
        (&[(ip_tags, "a=1")], ip_tags),
    ] {
        let mut rig = Rig::new(by_address());
        rig.serve(service("web", kind));
        rig.service("web").annotate(key, "b=2");
        rig.service("web").source_ranges = vec![RANGE.into()];
        assert_eq!(rig.settle(), ["PUT networkSecurityGroups/nodes"], "{key}");
        assert!(rig.is_ready("web"), "{key}");
        assert_says(&rig.warnings, key);
    }
}

#[test]
fn members_and_narrowed_sources_follow_whatever_else_is_wrong() {
    let mut rig = Rig::new(by_address());
    let names = ["invalid", "refused", "direct", "untakeable"];
    for (name, port) in names.into_iter().zip(80..) {
        let kind = if name == "direct" { &[NO_FLOATING_IP][..] } else { &[] };
        rig.add(service(name, kind).tcp(port));
    }
    rig.settle();
    let policy = Effect::status(403, "RequestDisallowedByPolicy");
    rig.arm.inject(Fault::on("PUT", "/loadBalancers/", policy).holding("-TCP-23").always());
    *rig.service("refused") = rig.service("refused").clone().tcp(23);
    for name in names {
        rig.service(name).source_ranges = vec![RANGE.into()];
        if name != "refused" {
            rig.service(name).annotate(IPV4, "nonsense");
        }
    }
    rig.service("untakeable").annotate("azure-allowed-service-tags", "NoSuchTag");
    rig.add_nodes(|cloud| cloud.scale_out("pool", 1));
    rig.settle();
    assert!(!names.iter().any(|name| rig.is_ready(name)));
    let node = rig.cluster.nodes[0].addresses[0].1.to_string();
    let places = [
        (rig.addresses("invalid").remove(0), 80),
        (rig.addresses("refused").remove(0), 81),
        (node, 30082),
    ];
    assert_eq!(places.map(|(address, port)| rig.sources(&address, port)), [[RANGE]; 3]);
    assert_says(&rig.warnings, "untakeable: SourceRangesNotEnforced");
    assert_eq!(rig.members("k"), [0, 1, 2, 3]);
}
