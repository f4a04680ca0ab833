//! Decides when a sandbox should be checkpointed.
//!
//! The guest's disk writes and CPU time are sampled, and requests count for nothing. A sandbox that
//! has changed is due once it has fallen idle, and at the latest `checkpoint_s` after the change
//! began. One that has not changed is never due.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until, timeout_at},
};

use crate::reconciler::backend::Activity;

const LONGEST_SAMPLE_PERIOD: Duration = Duration::from_secs(10);
/// Longer than a model usually takes to answer, so that an agent at work is not saved at each step.
const IDLE_AFTER: Duration = Duration::from_secs(20);
/// The scheduler usually starts a checkpoint at once. If it delays one, the permit passes to
/// another sandbox after this long.
const PERMIT_HOLD_TIME: Duration = Duration::from_secs(3);
/// The scheduler remembers a request, so a repeat matters only after a backup has been restored.
const REPEAT_AFTER: Duration = Duration::from_secs(60);

pub struct CheckpointTimer {
    /// Limits how many of the worker's sandboxes are checkpointed at once.
    permits: Arc<Semaphore>,
    /// The fraction of its interval that this sandbox waits. It differs between sandboxes, so that
    /// those which started together drift apart.
    interval_fraction: f64,
    sampled_at: Instant,
    last: Activity,
    /// The earliest that the oldest unsaved change can have been made.
    changed_at: Option<Instant>,
    /// When the guest was last seen at work, unless it has been saved since.
    busy_at: Option<Instant>,
    requested_at: Option<Instant>,
    /// The permit is held from the first request to the end of the checkpoint that follows it.
    permit: Option<OwnedSemaphorePermit>,
}

impl CheckpointTimer {
    pub fn new(permits: Arc<Semaphore>, interval_fraction: f64) -> Self {
        let (sampled_at, last) = (Instant::now(), Activity::NONE);
        let (changed_at, busy_at, requested_at, permit) = Default::default();
        Self {
            permits,
            interval_fraction,
            sampled_at,
            last,
            changed_at,
            busy_at,
            requested_at,
            permit,
        }
    }

    /// The guest has just been saved, or has just started from a snapshot.
    pub fn note_saved(&mut self, at: Instant) {
        *self = Self { sampled_at: at, ..Self::new(self.permits.clone(), self.interval_fraction) };
    }

    /// The guest may hold changes that its samples will not show, as after a snapshot that failed.
    pub fn note_changed(&mut self) {
        self.changed_at.get_or_insert(self.sampled_at);
        self.permit = None;
    }

    /// Forgets the last request, since no checkpoint will follow it.
    pub fn cancel_request(&mut self) {
        (self.requested_at, self.permit) = (None, None);
    }

    pub fn note_sample(&mut self, activity: Activity) {
        let moved = |now: Option<u64>, before| now.is_some_and(|it| it != 0) && now != before;
        let busy = moved(activity.last_disk_write, self.last.last_disk_write)
            || moved(activity.cpu_us, self.last.cpu_us);
        if busy {
            self.busy_at = Some(Instant::now());
        }
        // A guest that cannot report its CPU time is assumed to have changed.
        if busy || activity.cpu_us.is_none() {
            self.changed_at.get_or_insert(self.sampled_at);
        }
        (self.last, self.sampled_at) = (activity, Instant::now());
    }

    /// Returns when a checkpoint should be requested. It may be dropped and called again.
    pub async fn due<F: Future<Output = Activity>>(
        &mut self,
        interval: Duration,
        sample: impl Fn() -> F,
    ) {
        if let Some(requested_at) = self.requested_at {
            sleep_until(requested_at + PERMIT_HOLD_TIME).await;
            self.permit = None;
            sleep_until(requested_at + REPEAT_AFTER).await;
            self.requested_at = Some(Instant::now());
            return;
        }
        loop {
            let next_sample = self.sampled_at + (interval / 4).min(LONGEST_SAMPLE_PERIOD);
            let deadline = self.changed_at.map(|at| at + interval.mul_f64(self.interval_fraction));
            let is_idle = self.busy_at.is_some_and(|at| at + IDLE_AFTER <= self.sampled_at);
            if is_idle || deadline.is_some_and(|at| at <= Instant::now()) {
                break;
            }
            sleep_until(deadline.map_or(next_sample, |at| at.min(next_sample))).await;
            self.note_sample(sample().await);
        }
        // Waiting for a permit spreads checkpoints out, but must not stretch the interval.
        let latest = self.changed_at.unwrap_or(self.sampled_at) + interval;
        let permit = timeout_at(latest, self.permits.clone().acquire_owned()).await;
        self.permit = permit.ok().and_then(Result::ok);
        self.requested_at = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use tokio::time::timeout;

    use super::*;

    const INTERVAL: Duration = Duration::from_secs(300);

    fn timer() -> CheckpointTimer {
        CheckpointTimer::new(Arc::new(Semaphore::new(1)), 0.9)
    }

    /// The seconds until it is due, given the guest's activity at each second from now.
    async fn due_in(timer: &mut CheckpointTimer, activity: fn(u64) -> Activity) -> Option<u64> {
        let start = Instant::now();
        let due = timer.due(INTERVAL, || ready(activity(start.elapsed().as_secs())));
        timeout(Duration::from_hours(1), due).await.ok().map(|()| start.elapsed().as_secs())
    }

    fn cpu(cpu_us: u64) -> Activity {
        Activity { cpu_us: Some(cpu_us), ..Activity::NONE }
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_guest_is_due_within_its_interval_and_an_untouched_one_never() {
        assert_eq!(due_in(&mut timer(), cpu).await, Some(270));
        assert_eq!(due_in(&mut timer(), |_| Activity::NONE).await, None);
        assert_eq!(
            due_in(&mut timer(), |second| cpu(second.saturating_sub(1000))).await,
            Some(1270)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_falls_idle_is_due_soon_and_then_not_again() {
        let mut timer = timer();
        assert_eq!(due_in(&mut timer, |second| cpu(second.min(50))).await, Some(70));
        timer.note_saved(Instant::now());
        let wrote = |_| Activity { last_disk_write: Some(7), ..Activity::NONE };
        assert_eq!(due_in(&mut timer, wrote).await, Some(30));
        timer.note_saved(Instant::now());
        assert_eq!(due_in(&mut timer, |_| Activity::NONE).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_cannot_tell_is_saved_once_in_each_interval() {
        let silent = |_| Activity { cpu_us: None, ..Activity::NONE };
        assert_eq!(due_in(&mut timer(), silent).await, Some(270));
        let mut adopted = timer();
        adopted.note_changed();
        assert_eq!(due_in(&mut adopted, |_| Activity::NONE).await, Some(270));
    }

    #[tokio::test(start_paused = true)]
    async fn sandboxes_that_fall_due_together_take_turns_within_their_interval() {
        let mut first = timer();
        let permits = first.permits.clone();
        let another = || CheckpointTimer::new(permits.clone(), 0.9);
        let falls_idle = |_| cpu(1);
        assert_eq!(due_in(&mut first, falls_idle).await, Some(30));
        assert_eq!(due_in(&mut another(), falls_idle).await, Some(300));
        first.note_saved(Instant::now());
        assert_eq!(due_in(&mut another(), falls_idle).await, Some(30));
    }
}
