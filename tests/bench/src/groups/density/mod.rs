//! How many sandboxes of the `density` scenario fit on a small host.
//!
//! Sandboxes arrive in rounds of four bursts at once, until a round fails. The count is that of the
//! last round after which every sandbox still ran in the VM that it was created with.

mod sandbox;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use coppice_client::api::{SandboxFilter, SandboxState};
use coppice_tests::{Dev, DevOptions, MemoryCgroup, Settings, within};
use coppice_worker::Overcommit;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tokio::time::timeout;

use self::sandbox::{Sandbox, WrongResult};
use super::memory::settle;
use crate::{
    earlier,
    figure::{Figure, MIB, Measurement, Target},
    sampling::scaled,
    servers::{Servers, start_empty},
};

const HOST_MIB: u64 = 4096;
const BURSTS_AT_ONCE: usize = 4;
/// The lab's processor runs out long before its memory. With a little over 50 guests, their timer
/// ticks take all of it, and it never recovers.
const MOST_IN_LAB: usize = 40;

pub async fn against_last_release(_: &Servers) -> Result<Measurement> {
    let mut host = SmallHost::start("this build", DevOptions::default().seeded()).await?;
    let our_end = host.fill().await.with_context(|| host.dev.log_tail())?;
    let ours = host.sandboxes.len() as f64;
    let size_mib = host.sandboxes.first().with_context(|| our_end.clone())?.memory_mib;
    let killed = host.verify().await.with_context(|| host.dev.log_tail())?;
    host.dev.close().await?;
    drop(host);

    let name = if earlier::is_baseline() { "the baseline" } else { "the last release" };
    let mut host = SmallHost::start(name, earlier::dev_options()?).await?;
    let their_end = host.fill().await?;
    let theirs = host.sandboxes.len() as f64;
    // Its failure may have taken its pager, so it is neither checked nor stopped in order.
    drop(host);

    let overcommit = ours * f64::from(size_mib) / HOST_MIB as f64;
    Ok(Measurement {
        method: format!(
            "Sandboxes of the `density` scenario in a cgroup of {HOST_MIB} MiB that holds all of \
             `coppice dev`, with no limit on overcommit, in rounds of {BURSTS_AT_ONCE} bursts that \
             are 10 s apart. Each burst checks its data, and none that counts was suspended or \
             swapped before the round that failed. Those of ours that outlived that round then \
             checked what they had kept. Ours stopped because {our_end}. Baseline: {name}, which \
             stopped because {their_end}. The overcommit's baseline is a worker's default."
        ),
        figures: vec![
            Figure::new("sandboxes that fit", "", ours)
                .with_baseline(theirs)
                .target(Target::RatioAtLeast(10.0)),
            Figure::new("memory overcommit reached", "", overcommit)
                .with_baseline(Overcommit::default_memory(true)),
            Figure::new("killed by the round too many", "", killed as f64),
        ],
    })
}

struct SmallHost {
    name: &'static str,
    /// Those that count.
    sandboxes: Vec<Sandbox>,
    // These two drop in this order.
    dev: Arc<Dev>,
    cgroup: MemoryCgroup,
}

impl SmallHost {
    async fn start(name: &'static str, options: DevOptions) -> Result<Self> {
        let cgroup = MemoryCgroup::new(HOST_MIB)?;
        let unlimited = ["--cpu-overcommit", "--memory-overcommit", "--disk-overcommit"];
        let options = unlimited.iter().fold(options, |options, flag| options.flag(flag, 1000));
        let dev = start_empty(options.wrapper(cgroup.confine())).await?;
        // The first create prepares the template, which must not count against a round's time.
        let first = Sandbox::create(&dev, &cgroup).await?;
        dev.api().delete_sandbox(&first.guest).await?;
        Ok(Self { name, sandboxes: Vec::new(), dev, cgroup })
    }

    /// Adds sandboxes until a round fails, and says why it did. A wrong result is an error.
    async fn fill(&mut self) -> Result<String> {
        let (began, mut longest_round) = (Instant::now(), None::<Duration>);
        let most = if Settings::get().in_lab { MOST_IN_LAB } else { usize::MAX };
        while self.sandboxes.len() < scaled(most, BURSTS_AT_ONCE) {
            // A host that has run out of memory may hang where it should fail.
            let limit = longest_round.map_or(Duration::MAX, |it| it * 2 + Duration::from_mins(1));
            let (round_began, round) = (Instant::now(), timeout(limit, self.round()));
            let round = async { round.await.ok().context("a round of bursts hung")? };
            match within(180, "a round of bursts", round).await.flatten() {
                Ok(added) => self.sandboxes.extend(added),
                Err(error) if error.is::<WrongResult>() => return Err(error),
                Err(error) => {
                    println!("  {}: no more fit: {error:#}", self.name);
                    return Ok(error.root_cause().to_string());
                }
            }
            longest_round = longest_round.max(Some(round_began.elapsed()));
            settle().await;
            println!(
                "  {}: {} fit, with {} MiB of anonymous memory, after {} s",
                self.name,
                self.sandboxes.len(),
                self.anonymous_mib(),
                began.elapsed().as_secs()
            );
        }
        Ok("the count reached this run's limit, so more may fit".into())
    }

    /// Runs one round of bursts, and returns the sandboxes that it added.
    async fn round(&self) -> Result<Vec<Sandbox>> {
        let count = newcomers(self.sandboxes.len(), self.anonymous_mib());
        let mut added = Vec::new();
        for _ in 0..count {
            added.push(Sandbox::create(&self.dev, &self.cgroup).await?);
        }
        let busy = added.iter().chain(self.sandboxes.iter().rev()).take(BURSTS_AT_ONCE);
        try_join_all(busy.map(Sandbox::burst)).await?;
        Sandbox::ensure_undisturbed(&self.dev, self.sandboxes.iter().chain(&added)).await?;
        Ok(added)
    }

    fn anonymous_mib(&self) -> u64 {
        let processes = self.cgroup.processes().into_iter();
        processes.filter_map(|it| it.private_bytes().ok()).sum::<u64>() / MIB
    }

    /// Checks the data of each sandbox that counts, and returns how many the last round killed.
    async fn verify(&self) -> Result<usize> {
        let (api, mut alive) = (self.dev.api(), Vec::new());
        for record in api.sandboxes(&SandboxFilter::default()).await? {
            match self.sandboxes.iter().find(|it| it.guest.id() == record.id) {
                Some(sandbox) if record.state != SandboxState::Failed => alive.push(sandbox),
                // This makes room for any that the last round evicted.
                _ => api.delete_sandbox(&record.id).await?,
            }
        }
        let (again, others) = alive.split_at(BURSTS_AT_ONCE.min(alive.len()));
        let each = stream::iter(others).map(Ok);
        each.try_for_each_concurrent(BURSTS_AT_ONCE, |it| it.verify_and_delete()).await?;
        // These first use the memory that they returned a second time.
        for sandbox in again {
            sandbox.wake().await?;
            sandbox.burst().await?;
            sandbox.verify_and_delete().await?;
        }
        Ok(self.sandboxes.len() - alive.len())
    }
}

/// How many of a round's bursts are in new sandboxes. If four more of the mean size cannot fit, it
/// is one, so that a small count is not rounded down to a multiple of four.
fn newcomers(sandboxes: usize, used_mib: u64) -> usize {
    let each_mib = used_mib.checked_div(sandboxes as u64).unwrap_or(0);
    if used_mib + each_mib * BURSTS_AT_ONCE as u64 > HOST_MIB { 1 } else { BURSTS_AT_ONCE }
}
