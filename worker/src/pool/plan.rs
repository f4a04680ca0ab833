//! Decides how many pooled VMs to restore at once, which to restore next, and which to drop.

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::cluster::PoolSpec;

use crate::host::memory::Memory;

/// A sandbox's first command is expected within this long of its start.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
/// The longest that a refill waits for quiet. Otherwise a steady trickle of starts would keep the
/// pool empty.
const MAX_REFILL_DELAY: Duration = Duration::from_secs(2);

/// A number of VMs for each pool's id.
pub type Counts = BTreeMap<String, u32>;

/// How many restores may run at once. `since_start` is the time since a sandbox last started, and
/// `short_for` the time since the pool was last full.
///
/// Restores compete with first commands for the CPUs. So just after a start they get only a quarter
/// of those, which on a small host is none, until they have waited long enough.
pub fn concurrent_restores(cpus: usize, since_start: Duration, short_for: Duration) -> usize {
    if since_start >= QUIET_PERIOD {
        cpus
    } else if short_for >= MAX_REFILL_DELAY {
        cpus.div_ceil(2)
    } else {
        cpus / 4
    }
}

/// The emptiest pool that is under its target and fits in memory. `held` includes the VMs that are
/// being restored, and `restoring_mib` is the sum of their sizes.
pub fn to_fill<'a>(
    wanted: impl IntoIterator<Item = &'a PoolSpec>,
    held: &Counts,
    memory: Memory,
    restoring_mib: u64,
) -> Option<&'a PoolSpec> {
    // Leave twice the reserve, or the pool would drop and restore the same VM in a loop.
    let room = memory.free_mib.saturating_sub(memory.reserve_mib() * 2 + restoring_mib);
    let count = |spec: &PoolSpec| held.get(&spec.id).copied().unwrap_or(0);
    let short = wanted.into_iter().filter(|it| count(it) < it.count && memory_mib(it) <= room);
    short.min_by_key(|spec| count(spec))
}

/// The id of a pool that should drop a VM. `dropping_mib` is the sum of [`freed_mib`] for the VMs
/// that are being dropped already.
pub fn to_drop<'a>(
    wanted: &[PoolSpec],
    ready: &'a Counts,
    memory: Memory,
    dropping_mib: u64,
) -> Option<&'a str> {
    let target = |id: &str| wanted.iter().find(|it| it.id == id).map_or(0, |it| it.count);
    let surplus = ready.iter().find(|(id, count)| **count > target(id));
    let is_short = memory.free_mib + dropping_mib < memory.target_mib();
    let fullest = || ready.iter().max_by_key(|(_, count)| **count).filter(|_| is_short);
    surplus.or_else(fullest).map(|(id, _)| id.as_str())
}

pub fn count<'a>(vms: impl IntoIterator<Item = &'a PoolSpec>) -> Counts {
    let mut counts = BTreeMap::<&str, u32>::new();
    for spec in vms {
        *counts.entry(&spec.id).or_default() += 1;
    }
    counts.into_iter().map(|(id, count)| (id.to_owned(), count)).collect()
}

pub fn memory_mib(spec: &PoolSpec) -> u64 {
    spec.size.unwrap_or_default().memory_mib.into()
}

/// What dropping a pooled VM is expected to free. It has touched little of its memory, and a high
/// guess would drop too few at once while evictions wait for the pool.
pub fn freed_mib(spec: &PoolSpec) -> u64 {
    memory_mib(spec) / 16
}

#[cfg(test)]
mod tests {
    use coppice_proto::cluster::Size;

    use super::*;

    const VM_MIB: u64 = Size::DEFAULT.memory_mib as u64;

    fn spec(id: &str, count: u32) -> PoolSpec {
        PoolSpec { id: id.into(), size: Some(Size::DEFAULT), count, ..PoolSpec::default() }
    }

    fn vms(ids: &[&str]) -> Counts {
        count(&Vec::from_iter(ids.iter().map(|id| spec(id, 0))))
    }

    /// Its reserve is 1024 MiB.
    fn free(free_mib: u64) -> Memory {
        Memory { total_mib: 16_384, free_mib }
    }

    #[test]
    fn restores_follow_the_cpus_and_give_way_to_first_commands() {
        let at_once = |since_start, short_for| {
            [1, 2, 64].map(|cpus| concurrent_restores(cpus, since_start, short_for))
        };
        assert_eq!(at_once(QUIET_PERIOD, Duration::ZERO), [1, 2, 64]);
        assert_eq!(at_once(Duration::ZERO, Duration::ZERO), [0, 0, 16]);
        assert_eq!(at_once(Duration::ZERO, MAX_REFILL_DELAY), [1, 1, 32]);
    }

    #[test]
    fn the_emptiest_pool_is_filled_first_and_none_past_its_count() {
        let wanted = [spec("a", 3), spec("b", 1)];
        let next = |held: &[&str]| to_fill(&wanted, &vms(held), free(8192), 0).map(|it| &*it.id);
        assert_eq!(next(&["a"]), Some("b"));
        assert_eq!(next(&["a", "a", "b"]), Some("a"));
        assert_eq!(next(&["a", "a", "a", "b"]), None);
    }

    #[test]
    fn restores_in_progress_count_against_free_memory() {
        let (wanted, memory) = ([spec("a", 9)], free(2048 + 2 * VM_MIB));
        assert!(to_fill(&wanted, &vms(&["a"]), memory, VM_MIB).is_some());
        assert!(to_fill(&wanted, &vms(&["a", "a"]), memory, 2 * VM_MIB).is_none());
    }

    #[test]
    fn vms_above_the_target_are_dropped() {
        let wanted = [spec("a", 1)];
        assert_eq!(to_drop(&wanted, &vms(&["a"]), free(8192), 0), None);
        assert_eq!(to_drop(&wanted, &vms(&["a", "a"]), free(8192), 0), Some("a"));
        assert_eq!(to_drop(&wanted, &vms(&["a", "b"]), free(8192), 0), Some("b"));
    }

    #[test]
    fn only_as_many_vms_are_dropped_at_once_as_the_shortage_calls_for() {
        let (wanted, ready, memory) = ([spec("a", 9)], vms(&["a"]), free(1280 - 128));
        let drops_another = |under_way| {
            to_drop(&wanted, &ready, memory, under_way * freed_mib(&wanted[0])).is_some()
        };
        assert_eq!([3, 4].map(drops_another), [true, false]);
    }

    #[test]
    fn a_vm_given_up_for_memory_is_not_made_again_at_once() {
        let wanted = [spec("a", 2), spec("b", 1)];
        assert_eq!(to_drop(&wanted, &vms(&["a", "a", "b"]), free(1279), 0), Some("a"));
        let (ready, after) = (vms(&["a", "b"]), free(1279 + VM_MIB));
        assert_eq!(to_drop(&wanted, &ready, after, 0), None);
        assert_eq!(to_fill(&wanted, &ready, after, 0), None);
    }
}
