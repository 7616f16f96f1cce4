use futures_util::FutureExt;
use kubelane_controller::{CloudConfig, Hop, Provider, Reconciler};
use kubelane_daemon::metrics::Page;
use serde_json::json;

use super::world::{WEB, World};
use crate::{OpenStack, annotations::ID, dry_run::dry_run, trace::trace};

fn orphan_kinds(world: &World) -> Vec<&'static str> {
    world.orphans().iter().map(|orphan| orphan.kind).collect()
}

/// Each hop as `kind` or `kind: problem`, depth first.
fn hops(world: &World) -> Vec<String> {
    fn flatten(hop: &Hop) -> Vec<String> {
        let problem = hop.trouble.as_ref().map(|t| format!(": {t}")).unwrap_or_default();
        [format!("{}{problem}", hop.kind)]
            .into_iter()
            .chain(hop.next.iter().flat_map(flatten))
            .collect()
    }
    let ctx = world.context(&world.cluster.services[0]);
    trace(&world.cloud, &ctx).now_or_never().unwrap().unwrap().iter().flat_map(flatten).collect()
}

#[test]
fn orphans_carry_this_clusters_marks_and_belong_to_no_service() {
    let mut world = World::new();
    world.settings.manage_security_groups = true;
    world.apply(&[]);
    world.add_sharer("api", 81);
    world.converge("api");
    assert!(orphan_kinds(&world).is_empty());
    world.cluster.services.remove(0);
    assert_eq!(orphan_kinds(&world), ["share of load balancer", "security group"]);
    world.cluster.services.clear();
    assert_eq!(
        orphan_kinds(&world),
        ["load balancer", "floating IP", "security group", "security group"]
    );
    world.cluster.name = "another".into();
    assert!(orphan_kinds(&world).is_empty());
}

#[test]
fn a_dry_run_lists_a_refusal_beside_the_other_plans_but_fails_with_the_cloud() {
    let mut world = World::new();
    world.add_service("api", 81);
    world.annotate("web", &[("connection-limit", "many")]);
    let contexts: Vec<_> =
        world.cluster.services.iter().map(|service| world.context(service)).collect();
    let found = dry_run(&world.cloud, &contexts).now_or_never().unwrap().unwrap();
    assert_eq!(
        (found.refusals[0].service.as_ref().unwrap().name(), found.changes.len()),
        ("web", 5)
    );
    world.state().broken = Some("balancer");
    assert!(dry_run(&world.cloud, &contexts).now_or_never().unwrap().is_err());
}

#[test]
fn a_trace_leads_from_the_address_to_the_members_and_names_trouble() {
    let mut world = World::new();
    assert!(hops(&world)[0].contains("no load balancer"));
    world.inherit(WEB, &[WEB]);
    assert_eq!(hops(&world), ["address", "listener", "probe", "member", "member"]);
    world.tamper("member", json!({ "operating_status": "ERROR" }));
    assert!(hops(&world)[3].contains("fails the probe"));
    world.make_local();
    world.cluster.nodes.pop();
    let hops = hops(&world);
    assert!(hops[2].contains("Local") && hops[3] == "member" && hops[4].contains("no node"));
}

#[test]
fn the_provider_reloads_groups_sharers_and_writes_its_metrics() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write = |settings: &str| {
        let login = "auth-url=http://127.0.0.1:9/v3\nuser-id=u\npassword=p\ntenant-id=t";
        std::fs::write(&file, format!("[Global]\n{login}\n[LoadBalancer]\n{settings}\n")).unwrap();
    };
    write("");
    let provider = OpenStack::load(CloudConfig::File(file.path().into())).unwrap();
    assert!(!provider.reload().unwrap());
    for bad in ["max-shared-lb=many", "enabled=false"] {
        write(bad);
        assert!(provider.reload().is_err());
    }
    write("create-monitor=true");
    assert_eq!([provider.reload().unwrap(), provider.reload().unwrap()], [true, false]);

    let mut world = World::serving(&[]);
    world.add_sharer("api", 81);
    let together = |world: &mut World| {
        let names = provider.shared(world.web());
        provider.shared(world.service("api")).iter().any(|name| names.contains(name))
    };
    assert!(together(&mut world));
    world.annotate("api", &[(ID, "-")]);
    assert!(!together(&mut world));

    assert_eq!(provider.node_labels(Some(world.web())), Some(Vec::new()));
    write("node-selector=edge");
    provider.reload().unwrap();
    assert_eq!(provider.node_labels(Some(world.web())), Some(vec!["edge".into()]));
    world.annotate("web", &[("node-selector", "rack=r1, fast")]);
    assert_eq!(provider.node_labels(Some(world.web())), Some(vec!["rack".into(), "fast".into()]));

    let mut page = Page::default();
    provider.write_metrics(&mut page);
    let line = r#"cloudprovider_openstack_reconcile_total{operation="loadbalancer_ensure"} 0"#;
    assert!(page.into_response().body.contains(line));
}
