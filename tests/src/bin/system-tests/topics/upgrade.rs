//! A fleet that runs a real build of the last release is upgraded to this one, node by node.

use std::{path::Path, process::Stdio, sync::Arc};

use anyhow::{Context, Result, ensure};
use coppice_client::api::{CreateSandbox, SandboxState};
use coppice_mesh::Role;
use coppice_tests::{
    Guest, Settings,
    fleet::{Fleet, FleetSpec},
};

use crate::{
    fixtures::{Adder, Marks, assert_mentions},
    fleet_env::small,
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    the_last_release_is_upgraded_node_by_node_and_loses_nothing.alone().qemu_only().full(),
}

async fn the_last_release_is_upgraded_node_by_node_and_loses_nothing(_: &TestEnv) -> Result<()> {
    let released = Settings::get().released_binary.as_deref();
    let released = released.context("COPPICE_TEST_RELEASED_BINARY is not set")?;
    let fleet = Fleet::start(FleetSpec { binary: released.into(), ..FleetSpec::default() }).await?;
    upgrade(&fleet, &OldCli { binary: released, fleet: &fleet })
        .await
        .with_context(|| fleet.log_tail())?;
    fleet.close().await
}

async fn upgrade(fleet: &Arc<Fleet>, cli: &OldCli<'_>) -> Result<()> {
    let running = Workload::start(fleet.create(&small()).await?).await?;
    let suspended = Workload::start(fleet.create(&small()).await?).await?;
    let snapshot = suspended.guest.snapshot().await?;
    suspended.guest.suspend().await?;
    let vmm = running.guest.vm()?.vmm()?;

    // The order of `upgrade.yml`.
    for role in [Role::Scheduler, Role::Gateway, Role::Worker] {
        for node in fleet.all(role) {
            node.upgrade().await?;
            fleet.ensure_running().await?;
            running.guest.wait_for_state(SandboxState::Running).await?;
            let echoed = cli.run(&["exec", &running.guest, "--", "echo", &node.name]).await?;
            assert_eq!(echoed, node.name);
        }
        cli.use_a_sandbox().await.with_context(|| format!("after the last {role}'s upgrade"))?;
    }

    assert!(vmm.is_alive(), "the running sandbox was restarted");
    assert_eq!(running.guest.record().await?.checkpoint_s, Some(300));
    running.guest.suspend().await?;
    for workload in [&running, &suspended] {
        workload.guest.resume().await?;
        workload.check(&workload.guest).await?;
    }
    suspended.check(&fleet.create(&CreateSandbox::default().snapshot(&snapshot.id)).await?).await?;
    cli.run(&["cluster", "verify"]).await?;

    // The guest still runs the release's agent, which does not sync an upload by itself.
    running.guest.write("/root/uploaded", b"just now").await?;
    let worker = fleet.node(&running.guest.record().await?.worker.context("it has no worker")?)?;
    worker.kill().await?;
    worker.cut_power();
    fleet.ensure_running().await?;
    running.guest.failure().await?;
    running.guest.resume_disk_only().await?;
    assert_eq!(running.guest.read("/root/uploaded").await?, b"just now");
    Ok(())
}

/// A sandbox with state in a process, in memory and on its disk.
struct Workload {
    guest: Guest,
    adder: Adder,
    marks: Marks,
}

impl Workload {
    const SUM: u32 = 7;

    async fn start(guest: Guest) -> Result<Self> {
        let (adder, marks) = (Adder::start(&guest, Self::SUM).await?, Marks::new(&guest).await?);
        Ok(Self { guest, adder, marks })
    }

    /// Checks the sandbox itself, or a copy of it.
    async fn check(&self, guest: &Guest) -> Result<()> {
        assert_eq!(self.adder.total(guest).await?, Self::SUM);
        self.marks.check(guest).await
    }
}

/// The last release's command line.
struct OldCli<'a> {
    binary: &'a Path,
    fleet: &'a Fleet,
}

impl OldCli<'_> {
    /// Returns its stdout, trimmed.
    async fn run(&self, args: &[&str]) -> Result<String> {
        let mut command = tokio::process::Command::new(self.binary);
        command.env("COPPICE_URL", self.fleet.url()).env("COPPICE_API_KEY", self.fleet.key());
        let output = command.args(args).stdin(Stdio::null()).kill_on_drop(true).output().await?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "coppice {args:?} failed: {stderr}");
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    async fn use_a_sandbox(&self) -> Result<()> {
        let id = &*self.run(&["create", "--memory", &MEMORY_MIB.to_string()]).await?;
        self.run(&["exec", id, "--", "sh", "-c", "echo kept >/dev/shm/note"]).await?;
        self.run(&["suspend", id]).await?;
        assert_mentions(&self.run(&["ls"]).await?, id);
        self.run(&["resume", id]).await?;
        assert_eq!(self.run(&["exec", id, "--", "cat", "/dev/shm/note"]).await?, "kept");
        self.run(&["cluster", "status"]).await?;
        self.run(&["rm", id]).await.map(drop)
    }
}
