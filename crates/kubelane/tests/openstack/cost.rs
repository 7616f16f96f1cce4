//! What a change costs where there are many Services.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::scene::*;

#[test]
fn a_restart_a_resync_a_label_and_a_new_node_cost_few_calls() {
    let s = Scene::start("");
    let count = if is_full() { 50 } else { 6 };
    let (creating, most) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    s.proxy.intercept(move |call, forward| {
        let creates = usize::from(call.kind() == "POST loadbalancers");
        seen.fetch_max(creating.fetch_add(creates, SeqCst) + creates, SeqCst);
        let reply = forward(call);
        creating.fetch_sub(creates, SeqCst);
        Some(reply)
    });
    let create = |n| s.create(&format!("web{n}"), NO, NO);
    let services: Vec<_> = (0..count).map(create).collect();
    for service in &services {
        s.until(service, "an address", || !service.ingress().is_empty());
    }
    assert!(most.load(SeqCst) <= 2, "Octavia locks the project for each create");
    let wave = |passes: usize| {
        for done in passes - count + 1..=passes {
            s.until(&services[0], "another pass", || s.passes("ready") >= done);
        }
    };

    s.expect_no_work(count);
    let restart = calls(&s, "a restart");
    assert!(restart <= count + 8, "{restart}");

    // The node is watched after the label, so a pass that the label caused would be counted.
    s.patch_node("node1", json!({"metadata": {"labels": {"example.com/unselected": "1"}}}));
    s.controller().settle();
    assert_eq!(calls(&s, "a label"), 0);
    s.add_node(2);
    wave(2 * count);
    s.controller().settle();
    assert_eq!(s.proxy.writes(), vec!["PUT pools/members"; count]);
    assert_eq!(s.passes("ready"), 2 * count);
    let join = calls(&s, "a new node");
    assert!(join <= (4 * count).max(3 * count + 12), "{join}");

    // New settings make the same passes as the timer, with nothing remembered.
    s.configure("max-shared-lb = 3");
    wave(3 * count);
    let resync = calls(&s, "a resync");
    assert!(resync <= count + 8, "{resync}");
}

/// Counts and forgets the calls. The rig's pages hold two objects, where a cloud's hold a
/// thousand, so the later pages of a list are not counted.
fn calls(s: &Scene, what: &str) -> usize {
    let all = s.proxy.calls();
    s.proxy.forget_calls();
    let pages = all.iter().filter(|(call, _)| call.path.contains("marker=")).count();
    println!("{what}: {} calls, and {pages} later pages", all.len() - pages);
    all.len() - pages
}
