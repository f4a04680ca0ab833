//! A node can be killed at any moment of its own start.

use std::{fs, time::Instant};

use anyhow::{Context, Result};
use coppice_mesh::Role;

use super::T;
use crate::{fixtures::Adder, fleet_env::small};

cases! {
    on Fleet:
    every_role_starts_after_a_kill_at_any_moment_of_its_start.full(),
}

const KILLS: u32 = 12;

async fn every_role_starts_after_a_kill_at_any_moment_of_its_start(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    let adder = Adder::start(&guest, 2).await?;
    let (worker, _) = super::hosts(t, &guest).await?;
    let gateway = t.all(Role::Gateway).next().context("there is no gateway")?;

    for node in [worker, gateway, t.leader().await?] {
        node.kill().await?;
        // Without its certificate a node joins again, so the kills cover that step too.
        let forget_certificate = || _ = fs::remove_file(node.data_dir().join("node.pem"));
        if node.role != Role::Scheduler {
            t.give_token(node)?;
        }
        forget_certificate();
        let began = Instant::now();
        node.launch()?;
        node.ready().await?;
        let length = began.elapsed();

        for moment in (0..KILLS).map(|step| length * step / KILLS) {
            node.kill().await?;
            forget_certificate();
            node.launch()?;
            tokio::time::sleep(moment).await;
            node.kill().await?;
            node.launch()?;
            node.ready().await.with_context(|| format!("after a kill at {moment:?}"))?;
        }
        t.ensure_running().await?;
    }
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(adder.total(&guest).await?, 2);
    Ok(())
}
