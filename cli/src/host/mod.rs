//! The commands that run Coppice itself on this machine.

mod apps;
mod backups;
mod check;
pub mod config_file;
mod data_dir;
mod dev;
mod disk_reader;
mod doctor;
mod egress;
mod fence;
mod gateway;
mod heap;
mod mcp;
mod membership;
mod monitoring;
mod pager;
mod prepare;
mod registries;
mod scheduler;
mod signals;
mod values;
mod volume_server;
mod worker;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use coppice_telemetry::LogFormat;
use coppice_worker::{Vmm, cpus};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    stat::{Mode, umask},
};

use self::monitoring::TelemetryConfig;
use crate::connection::DEFAULT_DATA_DIR;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run everything on this machine, on loopback
    ///
    /// Needs root. When it is ready it writes the file `env` in its data directory, with the
    /// address and the API key. Ctrl-C or SIGTERM suspends its sandboxes, and the next start can
    /// resume them.
    Dev(Box<dev::Args>),
    /// Run one of a fleet's schedulers
    ///
    /// On SIGTERM it transfers leadership to another scheduler, and then stops.
    Scheduler(Box<scheduler::Args>),
    /// Host a fleet's sandboxes on this machine
    ///
    /// Needs root. SIGTERM moves or suspends its sandboxes, and then stops it. SIGHUP stops it and
    /// leaves them running, for its next start to adopt.
    Worker(Box<worker::Args>),
    /// Serve a fleet's API
    Gateway(Box<gateway::Args>),
    /// Check that this host can run sandboxes, and show how to fix what is missing
    Doctor(doctor::Args),
    /// Test snapshot and restore on this host with real sandboxes
    ///
    /// Needs root. Give it a worker's --config; it uses only the keys listed below. On each VMM
    /// release it writes data, snapshots, restores, branches and compares the results. It uses
    /// neither the fleet nor its bucket, can run beside the worker, and leaves nothing behind.
    Check(Box<check::Args>),
    /// Build the guest kernel and built-in templates' disks now, rather than on first use
    ///
    /// Needs root, and access to Debian's package archive. It starts no VM.
    Prepare(prepare::Args),
    /// Serve images to VMMs. A worker starts this automatically.
    #[command(hide = true)]
    Pager(pager::Args),
    /// Run the egress gateway. A worker starts this automatically.
    #[command(hide = true)]
    Egress(egress::Args),
    /// Kill `failover` sandboxes when their lease expires. A worker starts this automatically.
    #[command(hide = true)]
    Fence(fence::Args),
    /// Read files from a stored disk, with no privilege. A worker starts this automatically.
    #[command(hide = true)]
    DiskReader(disk_reader::Args),
    /// Serve volumes to guests, with no privilege. A worker starts this automatically.
    #[command(hide = true)]
    VolumeServer(volume_server::Args),
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Dev(args) => serve(args.telemetry(), dev::run(*args)),
            Self::Scheduler(args) => serve(args.telemetry(), scheduler::run(*args)),
            Self::Worker(args) => serve(args.telemetry(), worker::run(*args)),
            Self::Gateway(args) => serve(args.telemetry(), gateway::run(*args)),
            Self::Fence(args) => serve(TelemetryConfig::inherited(), fence::run(args)),
            Self::DiskReader(args) => disk_reader::run(&args).map(|()| ExitCode::SUCCESS),
            Self::VolumeServer(args) => {
                serve(TelemetryConfig::inherited(), volume_server::confine(args)?.serve())
            }
            Self::Doctor(args) => doctor::run(&args),
            Self::Check(args) => serve(TelemetryConfig::default(), check::run(*args)),
            Self::Prepare(args) => serve(TelemetryConfig::default(), prepare::run(args)),
            Self::Pager(args) => serve(TelemetryConfig::inherited(), pager::run(args)),
            Self::Egress(args) => {
                TelemetryConfig::inherited().start()?;
                egress::run(args).map(|()| ExitCode::SUCCESS)
            }
        }
    }
}

/// The host settings that `dev` uses and `doctor` checks.
#[derive(clap::Args)]
struct HostArgs {
    /// The data directory, which holds sandboxes, snapshots and keys
    #[arg(long, value_name = "DIR", env = "COPPICE_DATA_DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// The VMM: `firecracker`, or `qemu` for emulation [default: firecracker if KVM is usable]
    #[arg(long, env = "COPPICE_VMM")]
    vmm: Option<Vmm>,
}

impl HostArgs {
    fn vmm(&self) -> Vmm {
        self.vmm.unwrap_or_else(Vmm::best)
    }
}

#[derive(clap::Args)]
struct VmmDirs {
    /// Directories that each hold one VMM release. New sandboxes use the first. The others restore
    /// the snapshots that were taken with them [default: the VMM on the PATH]
    #[arg(long, value_name = "DIR", env = "COPPICE_VMM_DIRS", value_delimiter = ',')]
    vmm_dirs: Vec<PathBuf>,
}

#[derive(clap::Args)]
struct CacheDir {
    /// The cache directory for the guest kernel and the built-in templates' disks
    #[arg(long, value_name = "DIR", env = "COPPICE_CACHE_DIR")]
    #[arg(default_value = "/var/cache/coppice")]
    cache_dir: PathBuf,
}

impl CacheDir {
    fn absolute(self) -> Result<PathBuf> {
        Ok(std::path::absolute(self.cache_dir)?)
    }
}

const EMULATION_NOTICE: &str = "sandboxes are emulated by QEMU, about 20 times slower than on \
    Firecracker; this is for trying and testing, not for hostile code";

fn serve(telemetry: TelemetryConfig, role: impl Future<Output = Result<()>>) -> Result<ExitCode> {
    // sudo passes on a stricter umask, which would hide the kernel from VMMs and `env` from users.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    // Each connection and each VM takes descriptors, and services start with few.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    heap::trim_regularly()?;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.enable_all().max_blocking_threads(blocking_threads(cpus())).build()?;
    let format = telemetry.format;
    let exporter = runtime.block_on(async { telemetry.start() })?;
    let outcome = runtime.block_on(role);
    if let Some(exporter) = exporter {
        exporter.finish();
    }
    // Do not wait for blocking tasks, since nothing needs their results any more.
    runtime.shutdown_background();
    match outcome {
        Err(error) if format == LogFormat::Json => {
            tracing::error!("{error:#}");
            Ok(ExitCode::FAILURE)
        }
        outcome => outcome.map(|()| ExitCode::SUCCESS),
    }
}

/// Each restore and snapshot holds blocking threads while it waits for the disk or the store, and a
/// larger host runs more of those at once. Threads are started only as they are needed.
fn blocking_threads(cpus: usize) -> usize {
    (cpus * 32).max(512)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocking_threads_follow_the_cpus() {
        assert_eq!([2, 64].map(blocking_threads), [512, 2048]);
    }
}
