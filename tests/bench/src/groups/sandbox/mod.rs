//! What Coppice adds to starting a VM and working in it.

pub mod disk;
pub mod latency;
pub mod streaming;
pub mod templates;
pub mod uploads;
