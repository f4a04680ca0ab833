//! What is allowed passes through whole, and as it comes.

use std::{fs, process::Stdio};

use bytes::Bytes;
use coppice_egress::Access;
use coppice_proto::network::{NetworkRule, TlsMode, authority};
use futures::future::join_all;
use http::{Request, Version};
use http_body_util::BodyExt;
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use crate::{
    guest::{Client, H1, H2, echoes, secure, send_and_read},
    harness::{Harness, SHARED, allow, until},
    servers::{BANNER, ECHO, SPEAKS_FIRST, full},
};

pub fn random_bytes(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes.into()
}

pub fn passthrough(host: &str) -> Access {
    let mut access = allow(&[]);
    access.network.allow.push(NetworkRule { tls: TlsMode::Passthrough.into(), ..host.into() });
    access
}

pub async fn large_bodies_stream_both_ways_between_any_versions() {
    let harness = Harness::new().await;
    let (guest, sent) = (harness.guest(allow(&["*.test"])).await, random_bytes(8 << 20));
    for (name, protocol, version) in [
        ("a.test", H1, Version::HTTP_11),
        ("a.test", H2, Version::HTTP_2),
        ("old.test", H2, Version::HTTP_11),
    ] {
        let of_unknown_length = full(sent.clone()).map_frame(|frame| frame).boxed();
        for (body, has_length) in [(full(sent.clone()), true), (of_unknown_length, false)] {
            let request = Request::post(format!("https://{name}/echo")).body(body).unwrap();
            let mut client = guest.https(name, protocol).await;
            assert!(client.send(request).await.collect().await.unwrap().to_bytes() == sent);
            let seen = harness.servers.only_request();
            assert_eq!(
                (seen.version, seen.headers.contains_key("content-length")),
                (version, has_length)
            );
        }
    }
}

pub async fn an_unfinished_answer_arrives_and_holds_up_no_other() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["*.test"])).await;
    for (name, protocol) in [("a.test", H1), ("a.test", H2), ("old.test", H2)] {
        let mut client = guest.https(name, protocol).await;
        let request = Request::get(format!("https://{name}/events")).body(full("")).unwrap();
        let mut events = client.send(request).await;
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "data: first\n\n");
        if protocol == H2 {
            client.get(&format!("https://{name}/")).await.is_served();
        }
    }
}

pub async fn requests_at_once_share_one_http2_connection() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    let Client::Two(sender) = guest.https("a.test", H2).await else { unreachable!() };
    let get = async |_| Client::Two(sender.clone()).get("https://a.test/").await.is_served();
    join_all((0..50).map(get)).await;
    assert_eq!(harness.servers.connections().len(), 1);
}

pub async fn grpc_keeps_its_trailers() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    let plain = Client::new(guest.connect("a.test", 80).await, H2).await;
    for (mut client, scheme) in [(guest.https("a.test", H2).await, "https"), (plain, "http")] {
        let request = Request::post(format!("{scheme}://a.test/grpc")).header("te", "trailers");
        let answer =
            client.send(request.body(full("message")).unwrap()).await.collect().await.unwrap();
        assert_eq!(answer.trailers().unwrap()["grpc-status"], "7");
        assert_eq!(answer.to_bytes(), "message");
        assert_eq!(harness.servers.only_request().headers["te"], "trailers");
    }
}

pub async fn a_websocket_is_joined_to_its_server() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    let mut tls = guest.tls("a.test", 443, "a.test", H1).await;
    let upgrade = "GET /switch HTTP/1.1\r\nHost: a.test\r\n\
                   Connection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\n\r\n";
    assert!(send_and_read(&mut tls, upgrade, "\r\n\r\n").await.starts_with("HTTP/1.1 101"));
    assert!(echoes(&mut tls).await);
    harness.update(&guest, allow(&[])).await;
    assert!(!echoes(&mut tls).await);
}

pub async fn a_guests_connection_outlives_the_servers() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["old.test"])).await;
    for protocol in [H1, H2] {
        let mut client = guest.https("old.test", protocol).await;
        for _ in 0..10 {
            client.get("https://old.test/close").await.is_served();
        }
        assert_eq!(harness.servers.connections().len(), 10);
    }
}

