//! The commands that talk to a cluster.

mod attach;
mod build;
pub mod cluster;
mod console;
mod copy;
mod create;
mod diff;
mod docker_logins;
mod events;
mod exec;
mod file;
mod fleet;
mod key;
pub mod loadtest;
mod location;
mod mcp;
mod metrics;
mod network;
mod options;
mod paging;
mod pool;
mod port;
mod process;
mod reference;
mod sandbox;
mod save;
mod secret;
mod snapshot;
mod status;
mod template;
mod tenant;
mod terminal;
mod timeline;
mod tree;
mod unpack;
mod usage;
mod volume;
mod webhook;

use std::{ffi::OsStr, process::ExitCode};

use anyhow::{Result, anyhow};
use coppice_client::{Client, Error};

use self::reference::Reference;
use crate::{connection, progress};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command in a new sandbox, then delete the sandbox
    Run(exec::Run),
    /// Create a sandbox and print its id
    Create(create::Create),
    /// List sandboxes, with how long each has been idle, when it expires and why it failed
    Ls(sandbox::List),
    /// Show a sandbox
    #[command(visible_alias = "inspect")]
    Get(sandbox::Get),
    /// Change a sandbox's name, labels, environment, public ports or lifetime
    Update(sandbox::Update),
    /// Run a command in a sandbox
    Exec(exec::Exec),
    /// Open a shell in a sandbox
    Shell(exec::Shell),
    /// List a sandbox's commands
    Ps(process::List),
    /// Send a signal to a command
    Kill(process::Kill),
    /// Print a command's output, or a sandbox's allowed and refused network traffic
    Logs(process::Logs),
    /// Copy a file or a directory into a sandbox or a volume, or out of one, a snapshot or a step
    Cp(copy::Transfer),
    /// List, describe, move and watch the files of a sandbox or a volume, or read those of a snapshot or a step
    #[command(subcommand)]
    File(file::Command),
    /// Print a URL that opens one of a sandbox's ports
    Url(port::Url),
    /// Revoke a sandbox's tokens and signed URLs, and close the streams and tunnels that use them
    RevokeTokens { sandbox: String },
    /// Forward a local TCP port to one in a sandbox
    Forward(port::Forward),
    /// Show a sandbox's CPU, memory and disk usage
    Metrics(metrics::Metrics),
    /// Delete sandboxes
    Rm(sandbox::Remove),
    /// Stop a sandbox's vCPUs. This frees no memory; `suspend` does
    Pause { sandbox: String },
    /// Save a sandbox to the store, and free all its resources on its worker
    Suspend { sandbox: String },
    /// Continue a paused or suspended sandbox
    Resume(sandbox::Resume),
    /// Take a snapshot and print its id, or work with snapshots
    Snapshot(snapshot::Command),
    /// Roll a sandbox back to a snapshot, or to a step such as box@7
    Rollback { sandbox: String, snapshot: Reference },
    /// Show which files differ between two sandboxes, snapshots or steps
    Diff(diff::Diff),
    /// List a sandbox's steps: each command, and how many files it changed
    Timeline(timeline::Timeline),
    /// Take back a sandbox's last commands, memory and processes included
    Undo(timeline::Undo),
    /// Make running copies of a sandbox and print their ids
    Branch(sandbox::Branch),
    /// Draw the lineage of snapshots and sandboxes
    Tree(tree::Tree),
    /// Manage volumes: files that sandboxes share, and that outlive them
    #[command(subcommand)]
    Volume(volume::Command),
    /// Show or change a sandbox's network policy
    #[command(subcommand)]
    Network(network::Command),
    /// Manage the secrets that the egress gateway adds to sandboxes' requests
    #[command(subcommand)]
    Secret(secret::Command),
    /// Build templates from images and Dockerfiles, and work with them
    #[command(subcommand)]
    Template(template::Command),
    /// Open the web console in a browser, signed in with your key
    Console(console::Console),
    /// Print a link that shows one sandbox in the console, until it expires or is revoked
    Share(console::Share),
    /// Serve sandboxes to a model over MCP, on stdin and stdout
    Mcp(mcp::Mcp),
    /// Follow your sandboxes' lifecycle events, or list past ones
    Events(events::Events),
    /// Sum what sandboxes have used, to bill from
    Usage(usage::Usage),
    /// Manage the webhooks that your sandboxes' events are sent to
    #[command(subcommand)]
    Webhook(webhook::Command),
    /// Manage warm pools, which speed up sandbox creation
    #[command(subcommand)]
    Pool(pool::Command),
    /// Work with API keys
    #[command(subcommand)]
    Key(key::Command),
    /// Work with tenants, and their quotas, defaults and maxima
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Manage the cluster's schedulers, workers and store
    #[command(subcommand)]
    Cluster(cluster::Cluster),
}

