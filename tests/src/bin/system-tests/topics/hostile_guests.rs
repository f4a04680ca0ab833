//! Whatever a guest does to itself, requests end, its record tells, and the worker is unharmed.

use anyhow::{Context, Result};
use coppice_client::{
    Code,
    api::{ExitReason, RunCommand, SandboxState},
};
use coppice_tests::{Guest, eventually, host, until};
use nix::sys::signal::Signal;

use crate::{
    fixtures::{MIB, Marks, assert_mentions, assert_refused, random_bytes, with_bounded_memory},
    test_env::TestEnv,
};

cases! {
    a_full_disk_fails_the_writer_and_not_the_agent,
    full_memory_kills_the_command_and_not_the_agent,
    commands_work_with_the_network_down_or_filtered,
    killing_every_process_spares_the_agent,
    a_panic_fails_the_sandbox_and_keeps_what_was_flushed.brief(),
    a_power_off_fails_the_sandbox,
    an_emergency_restart_is_the_guests_doing,
    a_killed_vmm_fails_the_sandbox_and_keeps_only_its_disk,
    a_stopped_vmm_can_be_deleted,
    a_silent_agent_fails_the_request_and_the_record_says_so.full(),
    an_agent_that_answers_nonsense_fails_only_its_own_requests,
    a_console_flood_is_bounded.alone(),
}

const SABOTAGE: &str = include_str!("hostile_guests.py");

/// Runs a script that ends the guest. The request may fail, but must not hang.
async fn crash_with(guest: &Guest, script: &str) {
    if let Ok(result) = guest.run(&format!("{script}; sleep 30000")).await {
        assert_eq!(result.reason, Some(ExitReason::Lost), "{result:?}");
    }
}

async fn a_full_disk_fails_the_writer_and_not_the_agent(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    for folder in ["/root", "/tmp", "/dev/shm"] {
        // Reserving blocks fills a disk without the time that writing them takes.
        let fill = format!("cd {folder}; fallocate -l 2T a; head -c 300M /dev/zero > b");
        assert_mentions(&guest.run(&fill).await?.stderr, "No space left");
        let more = format!("{folder}/more");
        assert_refused(api.write_file(&guest, &more, random_bytes(4 * MIB)).await, Code::DiskFull);
        api.remove_file(&guest, format!("{folder}/a")).await?;
        api.remove_file(&guest, format!("{folder}/b")).await?;
        guest.sh("sync").await?;
        guest.write(&more, b"fits").await?;
    }
    Ok(())
}

async fn full_memory_kills_the_command_and_not_the_agent(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let glutton = t.api().run(&guest, &RunCommand::argv(["tail", "/dev/zero"])).await?;
    assert_eq!(glutton.reason, Some(ExitReason::Oom), "{glutton:?}");
    assert_eq!(guest.sh("echo alive").await?, "alive");
    Ok(())
}

async fn commands_work_with_the_network_down_or_filtered(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let chains = ["input", "output"].map(|hook| {
        format!("chain {hook} {{ type filter hook {hook} priority 0; policy drop; }};")
    });
    guest.sh(&format!("nft 'table inet wall {{ {} }}'", chains.join(" "))).await?;
    guest.sh("for link in $(ls /sys/class/net); do ip link set $link down; done").await?;
    // A restore makes new connections, which an old one's state cannot carry through.
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(guest.sh("echo alive").await?, "alive");
    Ok(())
}

async fn killing_every_process_spares_the_agent(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.run("kill -TERM 1; kill -STOP 1; kill -KILL 1; kill -KILL -1").await?;
    assert_eq!(guest.sh("echo alive").await?, "alive");
    Ok(())
}

async fn a_panic_fails_the_sandbox_and_keeps_what_was_flushed(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let marks = Marks::new(&guest).await?;
    crash_with(&guest, "sync; echo c > /proc/sysrq-trigger").await;
    let reason = guest.failure().await?;
    assert_eq!(reason.code, "guest_panicked", "{reason:?}");
    assert_mentions(&reason.message, "sysrq");
    assert_refused(guest.run("true").await, Code::SandboxFailed);

    guest.resume_disk_only().await?;
    marks.check_disk(&guest).await
}

