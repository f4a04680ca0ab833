//! Serves `VolumeTickets` and `VolumeFiles`. Each call has a session of its own.

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result,
    agent::{
        Data, Done, Entry, Folder, ListRequest, Listing, MoveRequest, PathRequest, RangeRequest,
        Upload,
        upload::{Part, Target},
    },
    cluster::{
        IssueTicketRequest, MakeFolderRequest, SetMetadataRequest, VolumeTicket,
        issue_ticket_request::Content, volume_files_server::VolumeFiles,
        volume_tickets_server::VolumeTickets,
    },
};
use coppice_telemetry::Histogram;
use coppice_volume::{Client, Files, Incoming, Origin, Session};
use futures::{StreamExt, stream, stream::BoxStream};
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::sessions::{SessionConfig, Sessions, Source};
use crate::{
    error::explain,
    limiter::TenantLimiter,
    tickets::{InUse, TicketTable},
};

/// One tenant's calls at once. All tenants together get twice as many.
const CALLS_PER_TENANT: usize = 32;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);
/// An upload that sends nothing for this long is cut off.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// A call fails once its volume has been stalled for this long, which outlasts an election.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// No call keeps its volume's data from collection for longer.
const CALL_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

static CALLS: Histogram<2> = Histogram::new(
    "coppice_file_call_seconds",
    "Calls on a volume's files, from their arrival to their last byte",
    ["call", "outcome"],
);

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

pub struct FileService {
    sessions: Arc<Sessions>,
    tickets: TicketTable<Permission>,
    limiter: Arc<TenantLimiter>,
}

struct Permission {
    tenant: String,
    session: Arc<Session>,
    _in_use: InUse,
}

impl FileService {
    pub fn new(sessions: Arc<Sessions>) -> Self {
        let limiter = Arc::new(TenantLimiter::new(CALLS_PER_TENANT));
        Self { sessions, tickets: TicketTable::default(), limiter }
    }

    async fn open(&self, request: IssueTicketRequest) -> anyhow::Result<Arc<Session>> {
        let IssueTicketRequest { volume, keys, content, write_token, .. } = request;
        let is_read_only = write_token.is_none();
        let source = match content {
            Some(Content::Head(head)) => {
                let token = write_token.unwrap_or_default();
                Source::Tree(self.sessions.heads.call(&volume, token, head.try_into()?))
            }
            Some(Content::Bucket(access)) => Source::Bucket(access),
            None => anyhow::bail!("the ticket names no content"),
        };
        let config = SessionConfig {
            source,
            keys: &keys,
            is_read_only,
            origin: Origin::Restored,
            saved: None,
        };
        Ok(self.sessions.open(config).await?.session)
    }

    /// Uses up the call's ticket, and starts `work` on its volume within the limits. It runs in a
    /// task, so that those hold while nobody polls the answer. An upload whose caller has
    /// left can then also remove what it began.
    fn start<M, T, F>(
        &self,
        name: &'static str,
        request: Request<M>,
        work: impl FnOnce(Files, M) -> F,
    ) -> Result<JoinHandle<Result<T>>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let (call, began, limiter) = (Call::of(&request), Instant::now(), self.limiter.clone());
        let permission = self.tickets.redeem(&call.ticket).filter(|it| it.tenant == call.tenant);
        let expired =
            || Code::StaleEpoch.because("the worker's permission to use the volume has expired");
        let permission = permission.ok_or_else(expired)?;
        let work = work(Files::new(Client::new(permission.session.clone())), request.into_inner());
        let limited = async move {
            let Permission { tenant, session, _in_use } = permission;
            let busy =
                |_| Code::LimitExceeded.because("too many calls on volumes' files are under way");
            let _permit = timeout(QUEUE_TIMEOUT, limiter.acquire(&tenant)).await.map_err(busy)?;
            tokio::select! {
                outcome = work => outcome,
                cause = stalled(&session) => Err(Code::StoreUnavailable.because(cause)),
                () = sleep(CALL_TIMEOUT) => Err(Code::RequestTimeout.because("a call may take at most 6 hours")),
            }
        };
        Ok(tokio::spawn(async move {
            let outcome = limited.await;
            let code = outcome.as_ref().map_or_else(|error| error.code.name(), |_| "ok");
            CALLS.observe([name, code], began.elapsed());
            outcome
        }))
    }

    async fn unary<M, T, F>(
        &self,
        name: &'static str,
        request: Request<M>,
        work: impl FnOnce(Files, M) -> F,
    ) -> Reply<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        Ok(Response::new(outcome_of(self.start(name, request, work)?).await?))
    }

    /// Answers with what `work` sends. It waits for the first message, so that work which cannot
    /// begin fails the call itself.
    async fn streaming<M, T, F>(
        &self,
        name: &'static str,
        request: Request<M>,
        work: impl FnOnce(Files, M, mpsc::Sender<T>) -> F,
    ) -> Reply<Items<T>>
    where
        F: Future<Output = Result<()>> + Send + 'static,
        T: Send + 'static,
    {
        let (sender, mut messages) = mpsc::channel(8);
        let task = self.start(name, request, |files, message| work(files, message, sender))?;
        let Some(first) = messages.recv().await else {
            outcome_of(task).await?;
            return Ok(Response::new(stream::empty().boxed()));
        };
        let failure =
            stream::once(outcome_of(task)).filter_map(|outcome| async { outcome.err().map(Err) });
        let messages = stream::iter([first]).chain(ReceiverStream::new(messages)).map(Ok);
        Ok(Response::new(messages.chain(failure).boxed()))
    }
}

