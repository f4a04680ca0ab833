//! A worker with no VMs. Its uploads are real, so that the bucket can be checked.

use std::{collections::HashMap, os::unix::fs::FileExt, path::PathBuf};

use coppice_proto::cluster::{
    assembly_server::AssemblyServer,
    builder_server::{Builder, BuilderServer},
    fleet_client::FleetClient,
    operation::Kind,
    sandbox_report::{Finished, Payload},
};
use coppice_storage::{Change, DataKey, ImageRef, KeyId, Keyring, PAGE_SIZE};
use futures::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Response, Status, transport::Server};

use super::{assembler::Assembler, *};

pub const DISK_BYTES: u64 = 16 << 20;
/// Sandboxes of the default size that fit.
pub const CAPACITY: u64 = 8;
const HEARTBEAT: Duration = Duration::from_millis(50);

pub struct FakeWorker {
    pub info: WorkerInfo,
    dir: PathBuf,
    store: Store,
    session: Mutex<CancellationToken>,
    pulse: Mutex<CancellationToken>,
    /// While this is set, work is done but not reported.
    hold: watch::Sender<bool>,
    /// How many reports have been held back.
    held: watch::Sender<usize>,
    pub assignments: Mutex<HashMap<String, Assignment>>,
    /// The pages of the disk that the next capture finds filled with a byte.
    pub dirty: Mutex<Vec<(u64, u8)>>,
    /// Fails the next operation or build.
    pub fault: Mutex<Option<Error>>,
    /// What a capture says that the guest saw of each volume that a branch would copy.
    pub seen_root: Mutex<Option<VolumeRoot>>,
    /// The mounts of each sandbox's latest start.
    pub started_mounts: Mutex<HashMap<String, Vec<AssignedMount>>>,
    /// What it tells the collector that its mounts hold. While this is `None`, the collector waits.
    pub volume_pins: watch::Sender<Option<PinnedObjects>>,
    pub builds: Mutex<Vec<BuildRequest>>,
    /// Every update that the worker was sent, in order.
    pub trust: Mutex<Vec<EgressTrust>>,
    pub pool_specs: Mutex<Vec<PoolSpec>>,
}

pub fn class() -> Class {
    Class { vmm: "stand-in".into(), ..Class::default() }
}

impl FakeWorker {
    pub fn start(
        dir: &Path,
        store: Store,
        name: &str,
        tune: impl FnOnce(&mut WorkerInfo),
    ) -> Arc<Self> {
        let socket = dir.join(format!("{name}.sock"));
        let mut info = WorkerInfo {
            name: name.into(),
            endpoint: format!("unix://{}", socket.display()),
            class: Some(class()),
            guest_version: "1".into(),
            confirms_placements: true,
            records_steps: true,
            mounts_volumes: true,
            folder_id: "first".into(),
            largest: Some(Size { vcpus: 2, memory_mib: 1024, disk_mib: 8192 }),
            memory_mib: CAPACITY * u64::from(Size::DEFAULT.memory_mib),
            disk_mib: 1 << 20,
            labels: [("name".into(), name.into())].into(),
            ..Default::default()
        };
        tune(&mut info);
        let worker = Arc::new(Self {
            info,
            pulse: Mutex::default(),
            pool_specs: Mutex::default(),
            dir: dir.to_owned(),
            store,
            session: Mutex::default(),
            hold: watch::Sender::default(),
            held: watch::Sender::default(),
            assignments: Mutex::default(),
            dirty: Mutex::default(),
            fault: Mutex::default(),
            seen_root: Mutex::default(),
            started_mounts: Mutex::default(),
            volume_pins: watch::Sender::new(Some(PinnedObjects::default())),
            builds: Mutex::default(),
            trust: Mutex::default(),
        });
        let incoming = UnixListenerStream::new(listen(&socket));
        let server = Server::builder().add_service(BuilderServer::new(Builds(worker.clone())));
        let server = server.add_service(AssemblyServer::new(Assembler(worker.clone())));
        let server =
            server.add_service(volume_pins_server::VolumePinsServer::from_arc(worker.clone()));
        tokio::spawn(server.serve_with_incoming(incoming));
        worker.connect();
        worker
    }

    pub fn connect(self: &Arc<Self>) {
        let session = CancellationToken::new();
        *self.session.lock() = session.clone();
        tokio::spawn(session.run_until_cancelled_owned(self.clone().apply_assignments()));
    }

