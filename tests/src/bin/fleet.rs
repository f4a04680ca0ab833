//! Runs a whole fleet on this machine until it is interrupted.

use std::{env, fs, os::unix::fs::chown, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use coppice_proto::ApiKey;
use coppice_tests::{
    Settings,
    fleet::{Fleet, FleetSpec, write_private},
};
use futures::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Parser)]
struct Arguments {
    /// Takes each node's settings, log, pid and data
    #[arg(long)]
    dir: PathBuf,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { dir } = Arguments::parse();
    Settings::load()?.check_host()?;
    fs::create_dir_all(&dir).with_context(|| format!("making {}", dir.display()))?;
    let in_use = dir.join("scheduler-1").exists();
    ensure!(!in_use, "{} holds another fleet's data; remove it, or choose another", dir.display());
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let mut signals: Vec<_> = kinds.into_iter().map(signal).collect::<Result<_, _>>()?;

    let fleet = Fleet::start(FleetSpec { dir: Some(dir.clone()), ..FleetSpec::default() }).await?;
    let (env_file, unready) = (dir.join("env"), dir.join("env.new"));
    let (url, key) = (fleet.url(), fleet.key());
    write_private(&unready, &ApiKey::new(key).exports(url))?;
    chown(&unready, env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok()), None)?;
    fs::rename(unready, &env_file)?;
    eprintln!("The fleet is at {url}. Try `. {}; coppice cluster status`.", env_file.display());

    select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    eprintln!("Removing the fleet and its sandboxes. Its logs stay.");
    fs::remove_file(env_file)?;
    for node in fleet.nodes().iter().rev() {
        node.destroy().await?;
        fs::remove_file(node.file("pid"))?;
    }
    Ok(())
}
