//! A webhook's latest attempts. They are kept in the leader's memory, and copied to the object
//! `webhooks/ID` for the next leader.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use coppice_proto::{
    Result,
    cluster::{Delivery, DeliveryList, delivery::Outcome},
};
use coppice_storage::ObjectDir;
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::OnceCell, time::timeout};

use crate::{leader::context::Context, storage::store_error};

/// Each outcome has its own limit, so that a stream of successes does not push out a failure.
const KEPT_PER_OUTCOME: usize = 200;
/// How long a call waits for the earlier leaders' attempts.
const LOAD_TIMEOUT: Duration = Duration::from_secs(3);

pub struct DeliveryLog {
    cx: Arc<Context>,
    webhook: String,
    /// Set once the earlier leaders' attempts have been merged in.
    loaded: OnceCell<()>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Newest first.
    by_outcome: BTreeMap<Outcome, VecDeque<Delivery>>,
    /// How many attempts this leader has recorded, and how many of those it has saved.
    recorded: u64,
    saved: u64,
}

impl DeliveryLog {
    pub fn new(cx: &Arc<Context>, webhook: &str) -> Self {
        let (loaded, entries) = Default::default();
        Self { cx: cx.clone(), webhook: webhook.into(), loaded, entries }
    }

    pub fn record(&self, delivery: Delivery) {
        let mut entries = self.entries.lock();
        entries.recorded += 1;
        let latest = entries.by_outcome.entry(delivery.outcome()).or_default();
        latest.truncate(KEPT_PER_OUTCOME - 1);
        latest.push_front(delivery);
    }

    /// While the bucket is away, this may have only the present leader's attempts.
    pub async fn list(&self) -> DeliveryList {
        _ = timeout(LOAD_TIMEOUT, self.loaded.get_or_try_init(|| self.load())).await;
        DeliveryList { partial: !self.loaded.initialized(), items: self.entries.lock().all() }
    }

    /// Does nothing if no attempt is new.
    pub async fn save(&self) -> Result<()> {
        let Some(recorded) = self.entries.lock().unsaved() else { return Ok(()) };
        self.loaded.get_or_try_init(|| self.load()).await?;
        let list = self.list().await.encode_to_vec();
        let sealed = self.cx.config.cluster_key.seal(&self.label(), &list);
        objects(&self.cx).put(&self.webhook, sealed.into()).await.map_err(store_error)?;
        self.entries.lock().saved = recorded;
        Ok(())
    }

    /// A log that was sealed under an earlier cluster key counts as empty.
    async fn load(&self) -> Result<()> {
        let sealed = objects(&self.cx).get(&self.webhook).await.map_err(store_error)?;
        let opened = sealed.and_then(|it| self.cx.config.cluster_key.open(&self.label(), &it).ok());
        let earlier = opened.and_then(|it| DeliveryList::decode(&*it).ok()).unwrap_or_default();
        let mut entries = self.entries.lock();
        for delivery in earlier.items {
            let latest = entries.by_outcome.entry(delivery.outcome()).or_default();
            if latest.len() < KEPT_PER_OUTCOME {
                latest.push_back(delivery);
            }
        }
        Ok(())
    }

    fn label(&self) -> String {
        format!("deliveries\0{}", self.webhook)
    }
}

impl Entries {
    /// Newest first.
    fn all(&self) -> Vec<Delivery> {
        let mut all = Vec::from_iter(self.by_outcome.values().flatten().cloned());
        all.sort_by_key(|delivery| Reverse(delivery.at_unix_ms));
        all
    }

    fn unsaved(&self) -> Option<u64> {
        (self.recorded > self.saved).then_some(self.recorded)
    }
}

/// Deletes the logs of the webhooks that no longer exist, unless a restore has put deletes on hold.
pub async fn delete_orphans(cx: &Context) -> Result<()> {
    // The ledger is read after the list, so it has every live webhook whose log is listed.
    let mut names = objects(cx).names().await.map_err(store_error)?;
    if names.is_empty() {
        return Ok(());
    }
    cx.replica
        .read(|it| names.retain(|id| !it.header.collection_held() && !it.webhooks.contains(id)))
        .await?;
    for name in names {
        objects(cx).delete(&name).await.map_err(store_error)?;
    }
    Ok(())
}

fn objects(cx: &Context) -> ObjectDir<'_> {
    cx.config.store.object_dir("webhooks")
}
