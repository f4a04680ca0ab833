//! One command, from its start until its last descendant has gone.
//!
//! ```text
//! start ─► run: input in, output logged ─► first process exits ─► pipes drained ─► ended
//!                                          clear up: children's output dropped, cgroup removed ◄┘
//! ```

use std::{
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use coppice_proto::{
    Code, Error, Result,
    agent::{self, Event, Exit, NOTE_BYTES, RunRequest, TerminalSize, event::Kind, exit::Reason},
};
use futures::{
    Stream, StreamExt,
    future::{OptionFuture, join_all},
    stream,
};
use nix::unistd::Pid;
use tokio::{io::unix::AsyncFd, sync::SetOnce, time::sleep};

use super::{
    Serial, Shared,
    cgroup::{Cgroup, Cgroups},
    input::{Input, InputWriter},
    launch::Launch,
    log::{Log, Piece, Source},
    output::Output,
    reaper::{self, Exited},
    spawn::spawn,
    stdio::{ChildEnds, Stdio, Window},
};
use crate::failure::quoted;

/// Cleanup waits this long, so that the command's exit event is sent first.
const CLEAN_UP_DELAY: Duration = Duration::from_millis(20);
/// Running time is counted in steps of this length, and a pause counts for two at most.
const TIME_STEP: Duration = Duration::from_millis(500);

/// A command as API calls see it. It is kept for a while after the command ends.
pub struct Command {
    pub(super) serial: Serial,
    pub(super) input: Input,
    id: String,
    pid: Pid,
    argv: Vec<String>,
    note: Weak<[u8]>,
    started: SystemTime,
    log: Arc<Log>,
    terminal: Weak<AsyncFd<OwnedFd>>,
    cgroup: Weak<Cgroup>,
    /// Why the agent killed it, if it did.
    killed: OnceLock<Reason>,
    exit: SetOnce<Exit>,
}

/// The resources that a command holds while it has processes.
pub(super) struct Process {
    command: Arc<Command>,
    /// The note is owned here, so that ended commands do not keep theirs in memory.
    _note: Arc<[u8]>,
    exited: Exited,
    timeout: Option<Duration>,
    writer: Option<InputWriter>,
    outputs: Vec<Output>,
    /// This is held open so that the terminal does not hang up while the command has it closed.
    child_terminal: Option<OwnedFd>,
    cgroup: Option<Arc<Cgroup>>,
}

impl Command {
    pub(super) fn start(
        serial: Serial,
        request: &RunRequest,
        shared: &Shared,
    ) -> Result<(Arc<Self>, Process)> {
        if request.note.len() > NOTE_BYTES {
            return Err(Code::InvalidRequest.because(format!("a note is over {NOTE_BYTES} bytes")));
        }
        let (launch, note) = (Launch::prepare(request)?, Arc::<[u8]>::from(&*request.note));
        let unprepared = |error: std::io::Error| launch.explain(error.into());
        let on_terminal = request.pty.is_some();
        let Stdio { input, outputs, child } = match request.pty {
            Some(size) => Stdio::terminal(launch.user.uid, Window::new(size)?),
            None => Stdio::pipes(launch.user.uid, request.stdin_open || !request.stdin.is_empty()),
        }
        .map_err(unprepared)?;
        let terminal = input.as_ref().filter(|_| on_terminal).map_or(Weak::new(), Arc::downgrade);
        let (input, writer) = Input::new(input, on_terminal, shared.input_capacity.clone());
        if !request.stdin.is_empty() {
            input.send(input.try_reserve(&request.stdin)?, !request.stdin_open && !on_terminal)?;
        }

        let cgroup = shared.cgroups.as_ref().map(Cgroups::take).transpose().map_err(unprepared)?;
        let cgroup = cgroup.map(Arc::new);
        let stdio = child.descriptors(&shared.null);
        let spawned = reaper::watch(|| spawn(&launch, stdio, on_terminal, cgroup.as_deref()));
        let (pid, exited) = spawned.map_err(|failure| {
            // The child that failed may not have left its cgroup yet.
            if let Some(cgroup) = cgroup.clone() {
                tokio::spawn(async move { cgroup.emptied().await });
            }
            launch.explain(failure)
        })?;

        let command = Arc::new(Self {
            serial,
            input,
            id: request.id.clone(),
            pid,
            argv: launch.listed_argv(),
            note: Arc::downgrade(&note),
            started: SystemTime::now(),
            log: shared.logs.create(),
            terminal,
            cgroup: cgroup.as_ref().map_or(Weak::new(), Arc::downgrade),
            killed: OnceLock::new(),
            exit: SetOnce::new(),
        });
        let process = Process {
            command: command.clone(),
            _note: note,
            exited,
            timeout: request.timeout_ms.map(Duration::from_millis),
            writer,
            outputs: outputs.into_iter().map(Output::new).collect(),
            child_terminal: if let ChildEnds::Terminal(child) = child { Some(child) } else { None },
            cgroup,
        };
        Ok((command, process))
    }

    pub fn describe(&self) -> agent::Command {
        let started = self.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        agent::Command {
            id: self.id.clone(),
            pid: self.pid.as_raw().cast_unsigned(),
            argv: self.argv.clone(),
            started_unix_ms: started.as_millis().try_into().unwrap_or(u64::MAX),
            exit: self.exit.get().copied(),
            output_bytes: self.log.end(),
            note: Bytes::new(),
        }
    }

    pub(super) fn describe_with_note(&self) -> agent::Command {
        let note = self.note.upgrade().map(Bytes::from_owner).unwrap_or_default();
        agent::Command { note, ..self.describe() }
    }

    /// Whether it has yet to end, and has this pid if one is given.
    pub(super) fn runs_as(&self, pid: Option<u32>) -> bool {
        !self.exit.initialized() && pid.is_none_or(|pid| pid == self.pid.as_raw().cast_unsigned())
    }

    pub async fn ended(&self) -> Exit {
        *self.exit.wait().await
    }

    /// Streams `started`, the output after `position`, and then `ended`, whose position is one past
    /// the last byte.
    pub fn events(self: Arc<Self>, position: u64) -> Result<impl Stream<Item = Event>> {
        if position > self.log.end() + u64::from(self.exit.initialized()) {
            return Err(Code::InvalidRequest
                .because(format!("command {} has no event at {position}", quoted(&self.id))));
        }
        let started = Event { position, kind: Some(Kind::Started(self.describe())) };
        let output = stream::unfold(self.log.follow(position), |mut follower| async {
            let (piece, position) = follower.next().await?;
            let kind = match piece {
                Piece::Output(Source::Stdout, bytes) => Kind::Stdout(bytes),
                Piece::Output(Source::Stderr, bytes) => Kind::Stderr(bytes),
                Piece::Gap(bytes) => Kind::Gap(bytes),
            };
            Some((Event { position, kind: Some(kind) }, follower))
        });
        let ended = async move {
            let kind = Some(Kind::Ended(self.ended().await));
            Event { position: self.log.end() + 1, kind }
        };
        Ok(stream::iter([started]).chain(output).chain(stream::once(ended)))
    }

    /// SIGKILL goes to every descendant, even once the command has ended. Any other signal goes
    /// to the process group.
    pub fn signal(&self, signal: i32) -> Result<()> {
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            return Err(Code::InvalidRequest.because(format!("there is no signal {signal}")));
        }
        if signal == libc::SIGKILL {
            self.kill(Reason::Signaled);
        } else if self.exit.initialized() || !reaper::signal_group(self.pid, signal) {
            return Err(self.conflict("has ended"));
        }
        Ok(())
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        let window = Window::new(size)?;
        let terminal = self.terminal.upgrade().ok_or_else(|| {
            self.conflict(if self.exit.initialized() { "has ended" } else { "has no terminal" })
        })?;
        window.apply(&terminal).map_err(|error| self.conflict(&format!("keeps its size: {error}")))
    }

    fn kill(&self, reason: Reason) {
        let _ = self.killed.set(reason);
        if let Some(cgroup) = self.cgroup.upgrade() {
            let _ = cgroup.kill();
        }
        // Root can move a process out of its cgroup.
        if !self.exit.initialized() {
            reaper::signal_group(self.pid, libc::SIGKILL);
        }
    }

    fn conflict(&self, state: &str) -> Error {
        Code::Conflict.because(format!("command {} {state}", quoted(&self.id)))
    }
}

