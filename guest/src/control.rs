//! The `Control` service, through which the worker manages the guest.

use std::{fs::File, io, os::fd::AsRawFd, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use coppice_proto::{
    Code,
    agent::{
        ActivateReply, ActivateRequest, Defaults, Done, FreeBlocks, PROTOCOL, StatusReply,
        StatusRequest, SyncReply, SyncRequest, VolumeMounts, control_server::Control,
    },
};
use nix::{
    errno::Errno,
    time::{ClockId, clock_settime},
    unistd::sethostname,
};
use tokio::{
    sync::{Mutex, OnceCell},
    task::spawn_blocking,
    time::{Instant, timeout_at},
};
use tonic::{Request, Response, Status};

use crate::{
    activity,
    commands::Commands,
    defaults, files,
    free_blocks::{self, DiskUsage, FreedEstimate},
    host_files, image_setup,
    init::{self, warn},
    memory, outbound,
    server::Connections,
    trust,
    user::User,
    volumes::Volumes,
};

/// How long the sync before a short step waits for volumes, while the next command waits for it.
const QUICK_FLUSH: Duration = Duration::from_secs(1);

/// The kernel's `rand_pool_info`, with room for as much as its pool holds and more.
#[repr(C)]
pub struct Entropy {
    bits: libc::c_int,
    len: libc::c_int,
    bytes: [u8; 64],
}

nix::ioctl_write_ptr_bad!(add_entropy, nix::request_code_write!(b'R', 3, 8), Entropy);
nix::ioctl_none!(reseed_generator, b'R', 7);
// This is `EXT4_IOC_CHECKPOINT`.
nix::ioctl_write_ptr!(empty_journal, b'f', 43, u32);

pub struct ControlService {
    commands: Arc<Commands>,
    connections: Arc<Connections>,
    volumes: Arc<Volumes>,
    /// `/dev/urandom` is opened at boot, before a user can remove it.
    random: File,
    /// `/` is opened at boot too, so that a sync through it reports every write error since.
    root: Arc<File>,
    /// It is locked during each sync and listing. Those cannot be cancelled, so a stalled disk would
    /// otherwise pile up threads.
    freed: Arc<Mutex<FreedEstimate>>,
    /// The egress root CA that was installed since the boot, so that a restore need touch no file.
    trusted: Mutex<String>,
    /// Whether this is a build's VM. The first activation settles it.
    is_building: OnceCell<bool>,
}

impl ControlService {
    pub fn new(
        commands: Arc<Commands>,
        connections: Arc<Connections>,
        volumes: Arc<Volumes>,
    ) -> io::Result<Self> {
        let (random, root) = (File::open("/dev/urandom")?, File::open("/")?);
        let freed = FreedEstimate::since(DiskUsage::measure(&root)?);
        Ok(Self {
            commands,
            connections,
            volumes,
            random,
            root: root.into(),
            freed: Mutex::new(freed).into(),
            trusted: Mutex::default(),
            is_building: OnceCell::new(),
        })
    }

    /// A guest whose disk is full or damaged must still start, so a failure only warns.
    async fn trust(&self, root: String) {
        let mut trusted = self.trusted.lock().await;
        if root.is_empty() || *trusted == root {
            return;
        }
        let install = async {
            let install = move || trust::install(Path::new("/"), &root).map(|()| root);
            anyhow::Ok(spawn_blocking(install).await??)
        };
        match install.await.context("cannot trust the egress root") {
            Ok(root) => *trusted = root,
            Err(error) => warn(&error),
        }
    }

    fn reseed(&self, seed: &[u8]) -> nix::Result<()> {
        for piece in seed.chunks(64) {
            let len = piece.len().try_into().map_err(|_| Errno::EINVAL)?;
            let mut entropy = Entropy { bits: len * 8, len, bytes: [0; 64] };
            entropy.bytes[..piece.len()].copy_from_slice(piece);
            // SAFETY: the descriptor is open, and the call reads the header and `len` bytes.
            unsafe { add_entropy(self.random.as_raw_fd(), &entropy) }?;
        }
        // SAFETY: the descriptor is open, and the call takes no argument.
        match unsafe { reseed_generator(self.random.as_raw_fd()) } {
            // A generator that is not yet seeded takes new input at once.
            Ok(_) | Err(Errno::ENODATA) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}

#[tonic::async_trait]
impl Control for ControlService {
    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusReply>, Status> {
        let activity = self.commands.activity();
        let quiet = activity.last_ended.filter(|_| activity.awake == 0).map(|at| at.elapsed());
        Ok(Response::new(StatusReply {
            protocol: PROTOCOL,
            awake_commands: activity.awake,
            quiet_ms: quiet.map(|quiet| quiet.as_millis().try_into().unwrap_or(u64::MAX)),
            cpu_us_since_sync: activity::since_reset(),
        }))
    }

    async fn activate(
        &self,
        request: Request<ActivateRequest>,
    ) -> Result<Response<ActivateReply>, Status> {
        let failed = |step| move |errno| Code::Internal.because(format!("cannot {step}: {errno}"));
        let (_, extensions, request) = request.into_parts();
        clock_settime(ClockId::CLOCK_REALTIME, Duration::from_nanos(request.unix_nanos).into())
            .map_err(failed("set the guest's clock"))?;
        self.reseed(&request.entropy).map_err(failed("reseed the guest's random generator"))?;
        sethostname(&request.sandbox_id).map_err(failed("set the guest's host name"))?;
        let named = host_files::set_name(&request.sandbox_id);
        if let Err(error) = named.context("cannot add the guest's name to /etc/hosts") {
            warn(&error);
        }
        let is_building = request.egress_root.is_empty();
        let start_setup = move || async move {
            _ = spawn_blocking(move || image_setup::start(is_building)).await;
            is_building
        };
        self.is_building.get_or_init(start_setup).await;
        if request.restored {
            if let Some(&this) = extensions.get() {
                self.connections.keep_only(this);
            }
            outbound::reset_connections();
        }
        self.trust(request.egress_root).await;
        Ok(Response::new(ActivateReply { protocol: PROTOCOL }))
    }

    async fn sync(&self, request: Request<SyncRequest>) -> Result<Response<SyncReply>, Status> {
        let SyncRequest { timeout_ms, only_api_changes, skip_zeroing } = request.into_inner();
        if !only_api_changes {
            activity::reset();
        }
        let is_building = self.is_building.get() == Some(&true);
        let sync = async {
            let (mut freed, root) = (self.freed.clone().lock_owned().await, self.root.clone());
            let sync = move || {
                if let Err(error) = host_files::save().context("cannot save /etc/hosts") {
                    warn(&error);
                }
                if only_api_changes {
                    return files::UNSYNCED.sync(&root).map(|()| false);
                }
                // Each step of a build ends with a sync.
                if is_building {
                    host_files::unmount();
                }
                nix::unistd::sync();
                // A sync leaves its changes in the journal too, and whoever reads the snapshot's
                // files would have to fetch all of that. A failure costs only those reads.
                // SAFETY: the descriptor is open, and the call reads one word of flags.
                _ = unsafe { empty_journal(root.as_raw_fd(), &0) };
                // Root can unmount `/sys`, which must cost it only the saving.
                Ok(DiskUsage::measure(&root).is_ok_and(|usage| freed.add(usage)))
            };
            let has_freed_blocks = spawn_blocking(sync).await??;
            if only_api_changes {
                self.volumes.sync_api_changes().await?;
            }
            io::Result::Ok(has_freed_blocks)
        };
        let (began, limit) = (Instant::now(), Duration::from_millis(timeout_ms.into()));
        // Any pause may be followed by a snapshot. The flush comes last, so that the disk lacks as
        // few writes as possible.
        if !only_api_changes && !skip_zeroing && !is_building {
            memory::clear_freed(limit / 2).await;
        }
        let outcome = timeout_at(began + limit, sync).await.ok();
        let outcome =
            outcome.transpose().map_err(|error| Code::Internal.because(error.to_string()))?;
        // A volume whose bucket is away must not make the disk count as unsynced. What the host does
        // not get in time stays in the guest's memory, and so in its snapshot.
        if !only_api_changes {
            let deadline = if skip_zeroing { Instant::now() + QUICK_FLUSH } else { began + limit };
            _ = timeout_at(deadline, self.volumes.flush()).await;
        }
        let has_freed_blocks = outcome == Some(true);
        Ok(Response::new(SyncReply { synced: outcome.is_some(), has_freed_blocks }))
    }

    async fn list_free_blocks(&self, _: Request<Done>) -> Result<Response<FreeBlocks>, Status> {
        let (mut freed, root) = (self.freed.clone().lock_owned().await, self.root.clone());
        let list = move || free_blocks::list(&root).inspect(|_| freed.reset());
        let listed = async { spawn_blocking(list).await? }.await;
        Ok(Response::new(listed.map_err(|error| Code::Internal.because(error.to_string()))?))
    }

    async fn set_volume_mounts(
        &self,
        request: Request<VolumeMounts>,
    ) -> Result<Response<Done>, Status> {
        self.volumes.set(request.into_inner().mounts).await?;
        Ok(Response::new(Done {}))
    }

    async fn flush_volumes(&self, _: Request<Done>) -> Result<Response<Done>, Status> {
        self.volumes.flush().await;
        Ok(Response::new(Done {}))
    }

    async fn adopt(&self, request: Request<Defaults>) -> Result<Response<Done>, Status> {
        User::find(&request.get_ref().user)?;
        let adopted = defaults::store(request.into_inner()).context("cannot keep the defaults");
        let adopted = adopted.and_then(|()| init::unmount_run());
        adopted.map_err(|error| Code::BuildFailed.because(format!("{error:#}")))?;
        image_setup::for_template(&User::find("")?);
        Ok(Response::new(Done {}))
    }

    async fn prepare_template(&self, _: Request<Done>) -> Result<Response<Done>, Status> {
        // A start command can unmount what this uses, which must cost only the saving.
        if let Some(cgroups) = self.commands.cgroups()
            && let Err(error) = memory::prepare_template(cgroups).await
        {
            warn(&anyhow::Error::from(error).context("cannot prepare the template's memory"));
        }
        Ok(Response::new(Done {}))
    }

    async fn launch(&self, _: Request<Done>) -> Result<Response<Done>, Status> {
        if let Some(start) = defaults::start_command() {
            self.commands.run(&start, None)?;
        }
        Ok(Response::new(Done {}))
    }
}
