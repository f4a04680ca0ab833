//! Every route of both fronts states what it needs of a key, and the gate holds it to that. These
//! tests are generated from the routes, so they cover a new one as soon as it is added.

use coppice_proto::cluster::{self, Grant, Scope};
use http::Method;
use serde_json::{Value, json};

use super::harness::*;
use crate::{e2b, web::Permission};

/// The only routes in the OpenAPI document that take no key.
const OPEN: [&str; 3] = ["/healthz", "/readyz", "/v1/sign-in"];

struct Route {
    method: Method,
    path: String,
    permission: Permission,
}

async fn routes(harness: &Harness) -> Vec<Route> {
    let document = harness.anonymous("GET /v1/openapi.json").send().await.unwrap();
    let document: Value = document.json().await.unwrap();
    let mut routes = Vec::new();
    let paths = document["paths"].as_object().unwrap();
    for (path, calls) in paths.iter().filter(|(path, _)| !OPEN.contains(&path.as_str())) {
        for (method, call) in calls.as_object().unwrap() {
            let roles = call["security"][0]["key"].as_array().into_iter().flatten();
            let permission = match Vec::from_iter(roles.filter_map(Value::as_str))[..] {
                ["read"] => Permission::Read,
                ["use"] => Permission::Use,
                ["manage"] => Permission::Manage,
                ["read", "tenant"] => Permission::ReadTenant,
                ["manage", "tenant"] => Permission::ManageTenant,
                ["admin"] => Permission::Admin,
                _ => panic!("{method} {path} states no scope; see `ROLES` in native/policy.rs"),
            };
            let method = method.to_uppercase().parse().unwrap();
            routes.push(Route { method, path: path.clone(), permission });
        }
    }
    let (_, permissions) = e2b::authenticated_routes().into_parts();
    routes.extend(permissions.iter().map(|(method, path, permission)| Route {
        method: method.clone(),
        path: path.into(),
        permission,
    }));
    assert!(["/v1/sandboxes", "/sandboxes"].iter().all(|it| routes.iter().any(|r| r.path == *it)));
    routes
}

/// Each scope, for the whole tenant, for one sandbox, for a label and for a volume.
fn grants() -> impl Iterator<Item = Grant> {
    [Scope::Read, Scope::Use, Scope::Manage].into_iter().flat_map(|scope| {
        let whole = Grant { scope: scope.into(), ..Grant::default() };
        let one = Grant { sandbox: Some(ID.into()), ..whole.clone() };
        let volumes = Grant { volumes: [("vo1".into(), false)].into(), ..whole.clone() };
        [Grant { labels: map([("team", "a")]), ..whole.clone() }, one, volumes, whole]
    })
}

/// A word of the error with which a key that is not an admin's must be refused.
fn refusal(permission: Permission, grant: &Grant) -> Option<&'static str> {
    match (permission, grant.scope()) {
        (Permission::Admin, _) => Some("admin key"),
        (Permission::Use, Scope::Read) => Some("scope `use`"),
        (Permission::Manage | Permission::ManageTenant, Scope::Read | Scope::Use) => {
            Some("scope `manage`")
        }
        (Permission::ReadTenant | Permission::ManageTenant, _) if grant.is_limited() => {
            Some("limited to")
        }
        _ => None,
    }
}

#[tokio::test]
async fn every_route_admits_exactly_the_keys_that_it_states() {
    let harness = Harness::new().await;
    let routes = routes(&harness).await;
    for (number, grant) in grants().enumerate() {
        let secret = format!("cop_narrow{number}");
        harness.add_key(&secret, grant.clone()).await;
        for Route { method, path, permission } in &routes {
            // A request that passes the gate is stopped by its unknown parameter.
            let line = format!("{method} {}?unknown=1", path.replace(['{', '}'], ""));
            let answer = harness.anonymous(&line).bearer_auth(&secret).send().await.unwrap();
            let (status, body) = (answer.status(), answer.text().await.unwrap());
            let (expected, word) = refusal(*permission, &grant).map_or((400, ""), |it| (403, it));
            assert!(status == expected && body.contains(word), "{line}, {grant:?}: {body}");
        }
    }
    harness.scheduler.assert_not_called().await;
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn no_route_states_less_than_its_kind_needs() {
    use Permission::{Admin, ManageTenant, Read, ReadTenant, Use};

    for Route { method, path, permission } in routes(&Harness::new().await).await {
        let has = |words: &[&str]| path.split('/').any(|part| words.contains(&part));
        let changes = method != Method::GET;
        let is_enough = if has(&["cluster"]) {
            permission == Admin
        } else if has(&["secrets", "webhooks", "defaults", "builds", "build-files"]) {
            permission == ManageTenant || (permission == ReadTenant && !changes)
        } else if has(&["keys", "shares", "sign-in"]) {
            // A key can pass on only what it has.
            true
        } else if has(&["ports"]) || (changes && has(&["commands", "files", "archive", "connect"]))
        {
            !matches!(permission, Read | ReadTenant)
        } else {
            !(changes && matches!(permission, Read | ReadTenant | Use))
        };
        assert!(is_enough, "{method} {path} states {permission:?}");
    }
}

#[tokio::test]
async fn head_needs_what_get_does() {
    let harness = Harness::new().await;
    harness.add_key("cop_reader", Grant::default()).await;
    for (path, status) in [("/v1/sandboxes/web/ports/80/tunnel", 403), ("/sandboxes?limit=0", 400)]
    {
        let head = harness.anonymous(&format!("HEAD {path}")).bearer_auth("cop_reader");
        assert_eq!(head.send().await.unwrap().status(), status, "{path}");
    }
}

#[tokio::test]
async fn a_limited_key_cannot_take_or_delete_a_name_that_others_start_from() {
    let harness = Harness::new().await;
    let grant = Grant { sandbox: Some(ID.into()), ..Grant::full().clone() };
    harness.add_key("cop_one", grant).await;
    let request = |line| harness.anonymous(line).bearer_auth("cop_one");
    for line in ["POST /v1/sandboxes/web/snapshots", "POST /v1/snapshots/a/keep"] {
        let named = request(line).json(&json!({"labels": {"e2b.name": "app"}}));
        assert_contains(&error_of(named).await, "403 forbidden", "limited to one sandbox");
    }
    let (answer, _) = tokio::join!(request("DELETE /templates/app").send(), async {
        let items = vec![cluster::Template { name: "app".into(), ..Default::default() }];
        harness.scheduler.expect::<()>("ListTemplates").await.reply(cluster::Templates { items })
    });
    assert_eq!(answer.unwrap().status(), 403);
    harness.scheduler.assert_not_called().await;
}
