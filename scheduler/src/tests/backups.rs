//! Backups, what they keep from collection, and the cluster that comes back from one.

use std::{fs, num::NonZero};

use coppice_proto::cluster::ApiKey as KeyRecord;

use super::*;
use crate::{
    backup,
    ledger::Ledger,
    raft::now_ms,
    stored::{FORMAT, OLDEST_FORMAT},
    tests::sandbox_report::News,
};

impl Rig {
    pub async fn back_up(&self) -> String {
        admin!(self, take_backup, Empty {}).await.unwrap().id
    }

    async fn backups(&self) -> Vec<String> {
        let backups = admin!(self, list_backups, Empty {}).await.unwrap().items;
        backups.into_iter().map(|backup| backup.id).collect()
    }

    pub async fn stop(&mut self) {
        self.worker.leave();
        self.scheduler.shutdown().await;
        (&mut self.server).await.unwrap();
    }

    /// Starts a stopped scheduler afresh from a backup, with no worker attending.
    pub async fn restore(&mut self, id: Option<&str>) {
        self.config.data_dir = tempfile::tempdir_in(&self.dir).unwrap().keep();
        assert_eq!(backup::restore(&self.config, id, None).await.unwrap().missing_chunks, 0);
        (self.scheduler, self.server) = Self::serve(&self.config, self.dir.path()).await;
    }

    async fn orders_of(&self, sandbox: &str) -> Assignment {
        until("orders", async || self.worker.assignments.lock().get(sandbox).cloned()).await
    }
}

#[tokio::test]
async fn collection_spares_what_a_kept_backup_needs_and_no_more() {
    let mut rig = Rig::with(|config| config.backups_kept = NonZero::new(2).unwrap()).await;
    let sandbox = rig.create("a").await.id;
    let templates = rig.collect().await.live_objects;
    let needed = rig.save("a", [(0, 1)]).await;
    let backup = rig.back_up().await;
    let needless = rig.save("a", [(0, 2)]).await;
    call!(rig, delete_sandbox, of(&sandbox)).await.unwrap();
    rig.forget(&needed).await;
    rig.forget(&needless).await;
    let round = rig.collect().await;
    assert_eq!((round.deleted_objects, round.backup_objects), (1, 2));

    rig.stop().await;
    rig.restore(Some(&backup)).await;
    assert_eq!(rig.export(&needed).await[0], 1);
    assert_eq!(rig.faults().await, [""; 0]);

    call!(rig, delete_sandbox, of(&sandbox)).await.unwrap();
    rig.forget(&needed).await;
    let later = [rig.back_up().await, rig.back_up().await, rig.back_up().await];
    assert_eq!(rig.backups().await.len(), 4);
    assert_eq!(call!(rig, collect, Empty {}).await.unwrap_err().code, Code::Conflict);
    admin!(rig, release_collection, Empty {}).await.unwrap();
    let last = rig.back_up().await;
    assert_eq!(rig.backups().await, [&*later[2], &*last]);
    for id in rig.backups().await {
        admin!(rig, delete_backup, BackupRequest { id }).await.unwrap();
    }
    rig.collect().await;
    assert_eq!(rig.objects().await.len() as u64, templates);
}

