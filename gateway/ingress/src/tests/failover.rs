//! Requests and streams outlast a leader's death, a sandbox's move and a worker's restart.

use coppice_proto::{
    Code, SandboxId,
    agent::{CommandList, FollowRequest, GetCommandRequest, RunRequest},
    api::{BranchSandbox, CreateSandbox, RunCommand},
    cluster::{BranchReply, CreateRequest, Route, State},
};
use tokio::join;

use super::{harness::*, mock_server::MockServer};

/// A second worker, and the sandbox running there.
fn elsewhere(harness: &Harness) -> (MockServer, Route) {
    let worker = MockServer::listen(harness.dir.path().join("w2"));
    let mut route = Route { endpoint: worker.endpoint.clone(), ..harness.route(State::Running, 4) };
    route.sandbox.as_mut().unwrap().worker = Some("w2".into());
    (worker, route)
}

#[tokio::test]
async fn an_interrupted_create_is_retried_with_the_same_id_and_no_key() {
    let harness = Harness::new().await;
    let asked = CreateSandbox::default();
    let (created, ()) = join!(harness.client.create_sandbox(&asked), async {
        let first = harness.scheduler.expect::<CreateRequest>("CreateSandbox").await.cut();
        let second = harness.scheduler.expect::<CreateRequest>("CreateSandbox").await;
        let (call, second) = second.reply(harness.route(State::Running, 1));
        assert!(SandboxId::could_be(&first.id) && first == second && call.idempotency.is_none());
    });
    assert_eq!(created.unwrap().id, ID);
}

#[tokio::test]
async fn an_interrupted_branch_is_retried_with_one_idempotency_key() {
    let harness = Harness::new().await;
    let asked = BranchSandbox::default();
    let (branched, ()) = join!(harness.client.branch(ID, &asked), async {
        let first = harness.scheduler.expect::<()>("Branch").await;
        let key = first.call.idempotency.clone();
        first.cut();
        let (call, ()) = harness.scheduler.expect("Branch").await.reply(BranchReply::default());
        assert!(key.is_some() && key == call.idempotency);
    });
    branched.unwrap();
}

