//! How the worker learns of commands, from an agent of any protocol.
//!
//! A [`Tap`] reads the answer to a user's `Run` as it passes, which costs the guest nothing. If that
//! ends before the command does, the worker follows the command itself, on a stream that is silent
//! while the command is. Neither counts as use of the sandbox.
//!
//! The agent is hostile. Its messages have a size limit, what is followed has a rate limit, and a
//! command whose events make no sense is recorded as lost. Of a request only the id and the program
//! are kept, and of an answer never the `note`, since both hold the command's environment.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_mesh::Link;
use coppice_proto::{
    Code, CommandId, Error,
    agent::{
        Command, Event, Exit, FollowRequest, GetCommandRequest, ListCommandsRequest, RunRequest,
        event, exit::Reason, run_request::Program, workspace_client::WorkspaceClient,
    },
    history::{Ended, Output, record::Kind},
    limits::{OPEN_CALLS, RUNNING_COMMANDS},
};
use http::Response;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{RwLock, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tonic::{Status, body::Body};

use super::{
    framing::{EventDecoder, MAX_EVENT_BYTES},
    log::{COMMAND_OUTPUT_BYTES, Log, RECORD_COST},
    recorder::{Attachment, Recorder},
    unix_ms,
};

const MAX_LIST_BYTES: usize = 512 << 10;
/// As much of a command's arguments as an agent lists, counting [`ARGUMENT_COST`] more for each.
const ARGV_BYTES: usize = 1536;
const ARGUMENT_COST: usize = 8;
/// An honest agent never has this many commands that are starting or running.
const MAX_RECORDED: usize = OPEN_CALLS + 2 * RUNNING_COMMANDS;
/// The output that is followed in one sandbox, and how far a burst may run ahead of that rate.
const FOLLOWED_BYTES_PER_S: f64 = (1 << 20) as f64;
const BURST: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);
const LONG_POLL_MS: u64 = 3_600_000;
const POLL_RETRY: Duration = Duration::from_secs(2);
/// A VM that has just started has more urgent pages to fetch than those for a list of commands.
const LIST_DELAY: Duration = Duration::from_secs(1);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);

/// How far a command has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommandState {
    /// The agent has not answered yet.
    Sent,
    Running,
    Ended(Exit),
    /// The agent refused it, or its request repeated an earlier one and joined that command.
    NotRun,
}

/// What the commands of one VM share.
pub struct CommandTracker {
    agent: Link,
    /// The ids of the commands that are being recorded. A retried request can put one here twice.
    recorded: Mutex<Vec<String>>,
    /// When the rate limit will have caught up with all that was followed.
    paid_at: Mutex<Instant>,
    /// Held for reading while the last output of a command that has ended is being fetched.
    draining: RwLock<()>,
}

impl CommandTracker {
    pub fn new(agent: Link) -> Self {
        let (recorded, draining) = Default::default();
        Self { agent, recorded, paid_at: Mutex::new(Instant::now()), draining }
    }

    pub async fn catch_up(&self) {
        _ = timeout(CATCH_UP_TIMEOUT, self.draining.write()).await;
    }

    pub async fn wait_for_end(&self, id: &str) -> Exit {
        loop {
            let request = GetCommandRequest { id: id.to_owned(), wait_ms: LONG_POLL_MS };
            let found = self.client(MAX_EVENT_BYTES).get_command(request).await;
            match found.map(|found| found.into_inner().exit).map_err(Error::from) {
                Ok(Some(exit)) => return checked(exit),
                Err(error) if error.code == Code::NotFound => return LOST,
                _ => sleep(POLL_RETRY).await,
            }
        }
    }

    fn client(&self, max_bytes: usize) -> WorkspaceClient<Link> {
        WorkspaceClient::new(self.agent.clone()).max_decoding_message_size(max_bytes)
    }

    fn is_recorded(&self, id: &str) -> bool {
        self.recorded.lock().iter().any(|recorded| recorded == id)
    }

