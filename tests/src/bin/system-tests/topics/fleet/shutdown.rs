//! A worker whose host shuts down hands its sandboxes over first.

use std::fs;

use anyhow::{Context, Result};
use coppice_client::api::SandboxState;
use coppice_mesh::Role;
use coppice_tests::{Guest, fleet::Node, until};
use nix::sys::signal::Signal;

use super::{T, hosts};
use crate::{
    fixtures::{Adder, Marks, assert_mentions},
    fleet_env::small,
};

cases! {
    on Fleet:
    sandboxes_move_to_another_worker_and_a_paused_one_stays_paused,
    a_sandbox_with_nowhere_to_go_is_back_with_its_memory_after_the_reboot,
    a_second_signal_skips_to_the_flush_which_needs_no_leader.full(),
    with_the_bucket_away_disks_are_flushed.full(),
}

async fn sandboxes_move_to_another_worker_and_a_paused_one_stays_paused(t: &T) -> Result<()> {
    let (api, running) = (t.api(), t.create(&small().auto_resume(false)).await?);
    let (leaving, other) = hosts(t, &running).await?;
    api.cordon(&other.name, &Default::default()).await?;
    let paused = t.create(&small()).await?;
    api.uncordon(&other.name, &Default::default()).await?;
    let (adder, marks) = (Adder::start(&running, 8).await?, Marks::new(&running).await?);
    let paused_marks = Marks::new(&paused).await?;
    api.pause(&paused).await?;

    leaving.stop_with(Signal::SIGTERM).await?;
    assert_eq!(leaving.resources.vms(), []);
    for (guest, state) in [(&running, SandboxState::Running), (&paused, SandboxState::Paused)] {
        assert_eq!(guest.wait_for_state(state).await?.worker.as_ref(), Some(&other.name));
    }
    assert_eq!(adder.total(&running).await?, 8);
    marks.check(&running).await?;
    paused.resume().await?;
    paused_marks.check(&paused).await
}

async fn a_sandbox_with_nowhere_to_go_is_back_with_its_memory_after_the_reboot(
    t: &T,
) -> Result<()> {
    let worker = t.node("worker-1")?;
    let request = small().worker_label("host", &worker.name).auto_resume(false).ttl_s(86_400);
    let guest = t.create(&request).await?;
    let (adder, marks) = (Adder::start(&guest, 5).await?, Marks::new(&guest).await?);
    guest.write("/root/uploaded", b"just now").await?;
    let before = guest.record().await?;
    assert_eq!((before.generation, before.expires_at.is_some()), (1, true));

    worker.stop_with(Signal::SIGTERM).await?;
    worker.cut_power();
    let away = guest.wait_for_state(SandboxState::Suspended).await?;
    assert_eq!(away.reason.context("it has no reason")?.code, "shutdown");
    assert_eq!(away.expires_at, before.expires_at);

    t.ensure_running().await?;
    assert_eq!(guest.wait_for_state(SandboxState::Running).await?.generation, before.generation);
    assert_eq!(guest.read("/root/uploaded").await?, b"just now");
    assert_eq!(adder.total(&guest).await?, 5);
    marks.check(&guest).await
}

async fn a_second_signal_skips_to_the_flush_which_needs_no_leader(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    let worker = hosts(t, &guest).await?.0;
    let marks = Marks::new(&guest).await?;
    let schedulers = t.all(Role::Scheduler).flat_map(|node| node.process());
    schedulers.for_each(|scheduler| scheduler.signal(Signal::SIGSTOP));

    let shutdowns =
        || fs::read_to_string(worker.log()).map(|log| log.matches("signal again").count());
    let earlier = shutdowns()?;
    worker.process()?.signal(Signal::SIGTERM);
    until("the shutdown to begin", async || Ok(shutdowns()? > earlier)).await?;
    assert!(!worker.end(Signal::SIGTERM).await?.success());
    assert_mentions(&worker.log_tail(), "cut short");
    disk_outlasts_a_power_cut(t, worker, &guest, &marks).await
}

async fn with_the_bucket_away_disks_are_flushed(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    let (worker, vmm) = (hosts(t, &guest).await?.0, guest.vm()?.vmm()?);
    let closed_port = format!("http://{}", t.listen_outside()?.local_addr()?);
    worker.restart_with(&[("AWS_ENDPOINT_URL", &closed_port)]).await?;
    let marks = Marks::new(&guest).await?;

    // The wait for its exit is far shorter than the shutdown's time limit.
    assert!(!worker.end(Signal::SIGTERM).await?.success());
    assert_mentions(&worker.log_tail(), "some VMs are left running");
    assert!(vmm.is_alive());
    disk_outlasts_a_power_cut(t, worker, &guest, &marks).await
}

async fn disk_outlasts_a_power_cut(
    t: &T,
    worker: &Node,
    guest: &Guest,
    marks: &Marks,
) -> Result<()> {
    worker.cut_power();
    t.ensure_running().await?;
    assert_eq!(guest.failure().await?.code, "vm_lost");
    guest.resume_disk_only().await?;
    marks.check_disk(guest).await
}
