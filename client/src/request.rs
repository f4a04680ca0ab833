//! One request: sending it, retrying it, and turning an error response into an [`Error`].

use std::{sync::Arc, time::Duration};

use coppice_proto::Code;
use futures::future::BoxFuture;
use reqwest::{Body, RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};

use crate::{ApiError, Error, Result};

/// Stands in for a `Retry-After` of zero, which would otherwise make a busy loop.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);

/// Answers requests within this process.
pub(crate) type Handler =
    Arc<dyn Fn(http::Request<Body>) -> BoxFuture<'static, http::Response<Body>> + Send + Sync>;

pub(crate) struct Request {
    pub builder: RequestBuilder,
    pub handler: Option<Handler>,
    /// Whether the request is idempotent.
    pub repeatable: bool,
    pub patience: Duration,
}

impl Request {
    pub fn json(self, body: &impl Serialize) -> Self {
        Self { builder: self.builder.json(body), ..self }
    }

    pub fn body(self, body: impl Into<Body>) -> Self {
        Self { builder: self.builder.body(body), ..self }
    }

    pub fn query(self, query: &(impl Serialize + ?Sized)) -> Self {
        Self { builder: self.builder.query(query), ..self }
    }

    pub fn header(self, name: &str, value: &str) -> Self {
        Self { builder: self.builder.header(name, value), ..self }
    }

    pub async fn send_json<T: DeserializeOwned>(self) -> Result<T> {
        Ok(serde_json::from_slice(&self.send_raw().await?.bytes().await?)?)
    }

    pub async fn send(self) -> Result<()> {
        self.send_raw().await.map(drop)
    }

    pub async fn send_raw(self) -> Result<Response> {
        let Self { mut builder, handler, repeatable, patience } = self;
        let began = Instant::now();
        loop {
            // A body that is a stream cannot be sent again.
            let again = builder.try_clone();
            let response = match &handler {
                Some(handler) => handler(builder.build()?.try_into()?).await.into(),
                None => builder.send().await?,
            };
            if response.status().is_success() || response.status().is_informational() {
                return Ok(response);
            }
            let error = ApiError::read(response).await;
            let wait = error.retry_after.map(|wait| wait.max(SHORTEST_WAIT)).filter(|wait| {
                is_transient(&error, repeatable) && *wait < patience.saturating_sub(began.elapsed())
            });
            let Some((wait, again)) = wait.zip(again) else { return Err(Error::Api(error)) };
            sleep(wait).await;
            builder = again;
        }
    }
}

/// Whether the error should clear within moments, and a retry can do no harm. A full fleet or quota
/// stays full until something is deleted, perhaps by this same caller.
fn is_transient(error: &ApiError, repeatable: bool) -> bool {
    match Code::from_name(&error.code) {
        Some(Code::RateLimited | Code::NoLeader) => true,
        Some(Code::NoCapacity | Code::QuotaExceeded | Code::LimitExceeded) => false,
        _ => repeatable && error.retryable,
    }
}
