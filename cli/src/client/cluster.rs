//! The `cluster` commands.

use anyhow::{Result, ensure};
use clap::Subcommand;
use coppice_client::Client;

use super::{fleet, status};
use crate::{
    output::{self, Format},
    progress,
};

#[derive(Subcommand)]
pub enum Cluster {
    /// Show the schedulers, workers, load and pools. Fails if there is no leader
    Status(Format),
    #[command(flatten)]
    Worker(fleet::Worker),
    /// List, add and remove schedulers
    #[command(subcommand)]
    Member(fleet::Member),
    /// Read every snapshot back from the store, and fail if one is damaged
    Verify(Format),
    /// Compact snapshots and delete what nothing uses, now
    Collect(Format),
}

impl Cluster {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Status(format) => status::show(client, format).await,
            Self::Worker(command) => command.run(client).await,
            Self::Member(command) => command.run(client).await,
            Self::Verify(format) => verify(client, format).await,
            Self::Collect(format) => {
                format.record(&progress::during("collecting", client.collect()).await?)
            }
        }
    }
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
