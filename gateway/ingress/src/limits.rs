//! The limits that the ingress alone enforces. `docs/api.md` lists them for users.

use std::{fs, ops::RangeInclusive, path::Path, thread::available_parallelism, time::Duration};

use procfs::{
    Current, Meminfo, ProcResult,
    process::{LimitValue, Process},
};

pub const JSON_BYTES: usize = 1 << 20;
/// A request's target and headers together.
pub const HEAD_BYTES: usize = 16 << 10;
/// The minimum rate of a body that is buffered whole, after a grace period of `body_idle_timeout`.
pub const MIN_BODY_BYTES_PER_S: u32 = 8 << 10;
pub const IDEMPOTENCY_KEY_BYTES: usize = 255;
pub const EVENT_ID_BYTES: usize = 128;
/// Concurrent requests on one HTTP/2 connection.
pub const HTTP2_STREAMS: u32 = 100;
/// Concurrent lookups of unknown API keys at the leader. They are capped because anyone can send
/// such a key.
pub const KEY_LOOKUPS: usize = 8;

pub const PAGE_ITEMS: RangeInclusive<u32> = 1..=1000;
pub const DEFAULT_PAGE_ITEMS: u32 = 100;

/// The size of a script or of one argument. This is Linux's own limit.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
pub const ARGUMENTS: usize = 16_384;
pub const PATH_BYTES: usize = 4095;
/// The parts of a path that the gateway resolves itself, with a call to the guest for each.
pub const RESOLVED_PATH_PARTS: usize = 64;
pub const USER_BYTES: usize = 256;
/// The id or name of a sandbox or a snapshot, in a query.
pub const REFERENCE_BYTES: usize = 64;

/// The patterns that one diff leaves out, and the size of each.
pub const EXCLUDE_PATTERNS: usize = 64;
pub const EXCLUDE_PATTERN_BYTES: usize = 1 << 10;
/// The steps on a page that counts their changed files, and how many of those are counted at once.
pub const COUNTED_STEPS: u32 = 100;
pub const CONCURRENT_COUNTS: usize = 2;

/// How much of stdout, and of stderr, the response to a waited command keeps.
pub const WAITED_OUTPUT_BYTES: usize = 1 << 20;

/// One message of E2B's in-sandbox protocol. `docs/e2b.md` lists this and the next four.
pub const CONNECT_MESSAGE_BYTES: usize = 4 << 20;
/// A listing that is buffered whole.
pub const LISTING_BYTES: usize = 16 << 20;
pub const FORM_FILES: usize = 10_000;
/// The total size of a file's metadata names and values. ext4 has one block for them and its own
/// bookkeeping.
pub const FILE_METADATA_BYTES: usize = 3 << 10;
/// How many sandboxes are tried for a signed URL that names none. The search is capped because
/// anyone can send such a URL.
pub const SIGNATURE_SEARCH_SANDBOXES: usize = 2000;
/// How many of a sandbox's short-lived keys are tried for a signed URL, newest first: if the URL
/// names the sandbox, and if it does not.
pub const SIGNATURE_SEARCH_KEYS: usize = 1000;
pub const UNNAMED_SIGNATURE_SEARCH_KEYS: usize = 8;

/// The limits that tests shrink, in order to reach them quickly.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    /// How many event streams, waits and transfers may be open at once.
    pub open_streams: usize,
    pub handshake_timeout: Duration,
    /// How often the certificate's files are checked for changes.
    pub certificate_poll_interval: Duration,
    /// How long to wait for an unknown API key to arrive on the watch, or for the leader to deny
    /// it.
    pub key_lookup_timeout: Duration,
    /// How far this gateway's watch may lag behind that of the gateway that signed a token.
    pub watch_lag: Duration,
    /// How long a request's headers may take to arrive, counted from the connection's start or its
    /// last response.
    pub header_timeout: Duration,
    /// How long to wait for the next chunk of a request's body.
    pub body_idle_timeout: Duration,
    /// How long a request waits for its sandbox to be running.
    pub wake_timeout: Duration,
    /// How long a request waits for a worker that refuses connections.
    pub worker_restart_timeout: Duration,
    /// How long to wait for a worker's first reply, and for each step of a transfer. The worker
    /// itself ends calls to an unresponsive agent sooner.
    pub response_timeout: Duration,
    /// How long to wait for the sandbox's record to show why an event stream broke.
    pub failure_cause_timeout: Duration,
    /// How long a timeline waits for a worker's list of the steps that it has not saved.
    pub pending_steps_timeout: Duration,
    /// How long one page of a timeline may spend counting changed files.
    pub count_timeout: Duration,
    /// The interval between keep-alive comments on an idle event stream.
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
        pending_steps_timeout: Duration::from_secs(5),
        count_timeout: Duration::from_secs(20),
        keep_alive: Duration::from_secs(15),
    };

    /// A host that cannot be measured gets the defaults.
    pub fn for_this_host() -> Self {
        let cpus = available_parallelism().map_or(1, usize::from);
        Self::for_host(cpus, memory_bytes().unwrap_or(0) >> 20, max_open_files().unwrap_or(0))
    }

    /// The defaults suit two CPUs and 4 GiB. A multiple of them must leave half of the descriptors
    /// free.
    fn for_host(cpus: usize, memory_mib: u64, open_files: u64) -> Self {
        let fit = (memory_mib / 4096).min(open_files / 2 / Self::DEFAULT.connections as u64);
        let multiple = (cpus / 2).min(usize::try_from(fit).unwrap_or(usize::MAX)).max(1);
        Self {
            connections: Self::DEFAULT.connections * multiple,
            open_streams: Self::DEFAULT.open_streams * multiple,
            ..Self::DEFAULT
        }
    }
}

/// The host's memory, or the lowest limit of a cgroup around this process.
fn memory_bytes() -> ProcResult<u64> {
    let mut lowest = Meminfo::current()?.mem_total;
    for cgroup in Process::myself()?.cgroups()?.0 {
        let (mount, file) = match cgroup.hierarchy {
            0 => ("/sys/fs/cgroup", "memory.max"),
            _ if cgroup.controllers.iter().any(|it| it == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => continue,
        };
        for dir in Path::new(&cgroup.pathname).ancestors() {
            let limit = fs::read_to_string(format!("{mount}{}/{file}", dir.display()));
            lowest = lowest.min(limit.unwrap_or_default().trim().parse().unwrap_or(u64::MAX));
        }
    }
    Ok(lowest)
}

fn max_open_files() -> ProcResult<u64> {
    Ok(match Process::myself()?.limits()?.max_open_files.soft_limit {
        LimitValue::Value(files) => files,
        LimitValue::Unlimited => u64::MAX,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_and_streams_follow_the_scarcest_of_cpus_memory_and_descriptors() {
        let limits = |cpus, memory_gib: u64, open_files| {
            let limits = Limits::for_host(cpus, memory_gib << 10, open_files);
            (limits.connections, limits.open_streams)
        };
        for (cpus, memory_gib) in [(1, 1), (2, 64), (64, 4)] {
            assert_eq!(limits(cpus, memory_gib, 524_288), (8000, 4096));
        }
        assert_eq!(limits(64, 256, 524_288), (256_000, 131_072));
        assert_eq!(limits(64, 256, 65_536), (32_000, 16_384));
    }

    #[test]
    fn this_host_can_be_measured() {
        assert!(memory_bytes().unwrap() > 0 && max_open_files().unwrap() > 0);
    }
}
