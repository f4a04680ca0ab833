//! A guest that stops reading, or never stops sending, cannot fill the host's memory.

use std::fs;

use futures::{StreamExt, stream};
use http::Request;
use http_body_util::BodyExt;
use tokio::io::AsyncWriteExt;

use crate::{
    guest::{Guest, H1, H2, echoes},
    harness::{Harness, SHARED, allow},
    servers::{ECHO, full},
};

const LIMIT_MIB: usize = 16;

async fn limited_harness() -> Harness {
    Harness::with(&[&format!("memory_mib={LIMIT_MIB}"), "bandwidth=0"]).await
}

async fn is_over_the_limit(harness: &Harness, guest: &Guest) -> bool {
    harness.log(guest).await.concat().contains(&format!("limit of {LIMIT_MIB} MiB"))
}

/// The most that the gateway has ever had resident.
fn peak_mib(harness: &Harness) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", harness.process.id().unwrap()));
    let status = status.unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
}

pub async fn answers_that_are_not_read_are_held_within_the_limit() {
    for (protocol, connections, requests) in [(H2, 80, 3), (H1, 300, 1)] {
        let harness = limited_harness().await;
        let guest = harness.guest(allow(&["a.test"])).await;
        let neighbour = harness.guest(allow(&["a.test"])).await;
        let mut bystander = neighbour.https("a.test", protocol).await;
        bystander.get("https://a.test/").await.is_served();
        let (before, mut unread) = (peak_mib(&harness), Vec::new());
        for _ in 0..connections {
            let mut client = guest.https("a.test", protocol).await;
            for _ in 0..requests {
                let request = Request::get("https://a.test/endless").body(full("")).unwrap();
                unread.extend(client.try_send(request).await);
            }
        }
        assert!(is_over_the_limit(&harness, &guest).await);
        let grown = peak_mib(&harness) - before;
        assert!(grown < 3 * LIMIT_MIB, "{protocol}: {grown} MiB");
        bystander.get("https://a.test/").await.is_served();
        guest.get("https://a.test/").await.is_served();
    }
}

/// A relay's bytes wait in the kernel, not in the gateway.
pub async fn full_sockets_count_and_a_small_connection_outlasts_them() {
    let harness = limited_harness().await;
    let guest = harness.guest(allow(&["public"])).await;
    let mut small = guest.connect(SHARED, ECHO).await;
    assert!(echoes(&mut small).await);
    let flood = async |_| {
        let mut tcp = guest.connect(SHARED, ECHO).await;
        while tcp.write_all(&[0; 64 << 10]).await.is_ok() {}
    };
    // Only a reset ends a flood.
    let mut floods = stream::iter(0..32).map(flood).buffer_unordered(32);
    floods.next().await;
    assert!(is_over_the_limit(&harness, &guest).await);
    assert!(echoes(&mut small).await);
}

pub async fn what_has_passed_through_a_connection_does_not_count() {
    let harness = Harness::with(&["memory_mib=1"]).await;
    let guest = harness.guest(allow(&["a.test"])).await;
    for protocol in [H1, H2] {
        let mut client = guest.https("a.test", protocol).await;
        for _ in 0..2000 {
            let request = Request::post("https://a.test/echo").body(full(vec![0; 1000])).unwrap();
            client.send(request).await.collect().await.unwrap();
        }
    }
}
