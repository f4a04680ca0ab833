//! How a request finds its sandbox.

use coppice_proto::{
    Call, Code,
    agent::{CommandList, RunRequest},
    api::RunCommand,
    cluster::{Empty, Reason, Route, RouteUpdate, SandboxRequest, State},
};
use tokio::{join, select};

use super::rig::*;
use crate::limits::Limits;

const LIST: &str = "GET /v1/sandboxes/web/commands";

async fn lists(rig: &Rig) -> Call {
    rig.worker.expect::<()>("ListCommands").await.reply(CommandList::default()).0
}

/// The call that a request to the sandbox becomes.
async fn call_to(rig: &Rig, sandbox: &str) -> Call {
    let (listed, call) = join!(rig.client.commands(sandbox), lists(rig));
    listed.unwrap();
    call
}

async fn answers_with(rig: &Rig, route: Route) {
    let (got, _) = join!(rig.client.sandbox(ID), async {
        rig.scheduler.expect::<()>("GetSandbox").await.reply(route)
    });
    got.unwrap();
}

#[tokio::test]
async fn until_the_copy_has_caught_up_a_good_key_is_not_called_wrong() {
    let rig = Rig::unready(Limits::DEFAULT).await;
    assert_eq!(rig.anonymous("GET /healthz").send().await.unwrap().status(), 200);
    for request in [rig.anonymous("GET /readyz"), rig.request(LIST)] {
        assert_says(&refusal(request).await, "503 unavailable", "scheduler");
    }
}

