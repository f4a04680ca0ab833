//! The address that a port's server is shown, and the one that its redirects lead to.

use coppice_proto::cluster::{Exposure, Sandbox, State};
use reqwest::RequestBuilder;
use tokio::join;

use super::{
    e2b,
    harness::*,
    ports::{EMPTY, GuestServer, HOST, port_request, token, with_token},
};

const UPGRADED: &str = "HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";

async fn harness_with(change: impl FnOnce(&mut Sandbox)) -> Harness {
    let harness = Harness::new().await;
    let mut route = harness.route(State::Running, 2);
    change(route.sandbox.as_mut().unwrap());
    harness.apply_update(route_update(route)).await;
    harness
}

async fn masked(mask: &str) -> Harness {
    let exposure = Exposure { public: true, host_mask: mask.into(), ..Exposure::default() };
    harness_with(|sandbox| sandbox.exposure = Some(exposure)).await
}

fn proxied(request: RequestBuilder) -> RequestBuilder {
    request.header("x-forwarded-host", "app.test:8443").header("x-forwarded-proto", "https")
}

fn websocket(request: RequestBuilder) -> RequestBuilder {
    request.header("connection", "upgrade").header("upgrade", "websocket")
}

/// The server's `Host`, `X-Forwarded-Proto`, `X-Forwarded-Host` and `Origin`, with `-` for none.
async fn shown(harness: &Harness, request: RequestBuilder, answer: &str) -> String {
    let (response, (_server, head)) = join!(request.send(), GuestServer::answer(harness, answer));
    response.unwrap().error_for_status().unwrap();
    let value = |name: &str| head.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("-");
    ["host: ", "x-forwarded-proto: ", "x-forwarded-host: ", "origin: "].map(value).join(" ")
}

/// The `Location` that the client gets. The status is one that the client does not follow.
async fn location(harness: &Harness, request: RequestBuilder, target: &str) -> String {
    let answer = format!("HTTP/1.1 201 Made\r\nContent-Length: 0\r\nLocation: {target}\r\n\r\n");
    let (response, _server) = join!(request.send(), GuestServer::answer(harness, &answer));
    response.unwrap().headers()["location"].to_str().unwrap().to_owned()
}

#[tokio::test]
async fn by_default_a_server_sees_the_ports_own_name() {
    let harness = Harness::new().await;
    let request = with_token(&harness).await.header("origin", format!("http://{HOST}"));
    assert_eq!(shown(&harness, request, EMPTY).await, format!("{HOST} http {HOST} http://{HOST}"));
    let local = "http://localhost:80/a";
    assert_eq!(location(&harness, with_token(&harness).await, local).await, local);
}

#[tokio::test]
async fn rewrite_host_makes_only_the_ports_own_pages_look_local() {
    let harness = harness_with(|sandbox| sandbox.rewrite_host = true).await;
    for (origin, expected) in [
        ("http://80-sb1.localhost", "http://localhost:80"),
        ("https://80-sb1.localhost", "https://80-sb1.localhost"),
        ("http://80-sb2.localhost", "http://80-sb2.localhost"),
        ("http://80-sb1.localhost.a.test", "http://80-sb1.localhost.a.test"),
        ("null", "null"),
    ] {
        let expected = format!("localhost:80 http localhost:80 {expected}");
        let request = async || with_token(&harness).await.header("origin", origin);
        assert_eq!(shown(&harness, request().await, EMPTY).await, expected);
        assert_eq!(shown(&harness, websocket(request().await), UPGRADED).await, expected);
    }

    let request = proxied(with_token(&harness).await)
        .header("referer", "https://app.test:8443/a?b")
        .header("forwarded", "host=app.test")
        .header("x-forwarded-port", 8443);
    let (_, (_server, head)) = join!(request.send(), GuestServer::answer(&harness, EMPTY));
    assert!(head.contains("\nreferer: http://localhost:80/a?b\r\n"), "{head}");
    assert!(!head.contains("app.test") && !head.contains("8443"), "{head}");
}

#[tokio::test]
async fn a_redirect_to_the_server_itself_leads_to_the_clients_address() {
    let harness = harness_with(|sandbox| sandbox.rewrite_host = true).await;
    for own in ["http://localhost:80", "http://127.0.0.1", "https://[::1]:80", "//0.0.0.0"] {
        let target = format!("{own}/a?b=%20#c");
        let direct = location(&harness, with_token(&harness).await, &target).await;
        assert_eq!(direct, format!("http://{HOST}/a?b=%20#c"));
        let behind = location(&harness, proxied(with_token(&harness).await), &target).await;
        assert_eq!(behind, "https://app.test:8443/a?b=%20#c");
    }
    for other in [
        "/a",
        "a/../b",
        "http://localhost:81/",
        "https://localhost/",
        "http://localhost.a.test/",
        "https://a.test/?next=http://localhost:80/",
        "app://localhost:80/",
        "http://[",
    ] {
        assert_eq!(location(&harness, with_token(&harness).await, other).await, other);
    }
}

