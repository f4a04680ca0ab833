//! The limits that the ingress alone enforces. `docs/api.md` lists them for users.

use std::{ops::RangeInclusive, time::Duration};

pub const JSON_BYTES: usize = 1 << 20;
/// A request's target and headers together.
pub const HEAD_BYTES: usize = 16 << 10;
/// The least rate of a body that is read whole, once it has had `body_stall` to get going.
pub const MIN_BODY_BYTES_PER_S: u32 = 8 << 10;
pub const IDEMPOTENCY_KEY_BYTES: usize = 255;
pub const EVENT_ID_BYTES: usize = 128;
/// Requests at once on one HTTP/2 connection.
pub const HTTP2_STREAMS: u32 = 100;
/// Unknown API keys that the leader is asked about at once. Anyone can send one.
pub const KEY_LOOKUPS: usize = 8;

pub const PAGE_ITEMS: RangeInclusive<u32> = 1..=1000;
pub const DEFAULT_PAGE_ITEMS: u32 = 100;

/// A script, or one argument. Linux takes no more.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
pub const ARGUMENTS: usize = 16_384;
pub const PATH_BYTES: usize = 4095;
pub const USER_BYTES: usize = 256;

/// What a waited command's answer keeps of each of its two outputs.
pub const WAITED_OUTPUT_BYTES: usize = 1 << 20;

/// One message of E2B's in-sandbox protocol. `docs/e2b.md` lists this and the next four.
pub const CONNECT_MESSAGE_BYTES: usize = 4 << 20;
/// A list that is gathered whole.
pub const LISTING_BYTES: usize = 16 << 20;
pub const FORM_FILES: usize = 10_000;
/// Names and values together. ext4 has one block for them and its own bookkeeping.
pub const FILE_METADATA_BYTES: usize = 3 << 10;
/// The sandboxes that are tried for a signed URL that names none. Anyone can send one.
pub const SIGNATURE_SEARCH_SANDBOXES: usize = 2000;

/// The limits that tests shrink, in order to reach them quickly.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    /// Event streams, waits and transfers at once.
    pub open_streams: usize,
    pub handshake_timeout: Duration,
    /// Between looks at the certificate's files.
    pub certificate_poll_interval: Duration,
    /// For an unknown API key to arrive, or to be denied.
    pub key_lookup_timeout: Duration,
    /// For this gateway to hear what the one that signed a token knew.
    pub watch_lag: Duration,
    /// For a request's head to arrive, counted from the connection's start or its last response.
    pub header_timeout: Duration,
    /// For the next piece of a request's body to arrive.
    pub body_idle_timeout: Duration,
    /// For a sandbox to come into service for a request.
    pub wake_timeout: Duration,
    /// For a worker that takes no connections to be back.
    pub worker_restart_timeout: Duration,
    /// For a worker's first answer, and each step of a transfer. It ends calls to a silent agent sooner by itself.
    pub response_timeout: Duration,
    /// For the cause of a broken event stream to reach the sandbox's record.
    pub failure_cause_timeout: Duration,
    /// Between comments on a quiet event stream.
    pub keep_alive: Duration,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        connections: 8000,
        open_streams: 4096,
        handshake_timeout: Duration::from_secs(10),
        certificate_poll_interval: Duration::from_secs(5),
        key_lookup_timeout: Duration::from_secs(3),
        watch_lag: Duration::from_secs(1),
        header_timeout: Duration::from_secs(30),
        body_idle_timeout: Duration::from_secs(60),
        wake_timeout: Duration::from_secs(60),
        worker_restart_timeout: Duration::from_secs(20),
        response_timeout: Duration::from_secs(300),
        failure_cause_timeout: Duration::from_secs(3),
        keep_alive: Duration::from_secs(15),
    };
}
