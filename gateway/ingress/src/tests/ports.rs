//! Ports: who gets in, what the guest is shown, and what it may say back.

use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_proto::{
    Code,
    agent::{Done, Segment, segment::Part},
    api::CreatePortUrl,
    cluster::{Route, RouteUpdate, SandboxRequest, State},
};
use http::HeaderMap;
use reqwest::RequestBuilder;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    join,
};
use tonic::Streaming;

use super::{harness::*, mock_server::ReplyStream};
use crate::{
    limits::Limits,
    service::{Binding, Port, Signer},
};

pub const HOST: &str = "80-sb1.localhost";
pub const EMPTY: &str = "HTTP/1.1 204 No Content\r\n\r\n";

/// The guest's end of a tunnel.
pub struct GuestServer(pub ReplyStream<Segment>, Streaming<Segment>);

impl GuestServer {
    pub async fn accept(harness: &Harness) -> Self {
        Self::accept_on(harness, 80).await
    }

    async fn accept_on(harness: &Harness, port: u32) -> Self {
        let call = harness.worker.expect::<Segment>("Tunnel").await;
        assert!(matches!(call.request.part, Some(Part::Connect(to)) if to.port == port));
        let (replies, rest) = call.accept();
        let server = Self(replies, rest);
        server.send(Part::Connected(Done {})).await;
        server
    }

    async fn send(&self, part: Part) {
        self.0.send(Segment { part: Some(part) }).await;
    }

    pub async fn write(&self, text: &str) {
        self.send(Part::Data(text.to_owned().into())).await;
    }

    pub async fn next(&mut self) -> Option<Part> {
        self.1.message().await.ok()??.part
    }

    async fn read_until(&mut self, end: &str) -> String {
        let mut heard = String::new();
        while !heard.ends_with(end) {
            let Some(Part::Data(bytes)) = self.next().await else { panic!("only {heard:?} came") };
            heard += str::from_utf8(&bytes).unwrap();
        }
        heard
    }

    /// Takes a request that has no body, and returns its head in lower case.
    pub async fn answer(harness: &Harness, answer: &str) -> (Self, String) {
        let mut server = Self::accept(harness).await;
        let head = server.read_until("\r\n\r\n").await;
        server.write(answer).await;
        (server, head.to_lowercase())
    }
}

pub async fn token(harness: &Harness, port: u16) -> String {
    harness.client.port_url("web", port, &CreatePortUrl::default()).await.unwrap().token
}

pub fn port_request(harness: &Harness, path: &str) -> RequestBuilder {
    harness.anonymous(&format!("GET {path}")).header("host", HOST)
}

pub async fn with_token(harness: &Harness) -> RequestBuilder {
    port_request(harness, "/").header("coppice-port-token", token(harness, 80).await)
}

/// What the guest saw of the request, and the client of the answer.
async fn exchange(harness: &Harness, request: RequestBuilder, answer: &str) -> (String, HeaderMap) {
    let (response, (_server, head)) = join!(request.send(), GuestServer::answer(harness, answer));
    (head, response.unwrap().error_for_status().unwrap().headers().clone())
}

fn public(mut route: Route) -> Route {
    route.sandbox.as_mut().unwrap().public_ports = vec![80];
    route
}

