use std::{fs, path::PathBuf, process::Command};

use super::{
    stand_in::{DISK_BYTES, ROOM},
    *,
};

impl Rig {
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
    async fn fragment(&self, sandbox: &str) -> String {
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
    let rig = Rig::new().await;
    rig.create("parent").await;
    let templates = rig.collect().await.live_objects;
    let early = rig.save("parent", [(0, 1), (2, 2)]).await;
    let branch = BranchRequest { sandbox: "parent".into(), count: 1, ..BranchRequest::default() };
    let mut reply = call!(rig, branch, branch).await.unwrap();
    let copy = view(Ok(reply.items.remove(0))).id;
    call!(rig, delete_sandbox, of("parent")).await.unwrap();
    rig.forget(&early).await;
    rig.forget(&reply.snapshot.unwrap().id).await;
    rig.collect().await;

    let late = rig.save(&copy, [(2, 3)]).await;
    assert_eq!(rig.export(&late).await[..4], [1, 0, 3, 0]);
    assert_eq!(rig.faults().await, [""; 0]);

    call!(rig, delete_sandbox, of(&copy)).await.unwrap();
    rig.forget(&late).await;
    rig.collect().await;
    assert_eq!(rig.objects().await.len() as u64, templates);
}

#[tokio::test]
async fn an_open_upload_is_spared_and_a_failed_one_is_not() {
    let rig = Rig::new().await;
    rig.worker.hold();
    rig.worker.dirty.lock().push((0, 1));
    let create = tokio::spawn(call!(rig, create_sandbox, named("a")));
    rig.worker.holding().await;
    assert!(matches!(rig.collect().await, Collection { deleted_objects: 0, live_objects: 1, .. }));
    rig.worker.release();
    create.await.unwrap().unwrap();

    rig.worker.hold();
    let snapshot = tokio::spawn(rig.snapshot("a"));
    rig.worker.holding().await;
    assert!(matches!(rig.collect().await, Collection { deleted_objects: 0, live_objects: 3, .. }));
    *rig.worker.fault.lock() = Some(Code::SnapshotFailed.because("it broke"));
    rig.worker.release();
    snapshot.await.unwrap().unwrap_err();
    assert!(matches!(rig.collect().await, Collection { deleted_objects: 1, live_objects: 2, .. }));
}

#[tokio::test]
async fn a_running_sandbox_keeps_its_origin_its_head_and_the_head_before() {
    let rig = Rig::new().await;
    rig.create("a").await;
    rig.suspend("a").await.unwrap();
    rig.resume("a").await.unwrap();
    let mut deleted = Vec::new();
    for _ in 0..3 {
        rig.forget(&rig.save("a", []).await).await;
        deleted.push(rig.collect().await.deleted_objects);
    }
    // The first round takes the template's first upload, whose blank disk needs no object.
    assert_eq!(deleted, [1, 0, 1]);
}

#[tokio::test]
async fn the_condemned_wait_out_their_grace_across_a_restart() {
    let mut rig = Rig::with(|config| config.collect_grace = Duration::from_secs(3600)).await;
    rig.create("a").await;
    let round = async |rig: &Rig| {
        let round = rig.collect().await;
        (round.condemned_objects, round.deleted_objects)
    };
    assert_eq!((round(&rig).await, round(&rig).await), ((1, 0), (0, 0)));
    rig.config.collect_grace = Duration::from_millis(1);
    rig.restart().await;
    assert_eq!((round(&rig).await, round(&rig).await), ((0, 1), (0, 0)));
}

#[tokio::test]
async fn an_unreadable_manifest_stops_collection_and_verify_names_its_snapshot() {
    let mut rig = Rig::new().await;
    rig.create("a").await;
    let before = rig.objects().await;
    let snapshot = rig.save("a", [(0, 1)]).await;
    call!(rig, delete_sandbox, of("a")).await.unwrap();
    let added = rig.objects().await.into_iter().filter(|path| !before.contains(path));
    added.for_each(|path| fs::remove_file(path).unwrap());
    rig.config = config(rig.dir.path());
    rig.restart().await;

    assert!(call!(rig, collect, Empty {}).await.unwrap_err().message.contains("is missing"));
    assert_eq!(rig.objects().await.len(), before.len());
    assert_eq!(rig.faults().await, [snapshot]);
}

#[tokio::test]
async fn nothing_is_collected_from_a_bucket_that_has_changed_hands() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let before = rig.objects().await.len();
    fs::remove_file(rig.dir.path().join("store/cluster")).unwrap();
    rig.config.store.claim("rival").await.unwrap();
    assert!(call!(rig, collect, Empty {}).await.unwrap_err().message.contains("rival"));
    assert_eq!(rig.objects().await.len(), before);
}

