//! A command's output arrives whole and in order, and can be replayed, in bounded memory.

use anyhow::Result;
use coppice_client::{EventKind, api::RunCommand};
use coppice_proto::limits::COMMAND_LOG_BYTES;
use futures::TryStreamExt;
use reqwest::{Method, header::ACCEPT};
use serde_json::Value;

use crate::{
    fixtures::{assert_same, read_until, seq, with_bounded_memory},
    test_env::TestEnv,
};

cases! {
    five_megabytes_arrive_in_order_before_the_exit,
    a_waited_command_keeps_the_head_and_tail_of_long_output,
    a_flood_that_nobody_reads_leaves_a_gap_and_the_tail.alone(),
    text_events_hold_whole_characters_and_other_bytes_arrive_exactly,
    events_are_plain_server_sent_events,
    reconnecting_after_every_event_loses_and_repeats_nothing,
}

async fn five_megabytes_arrive_in_order_before_the_exit(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let events = t.api().stream(&guest, &RunCommand::argv(["seq", "1", "731000"])).await?;
    let finished = events.finish().await?;
    assert_eq!((finished.dropped_bytes, finished.exit.exit_code), (0, Some(0)));
    assert_same("the output", &finished.stdout, &seq(731_000));
    Ok(())
}

async fn a_waited_command_keeps_the_head_and_tail_of_long_output(t: &TestEnv) -> Result<()> {
    let result = t.sandbox().await?.run("seq 1 500000").await?;
    assert!(result.truncated && result.stdout.len() < seq(500_000).len());
    assert!(result.stdout.starts_with("1\n2\n") && result.stdout.ends_with("499999\n500000\n"));
    Ok(())
}

async fn a_flood_that_nobody_reads_leaves_a_gap_and_the_tail(t: &TestEnv) -> Result<()> {
    const FLOOD_BYTES: u64 = 96 << 20;
    let (api, guest) = (t.api(), t.sandbox().await?);
    let flood = RunCommand::shell(format!("yes | head -c {FLOOD_BYTES}; printf end"));
    let id = with_bounded_memory(t, 48, async {
        let unread = api.stream(&guest, &flood).await?;
        let id = unread.command().id.clone();
        drop(api.events(&guest, &id).await?);
        assert_eq!(api.wait(&guest, &id, 3600).await?.exit_code, Some(0));
        Ok(id)
    })
    .await?;
    let agent_kib: u64 = guest.sh("ps -o rss= 1").await?.parse()?;
    assert!(agent_kib < 64 << 10, "the agent holds {agent_kib} KiB");

    let late = guest.finish(&id).await?;
    assert!(late.stdout.len() <= COMMAND_LOG_BYTES && late.stdout.ends_with(b"y\nend"));
    assert_eq!(late.dropped_bytes + late.stdout.len() as u64, FLOOD_BYTES + 3);
    Ok(())
}

async fn text_events_hold_whole_characters_and_other_bytes_arrive_exactly(
    t: &TestEnv,
) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let script = r"printf 'a\xe2\x82'; read -r; printf '\xac'; read -r; printf '\xff\x00\xe2'";
    let id = guest.start(script).await?;
    let mut live = api.events(&guest, &id).await?;
    assert_eq!(read_until(&mut live, "a").await?, "a");
    api.write_stdin(&guest, &id, "\n").await?;
    assert_eq!(read_until(&mut live, "€").await?, "€");
    api.close_stdin(&guest, &id).await?;
    assert_eq!(live.finish().await?.stdout, b"\xff\x00\xe2");
    assert_eq!(guest.finish(&id).await?.stdout, b"a\xe2\x82\xac\xff\x00\xe2");
    Ok(())
}

async fn events_are_plain_server_sent_events(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let request = t.http(Method::POST, &format!("/v1/sandboxes/{}/commands", guest.id()));
    let command = RunCommand::shell(r"printf é; printf '\xff' >&2; exit 4");
    let response = request.header(ACCEPT, "text/event-stream").json(&command).send().await?;
    assert!(response.headers()["content-type"].to_str()?.starts_with("text/event-stream"));

    let text = response.text().await?;
    let data_of = |name: &str| {
        let field = |event: &str, field: &str| {
            event.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
        };
        let event = text.split("\n\n").find(|it| field(it, "event:").as_deref() == Some(name));
        let event = event.unwrap_or_else(|| panic!("no {name} event in {text:?}"));
        assert!(field(event, "id:").is_some(), "{event:?} has no id");
        serde_json::from_str::<Value>(&field(event, "data:").unwrap_or_default())
    };
    assert_eq!(data_of("stdout")?["text"], "é");
    assert_eq!(data_of("stderr")?["base64"], "/w==");
    assert_eq!(data_of("exit")?["exit_code"], 4);
    Ok(())
}

async fn reconnecting_after_every_event_loses_and_repeats_nothing(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let script = "seq 1 40000; echo aside >&2; seq 40001 80000";
    let mut events = api.stream(&guest, &RunCommand::shell(script)).await?;
    let id = events.command().id.clone();
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while let Some(event) = events.try_next().await? {
        match event.kind {
            EventKind::Stdout(bytes) => stdout.extend(bytes),
            EventKind::Stderr(bytes) => stderr.extend(bytes),
            EventKind::Exit(_) => break,
            other => panic!("unexpected {other:?}"),
        }
        events = api.events_after(&guest, &id, &event.id).await?;
    }
    assert_same("the output", &stdout, &seq(80_000));
    assert_eq!(stderr, b"aside\n");
    Ok(())
}
