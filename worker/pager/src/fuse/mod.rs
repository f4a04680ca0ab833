//! A FUSE server that another process can take over at any instant.
//!
//! ```text
//! kernel ─► queue ─► session's thread ─► filesystem ─┬─► reply at once
//!                    reads into the journal          └─► copy in the journal, task, reply
//! ```
//!
//! The kernel hands out each request once, and its caller then waits for the reply for as long as
//! any process holds the queue. A successor answers what its predecessor left:
//!
//! - The kernel copies each request straight into the journal, which is shared memory. It stays
//!   there until after its reply, so no unanswered request is ever missing.
//! - The successor replays only the requests that the kernel says it still awaits. Their callers
//!   have not returned, so no write is replayed over one that was made after it.
//! - Every request gives the same result if it is carried out twice.

mod journal;
pub mod protocol;
mod queue;
mod session;

pub use self::{
    queue::Queue,
    session::{Reply, serve},
};