#[tokio::test]
async fn a_port_opens_to_its_own_token_and_to_nothing_else() {
    let harness = Harness::new().await;
    for request in [
        port_request(&harness, "/v1/sandboxes"),
        port_request(&harness, "/").bearer_auth(KEY),
        port_request(&harness, "/").header("coppice-port-token", token(&harness, 81).await),
        port_request(&harness, "/?coppice_token=%00"),
    ] {
        assert_contains(&error_of(request).await, "401 unauthorized", "coppice url sb1 80");
    }
    let expired = Signer::new(PORT_KEY).unwrap().sign(
        &Port::parse(ID, "80").unwrap(),
        1,
        &Binding::default(),
    );
    let late = port_request(&harness, "/").header("coppice-port-token", expired);
    assert_contains(&error_of(late).await, "401 unauthorized", "expired");

    let unknown = harness.anonymous("GET /").header("host", "80-sb2.localhost");
    let (error, ()) = join!(error_of(unknown), async {
        harness.scheduler.expect::<SandboxRequest>("Locate").await.refuse(Code::NotFound, "none");
    });
    assert_contains(&error, "401 unauthorized", "coppice url sb2 80");
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_guest_sees_its_own_credentials_and_none_of_ours() {
    let harness = Harness::new().await;
    let token = token(&harness, 80).await;
    let request = port_request(&harness, &format!("/a%2F?b=%20&coppice_token={token}&c"))
        .bearer_auth(KEY)
        .header("x-api-key", KEY.trim_start_matches("cop_"))
        .header("coppice-port-token", &token)
        .header("referer", format!("http://{HOST}/?coppice_token={token}"))
        .header("cookie", format!("theme=dark; coppice-port={token}; id=7"));
    let (head, _) = exchange(&harness, request, EMPTY).await;
    assert_contains(&head, "get /a%2f?b=%20&c http/1.1\r\n", "cookie: theme=dark; id=7\r\n");
    assert!(head.contains(&format!("\nhost: {HOST}\r\n")), "{head}");
    for secret in ["user", "coppice", &token.to_lowercase()] {
        assert!(!head.contains(secret), "{head}");
    }
    let (head, _) =
        exchange(&harness, with_token(&harness).await.bearer_auth("its-own"), EMPTY).await;
    assert!(head.contains("authorization: bearer its-own"), "{head}");
}

#[tokio::test]
async fn a_browser_trades_the_token_for_a_cookie_that_no_neighbour_can_borrow() {
    let harness = Harness::new().await;
    let token = token(&harness, 80).await;
    let target = format!("//a.test/?coppice_token={token}");
    let page = format!("GET {target} HTTP/1.0\r\nHost: {HOST}\r\nAccept: text/html\r\n\r\n");
    let answer = until_closed(harness.raw(&page).await).await;
    let location = format!("location: http://{HOST}:{}//a.test/\r\n", harness.address.port());
    assert_contains(&answer, "HTTP/1.0 303", &location);
    assert!(answer.contains(&format!("coppice-port={token}; Path=/;")), "{answer}");

    let from = |name, page: &str| {
        let cookies = format!("coppice-port=planted; coppice-port={token}");
        let request = port_request(&harness, "/").header("cookie", cookies).header(name, page);
        request.header("sec-fetch-site", "same-site")
    };
    for name in ["origin", "referer"] {
        exchange(&harness, from(name, "http://3000-sb1.localhost"), EMPTY).await;
        for page in ["http://80-sb2.localhost", "null"] {
            assert_contains(&error_of(from(name, page)).await, "401", "token");
        }
    }
    let link = from("referer", "http://a.test").header("sec-fetch-mode", "navigate");
    exchange(&harness, link, EMPTY).await;
}

#[tokio::test]
async fn a_guests_response_headers_are_confined_to_its_origin() {
    let harness = Harness::new().await;
    let answer = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\
        Set-Cookie: a=1; DOMAIN = localhost; Path=/\r\nSet-Cookie: coppice-port=x\r\n\
        Set-Cookie: =coppice-port=x\r\nClear-Site-Data: \"cookies\"\r\n\
        X-Accel-Redirect: /secret\r\nCache-Control: max-age=9\r\n\r\n";
    let (_, headers) = exchange(&harness, with_token(&harness).await, answer).await;
    assert_eq!(headers.get_all("set-cookie").iter().collect::<Vec<_>>(), ["a=1; Path=/"]);
    assert!(!headers.contains_key("clear-site-data") && !headers.contains_key("x-accel-redirect"));

    let by_headers = harness.anonymous("GET /").header("coppice-sandbox-id", ID);
    let half = by_headers.try_clone().unwrap();
    assert_contains(&error_of(half).await, "400 invalid_request", "Coppice-Port");
    let by_headers = by_headers
        .header("coppice-port", 80)
        .header("coppice-port-token", token(&harness, 80).await);
    let (head, headers) = exchange(&harness, by_headers, answer).await;
    assert!(head.contains("\nhost: localhost:80\r\n") && !head.contains("coppice"), "{head}");
    assert!(!headers.contains_key("set-cookie"));
    assert_eq!(
        [&headers["cache-control"], &headers["content-security-policy"]],
        ["no-store", "sandbox"]
    );
}

#[tokio::test]
async fn a_preview_in_a_frame_gets_a_cookie_that_works_there() {
    let harness = Harness::new().await;
    let token = token(&harness, 80).await;
    for (destination, scope) in
        [("iframe", "Secure; SameSite=None; Partitioned\r\n"), ("document", "SameSite=Lax\r\n")]
    {
        let page = format!(
            "GET /?coppice_token={token} HTTP/1.0\r\nHost: {HOST}\r\nAccept: text/html\r\n\
             Sec-Fetch-Dest: {destination}\r\n\r\n"
        );
        assert_contains(&until_closed(harness.raw(&page).await).await, "HTTP/1.0 303", scope);
    }
}

#[tokio::test]
async fn the_code_interpreter_gets_the_sandboxs_variables() {
    let harness = Harness::new().await;
    let request = harness.anonymous("GET /contexts").header("host", "49999-sb1.localhost");
    let request = request.header("coppice-port-token", token(&harness, 49_999).await);
    let (_, head) = join!(request.send(), async {
        GuestServer::accept_on(&harness, 49_999).await.read_until("\r\n\r\n").await
    });
    let variables = r#"{"A":"sandbox","B":"sandbox","COPPICE_SANDBOX_ID":"sb1"}"#;
    assert_contains(&head, "GET /contexts", &BASE64_STANDARD.encode(variables));
}

#[tokio::test]
async fn a_malformed_oversized_or_late_response_is_a_502() {
    let harness =
        Harness::with_limits(Limits { response_timeout: 10 * SHORT, ..Limits::DEFAULT }).await;
    let long = format!("HTTP/1.1 200 OK\r\nA: {}", "a".repeat(100 << 10));
    for (answer, cause) in [
        ("SSH-2.0-OpenSSH\r\n", "does not speak"),
        (&long, "headers"),
        ("HTTP/1.1 101 Go\r\nUpgrade: websocket\r\n\r\n", "not asked for"),
        ("HTTP/1.1 ", "no answer"),
    ] {
        let (error, _server) =
            join!(error_of(with_token(&harness).await), GuestServer::answer(&harness, answer));
        assert_contains(&error, "502 port_failed", cause);
    }
}

#[tokio::test]
async fn a_body_streams_each_way_and_a_break_is_not_its_end() {
    let harness = Harness::new().await;
    let request = harness.anonymous("POST /").header("host", HOST).body("question");
    let request = request.header("coppice-port-token", token(&harness, 80).await);
    let (response, server) = join!(request.send(), async {
        let mut server = GuestServer::accept(&harness).await;
        assert!(server.read_until("\r\n\r\nquestion").await.contains("Content-Length: 8\r\n"));
        server.write("HTTP/1.0 200 OK\r\n\r\ndata: 1\n\n").await;
        server
    });
    let mut response = response.unwrap();
    assert_eq!(response.chunk().await.unwrap().unwrap(), "data: 1\n\n");
    server.0.fail(Code::SandboxFailed).await;
    response.chunk().await.unwrap_err();
}

#[tokio::test]
async fn no_tunnel_outlasts_its_request() {
    let harness = Harness::new().await;
    for answer in [EMPTY, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart"] {
        let (response, (mut server, _)) =
            join!(with_token(&harness).await.send(), GuestServer::answer(&harness, answer));
        drop(response.unwrap());
        while server.next().await.is_some() {}
        server.0.0.closed().await;
    }
}

#[tokio::test]
async fn a_public_port_wakes_its_sandbox_only_while_it_is_public() {
    let harness = Harness::not_ready(Limits::DEFAULT).await;
    harness.watch.send(full_state(Vec::new())).await;
    eventually(async || harness.client.ready().await.is_ok()).await;
    let (response, _server) = join!(port_request(&harness, "/").send(), async {
        harness
            .scheduler
            .expect::<SandboxRequest>("Locate")
            .await
            .reply(public(harness.route(State::Suspended, 1)));
        let wake = harness.scheduler.expect::<SandboxRequest>("Wake").await;
        assert_eq!(wake.reply(public(harness.route(State::Running, 2))).0.tenant, "acme");
        GuestServer::answer(&harness, EMPTY).await
    });
    assert_eq!(response.unwrap().status(), 204);

    let (error, ()) = join!(error_of(port_request(&harness, "/")), async {
        harness.worker.expect::<Segment>("Tunnel").await.refuse(Code::SandboxFailed, "its console");
    });
    assert_eq!(error, "409 sandbox_failed: sandbox sb1 is not in service");

    let (error, ()) = join!(error_of(port_request(&harness, "/")), async {
        harness.worker.expect::<Segment>("Tunnel").await.refuse(Code::StaleEpoch, "moved");
        harness.expect_wake(harness.route(State::Running, 3)).await;
    });
    assert_contains(&error, "401 unauthorized", "token");
}

#[tokio::test]
async fn a_websocket_carries_bytes_both_ways() {
    let harness = Harness::new().await;
    let upgrade =
        with_token(&harness).await.header("connection", "upgrade").header("upgrade", "websocket");
    let granted = "HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: WebSocket\r\n\r\nearly";
    let (response, (mut server, head)) =
        join!(upgrade.send(), GuestServer::answer(&harness, granted));
    assert!(head.contains("connection: upgrade\r\n") && head.contains("upgrade: websocket\r\n"));
    let mut socket = response.unwrap().upgrade().await.unwrap();
    socket.write_all(b"hello").await.unwrap();
    server.read_until("hello").await;
    server.send(Part::End(Done {})).await;
    let mut heard = String::new();
    socket.read_to_string(&mut heard).await.unwrap();
    assert_eq!(heard, "early");
}

#[tokio::test]
async fn a_raw_tunnel_ends_one_direction_at_a_time() {
    let harness = Harness::new().await;
    let (tunnel, mut server) = join!(harness.client.tunnel(ID, 80), GuestServer::accept(&harness));
    let mut heard = Vec::new();
    let (carried, ()) = join!(tunnel.unwrap().carry(&b"question"[..], &mut heard), async move {
        server.read_until("question").await;
        assert_eq!(server.next().await, Some(Part::End(Done {})));
        server.write("answer").await;
        server.send(Part::End(Done {})).await;
    });
    carried.unwrap();
    assert_eq!(heard, b"answer");
    let plain = harness.request("GET /v1/sandboxes/sb1/ports/80/tunnel");
    assert_contains(&error_of(plain).await, "400 invalid_request", "WebSocket");
}

#[tokio::test]
async fn a_raw_tunnel_says_why_it_broke_and_ends_with_its_key() {
    let harness = Harness::new().await;
    let why = async |tunnel: coppice_client::Result<coppice_client::Tunnel>| {
        tunnel.unwrap().carry(tokio::io::empty(), tokio::io::sink()).await.unwrap_err().to_string()
    };
    let (tunnel, server) = join!(harness.client.tunnel(ID, 80), GuestServer::accept(&harness));
    server.0.fail(Code::PortFailed).await;
    assert_eq!(why(tunnel).await, "the tunnel broke: broken");

    let (tunnel, _server) = join!(harness.client.tunnel(ID, 80), GuestServer::accept(&harness));
    let revoked = vec![coppice_proto::ApiKey::new(KEY).digest().to_vec().into()];
    harness.watch.send(RouteUpdate { revoked, ..RouteUpdate::default() }).await;
    assert_contains(&why(tunnel).await, "the tunnel broke", "key");
}
