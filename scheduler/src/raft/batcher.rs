//! Group commit: the entries that wait at the same time share one record of the log.
//!
//! openraft, sled and the network each have a cost for every record, which is more than applying
//! most entries takes. So the leader writes in rounds. A round takes every entry that is waiting,
//! and the next begins once those are applied.
//!
//! Callers that get their answers often write again at once. A round that began without them would
//! leave them waiting for all of it, and every member would sync twice as often. So a busy leader
//! lingers briefly between rounds. With only a few writers, it never does.
//!
//! Here an *entry* is one command, and a *record* is what openraft calls an entry of its log.
//!
//! A batch changes only how entries are stored. They are applied one by one in the order of their
//! arrival, and each gets its own revision and its own verdict, after its record is committed.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::Error;
use openraft::{
    Raft,
    errors::{ClientWriteError, ForwardReason},
    impls::ProgressResponder,
    type_config::alias::LeaderIdOf,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    Member, Proposal, Types, Verdict,
    machine::{State, StateMachine},
    unavailable,
};

/// The most that a batch of several entries holds. sled keeps up to 17 records in a page, whatever
/// their size, so this makes pages of at most 68 KiB. Twice as much would pass the 128 KiB at which
/// sled gives a page a file of its own, with more syncs. It would also double the memory of the
/// hundreds of pages that sled always caches. With its framing, a record fits a block of 4 KiB.
const BATCH_BYTES: usize = 3840;
/// Limits how long Raft is busy with one round, during which it sends no heartbeat.
const ROUND_ENTRIES: usize = 4096;
/// How long after a round the next may wait for more entries. The timer adds up to as much again.
const LINGER: Duration = Duration::from_millis(1);
/// The leader lingers only if at least this many entries were in the last round or waiting for it.
const MIN_WRITERS: usize = 8;
/// A round with this many entries gains little from more, so it does not wait for them.
const ENOUGH_ENTRIES: usize = 128;

/// Why an entry has no verdict.
#[derive(Clone)]
pub enum WriteError {
    /// The quorum has been slow to answer. The entry is not in the log, and may be written again.
    LeaseExpired,
    TermOver,
    Fatal(Error),
}

type Reply = oneshot::Sender<Result<Verdict, WriteError>>;

/// Queues entries for one leader's term.
pub struct Batcher(mpsc::UnboundedSender<(Bytes, Reply)>);

impl Batcher {
    /// Also returns the task that writes the entries. It ends when the batcher is dropped.
    pub fn new(
        member: &Member,
        leader: LeaderIdOf<Types>,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let (sender, queue) = mpsc::unbounded_channel();
        let writer = Writer { raft: member.raft.clone(), state: member.state.clone(), leader };
        (Self(sender), writer.run(queue))
    }

    /// Commits and applies an encoded entry.
    pub async fn write(&self, entry: Bytes) -> Result<Verdict, WriteError> {
        let (reply, verdict) = oneshot::channel();
        self.0.send((entry, reply)).map_err(|_| WriteError::TermOver)?;
        verdict.await.unwrap_or(Err(WriteError::TermOver))
    }
}

struct Writer {
    raft: Raft<Types, StateMachine>,
    state: Arc<State>,
    leader: LeaderIdOf<Types>,
}

impl Writer {
    async fn run(self, mut queue: mpsc::UnboundedReceiver<(Bytes, Reply)>) {
        let (mut waiting, mut writers, mut deadline) = (Vec::new(), 0, Instant::now());
        while queue.recv_many(&mut waiting, ROUND_ENTRIES).await > 0 {
            if writers >= MIN_WRITERS && Instant::now() < deadline {
                gather(&mut queue, &mut waiting, ENOUGH_ENTRIES.min(writers), deadline).await;
            }
            let (taken, mut queued) = (waiting.len(), None);
            // Format 3 has no batches.
            let limit = if self.state.ledger.read().has_format_4() { BATCH_BYTES } else { 0 };
            let mut submitted = Vec::new();
            for (entries, replies) in split(waiting.drain(..), limit) {
                submitted.push((self.submit(Proposal::of(entries)).await, replies));
            }
            for (outcome, replies) in submitted {
                let outcome = outcome.await;
                // Count before the first answer, or a caller that writes again would count twice.
                queued = queued.or(Some(queue.len()));
                match outcome {
                    Ok(verdicts) => {
                        replies.into_iter().zip(verdicts).for_each(|(to, it)| _ = to.send(Ok(it)));
                    }
                    Err(error) => {
                        replies.into_iter().for_each(|to| _ = to.send(Err(error.clone())))
                    }
                }
            }
            (writers, deadline) = (taken + queued.unwrap_or(0), Instant::now() + LINGER);
        }
    }

