//! Server-sent events, and a command's in that form.

use std::time::Duration;

use async_stream::stream;
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{Event, KeepAlive},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_proto::{
    Result,
    api::{ErrorBody, Gap, Output},
};
use futures::stream::BoxStream;
use http::{HeaderMap, header::ACCEPT};
use serde::Serialize;

use crate::{
    service::{CommandEvent, CommandStream, EventId},
    web::RequestId,
};

pub fn is_requested(headers: &HeaderMap) -> bool {
    let mut accepted = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    accepted.any(|types| types.to_ascii_lowercase().contains("text/event-stream"))
}

pub fn last_command_event(headers: &HeaderMap) -> Result<Option<EventId>> {
    last_event_id(headers).map(|id| id.parse()).transpose()
}

pub fn last_event_id(headers: &HeaderMap) -> Option<String> {
    let given = headers.get("last-event-id").filter(|value| !value.is_empty());
    given.map(|value| String::from_utf8_lossy(value.as_bytes()).into())
}

pub fn send(mut events: CommandStream, request: RequestId, keep_alive: Duration) -> Response {
    let all = stream! {
        yield event("start", events.id(), events.command());
        loop {
            let next_event = events.next().await;
            let id = events.id();
            match next_event {
                Ok(CommandEvent::Stdout(bytes)) => yield event("stdout", id, &output(&bytes)),
                Ok(CommandEvent::Stderr(bytes)) => yield event("stderr", id, &output(&bytes)),
                Ok(CommandEvent::Gap(bytes)) => yield event("gap", id, &Gap { bytes }),
                Ok(CommandEvent::Exit(exit)) => {
                    events.close();
                    yield event("exit", id, &exit);
                    break;
                }
                Err(error) => {
                    tracing::debug!(request_id = %request, %error, "an event stream broke");
                    yield event("error", id, &ErrorBody::new(error, request.to_string()));
                    break;
                }
            }
        }
    };
    respond(Box::pin(all), keep_alive)
}

pub fn respond(
    all: BoxStream<'static, serde_json::Result<Event>>,
    keep_alive: Duration,
) -> Response {
    let body = Sse::new(all).keep_alive(KeepAlive::new().interval(keep_alive));
    // nginx would otherwise hold events back until it has a buffer full.
    ([("x-accel-buffering", "no")], body).into_response()
}

pub fn event(name: &str, id: impl ToString, data: &impl Serialize) -> serde_json::Result<Event> {
    Ok(Event::default().event(name).id(id.to_string()).data(serde_json::to_string(data)?))
}

fn output(bytes: &[u8]) -> Output {
    match str::from_utf8(bytes) {
        Ok(text) => Output::Text { text: text.to_owned() },
        Err(_) => Output::Binary { base64: BASE64_STANDARD.encode(bytes) },
    }
}