#[tokio::test]
async fn what_was_revoked_after_a_backup_stays_revoked_when_it_is_restored() {
    let mut rig = Rig::new().await;
    let key = |byte| KeyRecord {
        digest: vec![byte; 32].into(),
        tenant: TENANT.into(),
        ..Default::default()
    };
    let kept = admin!(rig, add_key, key(1)).await.unwrap().id;
    let leaked = admin!(rig, add_key, key(2)).await.unwrap().id;
    rig.create("a").await;
    rig.suspend("a").await.unwrap();
    let backup = rig.back_up().await;

    admin!(rig, revoke_key, KeyRequest { id: leaked.clone() }).await.unwrap();
    call!(rig, revoke_tokens, of("a")).await.unwrap();
    let node = Revocation { role: "gateway".into(), name: "stolen".into(), until_unix_ms: 0 };
    let node = admin!(rig, revoke_node, node).await.unwrap();
    let log = backup::RevocationLog(backup::Archive::of(&rig.config));
    until("the log", async || (log.entries().await.unwrap().len() == 3).then_some(())).await;
    // A later backup must leave the entries that the first one lacks.
    rig.back_up().await;
    rig.stop().await;
    rig.restore(Some(&backup)).await;

    let keys = admin!(rig, list_keys, ListKeysRequest::default()).await.unwrap().items;
    let has = |id: &str| keys.iter().any(|key| key.id == id);
    assert!(has(&kept) && !has(&leaked));
    assert_eq!(rig.get("a").await.token_generation, 1);
    assert_eq!(admin!(rig, get_fleet, Empty {}).await.unwrap().revocations, [node]);

    let log = backup::RevocationLog(backup::Archive::of(&rig.config));
    log.prune(now_ms() + 2 * 86_400_000).await.unwrap();
    assert_eq!(log.entries().await.unwrap(), []);
}

#[tokio::test]
async fn a_placement_from_a_backup_stands_only_if_its_worker_vouches_for_it() {
    let mut rig = Rig::new().await;
    let [kept, saved, unsaved] =
        [rig.create("kept").await, rig.create("saved").await, rig.create("unsaved").await];
    rig.snapshot("saved").await.unwrap();
    rig.back_up().await;
    rig.stop().await;
    rig.restore(None).await;
    rig.worker.attend();

    for (sandbox, stands) in [(&kept, true), (&saved, false), (&unsaved, false), (&kept, false)] {
        let orders = rig.orders_of(&sandbox.id).await;
        rig.worker.report(&orders, News::Vouched(stands)).await.unwrap();
    }
    let fate = |it: Sandbox| (it.state(), it.generation, it.reason.map(|it| it.code));
    assert_eq!(fate(rig.get(&kept.id).await), (State::Running, 1, None));
    assert_eq!(fate(rig.get(&saved.id).await), (State::Suspended, 2, Some("restored".into())));
    assert_eq!(fate(rig.get(&unsaved.id).await), (State::Suspended, 2, Some("restored".into())));
    assert_eq!(view(call!(rig, wake, of("saved")).await).state(), State::Suspended);
}

#[tokio::test]
async fn a_wiped_worker_joins_a_restored_cluster_and_an_operation_under_way_is_ended() {
    let mut rig = Rig::with(|config| config.unreachable_after = Duration::from_secs(1)).await;
    for name in ["resting", "busy"] {
        rig.create(name).await;
        rig.snapshot(name).await.unwrap();
    }
    rig.worker.hold();
    let _pause = tokio::spawn(call!(rig, pause, of("busy"), "key"));
    rig.worker.holding().await;
    rig.back_up().await;
    rig.stop().await;
    rig.restore(None).await;
    let busy = rig.scheduler.leader().await.replica.peek(|it| it.sandbox(TENANT, "busy")).unwrap();
    assert_eq!((busy.state(), busy.operation()), (State::Running, None));

    let (leader, hello) = (rig.scheduler.leader().await, rig.worker.hello.clone());
    let wiped = Hello { folder_id: "second".into(), ..hello };
    leader.replica.commit(crate::stored::Command::Admit(wiped)).await.unwrap();
    assert_eq!(rig.get("resting").await.state(), State::Suspended);
    rig.add_worker("new", |_| {}).await;
    assert!(rig.resume("busy").await.unwrap_err().message.contains("declare it lost"));
    admin!(rig, declare_lost, worker("stand-in")).await.unwrap();
    rig.resume("busy").await.unwrap();
    assert_eq!(view(call!(rig, pause, of("busy"), "key").await).state(), State::Paused);
}