#[tokio::test]
async fn a_delete_by_name_is_not_retried_as_the_name_may_have_been_reused() {
    let harness = Harness::new().await;
    let (answer, ()) = join!(error_of(harness.request("DELETE /v1/sandboxes/web")), async {
        harness.scheduler.expect::<()>("DeleteSandbox").await.cut();
    });
    assert_contains(&answer, "503 unavailable", "scheduler");
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn an_interrupted_call_is_never_reported_as_having_had_no_effect() {
    let harness = Harness::new().await;
    let (answer, ()) = join!(error_of(harness.request("POST /v1/sandboxes")), async {
        harness.scheduler.expect::<()>("CreateSandbox").await.cut();
        harness.scheduler.expect::<()>("CreateSandbox").await.refuse(Code::NoLeader, "no quorum");
    });
    assert_contains(&answer, "503 unavailable", "no quorum");
}

#[tokio::test]
async fn a_sandbox_made_through_another_gateway_is_served_before_the_watch_reports_it() {
    let harness = Harness::new().await;
    let mut route = harness.route(State::Running, 1);
    route.sandbox.as_mut().unwrap().id = "sb2".into();
    let (listed, (call, ())) = join!(harness.client.commands("sb2"), async {
        harness.expect_wake(route).await;
        harness.worker.expect("ListCommands").await.reply(CommandList::default())
    });
    assert!(listed.is_ok() && call.sandbox == "sb2");
}

#[tokio::test]
async fn a_stream_follows_its_sandbox_to_another_worker_and_so_does_all_that_comes_after() {
    let harness = Harness::new().await;
    let (second, moved) = elsewhere(&harness);
    let request = harness.request("GET /v1/sandboxes/web/commands/cm1/events");
    let (text, ()) = join!(async { request.send().await.unwrap().text().await.unwrap() }, async {
        let (agent, _) = harness.worker.expect::<()>("Follow").await.accept();
        agent.send(started("cm1")).await;
        agent.send(stdout(3, "one")).await;
        harness.apply_update(route_update(harness.route(State::Suspending, 2))).await;
        agent.fail(Code::SandboxSuspended).await;
        harness.apply_update(route_update(moved)).await;
        let follow = second.expect::<FollowRequest>("Follow").await;
        let (call, request) =
            follow.reply_all(vec![started("cm1"), stdout(6, "two"), exited(7, 0)]);
        assert_eq!((call.epoch, request.position), (EPOCH + 3, 3));
    });
    let kinds = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("event: ")));
    assert_eq!(kinds, ["start", "stdout", "stdout", "exit"]);

    let (listed, _) = join!(harness.client.commands(ID), async {
        second.expect::<()>("ListCommands").await.reply(CommandList::default())
    });
    listed.unwrap();
    harness.worker.assert_not_called().await;
    assert_eq!(*harness.dialled.lock(), ["AnyScheduler", r#"Worker("w1")"#, r#"Worker("w2")"#]);
}

#[tokio::test]
async fn a_wait_that_a_move_interrupts_goes_on_at_the_new_worker() {
    let harness = Harness::new().await;
    let (second, moved) = elsewhere(&harness);
    let (waited, _) = join!(harness.client.wait(ID, "cm1", 60), async {
        let first = harness.worker.expect::<GetCommandRequest>("GetCommand").await;
        harness.apply_update(route_update(harness.route(State::Suspending, 2))).await;
        first.refuse(Code::Conflict, "it was suspended before it answered");
        harness.expect_wake(moved).await;
        second.expect::<GetCommandRequest>("GetCommand").await.reply(command("cm1"))
    });
    assert_eq!(waited.unwrap().id, "cm1");
}

#[tokio::test]
async fn a_waited_command_and_a_new_request_both_outlast_a_workers_restart_with_no_leader() {
    let harness = Harness::new().await;
    harness.scheduler.crash();
    let make = RunCommand::shell("make");
    let (result, worker) = join!(harness.client.run(ID, &make), async {
        let run = harness.worker.expect::<RunRequest>("Run").await;
        let id = run.request.id.clone();
        let (agent, _) = run.accept();
        agent.send(started(&id)).await;
        let worker = harness.worker.restart().await;
        let follow = worker.expect::<FollowRequest>("Follow").await;
        follow.reply_all(vec![started(&id), stdout(2, "ok"), exited(3, 0)]);
        worker
    });
    assert_eq!(result.unwrap().stdout, "ok");

    let (listed, _worker) = join!(harness.client.commands(ID), async {
        let worker = worker.restart().await;
        worker.expect::<()>("ListCommands").await.reply(CommandList::default());
        worker
    });
    listed.unwrap();
}

#[tokio::test]
async fn an_interrupted_start_is_retried_only_if_the_command_never_started() {
    for happened in [true, false] {
        let harness = Harness::new().await;
        let request = RunCommand::shell("true");
        let (command, id) = join!(harness.client.start(ID, &request), async {
            let id = harness.worker.expect::<RunRequest>("Run").await.cut().id;
            let follow = harness.worker.expect::<FollowRequest>("Follow").await;
            if happened {
                follow.reply(started(&id));
            } else {
                follow.refuse(Code::NotFound, "no such command");
                harness.expect_run().await;
            }
            id
        });
        assert_eq!(command.unwrap().id, id);
        harness.worker.assert_not_called().await;
    }
}

#[tokio::test]
async fn interrupted_input_is_not_sent_twice() {
    let harness = Harness::new().await;
    let (written, ()) = join!(harness.client.write_stdin(ID, "cm1", "a"), async {
        harness.worker.expect::<()>("WriteStdin").await.cut();
    });
    assert_eq!(written.unwrap_err().code(), Some(Code::WorkerUnreachable));
    harness.worker.assert_not_called().await;
}
