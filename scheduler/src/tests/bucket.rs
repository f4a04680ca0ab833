use std::{fs, path::PathBuf, process::Command};

use super::{
    fake_worker::{CAPACITY, DISK_BYTES},
    *,
};

impl TestCluster {
    pub async fn collect(&self) -> Collection {
        call!(self, collect, Empty {}).await.unwrap()
    }

    pub async fn faults(&self) -> Vec<String> {
        let faults = call!(self, verify, Empty {}).await.unwrap().faults;
        faults.into_iter().map(|fault| fault.subject).collect()
    }

    pub async fn save(&self, sandbox: &str, pages: impl IntoIterator<Item = (u64, u8)>) -> String {
        self.worker.dirty.lock().extend(pages);
        self.snapshot(sandbox).await.unwrap().id
    }

    /// Leaves one snapshot, whose disk is worth compacting.
    pub async fn fragment(&self, sandbox: &str) -> String {
        let mut snapshots = Vec::new();
        for layer in 1..=8 {
            // Each layer hides most of the one before, and leaves its pages scattered.
            let written = (0..1280).filter(|page| page % 8 + 1 >= u64::from(layer));
            snapshots.push(self.save(sandbox, written.map(|page| (page, layer))).await);
        }
        let last = snapshots.pop().unwrap();
        for snapshot in snapshots {
            self.forget(&snapshot).await;
        }
        last
    }

    pub async fn forget(&self, snapshot: &str) {
        call!(self, delete_snapshot, SnapshotRequest { snapshot: snapshot.into() }).await.unwrap();
    }

    /// The byte that fills each page of a snapshot's disk.
    pub async fn export(&self, snapshot: &str) -> Vec<u8> {
        let request = SnapshotRequest { snapshot: snapshot.into() };
        let (mut pieces, mut disk) = (call!(self, export_disk, request).await.unwrap(), Vec::new());
        while let Some(piece) = pieces.message().await.unwrap() {
            match piece.piece.unwrap() {
                disk_piece::Piece::Data(data) => disk.extend_from_slice(&data),
                disk_piece::Piece::Zeros(len) => disk.append(&mut vec![0; len.try_into().unwrap()]),
            }
        }
        assert_eq!(disk.len() as u64, DISK_BYTES);
        disk.chunks(4096).map(|page| page[0]).collect()
    }

    pub async fn objects(&self) -> Vec<PathBuf> {
        let objects = self.config.store.objects().await.unwrap();
        let path = |name| self.dir.path().join(format!("store/chunks/{name}"));
        objects.into_iter().map(|object| path(object.name)).collect()
    }
}

#[tokio::test]
async fn a_branch_outlives_its_parent_and_then_nothing_is_left() {
    let cluster = TestCluster::new().await;
    cluster.create("parent").await;
    let templates = cluster.collect().await.live_objects;
    let early = cluster.save("parent", [(0, 1), (2, 2)]).await;
    let branch = BranchRequest { sandbox: "parent".into(), count: 1, ..BranchRequest::default() };
    let mut reply = call!(cluster, branch, branch).await.unwrap();
    let copy = view(Ok(reply.items.remove(0))).id;
    call!(cluster, delete_sandbox, of("parent")).await.unwrap();
    cluster.forget(&early).await;
    cluster.forget(&reply.snapshot.unwrap().id).await;
    cluster.collect().await;

    let late = cluster.save(&copy, [(2, 3)]).await;
    assert_eq!(cluster.export(&late).await[..4], [1, 0, 3, 0]);
    assert_eq!(cluster.faults().await, [""; 0]);

    call!(cluster, delete_sandbox, of(&copy)).await.unwrap();
    cluster.forget(&late).await;
    cluster.collect().await;
    assert_eq!(cluster.objects().await.len() as u64, templates);
}

#[tokio::test]
async fn an_open_upload_is_spared_and_a_failed_one_is_not() {
    let cluster = TestCluster::new().await;
    cluster.worker.hold();
    cluster.worker.dirty.lock().push((0, 1));
    let create = tokio::spawn(call!(cluster, create_sandbox, named("a")));
    cluster.worker.holding().await;
    assert!(matches!(
        cluster.collect().await,
        Collection { deleted_objects: 0, live_objects: 1, .. }
    ));
    cluster.worker.release();
    create.await.unwrap().unwrap();

    cluster.worker.hold();
    let snapshot = tokio::spawn(cluster.snapshot("a"));
    cluster.worker.holding().await;
    assert!(matches!(
        cluster.collect().await,
        Collection { deleted_objects: 0, live_objects: 3, .. }
    ));
    *cluster.worker.fault.lock() = Some(Code::SnapshotFailed.because("it broke"));
    cluster.worker.release();
    snapshot.await.unwrap().unwrap_err();
    assert!(matches!(
        cluster.collect().await,
        Collection { deleted_objects: 1, live_objects: 2, .. }
    ));
}

#[tokio::test]
async fn a_running_sandbox_keeps_its_origin_its_head_and_the_head_before() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.suspend("a").await.unwrap();
    cluster.resume("a").await.unwrap();
    let mut deleted = Vec::new();
    for _ in 0..3 {
        cluster.forget(&cluster.save("a", []).await).await;
        deleted.push(cluster.collect().await.deleted_objects);
    }
    // The first round takes the template's first upload, whose blank disk needs no object.
    assert_eq!(deleted, [1, 0, 1]);
}

#[tokio::test]
async fn condemned_objects_wait_out_their_grace_across_a_restart() {
    let mut cluster =
        TestCluster::with(|config| config.collect_grace = Duration::from_secs(3600)).await;
    cluster.create("a").await;
    let round = async |cluster: &TestCluster| {
        let round = cluster.collect().await;
        (round.condemned_objects, round.deleted_objects)
    };
    assert_eq!((round(&cluster).await, round(&cluster).await), ((1, 0), (0, 0)));
    cluster.config.collect_grace = Duration::from_millis(1);
    cluster.restart().await;
    assert_eq!((round(&cluster).await, round(&cluster).await), ((0, 1), (0, 0)));
}

