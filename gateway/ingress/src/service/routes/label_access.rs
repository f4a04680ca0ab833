//! Ends the open requests of a key that is limited to labels, when their sandbox loses one of those.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use coppice_proto::{Code, Error, SandboxId, cluster::Sandbox};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::service::keyring::Key;

/// One request's access to sandboxes through their labels.
#[derive(Debug)]
pub struct LabelAccess {
    key: Arc<Key>,
    lost: CancellationToken,
}

/// The requests that are open on each sandbox through its labels.
#[derive(Default)]
pub(super) struct LabelAccesses(Mutex<HashMap<SandboxId, Vec<OpenRequest>>>);

struct OpenRequest {
    access: Weak<LabelAccess>,
    /// The version of the record that admitted it. An older record may arrive later.
    version: u64,
}

impl LabelAccess {
    /// `None` if the key's reach does not depend on labels.
    pub fn of(key: &Arc<Key>) -> Option<Arc<Self>> {
        let new = || Arc::new(Self { key: Arc::clone(key), lost: CancellationToken::new() });
        (!key.grant().labels.is_empty()).then(new)
    }

    pub async fn ended(&self) -> Error {
        self.lost.cancelled().await;
        Code::Forbidden.because("the sandbox has lost a label that the API key is limited to")
    }
}

impl LabelAccesses {
    pub fn add(&self, access: &Arc<LabelAccess>, sandbox: &str, version: u64) {
        let mut all = self.0.lock();
        let open = all.entry(SandboxId::from_stored(sandbox)).or_default();
        open.retain(OpenRequest::is_open);
        open.push(OpenRequest { access: Arc::downgrade(access), version });
    }

    /// Ends the requests that this version of a sandbox's record shuts out.
    pub fn publish(&self, sandbox: &Sandbox, version: u64) {
        let all = self.0.lock();
        let open = all.get(sandbox.id.as_str()).into_iter().flatten();
        for access in open.filter(|it| it.version < version).filter_map(|it| it.access.upgrade()) {
            if !access.key.grant().reaches(&sandbox.id, &sandbox.labels) {
                access.lost.cancel();
            }
        }
    }

    pub fn sweep(&self) {
        self.0.lock().retain(|_, open| open.iter().any(OpenRequest::is_open));
    }
}

impl OpenRequest {
    fn is_open(&self) -> bool {
        self.access.strong_count() > 0
    }
}
