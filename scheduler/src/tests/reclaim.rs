//! After a restore, workers hand back the sandboxes that have moved on since the backup.

use coppice_mesh::{Node, Peer, Role};

use super::*;
use crate::backup;

impl TestCluster {
    /// The assignment that shows the sandbox's last operation as finished.
    pub async fn settled_assignment(&self, sandbox: &Sandbox) -> Assignment {
        let row =
            self.scheduler.leader().await.replica.read_local(|it| it.sandboxes.get(&sandbox.id));
        let (epoch, head) = row.map(|row| (row.epoch, Some(row.head))).unwrap();
        let latest = async || self.worker.assignments.lock().get(&sandbox.id).cloned();
        let is_settled =
            |it: &Assignment| it.operation.is_none() && it.epoch == epoch && it.head == head;
        until("a settled assignment", async || latest().await.filter(is_settled)).await
    }

    pub async fn reclaim(&self, assignment: &Assignment) -> Result<(), Code> {
        let request = ReclaimRequest { record: assignment.record.clone() };
        let outcome = self.worker.fleet().reclaim(request).await;
        outcome.map(drop).map_err(|status| Error::from(status).code)
    }
}

#[tokio::test]
async fn every_vm_is_kept_whatever_became_of_it_after_the_backup() {
    let mut cluster = TestCluster::quick_to_restore().await;
    let (saved, resumed) = (cluster.create("saved").await, cluster.create("resumed").await);
    let replaced = cluster.create("reused").await;
    cluster.suspend("resumed").await.unwrap();
    cluster.back_up().await;
    cluster.resume("resumed").await.unwrap();
    call!(cluster, delete_sandbox, of("reused")).await.unwrap();
    let new = cluster.create("reused").await;
    let mut kept = Vec::new();
    for (sandbox, byte) in [(&saved, 1), (&resumed, 2), (&new, 3)] {
        cluster.save(&sandbox.id, [(0, byte)]).await;
        kept.push((sandbox, byte, cluster.settled_assignment(sandbox).await));
    }
    cluster.stop().await;
    cluster.restore(None).await;

    for (_, _, assignment) in &kept {
        cluster.reclaim(assignment).await.unwrap();
        assert_eq!(
            cluster.reclaim(assignment).await,
            Err(Code::StaleEpoch),
            "it is reclaimed once"
        );
    }
    cluster.worker.connect();
    for (sandbox, byte, before) in &kept {
        let (found, assignment) =
            (cluster.get(sandbox.name()).await, cluster.settled_assignment(sandbox).await);
        assert_eq!((&found.id, found.state(), found.generation), (&sandbox.id, State::Running, 1));
        assert_eq!(
            (assignment.epoch, &assignment.head, assignment.unconfirmed_in),
            (before.epoch, &before.head, 0)
        );
        assert_eq!(cluster.export(&cluster.save(&sandbox.id, [(1, 9)]).await).await[0], *byte);
    }
    assert_eq!(cluster.get(&replaced.id).await.name, None);
    cluster.release_collection().await;
    cluster.collect().await;
    assert_eq!(cluster.faults().await, [""; 0]);
}

#[tokio::test]
async fn a_record_is_refused_if_it_is_forged_anothers_or_out_of_date() {
    let mut cluster =
        TestCluster::with(|config| config.unreachable_after = Duration::from_millis(500)).await;
    let before = cluster.create("before").await;
    let before = cluster.settled_assignment(&before).await;
    call!(cluster, delete_sandbox, of("before")).await.unwrap();
    let deleted = cluster.create("deleted").await;
    cluster.back_up().await;
    cluster.snapshot("deleted").await.unwrap();
    let (deleted, late) =
        (cluster.settled_assignment(&deleted).await, cluster.create("late").await);
    let late = cluster.settled_assignment(&late).await;
    assert_eq!(cluster.reclaim(&late).await, Err(Code::StaleEpoch), "nothing was restored");
    cluster.stop().await;
    cluster.restore(None).await;
    call!(cluster, delete_sandbox, of("deleted")).await.unwrap();

    let mut forged = late.record.to_vec();
    *forged.last_mut().unwrap() ^= 1;
    for assignment in [before, deleted, Assignment { record: forged.into(), ..late.clone() }] {
        assert_eq!(cluster.reclaim(&assignment).await, Err(Code::StaleEpoch));
    }
    let other = Peer::Node(Node { role: Role::Worker, name: "other".into(), admitted_unix_ms: 1 });
    let refusal =
        cluster.scheduler.leader().await.reclaimer.reclaim(&other, &late.record).await.unwrap_err();
    assert_eq!(refusal.code, Code::Forbidden);
    cluster.worker.connect();
    cluster.release_collection().await;
    assert_eq!(cluster.reclaim(&late).await, Err(Code::StaleEpoch));
    assert_eq!(cluster.list().await, []);
}

