//! A mounted volume follows its sandbox from one worker to another.

use anyhow::Result;
use coppice_client::api::{ChangeWorker, SandboxState, VolumeMount};
use coppice_tests::{Guest, until};
use nix::sys::signal::Signal;

use super::{T, hosts};
use crate::{
    fixtures::assert_mentions,
    fleet_env::small,
    topics::mounts::{OpenFiles, new_volume, stored},
};

cases! {
    on Fleet:
    open_files_carry_on_through_a_move_and_a_failover.full(),
}

async fn arrives_on(guest: &Guest, worker: &str) -> Result<()> {
    let has_arrived = async || {
        let record = guest.record().await?;
        Ok(record.worker.as_deref() == Some(worker) && record.state == SandboxState::Running)
    };
    until("the sandbox to run on the other worker", has_arrived).await
}

async fn open_files_carry_on_through_a_move_and_a_failover(t: &T) -> Result<()> {
    let (api, volume) = (t.api(), new_volume(&t.api()).await?);
    let request = small().failover(true).checkpoint_s(3600);
    let guest = t.create(&request.volume(VolumeMount::new(&volume, "/data"))).await?;
    let (first, second) = hosts(t, &guest).await?;
    let mut files = OpenFiles::new(&guest, &volume).await?;
    api.drain(&first.name, &ChangeWorker::default()).await?;
    arrives_on(&guest, &second.name).await?;
    api.uncordon(&first.name, &ChangeWorker::default()).await?;
    files.check(&guest).await?;

    // The failover goes back to this snapshot, which is older than what is then synced.
    files.shell.run(&guest, "exec 6> later; printf old >&6").await?;
    let snapshot = guest.snapshot().await?;
    files.shell.run(&guest, "printf ' and new' >&6; sync later").await?;
    second.process()?.signal(Signal::SIGKILL);
    arrives_on(&guest, &first.name).await?;
    let late_write = files.shell.run(&guest, "printf again >&6; exec 6>&-").await?;
    assert_mentions(&late_write, "Stale file handle");
    files.check(&guest).await?;
    assert_eq!(stored(&api, &volume, "/later").await?, "old and new");

    t.ensure_running().await?;
    api.delete_sandbox(&guest).await?;
    api.delete_snapshot(&snapshot.id).await?;
    Ok(api.delete_volume(&volume).await?)
}
