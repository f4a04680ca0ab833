//! Timelines and `history_s` through the services, with what they keep in a real store.

use coppice_proto::{SnapshotId, UploadId, cluster::sandbox_report::Payload};
use coppice_storage::ImageRef;

use super::*;

fn timeline(steps: u32) -> LifetimeChange {
    LifetimeChange { timeline: seconds(steps), ..LifetimeChange::default() }
}

impl TestCluster {
    /// Commits a step that fills the disk's first page with `byte`. Its history is an image in a
    /// chunk of its own.
    pub async fn command(&self, sandbox: &Sandbox, byte: u8) {
        let mut assignment = self.settled_assignment(sandbox).await;
        if assignment.timeline.as_ref().unwrap().upload.is_empty() {
            assignment = self.commit_steps(&assignment, Vec::new(), Vec::new()).await;
        }
        let TimelineState { upload, last_number, .. } = assignment.timeline.clone().unwrap();
        let (mut disk, mut snapshots) = (assignment.head.clone().unwrap().disk, Vec::new());
        for page in [None, Some((0, byte))] {
            self.worker.dirty.lock().extend(page);
            let mut captured = self.worker.upload(&upload, &assignment.keys, Some(&disk)).await;
            let history = self.worker.upload(&upload, &assignment.keys, Some(&disk)).await;
            captured.history = history.images.unwrap().machine.unwrap().devices;
            disk = captured.images.clone().unwrap().disk;
            let (id, captured) = (SnapshotId::random().into(), Some(captured));
            snapshots.push(StepSnapshot { id, captured, at_unix_ms: 0 });
        }
        let [before, after] = [0, 1].map(|at| Some(snapshots[at].id.clone()));
        let (number, end) = (last_number + 1, Some(StepEnd::default()));
        let step = Step { number, before, after, end, ..Step::default() };
        let assignment = self.commit_steps(&assignment, snapshots, vec![step]).await;
        let rebased = Payload::Rebased(assignment.head.clone().unwrap());
        self.worker.report(&assignment, rebased).await.unwrap();
    }

    /// Returns the assignment that shows the commit.
    async fn commit_steps(
        &self,
        assignment: &Assignment,
        snapshots: Vec<StepSnapshot>,
        steps: Vec<Step>,
    ) -> Assignment {
        let (base, upload) = (assignment.head.clone(), assignment.timeline.clone().unwrap().upload);
        let next = String::from(UploadId::random());
        let batch = StepBatch { base, upload, next_upload: next.clone(), snapshots, steps };
        self.worker.report(assignment, Payload::Steps(batch)).await.unwrap();
        let latest = || self.worker.assignments.lock().get(&assignment.sandbox).cloned();
        let shows_it = |it: &Assignment| it.timeline.as_ref().is_some_and(|it| it.upload == next);
        until("the commit", async || latest().filter(shows_it)).await
    }

    async fn steps(&self, sandbox: &str) -> Result<Vec<Step>, Code> {
        let mut request = ListStepsRequest { sandbox: sandbox.into(), limit: 2, cursor: None };
        let mut steps = Vec::new();
        loop {
            let page = call!(self, list_steps, request.clone()).await.map_err(|it| it.code)?;
            steps.extend(page.items);
            request.cursor = page.next_cursor;
            if request.cursor.is_none() {
                return Ok(steps);
            }
        }
    }

    /// The first byte of each step's disk after its command.
    async fn step_bytes(&self, sandbox: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        for step in self.steps(sandbox).await.unwrap() {
            bytes.push(self.export(step.after()).await[0]);
        }
        bytes
    }

    pub async fn undo(&self, sandbox: &str, steps: u32) -> Result<Sandbox, Code> {
        let answer = call!(self, undo, UndoRequest { sandbox: sandbox.into(), steps }).await;
        answer.map(|route| route.sandbox.unwrap()).map_err(|error| error.code)
    }

    async fn change_lifetime(&self, sandbox: &str, change: LifetimeChange) -> Result<(), Code> {
        let request =
            UpdateRequest { sandbox: sandbox.into(), lifetime: Some(change), ..Default::default() };
        call!(self, update_sandbox, request).await.map(drop).map_err(|error| error.code)
    }
}

