//! The log of events: in the outbox, in the bucket, and across leaders and restores.

use std::fs;

use coppice_proto::{api::EventType as Type, cluster::event_log_client::EventLogClient};

use super::*;
use crate::{
    backup,
    keys::Keys,
    raft::now_ms,
    segments::SegmentStore,
    stored::{JournalKind, Position},
};

fn everything() -> ListEventsRequest {
    ListEventsRequest { limit: 100, ..ListEventsRequest::default() }
}

fn kinds(events: &[EventRecord]) -> Vec<Type> {
    events.iter().map(EventRecord::kind).collect()
}

impl TestCluster {
    async fn event_page(&self, request: ListEventsRequest) -> Result<EventPage, Error> {
        send!(EventLogClient::new(self.channel()), list_events, request).await
    }

    /// Follows the cursors to the end.
    async fn logged_events(&self, mut request: ListEventsRequest) -> Vec<EventRecord> {
        let mut events = Vec::new();
        loop {
            let page = self.event_page(request.clone()).await.unwrap();
            events.extend(page.items);
            request.cursor = page.next_cursor;
            if request.cursor.is_none() {
                return events;
            }
        }
    }

    async fn flush_events(&self) {
        self.scheduler.leader().await.events.journal.flush().await.unwrap();
    }

    async fn take_for_audit(&self, written: Option<String>) -> EventPage {
        let request = TakeAuditEventsRequest { written };
        send!(EventLogClient::new(self.channel()), take_audit_events, request).await.unwrap()
    }

    fn event_objects(&self) -> usize {
        fs::read_dir(self.dir.path().join("store/events")).map_or(0, Iterator::count)
    }
}

#[tokio::test]
async fn every_page_size_and_order_lists_each_event_once_wherever_it_is_kept() {
    let mut cluster = TestCluster::new().await;
    let mut stream = cluster.watch(None).await.unwrap();
    let first = cluster.create("a").await.id;
    let streamed = [next_change(&mut stream).await.0, next_change(&mut stream).await.0];
    cluster.flush_events().await;
    let labels = BTreeMap::from([("job".to_owned(), "7".to_owned())]);
    call!(cluster, create_sandbox, CreateRequest { labels: labels.clone(), ..named("b") })
        .await
        .unwrap();
    call!(cluster, delete_sandbox, of(&first)).await.unwrap();
    cluster.flush_events().await;
    call!(cluster, pause, of("b")).await.unwrap();
    cluster.restart().await;

    let all = cluster.logged_events(everything()).await;
    let (starting, running) = (Type::Starting, Type::Running);
    assert_eq!(kinds(&all), [starting, running, starting, running, Type::Deleted, Type::Paused]);
    assert_eq!([&all[0].id, &all[1].id], streamed.each_ref());
    for limit in 1..=7 {
        assert_eq!(cluster.logged_events(ListEventsRequest { limit, ..everything() }).await, all);
        let request = ListEventsRequest { limit, newest_first: true, ..everything() };
        assert!(cluster.logged_events(request).await.iter().eq(all.iter().rev()));
    }

    let finds = async |request, expected: &[usize]| {
        let found = cluster.logged_events(request).await;
        assert!(found.iter().eq(expected.iter().map(|at| &all[*at])), "{found:?}");
    };
    finds(ListEventsRequest { labels, ..everything() }, &[2, 3, 5]).await;
    finds(ListEventsRequest { sandbox: Some("b".into()), ..everything() }, &[2, 3, 5]).await;
    let request = ListEventsRequest { sandbox: Some(first), newest_first: true, ..everything() };
    finds(request, &[4, 1, 0]).await;
    finds(ListEventsRequest { types: vec![running.to_string()], ..everything() }, &[1, 3]).await;
    finds(ListEventsRequest { to_unix_ms: Some(all[0].at_unix_ms), ..everything() }, &[]).await;
    let unknown = ListEventsRequest { sandbox: Some("nobody".into()), ..everything() };
    assert_eq!(cluster.event_page(unknown).await.unwrap_err().code, Code::NotFound);

    let stranger = Call { tenant: "other".into(), ..Call::default() };
    let events = &cluster.scheduler.leader_now().events;
    let request = ListEventsRequest { tenant: Some(TENANT.into()), ..everything() };
    assert_eq!(events.list(&stranger, request).await.unwrap(), EventPage::default());
}

#[tokio::test]
async fn the_segments_of_a_deposed_leader_add_nothing() {
    let mut cluster = TestCluster::new().await;
    for name in ["a", "b", "c"] {
        cluster.create(name).await;
    }
    let all = cluster.logged_events(everything()).await;
    let (records, key) = cluster.scheduler.leader_now().replica.read_local(|ledger| {
        let key = Keys::new(cluster.config.cluster_key.clone()).bucket_key(ledger).unwrap();
        (Vec::from_iter(ledger.outbox(JournalKind::Events).iter().cloned()), key)
    });
    let store = SegmentStore::new(&cluster.config.store, &key, JournalKind::Events);
    for cut in [0..1, 0..3, 1..4, 3..5] {
        store.write(records[cut].to_vec()).await.unwrap();
    }
    for _ in 0..2 {
        cluster.flush_events().await;
        cluster.restart().await;
        assert_eq!(cluster.logged_events(everything()).await, all);
        let request = ListEventsRequest { limit: 1, newest_first: true, ..everything() };
        assert!(cluster.logged_events(request).await.iter().eq(all.iter().rev()));
    }
    assert_eq!(cluster.event_objects(), 5);
}

