//! What directories hold, and how that changes.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use async_stream::try_stream;
use coppice_proto::api::{Entry, FileChange, GuestPath, MakeFolder, MoveFile, Page};
use futures::{Stream, StreamExt, stream::BoxStream};
use reqwest::{Method, StatusCode};

use crate::{
    Client, Download, Error, Paging, Result, Source, paging,
    request::Request,
    sse::{Connection, ResumableStream},
};

impl Client {
    /// Describes a symlink itself, not what it leads to.
    pub async fn stat(
        &self,
        source: impl Into<Source>,
        path: impl Into<GuestPath>,
    ) -> Result<Entry> {
        self.entry_request(&source.into(), "stat", &path.into())?.send_json().await
    }

    /// What a directory holds, `depth` levels down: depth first, and by name.
    pub async fn list_folder(
        &self,
        source: impl Into<Source>,
        path: impl Into<GuestPath>,
        depth: u32,
    ) -> Result<Vec<Entry>> {
        let (source, at) = (&source.into(), &path.into());
        paging::all(|paging| async move {
            let paging = Paging { limit: Some(1000), ..paging };
            self.list_folder_page(source, at.clone(), depth, &paging).await
        })
        .await
    }

    pub async fn list_folder_page(
        &self,
        source: impl Into<Source>,
        path: impl Into<GuestPath>,
        depth: u32,
        paging: &Paging,
    ) -> Result<Page<Entry>> {
        let request = self.entry_request(&source.into(), "list", &path.into())?;
        request.query(&[("depth", depth)]).query(paging).send_json().await
    }

    /// Makes the directories above it too. One that is there already is no error.
    pub async fn make_folder(
        &self,
        target: impl Into<Source>,
        path: impl Into<GuestPath>,
    ) -> Result<Entry> {
        let request = MakeFolder::from(path.into());
        self.post(&target.into().route(&["files", "mkdir"]))?.json(&request).send_json().await
    }

    pub async fn move_file(&self, target: impl Into<Source>, request: &MoveFile) -> Result<Entry> {
        self.post(&target.into().route(&["files", "move"]))?.json(request).send_json().await
    }

    /// A file from `offset` on: at most `length` bytes, or all the rest.
    pub async fn read_range(
        &self,
        source: impl Into<Source>,
        path: impl Into<GuestPath>,
        offset: u64,
        length: Option<u64>,
    ) -> Result<Download> {
        let last = match length {
            Some(0) => return Err(Error::Invalid("a range holds at least one byte".into())),
            Some(length) => offset.saturating_add(length - 1).to_string(),
            None => String::new(),
        };
        let request = self.file_request(Method::GET, &source.into(), &["files"], &path.into())?;
        let response =
            request.header("range", &format!("bytes={offset}-{last}")).send_raw().await?;
        Ok(match response.status() {
            StatusCode::PARTIAL_CONTENT => Download::new(response),
            // A file that states no size, as those in `/proc` do, is sent whole.
            _ => Download::new(response).slice(offset, length.unwrap_or(u64::MAX)),
        })
    }

    /// Follows the changes to a directory. None that is made after this returns is missed
    /// unreported.
    pub async fn watch(
        &self,
        sandbox: &str,
        path: impl Into<GuestPath>,
        recursive: bool,
    ) -> Result<FileChanges> {
        FileChanges::open(self.clone(), sandbox.into(), path.into(), recursive, None).await
    }

    /// Goes back to a watch, from just after the event with this id, here or in a branch.
    pub async fn watch_after(
        &self,
        sandbox: &str,
        path: impl Into<GuestPath>,
        event: &str,
    ) -> Result<FileChanges> {
        FileChanges::open(self.clone(), sandbox.into(), path.into(), false, Some(event)).await
    }

    fn entry_request(&self, source: &Source, route: &str, at: &GuestPath) -> Result<Request> {
        self.file_request(Method::GET, source, &["files", route], at)
    }
}

/// A [`Stream`] of a directory's changes, which ends only after an error.
///
/// It reconnects by itself, and gives up after a minute or when the sandbox is suspended.
/// [`Client::watch_after`] can then resume from [`Self::last_event_id`].
pub struct FileChanges {
    last_event_id: String,
    rest: BoxStream<'static, Result<(String, FileChange)>>,
}

impl FileChanges {
    async fn open(
        client: Client,
        sandbox: Source,
        at: GuestPath,
        recursive: bool,
        after: Option<&str>,
    ) -> Result<Self> {
        let follow = move || {
            Ok(client.entry_request(&sandbox, "watch", &at)?.query(&[("recursive", recursive)]))
        };
        let first: Result<Request> = follow();
        let first = first?.header("last-event-id", after.unwrap_or_default());
        let (connection, start) = Connection::open(first).await?;
        let mut stream = ResumableStream::new(connection, &start, follow);
        let rest = try_stream! {
            loop {
                let message = stream.next().await?;
                if message.event == "change" {
                    yield (message.id, serde_json::from_str(&message.data)?);
                }
            }
        };
        Ok(Self { last_event_id: start.id, rest: rest.boxed() })
    }

    /// The id of the last event that was read.
    pub fn last_event_id(&self) -> &str {
        &self.last_event_id
    }
}

impl Stream for FileChanges {
    type Item = Result<FileChange>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.rest.poll_next_unpin(cx)).transpose()?;
        Poll::Ready(next.map(|(id, change)| {
            self.last_event_id = id;
            Ok(change)
        }))
    }
}

impl fmt::Debug for FileChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileChanges").field("after", &self.last_event_id).finish_non_exhaustive()
    }
}
