//! Workers restart, fall silent, are emptied and are lost.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Code,
    api::{BranchSandbox, ChangeWorker, FateOutcome, Network, SandboxState, WorkerState},
};
use coppice_tests::{Guest, eventually, fleet::OUTSIDE, host, until};
use nix::sys::signal::Signal;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::{T, hosts, retry_request};
use crate::{
    fixtures::{Adder, MIB, Marks, assert_mentions, assert_refused, random_bytes, read_until},
    fleet_env::small,
};

cases! {
    on Fleet:
    a_suspended_sandbox_outlives_its_worker_and_that_workers_disk,
    a_drain_moves_live_processes_while_requests_wait,
    a_download_and_cold_reads_go_on_while_the_worker_is_dead,
    a_failover_vm_is_dead_before_its_successor_runs,
    a_silent_workers_sandboxes_move_only_once_it_is_declared_lost,
}

async fn a_suspended_sandbox_outlives_its_worker_and_that_workers_disk(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    // This takes both gateways to the first worker.
    let (adder, marks) = (Adder::start(&guest, 8).await?, Marks::new(&guest).await?);
    let (first, second) = hosts(t, &guest).await?;
    guest.suspend().await?;
    first.destroy().await?;

    assert_eq!(guest.resume().await?.worker.as_ref(), Some(&second.name));
    marks.check(&guest).await?;
    let branch = t.api().branch(&guest, &BranchSandbox::default()).await?;
    let copy = t.guest(&branch.items[0].id);
    adder.add(&copy, 1).await?;
    assert_eq!((adder.total(&guest).await?, adder.total(&copy).await?), (8, 9));
    marks.check(&copy).await
}

async fn a_drain_moves_live_processes_while_requests_wait(t: &T) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&small()).await?);
    let (first, second) = hosts(t, &guest).await?;
    let pinned = t.create(&small().worker_label("host", &first.name)).await?;
    let (adder, marks) = (Adder::start(&guest, 0).await?, Marks::new(&guest).await?);
    let echo = guest.start("cat").await?;
    let mut echoes = api.events(&guest, &echo).await?;

    let fates = async |dry_run| {
        let change = api.drain(&first.name, &ChangeWorker::default().dry_run(dry_run)).await?;
        let of = |guest: &Guest| change.sandboxes.iter().find(|it| it.sandbox == guest.id());
        anyhow::Ok([&guest, &pinned].map(|guest| of(guest).map(|fate| fate.outcome)))
    };
    let expected = [Some(FateOutcome::Moved), Some(FateOutcome::Stuck)];
    assert_eq!(fates(true).await?, expected);
    assert_eq!(api.worker(&first.name).await?.state, WorkerState::Ready);

    let mut sent = 0;
    let requests = async {
        while guest.record().await?.worker.as_ref() != Some(&second.name) || sent < 2 {
            adder.add(&guest, 1).await?;
            sent += 1;
        }
        anyhow::Ok(())
    };
    assert_eq!(tokio::try_join!(fates(false), requests)?.0, expected);
    assert_eq!(adder.total(&guest).await?, sent);
    marks.check(&guest).await?;
    api.write_stdin(&guest, &echo, "moved").await?;
    read_until(&mut echoes, "moved").await?;
    assert_eq!((guest.record().await?.generation, pinned.record().await?.generation), (1, 1));

    pinned.sh("true").await?;
    let placed = t.create(&small()).await?;
    assert_eq!(hosts(t, &placed).await?.0.name, second.name);
    Ok(())
}

async fn a_download_and_cold_reads_go_on_while_the_worker_is_dead(t: &T) -> Result<()> {
    let listener = t.listen_outside()?;
    listener.set_nonblocking(true)?;
    let (port, listener) = (listener.local_addr()?.port(), TcpListener::from_std(listener)?);
    let network = Network::default().allow(format!("{OUTSIDE}:{port}"));
    let guest = t.create(&small().network(network)).await?;
    let content = random_bytes(4 * MIB);
    guest.write("/root/cold", &content).await?;
    // In memory it could be among the pages that a restore fetches ahead.
    guest.resume_disk_only().await?;
    let (first, second) = hosts(t, &guest).await?;
    t.api().drain(&first.name, &ChangeWorker::default()).await?;

    let script = format!(
        "exec 3<>/dev/tcp/{OUTSIDE}/{port}; head -c {} <&3 > /tmp/got; \
         cmp /tmp/got /root/cold && printf same >&3 && echo done",
        content.len()
    );
    let events = t.api().events(&guest, &guest.start(&script).await?).await?;
    let (mut download, _) = listener.accept().await?;
    download.write_all(&content[..MIB]).await?;
    let cache = || host::bytes_under(&second.data_dir().join("worker/chunks"));
    let (vmm, cached) = (guest.vm()?.vmm()?, cache());

    second.kill().await?;
    download.write_all(&content[MIB..]).await?;
    let mut verdict = [0; 4];
    download.read_exact(&mut verdict).await?;
    assert_eq!(&verdict, b"same");
    until("the cache to show cold reads", async || Ok(cache() > cached + MIB as u64)).await?;

    second.ensure_running().await?;
    assert_eq!(events.finish().await?.stdout, b"done\n");
    assert_eq!(guest.vm()?.vmm()?, vmm);
    Ok(())
}

