//! Lookups, and where connections really go.

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RecordType,
};

use crate::{
    guest::query,
    harness::{HOST, Harness, SHARED, allow, allow_but},
    servers::ECHO,
};

pub async fn no_query_leaves_for_a_refused_name() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow_but(&["*.test"], &["*.blocked.test"])).await;
    for name in ["data.blocked.test", "elsewhere.example"] {
        for kind in [RecordType::A, RecordType::TXT] {
            assert_eq!(guest.ask(name, kind).await.metadata.response_code, ResponseCode::NXDomain);
        }
        guest.get_at(SHARED, &format!("https://{name}/")).await.is(403, name);
        guest.get_at(SHARED, &format!("http://{name}/")).await.is(403, name);
    }
    assert_eq!(harness.resolver.asked(), [""; 0]);
    harness.servers.assert_untouched();

    harness.update(&guest, allow(&["*.test"])).await;
    guest.get("https://data.blocked.test/").await.is_served();
    assert_eq!(harness.resolver.asked(), ["data.blocked.test."]);
}

pub async fn an_allowed_name_has_one_synthetic_address_and_no_other_record() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["Bücher.test."])).await;
    let address = guest.look_up("xn--bcher-kva.test").await.unwrap();
    assert_eq!(guest.look_up("XN--BCHER-KVA.Test.").await, Some(address));
    for kind in [RecordType::AAAA, RecordType::TXT, RecordType::HTTPS] {
        let reply = guest.ask("xn--bcher-kva.test", kind).await;
        assert_eq!((reply.metadata.response_code, reply.answers.len()), (ResponseCode::NoError, 0));
    }

    let reply = guest.ask_over_tcp("xn--bcher-kva.test", RecordType::A).await;
    assert_eq!(reply.answers[0].data.ip_addr(), Some(address));

    assert_eq!(harness.resolver.asked(), [""; 0]);
    guest.get("https://xn--bcher-kva.test/").await.is_served();
}

pub async fn malformed_queries_do_not_stop_the_resolver() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    let (socket, good) = (guest.udp().await, query("a.test", RecordType::A));
    for bad in [&[][..], &[0xff; 2000], &good[..good.len() - 3]] {
        socket.send(bad).await.unwrap();
    }
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply).await.unwrap();
    assert_eq!(
        Message::from_vec(&reply[..length]).unwrap().metadata.response_code,
        ResponseCode::FormErr
    );
    assert!(guest.look_up("a.test").await.is_some());
}

pub async fn a_forged_address_still_leads_to_the_real_one() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["a.test"])).await;
    for url in ["http://a.test/", "https://a.test/"] {
        guest.get_at("203.0.113.66", url).await.is_served();
        assert_eq!(harness.servers.connections(), [SHARED]);
    }
}

pub async fn addresses_stay_valid_under_another_gateway() {
    let mut harness = Harness::new().await;
    let access = allow(&["exact.test:5432", "*.web.test", "*.db.test:5432"]);
    let guest = harness.guest(access.clone()).await;
    let mut addresses = Vec::new();
    for name in ["exact.test", "a.web.test", "carried.db.test"] {
        addresses.push(guest.look_up(name).await.unwrap().to_string());
    }
    let lookups = harness.egress.lookups(&guest.name).await.unwrap();

    harness.restart().await;
    guest.attach(&harness.egress, access.clone(), Vec::new()).await;
    assert!(guest.reaches(&addresses[0], ECHO).await);
    guest.get_at(&addresses[1], "https://a.web.test/").await.is_served();
    assert!(!guest.reaches(&addresses[2], ECHO).await);

    harness.restart().await;
    guest.attach(&harness.egress, access, lookups).await;
    assert!(guest.reaches(&addresses[2], ECHO).await);
}

pub async fn reserved_addresses_are_refused_until_the_operator_opens_them() {
    let cases = [
        ("10.9.0.5", "10.9.0.0/24", "private"),
        ("::ffff:10.9.0.5", "10.9.0.0/24", "private"),
        ("127.0.0.1", "127.0.0.0/8", "loopback"),
        (HOST, "203.0.113.1/32", "platform's own"),
    ];
    for (address, range, why) in cases {
        let access = allow(&["inner.test", "public", range]);
        let harness = Harness::new().await;
        harness.resolver.set("inner.test", &[address]);
        let guest = harness.guest(access.clone()).await;
        let literal = address.trim_start_matches("::ffff:");
        guest.get("https://inner.test/").await.is(403, why);
        guest.get(&format!("http://{literal}/")).await.is(403, why);
        assert!(!guest.reaches("inner.test", ECHO).await);
        harness.servers.assert_untouched();

        let harness = Harness::with(&[&format!("open={range}")]).await;
        harness.resolver.set("inner.test", &[address]);
        let guest = harness.guest(access).await;
        guest.get("https://inner.test/").await.is_served();
        guest.get(&format!("http://{literal}/")).await.is_served();
        assert!(guest.reaches("inner.test", ECHO).await);
    }
}

pub async fn an_opened_range_still_needs_a_rule() {
    let harness = Harness::with(&["open=10.9.0.0/24"]).await;
    let guest = harness.guest(allow(&["a.test"])).await;
    assert!(!guest.reaches("10.9.0.5", ECHO).await);
    harness.servers.assert_untouched();
    harness.update(&guest, allow(&["10.9.0.5:5432"])).await;
    assert!(guest.reaches("10.9.0.5", ECHO).await);
}

pub async fn the_fleets_addresses_are_refused() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow(&["public"])).await;
    harness.egress.set_fleet(&["203.0.113.8/29".parse().unwrap()]).await.unwrap();
    assert_eq!(guest.look_up("a.test").await, None);
    guest.get_at(SHARED, "http://a.test/").await.is(403, "platform's own");
    harness.servers.assert_untouched();
    harness.egress.set_fleet(&[]).await.unwrap();
    guest.get("http://a.test/").await.is_served();
}

pub async fn every_address_is_checked_at_every_dial() {
    let harness = Harness::new().await;
    let guest = harness.guest(allow_but(&["a.test"], &["203.0.113.64/26"])).await;
    guest.get("https://a.test/").await.is_served();
    assert_eq!(harness.servers.connections(), [SHARED]);

    harness.resolver.set("a.test", &["10.9.0.5"]);
    guest.get("https://a.test/").await.is(403, "private");
    harness.resolver.set("a.test", &["203.0.113.66"]);
    guest.get("https://a.test/").await.is(403, "`203.0.113.64/26` in `deny`");
    harness.resolver.set("a.test", &[]);
    guest.get("https://a.test/").await.is(502, "no address");
    harness.servers.assert_untouched();

    harness.resolver.set("a.test", &["10.9.0.5", "203.0.113.66", "203.0.113.11"]);
    guest.get("https://a.test/").await.is_served();
    assert_eq!(harness.servers.connections(), ["203.0.113.11"]);
}
