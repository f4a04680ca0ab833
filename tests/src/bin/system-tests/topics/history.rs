//! Commands, their output, the network log and metrics outlive a sandbox's VM.

use anyhow::{Context, Result};
use coppice_client::{
    Code,
    api::{CommandState, ExitReason, NetworkOutcome, RunCommand, UpdateSandbox},
};
use coppice_tests::{Guest, retry_request, until};

use crate::{
    fixtures::{MIB, assert_refused, assert_same, read_until, seq},
    test_env::TestEnv,
};

cases! {
    a_suspended_sandbox_shows_what_it_did_and_a_rollback_erases_none_of_it,
    a_crashed_guest_leaves_its_last_command_and_its_output,
    a_delete_keeps_the_history_only_with_history_s,
    a_killed_worker_keeps_the_history_and_goes_on_with_it.breakable(),
    a_loud_command_keeps_the_end_of_its_output.full(),
}

const LOOK_UP: &str = "getent hosts refused.test";

/// The standard output of a command, as the history has it.
pub async fn replayed(guest: &Guest, command: &str) -> Result<String> {
    Ok(String::from_utf8(guest.api().replay(guest, command).await?.finish().await?.stdout)?)
}

/// Leaves a record in each part of the history, and returns the command's id.
pub async fn make_history(guest: &Guest) -> Result<String> {
    let result = guest.run(&format!("{LOOK_UP}; echo out; echo err >&2; exit 3")).await?;
    Ok(result.command.id)
}

/// Asserts that [`make_history`] can be seen, by requests that wake nothing.
pub async fn check_history(guest: &Guest, command: &str) -> Result<()> {
    let api = guest.api();
    let commands = api.command_history(guest).await?;
    let first = commands.iter().find(|it| it.id == command).context("the command is missing")?;
    assert_eq!((first.exit_code, first.output_bytes), (Some(3), 8));
    assert!(first.argv.last().is_some_and(|script| script.starts_with(LOOK_UP)), "{first:?}");
    let finished = api.replay(guest, command).await?.finish().await?;
    assert_eq!((&*finished.stdout, &*finished.stderr), (&b"out\n"[..], &b"err\n"[..]));

    let log = api.network_log(guest).await?;
    let lookup = log.iter().find(|it| it.host == "refused.test");
    assert_eq!(lookup.map(|it| it.outcome), Some(NetworkOutcome::Refused), "{log:?}");
    let series = api.metric_series(guest, None).await?;
    assert!(series.last().is_some_and(|last| last.memory_used_bytes > 0), "{series:?}");
    assert!(series.is_sorted_by_key(|it| it.at) && series.is_sorted_by_key(|it| it.cpu_ms));
    Ok(())
}

async fn a_suspended_sandbox_shows_what_it_did_and_a_rollback_erases_none_of_it(
    t: &TestEnv,
) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().auto_resume(false)).await?);
    let (start, first) = (guest.snapshot().await?, make_history(&guest).await?);
    // Nobody follows this one.
    let background = guest.start("echo one; read line; echo $line").await?;
    let has_printed = async || Ok(api.command_history(&guest).await?[1].output_bytes == 4);
    until("its first line", has_printed).await?;
    guest.suspend().await?;

    check_history(&guest, &first).await?;
    let states = Vec::from_iter(api.commands(&guest).await?.iter().map(|it| it.state));
    assert_eq!(states, [CommandState::Ended, CommandState::Running]);
    assert_eq!(guest.finish(&first).await?.stdout, b"out\n");
    assert_eq!(api.wait(&guest, &first, 60).await?.exit_code, Some(3));
    assert_refused(api.wait(&guest, &background, 60).await, Code::SandboxSuspended);
    assert_refused(api.command(&guest, "absent").await, Code::SandboxSuspended);
    assert_refused(api.replay(&guest, "absent").await, Code::NotFound);
    let mut events = api.events(&guest, &background).await?;
    read_until(&mut events, "one\n").await?;
    assert_refused(events.finish().await, Code::SandboxSuspended);
    let last = api.metric_series(&guest, None).await?.pop().context("there is no sample")?;
    assert!(last.cpu_ms > 0 && last.sent_bytes > 0 && last.received_bytes > 0, "{last:?}");
    assert_eq!(api.metrics(&guest).await?.sampled_at, Some(last.at));

    guest.resume().await?;
    api.write_stdin(&guest, &background, "two\n").await?;
    assert_eq!(replayed(&guest, &background).await?, "one\ntwo\n");
    let cut_off = guest.start("cat").await?;
    api.rollback(&guest, &start.id).await?;
    assert_eq!(api.commands(&guest).await?, []);
    check_history(&guest, &first).await?;
    let lost = api.command_history(&guest).await?.pop().context("the history is empty")?;
    assert_eq!((lost.id, lost.reason), (cut_off, Some(ExitReason::Lost)));
    let series = api.metric_series(&guest, Some(last.at)).await?;
    assert_eq!(series[0].at, last.at);
    assert!(series.last().is_some_and(|now| now.disk_used_bytes > 10 << 20), "{series:?}");
    Ok(())
}

