//! `webhook` and its subcommands.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use coppice_client::{
    Client,
    api::{
        CreateWebhook, Delivery, DeliveryFilter, DeliveryOutcome, SigningSecret, UpdateWebhook,
        Webhook,
    },
};

use super::{options::Labels, sandbox::delete_each, secret::read_value};
use crate::{
    output::{self, Format, or_dash},
    units,
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a webhook and print its signing secret, which is never shown again
    Create {
        /// The URL to send events to
        url: String,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        format: Format,
    },
    /// List webhooks
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Show a webhook
    #[command(visible_alias = "inspect")]
    Get {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Change a webhook, and retry its waiting events now. Events and labels replace the old ones
    Update {
        id: String,
        /// The URL to send events to
        #[arg(long)]
        url: Option<String>,
        #[command(flatten)]
        settings: Settings,
        /// Send every type of event
        #[arg(long, conflicts_with = "event")]
        all_events: bool,
        /// Send the events of every sandbox, whatever its labels
        #[arg(long, conflicts_with = "label")]
        all_sandboxes: bool,
        /// Whether it is sent events. Enabling it again starts from the present
        #[arg(long, value_name = "BOOL")]
        enabled: Option<bool>,
    },
    /// List a webhook's latest attempts to deliver events, newest first
    Deliveries {
        id: String,
        /// Only attempts with this outcome: delivered, failed or abandoned
        #[arg(long)]
        outcome: Option<DeliveryOutcome>,
        /// Only attempts for the sandbox with this id
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Delete webhooks
    Rm {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

#[derive(Args)]
pub struct Settings {
    /// Send only events of this type, such as sandbox.failed; may be repeated
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    event: Vec<String>,
    #[command(flatten)]
    labels: Labels,
    /// A note on what the webhook is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// A file with a signing secret of your own: whsec_, and 24 to 64 bytes in base64
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { url, settings, format } => {
                let mut request = CreateWebhook::new(url);
                request.secret = settings.secret_file.as_deref().map(read_secret).transpose()?;
                (request.events, request.labels) = (settings.event, settings.labels.into_map());
                request.description = settings.description;
                let new = client.create_webhook(&request).await?;
                if format.json {
                    return output::json(&new);
                }
                output::note(format_args!("made {}; its secret is shown only now", new.webhook.id));
                output::line(new.secret.expose())
            }
            Self::Ls { format } => {
                let header = ["ID", "URL", "EVENTS", "LABELS", "AGE", "STATUS"];
                format.table(&client.webhooks().await?, header, webhook_row)
            }
            Self::Get { id, format } => format.record(&client.webhook(&id).await?),
            Self::Update { id, url, settings, all_events, all_sandboxes, enabled } => {
                let mut change = UpdateWebhook::default();
                change.secret = settings.secret_file.as_deref().map(read_secret).transpose()?;
                change.events = Some(settings.event).filter(|it| all_events || !it.is_empty());
                change.labels =
                    Some(settings.labels.into_map()).filter(|it| all_sandboxes || !it.is_empty());
                (change.url, change.enabled) = (url, enabled);
                change.description = settings.description;
                Ok(client.update_webhook(&id, &change).await.map(drop)?)
            }
            Self::Deliveries { id, outcome, sandbox, format } => {
                let mut filter = DeliveryFilter::default();
                (filter.outcome, filter.sandbox) = (outcome, sandbox);
                let header = ["TIME", "EVENT", "TYPE", "SANDBOX", "ATTEMPT", "OUTCOME", "ERROR"];
                let page = client.deliveries(&id, &filter).await?;
                if page.partial {
                    output::note("the bucket does not answer, so older attempts may be missing");
                }
                format.table(&page.items, header, delivery_row)
            }
            Self::Rm { ids } => delete_each(&ids, |id| client.delete_webhook(id)).await,
        }
    }
}

fn read_secret(file: &Path) -> Result<SigningSecret> {
    Ok(read_value(Some(file)).context("cannot read the secret")?.into())
}

fn webhook_row(webhook: &Webhook) -> [String; 6] {
    let status = match (webhook.pending_since, &webhook.last_error) {
        _ if !webhook.enabled => "disabled".into(),
        (Some(since), Some(error)) => format!("{} behind: {error}", units::show_age(since)),
        (Some(since), None) => format!("{} behind", units::show_age(since)),
        (None, _) => "up to date".into(),
    };
    [
        webhook.id.clone(),
        webhook.url.clone(),
        if webhook.events.is_empty() { "all".into() } else { webhook.events.join(",") },
        or_dash(Some(units::show_pairs(&webhook.labels)).filter(|it| !it.is_empty())),
        units::show_age(webhook.created_at),
        status,
    ]
}

fn delivery_row(delivery: &Delivery) -> [String; 7] {
    [
        delivery.at.to_string(),
        delivery.event.clone(),
        delivery.event_type.to_string(),
        or_dash(delivery.sandbox.as_ref()),
        delivery.attempt.to_string(),
        delivery.outcome.to_string(),
        or_dash(delivery.error.as_ref()),
    ]
}
