//! The leader's own uploads, which it registers in the ledger so that collection spares them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{Call, Result, UploadId, cluster::Images};
use coppice_storage::Upload;

use super::context::Context;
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
    cx: Arc<Context>,
    tenant: String,
    pub id: UploadId,
    pub parent: Images,
    open: bool,
}

impl Registration {
    pub async fn open(cx: &Arc<Context>, tenant: &str, parent: Option<Parent>) -> Result<Self> {
        let id = UploadId::random();
        let mut registration = Self {
            cx: cx.clone(),
            tenant: tenant.to_owned(),
            id: id.clone(),
            parent: Images::default(),
            open: true,
        };
        let expires_ms = now_ms() + UPLOAD_TIME.as_secs() * 1000;
        let call = Call { tenant: tenant.to_owned(), ..Call::default() };
        cx.replica
            .propose(&call, Command::OpenUpload(OpenUpload { id: id.into(), expires_ms, parent }))
            .await?;
        let upload = cx.replica.peek(|ledger| ledger.uploads.get(registration.id.as_str()));
        registration.parent = upload.unwrap_or_default().pinned;
        Ok(registration)
    }

    /// Starts to write objects under it, with its tenant's key.
    pub fn begin(&self) -> Result<Upload> {
        let Self { cx, tenant, id, .. } = self;
        cx.replica.peek(|ledger| {
            let (key, keyring) =
                (cx.keys.data_key(ledger, Some(tenant))?, cx.keys.keyring(ledger, tenant)?);
            Ok(cx.config.store.upload(id.as_str(), key, keyring))
        })
    }

    /// Keeps the images of these rows alive, and gives all that it so keeps, by row.
    pub async fn borrow(
        &self,
        pieces: Vec<String>,
        templates: Vec<String>,
    ) -> Result<BTreeMap<String, Bytes>> {
        let (replica, upload) = (&self.cx.replica, self.id.to_string());
        replica.commit(Command::Borrow(Borrow { upload, pieces, templates })).await?;
        Ok(replica.peek(|ledger| ledger.uploads.get(self.id.as_str())).unwrap_or_default().borrowed)
    }

    pub async fn deliver(&self, part: Part) -> Result<()> {
        let deliver = Deliver { upload: self.id.to_string(), part: Some(part) };
        self.cx.replica.commit(Command::Deliver(deliver)).await
    }

    pub async fn close(mut self, product: Product) -> Result<()> {
        self.open = false;
        let close = CloseUpload { id: self.id.to_string(), product: Some(product) };
        self.cx.replica.commit(Command::CloseUpload(close)).await
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.open {
            let (cx, id) = (self.cx.clone(), self.id.to_string());
            // If this fails, the upload expires instead.
            self.cx.spawn(async move {
                let close = Command::CloseUpload(CloseUpload { id, product: None });
                _ = cx.replica.commit(close).await;
            });
        }
    }
}
