//! Decides which of a webhook's events to read and to send next. It does no I/O and has no clock.
//!
//! Each sandbox with unfinished events has a queue, and only a queue's first event is ever sent. So
//! a sandbox's events arrive in order, and one that the receiver refuses delays only its own queue.
//!
//! The log of events is the real queue, and memory holds a bounded part of it. A queue that has no
//! room notes where it stopped, and reads its sandbox's later events from the log again once it is
//! empty. A new leader starts with every queue in that state.
//!
//! An event is finished once it is delivered or abandoned. Every unfinished event is in a queue, or
//! after its queue's `resume_after`, or after `read_through`. [`Backlog::progress`] covers all
//! three, so resuming from any saved progress may repeat an event, but cannot skip one.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use coppice_proto::{
    api::EVENT_RETENTION_DAYS,
    cluster::{EventRecord, delivery::Outcome},
};
use prost::Message;
use tokio::time::Instant;

use crate::{
    leader::events::EventBatch,
    ledger::DAY_MS,
    stored::{Position, WebhookProgress},
};

/// With this many queues, no new events are read. The last batch may add as many again.
const MAX_QUEUES: usize = 256;
/// These two limit the events that wait behind a queue's first.
const MAX_QUEUE_LEN: usize = 64;
const MAX_BYTES: usize = 1 << 20;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// An event is abandoned when it is this old, and has had [`MIN_ATTEMPTS`].
const RETRY_FOR_MS: u64 = DAY_MS;
/// An event that waited for a day behind others should not be lost to a single failure.
const MIN_ATTEMPTS: u32 = 3;
/// An event this old is abandoned unsent. That is quick, so a webhook never falls so far behind that
/// events expire from the log with no record.
pub const MAX_AGE_DAYS: u64 = EVENT_RETENTION_DAYS - 1;

pub struct Backlog {
    read_through: Position,
    /// Keyed by [`sandbox_of`].
    queues: BTreeMap<String, Queue>,
    /// The queues whose first event waits for an attempt, by when it is due.
    due: BTreeSet<(Instant, Position, String)>,
    bytes: usize,
    finished: u64,
}

#[derive(Default)]
struct Queue {
    events: VecDeque<(Position, Arc<EventRecord>)>,
    /// Set if the sandbox's events after this position were left in the log.
    resume_after: Option<Position>,
    /// How often the first event has failed, and the latest cause.
    failures: u32,
    last_error: Option<String>,
}

/// An event to send. The sender must report what became of it.
pub struct Attempt {
    pub event: Arc<EventRecord>,
    /// Counts from 1.
    pub number: u32,
    /// The sender sets this if no later attempt could succeed.
    pub is_hopeless: bool,
}

impl Attempt {
    pub fn is_too_old(&self, now_ms: u64) -> bool {
        now_ms >= self.event.at_unix_ms + MAX_AGE_DAYS * DAY_MS
    }

    fn is_last(&self, now_ms: u64) -> bool {
        self.is_hopeless
            || (self.number >= MIN_ATTEMPTS && now_ms >= self.event.at_unix_ms + RETRY_FOR_MS)
    }
}

impl Backlog {
    pub fn resume(WebhookProgress { read_through, pending }: WebhookProgress) -> Self {
        let queue = |after| Queue { resume_after: Some(after), ..Queue::default() };
        let queues = pending.into_iter().map(|(sandbox, after)| (sandbox, queue(after))).collect();
        Self { read_through, queues, due: BTreeSet::new(), bytes: 0, finished: 0 }
    }

    pub fn progress(&self) -> WebhookProgress {
        let pending = self.queues.iter().filter_map(|(sandbox, queue)| {
            let first = queue.events.front().map(|(position, _)| position.previous());
            Some((sandbox.clone(), first.or(queue.resume_after)?))
        });
        WebhookProgress { read_through: self.read_through, pending: pending.collect() }
    }

