//! Server-sent events, as one stream over however many connections it takes.

use std::time::Duration;

use coppice_proto::api::ErrorBody;
use eventsource_stream::{EventStreamError, Eventsource};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep};

use crate::{Error, Result, request::Request};

/// How long a broken stream is retried, with no new event, before its error is returned.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(2);

pub(crate) type Message = eventsource_stream::Event;

/// One response, after its `start` event.
pub(crate) struct Connection(BoxStream<'static, Result<Message, EventStreamError<reqwest::Error>>>);

impl Connection {
    /// Also returns the `start` event.
    pub async fn open(request: Request) -> Result<(Self, Message)> {
        let mut connection = Self::request(request).await?;
        let start = connection.message().await?.filter(|message| message.event == "start");
        Ok((connection, start.ok_or_else(|| Error::Protocol("the events have no start".into()))?))
    }

    async fn request(request: Request) -> Result<Self> {
        let response = request.header("accept", "text/event-stream").send_raw().await?;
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
}

/// Gets each next event, over a new connection if need be.
pub(crate) struct ResumableStream<F> {
    /// Builds the request that reopens the stream. `Last-Event-ID` is added to it.
    request: F,
    last_id: String,
    connection: Option<Connection>,
}

impl<F: Fn() -> Result<Request>> ResumableStream<F> {
    pub fn new(connection: Connection, start: &Message, request: F) -> Self {
        Self { request, last_id: start.id.clone(), connection: Some(connection) }
    }

    pub async fn next(&mut self) -> Result<Message> {
        let mut broken_since = None;
        let mut delay = FIRST_DELAY;
        loop {
            let attempt = Instant::now();
            let error = match self.try_once().await {
                Ok(Some(message)) => {
                    self.last_id.clone_from(&message.id);
                    return Ok(message);
                }
                Ok(None) => Error::Protocol("the events keep stopping short".into()),
                Err(error) if error.retryable() => error,
                Err(error) => return Err(error),
            };
            // A connection that lasted was healthy but idle, so this is a new failure and the
            // backoff starts again.
            if self.connection.take().is_some() && attempt.elapsed() > LONGEST_DELAY {
                (broken_since, delay) = (None, FIRST_DELAY);
            }
            let wait = delay.max(error.api().and_then(|it| it.retry_after).unwrap_or_default());
            let broken_for = broken_since.get_or_insert_with(Instant::now).elapsed();
            if wait > RECONNECT_TIMEOUT.saturating_sub(broken_for) {
                return Err(error);
            }
            sleep(wait).await;
            delay = LONGEST_DELAY.min(delay * 2);
        }
    }

    async fn try_once(&mut self) -> Result<Option<Message>> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            None => {
                let request = (self.request)()?.header("last-event-id", &self.last_id);
                self.connection.insert(Connection::request(request).await?)
            }
        };
        loop {
            match connection.message().await? {
                Some(message) if message.event == "start" => {}
                message => return Ok(message),
            }
        }
    }
}