#[tokio::test]
async fn a_restore_under_a_new_cluster_key_neither_loses_nor_repeats_what_the_bucket_has() {
    let mut cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.suspend("a").await.unwrap();
    cluster.back_up().await;
    cluster.create("b").await;
    let before = cluster.logged_events(everything()).await;
    cluster.flush_events().await;
    cluster.stop().await;

    let former = std::mem::replace(&mut cluster.config.cluster_key, ClusterKey::generate());
    cluster.config.data_dir = cluster.dir.path().join("restored");
    backup::restore(&cluster.config, None, Some(&former)).await.unwrap();
    (cluster.scheduler, cluster.server) =
        TestCluster::serve(&cluster.config, cluster.dir.path()).await;
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    for _ in 0..2 {
        let after = cluster.logged_events(everything()).await;
        assert_eq!(after[..before.len()], before);
        assert_eq!(kinds(&after[before.len()..]), [Type::Deleted]);
        cluster.flush_events().await;
    }
    let objects = cluster.event_objects();
    cluster.scheduler.leader_now().events.journal.expire(u64::MAX).await.unwrap();
    assert_eq!(cluster.event_objects(), objects, "a restore holds collection");
}

#[tokio::test]
async fn a_reader_goes_from_the_bucket_to_the_outbox_and_then_waits() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.flush_events().await;
    cluster.create("b").await;
    let leader = cluster.scheduler.leader_now();
    let mut reader = leader.events.follow(TENANT, Position::default());
    let mut events = reader.next().await.unwrap().events;
    events.extend(reader.next().await.unwrap().events);
    let (batch, _) = tokio::join!(reader.next(), call!(cluster, pause, of("a")));
    events.extend(batch.unwrap().events);

    let all = cluster.logged_events(everything()).await;
    assert!(all.len() == 5 && events.iter().map(|(_, event)| event).eq(&all));
    assert!(events.iter().all(|(position, event)| position.to_string() == event.id));
}

#[tokio::test]
async fn events_wait_out_an_absent_bucket_and_expire_from_it() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let (store, away) = (cluster.dir.path().join("store"), cluster.dir.path().join("away"));
    let journal = cluster.scheduler.leader_now().events.journal.clone();
    fs::rename(&store, &away).unwrap();
    fs::write(&store, "a file in the directory's place").unwrap();
    _ = tokio::time::timeout(Duration::from_millis(100), journal.flush()).await;
    assert!(journal.backlog_bytes() > 0);
    assert_eq!(cluster.logged_events(everything()).await.len(), 2);

    fs::remove_file(&store).unwrap();
    fs::rename(&away, &store).unwrap();
    journal.flush().await.unwrap();
    journal.expire(journal.kept_since_ms()).await.unwrap();
    assert_eq!((journal.backlog_bytes(), cluster.event_objects()), (0, 1));
    journal.expire(now_ms() + 1).await.unwrap();
    assert_eq!((cluster.logged_events(everything()).await, cluster.event_objects()), (vec![], 0));
}

#[tokio::test]
async fn a_silent_worker_is_listed_and_its_failover_is_audited_until_a_gateway_has_written_it() {
    let mut cluster = TestCluster::with_short_leases().await;
    let moved = cluster.create_with("moved", liveness::failover()).await.id;
    cluster.create("stays").await;
    cluster.worker.stop_heartbeats();
    cluster.worker.fleet().renew(cluster.worker.heartbeat()).await.unwrap();

    let taken = cluster.take_for_audit(None).await;
    assert_eq!(kinds(&taken.items), [Type::Suspended, Type::WorkerFailedOver]);
    assert_eq!(taken.items[0].sandbox_id(), Some(&*moved));
    assert!(taken.items[0].reason.as_ref().unwrap().is(ReasonCode::Failover));
    let of_stays = || ListEventsRequest { sandbox: Some("stays".into()), ..everything() };
    let logs = async |cluster: &TestCluster, kind| {
        let is_last = |events: Vec<_>| (kinds(&events).last() == Some(&kind)).then_some(());
        until("an event", async || is_last(cluster.logged_events(of_stays()).await)).await;
    };
    logs(&cluster, Type::Unreachable).await;

    cluster.restart().await;
    cluster.worker.start_heartbeats();
    logs(&cluster, Type::Reachable).await;
    let mut all = send!(EventLogClient::new(cluster.channel()), list_cluster_events, everything())
        .await
        .unwrap()
        .items;
    all.retain(|event| event.tenant.is_empty() && event.kind() != Type::WorkerFailedOver);
    assert_eq!(kinds(&all)[..2], [Type::WorkerUnreachable, Type::WorkerReachable]);
    assert!(cluster.logged_events(everything()).await.iter().all(|it| it.tenant == TENANT));

    assert_eq!(cluster.take_for_audit(None).await.items[..2], taken.items);
    let leader = cluster.scheduler.leader_now();
    let oldest =
        || leader.replica.read_local(|it| it.audit_outbox.iter().next().map(|it| it.position));
    let unwritten = oldest();
    tokio::select! {
        _ = cluster.take_for_audit(taken.next_cursor) => assert_ne!(oldest(), unwritten),
        () = until("a trim", async || (oldest() != unwritten).then_some(())) => {}
    }
}
