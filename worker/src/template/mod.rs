//! Builds templates. A template is a disk; booting it once at a size gives the snapshot that every
//! sandbox of that size is restored from.

mod cache;
mod kernel;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coppice_proto::{
    Code, UploadId,
    cluster::{
        BASE_TEMPLATE, BuildEvent, BuildRequest, Captured, Images, build_event::Kind,
        builder_server::Builder,
    },
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status};

pub use self::cache::Cache;
use crate::{
    error::explain,
    host::Host,
    snapshot::{self, Keys, Snapshot},
    vm::{ANSWER_LIMIT, Folder, Identity, Vm},
};

const FOLDER_PREFIX: &str = "build-";

/// Brings what nearly every sandbox runs into the guest's page cache, which all of them share.
const WARM_UP: &str = "cat /dev/null; ls / >/dev/null; python3 -c pass";
/// What the pages fetched ahead at a create are chosen for.
const FIRST_COMMAND: &str = "ls / >/dev/null";

/// Whether the folder is a build's rather than a sandbox's.
pub fn is_builder(folder: &Folder) -> bool {
    folder.name().starts_with(FOLDER_PREFIX)
}

/// Tells whoever waits for a build what it is doing.
pub struct Progress(mpsc::Sender<Result<BuildEvent, Status>>);

impl Progress {
    pub fn unseen() -> Self {
        Self(mpsc::channel(1).0)
    }

    fn say(&self, step: impl Into<String>) {
        let step = step.into();
        tracing::info!("{step}");
        _ = self.0.try_send(Ok(BuildEvent { kind: Some(Kind::Progress(step)) }));
    }
}

#[derive(Clone)]
pub struct Builds {
    pub host: Arc<Host>,
    pub tasks: TaskTracker,
    pub stopping: CancellationToken,
}

#[tonic::async_trait]
impl Builder for Builds {
    type BuildTemplateStream = ReceiverStream<Result<BuildEvent, Status>>;

    async fn build_template(
        &self,
        request: Request<BuildRequest>,
    ) -> Result<Response<Self::BuildTemplateStream>, Status> {
        let request = request.into_inner();
        let upload: UploadId = request.upload.parse()?;
        let folder = Folder::new(&self.host.vms, format!("{FOLDER_PREFIX}{upload}"));
        let (events, stream) = mpsc::channel(16);
        let Self { host, stopping, .. } = self.clone();
        self.tasks.spawn(async move {
            let progress = Progress(events.clone());
            let built = tokio::select! {
                built = build(&host, &folder, &request, &progress) => built,
                () = events.closed() => Err(anyhow::anyhow!("nobody waits for it any more")),
                () = stopping.cancelled() => Err(anyhow::anyhow!("the worker is stopping")),
            };
            folder.discard(&host).await;
            let doing = format!("building the template `{}`", request.template);
            let built = built.map_err(|error| explain(Code::BuildFailed, &doing, &error).into());
            _ = events.send(built.map(|it| BuildEvent { kind: Some(Kind::Built(it)) })).await;
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

async fn build(
    host: &Arc<Host>,
    folder: &Folder,
    request: &BuildRequest,
    progress: &Progress,
) -> Result<Captured> {
    ensure!(request.template == BASE_TEMPLATE, "this worker has no recipe for it");
    let keys = Keys::decode(&request.keys)?;
    let upload = || keys.upload(&host.store, &request.upload);

    let Some(disk) = request.disk.clone() else {
        let file = host.cache.base_disk(progress).await?;
        progress.say("storing the disk");
        let upload = upload()?;
        let disk = snapshot::write_sparse(&upload, None, file).await?;
        return snapshot::finish(upload, &Snapshot { disk, machine: None }, true).await;
    };

    let size = request.size.context("the request names no size")?;
    let id = Identity { folder: folder.clone(), hostname: request.template.clone(), size };
    host.cache.boot_files(progress).await?;
    progress.say(format!("booting with {} vCPU and {} MiB", size.vcpus, size.memory_mib));
    let cold = Snapshot::decode(&Images { disk, machine: None }, size)?;
    let mut vm = start_and_run(host, id.clone(), &cold, &keys, WARM_UP).await?;
    progress.say("storing the booted machine");
    let mut built = vm.freeze().await?.upload(&cold, upload()?).await?;
    folder.remove(host).await?;

    // This proves the snapshot, and shows which pages a create needs first.
    progress.say("trying a restore");
    let mut warm = Snapshot::decode(&built.images.unwrap_or_default(), size)?;
    let mut vm = start_and_run(host, id, &warm, &keys, FIRST_COMMAND).await?;
    if let Some((machine, pages)) = warm.machine.as_mut().zip(vm.take_working_set().await) {
        let upload = upload()?;
        machine.working_set = Some(upload.write_bytes(&pages).await?);
        upload.finish().await?;
    }
    built.images = Some(warm.encode());
    Ok(built)
}

async fn start_and_run(
    host: &Arc<Host>,
    id: Identity,
    from: &Snapshot,
    keys: &Keys,
    script: &str,
) -> Result<Vm> {
    let vm = Vm::start(host, id, from, keys, None).await?;
    vm.vitals().within(ANSWER_LIMIT * 4, vm.agent().run(script)).await?;
    Ok(vm)
}
