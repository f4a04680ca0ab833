//! What usage, events and a webhook cost the rate of creates.

use std::{
    net::{Ipv4Addr, TcpListener},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use coppice_client::api::CreateWebhook;
use coppice_tests::{
    Receiver, Settings,
    fleet::{Fleet, FleetSpec},
    until,
};

use super::{
    creates::{CALLERS, ROOM, create_for},
    start_workers,
};
use crate::{
    earlier,
    figure::{Figure, Measurement, Target},
    sampling::scaled,
    servers::Servers,
};

/// `sandbox.starting` and `sandbox.running`.
const EVENTS_PER_CREATE: u64 = 2;

struct Run {
    creates_per_s: f64,
    /// From the last create until the receiver had every event.
    catch_up: Duration,
}

pub async fn creates_with_one(_: &Servers) -> Result<Measurement> {
    let (workers, time) = scaled((1000, Duration::from_secs(10)), (50, Duration::from_secs(1)));
    let ours = FleetSpec { namespaced: false, workers: 0, gateways: 1, ..FleetSpec::default() };
    let (baseline, name) = if earlier::is_baseline() {
        let binary =
            Settings::get().released_binary.clone().context("there is no earlier build")?;
        (FleetSpec { binary, ..ours.clone() }, "the earlier build")
    } else {
        (ours.clone(), "this build, which records usage and events too,")
    };
    let ours = FleetSpec { scheduler_settings: "open_range = [\"127.0.0.1\"]\n".into(), ..ours };

    let run = async |spec: &FleetSpec, has_webhook| measure(spec, has_webhook, workers, time).await;
    let before = run(&baseline, false).await?;
    let with = [run(&ours, true).await?, run(&ours, true).await?];
    let without = [before, run(&baseline, false).await?];
    let rate = |[a, b]: &[Run; 2]| a.creates_per_s.midpoint(b.creates_per_s);
    let catch_up = with[0].catch_up.max(with[1].catch_up);
    Ok(Measurement {
        method: format!(
            "{CALLERS} callers create sandboxes for {time:?} through one gateway, with 3 \
             schedulers and {workers} simulated workers. One webhook is sent both events of each \
             create, over plain HTTP, and its receiver shares the machine. Baseline: {name} with \
             no webhook. Each side is the mean of two new fleets, and the baseline runs first and last."
        ),
        figures: vec![
            Figure::new("creates", "/s", rate(&with))
                .with_baseline(rate(&without))
                .target(Target::RatioAtLeast(0.9)),
            Figure::new("from the last create to the last delivery", "s", catch_up.as_secs_f64()),
        ],
    })
}

async fn measure(
    spec: &FleetSpec,
    has_webhook: bool,
    workers: usize,
    time: Duration,
) -> Result<Run> {
    let fleet = Fleet::start(spec.clone()).await?;
    let _simulated = start_workers(&fleet, workers, ROOM).await?;
    let receiver = Receiver::start(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)?;
    if has_webhook {
        fleet.api().create_webhook(&CreateWebhook::new(&receiver.url)).await?;
    }
    let warm_up = create_for(&fleet, time / 10).await?;
    let start = Instant::now();
    let creates = create_for(&fleet, time).await?;
    let (creates_per_s, end) = (creates as f64 / start.elapsed().as_secs_f64(), Instant::now());
    let events = if has_webhook { (warm_up + creates) * EVENTS_PER_CREATE } else { 0 };
    until("every delivery", async || Ok(receiver.accepted() as u64 >= events)).await?;
    Ok(Run { creates_per_s, catch_up: end.elapsed() })
}
