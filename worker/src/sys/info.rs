//! Facts about this machine: its CPUs, kernel, devices and disks.

use std::{fs, path::Path, sync::LazyLock, thread::available_parallelism};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// The CPUs that the worker may use.
pub fn cpus() -> usize {
    static CPUS: LazyLock<usize> = LazyLock::new(|| available_parallelism().map_or(1, usize::from));
    *CPUS
}

/// Some hosts have a `/dev/kvm` that ordinary guests die on, so the processor must agree.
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

pub fn cpu_field(name: &str) -> String {
    field("/proc/cpuinfo", name)
}

/// The first `name: value` line of a file under `/proc`.
fn field(file: &str, name: &str) -> String {
    let value = fs::read_to_string(file).unwrap_or_default().lines().find_map(|line| {
        let (key, value) = line.split_once(':')?;
        (key.trim() == name).then(|| value.trim().to_owned())
    });
    value.unwrap_or_default()
}

/// The number after `key` in one of the kernel's files that have a key and a value on each line.
pub fn stat(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
