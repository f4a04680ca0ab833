//! Signs requests to a customer's bucket, and repeats them while it is away.
//!
//! The tenant chooses the endpoint, so it is as hostile as a guest. Every connection obeys a guest's
//! address rules, and the number of requests and each response's size and time are bounded.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_egress::HttpClient;
use coppice_proto::cluster::{CustomerBucket, SecretValue};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::Result;
use crate::Errno;

const REQUESTS_AT_ONCE: usize = 16;
const RESPONSE_BYTES: usize = 2 << 20;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// A guest sees only an errno, so the cause of a refusal is shown for this long.
const REFUSAL_SHOWN_FOR: Duration = Duration::from_secs(30);

pub(super) struct Transport {
    bucket: CustomerBucket,
    region: String,
    http: HttpClient,
    /// `None` sends unsigned requests. The error says why there are no usable keys.
    keys: Mutex<Result<Option<Arc<AwsCredential>>, String>>,
    permits: Semaphore,
    /// The latest failure, and until when it is shown unless a request succeeds first.
    failure: Mutex<Option<(String, Instant)>>,
}

enum Failure {
    /// Waiting may cure it.
    Outage(String),
    Refusal(Errno, String),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorBody {
    code: String,
}

impl Transport {
    pub fn new(bucket: CustomerBucket, region: String, http: HttpClient) -> Self {
        let (keys, permits) = (Ok(None).into(), Semaphore::new(REQUESTS_AT_ONCE));
        Self { bucket, region, http, keys, permits, failure: Mutex::default() }
    }

    pub fn set_secret(&self, secret: Option<&SecretValue>) {
        *self.keys.lock() = match (&self.bucket.secret, secret) {
            (None, _) => Ok(None),
            (Some(name), None) => Err(format!("the secret `{name}` does not exist")),
            (Some(_), Some(secret)) => match self.bucket.keys(secret) {
                Ok(keys) => Ok(Some(Arc::new(AwsCredential {
                    key_id: keys.access_key_id,
                    secret_key: keys.secret_access_key,
                    token: keys.session_token,
                }))),
                Err(error) => Err(error.message),
            },
        };
    }

    pub fn failure(&self) -> Option<String> {
        let failure = self.failure.lock().clone();
        failure.filter(|(_, until)| Instant::now() < *until).map(|(cause, _)| cause)
    }

    /// Returns a successful response. A missing object gives `ENOENT`, and a condition that does not
    /// hold `ESTALE`. `limit` is the time for each attempt.
    pub async fn send(&self, request: Request<Bytes>, limit: Duration) -> Result<Response<Bytes>> {
        let _permit = self.permits.acquire().await;
        let mut delay = FIRST_RETRY;
        loop {
            let late = |_| Err(Failure::Outage(format!("no answer came in {limit:?}")));
            match timeout(limit, self.attempt(request.clone())).await.unwrap_or_else(late) {
                Ok(outcome) => {
                    *self.failure.lock() = None;
                    return outcome;
                }
                Err(Failure::Refusal(errno, cause)) => return Err(self.refuse(errno, &cause)),
                Err(Failure::Outage(cause)) => self.show(&cause, delay + limit),
            }
            sleep(delay).await;
            delay = LONGEST_RETRY.min(delay * 2);
        }
    }

    /// Shows why a call fails with `errno`, and returns that.
    pub fn refuse(&self, errno: Errno, cause: &str) -> Errno {
        self.show(cause, REFUSAL_SHOWN_FOR);
        errno
    }

    fn show(&self, cause: &str, time: Duration) {
        let cause = format!("{}: {cause:.300}", self.bucket.url).replace(char::is_control, " ");
        *self.failure.lock() = Some((cause, Instant::now() + time));
    }

    async fn attempt(&self, request: Request<Bytes>) -> Result<Result<Response<Bytes>>, Failure> {
        let is_get = request.method() == Method::GET;
        let mut request = request.map(Into::into);
        let keys = self.keys.lock().clone().map_err(|why| Failure::Refusal(Errno::EACCES, why))?;
        if let Some(keys) = keys {
            // TLS protects the body already, so hashing it would only cost time.
            AwsAuthorizer::new(&keys, "s3", &self.region)
                .with_sign_payload(request.uri().scheme_str() != Some("https"))
                .try_authorize(&mut request, None)
                .map_err(|error| Failure::Refusal(Errno::EIO, error.to_string()))?;
        }
        let response = self.http.send(request).await.map_err(|error| match error.is_refusal() {
            true => Failure::Refusal(Errno::EACCES, format!("the endpoint is refused: {error}")),
            false => Failure::Outage(error.to_string()),
        })?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, RESPONSE_BYTES).collect().await.map_err(|error| {
            match error.is::<LengthLimitError>() {
                true => Failure::Refusal(Errno::EIO, "an answer is too long".into()),
                false => Failure::Outage(error.to_string()),
            }
        })?;
        let response = Response::from_parts(head, body.to_bytes());
        // A copy, and the end of an upload, can fail after their 200 has been sent.
        let may_be_error = !is_get || !response.status().is_success();
        let error = may_be_error.then(|| quick_xml::de::from_reader(&response.body()[..]).ok());
        let code = error.flatten().map(|error: ErrorBody| error.code).unwrap_or_default();
        classify(response.status(), &code).map(|outcome| outcome.map(|()| response))
    }
}

/// The inner error is an ordinary answer about an object. `code` is S3's name for an error.
fn classify(status: StatusCode, code: &str) -> Result<Result<()>, Failure> {
    let cause = || format!("it answered {status} {code}").trim_end().to_owned();
    match (status.as_u16(), code) {
        (200..300, "") => Ok(Ok(())),
        (404, "" | "NoSuchKey") => Ok(Err(Errno::ENOENT)),
        (412 | 416, _) | (_, "PreconditionFailed") => Ok(Err(Errno::ESTALE)),
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => {
            Err(Failure::Refusal(Errno::EACCES, cause()))
        }
        (507, _) => Err(Failure::Refusal(Errno::ENOSPC, cause())),
        (408 | 429 | 500 | 502.., _)
        | (_, "InternalError" | "SlowDown" | "RequestTimeout" | "ConditionalRequestConflict") => {
            Err(Failure::Outage(cause()))
        }
        _ => Err(Failure::Refusal(Errno::EIO, cause())),
    }
}
