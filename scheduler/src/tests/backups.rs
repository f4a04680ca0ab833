//! Backups, what they keep from collection, and the cluster that comes back from one.

use std::{fs, num::NonZero};

use coppice_proto::cluster::ApiKey as KeyRecord;

use super::*;
use crate::{
    backup,
    ledger::Ledger,
    raft::now_ms,
    stored::{FORMAT, OLDEST_FORMAT},
    tests::sandbox_report::Payload,
};

impl TestCluster {
    pub async fn back_up(&self) -> String {
        admin!(self, take_backup, Empty {}).await.unwrap().id
    }

    async fn backups(&self) -> Vec<String> {
        let backups = admin!(self, list_backups, Empty {}).await.unwrap().items;
        backups.into_iter().map(|backup| backup.id).collect()
    }

    pub async fn stop(&mut self) {
        self.worker.disconnect();
        self.scheduler.shutdown().await;
        (&mut self.server).await.unwrap();
    }

    /// Starts a stopped scheduler afresh from a backup, with no worker connected.
    pub async fn restore(&mut self, id: Option<&str>) {
        self.config.data_dir = tempfile::tempdir_in(&self.dir).unwrap().keep();
        assert_eq!(backup::restore(&self.config, id, None).await.unwrap().missing_chunks, 0);
        (self.scheduler, self.server) = Self::serve(&self.config, self.dir.path()).await;
    }

    /// A cluster that, once restored, waits only briefly for workers that its backup lacks.
    pub async fn quick_to_restore() -> Self {
        Self::with(|config| config.unreachable_after = Duration::from_secs(1)).await
    }

    pub async fn release_collection(&self) {
        until("a release", async || admin!(self, release_collection, Empty {}).await.ok()).await;
    }

    async fn delete_secret(&self, name: &str) {
        call!(self, delete_secret, SecretRequest { name: name.into() }).await.unwrap();
    }

    async fn assignment_of(&self, sandbox: &str) -> Assignment {
        until("assignments", async || self.worker.assignments.lock().get(sandbox).cloned()).await
    }
}

#[tokio::test]
async fn collection_spares_what_a_kept_backup_needs_and_no_more() {
    let mut cluster = TestCluster::with(|config| {
        config.backups_kept = NonZero::new(2).unwrap();
        config.unreachable_after = Duration::from_secs(1);
    })
    .await;
    let sandbox = cluster.create("a").await.id;
    let templates = cluster.collect().await.live_objects;
    let needed = cluster.save("a", [(0, 1)]).await;
    let backup = cluster.back_up().await;
    let needless = cluster.save("a", [(0, 2)]).await;
    call!(cluster, delete_sandbox, of(&sandbox)).await.unwrap();
    cluster.forget(&needed).await;
    cluster.forget(&needless).await;
    let round = cluster.collect().await;
    assert_eq!((round.deleted_objects, round.backup_objects), (1, 2));

    cluster.stop().await;
    cluster.restore(Some(&backup)).await;
    assert_eq!(cluster.export(&needed).await[0], 1);
    assert_eq!(cluster.faults().await, [""; 0]);

    call!(cluster, delete_sandbox, of(&sandbox)).await.unwrap();
    cluster.forget(&needed).await;
    let later = [cluster.back_up().await, cluster.back_up().await, cluster.back_up().await];
    assert_eq!(cluster.backups().await.len(), 4);
    assert_eq!(call!(cluster, collect, Empty {}).await.unwrap_err().code, Code::Conflict);
    cluster.worker.connect();
    cluster.release_collection().await;
    let last = cluster.back_up().await;
    assert_eq!(cluster.backups().await, [&*later[2], &*last]);
    for id in cluster.backups().await {
        admin!(cluster, delete_backup, BackupRequest { id }).await.unwrap();
    }
    cluster.collect().await;
    assert_eq!(cluster.objects().await.len() as u64, templates);
}

