//! Real DNS answers under `public`, and what becomes of the addresses that a guest then holds.

use std::net::IpAddr;

use coppice_proto::network::Credential;
use futures::future::join_all;
use hickory_proto::{
    op::ResponseCode,
    rr::{
        Name, RData, RecordType,
        rdata::{CNAME, PTR, SRV, TXT},
    },
};

use crate::{
    guest::{Guest, echoes},
    harness::{HOST, Harness, SHARED, allow, allow_but},
    servers::ECHO,
};

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

fn text(text: &str) -> RData {
    RData::TXT(TXT::try_new([text.as_bytes()].into_iter()).unwrap())
}

async fn answers(guest: &Guest, name: &str, kind: RecordType) -> (ResponseCode, Vec<RData>) {
    let reply = guest.ask(name, kind).await;
    (reply.metadata.response_code, reply.answers.into_iter().map(|record| record.data).collect())
}

async fn is_synthetic(guest: &Guest, name: &str) -> bool {
    matches!(guest.look_up(name).await, Some(IpAddr::V4(address)) if address.octets()[0] >= 240)
}

pub async fn answers_are_real_and_a_missing_name_says_so() {
    let harness = Harness::new().await;
    let service = RData::SRV(SRV::new(1, 2, 27017, name("db.test.")));
    harness.resolver.set_records("_db._tcp.a.test", vec![service.clone()]);
    harness.resolver.set_records("text.test", vec![text("v=1")]);
    harness.resolver.set_records("long.test", vec![text(&"x".repeat(250)); 4]);
    harness.resolver.fail("missing.test", ResponseCode::NXDomain);
    harness.resolver.fail("broken.test", ResponseCode::ServFail);
    let guest = harness.guest(allow(&["public"])).await;

    let address = RData::from(SHARED.parse::<IpAddr>().unwrap());
    for (name, kind, code, records) in [
        ("a.test", RecordType::A, ResponseCode::NoError, vec![address]),
        ("a.test", RecordType::AAAA, ResponseCode::NoError, vec![]),
        ("a.test", RecordType::HTTPS, ResponseCode::NoError, vec![]),
        ("_db._tcp.a.test", RecordType::SRV, ResponseCode::NoError, vec![service]),
        ("text.test", RecordType::TXT, ResponseCode::NoError, vec![text("v=1")]),
        ("text.test", RecordType::A, ResponseCode::NoError, vec![]),
        ("missing.test", RecordType::A, ResponseCode::NXDomain, vec![]),
        ("missing.test", RecordType::AAAA, ResponseCode::NXDomain, vec![]),
        ("missing.test", RecordType::TXT, ResponseCode::NXDomain, vec![]),
        ("broken.test", RecordType::A, ResponseCode::ServFail, vec![]),
    ] {
        assert_eq!(answers(&guest, name, kind).await, (code, records), "{name} {kind}");
    }
    assert!(guest.ask("long.test", RecordType::TXT).await.metadata.truncation);
    assert_eq!(guest.ask_over_tcp("long.test", RecordType::TXT).await.answers.len(), 4);

    assert!(guest.reaches("a.test", ECHO).await);
    let log = harness.log(&guest).await;
    for line in ["allowed tcp a.test:5432 public", "failed dns missing.test:0 the name does not"] {
        assert!(log.iter().any(|it| it.starts_with(line)), "{log:?}");
    }
}

pub async fn a_denied_name_is_never_looked_up() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow_but(&["public"], &["*.blocked.test"])).await;
    for kind in [RecordType::A, RecordType::AAAA, RecordType::TXT, RecordType::SRV] {
        assert_eq!(answers(&guest, "data.blocked.test", kind).await.0, ResponseCode::NXDomain);
    }
    // Without `public`, and with all of it denied, neither is any other name.
    for access in [allow(&["*.test", "0.0.0.0/0"]), allow_but(&["public:443"], &["public:443"])] {
        harness.update(&guest, access).await;
        assert!(is_synthetic(&guest, "a.test").await);
        assert!(answers(&guest, "a.test", RecordType::TXT).await.1.is_empty());
    }
    assert_eq!(harness.resolver.asked(), [""; 0]);
}

pub async fn answers_leave_out_refused_addresses() {
    let harness = Harness::new().await;
    let refused = ["10.9.0.5", "127.0.0.1", HOST, "203.0.113.66"];
    harness.resolver.set("mixed.test", &[&refused[..], &[SHARED]].concat());
    harness.resolver.set("inner.test", &["10.9.0.5"]);
    harness.resolver.set("mapped.test", &["::ffff:10.9.0.5"]);
    let guest = harness.guest(allow_but(&["public"], &["203.0.113.64/26"])).await;
    let address = RData::from(SHARED.parse::<IpAddr>().unwrap());
    assert_eq!(answers(&guest, "mixed.test", RecordType::A).await.1, [address]);
    for name in ["inner.test", "mapped.test"] {
        assert_eq!(guest.look_up(name).await, None);
        let line = format!("refused dns {name}:0 its address is private");
        assert!(harness.log(&guest).await.concat().contains(&line));
    }
}