#[tokio::test]
async fn collection_keeps_every_step_and_frees_the_expired() {
    let cluster = TestCluster::new().await;
    let sandbox = cluster.create_with("a", timeline(3)).await;
    let templates = cluster.collect().await.live_objects;
    for byte in 1..=3 {
        cluster.command(&sandbox, byte).await;
    }
    let snapshot = cluster.steps("a").await.unwrap()[1].after().into();
    let keep = KeepSnapshotRequest { snapshot, name: Some("two".into()), ..Default::default() };
    let kept = call!(cluster, keep_snapshot, keep).await.unwrap();
    cluster.collect().await;
    for byte in 4..=5 {
        cluster.command(&sandbox, byte).await;
    }
    let history = cluster.settled_assignment(&sandbox).await.history;
    let undo = cluster.undo("a", 2).await.unwrap().last_undo.unwrap();
    assert_eq!(cluster.settled_assignment(&sandbox).await.history, history);
    assert!(cluster.collect().await.deleted_objects > 0);
    assert_eq!(cluster.step_bytes("a").await, [3, 4, 5]);
    assert_eq!(cluster.export(&undo.snapshot).await[0], 5);
    assert_eq!(cluster.faults().await, [""; 0]);

    for (kind, count) in [(None, 1), (Some(snapshot::Kind::Step.into()), 7)] {
        for sandbox in [None, Some("a".into())] {
            let request = ListSnapshotsRequest { sandbox, kind, ..Default::default() };
            assert_eq!(call!(cluster, list_snapshots, request).await.unwrap().items.len(), count);
        }
    }
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    assert_eq!(cluster.steps(&sandbox.id).await, Err(Code::NotFound));
    cluster.collect().await;
    assert_eq!(cluster.export("two").await[0], 2);
    cluster.forget(&kept.id).await;
    cluster.collect().await;
    assert_eq!(cluster.objects().await.len() as u64, templates);
}

#[tokio::test]
async fn the_open_upload_of_steps_is_spared_and_a_lost_history_is_a_fault() {
    let cluster = TestCluster::new().await;
    let sandbox = cluster.create_with("a", timeline(3)).await;
    cluster.command(&sandbox, 1).await;
    cluster.collect().await;
    let Assignment { timeline, keys, history, .. } = cluster.settled_assignment(&sandbox).await;
    cluster.worker.upload(&timeline.unwrap().upload, &keys, None).await;
    assert_eq!(cluster.collect().await.deleted_objects, 0);

    let read = |ledger: &crate::ledger::Ledger| ledger.wrapped_keys().collect::<Vec<_>>();
    let wrapped = cluster.scheduler.leader_now().replica.read_local(read);
    let keys = wrapped.iter().map(|it| cluster.config.cluster_key.unwrap(it).unwrap()).collect();
    let (store, history) = (&cluster.config.store, ImageRef::from_bytes(&history).unwrap());
    let chunks = Vec::from_iter(store.reachable(&[history], &keys).await.unwrap());
    store.delete(&chunks).await.unwrap();
    assert_eq!(cluster.faults().await, [format!("sandbox {}", sandbox.id)]);
}

#[tokio::test]
async fn compacting_a_suspended_sandbox_leaves_its_steps_whole() {
    let cluster = TestCluster::new().await;
    let sandbox = cluster.create_with("a", timeline(3)).await;
    let fragmented = cluster.fragment("a").await;
    cluster.command(&sandbox, 9).await;
    cluster.forget(&fragmented).await;
    cluster.suspend("a").await.unwrap();
    assert_eq!(cluster.collect().await.compacted_snapshots, 1);
    assert_eq!(cluster.faults().await, [""; 0]);
    let undone = cluster.undo("a", 1).await.unwrap();
    assert_eq!(cluster.export(undone.parent_snapshot()).await[..3], [1, 2, 3]);
    assert_eq!(cluster.export(&undone.last_undo.unwrap().snapshot).await[..3], [9, 2, 3]);
}

