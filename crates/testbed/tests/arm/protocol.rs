//! What the recordings do not show: overlap, throttling, paging, faults and the switches.

use std::{thread, time::Duration};

use kubelane_testbed::{
    Value,
    arm::{
        Arm, Behaviour, Bucket, CLIENT_ID, CLIENT_SECRET, Effect, Fault, Limits, Resource, TENANT,
        full_id,
    },
    eventually, json,
};

use crate::client::{
    child, delete, end_of, get, public, put, request, send, standard, static_ip, to,
};

#[test]
fn an_address_comes_with_a_new_etag_when_the_operation_ends() {
    let arm = Arm::start(Behaviour::default());
    let created = put(&arm, IP, &static_ip());
    assert!(created.body.at("ipAddress").is_null());
    assert_eq!(end_of(&arm, &created)["status"], "Succeeded");
    let done = get(&arm, &full_id(IP).to_uppercase());
    assert!(done.body.at("ipAddress").is_string());
    let conditional =
        |etag| send(&arm, "PUT", IP, &[("if-match", etag)], &static_ip()).unwrap().status;
    assert_eq!(
        [conditional(created.body["etag"].text()), conditional(done.header("etag"))],
        [412, 200]
    );
    let unsigned = created.header("azure-asyncoperation").replace("%2B", "+");
    assert_eq!(get(&arm, &unsigned).status, 404);
}

#[test]
fn a_later_write_cancels_a_running_one_or_is_told_to_wait() {
    for cancels_overlap in [true, false] {
        let write_delay = Duration::from_secs(3600);
        let arm = Arm::start(Behaviour { cancels_overlap, write_delay, ..Behaviour::default() });
        let first = put(&arm, BALANCER, &with_frontend(json!({})));
        let poll = || get(&arm, first.header("azure-asyncoperation")).body;
        assert_eq!(poll()["status"], "InProgress");
        let second = put(&arm, POOL, &json!({}));
        if cancels_overlap {
            assert_eq!((second.status, poll()["status"].text()), (201, "Canceled"));
        } else {
            assert_eq!((second.status, second.header("retry-after")), (429, ""));
            assert_eq!(
                second.body["error"]["details"][0]["code"],
                "RetryableErrorDueToAnotherOperation"
            );
        }
    }
}

#[test]
fn unconfirmed_conditions_hold_only_when_switched_on() {
    for (honours_all_conditions, wanted) in [(true, [412, 412, 412]), (false, [201, 200, 202])] {
        let arm = Arm::start(Behaviour { honours_all_conditions, ..Behaviour::default() });
        let status =
            |method, header| send(&arm, method, IP, &[header], &static_ip()).unwrap().status;
        let absent = status("PUT", ("if-match", "stale"));
        put(&arm, IP, &static_ip());
        let present = status("PUT", ("if-none-match", "*"));
        assert_eq!([absent, present, status("DELETE", ("if-match", "stale"))], wanted);
    }
}

#[test]
fn a_balancers_put_sets_pool_addresses_only_when_switched_on() {
    for (balancer_sets_addresses, left) in [(true, 0), (false, 1)] {
        let arm = Arm::start(Behaviour { balancer_sets_addresses, ..Behaviour::default() });
        let bare = with_frontend(json!({"backendAddressPools": [{"name": "nodes"}]}));
        let etag = put(&arm, BALANCER, &bare).body["etag"].clone();
        let addresses = [child("node", json!({"ipAddress": "10.224.0.4"}))];
        put(
            &arm,
            POOL,
            &child(
                "nodes",
                json!({"virtualNetwork": to("virtualNetworks/network"), ADDRESSES: addresses}),
            ),
        );
        assert_ne!(arm.get(BALANCER)["etag"], etag);
        put(&arm, BALANCER, &bare);
        assert_eq!(arm.get(POOL).list(ADDRESSES).len(), left);
    }
}

#[test]
fn an_instance_that_joins_moves_the_etags_of_its_set_and_balancer_and_can_be_migrated() {
    let arm = Arm::start(Behaviour::default());
    let (set, instance) =
        ("virtualMachineScaleSets/pool", "virtualMachineScaleSets/pool/virtualMachines/0");
    let node = arm.with(|cloud| cloud.add_scale_set("pool", 1)).remove(0);
    put(&arm, IP, &static_ip());
    put(
        &arm,
        BALANCER,
        &standard(
            json!({"frontendIPConfigurations": [public("front", "web")], "backendAddressPools": [{"name": "nodes"}]}),
        ),
    );
    let etags = || [set, BALANCER].map(|id| arm.get(id)["etag"].clone());
    let (before, mut body) = (etags(), arm.get(instance));
    let nic =
        &mut body["properties"]["networkProfileConfiguration"]["networkInterfaceConfigurations"][0];
    nic.list_mut("ipConfigurations")[0].set("loadBalancerBackendAddressPools", json!([to(POOL)]));
    put(&arm, instance, &body);
    assert!(etags().iter().zip(&before).all(|(now, before)| now != before));
    assert!(arm.get(POOL).list("backendIPConfigurations")[0].id().starts_with(&full_id(instance)));

    send(&arm, "POST", &format!("{BALANCER}/migrateToIpBased"), &[], &json!({"pools": ["nodes"]}));
    let pool = arm.get(POOL);
    assert!(pool.list("backendIPConfigurations").is_empty());
    assert_eq!(*pool.list(ADDRESSES)[0].at("ipAddress"), node["status"]["addresses"][0]["address"]);
    assert_eq!(delete(&arm, BALANCER).status, 202);
}

