//! What a worker needs of its host, and how to get whatever is missing.

mod tuning;

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;

pub use self::tuning::HostCheck;
pub use crate::sys::info::kvm;
use crate::{
    sys::{
        cgroup::Hierarchy,
        info::{device, kernel_series},
        programs, spawn,
    },
    vmm::{Releases, Vmm},
};

/// Room for building the `base` template, storing it and starting a sandbox.
const MIN_FREE_MIB: u64 = 2048;

/// The programs that building a template runs, and their Debian packages.
const BUILD_TOOLS: [(&str, &str); 6] = [
    ("mmdebstrap", "mmdebstrap"),
    ("mkfs.ext4", "e2fsprogs"),
    ("depmod", "kmod"),
    ("modprobe", "kmod"),
    ("xz", "xz-utils"),
    ("unshare", "util-linux"),
];
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// One thing that a worker needs.
#[derive(Debug)]
pub struct Check {
    pub name: &'static str,
    /// What was found, or what is wrong.
    pub finding: Result<String, String>,
    /// What to do if something is wrong.
    pub remedy: String,
    /// If this check fails, a worker still starts, and runs templates that are already built.
    only_for_builds: bool,
}

impl Check {
    fn new(name: &'static str, finding: Result<String>, remedy: impl Into<String>) -> Self {
        let finding = finding.map_err(|error| format!("{error:#}"));
        Self { name, finding, remedy: remedy.into(), only_for_builds: false }
    }
}

/// Examines this host as a worker that runs `vmm` and keeps its files in `data_dir`.
pub fn check(vmm: Vmm, vmm_dirs: &[PathBuf], data_dir: &Path) -> Vec<Check> {
    let found = Releases::find(vmm, vmm_dirs).map(|found| found.current.class().to_string());
    let mut checks = vec![Check::new("root", root(), "run it with sudo")];
    match vmm {
        Vmm::Firecracker => checks.extend([
            Check::new("kvm", kvm(), "turn on virtualisation, or pass --vmm qemu to emulate"),
            Check::new(
                "firecracker",
                found,
                "put `firecracker` and `jailer` on the PATH or in --vmm-dirs, from a release at \
                 https://github.com/firecracker-microvm/firecracker/releases",
            ),
        ]),
        Vmm::Qemu => checks.push(Check::new("qemu", found, "apt-get install qemu-system-x86")),
    }
    checks.extend([
        Check::new("kernel", kernel(), "use Linux 5.10 or later, with no filter on clone3"),
        Check::new("tun", device("/dev/net/tun"), "modprobe tun"),
        Check::new("fuse", device("/dev/fuse"), "modprobe fuse"),
        Check::new("nft", nft(), "apt-get install nftables"),
        Check::new("cgroups", cgroups(), "mount cgroups with the cpu, memory and pids controllers"),
        Check::new("disk", disk(data_dir), "choose a --data-dir on ext4 or XFS with room to spare"),
        build_tools(),
    ]);
    checks
}

/// Examines this host as one that runs hostile guests on Firecracker.
pub fn advise(vmm_dirs: &[PathBuf], data_dir: &Path) -> Vec<HostCheck> {
    let on_path = vmm_dirs.is_empty().then_some(None);
    let dirs = vmm_dirs.iter().map(|dir| Some(dir.as_path())).chain(on_path);
    let programs =
        dirs.flat_map(|dir| ["firecracker", "jailer"].map(|it| programs::find_in(dir, it)));
    let data_dir = data_dir.ancestors().find_map(|dir| dir.canonicalize().ok());
    tuning::advise(Path::new("/"), &Vec::from_iter(programs.flatten().chain(data_dir)))
}

/// Fails unless a worker can start here.
pub fn ensure_ready(vmm: Vmm, vmm_dirs: &[PathBuf], data_dir: &Path) -> Result<()> {
    require(check(vmm, vmm_dirs, data_dir).into_iter().filter(|check| !check.only_for_builds))
}

/// Fails with a list of the failed checks and their remedies.
pub(crate) fn require(checks: impl IntoIterator<Item = Check>) -> Result<()> {
    let faults: Vec<_> = checks
        .into_iter()
        .filter_map(|check| Some(format!("{}: {}", check.finding.err()?, check.remedy)))
        .collect();
    ensure!(faults.is_empty(), "this host is not ready:\n  {}", faults.join("\n  "));
    Ok(())
}

pub(crate) fn build_tools() -> Check {
    let mut missing: Vec<_> =
        BUILD_TOOLS.iter().filter(|tool| programs::find(tool.0).is_err()).collect();
    if !Path::new(DEBIAN_KEYRING).exists() {
        missing.push(&(DEBIAN_KEYRING, "debian-archive-keyring"));
    }
    let (names, mut packages): (Vec<_>, Vec<_>) = missing.into_iter().copied().unzip();
    packages.dedup();
    let finding = if names.is_empty() {
        Ok("all present".to_owned())
    } else {
        Err(format!("building a template needs {}", names.join(", ")))
    };
    let remedy = format!("apt-get install {}", packages.join(" "));
    Check { name: "build tools", finding, remedy, only_for_builds: true }
}

fn root() -> Result<String> {
    let is_root = nix::unistd::geteuid().is_root();
    ensure!(is_root, "jailing a VM takes root, to make its namespaces, cgroup and user");
    Ok("running as root".into())
}

fn kernel() -> Result<String> {
    spawn::check_kernel().context("clone3 is refused")?;
    Ok(format!("Linux {}", kernel_series()))
}

fn nft() -> Result<String> {
    programs::first_line(&programs::find("nft")?, "--version")
}

fn cgroups() -> Result<String> {
    Ok(match Hierarchy::find()? {
        Hierarchy::Unified(_) => "version 2".into(),
        Hierarchy::Legacy(_) => "version 1".into(),
    })
}

fn disk(data_dir: &Path) -> Result<String> {
    let dir = data_dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
    // A user who cannot write here already fails the check for root.
    if let Ok(probe) = tempfile::tempfile_in(dir) {
        match keeps_holes(&probe) {
            Ok(exact) => {
                ensure!(
                    exact,
                    "the filesystem of {} does not keep 4 KiB holes exactly",
                    dir.display()
                );
            }
            // The disk is full. A directory in use passed this probe before, and a new one fails
            // below.
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {}
            Err(error) => return Err(error).context("probing the filesystem"),
        }
    }
    let stats = statvfs(dir)?;
    let free_mib = (stats.blocks_available() * stats.fragment_size()) >> 20;
    // A full disk must not stop a worker from coming back to the sandboxes that it holds.
    let in_use = data_dir.join("vms").exists();
    ensure!(in_use || free_mib >= MIN_FREE_MIB, "{} has only {free_mib} MiB free", dir.display());
    Ok(format!("{free_mib} MiB free in {}", dir.display()))
}

/// Snapshots need exact holes: a hole means an unchanged page, and written zeros a changed one.
fn keeps_holes(probe: &fs::File) -> io::Result<bool> {
    probe.set_len(1 << 20)?;
    probe.write_all_at(&[0; 4096], 8192)?;
    probe.sync_data()?;
    Ok(coppice_storage::data_ranges(probe)?.into_iter().eq(Some(8192..12288)))
}
