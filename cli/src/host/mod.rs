//! The commands that run Coppice itself on this machine.

mod backups;
mod check;
pub mod config_file;
mod data_dir;
mod dev;
mod doctor;
mod egress;
mod fence;
mod gateway;
mod membership;
mod monitoring;
mod pager;
mod prepare;
mod scheduler;
mod signals;
mod values;
mod worker;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use coppice_telemetry::LogFormat;
use coppice_worker::Vmm;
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
    /// Needs root. When it is ready it writes the file `env` in its data folder, with the address
    /// and the API key. Ctrl-C or SIGTERM suspends its sandboxes, and the next start can resume
    /// them.
    Dev(Box<dev::Args>),
    /// Be one of a fleet's schedulers
    ///
    /// SIGTERM hands leadership to another, and stops it.
    Scheduler(Box<scheduler::Args>),
    /// Host a fleet's sandboxes on this machine
    ///
    /// Needs root. SIGTERM moves or suspends its sandboxes, and then stops it. SIGHUP stops it and
    /// leaves them running, for its next start to adopt.
    Worker(Box<worker::Args>),
    /// Serve a fleet's API
    Gateway(Box<gateway::Args>),
    /// Name what this host lacks for running sandboxes, and how to get it
    Doctor(doctor::Args),
    /// Prove with real sandboxes that this host saves and restores them
    ///
    /// Needs root. Give it a worker's --config, of which it uses the keys below. It writes,
    /// snapshots, restores, branches and compares on each release of the VMM. It uses neither the
    /// fleet nor its bucket, can run beside the worker, and leaves nothing behind.
    Check(Box<check::Args>),
    /// Make the guest kernel and built-in templates' disks now, rather than at their first use
    ///
    /// Needs root, and Debian's archive. It starts no VM.
    Prepare(prepare::Args),
    /// Serve images to VMMs. A worker starts this by itself.
    #[command(hide = true)]
    Pager(pager::Args),
    /// Be the sandboxes' way out. A worker starts this by itself.
    #[command(hide = true)]
    Egress(egress::Args),
    /// End `failover` sandboxes when their lease does. A worker starts this by itself.
    #[command(hide = true)]
    Fence(fence::Args),
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Dev(args) => serve(args.telemetry(), dev::run(*args)),
            Self::Scheduler(args) => serve(args.telemetry(), scheduler::run(*args)),
            Self::Worker(args) => serve(args.telemetry(), worker::run(*args)),
            Self::Gateway(args) => serve(args.telemetry(), gateway::run(*args)),
            Self::Fence(args) => serve(TelemetryConfig::inherited(), fence::run(args)),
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

/// What `dev` uses of a host, and so what `doctor` examines.
#[derive(clap::Args)]
struct HostArgs {
    /// Where sandboxes, snapshots and keys are kept
    #[arg(long, value_name = "DIR", env = "COPPICE_DATA_DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// `firecracker`, or `qemu` to emulate [default: firecracker where KVM is usable]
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
    /// Folders that each hold a release of the VMM. New sandboxes use the first, and the others
    /// restore the snapshots that they took [default: the one on the PATH]
    #[arg(long, value_name = "DIR", env = "COPPICE_VMM_DIRS", value_delimiter = ',')]
    vmm_dirs: Vec<PathBuf>,
}

#[derive(clap::Args)]
struct CacheDir {
    /// Where the guest kernel and the built-in templates' disks are kept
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
    let (runtime, format) = (tokio::runtime::Runtime::new()?, telemetry.format);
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
