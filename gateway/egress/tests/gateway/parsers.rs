//! The fuzz targets, on good inputs with a few bytes changed.

use std::{sync::Arc, time::SystemTime};

use coppice_egress::fuzzing;
use coppice_proto::network::authority;
use hickory_proto::rr::RecordType;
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
