//! Tokens and signed URLs end with the key that obtained them, and when their sandbox's are revoked.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};
use bytes::Bytes;
use coppice_proto::{
    Code,
    agent::{Data, Done, Upload},
    api::{CreatePortUrl, Timestamp},
    cluster::{self, BuildFilePart, Empty, Grant, Route, RouteUpdate, State, UpdateRequest},
};
use reqwest::{RequestBuilder, Response};
use ring::digest::{SHA256, digest};
use serde_json::Value;
use tokio::{io::AsyncReadExt, join};

use super::{
    e2b::{frame, frames, to_port, token},
    harness::*,
    ports::{GuestServer, port_request},
};
use crate::limits::{Limits, SIGNATURE_SEARCH_KEYS, UNNAMED_SIGNATURE_SEARCH_KEYS};

/// The two ways to end a token that [`KEY`] obtained.
const REVOCATIONS: [fn(&Harness) -> RouteUpdate; 2] =
    [|_| without(KEY), |harness| route_update(in_generation(1, harness.route(State::Running, 9)))];

/// All that one key can obtain for the sandbox.
struct Tokens {
    access: String,
    traffic: String,
    port: String,
}

impl Tokens {
    /// The scheduler has `route`, and adds the key to it.
    async fn obtain(harness: &Harness, key: &str, route: &mut Route) -> Self {
        let connect = harness.anonymous("POST /v2/sandboxes/sb1/connect").bearer_auth(key);
        let (answer, ()) = join!(connect.send(), async {
            harness.scheduler.expect::<()>("GetSandbox").await.reply(route.clone());
            let update = harness.scheduler.expect::<UpdateRequest>("UpdateSandbox").await;
            route.sandbox.as_mut().unwrap().token_keys.push(update.request.token_key.clone());
            route.version += 1;
            update.reply(route.clone());
        });
        Self::of(harness, key, answer.unwrap()).await
    }

    /// Those in the answer to a `connect`, and a port's.
    async fn of(harness: &Harness, key: &str, connected: Response) -> Self {
        let handle: Value = connected.json().await.unwrap();
        let [access, traffic] = ["envdAccessToken", "trafficAccessToken"]
            .map(|name| handle[name].as_str().unwrap().to_owned());
        let url = harness.client_with(key).port_url(ID, 80, &CreatePortUrl::default()).await;
        Self { access, traffic, port: url.unwrap().token }
    }

    /// As the first release made them.
    fn unbound() -> Self {
        let (key, expiry) = (blake3::derive_key("coppice port token v1", PORT_KEY), 1_u64 << 40);
        let signature = blake3::keyed_hash(&key, format!("{expiry} 80 {ID}").as_bytes());
        let port = [&expiry.to_be_bytes()[..], signature.as_bytes()].concat();
        let port = BASE64_URL_SAFE_NO_PAD.encode(port);
        Self { access: token("access", ID), traffic: token("traffic", ID), port }
    }

    fn envd_request(&self, harness: &Harness, line: &str) -> RequestBuilder {
        to_port(harness, 49983, line).header("x-access-token", &self.access)
    }

