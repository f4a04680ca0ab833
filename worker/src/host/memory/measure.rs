//! Reads how much memory VMs can use. `/proc/meminfo` describes the whole host even inside a
//! container, so every cgroup above the VMs is read too, and the tightest figures count.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::Memory;
use crate::sys::{cgroup::Hierarchy, info::stat};

pub struct Meter {
    meminfo: PathBuf,
    /// The cgroup in which VMs get theirs, and its ancestors.
    cgroups: Vec<PathBuf>,
}

/// The names of the memory files in one version of cgroups.
struct FileNames {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys of `memory.stat` for what the kernel can reclaim without swap.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [FileNames; 2] = [
    FileNames {
        // Above `memory.high` the kernel throttles a cgroup nearly to a halt.
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    FileNames {
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
];

/// Version 1 has no word for "unlimited", and shows a number just under 2⁶³.
const UNLIMITED: u64 = 1 << 62;

impl Meter {
    pub fn new(hierarchy: &Hierarchy) -> Result<Self> {
        let meter = Self { meminfo: "/proc/meminfo".into(), cgroups: hierarchy.memory_ancestors() };
        ensure!(meter.host().is_some(), "/proc/meminfo lacks MemTotal or MemAvailable");
        Ok(meter)
    }

    /// Limits are read each time, since an operator can change them at any moment.
    pub fn read(&self) -> Memory {
        let limited = self.cgroups.iter().filter_map(|dir| cgroup(dir));
        let tightest = self.host().into_iter().chain(limited).reduce(|one, other| Memory {
            total_mib: one.total_mib.min(other.total_mib),
            free_mib: one.free_mib.min(other.free_mib),
        });
        tightest.unwrap_or_default()
    }

    fn host(&self) -> Option<Memory> {
        let text = fs::read_to_string(&self.meminfo).ok()?;
        let mib = |key| Some(stat(&text, key)? >> 10);
        Some(Memory { total_mib: mib("MemTotal:")?, free_mib: mib("MemAvailable:")? })
    }
}

/// Returns nothing for a cgroup that has no limit.
fn cgroup(dir: &Path) -> Option<Memory> {
    let number = |file: &str| fs::read_to_string(dir.join(file)).ok()?.trim().parse::<u64>().ok();
    VERSIONS.iter().find_map(|names| {
        let limits = names.limits.iter().filter_map(|file| number(file));
        let limit = limits.min().filter(|limit| *limit < UNLIMITED)?;
        let stats = fs::read_to_string(dir.join("memory.stat")).ok()?;
        let reclaimable = names.reclaimable.iter().filter_map(|key| stat(&stats, key)).sum();
        let used = number(names.usage)?.saturating_sub(reclaimable);
        Some(Memory { total_mib: limit >> 20, free_mib: limit.saturating_sub(used) >> 20 })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Measures a host of 8,192 MiB with 4,096 available, under cgroups that have these files.
    fn read(cgroups: &[&[(&str, String)]]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let mut meter = Meter { meminfo: root.path().join("meminfo"), cgroups: Vec::new() };
        fs::write(&meter.meminfo, "MemTotal:  8388608 kB\nMemAvailable:  4194304 kB\n").unwrap();
        for (level, files) in cgroups.iter().enumerate() {
            let dir = root.path().join(level.to_string());
            fs::create_dir(&dir).unwrap();
            files.iter().for_each(|(name, text)| fs::write(dir.join(name), text).unwrap());
            meter.cgroups.push(dir);
        }
        let Memory { total_mib, free_mib } = meter.read();
        (total_mib, free_mib)
    }

    fn mib(amount: u64) -> String {
        format!("{}\n", amount << 20)
    }

    #[test]
    fn a_version_1_limit_counts_and_its_cache_is_free() {
        let stats = format!("inactive_file 1\ntotal_inactive_file {}", mib(300));
        let limited = [
            ("memory.limit_in_bytes", mib(1000)),
            ("memory.usage_in_bytes", mib(900)),
            ("memory.stat", stats),
        ];
        let unlimited = [("memory.limit_in_bytes", "9223372036854771712\n".to_owned())];
        assert_eq!(read(&[&unlimited]), (8192, 4096));
        assert_eq!(read(&[&unlimited, &limited]), (1000, 400));
    }

    #[test]
    fn the_tightest_version_2_ancestor_counts_for_each_figure() {
        let level = |max, high, used| {
            let stats = format!("shmem {}active_file {}", mib(50), mib(100));
            [
                ("memory.max", max),
                ("memory.high", high),
                ("memory.current", mib(used)),
                ("memory.stat", stats),
            ]
        };
        let none = || "max\n".to_owned();
        assert_eq!(read(&[&level(none(), none(), 500), &[]]), (8192, 4096));
        assert_eq!(read(&[&level(mib(16_384), none(), 500)]), (8192, 4096));
        assert_eq!(read(&[&level(mib(3000), mib(2000), 2500)]), (2000, 0));
        let (own, shared) = (level(mib(2000), none(), 500), level(mib(6000), none(), 5900));
        assert_eq!(read(&[&own, &shared]), (2000, 200));
    }
}
