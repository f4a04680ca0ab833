//! `coppice pager`: the pager's process, and the command line by which a worker starts it.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::Result;
use coppice_storage::{CacheConfig, StoreConfig};
use coppice_worker::DaemonCommand;

#[derive(clap::Args)]
pub struct Args {
    /// Takes its socket and its mount
    #[arg(long)]
    pub runtime_dir: PathBuf,
    #[arg(long)]
    pub store: String,
    #[arg(long)]
    pub chunk_cache: PathBuf,
    #[arg(long)]
    pub chunk_cache_mib: u32,
}

impl Args {
    pub fn command(self) -> Result<DaemonCommand> {
        let socket = socket(&self.runtime_dir);
        let options: [(_, OsString); 4] = [
            ("--runtime-dir", self.runtime_dir.into()),
            ("--store", self.store.into()),
            ("--chunk-cache", self.chunk_cache.into()),
            ("--chunk-cache-mib", self.chunk_cache_mib.to_string().into()),
        ];
        let options = options.into_iter().flat_map(|(name, value)| [name.into(), value]);
        let arguments = [OsString::from("pager")].into_iter().chain(options).collect();
        Ok(DaemonCommand { program: std::env::current_exe()?, arguments, socket })
    }
}

pub async fn run(args: Args) -> Result<()> {
    // The worker relays its metrics, and may be given a port after this has started.
    coppice_telemetry::start_metering();
    let mut store = StoreConfig::from_env(args.store)?;
    let max_bytes = u64::from(args.chunk_cache_mib) << 20;
    store.cache = Some(CacheConfig { dir: args.chunk_cache, max_bytes });
    let (socket, mount) = (socket(&args.runtime_dir), args.runtime_dir.join("images"));
    coppice_pager::serve(coppice_pager::Config { socket, mount: mount.clone(), store }).await?;
    // The second goes only if the worker has gone too.
    _ = std::fs::remove_dir(mount);
    _ = std::fs::remove_dir(args.runtime_dir);
    Ok(())
}

fn socket(runtime_dir: &Path) -> PathBuf {
    runtime_dir.join("pager.sock")
}
