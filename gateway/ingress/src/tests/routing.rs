//! How a request finds its sandbox.

use coppice_proto::{
    Call, Code,
    agent::{CommandList, RunRequest},
    api::RunCommand,
    cluster::{Empty, Reason, Route, RouteUpdate, SandboxRequest, State},
};
use tokio::{join, select};

use super::harness::*;
use crate::limits::Limits;

const LIST: &str = "GET /v1/sandboxes/web/commands";

async fn lists(harness: &Harness) -> Call {
    harness.worker.expect::<()>("ListCommands").await.reply(CommandList::default()).0
}

/// The call that a request to the sandbox becomes.
async fn call_to(harness: &Harness, sandbox: &str) -> Call {
    let (listed, call) = join!(harness.client.commands(sandbox), lists(harness));
    listed.unwrap();
    call
}

async fn answers_with(harness: &Harness, route: Route) {
    let (got, _) = join!(harness.client.sandbox(ID), async {
        harness.scheduler.expect::<()>("GetSandbox").await.reply(route)
    });
    got.unwrap();
}

#[tokio::test]
async fn a_valid_key_is_not_rejected_before_the_watch_has_caught_up() {
    let harness = Harness::not_ready(Limits::DEFAULT).await;
    assert_eq!(harness.anonymous("GET /healthz").send().await.unwrap().status(), 200);
    for request in [harness.anonymous("GET /readyz"), harness.request(LIST)] {
        assert_contains(&error_of(request).await, "503 unavailable", "scheduler");
    }
}

