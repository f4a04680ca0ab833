//! Workers without VMs, for the benchmarks and the simulation.
//!
//! A simulated worker finishes each operation at once. Everything else is real: its certificate,
//! its connections, its calls, and the small images that it uploads.

mod builds;
mod commands;
mod fleet;
mod images;
mod worker;

pub use self::{
    builds::InstantBuilder,
    fleet::{SimulatedWorkers, SimulatedWorkersConfig},
    images::SnapshotStore,
};
