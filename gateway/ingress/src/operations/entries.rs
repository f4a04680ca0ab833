//! Finding out what a sandbox's folders hold, and rearranging it.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use bytes::Bytes;
use coppice_proto::{
    Result,
    agent::{
        AttributesRequest, DESCRIPTION_BYTES, Entry, LIST_DEPTH, ListRequest, MoveRequest,
        PathRequest,
    },
    api::{GuestPath, MakeFolder, MoveFile, Page},
};

use super::{Caller, Operations, Paging, check, distrust, files::path_request};

impl Operations {
    pub async fn stat(&self, caller: &Caller, sandbox: &str, at: GuestPath) -> Result<Entry> {
        let request = &path_request(at)?;
        let entry =
            self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
                distrust::answer(workspace.client().stat(workspace.request(request.clone())).await)
            });
        entry.await
    }

    pub async fn list_folder(
        &self,
        caller: &Caller,
        sandbox: &str,
        at: GuestPath,
        depth: Option<u32>,
        paging: Paging,
    ) -> Result<Page<Entry>> {
        let limit = paging.checked_limit()?;
        let after = BASE64.decode(paging.cursor.unwrap_or_default());
        let request = &ListRequest {
            folder: Some(path_request(at)?),
            depth: check::within("depth", depth.unwrap_or(1), 1..=LIST_DEPTH)?,
            after: after.map_err(|_| check::invalid("`cursor` is not from this list"))?.into(),
            limit,
        };
        let listing =
            self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
                let mut client = workspace.client().max_decoding_message_size(DESCRIPTION_BYTES);
                distrust::answer(client.list_folder(workspace.request(request.clone())).await)
            });
        let listing = listing.await?;
        if listing.entries.len() > limit as usize {
            return Err(distrust::nonsense("more entries than were asked for"));
        }
        let next = (!listing.next.is_empty()).then(|| BASE64.encode(listing.next));
        Ok(Page::new(listing.entries, next))
    }

    /// The folder, and whether it had to be made.
    pub async fn make_folder(
        &self,
        caller: &Caller,
        sandbox: &str,
        MakeFolder { path, user, .. }: MakeFolder,
    ) -> Result<(Entry, bool)> {
        let request = &PathRequest { path: check::path("path", path)?, user: check::user(user)? };
        let folder = self.reach(caller, sandbox, |workspace| async move {
            let request = workspace.request(request.clone());
            distrust::answer(workspace.client().make_folder(request).await)
        });
        let folder = folder.await?;
        let entry = folder.entry.ok_or_else(|| distrust::nonsense("a folder with no entry"))?;
        Ok((entry, folder.made))
    }

    pub async fn move_file(
        &self,
        caller: &Caller,
        sandbox: &str,
        asked: MoveFile,
    ) -> Result<Entry> {
        let (path, user) = (check::path("source", asked.source)?, check::user(asked.user)?);
        let request = &MoveRequest {
            source: Some(PathRequest { path, user }),
            destination: check::path("destination", asked.destination)?,
            overwrite: asked.overwrite.unwrap_or(false),
        };
        let entry = self.reach(caller, sandbox, |workspace| async move {
            distrust::answer(workspace.client().r#move(workspace.request(request.clone())).await)
        });
        entry.await
    }

    /// Adds to a file's extended attributes. Their names go without the `user.` that all have.
    pub async fn set_attributes(
        &self,
        caller: &Caller,
        sandbox: &str,
        at: GuestPath,
        attributes: BTreeMap<String, Bytes>,
    ) -> Result<Entry> {
        let request = &AttributesRequest { file: Some(path_request(at)?), attributes };
        let entry =
            self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
                let request = workspace.request(request.clone());
                distrust::answer(workspace.client().set_attributes(request).await)
            });
        entry.await
    }
}