async fn a_failover_vm_is_dead_before_its_successor_runs(t: &T) -> Result<()> {
    let guest = t.create(&small().failover(true).checkpoint_s(3)).await?;
    let (adder, marks) = (Adder::start(&guest, 7).await?, Marks::new(&guest).await?);
    // The first may have been under way already.
    for _ in 0..2 {
        let last = guest.record().await?.last_checkpoint_at;
        // A sandbox that does nothing is not checkpointed.
        guest.write("/root/change", b"").await?;
        until("a checkpoint", async || Ok(guest.record().await?.last_checkpoint_at != last))
            .await?;
    }

    // The worker is frozen, then killed, and then its cable is pulled.
    for signal in [Some(Signal::SIGSTOP), Some(Signal::SIGKILL), None] {
        let (silent, other) = hosts(t, &guest).await?;
        let (old, generation) = (guest.vm()?.vmm()?, guest.record().await?.generation);
        match signal {
            Some(signal) => silent.process()?.signal(signal),
            None => t.connect(silent, false)?,
        }
        while !other.resources.vms().iter().any(|vm| vm.belongs_to(&guest)) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        ensure!(!old.is_alive(), "two copies live");
        let record = guest.wait_for_state(SandboxState::Running).await?;
        assert_eq!(
            (record.worker.as_ref(), record.generation),
            (Some(&other.name), generation + 1)
        );
        marks.check(&guest).await?;
        t.ensure_running().await?;
        let cleared = async || Ok(!silent.resources.vms().iter().any(|vm| vm.belongs_to(&guest)));
        until("the old copy's folder to go", cleared).await?;
    }
    assert_eq!(adder.total(&guest).await?, 7);
    Ok(())
}

async fn a_silent_workers_sandboxes_move_only_once_it_is_declared_lost(t: &T) -> Result<()> {
    let (api, now) = (t.api().patience(Duration::ZERO), ChangeWorker::default());
    let saved = t.create(&small()).await?;
    let (silent, other) = hosts(t, &saved).await?;
    let unsaved = t.create(&small().worker_label("host", &silent.name)).await?;
    let marks = Marks::new(&saved).await?;
    let snapshot = saved.snapshot().await?;
    // A copy and a child that have taken no snapshot of their own land on the same worker.
    api.cordon(&other.name, &now).await?;
    let copy = t.guest(&api.branch(&saved, &BranchSandbox::default()).await?.items[0].id);
    let child = t.create(&small().snapshot(&snapshot.id)).await?;
    api.uncordon(&other.name, &now).await?;
    assert_refused(api.declare_lost(&silent.name, &now).await, Code::Conflict);

    let vmm = saved.vm()?.vmm()?;
    t.connect(silent, false)?;
    saved.wait_for_state(SandboxState::Unreachable).await?;
    assert_refused(api.suspend(&saved).await, Code::WorkerUnreachable);
    assert!(vmm.is_alive());

    let change = api.declare_lost(&silent.name, &now).await?;
    let fate = |guest: &Guest| change.sandboxes.iter().find(|it| it.sandbox == guest.id());
    for guest in [&saved, &copy, &child, &unsaved] {
        assert_eq!(fate(guest).context("no fate")?.outcome, FateOutcome::RolledBack);
    }
    for guest in [&saved, &copy, &child] {
        let record = guest.wait_for_state(SandboxState::Running).await?;
        let recovery = record.last_recovery.context("its record tells of no recovery")?;
        assert_eq!(
            (record.worker.as_ref(), &*recovery.reason.code),
            (Some(&other.name), "worker_lost")
        );
        assert!((record.created_at..recovery.at).contains(&recovery.saved_at));
        marks.check(guest).await?;
    }

    // Its certificate is revoked, and only a new token lets it back in.
    t.connect(silent, true)?;
    assert!(!silent.ended().await?.success());
    assert_mentions(&fs::read_to_string(silent.log())?, "declared lost");
    assert!(!vmm.is_alive());
    t.give_token(silent)?;
    silent.ensure_running().await?;
    let state =
        async || retry_request(async || api.worker(&silent.name).await).await.map(|it| it.state);
    eventually("it to rejoin", async || Ok((state().await? == WorkerState::Ready).then_some(())))
        .await?;
    // No other worker has the label that it asks for, so it has waited for this one.
    unsaved.wait_for_state(SandboxState::Running).await?;
    Ok(api.delete_snapshot(&snapshot.id).await?)
}
