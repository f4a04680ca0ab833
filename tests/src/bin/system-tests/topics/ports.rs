//! Servers in a sandbox, reached from outside.

use std::process::Stdio;

use anyhow::{Context, Result};
use coppice_client::{
    Code,
    api::{BranchSandbox, CreatePortUrl, RunCommand, SandboxState, UpdateSandbox},
};
use coppice_proto::agent::{self, USER_LINK};
use coppice_tests::Guest;
use futures::{SinkExt, TryStreamExt};
use reqwest::{Method, RequestBuilder};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tokio_tungstenite::tungstenite::Message;

use crate::{
    browser::Browser,
    fixtures::{assert_mentions, assert_refused, assert_same, random_bytes, read_until},
    test_env::TestEnv,
};

cases! {
    http_events_and_websockets_reach_a_server_however_it_is_bound,
    no_port_request_reaches_the_agent,
    the_command_line_turns_the_host_rewrite_on_and_off,
    a_public_port_wakes_its_sandbox_and_lets_it_sleep_again,
    forward_carries_tcp_and_each_direction_ends_apart.brief(),
    a_page_and_its_websocket_load_in_a_browser.full().qemu_only(),
}

/// Sends back all that it gets, but only once that has ended.
const LATE_ECHO: &str = "
import socket
server = socket.create_server(('127.0.0.1', 7000))
print('listening', flush=True)
while True:
    with server.accept()[0] as client:
        client.sendall(b''.join(iter(lambda: client.recv(1 << 16), b'')))
";

async fn python(t: &TestEnv, guest: &Guest, program: &str, arguments: &[&str]) -> Result<()> {
    let argv = [&["python3", "-c", program], arguments].concat();
    let server = t.api().start(guest, &RunCommand::argv(argv).keep_awake(false)).await?;
    read_until(&mut t.api().events(guest, &server.id).await?, "listening").await.map(drop)
}

async fn serve(t: &TestEnv, guest: &Guest, address: &str, port: u16) -> Result<()> {
    python(t, guest, include_str!("ports.py"), &[address, &port.to_string()]).await
}

async fn token(t: &TestEnv, guest: &str, port: u16) -> Result<String> {
    Ok(t.api().port_url(guest, port, &CreatePortUrl::default()).await?.token)
}

fn visit(t: &TestEnv, guest: &str, port: u16, method: Method, path: &str) -> RequestBuilder {
    t.anonymous(method, path).header("host", format!("{port}-{guest}.localhost"))
}