async fn outcome_of<T>(task: JoinHandle<Result<T>>) -> Result<T, Status> {
    Ok(task.await.map_err(|error| Code::Internal.because(error.to_string()))??)
}

/// Returns the cause once the session has been stalled for [`STALL_TIMEOUT`].
async fn stalled(session: &Session) -> String {
    let mut since = Instant::now();
    loop {
        sleep(CHECK_INTERVAL).await;
        match session.backend().stall() {
            Some(cause) if since.elapsed() >= STALL_TIMEOUT => return cause,
            Some(_) => {}
            None => since = Instant::now(),
        }
    }
}

/// Splits an upload into its target and its data.
async fn receive(mut parts: Streaming<Upload>) -> Result<(Target, Incoming)> {
    let Some(Part::Target(target)) = next_part(&mut parts).await? else {
        return Err(Code::InvalidRequest.because("an upload must begin with its target"));
    };
    let data = stream::try_unfold(parts, |mut parts| async {
        match next_part(&mut parts).await? {
            Some(Part::Data(data)) => Ok(Some((data, parts))),
            Some(Part::End(_)) => Ok(None),
            _ => Err(Code::InvalidRequest.because("the upload was cut short")),
        }
    });
    Ok((target, data.boxed()))
}

async fn next_part(parts: &mut Streaming<Upload>) -> Result<Option<Part>> {
    let silent = |_| Code::RequestTimeout.because("the upload sent nothing for 60 s");
    Ok(timeout(SILENCE_TIMEOUT, parts.message()).await.map_err(silent)??.and_then(|it| it.part))
}

/// Tells an upload's sender that its target is open, or that it is complete.
fn acknowledge(replies: &mpsc::Sender<Done>) {
    _ = replies.try_send(Done {});
}

#[tonic::async_trait]
impl VolumeTickets for FileService {
    type IssueStream = Items<VolumeTicket>;

    async fn issue(&self, request: Request<IssueTicketRequest>) -> Reply<Self::IssueStream> {
        let tenant = request.get_ref().tenant.clone();
        let session = self.open(request.into_inner()).await;
        let session =
            session.map_err(|error| explain(Code::Internal, "opening a volume", &error))?;
        let tickets = self.tickets.issue(|_in_use| Permission { tenant, session, _in_use });
        let tickets = tickets.map(|ticket| Ok(VolumeTicket { ticket, ..VolumeTicket::default() }));
        Ok(Response::new(tickets.boxed()))
    }
}

#[tonic::async_trait]
impl VolumeFiles for FileService {
    type ReadFileStream = Items<Data>;
    type ReadRangeStream = Items<Data>;
    type ReadArchiveStream = Items<Data>;
    type WriteFileStream = Items<Done>;
    type WriteArchiveStream = Items<Done>;

    async fn read_file(&self, request: Request<PathRequest>) -> Reply<Items<Data>> {
        self.streaming("ReadFile", request, |files, path, to| async move {
            files.read_file(&path, &to).await
        })
        .await
    }

    async fn read_range(&self, request: Request<RangeRequest>) -> Reply<Items<Data>> {
        self.streaming("ReadRange", request, |files, range, to| async move {
            files.read_range(range, &to).await
        })
        .await
    }

    async fn read_archive(&self, request: Request<PathRequest>) -> Reply<Items<Data>> {
        self.streaming("ReadArchive", request, |files, path, to| async move {
            files.read_archive(&path, &to).await
        })
        .await
    }

    async fn write_file(&self, request: Request<Streaming<Upload>>) -> Reply<Items<Done>> {
        let write = |files: Files, parts, replies| async move {
            let (target, data) = receive(parts).await?;
            files
                .write_file(&target, data, || acknowledge(&replies))
                .await
                .map(|()| acknowledge(&replies))
        };
        self.streaming("WriteFile", request, write).await
    }

    async fn write_archive(&self, request: Request<Streaming<Upload>>) -> Reply<Items<Done>> {
        let write = |files: Files, parts, replies| async move {
            let (target, data) = receive(parts).await?;
            files
                .write_archive(&target, data, || acknowledge(&replies))
                .await
                .map(|()| acknowledge(&replies))
        };
        self.streaming("WriteArchive", request, write).await
    }

    async fn stat(&self, request: Request<PathRequest>) -> Reply<Entry> {
        self.unary("Stat", request, |files, path| async move { files.stat(&path).await }).await
    }

    async fn list_folder(&self, request: Request<ListRequest>) -> Reply<Listing> {
        self.unary("ListFolder", request, |files, list| async move { files.list(list).await }).await
    }

    async fn remove_file(&self, request: Request<PathRequest>) -> Reply<Done> {
        self.unary("RemoveFile", request, |files, path| async move {
            files.remove(&path).await.map(|()| Done {})
        })
        .await
    }

    async fn r#move(&self, request: Request<MoveRequest>) -> Reply<Entry> {
        self.unary("Move", request, |files, rename| async move { files.rename(rename).await }).await
    }

    async fn make_folder(&self, request: Request<MakeFolderRequest>) -> Reply<Folder> {
        self.unary("MakeFolder", request, |files, folder| async move {
            files.make_folder(&folder).await
        })
        .await
    }

    async fn set_metadata(&self, request: Request<SetMetadataRequest>) -> Reply<Entry> {
        self.unary("SetMetadata", request, |files, change| async move {
            files.set_metadata(&change).await
        })
        .await
    }
}
