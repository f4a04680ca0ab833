//! Templates and their builds.
//!
//! ```text
//! request ─► builds (a worker makes the disk) ─► prepare (and boots it) ─► tags move
//!              │        ▲                           ▲
//!           log_buffer  files               a create at a new size, or of a built-in
//! ```

pub mod builds;
mod built_in;
pub mod catalog;
pub mod files;
mod log_buffer;
pub mod prepare;
mod request;
pub mod version;
