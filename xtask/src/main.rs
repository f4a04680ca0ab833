//! The project's tasks. They drive the `coppice` binary as a user would, and link none of it.

mod bench;
mod checks;
mod demo;
mod dev;
mod e2b_sdks;
mod host;
mod install_tests;
mod lab;
mod node;
mod playbooks;
mod process;
mod projects;
mod release;
mod root;
mod s3_servers;
mod system;
mod test_images;
mod tools;
mod workspace;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::{
    dev::Seed,
    process::Run,
    system::{Depth, Selection},
    workspace::Binaries,
};

/// The project's tasks. Each installs what it lacks, and asks for root only where it must.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show Coppice at work on real microVMs
    Demo {
        #[command(flatten)]
        binaries: Binaries,
    },
    /// Run three schedulers, two workers, two gateways, HAProxy and SeaweedFS until Ctrl-C
    Fleet {
        #[command(flatten)]
        binaries: Binaries,
        /// The directory for the file `env`, and for each node's settings, log, pid and data
        #[arg(long, value_name = "DIR")]
        dir: PathBuf,
    },
    /// Check format and lints, and run the tests on QEMU and on Firecracker
    Test {
        #[command(flatten)]
        depth: Depth,
    },
    /// Check format and lints only
    Lint,
    /// Run the system tests on emulated QEMU
    System {
        #[command(flatten)]
        binaries: Binaries,
        #[command(flatten)]
        depth: Depth,
        /// A filter on test names; after `--`, any arguments of the test harness
        filter: Vec<String>,
    },
    /// Run the system tests on Firecracker, inside an emulated lab VM
    Lab {
        #[command(flatten)]
        binaries: Binaries,
        #[command(flatten)]
        depth: Depth,
        #[command(flatten)]
        options: lab::Options,
        /// A filter on test names; after `--`, any arguments of the test harness
        filter: Vec<String>,
    },
    /// Run the playbooks over SSH, against containers and the lab VM
    Ansible {
        #[command(flatten)]
        binaries: Binaries,
        /// A file of tests/ansible; after `--`, any arguments of pytest
        filter: Vec<String>,
    },
    /// Run the seeded simulation of schedulers and workers
    #[command(disable_help_flag = true)]
    Simulate {
        /// As in `--seeds 10000` or `--seed 42`; `--help` lists them
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Install Coppice and its SDKs in each supported way, and run a sandbox with each result
    InstallTest,
    /// Build the release archive in target/dist
    Release,
    /// Measure a release build against its baselines
    Bench {
        #[command(flatten)]
        binaries: Binaries,
        #[command(flatten)]
        options: bench::Options,
    },
}

impl Task {
    fn run(self) -> Result<()> {
        process::catch_interrupts()?;
        match self {
            Self::Demo { binaries } => demo::run(&binaries),
            Self::Fleet { binaries, dir } => {
                system::fleet(&binaries.product_with("coppice-tests", "fleet")?, &dir)
            }
            Self::Test { depth } => checks::all(depth),
            Self::Lint => checks::lint(),
            Self::System { binaries, depth, filter } => {
                system::on_qemu(&binaries.for_tests()?, None, depth, Selection::All, |tests| {
                    tests.args(system::harness_arguments(2, &filter)).run()
                })
            }
            Self::Lab { binaries, depth, options, filter } => {
                let bin = binaries.for_tests()?;
                lab::run(&bin, &Seed::prepare(&bin)?, depth, &options, &filter)
            }
            Self::Ansible { binaries, filter } => playbooks::test(&binaries.for_tests()?, &filter),
            Self::Simulate { arguments } => {
                checks::simulate(&Binaries::default().simulation()?, &arguments)
            }
            Self::InstallTest => install_tests::run(),
            Self::Release => release::archive().map(|path| println!("{}", path.display())),
            Self::Bench { binaries, options } => bench::run(&binaries, &options),
        }
    }
}

fn main() -> ExitCode {
    match Task::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if process::interrupted() => {
            eprintln!("Interrupted.");
            ExitCode::from(130)
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
