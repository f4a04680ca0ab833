//! How long a month of a million sandboxes takes to sum, and how much memory.

use std::fs;

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Paging,
    api::{Timestamp, UsageGrouping, UsageQuery},
};
use coppice_mesh::Role;
use coppice_proto::cluster::Size;
use coppice_scheduler::usage::bench::{PastSandbox, UsageJournal};
use coppice_storage::{ClusterKey, Store, StoreConfig};
use coppice_tests::{fleet::Fleet, host::status_field};

use super::start_without_workers;
use crate::{
    figure::{Figure, Measurement, Target, mib},
    sampling::{Times, scaled, timed},
    servers::Servers,
};

const DAY_MS: u64 = 86_400_000;
const DAYS: u64 = 30;
const CUSTOMERS: u64 = 1000;

pub async fn month_by_label(_: &Servers) -> Result<Measurement> {
    let (count, rounds) = (scaled(1_000_000, 20_000), scaled(9, 1));
    let fleet = start_without_workers().await?;
    let from_ms = Timestamp::now().unix_ms() - (DAYS + 1) * DAY_MS;
    let ran_ms = |number: u64| 1000 + number * 7919 % 600_000;
    let sandboxes = (0..count).map(|number| {
        let labels = [("customer", number * 31 % CUSTOMERS), ("job", number), ("team", number % 7)];
        PastSandbox {
            labels: labels.map(|(name, value)| (name.into(), format!("{name}-{value}"))).into(),
            started_ms: from_ms + number * (DAYS * DAY_MS / count),
            ran_ms: ran_ms(number),
        }
    });
    let journal = restore_with(&fleet, sandboxes).await?;

    let api = fleet.api();
    let sum = async |days: u64, by: UsageGrouping| {
        let [from, to] = [from_ms, from_ms + days * DAY_MS].map(Timestamp::from_unix_ms);
        let query = UsageQuery::default().from(from).to(to).by(by);
        anyhow::Ok(api.usage_page(&query, Paging::default()).await?.items)
    };
    let by_customer = UsageGrouping::Label("customer".into());
    let scheduler = fleet.all(Role::Scheduler).next().context("a fleet has a scheduler")?;
    let peak_after = async |days: u64| {
        sum(days, by_customer.clone()).await?;
        sum(days, UsageGrouping::Sandbox).await?;
        let kib: u64 = status_field(&scheduler.process()?.path("status"), "VmHWM")?.parse()?;
        anyhow::Ok(mib(kib << 10))
    };
    let (fifth, whole) = (peak_after(DAYS / 5).await?, peak_after(DAYS + 1).await?);

    let items = sum(DAYS + 1, by_customer.clone()).await?;
    let vcpu_ms: f64 = items.iter().map(|item| (item.vcpu_s * 1000.0).round()).sum();
    let expected = (0..count).map(ran_ms).sum::<u64>() * u64::from(Size::DEFAULT.vcpus);
    ensure!(vcpu_ms == expected as f64, "{vcpu_ms} vCPU-ms were summed, and not {expected}");

    let ours = async || timed(sum(DAYS + 1, by_customer.clone())).await;
    let baseline = async || timed(async { Ok(journal.read_all().await?) }).await;
    let times = Times::interleave(rounds, ours, baseline).await?;
    let memory = Figure::new("the scheduler's peak memory", "MiB", whole).with_baseline(fifth);
    Ok(Measurement {
        method: format!(
            "A scheduler is restored onto a store in a local directory, with the {} usage records \
             of {count} sandboxes over {DAYS} days. Each has three labels. `GET /v1/usage` sums \
             them by a label of {CUSTOMERS} values. Baseline: fetching, decrypting and \
             decompressing the same objects, as many at once, and counting their records. \
             {rounds} samples each. Memory is the peak after summing by that label and by sandbox, \
             and its baseline is the peak after a fifth of the month.",
            journal.read_all().await?
        ),
        figures: vec![
            times.figure("a month by label", 50).target(Target::RatioAtMost(2.0)),
            memory.target(Target::ExcessUnder(32.0)),
        ],
    })
}

/// Restores the fleet's scheduler onto a journal that has these sandboxes' usage.
async fn restore_with(
    fleet: &Fleet,
    sandboxes: impl Iterator<Item = PastSandbox>,
) -> Result<UsageJournal> {
    fleet.api().take_backup().await?;
    let store = Store::open(StoreConfig::new(format!("file://{}/store", fleet.dir().display())))?;
    let key = hex::FromHex::from_hex(fs::read(fleet.dir().join("cluster.key"))?.trim_ascii())?;
    let journal = UsageJournal::open(&store, &ClusterKey::from_bytes(key)).await?;
    journal.fill("default", sandboxes).await?;

    let scheduler = fleet.all(Role::Scheduler).next().context("a fleet has a scheduler")?;
    scheduler.destroy().await?;
    scheduler.run_subcommand(&["restore"])?;
    fleet.ensure_running().await.with_context(|| fleet.log_tail())?;
    Ok(journal)
}
