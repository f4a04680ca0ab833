//! A resume from a standby VM is the same as a restore, and a stale one never runs.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Code,
    api::{ChangeWorker, CreateSandbox, Network, SandboxFilter, SandboxState},
};
use coppice_tests::{
    Dev, DevOptions, Guest, MemoryCgroup,
    host::{self, Process},
    internet::ECHO_PORT,
    retry_request, scaled_timeout, until,
};
use nix::sys::signal::Signal;

use crate::{
    egress::{A, allowing, echo},
    fixtures::{
        Adder, DROP_CACHES, MIB, MOUNT_RAM, Marks, assert_refused, random_bytes, read_until,
    },
    test_env::{MEMORY_MIB, TestEnv, catch_panic_and_hang},
};

cases! {
    a_resume_keeps_the_vm_and_looks_like_a_restore.isolated().brief(),
    a_rollback_a_drain_a_restart_and_a_delete_each_end_it.isolated(),
    collection_keeps_what_the_vm_maps_until_it_ends.isolated(),
    a_worker_killed_at_any_step_loses_and_leaks_nothing.isolated().full(),
    a_disk_only_resume_boots_and_an_unused_standby_expires.isolated().full(),
    it_goes_before_any_sandbox_when_memory_is_wanted.qemu_only().full(),
}

const LONG_S: u32 = 3600;

/// Runs `test` with standby on. A restart is much quicker than a new `coppice dev`.
pub async fn with_standby(t: &TestEnv, test: impl Future<Output = Result<()>>) -> Result<()> {
    t.restart_with_standby(LONG_S).await?;
    let outcome = catch_panic_and_hang(test).await;
    let restored = async {
        t.ensure_running().await?;
        t.api().uncordon("dev", &ChangeWorker::default()).await?;
        t.delete_all(&SandboxFilter::default()).await
    };
    let restored = restored.await;
    outcome.and(restored).and(t.restart_with_standby(0).await)
}

/// Returns the VMM that stays.
pub async fn stand_by(guest: &Guest) -> Result<Process> {
    let vmm = guest.vm()?.vmm()?;
    assert_eq!(guest.suspend().await?.state, SandboxState::Suspended);
    ensure!(vmm.is_alive(), "its VM was not kept");
    Ok(vmm)
}

pub async fn wake(guest: &Guest, vmm: Process) -> Result<()> {
    assert_eq!(guest.resume().await?.state, SandboxState::Running);
    ensure!(guest.vm()?.vmm()? == vmm, "it was restored, though it had a standby VM");
    Ok(())
}

async fn wait_ended(vmm: Process) -> Result<()> {
    until("the standby VM to end", async || Ok(!vmm.is_alive())).await
}

async fn end_by_drain(t: &TestEnv, guest: &Guest) -> Result<()> {
    t.api().drain("dev", &ChangeWorker::default()).await?;
    guest.wait_released().await?;
    t.api().uncordon("dev", &ChangeWorker::default()).await?;
    Ok(())
}

async fn a_resume_keeps_the_vm_and_looks_like_a_restore(t: &TestEnv) -> Result<()> {
    with_standby(t, async {
        let api = t.api();
        let guest = t.sandbox_with(allowing([&echo("*.example.test")])).await?;
        let (adder, mut marks) = (Adder::start(&guest, 7).await?, Marks::new(&guest).await?);
        let address = guest.sh(&format!("getent ahostsv4 {A} | head -1 | cut -d' ' -f1")).await?;
        let reader = t.open_echo_connection(&guest, A).await?;
        let mut open_request = api.events(&guest, &reader).await?;
        read_until(&mut open_request, "hello").await?;
        guest.sh("date -s 2001-01-01").await?;

        let vmm = stand_by(&guest).await?;
        assert_refused(open_request.finish().await, Code::SandboxSuspended);
        assert_refused(guest.run("true").await, Code::SandboxSuspended);
        assert_eq!(api.worker("dev").await?.reserved.memory_mib, 0);
        let before = SystemTime::now() - scaled_timeout(3);
        wake(&guest, vmm).await?;
        assert!(UNIX_EPOCH + Duration::from_secs(guest.sh("date +%s").await?.parse()?) > before);
        assert_eq!(guest.finish(&reader).await?.exit.exit_code, Some(1));
        // Nothing but the names that it had looked up leads from this address to a name.
        let greet = format!("head -c 5 </dev/tcp/{address}/{ECHO_PORT}");
        assert_eq!(guest.sh(&greet).await?, "hello");

        marks.add(&guest).await?;
        stand_by(&guest).await?;
        api.set_network(&guest, &Network::default()).await?;
        wake(&guest, vmm).await?;
        assert_eq!(guest.run(&greet).await?.stdout, "");
        assert_eq!(guest.record().await?.generation, 1);

        // Only a real restore shows that the snapshots of a woken VM are whole.
        marks.add(&guest).await?;
        stand_by(&guest).await?;
        end_by_drain(t, &guest).await?;
        guest.resume().await?;
        marks.check(&guest).await?;
        assert_eq!(adder.total(&guest).await?, 7);
        Ok(())
    })
    .await
}