pub async fn internal_zones_and_private_reverse_names_never_answer() {
    let harness = Harness::with(&["internal=corp.test"]).await;
    let (resolver, private) = (&harness.resolver, "5.0.9.10.in-addr.arpa");
    let alias = |target: &str| vec![RData::CNAME(CNAME(name(&format!("{target}."))))];
    let pointer = RData::PTR(PTR(name("host.test.")));
    resolver.set_records("alias.test", alias("db.CORP.test"));
    resolver.set_records("reverse.test", alias(private));
    resolver.set_records("10.113.0.203.in-addr.arpa", vec![pointer.clone()]);
    let guest = harness.guest(allow(&["public", "ruled.corp.test"])).await;

    for name in ["corp.test", "db.corp.test", "ruled.corp.test", private] {
        for kind in [RecordType::A, RecordType::TXT, RecordType::PTR] {
            assert_eq!(answers(&guest, name, kind).await, (ResponseCode::NXDomain, vec![]));
        }
    }
    assert!(harness.egress.addresses("db.corp.test").await.is_err());
    assert_eq!(resolver.asked(), [""; 0]);
    for (name, kind) in [
        ("alias.test", RecordType::A),
        ("alias.test", RecordType::TXT),
        ("reverse.test", RecordType::PTR),
    ] {
        assert_eq!(answers(&guest, name, kind).await, (ResponseCode::NXDomain, vec![]));
    }
    assert_eq!(answers(&guest, "10.113.0.203.in-addr.arpa", RecordType::PTR).await.1, [pointer]);
    assert!(guest.look_up("notcorp.test").await.is_some());

    harness.update(&guest, allow(&["*.test"])).await;
    for url in ["https://db.corp.test/", "https://alias.test/"] {
        guest.get_at(SHARED, url).await.is(403, "internal");
    }
    harness.servers.assert_untouched();
}

fn credential(host: &str) -> Credential {
    let [host, header, value] = [host, "x-key", "secret"].map(String::from);
    Credential { host, header, value, ..Credential::default() }
}

pub async fn a_name_with_its_own_rule_or_only_ipv6_keeps_a_synthetic_address() {
    let harness = Harness::new().await;
    harness.resolver.set("six.test", &["2001:db8::1"]);
    harness.resolver.set_records("ruled.test", vec![text("v=1")]);
    let mut access = allow_but(&["public", "ruled.test"], &["partly.test:5432"]);
    access.network.credentials.push(credential("api.test"));
    let guest = harness.guest(access).await;
    for name in ["ruled.test", "partly.test", "api.test", "six.test"] {
        assert!(is_synthetic(&guest, name).await, "{name}");
    }
    assert_eq!(answers(&guest, "ruled.test", RecordType::TXT).await.1, [text("v=1")]);
    assert!(!guest.reaches("partly.test", ECHO).await);
}

pub async fn a_change_applies_to_connections_that_were_made_to_real_addresses() {
    let harness = Harness::new().await;
    harness.resolver.set("kept.test", &["203.0.113.11"]);
    harness.resolver.set("other.test", &["203.0.113.12"]);
    let guest = harness.guest(allow(&["public"])).await;
    // The denied name is not the last that led to its address.
    for name in ["denied.test", "neighbour.test"] {
        assert_eq!(guest.look_up(name).await.unwrap().to_string(), SHARED);
    }
    let mut relays = Vec::new();
    for host in [SHARED, "kept.test", "other.test"] {
        relays.push(guest.connect(host, ECHO).await);
    }
    assert_eq!(join_all(relays.iter_mut().map(echoes)).await, [true, true, true]);

    harness.update(&guest, allow_but(&["public"], &["denied.test"])).await;
    assert_eq!(join_all(relays.iter_mut().map(echoes)).await, [false, true, true]);
    let mut neighbour = guest.connect("neighbour.test", ECHO).await;
    assert!(echoes(&mut neighbour).await);
    harness.update(&guest, allow_but(&["public"], &["denied.test"])).await;
    assert!(echoes(&mut neighbour).await);
    harness.update(&guest, allow(&["kept.test:5432"])).await;
    assert_eq!(join_all(relays[1..].iter_mut().map(echoes)).await, [true, false]);
}

pub async fn a_held_address_follows_a_new_policy_under_another_gateway() {
    let mut harness = Harness::new().await;
    harness.resolver.set("db.test", &["203.0.113.11"]);
    let guest = harness.guest(allow(&["public"])).await;
    for name in ["db.test", "api.test", "neighbour.test"] {
        guest.look_up(name).await.unwrap();
    }
    let lookups = harness.egress.lookups(&guest.name).await.unwrap();
    harness.restart().await;
    let mut access = allow_but(&["public"], &["db.test"]);
    access.network.credentials.push(credential("api.test"));
    guest.attach(&harness.egress, access, lookups).await;

    assert!(!guest.reaches("203.0.113.11", ECHO).await);
    harness.servers.assert_untouched();
    guest.get_at(SHARED, "https://api.test/").await.is_served();
    assert_eq!(harness.servers.only_request().headers["x-key"], "secret");
    assert!(guest.reaches(SHARED, ECHO).await);

    // The held address leads to where the name is now, and allows nothing by itself.
    harness.resolver.set("db.test", &["203.0.113.12"]);
    harness.update(&guest, allow(&["db.test:5432"])).await;
    harness.servers.connections();
    assert!(guest.reaches("203.0.113.11", ECHO).await);
    assert!(!guest.reaches(SHARED, ECHO).await);
    assert_eq!(harness.servers.connections(), ["203.0.113.12"]);
}