    /// How many events it has finished.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// The time of the oldest event that it holds, and why that event last failed.
    pub fn oldest(&self) -> Option<(u64, Option<String>)> {
        let firsts = self.queues.values().filter_map(|it| Some((it.events.front()?, it)));
        let ((_, event), queue) = firsts.min_by_key(|((position, _), _)| *position)?;
        Some((event.at_unix_ms, queue.last_error.clone()))
    }

    /// Where to read new events from, if there is room for them.
    pub fn next_read(&self) -> Option<Position> {
        (self.queues.len() < MAX_QUEUES).then_some(self.read_through)
    }

    /// Takes the batch that follows [`Self::next_read`].
    pub fn add_new(&mut self, batch: EventBatch, now: Instant) {
        for (position, event) in batch.events {
            self.enqueue(position, event, now);
        }
        self.read_through = self.read_through.max(batch.reached);
    }

    /// Where to read the log again from, if an empty queue left events there.
    pub fn next_reread(&self) -> Option<Position> {
        let empty = self.queues.values().filter(|queue| queue.events.is_empty());
        empty.filter_map(|queue| queue.resume_after).min()
    }

    /// Takes the batch that follows `after`, for each queue that stopped at or beyond `after`.
    pub fn add_reread(&mut self, after: Position, batch: EventBatch, now: Instant) {
        let resuming = self.queues.iter_mut().filter_map(|(sandbox, queue)| {
            Some((sandbox.clone(), queue.resume_after.take_if(|stopped| *stopped >= after)?))
        });
        let resuming: BTreeMap<_, _> = resuming.collect();
        for (position, event) in batch.events {
            let was_left = resuming.get(sandbox_of(&event)).is_some_and(|it| position > *it);
            if was_left && position <= self.read_through {
                self.enqueue(position, event, now);
            }
        }
        for (sandbox, stopped) in resuming {
            if batch.reached < self.read_through {
                let queue = self.queues.entry(sandbox).or_default();
                queue.resume_after.get_or_insert(stopped.max(batch.reached));
            } else {
                self.remove_if_done(&sandbox);
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.first().map(|(at, ..)| *at)
    }

    pub fn begin_attempt(&mut self, now: Instant) -> Option<Attempt> {
        self.next_due().filter(|at| *at <= now)?;
        let (.., sandbox) = self.due.pop_first()?;
        let queue = self.queues.get(&sandbox)?;
        let (_, event) = queue.events.front()?;
        Some(Attempt { event: event.clone(), number: queue.failures + 1, is_hopeless: false })
    }

    /// Takes an attempt's error, or `None` if the receiver accepted the event.
    pub fn end_attempt(
        &mut self,
        attempt: &Attempt,
        error: Option<String>,
        now: Instant,
        now_ms: u64,
    ) -> Outcome {
        let Attempt { event, number, .. } = attempt;
        let outcome = match error {
            None => Outcome::Delivered,
            Some(_) if attempt.is_last(now_ms) => Outcome::Abandoned,
            Some(_) => Outcome::Failed,
        };
        let sandbox = sandbox_of(event);
        let queue = self.queues.entry(sandbox.into()).or_default();
        let due = if outcome == Outcome::Failed {
            (queue.failures, queue.last_error) = (*number, error);
            now + FIRST_RETRY.saturating_mul(2_u32.saturating_pow(number - 1)).min(LONGEST_RETRY)
        } else {
            (queue.failures, queue.last_error) = (0, None);
            queue.events.pop_front();
            self.bytes -= bytes_of(event);
            self.finished += 1;
            now
        };
        self.due.extend(queue.events.front().map(|(position, _)| (due, *position, sandbox.into())));
        self.remove_if_done(sandbox);
        outcome
    }

    fn enqueue(&mut self, position: Position, event: EventRecord, now: Instant) {
        let sandbox = sandbox_of(&event).to_owned();
        let queue = self.queues.entry(sandbox.clone()).or_default();
        if queue.resume_after.is_some() {
            return;
        }
        if queue.events.is_empty() {
            self.due.insert((now, position, sandbox));
        } else if queue.events.len() >= MAX_QUEUE_LEN || self.bytes >= MAX_BYTES {
            queue.resume_after = Some(position.previous());
            return;
        }
        self.bytes += bytes_of(&event);
        queue.events.push_back((position, event.into()));
    }

    fn remove_if_done(&mut self, sandbox: &str) {
        let is_done = |queue: &Queue| queue.events.is_empty() && queue.resume_after.is_none();
        if self.queues.get(sandbox).is_some_and(is_done) {
            self.queues.remove(sandbox);
        }
    }
}

/// The id of an event's sandbox. It is empty if the event has none.
pub fn sandbox_of(event: &EventRecord) -> &str {
    event.sandbox_id().unwrap_or_default()
}

fn bytes_of(event: &EventRecord) -> usize {
    size_of::<EventRecord>() + event.encoded_len()
}

#[cfg(test)]
mod tests {
    use coppice_proto::cluster::Sandbox;
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    const BATCH: usize = 50;

    /// A backlog over a log of events that all happened at time zero. An event's id is its index.
    struct Harness {
        backlog: Backlog,
        log: Vec<(Position, EventRecord)>,
        began: Instant,
        elapsed_ms: u64,
    }

    impl Harness {
        fn new(sandboxes: impl IntoIterator<Item = usize>) -> Self {
            let log = sandboxes.into_iter().zip(0_u64..).map(|(sandbox, index)| {
                let sandbox = Some(Sandbox { id: sandbox.to_string(), ..Sandbox::default() });
                let event = EventRecord { id: index.to_string(), sandbox, ..Default::default() };
                (Position { revision: index + 1, nth: 1 }, event)
            });
            let backlog = Backlog::resume(WebhookProgress::default());
            Self { backlog, log: log.collect(), began: Instant::now(), elapsed_ms: 0 }
        }

        fn now(&self) -> Instant {
            self.began + Duration::from_millis(self.elapsed_ms)
        }

        fn batch(&self, after: Position) -> EventBatch {
            let next = self.log.partition_point(|(position, _)| *position <= after);
            let events = Vec::from_iter(self.log[next..].iter().take(BATCH).cloned());
            EventBatch { reached: events.last().map_or(after, |(position, _)| *position), events }
        }

        fn read(&mut self) {
            if let Some(after) = self.backlog.next_read() {
                self.backlog.add_new(self.batch(after), self.now());
            }
        }

        fn reread(&mut self) {
            if let Some(after) = self.backlog.next_reread() {
                self.backlog.add_reread(after, self.batch(after), self.now());
            }
        }

        fn end(&mut self, attempt: &Attempt, is_accepted: bool) -> Outcome {
            let error = (!is_accepted).then(|| "refused".into());
            self.backlog.end_attempt(attempt, error, self.now(), self.elapsed_ms)
        }

        /// Does all that can be done without waiting, and returns the events that were accepted.
        fn settle(&mut self, accepts: impl Fn(&EventRecord) -> bool) -> Vec<usize> {
            let mut accepted = Vec::new();
            loop {
                let before = self.backlog.progress();
                self.read();
                self.reread();
                while let Some(attempt) = self.backlog.begin_attempt(self.now()) {
                    if self.end(&attempt, accepts(&attempt.event)) == Outcome::Delivered {
                        accepted.push(attempt.event.id.parse().unwrap());
                    }
                }
                if self.backlog.progress() == before {
                    return accepted;
                }
            }
        }

        fn held(&self) -> usize {
            self.backlog.queues.values().map(|queue| queue.events.len()).sum()
        }
    }

    #[test]
    fn a_refused_event_delays_only_its_own_sandbox_even_under_a_new_leader() {
        let mut harness = Harness::new((0..1000).map(|index| index % 2));
        let accepted = harness.settle(|event| event.id != "0");
        assert_eq!(accepted, Vec::from_iter((1..1000).step_by(2)));
        assert_eq!(harness.held(), MAX_QUEUE_LEN);
        assert_eq!(harness.backlog.oldest(), Some((0, Some("refused".into()))));

        harness.backlog = Backlog::resume(harness.backlog.progress());
        assert_eq!(harness.settle(|_| true), Vec::from_iter((0..1000).step_by(2)));
        assert!(harness.backlog.progress().pending.is_empty());
        assert_eq!(harness.backlog.bytes, 0);
    }

    #[test]
    fn a_dead_receiver_takes_bounded_memory_and_misses_nothing() {
        let mut harness = Harness::new(0..3000);
        assert!(harness.settle(|_| false).is_empty());
        assert!(harness.held() < MAX_QUEUES + BATCH);
        harness.elapsed_ms = 1000;
        assert_eq!(harness.settle(|_| true), Vec::from_iter(0..3000));
    }

    #[test]
    fn an_event_is_retried_for_a_day_and_the_next_still_gets_three_attempts() {
        let mut harness = Harness::new([0, 0]);
        harness.read();
        let mut attempts = Vec::new();
        while let Some(due) = harness.backlog.next_due() {
            harness.elapsed_ms = (due - harness.began).as_secs() * 1000;
            let attempt = harness.backlog.begin_attempt(due).unwrap();
            attempts.push((harness.elapsed_ms / 1000, harness.end(&attempt, false)));
        }
        let times = Vec::from_iter(attempts.iter().map(|(at_s, _)| *at_s));
        assert_eq!(times[..4], [0, 1, 3, 7]);
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 300));
        let last = attempts.iter().position(|(_, it)| *it == Outcome::Abandoned).unwrap();
        assert!(times[last - 1] < 86_400 && times[last] >= 86_400);
        let next = Vec::from_iter(attempts[last + 1..].iter().map(|(_, outcome)| *outcome));
        assert_eq!(next, [Outcome::Failed, Outcome::Failed, Outcome::Abandoned]);
    }