#[tokio::test]
async fn no_timer_of_a_backups_ends_a_sandbox_and_none_is_started_unasked() {
    let mut rig = Rig::with_short_leases().await;
    let hour =
        LifetimeChange { ttl_s: seconds(3600), retain_s: seconds(3600), ..Default::default() };
    let running = rig.create_with("running", hour).await;
    rig.create_with("suspended", hour).await;
    rig.suspend("suspended").await.unwrap();
    rig.create_with("failover", silence::failover()).await;
    let dump = rig.scheduler.leader().await.replica.peek(Ledger::dump);
    let (mut ledger, next_day) = (Ledger::load(dump).unwrap(), now_ms() + 86_400_000);
    ledger.reincarnate(1, next_day);
    assert_eq!(ledger.sandboxes.next_due(), Some(next_day + 3_600_000));

    rig.back_up().await;
    rig.stop().await;
    rig.restore(None).await;
    rig.add_worker("other", |_| {}).await.beat();
    assert_eq!(rig.reaches("failover", State::Suspended).await.reason.unwrap().code, "restored");
    rig.worker.attend();
    rig.worker.report(&rig.orders_of(&running.id).await, News::Vouched(true)).await.unwrap();
    assert!(rig.get("running").await.expires_unix_ms > running.expires_unix_ms);
}

#[tokio::test]
async fn a_worker_too_old_to_vouch_is_not_left_to_follow_a_backup() {
    let mut rig = Rig::new().await;
    rig.worker.leave();
    rig.worker = rig.add_worker("stand-in", |hello| hello.vouches = false).await;
    rig.create("a").await;
    rig.snapshot("a").await.unwrap();
    rig.back_up().await;
    rig.stop().await;
    rig.restore(None).await;
    assert_eq!(rig.get("a").await.state(), State::Suspended);
}

#[tokio::test]
async fn each_restore_outranks_all_that_came_before_it() {
    let mut rig = Rig::with(|config| config.unreachable_after = Duration::from_secs(1)).await;
    rig.create("a").await;
    rig.suspend("a").await.unwrap();
    let (backup, first_folder) = (rig.back_up().await, rig.config.data_dir.clone());
    let (mut last, mut event) = (Route::default(), None);
    for _ in 0..3 {
        if let Some(event) = event {
            assert_eq!(
                rig.watch(Some(&format!("{event}"))).await.unwrap_err().code,
                Code::HistoryChanged
            );
        }
        let route = rig.resume("a").await.unwrap();
        assert!(route.epoch > last.epoch && route.version > last.version);
        (last, event) = (route, Some(rig.entries()));
        rig.stop().await;
        rig.restore(Some(&backup)).await;
        rig.worker.attend();
        rig.scheduler.worker_ready().await;
    }

    let former =
        Scheduler::start(Config { data_dir: first_folder, ..rig.config.clone() }).await.unwrap();
    let refusal = former.leader().await.collector.collect().await.unwrap_err().message;
    assert!(refusal.contains("incarnations/3"), "{refusal}");
    former.shutdown().await;
}

#[tokio::test]
async fn a_stopped_members_folder_gives_a_backup_of_its_dump_and_its_log() {
    let mut rig = Rig::new().await;
    rig.create("dumped").await;
    rig.scheduler.leader().await.replica.dump().await;
    rig.create("logged").await;
    rig.stop().await;
    assert_eq!(backup::salvage(&rig.config).await.unwrap().sandboxes, 2);
    rig.restore(None).await;
    assert_eq!(rig.list().await.len(), 2);
    rig.restart().await;
    assert_eq!(rig.list().await.len(), 2);
}

#[tokio::test]
async fn a_restore_can_move_the_cluster_to_another_key() {
    let mut rig = Rig::new().await;
    call!(rig, set_secret, access::secret("KEY", "value")).await.unwrap();
    let create = CreateRequest { network: access::using("KEY"), ..named("a") };
    let sandbox = view(call!(rig, create_sandbox, create).await).id;
    let (snapshot, root) = (rig.save("a", [(0, 1)]).await, rig.worker.trust.lock()[0].root.clone());
    rig.back_up().await;
    rig.stop().await;

    let former = std::mem::replace(&mut rig.config.cluster_key, ClusterKey::generate());
    rig.config.data_dir = rig.dir.path().join("new");
    backup::restore(&rig.config, None, Some(&former)).await.unwrap();
    (rig.scheduler, rig.server) = Rig::serve(&rig.config, rig.dir.path()).await;
    rig.worker.attend();
    assert_eq!(rig.orders_of(&sandbox).await.access.unwrap().secrets[0].value, "value");
    assert_eq!(rig.worker.trust.lock().last().unwrap().root, root);
    admin!(rig, release_collection, Empty {}).await.unwrap();
    rig.collect().await;
    assert_eq!((rig.export(&snapshot).await[0], rig.backups().await.len()), (1, 0));
    assert_eq!(rig.faults().await, [""; 0]);
}

