//! `events`

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{Client, api::Change};
use futures::StreamExt;

use super::options::Labels;
use crate::output;

#[derive(Args)]
pub struct Events {
    #[command(flatten)]
    labels: Labels,
    /// Start after the event with this id, instead of from now
    #[arg(long, value_name = "ID")]
    after: Option<String>,
    /// Print JSON, one event per line
    #[arg(long)]
    json: bool,
}

impl Events {
    pub async fn run(self, client: &Client) -> Result<()> {
        let labels = self.labels.into_map();
        let mut changes = match &self.after {
            Some(event) => client.changes_after(&labels, event).await?,
            None => client.changes(&labels).await?,
        };
        while let Some(change) = changes.next().await {
            let change = change
                .with_context(|| format!("stopped after event {}", changes.last_event_id()))?;
            if self.json {
                output::json_line(&change)?;
            } else {
                output::line(describe(change))?;
            }
        }
        Ok(())
    }
}

fn describe(Change { at, sandbox, .. }: Change) -> String {
    let details = [
        sandbox.name,
        sandbox.worker.map(|worker| format!("on {worker}")),
        sandbox.reason.map(|reason| format!("({reason})")),
        sandbox.checkpoint_error.map(|error| format!("(checkpoints fail: {error})")),
    ];
    let details = details.into_iter().flatten().collect::<Vec<_>>().join(" ");
    format!("{at}  {}  {:11}  {details}", sandbox.id, sandbox.state).trim_end().into()
}
