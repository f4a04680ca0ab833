//! `events`

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{
    Client, Paging,
    api::{Change, EventFilter, EventType, LifecycleEvent, Timestamp},
};
use futures::StreamExt;

use super::options::Labels;
use crate::{output, units};

const PAGE_ITEMS: u32 = 1000;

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
    /// List what happened in this much time, up to 7d, instead of following what happens next
    #[arg(long, value_name = "DURATION", value_parser = units::seconds)]
    since: Option<u32>,
    /// List only events of this type, such as sandbox.failed; may be repeated
    #[arg(long = "type", value_name = "TYPE", requires = "since")]
    types: Vec<EventType>,
    /// List only this sandbox's events
    #[arg(long, requires = "since")]
    sandbox: Option<String>,
    /// List only the events on this worker
    #[arg(long, requires = "since")]
    worker: Option<String>,
    /// List the events of every tenant and worker; needs an admin key
    #[arg(long, requires = "since")]
    all: bool,
}

impl Events {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self.since {
            Some(seconds) => self.list(client, seconds).await,
            None => self.follow(client).await,
        }
    }

    async fn list(self, client: &Client, seconds: u32) -> Result<()> {
        let from_ms = Timestamp::now().unix_ms().saturating_sub(u64::from(seconds) * 1000);
        let mut filter = EventFilter::default().from(Timestamp::from_unix_ms(from_ms));
        (filter.types, filter.labels) = (self.types, self.labels.into_map());
        (filter.sandbox, filter.worker) = (self.sandbox, self.worker);
        let mut cursor = self.after;
        loop {
            let paging = Paging { limit: Some(PAGE_ITEMS), cursor };
            let page = if self.all {
                client.cluster_event_page(None, &filter, paging).await?
            } else {
                client.lifecycle_event_page(&filter, paging).await?
            };
            for event in page.items {
                if self.json {
                    output::json_line(&event)?;
                } else {
                    output::line(describe_event(event, self.all))?;
                }
            }
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }

    async fn follow(self, client: &Client) -> Result<()> {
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
                output::line(describe_change(change))?;
            }
        }
        Ok(())
    }
}

fn describe_change(Change { at, sandbox, .. }: Change) -> String {
    let details = [
        sandbox.name,
        sandbox.worker.map(|worker| format!("on {worker}")),
        sandbox.reason.map(|reason| format!("({reason})")),
        sandbox.checkpoint_error.map(|error| format!("(checkpoints fail: {error})")),
    ];
    let details = details.into_iter().flatten().collect::<Vec<_>>().join(" ");
    format!("{at}  {}  {:11}  {details}", sandbox.id, sandbox.state).trim_end().into()
}

fn describe_event(event: LifecycleEvent, with_tenant: bool) -> String {
    let (id, name) = event.sandbox.map(|sandbox| (sandbox.id, sandbox.name)).unzip();
    let details = [
        event.tenant.filter(|_| with_tenant),
        id,
        name.flatten(),
        event.snapshot,
        event.worker.map(|worker| format!("on {worker}")),
        event.reason.map(|reason| format!("({reason})")),
    ];
    let details = details.into_iter().flatten().collect::<Vec<_>>().join(" ");
    format!("{}  {:19}  {details}", event.at, event.kind).trim_end().into()
}
