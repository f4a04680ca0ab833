//! The fuzz targets, on good inputs with a few bytes changed.

use std::{sync::Arc, time::SystemTime};

use coppice_egress::fuzzing;
use coppice_proto::network::authority;
use hickory_proto::{
    op::Message,
    rr::{
        Name, RData, Record, RecordType,
        rdata::{CNAME, SRV, TXT},
    },
};
use rustls::ClientConnection;

use crate::{
    guest::{query, trust},
    streams::random_bytes,
};

pub async fn damaged_input_breaks_no_parser() {
    let config = trust(&authority::new_root(SystemTime::now()).unwrap());
    let mut hello = Vec::new();
    let client = ClientConnection::new(Arc::new(config), "a.test".try_into().unwrap());
    client.unwrap().write_tls(&mut hello).unwrap();

    damage(fuzzing::dns, &query("www.a.test", RecordType::A));
    damage(fuzzing::dns_answer, &answer());
    damage(fuzzing::proxy_reply, b"HTTP/1.1 200 OK\r\nVia: a\r\n\r\nSSH-2.0");
    damage(fuzzing::proxy_reply, &[5, 2, 1, 0, 5, 0, 0, 3, 1, b'a', 0, 80, b'S']);
    damage(fuzzing::opening, &hello);
    damage(fuzzing::opening, b"OPTIONS * HTTP/1.1\r\n");
    damage(fuzzing::request, b"https://a.test:443/x?y\nA.test.");
    damage(fuzzing::request, b"https://a.test#x");
    damage(
        fuzzing::policy,
        "*.bücher.test:22\na.bücher.test:22\n/v1\n${secret.K}\n/v1/./.a/%2e".as_bytes(),
    );
    damage(fuzzing::policy, b"[::ffff:10.0.0.0/104]:22\n10.0.0.1:22");
}

/// Its alias is one letter away from the target's internal zone.
fn answer() -> Vec<u8> {
    let name = Name::from_ascii("a.carp.test.").unwrap();
    let mut reply = Message::from_vec(&query("a.test", RecordType::SRV)).unwrap().into_response();
    for data in [
        RData::CNAME(CNAME(name.clone())),
        RData::SRV(SRV::new(1, 2, 3, name.clone())),
        RData::TXT(TXT::try_new([b"v=1".as_slice()].into_iter()).unwrap()),
    ] {
        reply.add_answer(Record::from_rdata(name.clone(), 60, data));
    }
    reply.to_vec().unwrap()
}

fn damage(target: fn(&[u8]) -> bool, good: &[u8]) {
    assert!(target(good));
    for changes in random_bytes(4 * 2000).chunks(4) {
        let mut input = good.to_vec();
        let at = |byte: u8| usize::from(byte) % good.len();
        input[at(changes[0])] = changes[1];
        target(&input);
        input.swap(at(changes[2]), at(changes[3]));
        target(&input);
        target(&input[..at(changes[3])]);
    }
}
