//! The command that shows a sandbox to be up, and the sandbox that runs it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use coppice_client::{
    Client, EventKind,
    api::{CreateSandbox, RunCommand},
};
use coppice_tests::{Dev, Guest};
use futures::TryStreamExt;

pub const ECHO: &[&str] = &["echo", "hello"];

/// The default but for its disk, which the baseline has to copy.
pub fn plain_sandbox() -> CreateSandbox {
    CreateSandbox::default().disk_mib(1024)
}

/// The time from `start` to the greeting's first output. It returns when the greeting has ended.
pub async fn time_first_output(dev: &Dev, sandbox: &str, start: Instant) -> Result<Duration> {
    time_first_output_via(&dev.api(), sandbox, start).await
}

pub async fn time_first_output_via(
    api: &Client,
    sandbox: &str,
    start: Instant,
) -> Result<Duration> {
    let request = RunCommand::argv(ECHO.iter().copied());
    let mut events = api.stream(sandbox, &request).await?;
    let first = events.try_next().await?.map(|event| event.kind);
    let time = start.elapsed();
    ensure!(matches!(first, Some(EventKind::Stdout(_))), "{ECHO:?} began with {first:?}");
    events.finish().await?;
    Ok(time)
}

/// The time from a create request to the greeting's first output. It deletes the sandbox.
pub async fn time_create(dev: &Arc<Dev>) -> Result<Duration> {
    let start = Instant::now();
    let sandbox = dev.api().create_sandbox(&plain_sandbox()).await?;
    let time = time_first_output(dev, &sandbox.id, start).await?;
    discard(dev, &dev.guest(&sandbox.id)).await?;
    Ok(time)
}

/// Returns when the host has let go of it, so that the next sample has the machine to itself.
pub async fn discard(dev: &Dev, guest: &Guest) -> Result<()> {
    dev.api().delete_sandbox(guest).await?;
    guest.wait_released().await
}
