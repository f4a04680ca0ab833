//! Whether the worker and the pager keep memory for sandboxes that are gone.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use coppice_client::api::SandboxFilter;
use coppice_tests::{Dev, DevOptions};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::{
    figure::{Figure, Measurement, mib},
    groups::first_command::plain_sandbox,
    sampling::{samples, scaled},
    servers::{Servers, start_empty},
};

const AT_ONCE: usize = 4;

pub async fn after_churn(_: &Servers) -> Result<Measurement> {
    let dev = start_empty(DevOptions::default().seeded()).await?;
    let (count, idle_s) = (samples(200, 24), scaled(20, 1));
    let heaps = || -> Result<[f64; 2]> {
        Ok([dev.process()?.private_bytes()?, dev.pager_server()?.private_bytes()?].map(mib))
    };
    let delete_and_idle = async || {
        dev.delete_all(&SandboxFilter::default()).await?;
        sleep(Duration::from_secs(idle_s)).await;
        heaps()
    };
    leave_suspended(&dev, AT_ONCE).await?;
    let before = delete_and_idle().await?;
    leave_suspended(&dev, count).await?;
    let suspended = heaps()?;
    let deleted = delete_and_idle().await?;
    dev.close().await?;

    let mut figures = Vec::new();
    for (nth, process) in ["coppice dev", "pager"].into_iter().enumerate() {
        for (state, heaps) in [("suspended", suspended), ("deleted", deleted)] {
            let figure = Figure::new(format!("{process}, all {state}"), "MiB", heaps[nth]);
            figures.push(figure.with_baseline(before[nth]));
        }
    }
    Ok(Measurement {
        method: format!(
            "Anonymous memory once {count} sandboxes are created, suspended, resumed and suspended \
             again, {AT_ONCE} at a time with standby off, and {idle_s} s after they are deleted. \
             `coppice dev` holds the worker, the scheduler and the ingress. Baseline: the same \
             after the first {AT_ONCE}."
        ),
        figures,
    })
}

async fn leave_suspended(dev: &Arc<Dev>, count: usize) -> Result<()> {
    let one = |_| async {
        let guest = dev.create(&plain_sandbox()).await?;
        guest.suspend().await?;
        guest.resume().await?;
        guest.suspend().await.map(drop)
    };
    stream::iter(0..count).map(Ok).try_for_each_concurrent(AT_ONCE, one).await
}
