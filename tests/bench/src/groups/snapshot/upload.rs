//! What a snapshot uploads, against what the guest wrote.

use std::sync::Arc;

use anyhow::{Result, bail};
use coppice_client::{Client, EventKind, Events, api::RunCommand};
use coppice_storage::PAGE_SIZE;
use coppice_tests::{Dev, Guest, within};
use futures::TryStreamExt;

use super::uploaded_by;
use crate::{
    figure::{Figure, Measurement, Target, mib},
    groups::first_command::plain_sandbox,
    sampling::scaled,
    servers::Servers,
};

pub async fn tenth_snapshot(servers: &Servers) -> Result<Measurement> {
    let (dev, s3) = (servers.dev_on_s3().await?, servers.s3().await?);
    let (snapshots, pages) = scaled((10, 2048), (2, 128));
    let mut busy = PageDirtier::start(dev, pages).await?;
    let idle = PageDirtier::start(dev, pages).await?;
    let (mut uploaded, mut control) = (0, 0);
    for _ in 0..snapshots {
        busy.write(pages).await?;
        uploaded = uploaded_by(s3, busy.guest.snapshot()).await?;
        control = uploaded_by(s3, idle.guest.snapshot()).await?;
    }
    let above = Figure::new("uploaded above the control", "MiB", mib(uploaded) - mib(control));
    Ok(Measurement {
        method: format!(
            "Bytes that reach the S3 server at snapshot {snapshots} of a VM, less those of an idle \
             twin. Before each, it overwrites {pages} scattered pages of memory and as many of its \
             disk with random bytes. Baseline: what it wrote."
        ),
        figures: vec![
            above.with_baseline(mib(2 * pages * PAGE_SIZE)).target(Target::RatioAtMost(1.1)),
            Figure::new("uploaded by the control", "MiB", mib(control)),
        ],
    })
}

/// A sandbox that runs `page_dirtier.py`.
struct PageDirtier {
    api: Client,
    guest: Guest,
    events: Events,
}

impl PageDirtier {
    /// One page in this many is written in each round.
    const SPARSITY: u64 = 16;

    async fn start(dev: &Arc<Dev>, most_pages: u64) -> Result<Self> {
        let (api, guest) = (dev.api(), dev.create(&plain_sandbox()).await?);
        let [area, most] = [most_pages * Self::SPARSITY, most_pages].map(|it| it.to_string());
        let request =
            RunCommand::argv(["python3", "-c", include_str!("page_dirtier.py"), &area, &most]);
        let events = api.stream(&guest, &request.stdin_open(true)).await?;
        let mut dirtier = Self { api, guest, events };
        dirtier.ready().await?;
        Ok(dirtier)
    }

    async fn write(&mut self, pages: u64) -> Result<()> {
        self.api.write_stdin(&self.guest, &self.events.command().id, format!("{pages}\n")).await?;
        self.ready().await
    }

    async fn ready(&mut self) -> Result<()> {
        loop {
            let event = within(300, "the page dirtier", self.events.try_next()).await??;
            match event.map(|event| event.kind) {
                Some(EventKind::Stdout(text)) if text.ends_with(b"\n") => return Ok(()),
                Some(EventKind::Stdout(_)) => {}
                other => bail!("the page dirtier failed with {other:?}"),
            }
        }
    }
}
