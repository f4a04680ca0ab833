//! Workers that move to another release of their VMM.

use super::{fake_worker::class, *};

fn newer() -> Class {
    Class { format: "2".into(), ..class() }
}

impl TestCluster {
    async fn upgrade(&mut self, older_classes: Vec<Class>) {
        self.worker.disconnect();
        let upgraded = |info: &mut WorkerInfo| {
            (info.class, info.older_classes) = (Some(newer()), older_classes)
        };
        self.worker = self.add_worker("stand-in", upgraded).await;
    }

    /// Each class's format, snapshots, sandboxes and count of workers.
    async fn classes(&self) -> Vec<(String, u64, u64, usize)> {
        let classes = admin!(self, list_classes, Empty {}).await.unwrap().items.into_iter();
        classes
            .map(|it| (it.class.unwrap().format, it.snapshots, it.sandboxes, it.workers.len()))
            .collect()
    }
}

#[tokio::test]
async fn memory_restores_for_as_long_as_a_worker_keeps_its_release() {
    let mut cluster = TestCluster::new().await;
    cluster.create("old").await;
    cluster.suspend("old").await.unwrap();

    cluster.upgrade(vec![]).await;
    assert_eq!(cluster.classes().await, [(String::new(), 1, 1, 0)]);
    assert_eq!(cluster.resume("old").await.unwrap_err().code, Code::NoCompatibleWorker);

    cluster.upgrade(vec![class()]).await;
    cluster.resume("old").await.unwrap();
    cluster.create("new").await;
    assert_eq!(cluster.classes().await, [(String::new(), 1, 1, 1), ("2".into(), 0, 1, 1)]);
}

#[tokio::test]
async fn a_vm_keeps_its_class_when_its_worker_changes() {
    let mut cluster = TestCluster::new().await;
    cluster.create("restored").await;
    let snapshot =
        Some(create_request::Source::Snapshot(cluster.snapshot("restored").await.unwrap().id));
    let boot = CreateRequest { source: snapshot, disk_only: true, ..named("booted") };
    call!(cluster, create_sandbox, boot).await.unwrap();

    cluster.upgrade(vec![]).await;
    cluster.add_worker("other", |info| info.class = Some(newer())).await;
    assert_eq!(cluster.classes().await, [(String::new(), 1, 2, 0)]);
    let fates = admin!(cluster, drain, worker("stand-in")).await.unwrap().sandboxes;
    assert_eq!(Vec::from_iter(fates.iter().map(Fate::outcome)), [fate::Outcome::Stuck; 2]);
}
