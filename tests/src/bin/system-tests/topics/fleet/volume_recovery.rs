//! Volumes through garbage collection, and through a restore from a backup that they are ahead of.

use anyhow::{Context, Result};
use coppice_client::{
    Source,
    api::{CreateVolume, UsageGrouping, UsageQuery, VolumeMount},
};
use coppice_mesh::Role;
use coppice_tests::until;

use super::{T, running};
use crate::fleet_env::small;

cases! {
    on Fleet:
    a_restore_keeps_synced_writes_that_came_after_its_backup.full(),
}

async fn a_restore_keeps_synced_writes_that_came_after_its_backup(t: &T) -> Result<()> {
    let api = t.api();
    let read = async |volume: &str, path: &str| {
        let content = api.read_file(Source::volume(volume), path).await?.bytes().await?;
        anyhow::Ok(String::from_utf8(content.to_vec())?)
    };
    api.create_volume(&CreateVolume::new("early")).await?;
    let guest = t.create(&small().volume(VolumeMount::new("early", "/data"))).await?;
    guest.sh("printf before > /data/file; sync /data/file").await?;
    let backup = api.take_backup().await?.id;
    guest.sh("printf after > /data/file; sync /data/file").await?;
    api.create_volume(&CreateVolume::new("late")).await?;
    api.write_file(Source::volume("late"), "/file", "new").await?;

    api.collect().await?;
    let usage = api.usage(&UsageQuery::default().by(UsageGrouping::Sandbox)).await?;
    assert!(usage.items.iter().any(|it| it.group.is_none() && it.uploaded_bytes > 0), "{usage:?}");
    assert!(usage.stored.first().context("nothing is stored")?.stored_bytes > 0);

    for scheduler in running(t).into_iter().filter(|node| node.role == Role::Scheduler) {
        scheduler.destroy().await?;
    }
    t.node("scheduler-1")?.run_subcommand(&["restore"])?;
    t.ensure_running().await?;

    assert_eq!([read("early", "/file").await?, read("late", "/file").await?], ["after", "new"]);
    assert_eq!(read(&format!("early@{backup}"), "/file").await?, "before");
    // The mount that lived through it commits to the restored cluster.
    guest.sh("printf ' all' >> /data/file; sync /data/file").await?;
    until("collection to be released", async || Ok(api.release_collection().await.is_ok())).await?;
    api.collect().await?;
    assert_eq!(read("early", "/file").await?, "after all");
    assert_eq!(api.verify().await?.faults, []);

    t.delete_all().await?;
    api.delete_volume("early").await?;
    Ok(api.delete_volume("late").await?)
}