    fn signed(&self, harness: &Harness) -> RequestBuilder {
        let signature = digest(&SHA256, format!("a:read::{}", self.access).as_bytes());
        let signature = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(signature));
        harness.anonymous("GET /files").query(&[("path", "a"), ("signature", &signature)])
    }

    fn port_request(&self, harness: &Harness) -> RequestBuilder {
        port_request(harness, "/").header("coppice-port-token", &self.port)
    }

    /// Every way to show one, with the call that the worker then gets. Only the last names no sandbox.
    fn uses(&self, harness: &Harness) -> [(RequestBuilder, &'static str); 9] {
        let traffic = |port, line| {
            to_port(harness, port, line).header("e2b-traffic-access-token", &self.traffic)
        };
        [
            (self.envd_request(harness, "GET /files?path=a"), "ReadFile"),
            (
                to_port(harness, 49999, "POST /execute").header("x-access-token", &self.access),
                "Tunnel",
            ),
            (traffic(80, "GET /"), "Tunnel"),
            (traffic(49999, "POST /contexts/a/restart"), "Tunnel"),
            (self.port_request(harness), "Tunnel"),
            (port_request(harness, &format!("/?coppice_token={}", self.port)), "Tunnel"),
            (
                port_request(harness, "/").header("cookie", format!("coppice-port={}", self.port)),
                "Tunnel",
            ),
            (self.signed(harness).header("host", "49983-sb1.localhost"), "ReadFile"),
            (self.signed(harness), "ReadFile"),
        ]
    }

    async fn assert_work(&self, harness: &Harness) {
        for (request, call) in self.uses(harness) {
            assert_reaches_worker(harness, request, call).await;
        }
    }

    async fn assert_revoked(&self, harness: &Harness) {
        for (request, _) in self.uses(harness) {
            let answer = request.send().await.unwrap();
            assert_eq!(answer.status(), 401, "{}", answer.text().await.unwrap());
        }
        harness.worker.assert_not_called().await;
    }
}

async fn assert_reaches_worker(harness: &Harness, request: RequestBuilder, call: &str) {
    let (answer, ()) = join!(request.send(), async {
        harness.worker.expect::<()>(call).await.refuse(Code::LimitExceeded, "it got in");
    });
    assert_eq!(answer.unwrap().status(), 429);
}

async fn harness() -> (Harness, Route) {
    let harness = Harness::with_limits(Limits { watch_lag: SHORT / 10, ..Limits::DEFAULT }).await;
    let route = harness.route(State::Running, 1);
    (harness, route)
}

fn without(secret: &str) -> RouteUpdate {
    RouteUpdate { revoked: vec![key(secret, "acme").digest], ..RouteUpdate::default() }
}

fn in_generation(generation: u32, mut route: Route) -> Route {
    route.sandbox.as_mut().unwrap().token_generation = generation;
    route
}

#[tokio::test]
async fn revoking_a_key_revokes_only_its_tokens_and_needs_no_leader() {
    let (harness, mut route) = harness().await;
    let revoked = Tokens::obtain(&harness, KEY, &mut route).await;
    let kept = Tokens::obtain(&harness, ADMIN_KEY, &mut route).await;
    revoked.assert_work(&harness).await;
    harness.apply_update(without(KEY)).await;
    harness.scheduler.crash();
    revoked.assert_revoked(&harness).await;
    kept.assert_work(&harness).await;
    Tokens::unbound().assert_work(&harness).await;
}

#[tokio::test]
async fn tokens_end_when_their_key_expires() {
    let (harness, mut route) = harness().await;
    let expiry = Timestamp::now().unix_ms() + 3000;
    let brief = cluster::ApiKey { expires_unix_ms: Some(expiry), ..key("cop_brief", "acme") };
    harness.apply_update(RouteUpdate { keys: vec![brief], ..RouteUpdate::default() }).await;
    let tokens = Tokens::obtain(&harness, "cop_brief", &mut route).await;
    let url = harness.client_with("cop_brief").port_url(ID, 80, &CreatePortUrl::default()).await;
    assert!(url.unwrap().expires_at.unix_ms() <= expiry);
    let envs = || tokens.envd_request(&harness, "GET /envs").send();
    eventually(async || envs().await.unwrap().status() == 401).await;
    tokens.assert_revoked(&harness).await;
}

#[tokio::test]
async fn revoking_a_sandboxs_tokens_ends_them_all_at_once_and_new_ones_work() {
    let (harness, mut route) = harness().await;
    let old = Tokens::obtain(&harness, KEY, &mut route).await;
    let mut route = in_generation(1, harness.route(State::Running, 9));
    let (revoked, _) = join!(harness.client.revoke_tokens("web"), async {
        harness.scheduler.expect::<()>("RevokeTokens").await.reply(route.clone())
    });
    revoked.unwrap();
    Tokens::obtain(&harness, KEY, &mut route).await.assert_work(&harness).await;
    old.assert_revoked(&harness).await;
    Tokens::unbound().assert_revoked(&harness).await;
}

