//! The two VMMs behind one trait. A driver is given paths to images, and knows nothing of storage.

mod balloon;
mod disk_limits;
mod firecracker;
mod overlay;
mod page_diff;
mod pagemap;
mod qemu;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use coppice_proto::cluster::{Class, Size};

pub use self::{disk_limits::DiskLimits, overlay::Overlay, pagemap::MemoryMap};
use crate::sys::{
    info,
    jail::{Bind, Jail},
    process::Process,
};

/// `panic=-1` makes a panic end the VMM at once.
const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 pci=off";

/// Names inside a jail. Snapshots record some of them, so they never change.
mod name {
    pub const SOCKET: &str = "coppice-vmm.sock";
    pub const KERNEL: &str = "kernel";
    pub const INITRD: &str = "initrd";
    pub const DISK: &str = "disk";
    pub const MEMORY: &str = "memory";
    pub const DEVICES: &str = "devices";
    pub const CHANGES: &str = "changes";
    pub const CONSOLE: &str = "console";
}

/// Which VMM a worker runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Vmm {
    Firecracker,
    /// Emulated, for trying and testing on a machine without virtualisation.
    Qemu,
}

impl Vmm {
    /// Firecracker where KVM is usable, else emulated QEMU.
    pub fn best() -> Self {
        if info::kvm().is_ok() { Self::Firecracker } else { Self::Qemu }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        }
    }

    /// The class of the snapshots that this host takes with this VMM.
    fn class(self, format: &str) -> Class {
        Class {
            arch: std::env::consts::ARCH.into(),
            vmm: self.name().into(),
            format: format.into(),
            cpu: ["vendor_id", "cpu family", "model"].map(info::cpu_field).join("-"),
            kernel: info::kernel_series(),
        }
    }

    /// A driver for each class that one release restores. The first is the one to boot guests with.
    fn drivers(self, dir: Option<&Path>) -> Result<Vec<Arc<dyn Driver>>> {
        Ok(match self {
            Self::Firecracker => vec![Arc::new(firecracker::Firecracker::find(dir)?)],
            Self::Qemu => {
                let qemu = qemu::Qemu::find(dir)?;
                vec![Arc::new(qemu.with_balloon()), Arc::new(qemu)]
            }
        })
    }
}

/// The releases of a VMM that a host has. Each restores memory of its own class alone.
pub struct Releases {
    /// The release that boots guests, and so sets the class of new snapshots.
    pub current: Arc<dyn Driver>,
    older: Vec<Arc<dyn Driver>>,
}

impl Releases {
    /// Those in `dirs`, the first of which is current, or else the one on the `PATH`.
    pub fn find(vmm: Vmm, dirs: &[PathBuf]) -> Result<Self> {
        let mut drivers = vmm.drivers(dirs.first().map(PathBuf::as_path))?;
        for dir in dirs.iter().skip(1) {
            drivers.extend(vmm.drivers(Some(dir))?);
        }
        Ok(Self { current: drivers.remove(0), older: drivers })
    }

    /// The classes that this host restores besides the current one.
    pub fn older_classes(&self) -> Vec<Class> {
        let mut classes = Vec::new();
        for class in self.all().flat_map(|driver| [driver.class(), driver.coarse_class()]) {
            if class != self.current.class() && !classes.contains(&class) {
                classes.push(class);
            }
        }
        classes
    }

    pub fn restoring(&self, class: &Class) -> Result<&Arc<dyn Driver>> {
        // Of two releases with one coarse class, the one that the host had first made the snapshot.
        let coarse = || self.all().rfind(|it| it.coarse_class() == *class);
        let found = self.all().find(|it| it.class() == *class).or_else(coarse);
        found.with_context(|| format!("it is of class {class}, not {}", self.current.class()))
    }

    fn all(&self) -> impl DoubleEndedIterator<Item = &Arc<dyn Driver>> {
        [&self.current].into_iter().chain(&self.older)
    }
}

impl FromStr for Vmm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = [Self::Firecracker, Self::Qemu].into_iter().find(|vmm| vmm.name() == text);
        found.ok_or_else(|| "expected `firecracker` or `qemu`".to_owned())
    }
}

#[async_trait]
pub trait Driver: Send + Sync {
    fn class(&self) -> Class;

    /// The class that the first release of Coppice gave to this VMM's snapshots on this host.
    fn coarse_class(&self) -> Class {
        self.class()
    }

    /// The memory that the VMM needs beside the guest's.
    fn overhead_bytes(&self) -> u64;

    /// Whether the guests that it boots return the memory that they free.
    fn returns_freed_memory(&self) -> bool;

    /// Starts the VMM's process.
    async fn spawn(&self, jail: Jail, launch: &Launch) -> Result<Process>;

