use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

use coppice_proto::{Call, Idempotency};
use coppice_storage::{ClusterKey, Store, StoreConfig};
use futures::{FutureExt, future::join_all};
use openraft::{
    EntryPayload, RaftLogReader, StorageError, Vote,
    storage::{IOFlushed, RaftLogStorage, RaftLogStorageExt},
    testing::log::{StoreBuilder, Suite},
    type_config::{
        TypeConfigExt,
        alias::{EntryOf, LogIdOf},
    },
};
use parking_lot::Mutex;
use tempfile::{TempDir, tempdir};

use super::{
    disk::Sled,
    flush::{SyncFn, sync_path},
    log::Log,
    machine::StateMachine,
    *,
};
use crate::{
    Config,
    ledger::Ledger,
    stored::{self, Command, FORMAT, OLDEST_FORMAT, Objects, SetSecret},
};

const MEMBER: u64 = 1;

fn config(dir: &Path) -> Config {
    let store = Store::open(StoreConfig::new(format!("file://{}/store", dir.display())));
    Config::new(dir, store.unwrap(), ClusterKey::generate())
}

impl Member {
    /// Leads a group of one, with no `Leader` to add entries.
    pub async fn alone(dir: &Path) -> (Arc<Self>, Arc<Replica>) {
        let member = Self::open(config(dir).into()).await.unwrap();
        (member.clone(), member.lead().await.unwrap())
    }

    /// What it has applied so far, whether or not it leads.
    pub fn read_local<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.state.ledger.read())
    }

    /// The last entry that it has purged, which a follower without it needs a dump for.
    pub fn purged(&self) -> Option<u64> {
        self.metrics(|metrics| metrics.purged.map(|id| id.index))
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn last_warning(&self) -> String {
        self.last_warning.lock().clone()
    }

    pub async fn campaign(&self) {
        self.raft.trigger().elect(false).await.unwrap();
    }

    pub async fn has_never_voted(&self) -> bool {
        self.is_uninitialized().await.unwrap()
    }
}

impl Replica {
    /// Dumps the ledger now, and purges the log that the dump covers.
    pub async fn dump(&self) {
        let raft = &self.member.raft;
        let wait = raft.wait(Some(Duration::from_secs(120)));
        let applied = raft.ensure_linearizable(openraft::ReadPolicy::ReadIndex).await;
        let applied = applied.unwrap().index();
        let covers = move |id: Option<LogIdOf<Types>>| id.is_some_and(|id| id.index >= applied);
        raft.trigger().snapshot().await.unwrap();
        wait.metrics(|metrics| covers(metrics.snapshot), "dump").await.unwrap();
        raft.trigger().purge_log(applied).await.unwrap();
        wait.metrics(|metrics| covers(metrics.purged), "purge").await.unwrap();
    }
}

fn open(dir: &Path, sync: impl SyncFn) -> io::Result<Log> {
    Log::open(Arc::new(Sled::open(dir, sync)?))
}

fn log_id(index: u64) -> LogIdOf<Types> {
    stored::LogId { term: 1, leader: MEMBER, index }.into()
}

fn entry(index: u64, bytes: usize) -> EntryOf<Types> {
    let entry = stored::Entry { tenant: "x".repeat(bytes), ..Default::default() };
    let entry = Proposal::Entry(prost::Message::encode_to_vec(&entry).into());
    openraft::Entry { log_id: log_id(index), payload: EntryPayload::Normal(entry) }
}

async fn condemn(replica: &Replica, name: &str) {
    replica.commit(Command::Condemn(Objects { names: vec![name.into()] })).await.unwrap();
}

/// The files in a data directory's `log` and in its `blobs`, with their lengths.
fn files(dir: &Path) -> HashMap<PathBuf, u64> {
    let dir = &dir.join("log");
    let entries = fs::read_dir(dir).unwrap().chain(fs::read_dir(dir.join("blobs")).unwrap());
    let sized = |entry: fs::DirEntry| Some((entry.path(), entry.metadata().ok()?.len()));
    entries.filter_map(|entry| sized(entry.unwrap())).filter(|(path, _)| path.is_file()).collect()
}

