//! Evicts sandboxes while the machine is short of memory.

use std::{cmp::Reverse, collections::BTreeMap, convert::Infallible, time::Duration};

use coppice_proto::cluster::{State, evict_request::Cause};
use futures::{FutureExt, StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    backend::Shortage,
    context::Context,
    eviction::{Candidate, evict},
    table::SandboxTable,
};
use crate::placement::PlacementId;

/// A sandbox counts as idle after this long without use.
const IDLE_AFTER: Duration = Duration::from_secs(5);
/// A scan asks this many guests at once whether they are idle, so it takes as long as one answer.
const CHECKS_PER_SCAN: usize = 64;
/// A guest that was found busy is not asked again for this long, so the next scan gets further.
const BUSY_FOR: Duration = Duration::from_secs(10);
const RESCAN_INTERVAL: Duration = Duration::from_millis(100);
/// A sandbox whose eviction failed is passed over for this long, so that others get their turn.
const COOLDOWN: Duration = Duration::from_secs(30);

/// What earlier scans and evictions have shown, by placement.
#[derive(Default)]
struct CandidateStates(Mutex<BTreeMap<PlacementId, CandidateState>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum CandidateState {
    Busy(Instant),
    Evicting,
    EvictionFailed(Instant),
}

impl CandidateStates {
    fn get(&self, candidate: &Candidate) -> Option<CandidateState> {
        self.0.lock().get(&candidate.placement).copied()
    }

    fn set(&self, candidate: &Candidate, state: CandidateState) {
        self.0.lock().insert(candidate.placement.clone(), state);
    }

    fn expire(&self) {
        self.0.lock().retain(|_, state| match state {
            CandidateState::Busy(at) => at.elapsed() < BUSY_FOR,
            CandidateState::Evicting => true,
            CandidateState::EvictionFailed(at) => at.elapsed() < COOLDOWN,
        });
    }

    /// How many more evictions may start: those that the shortage needs, less those under way.
    fn free_slots(&self, shortage: Shortage) -> usize {
        let under_way =
            self.0.lock().values().filter(|it| **it == CandidateState::Evicting).count();
        shortage.evictions.saturating_sub(under_way)
    }
}

pub struct MemoryEvictor<'a> {
    context: &'a Context,
    states: CandidateStates,
}

impl<'a> MemoryEvictor<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, states: CandidateStates::default() }
    }

    pub async fn run(&self, table: &SandboxTable) -> Infallible {
        let states = &self.states;
        let victims = stream::repeat(()).then(|()| self.next_victims(table));
        let evict = |victim: Candidate| async move {
            match evict(&self.context.schedulers, &victim, Cause::MemoryPressure).await {
                Ok(()) => _ = states.0.lock().remove(&victim.placement),
                Err(_) => states.set(&victim, CandidateState::EvictionFailed(Instant::now())),
            }
        };
        victims.flat_map(stream::iter).for_each_concurrent(None, evict).await;
        unreachable!("the stream of victims never ends")
    }

    /// Waits until more sandboxes should be evicted.
    async fn next_victims(&self, table: &SandboxTable) -> Vec<Candidate> {
        loop {
            let shortage = self.context.backend.memory_shortage().await;
            if self.states.free_slots(shortage) > 0 && !self.context.lease.is_shutting_down() {
                let victims = self.choose_victims(table.candidates()).await;
                if !victims.is_empty() {
                    return victims;
                }
            }
            sleep(RESCAN_INTERVAL).await;
        }
    }

    /// Chooses the sandboxes that have been idle or paused the longest. In a critical shortage the
    /// largest goes first, if it holds over twice as much as they do together. Idle sandboxes hold
    /// too little to outpace a guest that grows, and only its own eviction pauses that guest.
    pub async fn choose_victims(&self, mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        let (backend, states) = (&self.context.backend, &self.states);
        states.expire();
        candidates.retain(|it| {
            matches!(it.state, State::Running | State::Paused)
                && matches!(states.get(it), None | Some(CandidateState::Busy(_)))
        });
        candidates.sort_by_key(|it| Reverse(it.unused_for));
        let mut victims = self.find_idle(&candidates).await;

        // The shortage may have ended or grown during the scan.
        let Some(shortage) = backend.memory_shortage().now_or_never() else { return Vec::new() };
        let slots = states.free_slots(shortage);
        victims.truncate(slots);
        if shortage.critical {
            let used = |it: &Candidate| backend.memory_used(&it.placement);
            let idle_bytes: u64 = victims.iter().map(used).sum();
            let largest = candidates.into_iter().max_by_key(used);
            if let Some(largest) =
                largest.filter(|it| victims.is_empty() || used(it) > 2 * idle_bytes)
            {
                victims.insert(0, largest);
                victims.truncate(slots);
            }
        }
        victims.iter().for_each(|victim| states.set(victim, CandidateState::Evicting));
        victims
    }

    /// Checks the first candidates that have no requests and are not known to be busy.
    async fn find_idle(&self, candidates: &[Candidate]) -> Vec<Candidate> {
        let states = &self.states;
        let mut batch = Vec::from_iter(candidates.iter().filter(|it| {
            (it.state == State::Paused || it.unused_for >= IDLE_AFTER) && states.get(it).is_none()
        }));
        batch.truncate(CHECKS_PER_SCAN);
        let checks = batch.iter().map(|it| self.context.backend.is_idle(&it.placement, IDLE_AFTER));
        let answers = join_all(Vec::from_iter(checks)).await;

        let mut idle = Vec::new();
        for (candidate, is_idle) in batch.into_iter().zip(answers) {
            if is_idle {
                idle.push(candidate.clone());
            } else {
                states.set(candidate, CandidateState::Busy(Instant::now()));
            }
        }
        idle
    }
}
