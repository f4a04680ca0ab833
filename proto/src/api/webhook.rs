//! Webhooks, and the log of their deliveries.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::{EventType, Map, Timestamp, secret::unquoted};
use crate::cluster::{self, WebhookSecret, delivery::Outcome, update_webhook_request, webhook};

open_enum! {
    /// The form of a webhook's bodies and signatures, and of the names in its `events`.
    WebhookFormat {
        /// Coppice's events, signed as Standard Webhooks specifies.
        Standard = "standard",
        /// It was made through E2B's routes.
        E2b = "e2b",
    }
}

open_enum! {
    /// What became of an attempt to deliver an event.
    DeliveryOutcome {
        Delivered = "delivered",
        /// It will be tried again.
        Failed = "failed",
        /// It failed, and was the last attempt.
        Abandoned = "abandoned",
    }
}

/// A secret that signs deliveries: `whsec_`, and 24 to 64 bytes in base64.
#[derive(Clone, PartialEq, Serialize, ToSchema)]
#[serde(transparent)]
pub struct SigningSecret(String);

impl SigningSecret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for SigningSecret {
    fn from(secret: T) -> Self {
        Self(secret.into())
    }
}

impl<'de> Deserialize<'de> for SigningSecret {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        unquoted(from).map(Self)
    }
}

impl fmt::Debug for SigningSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SigningSecret(hidden)")
    }
}

/// Makes a webhook, which is sent the tenant's events from then on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateWebhook {
    /// An HTTP or HTTPS URL, at an address that a sandbox could be allowed to reach.
    pub url: String,
    /// The types of event to send, such as `sandbox.failed`. Empty means all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<String>,
    /// Send only the events of sandboxes that have all these labels.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Map,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// True, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    /// One is generated if this is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<SigningSecret>,
}

impl CreateWebhook {
    pub fn new(url: impl Into<String>) -> Self {
        let (events, labels, description, enabled, secret) = Default::default();
        Self { url: url.into(), events, labels, description, enabled, secret }
    }

    /// Adds a type to those that are sent.
    #[must_use]
    pub fn event(mut self, kind: EventType) -> Self {
        self.events.push(kind.name().into());
        self
    }

    setters! {
        entry label in labels;
        into description: String;
        enabled: bool;
        into secret: SigningSecret;
    }
}

/// Replaces each field that is given. The others stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct UpdateWebhook {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub events: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub labels: Option<Map>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// A webhook that is enabled again is sent only the events from then on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<SigningSecret>,
}

impl UpdateWebhook {
    setters! {
        into url: String;
        events: Vec<String>;
        labels: Map;
        into description: String;
        enabled: bool;
        into secret: SigningSecret;
    }

    pub fn into_request(self, id: String) -> cluster::UpdateWebhookRequest {
        cluster::UpdateWebhookRequest {
            id,
            url: self.url,
            events: self.events.map(|value| update_webhook_request::Events { value }),
            labels: self.labels.map(|value| update_webhook_request::Labels { value }),
            description: self.description,
            enabled: self.enabled,
            secret: self.secret.map(|secret| WebhookSecret { value: secret.0 }),
        }
    }
}

/// A webhook, without its secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Webhook {
    pub id: String,
    pub url: String,
    /// The types of event that it is sent. Empty means all.
    pub events: Vec<String>,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Map,
    pub description: String,
    pub enabled: bool,
    pub format: WebhookFormat,
    pub created_at: Timestamp,
    /// The id of the API key that made it. The webhook outlives that key.
    pub created_by: Option<String>,
    /// The time of the oldest event that waits to be delivered. Null if none does.
    pub pending_since: Option<Timestamp>,
    /// Why the last attempt to deliver that event failed.
    pub last_error: Option<String>,
}

/// A webhook that was just made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NewWebhook {
    #[serde(flatten)]
    pub webhook: Webhook,
    /// No other route gives it back.
    pub secret: SigningSecret,
}

/// One attempt to deliver an event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Delivery {
    /// The event's id.
    pub event: String,
    pub event_type: EventType,
    pub sandbox: Option<String>,
    pub at: Timestamp,
    pub duration_ms: u32,
    /// Counts from 1. It starts again when the webhook is updated, or another scheduler leads.
    pub attempt: u32,
    pub outcome: DeliveryOutcome,
    /// The receiver's HTTP status. Null if it gave none.
    pub status: Option<u32>,
    pub error: Option<String>,
}

/// Selects the attempts that match all of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeliveryFilter {
    pub outcome: Option<DeliveryOutcome>,
    /// A sandbox's id.
    pub sandbox: Option<String>,
}

impl DeliveryFilter {
    setters! {
        outcome: DeliveryOutcome;
        into sandbox: String;
    }

    pub fn into_request(self, webhook: String) -> cluster::ListDeliveriesRequest {
        let outcome = self.outcome.and_then(|it| Outcome::from_str_name(&it.name().to_uppercase()));
        let outcome = outcome.map(Into::into);
        cluster::ListDeliveriesRequest { webhook, outcome, sandbox: self.sandbox }
    }
}

impl From<CreateWebhook> for cluster::CreateWebhookRequest {
    fn from(request: CreateWebhook) -> Self {
        let webhook = cluster::Webhook {
            url: request.url,
            events: request.events,
            labels: request.labels,
            description: request.description.unwrap_or_default(),
            enabled: request.enabled.unwrap_or(true),
            ..Default::default()
        };
        let secret = request.secret.map(|secret| WebhookSecret { value: secret.0 });
        Self { webhook: Some(webhook), secret }
    }
}

impl From<cluster::Webhook> for Webhook {
    fn from(record: cluster::Webhook) -> Self {
        Self {
            format: match record.format() {
                webhook::Format::Standard => WebhookFormat::Standard,
                webhook::Format::E2b => WebhookFormat::E2b,
            },
            id: record.id,
            url: record.url,
            events: record.events,
            labels: record.labels,
            description: record.description,
            enabled: record.enabled,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            created_by: Some(record.key).filter(|key| !key.is_empty()),
            pending_since: record.pending_since_unix_ms.map(Timestamp::from_unix_ms),
            last_error: record.last_error,
        }
    }
}

impl From<cluster::NewWebhook> for NewWebhook {
    fn from(new: cluster::NewWebhook) -> Self {
        let secret = SigningSecret(new.secret.unwrap_or_default().value);
        Self { webhook: new.webhook.unwrap_or_default().into(), secret }
    }
}

impl From<Outcome> for DeliveryOutcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Delivered => Self::Delivered,
            Outcome::Failed => Self::Failed,
            Outcome::Abandoned => Self::Abandoned,
        }
    }
}

impl From<cluster::Delivery> for Delivery {
    fn from(record: cluster::Delivery) -> Self {
        Self {
            outcome: record.outcome().into(),
            event: record.event,
            event_type: record.event_type.parse().unwrap_or(EventType::Unknown),
            sandbox: Some(record.sandbox).filter(|sandbox| !sandbox.is_empty()),
            at: Timestamp::from_unix_ms(record.at_unix_ms),
            duration_ms: record.duration_ms,
            attempt: record.attempt,
            status: record.status,
            error: record.error,
        }
    }
}
