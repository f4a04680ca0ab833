//! What a receiver is sent: the names of events, the body and the signature, in the Standard
//! Webhooks scheme or in E2B's.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use bytes::Bytes;
use coppice_proto::{
    Result,
    api::{
        EventType, LifecycleEvent,
        e2b_event::{self, E2bEvent},
    },
    cluster::{EventRecord, Webhook, webhook::Format},
};
use http::{
    Request,
    header::{CONTENT_TYPE, USER_AGENT},
};
use ring::{digest, hmac};

use crate::leader::{events::matches, validate::invalid};

const SECRET_PREFIX: &str = "whsec_";
const E2B_SECRET_BYTES: usize = 1024;

pub fn generate_secret() -> String {
    format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(rand::random::<[u8; 32]>()))
}

/// Refuses a type that no webhook of this format would ever be sent.
pub fn check_event_type(format: Format, name: &str) -> Result<()> {
    let problem = match format {
        Format::Standard => match name.parse::<EventType>() {
            Ok(_) if name.starts_with("worker.") => format!("{name:?} belongs to no tenant"),
            Ok(_) => return Ok(()),
            Err(error) => error.message,
        },
        Format::E2b if e2b_event::TYPES.contains(&name) => return Ok(()),
        Format::E2b => format!("{name:?} is none of {}", e2b_event::TYPES.join(", ")),
    };
    Err(invalid(format!("`events`: {problem:.1000}")))
}

pub fn wants(webhook: &Webhook, event: &EventRecord) -> bool {
    let Webhook { events, labels, .. } = webhook;
    match webhook.format() {
        Format::Standard => matches(event, events, labels),
        Format::E2b => {
            let is_wanted = |e2b: E2bEvent| events.is_empty() || events.contains(&e2b.kind.into());
            is_unsendable(webhook, event)
                || matches(event, &[], labels) && E2bEvent::of(event).is_some_and(is_wanted)
        }
    }
}

/// E2B has no event that says that others were dropped, so only the log of deliveries can.
pub fn is_unsendable(webhook: &Webhook, event: &EventRecord) -> bool {
    webhook.format() == Format::E2b && event.kind() == EventType::Dropped
}

/// A signing secret, ready for use.
pub enum Signer {
    Standard(hmac::Key),
    /// E2B's signature is a plain hash of the secret and the body. This has taken in the secret.
    E2b(digest::Context),
}

impl Signer {
    /// An error repeats no part of the secret.
    pub fn new(format: Format, secret: &str) -> Result<Self> {
        match format {
            Format::Standard => {
                let key = secret.strip_prefix(SECRET_PREFIX).map(|it| BASE64_STANDARD.decode(it));
                let key = key.and_then(Result::ok).filter(|key| (24..=64).contains(&key.len()));
                let key = key.ok_or_else(|| {
                    invalid(format!(
                        "`secret` must be {SECRET_PREFIX} and 24 to 64 bytes in base64"
                    ))
                })?;
                Ok(Self::Standard(hmac::Key::new(hmac::HMAC_SHA256, &key)))
            }
            Format::E2b if (1..=E2B_SECRET_BYTES).contains(&secret.len()) => {
                let mut hash = digest::Context::new(&digest::SHA256);
                hash.update(secret.as_bytes());
                Ok(Self::E2b(hash))
            }
            Format::E2b => {
                Err(invalid(format!("the secret must be 1 to {E2B_SECRET_BYTES} bytes")))
            }
        }
    }

    /// The request for one attempt to deliver an event that the webhook [`wants`].
    pub fn request(
        &self,
        webhook: &Webhook,
        event: &EventRecord,
        now_ms: u64,
    ) -> http::Result<Request<Bytes>> {
        let request = Request::post(&webhook.url)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("coppice/", env!("CARGO_PKG_VERSION")));
        match self {
            Self::Standard(key) => {
                let body = serde_json::to_string(&LifecycleEvent::from(event.clone()));
                let (body, now_s) = (body.expect("an event is plain data"), now_ms / 1000);
                request
                    .header("webhook-id", &event.id)
                    .header("webhook-timestamp", now_s)
                    .header("webhook-signature", standard_signature(key, &event.id, now_s, &body))
                    .body(body.into())
            }
            Self::E2b(secret) => {
                let body =
                    serde_json::to_vec(&E2bEvent::of(event)).expect("an event is plain data");
                let mut hash = secret.clone();
                hash.update(&body);
                request
                    .header("e2b-webhook-id", &webhook.id)
                    .header("e2b-delivery-id", format!("{:032x}", rand::random::<u128>()))
                    .header("e2b-signature-version", "v1")
                    .header("e2b-signature", BASE64_STANDARD_NO_PAD.encode(hash.finish()))
                    .body(body.into())
            }
        }
    }
}

fn standard_signature(key: &hmac::Key, id: &str, timestamp_s: u64, body: &str) -> String {
    let tag = hmac::sign(key, format!("{id}.{timestamp_s}.{body}").as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected value is from the `standardwebhooks` package for Python.
    #[test]
    fn a_signature_is_the_one_that_the_standards_own_library_makes() {
        let secret = format!("whsec_{}", BASE64_STANDARD.encode([7; 32]));
        let Ok(Signer::Standard(key)) = Signer::new(Format::Standard, &secret) else { panic!() };
        assert_eq!(
            standard_signature(&key, "12-1", 1_800_000_000, r#"{"label":"é"}"#),
            "v1,R8r6GJoEUvO0b+lH4vuiHf5LGb306+ZPFX/5bELoWMs="
        );
    }

    #[test]
    fn a_notice_of_dropped_events_passes_every_filter_and_only_e2b_cannot_be_sent_it() {
        let (notice, labels) = (EventRecord::new(EventType::Dropped), [("a".into(), "b".into())]);
        let mut webhook = Webhook { labels: labels.into(), ..Webhook::default() };
        assert!(wants(&webhook, &notice) && !is_unsendable(&webhook, &notice));
        webhook.set_format(Format::E2b);
        assert!(wants(&webhook, &notice) && is_unsendable(&webhook, &notice));
    }

    #[test]
    fn a_weak_or_malformed_secret_is_refused_and_not_repeated() {
        let short = format!("whsec_{}", BASE64_STANDARD.encode([7; 23]));
        for secret in ["pa55word", "whsec_pa55word!", &short] {
            let error = Signer::new(Format::Standard, secret).err().unwrap();
            assert!(!error.message.contains(secret), "{error}");
        }
        assert!(Signer::new(Format::Standard, &generate_secret()).is_ok());
        assert!(Signer::new(Format::E2b, "").is_err());
    }
}
