//! `coppice dev` can be stopped or killed at any moment.

use std::time::Duration;

use anyhow::{Context, Result};
use coppice_client::api::{CreateSnapshot, SandboxState};
use coppice_tests::{Guest, ProxyMode, eventually, until};
use nix::sys::signal::Signal;

use crate::{
    fixtures::{Adder, MIB, Marks, random_bytes},
    test_env::TestEnv,
};

cases! {
    sigterm_suspends_and_a_wiped_worker_resumes_from_the_bucket.breakable(),
    the_further_signals_of_a_reboot_do_not_cut_the_shutdown_short.breakable(),
    a_start_after_a_kill_adopts_what_runs_and_keeps_the_disk_of_the_rest.breakable().brief(),
    a_kill_during_an_upload_loses_no_change.breakable(),
    a_kill_at_any_moment_of_a_snapshot_loses_no_change.breakable(),
    a_kill_at_many_moments_of_a_snapshot_loses_no_change.breakable().full(),
    a_kill_during_a_suspend_leaves_it_running_or_suspended.breakable(),
    a_kill_during_a_create_leaves_no_vm_without_a_record.breakable(),
}

/// A worker takes a moment to report what it has adopted.
pub async fn serves_again(guest: &Guest) -> Result<()> {
    let answer =
        eventually("the sandbox to take commands", async || match guest.run("true").await {
            Err(error) if error.retryable() => Ok(None),
            answer => Ok(Some(answer?)),
        });
    answer.await.map(drop)
}

/// Kills `coppice dev` at `moment`, during `request`, and starts it again.
async fn kill_during<T>(
    t: &TestEnv,
    request: impl Future<Output = T>,
    moment: impl Future<Output = Result<()>>,
) -> Result<T> {
    let (answer, killed) = tokio::join!(request, async {
        moment.await?;
        t.kill().await
    });
    killed?;
    t.proxy().set(ProxyMode::Forward);
    t.ensure_running().await?;
    Ok(answer)
}

/// Sets the store proxy's mode, and returns a future that ends when an upload runs into it.
fn upload_hits(t: &TestEnv, mode: ProxyMode) -> impl Future<Output = Result<()>> {
    t.proxy().set(mode);
    let before = t.proxy().traffic().uploaded;
    until("the upload", async move || Ok(t.proxy().traffic().uploaded > before + (64 << 10)))
}

/// Aims at no step in particular: the result must be right wherever it lands.
async fn after_ms(ms: u64) -> Result<()> {
    tokio::time::sleep(Duration::from_millis(ms)).await;
    Ok(())
}

async fn sigterm_suspends_and_a_wiped_worker_resumes_from_the_bucket(t: &TestEnv) -> Result<()> {
    let (running, paused) = (t.sandbox().await?, t.sandbox().await?);
    let (adder, marks) = (Adder::start(&running, 8).await?, Marks::new(&running).await?);
    // This ends the recording of its working set, which a fast host would still add the file to.
    running.snapshot().await?;
    running.write("/root/untouched", &random_bytes(16 * MIB)).await?;
    running.sh(super::restores::OUTGROW_OVERLAY).await?;
    let paused_marks = Marks::new(&paused).await?;
    t.api().pause(&paused).await?;

    t.stop_and_wipe_worker().await?;
    t.ensure_running().await?;
    running.wait_for_state(SandboxState::Running).await?;
    paused.wait_for_state(SandboxState::Paused).await?;
    assert_eq!(adder.total(&running).await?, 8);
    marks.check(&running).await?;

    // The resume did not wait for the whole image, so this is still to be fetched.
    let before = t.proxy().traffic().downloaded;
    running.sh("cat /root/untouched > /dev/null").await?;
    assert!(t.proxy().traffic().downloaded > before + (8 << 20));
    paused.resume().await?;
    paused_marks.check(&paused).await
}

async fn the_further_signals_of_a_reboot_do_not_cut_the_shutdown_short(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let (adder, dev) = (Adder::start(&guest, 3).await?, t.process()?);
    let suspend_is_stalled = upload_hits(t, ProxyMode::StallWrites);
    let signal_again = async {
        suspend_is_stalled.await?;
        dev.signal(Signal::SIGHUP);
        dev.signal(Signal::SIGTERM);
        t.proxy().set(ProxyMode::Forward);
        Ok(())
    };
    tokio::try_join!(t.stop(), signal_again)?;

    t.kill_with_vms_and_daemons().await?;
    t.ensure_running().await?;
    guest.wait_for_state(SandboxState::Running).await?;
    assert_eq!(adder.total(&guest).await?, 3);
    Ok(())
}