async fn a_rollback_a_drain_a_restart_and_a_delete_each_end_it(t: &TestEnv) -> Result<()> {
    with_standby(t, async {
        let guest = t.sandbox().await?;
        let snapshot = guest.snapshot().await?;
        guest.write("/root/later", b"undone").await?;
        let stale = stand_by(&guest).await?;
        t.api().rollback(&guest, &snapshot.id).await?;
        guest.sh("[ ! -e /root/later ]").await?;
        wait_ended(stale).await?;

        let marks = Marks::new(&guest).await?;
        stand_by(&guest).await?;
        end_by_drain(t, &guest).await?;
        guest.resume().await?;

        // A new worker adopts a VM that was woken, and ends one that is on standby.
        let woken = stand_by(&guest).await?;
        // The pager's server is replaced meanwhile, which the VM must not notice.
        t.pager_server()?.signal(Signal::SIGKILL);
        wake(&guest, woken).await?;
        let other = t.sandbox().await?;
        stand_by(&other).await?;
        t.kill().await?;
        t.ensure_running().await?;
        other.wait_released().await?;
        retry_request(async || guest.run("true").await).await?;
        assert_eq!(guest.vm()?.vmm()?, woken);
        marks.check(&guest).await?;

        other.resume().await?;
        let deleted = stand_by(&other).await?;
        t.api().delete_sandbox(&other).await?;
        assert!(!deleted.is_alive(), "a delete was answered before its standby VM had ended");
        other.wait_released().await
    })
    .await
}

async fn collection_keeps_what_the_vm_maps_until_it_ends(t: &TestEnv) -> Result<()> {
    let chunks = || HashSet::<_>::from_iter(host::files_under(&t.path("store/chunks")));
    let collect_fully = async || {
        let is_done = async || Ok(t.api().collect().await?.live_objects == chunks().len() as u64);
        until("the store to hold only live chunks", is_done).await
    };
    with_standby(t, async {
        let guest = t.sandbox().await?;
        let (marks, earlier) = (Marks::new(&guest).await?, chunks());
        // The file fills whole chunks. Once the guest has overwritten it, only the snapshot that its
        // VM was restored from has them. The history's small chunks come and go meanwhile.
        guest.write("/root/old", &random_bytes(16 * MIB)).await?;
        guest.sh(DROP_CACHES).await?;
        stand_by(&guest).await?;
        end_by_drain(t, &guest).await?;
        let mut mapped = &chunks() - &earlier;
        mapped.retain(|chunk| chunk.metadata().is_ok_and(|it| it.len() > 256 << 10));
        guest.resume().await?;
        guest.sh("dd if=/dev/zero of=/root/old bs=1M count=16 conv=notrunc,fsync").await?;

        // The chunk cache would hide a lost chunk from the guest, so look at the store itself.
        for _ in 0..2 {
            let vmm = stand_by(&guest).await?;
            collect_fully().await?;
            assert!(mapped.is_subset(&chunks()), "collected while on standby");
            wake(&guest, vmm).await?;
            collect_fully().await?;
            assert!(mapped.is_subset(&chunks()), "collected after the resume");
        }
        assert_eq!(t.api().verify().await?.faults, []);
        marks.check(&guest).await?;

        stand_by(&guest).await?;
        end_by_drain(t, &guest).await?;
        collect_fully().await?;
        assert!(!mapped.is_subset(&chunks()), "it is kept for a VM that has ended");
        guest.resume().await?;
        marks.check(&guest).await
    })
    .await
}