    /// Controls a VMM, which an earlier worker process may have spawned.
    fn monitor(&self, process: Process, files: Files) -> Box<dyn Monitor>;
}

#[async_trait]
pub trait Monitor: Send + Sync {
    /// Boots or restores the guest of a VMM that was just spawned.
    async fn start(&mut self, launch: &Launch) -> Result<()>;

    /// Does the part of a start that the guest's first steps need not wait for.
    async fn finish_start(&mut self, _: &Launch) -> Result<()> {
        Ok(())
    }

    /// Like `resume`, this succeeds if the guest is in that state already.
    async fn pause(&mut self) -> Result<()>;

    async fn resume(&mut self) -> Result<()>;

    /// Writes a paused guest's device state to [`Files::devices`], and lays pages of its memory
    /// over what [`Files::changes`] holds.
    ///
    /// Returns the byte ranges that the guest has [freed](balloon) and not used again, whatever
    /// that file and earlier saves hold there. Each save names them afresh.
    async fn save(&mut self, pages: Pages) -> Result<Vec<Range<u64>>>;
}

/// The pages that a save must include.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    /// Those changed since the last save, or since the start.
    Changed,
    /// All that may have changed since the start, because an earlier save's outcome is unknown.
    All,
}

/// The files that a VMM and its monitor write.
#[derive(Clone, Debug)]
pub struct Files {
    pub devices: PathBuf,
    /// Sparse and as long as the guest's memory. A page of zeros is data; a hole is no change.
    pub changes: PathBuf,
    pub console: PathBuf,
    /// Only the monitor writes this file. It is never in the jail.
    pub lag: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub size: Size,
    pub disk: PathBuf,
    pub disk_limits: DiskLimits,
    /// Mapped privately, and never written. For a boot it holds zeros.
    pub memory: PathBuf,
    /// What a restored guest has in place of some pages of `memory`.
    pub overlay: Option<Overlay>,
    pub files: Files,
    /// Without these, the guest is restored from `memory` and [`Files::devices`].
    pub boot: Option<BootFiles>,
}

#[derive(Clone, Debug)]
pub struct BootFiles {
    pub kernel: PathBuf,
    pub initrd: PathBuf,
}

impl Launch {
    /// What both VMMs need in their jail.
    fn binds(&self) -> Vec<Bind> {
        let mut binds = vec![
            Bind::writable(name::DISK, &self.disk),
            Bind::writable(name::DEVICES, &self.files.devices),
        ];
        if let Some(BootFiles { kernel, initrd }) = &self.boot {
            binds.push(Bind::read_only(name::KERNEL, kernel));
            binds.push(Bind::read_only(name::INITRD, initrd));
        }
        binds
    }
}

fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    /// Fake Firecrackers that only print their version and their snapshot format.
    fn releases(versions: &[(&str, &str)]) -> Releases {
        let root = tempfile::tempdir().unwrap();
        let install = |(version, format): &(&str, &str)| {
            let dir = root.path().join(version);
            fs::create_dir(&dir).unwrap();
            let script = format!(
                "#!/bin/sh\n[ $1 = --version ] && echo Firecracker v{version} || echo v{format}.0"
            );
            fs::write(dir.join("jailer"), script).unwrap();
            // A program that this process wrote could still be open in another test's fork.
            let mut copy = Command::new("install");
            assert!(
                copy.current_dir(&dir).args(["jailer", "firecracker"]).status().unwrap().success()
            );
            dir
        };
        Releases::find(Vmm::Firecracker, &Vec::from_iter(versions.iter().map(install))).unwrap()
    }

    #[test]
    fn releases_that_print_one_format_do_not_restore_each_others_snapshots() {
        let of_1_13 = releases(&[("1.13.2", "8.0")]).current.class();
        assert_eq!(of_1_13.format, "8.0+1.13");
        assert!(releases(&[("1.14.2", "8.0")]).restoring(&of_1_13).is_err());
        assert!(releases(&[("1.13.1", "8.0")]).restoring(&of_1_13).is_ok());
    }

    #[test]
    fn snapshots_with_a_coarse_class_go_to_the_release_that_made_them() {
        let host = releases(&[("1.14.2", "8.0"), ("1.13.2", "8.0"), ("1.12.1", "6.0")]);
        for (format, restorer) in [("6.0", "6.0+1.12"), ("8.0", "8.0+1.13")] {
            let class = Vmm::Firecracker.class(format);
            assert!(host.older_classes().contains(&class));
            assert_eq!(host.restoring(&class).unwrap().class().format, restorer);
        }
        assert_eq!(host.older_classes().len(), 4);
    }
}