struct Stores;

impl StoreBuilder<Types, Log, StateMachine, TempDir> for Stores {
    async fn build(&self) -> Result<(TempDir, Log, StateMachine), StorageError<Types>> {
        let dir = tempdir().unwrap();
        let log = open(dir.path(), sync_path).unwrap();
        let machine = StateMachine::open(dir.path()).unwrap();
        Ok((dir, log, machine))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(Stores).await.unwrap();
}

#[tokio::test]
async fn every_file_is_synced_whole_before_a_write_is_acknowledged() {
    let dir = tempdir().unwrap();
    let synced = Arc::new(Mutex::new(HashMap::new()));
    let record = synced.clone();
    let watch = move |path: &Path| {
        let len = fs::metadata(path)?.len();
        sync_path(path).map(|()| _ = record.lock().insert(path.to_owned(), len))
    };
    let mut log = open(dir.path(), watch).unwrap();
    let (db, blobs) = (dir.path().join("log/db"), dir.path().join("log/blobs"));

    synced.lock().remove(&db);
    log.save_vote(&Vote::new(1, MEMBER)).await.unwrap();
    assert!(synced.lock().contains_key(&db));

    for index in 0..3 {
        synced.lock().retain(|path, _| *path != db && *path != blobs);
        log.blocking_append([entry(index, 300_000)]).await.unwrap();
        let (files, synced) = (files(dir.path()), synced.lock());
        assert!(files.keys().any(|path| path.starts_with(&blobs)), "the entry did not spill");
        assert!(synced.contains_key(&blobs));
        for (path, len) in files {
            assert_eq!(synced.get(&path), Some(&len), "{}", path.display());
        }
    }
}

/// A log whose main file's syncs each announce themselves, and then wait for their result.
fn gated(dir: &Path) -> (Log, mpsc::Receiver<()>, mpsc::Sender<io::Result<()>>) {
    let ((begin, begun), (end, ended)) = (mpsc::channel(), mpsc::channel());
    let armed = Arc::new(std::sync::OnceLock::new());
    let gate = armed.clone();
    let sync = move |path: &Path| {
        if gate.get().is_some() && path.ends_with("db") {
            _ = begin.send(());
            ended.recv().map_err(io::Error::other)??;
        }
        sync_path(path)
    };
    let log = open(dir, sync).unwrap();
    armed.set(()).unwrap();
    (log, begun, end)
}

async fn append(log: &mut Log, index: u64) -> impl Future<Output = io::Result<()>> + Unpin + use<> {
    let (done, flushed) = Types::oneshot();
    log.append([entry(index, 1)], IOFlushed::signal(done)).await.unwrap();
    flushed.map(Result::unwrap)
}

#[tokio::test]
async fn writes_that_arrive_during_a_sync_wait_for_the_next_and_share_it() {
    let dir = tempdir().unwrap();
    let (mut log, begun, end) = gated(dir.path());
    let mut first = append(&mut log, 0).await;
    begun.recv().unwrap();
    let mut later = Vec::new();
    for index in 1..20 {
        later.push(append(&mut log, index).await);
    }
    assert!((&mut first).now_or_never().is_none());

    end.send(Ok(())).unwrap();
    first.await.unwrap();
    begun.recv().unwrap();
    assert!(later.iter_mut().all(|write| write.now_or_never().is_none()));
    end.send(Ok(())).unwrap();
    drop(end);
    futures::future::try_join_all(later).await.unwrap();
}

#[tokio::test]
async fn after_a_failed_sync_no_write_is_acknowledged() {
    let dir = tempdir().unwrap();
    let (mut log, _begun, end) = gated(dir.path());
    end.send(Err(io::ErrorKind::StorageFull.into())).unwrap();
    end.send(Ok(())).unwrap();
    assert!(append(&mut log, 0).await.await.is_err());
    assert!(log.save_vote(&Vote::new(2, MEMBER)).await.is_err());
}

#[tokio::test]
async fn a_purged_log_stops_growing() {
    let dir = tempdir().unwrap();
    let mut log = open(dir.path(), sync_path).unwrap();
    let (rounds, entries, bytes) = (100, 100, 4000);
    for round in 0..rounds {
        let first = round * entries;
        log.blocking_append((first..first + entries).map(|at| entry(at, bytes))).await.unwrap();
        log.purge(log_id(first)).await.unwrap();
    }
    let (written, kept) =
        (rounds * entries * bytes as u64, files(dir.path()).values().sum::<u64>());
    assert!(kept < written / 2, "{kept} bytes of {written} are still on disk");
}

#[tokio::test]
async fn old_entries_come_from_the_disk_in_pages_and_purged_ones_never() {
    let dir = tempdir().unwrap();
    let mut log = open(dir.path(), sync_path).unwrap();
    log.blocking_append((0..100).map(|index| entry(index, 100_000))).await.unwrap();
    log.purge(log_id(9)).await.unwrap();
    let indexes =
        |entries: Vec<EntryOf<Types>>| Vec::from_iter(entries.iter().map(|it| it.log_id.index));
    for start in [10, 55, 80] {
        let page = log.limited_get_log_entries(start, 100).await.unwrap();
        assert_eq!(indexes(page), Vec::from_iter(start..start + 11));
    }
    let all = futures::TryStreamExt::try_collect(log.entries_stream(..).await).await.unwrap();
    assert_eq!(indexes(all), Vec::from_iter(10..100));
}

#[tokio::test]
async fn a_directory_keeps_its_id_and_a_new_one_draws_another() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let id = async |dir: &TempDir| {
        open(dir.path(), sync_path).unwrap().load_or_create_id().await.unwrap()
    };
    assert_eq!(id(&first).await, id(&first).await);
    assert_ne!(id(&first).await, id(&second).await);
}