    pub fn disconnect(&self) {
        self.session.lock().cancel();
        self.stop_heartbeats();
        self.assignments.lock().clear();
        self.pool_specs.lock().clear();
    }

    /// Says that there is plenty of capacity, and that every pooled VM is ready.
    pub fn heartbeat(&self) -> Heartbeat {
        let pooled = self.pool_specs.lock().iter().map(|it| (it.id.clone(), it.count)).collect();
        let name = self.info.name.clone();
        Heartbeat {
            name,
            folder_id: self.info.folder_id.clone(),
            free_memory_mib: 1 << 20,
            free_disk_mib: 1 << 20,
            pooled,
            ..Heartbeat::default()
        }
    }

    pub fn start_heartbeats(self: &Arc<Self>) {
        let (worker, pulse) = (self.clone(), CancellationToken::new());
        std::mem::replace(&mut *self.pulse.lock(), pulse.clone()).cancel();
        tokio::spawn(pulse.run_until_cancelled_owned(async move {
            let (mut fleet, mut pace) = (worker.fleet(), tokio::time::interval(HEARTBEAT));
            loop {
                pace.tick().await;
                _ = fleet.renew(worker.heartbeat()).await;
            }
        }));
    }

    pub fn stop_heartbeats(&self) {
        self.pulse.lock().cancel();
    }

    pub async fn kill(&self, sandbox: &Sandbox, code: &str) {
        let assignment = self.assignments.lock()[&sandbox.id].clone();
        self.report(&assignment, Payload::Died(Reason::new(code, "it is gone"))).await.unwrap();
    }

    pub fn hold(&self) {
        self.held.send_replace(0);
        self.hold.send_replace(true);
    }

    pub async fn holding(&self) {
        self.held.subscribe().wait_for(|held| *held > 0).await.unwrap();
    }

    pub fn release(&self) {
        self.hold.send_replace(false);
    }

    pub async fn gate(&self) -> Option<Error> {
        self.wait_while_held().await;
        self.fault.lock().take()
    }

    async fn wait_while_held(&self) {
        self.held.send_modify(|held| *held += 1);
        self.hold.subscribe().wait_for(|hold| !hold).await.unwrap();
    }

    pub fn fleet(&self) -> FleetClient<Channel> {
        FleetClient::new(connect(&self.dir.join("scheduler.sock")))
    }

    pub async fn report(&self, assignment: &Assignment, payload: Payload) -> Result<(), Error> {
        let (sandbox, epoch, payload) =
            (assignment.sandbox.clone(), assignment.epoch, Some(payload));
        self.fleet().report(SandboxReport { sandbox, epoch, payload }).await?;
        Ok(())
    }

    async fn apply_assignments(self: Arc<Self>) {
        let mut stream = self.fleet().attend(self.info.clone()).await.unwrap().into_inner();
        while let Ok(Some(update)) = stream.message().await {
            self.trust.lock().extend(update.trust);
            if let Some(pool_specs) = update.pool_specs {
                *self.pool_specs.lock() = pool_specs.items;
            }
            for id in update.released {
                let ended = self.assignments.lock().remove(&id);
                if let Some(ended) = ended {
                    self.report(&ended, Payload::Cleared(Empty {})).await.unwrap();
                }
            }
            for assignment in update.assignments {
                let before =
                    self.assignments.lock().insert(assignment.sandbox.clone(), assignment.clone());
                if before.as_ref().is_some_and(|before| before.access != assignment.access) {
                    let work = self.clone().enforce(assignment.clone());
                    tokio::spawn(self.session.lock().clone().run_until_cancelled_owned(work));
                }
                if before.is_none_or(|before| before.operation != assignment.operation) {
                    let work = self.clone().perform(assignment);
                    tokio::spawn(self.session.lock().clone().run_until_cancelled_owned(work));
                }
            }
        }
    }

    async fn enforce(self: Arc<Self>, assignment: Assignment) {
        self.wait_while_held().await;
        let revision = assignment.access.as_ref().unwrap().revision;
        self.report(&assignment, Payload::Enforced(revision)).await.unwrap();
    }

