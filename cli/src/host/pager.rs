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
    /// The directory for the pager's socket and mount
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
    let store = store_config(&args.store, args.chunk_cache, args.chunk_cache_mib)?;
    let (socket, mount) = (socket(&args.runtime_dir), args.runtime_dir.join("images"));
    coppice_pager::serve(coppice_pager::Config { socket, mount: mount.clone(), store }).await?;
    // The runtime directory is removed only if the worker has exited too.
    _ = std::fs::remove_dir(mount);
    _ = std::fs::remove_dir(args.runtime_dir);
    Ok(())
}

/// A tenth of the cache is for what the worker uploads, unless the store is on this host anyway.
pub fn store_config(url: &str, dir: PathBuf, mib: u32) -> coppice_storage::Result<StoreConfig> {
    let all = u64::from(mib) << 20;
    let upload_cache = CacheConfig { dir: dir.join("sent"), max_bytes: all / 10 };
    let upload_cache = url.starts_with("s3:").then_some(upload_cache);
    let max_bytes = all - upload_cache.as_ref().map_or(0, |upload_cache| upload_cache.max_bytes);
    Ok(StoreConfig {
        cache: Some(CacheConfig { dir, max_bytes }),
        upload_cache,
        ..coppice_worker::size_store(StoreConfig::from_env(url)?)
    })
}

fn socket(runtime_dir: &Path) -> PathBuf {
    runtime_dir.join("pager.sock")
}