#[tokio::test]
async fn a_suspended_sandbox_is_looked_up_each_time_and_no_revoked_token_wakes_it() {
    let (harness, mut route) = harness().await;
    let tokens = Tokens::obtain(&harness, KEY, &mut route).await;
    harness.apply_update(route_update(harness.route(State::Suspended, 8))).await;
    // The watch says nothing of the revocation.
    for (request, _) in tokens.uses(&harness).into_iter().take(8) {
        let (answer, _) = join!(request.send(), async {
            let revoked = in_generation(1, harness.route(State::Suspended, 9));
            harness.scheduler.expect::<()>("Locate").await.reply(revoked)
        });
        assert_eq!(answer.unwrap().status(), 401);
    }
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_token_that_is_revoked_while_its_sandbox_wakes_gets_no_further() {
    let (harness, mut route) = harness().await;
    let tokens = Tokens::obtain(&harness, KEY, &mut route).await;
    harness.apply_update(route_update(harness.route(State::Suspended, 8))).await;
    let (answer, ()) = join!(tokens.envd_request(&harness, "GET /files?path=a").send(), async {
        harness.scheduler.expect::<()>("Locate").await.reply(harness.route(State::Suspended, 8));
        harness.expect_wake(in_generation(1, harness.route(State::Running, 9))).await;
    });
    assert_eq!(answer.unwrap().status(), 401);
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_gateway_that_lags_waits_to_hear_of_a_tokens_key_and_generation() {
    let (signer, _) = harness().await;
    let keys = vec![key("cop_new", "acme")];
    signer.apply_update(RouteUpdate { keys: keys.clone(), ..RouteUpdate::default() }).await;
    let mut route = in_generation(1, signer.route(State::Running, 2));
    let tokens = Tokens::obtain(&signer, "cop_new", &mut route).await;

    let harness = Harness::with_limits(Limits { watch_lag: 600 * SHORT, ..Limits::DEFAULT }).await;
    join!(assert_reaches_worker(&harness, tokens.port_request(&harness), "Tunnel"), async {
        harness.apply_update(RouteUpdate { keys, ..RouteUpdate::default() }).await;
        harness
            .apply_update(route_update(in_generation(1, harness.route(State::Running, 2))))
            .await;
    });
}

#[tokio::test]
async fn a_url_that_names_no_sandbox_is_tried_only_with_the_keys_on_record() {
    let (harness, mut route) = harness().await;
    let tokens = Tokens::obtain(&harness, KEY, &mut route).await;
    harness.apply_update(route_update(harness.route(State::Running, 9))).await;
    assert_eq!(tokens.signed(&harness).send().await.unwrap().status(), 401);
    let named = tokens.signed(&harness).header("host", "49983-sb1.localhost");
    assert_reaches_worker(&harness, named, "ReadFile").await;
}

#[tokio::test]
async fn a_short_lived_keys_urls_work_while_it_is_among_the_newest_and_it_is_on_no_record() {
    let (harness, route) = harness().await;
    let now = Timestamp::now().unix_ms();
    let add_visitors = async |numbers: std::ops::Range<usize>| {
        let keys = numbers.map(|number| cluster::ApiKey {
            grant: Some(Grant { sandbox: Some(ID.into()), ..Grant::full().clone() }),
            created_unix_ms: now + number as u64,
            expires_unix_ms: Some(now + 600_000),
            ..key(&format!("cop_visitor{number}"), "acme")
        });
        harness.apply_update(RouteUpdate { keys: keys.collect(), ..RouteUpdate::default() }).await;
    };
    add_visitors(0..UNNAMED_SIGNATURE_SEARCH_KEYS).await;
    let connect = harness.anonymous("POST /v2/sandboxes/sb1/connect").bearer_auth("cop_visitor0");
    let (answer, _) = join!(connect.send(), async {
        harness.scheduler.expect::<()>("GetSandbox").await.reply(route)
    });
    let tokens = Tokens::of(&harness, "cop_visitor0", answer.unwrap()).await;
    harness.scheduler.assert_not_called().await;
    tokens.assert_work(&harness).await;

    let named = || tokens.signed(&harness).header("host", "49983-sb1.localhost");
    add_visitors(UNNAMED_SIGNATURE_SEARCH_KEYS..SIGNATURE_SEARCH_KEYS).await;
    assert_eq!(tokens.signed(&harness).send().await.unwrap().status(), 401);
    assert_reaches_worker(&harness, named(), "ReadFile").await;
    add_visitors(SIGNATURE_SEARCH_KEYS..SIGNATURE_SEARCH_KEYS + 1).await;
    assert_eq!(named().send().await.unwrap().status(), 401);
}

#[tokio::test]
async fn a_revoked_cookie_does_not_hide_a_good_token_or_close_a_public_port() {
    let (harness, mut route) = harness().await;
    let old = Tokens::obtain(&harness, KEY, &mut route).await;
    let new = Tokens::obtain(&harness, ADMIN_KEY, &mut route).await;
    harness.apply_update(without(KEY)).await;
    let cookie = format!("coppice-port={}", old.port);
    assert_reaches_worker(&harness, new.port_request(&harness).header("cookie", &cookie), "Tunnel")
        .await;
    let mut public = harness.route(State::Running, 9);
    public.sandbox.as_mut().unwrap().public_ports = vec![80];
    harness.apply_update(route_update(public)).await;
    assert_reaches_worker(
        &harness,
        port_request(&harness, "/").header("cookie", &cookie),
        "Tunnel",
    )
    .await;
}

#[tokio::test]
async fn a_commands_stream_ends_with_its_token_and_says_why() {
    for revocation in REVOCATIONS {
        let (harness, mut route) = harness().await;
        let tokens = Tokens::obtain(&harness, KEY, &mut route).await;
        let start = tokens.envd_request(&harness, "POST /process.Process/Start");
        let start = start.header("content-type", "application/connect+json");
        let (answer, agent) =
            join!(start.body(frame(r#"{"process": {"cmd": "cat"}}"#)).send(), harness.expect_run());
        harness.watch.send(revocation(&harness)).await;
        let frames = frames(answer.unwrap()).await;
        assert_eq!(frames.last().unwrap().1["error"]["code"], "unauthenticated");
        agent.0.closed().await;
    }
}

#[tokio::test]
async fn transfers_end_with_their_token() {
    for revocation in REVOCATIONS {
        let (harness, mut route) = harness().await;
        let tokens = Tokens::obtain(&harness, KEY, &mut route).await;
        let (download, _file) = join!(tokens.signed(&harness).send(), async {
            let (file, _) = harness.worker.expect::<()>("ReadFile").await.accept();
            file.send(Data { bytes: Bytes::from_static(b"part"), ..Data::default() }).await;
            file
        });
        let head = format!(
            "POST /files?path=a HTTP/1.1\r\nE2b-Sandbox-Id: {ID}\r\nX-Access-Token: {}\r\n\
             Content-Type: application/octet-stream\r\nContent-Length: 9\r\n\r\npart",
            tokens.access
        );
        let upload = harness.raw(&head).await;
        let (answers, _parts) = harness.worker.expect::<Upload>("WriteFile").await.accept();
        answers.send(Done {}).await;

        harness.watch.send(revocation(&harness)).await;
        download.unwrap().bytes().await.unwrap_err();
        assert_contains(&until_closed(upload).await, "HTTP/1.1 401", "revoked");
    }
}

#[tokio::test]
async fn a_ports_waits_streams_and_websockets_end_with_their_token() {
    for revocation in REVOCATIONS {
        let (harness, mut route) = harness().await;
        let tokens = Tokens::obtain(&harness, KEY, &mut route).await;
        let events = GuestServer::answer(&harness, "HTTP/1.0 200 OK\r\n\r\ndata: 1\n\n");
        let (stream, (mut streaming, _)) = join!(tokens.port_request(&harness).send(), events);
        let upgrade =
            to_port(&harness, 80, "GET /").header("e2b-traffic-access-token", &tokens.traffic);
        let upgrade = upgrade.header("connection", "upgrade").header("upgrade", "websocket");
        let granted = "HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
        let (socket, (mut upgraded, _)) =
            join!(upgrade.send(), GuestServer::answer(&harness, granted));
        let mut socket = socket.unwrap().upgrade().await.unwrap();

        let (waited, _silent) = join!(error_of(tokens.port_request(&harness)), async {
            let silent = GuestServer::accept(&harness).await;
            harness.watch.send(revocation(&harness)).await;
            silent
        });
        assert_contains(&waited, "401 unauthorized", "revoked");
        // The guest's ends close although neither client is reading.
        assert_eq!((streaming.next().await, upgraded.next().await), (None, None));
        stream.unwrap().bytes().await.unwrap_err();
        assert_eq!(socket.read(&mut [0]).await.unwrap_or(0), 0);
    }
}

#[tokio::test]
async fn a_revocation_that_the_watch_missed_ends_streams_at_the_next_resync() {
    let (mut harness, mut route) = harness().await;
    let tokens = Tokens::obtain(&harness, KEY, &mut route).await;
    let events = GuestServer::answer(&harness, "HTTP/1.0 200 OK\r\n\r\ndata: 1\n\n");
    let (stream, _server) = join!(tokens.port_request(&harness).send(), events);
    harness.watch.0.send(Err(Code::Unavailable.because("deposed").into())).await.unwrap();
    harness.watch = harness.scheduler.expect::<Empty>("WatchRoutes").await.accept().0;
    harness.watch.send(full_state(vec![in_generation(1, harness.route(State::Running, 9))])).await;
    assert!(!stream.unwrap().bytes().await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn a_builds_uploads_end_with_their_key_by_url_or_not() {
    let (harness, _) = harness().await;
    let absent = async || {
        harness.scheduler.expect::<()>("GetBuildFile").await.refuse(Code::NotFound, "none")
    };
    let (offer, ()) = join!(harness.request("GET /templates/app/files/abc").send(), absent());
    let offer: Value = offer.unwrap().json().await.unwrap();
    let url = offer["url"].as_str().unwrap();
    let signed = &url[url.find("/template-files").unwrap()..];

    let mut open = Vec::new();
    for (target, key) in [(signed, "none"), ("/v1/build-files/a", KEY)] {
        let head = format!("PUT {target} HTTP/1.1\r\nAuthorization: Bearer {key}\r\n");
        let socket = harness.raw(&format!("{head}Content-Length: 9\r\n\r\npart")).await;
        absent().await;
        open.push((socket, harness.scheduler.expect::<BuildFilePart>("PutBuildFile").await));
    }
    harness.apply_update(without(KEY)).await;
    for (socket, _call) in open {
        assert_contains(&until_closed(socket).await, "HTTP/1.1 401", "revoked");
    }
    assert_eq!(harness.anonymous(&format!("PUT {signed}")).send().await.unwrap().status(), 401);
}

#[tokio::test]
async fn a_gateway_that_has_been_revoked_stops_serving() {
    let (harness, _) = harness().await;
    harness.watch.fail(Code::Unavailable).await;
    harness
        .scheduler
        .expect::<Empty>("WatchRoutes")
        .await
        .refuse(Code::Unauthorized, "it was revoked");
    assert_eq!(harness.served.await.unwrap(), Err(Code::Unauthorized.because("it was revoked")));
}
