//! An absent store, a damaged one, and a coordinator that refuses.

use std::sync::{Arc, OnceLock};
use std::{fs, pin::pin, time::Duration};

use async_trait::async_trait;
use coppice_proto::volumes::{ROOT_INODE, Remove, Request, request::Operation};
use coppice_volume::testing::MemoryVolume;
use coppice_volume::{
    Commit, CommitError, Coordinator, Errno, Head, MemoryPool, Origin, Session, Verdict,
};
use tokio::time::timeout;

use crate::fixture::{FILE, MIB, Mount, collect, in_directory, random_bytes};

/// Time is paused, so a call that is still waiting after this is waiting for something else.
const LONG: Duration = Duration::from_secs(20);

#[tokio::test(start_paused = true)]
async fn while_the_store_is_away_calls_wait_and_say_why_and_memory_is_bounded() {
    let scratch = tempfile::tempdir().unwrap();
    let (here, away) = (scratch.path().join("store"), scratch.path().join("away"));
    let volume = MemoryVolume { memory: MemoryPool::new(0), ..MemoryVolume::new() };
    let writer = Mount::new(&in_directory(&volume, &here)).await;
    writer.put("old", "data").await;
    writer.sync().await.unwrap();
    let reader = Mount::new(&in_directory(&volume, &here)).await;
    fs::rename(&here, &away).unwrap();

    let data = random_bytes(1, 7 * MIB);
    let mut write = pin!(async {
        writer.put("new", data.clone()).await;
        writer.sync().await
    });
    let mut read = pin!(reader.get("old"));
    assert!(timeout(LONG / 10, &mut write).await.is_err());
    assert!(timeout(LONG / 10, &mut read).await.is_err());
    assert!(writer.session().backend().stats().buffered_bytes < 6 * MIB as u64);
    for mount in [&writer, &reader] {
        assert!(mount.session().backend().stall().unwrap().contains("does not exist"));
    }

    fs::rename(&away, &here).unwrap();
    assert_eq!((write.await, read.await), (Ok(()), "data".into()));
    assert!(reader.get("new").await == data);
    assert_eq!(writer.session().backend().stall(), None);
    assert_eq!(writer.session().backend().stats().buffered_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_missing_chunk_gives_an_error_and_never_wrong_bytes() {
    let volume = MemoryVolume::new();
    let mount = Mount::new(&volume).await;
    mount.put("f", "data").await;
    mount.sync().await.unwrap();
    let file = mount.file("f").await;
    let chunks = volume.store.objects().await.unwrap().into_iter().map(|it| it.name);
    volume.store.delete(&Vec::from_iter(chunks)).await.unwrap();
    tokio::time::sleep(Duration::from_secs(3600)).await;
    assert_eq!(mount.read_all(&file).await, Err(Errno::EIO));
    assert_eq!(mount.stat("f").await, Err(Errno::EIO));
}

/// Gives every commit the same error.
struct RefusingCoordinator(MemoryVolume, CommitError);

#[async_trait]
impl Coordinator for RefusingCoordinator {
    async fn head(&self) -> Head {
        self.0.head.head().await
    }

    async fn commit(&self, _: &Commit) -> Result<Verdict, CommitError> {
        Err(self.1.clone())
    }
}

async fn refused_mount(volume: &MemoryVolume, error: CommitError) -> Mount {
    let coordinator = Arc::new(RefusingCoordinator(volume.clone(), error));
    volume.session_with(coordinator, None, Origin::Restored).await.into()
}

#[tokio::test(start_paused = true)]
async fn a_fenced_mount_fails_its_sync_and_every_later_change() {
    let mount = refused_mount(&MemoryVolume::new(), CommitError::Fenced("moved".into())).await;
    mount.put("f", "data").await;
    assert_eq!(mount.sync().await, Err(Errno::ESTALE));
    assert_eq!(mount.make("g", FILE).await, Err(Errno::ESTALE));
}

#[tokio::test(start_paused = true)]
async fn reads_go_on_while_a_commit_has_no_answer() {
    let volume = MemoryVolume::new();
    let mount = refused_mount(&volume, CommitError::Unavailable("no leader".into())).await;
    mount.put("f", "data").await;
    assert!(timeout(LONG, mount.sync()).await.is_err());
    assert!(mount.session().backend().stall().unwrap().contains("no leader"));
    volume.head.set_root(volume.head.head().await.root);
    assert_eq!(timeout(LONG, mount.get("f")).await.unwrap(), "data");
}

/// Collects garbage between each upload and its commit.
struct CollectingCoordinator(MemoryVolume, OnceLock<Arc<Session>>);

#[async_trait]
impl Coordinator for CollectingCoordinator {
    async fn head(&self) -> Head {
        self.0.head.head().await
    }

    async fn commit(&self, commit: &Commit) -> Result<Verdict, CommitError> {
        collect(&self.0, &[self.1.get().unwrap()], Vec::new()).await;
        self.0.head.commit(commit).await
    }
}

#[tokio::test(start_paused = true)]
async fn collection_spares_a_commit_that_is_under_way() {
    let volume = MemoryVolume::new();
    let coordinator = Arc::new(CollectingCoordinator(volume.clone(), OnceLock::new()));
    let mount = Mount::from(volume.session_with(coordinator.clone(), None, Origin::Restored).await);
    coordinator.1.get_or_init(|| mount.session().clone());
    mount.make("f", FILE).await.unwrap();
    mount.sync().await.unwrap();
    mount.delete("f").await.unwrap();
    mount.sync().await.unwrap();
    assert_eq!(collect(&volume, &[], Vec::new()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_freeze_does_not_wait_for_a_stalled_change_which_runs_after_the_thaw() {
    let scratch = tempfile::tempdir().unwrap();
    let (here, away) = (scratch.path().join("store"), scratch.path().join("away"));
    let volume = MemoryVolume::new();
    let writer = Mount::new(&in_directory(&volume, &here)).await;
    writer.put("f", "data").await;
    writer.sync().await.unwrap();
    let mount = Mount::new(&in_directory(&volume, &here)).await;
    fs::rename(&here, &away).unwrap();

    let remove = Remove { parent: ROOT_INODE, name: "f".into(), is_directory: false };
    let request = Request { id: 1, now: 0, operation: Some(Operation::Remove(remove)) };
    let session = mount.session().clone();
    let change = tokio::spawn(async move { session.answer(request).await });
    tokio::time::sleep(Duration::from_secs(1)).await;
    let frozen = timeout(LONG, mount.session().freeze()).await.unwrap();
    fs::rename(&away, &here).unwrap();
    tokio::time::sleep(LONG).await;
    assert_eq!(mount.names(ROOT_INODE).await, ["f"]);
    drop(frozen);
    assert_eq!(change.await.unwrap().outcome, None);
}
