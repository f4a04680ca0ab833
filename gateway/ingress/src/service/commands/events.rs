//! Following a command, through its sandbox's moves and its worker's restarts.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Code, CommandId, Error, Result,
    agent::{self, FollowRequest, event::Kind, exit::Reason},
    api::{Command, Exit},
    cluster::Sandbox,
};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{sleep, timeout},
};
use tonic::Streaming;

use super::replay::Replay;
use crate::{
    limits::Limits,
    service::{
        agents::{AgentConnection, Agents, had_no_effect, untrusted},
        backoff::Backoff,
        caller::Caller,
        check,
        routes::Placement,
        streams::drain_in_background,
    },
};

/// The delay before reconnecting. Without it, a guest that keeps breaking its stream would cause a
/// busy loop.
const RECONNECT_DELAY: Duration = Duration::from_millis(20);

/// A position in a command's log. It is valid only in the same generation of the sandbox.
#[derive(Clone, Copy, Debug)]
pub struct EventId {
    pub(super) generation: u32,
    pub(super) position: u64,
}

pub enum CommandEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    Gap(u64),
    /// The last event.
    Exit(Exit),
}

impl CommandEvent {
    /// How many bytes of the command's output this event accounts for.
    pub fn output_bytes(&self) -> u64 {
        match self {
            Self::Stdout(bytes) | Self::Stderr(bytes) => bytes.len() as u64,
            Self::Gap(bytes) => *bytes,
            Self::Exit(_) => 0,
        }
    }
}

/// One stream from the agent, after its `started` event.
pub struct AgentStream {
    command: Command,
    stream: Streaming<agent::Event>,
    placement: Arc<Placement>,
    position: u64,
}

/// A command's events.
pub struct CommandStream {
    source: Source,
    _permit: OwnedSemaphorePermit,
}

enum Source {
    Agent(Box<LiveStream>),
    History(Box<Replay>),
}

/// Events that are read from the agent on demand, so a slow reader delays only its own stream.
struct LiveStream {
    upstream: AgentStream,
    agents: Arc<Agents>,
    limits: Limits,
    caller: Caller,
    loss: Option<Error>,
}

impl CommandStream {
    pub(super) fn new(
        agents: &Arc<Agents>,
        limits: Limits,
        caller: &Caller,
        upstream: AgentStream,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let (agents, caller) = (Arc::clone(agents), caller.without_idempotency());
        let live = LiveStream { upstream, agents, limits, caller, loss: None };
        Self { source: Source::Agent(Box::new(live)), _permit: permit }
    }

    pub(super) fn replayed(replay: Replay, permit: OwnedSemaphorePermit) -> Self {
        Self { source: Source::History(Box::new(replay)), _permit: permit }
    }

    /// The command, as it was when the stream began.
    pub fn command(&self) -> &Command {
        match &self.source {
            Source::Agent(live) => &live.upstream.command,
            Source::History(replay) => &replay.command,
        }
    }

    /// The id to resume from, in order to get the events that `next` has not returned yet.
    pub fn id(&self) -> EventId {
        match &self.source {
            Source::Agent(live) => EventId {
                generation: live.upstream.placement.sandbox.generation,
                position: live.upstream.position,
            },
            Source::History(replay) => replay.id,
        }
    }

    /// Call this after [`CommandEvent::Exit`]. If the command was lost under this stream, it returns
    /// the cause.
    pub fn close(self) -> Option<Error> {
        let Source::Agent(live) = self.source else { return None };
        live.upstream.close();
        live.loss
    }

    /// After an error the command may well be alive, and can be followed again from [`Self::id`].
    pub async fn next(&mut self) -> Result<CommandEvent> {
        match &mut self.source {
            Source::Agent(live) => live.next().await,
            Source::History(replay) => replay.next(),
        }
    }
}

impl LiveStream {
    async fn next(&mut self) -> Result<CommandEvent> {
        let cause = loop {
            match self.upstream.next().await {
                Ok(next_event) => return Ok(next_event),
                Err(error) => match Box::pin(self.recover(error)).await {
                    Ok(upstream) => self.upstream = upstream,
                    Err(cause) => break cause,
                },
            }
        };
        match cause.code {
            Code::SandboxFailed | Code::NotFound | Code::HistoryChanged => {
                let lost = agent::Exit { reason: Reason::Lost.into(), code: None, signal: None };
                self.loss = Some(cause);
                Ok(CommandEvent::Exit(lost.into()))
            }
            _ => Err(cause),
        }
    }

