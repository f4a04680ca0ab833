//! `ps`, `kill` and `logs`.

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{
    Client, EventKind,
    api::{Command, CommandState, Signal},
};
use futures::TryStreamExt;

use super::{
    attach::{print, relay},
    network,
};
use crate::{
    output::{Format, or_dash},
    units,
};

#[derive(Args)]
pub struct List {
    /// The sandbox's id or name
    sandbox: String,
    /// List every command in its history, undone ones included, without waking it
    #[arg(long)]
    history: bool,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> Result<()> {
        let commands = commands(client, &self.sandbox, self.history).await?;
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

async fn commands(client: &Client, sandbox: &str, history: bool) -> Result<Vec<Command>> {
    Ok(if history {
        client.command_history(sandbox).await?
    } else {
        client.commands(sandbox).await?
    })
}

#[derive(Args)]
pub struct Kill {
    /// The sandbox's id or name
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
    /// The sandbox's id or name
    sandbox: String,
    /// The command's id [default: the latest]
    command: Option<String>,
    /// Keep printing until the command ends
    #[arg(short, long)]
    follow: bool,
    /// Read it from the sandbox's history, which has undone commands too, without waking it
    #[arg(long, conflicts_with = "follow")]
    history: bool,
    /// List the sandbox's allowed and refused network traffic instead
    #[arg(long, conflicts_with_all = ["command", "follow", "history"])]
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
                let commands = commands(client, &self.sandbox, self.history).await?;
                let latest = commands.into_iter().max_by_key(|command| command.started_at);
                latest.with_context(|| format!("{} has run no command", self.sandbox))?.id
            }
        };
        let mut events = if self.history {
            client.replay(&self.sandbox, &command).await?
        } else {
            client.events(&self.sandbox, &command).await?
        };
        if self.follow || events.command().state == CommandState::Ended {
            return relay(events).await.map(drop);
        }
        let mut backlog = events.command().output_bytes;
        while backlog > 0
            && let Some(event) = events.try_next().await?
        {
            backlog = backlog.saturating_sub(match &event.kind {
                EventKind::Stdout(bytes) | EventKind::Stderr(bytes) => bytes.len() as u64,
                EventKind::Gap(bytes) => *bytes,
                _ => 0,
            });
            print(event.kind).await?;
        }
        Ok(())
    }
}
