//! The worker's connection to a guest's agent.

use std::{
    io,
    net::SocketAddr,
    pin::pin,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use coppice_mesh::Link;
use coppice_proto::{
    Code, CommandId, Error,
    agent::{
        ActivateRequest, CONTROL_LINK, CopyOutRequest, Defaults, Done, Event, Exit, FollowRequest,
        FreeBlocks, MAX_FREE_EXTENTS, MountRequest, PORT, RunRequest, Segment, SettleRequest,
        SignalRequest, StatusReply, StatusRequest, SyncReply, SyncRequest, UnmountRequest, Upload,
        VolumeMount, VolumeMounts,
        control_client::ControlClient,
        event,
        layers_client::LayersClient,
        run_request::Program,
        segment::{self, Connect},
        upload::{Part, Target},
        workspace_client::WorkspaceClient,
    },
    limits,
};
use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, FuturesUnordered},
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, sync::mpsc, time};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Status, Streaming,
    transport::{Channel, Endpoint},
};
use tower::ServiceExt;

use crate::sys::network::NetworkSlot;

/// The HTTP/2 window of one stream. The connection's window has room for every stream's, so that
/// one which is not being read never holds up another.
const STREAM_WINDOW: u32 = 256 << 10;
const MAX_HEADER_BYTES: u32 = 16 << 10;
const MAX_REPLY_BYTES: usize = 4 << 10;
const MAX_CLOCK_LAG: Duration = Duration::from_secs(1);

/// The kernel waits a whole second before it repeats a lost SYN, so attempts overlap instead.
const CONNECT_INTERVAL: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// What the guest does with an upload.
#[derive(Clone, Copy)]
pub enum Destination {
    Layer,
    Copy,
    /// A copy that also sets the owner and mode of directories that exist.
    CopyOver,
    File,
}

/// Connects when first used, and again whenever the connection is lost. No call here has a time
/// limit of its own: only the caller knows whether the guest is waiting for the store.
#[derive(Clone, Debug)]
pub struct Agent(Channel);