#[tokio::test]
async fn a_replica_whose_term_is_over_stays_out_when_its_member_leads_again() {
    let dir = tempdir().unwrap();
    let (member, old) = Member::alone(dir.path()).await;
    old.end().await;
    let new = member.lead().await.unwrap();
    old.commit(Command::Condemn(Objects { names: vec!["late".into()] })).await.unwrap_err();
    old.read_barrier().await.unwrap_err();
    condemn(&new, "timely").await;
    assert_eq!(new.read(|ledger| ledger.header.revision).await.unwrap(), 1);
    member.shutdown().await;
}

#[tokio::test]
async fn a_restart_joins_the_dump_and_the_log_after_it() {
    let dir = tempdir().unwrap();
    let (member, replica) = Member::alone(dir.path()).await;
    condemn(&replica, "dumped").await;
    replica.dump().await;
    condemn(&replica, "logged").await;
    let before = replica.read_local(Ledger::dump);
    member.shutdown().await;
    drop((member, replica));

    let (member, replica) = Member::alone(dir.path()).await;
    assert_eq!(replica.read_local(|ledger| ledger.condemned.all().count()), 2);
    assert_eq!(replica.read_local(Ledger::dump), before);
    member.shutdown().await;
}

async fn bootstrap(replica: &Replica, version: u32) {
    let cluster = stored::Cluster { version, ..Default::default() };
    replica.commit(Command::Bootstrap(cluster)).await.unwrap();
}

async fn last_record(replica: &Replica) -> u64 {
    let last = replica.member.raft.with_raft_state(|it| it.log_ids.last().map(|id| id.index));
    last.await.unwrap().unwrap()
}

/// Commits this many entries at once, and returns how many records they took.
async fn condemn_many(replica: &Replica, count: usize) -> u64 {
    let before = last_record(replica).await;
    let names = Vec::from_iter((0..count).map(|n| n.to_string()));
    join_all(names.iter().map(|name| condemn(replica, name))).await;
    last_record(replica).await - before
}

