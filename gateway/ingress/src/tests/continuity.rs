//! Requests and streams outlast a leader's death, a sandbox's move and a worker's restart.

use coppice_proto::{
    Code, SandboxId,
    agent::{CommandList, FollowRequest, GetCommandRequest, RunRequest},
    api::{BranchSandbox, CreateSandbox, RunCommand},
    cluster::{BranchReply, CreateRequest, Route, State},
};
use tokio::join;

use super::{peer::Peer, rig::*};

/// A second worker, and the sandbox running there.
fn elsewhere(rig: &Rig) -> (Peer, Route) {
    let worker = Peer::listen(rig.folder.path().join("w2"));
    let mut route = Route { endpoint: worker.endpoint.clone(), ..rig.route(State::Running, 4) };
    route.sandbox.as_mut().unwrap().worker = Some("w2".into());
    (worker, route)
}

#[tokio::test]
async fn a_create_that_is_cut_is_made_again_under_the_same_id_and_no_key() {
    let rig = Rig::new().await;
    let asked = CreateSandbox::default();
    let (created, ()) = join!(rig.client.create_sandbox(&asked), async {
        let first = rig.scheduler.expect::<CreateRequest>("CreateSandbox").await.cut();
        let second = rig.scheduler.expect::<CreateRequest>("CreateSandbox").await;
        let (call, second) = second.reply(rig.route(State::Running, 1));
        assert!(SandboxId::could_be(&first.id) && first == second && call.idempotency.is_none());
    });
    assert_eq!(created.unwrap().id, ID);
}

#[tokio::test]
async fn a_branch_that_is_cut_is_made_again_under_one_key() {
    let rig = Rig::new().await;
    let asked = BranchSandbox::default();
    let (branched, ()) = join!(rig.client.branch(ID, &asked), async {
        let first = rig.scheduler.expect::<()>("Branch").await;
        let key = first.call.idempotency.clone();
        first.cut();
        let (call, ()) = rig.scheduler.expect("Branch").await.reply(BranchReply::default());
        assert!(key.is_some() && key == call.idempotency);
    });
    branched.unwrap();
}

