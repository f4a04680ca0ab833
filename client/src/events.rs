//! A command's events, as one stream over however many connections it takes.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use async_stream::try_stream;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_proto::api::{Command, Exit, Gap, Output};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};

use crate::{
    Client, Error, Result,
    request::Request,
    sse::{Connection, Message, ResumableStream},
};

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Opaque. [`Client::events_after`] resumes from it.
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
/// where waiting cannot help, as when the sandbox has been suspended. [`Client::events_after`] can
/// then resume from [`Self::last_event_id`].
pub struct Events {
    command: Command,
    last_event_id: String,
    rest: BoxStream<'static, Result<Event>>,
}

impl Events {
    pub(crate) async fn open(client: &Client, sandbox: &str, request: Request) -> Result<Self> {
        let (client, sandbox) = (client.clone(), sandbox.to_owned());
        Self::open_with(request, move |id| client.follow(&sandbox, id, None)).await
    }

    /// `follow` makes the request that reconnects to the command with this id.
    pub(crate) async fn open_with(
        request: Request,
        follow: impl Fn(&str) -> Result<Request> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (connection, start) = Connection::open(request).await?;
        let command: Command = serde_json::from_str(&start.data)?;
        let id = command.id.clone();
        let mut stream = ResumableStream::new(connection, &start, move || follow(&id));
        let rest = try_stream! {
            let mut ended = false;
            while !ended {
                let Some(event) = read(stream.next().await?)? else { continue };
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

    /// The id of the last event that was read.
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

/// `None` for a kind that a later server added.
fn read(Message { event, data, id, .. }: Message) -> Result<Option<Event>> {
    let kind = match event.as_str() {
        "stdout" => EventKind::Stdout(decode(&data)?),
        "stderr" => EventKind::Stderr(decode(&data)?),
        "gap" => EventKind::Gap(serde_json::from_str::<Gap>(&data)?.bytes),
        "exit" => EventKind::Exit(serde_json::from_str(&data)?),
        _ => return Ok(None),
    };
    Ok(Some(Event { id, kind }))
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