async fn a_power_off_fails_the_sandbox(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    crash_with(&guest, "echo o > /proc/sysrq-trigger").await;
    let reason = guest.failure().await?;
    assert_eq!(reason.code, "guest_shut_down", "{reason:?}");
    Ok(())
}

async fn an_emergency_restart_is_the_guests_doing(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    crash_with(&guest, "echo b > /proc/sysrq-trigger").await;
    let reason = guest.failure().await?;
    assert_eq!(reason.code, "guest_shut_down", "{reason:?}");
    assert!(!reason.message.contains("vmdescription"), "{reason:?}");
    Ok(())
}

async fn a_killed_vmm_fails_the_sandbox_and_keeps_only_its_disk(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let marks = Marks::new(&guest).await?;
    guest.sh("sync").await?;
    let (vm, generation) = (guest.vm()?, guest.record().await?.generation);
    vm.vmm()?.signal(Signal::SIGKILL);
    assert_eq!(guest.failure().await?.code, "vmm_died");
    until("only the disk to be left", async || {
        let mut kept = host::entries(&vm.dir);
        kept.sort();
        Ok(vm.remains() == [&vm.dir]
            && kept == ["base", "layers", "record"].map(|name| vm.dir.join(name)))
    })
    .await?;

    assert!(guest.resume_disk_only().await?.generation > generation);
    marks.check_disk(&guest).await
}

async fn a_stopped_vmm_can_be_deleted(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.vm()?.vmm()?.signal(Signal::SIGSTOP);
    t.api().delete_sandbox(&guest).await?;
    guest.wait_released().await
}

async fn a_silent_agent_fails_the_request_and_the_record_says_so(t: &TestEnv) -> Result<()> {
    let guest = break_agent(t, "freeze").await?;
    let record = eventually("a reason", async || {
        Ok(Some(guest.record().await?).filter(|record| record.reason.is_some()))
    });
    let record = record.await?;
    assert_eq!(record.state, SandboxState::Running);
    assert_eq!(record.reason.context("no reason")?.code, "agent_unresponsive");
    Ok(())
}

async fn an_agent_that_answers_nonsense_fails_only_its_own_requests(t: &TestEnv) -> Result<()> {
    break_agent(t, "babble").await.map(drop)
}

/// Returns the guest once a request to it has failed, and a neighbour has proved unharmed.
async fn break_agent(t: &TestEnv, how: &str) -> Result<Guest> {
    let (guest, neighbour) = (t.sandbox().await?, t.sandbox().await?);
    t.api().start(&guest, &RunCommand::argv(["python3", "-Sc", SABOTAGE, how])).await?;
    let failure = eventually("a request to fail", async || Ok(guest.run("true").await.err()));
    assert_refused::<()>(Err(failure.await?), Code::AgentUnresponsive);
    assert_eq!(neighbour.sh("echo alive").await?, "alive");
    Ok(guest)
}

async fn a_console_flood_is_bounded(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let vm = guest.vm()?;
    let beside_disk = || {
        let kept = host::entries(&vm.dir).into_iter().filter(|path| !path.ends_with("layers"));
        kept.map(|path| host::bytes_under(&path)).sum::<u64>()
    };
    let before = beside_disk();
    let flood = guest.sh(r"timeout 6 tr '\0' x < /dev/zero > /dev/console; [ $? = 124 ]");
    with_bounded_memory(t, 32, flood).await?;
    assert!(beside_disk() <= before + (256 << 10), "the VM's files take {}", beside_disk());

    crash_with(&guest, "echo c > /proc/sysrq-trigger").await;
    let reason = guest.failure().await?;
    assert!(reason.message.len() < 16 << 10, "the reason has {} bytes", reason.message.len());
    assert_eq!(reason.code, "guest_panicked", "{reason:?}");
    Ok(())
}
