//! Workers that are short of memory, or whose hosts shut down.

use coppice_proto::cluster::evict_request::Cause;

use super::*;

impl TestCluster {
    async fn evict(&self, sandbox: &Sandbox, cause: Cause) -> Result<(), Error> {
        let epoch = self.worker.assignments.lock()[&sandbox.id].epoch;
        let request = EvictRequest { sandbox: sandbox.id.clone(), epoch, cause: cause.into() };
        self.worker.fleet().evict(request).await?;
        Ok(())
    }

    async fn report_memory(&self, free_memory_mib: u64) {
        let heartbeat =
            Heartbeat { free_memory_mib, reserved_memory_mib: 1000, ..self.worker.heartbeat() };
        self.worker.fleet().renew(heartbeat).await.unwrap();
    }
}

#[tokio::test]
async fn a_host_that_shuts_down_takes_nothing_and_its_sandboxes_move() {
    let cluster = TestCluster::new().await;
    let manual = LifetimeChange { auto_resume: Some(false), ..LifetimeChange::default() };
    let sandbox = cluster.create_with("a", manual).await;
    cluster.worker.fleet().renew(cluster.worker.heartbeat()).await.unwrap();
    cluster.evict(&sandbox, Cause::HostShutdown).await.unwrap();
    assert_eq!(cluster.get("a").await.reason.unwrap().code, "shutdown");
    let refusal = call!(cluster, create_sandbox, named("b")).await.unwrap_err();
    assert!(refusal.code == Code::NoCapacity && refusal.message.contains("shutting down"));

    cluster.add_worker("other", |_| {}).await;
    let moved = cluster.reaches("a", State::Running).await;
    assert_eq!((moved.worker(), moved.generation), ("other", 1));
}

#[tokio::test]
async fn after_a_shutdown_of_everything_each_sandbox_returns_unasked_as_it_was() {
    let mut cluster = TestCluster::new().await;
    let sandboxes = [cluster.create("running").await, cluster.create("paused").await];
    call!(cluster, pause, of("paused")).await.unwrap();
    cluster.worker.fleet().renew(cluster.worker.heartbeat()).await.unwrap();
    for sandbox in &sandboxes {
        cluster.evict(sandbox, Cause::HostShutdown).await.unwrap();
    }
    assert_eq!(call!(cluster, wake, of("running")).await.unwrap_err().code, Code::NoCapacity);
    cluster.restart().await;
    cluster.reaches("running", State::Running).await;
    cluster.reaches("paused", State::Paused).await;
}

#[tokio::test]
async fn a_sandbox_evicted_for_memory_returns_unasked_only_to_ample_capacity() {
    let cluster = TestCluster::new().await;
    let sandboxes = [cluster.create("wanted").await, cluster.create("idle").await];
    cluster.report_memory(999).await;
    assert_eq!(
        call!(cluster, create_sandbox, named("b")).await.unwrap_err().code,
        Code::NoCapacity
    );
    for sandbox in &sandboxes {
        cluster.evict(sandbox, Cause::MemoryPressure).await.unwrap();
    }
    assert_eq!(call!(cluster, wake, of("wanted")).await.unwrap_err().code, Code::NoCapacity);

    let ample = 2000 + u64::from(Size::DEFAULT.memory_mib);
    cluster.report_memory(ample - 1).await;
    assert_eq!(view(call!(cluster, wake, of("wanted")).await).state(), State::Running);
    let leader = cluster.scheduler.leader().await;
    assert_eq!(
        leader.rescheduler.try_reschedule(sandboxes[1].id.parse().unwrap()).await.unwrap_err().code,
        Code::NoCapacity
    );
    assert_eq!(cluster.get("idle").await.reason.unwrap().code, "memory_pressure");
    cluster.report_memory(ample).await;
    cluster.reaches("idle", State::Running).await;
}

#[tokio::test]
async fn a_sandbox_nearly_as_large_as_its_host_returns_once_that_is_empty() {
    let cluster = TestCluster::new().await;
    let sandbox = cluster.create("a").await;
    cluster.report_memory(0).await;
    cluster.evict(&sandbox, Cause::MemoryPressure).await.unwrap();
    let hardware = Some(Hardware { memory_mib: 1000, ..Hardware::default() });
    let (free_memory_mib, reserved_memory_mib) = (800, 250);
    let empty =
        Heartbeat { free_memory_mib, reserved_memory_mib, hardware, ..cluster.worker.heartbeat() };
    cluster.worker.fleet().renew(empty).await.unwrap();
    cluster.reaches("a", State::Running).await;
}

#[tokio::test]
async fn an_eviction_that_cannot_save_fails_and_one_with_no_vm_does_nothing() {
    let cluster = TestCluster::new().await;
    let sandbox = cluster.create("a").await;
    *cluster.worker.fault.lock() = Some(Code::StoreUnavailable.because("it is down"));
    let failure = cluster.evict(&sandbox, Cause::HostShutdown).await.unwrap_err();
    assert_eq!(
        (failure.code, cluster.get("a").await.state()),
        (Code::StoreUnavailable, State::Running)
    );
    cluster.worker.kill(&sandbox, "vmm_died").await;
    cluster.evict(&sandbox, Cause::HostShutdown).await.unwrap();
    assert_eq!(cluster.get("a").await.state(), State::Failed);
}

#[tokio::test]
async fn a_start_that_one_worker_refuses_goes_to_another() {
    let cluster = TestCluster::new().await;
    cluster.create("first").await;
    cluster.worker.hold();
    let create = tokio::spawn(call!(cluster, create_sandbox, named("a")));
    cluster.worker.holding().await;
    cluster.add_worker("other", |_| {}).await;
    *cluster.worker.fault.lock() = Some(Code::NoCapacity.because("it is short of memory"));
    cluster.worker.release();
    assert_eq!(view(create.await.unwrap()).worker(), "other");
}