#[tokio::test]
async fn a_running_sandbox_is_reached_by_id_or_name_with_no_call_to_the_scheduler() {
    let harness = Harness::new().await;
    for sandbox in [ID, "web"] {
        let call = call_to(&harness, sandbox).await;
        assert_eq!((&*call.tenant, &*call.sandbox, call.epoch), ("acme", ID, EPOCH));
    }
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn the_data_path_serves_while_the_scheduler_is_away() {
    let harness = Harness::new().await;
    harness.scheduler.crash();
    assert_contains(
        &error_of(harness.request("GET /v1/sandboxes")).await,
        "503 unavailable",
        "scheduler",
    );
    harness.client.ready().await.unwrap();
    let (listed, _) = join!(harness.client.commands("web"), async {
        harness.worker.expect::<()>("ListCommands").await.refuse(Code::StaleEpoch, "restarting");
        lists(&harness).await
    });
    listed.unwrap();
}

#[tokio::test]
async fn the_old_copy_serves_until_a_new_watch_has_caught_up() {
    let mut harness = Harness::new().await;
    let moved = harness.route(State::Running, 5);
    harness.watch.0.send(Err(Code::Unavailable.because("stopping").into())).await.unwrap();
    harness.watch = harness.scheduler.expect::<Empty>("WatchRoutes").await.accept().0;
    harness.watch.send(RouteUpdate { caught_up: false, ..full_state(vec![moved]) }).await;
    assert_eq!(call_to(&harness, "web").await.epoch, EPOCH);

    harness.watch.send(RouteUpdate { caught_up: true, ..RouteUpdate::default() }).await;
    eventually(async || call_to(&harness, "web").await.epoch == EPOCH + 4).await;
}

#[tokio::test]
async fn an_answer_moves_the_route_unless_it_is_older() {
    let harness = Harness::new().await;
    answers_with(&harness, harness.route(State::Running, 3)).await;
    answers_with(&harness, harness.route(State::Paused, 2)).await;
    assert_eq!(call_to(&harness, ID).await.epoch, EPOCH + 2);
}

#[tokio::test]
async fn another_tenant_never_reaches_the_worker() {
    let harness = Harness::new().await;
    let stranger = harness.client_with(OTHER_TENANT_KEY);
    let (listed, ()) = join!(stranger.commands(ID), async {
        let wake = harness.scheduler.expect::<SandboxRequest>("Wake").await;
        assert_eq!(wake.call.tenant, "x");
        wake.refuse(Code::NotFound, "no such sandbox");
    });
    assert_eq!(listed.unwrap_err().status(), Some(404));
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_call_that_had_no_effect_is_retried_after_a_wake() {
    for code in [Code::StaleEpoch, Code::SandboxPaused, Code::SandboxSuspended] {
        let harness = Harness::new().await;
        let (client, request) = (harness.client.idempotent("k"), RunCommand::shell("true"));
        let (command, _) = join!(client.start("web", &request), async {
            harness.worker.expect::<RunRequest>("Run").await.refuse(code, "not here");
            harness.expect_wake(harness.route(State::Resuming, 2)).await;
            let wake = harness.scheduler.expect::<SandboxRequest>("Wake").await;
            assert_eq!(wake.reply(harness.route(State::Running, 3)).0.idempotency, None);
            let run = harness.worker.expect::<RunRequest>("Run").await;
            assert!(run.call.epoch == EPOCH + 2 && run.call.idempotency.is_some());
            run.reply(started("cm1"))
        });
        assert_eq!(command.unwrap().id, "cm1");
    }
}

fn in_generation_2(harness: &Harness) -> Route {
    let mut route = harness.route(State::Running, 2);
    route.sandbox.as_mut().unwrap().generation = 2;
    route
}

#[tokio::test]
async fn a_command_that_may_have_started_is_not_started_again_after_a_rollback() {
    for is_keyed in [false, true] {
        let (harness, request) = (Harness::new().await, RunCommand::shell("true"));
        let client = if is_keyed { harness.client.idempotent("k") } else { harness.client.clone() };
        let (command, ()) = join!(client.start(ID, &request), async {
            let (events, _) = harness.worker.expect::<RunRequest>("Run").await.accept::<()>();
            events.fail(Code::SandboxSuspended).await;
            harness.expect_wake(in_generation_2(&harness)).await;
        });
        assert_eq!(command.unwrap_err().code(), Some(Code::HistoryChanged));
        harness.worker.assert_not_called().await;
    }
}

#[tokio::test]
async fn keyed_input_that_may_have_arrived_is_not_sent_again_after_a_rollback() {
    let harness = Harness::new().await;
    let input = harness.request("POST /v1/sandboxes/web/commands/cm1/stdin");
    let (error, ()) = join!(error_of(input.header("idempotency-key", "k").body("y")), async {
        let call = harness.worker.expect::<()>("WriteStdin").await;
        harness.apply_update(route_update(in_generation_2(&harness))).await;
        call.refuse(Code::Conflict, "moved");
    });
    assert_contains(&error, "409 history_changed", "went back");
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_request_that_names_a_generation_reaches_no_other() {
    let harness = Harness::new().await;
    let naming = |generation: &str| harness.request(LIST).header("coppice-generation", generation);
    assert_contains(&error_of(naming("x")).await, "400 invalid_request", "Coppice-Generation");

    // The gateway has not heard of generation 2 yet, so it asks.
    let (listed, _) = join!(naming("2").send(), async {
        harness.expect_wake(in_generation_2(&harness)).await;
        lists(&harness).await
    });
    assert_eq!(listed.unwrap().status(), 200);
    assert_contains(&error_of(naming("1")).await, "409 history_changed", "went back");
    harness.worker.assert_not_called().await;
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
        let harness = Harness::new().await;
        let mut route = harness.route(state, 2);
        route.sandbox.as_mut().unwrap().reason = Some(Reason::new("why", "the last lines"));
        answers_with(&harness, route.clone()).await;
        let remove = harness.request("DELETE /v1/sandboxes/web/files?path=/a");
        let (answer, ()) = join!(error_of(remove), harness.expect_wake(route));
        assert_contains(&answer, start, advice);
        assert_contains(&answer, start, "the last lines");
        harness.worker.assert_not_called().await;
    }
}

#[tokio::test]
async fn a_worker_that_always_refuses_is_given_up_on() {
    let harness = Harness::with_limits(Limits { wake_timeout: SHORT, ..Limits::DEFAULT }).await;
    let refuse = async {
        loop {
            harness.worker.expect::<()>("ListCommands").await.refuse(Code::StaleEpoch, "never");
            harness.expect_wake(harness.route(State::Running, 1)).await;
        }
    };
    select! {
        answer = error_of(harness.request(LIST)) => assert_contains(&answer, "503 unavailable", "in time"),
        () = refuse => {}
    }
}

#[tokio::test]
async fn a_silent_worker_and_a_dead_one_each_give_an_error() {
    let harness = Harness::with_limits(Limits { response_timeout: SHORT, ..Limits::DEFAULT }).await;
    assert_contains(&error_of(harness.request(LIST)).await, "502 agent_unresponsive", "in time");
    let harness =
        Harness::with_limits(Limits { worker_restart_timeout: SHORT, ..Limits::DEFAULT }).await;
    harness.worker.crash();
    assert_contains(&error_of(harness.request(LIST)).await, "503 worker_unreachable", "try again");
}
