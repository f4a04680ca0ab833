//! The host's filesystem, driven as a guest drives it but with no mount.

mod bucket;
mod connection;
mod costs;
mod faults;
mod files;
mod filesystem;
mod fixture;
mod histories;
mod model;
mod sample;
mod sharing;
mod snapshots;