async fn text(request: RequestBuilder) -> Result<(u16, String)> {
    let response = request.send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

async fn http_events_and_websockets_reach_a_server_however_it_is_bound(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    for (port, address) in (8000..).zip(["127.0.0.1", "::1", &USER_LINK.guest_ip.to_string()]) {
        serve(t, &guest, address, port).await?;
        let token = token(t, &guest, port).await?;
        let by_headers = t.http(Method::GET, "/head").header("coppice-sandbox-id", guest.id());
        let by_headers =
            by_headers.header("coppice-port", port).header("coppice-port-token", &token);
        let (status, head) = text(by_headers).await?;
        assert!(status == 200 && head.starts_with("GET /head HTTP/1.1"), "{address}: {head}");
        assert!(!head.contains(&t.key()) && !head.contains(&token), "{head}");
    }

    let token = token(t, &guest, 8000).await?;
    let invited =
        |method, path| visit(t, &guest, 8000, method, path).header("coppice-port-token", &token);
    let mut events = invited(Method::GET, "/events").send().await?;
    assert_eq!(events.chunk().await?.context("no event came")?, "data: first\n\n");
    let body = random_bytes(3 << 20);
    assert_same(
        "the echo",
        &invited(Method::POST, "/").body(body.clone()).send().await?.bytes().await?,
        &body,
    );
    assert_eq!(events.text().await?, "data: second\n\n");

    let gateway = TcpStream::connect(&*t.api().url().socket_addrs(|| None)?).await?;
    let url = format!("ws://8000-{}.localhost/socket?coppice_token={token}", guest.id());
    let (mut socket, _) = tokio_tungstenite::client_async(url, gateway).await?;
    socket.send(Message::text("hello")).await?;
    assert_eq!(socket.try_next().await?, Some(Message::text("HELLO")));
    Ok(())
}

async fn no_port_request_reaches_the_agent(t: &TestEnv) -> Result<()> {
    let guest = t.create(&t.small().public_ports([agent::PORT])).await?;
    let request = || visit(t, &guest, agent::PORT, Method::GET, "/head");
    let (status, error) = text(request()).await?;
    assert!(status == 502 && error.contains("port_closed"), "{error}");
    assert_refused(t.api().tunnel(&guest, agent::PORT).await, Code::PortClosed);

    serve(t, &guest, "0.0.0.0", agent::PORT).await?;
    assert_mentions(&text(request()).await?.1, "GET /head");
    Ok(())
}

async fn the_command_line_turns_the_host_rewrite_on_and_off(t: &TestEnv) -> Result<()> {
    let guest = t.create(&t.small().public_ports([8000])).await?;
    serve(t, &guest, "127.0.0.1", 8000).await?;
    let own = format!("8000-{}.localhost", guest.id());
    for (flag, host) in [("--rewrite-host", "localhost:8000"), ("--rewrite-host=false", &*own)] {
        assert!(t.cli(&["update", &guest, flag]).status().await?.success());
        let (_, head) = text(visit(t, &guest, 8000, Method::GET, "/head")).await?;
        assert_mentions(&head, &format!("\nHost: {host}\n"));
    }
    Ok(())
}

async fn a_public_port_wakes_its_sandbox_and_lets_it_sleep_again(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    serve(t, &guest, "127.0.0.1", 8000).await?;
    let request = |sandbox: &str| visit(t, sandbox, 8000, Method::GET, "/head");
    assert_eq!(text(request(&guest)).await?.0, 401);

    let change = UpdateSandbox::default().public_ports([8000]).idle_suspend_s(2);
    api.update_sandbox(&guest, &change).await?;
    for _ in 0..2 {
        guest.wait_for_state(SandboxState::Suspended).await?;
        assert_eq!(text(request(&guest)).await?.0, 200);
    }

    let copy = &api.branch(&guest, &BranchSandbox::default()).await?.items[0].id;
    for (owner, status) in [(guest.id(), 401), (copy, 200)] {
        let token = token(t, owner, 8000).await?;
        assert_eq!(text(request(copy).header("coppice-port-token", token)).await?.0, status);
    }
    Ok(())
}

async fn forward_carries_tcp_and_each_direction_ends_apart(t: &TestEnv) -> Result<()> {
    let (guest, sent) = (t.sandbox().await?, random_bytes(3 << 20));
    python(t, &guest, LATE_ECHO, &[]).await?;

    let mut forward = t.cli(&["forward", &guest, "0:7000"]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(forward.stdout.take().context("it has no output")?).lines();
    let mut socket = TcpStream::connect(lines.next_line().await?.context("no address")?).await?;
    socket.write_all(&sent).await?;
    socket.shutdown().await?;
    let mut received = Vec::new();
    socket.read_to_end(&mut received).await?;
    assert_same("the echo", &received, &sent);

    let mut proxy = t.cli(&["forward", &guest, "7000", "--stdio"]);
    let mut proxy = proxy.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    proxy.stdin.take().context("it has no input")?.write_all(&sent).await?;
    let output = proxy.wait_with_output().await?;
    assert!(output.status.success());
    assert_same("the output", &output.stdout, &sent);

    let closed = t.cli(&["forward", &guest, "7001", "--stdio"]).output().await?;
    assert!(!closed.status.success());
    assert_mentions(&String::from_utf8(closed.stderr)?, "port 7001");
    Ok(())
}

async fn a_page_and_its_websocket_load_in_a_browser(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    serve(t, &guest, "127.0.0.1", 8000).await?;
    let url = String::from_utf8(t.cli(&["url", &guest, "8000"]).output().await?.stdout)?;

    let _browser = Browser::open(url.trim(), "EXCLUDE *.localhost")?;
    guest.until("test -s /tmp/seen").await?;
    // The page's script finds the token neither in its address nor among its cookies.
    assert_eq!(guest.read("/tmp/seen").await?, b"HELLO at  with []");
    Ok(())
}
