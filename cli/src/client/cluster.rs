//! The `cluster` commands.

use anyhow::{Result, ensure};
use clap::Subcommand;
use coppice_client::Client;
use coppice_proto::api::Backup;

use super::{fleet, status};
use crate::{
    output::{self, Format},
    progress, units,
};

#[derive(Subcommand)]
pub enum Cluster {
    /// Show the schedulers, workers, load and pools. Fails if there is no leader
    Status(Format),
    #[command(flatten)]
    Worker(fleet::Worker),
    /// Revoke a node's certificates and its existing join tokens
    Revoke {
        #[arg(value_parser = ["worker", "gateway"])]
        role: String,
        name: String,
    },
    /// List, add and remove schedulers
    #[command(subcommand)]
    Member(fleet::Member),
    /// Read every snapshot back from the store, and fail if one is damaged
    Verify(Format),
    /// Run garbage collection now: compact snapshots and delete unreferenced objects
    Collect {
        /// Resume garbage collection after a restore
        #[arg(long)]
        release: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Back the schedulers up to the store now, and print the backup's id
    Backup {
        /// Delete this backup instead
        #[arg(long, value_name = "ID")]
        delete: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List the backups in the store
    Backups(Format),
    /// List the snapshot classes in use, and the workers that can restore each class's memory
    Classes(Format),
}

impl Cluster {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Status(format) => status::show(client, format).await,
            Self::Worker(command) => command.run(client).await,
            Self::Revoke { role, name } => Ok(client.revoke_node(&role, &name).await.map(drop)?),
            Self::Member(command) => command.run(client).await,
            Self::Verify(format) => verify(client, format).await,
            Self::Collect { release, format } => {
                if release {
                    client.release_collection().await?;
                }
                format.record(&progress::during("collecting", client.collect()).await?)
            }
            Self::Backup { delete: Some(id), .. } => Ok(client.delete_backup(&id).await?),
            Self::Backup { delete: None, format } => {
                show_backup(&progress::during("backing up", client.take_backup()).await?, format)
            }
            Self::Backups(format) => show_backups(&client.backups().await?, format),
            Self::Classes(format) => {
                let header = ["CLASS", "SNAPSHOTS", "SANDBOXES", "WORKERS"];
                format.table(&client.classes().await?, header, |it| {
                    let workers = (!it.workers.is_empty()).then(|| it.workers.join(","));
                    let [snapshots, sandboxes] =
                        [it.snapshots, it.sandboxes].map(|it| it.to_string());
                    [it.class.clone(), snapshots, sandboxes, output::or_dash(workers)]
                })
            }
        }
    }
}

pub fn show_backup(backup: &Backup, format: Format) -> Result<()> {
    if format.json { output::json(backup) } else { output::line(&backup.id) }
}

pub fn show_backups(backups: &[Backup], format: Format) -> Result<()> {
    format.table(backups, ["ID", "CREATED", "SIZE", "SANDBOXES", "SNAPSHOTS"], |it| {
        let [sandboxes, snapshots] = [it.sandboxes, it.snapshots].map(|it| it.to_string());
        [
            it.id.clone(),
            it.created_at.to_string(),
            units::show_bytes(it.bytes),
            sandboxes,
            snapshots,
        ]
    })
}

async fn verify(client: &Client, format: Format) -> Result<()> {
    let report = progress::during("verifying", client.verify()).await?;
    if format.json {
        output::json(&report)?;
    } else if report.faults.is_empty() {
        output::line(format_args!("snapshots read: {}; no faults", report.snapshots))?;
    } else {
        format.table(&report.faults, ["SUBJECT", "FAULT"], |fault| {
            [fault.subject.clone(), fault.message.clone()]
        })?;
    }
    ensure!(report.faults.is_empty(), "faults in the store: {}", report.faults.len());
    Ok(())
}
