//! A load generator, which knows a cluster only through its HTTP API.
//!
//! ```text
//! scenario ─► run, once or as a ramp ─► report ─► page, plan
//! ```

pub mod arrivals;
mod page;
pub mod plan;
pub mod ramp;
pub mod report;
pub mod run;
pub mod scenario;
pub mod show;
