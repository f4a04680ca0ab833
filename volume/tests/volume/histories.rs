//! Random histories of three writers, with kills, restores, lost answers and collection, against
//! [`Model`]. `COPPICE_TEST_SEEDS` sets how many.
//!
//! Time is paused, and passes only in [`History::settle`] and while a commit is repeated. So each
//! commit holds all of its writer's pending changes, and the model can follow the commits' order.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use coppice_proto::volumes::OpenFile;
use coppice_volume::testing::MemoryVolume;
use coppice_volume::{
    Commit, CommitError, Coordinator, Errno, Head, Origin, SavedSession, Verdict,
};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::fixture::{BLOCK, DIRECTORY, FILE, Mount, collect, random_bytes};
use crate::model::{Change, File, Model};

const WRITERS: usize = 3;
const STEPS: u64 = 300;

#[derive(Default)]
struct Shared {
    committed: Model,
    pending: [Vec<Change>; WRITERS],
    has_lost: [bool; WRITERS],
    last_commit: [u64; WRITERS],
    /// How many of the next answers are lost, as in an election.
    lost_answers: u32,
    losses: u32,
}

struct Scheduler {
    volume: MemoryVolume,
    shared: Arc<Mutex<Shared>>,
    writer: usize,
}

#[async_trait]
impl Coordinator for Scheduler {
    async fn head(&self) -> Head {
        self.volume.head.head().await
    }

    async fn commit(&self, commit: &Commit) -> Result<Verdict, CommitError> {
        let is_repeat = self.shared.lock().last_commit[self.writer] == commit.id;
        let verdict = match is_repeat {
            true => Verdict::Accepted(self.head().await),
            false => self.volume.head.commit(commit).await?,
        };
        let shared = &mut *self.shared.lock();
        if !is_repeat && matches!(verdict, Verdict::Accepted(_)) {
            let changes = std::mem::take(&mut shared.pending[self.writer]);
            let (committed, has_lost) = shared.committed.with(&changes);
            (shared.committed, shared.last_commit[self.writer]) = (committed, commit.id);
            shared.has_lost[self.writer] |= has_lost;
            shared.losses += u32::from(has_lost);
        }
        let Some(left) = shared.lost_answers.checked_sub(1) else { return Ok(verdict) };
        shared.lost_answers = left;
        Err(CommitError::Unavailable("an election".into()))
    }
}

#[derive(Clone)]
struct Handle {
    open: OpenFile,
    /// The model's number for the file.
    inode: u64,
    file: File,
    base_version: u64,
    is_inherited: bool,
}

#[derive(Clone)]
struct Snapshot {
    saved: SavedSession,
    handles: Vec<Handle>,
    has_lost: bool,
}

struct History {
    rng: SmallRng,
    volume: MemoryVolume,
    shared: Arc<Mutex<Shared>>,
    mounts: Vec<Mount>,
    handles: [Vec<Handle>; WRITERS],
    snapshot: Option<Snapshot>,
    /// The model's last inode or version.
    counter: u64,
}

impl History {
    async fn new(seed: u64) -> Self {
        let mut history = Self {
            rng: SmallRng::seed_from_u64(seed),
            volume: MemoryVolume::new(),
            shared: Arc::default(),
            mounts: Vec::new(),
            handles: Default::default(),
            snapshot: None,
            counter: 1,
        };
        for writer in 0..WRITERS {
            history.mounts.push(history.mount(writer, None, Origin::Restored).await);
        }
        history
    }

    async fn mount(&self, writer: usize, saved: Option<&SavedSession>, origin: Origin) -> Mount {
        let scheduler =
            Scheduler { volume: self.volume.clone(), shared: self.shared.clone(), writer };
        self.volume.session_with(Arc::new(scheduler), saved, origin).await.into()
    }

    fn view(&self, writer: usize) -> Model {
        let shared = self.shared.lock();
        shared.committed.with(&shared.pending[writer]).0
    }

