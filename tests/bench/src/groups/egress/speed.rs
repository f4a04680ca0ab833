//! Throughput and requests a second, beside HAProxy's.

use anyhow::Result;

use super::{
    client_slot::ClientSlot,
    gateway::Gateway,
    haproxy,
    load::{Load, Mode},
    origin::Origin,
};
use crate::{
    figure::{Figure, Measurement, Target},
    sampling::{Times, scaled},
    servers::Servers,
};

const DOWNLOADS: usize = 4;
const CALLERS: usize = 32;
const ANSWER_BYTES: usize = 1024;

pub async fn relay(_: &Servers) -> Result<Measurement> {
    let work = "A TCP relay. Baseline: HAProxy in `mode tcp`, with `splice-auto` and pipes as \
                large as ours.";
    compare(Mode::Relay, work, scaled(1024, 8), scaled(4000, 20)).await
}

pub async fn tls(_: &Servers) -> Result<Measurement> {
    let work = "TLS is terminated, each request's host checked, a credential set, and the request \
                sent on over verified TLS. Baseline: HAProxy in `mode http`, doing the same with \
                buffers as large as ours.";
    compare(Mode::Inspect, work, scaled(256, 4), scaled(2000, 20)).await
}

async fn compare(
    mode: Mode,
    work: &str,
    mib_each: usize,
    calls_each: usize,
) -> Result<Measurement> {
    let (origin, rounds) = (Origin::start()?, scaled(9, 1));
    let ((ours, sockets), gateway) = (ClientSlot::new().await?, Gateway::start(&origin).await?);
    gateway.attach("bench".into(), sockets).await?;
    let (baseline, sockets) = ClientSlot::new().await?;
    let _haproxy = haproxy::start(&origin, sockets.tcp, mode)?;

    let rate = async |name: &str, unit, amount: usize, load: Load| {
        let from = async |slot| load.time(slot, &origin, mode).await;
        let times =
            Times::interleave(rounds, async || from(&ours).await, async || from(&baseline).await);
        let [ours, baseline] =
            times.await?.percentile(50).map(|it| amount as f64 / it.as_secs_f64());
        anyhow::Ok(
            Figure::new(name, unit, ours).with_baseline(baseline).target(Target::RatioAtLeast(0.9)),
        )
    };
    let downloads = Load { connections: DOWNLOADS, requests_each: 1, body_bytes: mib_each << 20 };
    let calls = Load { connections: CALLERS, requests_each: calls_each, body_bytes: ANSWER_BYTES };
    Ok(Measurement {
        figures: vec![
            rate("throughput, p50", "MiB/s", DOWNLOADS * mib_each, downloads).await?,
            rate("requests, p50", "1/s", CALLERS * calls_each, calls).await?,
        ],
        method: format!(
            "{work} A native client enters a network slot over a veth. Throughput: {DOWNLOADS} \
             downloads of {mib_each} MiB at once. Requests: {CALLERS} open HTTP/1.1 connections, \
             each asking {calls_each} times for {ANSWER_BYTES} bytes. Client, proxy and server \
             share the machine, and bandwidth is not limited. {rounds} samples each."
        ),
    })
}