async fn a_worker_killed_at_any_step_loses_and_leaks_nothing(t: &TestEnv) -> Result<()> {
    // Each step leaves a trace in the VM's directory. The first three are a suspend's.
    type Step = fn(&host::Vm, &Guest) -> bool;
    let steps: [(bool, Step); 5] = [
        (false, |vm, _| vm.dir.join("paused").exists()),
        (false, |vm, _| !vm.dir.join("record").exists()),
        (false, |vm, _| host::entries(&vm.dir.join("layers")).is_empty()),
        (true, |vm, guest| guest.vm().is_ok_and(|now| now.dir != vm.dir)),
        (true, |vm, _| !vm.dir.join("paused").exists()),
    ];
    with_standby(t, async {
        let (guest, mut marks) = (t.sandbox().await?, Marks::default());
        for (resumes, has_begun) in steps {
            // An adopted VM is never kept, so each round begins with a real restore.
            retry_request(async || guest.api().suspend(&guest).await).await?;
            end_by_drain(t, &guest).await?;
            guest.resume().await?;
            marks.add(&guest).await?;
            guest.sh("sync").await?;
            let vm = guest.vm()?;
            until("its record", async || Ok(vm.dir.join("record").exists())).await?;
            if resumes {
                stand_by(&guest).await?;
            }
            let call = async { if resumes { guest.resume().await } else { guest.suspend().await } };
            let worker = t.process()?;
            let kill = async {
                while !has_begun(&vm, &guest) {
                    tokio::task::yield_now().await;
                }
                // Some steps are shorter than the preparations for a kill.
                worker.signal(Signal::SIGSTOP);
                t.kill().await
            };
            // The call may or may not be answered.
            tokio::join!(call, kill).1?;
            t.ensure_running().await?;
            retry_request(async || guest.api().resume(&guest).await).await?;
            retry_request(async || guest.run("true").await).await?;
            marks.check(&guest).await?;
            until("one VM to be left", async || Ok(t.vms().len() == 1)).await?;
        }
        Ok(())
    })
    .await
}

async fn a_disk_only_resume_boots_and_an_unused_standby_expires(t: &TestEnv) -> Result<()> {
    with_standby(t, async {
        let guest = t.sandbox().await?;
        let (marks, stale) = (Marks::new(&guest).await?, stand_by(&guest).await?);
        guest.resume_disk_only().await?;
        guest.sh("[ ! -e /ram/mark-0 ]").await?;
        wait_ended(stale).await?;

        let stopped = stand_by(&guest).await?;
        t.restart_with_standby(3).await?;
        assert!(!stopped.is_alive());
        guest.resume().await?;
        stand_by(&guest).await?;
        guest.wait_released().await?;
        guest.resume().await?;
        marks.check_disk(&guest).await
    })
    .await
}

async fn it_goes_before_any_sandbox_when_memory_is_wanted(_: &TestEnv) -> Result<()> {
    let cgroup = MemoryCgroup::new(1200)?;
    let options = DevOptions::default().seeded().standby().wrapper(cgroup.confine());
    let (dev, small) =
        (Dev::start(options).await?, CreateSandbox::default().memory_mib(MEMORY_MIB));
    let outcome = async {
        let resting = dev.create(&small).await?;
        let (marks, standby) = (Marks::new(&resting).await?, stand_by(&resting).await?);
        let mut busy = Vec::new();
        while standby.is_alive() {
            let guest = dev.create(&small).await?;
            guest.sh(MOUNT_RAM).await?;
            guest.write("/ram/held", &random_bytes(48 * MIB)).await?;
            busy.push((guest.vm()?.vmm()?, guest));
        }
        for (vmm, guest) in busy {
            assert!(vmm.is_alive(), "a sandbox was evicted before a standby VM");
            dev.api().delete_sandbox(&guest).await?;
        }
        resting.resume().await?;
        marks.check(&resting).await
    };
    let outcome = outcome.await.with_context(|| dev.log_tail());
    outcome.and(dev.close().await)
}
