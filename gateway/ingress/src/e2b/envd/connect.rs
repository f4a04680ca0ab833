//! The Connect protocol with JSON: a call's request, its deadline, and its stream of answers.

use std::{future::pending, mem, pin::pin, time::Duration};

use async_stream::stream;
use axum::{
    body::Body,
    extract::{FromRequest, Request},
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use coppice_proto::{Code, Error, Result};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http::{HeaderMap, header::CONTENT_TYPE};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::{EnvdContext, frames};
use crate::{
    e2b::errors::{connect_error, crash_error, is_not_running},
    limits::CONNECT_MESSAGE_BYTES,
    service::invalid,
    web::{ApiError, ApiResult, body_stream, parse_json, read_body, with_min_rate},
};

const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";

/// A call with one message each way.
pub struct Unary<T>(pub EnvdContext, pub T);

/// A call that is answered with a stream.
pub struct Call {
    pub context: EnvdContext,
    pub timeout: Option<Duration>,
    deadline: Deadline,
    keep_alive: Duration,
    body: BoxStream<'static, Result<Bytes>>,
    decoder: frames::Decoder,
}

#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

/// Enforces a call's deadline until its response begins. After that, a stream enforces it itself.
pub async fn within_deadline(mut request: Request, next: Next) -> ApiResult<Response> {
    let deadline = Deadline(timeout(request.headers())?.map(|timeout| Instant::now() + timeout));
    request.extensions_mut().insert(deadline);
    tokio::select! {
        response = next.run(request) => Ok(response),
        error = deadline.expired() => Err(error.into()),
    }
}

pub fn deadline_exceeded() -> Error {
    Code::RequestTimeout.because("the call's time ran out")
}

impl Deadline {
    async fn expired(self) -> Error {
        match self.0 {
            Some(deadline) => sleep_until(deadline).await,
            None => pending().await,
        }
        deadline_exceeded()
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Unary<T> {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, _: &S) -> ApiResult<Self> {
        let (context, _) = open(&mut request, UNARY)?;
        let stall = context.services.limits.body_idle_timeout;
        let body = read_body(request.into_body(), CONNECT_MESSAGE_BYTES, stall).await?;
        Ok(Self(context, parse_json(&body)?))
    }
}

impl<S: Sync> FromRequest<S> for Call {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, _: &S) -> ApiResult<Self> {
        let (context, deadline) = open(&mut request, STREAMING)?;
        let (limits, timeout) = (context.services.limits, timeout(request.headers())?);
        let requested_interval =
            number(request.headers(), "keepalive-ping-interval")?.map(Duration::from_secs);
        // The interval is capped at that of native streams, so one idle timeout on the load
        // balancer suits both.
        let keep_alive = requested_interval
            .filter(|it| !it.is_zero())
            .unwrap_or(Duration::MAX)
            .min(limits.keep_alive);
        let body = body_stream(request.into_body(), limits.body_idle_timeout).fuse().boxed();
        Ok(Self {
            context,
            timeout,
            deadline,
            keep_alive,
            body,
            decoder: frames::Decoder::default(),
        })
    }
}

impl Call {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(message) = self.decoder.next()? {
                return parse_json(&message).map(Some);
            }
            match self.body.try_next().await? {
                Some(chunk) => self.decoder.push(&chunk),
                None => return self.decoder.finish().map(|()| None),
            }
        }
    }

    /// Reads the request of a method that takes exactly one message.
    pub async fn single_message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let body = mem::replace(&mut self.body, futures::stream::empty().boxed());
        self.body = with_min_rate(body, self.context.services.limits.body_idle_timeout).boxed();
        match (self.next().await?, self.next::<serde::de::IgnoredAny>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(invalid("this method takes exactly one message")),
        }
    }

    /// Sends the messages, and `keepalive` whenever they pause. A sandbox that is not running
    /// at the start is a 502, as clients expect.
    pub fn respond(
        self,
        messages: Result<BoxStream<'static, Result<Value>>>,
        keepalive: Value,
    ) -> ApiResult<Response> {
        let messages = match messages {
            Err(error) if is_not_running(&error) => return Err(error.into()),
            messages => futures::stream::iter([messages]).try_flatten(),
        };
        let Self { context, deadline, keep_alive, .. } = self;
        let frames = stream! {
            let (mut messages, mut ended) = (pin!(messages), pin!(context.caller.ended()));
            let last = loop {
                let next = tokio::select! {
                    biased;
                    error = &mut ended => Some(Err(error)),
                    error = deadline.expired() => Some(Err(error)),
                    next = messages.next() => next,
                    () = sleep(keep_alive) => Some(Ok(keepalive.clone())),
                };
                match next {
                    Some(Ok(message)) => yield Ok(frames::message(&message)),
                    Some(Err(error)) => break trailer(&context, error).await,
                    None => break Ok(json!({})),
                }
            };
            yield last.map(|trailer| frames::end(&trailer));
        };
        Ok(([(CONTENT_TYPE, STREAMING)], Body::from_stream(frames)).into_response())
    }
}

pub fn is_stream(response: &Response) -> bool {
    response.headers().get(CONTENT_TYPE).is_some_and(|given| given == STREAMING)
}

/// The last frame of a stream that failed. A sandbox that was killed or paused gets none, since
/// clients expect a broken stream for that.
async fn trailer(context: &EnvdContext, error: Error) -> Result<Value> {
    let (EnvdContext { services, caller, .. }, was) = (context, context.record());
    let error = match error.code {
        Code::SandboxFailed | Code::WorkerUnreachable | Code::AgentUnresponsive => {
            services.agents.wait_for_cause(caller, was).await.unwrap_or(error)
        }
        _ => services.agents.explain_eviction(caller, was, error).await,
    };
    match error.code {
        Code::SandboxFailed => Ok(json!({"error": crash_error(error)})),
        Code::SandboxPaused | Code::SandboxSuspended => Err(error),
        Code::NotFound if context.locate().await?.is_none() => Err(error),
        _ => Ok(json!({"error": connect_error(error)})),
    }
}

fn open(request: &mut Request, content_type: &str) -> Result<(EnvdContext, Deadline)> {
    let given = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    if given.and_then(|given| given.split(';').next()) != Some(content_type) {
        return Err(invalid(format!("this method takes the content type {content_type}")));
    }
    let extensions = request.extensions_mut();
    let context = extensions.remove().zip(extensions.remove());
    context.ok_or_else(|| Code::Internal.because("this method has no gate"))
}

fn timeout(headers: &HeaderMap) -> Result<Option<Duration>> {
    Ok(number(headers, "connect-timeout-ms")?.filter(|&ms| ms > 0).map(Duration::from_millis))
}

/// Parses a header of at most ten digits, which is the protocol's limit for a timeout.
fn number(headers: &HeaderMap, name: &str) -> Result<Option<u64>> {
    let parse = |value: &http::HeaderValue| {
        let number =
            value.to_str().ok().filter(|text| text.len() <= 10).and_then(|it| it.parse().ok());
        number.ok_or_else(|| invalid(format!("the header `{name}` must be a whole number")))
    };
    headers.get(name).map(parse).transpose()
}
