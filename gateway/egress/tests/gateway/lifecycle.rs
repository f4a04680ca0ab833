//! Changes of policy, limits, the log, and the gateway's start and exit.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener, UdpSocket},
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant, SystemTime},
};

use coppice_egress::{Attach, Error, Sockets};
use coppice_proto::network::authority;
use futures::future::join_all;
use http::Request;
use http_body_util::BodyExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use crate::{
    guest::{Client, H1, H2, echoes, secure},
    harness::{DAY, Harness, SHARED, allow, allow_but, gateway_command, until},
    servers::{ECHO, full},
    streams::{passthrough, random_bytes},
};

pub async fn a_change_ends_only_the_connections_that_it_no_longer_allows() {
    let harness = Harness::new().await;
    harness.resolver.set("moved.test", &["203.0.113.66"]);
    let guest = harness.guest(allow(&["*.test", "public"])).await;
    let mut relays = Vec::new();
    for host in ["kept.test", "dropped.test", "moved.test", SHARED] {
        let mut tcp = guest.connect(host, ECHO).await;
        assert!(echoes(&mut tcp).await);
        relays.push(tcp);
    }
    let (mut kept, mut dropped) =
        (guest.https("kept.test", H1).await, guest.https("dropped.test", H2).await);
    kept.get("https://kept.test/").await.is_served();
    let events =
        dropped.send(Request::get("https://dropped.test/events").body(full("")).unwrap()).await;

    harness
        .update(&guest, allow_but(&["*.test", "*.test:5432"], &["dropped.test", "203.0.113.66"]))
        .await;
    assert_eq!(join_all(relays.iter_mut().map(echoes)).await, [true, false, false, false]);
    assert!(events.collect().await.is_err());
    kept.get("https://kept.test/").await.is_served();
}

pub async fn a_change_to_inspection_ends_what_was_passed_through() {
    let harness = Harness::new().await;
    let guest = harness.guest(passthrough("a.test")).await;
    let tls =
        secure(&guest.pinning, guest.connect("a.test", 443).await, "a.test", &[H1]).await.unwrap();
    let request = Request::get("https://a.test/events").body(full("")).unwrap();
    let mut client = Client::new(tls, H1).await;
    let events = client.send(request).await;
    harness.update(&guest, allow(&["a.test"])).await;
    assert!(events.collect().await.is_err());
}

pub async fn a_refusal_does_not_outlast_its_rule_on_a_kept_connection() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&[])).await;
    for protocol in [H1, H2] {
        let mut client =
            Client::new(guest.tls(SHARED, 443, "a.test", protocol).await, protocol).await;
        client.get("https://a.test/").await.is(403, "no rule");
        until(async || client.is_closed()).await;
    }
}

pub async fn connections_are_limited_for_each_sandbox() {
    let harness = Harness::with(&["connections=2"]).await;
    let (guest, neighbour) =
        (harness.guest(allow(&["public"])).await, harness.guest(allow(&["public"])).await);
    let mut open = vec![guest.connect(SHARED, ECHO).await, guest.connect(SHARED, ECHO).await];
    assert_eq!(join_all(open.iter_mut().map(echoes)).await, [true, true]);
    assert!(!guest.reaches(SHARED, ECHO).await);
    assert_eq!(harness.servers.connections().len(), 2);
    until(async || harness.log(&guest).await.concat().contains("limit of 2 connections")).await;
    assert!(neighbour.reaches(SHARED, ECHO).await);
    open.pop();
    until(async || guest.reaches(SHARED, ECHO).await).await;
}

pub async fn http2_is_no_way_round_the_limit() {
    let harness = Harness::with(&["connections=2"]).await;
    for (name, most, why) in [("old.test", 2, "2 connections"), ("a.test", 4, "4 requests")] {
        let guest = harness.guest(allow(&[name])).await;
        let (mut client, mut open) = (guest.https(name, H2).await, Vec::new());
        for _ in 0..most {
            open.push(
                client
                    .send(Request::get(format!("https://{name}/events")).body(full("")).unwrap())
                    .await,
            );
        }
        client.get(&format!("https://{name}/")).await.is(429, why);
        assert_eq!(harness.servers.requests().len(), most);
        open.pop();
        until(async || client.get(&format!("https://{name}/")).await.status == 200).await;
        harness.servers.requests();
    }
}

