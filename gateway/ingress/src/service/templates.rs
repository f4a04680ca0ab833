//! Templates, their builds, and the files that builds read.

use std::{pin::pin, time::Duration};

use async_stream::try_stream;
use coppice_proto::{
    BuildId, Code, Result,
    api::{Build, BuildFile, BuildLine, BuildState, Page, Template},
    cluster::{
        BuildFilePart, BuildName, Empty, ReadBuildRequest, StartBuildRequest, TagRequest,
        TemplateRequest, build_file_part::Part, catalog_client::CatalogClient, template_name,
    },
    limits::CHUNK_BYTES,
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{
    caller::Caller,
    leader::{Leader, RetryPolicy, call, scheduler_reply},
    streams::{ByteStream, StreamLimit},
};

/// How long the leader holds a long poll of a build that logs nothing.
const POLL: Duration = Duration::from_secs(20);

/// A build's state, and its log from some line on. Once the build has ended, the log is complete.
pub struct BuildLog {
    pub build: Build,
    pub lines: Vec<BuildLine>,
}

/// Parses a build's id from a request. A malformed id names no build, so it is "not found".
pub fn build_id(text: &str) -> Result<BuildId> {
    text.parse().map_err(|_| Code::NotFound.because(format!("there is no build {text:.80}")))
}

#[derive(Clone)]
pub struct Templates {
    pub(super) leader: Leader,
    pub(super) streams: StreamLimit,
}

impl Templates {
    pub async fn list(&self, caller: &Caller) -> Result<Page<Template>> {
        let all =
            call!(self.leader.scheduler().list_templates, caller, RetryPolicy::Always, Empty {})
                .await?;
        Ok(Page::new(all.items, None))
    }

    /// Ignores a tag or a build id after the name.
    pub async fn get(&self, caller: &Caller, reference: &str) -> Result<Template> {
        let (name, mut all) = (template_name(reference), self.list(caller).await?.items);
        let found = all.extract_if(.., |template| template.name == name).next();
        found.ok_or_else(|| Code::NotFound.because(format!("there is no template {name:.80}")))
    }

    pub async fn delete(&self, caller: &Caller, template: String) -> Result<()> {
        let request = TemplateRequest { template };
        call!(self.leader.catalog().delete_template, caller, RetryPolicy::WithGeneratedKey, request)
            .await
            .map(drop)
    }

    /// `target` is a build's id, or another tag.
    pub async fn set_tag(
        &self,
        caller: &Caller,
        template: String,
        tag: String,
        target: String,
    ) -> Result<Build> {
        let request = TagRequest { template, tag, target };
        Ok(call!(self.leader.catalog().set_tag, caller, RetryPolicy::Always, request).await?.into())
    }

    pub async fn delete_tag(&self, caller: &Caller, template: String, tag: String) -> Result<()> {
        let request = TagRequest { template, tag, ..TagRequest::default() };
        call!(self.leader.catalog().delete_tag, caller, RetryPolicy::WithGeneratedKey, request)
            .await
            .map(drop)
    }

    /// Returns once the build is recorded. The request may carry an id that a front handed out
    /// earlier.
    pub async fn start_build(&self, caller: &Caller, request: StartBuildRequest) -> Result<Build> {
        Ok(call!(self.leader.catalog().start_build, caller, RetryPolicy::WithGeneratedKey, request)
            .await?
            .into())
    }

    /// Newest first.
    pub async fn builds(&self, caller: &Caller, template: String) -> Result<Page<Build>> {
        let request = TemplateRequest { template };
        let all =
            call!(self.leader.catalog().list_builds, caller, RetryPolicy::Always, request).await?;
        Ok(Page::new(all.items, None))
    }

    pub async fn build(&self, caller: &Caller, id: &BuildId) -> Result<Build> {
        Ok(self.read_build(caller, id, None, Duration::ZERO).await?.build)
    }

    /// Returns the log without its first `from` lines.
    pub async fn build_log(&self, caller: &Caller, id: &BuildId, from: u64) -> Result<BuildLog> {
        self.read_build(caller, id, Some(from), Duration::ZERO).await
    }

    /// Like [`Self::build_log`], and then streams new lines until the build ends.
    pub async fn follow_build(
        &self,
        caller: Caller,
        id: BuildId,
        mut from: u64,
    ) -> Result<BoxStream<'static, Result<BuildLog>>> {
        let (templates, permit) = (self.clone(), self.streams.acquire()?);
        let mut log = self.build_log(&caller, &id, from).await?;
        let all = try_stream! {
            let _permit = permit;
            while log.build.state == BuildState::Building {
                from += log.lines.len() as u64;
                yield log;
                log = templates.read_build(&caller, &id, Some(from), POLL).await?;
            }
            yield log;
        };
        Ok(all.boxed())
    }

    pub async fn cancel_build(&self, caller: &Caller, id: &BuildId) -> Result<Build> {
        let request = BuildName { name: id.to_string() };
        Ok(call!(self.leader.catalog().cancel_build, caller, RetryPolicy::Always, request)
            .await?
            .into())
    }

    pub async fn build_file(&self, caller: &Caller, name: String) -> Result<BuildFile> {
        let request = BuildName { name };
        Ok(call!(self.leader.catalog().get_build_file, caller, RetryPolicy::Always, request)
            .await?
            .into())
    }

    /// Stores `body` under the name, replacing any earlier file. An upload that is cut short
    /// changes nothing.
    pub async fn put_build_file(
        &self,
        caller: &Caller,
        name: String,
        body: ByteStream,
    ) -> Result<BuildFile> {
        let _permit = self.streams.acquire()?;
        // A streamed request cannot be redirected to the leader, so an ordinary call finds the
        // leader first.
        if let Err(error) = self.build_file(caller, name.clone()).await
            && error.code != Code::NotFound
        {
            return Err(error);
        }
        let (parts, queued) = mpsc::channel(4);
        let all = tokio_stream::once(Part::Name(name)).chain(ReceiverStream::new(queued));
        let request = caller.call.request(all.map(|part| BuildFilePart { part: Some(part) }));
        let mut leader = CatalogClient::new(self.leader.schedulers.likely_leader());
        let mut stored = pin!(leader.put_build_file(request));
        let stored = tokio::select! {
            early = &mut stored => early,
            sent = send(body, parts) => sent.map(|()| stored)?.await,
        };
        Ok(scheduler_reply(stored)?.into())
    }

    pub async fn clear_build_cache(&self, caller: &Caller) -> Result<()> {
        call!(self.leader.catalog().clear_build_cache, caller, RetryPolicy::Always, Empty {})
            .await
            .map(drop)
    }

    async fn read_build(
        &self,
        caller: &Caller,
        id: &BuildId,
        from: Option<u64>,
        wait: Duration,
    ) -> Result<BuildLog> {
        let wait_ms = wait.as_millis().try_into().unwrap_or(u32::MAX);
        let request = ReadBuildRequest { build: id.to_string(), from, wait_ms };
        let log =
            call!(self.leader.catalog().read_build, caller, RetryPolicy::Always, request).await?;
        let lines = log.lines.into_iter().map(Into::into).collect();
        Ok(BuildLog { build: log.build.unwrap_or_default().into(), lines })
    }
}

/// Stops early if the leader stops reading. The leader's reply then says why.
async fn send(mut body: ByteStream, parts: mpsc::Sender<Part>) -> Result<()> {
    while let Some(mut bytes) = body.try_next().await? {
        while !bytes.is_empty() {
            let data = Part::Data(bytes.split_to(bytes.len().min(CHUNK_BYTES)));
            if parts.send(data).await.is_err() {
                return Ok(());
            }
        }
    }
    _ = parts.send(Part::End(Empty {})).await;
    Ok(())
}