    /// Returns whether the rate limit allows more.
    fn charge(&self, bytes: usize) -> bool {
        let (mut paid_at, now) = (self.paid_at.lock(), Instant::now());
        *paid_at = now.max(*paid_at) + Duration::from_secs_f64(bytes as f64 / FOLLOWED_BYTES_PER_S);
        *paid_at <= now + BURST
    }

    /// How long it is until half a burst is allowed again.
    fn time_to_wait(&self) -> Duration {
        self.paid_at.lock().saturating_duration_since(Instant::now() + BURST / 2)
    }
}

/// Records a command from the answer to its `Run`. Once it is dropped, the worker follows the
/// command if that is not over.
pub struct Tap {
    /// It is taken only by `drop`.
    command: Option<RecordedCommand>,
    /// The command as it was requested, which is all that is known if the agent never answers.
    requested: Command,
    decoder: EventDecoder,
}

impl Tap {
    pub(super) fn new(recorder: Arc<Recorder>, request: &RunRequest) -> Option<Self> {
        let vm = recorder.attachment()?;
        vm.used.notify_one();
        let argv = match request.program.as_ref()? {
            Program::Shell(script) => shortened(["bash", "-c", script.as_str()]),
            Program::Argv(argv) => shortened(&argv.items),
        };
        let (id, started_unix_ms) = (request.id.clone(), unix_ms());
        let command = Some(RecordedCommand::new(recorder, vm, id.clone(), CommandState::Sent, 0));
        let requested = Command { id, argv, started_unix_ms, ..Command::default() };
        Some(Self { command, requested, decoder: EventDecoder::default() })
    }

    /// It changes before the frame that tells of the change is passed on. It closes without a last
    /// value if the VM ends or is suspended.
    pub fn progress(&self) -> watch::Receiver<CommandState> {
        self.command.as_ref().expect("the tap is not dropped").progress.subscribe()
    }

    /// Returns the agent's answer, which is read here as its caller reads it.
    pub fn observe(mut self, response: Response<Body>) -> Response<Body> {
        if let Some(command) = &self.command
            && response.headers().contains_key(Status::GRPC_STATUS)
        {
            command.progress.send_replace(CommandState::NotRun);
            return response;
        }
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                if let Some(data) = frame.data_ref() {
                    self.feed(data);
                }
                frame
            }))
        })
    }

    fn feed(&mut self, mut data: &[u8]) {
        let Some(command) = &mut self.command else { return };
        while !command.is_over()
            && let Some(event) = self.decoder.next(&mut data)
        {
            if event.ok().and_then(|event| command.apply(event)).is_none() {
                command.give_up(&self.requested);
            }
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let Some(command) = self.command.take().filter(|command| !command.is_over()) else {
            return;
        };
        if command.state() == CommandState::Sent {
            command.recorder.push(Kind::Started(std::mem::take(&mut self.requested)));
        }
        command.follow_in_background();
    }
}

/// Follows the commands that were there before this process saw the VM: those that `log` has as
/// running, and those that only the agent knows, such as the ones that a branch inherits.
///
/// `adopted_since` is when the placement began, if an earlier process recorded it. That one may have
/// died before it wrote its last commands.
pub async fn take_over(
    recorder: &Arc<Recorder>,
    vm: &Arc<Attachment>,
    log: Log,
    adopted_since: Option<u64>,
) {
    let follow = |id: String, position| {
        let command =
            RecordedCommand::new(recorder.clone(), vm.clone(), id, CommandState::Running, position);
        command.follow_in_background();
    };
    let mut known = HashSet::new();
    for Command { id, exit, output_bytes, .. } in log.commands() {
        if exit.is_none() && !vm.commands.is_recorded(&id) {
            follow(id.clone(), output_bytes);
        }
        known.insert(id);
    }
    drop(log);
    let began = unix_ms();
    sleep(LIST_DELAY).await;
    for running in [true].into_iter().chain(adopted_since.map(|_| false)) {
        let request = ListCommandsRequest { running, pid: None };
        let Ok(list) = vm.commands.client(MAX_LIST_BYTES).list_commands(request).await else {
            let placement = recorder.placement.as_str();
            tracing::info!(placement, "its history may lack commands that the guest did not list");
            continue;
        };
        let is_missing = |command: &Command| {
            let started = command.started_unix_ms;
            let was_missed = adopted_since.is_some_and(|since| (since..began).contains(&started));
            let is_wanted = command.exit.is_none() || (was_missed && !known.contains(&command.id));
            is_wanted && !vm.commands.is_recorded(&command.id)
        };
        let listed = list.into_inner().items.into_iter().rev();
        let valid = listed.filter(|command| command.id.parse::<CommandId>().is_ok());
        for command in valid.filter(is_missing).take(RUNNING_COMMANDS) {
            recorder.push(started(&command));
            follow(command.id, 0);
        }
    }
}

