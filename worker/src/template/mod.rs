//! Builds templates. A template is a disk; booting it once at a size gives the snapshot that every
//! sandbox of that size is restored from.
//!
//! A built-in template's disk comes from the [`Cache`](crate::host::cache::Cache), and a tenant's
//! from an [`assembly`].

mod assembly;
mod mask;
mod progress;
pub mod registries;
mod warm;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow};
use coppice_proto::{
    Code, UploadId,
    cluster::{
        Access, AssemblyEvent, AssemblyRequest, Assignment, BuildEvent, BuildRequest, Captured,
        assembly_event, assembly_request, assembly_server::Assembly, build_event,
        builder_server::Builder, template_name,
    },
    network::UpstreamProxy,
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status, Streaming};

use self::{progress::Progress, registries::RegistrySettings};
use crate::{
    error::explain,
    host::Host,
    limiter::TenantLimiter,
    sys::info,
    vm::{
        EgressAttachment, VmDir,
        snapshot::{self, Keys, Snapshot},
    },
};

const DIR_PREFIX: &str = "build-";

/// Whether the directory is a build's rather than a sandbox's.
pub fn is_builder(dir: &VmDir) -> bool {
    dir.name().starts_with(DIR_PREFIX)
}

/// The channel needs no bound, since [`Progress`] limits a build's output.
type Events<E> = mpsc::UnboundedSender<Result<E, Status>>;
type EventStream<E> = UnboundedReceiverStream<Result<E, Status>>;

#[derive(Clone)]
pub struct Builds {
    host: Arc<Host>,
    /// A PEM file of extra CAs to trust for registries.
    upstream_ca: Option<PathBuf>,
    upstream_proxy: Option<UpstreamProxy>,
    registries: RegistrySettings,
    limiter: Arc<TenantLimiter>,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Builds {
    pub fn new(
        host: Arc<Host>,
        upstream_ca: Option<PathBuf>,
        upstream_proxy: Option<UpstreamProxy>,
        registries: RegistrySettings,
    ) -> Self {
        let (tasks, stopping) = Default::default();
        Self {
            host,
            upstream_ca,
            upstream_proxy,
            registries,
            limiter: Arc::new(TenantLimiter::new((info::cpus() / 8).max(2))),
            tasks,
            stopping,
        }
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Runs `work` until it ends or the caller hangs up. Then removes its VM, and sends the outcome
    /// as the last event.
    fn spawn<E: Send + 'static, F: Future<Output = Result<E>> + Send + 'static>(
        &self,
        upload: &UploadId,
        action: String,
        work: impl FnOnce(VmDir, Events<E>) -> F,
    ) -> Response<EventStream<E>> {
        let Self { host, stopping, .. } = self.clone();
        let dir = VmDir::new(&host.vms, format!("{DIR_PREFIX}{upload}"));
        let (events, stream) = mpsc::unbounded_channel();
        let work = work(dir.clone(), events.clone());
        self.tasks.spawn(async move {
            let last = tokio::select! {
                last = work => last,
                () = events.closed() => Err(anyhow!("nobody waits for it any more")),
                () = stopping.cancelled() => Err(anyhow!("the worker is stopping")),
            };
            dir.discard(&host).await;
            _ = events.send(last.map_err(|it| explain(Code::BuildFailed, &action, &it).into()));
        });
        Response::new(stream.into())
    }
}

#[tonic::async_trait]
impl Builder for Builds {
    type BuildTemplateStream = EventStream<BuildEvent>;

    async fn build_template(
        &self,
        request: Request<BuildRequest>,
    ) -> Result<Response<Self::BuildTemplateStream>, Status> {
        use build_event::Kind;
        let (host, request) = (self.host.clone(), request.into_inner());
        let action = format!("preparing the template `{}`", template_name(&request.template));
        Ok(self.spawn(&request.upload.parse()?, action, async move |dir, events| {
            let event = |kind| BuildEvent { kind: Some(kind) };
            let progress = Progress::new(move |line| _ = events.send(Ok(event(Kind::Line(line)))));
            let built = match request.disk {
                Some(_) => warm::build(&host, dir, request, &progress).await?,
                None => store_built_in(&host, &request, &progress).await?,
            };
            Ok(event(Kind::Built(built)))
        }))
    }
}

#[tonic::async_trait]
impl Assembly for Builds {
    type AssembleStream = EventStream<AssemblyEvent>;

    async fn assemble(
        &self,
        request: Request<Streaming<AssemblyRequest>>,
    ) -> Result<Response<Self::AssembleStream>, Status> {
        let (builds, mut requests) = (self.clone(), request.into_inner());
        let Some(AssemblyRequest { kind: Some(assembly_request::Kind::Job(job)) }) =
            requests.message().await?
        else {
            return Err(Code::InvalidRequest.because("a build must begin with its job").into());
        };
        // The ingress looks for a step's number after these words, for E2B's clients.
        let action = "the build failed".into();
        Ok(self.spawn(&job.upload.parse()?, action, async move |dir, events| {
            let leader = assembly::LeaderStream { events, requests };
            let built = assembly::run(&builds, dir, job, leader).await?;
            Ok(AssemblyEvent { kind: Some(assembly_event::Kind::Built(built)) })
        }))
    }
}

async fn store_built_in(
    host: &Host,
    request: &BuildRequest,
    progress: &Progress,
) -> Result<Captured> {
    let file = host.cache.disk(&request.template, &|step| progress.step(step)).await?;
    progress.step("storing the disk");
    let upload = Keys::decode(&request.keys)?.upload(&host.store, &request.upload.parse()?)?;
    let disk = snapshot::write_sparse(&upload, None, file).await?;
    snapshot::finish(upload, &Snapshot { disk, machine: None }, true).await
}

/// An egress attachment for a build's VM, with a policy that never changes.
fn egress_attachment(host: &Arc<Host>, dir: &VmDir, access: Access) -> EgressAttachment {
    let assignment = Assignment { access: Some(access), ..Assignment::default() };
    EgressAttachment::new(host, dir.name(), watch::channel(assignment).1)
}