#[tokio::test]
async fn a_backup_brings_back_steps_and_a_deleted_sandboxs_history() {
    let mut cluster = TestCluster::quick_to_restore().await;
    let lifetime = LifetimeChange { history_s: seconds(3600), ..timeline(3) };
    let sandbox = cluster.create_with("a", lifetime).await;
    cluster.command(&sandbox, 1).await;
    cluster.worker.dirty.lock().push((0, 2));
    let deleted = view(call!(cluster, delete_sandbox, of("a")).await);
    cluster.create("a").await;
    assert_eq!(cluster.export(deleted.parent_snapshot()).await[0], 2);
    cluster.back_up().await;

    assert_eq!(cluster.change_lifetime(&sandbox.id, lifetime).await, Err(Code::NotFound));
    let never = LifetimeChange { history_s: Some(Seconds::default()), ..Default::default() };
    cluster.change_lifetime(&sandbox.id, never).await.unwrap();
    assert_eq!(cluster.steps(&sandbox.id).await, Err(Code::NotFound));
    assert!(cluster.collect().await.backup_objects > 1);

    cluster.stop().await;
    cluster.restore(None).await;
    assert_eq!(cluster.get(&sandbox.id).await, deleted);
    assert_eq!(cluster.step_bytes(&sandbox.id).await, [1]);
    assert_eq!(cluster.export(deleted.parent_snapshot()).await[0], 2);
    assert_eq!(cluster.faults().await, [""; 0]);
}

#[tokio::test]
async fn a_reclaimed_sandbox_keeps_its_history_and_goes_on_with_its_timeline() {
    let mut cluster = TestCluster::quick_to_restore().await;
    let sandbox = cluster.create_with("a", timeline(5)).await;
    cluster.command(&sandbox, 1).await;
    cluster.back_up().await;
    cluster.command(&sandbox, 2).await;
    let before = cluster.settled_assignment(&sandbox).await;
    cluster.stop().await;
    cluster.restore(None).await;
    cluster.reclaim(&before).await.unwrap();
    cluster.worker.connect();
    cluster.release_collection().await;
    assert_eq!(cluster.settled_assignment(&sandbox).await.history, before.history);

    cluster.command(&sandbox, 3).await;
    cluster.collect().await;
    assert_eq!(cluster.faults().await, [""; 0]);
    assert_eq!(cluster.undo("a", 2).await, Err(Code::StepUnsaved));
    let undone = cluster.undo("a", 1).await.unwrap();
    assert_eq!(cluster.export(undone.parent_snapshot()).await[0], 2);
}

#[tokio::test]
async fn neither_the_bucket_nor_the_worker_blocks_a_delete_with_history() {
    let cluster = TestCluster::quick_to_restore().await;
    let lifetime = LifetimeChange { history_s: seconds(3600), ..LifetimeChange::default() };
    for name in ["a", "b"] {
        cluster.create_with(name, lifetime).await;
        cluster.save(name, [(0, 1)]).await;
    }
    cluster.worker.dirty.lock().push((0, 2));
    *cluster.worker.fault.lock() = Some(Code::StoreUnavailable.because("it is away"));
    let deleted = view(call!(cluster, delete_sandbox, of("a")).await);
    assert_eq!(cluster.export(deleted.parent_snapshot()).await[0], 1);

    cluster.worker.disconnect();
    let deleted = view(call!(cluster, delete_sandbox, of("b")).await);
    assert_eq!((deleted.state(), cluster.fleet().await.sandboxes), (State::Deleted, [].into()));
    // The worker is back in time.
    cluster.worker.dirty.lock().push((0, 3));
    cluster.worker.connect();
    let saved = until("the last disk", async || {
        cluster.get(&deleted.id).await.parent_snapshot.filter(|it| it != deleted.parent_snapshot())
    });
    assert_eq!(cluster.export(&saved.await).await[0], 3);
}

