//! The leader's own uploads, which it registers in the ledger so that collection spares them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{Call, Result, UploadId, cluster::Images};
use coppice_storage::Upload;

use super::context::Context;
use crate::{
    raft::now_ms,
    stored::{
        AddOutput, CloseUpload, Command, OpenUpload, PinImages, add_output::Part,
        close_upload::Product, open_upload::Parent,
    },
};

/// After this, an upload that is still open is taken to be abandoned.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// An open upload in the ledger. Until it is closed or dropped, the collector spares its objects
/// and its parent's images.
pub struct RegisteredUpload {
    cx: Arc<Context>,
    tenant: String,
    pub id: UploadId,
    pub parent: Images,
    open: bool,
}

impl RegisteredUpload {
    pub async fn open(cx: &Arc<Context>, tenant: &str, parent: Option<Parent>) -> Result<Self> {
        let id = UploadId::random();
        let mut registration = Self {
            cx: cx.clone(),
            tenant: tenant.to_owned(),
            id: id.clone(),
            parent: Images::default(),
            open: true,
        };
        let expires_ms = now_ms() + UPLOAD_TIMEOUT.as_secs() * 1000;
        let call = Call { tenant: tenant.to_owned(), ..Call::default() };
        cx.replica
            .propose(&call, Command::OpenUpload(OpenUpload { id: id.into(), expires_ms, parent }))
            .await?;
        let upload = cx.replica.read_local(|ledger| ledger.uploads.get(registration.id.as_str()));
        registration.parent = upload.unwrap_or_default().pinned;
        Ok(registration)
    }

    /// Starts writing objects under this upload, with its tenant's key.
    pub fn begin(&self) -> Result<Upload> {
        let Self { cx, tenant, id, .. } = self;
        cx.replica.read_local(|ledger| {
            let (key, keyring) =
                (cx.keys.data_key(ledger, Some(tenant))?, cx.keys.keyring(ledger, tenant)?);
            Ok(cx.config.store.upload(id.as_str(), key, keyring))
        })
    }

    /// Pins the images of these rows. Returns every image pinned so far, by row key.
    pub async fn pin_images(
        &self,
        artifacts: Vec<String>,
        templates: Vec<String>,
    ) -> Result<BTreeMap<String, Bytes>> {
        let (replica, upload) = (&self.cx.replica, self.id.to_string());
        replica.commit(Command::PinImages(PinImages { upload, artifacts, templates })).await?;
        Ok(replica
            .read_local(|ledger| ledger.uploads.get(self.id.as_str()))
            .unwrap_or_default()
            .extra_pinned)
    }

    pub async fn add_output(&self, part: Part) -> Result<()> {
        let add_output = AddOutput { upload: self.id.to_string(), part: Some(part) };
        self.cx.replica.commit(Command::AddOutput(add_output)).await
    }

    pub async fn close(mut self, product: Product) -> Result<()> {
        self.open = false;
        let close = CloseUpload { id: self.id.to_string(), product: Some(product) };
        self.cx.replica.commit(Command::CloseUpload(close)).await
    }
}

impl Drop for RegisteredUpload {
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
