//! A host that runs short of memory loses no sandbox, or at worst one.

use std::{fs, process::Stdio, sync::Arc};

use anyhow::{Context, Result, ensure};
use coppice_client::api::{CreateSandbox, RunCommand, SandboxFilter, SandboxState};
use coppice_tests::{
    Dev, DevOptions, Guest, MemoryCgroup, host::Process, limit_memory, retry_request,
};
use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;

use crate::{
    fixtures::{MIB, Marks, assert_mentions, read_until},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_vm_over_its_own_limit_fails_with_a_reason_that_says_memory,
    idle_sandboxes_make_room_on_a_small_host_and_lose_nothing.qemu_only().full(),
    the_kernel_takes_one_vm_and_nothing_that_the_others_need.qemu_only().full(),
}

const HOST_MIB: u64 = 1000;

fn small() -> CreateSandbox {
    CreateSandbox::default().memory_mib(MEMORY_MIB)
}

fn oom_score_adj(process: Process) -> Result<i32> {
    Ok(fs::read_to_string(process.path("oom_score_adj"))?.trim().parse()?)
}

/// Runs `test` on a `coppice dev` that has [`HOST_MIB`] for itself, its daemons and its VMs.
async fn on_a_small_host(
    test: impl AsyncFnOnce(&Arc<Dev>, &MemoryCgroup) -> Result<()>,
) -> Result<()> {
    let cgroup = MemoryCgroup::new(HOST_MIB)?;
    let dev = Dev::start(DevOptions::default().seeded().wrapper(cgroup.confine())).await?;
    dev.delete_all(&SandboxFilter::default()).await?;
    let vital = [dev.process()?, dev.pager()?, dev.pager_server()?, dev.gateway()?];
    test(&dev, &cgroup).await.with_context(|| dev.log_tail())?;
    ensure!(vital.iter().all(|it| it.is_alive()), "one of {vital:?} was killed");
    dev.close().await
}

async fn a_vm_over_its_own_limit_fails_with_a_reason_that_says_memory(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let marks = Marks::new(&guest).await?;
    guest.sh("sync").await?;
    let vm = guest.vm()?;
    assert_eq!(oom_score_adj(vm.vmm()?)?, 1000);
    for vital in [t.process()?, t.pager()?, t.pager_server()?, t.gateway()?] {
        assert!(oom_score_adj(vital)? < 1000);
    }

    let cgroup = vm.cgroups.iter().find(|dir| dir.join("memory.stat").exists());
    let limit = vm.vmm()?.private_bytes()? + (48 << 20);
    limit_memory(cgroup.context("it has no memory cgroup")?, limit)?;
    // The VM may be dead before this is answered.
    _ = guest.start("head -c 170M /dev/zero | tail").await;
    let reason = guest.failure().await?;
    assert_eq!(reason.code, "out_of_memory");
    assert_mentions(&reason.message, "ran out of memory");
    guest.resume_disk_only().await?;
    marks.check_disk(&guest).await
}

async fn idle_sandboxes_make_room_on_a_small_host_and_lose_nothing(_: &TestEnv) -> Result<()> {
    const HELD: usize = 64 * MIB;
    on_a_small_host(async |dev, _| {
        let api = dev.api();
        assert_eq!(api.worker("dev").await?.capacity.memory_mib, 4 * HOST_MIB);

        // Together they take well over what the host has.
        let mut sandboxes = Vec::new();
        for number in 1..=12 {
            let guest =
                dev.guest(&retry_request(async || api.create_sandbox(&small()).await).await?.id);
            let program = format!(
                "held = bytes([{number}]) * {HELD}; print('ready'); input(); \
                 print(held[::4096].count({number}))"
            );
            let python = RunCommand::shell(format!("exec python3 -u -c \"{program}\""));
            let python = api.start(&guest, &python.stdin_open(true).keep_awake(false)).await?.id;
            read_until(&mut api.events(&guest, &python).await?, "ready").await?;
            sandboxes.push((guest, python));
        }
        let longest_idle = sandboxes[0].0.record().await?;
        assert_eq!(longest_idle.state, SandboxState::Suspended);
        assert_eq!(longest_idle.reason.context("it has no reason")?.code, "memory_pressure");

        // A request brings back any that is still suspended.
        for (guest, python) in sandboxes.iter().rev() {
            retry_request(async || guest.run("true").await).await?;
            api.write_stdin(guest, python, "\n").await?;
            let output = String::from_utf8(guest.finish(python).await?.stdout)?;
            assert_eq!(output, format!("ready\n{}\n", HELD / 4096));
            api.delete_sandbox(guest).await?;
        }
        Ok(())
    })
    .await
}

async fn the_kernel_takes_one_vm_and_nothing_that_the_others_need(_: &TestEnv) -> Result<()> {
    on_a_small_host(async |dev, cgroup| {
        let mut sandboxes: Vec<(Guest, Marks)> = Vec::new();
        // With `failover`, there is a fence to lose too.
        for request in [small(), small(), small().failover(true)] {
            let guest = dev.create(&request).await?;
            sandboxes.push((guest.clone(), Marks::new(&guest).await?));
        }
        // The kernel takes the largest.
        let (victim, _) = sandboxes.remove(0);
        victim.sh("head -c 100M /dev/zero > /ram/ballast").await?;
        let before = cgroup.processes();
        let dead = || Vec::from_iter(before.iter().filter(|process| !process.is_alive()));

        // Another program fills the host, and the worker is frozen so that it cannot evict in time.
        let mut hog = tokio::process::Command::new("tail");
        let mut hog = hog.stdin(Stdio::piped()).stdout(Stdio::null()).kill_on_drop(true).spawn()?;
        cgroup.add(hog.id().context("it has ended")?)?;
        let (mut input, piece) = (hog.stdin.take().context("it has no input")?, vec![0; MIB]);
        dev.process()?.signal(Signal::SIGSTOP);
        for _ in (0..HOST_MIB).take_while(|_| dead().is_empty()) {
            input.write_all(&piece).await?;
        }
        hog.kill().await?;
        dev.process()?.signal(Signal::SIGCONT);

        assert_eq!(victim.failure().await?.code, "out_of_memory");
        for (guest, marks) in &sandboxes {
            marks.check(guest).await?;
        }
        assert_eq!(dead().len(), 1, "of {before:?}, these are dead: {:?}", dead());
        Ok(())
    })
    .await
}
