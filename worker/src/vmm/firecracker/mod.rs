//! Firecracker, unpatched and under its jailer.

mod api;
mod lag;
mod monitor;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use coppice_proto::cluster::Class;
use firecracker_rs_sdk::{firecracker::FirecrackerOption, jailer::JailerOption};

use super::{Driver, Files, Launch, Monitor, Vmm, name};
use crate::{
    jail::{Bind, Jail, Process, Program},
    preflight,
};

/// The jailer wants an id, but each VM has its folder to itself.
const JAIL_ID: &str = "vm";

pub struct Firecracker {
    program: PathBuf,
    jailer: PathBuf,
    class: Class,
}

impl Firecracker {
    pub fn find(dir: Option<&Path>) -> Result<Self> {
        let program = preflight::program_in(dir, "firecracker")?;
        let jailer = preflight::program_in(dir, "jailer")?;
        check_release(&preflight::first_line(&program, "--version")?)?;
        let format = preflight::first_line(&program, "--snapshot-version")?;
        let format = preflight::series(format.trim_start_matches('v'));
        Ok(Self { program, jailer, class: preflight::class(Vmm::Firecracker, &format) })
    }
}

#[async_trait]
impl Driver for Firecracker {
    fn class(&self) -> Class {
        self.class.clone()
    }

    fn overhead_bytes(&self) -> u64 {
        128 << 20
    }

    async fn spawn(&self, jail: Jail, launch: &Launch) -> Result<Process> {
        let mut binds = launch.binds();
        binds.push(Bind::read_only(name::MEMORY, &launch.memory));
        binds.push(Bind::writable(name::CHANGES, &launch.files.changes));

        let mut firecracker = FirecrackerOption::new(&self.program);
        firecracker.api_sock(name::SOCKET).level("Error");
        let id = usize::try_from(jail.slot.uid())?;
        let command = JailerOption::new(&self.jailer, &self.program, JAIL_ID, id, id)
            .chroot_base_dir(Some(&jail.mount_point))
            .firecracker_option(Some(&firecracker))
            .build_cmd()?;
        let jailer = Program::new(&command, File::open("/dev/null")?)?;

        // Where the jailer will look, and then change root to.
        let program = self.program.file_name().context("Firecracker's path has no file name")?;
        let root = jail.mount_point.join(program).join(JAIL_ID).join("root");
        jail.spawn(root, binds, |_| Ok(jailer)).await
    }

    fn monitor(&self, process: Process, files: Files) -> Box<dyn Monitor> {
        Box::new(monitor::FirecrackerMonitor { process, lag: lag::Lag(files.lag) })
    }
}

/// Takes the first line of `firecracker --version`.
fn check_release(banner: &str) -> Result<()> {
    let version = banner.rsplit_once('v').map_or("", |(_, version)| version);
    let parts: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    match parts[..] {
        [1, 14, 0 | 1] => bail!("{banner} corrupts snapshots of guests with more than 3 GiB"),
        [1, minor, _] if minor >= 12 => Ok(()),
        _ => bail!("{banner} is not supported; Coppice needs a 1.x release from 1.12 on"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_that_are_too_old_or_corrupt_snapshots_are_refused() {
        for good in ["v1.12.1", "v1.14.2", "v1.16.0"] {
            assert!(check_release(&format!("Firecracker {good}")).is_ok(), "{good}");
        }
        for bad in ["v1.11.0", "v1.14.0", "v1.14.1", "v2.0.0", ""] {
            assert!(check_release(&format!("Firecracker {bad}")).is_err(), "{bad}");
        }
    }
}