#[tokio::test]
async fn what_was_revoked_after_a_backup_stays_revoked_when_it_is_restored() {
    let mut cluster = TestCluster::new().await;
    let key = |byte| KeyRecord {
        digest: vec![byte; 32].into(),
        tenant: TENANT.into(),
        ..Default::default()
    };
    let kept = admin!(cluster, add_key, key(1)).await.unwrap().id;
    let leaked = admin!(cluster, add_key, key(2)).await.unwrap().id;
    cluster.create("a").await;
    cluster.suspend("a").await.unwrap();
    call!(cluster, set_secret, access::secret("RENEWED", "old")).await.unwrap();
    cluster.delete_secret("RENEWED").await;
    for name in ["RENEWED", "LEAKED"] {
        call!(cluster, set_secret, access::secret(name, "value")).await.unwrap();
    }
    let backup = cluster.back_up().await;

    cluster.delete_secret("LEAKED").await;
    admin!(cluster, revoke_key, KeyRequest { id: leaked.clone() }).await.unwrap();
    call!(cluster, revoke_tokens, of("a")).await.unwrap();
    let node = Revocation { role: "gateway".into(), name: "stolen".into(), until_unix_ms: 0 };
    let node = admin!(cluster, revoke_node, node).await.unwrap();
    let log = backup::RevocationLog(backup::BackupStore::of(&cluster.config));
    until("the log", async || (log.entries().await.unwrap().len() == 5).then_some(())).await;
    // A later backup must leave the entries that the first one lacks.
    cluster.back_up().await;
    cluster.stop().await;
    cluster.restore(Some(&backup)).await;

    let keys = admin!(cluster, list_keys, ListKeysRequest::default()).await.unwrap().items;
    let has = |id: &str| keys.iter().any(|key| key.id == id);
    assert!(has(&kept) && !has(&leaked));
    assert_eq!(cluster.get("a").await.token_generation, 1);
    assert_eq!(admin!(cluster, get_fleet, Empty {}).await.unwrap().revocations, [node]);
    let secrets = call!(cluster, list_secrets, Empty {}).await.unwrap().items;
    assert_eq!(Vec::from_iter(secrets.iter().map(|secret| &*secret.name)), ["RENEWED"]);

    let log = backup::RevocationLog(backup::BackupStore::of(&cluster.config));
    log.prune(now_ms() + 2 * 86_400_000).await.unwrap();
    assert_eq!(log.entries().await.unwrap(), []);
}

#[tokio::test]
async fn a_new_leader_logs_the_revocations_that_the_last_one_did_not() {
    let mut cluster = TestCluster::new().await;
    let node = Revocation { role: "gateway".into(), name: "stolen".into(), until_unix_ms: 1 };
    let replica = cluster.scheduler.leader().await.replica.clone();
    replica.commit(crate::stored::Command::RevokeNode(node)).await.unwrap();
    drop(replica);
    cluster.restart().await;

    let replica = cluster.scheduler.leader().await.replica.clone();
    let is_done = || replica.read_local(|ledger| ledger.header.unlogged_revocations.is_empty());
    until("an empty queue", async || is_done().then_some(())).await;
    let log = backup::RevocationLog(backup::BackupStore::of(&cluster.config));
    assert_eq!(log.entries().await.unwrap().len(), 1);
}

#[tokio::test]
async fn traffic_wakes_no_sandbox_from_a_backup() {
    let mut cluster = TestCluster::new().await;
    cluster.create("a").await;
    let request = SuspendRequest { sandbox: "a".into(), wakeable: true, ..Default::default() };
    call!(cluster, suspend, request).await.unwrap();
    cluster.back_up().await;
    assert_eq!(view(call!(cluster, wake, of("a")).await).state(), State::Running);
    cluster.stop().await;
    cluster.restore(None).await;
    assert_eq!(view(call!(cluster, wake, of("a")).await).state(), State::Suspended);
}

