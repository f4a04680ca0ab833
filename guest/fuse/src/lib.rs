//! A volume as a FUSE filesystem, served over a connection to its host.
//!
//! ```text
//! program ─► kernel ─► session ─► filesystem ─► link ─► host
//!                                  │
//!                                  ├─ nodes: the kernel's inodes, and the files that are open
//!                                  └─ directory: a listing in progress
//! ```
//!
//! `proto/protos/volumes.proto` says what the host keeps. These rules make the whole safe:
//!
//! - **The guest holds no unwritten data.** A write returns once the host has it. So a snapshot
//!   needs only [`Mounts::flush`], and a restore only a new connection, on which the link repeats
//!   what was unanswered. The host refuses a restored guest's write to a file that has moved on.
//! - **A file is replaced whole.** Writes go to the file's handle on the host, which only this guest
//!   sees. They are published when a writer closes, syncs or renames the file.
//! - **Two versions never share a page cache.** Every open asks the host for the file's version. If
//!   that has changed while the file is open here, the new version becomes another inode in the
//!   kernel, as if it had been renamed into place. Earlier readers keep the old one.
//! - **No loss is silent.** Each write names the version that it follows, so it fails if the host
//!   has lost an earlier one. Any other change that was lost or refused fails the next `fsync`.

mod directory;
mod filesystem;
mod kernel;
mod link;
mod mounts;
mod nodes;
mod session;

pub use mounts::Mounts;

type Result<T> = std::result::Result<T, nix::errno::Errno>;

/// The time in nanoseconds, from the clock that the kernel stamps its own files with.
fn now() -> i64 {
    let now = nix::time::ClockId::CLOCK_REALTIME_COARSE.now().expect("Linux has this clock");
    kernel::nanoseconds(now.tv_sec(), now.tv_nsec())
}
