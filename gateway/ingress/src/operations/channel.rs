//! gRPC connections to the other roles.

use std::time::Duration;

use coppice_proto::{Code, Result};
use tokio::time::timeout;
use tonic::{
    Streaming,
    transport::{Channel, Endpoint},
};

use crate::limits::Limits;

/// What one stream can have waiting here when its client stops reading.
const STREAM_WINDOW: u32 = 256 << 10;
/// The most that HTTP/2 allows. It is credit, and reserves no memory.
const CONNECTION_WINDOW: u32 = u32::MAX >> 1;

// A client's connection makes one call at a time. Were they all to stall, there would be credit
// left, so no stream ever waits for another.
const _: () =
    assert!(Limits::DEFAULT.connections * (STREAM_WINDOW as usize) < CONNECTION_WINDOW as usize);

/// Connects when first used, and again after a break.
pub fn to(endpoint: &str) -> Result<Channel> {
    let endpoint = Endpoint::from_shared(endpoint.to_owned())
        .map_err(|error| Code::Internal.because(format!("{endpoint:?} is no endpoint: {error}")))?;
    Ok(endpoint
        .connect_timeout(Duration::from_secs(10))
        .tcp_nodelay(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        // Clients hang up all the time, and frames that cross our resets must not add up to a
        // reason for closing the connection.
        .http2_max_local_error_reset_streams(None)
        // Streams have no deadline, so pings are what ends those to a machine that has vanished.
        .http2_keep_alive_interval(Duration::from_secs(15))
        .keep_alive_timeout(Duration::from_secs(45))
        .connect_lazy())
}

/// Lets a call that has said all it had to end by itself, with no one waiting. Dropping it would
/// reset it, and HTTP/2 peers take a run of resets for abuse.
pub fn let_finish<T: Send + 'static>(mut stream: Streaming<T>) {
    tokio::spawn(async move { drop(timeout(Duration::from_secs(1), stream.message()).await) });
}
