//! A timeline without a leader.

use anyhow::{Context, Result};
use coppice_client::{
    Code, Paging,
    api::{StepState, TimelineOptions},
};
use coppice_mesh::Role;
use coppice_tests::{retry_request, until};

use super::T;
use crate::{
    fixtures::{Marks, assert_refused},
    fleet_env::small,
    topics::undo::saved_steps,
};

cases! {
    on Fleet:
    steps_are_unsaved_without_a_quorum_and_saved_after_it_returns.full(),
}

async fn steps_are_unsaved_without_a_quorum_and_saved_after_it_returns(t: &T) -> Result<()> {
    let (hasty, guest) =
        (t.api().patience(Default::default()), t.create(&small().timeline(10)).await?);
    let mut marks = Marks::new(&guest).await?;
    let earlier = saved_steps(&guest).await?.len();
    t.leader().await?.kill().await?;
    let running = t.all(Role::Scheduler).find(|node| node.process().is_ok());
    running.context("two are left")?.kill().await?;

    marks.add(&guest).await?;
    guest.sh("rm /root/mark-1 /ram/mark-1").await?;
    until("both steps to be listed as unsaved", async || {
        let page =
            hasty.timeline_page(&guest, &TimelineOptions::default(), Paging::default()).await?;
        Ok(page.partial && page.items.iter().map(|step| &step.state).eq(&[StepState::Unsaved; 2]))
    })
    .await?;
    assert_refused(hasty.undo(&guest, 1).await, Code::NoLeader);

    t.ensure_running().await?;
    let api = t.api().idempotent("undo");
    retry_request(async || api.undo(&guest, 1).await).await?;
    assert_eq!(saved_steps(&guest).await?.len(), earlier + 2);
    marks.check(&guest).await
}
