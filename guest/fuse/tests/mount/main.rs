//! The filesystem on a real mount, over the host's real server and a store in memory. Each test has
//! a mount namespace of its own, so they need root and `/dev/fuse`.

mod harness;
mod posix;
mod programs;
mod restores;
mod sharing;
