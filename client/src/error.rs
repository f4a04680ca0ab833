//! What can go wrong.

use std::time::Duration;

use coppice_proto::{Code, api::ErrorBody};
use reqwest::{Response, header::RETRY_AFTER};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server refused the request, or failed at it.
    #[error(transparent)]
    Api(ApiError),
    /// No answer came, or it broke off. The request may have had its effect.
    #[error("the request to Coppice broke off")]
    Transport(#[source] reqwest::Error),
    /// No connection could be made, so the request had no effect.
    #[error("cannot connect to Coppice; check its URL and that it is running")]
    Connect(#[source] reqwest::Error),
    /// The answer is not what the API promises.
    #[error("cannot understand Coppice's answer: {0}")]
    Protocol(String),
    /// The request could not be made.
    #[error("{0}")]
    Invalid(String),
}

/// An error that the server answered with.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ApiError {
    pub status: u16,
    /// Text, as a newer server has codes that [`Code`] lacks. It and `request_id` are empty if the
    /// answer came from something in between, such as a load balancer.
    pub code: String,
    pub message: String,
    pub request_id: String,
    pub retryable: bool,
    pub retry_after: Option<Duration>,
}

impl Error {
    /// What the server said, if it answered.
    pub fn api(&self) -> Option<&ApiError> {
        match self {
            Self::Api(error) => Some(error),
            _ => None,
        }
    }

    /// The server's code, if it is one that this build knows.
    pub fn code(&self) -> Option<Code> {
        Code::from_name(&self.api()?.code)
    }

    pub fn status(&self) -> Option<u16> {
        Some(self.api()?.status)
    }

    /// Whether the same request may succeed later. Repeat a POST only under an idempotency key.
    pub fn retryable(&self) -> bool {
        match self {
            Self::Api(error) => error.retryable,
            Self::Transport(_) | Self::Connect(_) => true,
            Self::Protocol(_) | Self::Invalid(_) => false,
        }
    }
}

impl ApiError {
    pub(crate) async fn read(response: Response) -> Self {
        let status = response.status();
        let retry_after = response.headers().get(RETRY_AFTER);
        let retry_after = retry_after.and_then(|value| value.to_str().ok()?.parse().ok());
        let error = match response.json::<ErrorBody>().await {
            Ok(body) => body.into(),
            Err(_) => Self {
                status: status.as_u16(),
                code: String::new(),
                message: format!("the server answered {status}, and not in Coppice's format"),
                request_id: String::new(),
                retryable: matches!(status.as_u16(), 408 | 429 | 502..=504),
                retry_after: None,
            },
        };
        Self { status: status.as_u16(), retry_after: retry_after.map(Duration::from_secs), ..error }
    }
}

/// An `error` event has no status of its own, so it gets the one that its code would have had.
impl From<ErrorBody> for ApiError {
    fn from(ErrorBody { code, message, request_id, retryable, .. }: ErrorBody) -> Self {
        let status = Code::from_name(&code).unwrap_or(Code::Internal).http_status();
        Self { status, code, message, request_id, retryable, retry_after: None }
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Self::Invalid(format!("cannot make the request: {cause}"))
        } else if error.is_connect() {
            Self::Connect(error)
        } else {
            Self::Transport(error)
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Protocol(error.to_string())
    }
}
