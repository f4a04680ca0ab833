//! A timeline survives the loss of every host.

use anyhow::Result;
use coppice_client::api::SandboxState;

use super::{T, running};
use crate::{
    fleet_env::small,
    topics::undo::{get, saved_steps, set},
};

cases! {
    on Fleet:
    a_backup_brings_back_steps_that_can_be_undone.full(),
}

async fn a_backup_brings_back_steps_that_can_be_undone(t: &T) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&small().timeline(5)).await?);
    for word in ["one", "two", "three"] {
        set(&guest, word).await?;
    }
    guest.suspend().await?;
    let steps = saved_steps(&guest).await?;
    assert!(t.cli(&["cluster", "backup"]).output().await?.status.success());

    // From here on only the backup keeps the steps' chunks.
    t.delete_all().await?;
    assert!(api.collect().await?.backup_objects > 1);
    for node in running(t) {
        node.destroy().await?;
    }
    t.node("scheduler-1")?.run_subcommand(&["restore"])?;
    t.ensure_running().await?;

    assert_eq!(api.timeline(&guest).await?, steps);
    assert_eq!(api.verify().await?.faults, []);
    assert_eq!(api.undo(&guest, 2).await?.state, SandboxState::Running);
    assert_eq!(get(&guest).await?, "one");
    assert_eq!(api.command_history(&guest).await?.len(), 3, "an undo erases no history");
    assert!(t.cli(&["cluster", "collect", "--release"]).output().await?.status.success());
    Ok(())
}
