//! `coppice volume-server`: that process, and the command line by which a worker starts it.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::Result;
use coppice_worker::{ConfinedVolumeServer, DaemonCommand, VolumeServerOptions};

use super::egress::OutboundSettings;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    socket: PathBuf,
    /// The directory for the worker's socket and the cache
    #[arg(long)]
    dir: PathBuf,
    #[arg(long)]
    cache_mib: u32,
    #[command(flatten)]
    outbound: OutboundSettings,
}

pub fn command(
    runtime_dir: &Path,
    dir: &Path,
    cache_mib: u32,
    outbound: &OutboundSettings,
) -> Result<DaemonCommand> {
    let socket = runtime_dir.join("volumes.sock");
    let mut arguments: Vec<OsString> = vec!["volume-server".into()];
    arguments.extend(["--socket".into(), socket.clone().into()]);
    arguments.extend(["--dir".into(), std::path::absolute(dir)?.into()]);
    arguments.extend(["--cache-mib".into(), cache_mib.to_string().into()]);
    arguments.extend(outbound.arguments()?);
    Ok(DaemonCommand { program: std::env::current_exe()?, arguments, socket })
}

pub fn confine(Args { socket, dir, cache_mib, outbound }: Args) -> Result<ConfinedVolumeServer> {
    let (cache_bytes, outbound) = (u64::from(cache_mib) << 20, outbound.config()?);
    ConfinedVolumeServer::new(&VolumeServerOptions { socket, dir, cache_bytes, outbound })
}
