//! Answers the worker: `VolumeServer`, `VolumePins`, and the socket for guests' connections.

use std::{collections::HashMap, convert::Infallible, io, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_egress::daemon::{receive, send};
use coppice_proto::{
    Code, Result,
    cluster::{
        AttachedMounts, Empty, MountConnection, MountPaths, MountStall, PinnedObjects,
        PlacementName, SavedMountList, VolumeServerMeasures, VolumeServerSettings,
        volume_pins_server::VolumePins, volume_server_server::VolumeServer,
    },
    network::{IpNet, ProxyLogin},
};
use coppice_volume::Pins;
use futures::{FutureExt, StreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Request, Response, Status};

use super::{mounts::Placement, sessions::Sessions};
use crate::daemon::volumes::name_of;

/// An image's reference takes about a hundred bytes.
const PINS_PER_PAGE: usize = 4096;
/// An accept usually fails for lack of descriptors, so the server waits for some to close.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// How long a detached placement goes on trying to commit what its guest had closed.
const LAST_COMMIT_TIMEOUT: Duration = Duration::from_secs(600);

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

pub struct Control {
    sessions: Arc<Sessions>,
    placements: Mutex<HashMap<String, Arc<Placement>>>,
    /// The tasks that commit for detached placements. The scheduler fences those that are too late.
    last_commits: Mutex<HashMap<String, AbortOnDropHandle<()>>>,
    pub retired: CancellationToken,
}

impl Control {
    pub fn new(sessions: Arc<Sessions>) -> Self {
        let (placements, last_commits) = Default::default();
        Self { sessions, placements, last_commits, retired: CancellationToken::new() }
    }

    pub fn has_mounts(&self) -> bool {
        self.still_committing() > 0 || !self.placements.lock().is_empty()
    }

    /// How many detached placements have changes left. They count as stalled, which also keeps an
    /// upgrade from ending the server under them.
    fn still_committing(&self) -> usize {
        self.last_commits.lock().values().filter(|task| !task.is_finished()).count()
    }

    /// Keeps a detached placement's sessions until their changes are committed or refused.
    fn finish_commits(&self, name: String, placement: Arc<Placement>) {
        let mut sync = Box::pin(async move { placement.sync().await });
        if sync.as_mut().now_or_never().is_some() {
            return;
        }
        let placement = name.clone();
        let task = tokio::spawn(async move {
            if !matches!(tokio::time::timeout(LAST_COMMIT_TIMEOUT, sync).await, Ok(Ok(()))) {
                tracing::warn!(%placement, "not all that its guest had closed was committed");
            }
        });
        let mut tasks = self.last_commits.lock();
        tasks.retain(|_, task| !task.is_finished());
        tasks.insert(name, AbortOnDropHandle::new(task));
    }

    pub async fn take_connections(self: &Arc<Self>, listener: UnixListener) -> Infallible {
        loop {
            let Ok((worker, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let control = self.clone();
            tokio::spawn(async move {
                if let Err(error) = control.take_connection(worker).await {
                    tracing::warn!(%error, "cannot take a guest's connection");
                }
            });
        }
    }

    async fn take_connection(&self, mut worker: UnixStream) -> io::Result<()> {
        let (MountConnection { placement, path }, mut descriptors) = receive(&mut worker).await?;
        let stream =
            std::net::TcpStream::from(descriptors.pop().ok_or(io::ErrorKind::InvalidInput)?);
        stream.set_nonblocking(true)?;
        let stream = TcpStream::from_std(stream)?;
        self.find(&placement)
            .and_then(|it| it.connect(&path, stream))
            .ok_or(io::ErrorKind::NotFound)?;
        send(&mut worker, &Empty {}, &[]).await
    }

    fn find(&self, name: &str) -> Option<Arc<Placement>> {
        self.placements.lock().get(name).cloned()
    }

    fn all(&self) -> Vec<Arc<Placement>> {
        self.placements.lock().values().cloned().collect()
    }

    /// Does `work` on a placement, unless that is missing or is detached meanwhile.
    async fn with_placement<T, F: Future<Output = Result<T>>>(
        &self,
        request: Request<PlacementName>,
        work: impl FnOnce(Arc<Placement>) -> F,
    ) -> Reply<T> {
        let missing = || Code::Unavailable.because("the volume server has no sessions for it");
        let placement = self.find(&request.get_ref().name).ok_or_else(missing)?;
        let outcome = placement.detached.run_until_cancelled(work(placement.clone())).await;
        Ok(Response::new(outcome.ok_or_else(missing)??))
    }
}

fn done() -> Reply<Empty> {
    Ok(Response::new(Empty {}))
}

#[tonic::async_trait]
impl VolumeServer for Control {
    type ListAttachedStream = Items<AttachedMounts>;

    async fn configure(&self, request: Request<VolumeServerSettings>) -> Reply<Empty> {
        let VolumeServerSettings { fleet, proxy_username, proxy_password } = request.into_inner();
        let fleet = fleet.iter().map(|range| range.parse()).collect::<Result<Vec<IpNet>, _>>();
        let fleet = fleet.map_err(|error| Code::InvalidRequest.because(error.to_string()))?;
        if !fleet.is_empty() {
            self.sessions.http.set_fleet(fleet);
        }
        let login = ProxyLogin { username: proxy_username, password: proxy_password };
        self.sessions.http.set_proxy_login(Some(login).filter(|login| !login.username.is_empty()));
        done()
    }

    async fn attach(&self, request: Request<AttachedMounts>) -> Reply<Empty> {
        let (name, attached) = (name_of(request.get_ref()), request.into_inner());
        if attached.mounts.is_empty() {
            return Err(Code::InvalidRequest.because("it names no mount").into());
        }
        // The scheduler tells commits apart by their mount, so each mount has one writer.
        self.last_commits.lock().remove(&name);
        let mut placements = self.placements.lock();
        if let Some(placement) = placements.get(&name).filter(|_| !attached.is_start) {
            placement.update(attached.mounts);
        } else if let Some(old) =
            placements.insert(name, Placement::start(&self.sessions, attached).into())
        {
            old.detached.cancel();
        }
        done()
    }

    async fn detach(&self, request: Request<PlacementName>) -> Reply<Empty> {
        let name = request.into_inner().name;
        let placement = self.placements.lock().remove(&name);
        if let Some(placement) = placement {
            placement.detached.cancel();
            self.finish_commits(name, placement);
        }
        done()
    }

    async fn list_attached(&self, _: Request<Empty>) -> Reply<Self::ListAttachedStream> {
        Ok(Response::new(stream::iter(self.all()).map(|it| Ok(it.attached())).boxed()))
    }

    async fn await_unconnected(&self, request: Request<PlacementName>) -> Reply<MountPaths> {
        let unconnected =
            |it: Arc<Placement>| async move { Ok(MountPaths { items: it.unconnected().await }) };
        self.with_placement(request, unconnected).await
    }

    async fn freeze(&self, request: Request<PlacementName>) -> Reply<Empty> {
        self.with_placement(request, |it| async move { it.freeze().await.map(|()| Empty {}) }).await
    }

    async fn save(&self, request: Request<PlacementName>) -> Reply<SavedMountList> {
        self.with_placement(
            request,
            |it| async move { Ok(SavedMountList { items: it.save().await? }) },
        )
        .await
    }

    async fn thaw(&self, request: Request<PlacementName>) -> Reply<Empty> {
        if let Some(placement) = self.find(&request.get_ref().name) {
            placement.thaw();
        }
        done()
    }

    async fn sync(&self, request: Request<PlacementName>) -> Reply<Empty> {
        if self.find(&request.get_ref().name).is_none() {
            return done();
        }
        self.with_placement(request, |it| async move { it.sync().await.map(|()| Empty {}) }).await
    }

    async fn get_stall(&self, request: Request<PlacementName>) -> Reply<MountStall> {
        let stall = self
            .find(&request.get_ref().name)
            .map(|it| MountStall { cause: it.stall(), blocks_snapshots: it.stalled_count() > 0 });
        Ok(Response::new(stall.unwrap_or_default()))
    }

    async fn measure(&self, _: Request<Empty>) -> Reply<VolumeServerMeasures> {
        let (placements, backends) = (self.all(), self.sessions.backends());
        let stalled: usize = placements.iter().map(|it| it.stalled_count()).sum();
        Ok(Response::new(VolumeServerMeasures {
            mounts: placements.iter().map(|it| it.mount_count() as u64).sum(),
            stalled_mounts: (stalled + self.still_committing()) as u64,
            buffered_bytes: backends.iter().map(|it| it.stats().buffered_bytes).sum(),
            open_metrics: coppice_telemetry::encode_metrics(),
        }))
    }

    async fn retire(&self, _: Request<Empty>) -> Reply<Empty> {
        if self.has_mounts() {
            return Err(Code::Conflict.because("the volume server has mounts").into());
        }
        self.retired.cancel();
        done()
    }
}

#[tonic::async_trait]
impl VolumePins for Control {
    type ListVolumePinsStream = Items<PinnedObjects>;

    async fn list_volume_pins(&self, _: Request<Empty>) -> Reply<Self::ListVolumePinsStream> {
        let mut pins = Pins::default();
        // A saved session's images pass from its mount to its back end, and the reverse.
        let saved = || self.all().into_iter().flat_map(|placement| placement.pins());
        pins.images.extend(saved());
        self.sessions.pin(&mut pins).await;
        pins.images.extend(saved());

        let images = Vec::from_iter(pins.images.iter().map(|image| Bytes::from(image.to_bytes())));
        let uploads = Vec::from_iter(pins.uploads);
        let images = images
            .chunks(PINS_PER_PAGE)
            .map(|it| PinnedObjects { images: it.into(), uploads: vec![] });
        let uploads = uploads
            .chunks(PINS_PER_PAGE)
            .map(|it| PinnedObjects { images: vec![], uploads: it.into() });
        Ok(Response::new(stream::iter(Vec::from_iter(images.chain(uploads))).map(Ok).boxed()))
    }
}
