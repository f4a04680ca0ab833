//! A sandbox's history follows it from worker to worker.

use anyhow::Result;
use coppice_client::api::ChangeWorker;
use coppice_tests::until;

use super::{T, hosts};
use crate::{
    fleet_env::small,
    topics::history::{check_history, make_history, replayed},
};

cases! {
    on Fleet:
    the_history_moves_with_its_sandbox_and_outlives_its_worker.full(),
}

async fn the_history_moves_with_its_sandbox_and_outlives_its_worker(t: &T) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&small()).await?);
    let (first, second) = hosts(t, &guest).await?;
    let command = make_history(&guest).await?;
    let background = guest.start("echo one; read line; echo $line").await?;

    api.drain(&first.name, &ChangeWorker::default()).await?;
    let has_moved = async || Ok(guest.record().await?.worker.as_ref() == Some(&second.name));
    until("the sandbox to move", has_moved).await?;
    api.write_stdin(&guest, &background, "two\n").await?;
    check_history(&guest, &command).await?;
    assert_eq!(replayed(&guest, &background).await?, "one\ntwo\n");

    guest.suspend().await?;
    api.uncordon(&first.name, &ChangeWorker::default()).await?;
    second.stop().await?;
    check_history(&guest, &command).await?;
    assert_eq!(replayed(&guest, &background).await?, "one\ntwo\n");
    Ok(())
}
