//! Runs a command in a new volume, with no VM, for trying filesystem test suites. It needs root.
//!
//! The guest's FUSE code and the host's filesystem are the real ones, and the store is in memory.

use std::{env, error::Error, net::TcpListener, process::ExitCode};

use coppice_fuse::Mounts;
use coppice_proto::agent::VolumeMount;
use coppice_volume::testing::MemoryVolume;
use tempfile::TempDir;
use tokio::{net::TcpStream, process::Command};

#[tokio::main]
async fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut arguments = env::args_os().skip(1);
    let program = arguments.next().ok_or("usage: in_volume COMMAND [ARGUMENT...]")?;
    let (listener, dir) = (TcpListener::bind("127.0.0.1:0")?, TempDir::new()?);
    let spec = VolumeMount { path: dir.path().display().to_string(), ..VolumeMount::default() };
    let stream = TcpStream::connect(listener.local_addr()?).await?;
    stream.set_nodelay(true)?;
    let (session, served) = (MemoryVolume::new().session().await, spec.clone());
    tokio::spawn(async move { session.serve(stream, &served.path).await });
    let mounts = Mounts::start(listener)?;
    mounts.set(&[spec])?;

    let status = Command::new(program).args(arguments).current_dir(&dir).status().await?;
    mounts.sync().await?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
