//! `coppice disk-reader`: the process that parses a stored disk, and the command line by which a
//! worker starts it.

use std::path::PathBuf;

use anyhow::Result;
use coppice_worker::ReaderCommand;

#[derive(clap::Args)]
pub struct Args {
    /// An empty directory, which becomes the process's root
    root: PathBuf,
}

/// The link leads to the worker's own binary even after an upgrade has replaced the file, so the
/// two always speak the same protocol.
pub fn command() -> ReaderCommand {
    ReaderCommand { program: "/proc/self/exe".into(), arguments: vec!["disk-reader".into()] }
}

pub fn run(args: &Args) -> Result<()> {
    coppice_worker::serve_disk_reader(&args.root)
}
