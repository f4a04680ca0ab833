//! The calls that users make, passed on to the modules that do the work.

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code,
    agent::{self, workspace_server::Workspace, *},
    limits::{OPEN_CALLS, RUNNING_COMMANDS},
};
use futures::{Stream, StreamExt, TryFutureExt, stream::BoxStream};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    activity,
    commands::{self, Commands},
    files,
    tunnel::Tunnels,
    usage,
    volumes::Volumes,
    watchers::Watchers,
};

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

pub struct WorkspaceService {
    commands: Arc<Commands>,
    volumes: Arc<Volumes>,
    watchers: Watchers,
    tunnels: Tunnels,
    calls: Arc<Semaphore>,
}

impl WorkspaceService {
    pub fn new(commands: Arc<Commands>, volumes: Arc<Volumes>) -> Self {
        Self {
            commands,
            volumes,
            watchers: Watchers::new(),
            tunnels: Tunnels::new(),
            // The worker limits users' calls, and itself follows each command that they do not.
            calls: Arc::new(Semaphore::new(OPEN_CALLS + RUNNING_COMMANDS)),
        }
    }

    /// Every call that can wait is counted. The others stay possible, so a user at the limit can
    /// still find and end commands.
    fn open_call(&self) -> coppice_proto::Result<OpenCall> {
        self.calls.clone().try_acquire_owned().map(OpenCall).map_err(|_| {
            Code::LimitExceeded.because(format!(
                "the sandbox has {OPEN_CALLS} requests and streams open; close some first"
            ))
        })
    }

    async fn counted<T>(&self, work: impl Future<Output = coppice_proto::Result<T>>) -> Reply<T> {
        let _call = self.open_call()?;
        Ok(Response::new(work.await?))
    }

    async fn change<T>(&self, work: impl Future<Output = coppice_proto::Result<T>>) -> Reply<T> {
        let reply = self.counted(work).await;
        activity::note_change();
        reply
    }
}

struct OpenCall(OwnedSemaphorePermit);

impl OpenCall {
    /// Keeps the call counted for as long as its answer streams.
    fn stream<T>(
        self,
        items: impl Stream<Item = coppice_proto::Result<T>> + Send + 'static,
    ) -> Response<Items<T>> {
        Response::new(Box::pin(items.map(move |item| {
            let _counted = &self.0;
            item.map_err(Status::from)
        })))
    }
}

#[tonic::async_trait]
impl Workspace for WorkspaceService {
    type RunStream = Items<Event>;
    type FollowStream = Items<Event>;
    type ReadFileStream = Items<Data>;
    type WriteFileStream = Items<Done>;
    type ReadArchiveStream = Items<Data>;
    type WriteArchiveStream = Items<Done>;
    type ReadRangeStream = Items<Data>;
    type ReadWatchStream = Items<Changes>;
    type TunnelStream = Items<Segment>;

    async fn run(&self, request: Request<RunRequest>) -> Reply<Items<Event>> {
        let call = self.open_call()?;
        let key = Call::of(&request).idempotency;
        if self.volumes.has_mounts() {
            let request = request.get_ref().clone();
            _ = spawn_blocking(move || commands::prefetch(&request)).await;
        }
        let events = self.commands.run(request.get_ref(), key.as_ref())?.events(0)?;
        let wanted = if request.get_ref().follow { usize::MAX } else { 1 };
        Ok(call.stream(events.take(wanted).map(Ok)))
    }

    async fn follow(&self, request: Request<FollowRequest>) -> Reply<Items<Event>> {
        let call = self.open_call()?;
        let FollowRequest { id, position } = request.into_inner();
        Ok(call.stream(self.commands.find(&id)?.events(position)?.map(Ok)))
    }

    async fn get_command(&self, request: Request<GetCommandRequest>) -> Reply<agent::Command> {
        let GetCommandRequest { id, wait_ms } = request.into_inner();
        let command = self.commands.find(&id)?;
        if wait_ms > 0 {
            let _call = self.open_call()?;
            let _ = tokio::time::timeout(Duration::from_millis(wait_ms), command.ended()).await;
        }
        Ok(Response::new(command.describe()))
    }

