//! Handles a ledger outside any Raft group: for writing a backup, and for seeding a new group from
//! one.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
    pin::pin,
    sync::Arc,
};

use futures::TryStreamExt;
use openraft::{
    EntryPayload, LogIdOptionExt, RaftLogReader,
    type_config::alias::{LogIdOf, StoredMembershipOf, VoteOf},
};
use prost::Message;

use super::{
    Address, Member, Membership, Types,
    disk::{LOG_DIR, Sled, WATERMARK_FILE},
    dump::{self, DumpFile, Meta},
    flush::sync_path,
    log::Log,
};
use crate::{
    ledger::{Ledger, Sections},
    stored::{self, Entry},
};

/// The file with a restored dump, from which the first founder bootstraps the group.
const SEED: &str = "restored";

pub fn encode(out: impl Write, sections: &Sections) -> io::Result<()> {
    dump::write(out, &Meta::default(), sections).map(drop)
}

pub fn decode(input: impl Read) -> io::Result<Ledger> {
    Ledger::load(dump::read(input)?)
}

/// Rebuilds the ledger from a stopped member's directory. It may include entries that were never
/// committed, but their callers were told that they might still take effect.
pub async fn salvage(dir: &Path) -> io::Result<Ledger> {
    if !dir.join(LOG_DIR).try_exists()? {
        return Err(io::Error::other("it holds no log"));
    }
    let mut log = Log::open(Arc::new(Sled::open_unchecked(dir)?))?;
    let (mut next, mut ledger) = match DumpFile::new(dir).open()? {
        Some((meta, file)) => (meta.last_log_id.next_index(), decode(file)?),
        None => Default::default(),
    };
    let mut entries = pin!(log.entries_stream(next..).await);
    // What follows a hole in a damaged log would be applied to the wrong state.
    while let Some(entry) = entries.try_next().await?.filter(|entry| entry.log_id.index == next) {
        next += 1;
        if let EntryPayload::Normal(proposal) = entry.payload {
            for entry in proposal.into_entries()? {
                _ = ledger.apply(Entry::decode(entry)?);
            }
        }
    }
    Ok(ledger)
}

/// Creates the directory, and checks that no member has used it.
pub fn prepare(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    for name in [LOG_DIR, WATERMARK_FILE, "ledger"] {
        if dir.join(name).try_exists()? {
            return Err(io::Error::other(
                "it is not empty; move it aside, and those of the other founders",
            ));
        }
    }
    std::path::absolute(dir)?.parent().map_or(Ok(()), sync_path)
}

pub fn write_seed(dir: &Path, ledger: &Ledger) -> io::Result<()> {
    dump::write_file(dir, SEED, &Meta::default(), &ledger.dump())
}

fn seed_vote() -> VoteOf<Types> {
    stored::Vote { term: 1, leader: 0, committed: true }.into()
}

/// Leaves a seeded directory as a kill does after the seed's vote is saved, and before its dump is.
#[cfg(test)]
pub async fn interrupt_bootstrap(dir: &Path) -> io::Result<()> {
    use openraft::storage::RaftLogStorage;

    let mut log = Log::open_verified(Arc::new(Sled::open(dir, sync_path)?))?;
    log.load_or_create_id().await?;
    log.save_vote(&seed_vote()).await
}

impl Member {
    pub(super) fn has_seed(&self) -> io::Result<bool> {
        self.config.data_dir.join(SEED).try_exists()
    }

    pub(super) fn remove_seed(&self) -> io::Result<()> {
        fs::remove_file(self.config.data_dir.join(SEED))
    }

    /// Bootstraps the group from the seed file, if there is one. The seed is installed as if a
    /// leader had sent it, so the other founders find no entries to copy and are sent the dump.
    pub(super) async fn bootstrap_from_seed(
        &self,
        members: &BTreeMap<u64, Address>,
    ) -> io::Result<bool> {
        let snapshot = match File::open(self.config.data_dir.join(SEED)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            file => file?,
        };
        let voters = vec![members.keys().copied().collect()];
        let members = Membership::new(voters, members.clone()).map_err(io::Error::other)?;
        let last_log_id =
            Some(LogIdOf::<Types>::from(stored::LogId { term: 1, leader: 0, index: 1 }));
        let last_membership = StoredMembershipOf::<Types>::new(last_log_id, members);
        let dump = openraft::Snapshot { meta: Meta { last_log_id, last_membership }, snapshot };
        self.raft.install_full_snapshot(seed_vote(), dump).await.map_err(io::Error::other)?;
        self.remove_seed()?;
        self.raft.trigger().elect(false).await.map_err(io::Error::other)?;
        Ok(true)
    }
}
