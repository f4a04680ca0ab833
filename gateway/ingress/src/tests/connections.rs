//! The limits on connections and streams, and shutdown.

use coppice_proto::{Code, api::RunCommand, cluster::State};
use tokio::{join, net::TcpStream};

use super::rig::*;
use crate::limits::Limits;

#[tokio::test]
async fn a_connection_that_never_finishes_its_head_is_closed() {
    let rig = Rig::within(Limits { head_time: SHORT, ..Limits::DEFAULT }).await;
    for start in ["", "GET /healthz HTTP/1.1\r\nHost:"] {
        assert_eq!(until_closed(rig.raw(start).await).await, "");
    }
}

#[tokio::test]
async fn a_body_that_stalls_is_refused() {
    let rig = Rig::within(Limits { body_stall: SHORT, ..Limits::DEFAULT }).await;
    let head = format!("POST /v1/sandboxes HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n");
    let socket = rig.raw(&format!("{head}Content-Length: 9\r\n\r\n{{")).await;
    assert_says(&until_closed(socket).await, "HTTP/1.1 408", "request_timeout");
}

#[tokio::test]
async fn a_connection_past_the_limit_is_told_so_until_another_closes() {
    let rig = Rig::unready(Limits { connections: 1, ..Limits::DEFAULT }).await;
    let first = rig.raw("").await;
    assert_says(&refusal(rig.request("GET /healthz")).await, "503 unavailable", "1 connections");
    drop(first);
    eventually(async || rig.request("GET /healthz").send().await.unwrap().status() == 200).await;
}

#[tokio::test]
async fn a_client_that_hangs_up_frees_its_stream_and_its_call() {
    let rig = Rig::within(Limits { open_streams: 1, ..Limits::DEFAULT }).await;
    let sleep = RunCommand::shell("sleep 9");
    let (events, agent) = join!(rig.client.stream(ID, &sleep), rig.runs());
    let error = rig.client.read_file(ID, "a").await.unwrap_err();
    assert_eq!((error.status(), error.code()), (Some(429), Some(Code::LimitExceeded)));

    drop(events);
    agent.0.closed().await;
    let (events, _agent) = join!(rig.client.stream(ID, &sleep), rig.runs());
    assert_eq!(events.unwrap().command().pid, 42);
}

#[tokio::test]
async fn shutdown_lets_a_request_finish_and_does_not_wait_for_a_stream() {
    let rig = Rig::new().await;
    let sleep = RunCommand::shell("sleep 9");
    let (_events, _agent) = join!(rig.client.stream(ID, &sleep), rig.runs());
    let (paused, _) = join!(rig.client.pause(ID), async {
        let pause = rig.scheduler.expect::<()>("Pause").await;
        rig.shutdown.cancel();
        eventually(async || TcpStream::connect(rig.address).await.is_err()).await;
        pause.reply(rig.route(State::Paused, 2))
    });
    assert_eq!(paused.unwrap().id, ID);
    rig.served.await.unwrap().unwrap();
}

#[tokio::test]
async fn an_answer_that_leaves_a_body_unread_says_that_the_connection_ends() {
    let rig = Rig::within(Limits::DEFAULT).await;
    let socket =
        rig.raw("PUT /v1/sandboxes/a/files?path=a HTTP/1.1\r\nContent-Length: 9\r\n\r\n").await;
    assert_says(&until_closed(socket).await, "HTTP/1.1 401", "connection: close");

    let read_whole = rig.request("POST /v1/sandboxes").body("{").send().await.unwrap();
    assert_eq!(read_whole.status(), 400);
    assert_eq!(read_whole.headers().get("connection"), None);
}
