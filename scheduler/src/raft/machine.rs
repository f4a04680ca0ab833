//! The ledger as openraft's state machine. It lives in memory, and a start rebuilds it from the
//! last dump and the log.

use std::{
    fs::File,
    io, mem,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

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
    Member, Proposal, Types,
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
        let state = State { ledger: RwLock::new(ledger), feed, file, dumped_rows: rows.into() };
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
        let State { ledger, feed, .. } = &*self.state;
        while let Some((entry, responder)) = entries.try_next().await? {
            // Yield, so that a long replay does not block heartbeats.
            consume_budget().await;
            self.applied.last_log_id = Some(entry.log_id);
            let mut pending = None;
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => {
                    let members = StoredMembershipOf::<Types>::new(Some(entry.log_id), members);
                    self.applied.last_membership = members;
                }
                EntryPayload::Normal(Proposal(bytes)) => {
                    let entry = Entry::decode(bytes.clone())?;
                    // Apply and publish under one lock, so that whoever finds a call pending cannot
                    // miss its answer.
                    let mut ledger = ledger.write();
                    let (verdict, effects) = ledger.apply(entry);
                    if responder.is_some() {
                        feed.traces.note_applied(&bytes, effects.revision);
                        pending = Some(verdict.map(|outcome| feed.follow(outcome)));
                    }
                    feed.publish(effects);
                }
            }
            if let Some(responder) = responder {
                responder.send(pending);
            }
        }
        feed.set_next_due(ledger.read().next_due());
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> DumpBuilder {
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
