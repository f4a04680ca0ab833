//! The real scheduler and the real reconciler, under faults that a seed decides.
//!
//! ```text
//! campaign ─► a process for each seed ─► world ─┬─► nemesis: crashes, cuts, skew
//!                                               ├─► schedulers ─┐
//!                                               ├─► workers ────┼─ network
//!                                               └─► users ──────┘
//! ```
//!
//! `docs/simulation.md` says what is real, what is checked and how to read a failure.

mod campaign;
mod disk;
mod history;
mod host;
mod nemesis;
mod network;
mod plant;
mod process;
mod random;
mod roles;
mod system;
mod users;
mod volumes;
mod world;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use self::{campaign::Campaign, plant::PlantedBug};

/// A run takes seconds. One that takes this long, in real time, spins or has deadlocked.
const HANG_TIMEOUT_S: u32 = 600;

/// Runs Coppice's scheduler and reconciler under seeded faults, and checks its promises.
#[derive(Parser)]
struct Args {
    /// How many seeds to run. It stops at the first that fails
    #[arg(long, value_name = "N", default_value_t = 300, conflicts_with = "seed")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The first of those seeds
    #[arg(long, value_name = "SEED", default_value_t = 0, conflicts_with = "seed")]
    from: u64,
    /// Run this one seed, and print its history
    #[arg(long)]
    seed: Option<u64>,
    /// Go on after a seed fails
    #[arg(long, conflicts_with = "seed")]
    keep_going: bool,
    /// Plant a fault, to see that it is caught
    #[arg(long, value_name = "FAULT")]
    plant: Option<PlantedBug>,
    /// Be the process of one run, with its files in this directory
    #[arg(long, hide = true, requires = "seed")]
    inside: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Args { seeds, from, seed, keep_going, plant, inside } = Args::parse();
    let campaign = Campaign { plant, keep_going };
    match (seed, inside) {
        (None, _) => campaign.run(from..from.saturating_add(seeds)),
        (Some(seed), None) => campaign.replay(seed),
        (Some(seed), Some(dir)) => {
            nix::unistd::alarm::set(HANG_TIMEOUT_S);
            std::env::set_current_dir(dir)?;
            system::install(seed);
            history::begin();
            plant.into_iter().for_each(PlantedBug::enable);
            world::run();
            history::end()
        }
    }
}
