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

use crate::{
    limits::Limits,
    service::{
        agents::{Agents, Workspace, distrust, had_no_effect},
        backoff::Backoff,
        caller::Caller,
        check,
        routes::Placement,
        streams::let_finish,
    },
};

/// Before a stream is followed again. A guest can break its own as often as it likes.
const BREATHER: Duration = Duration::from_millis(20);

/// A place in a command's log. A position means nothing in another generation of the sandbox.
#[derive(Clone, Copy, Debug)]
pub struct EventId {
    pub(super) generation: u32,
    pub(super) position: u64,
}

pub enum Happening {
    Stdout(Bytes),
    Stderr(Bytes),
    Gap(u64),
    /// Nothing follows this.
    Exit(Exit),
}

impl Happening {
    /// How much of the command's output it stands for.
    pub fn output_bytes(&self) -> u64 {
        match self {
            Self::Stdout(bytes) | Self::Stderr(bytes) => bytes.len() as u64,
            Self::Gap(bytes) => *bytes,
            Self::Exit(_) => 0,
        }
    }
}

/// One stream from the agent, after its `started` event.
pub struct Feed {
    command: Command,
    stream: Streaming<agent::Event>,
    placement: Arc<Placement>,
    position: u64,
}

/// A command's events. They are read from the agent only as they are asked for, so a slow reader
/// holds nothing up but its own stream.
pub struct Events {
    feed: Feed,
    agents: Arc<Agents>,
    limits: Limits,
    caller: Caller,
    loss: Option<Error>,
    _place: OwnedSemaphorePermit,
}

impl Events {
    pub(super) fn new(
        agents: &Arc<Agents>,
        limits: Limits,
        caller: &Caller,
        feed: Feed,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            feed,
            agents: Arc::clone(agents),
            limits,
            caller: caller.aside(),
            loss: None,
            _place: place,
        }
    }

    /// The command, as it was when the stream began.
    pub fn command(&self) -> &Command {
        &self.feed.command
    }

    /// Following from here yields what `next` has not yet.
    pub fn id(&self) -> EventId {
        EventId { generation: self.feed.placement.sandbox.generation, position: self.feed.position }
    }

    /// Call this after [`Happening::Exit`]. If the command was lost, it says how.
    pub fn close(self) -> Option<Error> {
        self.feed.close();
        self.loss
    }

    /// After an error the command may well be alive, and can be followed again from [`Self::id`].
    pub async fn next(&mut self) -> Result<Happening> {
        let cause = loop {
            match self.feed.next().await {
                Ok(happening) => return Ok(happening),
                Err(error) => match Box::pin(self.recover(error)).await {
                    Ok(feed) => self.feed = feed,
                    Err(cause) => break cause,
                },
            }
        };
        match cause.code {
            Code::SandboxFailed | Code::NotFound | Code::HistoryChanged => {
                let lost = agent::Exit { reason: Reason::Lost.into(), code: None, signal: None };
                self.loss = Some(cause);
                Ok(Happening::Exit(lost.into()))
            }
            _ => Err(cause),
        }
    }

    /// The rest of a stream that broke, or the reason that there is none.
    async fn recover(&mut self, mut error: Error) -> Result<Feed> {
        if is_passing(&error) {
            sleep(BREATHER).await;
            let rejoined = timeout(self.limits.wake_time, self.rejoin()).await;
            match rejoined.map_err(|_| distrust::unreachable())? {
                Ok(feed) => return Ok(feed),
                Err(cause) if cause.code != Code::AgentUnresponsive => return Err(cause),
                Err(cause) => error = cause,
            }
        }
        if matches!(error.code, Code::SandboxFailed | Code::NotFound) {
            return Err(error);
        }
        let was = &self.feed.placement.sandbox;
        Err(self.agents.await_cause(&self.caller, was).await.unwrap_or(error))
    }

    /// Follows the command again wherever its sandbox next runs. This wakes nothing.
    async fn rejoin(&mut self) -> Result<Feed> {
        let (id, position) = (self.feed.command.id.parse()?, self.feed.position);
        let mut backoff = Backoff::new();
        loop {
            let was = &self.feed.placement.sandbox;
            if let Some(placement) = self.agents.whereabouts(&self.caller, was).await? {
                let workspace = self.agents.workspace(&self.caller, placement)?;
                match Feed::follow(&workspace, &id, position).await {
                    Err(error) if is_passing(&error) || error.code == Code::Conflict => {}
                    followed => return followed,
                }
            }
            backoff.wait().await;
        }
    }
}

fn is_passing(error: &Error) -> bool {
    had_no_effect(error) || matches!(error.code, Code::WorkerUnreachable | distrust::UNSENT)
}

impl Feed {
    pub async fn follow(workspace: &Workspace, id: &CommandId, position: u64) -> Result<Self> {
        let request = workspace.request(FollowRequest { id: id.to_string(), position });
        let stream = distrust::answer(workspace.client().follow(request).await)?;
        Self::open(stream, Arc::clone(&workspace.placement), Some(id), position).await
    }

    pub async fn open(
        mut stream: Streaming<agent::Event>,
        placement: Arc<Placement>,
        expected: Option<&CommandId>,
        position: u64,
    ) -> Result<Self> {
        match distrust::next(&mut stream).await?.and_then(|event| event.kind) {
            Some(Kind::Started(command)) => Ok(Self {
                command: distrust::command(command, expected)?,
                stream,
                placement,
                position,
            }),
            _ => Err(distrust::nonsense("a command's events do not begin with its start")),
        }
    }

    /// For a stream that has no more to say.
    pub fn close(self) -> Command {
        let_finish(self.stream);
        self.command
    }

    async fn next(&mut self) -> Result<Happening> {
        let event = distrust::next(&mut self.stream).await?;
        let event = event.ok_or_else(|| distrust::nonsense("a command's events stop short"))?;
        if event.position < self.position {
            return Err(distrust::nonsense("a command's events go backwards"));
        }
        let happening = match event.kind {
            Some(Kind::Stdout(bytes)) => Happening::Stdout(distrust::output(bytes)?),
            Some(Kind::Stderr(bytes)) => Happening::Stderr(distrust::output(bytes)?),
            Some(Kind::Gap(bytes)) => Happening::Gap(bytes),
            Some(Kind::Ended(exit)) => Happening::Exit(distrust::exit(exit)?),
            Some(Kind::Started(_)) | None => return Err(distrust::nonsense("a stray event")),
        };
        self.position = event.position;
        Ok(happening)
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
