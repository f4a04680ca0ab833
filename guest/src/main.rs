//! Init and agent inside the VM.
//!
//! Both are one process, PID 1, which neither root's signals nor the OOM killer can end. It serves
//! from one thread, because every thread hop shows under emulation; only file work and volumes
//! leave it.

mod activity;
mod commands;
mod control;
mod defaults;
mod failure;
mod files;
mod free_blocks;
mod host_files;
mod image_setup;
mod init;
mod layers;
mod memory;
mod modules;
mod outbound;
mod server;
mod trust;
mod tunnel;
mod usage;
mod user;
mod volumes;
mod watchers;
mod workspace;

use std::{convert::Infallible, process::ExitCode};

use anyhow::{Context, Result, bail};

use crate::commands::{Budget, Cgroups, Commands};

fn main() -> ExitCode {
    if std::process::id() != 1 {
        if modules::is_modprobe() {
            return modules::modprobe();
        }
        eprintln!("coppice-guest is the init of a Coppice VM, and runs only as process 1");
        return ExitCode::FAILURE;
    }
    let Err(error) = run();
    init::fail(&error)
}

fn run() -> Result<Infallible> {
    init::boot()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    runtime.block_on(async {
        let listeners = init::connect().await?;
        let budget = Budget::of_this_machine().context("cannot read the guest's size")?;
        let cgroups = Cgroups::create(&budget).context("cannot set up cgroups")?;
        let commands = Commands::new(&budget, Some(cgroups)).context("cannot take commands")?;
        tokio::spawn(memory::reclaim_when_idle(commands.clone()));
        server::serve(listeners, commands).await?;
        bail!("the agent's server stopped")
    })
}
