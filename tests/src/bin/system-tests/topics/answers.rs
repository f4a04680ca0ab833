//! Requests that run into a crash, a rollback or a limit get an error that names the cause.

use anyhow::Result;
use coppice_client::{Code, api::Sandbox};
use futures::TryStreamExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    e2b_sdks::pytest,
    fixtures::{assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    a_request_under_a_rollback_is_not_told_that_its_sandbox_is_missing,
    the_command_line_lists_deleted_sandboxes_and_escapes_any_text,
    e2bs_sdk_is_told_of_a_crash_and_how_to_recover.isolated().qemu_only().full(),
}

async fn a_request_under_a_rollback_is_not_told_that_its_sandbox_is_missing(
    t: &TestEnv,
) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let snapshot = guest.snapshot().await?;
    for code in [Code::HistoryChanged, Code::NotFound] {
        let mut changes = api.watch(&guest, "/root", false).await?;
        let mut socket = TcpStream::connect(&*api.url().socket_addrs(|| None)?).await?;
        let head = format!(
            "PUT /v1/sandboxes/{}/files?path=/srv/new/file HTTP/1.1\r\nAuthorization: Bearer {}\r\n\
             Content-Length: 9\r\n\r\npart",
            guest.id(),
            t.key()
        );
        socket.write_all(head.as_bytes()).await?;
        // The agent makes the directory when it opens the upload.
        guest.until("test -d /srv/new").await?;

        match code {
            Code::NotFound => api.delete_sandbox(&guest).await?,
            _ => drop(api.rollback(&guest, &snapshot.id).await?),
        }
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await?;
        assert_mentions(&answer, code.name());
        assert_refused(changes.try_next().await, code);
    }
    Ok(())
}

async fn the_command_line_lists_deleted_sandboxes_and_escapes_any_text(t: &TestEnv) -> Result<()> {
    const WILD: &str = "a\u{9b}b\u{202e}c\nd";
    let guest = t.create(&t.small().label("text", WILD.repeat(40))).await?;
    guest.write(&format!("/srv/{WILD}"), b"").await?;
    let print = async |args: &[&str]| {
        let output = t.cli(args).output().await?;
        let text = String::from_utf8(output.stdout)?;
        assert!(output.status.success() && !text.contains(['\u{9b}', '\u{202e}']), "{text:?}");
        anyhow::Ok(text)
    };
    assert_mentions(
        &print(&["file", "ls", &guest, "/srv", "--json"]).await?,
        r"a\u009bb\u202ec\nd",
    );
    assert_mentions(&print(&["get", &guest]).await?, r"a\u{9b}b\u{202e}c\nd");

    t.api().delete_sandbox(&guest).await?;
    assert!(!print(&["ls"]).await?.contains(guest.id()));
    assert_mentions(&print(&["ls", "--state", "deleted"]).await?, &guest);
    let deleted: Vec<Sandbox> =
        serde_json::from_str(&print(&["ls", "--state", "deleted", "--json"]).await?)?;
    let labels = deleted.iter().find(|it| it.id == guest.id()).map(|it| &it.labels["text"]);
    assert_eq!(labels, Some(&WILD.repeat(40)));
    Ok(())
}

async fn e2bs_sdk_is_told_of_a_crash_and_how_to_recover(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_crash.py")).await
}
