//! The components that talk to workers, and that move sandboxes between them.

pub mod authorize;
pub mod drain;
pub mod liveness;
pub mod pools;
pub mod reclaim;
pub mod rescheduler;
pub mod sessions;
pub mod status;