#[test]
fn each_bucket_throttles_by_itself() {
    let writes = Bucket { size: 2.0, per_second: 0.001 };
    let arm = Arm::start(Behaviour {
        limits: Some(Limits { writes, ..Limits::DOCUMENTED }),
        ..Behaviour::default()
    });
    let replies = [(); 3].map(|()| put(&arm, IP, &static_ip()));
    assert_eq!(replies[0].header("x-ms-ratelimit-remaining-subscription-global-writes"), "1");
    assert_eq!(replies[2].outcome(), (429, "SubscriptionRequestsThrottled"));
    assert!(replies[2].header("retry-after").parse::<u32>().unwrap() > 500);
    assert_eq!([get(&arm, IP).status, delete(&arm, IP).status], [200, 202]);
}

#[test]
fn a_contrary_cloud_pages_changes_case_and_polls_by_location() {
    let arm = Arm::start(Behaviour::contrary());
    (0..15).for_each(|n| _ = put(&arm, &format!("{IP}{n}"), &static_ip()));
    let (mut sizes, mut next) = (Vec::new(), Some("publicIPAddresses".to_owned()));
    while let Some(page) = next.map(|link| get(&arm, &link).body) {
        assert!(page["value"][0].id().contains("/resourceGroups/CLUSTER/"));
        sizes.push(page["value"].items().len());
        next = page["nextLink"].as_str().map(Into::into);
    }
    assert_eq!(sizes, [7, 7, 1]);
    let deleted = delete(&arm, &format!("{IP}0"));
    assert_eq!(deleted.header("azure-asyncoperation"), "");
    assert_eq!(get(&arm, deleted.header("location")).status, 204);
    assert_eq!(delete(&arm, &format!("{IP}0")).status, 204);
}

#[test]
fn faults_act_as_often_as_told() {
    let arm = Arm::start(Behaviour::default());
    let attempt = |effect| {
        arm.with(|cloud| _ = cloud.try_delete(IP));
        arm.inject(Fault::on("PUT", "publicip", effect));
        let status = send(&arm, "PUT", IP, &[], &static_ip()).map(|reply| reply.status);
        (status, arm.get(IP).at("provisioningState").text().to_owned())
    };
    assert_eq!(attempt(Effect::status(503, "ServerBusy")), (Some(503), "".into()));
    assert_eq!(attempt(Effect::Throttle(1)), (Some(429), "".into()));
    assert_eq!(attempt(Effect::LoseReply), (None, "Succeeded".into()));
    assert_eq!(attempt(Effect::TimeOut), (Some(504), "Succeeded".into()));
    assert_eq!(attempt(Effect::FailOperation), (Some(201), "Failed".into()));
    assert_eq!(
        attempt(Effect::race(|cloud| _ = cloud.put(IP, static_ip()))),
        (Some(200), "Succeeded".into())
    );
}

#[test]
fn writes_are_held_from_the_nth_on() {
    let arm = Arm::start(Behaviour::default());
    arm.hold_after(2);
    assert_eq!(put(&arm, &format!("{IP}1"), &static_ip()).status, 201);
    thread::scope(|scope| {
        let held = [2, 3].map(|n| {
            let arm = &arm;
            let client =
                scope.spawn(move || send(arm, "PUT", &format!("{IP}{n}"), &[], &static_ip()));
            eventually("writes", n, || arm.writes().len());
            client
        });
        assert_eq!(arm.with(|cloud| cloud.all("publicIPAddresses")).len(), 2);
        arm.heal();
        assert!(held.into_iter().all(|client| client.join().unwrap().is_none()));
    });
}

#[test]
fn tokens_go_only_to_who_asks_rightly_and_can_be_revoked() {
    let arm = Arm::start(Behaviour::default());
    let url = arm.url();
    let login = |secret, audience: &str| {
        let form = format!(
            "grant_type=client_credentials&client_id={CLIENT_ID}&client_secret={secret}&scope={audience}/.default"
        );
        request("POST", &format!("{url}/{TENANT}/oauth2/v2.0/token"), &[], form).unwrap()
    };
    assert_eq!([login("wrong", &url).status, login(CLIENT_SECRET, "other").status], [401, 400]);
    let identity = |headers: &[_]| {
        request(
            "GET",
            &format!("{url}/metadata/identity/oauth2/token?resource={url}/"),
            headers,
            "".into(),
        )
        .unwrap()
    };
    assert_eq!(identity(&[]).status, 400);
    let token = login(CLIENT_SECRET, &url).body["access_token"].clone();
    assert_eq!(identity(&[("metadata", "true")]).body["access_token"], token);

    let list = format!("{url}{}?api-version=2025-05-01", full_id("loadBalancers"));
    let read = |token: &Value| {
        request("GET", &list, &[("authorization", &format!("Bearer {}", token.text()))], "".into())
            .unwrap()
            .status
    };
    assert_eq!([read(&token), read(&json!("other"))], [200, 401]);
    arm.revoke_tokens();
    assert_eq!(read(&token), 401);
}

fn with_frontend(mut properties: kubelane_testbed::Value) -> kubelane_testbed::Value {
    let subnet = to("virtualNetworks/network/subnets/nodes");
    properties["frontendIPConfigurations"] = json!([child("front", json!({"subnet": subnet}))]);
    standard(properties)
}

const IP: &str = "publicIPAddresses/web";
const BALANCER: &str = "loadBalancers/web";
const POOL: &str = "loadBalancers/web/backendAddressPools/nodes";
const ADDRESSES: &str = "loadBalancerBackendAddresses";