    async fn perform(self: Arc<Self>, assignment: Assignment) {
        let Some(operation) = &assignment.operation else { return };
        let mut captured = None;
        if let Some(Kind::Capture(capture)) = &operation.kind {
            let disk = &assignment.head.as_ref().unwrap().disk;
            let uploaded = self.upload(&capture.upload, &assignment.keys, Some(disk)).await;
            let images = captured.insert(uploaded).images.as_mut().unwrap();
            images.machine.as_mut().unwrap().mounts = self.saved_mounts(&assignment);
        }
        if let Some(Kind::Start(_)) = operation.kind {
            self.started_mounts
                .lock()
                .insert(assignment.sandbox.clone(), assignment.mounts.clone());
        }
        let error = self.gate().await.map(Into::into);
        let (operation, base) = (operation.id, assignment.head.clone());
        let finished = Finished { operation, error, captured, base, ..Finished::default() };
        _ = self.report(&assignment, Payload::Finished(finished)).await;
    }

    fn saved_mounts(&self, assignment: &Assignment) -> Vec<SavedMount> {
        let saved = |mount: &Mount| SavedMount {
            path: mount.path.clone(),
            volume: mount.volume.clone(),
            root: self
                .seen_root
                .lock()
                .clone()
                .filter(|_| mount.on_branch() == mount::OnBranch::Copy),
            ..SavedMount::default()
        };
        assignment.mounts.iter().flat_map(|assigned| &assigned.mount).map(saved).collect()
    }

    /// With no parent disk, makes an empty one and no machine.
    pub async fn upload(&self, id: &str, keys: &[Key], parent: Option<&[u8]>) -> Captured {
        let key = |key: &Key| {
            let id = KeyId::from_bytes(key.id[..].try_into().unwrap());
            DataKey::from_parts(id, key.secret[..].try_into().unwrap())
        };
        let upload =
            self.store.upload(id, key(&keys[0]), keys.iter().map(key).collect::<Keyring>());
        let (file, mut ranges) = (tempfile::tempfile().unwrap(), Vec::new());
        for (page, byte) in std::mem::take(&mut *self.dirty.lock()) {
            file.write_all_at(&[byte; 4096], page * PAGE_SIZE).unwrap();
            ranges.push(page * PAGE_SIZE..(page + 1) * PAGE_SIZE);
        }
        let base =
            parent.map_or(ImageRef::zeros(DISK_BYTES), |it| ImageRef::from_bytes(it).unwrap());
        let change = Change { file: Some(file.into()), ranges };
        let disk = upload.write(&base, vec![change]).await.unwrap();
        let state = upload.write_bytes(id.as_bytes()).await.unwrap().to_bytes();
        let uploaded_bytes = upload.finish().await.unwrap().uploaded_bytes;

        let (memory, devices) = (state.clone().into(), state.into());
        let machine =
            Machine { class: self.info.class.clone(), memory, devices, ..Machine::default() };
        let images = Images { disk: disk.to_bytes().into(), machine: parent.map(|_| machine) };
        Captured { images: Some(images), uploaded_bytes, ..Captured::default() }
    }
}

#[tonic::async_trait]
impl volume_pins_server::VolumePins for FakeWorker {
    type ListVolumePinsStream = BoxStream<'static, Result<PinnedObjects, Status>>;

    async fn list_volume_pins(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListVolumePinsStream>, Status> {
        let pins = self.volume_pins.subscribe().wait_for(Option::is_some).await.unwrap().clone();
        Ok(Response::new(Box::pin(futures::stream::iter(pins.map(Ok)))))
    }
}

struct Builds(Arc<FakeWorker>);

#[tonic::async_trait]
impl Builder for Builds {
    type BuildTemplateStream = BoxStream<'static, Result<BuildEvent, Status>>;

    async fn build_template(
        &self,
        request: Request<BuildRequest>,
    ) -> Result<Response<Self::BuildTemplateStream>, Status> {
        let (worker, request) = (self.0.clone(), request.into_inner());
        worker.builds.lock().push(request.clone());
        let events = async_stream::stream! {
            let line = BuildLine::new(build_line::Kind::Step, "unpacking");
            yield Ok(BuildEvent { kind: Some(build_event::Kind::Line(line)) });
            let BuildRequest { upload, keys, disk, .. } = request;
            let built = worker.upload(&upload, &keys, disk.as_deref()).await;
            yield match worker.gate().await {
                Some(fault) => Err(fault.into()),
                None => Ok(BuildEvent { kind: Some(build_event::Kind::Built(built)) }),
            };
        };
        Ok(Response::new(events.boxed()))
    }
}
