//! Evicts sandboxes while the machine is short of memory.

use std::{cmp::Reverse, collections::BTreeMap, convert::Infallible, time::Duration};

use coppice_proto::cluster::{State, evict_request::Cause};
use futures::{StreamExt, future::ready, stream, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};

use super::{Reconciler, eviction::Candidate};

/// A sandbox counts as idle after this long without use.
const IDLE_AFTER: Duration = Duration::from_secs(5);
/// How many guests are asked at once whether they are idle.
const CHECKS_AT_ONCE: usize = 16;
const RECHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A sandbox whose eviction failed is passed over for this long, so that others get their turn.
const COOLDOWN: Duration = Duration::from_secs(30);

impl Reconciler {
    pub(super) async fn relieve_memory_pressure(&self) -> Infallible {
        let mut evictions = FuturesUnordered::new();
        // Each placement here is being evicted, or failed to be at the given time.
        let mut excluded = BTreeMap::<String, Option<Instant>>::new();
        loop {
            tokio::select! {
                biased;
                Some((placement, evicted)) = evictions.next() => if evicted {
                    excluded.remove(&placement);
                } else {
                    excluded.insert(placement, Some(Instant::now()));
                },
                victim = self.next_victim(&mut excluded) => {
                    excluded.insert(victim.placement.clone(), None);
                    evictions.push(async move {
                        let evicted = self.evict(&victim, Cause::MemoryPressure).await.is_ok();
                        (victim.placement, evicted)
                    });
                }
            }
        }
    }

    /// Waits until one more sandbox should be evicted.
    async fn next_victim(&self, excluded: &mut BTreeMap<String, Option<Instant>>) -> Candidate {
        loop {
            let shortage = self.means.machine.memory_shortage().await;
            excluded.retain(|_, failed| failed.is_none_or(|at| at.elapsed() < COOLDOWN));
            let under_way = excluded.values().filter(|failed| failed.is_none()).count();
            if under_way < shortage.evictions && !self.means.lease.is_shutting_down() {
                let mut candidates = self.roster.candidates();
                candidates.retain(|it| !excluded.contains_key(&it.placement));
                if let Some(victim) = self.choose_victim(candidates, shortage.critical).await {
                    return victim;
                }
            }
            sleep(RECHECK_INTERVAL).await;
        }
    }

    /// Chooses the sandbox that has been idle or paused the longest. If there is none and the
    /// shortage is critical, it chooses the largest, so that the fewest users are disturbed.
    pub(super) async fn choose_victim(
        &self,
        mut candidates: Vec<Candidate>,
        critical: bool,
    ) -> Option<Candidate> {
        let machine = &self.means.machine;
        candidates.retain(|it| matches!(it.state, State::Running | State::Paused));
        candidates.sort_by_key(|it| Reverse(it.unused_for));

        let mut unused = candidates.clone();
        unused.retain(|it| it.state == State::Paused || it.unused_for >= IDLE_AFTER);
        let check = |it: Candidate| async move {
            machine.is_idle(&it.placement, IDLE_AFTER).await.then_some(it)
        };
        let idle =
            stream::iter(unused).map(check).buffered(CHECKS_AT_ONCE).filter_map(ready).next().await;
        idle.or_else(|| {
            let busy = candidates.into_iter().filter(|_| critical);
            busy.max_by_key(|it| machine.memory_used(&it.placement))
        })
    }
}