#[tokio::test]
async fn entries_share_records_only_from_format_4_and_every_reader_finds_them() {
    let dir = tempdir().unwrap();
    let (member, replica) = Member::alone(dir.path()).await;
    bootstrap(&replica, 3).await;
    assert_eq!(condemn_many(&replica, 20).await, 20);
    replica.commit(Command::RaiseFormat(4)).await.unwrap();
    assert_eq!(condemn_many(&replica, 25).await, 1);
    assert!((2..50).contains(&condemn_many(&replica, 500).await));
    let before = replica.read_local(Ledger::dump);
    assert_eq!(replica.read_local(|it| (it.header.revision, it.condemned.len())), (547, 500));
    member.shutdown().await;
    drop((member, replica));

    assert_eq!(recovery::salvage(dir.path()).await.unwrap().dump(), before);
    let (member, replica) = Member::alone(dir.path()).await;
    assert_eq!(replica.read_local(Ledger::dump), before);
    member.shutdown().await;
}

#[tokio::test]
async fn each_entry_of_a_batch_has_its_own_verdict() {
    let dir = tempdir().unwrap();
    let (member, replica) = Member::alone(dir.path()).await;
    bootstrap(&replica, FORMAT).await;
    let set = async |name: &str, key: Option<(&str, &str)>| {
        let idempotency =
            key.map(|(key, digest)| Idempotency { key: key.into(), digest: digest.into() });
        let set = SetSecret { name: name.into(), only_new: Some(true), ..Default::default() };
        let call = Call { idempotency, ..Call::default() };
        replica.propose(&call, Command::SetSecret(set)).await.map(drop).map_err(|it| it.code)
    };
    let before = last_record(&replica).await;
    let verdicts = join_all([
        set("A", Some(("key", "first"))),
        set("A", None),
        set("A", Some(("key", "first"))),
        set("B", Some(("key", "second"))),
        set("C", None),
    ]);
    let expected = [Ok(()), Err(Code::NameTaken), Ok(()), Err(Code::IdempotencyMismatch), Ok(())];
    assert_eq!(verdicts.await, expected);
    assert_eq!(last_record(&replica).await, before + 1);
    assert_eq!(replica.read_local(|ledger| ledger.secrets.len()), 2);
    member.shutdown().await;
}

#[test]
fn a_batch_of_format_4_can_be_read() {
    let stored = b"\0\0\0\x04\x0a\x06\x08\x01\x10\x01\x18\x07\x22\x06\x0a\x01x\x0a\x01y";
    let record = codec::decode_versioned::<stored::LogRecord>(stored).unwrap();
    let entry = EntryOf::<Types>::try_from(record).unwrap();
    assert_eq!(entry.log_id, log_id(7));
    let EntryPayload::Normal(proposal) = entry.payload else { panic!("it holds no proposal") };
    assert_eq!(proposal.into_entries().unwrap(), ["x", "y"]);
}

#[tokio::test]
async fn dumps_and_purges_count_the_entries_in_batches() {
    let dir = tempdir().unwrap();
    let (heartbeat, election_timeout) = (Duration::from_millis(20), Duration::from_millis(100));
    let config =
        Config { entries_between_dumps: 500, heartbeat, election_timeout, ..config(dir.path()) };
    let member = Member::open(config.into()).await.unwrap();
    let replica = member.lead().await.unwrap();
    bootstrap(&replica, FORMAT).await;
    assert!(condemn_many(&replica, 600).await < 250);
    let wait = member.raft.wait(Some(Duration::from_secs(60)));
    let metrics = wait.metrics(|it| it.purged.is_some(), "purge").await.unwrap();
    assert!(metrics.purged < metrics.snapshot, "no record is left for a follower that lags");
    member.shutdown().await;
}

