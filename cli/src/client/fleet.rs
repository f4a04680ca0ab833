//! Changes to a cluster's workers and schedulers.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use coppice_client::{
    Client,
    api::{ChangeWorker, FateOutcome},
};

use super::status;
use crate::{
    output::{self, Format, or_dash},
    progress,
};

#[derive(Subcommand)]
pub enum Worker {
    /// Stop placing sandboxes on a worker
    Cordon(Change),
    /// End a worker's cordon or drain
    Uncordon(Change),
    /// Cordon a worker and move its sandboxes, keeping their processes alive. Fails if a sandbox
    /// cannot be moved
    Drain(Change),
    /// Declare an unresponsive worker permanently lost, and revoke it. Its sandboxes go back to
    /// their last saved states
    DeclareLost(Change),
}

#[derive(Args)]
pub struct Change {
    /// The worker's name
    worker: String,
    /// Change nothing, and show what would happen
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

impl Worker {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (Self::Cordon(args)
        | Self::Uncordon(args)
        | Self::Drain(args)
        | Self::DeclareLost(args)) = &self;
        let (name, how) = (&args.worker, &ChangeWorker::default().dry_run(args.dry_run));
        let change = match self {
            Self::Cordon(_) => client.cordon(name, how).await,
            Self::Uncordon(_) => client.uncordon(name, how).await,
            Self::Drain(_) => progress::during("draining", client.drain(name, how)).await,
            Self::DeclareLost(_) => client.declare_lost(name, how).await,
        }?;
        let fates = &change.sandboxes;
        if args.format.json {
            output::json(&change)?;
        } else {
            if !fates.is_empty() {
                let outcome = if args.dry_run { "WOULD BE" } else { "OUTCOME" };
                args.format.table(fates, ["SANDBOX", "TENANT", outcome, "REASON"], |fate| {
                    let (outcome, reason) = (fate.outcome.to_string(), fate.reason.as_ref());
                    [fate.sandbox.clone(), fate.tenant.clone(), outcome, or_dash(reason)]
                })?;
            }
            if args.dry_run {
                output::line("this was a dry run, and nothing has changed")?;
            } else {
                output::line(format_args!("{name} is {}", change.worker.state))?;
            }
        }
        let stuck = fates.iter().filter(|fate| fate.outcome == FateOutcome::Stuck).count();
        ensure!(stuck == 0, "{stuck} of {} sandboxes cannot leave {name}", fates.len());
        Ok(())
    }
}

#[derive(Subcommand)]
pub enum Member {
    /// List the schedulers
    Ls(Format),
    /// Add a scheduler that is running with an empty data directory, and wait until it is a voter
    Add {
        name: String,
        #[arg(value_name = "HOST:PORT")]
        endpoint: String,
    },
    /// Remove a scheduler
    Rm { name: String },
}

impl Member {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls(format) => {
                format.table(&client.members().await?, status::MEMBER_HEADER, status::member)?;
            }
            Self::Add { name, endpoint } => {
                progress::during("catching up", client.add_member(&name, &endpoint)).await?;
            }
            Self::Rm { name } => progress::during("removing", client.remove_member(&name)).await?,
        }
        Ok(())
    }
}
