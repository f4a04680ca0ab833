//! `snapshot` and its subcommands.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use coppice_client::{
    Client,
    api::{CreateSnapshot, SnapshotFilter, SnapshotKind},
};

use super::{options::Labels, reference::Reference, sandbox::delete_each, save::save};
use crate::{
    output::{self, Format, or_dash},
    progress, units,
};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Command {
    #[command(subcommand)]
    action: Option<Action>,
    /// The sandbox to take a snapshot of. Or what to keep beyond its usual life: a step such as
    /// box@7, or the id of an automatic snapshot
    #[arg(required = true)]
    sandbox: Option<Reference>,
    /// A name that can be used instead of the snapshot's id
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// Delete the snapshot after this long
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    ttl: Option<u32>,
}

#[derive(Subcommand)]
enum Action {
    /// List snapshots
    Ls {
        /// List only this sandbox's snapshots
        sandbox: Option<String>,
        /// List only this kind: user, branch, suspend, checkpoint or step [default: all but step]
        #[arg(long)]
        kind: Option<SnapshotKind>,
        #[command(flatten)]
        labels: Labels,
        #[command(flatten)]
        format: Format,
    },
    /// Show a snapshot
    Get {
        snapshot: Reference,
        #[command(flatten)]
        format: Format,
    },
    /// Delete snapshots
    Rm {
        #[arg(required = true)]
        snapshots: Vec<String>,
    },
    /// Write a snapshot's disk to a sparse raw image
    Export { snapshot: Reference, file: PathBuf },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        if let Some(action) = self.action {
            return action.run(client).await;
        }
        let source = self.sandbox.context("name a sandbox")?;
        let mut request = CreateSnapshot::default();
        (request.name, request.labels, request.ttl_s) =
            (self.name, self.labels.into_map(), self.ttl);
        let id = source.resolve(client).await?;
        let snapshot = if source.is_snapshot() {
            client.keep_snapshot(&id, &request).await?
        } else {
            progress::during("taking a snapshot", client.create_snapshot(&id, &request)).await?
        };
        output::line(snapshot.id)
    }
}

impl Action {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { sandbox, kind, labels, format } => {
                let mut filter = SnapshotFilter::default();
                (filter.sandbox, filter.kind, filter.labels) = (sandbox, kind, labels.into_map());
                let header = ["ID", "NAME", "KIND", "SANDBOX", "CHANGED", "STORED", "AGE"];
                format.table(&client.snapshots(&filter).await?, header, |it| {
                    [
                        it.id.clone(),
                        or_dash(it.name.as_ref()),
                        it.kind.to_string(),
                        it.sandbox.clone(),
                        units::show_bytes(it.changed_bytes),
                        units::show_bytes(it.uploaded_bytes),
                        units::show_age(it.created_at),
                    ]
                })
            }
            Self::Get { snapshot, format } => {
                format.record(&client.snapshot(&snapshot.resolve(client).await?).await?)
            }
            Self::Rm { snapshots } => {
                delete_each(&snapshots, |id| client.delete_snapshot(id)).await
            }
            Self::Export { snapshot, file } => {
                save(client.export_disk(&snapshot.resolve(client).await?).await?, &file).await
            }
        }
    }
}
