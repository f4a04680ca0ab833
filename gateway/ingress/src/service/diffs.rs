//! The differences between two snapshots or sandboxes, which a disk's reader works out.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use bytes::Bytes;
use coppice_proto::{
    Result,
    agent::DESCRIPTION_BYTES,
    api::{DiffEntry, DiffOptions, MAX_FILES_CHANGED, Page},
    disks::{DiffFilter, DiffRequest, OpenRequest, PatchRequest, Subject, open_request::Purpose},
};

use super::{
    agents::untrusted::{self, Reply},
    caller::Caller,
    check,
    disks::Disks,
    download::{DataStream, Download},
    paging::Paging,
    streams::StreamLimit,
};
use crate::limits::{EXCLUDE_PATTERN_BYTES, EXCLUDE_PATTERNS, Limits, PATH_BYTES, REFERENCE_BYTES};

/// The length of `Opened.version`, with which a cursor begins.
const VERSION_BYTES: usize = 16;

pub struct Diffs {
    pub(super) disks: Arc<Disks>,
    pub(super) streams: StreamLimit,
    pub(super) limits: Limits,
}

impl Diffs {
    /// The cursor names the images of the first page, so that a sandbox that runs on is not
    /// captured again, and the pages add up to one diff.
    pub async fn page(
        &self,
        caller: &Caller,
        to: Subject,
        options: DiffOptions,
        paging: Paging,
    ) -> Result<Page<DiffEntry>> {
        let limit = paging.checked_limit()?;
        let (version, after) = paging.cursor.map(parse_cursor).transpose()?.unwrap_or_default();
        let (open, filter) = requests(to, options)?;
        let open = OpenRequest { version, ..open };
        let request = &DiffRequest { filter: Some(filter), after, limit };
        let _permit = self.streams.acquire()?;
        let reply = self.disks.call(caller, &open, |reader| async move {
            let mut client = reader.client().max_decoding_message_size(DESCRIPTION_BYTES);
            let reply = reader.reply(client.diff(reader.request(request.clone())).await)?;
            Ok((reply, reader.version))
        });
        let (Reply { message: page, may_be_behind, .. }, version) = reply.await?;
        let entries = untrusted::diff_entries(request, page.entries, &page.next)?;
        let next = (!page.next.is_empty()).then(|| BASE64.encode([version, page.next].concat()));
        let mut page = Page::new(entries, next);
        page.may_be_behind = may_be_behind;
        Ok(page)
    }

    pub async fn patch(
        &self,
        caller: &Caller,
        to: Subject,
        options: DiffOptions,
    ) -> Result<Download> {
        let (open, filter) = requests(to, options)?;
        let request = &PatchRequest { filter: Some(filter) };
        let permit = self.streams.acquire()?;
        let stream = self.disks.call(caller, &open, |reader| async move {
            let response = reader.client().patch(reader.request(request.clone())).await;
            DataStream::begin(reader.reply(response)?).await
        });
        stream.await?.into_download(None, permit, self.limits.response_timeout)
    }

    /// How many paths other than directories differ between two snapshots.
    pub(super) async fn count(&self, caller: &Caller, from: &str, to: &str) -> Result<u32> {
        let open = open_request(Some(Subject::snapshot(from)), Subject::snapshot(to));
        let count = self.disks.call(caller, &open, |reader| async move {
            let request = reader.request(DiffFilter::default());
            reader.reply(reader.client().count_changes(request).await)
        });
        Ok(count.await?.message.files.min(MAX_FILES_CHANGED))
    }
}

fn open_request(from: Option<Subject>, to: Subject) -> OpenRequest {
    OpenRequest { purpose: Purpose::Diff.into(), subject: Some(to), from, version: Bytes::new() }
}

/// Checks all that it can before the leader is asked, since opening a sandbox captures it.
fn requests(to: Subject, options: DiffOptions) -> Result<(OpenRequest, DiffFilter)> {
    let DiffOptions { from, path, exclude, .. } = options;
    if let Some(from) = &from {
        check::non_empty("from", from, REFERENCE_BYTES)?;
    }
    if let Some(path) = &path {
        check::non_empty("path", path, PATH_BYTES)?;
        if !path.starts_with('/') {
            return Err(check::invalid("a diff's `path` must be absolute, as in `/srv/project`"));
        }
    }
    if exclude.len() > EXCLUDE_PATTERNS {
        let count = exclude.len();
        return Err(check::invalid(format!(
            "`exclude` is given {count} times, and the limit is {EXCLUDE_PATTERNS}"
        )));
    }
    for pattern in &exclude {
        check::non_empty("exclude", pattern, EXCLUDE_PATTERN_BYTES)?;
    }
    let filter = DiffFilter { path: path.unwrap_or_default(), exclude };
    Ok((open_request(from.map(Subject::either), to), filter))
}

/// Returns the images' version, and the reader's own position.
fn parse_cursor(cursor: String) -> Result<(Bytes, Bytes)> {
    let bytes = BASE64.decode(cursor).ok().filter(|bytes| bytes.len() > VERSION_BYTES);
    let mut after = Bytes::from(bytes.ok_or_else(check::foreign_cursor)?);
    Ok((after.split_to(VERSION_BYTES), after))
}
