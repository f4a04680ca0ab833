//! Allowed and blocked sites share one address here, and only the allowed ones may be reached.

use std::time::Duration;

use http::Request;
use http_body_util::BodyExt;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};

use crate::{
    guest::{Client, H1, H2, secure, send_and_read},
    harness::{Harness, SHARED, allow, allow_but},
    servers::full,
};

pub async fn a_refusal_names_the_host_and_the_rule() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow_but(&["*.test"], &["b.test"])).await;
    for (url, words) in [
        ("https://b.test/", "refused b.test:443: the rule `b.test` in `deny` matches it"),
        ("http://b.test/", "refused b.test:80: the rule `b.test` in `deny` matches it"),
        ("https://c.example/", "refused c.example:443: no rule in `allow` matches it"),
        ("http://a.test:8080/", "refused a.test:8080: no rule in `allow` matches it"),
        ("http://203.0.113.10/", "refused 203.0.113.10:80: no rule in `allow` matches it"),
    ] {
        guest.get_at(SHARED, url).await.is(403, words);
        harness.servers.assert_untouched();
    }
    harness.update(&guest, allow(&["*.test", "a.test:8080"])).await;
    for url in ["https://b.test/", "http://b.test/", "http://a.test:8080/"] {
        guest.get_at(SHARED, url).await.is_served();
    }
}

pub async fn every_request_must_be_for_the_tls_name() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test", "also.test"])).await;
    for protocol in [H1, H2] {
        let mut client = guest.https("a.test", protocol).await;
        for _ in 0..2 {
            client.get("https://blocked.test/").await.is(403, "blocked.test:443: no rule");
            client.get("https://also.test/").await.is(403, "made for `a.test`");
            client.get("https://a.test:8443/").await.is(403, "another port");
            assert!(harness.servers.requests().is_empty());
            client.get("https://A.Test./").await.is_served();
            let seen = harness.servers.only_request();
            assert_eq!(
                seen.uri.host().unwrap_or_else(|| seen.headers["host"].to_str().unwrap()),
                "a.test"
            );
        }
        assert_eq!(harness.servers.connections().len(), 1);
    }
}

pub async fn every_plain_request_goes_to_its_own_host() {
    let harness = Harness::new().await;
    harness.resolver.set("also.test", &["203.0.113.11"]);
    let guest = harness.guest(allow(&["a.test", "also.test"])).await;
    for protocol in [H1, H2] {
        let mut client = Client::new(guest.connect("a.test", 80).await, protocol).await;
        client.get("http://a.test/").await.is_served();
        client.get("http://blocked.test/").await.is(403, "blocked.test");
        client.get("http://also.test/").await.is_served();
        assert_eq!(harness.servers.requests().len(), 2);
        assert_eq!(harness.servers.connections(), [SHARED, "203.0.113.11"]);
    }
}

pub async fn a_request_with_two_hosts_or_none_is_refused() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test", "b.test"])).await;
    let status = async |head: &str| {
        let mut tcp = guest.connect("a.test", 80).await;
        send_and_read(&mut tcp, &format!("{head}\r\n\r\n"), "\r\n").await[9..12].to_owned()
    };
    for (head, expected) in [
        ("GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test", "403"),
        ("GET http://b.test/ HTTP/1.1\r\nHost: a.test", "403"),
        ("GET http://a.test/ HTTP/1.1\r\nHost: b.test", "403"),
        ("CONNECT a.test:80 HTTP/1.1\r\nHost: a.test:80", "403"),
        ("GET http://b.test@a.test/ HTTP/1.1\r\nHost: a.test", "400"),
        ("GET / HTTP/1.1\r\nHost: a.test, b.test", "400"),
        ("GET / HTTP/1.1\r\nHost: a.test\r\n b.test", "400"),
        ("GET / HTTP/1.1\r\nHost: a.test\r\nHost : b.test", "400"),
        ("GET / HTTP/1.0", "400"),
        ("POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: gzip, chunked", "400"),
        ("POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 1\r\nContent-Length: 2", "400"),
    ] {
        assert_eq!(status(head).await, expected, "{head}");
    }
    let mut client = guest.https("a.test", H2).await;
    client
        .fetch(Request::get("https://a.test/").header("host", "b.test"))
        .await
        .is(403, "names both");
    harness.servers.assert_untouched();

    assert_eq!(
        status("GET http://a.test/ HTTP/1.1\r\nHost: a.test:80\r\nConnection: host").await,
        "200"
    );
    let seen = harness.servers.only_request();
    assert!(seen.uri == "/" && seen.headers["host"] == "a.test:80");
    client.fetch(Request::get("https://a.test/").header("host", "a.test")).await.is_served();
}

pub async fn no_request_can_be_smuggled() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    let hidden = "GET /hidden HTTP/1.1\r\nHost: blocked.test\r\n\r\n";
    for cover in [
        "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        "GET /switch HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
        "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 50\r\n\
         Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ] {
        let mut tls = guest.tls("a.test", 443, "a.test", H1).await;
        let received =
            send_and_read(&mut tls, &format!("{cover}{hidden}"), "refused blocked.test").await;
        assert!(received.starts_with("HTTP/1.1") && !received.contains("101 "), "{received}");
        for seen in harness.servers.requests() {
            assert_eq!(seen.headers["host"], "a.test");
            assert!(seen.headers.get("upgrade").is_none_or(|protocol| protocol == "websocket"));
            assert!(!seen.headers.contains_key("content-length"));
        }
    }
}

