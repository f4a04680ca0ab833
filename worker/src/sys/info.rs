//! Facts about this machine: its CPUs, kernel, devices and disks.

use std::{fs, path::Path, sync::LazyLock, thread::available_parallelism};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;
use procfs::{CpuInfo, Current, FromRead, ProcessCGroups};

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// The CPUs that the worker may use.
pub fn cpus() -> usize {
    static CPUS: LazyLock<usize> = LazyLock::new(|| available_parallelism().map_or(1, usize::from));
    *CPUS
}

/// Checks that KVM is usable. Some hosts have a `/dev/kvm` on which ordinary guests crash, so the
/// CPU's flags are checked too.
pub fn kvm() -> Result<String> {
    let flags = cpu_field("flags");
    let extension = flags.split_whitespace().find(|flag| ["vmx", "svm"].contains(flag));
    let extension = extension.context("the processor offers neither vmx nor svm")?;
    device("/dev/kvm").map(|device| format!("{device} with {extension}"))
}

pub fn device(path: &str) -> Result<String> {
    ensure!(Path::new(path).exists(), "there is no {path}");
    Ok(path.into())
}

pub fn kernel_series() -> String {
    series(&fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default())
}

/// `6.12` for `6.12.8-cloud`.
pub fn series(version: &str) -> String {
    version.split(|c: char| !c.is_ascii_digit()).take(2).collect::<Vec<_>>().join(".")
}

pub fn disk_mib(dir: &Path) -> Result<u64> {
    let stats = statvfs(dir)?;
    Ok((stats.blocks() * stats.fragment_size()) >> 20)
}

pub fn free_disk_mib(dir: &Path) -> Result<u64> {
    let stats = statvfs(dir)?;
    Ok((stats.blocks_available() * stats.fragment_size()) >> 20)
}

/// A field of `/proc/cpuinfo` for the first CPU, or empty. The file is read once, since reading it
/// interrupts every CPU.
pub fn cpu_field(name: &str) -> String {
    static CPU_INFO: LazyLock<Option<CpuInfo>> = LazyLock::new(|| CpuInfo::current().ok());
    CPU_INFO.as_ref().and_then(|info| info.get_field(0, name)).unwrap_or_default().to_owned()
}

/// The cgroups that this process is in.
pub fn own_cgroups() -> Result<ProcessCGroups> {
    Ok(ProcessCGroups::from_file("/proc/self/cgroup")?)
}

/// The number after `key` in one of the kernel's files that have a key and a value on each line.
pub fn stat(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut argv = line.split_whitespace();
        (argv.next()? == key).then(|| argv.next()?.parse().ok())?
    })
}
