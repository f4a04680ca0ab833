//! Sends requests to receivers, under the address rules that guests have.

use std::time::Duration;

use bytes::Bytes;
use coppice_egress::HttpClient;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use tokio::time::{Instant, timeout_at};

/// The time for a whole attempt, from the lookup to the response.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
/// A response is read only so that its connection can be used again.
const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// Returns the receiver's status, or why it gave none. Nothing else of its response is kept.
pub async fn send(client: &HttpClient, request: Request<Bytes>) -> Result<StatusCode, String> {
    let deadline = Instant::now() + ATTEMPT_TIMEOUT;
    let response = timeout_at(deadline, client.send(request.map(Full::new))).await;
    let response = response.map_err(|_| format!("no answer came in {ATTEMPT_TIMEOUT:?}"))?;
    let (head, body) = response.map_err(|why| format!("{:.200}", why.to_string()))?.into_parts();
    _ = timeout_at(deadline, Limited::new(body, MAX_RESPONSE_BYTES).collect()).await;
    Ok(head.status)
}