/// The exit status for this program's own failures, bad usage included, in the subcommands that
/// otherwise exit with a guest command's status.
pub fn failure_status(subcommand: Option<&OsStr>) -> Option<u8> {
    matches!(subcommand?.to_str()?, "run" | "exec" | "shell").then_some(attach::OWN_FAILURE)
}

/// Says what to do about a failure to connect.
fn explain(client: &Client, error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Error::Connect(_)) => anyhow!(
            "found no Coppice at {}: {}; {}",
            client.url().origin().ascii_serialization(),
            error.root_cause(),
            connection::advice(&error)
        ),
        _ => error,
    }
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let client = connection::connect()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(self.dispatch(&client));
        // A read of stdin cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        outcome.map_err(|error| explain(&client, error))
    }

    async fn dispatch(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Run(command) => return command.run(client).await,
            Self::Exec(command) => return command.run(client).await,
            Self::Shell(command) => return command.run(client).await,
            Self::Create(command) => command.run(client).await?,
            Self::Ls(command) => command.run(client).await?,
            Self::Get(command) => command.run(client).await?,
            Self::Update(command) => command.run(client).await?,
            Self::Ps(command) => command.run(client).await?,
            Self::Kill(command) => command.run(client).await?,
            Self::Logs(command) => command.run(client).await?,
            Self::Cp(command) => command.run(client).await?,
            Self::File(command) => command.run(client).await?,
            Self::Url(command) => command.run(client).await?,
            Self::RevokeTokens { sandbox } => client.revoke_tokens(&sandbox).await?,
            Self::Forward(command) => command.run(client).await?,
            Self::Metrics(command) => command.run(client).await?,
            Self::Rm(command) => command.run(client).await?,
            Self::Resume(command) => command.run(client).await?,
            Self::Snapshot(command) => command.run(client).await?,
            Self::Diff(command) => command.run(client).await?,
            Self::Timeline(command) => command.run(client).await?,
            Self::Undo(command) => command.run(client).await?,
            Self::Branch(command) => command.run(client).await?,
            Self::Tree(command) => command.run(client).await?,
            Self::Volume(command) => command.run(client).await?,
            Self::Network(command) => command.run(client).await?,
            Self::Secret(command) => command.run(client).await?,
            Self::Template(command) => return command.run(client).await,
            Self::Console(command) => command.run(client).await?,
            Self::Share(command) => command.run(client).await?,
            Self::Mcp(command) => command.run(client).await?,
            Self::Events(command) => command.run(client).await?,
            Self::Usage(command) => command.run(client).await?,
            Self::Webhook(command) => command.run(client).await?,
            Self::Pool(command) => command.run(client).await?,
            Self::Key(command) => command.run(client).await?,
            Self::Tenant(command) => command.run(client).await?,
            Self::Cluster(command) => command.run(client).await?,
            Self::Pause { sandbox } => {
                progress::during("pausing", client.pause(&sandbox)).await?;
            }
            Self::Suspend { sandbox } => {
                progress::during("suspending", client.suspend(&sandbox)).await?;
            }
            Self::Rollback { sandbox, snapshot } => {
                let snapshot = snapshot.resolve(client).await?;
                progress::during("rolling back", client.rollback(&sandbox, &snapshot)).await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
