//! Removing what a run made, and nothing else. All of it has the run's label.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use coppice_client::{
    Client,
    api::{Map, SandboxFilter, SnapshotFilter, SnapshotKind},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use super::{ARRIVAL_LABEL, RUN_LABEL, Run};

/// How long a sweep keeps retrying without a success.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(60);
const ROUND_TIMEOUT: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Leftovers {
    pub run: String,
    pub sandboxes: u64,
    pub snapshots: u64,
}

/// Counts what every run in this key's tenant has left, including runs that are still going.
pub async fn leftovers(client: &Client) -> Result<Vec<Leftovers>> {
    let mut runs = BTreeMap::<String, Leftovers>::new();
    let mut add = |labels: &Map, sandboxes, snapshots| {
        let Some(run) = labels.get(RUN_LABEL) else { return };
        let left = runs.entry(run.clone()).or_default();
        let (sandboxes, snapshots) = (left.sandboxes + sandboxes, left.snapshots + snapshots);
        *left = Leftovers { run: run.clone(), sandboxes, snapshots };
    };
    for sandbox in client.sandboxes(&SandboxFilter::default()).await? {
        add(&sandbox.labels, 1, 0);
    }
    for snapshot in client.snapshots(&SnapshotFilter::default()).await? {
        if snapshot.kind == SnapshotKind::User {
            add(&snapshot.labels, 0, 1);
        }
    }
    Ok(runs.into_values().collect())
}

/// Goes on until it finds nothing, and returns what it removed.
pub async fn sweep(client: &Client, run: &str) -> Result<Leftovers> {
    let mut removed = Leftovers { run: run.into(), ..Leftovers::default() };
    let mut deadline = Instant::now() + SWEEP_TIMEOUT;
    loop {
        let before = removed.clone();
        let round = timeout(ROUND_TIMEOUT, round(client, &mut removed)).await;
        if removed != before {
            deadline = Instant::now() + SWEEP_TIMEOUT;
        }
        match round.context("the cluster did not answer in 10 minutes")? {
            Ok(()) if removed == before => return Ok(removed),
            Ok(()) => {}
            Err(error) if error.retryable() && Instant::now() < deadline => {
                sleep(RETRY_INTERVAL).await
            }
            Err(error) => return Err(error.into()),
        }
    }
}

async fn round(client: &Client, removed: &mut Leftovers) -> coppice_client::Result<()> {
    let sandboxes = SandboxFilter::default().label(RUN_LABEL, &removed.run);
    removed.sandboxes += client.delete_sandboxes(&sandboxes).await?.len() as u64;
    let mut snapshots =
        client.snapshots(&SnapshotFilter::default().label(RUN_LABEL, &removed.run)).await?;
    // The other kinds go with their sandboxes.
    snapshots.retain(|snapshot| snapshot.kind == SnapshotKind::User);
    let deletes = stream::iter(snapshots).map(|snapshot| async move {
        match client.delete_snapshot(&snapshot.id).await {
            Err(error) if error.status() == Some(404) => Ok(()),
            result => result,
        }
    });
    let mut deletes = deletes.buffer_unordered(AT_ONCE);
    while deletes.try_next().await?.is_some() {
        removed.snapshots += 1;
    }
    Ok(())
}

impl Run {
    /// The sandboxes that should not exist, or why they could not be listed.
    pub(super) async fn leaked_sandboxes(&self) -> Result<Vec<String>, String> {
        let filter = &SandboxFilter::default().label(RUN_LABEL, &self.id);
        let listed = self.call_with_retry(|api| async move { api.sandboxes(filter).await }).await;
        let listed = listed.map_err(|failure| failure.message)?;
        let open = self.open.lock();
        let is_stray = |labels: &Map| {
            let arrival = labels.get(ARRIVAL_LABEL).and_then(|number| number.parse().ok());
            arrival.is_some_and(|arrival| !open.contains(&arrival))
        };
        Ok(listed.into_iter().filter(|it| is_stray(&it.labels)).map(|it| it.id).collect())
    }
}
