//! The end of a call to a worker.

use std::time::Duration;

use tokio::time::timeout;
use tonic::Streaming;

/// Lets a call that has said all it had to end by itself, with no one waiting. Dropping it would
/// reset it, and HTTP/2 peers take a run of resets for abuse.
pub fn let_finish<T: Send + 'static>(mut stream: Streaming<T>) {
    tokio::spawn(async move { drop(timeout(Duration::from_secs(1), stream.message()).await) });
}
