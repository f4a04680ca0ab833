//! Workers that are short of memory, or whose hosts shut down.

use coppice_proto::cluster::evict_request::Cause;

use super::*;

impl Rig {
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
    let rig = Rig::new().await;
    let manual = LifetimeChange { auto_resume: Some(false), ..LifetimeChange::default() };
    let sandbox = rig.create_with("a", manual).await;
    rig.worker.fleet().renew(rig.worker.heartbeat()).await.unwrap();
    rig.evict(&sandbox, Cause::HostShutdown).await.unwrap();
    assert_eq!(rig.get("a").await.reason.unwrap().code, "shutdown");
    let refusal = call!(rig, create_sandbox, named("b")).await.unwrap_err();
    assert!(refusal.code == Code::NoCapacity && refusal.message.contains("shutting down"));

    rig.add_worker("other", |_| {}).await;
    let moved = rig.reaches("a", State::Running).await;
    assert_eq!((moved.worker(), moved.generation), ("other", 1));
}

#[tokio::test]
async fn after_a_shutdown_of_everything_each_sandbox_returns_unasked_as_it_was() {
    let mut rig = Rig::new().await;
    let sandboxes = [rig.create("running").await, rig.create("paused").await];
    call!(rig, pause, of("paused")).await.unwrap();
    rig.worker.fleet().renew(rig.worker.heartbeat()).await.unwrap();
    for sandbox in &sandboxes {
        rig.evict(sandbox, Cause::HostShutdown).await.unwrap();
    }
    assert_eq!(call!(rig, wake, of("running")).await.unwrap_err().code, Code::NoCapacity);
    rig.restart().await;
    rig.reaches("running", State::Running).await;
    rig.reaches("paused", State::Paused).await;
}

#[tokio::test]
async fn a_sandbox_evicted_for_memory_returns_unasked_only_to_ample_room() {
    let rig = Rig::new().await;
    let sandboxes = [rig.create("wanted").await, rig.create("idle").await];
    rig.report_memory(999).await;
    assert_eq!(call!(rig, create_sandbox, named("b")).await.unwrap_err().code, Code::NoCapacity);
    for sandbox in &sandboxes {
        rig.evict(sandbox, Cause::MemoryPressure).await.unwrap();
    }
    assert_eq!(call!(rig, wake, of("wanted")).await.unwrap_err().code, Code::NoCapacity);

    let ample = 2000 + u64::from(Size::DEFAULT.memory_mib);
    rig.report_memory(ample - 1).await;
    assert_eq!(view(call!(rig, wake, of("wanted")).await).state(), State::Running);
    let leader = rig.scheduler.leader().await;
    assert_eq!(
        leader.rescheduler.rehouse(sandboxes[1].id.parse().unwrap()).await.unwrap_err().code,
        Code::NoCapacity
    );
    assert_eq!(rig.get("idle").await.reason.unwrap().code, "memory_pressure");
    rig.report_memory(ample).await;
    rig.reaches("idle", State::Running).await;
}

#[tokio::test]
async fn a_sandbox_nearly_as_large_as_its_host_returns_once_that_is_empty() {
    let rig = Rig::new().await;
    let sandbox = rig.create("a").await;
    rig.report_memory(0).await;
    rig.evict(&sandbox, Cause::MemoryPressure).await.unwrap();
    let hardware = Some(Hardware { memory_mib: 1000, ..Hardware::default() });
    let (free_memory_mib, reserved_memory_mib) = (800, 250);
    let empty =
        Heartbeat { free_memory_mib, reserved_memory_mib, hardware, ..rig.worker.heartbeat() };
    rig.worker.fleet().renew(empty).await.unwrap();
    rig.reaches("a", State::Running).await;
}

#[tokio::test]
async fn an_eviction_that_cannot_save_fails_and_one_with_no_vm_does_nothing() {
    let rig = Rig::new().await;
    let sandbox = rig.create("a").await;
    *rig.worker.fault.lock() = Some(Code::StoreUnavailable.because("it is down"));
    let failure = rig.evict(&sandbox, Cause::HostShutdown).await.unwrap_err();
    assert_eq!(
        (failure.code, rig.get("a").await.state()),
        (Code::StoreUnavailable, State::Running)
    );
    rig.worker.kill(&sandbox, "vmm_died").await;
    rig.evict(&sandbox, Cause::HostShutdown).await.unwrap();
    assert_eq!(rig.get("a").await.state(), State::Failed);
}

#[tokio::test]
async fn a_start_that_one_worker_refuses_goes_to_another() {
    let rig = Rig::new().await;
    rig.create("first").await;
    rig.worker.hold();
    let create = tokio::spawn(call!(rig, create_sandbox, named("a")));
    rig.worker.holding().await;
    rig.add_worker("other", |_| {}).await;
    *rig.worker.fault.lock() = Some(Code::NoCapacity.because("it is short of memory"));
    rig.worker.release();
    assert_eq!(view(create.await.unwrap()).worker(), "other");
}