#[tokio::test]
async fn backups_come_on_schedule_and_a_repeated_request_makes_one() {
    let mut rig = Rig::with(|config| config.backup_every = Some(Duration::from_hours(1))).await;
    until("first backup", async || rig.backups().await.pop()).await;
    rig.restart().await;
    let first = admin!(rig, take_backup, Empty {}, "key").await.unwrap();
    assert_eq!(admin!(rig, take_backup, Empty {}, "key").await.unwrap(), first);
    assert_eq!(rig.backups().await.len(), 2);

    rig.config.backup_every = Some(Duration::from_millis(20));
    rig.restart().await;
    until("more backups", async || (rig.backups().await.len() > 4).then_some(())).await;
}

#[tokio::test]
async fn a_damaged_snapshot_does_not_stop_the_others_being_backed_up() {
    let rig = Rig::new().await;
    rig.create("sound").await;
    rig.create("damaged").await;
    rig.collect().await;
    let sound = rig.save("sound", [(0, 1)]).await;
    let before = rig.objects().await;
    let damaged = rig.save("damaged", [(0, 2)]).await;
    for object in rig.objects().await.iter().filter(|it| !before.contains(it)) {
        fs::remove_file(object).unwrap();
    }
    rig.back_up().await;
    for (sandbox, snapshot) in [("sound", sound), ("damaged", damaged)] {
        call!(rig, delete_sandbox, of(sandbox)).await.unwrap();
        rig.forget(&snapshot).await;
    }
    assert_eq!(rig.collect().await.deleted_objects, 0);
}

#[tokio::test]
async fn a_restore_that_cannot_work_says_why_and_changes_nothing() {
    let rig = Rig::new().await;
    let empty = Config { data_dir: rig.dir.path().join("empty"), ..rig.config.clone() };
    let refused = async |config: &Config, id, why: &str| {
        let message = backup::restore(config, id, None).await.unwrap_err().message;
        assert!(message.contains(why), "{message}");
    };
    refused(&empty, None, "holds no backup").await;
    let id = rig.back_up().await;
    refused(&empty, Some("../cluster"), "there is no backup").await;
    refused(&rig.config, None, "is not empty").await;
    let other_key = Config { cluster_key: ClusterKey::generate(), ..empty.clone() };
    refused(&other_key, None, "another cluster key").await;
    let founders = [("a".into(), "a:1".into())].into();
    refused(&Config { founders, ..empty.clone() }, None, "first by name, a").await;

    let head = rig.dir.path().join("store/backups").join(&id);
    let mut bytes = fs::read(&head).unwrap();
    for format in [FORMAT + 1, OLDEST_FORMAT - 1] {
        bytes[..4].copy_from_slice(&format.to_be_bytes());
        fs::write(&head, &bytes).unwrap();
        refused(&empty, None, &format!("in format {format}")).await;
    }
    assert!(!rig.dir.path().join("store/incarnations").exists());
    assert_eq!(fs::read_dir(&empty.data_dir).unwrap().count(), 0);
}

/// If this fails, mend the code. A sample is never written again.
#[tokio::test]
async fn the_backup_of_every_release_restores() {
    for format in OLDEST_FORMAT..=FORMAT {
        let dir = tempfile::tempdir().unwrap();
        restart::copy_folder(&restart::sample(format).join("store"), &dir.path().join("store"));
        let config = config(dir.path());
        assert_eq!(backup::restore(&config, None, None).await.unwrap().missing_chunks, 0);
        let leader = Scheduler::start(config).await.unwrap();
        let report = leader.leader().await.collector.verify().await.unwrap();
        assert_eq!((report.snapshots, report.faults), (4, vec![]));
        leader.shutdown().await;
    }
}
