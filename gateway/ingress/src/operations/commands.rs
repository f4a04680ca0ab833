//! Commands, which the agent owns.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{
    Code, CommandId, Result,
    agent::{
        Argv, GetCommandRequest, ListCommandsRequest, ResizeRequest, RunRequest, SignalRequest,
        StdinRequest, run_request::Program,
    },
    api::{
        Command, CommandResult, CommandState, MAX_WAIT_S, Map, Page, RunCommand, Signal,
        TerminalSize,
    },
    cluster::Sandbox,
};
use tokio::time::{Instant, timeout};

use super::{
    Caller, EventId, Events, Happening, Operations, check, distrust, events::Feed,
    excerpt::Excerpt, reach::had_no_effect,
};
use crate::limits::{ARGUMENT_BYTES, ARGUMENTS, WAITED_OUTPUT_BYTES};

impl Operations {
    /// Starts a command in the background.
    pub async fn start(
        &self,
        caller: &Caller,
        sandbox: &str,
        asked: RunCommand,
    ) -> Result<Command> {
        Ok(self.launch(caller, sandbox, run_request(asked, false)?).await?.close())
    }

    /// Starts a command and follows it, in one call.
    pub async fn stream(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        asked: RunCommand,
    ) -> Result<Events> {
        self.stream_noted(caller, sandbox, asked, Bytes::new()).await
    }

    /// As [`Self::stream`]. The agent keeps the note, and [`Self::running_commands`] gives it back.
    pub async fn stream_noted(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        asked: RunCommand,
        note: Bytes,
    ) -> Result<Events> {
        let request = RunRequest { note, ..run_request(asked, true)? };
        let place = self.open_stream()?;
        Ok(Events::new(self, caller, self.launch(caller, sandbox, request).await?, place))
    }

    /// Starts a command, and gathers its output until it ends or `wait_s` has passed.
    pub async fn run(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        asked: RunCommand,
        wait_s: u32,
    ) -> Result<CommandResult> {
        let wait = wait_time(wait_s)?;
        let mut events = self.stream(caller, sandbox, asked).await?;
        let mut command = events.command().clone();
        let [mut stdout, mut stderr] = [WAITED_OUTPUT_BYTES; 2].map(Excerpt::new);
        let (mut gap, mut printed) = (false, 0_u64);
        let gather = async {
            loop {
                let happening = events.next().await?;
                printed = printed.saturating_add(happening.output_bytes());
                match happening {
                    Happening::Stdout(bytes) => stdout.push(&bytes),
                    Happening::Stderr(bytes) => stderr.push(&bytes),
                    Happening::Gap(_) => gap = true,
                    Happening::Exit(exit) => return Result::Ok(exit),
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
            Ok(Err(coppice_proto::Error { code, message })) => {
                let id = command.id;
                return Err(code.because(format!("command {id} started, but then: {message}")));
            }
            // A repeated request can join a command that has ended, and stop short of its end.
            Err(_) => gap |= command.state == CommandState::Ended,
        }
        command.output_bytes = command.output_bytes.max(printed);
        let truncated = gap || stdout.is_cut() || stderr.is_cut();
        Ok(CommandResult::new(command, stdout.into_text(), stderr.into_text(), truncated))
    }

    /// Follows a command from its start, or from just after an event.
    pub async fn follow(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        command: &str,
        after: Option<EventId>,
    ) -> Result<Events> {
        let id = &command_id(command)?;
        let place = self.open_stream()?;
        if let (Some(after), Some(known)) = (after, self.known(caller, sandbox))
            && after.generation > known.sandbox.generation
        {
            // The client may have heard of a rollback before our watch did.
            self.sandbox(caller, sandbox.to_owned()).await?;
        }
        let feed = self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
            let position =
                after.map_or(Ok(0), |id| id.position_in(&workspace.placement.sandbox))?;
            Feed::follow(&workspace, id, position).await
        });
        Ok(Events::new(self, caller, feed.await?, place))
    }

    /// The command, once it has ended or `wait_s` has passed.
    pub async fn command(
        &self,
        caller: &Caller,
        sandbox: &str,
        command: &str,
        wait_s: u32,
    ) -> Result<Command> {
        let (id, wait) = (&command_id(command)?, wait_time(wait_s)?);
        let _place = (wait_s > 0).then(|| self.open_stream()).transpose()?;
        let began = Instant::now();
        let found = self.reach_repeatable(caller, sandbox, wait, |workspace| async move {
            let wait_ms = millis(wait_s).saturating_sub(began.elapsed().as_secs() * 1000);
            let request = GetCommandRequest { id: id.to_string(), wait_ms };
            distrust::answer(workspace.client().get_command(workspace.request(request)).await)
        });
        distrust::command(found.await?, Some(id))
    }

