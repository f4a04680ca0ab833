//! A sandbox that takes the steps of the shipped `density` scenario when it is told to.

use std::{
    fmt, fs,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::api::{SandboxFilter, SandboxState};
use coppice_loadtest::scenario::{Action, Scenario};
use coppice_tests::{
    Dev, Guest, MemoryCgroup,
    host::{Process, status_field},
    retry_request,
};

static SCENARIO: LazyLock<Scenario> = LazyLock::new(|| {
    Scenario::shipped().find(|it| it.name == "density").expect("that scenario is shipped")
});

/// A step ran to its end, and its result is wrong. No shortage of memory excuses that.
#[derive(Debug)]
pub struct WrongResult(String);

impl fmt::Display for WrongResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the step {}", self.0)
    }
}

impl std::error::Error for WrongResult {}

pub struct Sandbox {
    pub guest: Guest,
    pub memory_mib: u32,
    /// The VMM that it started with.
    vmm: Process,
}

impl Sandbox {
    pub async fn create(dev: &Arc<Dev>, cgroup: &MemoryCgroup) -> Result<Self> {
        let record = dev.api().create_sandbox(&SCENARIO.sandbox).await?;
        // The worker may be in a cgroup namespace, so the paths that it records are of no use here.
        let is_its = |it: &Process| {
            fs::read_to_string(it.path("cgroup")).is_ok_and(|path| path.contains(&record.id))
        };
        let vmm = cgroup.processes().into_iter().find(is_its).context("a sandbox has no VMM")?;
        let sandbox = Self { guest: dev.guest(&record.id), memory_mib: record.memory_mib, vmm };
        sandbox.take_step("keep").await?;
        Ok(sandbox)
    }

    pub async fn burst(&self) -> Result<()> {
        self.take_step("burst").await
    }

    /// Resumes it if it was evicted, as soon as there is room.
    pub async fn wake(&self) -> Result<()> {
        retry_request(async || self.guest.run("true").await).await.map(drop)
    }

    pub async fn verify_and_delete(&self) -> Result<()> {
        self.wake().await?;
        self.take_step("verify").await?;
        Ok(self.guest.api().delete_sandbox(&self.guest).await?)
    }

    /// Fails if any of them has ever been suspended, or has memory in swap.
    pub async fn ensure_undisturbed(dev: &Dev, all: impl Iterator<Item = &Self>) -> Result<()> {
        let filter = SandboxFilter::default().state(SandboxState::Running);
        let running = dev.api().sandboxes(&filter).await?;
        for Self { guest, vmm, .. } in all {
            if !vmm.is_alive() || !running.iter().any(|it| it.id == guest.id()) {
                let record = guest.record().await?;
                let reason = record.reason.map_or("no reason".into(), |it| it.code);
                bail!("a sandbox lost its VM, and is {} with {reason}", record.state);
            }
            ensure!(status_field(&vmm.path("status"), "VmSwap")? == "0", "a sandbox was swapped");
        }
        Ok(())
    }

    async fn take_step(&self, name: &str) -> Result<()> {
        let step = SCENARIO.steps.iter().find(|step| step.name == name);
        let Action::Command(script) = &step.context("the scenario lacks a step")?.action else {
            bail!("the scenario's step {name} is not a command");
        };
        let result = self.guest.run(&script.run.replace("{{token}}", self.guest.id())).await?;
        let output = result.stdout.trim_end();
        let code = result.exit_code.with_context(|| format!("the step {name} was cut short"))?;
        if code != script.exit_code || script.expect.as_ref().is_some_and(|it| it != output) {
            let errors = &result.stderr;
            bail!(WrongResult(format!("{name} exited with {code}, {output:?} and {errors:?}")));
        }
        Ok(())
    }
}