#[tokio::test]
async fn a_placement_from_a_backup_stands_only_if_its_worker_confirms_it() {
    let mut cluster = TestCluster::new().await;
    let [kept, saved, unsaved] = [
        cluster.create("kept").await,
        cluster.create("saved").await,
        cluster.create("unsaved").await,
    ];
    cluster.snapshot("saved").await.unwrap();
    cluster.back_up().await;
    cluster.stop().await;
    cluster.restore(None).await;
    cluster.worker.connect();

    for (sandbox, stands) in [(&kept, true), (&saved, false), (&unsaved, false), (&kept, false)] {
        let assignment = cluster.assignment_of(&sandbox.id).await;
        cluster.worker.report(&assignment, Payload::Confirmed(stands)).await.unwrap();
    }
    let fate = |it: Sandbox| (it.state(), it.generation, it.reason.map(|it| it.code));
    assert_eq!(fate(cluster.get(&kept.id).await), (State::Running, 1, None));
    assert_eq!(fate(cluster.get(&saved.id).await), (State::Suspended, 2, Some("restored".into())));
    assert_eq!(
        fate(cluster.get(&unsaved.id).await),
        (State::Suspended, 2, Some("restored".into()))
    );
    assert_eq!(view(call!(cluster, wake, of("saved")).await).state(), State::Suspended);
}

#[tokio::test]
async fn a_wiped_worker_joins_a_restored_cluster_and_an_operation_under_way_is_ended() {
    let mut cluster = TestCluster::quick_to_restore().await;
    for name in ["resting", "busy"] {
        cluster.create(name).await;
        cluster.snapshot(name).await.unwrap();
    }
    cluster.worker.hold();
    let _pause = tokio::spawn(call!(cluster, pause, of("busy"), "key"));
    cluster.worker.holding().await;
    cluster.back_up().await;
    cluster.stop().await;
    cluster.restore(None).await;
    let busy = cluster
        .scheduler
        .leader()
        .await
        .replica
        .read_local(|it| it.sandbox(TENANT, "busy"))
        .unwrap();
    assert_eq!((busy.state(), busy.operation()), (State::Running, None));

    let (leader, info) = (cluster.scheduler.leader().await, cluster.worker.info.clone());
    let wiped = WorkerInfo { folder_id: "second".into(), ..info };
    leader.replica.commit(crate::stored::Command::Admit(wiped)).await.unwrap();
    assert_eq!(cluster.get("resting").await.state(), State::Suspended);
    cluster.add_worker("new", |_| {}).await;
    assert!(cluster.resume("busy").await.unwrap_err().message.contains("declare it lost"));
    admin!(cluster, declare_lost, worker("stand-in")).await.unwrap();
    cluster.resume("busy").await.unwrap();
    assert_eq!(view(call!(cluster, pause, of("busy"), "key").await).state(), State::Paused);
}

#[tokio::test]
async fn no_timer_from_a_backup_ends_a_sandbox_and_none_is_started_unasked() {
    let mut cluster = TestCluster::with_short_leases().await;
    let hour =
        LifetimeChange { ttl_s: seconds(3600), retain_s: seconds(3600), ..Default::default() };
    let running = cluster.create_with("running", hour).await;
    cluster.create_with("suspended", hour).await;
    cluster.suspend("suspended").await.unwrap();
    cluster.create_with("failover", liveness::failover()).await;
    let dump = cluster.scheduler.leader().await.replica.read_local(Ledger::dump);
    let (mut ledger, next_day) = (Ledger::load(dump).unwrap(), now_ms() + 86_400_000);
    ledger.start_incarnation(1, next_day);
    assert_eq!(ledger.sandboxes.next_due(), Some(next_day + 3_600_000));

    cluster.back_up().await;
    cluster.stop().await;
    cluster.restore(None).await;
    cluster.add_worker("other", |_| {}).await.start_heartbeats();
    assert_eq!(
        cluster.reaches("failover", State::Suspended).await.reason.unwrap().code,
        "restored"
    );
    cluster.worker.connect();
    cluster
        .worker
        .report(&cluster.assignment_of(&running.id).await, Payload::Confirmed(true))
        .await
        .unwrap();
    assert!(running.expires_unix_ms.is_some());
    assert!(cluster.get("running").await.expires_unix_ms > running.expires_unix_ms);
}

