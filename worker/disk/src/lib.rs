//! Reads a guest's disk without its VM.
//!
//! ```text
//! Image ──► ext4::Filesystem ──► files::Files    stat, list, read and archive, as the agent has them
//! (bytes)   (with its journal) └► diff            what changed between two disks
//! ```
//!
//! The guest wrote every byte, so all of it is hostile. The code is safe Rust, it bounds its memory
//! and work whatever the disk claims, and the worker runs it only in the confined process of
//! `server`.

#![forbid(unsafe_code)]

pub mod diff;
mod error;
pub mod ext4;
pub mod files;
#[doc(hidden)]
pub mod fuzzing;
mod image;
pub mod server;
#[cfg(test)]
mod testing;

pub use error::{Error, Result};
pub use image::Image;
