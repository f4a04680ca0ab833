//! Syncs a guest's changed files before the calls that changed them are answered.
//!
//! The guest's sync ends in a flush of its disk, which the VMM passes to the pager as an `fsync`.
//! Each VM has one sync in flight at most, and the calls that end meanwhile share the next.

use std::{
    collections::HashMap,
    error::Error as _,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use coppice_mesh::Link;
use coppice_proto::{
    Call, Epoch,
    agent::{SyncRequest, control_client::ControlClient},
};
use parking_lot::Mutex;

use super::{MESSAGE_HEADER_BYTES, changes_files};
use crate::reconciler::PlacementId;

/// This is shorter than the ingress's timeout, so that the caller gets the real cause.
const TIMEOUT_S: u32 = 240;
const MAX_REPLY_BYTES: usize = 4 << 10;

/// The group of each placement that has a call in need of a sync.
#[derive(Default)]
pub struct SyncGroups(Mutex<HashMap<PlacementId, Weak<SyncGroup>>>);

struct SyncGroup {
    agent: Link,
    /// How many syncs have begun.
    begun: AtomicU64,
    /// The number and outcome of the last that ended. It is locked while one runs.
    ended: tokio::sync::Mutex<(u64, Result<(), SyncError>)>,
}

#[derive(Clone)]
pub enum SyncError {
    Disconnected,
    Failed(String),
}

/// The point in a response from which nothing may reach the caller before a sync.
pub struct Barrier {
    group: Arc<SyncGroup>,
    bytes_before: usize,
}

impl SyncGroups {
    /// Returns `None` for a call that needs no sync.
    pub fn barrier(&self, call: &Call, method: &str, agent: &Link) -> Option<Barrier> {
        // An upload's first answer is an empty message, which says that its target is open.
        let is_upload = matches!(method, "WriteFile" | "WriteArchive");
        let bytes_before = if is_upload { MESSAGE_HEADER_BYTES } else { 0 };
        let needed = call.sync.unwrap_or(changes_files(method));
        needed.then(|| Barrier { group: self.group(call, agent), bytes_before })
    }

    fn group(&self, call: &Call, agent: &Link) -> Arc<SyncGroup> {
        let (mut groups, key) = (self.0.lock(), PlacementId::new(&call.sandbox, Epoch(call.epoch)));
        groups.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let ended = tokio::sync::Mutex::new((0, Ok(())));
            let group = Arc::new(SyncGroup { agent: agent.clone(), begun: 0.into(), ended });
            groups.retain(|_, group| group.strong_count() > 0);
            groups.insert(key, Arc::downgrade(&group));
            group
        })
    }
}

impl Barrier {
    /// Counts the response's next `bytes`, and says whether any of them lies past the barrier.
    pub fn is_reached_by(&mut self, bytes: usize) -> bool {
        let reached = bytes > self.bytes_before;
        self.bytes_before = self.bytes_before.saturating_sub(bytes);
        reached
    }

    /// Waits for a sync that began after this was called.
    pub async fn sync(self) -> Result<(), SyncError> {
        let SyncGroup { agent, begun, ended } = &*self.group;
        let too_early = begun.load(SeqCst);
        let mut ended = ended.lock().await;
        if ended.0 <= too_early {
            let number = begun.fetch_add(1, SeqCst) + 1;
            *ended = (number, sync_guest(agent.clone()).await);
        }
        ended.1.clone()
    }
}

async fn sync_guest(agent: Link) -> Result<(), SyncError> {
    let mut control = ControlClient::new(agent).max_decoding_message_size(MAX_REPLY_BYTES);
    let request =
        SyncRequest { timeout_ms: TIMEOUT_S * 1000, only_api_changes: true, skip_zeroing: true };
    match control.sync(request).await {
        Ok(reply) if reply.get_ref().synced => Ok(()),
        Ok(_) => Err(SyncError::Failed(format!("the sync took more than {TIMEOUT_S} s"))),
        Err(status) if status.code() == tonic::Code::Unavailable || status.source().is_some() => {
            Err(SyncError::Disconnected)
        }
        Err(status) => Err(SyncError::Failed(format!("{:.200}", status.message()))),
    }
}
