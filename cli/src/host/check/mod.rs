//! `coppice check`: proves with real sandboxes that a worker's host saves and restores them.
//!
//! It runs a `coppice dev` of its own with the worker's settings, once for each release of the VMM.
//! So it needs no fleet, and shares only the cache of templates with a worker that is running.

mod cluster;
mod scenario;

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::{ArgMatches, Command, FromArgMatches};
use coppice_worker::Vmm;
use tokio::time::timeout;

use self::cluster::Cluster;
use super::{config_file::ConfigFile, data_dir::DataDir, signals::Signals, worker::WorkerOptions};
use crate::output;

const DIR_NAME: &str = "coppice-check";
/// Allows for building the guest kernel and the `base` template, if the cache lacks them.
const TIME_LIMIT: Duration = Duration::from_mins(45);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    /// The worker's data directory. The check uses a separate directory on the same filesystem
    #[arg(long, value_name = "DIR", env = "COPPICE_DATA_DIR")]
    #[arg(default_value = "/var/lib/coppice-worker")]
    data_dir: PathBuf,
    /// The VMM: `firecracker`, or `qemu` for emulation
    #[arg(long, env = "COPPICE_VMM", default_value = "firecracker")]
    vmm: Vmm,
    #[command(flatten)]
    options: WorkerFlags,
}

pub async fn run(Args { file, data_dir, vmm, options }: Args) -> Result<()> {
    let mut signals = Signals::catch()?;
    let data_dir = std::path::absolute(data_dir)?;
    let parent = data_dir.ancestors().find(|dir| dir.is_dir()).unwrap_or(&data_dir);
    // The name is fixed, so that a check clears away what a killed one has left.
    let work_dir =
        DataDir::open(&parent.join(DIR_NAME)).with_context(|| file.setting("data_dir"))?;
    let cluster_dir = work_dir.path().join("dev");

    let outcome = async {
        for release in options.releases() {
            let name = release.map_or_else(|| vmm.name().into(), |dir| dir.display().to_string());
            let mut flags = options.flags.clone();
            flags.push(flag("vmm", vmm.name()));
            flags.extend(release.map(|dir| flag("vmm-dirs", dir)));
            output::note(format_args!("checking {name}"));
            let class = check(Cluster::new(&cluster_dir, flags), &mut signals).await;
            let class = class.with_context(|| format!("the check of {name} failed"))?;
            output::line(format_args!("ok: {name} saves and restores sandboxes of class {class}"))?;
        }
        Ok(())
    };
    let outcome = outcome.await;
    if cluster::has_vms(&cluster_dir) {
        let left = format!("VMs are left in {}; the next check ends them", cluster_dir.display());
        return outcome.and(Err(anyhow!("a sandbox could not be deleted"))).context(left);
    }
    outcome.and(fs::remove_dir_all(work_dir.path()).context("removing the check's folder"))
}

/// Returns the snapshot class that was checked.
async fn check(mut cluster: Cluster, signals: &mut Signals) -> Result<String> {
    let client = cluster.start().await?;
    let outcome = tokio::select! {
        done = timeout(TIME_LIMIT, scenario::run(&client)) => {
            done.context("it took too long").flatten().map_err(|error| cluster.with_log(&error))
        }
        _ = signals.next() => Err(anyhow!("it was interrupted")),
    };
    let closed = cluster.close().await;
    outcome.and_then(|class| closed.map(|()| class))
}

/// The settings of [`WorkerOptions`], kept as flags to pass on.
struct WorkerFlags {
    flags: Vec<OsString>,
    vmm_dirs: Vec<PathBuf>,
}

impl WorkerFlags {
    /// `None` stands for the release on the `PATH`.
    fn releases(&self) -> impl Iterator<Item = Option<&Path>> {
        let given = self.vmm_dirs.iter().map(|dir| Some(dir.as_path()));
        given.chain(self.vmm_dirs.is_empty().then_some(None))
    }
}

impl clap::Args for WorkerFlags {
    fn augment_args(command: Command) -> Command {
        WorkerOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        WorkerOptions::augment_args_for_update(command)
    }
}

impl FromArgMatches for WorkerFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let (mut flags, mut vmm_dirs) = (Vec::new(), Vec::new());
        for arg in <Self as clap::Args>::augment_args(Command::new("")).get_arguments() {
            let values = matches.get_raw(arg.get_id().as_str()).into_iter().flatten();
            match arg.get_long().unwrap_or_default() {
                "vmm-dirs" => vmm_dirs.extend(values.map(PathBuf::from)),
                // A standby VM would serve the resume, which must prove a restore.
                "standby-s" => flags.push(flag("standby-s", "0")),
                name => flags.extend(values.map(|value| flag(name, value))),
            }
        }
        Ok(Self { flags, vmm_dirs })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

fn flag(name: &str, value: impl Into<OsString>) -> OsString {
    OsString::from_iter([format!("--{name}=").into(), value.into()])
}
