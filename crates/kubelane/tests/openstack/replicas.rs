//! Leader election, judged by who calls the cloud.

use crate::scene::*;

#[test]
fn only_the_leader_writes_and_another_takes_over_when_it_is_killed_or_cut_off() {
    let s = Scene::prepare("");
    // Each replica has its own way to the cloud, so its calls are told apart.
    let replica = |name: &str| {
        let proxy = FaultProxy::start(&s.namespace, &s.cloud);
        let file = s.launch.write(name, s.config(&proxy, &s.password(), ""));
        let launch = s.launch.clone().elected().flag(format!("--cloud-config={}", file.display()));
        let times = ["--leader-elect-lease-duration=10s", "--leader-elect-renew-deadline=8s"];
        let controller = launch.flags(times).start();
        controller.wait_until_ready();
        (controller, proxy)
    };
    let limit = |web: &Balanced, limit: u32| {
        web.patch(change(json!({"connection-limit": limit.to_string()}), NO));
    };
    let (first, first_calls) = replica("first");
    let web = s.create("web", NO, NO);
    s.until(&web, "a leader", || s.holder("kubelane-openstack").is_some());
    let (second, second_calls) = replica("second");
    s.expect(&web, json!({}));
    assert_eq!(first_calls.writes(), BUILD);
    assert_eq!(second_calls.writes(), NONE);

    first.kill();
    limit(&web, 1);
    let balancer = s.expect(&web, listener(json!({"connection_limit": 1})));
    assert_eq!(second_calls.writes(), ["PUT listeners"]);

    // The leader knows of work to do, but the balancer is busy until it has lost its lease.
    let (_third, third_calls) = replica("third");
    s.cloud.hold(".");
    s.cloud.update("loadbalancers", &id(&balancer), json!({"description": "busy"}));
    second_calls.forget_calls();
    limit(&web, 2);
    s.until(&web, "the leader to look", || !second_calls.calls().is_empty());
    let leader = s.holder("kubelane-openstack");
    second.link.cut();
    s.until(&web, "another leader", || s.holder("kubelane-openstack") != leader);
    s.cloud.hold("");
    s.expect(&web, listener(json!({"connection_limit": 2})));
    assert_eq!(second.wait().code(), Some(1));
    assert_eq!(second_calls.writes(), NONE);
    assert_eq!(third_calls.writes(), ["PUT listeners"]);
}