#[tokio::test]
async fn compaction_keeps_the_bytes_and_frees_the_old_chunks() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let last = rig.fragment("a").await;
    call!(rig, delete_sandbox, of("a")).await.unwrap();
    let before = rig.export(&last).await;
    assert_eq!(before[..9], [1, 2, 3, 4, 5, 6, 7, 8, 1]);
    until("end of the export", async || {
        rig.scheduler
            .leader()
            .await
            .replica
            .peek(|ledger| ledger.uploads.all().next().is_none())
            .then_some(())
    })
    .await;

    let round = rig.collect().await;
    assert!(round.compacted_snapshots == 1 && round.deleted_objects >= 7, "{round:?}");
    assert_eq!(rig.export(&last).await, before);
    assert_eq!(rig.collect().await.compacted_snapshots, 0);
}

#[tokio::test]
async fn a_sandbox_builds_on_its_disk_whether_it_was_running_or_suspended_at_a_compaction() {
    for suspended in [false, true] {
        let rig = Rig::new().await;
        rig.create("a").await;
        let fragmented = rig.fragment("a").await;
        call!(rig, delete_sandbox, of("a")).await.unwrap();
        let source = Some(create_request::Source::Snapshot(fragmented.clone()));
        call!(rig, create_sandbox, CreateRequest { source, ..named("a") }).await.unwrap();
        if suspended {
            rig.suspend("a").await.unwrap();
            rig.forget(&fragmented).await;
        }
        let round = rig.collect().await;
        assert_eq!(round.compacted_snapshots, 1);
        assert_eq!(round.deleted_objects >= 8, suspended, "{round:?}");

        rig.resume("a").await.unwrap();
        let disk = rig.export(&rig.save("a", [(1, 9)]).await).await;
        let mut expected = [1, 2, 3, 4, 5, 6, 7, 8].repeat(160);
        expected[1] = 9;
        assert_eq!(disk[..1280], expected);
        assert_eq!(rig.faults().await, [""; 0]);
    }
}

#[tokio::test]
async fn only_the_last_snapshot_of_a_finished_line_is_compacted() {
    let rig = Rig::new().await;
    rig.create("a").await;
    rig.fragment("a").await;
    rig.save("a", [(0, 9)]).await;
    rig.save("a", [(8, 9)]).await;
    assert_eq!(rig.collect().await.compacted_snapshots, 0);
    call!(rig, delete_sandbox, of("a")).await.unwrap();
    assert_eq!(rig.collect().await.compacted_snapshots, 1);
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
    let rig = Rig::with(|it| it.store = config(disk.0.path()).store).await;
    rig.create("a").await;
    rig.fragment("a").await;
    call!(rig, delete_sandbox, of("a")).await.unwrap();
    disk.fill();
    let round = rig.collect().await;
    assert!(round.compacted_snapshots == 0 && round.deleted_objects > 0, "{round:?}");
    assert_eq!(rig.faults().await, [""; 0]);
}

#[tokio::test]
async fn a_branch_that_lacks_room_or_loses_one_copy_leaves_only_its_source() {
    let rig = Rig::new().await;
    rig.create("a").await;
    rig.suspend("a").await.unwrap();
    let branch = |count| {
        call!(rig, branch, BranchRequest { sandbox: "a".into(), count, ..BranchRequest::default() })
    };
    let room = u32::try_from(ROOM).unwrap();
    assert_eq!(branch(room + 1).await.unwrap_err().code, Code::NoCapacity);
    *rig.worker.fault.lock() = Some(Code::StartFailed.because("it broke"));
    assert_eq!(branch(room).await.unwrap_err().code, Code::StartFailed);

    let left: Vec<_> = rig.list().await.iter().map(Sandbox::state).collect();
    assert_eq!(left, [State::Suspended]);
    until("release", async || rig.worker.assignments.lock().is_empty().then_some(())).await;
    assert_eq!(branch(room).await.unwrap().items.len() as u64, ROOM);
}