#[tokio::test]
async fn e2bs_mask_changes_the_host_alone_except_for_a_local_websocket() {
    let origin = format!("http://{HOST}");
    for (mask, host, is_local) in
        [("localhost:${PORT}", "localhost:80", true), ("inner.test", "inner.test", false)]
    {
        let harness = masked(mask).await;
        let request = || port_request(&harness, "/").header("origin", &origin);
        let plain = format!("{host} http {HOST} {origin}");
        assert_eq!(shown(&harness, request(), EMPTY).await, plain);

        let target = format!("http://{host}/a");
        let expected = match is_local {
            true => [format!("{host} http {host} http://{host}"), format!("{origin}/a")],
            false => [plain, target.clone()],
        };
        let socket = shown(&harness, websocket(request()), UPGRADED).await;
        assert_eq!([socket, location(&harness, request(), &target).await], expected);
    }
}

#[tokio::test]
async fn only_a_valid_token_keeps_the_forwarded_host_and_scheme() {
    let harness = masked("").await;
    let (kept, replaced) =
        (format!("{HOST} https app.test:8443 -"), format!("{HOST} http {HOST} -"));
    let holders = [
        ("coppice-port-token", token(&harness, 80).await),
        ("e2b-traffic-access-token", e2b::token("traffic", ID)),
        ("x-access-token", e2b::token("access", ID)),
    ];
    let request =
        |name: &str, value: &str| proxied(port_request(&harness, "/")).header(name, value);
    for (name, value) in &holders {
        assert_eq!(shown(&harness, request(name, value), EMPTY).await, kept, "{name}");
        assert_eq!(shown(&harness, request(name, "wrong"), EMPTY).await, replaced, "{name}");
    }

    let mut revoked = harness.route(State::Running, 3);
    let record = revoked.sandbox.as_mut().unwrap();
    (record.token_generation, record.public_ports) = (1, vec![80]);
    harness.apply_update(route_update(revoked)).await;
    for (name, value) in &holders {
        assert_eq!(shown(&harness, request(name, value), EMPTY).await, replaced, "{name}");
    }
}

#[tokio::test]
async fn forwarded_headers_are_read_as_proxies_write_them() {
    let harness = masked("").await;
    let request = async |host: &str, scheme: &str| {
        let request = with_token(&harness).await.header("x-forwarded-host", host);
        request.header("x-forwarded-proto", scheme)
    };
    for (host, scheme, expected) in [
        ("app.test, inner.test", "HTTPS, http", "https app.test"),
        ("[2001:db8::1]:8443", "wss", "https [2001:db8::1]:8443"),
        // These are the operator's load balancer, which only repeats the request's name.
        (HOST, "https", "http 80-sb1.localhost"),
        ("80-SB1.localhost:81", "https", "http 80-sb1.localhost"),
    ] {
        let seen = shown(&harness, request(host, scheme).await, EMPTY).await;
        assert_eq!(seen, format!("{HOST} {expected} -"));
    }
    for host in ["", "a.test/b", "me@a.test", "a.test:99999", "a b"] {
        let error = error_of(request(host, "https").await).await;
        assert_contains(&error, "400 invalid_request", "X-Forwarded-Host");
    }
    let error = error_of(request("app.test", "ftp").await).await;
    assert_contains(&error, "400 invalid_request", "X-Forwarded-Proto");

    let by_headers = harness.anonymous("GET /").header("coppice-sandbox-id", ID);
    let by_headers = proxied(by_headers.header("coppice-port", 80))
        .header("coppice-port-token", token(&harness, 80).await);
    assert_eq!(shown(&harness, by_headers, EMPTY).await, "localhost:80 https app.test:8443 -");
}

#[tokio::test]
async fn a_browser_stays_on_the_name_of_a_customers_proxy() {
    let harness = Harness::new().await;
    let token = token(&harness, 80).await;
    let page = format!(
        "GET /a?coppice_token={token} HTTP/1.0\r\nHost: {HOST}\r\nAccept: text/html\r\n\
         X-Forwarded-Host: app.test:8443\r\nX-Forwarded-Proto: https\r\n\r\n"
    );
    let answer = until_closed(harness.raw(&page).await).await;
    assert_contains(&answer, "HTTP/1.0 303", "location: https://app.test:8443/a\r\n");
    let cookie = format!("__Host-coppice-port={token}");
    assert!(answer.contains(&cookie), "{answer}");

    let request = || proxied(port_request(&harness, "/")).header("cookie", &cookie);
    let socket = |page: &str| websocket(request()).header("origin", page);
    let seen = shown(&harness, socket("https://app.test:8443"), UPGRADED).await;
    assert_eq!(seen, format!("{HOST} https app.test:8443 https://app.test:8443"));
    assert_contains(&error_of(socket("https://other.test")).await, "401", "token");
    let fetched = request().header("origin", "https://app.test:8443");
    assert_contains(
        &error_of(fetched.header("sec-fetch-site", "cross-site")).await,
        "401",
        "token",
    );

    let redirect = location(&harness, request(), &format!("http://{HOST}/b")).await;
    assert_eq!(redirect, "https://app.test:8443/b");
}

#[tokio::test]
async fn a_visitor_never_gets_the_token_that_a_proxy_adds() {
    let harness = Harness::new().await;
    let token = token(&harness, 80).await;
    let request = proxied(port_request(&harness, "/?coppice_token=x"))
        .header("accept", "text/html")
        .header("coppice-port-token", token);
    let (response, (_server, head)) = join!(request.send(), GuestServer::answer(&harness, EMPTY));
    let response = response.unwrap();
    assert!(head.starts_with("get / http/1.1\r\n"), "{head}");
    assert_eq!(response.status(), 204);
    assert!(!response.headers().contains_key("set-cookie"));
}
