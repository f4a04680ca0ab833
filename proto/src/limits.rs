//! The limits that more than one role must agree on. The manual lists them all.

use std::ops::RangeInclusive;

pub const VCPUS: RangeInclusive<u32> = 1..=32;
pub const MEMORY_MIB: RangeInclusive<u32> = 128..=262_144;
/// The minimum is the size of the `base` template's filesystem.
pub const DISK_MIB: RangeInclusive<u32> = 1024..=1_048_576;

/// Copies made by one branch.
pub const BRANCH_COUNT: RangeInclusive<u32> = 1..=100;

/// Steps that a sandbox keeps.
pub const TIMELINE: RangeInclusive<u32> = 1..=1000;
/// The seconds for which a deleted sandbox's history may be kept.
pub const HISTORY_S: RangeInclusive<u32> = 1..=365 * 86_400;

/// Labels on one sandbox or snapshot.
pub const LABELS: usize = 64;
/// The names and values of one environment together.
pub const ENV_BYTES: usize = 64 << 10;

/// Public ports of one sandbox.
pub const PUBLIC_PORTS: usize = 64;

/// API keys of one tenant, not counting the short-lived ones.
pub const KEYS: usize = 1000;
/// A key is short-lived if it is for one sandbox, and lasts at most this many seconds.
pub const SHORT_LIVED_KEY_S: u32 = 86_400;
/// Short-lived keys of one tenant, and the keys that descend from one of them.
pub const SHORT_LIVED_KEYS: usize = 200_000;
pub const SHORT_LIVED_DESCENDANTS: usize = 100;
/// The ancestors of one key.
pub const KEY_DEPTH: usize = 8;
/// The names and values of the labels that limit one key.
pub const KEY_LABEL_BYTES: usize = 1024;
/// The volumes that are granted to one key.
pub const KEY_VOLUMES: usize = 16;
/// The seconds for which a share link may last.
pub const SHARE_S: RangeInclusive<u32> = 1..=30 * 86_400;

/// Volumes of one tenant, and versions of one volume.
pub const VOLUMES: usize = 10_000;
pub const VOLUME_VERSIONS: usize = 1000;
/// What each name in a volume counts against the quota, so that empty files are not free.
pub const VOLUME_ENTRY_BYTES: u64 = 512;
/// Mounts of one sandbox, and the length of a mount's path.
pub const MOUNTS: usize = 8;
pub const MOUNT_PATH_BYTES: usize = 256;

/// Warm pools in a cluster, and the VMs in one.
pub const POOLS: usize = 64;
pub const POOL_TARGET: RangeInclusive<u32> = 0..=10_000;

/// The seconds that a build, or the readiness check in it, may be given.
pub const BUILD_S: RangeInclusive<u32> = 1..=18_000;
pub const DEFAULT_BUILD_S: u32 = 3600;
pub const DEFAULT_READY_S: u32 = 120;
/// What a build's log keeps of its steps' output, counting [`LOG_LINE_COST`] more for each line.
pub const BUILD_OUTPUT_BYTES: usize = 2 << 20;
pub const LOG_LINE_COST: usize = 32;

/// Output or file data in one message.
pub const CHUNK_BYTES: usize = 64 << 10;
/// Any one message to or from an agent.
pub const AGENT_MESSAGE_BYTES: usize = 2 << 20;

/// Commands running at once in one sandbox.
pub const RUNNING_COMMANDS: usize = 128;
/// Ended commands that a sandbox remembers.
pub const ENDED_COMMANDS: usize = 1024;
/// Output kept for replay, of one command and of a whole sandbox.
pub const COMMAND_LOG_BYTES: usize = 8 << 20;
pub const SANDBOX_LOG_BYTES: usize = 24 << 20;
/// Requests and streams open at once into one sandbox.
pub const OPEN_CALLS: usize = 256;

/// The items in a page of usage. It can hold every hour of the longest range.
pub const USAGE_PAGE_ITEMS: u32 = 10_000;
/// The measurements in one report of a worker's. Each takes a moment of the ledger's lock.
pub const MEASUREMENTS_PER_REPORT: usize = 256;
