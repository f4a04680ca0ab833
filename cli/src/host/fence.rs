//! `coppice fence`: the fence's process, and the command line by which a worker starts it.

use std::path::PathBuf;

use anyhow::Result;
use coppice_worker::DaemonCommand;

#[derive(clap::Args)]
pub struct Args {
    /// The directory for the fence daemon's socket
    #[arg(long)]
    pub runtime_dir: PathBuf,
}

impl Args {
    pub fn command(&self) -> Result<DaemonCommand> {
        let arguments =
            vec!["fence".into(), "--runtime-dir".into(), self.runtime_dir.clone().into()];
        Ok(DaemonCommand { program: std::env::current_exe()?, arguments, socket: self.socket() })
    }

    fn socket(&self) -> PathBuf {
        self.runtime_dir.join("fence.sock")
    }
}

pub async fn run(args: Args) -> Result<()> {
    coppice_worker::serve_fence(&args.socket()).await?;
    // This succeeds only if the worker and the other daemons have exited too.
    _ = std::fs::remove_dir(args.runtime_dir);
    Ok(())
}
