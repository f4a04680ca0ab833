//! Load for a cluster, and simulated workers to carry it.
//!
//! The generator knows a cluster only through its HTTP API.
//!
//! ```text
//! scenario ─► run, once or as a ramp ─► report ─► page, plan
//! ```
//!
//! A simulated worker has no VMs, and finishes each operation at once. All else is real: its
//! certificate, its connections, its calls, and the small images that it uploads.

pub mod arrivals;
mod builds;
mod crew;
mod images;
mod page;
pub mod plan;
pub mod ramp;
pub mod report;
pub mod run;
pub mod scenario;
pub mod show;
mod worker;

pub use self::{
    builds::Builds,
    crew::{Crew, CrewConfig},
    images::Shelf,
};
