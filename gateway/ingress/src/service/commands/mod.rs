//! Commands. The agent owns them, and where no agent can answer, they are read from the history.

mod events;
mod head_tail;
mod replay;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{
    Code, CommandId, Error, Result,
    agent::{
        Argv, GetCommandRequest, ListCommandsRequest, NOTE_BYTES, ResizeRequest, RunRequest,
        SignalRequest, StdinRequest, run_request::Program,
    },
    api::{Command, CommandResult, CommandState, MAX_WAIT_S, Map, Page, Signal, TerminalSize},
    cluster::Sandbox,
    limits::{ENDED_COMMANDS, RUNNING_COMMANDS},
};
use tokio::time::{Instant, timeout};

pub use self::events::{CommandEvent, CommandStream, EventId};
use self::{events::AgentStream, head_tail::HeadTailBuffer, replay::Replay};
use super::{
    agents::{Agents, had_no_effect, unavailable_reason, untrusted},
    caller::Caller,
    check,
    history::Histories,
    ids::SandboxRef,
    routes::Routes,
    streams::StreamLimit,
};
use crate::limits::{ARGUMENT_BYTES, ARGUMENTS, Limits, WAITED_OUTPUT_BYTES};

pub struct Commands {
    pub(super) routes: Arc<Routes>,
    pub(super) agents: Arc<Agents>,
    pub(super) histories: Arc<Histories>,
    pub(super) streams: StreamLimit,
    pub(super) limits: Limits,
}

/// A command to start. [`Commands`] checks every field.
pub struct CommandSpec {
    pub program: Program,
    pub cwd: Option<String>,
    /// Overrides the sandbox's own variables.
    pub env: Map,
    pub user: Option<String>,
    pub timeout_s: Option<u32>,
    pub stdin: Bytes,
    pub stdin_open: bool,
    pub pty: Option<TerminalSize>,
    pub keep_awake: bool,
    /// Opaque to the agent, which keeps it. [`Commands::list_running`] returns it.
    pub note: Bytes,
}

pub struct RunningCommand {
    pub id: CommandId,
    pub command: Command,
    /// The `note` that it was started with. The guest may have changed it.
    pub note: Bytes,
    /// The id to follow from, in order to get only new output.
    pub end_of_output: EventId,
}

impl Commands {
    /// Starts a command in the background.
    pub async fn start(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        spec: CommandSpec,
    ) -> Result<Command> {
        Ok(self.launch(caller, sandbox, run_request(spec, false)?).await?.close())
    }

    /// Starts a command and follows it, in one call.
    pub async fn stream(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        spec: CommandSpec,
    ) -> Result<CommandStream> {
        let request = run_request(spec, true)?;
        let permit = self.streams.acquire()?;
        Ok(CommandStream::new(
            &self.agents,
            self.limits,
            caller,
            self.launch(caller, sandbox, request).await?,
            permit,
        ))
    }

    /// Starts a command, and gathers its output until it ends or `wait_s` has passed.
    pub async fn run(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        spec: CommandSpec,
        wait_s: u32,
    ) -> Result<CommandResult> {
        let wait = wait_time(wait_s)?;
        let mut events = self.stream(caller, sandbox, spec).await?;
        let mut command = events.command().clone();
        let [mut stdout, mut stderr] = [WAITED_OUTPUT_BYTES; 2].map(HeadTailBuffer::new);
        let (mut gap, mut printed) = (false, 0_u64);
        let gather = async {
            loop {
                let next_event = events.next().await?;
                printed = printed.saturating_add(next_event.output_bytes());
                match next_event {
                    CommandEvent::Stdout(bytes) => stdout.push(&bytes),
                    CommandEvent::Stderr(bytes) => stderr.push(&bytes),
                    CommandEvent::Gap(_) => gap = true,
                    CommandEvent::Exit(exit) => return Result::Ok(exit),
                }
            }
        };
        match timeout(wait, gather).await {
            Ok(Ok(exit)) => {
                events.close();
                command.state = CommandState::Ended;
                command.exit_code = exit.exit_code;
                command.signal = exit.signal;
                command.reason = Some(exit.reason);
            }
            Ok(Err(Error { code, message })) => {
                let id = command.id;
                return Err(code.because(format!("command {id} started, but then: {message}")));
            }
            // A repeated request can join a command that has already ended, and time out before it
            // has read all of the output.
            Err(_) => gap |= command.state == CommandState::Ended,
        }
        command.output_bytes = command.output_bytes.max(printed);
        let truncated = gap || stdout.is_cut() || stderr.is_cut();
        Ok(CommandResult::new(command, stdout.into_text(), stderr.into_text(), truncated))
    }