#[tokio::test]
async fn an_unreadable_manifest_stops_collection_and_verify_names_its_snapshot() {
    let mut cluster = TestCluster::new().await;
    cluster.create("a").await;
    let before = cluster.objects().await;
    let snapshot = cluster.save("a", [(0, 1)]).await;
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    let added = cluster.objects().await.into_iter().filter(|path| !before.contains(path));
    added.for_each(|path| fs::remove_file(path).unwrap());
    cluster.config = config(cluster.dir.path());
    cluster.restart().await;

    assert!(call!(cluster, collect, Empty {}).await.unwrap_err().message.contains("is missing"));
    assert_eq!(cluster.objects().await.len(), before.len());
    assert_eq!(cluster.faults().await, [snapshot]);
}

#[tokio::test]
async fn nothing_is_collected_from_a_bucket_that_has_changed_hands() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let before = cluster.objects().await.len();
    fs::remove_file(cluster.dir.path().join("store/cluster")).unwrap();
    cluster.config.store.claim("rival").await.unwrap();
    assert!(call!(cluster, collect, Empty {}).await.unwrap_err().message.contains("rival"));
    assert_eq!(cluster.objects().await.len(), before);
}

#[tokio::test]
async fn compaction_keeps_the_bytes_and_frees_the_old_chunks() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let last = cluster.fragment("a").await;
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    let before = cluster.export(&last).await;
    assert_eq!(before[..9], [1, 2, 3, 4, 5, 6, 7, 8, 1]);
    until("end of the export", async || {
        cluster
            .scheduler
            .leader()
            .await
            .replica
            .read_local(|ledger| ledger.uploads.all().next().is_none())
            .then_some(())
    })
    .await;

    let round = cluster.collect().await;
    assert!(round.compacted_snapshots == 1 && round.deleted_objects >= 7, "{round:?}");
    assert_eq!(cluster.export(&last).await, before);
    assert_eq!(cluster.collect().await.compacted_snapshots, 0);
}

#[tokio::test]
async fn a_sandbox_builds_on_its_disk_whether_it_was_running_or_suspended_at_a_compaction() {
    for suspended in [false, true] {
        let cluster = TestCluster::new().await;
        cluster.create("a").await;
        let fragmented = cluster.fragment("a").await;
        if suspended {
            cluster.suspend("a").await.unwrap();
            cluster.forget(&fragmented).await;
        } else {
            call!(cluster, delete_sandbox, of("a")).await.unwrap();
            let source = Some(create_request::Source::Snapshot(fragmented));
            call!(cluster, create_sandbox, CreateRequest { source, ..named("a") }).await.unwrap();
        }
        let round = cluster.collect().await;
        assert_eq!(round.compacted_snapshots, 1);
        assert_eq!(round.deleted_objects >= 8, suspended, "{round:?}");

        cluster.resume("a").await.unwrap();
        let disk = cluster.export(&cluster.save("a", [(1, 9)]).await).await;
        let mut expected = [1, 2, 3, 4, 5, 6, 7, 8].repeat(160);
        expected[1] = 9;
        assert_eq!(disk[..1280], expected);
        assert_eq!(cluster.faults().await, [""; 0]);
    }
}

#[tokio::test]
async fn only_the_last_snapshot_of_a_finished_chain_is_compacted() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.fragment("a").await;
    cluster.save("a", [(0, 9)]).await;
    cluster.save("a", [(8, 9)]).await;
    assert_eq!(cluster.collect().await.compacted_snapshots, 0);
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    assert_eq!(cluster.collect().await.compacted_snapshots, 1);
}

/// A small tmpfs, for as long as this lives. It needs root.
struct SmallDisk(TempDir);

impl SmallDisk {
    fn mount() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=4m", "tmpfs"]).arg(dir.path());
        assert!(mount.status().unwrap().success());
        Self(dir)
    }

    fn fill(&self) {
        let error = fs::write(self.0.path().join("ballast"), vec![1; 4 << 20]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

#[tokio::test]
async fn a_store_too_full_to_compact_is_still_collected() {
    let disk = SmallDisk::mount();
    let cluster = TestCluster::with(|it| it.store = config(disk.0.path()).store).await;
    cluster.create("a").await;
    cluster.fragment("a").await;
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    disk.fill();
    let round = cluster.collect().await;
    assert!(round.compacted_snapshots == 0 && round.deleted_objects > 0, "{round:?}");
    assert_eq!(cluster.faults().await, [""; 0]);
}

#[tokio::test]
async fn a_branch_that_lacks_capacity_or_loses_one_copy_leaves_only_its_source() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.suspend("a").await.unwrap();
    let branch = |count| {
        call!(
            cluster,
            branch,
            BranchRequest { sandbox: "a".into(), count, ..BranchRequest::default() }
        )
    };
    let room = u32::try_from(CAPACITY).unwrap();
    assert_eq!(branch(room + 1).await.unwrap_err().code, Code::NoCapacity);
    *cluster.worker.fault.lock() = Some(Code::StartFailed.because("it broke"));
    assert_eq!(branch(room).await.unwrap_err().code, Code::StartFailed);

    let left: Vec<_> = cluster.list().await.iter().map(Sandbox::state).collect();
    assert_eq!(left, [State::Suspended]);
    until("release", async || cluster.worker.assignments.lock().is_empty().then_some(())).await;
    assert_eq!(branch(room).await.unwrap().items.len() as u64, CAPACITY);
}