#[tokio::test]
async fn a_worker_too_old_to_confirm_is_not_left_to_follow_a_backup() {
    let mut cluster = TestCluster::new().await;
    cluster.worker.disconnect();
    cluster.worker = cluster.add_worker("stand-in", |info| info.confirms_placements = false).await;
    cluster.create("a").await;
    cluster.snapshot("a").await.unwrap();
    cluster.back_up().await;
    cluster.stop().await;
    cluster.restore(None).await;
    assert_eq!(cluster.get("a").await.state(), State::Suspended);
}

#[tokio::test]
async fn each_restore_outranks_all_that_came_before_it() {
    let mut cluster = TestCluster::quick_to_restore().await;
    cluster.create("a").await;
    cluster.suspend("a").await.unwrap();
    let (backup, first_folder) = (cluster.back_up().await, cluster.config.data_dir.clone());
    let (mut last, mut event) = (Route::default(), None);
    for _ in 0..3 {
        if let Some(event) = event {
            assert_eq!(
                cluster.watch(Some(&format!("{event}"))).await.unwrap_err().code,
                Code::HistoryChanged
            );
        }
        let route = cluster.resume("a").await.unwrap();
        assert!(route.epoch > last.epoch && route.version > last.version);
        (last, event) = (route, Some(cluster.entries()));
        cluster.stop().await;
        cluster.restore(Some(&backup)).await;
        cluster.worker.connect();
        cluster.scheduler.worker_ready().await;
    }

    let former = Scheduler::start(Config { data_dir: first_folder, ..cluster.config.clone() })
        .await
        .unwrap();
    let refusal = former.leader().await.collector.collect().await.unwrap_err().message;
    assert!(refusal.contains("incarnations/3"), "{refusal}");
    former.shutdown().await;
}

#[tokio::test]
async fn a_stopped_members_directory_gives_a_backup_of_its_dump_and_its_log() {
    let mut cluster = TestCluster::new().await;
    cluster.create("dumped").await;
    cluster.scheduler.leader().await.replica.dump().await;
    cluster.create("logged").await;
    cluster.stop().await;
    assert_eq!(backup::salvage(&cluster.config).await.unwrap().sandboxes, 2);
    cluster.restore(None).await;
    assert_eq!(cluster.list().await.len(), 2);
    cluster.restart().await;
    assert_eq!(cluster.list().await.len(), 2);
}

#[tokio::test]
async fn a_kill_during_the_first_start_after_a_restore_does_no_harm() {
    let mut cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.back_up().await;
    cluster.stop().await;
    cluster.config.data_dir = cluster.dir.path().join("new");
    backup::restore(&cluster.config, None, None).await.unwrap();
    crate::raft::recovery::interrupt_bootstrap(&cluster.config.data_dir).await.unwrap();
    (cluster.scheduler, cluster.server) =
        TestCluster::serve(&cluster.config, cluster.dir.path()).await;
    assert_eq!(cluster.list().await.len(), 1);
}

#[tokio::test]
async fn a_restore_can_move_the_cluster_to_another_key() {
    let mut cluster = TestCluster::quick_to_restore().await;
    call!(cluster, set_secret, access::secret("KEY", "value")).await.unwrap();
    let create = CreateRequest { network: access::using("KEY"), ..named("a") };
    let sandbox = view(call!(cluster, create_sandbox, create).await).id;
    let (snapshot, root) =
        (cluster.save("a", [(0, 1)]).await, cluster.worker.trust.lock()[0].root.clone());
    cluster.back_up().await;
    cluster.stop().await;

    let former = std::mem::replace(&mut cluster.config.cluster_key, ClusterKey::generate());
    cluster.config.data_dir = cluster.dir.path().join("new");
    backup::restore(&cluster.config, None, Some(&former)).await.unwrap();
    (cluster.scheduler, cluster.server) =
        TestCluster::serve(&cluster.config, cluster.dir.path()).await;
    cluster.worker.connect();
    assert_eq!(cluster.assignment_of(&sandbox).await.access.unwrap().secrets[0].value, "value");
    assert_eq!(cluster.worker.trust.lock().last().unwrap().root, root);
    cluster.release_collection().await;
    cluster.collect().await;
    assert_eq!((cluster.export(&snapshot).await[0], cluster.backups().await.len()), (1, 0));
    assert_eq!(cluster.faults().await, [""; 0]);
}

