//! What the branches of one sandbox share.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use coppice_client::api::BranchSandbox;
use coppice_storage::Store;

use crate::{
    figure::{Figure, Measurement, Target, mib},
    groups::{first_command::plain_sandbox, memory::private_guest_bytes},
    sampling::scaled,
    servers::{DEV_PREFIX, Servers, store_config},
};

pub async fn eight_ways(servers: &Servers) -> Result<Measurement> {
    let (dev, s3) = (servers.dev_on_s3().await?, servers.s3().await?);
    let (count, state_mib, idle_s) = scaled((8, 32, 10), (2, 2, 1));
    let source = dev.create(&plain_sandbox()).await?;
    source.sh(&format!("head -c {state_mib}M /dev/urandom > /dev/shm/state")).await?;

    let store = Store::open(store_config(s3, s3.address(), DEV_PREFIX))?;
    let before: HashSet<_> = store.objects().await?.into_iter().map(|it| it.name).collect();
    let branches = dev.api().branch(&source, &BranchSandbox::default().count(count)).await?;
    tokio::time::sleep(Duration::from_secs(idle_s)).await;
    let objects = store.objects().await?;
    let added = objects.iter().filter(|it| !before.contains(&it.name)).map(|it| it.size).sum();

    let mut most = 0;
    for branch in &branches.items {
        most = most.max(private_guest_bytes(dev.guest(&branch.id).vm()?.vmm()?)?);
    }
    let (uploaded, memory_mib) = (branches.snapshot.uploaded_bytes, branches.snapshot.memory_mib);
    let added = Figure::new("uploaded in all", "MiB", mib(added)).with_baseline(mib(uploaded));
    let private = Figure::new("private guest memory, the most", "MiB", mib(most));
    Ok(Measurement {
        method: format!(
            "{count} branches of a sandbox that holds {state_mib} MiB of random bytes, after \
             {idle_s} s of idleness: the objects that the bucket gained, and the guest pages that \
             a VMM has copied. Baselines: the upload of the one snapshot; a guest's whole memory."
        ),
        figures: vec![
            added.target(Target::RatioAtMost(1.0)),
            private.with_baseline(memory_mib.into()).target(Target::Under(10.0)),
        ],
    })
}