pub async fn a_sandboxs_connections_share_its_bandwidth() {
    let harness = Harness::with(&["bandwidth=4000000"]).await;
    let (guest, sent) =
        (harness.guest(allow(&["a.test", "a.test:5432"])).await, random_bytes(1_000_000));
    let relayed = async {
        let (mut from, mut to) = guest.connect("a.test", ECHO).await.into_split();
        let mut received = vec![0; sent.len()];
        tokio::try_join!(to.write_all(&sent), from.read_exact(&mut received)).unwrap();
    };
    let inspected = async {
        let request = Request::post("https://a.test/echo").body(full(sent.clone())).unwrap();
        guest.https("a.test", H1).await.send(request).await.collect().await.unwrap();
    };
    let start = Instant::now();
    tokio::join!(relayed, inspected);
    // A second's worth, less the burst and the last piece.
    assert!(start.elapsed() > Duration::from_millis(800), "{:?}", start.elapsed());
}

pub async fn a_handshake_that_stalls_is_ended() {
    let harness = Harness::with(&["handshake_ms=100"]).await;
    let guest = harness.guest(allow(&["a.test"])).await;
    for start in [&b""[..], b"GE", &[22, 3, 1, 2, 0, 1]] {
        let mut tcp = guest.connect("a.test", 443).await;
        tcp.write_all(start).await.unwrap();
        assert!(tcp.read_u8().await.is_err());
    }
    until(async || harness.log(&guest).await.concat().contains("took too long")).await;
    harness.servers.assert_untouched();
}

pub async fn the_log_lists_what_was_reached_and_refused_within_a_bound() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow_but(&["*.test", "a.test:1"], &["b.test"])).await;
    guest.get("https://a.test/private?token=1").await.is_served();
    guest.get_at(SHARED, "http://b.test/").await.is(403, "");
    assert!(!guest.reaches("a.test", 1).await);
    let log = harness.log(&guest).await;
    assert_eq!(
        log[..3],
        [
            "allowed https a.test:443 *.test",
            "refused http b.test:80 the rule `b.test` in `deny` matches it",
            "allowed dns a.test:0 a.test:1",
        ]
    );
    assert!(log[3].starts_with("failed tcp a.test:1 connecting: Connection refused"), "{log:?}");
    assert_eq!(harness.egress.log(&guest.name).await.unwrap()[2].count, 2);

    for index in 0..400 {
        guest.look_up(&format!("n{index}.example")).await;
    }
    let later = harness.log(&guest).await;
    assert!(later.len() == 256 + 3 && later[..2] == log[..2]);
}

pub async fn tls_needs_a_ca_that_has_not_expired() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    guest.get("https://a.test/").await.is_served();
    let issue = |at| authority::issue(&harness.root, at, DAY).unwrap();
    harness.egress.set_authority(issue(SystemTime::now() - 2 * DAY)).await.unwrap();
    assert!(
        secure(&guest.trusting, guest.connect("a.test", 443).await, "a.test", &[H1]).await.is_err()
    );
    // The guest may see its connection close before the gateway has logged why.
    until(async || harness.log(&guest).await.concat().contains("authority has expired")).await;
    harness.egress.set_authority(issue(SystemTime::now())).await.unwrap();
    guest.get("https://a.test/").await.is_served();
}

pub async fn a_certificate_does_not_tell_when_a_neighbour_asked_for_it() {
    let harness = Harness::new().await;
    let (neighbour, guest) =
        (harness.guest(allow(&["a.test"])).await, harness.guest(allow(&[])).await);
    neighbour.get("https://a.test/").await.is_served();
    let second = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let visited = second();
    until(async || second() > visited).await;
    let validity = async |name| {
        let tls = guest.tls(SHARED, 443, name, H1).await;
        let site = &tls.get_ref().1.peer_certificates().unwrap()[0];
        x509_parser::parse_x509_certificate(site).unwrap().1.validity().clone()
    };
    assert_eq!(validity("a.test").await, validity("unvisited.test").await);
}

