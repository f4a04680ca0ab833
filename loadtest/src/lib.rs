//! Load for a cluster, and simulated workers to carry it.
//!
//! A simulated worker has no VMs, and finishes each operation at once. All else is real: its
//! certificate, its connections, its calls, and the small images that it uploads.

mod builds;
mod crew;
mod images;
mod worker;

pub use self::{
    builds::Builds,
    crew::{Crew, CrewConfig},
    images::Shelf,
};