/// Turns one command's events into records.
struct RecordedCommand {
    recorder: Arc<Recorder>,
    vm: Arc<Attachment>,
    id: String,
    /// The position after the last event.
    position: u64,
    /// Output was skipped, so the next may begin inside a character.
    has_skipped: bool,
    progress: watch::Sender<CommandState>,
}

impl RecordedCommand {
    fn new(
        recorder: Arc<Recorder>,
        vm: Arc<Attachment>,
        id: String,
        progress: CommandState,
        position: u64,
    ) -> Self {
        vm.commands.recorded.lock().push(id.clone());
        let progress = watch::Sender::new(progress);
        Self { recorder, vm, id, position, has_skipped: false, progress }
    }

    fn state(&self) -> CommandState {
        *self.progress.borrow()
    }

    fn is_over(&self) -> bool {
        matches!(self.state(), CommandState::Ended(_) | CommandState::NotRun)
    }

    /// Returns `None` if the event makes no sense.
    fn apply(&mut self, Event { position, kind }: Event) -> Option<()> {
        match (self.state(), kind?) {
            (CommandState::Sent, event::Kind::Started(command)) if command.id != self.id => {
                self.progress.send_replace(CommandState::NotRun);
            }
            (CommandState::Sent, event::Kind::Started(command)) => {
                self.recorder.push(started(&command));
                self.progress.send_replace(CommandState::Running);
            }
            (CommandState::Sent, _) => return None,
            (_, event::Kind::Started(_)) => {}
            _ if position < self.position => return None,
            (_, event::Kind::Stdout(bytes)) => self.output(false, &bytes, position)?,
            (_, event::Kind::Stderr(bytes)) => self.output(true, &bytes, position)?,
            (_, event::Kind::Gap(_)) => self.position = position,
            (_, event::Kind::Ended(exit)) => self.end(exit, position.saturating_sub(1)),
        }
        Some(())
    }

    fn output(&mut self, is_stderr: bool, mut bytes: &[u8], end: u64) -> Option<()> {
        end.checked_sub(bytes.len() as u64).filter(|&start| start >= self.position)?;
        if std::mem::take(&mut self.has_skipped) {
            bytes = &bytes[bytes.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count()..];
        }
        self.position = end;
        if !bytes.is_empty() {
            let (command, position) = (self.id.clone(), end - bytes.len() as u64);
            // A slice would keep all of its message in memory, however that was padded.
            let bytes = Bytes::copy_from_slice(bytes);
            self.recorder.push(Kind::Output(Output { command, position, is_stderr, bytes }));
        }
        Some(())
    }

    fn end(&mut self, exit: Exit, output_bytes: u64) {
        let exit = checked(exit);
        let ended = Ended { command: self.id.clone(), exit: Some(exit), output_bytes };
        self.recorder.push(Kind::Ended(ended));
        self.progress.send_replace(CommandState::Ended(exit));
    }

    fn lose(&mut self) {
        self.end(LOST, self.position);
    }

    /// Loses a command whose start may not have been recorded yet.
    fn give_up(&mut self, requested: &Command) {
        if self.state() == CommandState::Sent {
            self.recorder.push(Kind::Started(requested.clone()));
        }
        self.lose();
    }

    fn follow_in_background(mut self) {
        if self.vm.commands.recorded.lock().len() > MAX_RECORDED {
            return self.lose();
        }
        let detached = self.vm.detached.clone();
        tokio::spawn(async move { detached.run_until_cancelled(self.follow()).await });
    }

