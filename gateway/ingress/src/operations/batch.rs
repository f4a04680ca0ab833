//! Uploads that share one sync of the sandbox's disk.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    agent::{Entry, PathRequest},
    api::GuestPath,
};
use futures::Stream;

use super::{Caller, Content, Operations, distrust};

/// Its files are durable only once [`Self::sync`] has succeeded.
pub struct UploadBatch<'a> {
    operations: &'a Operations,
    caller: Caller,
    sandbox: &'a str,
    /// The sandbox's generation when the first file was written.
    generation: Option<u32>,
}

impl Operations {
    pub fn upload_batch<'a>(&'a self, caller: &Caller, sandbox: &'a str) -> UploadBatch<'a> {
        let mut caller = caller.clone();
        caller.call.sync = Some(false);
        UploadBatch { operations: self, caller, sandbox, generation: None }
    }
}

impl UploadBatch<'_> {
    /// Makes a new file, so the attributes of one that it replaces are gone.
    pub async fn write(
        &mut self,
        at: GuestPath,
        attributes: BTreeMap<String, Bytes>,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Entry> {
        let Self { operations, caller, sandbox, generation } = self;
        operations.upload(caller, sandbox, Content::File, at.clone(), content).await?;
        let placement = operations.known(caller, sandbox);
        *generation = generation.or(placement.map(|placement| placement.sandbox.generation));
        operations.set_attributes(caller, sandbox, at, attributes).await
    }

    /// The request rides on a `Stat`, which workers of every release serve.
    pub async fn sync(self) -> Result<()> {
        let Self { operations, mut caller, sandbox, generation } = self;
        caller.call.sync = Some(true);
        let synced =
            operations.reach_repeatable(&caller, sandbox, Duration::ZERO, |workspace| async move {
                if generation.is_some_and(|first| first != workspace.placement.sandbox.generation) {
                    return Err(Code::HistoryChanged.because(
                        "the sandbox was rolled back or rebooted during the upload; send it again",
                    ));
                }
                let root = PathRequest { path: "/".into(), user: "0".into() };
                distrust::answer(workspace.client().stat(workspace.request(root)).await)
            });
        synced.await.map(drop)
    }
}
