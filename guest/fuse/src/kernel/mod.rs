//! The kernel's side: `/dev/fuse`, and the messages of FUSE 7.31 as `linux/fuse.h` lays them out.

mod device;
mod reply;
mod request;

pub use self::{
    device::Device,
    reply::{Entry, Reply, put_directory_entry},
    request::{Operation, Request},
};

/// The kernel's name for one of its inodes.
pub type NodeId = u64;
pub const ROOT_NODE: NodeId = 1;

/// The most data in one read or write. The kernel splits longer ones.
const MAX_DATA: u32 = 256 << 10;
const NANOSECONDS: i64 = 1_000_000_000;

/// A time before 1678 or after 2262 becomes the nearest that fits.
pub fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.saturating_mul(NANOSECONDS).saturating_add(fraction)
}