pub async fn a_body_that_may_go_unread_is_the_last_on_its_connection() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["old.test"])).await;
    for protocol in [H1, H2] {
        for (method, closes) in [("GET", true), ("OPTIONS", true), ("POST", false)] {
            let mut client = guest.https("old.test", protocol).await;
            let request = Request::builder().method(method).uri("https://old.test/echo");
            let answer = client.send(request.body(full("body")).unwrap()).await;
            assert_eq!(answer.collect().await.unwrap().to_bytes(), "body");
            assert_eq!(harness.servers.only_request().headers.contains_key("connection"), closes);
            client.get("https://old.test/").await.is_served();
            assert!(!harness.servers.only_request().headers.contains_key("connection"));
            let connections = harness.servers.connections().len();
            assert!(!closes || connections == 2, "{method} over {protocol}");
        }
    }
}

/// An HTTP/1 server would read the next request, with its credential, as the rest.
pub async fn an_http2_body_cannot_be_shorter_than_it_says() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["old.test"])).await;
    let mut client = guest.https("old.test", H2).await;
    let post = |lengths: &[&str]| {
        let request = Request::post("https://old.test/");
        lengths.iter().fold(request, |request, &length| request.header("content-length", length))
    };
    for lengths in [&["50"][..], &["0", "50"]] {
        assert!(client.try_send(post(lengths).body(full("")).unwrap()).await.is_err());
    }
    harness.servers.assert_untouched();
    client.fetch(post(&["0"])).await.is_served();
}

pub async fn no_other_header_names_a_host_or_a_path() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    let headers = ["X-Forwarded-Host", "X_Forwarded_Host", "x.original.url", "X-Forwarded-For"];
    for protocol in [H1, H2] {
        let request = Request::get("https://a.test/");
        let request = headers.iter().fold(request, |request, &it| request.header(it, "b.test"));
        guest.https("a.test", protocol).await.fetch(request).await.is_served();
        let seen = harness.servers.only_request().headers;
        assert_eq!(headers.map(|header| seen.contains_key(header)), [false, false, false, true]);
    }
}

pub async fn a_hello_with_no_name_is_refused() {
    let harness = Harness::new().await;
    let mut guest = harness.guest(allow(&["a.test"])).await;
    guest.trusting.enable_sni = false;
    guest.get("https://a.test/").await.is(403, "names no server");
    harness.servers.assert_untouched();
    guest.trusting.enable_sni = true;
    guest.get("https://a.test/").await.is_served();
}

pub async fn a_hello_in_many_pieces_is_read_whole() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    for (name, status) in [("blocked.test", 403), ("a.test", 200)] {
        harness.servers.assert_untouched();
        let (mut tcp, (near, mut far)) = (guest.connect("a.test", 443).await, io::duplex(1 << 16));
        // Both ways to split it: into records, and those into segments.
        tokio::spawn(async move {
            let mut hello = [0; 4096];
            let length = far.read(&mut hello).await.unwrap();
            for piece in hello[5..length].chunks(40) {
                let record = [&hello[..3], &[0, piece.len().try_into().unwrap()], piece].concat();
                for segment in [&record[..1], &record[1..3], &record[3..]] {
                    tcp.write_all(segment).await.unwrap();
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
            io::copy_bidirectional(&mut far, &mut tcp).await
        });
        let mut client =
            Client::new(secure(&guest.trusting, near, name, &[H1]).await.unwrap(), H1).await;
        assert_eq!(client.get(&format!("https://{name}/")).await.status, status);
    }
}

pub async fn a_rule_without_a_port_allows_only_http_and_https() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    for port in [80, 443, 5432] {
        assert!(!guest.reaches("a.test", port).await);
    }
    let mut tcp = guest.connect("a.test", 80).await;
    assert_eq!(
        send_and_read(&mut tcp, "\r\nGET / HTTP/1.1\r\nHost: blocked.test\r\n\r\n", "\n").await,
        ""
    );
    harness.servers.assert_untouched();
    harness.update(&guest, allow(&["a.test:5432"])).await;
    assert!(guest.reaches("a.test", 5432).await);
}

pub async fn http_is_inspected_on_any_port_of_a_name() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test:8443", "a.test:8080"])).await;
    let mut secure = Client::new(guest.tls("a.test", 8443, "a.test", H2).await, H2).await;
    let mut plain = Client::new(guest.connect("a.test", 8080).await, H1).await;
    secure.get("https://blocked.test:8443/").await.is(403, "blocked.test");
    plain.get("http://blocked.test:8080/").await.is(403, "blocked.test");
    assert!(harness.servers.requests().is_empty());
    secure.get("https://a.test:8443/").await.is_served();
    plain.get("http://a.test:8080/").await.is_served();
}

pub async fn a_denied_name_is_refused_at_an_allowed_address() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow_but(&["public"], &["blocked.test"])).await;
    assert_eq!(guest.look_up("blocked.test").await, None);
    for host in [SHARED, "a.test"] {
        guest.get_at(host, "https://blocked.test/").await.is(403, "`blocked.test` in `deny`");
        guest.get_at(host, "http://blocked.test/").await.is(403, "`blocked.test` in `deny`");
    }
    harness.servers.assert_untouched();
    guest.get_at("203.0.113.11", "http://a.test/").await.is_served();
    assert_eq!(harness.servers.connections(), ["203.0.113.11"]);
    secure(&guest.pinning, guest.connect(SHARED, 443).await, "a.test", &[H1]).await.unwrap();
    assert!(guest.reaches("a.test", 5432).await);
}
