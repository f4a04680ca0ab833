//! The console's pages for an operator, in Chromium, while the fleet is drained and broken.

use anyhow::{Context, Result};
use coppice_client::api::SandboxState;
use coppice_mesh::Role;
use coppice_tests::Settings;

use super::{T, hosts};
use crate::{fleet_env::small, suite::Suite};

cases! {
    on Fleet:
    an_operator_sees_a_dry_run_and_then_each_sandboxs_progress.full(),
    an_operator_sees_what_declaring_a_worker_lost_would_cost.full(),
    an_operator_sees_which_schedulers_answer_without_a_leader.full(),
}

/// Runs the one test of `fleet.spec.ts` that has this tag, about this worker.
async fn run_in_browser(t: &T, tag: &str, worker: &str) -> Result<()> {
    let mut suite = Suite::playwright("console", &["tests/fleet.spec.ts", "--grep", tag])?;
    // These states are hard to reach by hand, so their screenshots are always kept.
    if let Some(output) = &Settings::get().output {
        let own = output.join(tag.replace('@', "fleet-"));
        suite = suite.env("COPPICE_TEST_OUTPUT", &own).env("COPPICE_TEST_SCREENSHOTS", &own);
    }
    suite.env("COPPICE_TEST_WORKER", worker).run_on_fleet(t).await
}

async fn an_operator_sees_a_dry_run_and_then_each_sandboxs_progress(t: &T) -> Result<()> {
    let movable = t.create(&small().name("movable")).await?;
    let (first, second) = hosts(t, &movable).await?;
    let pinned = t.create(&small().name("pinned").worker_label("host", &first.name)).await?;
    run_in_browser(t, "@drain", &first.name).await?;
    assert_eq!(movable.record().await?.worker.as_ref(), Some(&second.name));
    assert_eq!(pinned.record().await?.state, SandboxState::Suspended);
    Ok(())
}

async fn an_operator_sees_what_declaring_a_worker_lost_would_cost(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    let (silent, other) = hosts(t, &guest).await?;
    t.connect(silent, false)?;
    guest.wait_for_state(SandboxState::Unreachable).await?;
    run_in_browser(t, "@lost", &silent.name).await?;
    let record = guest.wait_for_state(SandboxState::Running).await?;
    assert_eq!(record.worker.as_ref(), Some(&other.name));

    t.connect(silent, true)?;
    silent.ended().await?;
    t.give_token(silent)
}

async fn an_operator_sees_which_schedulers_answer_without_a_leader(t: &T) -> Result<()> {
    t.leader().await?.kill().await?;
    let running = t.all(Role::Scheduler).find(|node| node.process().is_ok());
    running.context("two are left")?.kill().await?;
    run_in_browser(t, "@leaderless", "").await
}
