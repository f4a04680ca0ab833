//! The leader's own uploads, and the step from the ledger's images to the store's.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{Call, Code, Error, Result, UploadId, cluster::Images};
use coppice_storage::{ImageRef, Upload};

use super::Leader;
use crate::{
    raft::now_ms,
    stored::{
        Borrow, CloseUpload, Command, Deliver, OpenUpload, close_upload::Product, deliver::Part,
        open_upload::Parent,
    },
};

/// After this, an upload that is still open is taken to be abandoned.
pub const UPLOAD_TIME: Duration = Duration::from_secs(6 * 3600);

/// An upload on record. Until it is closed or dropped, its objects and its parent are safe.
pub struct Registration {
    leader: Arc<Leader>,
    tenant: String,
    pub id: String,
    pub parent: Images,
    open: bool,
}

impl Leader {
    pub(super) async fn register_upload(
        self: &Arc<Self>,
        tenant: &str,
        parent: Option<Parent>,
    ) -> Result<Registration> {
        let id = String::from(UploadId::random());
        let mut registration = Registration {
            leader: self.clone(),
            tenant: tenant.to_owned(),
            id: id.clone(),
            parent: Images::default(),
            open: true,
        };
        let expires_ms = now_ms() + UPLOAD_TIME.as_secs() * 1000;
        let call = Call { tenant: tenant.to_owned(), ..Call::default() };
        self.replica
            .propose(&call, Command::OpenUpload(OpenUpload { id, expires_ms, parent }))
            .await?;
        let upload = self.replica.peek(|ledger| ledger.uploads.get(&registration.id));
        registration.parent = upload.unwrap_or_default().pinned;
        Ok(registration)
    }
}

impl Registration {
    /// Starts to write objects under it, with its tenant's key.
    pub fn begin(&self) -> Result<Upload> {
        let Self { leader, tenant, id, .. } = self;
        leader.replica.peek(|ledger| {
            let (key, keyring) =
                (leader.data_key(ledger, Some(tenant))?, leader.keyring(ledger, tenant)?);
            Ok(leader.config.store.upload(id, key, keyring))
        })
    }

    /// Keeps the images of these rows alive, and gives all that it so keeps, by row.
    pub async fn borrow(
        &self,
        pieces: Vec<String>,
        templates: Vec<String>,
    ) -> Result<BTreeMap<String, Bytes>> {
        let (replica, upload) = (&self.leader.replica, self.id.clone());
        replica.commit(Command::Borrow(Borrow { upload, pieces, templates })).await?;
        Ok(replica.peek(|ledger| ledger.uploads.get(&self.id)).unwrap_or_default().borrowed)
    }

    pub async fn deliver(&self, part: Part) -> Result<()> {
        let deliver = Deliver { upload: self.id.clone(), part: Some(part) };
        self.leader.replica.commit(Command::Deliver(deliver)).await
    }

    pub async fn close(mut self, product: Product) -> Result<()> {
        self.open = false;
        let close = CloseUpload { id: self.id.clone(), product: Some(product) };
        self.leader.replica.commit(Command::CloseUpload(close)).await
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.open {
            let (leader, id) = (self.leader.clone(), self.id.clone());
            // If this fails, the upload expires instead.
            self.leader.background(async move {
                let close = Command::CloseUpload(CloseUpload { id, product: None });
                _ = leader.replica.commit(close).await;
            });
        }
    }
}

pub fn references(images: &Images) -> Result<Vec<ImageRef>> {
    let machine = images
        .machine
        .iter()
        .flat_map(|it| [&it.memory, &it.devices, &it.working_set, &it.lookups]);
    let parts = machine.chain([&images.disk]).filter(|part| !part.is_empty());
    parts.map(|part| ImageRef::from_bytes(part).map_err(store_error)).collect()
}

pub fn store_error(error: coppice_storage::Error) -> Error {
    let code = if error.is_transient() { Code::StoreUnavailable } else { Code::Internal };
    code.because(error.to_string())
}