async fn a_start_after_a_kill_adopts_what_runs_and_keeps_the_disk_of_the_rest(
    t: &TestEnv,
) -> Result<()> {
    let (running, paused, lost) = (t.sandbox().await?, t.sandbox().await?, t.sandbox().await?);
    let (adder, mut marks) = (Adder::start(&running, 4).await?, Marks::new(&running).await?);
    t.api().pause(&paused).await?;
    let lost_marks = Marks::new(&lost).await?;
    lost.sh("sync").await?;
    let (vmm, lost_vmm, pager) = (running.vm()?.vmm()?, lost.vm()?.vmm()?, t.pager()?);

    t.kill().await?;
    lost_vmm.signal(Signal::SIGKILL);
    until("the VMM to die", async || Ok(!lost_vmm.is_alive())).await?;
    t.ensure_running().await?;

    serves_again(&running).await?;
    assert_eq!((running.vm()?.vmm()?, t.pager()?), (vmm, pager));
    assert_eq!(adder.total(&running).await?, 4);
    marks.add(&running).await?;
    running.suspend().await?;
    running.resume().await?;
    marks.check(&running).await?;

    paused.wait_for_state(SandboxState::Paused).await?;
    paused.resume().await?;
    paused.sh("true").await?;

    assert_eq!(lost.failure().await?.code, "vm_lost");
    lost.resume_disk_only().await?;
    lost_marks.check_disk(&lost).await
}

async fn a_kill_during_an_upload_loses_no_change(t: &TestEnv) -> Result<()> {
    let (guest, mut marks) = (t.sandbox().await?, Marks::default());
    let request = CreateSnapshot::default();
    for mode in [ProxyMode::StallWrites, ProxyMode::StallWriteResponses] {
        marks.add(&guest).await?;
        guest.snapshot().await?;
        marks.add(&guest).await?;
        guest.sh("sync").await?;
        let (api, moment) = (t.api(), upload_hits(t, mode));
        assert!(kill_during(t, api.create_snapshot(&guest, &request), moment).await?.is_err());
        serves_again(&guest).await?;
    }
    marks.add(&guest).await?;
    marks.check(&t.restore(&guest.snapshot().await?).await?).await
}

async fn a_kill_at_any_moment_of_a_snapshot_loses_no_change(t: &TestEnv) -> Result<()> {
    kill_during_snapshots(t, [10, 60, 150, 400]).await
}

async fn a_kill_at_many_moments_of_a_snapshot_loses_no_change(t: &TestEnv) -> Result<()> {
    kill_during_snapshots(t, (0..20).map(|step| 2 * step * step)).await
}

async fn kill_during_snapshots(
    t: &TestEnv,
    delays_ms: impl IntoIterator<Item = u64>,
) -> Result<()> {
    let (guest, mut marks) = (t.sandbox().await?, Marks::default());
    let mut acknowledged = None;
    for ms in delays_ms {
        marks.add(&guest).await?;
        if let Ok(snapshot) = kill_during(t, guest.snapshot(), after_ms(ms)).await? {
            acknowledged = Some((snapshot, marks.clone()));
        }
        serves_again(&guest).await.with_context(|| format!("after a kill at {ms} ms"))?;
    }
    marks.check(&t.restore(&guest.snapshot().await?).await?).await?;
    if let Some((snapshot, marks)) = acknowledged {
        marks.check(&t.restore(&snapshot).await?).await?;
    }
    Ok(())
}

async fn a_kill_during_a_suspend_leaves_it_running_or_suspended(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let (adder, marks) = (Adder::start(&guest, 6).await?, Marks::new(&guest).await?);
    let moment = upload_hits(t, ProxyMode::StallWriteResponses);
    assert!(kill_during(t, guest.suspend(), moment).await?.is_err());
    until("the sandbox to settle", async || {
        Ok(matches!(guest.record().await?.state, SandboxState::Running | SandboxState::Suspended))
    })
    .await?;

    guest.suspend().await?;
    guest.resume().await?;
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 6);
    Ok(())
}

async fn a_kill_during_a_create_leaves_no_vm_without_a_record(t: &TestEnv) -> Result<()> {
    let appears = until("a VM's folder", async || Ok(!t.vms().is_empty()));
    _ = kill_during(t, t.sandbox(), appears).await?;
    until("VMs and records to agree", async || {
        let (records, vms) = (t.api().sandboxes(&t.mine()).await?, t.vms());
        let runs = |id: &str| t.guest(id).vm().is_ok();
        Ok(vms.iter().all(|vm| records.iter().any(|record| vm.belongs_to(&record.id)))
            && records.iter().all(|record| match record.state {
                SandboxState::Running => runs(&record.id),
                SandboxState::Failed => !runs(&record.id),
                _ => false,
            }))
    })
    .await
}
