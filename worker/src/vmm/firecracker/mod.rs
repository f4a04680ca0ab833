//! Firecracker, unpatched and under its jailer.

mod api;
mod cpuid;
mod lag;
mod monitor;
mod version;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use coppice_proto::cluster::Class;
use firecracker_rs_sdk::{firecracker::FirecrackerOption, jailer::JailerOption};

use self::version::Version;
use super::{Driver, Files, Launch, Monitor, Vmm, name};
use crate::sys::{
    info,
    jail::{Bind, Jail},
    process::Process,
    programs,
    spawn::Program,
};

/// The jailer wants an id, but each VM has its directory to itself.
const JAIL_ID: &str = "vm";

pub struct Firecracker {
    program: PathBuf,
    jailer: PathBuf,
    version: Version,
    class: Class,
    coarse_class: Class,
}

impl Firecracker {
    pub fn find(dir: Option<&Path>) -> Result<Self> {
        let program = programs::find_in(dir, "firecracker")?;
        let jailer = programs::find_in(dir, "jailer")?;
        let version = Version::supported(&programs::first_line(&program, "--version")?)?;
        let format = programs::first_line(&program, "--snapshot-version")?;
        let format = info::series(format.trim_start_matches('v'));
        let coarse_class = Vmm::Firecracker.class(&format);
        let class = exact_class(&coarse_class, version, cpuid::host_features()?.as_deref());
        Ok(Self { program, jailer, version, class, coarse_class })
    }
}

#[async_trait]
impl Driver for Firecracker {
    fn class(&self) -> Class {
        self.class.clone()
    }

    fn coarse_class(&self) -> Class {
        self.coarse_class.clone()
    }

    fn overhead_bytes(&self) -> u64 {
        128 << 20
    }

    fn returns_freed_memory(&self) -> bool {
        self.version.takes_free_page_reports()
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
        Box::new(monitor::FirecrackerMonitor::new(process, files))
    }
}

/// The format alone does not settle what a release restores: 1.13 and 1.14 both print 8.0, and
/// cannot load each other's snapshots. So a class names the series too, as in `8.0+1.14`.
fn exact_class(coarse: &Class, version: Version, features: Option<&str>) -> Class {
    Class {
        format: format!("{}+{}", coarse.format, version.series()),
        cpu: features.map_or_else(|| coarse.cpu.clone(), |it| format!("{}-{it}", coarse.cpu)),
        ..coarse.clone()
    }
}