    /// Reconnects a broken stream, or returns the reason that it cannot continue.
    async fn recover(&mut self, mut error: Error) -> Result<AgentStream> {
        if is_transient(&error) {
            sleep(RECONNECT_DELAY).await;
            let reconnected = timeout(self.limits.wake_timeout, self.reconnect()).await;
            match reconnected.map_err(|_| untrusted::unreachable())? {
                Ok(upstream) => return Ok(upstream),
                Err(cause) if cause.code != Code::AgentUnresponsive => return Err(cause),
                Err(cause) => error = cause,
            }
        }
        if matches!(error.code, Code::SandboxFailed | Code::NotFound) {
            return Err(error);
        }
        let before = &self.upstream.placement.sandbox;
        Err(self.agents.wait_for_cause(&self.caller, before).await.unwrap_or(error))
    }

    /// Follows the command again wherever its sandbox next runs. This wakes nothing.
    async fn reconnect(&mut self) -> Result<AgentStream> {
        let (id, position) = (self.upstream.command.id.parse()?, self.upstream.position);
        let mut backoff = Backoff::new();
        loop {
            let before = &self.upstream.placement.sandbox;
            if let Some(placement) = self.agents.current_placement(&self.caller, before).await? {
                let agent = self.agents.connect(&self.caller, placement)?;
                match AgentStream::follow(&agent, &id, position).await {
                    Err(error) if is_transient(&error) || error.code == Code::Conflict => {}
                    followed => return followed,
                }
            }
            backoff.wait().await;
        }
    }
}

fn is_transient(error: &Error) -> bool {
    had_no_effect(error) || matches!(error.code, Code::WorkerUnreachable | untrusted::NOT_SENT)
}

impl AgentStream {
    pub async fn follow(agent: &AgentConnection, id: &CommandId, position: u64) -> Result<Self> {
        let request = agent.request(FollowRequest { id: id.to_string(), position });
        let stream = untrusted::reply(agent.client().follow(request).await)?;
        Self::open(stream, Arc::clone(&agent.placement), Some(id), position).await
    }

    pub async fn open(
        mut stream: Streaming<agent::Event>,
        placement: Arc<Placement>,
        expected: Option<&CommandId>,
        position: u64,
    ) -> Result<Self> {
        match untrusted::next_message(&mut stream).await?.and_then(|event| event.kind) {
            Some(Kind::Started(command)) => Ok(Self {
                command: untrusted::command(command, expected)?,
                stream,
                placement,
                position,
            }),
            _ => {
                Err(untrusted::protocol_violation("a command's events do not begin with its start"))
            }
        }
    }

    /// Closes a stream that has no more events.
    pub fn close(self) -> Command {
        drain_in_background(self.stream);
        self.command
    }

    async fn next(&mut self) -> Result<CommandEvent> {
        let event = untrusted::next_message(&mut self.stream).await?;
        let event =
            event.ok_or_else(|| untrusted::protocol_violation("a command's events stop short"))?;
        if event.position < self.position {
            return Err(untrusted::protocol_violation("a command's events go backwards"));
        }
        let next_event = match event.kind {
            Some(Kind::Stdout(bytes)) => CommandEvent::Stdout(untrusted::output(bytes)?),
            Some(Kind::Stderr(bytes)) => CommandEvent::Stderr(untrusted::output(bytes)?),
            Some(Kind::Gap(bytes)) => CommandEvent::Gap(bytes),
            Some(Kind::Ended(exit)) => CommandEvent::Exit(untrusted::exit(exit)?),
            Some(Kind::Started(_)) | None => {
                return Err(untrusted::protocol_violation("a stray event"));
            }
        };
        self.position = event.position;
        Ok(next_event)
    }
}

impl EventId {
    pub(super) fn position_in(self, sandbox: &Sandbox) -> Result<u64> {
        if self.generation != sandbox.generation {
            return Err(history_changed(sandbox));
        }
        Ok(self.position)
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}", self.generation, self.position)
    }
}

impl FromStr for EventId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.split_once('-').and_then(|(generation, position)| {
            Some(Self {
                generation: u32::from_str_radix(generation, 16).ok()?,
                position: u64::from_str_radix(position, 16).ok()?,
            })
        });
        parsed.ok_or_else(|| check::invalid(format!("{text:?} is not the id of an event")))
    }
}

fn history_changed(sandbox: &Sandbox) -> Error {
    Code::HistoryChanged.because(format!(
        "sandbox {} is now in generation {}, and the event is from another; follow the command \
         from its start",
        sandbox.id, sandbox.generation
    ))
}