pub async fn common_http1_client_behaviours_work() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    let mut tcp = guest.connect("a.test", 80).await;
    let head = send_and_read(&mut tcp, "HEAD / HTTP/1.1\r\nHost: a.test\r\n\r\n", "\r\n\r\n").await;
    assert!(head.contains("content-length: 5"), "{head}");
    let expect =
        "PUT /echo HTTP/1.1\r\nHost: a.test\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";
    assert!(send_and_read(&mut tcp, expect, "\r\n\r\n").await.starts_with("HTTP/1.1 100"));
    assert!(send_and_read(&mut tcp, "body", "body").await.ends_with("body"));
    for (url, sent) in [("http://a.test", "/"), ("http://a.test?q", "/?q")] {
        harness.servers.requests();
        send_and_read(&mut tcp, &format!("GET {url} HTTP/1.1\r\nHost: a.test\r\n\r\n"), "hello")
            .await;
        assert_eq!(harness.servers.only_request().uri, sent);
    }
    let pipelined = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\nGET / HTTP/1.0\r\nHost: a.test\r\n\r\n";
    assert_eq!(
        send_and_read(&mut tcp, pipelined, "until it closes").await.matches("hello").count(),
        2
    );
}

pub async fn curl_accepts_the_gateways_certificates() {
    let harness = Harness::new().await;
    let (guest, root) = (harness.guest(allow(&["a.test"])).await, NamedTempFile::new().unwrap());
    fs::write(&root, authority::pem(&harness.root.certificate)).unwrap();
    for version in ["--http1.1", "--http2"] {
        let mut curl = Command::new("curl");
        curl.env_clear().args(["-qsS", version, "--resolve", &format!("a.test:443:{SHARED}")]);
        curl.arg("--cacert").arg(root.path()).arg("https://a.test/").stdout(Stdio::piped());
        let output = guest.inside(|| curl.spawn()).expect("curl").wait_with_output().await;
        assert_eq!(output.unwrap().stdout, b"hello");
    }
}

pub async fn cookies_are_joined_for_an_http1_server() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["old.test"])).await;
    let request = Request::get("https://old.test/").header("cookie", "a=1").header("cookie", "b=2");
    guest.https("old.test", H2).await.fetch(request).await.is_served();
    assert_eq!(harness.servers.only_request().headers["cookie"], "a=1; b=2");
}

pub async fn passthrough_shows_the_servers_own_certificate() {
    let harness = Harness::new().await;
    let guest = harness.guest(passthrough("a.test")).await;
    guest.get_at("a.test", "https://blocked.test/").await.is(403, "blocked.test");
    assert!(!guest.reaches("a.test", 443).await);
    harness.servers.assert_untouched();

    let tcp = guest.connect("203.0.113.66", 443).await;
    let tls = secure(&guest.pinning, tcp, "a.test", &[H2]).await.unwrap();
    Client::new(tls, H2).await.get("https://a.test/").await.is_served();
    assert_eq!(harness.servers.connections(), [SHARED]);
}

pub async fn a_name_with_a_port_serves_any_protocol() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test:22", "a.test:5432", "a.test:8443"])).await;
    let (mut tcp, mut banner) = (guest.connect("a.test", SPEAKS_FIRST).await, [0; BANNER.len()]);
    tcp.read_exact(&mut banner).await.unwrap();
    assert!(banner == BANNER && echoes(&mut tcp).await);

    // Neither side begins until the gateway has dialled.
    harness.servers.connections();
    let mut tcp = guest.connect("a.test", ECHO).await;
    until(async || !harness.servers.connections().is_empty()).await;
    assert_eq!(send_and_read(&mut tcp, "GET key\r\n", "\n").await, "GET key\r\n");
    harness.servers.assert_untouched();

    assert!(!guest.reaches(SHARED, ECHO).await);
    harness.servers.assert_untouched();
    for protocols in [&["imap"][..], &[]] {
        secure(&guest.pinning, guest.connect("a.test", 8443).await, "a.test", protocols)
            .await
            .unwrap();
    }
}

pub async fn a_relay_keeps_every_byte_and_passes_on_a_half_close() {
    let harness = Harness::new().await;
    let (guest, sent) =
        (harness.guest(allow(&["203.0.113.0/28:5432"])).await, random_bytes(16 << 20));
    assert!(
        !guest.reaches("203.0.113.16", ECHO).await && !guest.reaches(SHARED, SPEAKS_FIRST).await
    );
    harness.servers.assert_untouched();
    let transfer = async |_| {
        let (mut from, mut to) = guest.connect(SHARED, ECHO).await.into_split();
        let mut received = Vec::new();
        let send = async { to.write_all(&sent).await.and(to.shutdown().await) };
        tokio::try_join!(send, from.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    };
    join_all((0..3).map(transfer)).await;
}
