//! Frees the page cache that a sandbox has gained, once it has been idle for a while.
//!
//! The cache that came with the template is shared with the template's other sandboxes, so dropping
//! it would free nothing on the host. The kernel charges a cached page to the cgroup that first read
//! it, and a sandbox's commands have a parent cgroup of their own. So that one is reclaimed first.
//!
//! The agent does this work in the root cgroup and writes no file, so it causes no checkpoint.

use std::{
    fs, io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{task::spawn_blocking, time::sleep};

use super::unreported;
use crate::{
    activity,
    commands::{Cgroups, Commands},
};

const ROOT_CGROUP: &str = "/sys/fs/cgroup";
const INTERVAL: Duration = Duration::from_secs(15);
const IDLE_INTERVALS: u32 = 2;
/// One percent of a CPU, which leaves room for a server's timers.
const IDLE_CPU_US: u64 = 150_000;
const NEGLIGIBLE_BYTES: usize = 1 << 20;
/// The file API, containers and the template's own processes add to the cache outside the sandbox's
/// cgroup. That cannot be dropped without the template's cache, so it has to be worth more.
const OUTSIDE_GAIN_BYTES: usize = 16 << 20;

/// The cache outside the sandbox's cgroup that is the template's, or could not be dropped.
static OUTSIDE_KEPT: AtomicUsize = AtomicUsize::new(0);

pub fn spare_present_cache(cgroups: &Cgroups) -> io::Result<()> {
    OUTSIDE_KEPT.store(Cache::now(&cgroups.parent())?.outside, Relaxed);
    Ok(())
}

/// Without a balloon this returns at once, since the host would keep the pages anyway.
pub async fn reclaim_when_idle(commands: Arc<Commands>) {
    let Some(cgroups) = commands.cgroups().filter(|_| unreported::has_balloon()) else { return };
    let (mut idleness, mut inside_kept) = (Idleness::default(), 0);
    loop {
        sleep(INTERVAL).await;
        // Root can unmount what is read here, which costs only the saving.
        let parent = cgroups.parent();
        let (Ok(cache), Some(cpu_us)) = (Cache::now(&parent), activity::cpu_us()) else { continue };
        let sample = Sample { commands: commands.started(), cpu_us, cache: cache.cached };
        let intervals = idleness.after(sample);
        inside_kept = cache.inside.min(inside_kept);
        let outside_kept = OUTSIDE_KEPT.load(Relaxed);
        let inside = (cache.inside >= inside_kept + NEGLIGIBLE_BYTES).then_some(cache.inside);
        let everywhere = cache.outside >= outside_kept + OUTSIDE_GAIN_BYTES;
        // Pages that were dirty at first are dropped in a later interval, once they are written.
        let has_work = intervals == IDLE_INTERVALS || inside.is_some() || everywhere;
        if intervals < IDLE_INTERVALS || !has_work {
            continue;
        }
        if let Ok(Ok(left)) = spawn_blocking(move || reclaim(&parent, inside, everywhere)).await {
            inside_kept = left.inside;
            if everywhere {
                OUTSIDE_KEPT.store(left.outside, Relaxed);
            }
        }
    }
}

/// Returns what is left.
fn reclaim(parent: &Path, inside: Option<usize>, everywhere: bool) -> io::Result<Cache> {
    if let Some(bytes) = inside {
        // This fails if it reclaims less than it was asked to.
        _ = fs::write(parent.join("memory.reclaim"), format!("{bytes} swappiness=0"));
    }
    if everywhere {
        fs::write("/proc/sys/vm/drop_caches", "3")?;
    }
    // SAFETY: the call only returns the allocator's unused pages to the kernel.
    unsafe { libc::malloc_trim(0) };
    // A guest that was booted, and not restored, learns here that its reports have caught up.
    if !unreported::has_caught_up() {
        unreported::bytes()?;
    }
    Cache::now(parent)
}

/// The bytes that can be dropped, inside and outside the parent of the sandbox's commands.
#[derive(Clone, Copy)]
struct Cache {
    inside: usize,
    outside: usize,
    /// All file pages, whether or not they can be dropped.
    cached: usize,
}

impl Cache {
    fn now(parent: &Path) -> io::Result<Self> {
        let read = |cgroup: &Path| fs::read_to_string(cgroup.join("memory.stat"));
        let (inside, all) = (droppable(&read(parent)?), read(ROOT_CGROUP.as_ref())?);
        let outside = droppable(&all).saturating_sub(inside);
        Ok(Self { inside, outside, cached: sum(&all, &["file"]) })
    }
}

/// Clean page cache that no process has mapped, and the kernel's caches of names and inodes.
fn droppable(stat: &str) -> usize {
    let sum = |names: &[&str]| sum(stat, names);
    // `file_mapped` includes shared memory, which is not among the file pages.
    let mapped = sum(&["file_mapped"]).saturating_sub(sum(&["shmem"]));
    let in_use = mapped + sum(&["file_dirty", "file_writeback"]);
    sum(&["active_file", "inactive_file"]).saturating_sub(in_use) + sum(&["slab_reclaimable"])
}

/// Adds up fields of a `memory.stat`.
fn sum(stat: &str, names: &[&str]) -> usize {
    let fields = stat.lines().filter_map(|line| line.split_once(' '));
    let wanted = fields.filter(|(name, _)| names.contains(name));
    wanted.filter_map(|(_, bytes)| bytes.parse::<usize>().ok()).sum()
}

#[derive(Clone, Copy, Default)]
struct Sample {
    commands: u64,
    cpu_us: u64,
    cache: usize,
}

#[derive(Default)]
struct Idleness {
    last: Sample,
    intervals: u32,
}

impl Idleness {
    /// Counts the intervals in a row in which no command started, and little was computed or read.
    fn after(&mut self, sample: Sample) -> u32 {
        let last = std::mem::replace(&mut self.last, sample);
        let is_idle = sample.commands == last.commands
            && sample.cpu_us.abs_diff(last.cpu_us) < IDLE_CPU_US
            && sample.cache < last.cache + NEGLIGIBLE_BYTES;
        self.intervals = if is_idle { self.intervals.saturating_add(1) } else { 0 };
        self.intervals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_that_are_mapped_or_unwritten_are_not_counted() {
        let stat = "file 9000\nshmem 50\nfile_mapped 350\nfile_dirty 20\nfile_writeback 1\n\
                    inactive_file 4000\nactive_file 1000\nslab_reclaimable 7\nslab 99\n";
        assert_eq!(droppable(stat), 5000 - 321 + 7);
    }

    #[test]
    fn a_command_or_computing_or_reading_ends_idleness_and_a_drop_does_not() {
        let mut idleness = Idleness::default();
        let mut after = |commands, cpu_ms: u64, cache_mib: usize| {
            idleness.after(Sample { commands, cpu_us: cpu_ms * 1000, cache: cache_mib << 20 })
        };
        assert_eq!([after(1, 0, 0), after(1, 100, 0), after(1, 200, 0)], [0, 1, 2]);
        assert_eq!([after(1, 900, 0), after(1, 900, 0)], [0, 1]);
        assert_eq!([after(1, 900, 50), after(1, 900, 50), after(1, 900, 0)], [0, 1, 2]);
    }
}
