//! Whether a snapshot stores only what its sandbox holds.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Result, ensure};
use coppice_client::api::{CreateSandbox, Snapshot};
use coppice_storage::{ObjectName, Store, StoreConfig};
use coppice_tests::{Dev, DevOptions, Guest, Settings, until};

use super::{
    first_command::discard,
    memory::settle,
    workload::{self, Workload, size_mib},
};
use crate::{
    figure::{Figure, Measurement, Target, mib},
    servers::{Servers, start_empty, store_config},
};

const FREED: Target = Target::RatioAtMost(0.05);

pub async fn memory(servers: &Servers) -> Result<Measurement> {
    let subject = Subject::start(servers, "memory").await?;
    Workload::Memory.run(&subject.guest, size_mib()).await?;
    let (first, freed) = subject.snapshot("freed before any snapshot").await?;
    let holding = Workload::Memory.hold(&subject.guest, size_mib()).await?;
    let (second, held) = subject.snapshot("held").await?;
    ensure_stored(&held)?;
    holding.exit().await?;
    let (_, freed_later) = subject.snapshot("freed after a snapshot").await?;
    let stored = subject.collect_without(&[first, second]).await?;
    let figures = vec![freed.target(FREED), held, freed_later.target(FREED), stored];
    subject.finish("fills memory with random bytes, and frees it by exiting", figures).await
}

pub async fn disk(servers: &Servers) -> Result<Measurement> {
    let (subject, delete) =
        (Subject::start(servers, "disk").await?, format!("rm {}", workload::FILE));
    Workload::File.run(&subject.guest, size_mib()).await?;
    subject.guest.sh(&delete).await?;
    let (first, freed) = subject.snapshot("deleted before any snapshot").await?;
    Workload::File.run(&subject.guest, size_mib()).await?;
    let (second, kept) = subject.snapshot("kept").await?;
    ensure_stored(&kept)?;
    subject.ensure_file_restores(&second).await?;
    subject.guest.sh(&delete).await?;
    let (_, freed_later) = subject.snapshot("deleted after a snapshot").await?;
    let stored = subject.collect_without(&[first, second]).await?;
    let kept = kept.target(Target::RatioAtMost(1.1));
    let figures = vec![freed.target(FREED), kept, freed_later.target(FREED), stored];
    subject
        .finish("writes a file of random bytes through the page cache, and syncs it", figures)
        .await
}

pub async fn template(servers: &Servers) -> Result<Measurement> {
    let subject = Subject::start(servers, "template").await?;
    Workload::Template.run(&subject.guest, size_mib()).await?;
    let (_, read) = subject.snapshot("only read").await?;
    let figures = vec![read.target(Target::RatioAtMost(0.1))];
    subject.finish("reads the files in the template's /usr", figures).await
}

/// The targets are upper limits, which a snapshot that lost the data would meet.
fn ensure_stored(held: &Figure) -> Result<()> {
    let is_whole = held.ratio().is_some_and(|ratio| ratio >= 0.95);
    ensure!(is_whole, "{} MiB of random bytes took only {:.1} MiB", size_mib(), held.ours);
    Ok(())
}

/// One sandbox, on a `coppice dev` whose store holds nothing else but the template.
struct Subject {
    dev: Arc<Dev>,
    guest: Guest,
    store: Store,
    /// What the store held before the sandbox's first snapshot.
    template: Objects,
}

type Objects = HashMap<ObjectName, u64>;

impl Subject {
    async fn start(servers: &Servers, prefix: &str) -> Result<Self> {
        let start = |options: DevOptions| start_empty(options.flag("--collect-grace-s", 1));
        // In the lab an S3 server is emulated too, and an empty store takes minutes to fill.
        let (dev, config) = if Settings::get().in_lab {
            let dev = start(DevOptions::default().seeded()).await?;
            let url = format!("file://{}", dev.path("store").display());
            (dev, StoreConfig::new(url))
        } else {
            let s3 = servers.s3().await?;
            (start(s3.dev_options(prefix)).await?, store_config(s3, s3.address(), prefix))
        };
        let (guest, store) = (dev.create(&workload::sandbox()).await?, Store::open(config)?);
        Ok(Self { template: objects(&store).await?, dev, guest, store })
    }

    /// Takes a snapshot, and returns what it added to the store.
    async fn snapshot(&self, name: &str) -> Result<(Snapshot, Figure)> {
        let before = objects(&self.store).await?;
        let snapshot = self.guest.snapshot().await?;
        let figure = Figure::new(name, "MiB", self.mib_added_to(&before).await?);
        Ok((snapshot, figure.with_baseline(size_mib().into())))
    }

    async fn ensure_file_restores(&self, snapshot: &Snapshot) -> Result<()> {
        let copy = self.dev.create(&CreateSandbox::default().snapshot(&*snapshot.id)).await?;
        let checksum = format!("md5sum {}", workload::FILE);
        let is_same = copy.sh(&checksum).await? == self.guest.sh(&checksum).await?;
        ensure!(is_same, "the file differs in a sandbox that was created from its snapshot");
        discard(&self.dev, &copy).await
    }

    /// Deletes these snapshots, and compares what the sandbox has stored after and before that.
    async fn collect_without(&self, snapshots: &[Snapshot]) -> Result<Figure> {
        let (api, before) = (self.dev.api(), self.mib_added_to(&self.template).await?);
        for snapshot in snapshots {
            api.delete_snapshot(&snapshot.id).await?;
        }
        // The snapshot before the last stays in use until the worker reports that it has moved on.
        settle().await;
        until("the store to hold only chunks that are in use", async || {
            let found = api.collect().await?;
            Ok(objects(&self.store).await?.len() as u64
                <= found.live_objects + found.backup_objects)
        })
        .await?;
        let after = self.mib_added_to(&self.template).await?;
        let figure = Figure::new("stored after collection", "MiB", after).with_baseline(before);
        Ok(figure.target(Target::RatioAtMost(0.5)))
    }

    async fn mib_added_to(&self, before: &Objects) -> Result<f64> {
        let added =
            objects(&self.store).await?.into_iter().filter(|it| !before.contains_key(&it.0));
        Ok(mib(added.map(|(_, size)| size).sum()))
    }

    async fn finish(self, work: &str, figures: Vec<Figure>) -> Result<Measurement> {
        self.dev.close().await?;
        Ok(Measurement {
            method: format!(
                "Python {work}. Each figure is what a snapshot, taken at once, adds to the store. \
                 Baseline: the {} MiB that the guest touched. Any collection follows the deletion \
                 of all but the last snapshot, and its baseline is what was stored before.",
                size_mib()
            ),
            figures,
        })
    }
}

async fn objects(store: &Store) -> Result<Objects> {
    Ok(store.objects().await?.into_iter().map(|it| (it.name, it.size)).collect())
}
