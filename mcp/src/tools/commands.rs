//! Running commands, and following their output.

use std::{collections::BTreeSet, time::Duration};

use coppice_client::{
    EventKind, Events,
    api::{self, Command, Exit, ExitReason, KeyScope, NetworkOutcome},
};
use futures::TryStreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, sleep_until};

use super::{Effect, Tool, check_range};
use crate::{
    access::Access,
    error::{Result, ToolError},
    excerpt::Excerpt,
    text,
};

/// Many clients give up on a call after a minute.
const DEFAULT_WAIT_S: u32 = 30;
const MAX_WAIT_S: u32 = 600;
/// The extra time to read what a command had printed before the call, however short the wait.
const BACKLOG_TIME: Duration = Duration::from_secs(15);
const REFUSED_HOSTS_BYTES: usize = 500;
/// The limit on an error that is quoted after a command's output.
const QUOTED_ERROR_BYTES: usize = 1 << 10;

/// Run a bash command in a sandbox, and get its output and exit code. Each call is a new shell with no
/// input, so `cd` and variables do not carry over. If it is still running after wait_s, it carries on,
/// and you get its id for read_output and stop_command. Start a server that way, with a short wait_s.
/// Long output keeps its start and its end.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCommand {
    /// The sandbox's id.
    sandbox: String,
    /// The command line or script.
    command: String,
    /// The directory to run in. The default is the template's, or else the home directory.
    cwd: Option<String>,
    /// How many seconds to wait for it to end. The default is 30.
    #[schemars(range(max = MAX_WAIT_S))]
    wait_s: Option<u32>,
}

impl Tool for RunCommand {
    const NAME: &str = "run_command";
    const EFFECT: Effect = Effect::Unrestricted;
    const SCOPE: KeyScope = KeyScope::Use;

    async fn call(self, access: &Access) -> Result<String> {
        let wait = wait_time(self.wait_s)?;
        let sandbox = access.sandbox(&self.sandbox).await?;
        let mut request = api::RunCommand::shell(self.command);
        request.cwd = self.cwd;
        let events = access.once().stream(&sandbox.id, &request).await?;
        Ok(report(access, &sandbox.id, events, 0, wait).await)
    }
}

/// Wait for a command that is still running, or read a part of its output that was cut.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadOutput {
    /// The sandbox's id.
    sandbox: String,
    /// The command's id, from run_command or list_steps.
    command_id: String,
    /// How many bytes of output to skip, as an earlier reply gave it. The default is 0.
    offset: Option<u64>,
    /// How many seconds to wait for the command to end. The default is 30, and 0 only looks.
    #[schemars(range(max = MAX_WAIT_S))]
    wait_s: Option<u32>,
}

impl Tool for ReadOutput {
    const NAME: &str = "read_output";
    const EFFECT: Effect = Effect::ReadOnly;
    const SCOPE: KeyScope = KeyScope::Read;

    async fn call(self, access: &Access) -> Result<String> {
        let wait = wait_time(self.wait_s)?;
        let sandbox = access.sandbox(&self.sandbox).await?;
        let events = access.client.events(&sandbox.id, &self.command_id).await?;
        Ok(report(access, &sandbox.id, events, self.offset.unwrap_or(0), wait).await)
    }
}

/// Kill a command, and every process that it started.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StopCommand {
    /// The sandbox's id.
    sandbox: String,
    /// The command's id, from run_command or list_steps.
    command_id: String,
}

impl Tool for StopCommand {
    const NAME: &str = "stop_command";
    const EFFECT: Effect = Effect::Destructive;
    const SCOPE: KeyScope = KeyScope::Use;

    async fn call(self, access: &Access) -> Result<String> {
        let sandbox = access.sandbox(&self.sandbox).await?;
        access.once().signal(&sandbox.id, &self.command_id, "KILL").await?;
        let command = access.client.wait(&sandbox.id, &self.command_id, DEFAULT_WAIT_S).await?;
        Ok(match command.exit() {
            Some(exit) => format!(
                "It has ended: {}.",
                describe_exit(exit.reason, exit.exit_code, exit.signal)
            ),
            None => "It was killed, but has not ended yet. Call read_output to wait for it.".into(),
        })
    }
}

