//! The session against a scripted cloud.

mod login;

use kubelane_controller::Forbidden;
use kubelane_daemon::metrics::Page;
use kubelane_rest::{
    ErrorKind::*,
    scripted::{Reply, Server},
};
use serde_json::json;

use super::*;
use crate::settings::Config;

const TOKENS: &str = "POST /identity/v3/auth/tokens";
const POOLS: &str = "GET /lb/v2.0/lbaas/pools";

/// A login's answer, from a Keystone whose clock is far behind ours.
fn issued(token: &str, expires: &str) -> Reply {
    let endpoint = |interface, region, path| json!({ "interface": interface, "region_id": region, "url": format!("{{endpoint}}/{path}") });
    let catalog = json!([
        { "type": "load-balancer", "endpoints": [
            endpoint("internal", "R1", "inner"), endpoint("public", "R1", "lb"), endpoint("public", "R2", "far/v2/tenant"),
        ] },
        { "type": "network", "endpoints": [endpoint("public", "R1", "net/v2.0/")] },
        { "type": "key-manager", "endpoints": [endpoint("public", "R1", "keys/v1")] },
    ]);
    let body = json!({ "token": {
        "issued_at": "2001-01-01T00:00:00.000000Z",
        "expires_at": format!("2001-01-01T{expires}.000000Z"),
        "project": { "id": "project" },
        "catalog": catalog,
    } });
    Reply::json(201, body).header("x-subject-token", token)
}

async fn cloud_with(lines: &str) -> (Server, Session) {
    let server = Server::start().await;
    server.on(TOKENS, [issued("first", "01:00:00"), issued("second", "01:00:00")]);
    let text = format!(
        "[Global]\nauth-url={}/identity/v3/\n{}",
        server.endpoint,
        lines.replace(' ', "\n")
    );
    let mut connection = Config::parse("cloud.conf", &text).unwrap().connection;
    connection.retry.first = Duration::from_millis(1);
    (server, Session::new(&connection, Arc::default()).unwrap())
}

async fn cloud() -> (Server, Session) {
    cloud_with("user-id=u password=hunter2").await
}

fn allowed() -> Permit {
    Permit::new(|| Ok(()))
}

fn delete<'a>(resource: Resource<'a>, id: &'a str) -> Call<'a> {
    Call::Delete { resource, id, cascade: false }
}

/// A page of pools. Its link drops the filters, as Octavia's does, and leads to a wrong path.
fn page(ids: &[&str], marker: Option<&str>) -> Reply {
    let pools: Vec<_> = ids.iter().map(|id| json!({ "id": id })).collect();
    let mut links = vec![json!({ "rel": "previous", "href": "{endpoint}/wrong?marker=back" })];
    links.extend(marker.map(
        |id| json!({ "rel": "next", "href": format!("{{endpoint}}/wrong?limit=2&marker={id}") }),
    ));
    Reply::json(200, json!({ "pools": pools, "pools_links": links }))
}

async fn pools(session: &Session) -> Result<String, ErrorKind> {
    let pools = session.search(Resource::Pool, &[("name", "a&b"), ("name", "c")]).await;
    Ok(pools.map_err(|error| error.kind())?.iter().filter_map(|pool| pool["id"].as_str()).collect())
}

#[tokio::test]
async fn every_page_keeps_the_filters() {
    let (server, session) = cloud().await;
    server.on(
        POOLS,
        [page(&["a", "b"], Some("b")), page(&["b", "c"], Some("c")), page(&[], Some("c"))],
    );
    assert_eq!(pools(&session).await.unwrap(), "abc");
    let queries: Vec<_> = server.seen("GET").into_iter().map(|seen| seen.query).collect();
    assert_eq!(
        queries,
        ["", "&marker=b", "&marker=c"].map(|end| format!("name=a%26b&name=c{end}"))
    );
}

