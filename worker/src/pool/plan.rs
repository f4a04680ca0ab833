//! Decides which pooled VM to restore next, and which to drop.

use coppice_proto::cluster::PoolSpec;

use crate::host::memory::Memory;

/// The emptiest pool that is under its target and fits in memory. `ready` has each VM's pool id.
pub fn to_fill<'a>(
    wanted: impl IntoIterator<Item = &'a PoolSpec>,
    ready: &[&str],
    memory: Memory,
) -> Option<&'a PoolSpec> {
    // Leave twice the reserve, or the pool would drop and restore the same VM in a loop.
    let room = memory.free_mib.saturating_sub(memory.reserve_mib() * 2);
    let fits = |spec: &PoolSpec| u64::from(spec.size.unwrap_or_default().memory_mib) <= room;
    let short = wanted.into_iter().filter(|it| count(ready, &it.id) < it.count && fits(it));
    short.min_by_key(|spec| count(ready, &spec.id))
}

/// The index in `ready` of a VM to drop.
pub fn to_drop(wanted: &[PoolSpec], ready: &[&str], memory: Memory) -> Option<usize> {
    let target = |id: &str| wanted.iter().find(|it| it.id == id).map_or(0, |it| it.count);
    let surplus = ready.iter().position(|id| count(ready, id) > target(id));
    let of_the_fullest = || (0..ready.len()).max_by_key(|&index| count(ready, ready[index]));
    surplus.or_else(|| of_the_fullest().filter(|_| memory.free_mib < memory.target_mib()))
}

fn count(ready: &[&str], spec: &str) -> u32 {
    ready.iter().map(|id| u32::from(*id == spec)).sum()
}

#[cfg(test)]
mod tests {
    use coppice_proto::cluster::Size;

    use super::*;

    fn spec(id: &str, count: u32) -> PoolSpec {
        PoolSpec { id: id.into(), size: Some(Size::DEFAULT), count, ..PoolSpec::default() }
    }

    fn free(free_mib: u64) -> Memory {
        Memory { total_mib: 16_384, free_mib }
    }

    #[test]
    fn the_emptiest_pool_is_filled_first_and_none_past_its_count() {
        let wanted = [spec("a", 3), spec("b", 1)];
        let next = |ready| to_fill(&wanted, ready, free(8192)).map(|it| &*it.id);
        assert_eq!(next(&["a"]), Some("b"));
        assert_eq!(next(&["a", "a", "b"]), Some("a"));
        assert_eq!(next(&["a", "a", "a", "b"]), None);
    }

    #[test]
    fn vms_above_the_target_are_dropped() {
        let wanted = [spec("a", 1)];
        assert_eq!(to_drop(&wanted, &["a"], free(8192)), None);
        assert_eq!(to_drop(&wanted, &["a", "a"], free(8192)), Some(0));
        assert_eq!(to_drop(&wanted, &["a", "b"], free(8192)), Some(1));
    }

    #[test]
    fn a_vm_given_up_for_memory_is_not_made_again_at_once() {
        let wanted = [spec("a", 2), spec("b", 1)];
        assert_eq!(to_drop(&wanted, &["a", "a", "b"], free(1279)), Some(1));
        let after = free(1279 + u64::from(Size::DEFAULT.memory_mib));
        assert_eq!(to_drop(&wanted, &["a", "b"], after), None);
        assert_eq!(to_fill(&wanted, &["a", "b"], after), None);
    }
}
