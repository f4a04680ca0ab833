//! After a restore, workers hand back the sandboxes that have moved on since the backup.

use coppice_mesh::{Node, Peer, Role};

use super::*;

impl Rig {
    /// The orders that show the sandbox's last operation as finished.
    async fn settled_orders(&self, sandbox: &Sandbox) -> Assignment {
        let row = self.scheduler.leader().await.replica.peek(|it| it.sandboxes.get(&sandbox.id));
        let head = Some(row.unwrap().head);
        let latest = async || self.worker.assignments.lock().get(&sandbox.id).cloned();
        let is_settled = |it: &Assignment| it.operation.is_none() && it.head == head;
        until("settled orders", async || latest().await.filter(is_settled)).await
    }

    async fn reclaim(&self, orders: &Assignment) -> Result<(), Code> {
        let request = ReclaimRequest { record: orders.record.clone() };
        let outcome = self.worker.fleet().reclaim(request).await;
        outcome.map(drop).map_err(|status| Error::from(status).code)
    }
}

#[tokio::test]
async fn every_vm_is_kept_whatever_became_of_it_after_the_backup() {
    let mut rig = Rig::new().await;
    let (saved, resumed) = (rig.create("saved").await, rig.create("resumed").await);
    let replaced = rig.create("reused").await;
    rig.suspend("resumed").await.unwrap();
    rig.back_up().await;
    rig.resume("resumed").await.unwrap();
    call!(rig, delete_sandbox, of("reused")).await.unwrap();
    let new = rig.create("reused").await;
    let mut kept = Vec::new();
    for (sandbox, byte) in [(&saved, 1), (&resumed, 2), (&new, 3)] {
        rig.save(&sandbox.id, [(0, byte)]).await;
        kept.push((sandbox, byte, rig.settled_orders(sandbox).await));
    }
    rig.stop().await;
    rig.restore(None).await;

    for (_, _, orders) in &kept {
        rig.reclaim(orders).await.unwrap();
        assert_eq!(rig.reclaim(orders).await, Err(Code::StaleEpoch), "it is reclaimed once");
    }
    rig.worker.attend();
    for (sandbox, byte, before) in &kept {
        let (found, orders) = (rig.get(sandbox.name()).await, rig.settled_orders(sandbox).await);
        assert_eq!((&found.id, found.state(), found.generation), (&sandbox.id, State::Running, 1));
        assert_eq!(
            (orders.epoch, &orders.head, orders.doubted_in),
            (before.epoch, &before.head, 0)
        );
        assert_eq!(rig.export(&rig.save(&sandbox.id, [(1, 9)]).await).await[0], *byte);
    }
    assert_eq!(rig.get(&replaced.id).await.name, None);
    admin!(rig, release_collection, Empty {}).await.unwrap();
    rig.collect().await;
    assert_eq!(rig.faults().await, [""; 0]);
}

#[tokio::test]
async fn a_record_is_refused_if_it_is_forged_anothers_or_out_of_date() {
    let mut rig = Rig::with(|config| config.unreachable_after = Duration::from_millis(500)).await;
    let before = rig.create("before").await;
    let before = rig.settled_orders(&before).await;
    call!(rig, delete_sandbox, of("before")).await.unwrap();
    let deleted = rig.create("deleted").await;
    rig.back_up().await;
    rig.snapshot("deleted").await.unwrap();
    let (deleted, late) = (rig.settled_orders(&deleted).await, rig.create("late").await);
    let late = rig.settled_orders(&late).await;
    assert_eq!(rig.reclaim(&late).await, Err(Code::StaleEpoch), "nothing was restored");
    rig.stop().await;
    rig.restore(None).await;
    call!(rig, delete_sandbox, of("deleted")).await.unwrap();

    let mut forged = late.record.to_vec();
    *forged.last_mut().unwrap() ^= 1;
    for orders in [before, deleted, Assignment { record: forged.into(), ..late.clone() }] {
        assert_eq!(rig.reclaim(&orders).await, Err(Code::StaleEpoch));
    }
    let other = Peer::Node(Node { role: Role::Worker, name: "other".into(), admitted_unix_ms: 1 });
    let refusal =
        rig.scheduler.leader().await.reclaimer.reclaim(&other, &late.record).await.unwrap_err();
    assert_eq!(refusal.code, Code::Forbidden);
    admin!(rig, release_collection, Empty {}).await.unwrap();
    assert_eq!(rig.reclaim(&late).await, Err(Code::StaleEpoch));
    assert_eq!(rig.list().await, []);
}

#[tokio::test]
async fn a_resume_does_not_replace_a_vm_that_its_worker_has_yet_to_offer() {
    let mut rig = Rig::with(|config| config.unreachable_after = Duration::from_secs(1)).await;
    let sandbox = rig.create("a").await;
    rig.suspend("a").await.unwrap();
    rig.back_up().await;
    let epoch = rig.resume("a").await.unwrap().epoch;
    let orders = rig.settled_orders(&sandbox).await;
    rig.stop().await;
    rig.restore(None).await;
    rig.add_worker("other", |_| {}).await;

    assert_eq!(rig.resume("a").await.unwrap_err().code, Code::WorkerUnreachable);
    rig.reclaim(&orders).await.unwrap();
    rig.worker.attend();
    assert_eq!(until("a resume", async || rig.resume("a").await.ok()).await.epoch, epoch);
}

#[tokio::test]
async fn a_second_restore_from_a_later_backup_reclaims_the_same_vms() {
    let mut rig = Rig::new().await;
    let first = rig.back_up().await;
    for name in ["one", "two", "three"] {
        rig.create(name).await;
    }
    let second = rig.back_up().await;
    let sandbox = rig.create("late").await;
    for backup in [first, second] {
        let orders = rig.settled_orders(&sandbox).await;
        rig.stop().await;
        rig.restore(Some(&backup)).await;
        let hello = rig.worker.hello.clone();
        rig.scheduler.leader().await.sessions.register(&Peer::Local, &hello).await.unwrap();
        rig.reclaim(&orders).await.unwrap();
        rig.worker.attend();
    }
}

#[tokio::test]
async fn a_sandbox_that_was_resuming_starts_again_from_its_latest_snapshot() {
    let mut rig = Rig::new().await;
    rig.back_up().await;
    let id = rig.create("a").await.id;
    rig.save("a", [(0, 7)]).await;
    rig.suspend("a").await.unwrap();
    rig.worker.hold();
    let _resume = tokio::spawn(rig.resume("a"));
    rig.worker.holding().await;
    let orders = rig.worker.assignments.lock()[&id].clone();
    rig.stop().await;
    rig.restore(None).await;
    rig.reclaim(&orders).await.unwrap();
    rig.worker.release();
    rig.worker.attend();
    rig.reaches("a", State::Running).await;
    assert_eq!(rig.export(&rig.save("a", [(1, 9)]).await).await[0], 7);
}