#[tokio::test]
async fn backups_come_on_schedule_and_a_repeated_request_makes_one() {
    let mut cluster =
        TestCluster::with(|config| config.backup_every = Some(Duration::from_hours(1))).await;
    until("first backup", async || cluster.backups().await.pop()).await;
    cluster.restart().await;
    let first = admin!(cluster, take_backup, Empty {}, "key").await.unwrap();
    assert_eq!(admin!(cluster, take_backup, Empty {}, "key").await.unwrap(), first);
    assert_eq!(cluster.backups().await.len(), 2);

    cluster.config.backup_every = Some(Duration::from_millis(20));
    cluster.restart().await;
    until("more backups", async || (cluster.backups().await.len() > 4).then_some(())).await;
}

#[tokio::test]
async fn a_damaged_snapshot_does_not_stop_the_others_being_backed_up() {
    let cluster = TestCluster::new().await;
    cluster.create("sound").await;
    cluster.create("damaged").await;
    cluster.collect().await;
    let sound = cluster.save("sound", [(0, 1)]).await;
    let before = cluster.objects().await;
    let damaged = cluster.save("damaged", [(0, 2)]).await;
    for object in cluster.objects().await.iter().filter(|it| !before.contains(it)) {
        fs::remove_file(object).unwrap();
    }
    cluster.back_up().await;
    for (sandbox, snapshot) in [("sound", sound), ("damaged", damaged)] {
        call!(cluster, delete_sandbox, of(sandbox)).await.unwrap();
        cluster.forget(&snapshot).await;
    }
    assert_eq!(cluster.collect().await.deleted_objects, 0);
}

#[tokio::test]
async fn a_restore_that_cannot_work_says_why_and_changes_nothing() {
    let cluster = TestCluster::new().await;
    let empty = Config { data_dir: cluster.dir.path().join("empty"), ..cluster.config.clone() };
    let refused = async |config: &Config, id, why: &str| {
        let message = backup::restore(config, id, None).await.unwrap_err().message;
        assert!(message.contains(why), "{message}");
    };
    refused(&empty, None, "holds no backup").await;
    let id = cluster.back_up().await;
    refused(&empty, Some("../cluster"), "there is no backup").await;
    refused(&cluster.config, None, "is not empty").await;
    let other_key = Config { cluster_key: ClusterKey::generate(), ..empty.clone() };
    refused(&other_key, None, "another cluster key").await;
    let founders = [("a".into(), "a:1".into())].into();
    refused(&Config { founders, ..empty.clone() }, None, "first by name, a").await;

    let head = cluster.dir.path().join("store/backups").join(&id);
    let mut bytes = fs::read(&head).unwrap();
    for format in [FORMAT + 1, OLDEST_FORMAT - 1] {
        bytes[..4].copy_from_slice(&format.to_be_bytes());
        fs::write(&head, &bytes).unwrap();
        refused(&empty, None, &format!("in format {format}")).await;
    }
    assert!(!cluster.dir.path().join("store/incarnations").exists());
    assert_eq!(fs::read_dir(&empty.data_dir).unwrap().count(), 0);
}

/// If this fails, fix the code. A sample must never be regenerated.
#[tokio::test]
async fn the_backup_of_every_release_restores() {
    for format in OLDEST_FORMAT..=FORMAT {
        let dir = tempfile::tempdir().unwrap();
        restart::copy_dir(&restart::sample(format).join("store"), &dir.path().join("store"));
        let config = config(dir.path());
        assert_eq!(backup::restore(&config, None, None).await.unwrap().missing_chunks, 0);
        let leader = Scheduler::start(config).await.unwrap();
        let report = leader.leader().await.collector.verify().await.unwrap();
        assert_eq!(
            (report.snapshots, report.faults),
            (restart::snapshots_in_sample(format), vec![])
        );
        leader.shutdown().await;
    }
}
