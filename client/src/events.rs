//! A command's events, as one stream over however many connections it takes.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use async_stream::try_stream;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_proto::api::{Command, ErrorBody, Exit, Gap, Output};
use eventsource_stream::{EventStreamError, Eventsource};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::{RequestBuilder, header::ACCEPT};
use tokio::time::{Instant, sleep};

use crate::{Client, Error, Result, client::Exchange};

/// How long a broken stream is tried again, without a new event, before its error is given up.
const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Opaque. [`Client::events_after`] carries on from it.
    pub id: String,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    Stdout(Bytes),
    Stderr(Bytes),
    /// This many bytes were dropped from the command's log before they were read.
    Gap(u64),
    /// The last event.
    Exit(Exit),
}

/// All that a stream held.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finished {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// The sum of the gaps.
    pub dropped_bytes: u64,
    pub exit: Exit,
}

/// A [`Stream`] of a command's events, which ends after [`EventKind::Exit`] or after an error.
///
/// It reconnects by itself, with no byte lost or repeated. It gives up after a minute, or at once
/// where waiting cannot help, as when the sandbox has been suspended. [`Client::events_after`]
/// can then carry on from [`Self::last_event_id`].
pub struct Events {
    command: Command,
    last_event_id: String,
    rest: BoxStream<'static, Result<Event>>,
}

impl Events {
    pub(crate) async fn open(
        client: &Client,
        sandbox: &str,
        request: RequestBuilder,
    ) -> Result<Self> {
        let mut connection = Connection::open(request).await?;
        let start = connection.message().await?.filter(|message| message.event == "start");
        let start = start.ok_or_else(|| Error::Protocol("the events have no start".into()))?;
        let command: Command = serde_json::from_str(&start.data)?;
        let mut follower = Follower {
            client: client.clone(),
            sandbox: sandbox.to_owned(),
            command: command.id.clone(),
            last_event_id: start.id.clone(),
            connection: Some(connection),
        };
        let rest = try_stream! {
            let mut ended = false;
            while !ended {
                let event = follower.next().await?;
                ended = matches!(event.kind, EventKind::Exit(_));
                yield event;
            }
        };
        Ok(Self { command, last_event_id: start.id, rest: rest.boxed() })
    }

    /// The command, as it was when the stream began.
    pub fn command(&self) -> &Command {
        &self.command
    }

    /// Where the stream has been read to.
    pub fn last_event_id(&self) -> &str {
        &self.last_event_id
    }

    /// Reads the rest of the stream into memory.
    pub async fn finish(mut self) -> Result<Finished> {
        let (mut stdout, mut stderr, mut dropped_bytes) = (Vec::new(), Vec::new(), 0_u64);
        while let Some(event) = self.try_next().await? {
            match event.kind {
                EventKind::Stdout(bytes) => stdout.extend_from_slice(&bytes),
                EventKind::Stderr(bytes) => stderr.extend_from_slice(&bytes),
                EventKind::Gap(bytes) => dropped_bytes = dropped_bytes.saturating_add(bytes),
                EventKind::Exit(exit) => {
                    return Ok(Finished { stdout, stderr, dropped_bytes, exit });
                }
            }
        }
        Err(Error::Invalid("the stream has already been read to its end".into()))
    }
}

impl Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let item = ready!(self.rest.poll_next_unpin(cx));
        if let Some(Ok(event)) = &item {
            self.last_event_id.clone_from(&event.id);
        }
        Poll::Ready(item)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("command", &self.command.id).finish_non_exhaustive()
    }
}

/// Gets each next event, over a new connection if need be.
struct Follower {
    client: Client,
    sandbox: String,
    command: String,
    last_event_id: String,
    connection: Option<Connection>,
}

impl Follower {
    async fn next(&mut self) -> Result<Event> {
        let mut broken_since = None;
        let mut delay = FIRST_DELAY;
        loop {
            let attempt = Instant::now();
            let error = match self.try_once().await {
                Ok(Some(event)) => {
                    self.last_event_id.clone_from(&event.id);
                    return Ok(event);
                }
                Ok(None) => Error::Protocol("the events keep ending before `exit`".into()),
                Err(error) if error.retryable() => error,
                Err(error) => return Err(error),
            };
            // A connection that lasted was a healthy one to a quiet command, and this break is new.
            if self.connection.take().is_some() && attempt.elapsed() > LONGEST_DELAY {
                (broken_since, delay) = (None, FIRST_DELAY);
            }
            if broken_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err(error);
            }
            sleep(delay).await;
            delay = LONGEST_DELAY.min(delay * 2);
        }
    }

    async fn try_once(&mut self) -> Result<Option<Event>> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            None => {
                let after = Some(self.last_event_id.as_str());
                let request = self.client.follow(&self.sandbox, &self.command, after)?;
                self.connection.insert(Connection::open(request).await?)
            }
        };
        connection.event().await
    }
}

type Message = eventsource_stream::Event;

/// One response in the format of server-sent events.
struct Connection(BoxStream<'static, Result<Message, EventStreamError<reqwest::Error>>>);

impl Connection {
    async fn open(request: RequestBuilder) -> Result<Self> {
        let response = request.header(ACCEPT, "text/event-stream").response().await?;
        Ok(Self(response.bytes_stream().eventsource().boxed()))
    }

    async fn message(&mut self) -> Result<Option<Message>> {
        match self.0.try_next().await {
            Ok(Some(message)) if message.event == "error" => {
                Err(Error::Api(serde_json::from_str::<ErrorBody>(&message.data)?.into()))
            }
            Ok(message) => Ok(message),
            Err(EventStreamError::Transport(error)) => Err(error.into()),
            Err(error) => Err(Error::Protocol(error.to_string())),
        }
    }

    async fn event(&mut self) -> Result<Option<Event>> {
        while let Some(Message { event, data, id, .. }) = self.message().await? {
            let kind = match event.as_str() {
                "stdout" => EventKind::Stdout(decode(&data)?),
                "stderr" => EventKind::Stderr(decode(&data)?),
                "gap" => EventKind::Gap(serde_json::from_str::<Gap>(&data)?.bytes),
                "exit" => EventKind::Exit(serde_json::from_str(&data)?),
                // The `start` of a new connection, or a kind that a later server added.
                _ => continue,
            };
            return Ok(Some(Event { id, kind }));
        }
        Ok(None)
    }
}

fn decode(data: &str) -> Result<Bytes> {
    match serde_json::from_str(data)? {
        Output::Text { text } => Ok(text.into()),
        Output::Binary { base64 } => match BASE64_STANDARD.decode(base64) {
            Ok(bytes) => Ok(bytes.into()),
            Err(error) => Err(Error::Protocol(format!("output is not base64: {error}"))),
        },
    }
}