    fn next(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// There are few paths, so that writers often collide.
    fn path(&mut self) -> String {
        let depth = self.rng.random_range(1..=2) + usize::from(self.rng.random_bool(0.1));
        (0..depth).map(|_| *["/a", "/b", "/c"].choose(&mut self.rng).unwrap()).collect()
    }

    async fn step(&mut self) {
        let writer = self.rng.random_range(0..WRITERS);
        match self.rng.random_range(0..100) {
            0..45 => self.change_names(writer).await,
            45..55 => self.open(writer).await,
            55..82 => self.use_handle(writer).await,
            82..90 => self.sync(writer).await,
            90..92 => {
                self.shared.lock().lost_answers = self.rng.random_range(1..5);
                self.settle().await;
            }
            92..94 => self.snapshot = Some(self.save(writer).await),
            94 => self.restart(writer, None, Origin::Lost).await,
            95 => self.restart(writer, self.snapshot.clone(), Origin::Restored).await,
            96 => {
                let snapshot = self.save(writer).await;
                self.restart(writer, Some(snapshot), Origin::Continued).await;
            }
            _ => self.collect().await,
        }
        let paths = self.mounts[writer].tree().await;
        let expected = self.view(writer).tree();
        assert!(paths == expected, "{:?} is not {:?}", paths.keys(), expected.keys());
    }

    async fn change_names(&mut self, writer: usize) {
        let (path, other, new, view) = (self.path(), self.path(), self.next(), self.view(writer));
        let (mount, inode, at) = (&self.mounts[writer], view.find(&path), view.place(&path));
        let free = |path: &str| view.place(path).filter(|at| !view.names.contains_key(at));
        let (outcome, change) = match self.rng.random_range(0..10) {
            kind @ 0..5 => {
                let is_directory = kind < 2;
                let made = mount.make(&path, if is_directory { DIRECTORY } else { FILE }).await;
                (
                    made.map(drop),
                    free(&path).map(|at| Change::Create { inode: new, at, is_directory }),
                )
            }
            5 => {
                let link = inode.zip(free(&other)).map(|(inode, at)| Change::Link { inode, at });
                (mount.ln(&path, &other).await, link)
            }
            6..8 => {
                let remove = inode.zip(at).map(|(inode, at)| Change::Remove { inode, at });
                let is_empty = view.names.keys().all(|(parent, _)| Some(*parent) != inode);
                (mount.delete(&path).await, remove.filter(|_| is_empty))
            }
            _ => {
                let rename = inode.zip(at).zip(view.place(&other));
                let rename = rename.map(|((inode, from), to)| Change::Rename { inode, from, to });
                (mount.mv(&path, &other).await, rename)
            }
        };
        let change = change.filter(|change| !view.with(std::slice::from_ref(change)).1);
        assert_eq!(outcome.is_ok(), change.is_some(), "{outcome:?} for {path} {other}: {change:?}");
        self.shared.lock().pending[writer].extend(change);
    }

    async fn open(&mut self, writer: usize) {
        let view = self.view(writer);
        let files = Vec::from_iter(view.tree().into_iter().filter(|(_, data)| data.is_some()));
        let Some((path, _)) = files.choose(&mut self.rng) else { return };
        let (inode, open) = (view.find(path).unwrap(), self.mounts[writer].file(path).await);
        let file = view.files[&inode].clone();
        let base_version = file.version;
        self.handles[writer].push(Handle { open, inode, file, base_version, is_inherited: false });
    }

    async fn use_handle(&mut self, writer: usize) {
        if self.handles[writer].is_empty() {
            return;
        }
        let index = self.rng.random_range(0..self.handles[writer].len());
        let mut handle = self.handles[writer].swap_remove(index);
        let (version, view, mount) = (self.next(), self.view(writer), &self.mounts[writer]);
        assert!(mount.read_all(&handle.open).await.unwrap() == handle.file.data);

        let current = view.files.get(&handle.inode).map(|file| file.version);
        let is_stale = handle.is_inherited && current.is_some_and(|it| it != handle.base_version);
        let expected = if is_stale { Err(Errno::ESTALE) } else { Ok(()) };
        let at = if self.rng.random_bool(0.1) { BLOCK - 50 } else { self.rng.random_range(0..200) };
        let mut data = handle.file.data.to_vec();
        if self.rng.random_bool(0.2) {
            assert_eq!(mount.truncate(&mut handle.open, at as u64).await, expected);
            data.resize(at, 0);
        } else {
            let written = random_bytes(version, 100);
            assert_eq!(mount.write(&mut handle.open, at as u64, written.clone()).await, expected);
            data.resize(data.len().max(at + 100), 0);
            data[at..][..100].copy_from_slice(&written);
        }
        if !is_stale {
            handle.file = File { version, data: data.into() };
        }
        if self.rng.random() && handle.file.version != handle.base_version {
            assert_eq!(mount.publish(&handle.open).await, expected);
            if !is_stale && current.is_some() {
                let replaces = handle.is_inherited.then_some(handle.base_version);
                let publish =
                    Change::Publish { inode: handle.inode, file: handle.file.clone(), replaces };
                self.shared.lock().pending[writer].push(publish);
                handle.base_version = version;
            }
        }
        match self.rng.random_bool(0.25) {
            true => mount.close(handle.open).await.unwrap(),
            false => self.handles[writer].push(handle),
        }
    }

    async fn sync(&mut self, writer: usize) {
        let outcome = self.mounts[writer].sync().await;
        let (head, mut shared) = (self.volume.head.head().await, self.shared.lock());
        assert_eq!(outcome.is_err(), std::mem::take(&mut shared.has_lost[writer]));
        assert!(shared.pending[writer].is_empty());
        let bytes = shared.committed.files.values().map(|file| file.data.len() as u64).sum();
        assert_eq!(
            (head.root.bytes, head.root.entries),
            (bytes, shared.committed.names.len() as u64)
        );
    }

    async fn save(&self, writer: usize) -> Snapshot {
        let saved = self.mounts[writer].save().await;
        Snapshot {
            saved,
            handles: self.handles[writer].clone(),
            has_lost: self.shared.lock().has_lost[writer],
        }
    }

    /// Kills a writer, and starts another in its place.
    async fn restart(&mut self, writer: usize, snapshot: Option<Snapshot>, origin: Origin) {
        self.mounts[writer] =
            self.mount(writer, snapshot.as_ref().map(|it| &it.saved), origin).await;
        let mut shared = self.shared.lock();
        shared.pending[writer].clear();
        shared.has_lost[writer] = snapshot.as_ref().is_some_and(|it| it.has_lost);
        self.handles[writer] = snapshot.map(|it| it.handles).unwrap_or_default();
        for handle in &mut self.handles[writer] {
            handle.is_inherited |= origin == Origin::Restored;
        }
    }

    async fn collect(&mut self) {
        let sessions = Vec::from_iter(self.mounts.iter().map(|mount| &**mount.session()));
        let roots = Vec::from_iter(self.snapshot.iter().map(|it| it.saved.handles.clone()));
        collect(&self.volume, &sessions, roots).await;
        self.settle().await;
    }

    /// Lets every writer commit, and every cache empty.
    async fn settle(&self) {
        tokio::time::sleep(Duration::from_secs(1000)).await;
        let mut shared = self.shared.lock();
        assert!(shared.pending.iter().all(Vec::is_empty));
        shared.lost_answers = 0;
    }
}

#[tokio::test(start_paused = true)]
async fn random_histories_agree_with_the_model() {
    let seeds = std::env::var("COPPICE_TEST_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    let mut losses = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut history = History::new(seed).await;
        for _ in 0..STEPS {
            history.step().await;
        }
        losses += history.shared.lock().losses;
    }
    assert!(losses > 0, "no two writers ever collided");
}
