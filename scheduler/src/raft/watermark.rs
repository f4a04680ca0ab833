//! Notices a log that has lost writes which it had acknowledged.
//!
//! sled takes a damaged tail for the end of its log. So each sync has a number, which is written to
//! sled before the sync, and to a file outside it afterwards. No crash leaves the file ahead of
//! sled, so a file that is ahead proves a loss. The file is synced in the background, where no
//! commit waits for it: after a power cut it may lag a little, which only hides the last few syncs.
//!
//! ```text
//! file = number:u64 !number:u64     big-endian
//! ```

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    panic::{self, AssertUnwindSafe},
    path::Path,
    sync::mpsc,
    thread,
    time::Duration,
};

const TREE: &str = "watermark";
const KEY: &str = "syncs";
const SYNC_INTERVAL: Duration = Duration::from_millis(100);

pub struct Watermark {
    tree: sled::Tree,
    file: File,
    /// The last sync number that was written to sled.
    number: u64,
    wake_syncer: mpsc::SyncSender<()>,
}

impl Watermark {
    /// Fails if `db` is behind the file at `path`. A log with no such file is taken as it is.
    pub fn open(db: &sled::Db, path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let tree = db.open_tree(TREE)?;
        let number = tree.get(KEY)?.and_then(|value| decode(&value)).unwrap_or(0);
        let mut bytes = [0; 16];
        let len = file.read_at(&mut bytes, 0)?;
        if let Some(acknowledged) = decode(&bytes[..len]).filter(|&it| it > number) {
            return Err(damaged(format_args!(
                "it has lost writes that it acknowledged, and ends at sync {number} of {acknowledged}"
            )));
        }
        // The file gets its block now, while the caller has made space.
        if len == 0 {
            file.write_all_at(&encode(0), 0)?;
        }

        let ((wake_syncer, wakes), synced) = (mpsc::sync_channel(1), file.try_clone()?);
        thread::Builder::new().name("raft-watermark".into()).spawn(move || {
            for () in wakes {
                if let Err(error) = synced.sync_data() {
                    tracing::error!("cannot sync the log's watermark: {error}");
                }
                thread::sleep(SYNC_INTERVAL);
            }
        })?;
        Ok(Self { tree, file, number, wake_syncer })
    }

    /// Call this after the writes that a sync covers, and before the sync.
    pub fn begin_sync(&mut self) -> io::Result<()> {
        self.number += 1;
        Ok(self.tree.insert(KEY, encode(self.number)).map(drop)?)
    }

    /// Call this after the sync, and before its writes are acknowledged.
    pub fn end_sync(&self) -> io::Result<()> {
        self.file.write_all_at(&encode(self.number), 0)?;
        // If the channel is full, a sync is due anyway.
        _ = self.wake_syncer.try_send(());
        Ok(())
    }
}

/// The error for a damaged log, which tells the operator how to recover.
pub fn damaged(how: impl std::fmt::Display) -> io::Error {
    let message = format!(
        "the log is damaged ({how}), so this scheduler must not vote. To replace it, empty the \
         folder, start it, and run `coppice cluster member add NAME ENDPOINT`. If it is the only \
         scheduler, run `coppice scheduler backup` to save what is left, move the folder aside, \
         and run `coppice scheduler restore`"
    );
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// Runs the first reads of a log. sled panics on some kinds of damage, where it should fail.
pub fn catch_damage<T>(read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    outcome.unwrap_or_else(|_| Err(damaged("sled cannot read it")))
}

fn encode(number: u64) -> Vec<u8> {
    [number.to_be_bytes(), (!number).to_be_bytes()].concat()
}

/// A file that was never synced may come back empty or as zeros.
fn decode(bytes: &[u8]) -> Option<u64> {
    let number = u64::from_be_bytes(*bytes.first_chunk()?);
    (bytes == encode(number)).then_some(number)
}
