//! The limits on connections and streams, and shutdown.

use coppice_proto::{Code, api::RunCommand, cluster::State};
use tokio::{join, net::TcpStream};

use super::harness::*;
use crate::limits::Limits;

#[tokio::test]
async fn a_connection_that_never_finishes_its_head_is_closed() {
    let harness = Harness::with_limits(Limits { header_timeout: SHORT, ..Limits::DEFAULT }).await;
    for start in ["", "GET /healthz HTTP/1.1\r\nHost:"] {
        assert_eq!(until_closed(harness.raw(start).await).await, "");
    }
}

#[tokio::test]
async fn a_body_that_stalls_is_refused() {
    let harness =
        Harness::with_limits(Limits { body_idle_timeout: SHORT, ..Limits::DEFAULT }).await;
    let head = format!("POST /v1/sandboxes HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n");
    let socket = harness.raw(&format!("{head}Content-Length: 9\r\n\r\n{{")).await;
    assert_contains(&until_closed(socket).await, "HTTP/1.1 408", "request_timeout");
}

#[tokio::test]
async fn connections_past_the_limit_get_an_error_until_another_closes() {
    let harness = Harness::not_ready(Limits { connections: 1, ..Limits::DEFAULT }).await;
    let first = harness.raw("").await;
    assert_contains(
        &error_of(harness.request("GET /healthz")).await,
        "503 unavailable",
        "1 connections",
    );
    drop(first);
    eventually(async || harness.request("GET /healthz").send().await.unwrap().status() == 200)
        .await;
}

#[tokio::test]
async fn a_client_that_hangs_up_frees_its_stream_and_its_call() {
    let harness = Harness::with_limits(Limits { open_streams: 1, ..Limits::DEFAULT }).await;
    let sleep = RunCommand::shell("sleep 9");
    let (events, agent) = join!(harness.client.stream(ID, &sleep), harness.expect_run());
    let error = harness.client.read_file(ID, "a").await.unwrap_err();
    assert_eq!((error.status(), error.code()), (Some(429), Some(Code::LimitExceeded)));

    drop(events);
    agent.0.closed().await;
    let (events, _agent) = join!(harness.client.stream(ID, &sleep), harness.expect_run());
    assert_eq!(events.unwrap().command().pid, 42);
}

#[tokio::test]
async fn shutdown_lets_a_request_finish_and_does_not_wait_for_a_stream() {
    let harness = Harness::new().await;
    let sleep = RunCommand::shell("sleep 9");
    let (_events, _agent) = join!(harness.client.stream(ID, &sleep), harness.expect_run());
    let (paused, _) = join!(harness.client.pause(ID), async {
        let pause = harness.scheduler.expect::<()>("Pause").await;
        harness.shutdown.cancel();
        eventually(async || TcpStream::connect(harness.address).await.is_err()).await;
        pause.reply(harness.route(State::Paused, 2))
    });
    assert_eq!(paused.unwrap().id, ID);
    harness.served.await.unwrap().unwrap();
}

#[tokio::test]
async fn an_answer_that_leaves_a_body_unread_says_that_the_connection_ends() {
    let harness = Harness::with_limits(Limits::DEFAULT).await;
    let socket =
        harness.raw("PUT /v1/sandboxes/a/files?path=a HTTP/1.1\r\nContent-Length: 9\r\n\r\n").await;
    assert_contains(&until_closed(socket).await, "HTTP/1.1 401", "connection: close");

    let read_whole = harness.request("POST /v1/sandboxes").body("{").send().await.unwrap();
    assert_eq!(read_whole.status(), 400);
    assert_eq!(read_whole.headers().get("connection"), None);
}