#[tokio::test]
async fn a_delete_by_name_is_not_made_again_as_the_name_may_have_passed_on() {
    let rig = Rig::new().await;
    let (answer, ()) = join!(refusal(rig.request("DELETE /v1/sandboxes/web")), async {
        rig.scheduler.expect::<()>("DeleteSandbox").await.cut();
    });
    assert_says(&answer, "503 unavailable", "scheduler");
    rig.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_call_that_was_cut_is_never_said_to_have_had_no_effect() {
    let rig = Rig::new().await;
    let (answer, ()) = join!(refusal(rig.request("POST /v1/sandboxes")), async {
        rig.scheduler.expect::<()>("CreateSandbox").await.cut();
        rig.scheduler.expect::<()>("CreateSandbox").await.refuse(Code::NoLeader, "no quorum");
    });
    assert_says(&answer, "503 unavailable", "no quorum");
}

#[tokio::test]
async fn a_sandbox_made_through_another_gateway_is_served_before_the_watch_tells_of_it() {
    let rig = Rig::new().await;
    let mut route = rig.route(State::Running, 1);
    route.sandbox.as_mut().unwrap().id = "sb2".into();
    let (listed, (call, ())) = join!(rig.client.commands("sb2"), async {
        rig.wakes(route).await;
        rig.worker.expect("ListCommands").await.reply(CommandList::default())
    });
    assert!(listed.is_ok() && call.sandbox == "sb2");
}

#[tokio::test]
async fn a_stream_follows_its_sandbox_to_another_worker_and_so_does_all_that_comes_after() {
    let rig = Rig::new().await;
    let (second, moved) = elsewhere(&rig);
    let request = rig.request("GET /v1/sandboxes/web/commands/cm1/events");
    let (text, ()) = join!(async { request.send().await.unwrap().text().await.unwrap() }, async {
        let (agent, _) = rig.worker.expect::<()>("Follow").await.accept();
        agent.send(started("cm1")).await;
        agent.send(stdout(3, "one")).await;
        rig.tell(routed(rig.route(State::Suspending, 2))).await;
        agent.fail(Code::SandboxSuspended).await;
        rig.tell(routed(moved)).await;
        let follow = second.expect::<FollowRequest>("Follow").await;
        let (call, request) =
            follow.reply_all(vec![started("cm1"), stdout(6, "two"), exited(7, 0)]);
        assert_eq!((call.epoch, request.position), (EPOCH + 3, 3));
    });
    let kinds = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("event: ")));
    assert_eq!(kinds, ["start", "stdout", "stdout", "exit"]);

    let (listed, _) = join!(rig.client.commands(ID), async {
        second.expect::<()>("ListCommands").await.reply(CommandList::default())
    });
    listed.unwrap();
    rig.worker.assert_not_called().await;
    assert_eq!(*rig.dialled.lock(), ["AnyScheduler", r#"Worker("w1")"#, r#"Worker("w2")"#]);
}

#[tokio::test]
async fn a_wait_that_a_move_interrupts_goes_on_at_the_new_worker() {
    let rig = Rig::new().await;
    let (second, moved) = elsewhere(&rig);
    let (waited, _) = join!(rig.client.wait(ID, "cm1", 60), async {
        let first = rig.worker.expect::<GetCommandRequest>("GetCommand").await;
        rig.tell(routed(rig.route(State::Suspending, 2))).await;
        first.refuse(Code::Conflict, "it was suspended before it answered");
        rig.wakes(moved).await;
        second.expect::<GetCommandRequest>("GetCommand").await.reply(command("cm1"))
    });
    assert_eq!(waited.unwrap().id, "cm1");
}

#[tokio::test]
async fn a_waited_command_and_a_new_request_both_outlast_a_workers_restart_with_no_leader() {
    let rig = Rig::new().await;
    rig.scheduler.crash();
    let make = RunCommand::shell("make");
    let (result, worker) = join!(rig.client.run(ID, &make), async {
        let run = rig.worker.expect::<RunRequest>("Run").await;
        let id = run.request.id.clone();
        let (agent, _) = run.accept();
        agent.send(started(&id)).await;
        let worker = rig.worker.restart().await;
        let follow = worker.expect::<FollowRequest>("Follow").await;
        follow.reply_all(vec![started(&id), stdout(2, "ok"), exited(3, 0)]);
        worker
    });
    assert_eq!(result.unwrap().stdout, "ok");

    let (listed, _worker) = join!(rig.client.commands(ID), async {
        let worker = worker.restart().await;
        worker.expect::<()>("ListCommands").await.reply(CommandList::default());
        worker
    });
    listed.unwrap();
}

#[tokio::test]
async fn a_start_that_is_cut_is_looked_for_and_made_again_only_if_it_never_happened() {
    for happened in [true, false] {
        let rig = Rig::new().await;
        let request = RunCommand::shell("true");
        let (command, id) = join!(rig.client.start(ID, &request), async {
            let id = rig.worker.expect::<RunRequest>("Run").await.cut().id;
            let follow = rig.worker.expect::<FollowRequest>("Follow").await;
            if happened {
                follow.reply(started(&id));
            } else {
                follow.refuse(Code::NotFound, "no such command");
                rig.runs().await;
            }
            id
        });
        assert_eq!(command.unwrap().id, id);
        rig.worker.assert_not_called().await;
    }
}

#[tokio::test]
async fn input_that_is_cut_is_not_sent_twice() {
    let rig = Rig::new().await;
    let (written, ()) = join!(rig.client.write_stdin(ID, "cm1", "a"), async {
        rig.worker.expect::<()>("WriteStdin").await.cut();
    });
    assert_eq!(written.unwrap_err().code(), Some(Code::WorkerUnreachable));
    rig.worker.assert_not_called().await;
}