    async fn follow(&mut self) {
        let mut retry = FIRST_RETRY;
        while !self.is_over() {
            match self.follow_for_a_while().await.map_err(|status| Error::from(status).code) {
                Ok(()) => retry = FIRST_RETRY,
                Err(Code::NotFound | Code::InvalidRequest) => self.lose(),
                Err(_) => {
                    sleep(retry).await;
                    retry = LAST_RETRY.min(retry * 2);
                }
            }
        }
    }

    /// Follows the command until it ends or the rate limit is reached. An agent holds a command back
    /// for a follower that reads slowly, so at the limit this hangs up, waits, and skips ahead.
    async fn follow_for_a_while(&mut self) -> Result<(), Status> {
        let vm = self.vm.clone();
        self.read_events(|cost| vm.commands.charge(cost)).await?;
        if self.is_over() {
            return Ok(());
        }
        let (began, wait) = (Instant::now(), vm.commands.time_to_wait());
        let wait_ms = wait.as_millis().try_into().unwrap_or(u64::MAX);
        let request = GetCommandRequest { id: self.id.clone(), wait_ms };
        let command = vm.commands.client(MAX_EVENT_BYTES).get_command(request).await?.into_inner();
        let kept_from = command.output_bytes.saturating_sub(COMMAND_OUTPUT_BYTES as u64);
        if kept_from > self.position {
            (self.position, self.has_skipped) = (kept_from, true);
        }
        let Some(exit) = command.exit else {
            sleep_until(began + wait).await;
            return Ok(());
        };
        let (_draining, mut spent) = (vm.commands.draining.read().await, 0);
        let drained = self.read_events(|cost| {
            spent += cost;
            spent < 2 * COMMAND_OUTPUT_BYTES
        });
        drained.await?;
        if !self.is_over() {
            self.end(exit, command.output_bytes);
        }
        Ok(())
    }

    /// Reads until the command is over, or `may_go_on` refuses after hearing an event's cost.
    async fn read_events(
        &mut self,
        mut may_go_on: impl FnMut(usize) -> bool,
    ) -> Result<(), Status> {
        let request = FollowRequest { id: self.id.clone(), position: self.position };
        let mut client = self.vm.commands.client(MAX_EVENT_BYTES);
        let mut events = client.follow(request).await?.into_inner();
        loop {
            let event = events.message().await?.ok_or_else(|| Status::unavailable("it hung up"))?;
            let is_allowed = may_go_on(RECORD_COST + event.encoded_len());
            if self.apply(event).is_none() {
                self.lose();
            }
            if self.is_over() || !is_allowed {
                return Ok(());
            }
        }
    }
}

impl Drop for RecordedCommand {
    fn drop(&mut self) {
        let mut recorded = self.vm.commands.recorded.lock();
        if let Some(place) = recorded.iter().position(|id| *id == self.id) {
            recorded.swap_remove(place);
        }
    }
}

/// The end of a command that its VM no longer has.
pub const LOST: Exit = Exit { reason: Reason::Lost as i32, code: None, signal: None };

fn checked(exit: Exit) -> Exit {
    let is_possible = exit.code.is_none_or(|code| (0..=255).contains(&code))
        && exit.signal.is_none_or(|signal| (1..=64).contains(&signal));
    if is_possible { exit } else { LOST }
}

fn started(command: &Command) -> Kind {
    Kind::Started(Command {
        id: command.id.clone(),
        pid: command.pid,
        argv: shortened(&command.argv),
        started_unix_ms: command.started_unix_ms,
        ..Command::default()
    })
}

fn shortened(argv: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let mut room = ARGV_BYTES;
    let fitting = argv.into_iter().map_while(|argument| {
        room = room.checked_sub(ARGUMENT_COST)?;
        let kept = &argument.as_ref()[..argument.as_ref().floor_char_boundary(room)];
        room -= kept.len();
        Some(kept.to_owned())
    });
    fitting.collect()
}