    /// Follows a command from its start, or from just after an event.
    pub async fn follow(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
        after: Option<EventId>,
    ) -> Result<CommandStream> {
        let permit = self.streams.acquire()?;
        if let Some(after) = after {
            self.routes.refresh_if_before(caller, sandbox, after.generation).await?;
        }
        let upstream = self.agents.call_unless_stored(caller, sandbox, |agent| async move {
            let position = after.map_or(Ok(0), |id| id.position_in(&agent.placement.sandbox))?;
            AgentStream::follow(&agent, id, position).await
        });
        let Some(upstream) = upstream.await? else {
            drop(permit);
            return match self.replay(caller, sandbox, id, after).await {
                Err(error) => Err(self.explain_absence(caller, sandbox, error).await),
                replay => replay,
            };
        };
        Ok(CommandStream::new(&self.agents, self.limits, caller, upstream, permit))
    }

    /// As [`Self::follow`], from the sandbox's history.
    pub async fn replay(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
        after: Option<EventId>,
    ) -> Result<CommandStream> {
        let (permit, position) = (self.streams.acquire()?, after.map_or(0, |id| id.position));
        let replayed = self.histories.replay(caller, sandbox, id, position).await?;
        after.map(|id| id.position_in(&replayed.sandbox)).transpose()?;
        Ok(CommandStream::replayed(Replay::new(replayed, position), permit))
    }

    /// Returns the command once it has ended or `wait_s` has passed.
    pub async fn get(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
        wait_s: u32,
    ) -> Result<Command> {
        let wait = wait_time(wait_s)?;
        let _permit = (wait_s > 0).then(|| self.streams.acquire()).transpose()?;
        let began = Instant::now();
        let found = self.agents.long_poll(caller, sandbox, wait, |agent| async move {
            let wait_ms = millis(wait_s).saturating_sub(began.elapsed().as_secs() * 1000);
            let request = GetCommandRequest { id: id.to_string(), wait_ms };
            untrusted::reply(agent.client().get_command(agent.request(request)).await)
        });
        let error = match found.await {
            Ok(command) => return untrusted::command(command, Some(id)),
            Err(error) => error,
        };
        let is_in_history = match error.code {
            Code::SandboxSuspended | Code::SandboxFailed => true,
            // A missing command has the same code as a deleted sandbox, so the record decides.
            Code::NotFound => (self.routes.placement(caller, sandbox).await)
                .is_ok_and(|it| it.sandbox.history_until_unix_ms.is_some()),
            _ => false,
        };
        if !is_in_history {
            return Err(error);
        }
        let command = match self.histories.command(caller, sandbox, id).await {
            Err(error) => return Err(self.explain_absence(caller, sandbox, error).await),
            Ok(command) => command,
        };
        // An answer that came at once would make a loop of waits spin.
        if wait_s > 0 && command.state == CommandState::Running { Err(error) } else { Ok(command) }
    }

    /// A suspended guest may know a command that its history lacks, such as one that it inherited.
    async fn explain_absence(&self, caller: &Caller, sandbox: &SandboxRef, error: Error) -> Error {
        if error.code != Code::NotFound {
            return error;
        }
        let placement = self.routes.placement(caller, sandbox).await.ok();
        let reason = placement.and_then(|placement| unavailable_reason(&placement.sandbox));
        reason.filter(|reason| reason.code == Code::SandboxSuspended).unwrap_or(error)
    }