pub fn describe_exit(reason: ExitReason, code: Option<i32>, signal: Option<i32>) -> String {
    match (reason, code, signal) {
        (ExitReason::Oom, ..) => "killed because the sandbox ran out of memory".into(),
        (ExitReason::Timeout, ..) => "killed at its time limit".into(),
        (_, Some(code), _) => format!("exit code {code}"),
        (_, _, Some(signal)) => format!("killed by signal {signal}"),
        _ => "lost because the sandbox was undone, deleted or crashed".into(),
    }
}

fn wait_time(wait_s: Option<u32>) -> Result<Duration> {
    let wait_s = check_range("wait_s", wait_s.unwrap_or(DEFAULT_WAIT_S), 0..=MAX_WAIT_S)?;
    Ok(Duration::from_secs(wait_s.into()))
}

/// Follows a command, and returns its output with a last line on how it stands. Once a command has
/// started, the reply is never an error, since a model would answer that by running it again.
async fn report(
    access: &Access,
    sandbox: &str,
    mut events: Events,
    offset: u64,
    wait: Duration,
) -> String {
    let mut excerpt = Excerpt::from_offset(offset);
    let outcome = follow(&mut events, &mut excerpt, wait).await;
    let command = events.command().clone();
    drop(events);
    let (id, position) = (&command.id, excerpt.position());
    let resume = format!("call read_output with command_id={id} and offset={position}");
    let mut reply = excerpt.into_text();
    if !reply.is_empty() && !reply.ends_with('\n') {
        reply.push('\n');
    }
    reply += &match &outcome {
        Ok(Some(Exit { reason, exit_code, signal, .. })) => {
            format!("[Command {id}: {}]", describe_exit(*reason, *exit_code, *signal))
        }
        Ok(None) => format!("[Still running. To wait for more, {resume}.]"),
        Err(error) => {
            let error = text::one_line(&error.message, QUOTED_ERROR_BYTES);
            format!(
                "[The command may still be running, so {resume}. Its output broke off: {error}]"
            )
        }
    };
    if !matches!(outcome, Ok(Some(Exit { exit_code: Some(0), .. }))) {
        reply.extend(refused_hosts(access, sandbox, &command).await);
    }
    reply
}

/// Returns how the command ended, or `None` if the wait ran out first.
async fn follow(
    events: &mut Events,
    excerpt: &mut Excerpt,
    wait: Duration,
) -> Result<Option<Exit>> {
    let (had_ended, backlog) = (events.command().exit().is_some(), events.command().output_bytes);
    let deadline = Instant::now() + wait;
    loop {
        let is_behind = had_ended || excerpt.position() < backlog;
        let event = tokio::select! {
            // The time comes first, since a command can print without end.
            biased;
            () = sleep_until(if is_behind { deadline + BACKLOG_TIME } else { deadline }) => {
                return Ok(None);
            }
            event = events.try_next() => event?,
        };
        match event.ok_or_else(|| ToolError::new("the stream ended early"))?.kind {
            EventKind::Stdout(bytes) | EventKind::Stderr(bytes) => excerpt.push(&bytes),
            EventKind::Gap(bytes) => excerpt.skip(bytes),
            EventKind::Exit(exit) => return Ok(Some(exit)),
            _ => {}
        }
    }
}

/// A refused connection looks like a broken network, which a model would spend many calls on.
async fn refused_hosts(access: &Access, sandbox: &str, command: &Command) -> Option<String> {
    let log = access.client.network_log(sandbox).await.ok()?;
    let refused = log.iter().filter(|record| {
        record.outcome == NetworkOutcome::Refused && record.last_at >= command.started_at
    });
    let hosts = Vec::from_iter(BTreeSet::from_iter(refused.map(|record| record.host.as_str())));
    (!hosts.is_empty()).then(|| {
        format!(
            "\n[The network policy refused {}. You cannot change it: do without, or ask the user \
             to allow what you need, in Coppice's console or with `coppice network set {sandbox} \
             --allow HOST`, which replaces the whole policy.]",
            text::one_line(&hosts.join(", "), REFUSED_HOSTS_BYTES)
        )
    })
}