    pub async fn commands(&self, caller: &Caller, sandbox: &str) -> Result<Page<Command>> {
        let list = self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
            let request = workspace.request(ListCommandsRequest::default());
            distrust::answer(workspace.client().list_commands(request).await)
        });
        Ok(Page::new(distrust::commands(list.await?)?, None))
    }

    pub async fn write_stdin(
        &self,
        caller: &Caller,
        sandbox: &str,
        command: &str,
        data: Bytes,
        close: bool,
    ) -> Result<()> {
        let request = &StdinRequest { id: command_id(command)?.into(), data, close };
        let done = self.reach(caller, sandbox, |workspace| async move {
            let request = workspace.request(request.clone());
            distrust::answer(workspace.client().write_stdin(request).await)
        });
        done.await.map(drop)
    }

    pub async fn signal(
        &self,
        caller: &Caller,
        sandbox: &str,
        command: &str,
        signal: &Signal,
    ) -> Result<()> {
        let signal = check::signal(signal)?;
        let request = &SignalRequest { id: command_id(command)?.into(), signal };
        let done = self.reach(caller, sandbox, |workspace| async move {
            distrust::answer(workspace.client().signal(workspace.request(request.clone())).await)
        });
        done.await.map(drop)
    }

    pub async fn resize(
        &self,
        caller: &Caller,
        sandbox: &str,
        command: &str,
        size: TerminalSize,
    ) -> Result<()> {
        let size = Some(check::terminal(size)?);
        let request = &ResizeRequest { id: command_id(command)?.into(), size };
        let done = self.reach(caller, sandbox, |workspace| async move {
            distrust::answer(workspace.client().resize(workspace.request(request.clone())).await)
        });
        done.await.map(drop)
    }

    async fn launch(&self, caller: &Caller, sandbox: &str, request: RunRequest) -> Result<Feed> {
        let id = &CommandId::random();
        // Under an idempotency key, the answer may be about the command that this one repeats.
        let expected = caller.call.idempotency.is_none().then_some(id);
        let (request, tried_in) = (&request, &OnceLock::new());
        let feed = self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
            let record = &workspace.placement.sandbox;
            if let Some(&generation) = tried_in.get().filter(|_| expected.is_some()) {
                // It may be running, and must not run twice.
                if generation != record.generation {
                    let why = "the sandbox was rolled back just as the command was starting";
                    return Err(Code::HistoryChanged.because(why));
                }
                match Feed::follow(&workspace, id, 0).await {
                    Err(error) if error.code == Code::NotFound => {}
                    followed => return followed,
                }
            }
            let env = environment(record, &request.env);
            let request = RunRequest { id: id.to_string(), env, ..request.clone() };
            let stream = distrust::answer(workspace.client().run(workspace.request(request)).await);
            if !stream.as_ref().is_err_and(|it| it.code == distrust::UNSENT || had_no_effect(it)) {
                tried_in.get_or_init(|| record.generation);
            }
            Feed::open(stream?, Arc::clone(&workspace.placement), expected, 0).await
        });
        feed.await
    }
}

/// All but the id and the sandbox's own variables, which `launch` adds.
fn run_request(asked: RunCommand, follow: bool) -> Result<RunRequest> {
    check::env(&asked.env)?;
    let timeout_s = asked.timeout_s.map(|s| check::within("timeout_s", s, 1..=u32::MAX));
    Ok(RunRequest {
        id: String::new(),
        program: Some(program(asked.command, asked.argv)?),
        cwd: asked.cwd.map(|cwd| check::path("cwd", cwd)).transpose()?.unwrap_or_default(),
        env: asked.env,
        user: check::user(asked.user)?,
        timeout_ms: timeout_s.transpose()?.map(millis),
        stdin: asked.stdin.unwrap_or_default().into(),
        stdin_open: asked.stdin_open.unwrap_or(false),
        pty: asked.pty.map(check::terminal).transpose()?,
        keep_awake: asked.keep_awake.unwrap_or(true),
        follow,
        transient: false,
        note: Bytes::new(),
    })
}

fn program(script: Option<String>, argv: Option<Vec<String>>) -> Result<Program> {
    match (script, argv) {
        (Some(script), None) => {
            check::filled("command", &script, ARGUMENT_BYTES)?;
            Ok(Program::Shell(script))
        }
        (None, Some(items)) => {
            if !(1..=ARGUMENTS).contains(&items.len()) {
                return Err(check::invalid(format!("`argv` must have 1 to {ARGUMENTS} items")));
            }
            check::filled("argv[0]", &items[0], ARGUMENT_BYTES)?;
            for (index, item) in items.iter().enumerate() {
                check::text(&format!("argv[{index}]"), item, ARGUMENT_BYTES)?;
            }
            Ok(Program::Argv(Argv { items }))
        }
        _ => Err(check::invalid("give exactly one of `command` and `argv`")),
    }
}

/// Later layers win.
fn environment(sandbox: &Sandbox, asked: &Map) -> Map {
    let identity = ("COPPICE_SANDBOX_ID".to_owned(), sandbox.id.clone());
    std::iter::once(identity).chain(sandbox.env.clone()).chain(asked.clone()).collect()
}

fn command_id(text: &str) -> Result<CommandId> {
    text.parse().map_err(|_| Code::NotFound.because(format!("there is no command {text:?}")))
}

fn wait_time(wait_s: u32) -> Result<Duration> {
    Ok(Duration::from_secs(check::within("wait_s", wait_s, 0..=MAX_WAIT_S)?.into()))
}

fn millis(seconds: u32) -> u64 {
    u64::from(seconds) * 1000
}