impl Agent {
    pub fn new(slot: NetworkSlot) -> Self {
        let calls = u32::try_from(limits::OPEN_CALLS).unwrap_or(u32::MAX);
        let connector = tower::service_fn(move |_| {
            let slot = slot.clone();
            async move { io::Result::Ok(TokioIo::new(connect(&slot, PORT).await)) }
        });
        let channel = Endpoint::from_static("http://agent")
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * (calls + 1))
            .http2_max_header_list_size(MAX_HEADER_BYTES)
            // Callers hang up all the time, which must not add up to a reason for closing.
            .http2_max_local_error_reset_streams(None)
            .connect_with_connector_lazy(connector);
        Self(channel)
    }

    pub fn link(&self) -> Link {
        Link::new(self.channel().map_err(|error| Status::unavailable(error.to_string())))
    }

    fn channel(&self) -> Channel {
        self.0.clone()
    }

    fn control(&self) -> ControlClient<Channel> {
        ControlClient::new(self.channel()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    fn workspace(&self) -> WorkspaceClient<Channel> {
        WorkspaceClient::new(self.channel())
    }

    /// Retries until the agent gives a valid reply.
    pub async fn status(&self) -> StatusReply {
        loop {
            match self.control().status(StatusRequest {}).await {
                Ok(reply) => return reply.into_inner(),
                Err(_) => time::sleep(CONNECT_INTERVAL).await,
            }
        }
    }

    /// Whether no command has kept the guest awake for `limit`.
    pub async fn is_idle_for(&self, limit: Duration) -> bool {
        let status = self.status().await;
        let quiet = status.quiet_ms.is_none_or(|ms| Duration::from_millis(ms) >= limit);
        status.awake_commands == 0 && quiet
    }

    /// Tells the guest the time and its name, and reseeds its random generator. One that has just
    /// been booted or restored is also given the `egress_root` to trust. It returns the
    /// agent's protocol.
    pub async fn activate(&self, hostname: &str, egress_root: Option<&str>) -> Result<u32> {
        let sent = time::Instant::now();
        let protocol = self.activate_once(hostname, egress_root).await?;
        if sent.elapsed() > MAX_CLOCK_LAG {
            // The time in the request went stale while the guest booted or waited for pages, so
            // send it again.
            self.activate_once(hostname, None).await?;
        }
        Ok(protocol)
    }

    async fn activate_once(&self, hostname: &str, egress_root: Option<&str>) -> Result<u32> {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH)?;
        let request = ActivateRequest {
            sandbox_id: hostname.to_owned(),
            unix_nanos: now.as_nanos().try_into()?,
            entropy: rand::random::<[u8; 32]>().to_vec().into(),
            restored: egress_root.is_some(),
            egress_root: egress_root.unwrap_or_default().to_owned(),
        };
        Ok(self.control().activate(request).await.map_err(agent_error)?.get_ref().protocol)
    }

    /// Mounts these volumes, and unmounts all others.
    pub async fn set_volume_mounts(&self, mounts: Vec<VolumeMount>) -> Result<()> {
        let set = self.control().set_volume_mounts(VolumeMounts { mounts }).await;
        set.map(drop).map_err(|status| match Error::from(status.clone()).code {
            // The image has a file in a mount's way, for example.
            code @ Code::InvalidRequest => code.because(agent_error(status).to_string()).into(),
            _ => agent_error(status),
        })
    }

    /// Has the guest hand the host every file that was closed on a volume.
    pub async fn flush_volumes(&self) -> Result<()> {
        self.control().flush_volumes(Done {}).await.map(drop).map_err(agent_error)
    }

    /// Has the guest flush its disk, for at most `limit`. With `zero_freed` it first zeroes the
    /// memory that it has freed.
    pub async fn sync(&self, limit: Duration, zero_freed: bool) -> Result<SyncReply> {
        let timeout_ms = limit.as_millis().try_into()?;
        let request =
            SyncRequest { timeout_ms, only_api_changes: false, skip_zeroing: !zero_freed };
        Ok(self.control().sync(request).await.map_err(agent_error)?.into_inner())
    }

    pub async fn free_blocks(&self) -> Result<FreeBlocks> {
        // An extent is two numbers of at most 10 bytes each.
        let mut control = self.control().max_decoding_message_size(MAX_FREE_EXTENTS * 20);
        Ok(control.list_free_blocks(Done {}).await.map_err(agent_error)?.into_inner())
    }

    /// Runs a script only for the pages that it touches. A failure is ignored, since an image may
    /// lack the script's programs.
    pub async fn run_warm_up(&self, script: &str) -> Result<()> {
        if let Err(error) = self.run(script).await {
            tracing::debug!("{error:#}");
        }
        Ok(())
    }

    /// Runs a script of our own to its end.
    async fn run(&self, script: &str) -> Result<()> {
        let program = Some(Program::Shell(script.to_owned()));
        let request = RunRequest { program, transient: true, ..RunRequest::default() };
        let exit = self.execute(request, |event| match event {
            event::Kind::Ended(exit) => Some(exit),
            _ => None,
        });
        let exit = exit.await?;
        ensure!(exit.code == Some(0), "`{script}` failed: {exit:?}");
        Ok(())
    }

    /// Runs a command, and passes its events to `watch` until that returns the exit status. Unless
    /// the command is transient, whatever it leaves running is then killed.
    pub async fn execute(
        &self,
        request: RunRequest,
        watch: impl FnMut(event::Kind) -> Option<Exit>,
    ) -> Result<Exit> {
        let (id, transient) = (String::from(CommandId::random()), request.transient);
        let events =
            self.workspace().run(RunRequest { id: id.clone(), follow: true, ..request }).await;
        let exit = until_end(events.map_err(agent_error)?.into_inner(), watch).await?;
        if !transient {
            let kill = SignalRequest { id, signal: libc::SIGKILL };
            self.workspace().signal(kill).await.map_err(agent_error)?;
        }
        Ok(exit)
    }

    /// As [`Self::execute`], for a command that is already running. Nothing is killed.
    pub async fn follow(
        &self,
        id: &str,
        watch: impl FnMut(event::Kind) -> Option<Exit>,
    ) -> Result<Exit> {
        let events = self.workspace().follow(FollowRequest { id: id.into(), position: 0 }).await;
        until_end(events.map_err(agent_error)?.into_inner(), watch).await
    }

    /// Prepares the disk for a build step. With an empty `egress_root`, the guest's CAs stay as
    /// they are.
    pub async fn prepare_disk(&self, egress_root: String) -> Result<()> {
        self.layers().settle(SettleRequest { egress_root }).await.map(drop).map_err(agent_error)
    }

    pub async fn set_defaults(&self, defaults: Defaults) -> Result<()> {
        self.control().adopt(defaults).await.map(drop).map_err(agent_error)
    }

    /// Runs the template's start command, if it has one.
    pub async fn run_start_command(&self) -> Result<()> {
        self.control().launch(Done {}).await.map(drop).map_err(agent_error)
    }

    /// Readies the guest's memory to be shared by a template's sandboxes.
    pub async fn prepare_template(&self) -> Result<()> {
        self.control().prepare_template(Done {}).await.map(drop).map_err(agent_error)
    }

    /// Uploads `content`. The upload is completed only after the stream ends without error, since a
    /// layer's digest is checked at its end.
    pub async fn put(
        &self,
        destination: Destination,
        target: Target,
        content: impl Stream<Item = coppice_image::Result<Bytes>>,
    ) -> Result<()> {
        let (parts, queued) = mpsc::channel(2);
        let all = stream::iter([Part::Target(target)]).chain(ReceiverStream::new(queued));
        let all = all.map(|part| Upload { part: Some(part) });
        let send = async {
            let mut content = pin!(content);
            while let Some(piece) = content.try_next().await? {
                // The agent may stop reading before a tar's padding, so a failed send is no error.
                _ = parts.send(Part::Data(piece)).await;
            }
            _ = parts.send(Part::End(Done {})).await;
            anyhow::Ok(())
        };
        let receive = async {
            let answers = match destination {
                Destination::Layer => self.layers().apply_layer(all).await,
                Destination::Copy => self.layers().copy_in(all).await,
                Destination::CopyOver => self.layers().copy_over(all).await,
                Destination::File => self.workspace().write_file(all).await,
            };
            let mut answers = answers.map_err(agent_error)?.into_inner();
            for _open_then_complete in 0..2 {
                answers.message().await.map_err(agent_error)?.context("the agent hung up")?;
            }
            Ok(())
        };
        tokio::try_join!(send, receive).map(drop)
    }

    /// A tar of what the pattern matches.
    pub async fn copy_out(
        &self,
        request: CopyOutRequest,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Unpin + use<>> {
        let pieces = self.layers().copy_out(request).await.map_err(agent_error)?.into_inner();
        Ok(pieces.map_ok(|data| data.bytes).map_err(agent_error))
    }

    /// Makes the mounts of a build step.
    pub async fn mount(&self, request: MountRequest) -> Result<()> {
        self.layers().mount(request).await.map(drop).map_err(agent_error)
    }

    pub async fn unmount(&self, request: UnmountRequest) -> Result<()> {
        self.layers().unmount(request).await.map(drop).map_err(agent_error)
    }

    /// Succeeds if something listens on the port.
    pub async fn probe_port(&self, port: u32) -> Result<()> {
        let part = Some(segment::Part::Connect(Connect { port, skip_loopback: false }));
        let segments = stream::iter([Segment { part }]).chain(stream::pending());
        let mut answers =
            self.workspace().tunnel(segments).await.map_err(agent_error)?.into_inner();
        answers.message().await.map_err(agent_error)?.map(drop).context("the agent hung up")
    }

    fn layers(&self) -> LayersClient<Channel> {
        LayersClient::new(self.channel())
    }
}

async fn until_end(
    mut events: Streaming<Event>,
    mut watch: impl FnMut(event::Kind) -> Option<Exit>,
) -> Result<Exit> {
    loop {
        let event = events.message().await.map_err(agent_error)?.context("the agent hung up")?;
        if let Some(exit) = event.kind.and_then(&mut watch) {
            return Ok(exit);
        }
    }
}

fn agent_error(status: Status) -> anyhow::Error {
    let message: String = status.message().chars().take(500).collect();
    anyhow::anyhow!("the guest's agent answered {message:?}")
}

/// Tries until the guest accepts a connection to that port of its control link.
pub(super) async fn connect(slot: &NetworkSlot, port: u16) -> TcpStream {
    let attempt = || async {
        let socket = slot.socket().await?;
        socket.set_nodelay(true)?;
        let connecting = socket.connect(SocketAddr::from((CONTROL_LINK.guest_ip, port)));
        anyhow::Ok(time::timeout(CONNECT_TIMEOUT, connecting).await??)
    };
    let mut attempts = FuturesUnordered::from_iter([attempt()]);
    let mut again = time::interval_at(time::Instant::now() + CONNECT_INTERVAL, CONNECT_INTERVAL);
    again.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(outcome) = attempts.next() => if let Ok(stream) = outcome { return stream },
            _ = again.tick() => attempts.push(attempt()),
        }
    }
}