    pub async fn list(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<Page<Command>> {
        let list = self.agents.call_unless_stored(caller, sandbox, |agent| async move {
            let request = agent.request(ListCommandsRequest::default());
            untrusted::reply(agent.client().list_commands(request).await)
        });
        match list.await? {
            Some(list) => Ok(Page::new(untrusted::commands(list)?, None)),
            None => self.histories.commands(caller, sandbox).await,
        }
    }

    /// Returns the running commands, oldest first, or only the one with this pid.
    pub async fn list_running(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        pid: Option<u32>,
    ) -> Result<Vec<RunningCommand>> {
        let list = self.agents.call_repeatable(caller, sandbox, |agent| async move {
            let request = agent.request(ListCommandsRequest { running: true, pid });
            let list = untrusted::reply(agent.client().list_commands(request).await)?;
            Ok((list.items, agent.placement.sandbox.generation))
        });
        let (mut items, generation) = list.await?;
        if items.len() > RUNNING_COMMANDS + ENDED_COMMANDS
            || items.iter().any(|item| item.note.len() > NOTE_BYTES)
        {
            return Err(untrusted::protocol_violation("an oversized list of commands"));
        }
        // The guest is not trusted to have applied the filter.
        items.retain(|item| item.exit.is_none() && pid.is_none_or(|pid| pid == item.pid));
        let running = items.into_iter().map(|item| {
            let (note, position) = (item.note.clone(), item.output_bytes);
            let command = untrusted::command(item, None)?;
            Ok(RunningCommand {
                id: command.id.parse()?,
                command,
                note,
                end_of_output: EventId { generation, position },
            })
        });
        running.collect()
    }

    pub async fn write_stdin(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
        data: Bytes,
        close: bool,
    ) -> Result<()> {
        let request = &StdinRequest { id: id.to_string(), data, close };
        let done = self.agents.call(caller, sandbox, |agent| async move {
            let request = agent.request(request.clone());
            untrusted::reply(agent.client().write_stdin(request).await)
        });
        done.await.map(drop)
    }

    pub async fn signal(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
        signal: &Signal,
    ) -> Result<()> {
        let signal = check::signal(signal)?;
        let request = &SignalRequest { id: id.to_string(), signal };
        let done = self.agents.call(caller, sandbox, |agent| async move {
            untrusted::reply(agent.client().signal(agent.request(request.clone())).await)
        });
        done.await.map(drop)
    }

    pub async fn resize(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
        size: TerminalSize,
    ) -> Result<()> {
        let size = Some(check::terminal(size)?);
        let request = &ResizeRequest { id: id.to_string(), size };
        let done = self.agents.call(caller, sandbox, |agent| async move {
            untrusted::reply(agent.client().resize(agent.request(request.clone())).await)
        });
        done.await.map(drop)
    }

    async fn launch(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        request: RunRequest,
    ) -> Result<AgentStream> {
        let id = &CommandId::random();
        // With an idempotency key, the agent may reply with the earlier command that this request
        // repeats.
        let expected = caller.call.idempotency.is_none().then_some(id);
        let (request, tried_in) = (&request, &OnceLock::new());
        let upstream = self.agents.call_repeatable(caller, sandbox, |agent| async move {
            let record = &agent.placement.sandbox;
            if let Some(&generation) = tried_in.get() {
                // An earlier attempt may have started the command, which must not run twice.
                if generation != record.generation {
                    let why = "the sandbox was rolled back just as the command was starting";
                    return Err(Code::HistoryChanged.because(why));
                }
                // The agent itself finds a command that has an idempotency key.
                if expected.is_some() {
                    match AgentStream::follow(&agent, id, 0).await {
                        Err(error) if error.code == Code::NotFound => {}
                        followed => return followed,
                    }
                }
            }
            let env = environment(record, &request.env);
            let request = RunRequest { id: id.to_string(), env, ..request.clone() };
            let stream = untrusted::reply(agent.client().run(agent.request(request)).await);
            if !stream.as_ref().is_err_and(|it| it.code == untrusted::NOT_SENT || had_no_effect(it))
            {
                tried_in.get_or_init(|| record.generation);
            }
            AgentStream::open(stream?, Arc::clone(&agent.placement), expected, 0).await
        });
        upstream.await
    }
}

/// Validates the command. `launch` then adds the id and the sandbox's own variables.
fn run_request(spec: CommandSpec, follow: bool) -> Result<RunRequest> {
    check::env(&spec.env)?;
    check_program(&spec.program)?;
    let timeout_s = spec.timeout_s.map(|s| check::within("timeout_s", s, 1..=u32::MAX));
    Ok(RunRequest {
        id: String::new(),
        program: Some(spec.program),
        cwd: spec.cwd.map(|cwd| check::path("cwd", cwd)).transpose()?.unwrap_or_default(),
        env: spec.env,
        user: check::user(spec.user)?,
        timeout_ms: timeout_s.transpose()?.map(millis),
        stdin: spec.stdin,
        stdin_open: spec.stdin_open,
        pty: spec.pty.map(check::terminal).transpose()?,
        keep_awake: spec.keep_awake,
        follow,
        transient: false,
        note: spec.note,
    })
}

fn check_program(program: &Program) -> Result<()> {
    match program {
        Program::Shell(script) => check::non_empty("command", script, ARGUMENT_BYTES),
        Program::Argv(Argv { items }) => {
            if !(1..=ARGUMENTS).contains(&items.len()) {
                return Err(check::invalid(format!("`argv` must have 1 to {ARGUMENTS} items")));
            }
            check::non_empty("argv[0]", &items[0], ARGUMENT_BYTES)?;
            for (index, item) in items.iter().enumerate() {
                check::text(&format!("argv[{index}]"), item, ARGUMENT_BYTES)?;
            }
            Ok(())
        }
    }
}

/// The command's variables override the sandbox's, which override `COPPICE_SANDBOX_ID`.
pub(super) fn environment(sandbox: &Sandbox, own: &Map) -> Map {
    let identity = ("COPPICE_SANDBOX_ID".to_owned(), sandbox.id.clone());
    std::iter::once(identity).chain(sandbox.env.clone()).chain(own.clone()).collect()
}

/// Text that is not an id names no command, so the error is `not_found`.
pub fn command_id(text: &str) -> Result<CommandId> {
    text.parse().map_err(|_| Code::NotFound.because(format!("there is no command {text:?}")))
}

fn wait_time(wait_s: u32) -> Result<Duration> {
    Ok(Duration::from_secs(check::within("wait_s", wait_s, 0..=MAX_WAIT_S)?.into()))
}

fn millis(seconds: u32) -> u64 {
    u64::from(seconds) * 1000
}
