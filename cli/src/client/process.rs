//! `ps`, `kill` and `logs`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{
    Client,
    api::{CommandState, Signal},
};
use futures::TryStreamExt;
use tokio::time::timeout;

use super::{
    attach::{print, relay},
    network,
};
use crate::{
    output::{Format, or_dash},
    units,
};

/// Nothing marks where a running command's past output ends. But that arrives at once, so it is
/// taken to be over once this much time has gone on waiting for events.
const BACKLOG_WAIT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct List {
    /// Its id or name
    sandbox: String,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> Result<()> {
        let commands = client.commands(&self.sandbox).await?;
        self.format.table(&commands, ["ID", "PID", "STATE", "STATUS", "AGE", "COMMAND"], |it| {
            [
                it.id.clone(),
                it.pid.to_string(),
                it.reason.map_or(it.state.name(), |reason| reason.name()).into(),
                or_dash(
                    it.signal
                        .map(|n| format!("signal {n}"))
                        .or(it.exit_code.map(|n| n.to_string())),
                ),
                units::show_age(it.started_at),
                it.argv.join(" "),
            ]
        })
    }
}

#[derive(Args)]
pub struct Kill {
    /// Its id or name
    sandbox: String,
    /// The command's id, from `coppice ps`
    command: String,
    /// A signal's name or number
    #[arg(short, long, default_value = "TERM")]
    signal: String,
}

impl Kill {
    pub async fn run(self, client: &Client) -> Result<()> {
        let name = || Signal::Name(self.signal.to_ascii_uppercase());
        let signal = self.signal.parse().map_or_else(|_| name(), Signal::Number);
        Ok(client.signal(&self.sandbox, &self.command, signal).await?)
    }
}

#[derive(Args)]
pub struct Logs {
    /// Its id or name
    sandbox: String,
    /// The command's id [default: the latest]
    command: Option<String>,
    /// Keep printing until the command ends
    #[arg(short, long)]
    follow: bool,
    /// List what the sandbox reached and was refused, instead
    #[arg(long, conflicts_with_all = ["command", "follow"])]
    network: bool,
    /// Print that list as JSON
    #[arg(long, requires = "network")]
    json: bool,
}

impl Logs {
    pub async fn run(self, client: &Client) -> Result<()> {
        if self.network {
            return network::print_log(client, &self.sandbox, Format { json: self.json }).await;
        }
        let command = match self.command {
            Some(command) => command,
            None => {
                let commands = client.commands(&self.sandbox).await?;
                let latest = commands.into_iter().max_by_key(|command| command.started_at);
                latest.with_context(|| format!("{} has run no command", self.sandbox))?.id
            }
        };
        let mut events = client.events(&self.sandbox, &command).await?;
        if self.follow || events.command().state == CommandState::Ended {
            return relay(events).await.map(drop);
        }
        let mut patience = BACKLOG_WAIT;
        while !patience.is_zero() {
            let asked = Instant::now();
            let Ok(event) = timeout(patience, events.try_next()).await else { break };
            let Some(event) = event? else { break };
            patience = patience.saturating_sub(asked.elapsed());
            print(event.kind).await?;
        }
        Ok(())
    }
}