impl Process {
    /// Returns once the command has ended.
    pub async fn run(&mut self) {
        let (command, log) = (&self.command, &*self.command.log);
        let writer = OptionFuture::from(self.writer.take().map(InputWriter::run));
        let pumps = join_all(self.outputs.iter_mut().map(|output| output.pump(Some(log))));
        let timer = OptionFuture::from(self.timeout.map(|timeout| async move {
            running_time(timeout).await;
            command.kill(Reason::Timeout);
        }));
        let background = async {
            let _ = tokio::join!(writer, pumps, timer);
            std::future::pending().await
        };
        let status = tokio::select! {
            biased;
            status = &mut self.exited => status.ok(),
            never = background => never,
        };

        command.input.close();
        for output in &mut self.outputs {
            output.drain(log).await;
        }
        let _ = command.exit.set(self.classify_exit(status));
        log.close();
    }

    fn classify_exit(&self, status: Option<ExitStatus>) -> Exit {
        let (code, signal) = status.map_or((None, None), |status| (status.code(), status.signal()));
        let out_of_memory = || self.cgroup.as_ref().is_some_and(|cgroup| cgroup.saw_oom_kill());
        // A shell reports a child's SIGKILL as exit code 137.
        let was_killed = signal == Some(libc::SIGKILL) || code == Some(128 + libc::SIGKILL);
        let reason = match self.command.killed.get() {
            Some(&reason) if was_killed => reason,
            _ if was_killed && out_of_memory() => Reason::Oom,
            _ if signal.is_some() => Reason::Signaled,
            _ if code.is_some() => Reason::Exited,
            _ => Reason::Lost,
        };
        Exit { reason: reason.into(), code, signal }
    }

    /// Returns once the children that the command left have gone too.
    pub async fn clean_up(self, cgroups: Option<&Cgroups>) {
        let Self { command, mut outputs, child_terminal, cgroup, .. } = self;
        drop((command, child_terminal));
        sleep(CLEAN_UP_DELAY).await;
        if let Some(cgroups) = cgroups {
            cgroups.refill_spare();
        }
        let discard = join_all(outputs.iter_mut().map(|output| output.pump(None)));
        let remove = OptionFuture::from(cgroup.map(|cgroup| async move { cgroup.emptied().await }));
        let _ = tokio::join!(discard, remove);
    }
}

/// Waits until the guest has run for `left`. Under KVM its clocks go on through a pause, which
/// shows here as one step that took too long.
pub(super) async fn running_time(mut left: Duration) {
    while !left.is_zero() {
        let began = Instant::now();
        sleep(left.min(TIME_STEP)).await;
        left = left.saturating_sub(began.elapsed().min(2 * TIME_STEP));
    }
}
