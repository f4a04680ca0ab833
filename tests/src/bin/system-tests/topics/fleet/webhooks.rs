//! Webhooks through a change of leader.

use std::collections::BTreeSet;

use anyhow::Result;
use coppice_client::api::{CreateWebhook, DeliveryFilter, DeliveryOutcome, EventType};
use coppice_tests::{Receiver, until};

use super::{T, retry_request};
use crate::fleet_env::small;

cases! {
    on Fleet:
    the_next_leader_delivers_what_a_killed_one_could_not,
}

async fn the_next_leader_delivers_what_a_killed_one_could_not(t: &T) -> Result<()> {
    let (api, receiver) = (t.api(), Receiver::start(t.listen_outside()?)?);
    receiver.set_failing(true);
    let webhook = api.create_webhook(&CreateWebhook::new(&receiver.url)).await?.webhook.id;
    let guest = t.create(&small()).await?;
    until("a failure", async || Ok(api.webhook(&webhook).await?.last_error.is_some())).await?;
    t.leader().await?.kill().await?;
    retry_request(async || api.delete_sandbox(guest.id()).await).await?;
    receiver.set_failing(false);

    let filter = DeliveryFilter::default().outcome(DeliveryOutcome::Delivered).sandbox(guest.id());
    until("the deletion to be delivered", async || {
        let delivered = api.deliveries(&webhook, &filter).await?.items;
        Ok(delivered.iter().any(|delivery| delivery.event_type == EventType::Deleted))
    })
    .await?;
    let (mut events, mut seen) = (receiver.events()?, BTreeSet::new());
    events.retain(|event| {
        event.sandbox.as_ref().is_some_and(|it| it.id == guest.id())
            && seen.insert(event.id.clone())
    });
    let kinds = Vec::from_iter(events.iter().map(|event| event.kind));
    assert_eq!(kinds, [EventType::Starting, EventType::Running, EventType::Deleted]);
    Ok(api.delete_webhook(&webhook).await?)
}