pub async fn detaching_closes_everything_and_lets_a_retired_gateway_exit() {
    let mut harness = Harness::new().await;
    let guest = harness.guest(allow(&["public"])).await;
    let mut tcp = guest.connect(SHARED, ECHO).await;
    harness.egress.retire().await.unwrap();
    assert!(echoes(&mut tcp).await);
    assert_eq!(harness.egress.attachments().await.unwrap(), [guest.name.as_str()]);
    harness.egress.detach("unknown").await.unwrap();
    assert!(matches!(harness.egress.log("unknown").await, Err(Error::NotAttached(_))));

    harness.egress.detach(&guest.name).await.unwrap();
    assert!(!echoes(&mut tcp).await);
    guest.inside(|| Sockets::open(Ipv4Addr::LOCALHOST)).unwrap();
    assert!(harness.process.wait().await.unwrap().success());
    assert!(harness.egress.attachments().await.unwrap_err().is_gone());
}

pub async fn nothing_leaves_when_the_gateway_is_dead() {
    let mut harness = Harness::new().await;
    let guest = harness.guest(allow(&["public"])).await;
    assert!(guest.reaches(SHARED, ECHO).await);
    harness.servers.connections();
    harness.process.kill().await.unwrap();
    assert!(!guest.reaches(SHARED, ECHO).await);
    harness.servers.assert_untouched();
}

pub async fn every_thread_runs_without_privilege() {
    let harness = Harness::new().await;
    for thread in fs::read_dir(format!("/proc/{}/task", harness.process.id().unwrap())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let field = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            line.split_whitespace().collect::<Vec<_>>()
        };
        assert_eq!([field("Uid:"), field("Gid:")], [["1879048191"; 4]; 2]);
        assert_eq!(field("Groups:"), [""; 0]);
        assert_eq!(field("CapPrm:"), ["0000000000000000"]);
        assert_eq!(field("NoNewPrivs:"), ["1"]);
    }
    assert_eq!(fs::metadata(harness.socket()).unwrap().permissions().mode() & 0o777, 0o600);
}

pub async fn a_second_gateway_and_a_garbled_call_leave_the_first_serving() {
    let harness = Harness::new().await;
    let second = gateway_command(harness.socket().parent().unwrap(), &[]).output().await.unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another process has it"));

    let mut garbled = UnixStream::connect(harness.socket()).await.unwrap();
    garbled.write_all(&[0xff; 4]).await.unwrap();
    assert!(garbled.read_u8().await.is_err());
    // Version 2's hello.
    let mut newer = UnixStream::connect(harness.socket()).await.unwrap();
    newer.write_all(&[0, 0, 0, 4, 0x08, 2, 0x12, 0]).await.unwrap();
    let mut reply = vec![0; newer.read_u32().await.unwrap() as usize];
    newer.read_exact(&mut reply).await.unwrap();
    assert!(String::from_utf8_lossy(&reply).contains("too old"));
    assert_eq!(harness.egress.attachments().await.unwrap(), [""; 0]);
}

pub async fn idle_sandboxes_cost_little_and_leave_no_descriptor() {
    const COUNT: usize = 1000;
    let harness = Harness::new().await;
    let process = format!("/proc/{}", harness.process.id().unwrap());
    let descriptors = || fs::read_dir(format!("{process}/fd")).unwrap().count();
    let resident_kib = || {
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    let (descriptors_before, kib_before) = (descriptors(), resident_kib());
    for index in 0..COUNT {
        let tcp = || TcpListener::bind("127.0.0.1:0").unwrap();
        let sockets = Sockets {
            tcp: tcp(),
            dns_udp: UdpSocket::bind("127.0.0.1:0").unwrap(),
            dns_tcp: tcp(),
        };
        let attach = Attach {
            name: index.to_string(),
            sockets,
            access: allow(&["a.test"]),
            lookups: Vec::new(),
        };
        harness.egress.attach(attach).await.unwrap();
    }
    let grown_kib = resident_kib() - kib_before;
    assert!(grown_kib < 20 * COUNT, "{grown_kib} KiB");
    for index in 0..COUNT {
        harness.egress.detach(&index.to_string()).await.unwrap();
    }
    until(async || descriptors() <= descriptors_before).await;
}
