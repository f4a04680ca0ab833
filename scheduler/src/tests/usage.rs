//! Usage through the services: in the bucket, after a restart and a restore, and at its limits.

use coppice_proto::cluster::metering_client::MeteringClient;

use super::*;

impl TestCluster {
    async fn usage(&self, tenant: Option<&str>, by: &str) -> Result<UsagePage, Error> {
        let from_unix_ms = Some(crate::raft::now_ms() - crate::ledger::DAY_MS);
        let (tenant, by) = (tenant.map(Into::into), by.into());
        let query = UsageRequest { tenant, by, from_unix_ms, ..UsageRequest::default() };
        send!(MeteringClient::new(self.channel()), get_usage, query).await
    }

    async fn usage_by_sandbox(&self) -> Vec<UsageItem> {
        self.usage(Some(TENANT), "sandbox").await.unwrap().items
    }

    async fn flush_usage(&self) {
        self.scheduler.leader().await.usage_journal.flush().await.unwrap();
    }

    /// Deletes a sandbox once it has reserved some time.
    async fn use_up(&self, id: &str) {
        let is_billed = |it: &UsageItem| it.group() == id && it.vcpu_s > 0.0;
        until("usage", async || self.usage_by_sandbox().await.into_iter().find(is_billed)).await;
        call!(self, delete_sandbox, of(id)).await.unwrap();
    }
}

#[tokio::test]
async fn usage_is_the_same_in_the_bucket_and_after_a_restart_and_a_restore() {
    let mut cluster = TestCluster::quick_to_restore().await;
    let (early, spanning) = (cluster.create("early").await, cluster.create("spanning").await);
    cluster.use_up(&early.id).await;
    cluster.back_up().await;
    let late = cluster.create("late").await;
    cluster.use_up(&spanning.id).await;
    cluster.use_up(&late.id).await;
    let billed = cluster.usage_by_sandbox().await;
    assert_eq!(billed.len(), 3);

    cluster.flush_usage().await;
    assert_eq!(cluster.usage_by_sandbox().await, billed);
    cluster.restart().await;
    assert_eq!(cluster.usage_by_sandbox().await, billed);
    cluster.stop().await;
    cluster.restore(None).await;
    cluster.worker.connect();
    let assignment = async || cluster.worker.assignments.lock().get(&spanning.id).cloned();
    let unconfirmed = until("an assignment", assignment).await;
    cluster.worker.report(&unconfirmed, sandbox_report::Payload::Confirmed(false)).await.unwrap();
    assert_eq!(cluster.get("spanning").await.state(), State::Suspended);
    assert_eq!(cluster.usage_by_sandbox().await, billed);
    cluster.flush_usage().await;
    assert_eq!(cluster.usage_by_sandbox().await, billed);
}

#[tokio::test]
async fn a_tenant_has_what_it_uploaded_and_stores_and_nothing_of_the_templates() {
    let cluster = TestCluster::new().await;
    cluster.scheduler.add_api_key("other", &ApiKey::new("other"), false).await.unwrap();
    cluster.create("a").await;
    let templates = cluster.collect().await.live_bytes;
    cluster.worker.dirty.lock().push((0, 1));
    let uploaded = cluster.snapshot("a").await.unwrap().uploaded_bytes;
    let stored = cluster.collect().await.live_bytes - templates;
    assert!(templates > 0 && uploaded > 0 && stored > 0);

    let all = cluster.usage(None, "template").await.unwrap();
    let [item] = &all.items[..] else { panic!("{all:?}") };
    assert_eq!((&*item.tenant, item.group(), item.uploaded_bytes), (TENANT, "base", uploaded));
    let found = Vec::from_iter(all.stored.iter().map(|it| (&*it.tenant, it.bytes)));
    assert_eq!(found, [(TENANT, stored), ("other", 0)]);
    let other = cluster.usage(Some("other"), "day").await.unwrap();
    assert_eq!((other.items.len(), other.stored.len()), (0, 1));
    assert_eq!(cluster.usage(Some("nobody"), "day").await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn a_full_backlog_refuses_new_spans_and_nothing_that_keeps_a_sandbox_safe() {
    let cluster = TestCluster::with(|config| config.usage_backlog_bytes = 1).await;
    cluster.create("kept").await;
    cluster.use_up(&cluster.create("gone").await.id).await;
    let refused = call!(cluster, create_sandbox, named("more")).await.unwrap_err();
    assert_eq!(refused.code, Code::StoreUnavailable);

    let lifetime = Some(LifetimeChange { ttl_s: seconds(600), ..LifetimeChange::default() });
    let extend = UpdateRequest { sandbox: "kept".into(), lifetime, ..UpdateRequest::default() };
    call!(cluster, update_sandbox, extend).await.unwrap();
    cluster.suspend("kept").await.unwrap();
    cluster.flush_usage().await;
    cluster.create("more").await;
}