#[tokio::test]
async fn a_vm_is_not_reclaimed_if_an_image_that_it_maps_is_gone() {
    let mut cluster = TestCluster::quick_to_restore().await;
    cluster.back_up().await;
    let (kept, other) = (cluster.create("kept").await, cluster.create("other").await);
    let before = cluster.objects().await;
    cluster.save(&other.id, [(0, 1)]).await;
    let gone = cluster.settled_assignment(&other).await.head.unwrap();
    let whole = cluster.settled_assignment(&kept).await;
    let leader = cluster.scheduler.leader().await;
    let (record, without_history) = leader.replica.read_local(|ledger| {
        let mut sandbox = ledger.sandboxes.get(&kept.id).unwrap();
        sandbox.history = Some(gone.disk.clone());
        let without_history = leader.reclaimer.sign_record(ledger, &sandbox);
        if let Some(crate::stored::sandbox::Phase::Placed(placement)) = &mut sandbox.phase {
            placement.origin = gone;
        }
        (leader.reclaimer.sign_record(ledger, &sandbox), without_history)
    });
    drop(leader);
    for object in cluster.objects().await.iter().filter(|it| !before.contains(it)) {
        std::fs::remove_file(object).unwrap();
    }
    cluster.stop().await;
    cluster.restore(None).await;

    let damaged = Assignment { record, ..whole.clone() };
    assert_eq!(cluster.reclaim(&damaged).await, Err(Code::StaleEpoch));
    cluster.reclaim(&Assignment { record: without_history, ..whole }).await.unwrap();
    assert_eq!(cluster.faults().await, [""; 0], "the lost history is not a root");
}

#[tokio::test]
async fn neither_a_resume_nor_a_release_loses_a_vm_that_its_worker_has_yet_to_offer() {
    let mut cluster = TestCluster::quick_to_restore().await;
    let sandbox = cluster.create("a").await;
    cluster.suspend("a").await.unwrap();
    cluster.back_up().await;
    let epoch = cluster.resume("a").await.unwrap().epoch;
    let assignment = cluster.settled_assignment(&sandbox).await;
    cluster.stop().await;
    cluster.restore(None).await;
    cluster.add_worker("other", |_| {}).await;

    assert_eq!(cluster.resume("a").await.unwrap_err().code, Code::WorkerUnreachable);
    let release = admin!(cluster, release_collection, Empty {}).await.unwrap_err();
    assert!(release.message.starts_with("worker stand-in has not reported"), "{release}");
    cluster.reclaim(&assignment).await.unwrap();
    cluster.worker.connect();
    assert_eq!(until("a resume", async || cluster.resume("a").await.ok()).await.epoch, epoch);
}

#[tokio::test]
async fn a_record_from_before_a_revocation_brings_no_token_back() {
    let mut cluster = TestCluster::new().await;
    cluster.back_up().await;
    let sandbox = cluster.create("late").await;
    let assignment = cluster.settled_assignment(&sandbox).await;
    call!(cluster, revoke_tokens, of("late")).await.unwrap();
    let log = backup::RevocationLog(backup::BackupStore::of(&cluster.config));
    until("the log", async || log.entries().await.unwrap().pop()).await;
    cluster.stop().await;
    cluster.restore(None).await;
    cluster.reclaim(&assignment).await.unwrap();
    assert_eq!(cluster.get("late").await.token_generation, 1);
}

#[tokio::test]
async fn a_second_restore_from_a_later_backup_reclaims_the_same_vms() {
    let mut cluster = TestCluster::new().await;
    let first = cluster.back_up().await;
    for name in ["one", "two", "three"] {
        cluster.create(name).await;
    }
    let second = cluster.back_up().await;
    let sandbox = cluster.create("late").await;
    for backup in [first, second] {
        let assignment = cluster.settled_assignment(&sandbox).await;
        cluster.stop().await;
        cluster.restore(Some(&backup)).await;
        let info = cluster.worker.info.clone();
        cluster.scheduler.leader().await.sessions.register(&Peer::Local, &info).await.unwrap();
        cluster.reclaim(&assignment).await.unwrap();
        cluster.worker.connect();
    }
}

#[tokio::test]
async fn a_sandbox_that_was_resuming_starts_again_from_its_latest_snapshot() {
    let mut cluster = TestCluster::new().await;
    cluster.back_up().await;
    let id = cluster.create("a").await.id;
    cluster.save("a", [(0, 7)]).await;
    cluster.suspend("a").await.unwrap();
    cluster.worker.hold();
    let _resume = tokio::spawn(cluster.resume("a"));
    cluster.worker.holding().await;
    let assignment = cluster.worker.assignments.lock()[&id].clone();
    cluster.stop().await;
    cluster.restore(None).await;
    cluster.reclaim(&assignment).await.unwrap();
    cluster.worker.release();
    cluster.worker.connect();
    cluster.reaches("a", State::Running).await;
    assert_eq!(cluster.export(&cluster.save("a", [(1, 9)]).await).await[0], 7);
}
