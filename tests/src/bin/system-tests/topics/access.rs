//! Tokens and signed URLs end with the key that obtained them, or when their sandbox's are revoked.

use anyhow::Result;
use coppice_client::{
    Client,
    api::{CreateKey, CreatePortUrl, RunCommand},
};
use coppice_tests::within;
use reqwest::Method;

use crate::{e2b_sdks::pytest, fixtures::read_until, test_env::TestEnv};

cases! {
    a_ports_token_and_its_open_stream_end_with_their_key_or_all_together,
    e2bs_tokens_and_signed_urls_end_with_their_key_or_all_together.isolated().qemu_only().full(),
}

/// Begins an answer to every request, and never ends it.
const ENDLESS: &str = r"
import socket
server, clients = socket.create_server(('127.0.0.1', 8000)), []
print('listening', flush=True)
while True:
    clients.append(server.accept()[0])
    clients[-1].recv(1 << 16)
    clients[-1].sendall(b'HTTP/1.0 200 OK\r\n\r\nbegun')
";

async fn a_ports_token_and_its_open_stream_end_with_their_key_or_all_together(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    let server = t.api().start(&guest, &RunCommand::argv(["python3", "-Sc", ENDLESS])).await?;
    read_until(&mut t.api().events(&guest, &server.id).await?, "listening").await?;
    let visit = |token: &str| {
        let request = t.anonymous(Method::GET, "/").header("coppice-port-token", token);
        request.header("host", format!("8000-{}.localhost", guest.id())).send()
    };
    let key = t.api().create_key(&CreateKey::default()).await?;
    let (other, url) =
        (Client::new(t.api().url().as_str(), &*key.secret)?, CreatePortUrl::default());
    let borrowed = other.port_url(&guest, 8000, &url).await?.token;
    let own = t.api().port_url(&guest, 8000, &url).await?.token;

    let stream = visit(&borrowed).await?.error_for_status()?;
    t.api().revoke_key(&key.key.id).await?;
    assert!(within(30, "the stream's end", stream.bytes()).await?.is_err());
    assert_eq!(visit(&borrowed).await?.status(), 401);

    let stream = visit(&own).await?.error_for_status()?;
    assert!(t.cli(&["revoke-tokens", &guest]).status().await?.success());
    assert!(within(30, "the stream's end", stream.bytes()).await?.is_err());
    assert_eq!(visit(&own).await?.status(), 401);
    assert_eq!(visit(&t.api().port_url(&guest, 8000, &url).await?.token).await?.status(), 200);
    Ok(())
}

async fn e2bs_tokens_and_signed_urls_end_with_their_key_or_all_together(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_access.py")).await
}