    async fn list_commands(&self, request: Request<ListCommandsRequest>) -> Reply<CommandList> {
        let ListCommandsRequest { running, pid } = request.into_inner();
        let items = if running { self.commands.running(pid) } else { self.commands.list() };
        Ok(Response::new(CommandList { items }))
    }

    async fn write_stdin(&self, request: Request<StdinRequest>) -> Reply<Done> {
        let _call = self.open_call()?;
        let key = Call::of(&request).idempotency;
        self.commands.write_stdin(request.get_ref(), key.as_ref()).await?;
        activity::note_change();
        Ok(Response::new(Done {}))
    }

    async fn signal(&self, request: Request<SignalRequest>) -> Reply<Done> {
        self.commands.signal(request.get_ref(), Call::of(&request).idempotency.as_ref())?;
        Ok(Response::new(Done {}))
    }

    async fn resize(&self, request: Request<ResizeRequest>) -> Reply<Done> {
        let ResizeRequest { id, size } = request.into_inner();
        self.commands.find(&id)?.resize(size.unwrap_or_default())?;
        Ok(Response::new(Done {}))
    }

    async fn read_file(&self, request: Request<PathRequest>) -> Reply<Items<Data>> {
        let call = self.open_call()?;
        Ok(call.stream(files::download(request.into_inner(), files::read_file).await?))
    }

    async fn write_file(&self, request: Request<Streaming<Upload>>) -> Reply<Items<Done>> {
        let call = self.open_call()?;
        Ok(call.stream(files::upload(request.into_inner(), files::write_file).await?))
    }

    async fn remove_file(&self, request: Request<PathRequest>) -> Reply<Done> {
        self.change(files::remove(request.into_inner()).map_ok(|()| Done {})).await
    }

    async fn read_archive(&self, request: Request<PathRequest>) -> Reply<Items<Data>> {
        let call = self.open_call()?;
        Ok(call.stream(files::download(request.into_inner(), files::pack).await?))
    }

    async fn write_archive(&self, request: Request<Streaming<Upload>>) -> Reply<Items<Done>> {
        let call = self.open_call()?;
        Ok(call.stream(files::upload(request.into_inner(), files::unpack).await?))
    }

    async fn read_range(&self, request: Request<RangeRequest>) -> Reply<Items<Data>> {
        let call = self.open_call()?;
        let RangeRequest { file, offset, length } = request.into_inner();
        let pieces = files::download(file.unwrap_or_default(), move |path, outgoing| {
            files::read_range(path, offset, length, outgoing)
        });
        Ok(call.stream(pieces.await?))
    }

    async fn stat(&self, request: Request<PathRequest>) -> Reply<Entry> {
        self.counted(files::stat(request.into_inner())).await
    }

    async fn list_folder(&self, request: Request<ListRequest>) -> Reply<Listing> {
        self.counted(files::list(request.into_inner())).await
    }

    async fn make_folder(&self, request: Request<PathRequest>) -> Reply<Folder> {
        self.change(files::create_dir(request.into_inner())).await
    }

    async fn r#move(&self, request: Request<MoveRequest>) -> Reply<Entry> {
        self.change(files::rename(request.into_inner())).await
    }

    async fn set_attributes(&self, request: Request<AttributesRequest>) -> Reply<Entry> {
        self.change(files::set_attributes(request.into_inner())).await
    }

    async fn start_watch(&self, request: Request<WatchRequest>) -> Reply<Done> {
        self.counted(self.watchers.start(request.into_inner()).map_ok(|()| Done {})).await
    }

    async fn read_watch(&self, request: Request<ReadWatchRequest>) -> Reply<Items<Changes>> {
        let call = self.open_call()?;
        Ok(call.stream(self.watchers.read(request.into_inner()).await?))
    }

    async fn stop_watch(&self, request: Request<StopWatchRequest>) -> Reply<Done> {
        self.watchers.stop(&request.get_ref().id).await?;
        Ok(Response::new(Done {}))
    }

    async fn tunnel(&self, request: Request<Streaming<Segment>>) -> Reply<Items<Segment>> {
        let call = self.open_call()?;
        Ok(call.stream(self.tunnels.open(request.into_inner()).await?))
    }

    async fn measure(&self, _: Request<MeasureRequest>) -> Reply<Usage> {
        self.counted(usage::measure()).await
    }
}
