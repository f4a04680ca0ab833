//! Commands in all their forms, and how they end.

use anyhow::Result;
use coppice_client::{
    Code,
    api::{CommandState, ExitReason, RunCommand, TerminalSize},
};
use futures::future::try_join_all;

use crate::{
    fixtures::{assert_mentions, assert_refused, assert_same, random_bytes, read_until},
    test_env::TestEnv,
};

cases! {
    a_command_reports_its_output_and_status.brief(),
    commands_run_at_once,
    a_command_outlives_the_wait_for_it_and_takes_input,
    a_signal_reaches_the_command,
    a_terminal_has_a_size_and_control_keys,
    a_command_ends_with_its_shell_and_a_background_child_lives_on,
    killing_a_shell_ends_all_its_children,
    a_timeout_ends_a_shell_and_all_its_children,
    a_command_sent_twice_with_one_key_runs_once,
}

/// Children in the shell's group, in a session of their own, and orphaned.
const FAMILY: &str = "sleep 301 & setsid sleep 302 & (sleep 303 &); wait";

async fn a_command_reports_its_output_and_status(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let result = guest.run("echo out; echo err >&2; exit 3").await?;
    assert_eq!((&*result.stdout, &*result.stderr, result.truncated), ("out\n", "err\n", false));
    assert_eq!((result.exit_code, result.reason), (Some(3), Some(ExitReason::Exited)));
    assert_eq!(api.commands(&guest).await?, [result.command]);

    let literal = api.run(&guest, &RunCommand::argv(["echo", "$HOME; *"])).await?;
    assert_eq!(literal.stdout, "$HOME; *\n");
    let placed = RunCommand::shell("echo $PWD $USER $X; cat").cwd("/tmp").user("user");
    let placed = api.run(&guest, &placed.env("X", "é").stdin("given")).await?;
    assert_eq!(placed.stdout, "/tmp user é\ngiven");
    Ok(())
}

async fn commands_run_at_once(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    // None can end before all have started.
    let meet = "touch /tmp/$n; until [ -e /tmp/0 -a -e /tmp/1 -a -e /tmp/2 ]; do sleep 0.2; done";
    let scripts = [0, 1, 2].map(|n| format!("n={n}; {meet}; echo $n"));
    assert_eq!(try_join_all(scripts.iter().map(|it| guest.sh(it))).await?, ["0", "1", "2"]);
    Ok(())
}

async fn a_command_outlives_the_wait_for_it_and_takes_input(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let cat = api.run(&guest, &RunCommand::argv(["cat"]).stdin_open(true).wait_s(1)).await?;
    assert_eq!(cat.state, CommandState::Running);

    let input = random_bytes(300_000);
    api.write_stdin(&guest, &cat.id, input.clone()).await?;
    api.close_stdin(&guest, &cat.id).await?;
    assert_same("the echo", &guest.finish(&cat.id).await?.stdout, &input);
    assert_eq!(api.wait(&guest, &cat.id, 1).await?.exit_code, Some(0));
    assert_refused(api.write_stdin(&guest, &cat.id, "late").await, Code::Conflict);
    Ok(())
}

async fn a_signal_reaches_the_command(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let script = "trap 'echo caught' USR1; echo ready; while :; do read -rt 0.2; done";
    let mut events = api.stream(&guest, &RunCommand::shell(script).stdin_open(true)).await?;
    let id = events.command().id.clone();
    read_until(&mut events, "ready").await?;
    api.signal(&guest, &id, "USR1").await?;
    read_until(&mut events, "caught").await?;
    api.signal(&guest, &id, 15).await?;
    let exit = events.finish().await?.exit;
    assert_eq!((exit.reason, exit.signal), (ExitReason::Signaled, Some(15)));
    Ok(())
}

async fn a_terminal_has_a_size_and_control_keys(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let script = "stty size; read -r; stty size; echo err >&2; exec cat";
    let request = RunCommand::shell(script).pty(TerminalSize { cols: 80, rows: 24 });
    let mut events = api.stream(&guest, &request).await?;
    let id = events.command().id.clone();
    read_until(&mut events, "24 80\r\n").await?;
    api.resize(&guest, &id, TerminalSize { cols: 100, rows: 40 }).await?;
    api.write_stdin(&guest, &id, "\r").await?;
    assert_mentions(&read_until(&mut events, "err").await?, "40 100");
    guest.until("pgrep -x cat").await?;
    api.write_stdin(&guest, &id, "\x03").await?;
    assert_eq!(events.finish().await?.exit.signal, Some(2));
    Ok(())
}

async fn a_command_ends_with_its_shell_and_a_background_child_lives_on(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let child = guest.sh("sleep 30000 & echo $!").await?;
    guest.until(&format!("grep -qx sleep /proc/{child}/comm")).await
}

async fn killing_a_shell_ends_all_its_children(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let shell = guest.start(FAMILY).await?;
    guest.until("[ $(pgrep -cx sleep) = 3 ]").await?;
    t.api().signal(&guest, &shell, "KILL").await?;
    assert_eq!(guest.finish(&shell).await?.exit.signal, Some(9));
    guest.until("! pgrep -x sleep").await
}

async fn a_timeout_ends_a_shell_and_all_its_children(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let request = RunCommand::shell(format!("trap '' TERM; {FAMILY}")).timeout_s(2);
    assert_eq!(t.api().run(&guest, &request).await?.reason, Some(ExitReason::Timeout));
    guest.until("! pgrep -x sleep").await
}

async fn a_command_sent_twice_with_one_key_runs_once(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api().idempotent("one-command"), t.sandbox().await?);
    let request = RunCommand::shell("echo ran >> /tmp/runs; echo done");
    let (a, b) = tokio::try_join!(api.run(&guest, &request), api.run(&guest, &request))?;
    assert_eq!((&a.id, &*a.stdout), (&b.id, "done\n"));
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(api.run(&guest, &request).await?, a);
    assert_eq!(guest.read("/tmp/runs").await?, b"ran\n");
    assert_refused(api.run(&guest, &RunCommand::shell("false")).await, Code::IdempotencyMismatch);
    Ok(())
}
