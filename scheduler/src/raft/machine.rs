//! The ledger as openraft's state machine. It lives in memory, and a start rebuilds it from the
//! last dump and the log.

use std::{fs::File, io, path::Path, sync::Arc};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{LogIdOf, SnapshotOf, StoredMembershipOf},
};
use parking_lot::RwLock;
use tokio::task::spawn_blocking;

use super::{
    Types,
    dump::{self, DumpFile, Meta},
};
use crate::{
    feed::Feed,
    ledger::{Ledger, Sections},
};

pub struct Machine {
    pub ledger: Arc<RwLock<Ledger>>,
    pub feed: Arc<Feed>,
    applied: Meta,
    file: Arc<DumpFile>,
}

impl Machine {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let file = DumpFile::new(dir);
        let (applied, ledger) = match file.open()? {
            Some((meta, dump)) => (meta, Ledger::load(dump::read(dump)?)?),
            None => Default::default(),
        };
        let feed = Arc::new(Feed::default());
        Ok(Self { ledger: Arc::new(RwLock::new(ledger)), feed, applied, file: Arc::new(file) })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = File;
    type SnapshotBuilder = Dumper;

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
            let mut progress = None;
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => {
                    let members = StoredMembershipOf::<Types>::new(Some(entry.log_id), members);
                    self.applied.last_membership = members;
                }
                EntryPayload::Normal(entry) => {
                    // Under one lock, so that whoever finds a call pending cannot miss its answer.
                    let mut ledger = self.ledger.write();
                    let (verdict, effects) = ledger.apply(entry);
                    if responder.is_some() {
                        progress = Some(verdict.map(|outcome| self.feed.follow(outcome)));
                    }
                    self.feed.publish(effects);
                }
            }
            if let Some(responder) = responder {
                responder.send(progress);
            }
        }
        self.feed.set_next_due(self.ledger.read().next_due());
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Dumper {
        let sections = Arc::new(self.ledger.read().dump());
        Dumper { meta: self.applied.clone(), sections, file: self.file.clone() }
    }

    async fn install_snapshot(&mut self, meta: &Meta, snapshot: File) -> io::Result<()> {
        let (file, received) = (self.file.clone(), meta.clone());
        let install = move || {
            let ledger = Ledger::load(dump::read(snapshot)?)?;
            file.write(&received, &ledger.dump()).map(|()| ledger)
        };
        let ledger = spawn_blocking(install).await??;
        self.feed.set_next_due(ledger.next_due());
        *self.ledger.write() = ledger;
        self.applied = meta.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, File>>> {
        current(&self.file)
    }
}

pub struct Dumper {
    meta: Meta,
    sections: Arc<Sections>,
    file: Arc<DumpFile>,
}

impl RaftSnapshotBuilder<Types> for Dumper {
    type SnapshotData = File;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, File>> {
        let (file, meta, sections) = (self.file.clone(), self.meta.clone(), self.sections.clone());
        spawn_blocking(move || file.write(&meta, &sections)).await??;
        current(&self.file)?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

fn current(file: &DumpFile) -> io::Result<Option<SnapshotOf<Types, File>>> {
    Ok(file.open()?.map(|(meta, snapshot)| openraft::Snapshot { meta, snapshot }))
}