#[tokio::test]
async fn a_branch_from_a_step_inherits_the_settings_and_no_steps() {
    let cluster = TestCluster::new().await;
    let env = BTreeMap::from([("A".to_owned(), "1".to_owned())]);
    let request = CreateRequest { lifetime: Some(timeline(3)), env: env.clone(), ..named("a") };
    let sandbox = view(call!(cluster, create_sandbox, request).await);
    cluster.command(&sandbox, 1).await;
    let snapshot = cluster.steps("a").await.unwrap().remove(0).before;
    let branch = BranchRequest { sandbox: "a".into(), count: 1, snapshot, ..Default::default() };
    let copy = view(Ok(call!(cluster, branch, branch.clone()).await.unwrap().items.remove(0)));
    assert_eq!((&copy.parent_snapshot, copy.lifetime), (&branch.snapshot, sandbox.lifetime));
    assert_eq!(cluster.steps(&copy.id).await, Ok(Vec::new()));
    let foreign = BranchRequest { sandbox: copy.id, ..branch };
    assert_eq!(call!(cluster, branch, foreign).await.unwrap_err().code, Code::InvalidRequest);

    // The step's snapshot now lives only for the copy, and has its environment all the same.
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    let source = copy.parent_snapshot.map(create_request::Source::Snapshot);
    let created = call!(cluster, create_sandbox, CreateRequest { source, ..named("b") }).await;
    assert_eq!(view(created).env, env);
}

#[tokio::test]
async fn bad_requests_and_bad_batches_are_refused() {
    let cluster = TestCluster::new().await;
    let sandbox = cluster.create("a").await;
    assert_eq!(cluster.undo("a", 1).await, Err(Code::Conflict));
    let forever = LifetimeChange { history_s: seconds(u32::MAX), ..Default::default() };
    for change in [timeline(0), timeline(1001), forever] {
        assert_eq!(cluster.change_lifetime("a", change).await, Err(Code::InvalidRequest));
    }
    cluster.change_lifetime("a", timeline(1000)).await.unwrap();
    assert_eq!(cluster.undo("a", 0).await, Err(Code::InvalidRequest));
    assert_eq!(cluster.undo("a", 1).await, Err(Code::Conflict));

    cluster.command(&sandbox, 1).await;
    let assignment = cluster.settled_assignment(&sandbox).await;
    let good = StepBatch {
        base: assignment.head.clone(),
        upload: assignment.timeline.clone().unwrap().upload,
        next_upload: UploadId::random().into(),
        ..StepBatch::default()
    };
    let captured = Captured { images: assignment.head.clone(), ..Captured::default() };
    let with = |id: String, captured| {
        let snapshots = vec![StepSnapshot { id, captured: Some(captured), at_unix_ms: 0 }];
        StepBatch { snapshots, ..good.clone() }
    };
    for bad in [
        StepBatch { next_upload: "../x".into(), ..good.clone() },
        StepBatch { steps: vec![Step::default(); 2], ..good.clone() },
        with("name".into(), captured.clone()),
        with(cluster.get("a").await.parent_snapshot.unwrap(), captured.clone()),
        with(SnapshotId::random().into(), Captured { history: "junk".into(), ..captured }),
    ] {
        let refusal = cluster.worker.report(&assignment, Payload::Steps(bad)).await.unwrap_err();
        assert_eq!(refusal.code, Code::InvalidRequest, "{refusal}");
    }
    assert_eq!(cluster.step_bytes("a").await, [1]);
}

#[tokio::test]
async fn a_timeline_needs_a_worker_that_records_steps() {
    let cluster = TestCluster::new().await;
    cluster.add_worker("old", |info| info.records_steps = false).await;
    let on_old =
        CreateRequest { worker_labels: [("name".into(), "old".into())].into(), ..named("a") };
    let with_timeline = CreateRequest { lifetime: Some(timeline(1)), ..on_old.clone() };
    let refusal = call!(cluster, create_sandbox, with_timeline).await.unwrap_err();
    assert!(refusal.message.contains("needs an upgraded worker"), "{refusal}");
    call!(cluster, create_sandbox, on_old).await.unwrap();
    assert_eq!(cluster.change_lifetime("a", timeline(1)).await, Err(Code::Conflict));
}