#[tokio::test]
async fn a_dump_that_is_damaged_or_in_an_unknown_format_is_refused() {
    let dir = tempdir().unwrap();
    let (member, replica) = Member::alone(dir.path()).await;
    condemn(&replica, "dumped").await;
    replica.dump().await;
    member.shutdown().await;

    let path = dir.path().join("ledger");
    let sound = fs::read(&path).unwrap();
    let changed = |at: usize| {
        let mut bytes = sound.clone();
        bytes[at] += 1;
        bytes
    };
    let newer = format!("in format {}", FORMAT + 1);
    let mut older = sound.clone();
    older[12..16].copy_from_slice(&(OLDEST_FORMAT - 1).to_be_bytes());
    let cases = [
        (changed(15), newer.as_str()),
        (older, "no release wrote"),
        (changed(sound.len() - 40), "damaged"),
        (sound[..sound.len() - 40].to_vec(), "damaged"),
    ];
    for (bytes, expected) in cases {
        fs::write(&path, bytes).unwrap();
        let error = StateMachine::open(dir.path()).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_log_in_an_unknown_format_is_refused() {
    for format in [FORMAT + 1, OLDEST_FORMAT - 1] {
        let dir = tempdir().unwrap();
        let db =
            sled::Config::new().path(dir.path().join("log")).flush_every_ms(None).open().unwrap();
        db.insert(b"\xffvote", &format.to_be_bytes()).unwrap();
        db.flush().unwrap();
        drop(db);
        let error = open(dir.path(), sync_path).err().unwrap().to_string();
        assert!(error.contains(&format!("in format {format}")), "{error}");
    }
}

#[tokio::test]
async fn a_log_with_entries_and_no_member_id_is_refused() {
    let dir = tempdir().unwrap();
    let mut log = open(dir.path(), sync_path).unwrap();
    log.blocking_append([entry(0, 1)]).await.unwrap();
    let error = log.load_or_create_id().await.unwrap_err().to_string();
    assert!(error.contains("id is missing"), "{error}");
}

/// Opens the log, and returns its last index.
async fn last_index(dir: &Path) -> io::Result<Option<u64>> {
    Ok(open(dir, sync_path)?.get_log_state().await?.last_log_id.map(|id| id.index))
}

/// A copy of an open log's directory, which is what a kill would leave.
fn crash_image(dir: &Path) -> TempDir {
    let image = tempdir().unwrap();
    fs::create_dir_all(image.path().join("log/blobs")).unwrap();
    for path in files(dir).into_keys().chain([dir.join("watermark")]) {
        fs::copy(&path, image.path().join(path.strip_prefix(dir).unwrap())).unwrap();
    }
    image
}

fn damage(dir: &Path, offset: usize) {
    let mut bytes = fs::read(dir.join("log/db")).unwrap();
    bytes[offset] ^= 0xff;
    fs::write(dir.join("log/db"), bytes).unwrap();
}

fn log_len(dir: &Path) -> usize {
    fs::read(dir.join("log/db")).unwrap().len()
}

#[tokio::test]
async fn a_log_that_lost_an_acknowledged_entry_or_vote_is_refused_for_good() {
    let dir = tempdir().unwrap();
    let mut log = open(dir.path(), sync_path).unwrap();
    log.blocking_append([entry(0, 100)]).await.unwrap();
    let entry_at = log_len(dir.path());
    log.blocking_append([entry(1, 100)]).await.unwrap();
    let vote_at = log_len(dir.path());
    log.save_vote(&Vote::new(2, MEMBER)).await.unwrap();

    for offset in [entry_at, vote_at] {
        let image = crash_image(dir.path());
        damage(image.path(), offset + 10);
        for _ in 0..3 {
            let error = last_index(image.path()).await.unwrap_err().to_string();
            assert!(error.contains("lost writes that it acknowledged"), "{error}");
            assert!(error.contains("member add") && error.contains("scheduler restore"), "{error}");
            drop(Sled::open_unchecked(image.path()).unwrap());
        }
    }
}

#[tokio::test]
async fn a_crash_during_a_sync_raises_no_alarm_whatever_it_keeps() {
    let dir = tempdir().unwrap();
    let (mut log, begun, end) = gated(dir.path());
    end.send(Ok(())).unwrap();
    append(&mut log, 0).await.await.unwrap();
    let synced = log_len(dir.path());
    let _unacknowledged = append(&mut log, 1).await;
    begun.iter().take(2).for_each(drop);

    let written = log_len(dir.path());
    assert!(written > synced);
    for kept in (synced..written).step_by(16) {
        let image = crash_image(dir.path());
        let db = fs::File::options().write(true).open(image.path().join("log/db")).unwrap();
        db.set_len(kept as u64).unwrap();
        assert!(last_index(image.path()).await.unwrap().is_some());
    }
}

#[tokio::test]
async fn truncated_entries_and_an_unsynced_watermark_raise_no_alarm() {
    let dir = tempdir().unwrap();
    let mut log = open(dir.path(), sync_path).unwrap();
    let lagging = fs::read(dir.path().join("watermark")).unwrap();
    log.blocking_append((0..10).map(|index| entry(index, 100))).await.unwrap();
    log.truncate_after(Some(log_id(3))).await.unwrap();
    drop(log);
    assert_eq!(last_index(dir.path()).await.unwrap(), Some(3));
    for watermark in [lagging, vec![], vec![0; 16]] {
        let image = crash_image(dir.path());
        fs::write(image.path().join("watermark"), watermark).unwrap();
        assert_eq!(last_index(image.path()).await.unwrap(), Some(3));
    }
}

#[tokio::test]
async fn a_log_opens_past_the_files_that_a_killed_start_left() {
    let dir = tempdir().unwrap();
    let mut log = open(dir.path(), sync_path).unwrap();
    log.blocking_append((0..10).map(|index| entry(index, 100))).await.unwrap();
    let image = crash_image(dir.path());
    fs::write(image.path().join("log/snap.0000000000001000.generating"), "").unwrap();
    assert_eq!(last_index(image.path()).await.unwrap(), Some(9));

    // sled writes the checksum of its settings apart from them.
    let (settings, new) = (fs::read(dir.path().join("log/conf")).unwrap(), tempdir().unwrap());
    fs::create_dir(new.path().join("log")).unwrap();
    fs::write(new.path().join("log/conf"), &settings[..settings.len() - 4]).unwrap();
    assert_eq!(last_index(new.path()).await.unwrap(), None);
}

#[tokio::test]
async fn a_log_that_is_damaged_far_from_its_end_is_refused() {
    const SEGMENT_HEADER_BYTES: usize = 20;
    let dir = tempdir().unwrap();
    let mut log = open(dir.path(), sync_path).unwrap();
    log.save_vote(&Vote::new(1, MEMBER)).await.unwrap();
    // One entry is longer than the rest, so that it can be found in the file.
    let entry = |index| entry(index, if index == 500 { 1200 } else { 1000 });
    for first in (0..3000).step_by(100) {
        log.blocking_append((first..first + 100).map(entry)).await.unwrap();
    }
    let checked =
        |dir: &TempDir| Log::open_verified(Arc::new(Sled::open(dir.path(), sync_path)?)).map(drop);
    checked(&crash_image(dir.path())).unwrap();

    let holed = crash_image(dir.path());
    let db = sled::open(holed.path().join("log")).unwrap();
    db.remove(1500_u64.to_be_bytes()).unwrap().unwrap();
    db.flush().unwrap();
    drop(db);
    let error = checked(&holed).unwrap_err().to_string();
    assert!(error.contains("entry 1500 is missing"), "{error}");

    let overwritten = |is_chosen: fn(usize, &[u8]) -> bool| {
        let image = crash_image(dir.path());
        let mut bytes = fs::read(image.path().join("log/db")).unwrap();
        for (number, segment) in bytes.chunks_mut(512 << 10).enumerate() {
            if is_chosen(number, segment) {
                segment[SEGMENT_HEADER_BYTES..].fill(0xa5);
            }
        }
        fs::write(image.path().join("log/db"), bytes).unwrap();
        image
    };
    let has_long_entry =
        |_, segment: &[u8]| segment.split(|&byte| byte != b'x').any(|run| run.len() > 1100);
    let error = checked(&overwritten(has_long_entry)).unwrap_err().to_string();
    assert!(error.contains("must not vote"), "{error}");

    // sled may have moved every page out of these segments, and then nothing is lost.
    let image = overwritten(|number, _| number < 3);
    match Sled::open(image.path(), sync_path).and_then(|it| Log::open_verified(Arc::new(it))) {
        Ok(mut log) => assert_eq!(log.try_get_log_entries(..).await.unwrap().len(), 3000),
        Err(error) => assert!(error.to_string().contains("must not vote"), "{error}"),
    }
}
