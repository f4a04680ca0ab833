//! A cgroup with a memory limit, which stands for a small host.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use crate::{
    host::{self, Process},
    scaled_timeout,
};

const ROOT: &str = "/sys/fs/cgroup";

/// Joins the cgroup `$0`, and becomes the program that follows.
const JOIN: &str = r#"echo $$ > "$0/cgroup.procs" && exec "$@""#;
/// Version 2 has VMs under the hierarchy's root, so this makes the cgroup that root, as a container
/// does. Only a cgroup without processes can have children with limits, so it then moves down.
const AS_CONTAINER: &str = r#"umount -l "$0" && mount -t cgroup2 none "$0" && mkdir "$0/main" &&
    echo $$ > "$0/main/cgroup.procs" && exec "$@""#;

/// Dropping it kills all that is inside, and removes it.
pub struct MemoryCgroup {
    dir: PathBuf,
}

impl MemoryCgroup {
    pub fn new(limit_mib: u64) -> Result<Self> {
        let parent = if is_version_2() {
            PathBuf::from(ROOT)
        } else {
            let membership = fs::read_to_string("/proc/self/cgroup")?;
            let own = membership.lines().find_map(|line| Some(line.split_once(":memory:/")?.1));
            Path::new(ROOT).join("memory").join(own.context("there is no memory controller")?)
        };
        let dir = parent.join(format!("coppice-test-{:016x}", rand::random::<u64>()));
        fs::create_dir(&dir).with_context(|| format!("making {}", dir.display()))?;
        let cgroup = Self { dir };
        limit_memory(&cgroup.dir, limit_mib << 20)?;
        Ok(cgroup)
    }

    /// The words that go before a worker's command line, to confine it with all of its VMs.
    pub fn confine(&self) -> Vec<String> {
        let dir = self.dir.to_string_lossy();
        let mut words = vec!["sh", "-c", JOIN, &dir];
        if is_version_2() {
            words.extend(["unshare", "--cgroup", "--mount", "sh", "-c", AS_CONTAINER, ROOT]);
        }
        words.into_iter().map(String::from).collect()
    }

    /// Moves another process in beside that worker.
    pub fn add(&self, pid: u32) -> Result<()> {
        let dir = if is_version_2() { self.dir.join("main") } else { self.dir.clone() };
        Ok(fs::write(dir.join("cgroup.procs"), pid.to_string())?)
    }

    pub fn processes(&self) -> Vec<Process> {
        let lists = self.subtree().into_iter().map(|dir| dir.join("cgroup.procs"));
        let lists: String = lists.flat_map(fs::read_to_string).collect();
        lists.lines().filter_map(|pid| Process::find(pid.parse().ok()?)).collect()
    }

    /// Parents come before their children.
    fn subtree(&self) -> Vec<PathBuf> {
        let (mut dirs, mut next) = (vec![self.dir.clone()], 0);
        while let Some(dir) = dirs.get(next) {
            dirs.extend(host::entries(dir).into_iter().filter(|entry| entry.is_dir()));
            next += 1;
        }
        dirs
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        let deadline = Instant::now() + scaled_timeout(10);
        while self.dir.exists() && Instant::now() < deadline {
            self.processes().iter().for_each(|process| process.signal(Signal::SIGKILL));
            self.subtree().iter().rev().for_each(|dir| _ = fs::remove_dir(dir));
            thread::sleep(Duration::from_millis(20));
        }
    }
}

/// Sets a cgroup's memory limit, and keeps it from swapping to stay under that.
pub fn limit_memory(cgroup: &Path, bytes: u64) -> Result<()> {
    let (limit, swap) = if is_version_2() {
        ("memory.max", "memory.swap.max")
    } else {
        ("memory.limit_in_bytes", "memory.swappiness")
    };
    // A kernel without swap has no such file.
    _ = fs::write(cgroup.join(swap), "0");
    fs::write(cgroup.join(limit), bytes.to_string()).context("setting a memory limit")
}

fn is_version_2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}