    /// Hands a record to Raft, and returns a future for its entries' verdicts.
    async fn submit(
        &self,
        proposal: Proposal,
    ) -> impl Future<Output = Result<Vec<Verdict>, WriteError>> + use<> {
        let (responder, outcome) = ProgressResponder::complete_only();
        let sent = self.raft.write(proposal).with_leader(self.leader).responder(responder).await;
        async {
            sent.map_err(|error| WriteError::Fatal(unavailable(error)))?;
            match outcome.await.map_err(|error| WriteError::Fatal(unavailable(error)))? {
                Ok(applied) => Ok(applied.data),
                Err(ClientWriteError::ForwardToLeader(refusal))
                    if refusal.reason == ForwardReason::LeaseExpired =>
                {
                    Err(WriteError::LeaseExpired)
                }
                Err(_) => Err(WriteError::TermOver),
            }
        }
    }
}

/// Receives until `waiting` has `count` items, or the deadline has passed.
async fn gather<T>(
    queue: &mut mpsc::UnboundedReceiver<T>,
    waiting: &mut Vec<T>,
    count: usize,
    deadline: Instant,
) {
    let fill = async {
        while waiting.len() < count && queue.recv_many(waiting, ROUND_ENTRIES - count).await > 0 {}
    };
    _ = timeout_at(deadline, fill).await;
}

/// Splits entries, in order, into batches of at most `limit` bytes. A larger entry is alone in its
/// batch.
fn split<T>(waiting: impl Iterator<Item = (Bytes, T)>, limit: usize) -> Vec<(Vec<Bytes>, Vec<T>)> {
    let (mut batches, mut bytes) = (Vec::<(Vec<_>, Vec<_>)>::new(), 0);
    for (entry, reply) in waiting {
        bytes += entry.len();
        match batches.last_mut() {
            Some((entries, replies)) if bytes <= limit => {
                entries.push(entry);
                replies.push(reply);
            }
            _ => {
                bytes = entry.len();
                batches.push((vec![entry], vec![reply]));
            }
        }
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn lingering_ends_at_the_count_or_the_deadline_and_loses_nothing() {
        let ((sender, mut queue), mut waiting) = (mpsc::unbounded_channel(), vec![0]);
        let send = async {
            for item in 1..3 {
                tokio::task::yield_now().await;
                sender.send(item).unwrap();
            }
        };
        let far = Instant::now() + Duration::from_hours(1);
        tokio::join!(gather(&mut queue, &mut waiting, 3, far), send);
        assert_eq!(waiting, [0, 1, 2]);

        sender.send(3).unwrap();
        gather(&mut queue, &mut waiting, 9, Instant::now() + LINGER).await;
        assert_eq!(waiting, [0, 1, 2, 3]);
    }

    #[test]
    fn batches_keep_their_order_and_their_limit() {
        let sizes = [4, 6, 1, 11, 1, 8, 2];
        let split = |limit| {
            let batches = split(sizes.into_iter().map(|len| (vec![0; len].into(), len)), limit);
            Vec::from_iter(batches.into_iter().map(|(entries, replies)| {
                assert!(entries.iter().map(Bytes::len).eq(replies.iter().copied()));
                replies
            }))
        };
        assert_eq!(split(10), [vec![4, 6], vec![1], vec![11], vec![1, 8], vec![2]]);
        assert_eq!(split(0), sizes.map(|len| vec![len]));
    }
}