    #[test]
    fn an_event_that_is_about_to_leave_the_log_is_abandoned_at_once() {
        let mut harness = Harness::new([0]);
        harness.elapsed_ms = MAX_AGE_DAYS * DAY_MS;
        harness.read();
        let mut attempt = harness.backlog.begin_attempt(harness.now()).unwrap();
        assert!(!attempt.is_too_old(DAY_MS));
        attempt.is_hopeless = attempt.is_too_old(harness.elapsed_ms);
        assert_eq!(harness.end(&attempt, false), Outcome::Abandoned);
    }

    #[test]
    fn every_event_arrives_in_order_through_failures_and_changes_of_leader() {
        for seed in 0..12 {
            let mut rng = StdRng::seed_from_u64(seed);
            let sandboxes = [2, 30, 600][rng.random_range(0..3)];
            let owners = Vec::from_iter((0..800).map(|_| rng.random_range(0..sandboxes)));
            let mut harness = Harness::new(owners.iter().copied());
            let mut missing = BTreeSet::from_iter(owners.iter().copied().zip(0_usize..));
            let (mut in_flight, mut saved) = (Vec::new(), WebhookProgress::default());
            while !missing.is_empty() {
                harness.elapsed_ms += 100;
                assert!(harness.elapsed_ms < RETRY_FOR_MS, "seed {seed}: it is stuck");
                match rng.random_range(0..1000) {
                    0 => (harness.backlog, in_flight) = (Backlog::resume(saved.clone()), vec![]),
                    1..10 => saved = harness.backlog.progress(),
                    10..50 => harness.read(),
                    50..100 => harness.reread(),
                    100..500 => in_flight.extend(harness.backlog.begin_attempt(harness.now())),
                    _ if in_flight.is_empty() => {}
                    _ => {
                        let attempt = in_flight.swap_remove(rng.random_range(0..in_flight.len()));
                        let index: usize = attempt.event.id.parse().unwrap();
                        let earlier = (owners[index], 0)..(owners[index], index);
                        assert_eq!(missing.range(earlier).next(), None, "seed {seed}: {index}");
                        if harness.end(&attempt, rng.random_bool(0.8)) == Outcome::Delivered {
                            missing.remove(&(owners[index], index));
                        }
                    }
                }
            }
        }
    }
}