async fn a_crashed_guest_leaves_its_last_command_and_its_output(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let first = make_history(&guest).await?;
    let crash = RunCommand::shell("echo last words; read; echo c > /proc/sysrq-trigger");
    let mut events = api.stream(&guest, &crash.stdin_open(true)).await?;
    read_until(&mut events, "last words\n").await?;
    let last = events.command().id.clone();
    // The guest may crash before it answers.
    _ = api.write_stdin(&guest, &last, "\n").await;
    guest.failure().await?;

    check_history(&guest, &first).await?;
    assert_eq!(api.commands(&guest).await?.pop().map(|it| it.id), Some(last.clone()));
    let finished = guest.finish(&last).await?;
    assert_eq!((&*finished.stdout, finished.exit.reason), (&b"last words\n"[..], ExitReason::Lost));
    assert!(api.metrics(&guest).await?.sampled_at.is_some());

    guest.resume_disk_only().await?;
    assert_eq!(replayed(&guest, &last).await?, "last words\n");
    Ok(())
}

async fn a_delete_keeps_the_history_only_with_history_s(t: &TestEnv) -> Result<()> {
    let (api, request) = (t.api(), t.small().history_s(600));
    let (kept, dropped) = tokio::try_join!(t.create(&request), t.sandbox())?;
    let (command, _) = tokio::try_join!(make_history(&kept), make_history(&dropped))?;
    for guest in [&kept, &dropped] {
        api.delete_sandbox(guest).await?;
        guest.wait_released().await?;
    }

    check_history(&kept, &command).await?;
    assert_eq!(api.commands(&kept).await?.len(), 1);
    assert_eq!(api.command(&kept, &command).await?.exit_code, Some(3));
    assert_eq!(kept.finish(&command).await?.stdout, b"out\n");
    assert!(api.metrics(&kept).await?.sampled_at.is_some());
    assert_refused(api.commands(&dropped).await, Code::NotFound);
    assert_refused(api.command_history(&dropped).await, Code::NotFound);
    assert_refused(api.network_log(&dropped).await, Code::NotFound);
    assert_refused(api.metrics(&dropped).await, Code::NotFound);

    let forget = UpdateSandbox::default().history_s(None);
    api.update_sandbox(&kept, &forget).await?;
    assert_refused(api.command_history(&kept).await, Code::NotFound);
    Ok(())
}

async fn a_killed_worker_keeps_the_history_and_goes_on_with_it(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let first = make_history(&guest).await?;
    let background = guest.start("echo one; read line; echo $line").await?;
    t.kill().await?;
    t.ensure_running().await?;

    let api = t.api();
    retry_request(async || api.write_stdin(&guest, &background, "two\n").await).await?;
    let have_ended = async || {
        let commands = api.command_history(&guest).await?;
        Ok(commands.iter().filter(|it| it.state == CommandState::Ended).count() == 2)
    };
    until("both commands to be in the history", have_ended).await?;
    check_history(&guest, &first).await?;
    assert_eq!(replayed(&guest, &background).await?, "one\ntwo\n");
    Ok(())
}

async fn a_loud_command_keeps_the_end_of_its_output(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().auto_resume(false)).await?);
    let followed = guest.run("seq 1000000").await?.command.id;
    let background = guest.start("seq 1000000").await?;
    api.wait(&guest, &background, 600).await?;
    let has_ended = async || Ok(api.command_history(&guest).await?[1].state == CommandState::Ended);
    until("its end to be in the history", has_ended).await?;
    guest.suspend().await?;

    let printed = seq(1_000_000);
    for command in [followed, background] {
        let finished = guest.finish(&command).await?;
        assert!((MIB..2 * MIB).contains(&finished.stdout.len()), "{}", finished.stdout.len());
        let dropped = usize::try_from(finished.dropped_bytes)?;
        assert_same("the output", &finished.stdout, &printed[dropped..]);
    }
    Ok(())
}