#[tokio::test]
async fn a_list_is_whole_or_an_error() {
    let (server, session) = cloud().await;
    let first = || page(&["a"], Some("a"));
    for status in [400, 404] {
        server.on(POOLS, [first(), Reply::text(status, "{}"), page(&["b"], None)]);
        assert_eq!(pools(&session).await.unwrap(), "b", "the marker's pool was deleted");
    }
    server.on(POOLS, [first(), Reply::text(500, "")]);
    assert_eq!(pools(&session).await, Err(Unavailable));
    for endless_or_empty in
        [first(), Reply::text(200, "{}"), Reply::text(200, ""), Reply::text(200, "[]")]
    {
        server.on(POOLS, [endless_or_empty]);
        assert_eq!(pools(&session).await, Err(BadResponse));
    }
}

#[tokio::test]
async fn writes_are_wrapped_and_sent_to_the_right_service() {
    let (server, session) = cloud().await;
    let (permit, body) = (allowed(), json!({ "name": "x" }));
    server.on(
        "POST /net/v2.0/security-group-rules",
        [Reply::text(201, r#"{"security_group_rule": {"id": "r"}}"#)],
    );
    server.on("PUT /net/v2.0/ports/p", [Reply::text(200, r#"{"port": {}}"#), Reply::text(412, "")]);
    server.on("PUT /lb/v2.0/lbaas/pools/p/members", [Reply::text(202, "")]);
    server.on("DELETE /net/v2.0/ports/p/tags/a%20b", [Reply::text(404, "{}")]);
    server.on("DELETE /lb/v2.0/lbaas/loadbalancers/b", [Reply::lost(), Reply::text(404, "{}")]);

    let rule: Value = session
        .write(&permit, Call::Create(Resource::SecurityGroupRule, body.clone()))
        .await
        .unwrap();
    assert_eq!(rule, json!({ "id": "r" }));
    let update = || {
        let (resource, body) = (Resource::Port, body.clone());
        session.write(&permit, Call::Update { resource, id: "p", body, revision: Some(7) })
    };
    update().await.unwrap();
    assert_eq!(update().await.unwrap_err().kind(), PreconditionFailed);
    for call in [
        Call::SetMembers { pool: "p", members: std::slice::from_ref(&body) },
        Call::Untag { port: "p", tag: "a b" },
        Call::Delete { resource: Resource::LoadBalancer, id: "b", cascade: true },
    ] {
        session.write(&permit, call).await.unwrap();
    }

    assert_eq!(server.seen("POST /net")[0].json(), json!({ "security_group_rule": body }));
    assert_eq!(server.seen("PUT /net")[0].header("if-match"), Some("revision_number=7"));
    assert_eq!(server.seen("PUT /lb")[0].json(), json!({ "members": [body] }));
    assert_eq!(server.seen("DELETE /net")[0].route, "DELETE /net/v2.0/ports/p/tags/a%20b");
    assert_eq!(server.seen("DELETE /lb")[1].query, "cascade=true");
}

#[tokio::test]
async fn a_create_is_sent_once_and_its_errors_have_kinds() {
    let (server, session) = cloud().await;
    let octavia = |status, text| Reply::json(status, json!({ "faultstring": text }));
    let neutron =
        |kind| Reply::json(409, json!({ "NeutronError": { "type": kind, "message": "no" } }));
    let cases = [
        (octavia(403, "Quota has been met for resources: Pool"), Quota, "403 Quota has been met"),
        (octavia(403, "Policy does not allow this"), ErrorKind::Forbidden, "403 Policy"),
        (octavia(409, "is immutable"), Conflict, "409 is immutable"),
        (octavia(501, "not supported"), Invalid, "501 not supported"),
        (octavia(500, "oops"), OutcomeUnknown, "500 oops (the write may have been applied)"),
        (neutron("OverQuota"), Quota, "409 OverQuota: no"),
        (neutron("SecurityGroupRuleExists"), Conflict, "409 SecurityGroupRuleExists: no"),
        (Reply::lost(), OutcomeUnknown, "lost the answer"),
        (Reply::text(201, "{"), OutcomeUnknown, "the answer is not JSON"),
    ];
    for (sent, (reply, kind, text)) in (1..).zip(cases) {
        server.on("POST /lb/v2.0/lbaas/pools", [reply]);
        let error =
            session.write(&allowed(), Call::Create(Resource::Pool, json!({}))).await.unwrap_err();
        assert_eq!((error.kind(), server.seen("POST /lb").len()), (kind, sent));
        assert!(
            error.to_string().starts_with(&format!("POST /lb/v2.0/lbaas/pools: {text}")),
            "{error}"
        );
    }
}

#[tokio::test]
async fn nothing_is_written_without_a_permit_or_with_a_misleading_id() {
    let (server, session) = cloud().await;
    let lapsed = Permit::new(|| Err(Forbidden::LeaseLost));
    assert_eq!(
        session.write(&lapsed, delete(Resource::Pool, "p")).await.unwrap_err().kind(),
        NotPermitted
    );
    for id in ["", "..", "../loadbalancers/b"] {
        assert_eq!(
            session.write(&allowed(), delete(Resource::Pool, id)).await.unwrap_err().kind(),
            Invalid
        );
    }
    assert!(server.seen("DELETE").is_empty());
}

#[tokio::test]
async fn the_version_is_numeric_kept_and_never_guessed() {
    let (server, session) = cloud().await;
    let versions = json!({ "versions": [{ "id": "v2.0" }, { "id": "v2.12" }, { "id": "v2.5" }] });
    server.on("GET /lb/", [Reply::text(200, "{}"), Reply::json(200, versions)]);
    assert_eq!(session.version().await.unwrap_err().kind(), BadResponse);
    for _ in 0..2 {
        assert_eq!(session.version().await.unwrap(), Version(2, 12));
    }
    assert_eq!(server.seen("GET").len(), 2);
}

#[tokio::test]
async fn a_version_that_is_known_stands_when_it_cannot_be_read_again() {
    let (server, session) = cloud().await;
    server.on("GET /lb/", [Reply::text(200, "{}")]);
    *session.version.lock().await = Some((Version(2, 12), std::time::Instant::now()));
    assert_eq!(session.version_within(std::time::Duration::ZERO).await.unwrap(), Version(2, 12));
    assert_eq!(server.seen("GET").len(), 1);
}

#[tokio::test]
async fn reads_tell_absence_from_failure_and_are_counted() {
    let (server, session) = cloud().await;
    let replies = [
        Reply::text(200, r#"{"floatingip": {"id": "f"}}"#),
        Reply::text(404, "{}"),
        Reply::text(503, ""),
    ];
    server.on("GET /net/v2.0/floatingips/f", replies);
    let get = || session.fetch(Resource::FloatingIp, "f");
    assert_eq!(get().await.unwrap(), Some(json!({ "id": "f" })));
    assert_eq!(get().await.unwrap(), None);
    assert_eq!(get().await.unwrap_err().kind(), Unavailable);
    server.on(
        "GET /lb/v2.0/lbaas/loadbalancers/b/status",
        [Reply::text(200, r#"{"statuses": {"loadbalancer": {}}}"#)],
    );
    assert_eq!(session.status("b").await.unwrap(), Some(json!({})));
    server.on("GET /keys/v1/secrets/s", [Reply::text(200, "{}"), Reply::text(404, "{}")]);
    assert!(session.has_certificate("secrets", "s").await.unwrap());
    assert!(!session.has_certificate("secrets", "s").await.unwrap());

    let mut page = Page::default();
    page.add(&session.metrics.registry);
    let text = page.into_response().body;
    for (name, count) in
        [("requests_total", 3), ("request_errors_total", 1), ("request_duration_seconds_count", 3)]
    {
        assert!(
            text.contains(&format!(
                "openstack_api_{name}{{request=\"floating_ip_get\"}} {count}\n"
            )),
            "{text}"
        );
    }
}