#[tokio::test]
async fn a_running_sandbox_is_reached_by_id_or_name_with_no_call_to_the_scheduler() {
    let rig = Rig::new().await;
    for sandbox in [ID, "web"] {
        let call = call_to(&rig, sandbox).await;
        assert_eq!((&*call.tenant, &*call.sandbox, call.epoch), ("acme", ID, EPOCH));
    }
    rig.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn the_data_path_serves_while_the_scheduler_is_away() {
    let rig = Rig::new().await;
    rig.scheduler.crash();
    assert_says(&refusal(rig.request("GET /v1/sandboxes")).await, "503 unavailable", "scheduler");
    rig.client.ready().await.unwrap();
    let (listed, _) = join!(rig.client.commands("web"), async {
        rig.worker.expect::<()>("ListCommands").await.refuse(Code::StaleEpoch, "restarting");
        lists(&rig).await
    });
    listed.unwrap();
}

#[tokio::test]
async fn the_old_copy_serves_until_a_new_watch_has_caught_up() {
    let mut rig = Rig::new().await;
    let moved = rig.route(State::Running, 5);
    rig.watch.0.send(Err(Code::Unavailable.because("stopping").into())).await.unwrap();
    rig.watch = rig.scheduler.expect::<Empty>("WatchRoutes").await.accept().0;
    rig.watch.send(RouteUpdate { caught_up: false, ..whole_state(vec![moved]) }).await;
    assert_eq!(call_to(&rig, "web").await.epoch, EPOCH);

    rig.watch.send(RouteUpdate { caught_up: true, ..RouteUpdate::default() }).await;
    eventually(async || call_to(&rig, "web").await.epoch == EPOCH + 4).await;
}

#[tokio::test]
async fn an_answer_moves_the_route_unless_it_is_older() {
    let rig = Rig::new().await;
    answers_with(&rig, rig.route(State::Running, 3)).await;
    answers_with(&rig, rig.route(State::Paused, 2)).await;
    assert_eq!(call_to(&rig, ID).await.epoch, EPOCH + 2);
}

#[tokio::test]
async fn another_tenant_never_reaches_the_worker() {
    let rig = Rig::new().await;
    let stranger = rig.client_with(STRANGER_KEY);
    let (listed, ()) = join!(stranger.commands(ID), async {
        let wake = rig.scheduler.expect::<SandboxRequest>("Wake").await;
        assert_eq!(wake.call.tenant, "x");
        wake.refuse(Code::NotFound, "no such sandbox");
    });
    assert_eq!(listed.unwrap_err().status(), Some(404));
    rig.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_call_that_had_no_effect_is_made_again_after_a_wake() {
    for code in [Code::StaleEpoch, Code::SandboxPaused, Code::SandboxSuspended] {
        let rig = Rig::new().await;
        let (client, request) = (rig.client.idempotent("k"), RunCommand::shell("true"));
        let (command, _) = join!(client.start("web", &request), async {
            rig.worker.expect::<RunRequest>("Run").await.refuse(code, "not here");
            rig.wakes(rig.route(State::Resuming, 2)).await;
            let wake = rig.scheduler.expect::<SandboxRequest>("Wake").await;
            assert_eq!(wake.reply(rig.route(State::Running, 3)).0.idempotency, None);
            let run = rig.worker.expect::<RunRequest>("Run").await;
            assert!(run.call.epoch == EPOCH + 2 && run.call.idempotency.is_some());
            run.reply(started("cm1"))
        });
        assert_eq!(command.unwrap().id, "cm1");
    }
}

#[tokio::test]
async fn a_command_that_may_have_started_is_not_started_again_after_a_rollback() {
    let rig = Rig::new().await;
    let request = RunCommand::shell("true");
    let (command, ()) = join!(rig.client.start(ID, &request), async {
        let (events, _) = rig.worker.expect::<RunRequest>("Run").await.accept::<()>();
        events.fail(Code::SandboxSuspended).await;
        let mut rolled_back = rig.route(State::Running, 2);
        rolled_back.sandbox.as_mut().unwrap().generation = 2;
        rig.wakes(rolled_back).await;
    });
    assert_eq!(command.unwrap_err().code(), Some(Code::HistoryChanged));
    rig.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_sandbox_that_stays_out_of_service_says_why_and_what_to_do() {
    for (state, start, advice) in [
        (State::Paused, "409 sandbox_paused", "resume it"),
        (State::Suspended, "409 sandbox_suspended", "resume it"),
        (State::Failed, "409 sandbox_failed", "disk_only"),
        (State::Deleted, "404 not_found", "deleted"),
        (State::Unreachable, "503 worker_unreachable", "try again"),
    ] {
        let rig = Rig::new().await;
        let mut route = rig.route(state, 2);
        route.sandbox.as_mut().unwrap().reason = Some(Reason::new("why", "the last lines"));
        answers_with(&rig, route.clone()).await;
        let (answer, ()) = join!(refusal(rig.request(LIST)), rig.wakes(route));
        assert_says(&answer, start, advice);
        assert_says(&answer, start, "the last lines");
        rig.worker.assert_not_called().await;
    }
}

#[tokio::test]
async fn a_worker_that_always_refuses_is_given_up_on() {
    let rig = Rig::within(Limits { wake_time: SHORT, ..Limits::DEFAULT }).await;
    let refuse = async {
        loop {
            rig.worker.expect::<()>("ListCommands").await.refuse(Code::StaleEpoch, "never");
            rig.wakes(rig.route(State::Running, 1)).await;
        }
    };
    select! {
        answer = refusal(rig.request(LIST)) => assert_says(&answer, "503 unavailable", "in time"),
        () = refuse => {}
    }
}

#[tokio::test]
async fn a_silent_worker_and_a_dead_one_each_give_an_error() {
    let rig = Rig::within(Limits { answer_time: SHORT, ..Limits::DEFAULT }).await;
    assert_says(&refusal(rig.request(LIST)).await, "502 agent_unresponsive", "in time");
    let rig = Rig::within(Limits { restart_time: SHORT, ..Limits::DEFAULT }).await;
    rig.worker.crash();
    assert_says(&refusal(rig.request(LIST)).await, "503 worker_unreachable", "try again");
}
