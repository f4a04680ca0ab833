//! The ledger as openraft's state machine. It lives in memory, and a start rebuilds it from the
//! last dump and the log.

use std::{
    fs::File,
    io, mem,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{LogIdOf, SnapshotOf, StoredMembershipOf},
};
use parking_lot::RwLock;
use prost::Message;
use tokio::task::{coop::consume_budget, spawn_blocking};

use super::{
    Member, Types, Verdict,
    dump::{self, DumpFile, Meta},
};
use crate::{
    feed::Feed,
    ledger::{Ledger, Sections},
    stored::Entry,
};

pub struct StateMachine {
    pub state: Arc<State>,
    applied: Meta,
}

/// What the machine shares with the rest of the member.
pub struct State {
    pub ledger: RwLock<Ledger>,
    pub feed: Arc<Feed>,
    pub file: DumpFile,
    /// How many rows the last dump had, which is what the next will cost.
    pub dumped_rows: AtomicUsize,
    /// How many entries have been applied since the last dump began, counting each in a batch.
    pub undumped_entries: AtomicU64,
}

impl StateMachine {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let file = DumpFile::new(dir);
        let (applied, ledger, rows) = match file.open()? {
            Some((meta, dump)) => {
                let sections = dump::read(dump)?;
                let rows = rows(&sections);
                (meta, Ledger::load(sections)?, rows)
            }
            None => Default::default(),
        };
        let feed = Arc::new(Feed::default());
        feed.reset(&ledger);
        let (dumped_rows, undumped_entries) = (rows.into(), 0.into());
        let state =
            State { ledger: RwLock::new(ledger), feed, file, dumped_rows, undumped_entries };
        Ok(Self { state: Arc::new(state), applied })
    }
}

impl Member {
    /// The effects of what this member applies, whether it leads or not.
    pub fn feed(&self) -> &Feed {
        &self.state.feed
    }
}

impl State {
    /// Applies a record's entries. Returns their verdicts if they were proposed here.
    fn apply(&self, entries: &[Bytes], proposed_here: bool) -> io::Result<Vec<Verdict>> {
        let mut verdicts = Vec::new();
        // Apply and publish under one lock, so that whoever finds a call pending cannot miss its
        // answer.
        let mut ledger = self.ledger.write();
        for entry in entries {
            let (verdict, effects) = ledger.apply(Entry::decode(entry.clone())?);
            if proposed_here {
                self.feed.traces.note_applied(entry, effects.revision);
                verdicts.push(verdict.map(|outcome| self.feed.follow(outcome)));
            }
            self.feed.publish(effects);
        }
        Ok(verdicts)
    }

    fn write_dump(&self, meta: &Meta, sections: &Sections) -> io::Result<()> {
        self.dumped_rows.store(rows(sections), Relaxed);
        self.file.write(meta, sections)
    }

    fn current_dump(&self) -> io::Result<Option<SnapshotOf<Types, File>>> {
        Ok(self.file.open()?.map(|(meta, snapshot)| openraft::Snapshot { meta, snapshot }))
    }
}

fn rows(sections: &Sections) -> usize {
    sections.iter().map(Vec::len).sum()
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = File;
    type SnapshotBuilder = DumpBuilder;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.applied.last_log_id = Some(entry.log_id);
            let (mut verdicts, mut count) = (Vec::new(), 1);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => {
                    let members = StoredMembershipOf::<Types>::new(Some(entry.log_id), members);
                    self.applied.last_membership = members;
                }
                EntryPayload::Normal(proposal) => {
                    let entries = proposal.into_entries()?;
                    count = entries.len();
                    verdicts = self.state.apply(&entries, responder.is_some())?;
                }
            }
            if let Some(responder) = responder {
                responder.send(verdicts);
            }
            self.state.undumped_entries.fetch_add(count as u64, Relaxed);
            // Yield now and then, so that a long replay does not block heartbeats.
            for _ in 0..count {
                consume_budget().await;
            }
        }
        self.state.feed.set_next_due(self.state.ledger.read().next_due());
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> DumpBuilder {
        self.state.undumped_entries.store(0, Relaxed);
        let frozen = Box::new(self.state.ledger.read().freeze());
        DumpBuilder { meta: self.applied.clone(), frozen: Some(frozen), state: self.state.clone() }
    }

    async fn install_snapshot(&mut self, meta: &Meta, snapshot: File) -> io::Result<()> {
        let (state, received) = (self.state.clone(), meta.clone());
        let install = move || {
            let ledger = Ledger::load(dump::read(snapshot)?)?;
            state.write_dump(&received, &ledger.dump())?;
            state.feed.reset(&ledger);
            // The old ledger is freed after the lock is released.
            let _old = mem::replace(&mut *state.ledger.write(), ledger);
            Ok::<_, io::Error>(())
        };
        spawn_blocking(install).await??;
        self.applied = meta.clone();
        self.state.undumped_entries.store(0, Relaxed);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, File>>> {
        self.state.current_dump()
    }
}

/// Writes one dump, while the machine goes on.
pub struct DumpBuilder {
    meta: Meta,
    frozen: Option<Box<dyn FnOnce() -> Sections + Send + Sync>>,
    state: Arc<State>,
}

impl RaftSnapshotBuilder<Types> for DumpBuilder {
    type SnapshotData = File;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, File>> {
        let (state, meta) = (self.state.clone(), self.meta.clone());
        if let Some(sections) = self.frozen.take() {
            spawn_blocking(move || state.write_dump(&meta, &sections())).await??;
        }
        self.state.current_dump()?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}
