//! The worker's end of the pager's sockets.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    ops::Range,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    path::Path,
    pin::pin,
    process,
    sync::Arc,
    time::Duration,
};

use coppice_storage::{Credentials, DataKey, ImageRef, Store};
use hyper_util::rt::TokioIo;
use nix::errno::Errno;
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixStream, unix::pipe},
    time::{sleep, timeout},
};
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};

use crate::{
    Attach, Attached, Error, Result, Sealed,
    endpoints::Endpoints,
    wire::{self, Empty, Name, control_client::ControlClient},
};

/// A call that has seen this many servers die may be what kills them.
const MAX_ATTEMPTS: u32 = 30;
/// The pause before a retry grows by this much with each attempt.
const RETRY_STEP: Duration = Duration::from_millis(5);
/// This is longer than the holder waits for a new server.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(90);
/// A call waits for a server without limit, and logs a warning this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
/// How long the calls that only report on the pager wait for a server.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
const NO_ANSWER: &str = "the pager does not answer; see its log";

/// A connection to one pager.
///
/// A call that a server's death cuts short is repeated on its successor. But this never connects
/// to another pager on the same socket, which would know none of this one's attachments. Once a
/// call [is gone](Error::is_gone), all later ones are.
#[derive(Clone, Debug)]
pub struct Pager {
    control: ControlClient<Channel>,
    /// The pager of an older release is a single process, and has none.
    holder: Option<Arc<Holder>>,
}

#[derive(Debug)]
struct Holder {
    endpoints: Endpoints,
    alive: pipe::Receiver,
}

impl Holder {
    fn find(socket: &Path) -> io::Result<Option<Arc<Self>>> {
        let endpoints = Endpoints::of(socket);
        match pipe::OpenOptions::new().open_receiver(&endpoints.alive) {
            Ok(alive) => Ok(Some(Arc::new(Self { endpoints, alive })).filter(|it| it.is_alive())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn is_alive(&self) -> bool {
        nix::unistd::read(&self.alive, &mut [0]) == Err(Errno::EAGAIN)
    }

    async fn connect(&self, socket: &Path) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(socket).await?;
        // While this pager lives, no other can have the socket.
        if self.is_alive() { Ok(stream) } else { Err(io::Error::other("it has exited")) }
    }
}

impl Pager {
    /// Fails at once if no pager listens.
    pub async fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                Error::Gone(format!("nothing listens on {}", socket.display()))
            }
            _ => Error::at("connect to the pager on", socket)(error),
        })?;
        let holder = Holder::find(socket).map_err(Error::at("watch the pager on", socket))?;
        let (mut first, same_pager) = (Some(stream), holder.clone());
        let connector = tower::service_fn(move |_| {
            let next = (first.take(), same_pager.clone());
            async move {
                let stream = match next {
                    (Some(stream), _) => stream,
                    (None, Some(holder)) => holder.connect(&holder.endpoints.control).await?,
                    (None, None) => return Err(io::Error::other("its connection has closed")),
                };
                Ok(TokioIo::new(stream))
            }
        });
        let channel = Endpoint::from_static("http://pager").connect_with_connector(connector).await;
        let channel = channel.map_err(|error| Error::Gone(error.to_string()))?;
        Ok(Self { control: ControlClient::new(channel), holder })
    }

    /// Whether the pager is alive and can replace its processes. It is never true of the pager of
    /// an older release.
    pub fn is_held(&self) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.is_alive())
    }

    /// Returns once the pager [is not held](Self::is_held).
    pub async fn released(&self) {
        if let Some(holder) = &self.holder {
            while holder.is_alive() && holder.alive.readable().await.is_ok() {
                // This clears a false alarm.
                _ = holder.alive.try_read(&mut [0]);
            }
        }
    }

    /// Replaces the pager's server with a program that calls [`serve`](crate::serve). Guests wait
    /// while it starts. If it does not, the pager goes back to the program that it ran before.
    pub async fn upgrade(
        &self,
        program: &Path,
        arguments: &[OsString],
        environment: &[(OsString, OsString)],
    ) -> Result<()> {
        let holder = self.holder.as_ref().ok_or_else(Error::too_old)?;
        let ask = async {
            // The holder may be in another mount namespace, where the path means something else.
            let executable = File::open(program)?;
            let bytes = |text: &OsStr| text.as_bytes().to_vec();
            let variable = |(name, value): &(OsString, OsString)| wire::Variable {
                name: bytes(name),
                value: bytes(value),
            };
            let request = wire::Upgrade {
                executable: format!("/proc/{}/fd/{}", process::id(), executable.as_raw_fd()).into(),
                arguments: arguments.iter().map(|argument| bytes(argument)).collect(),
                environment: environment.iter().map(variable).collect(),
            };
            let mut stream = holder.connect(&holder.endpoints.upgrades).await?;
            stream.write_all(&request.encode_length_delimited_to_vec()).await?;
            stream.shutdown().await?;
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).await?;
            let error = wire::Upgraded::decode_length_delimited(&reply[..])?.error;
            error.map_or(Ok(()), |error| Err(io::Error::other(error)))
        };
        let upgrade = async {
            ask.await.map_err(Error::at("have the pager run", program))?;
            // A server without a client or an attachment would exit after a minute.
            self.attachments().await.map(drop)
        };
        within(UPGRADE_TIMEOUT, upgrade).await
    }

    /// Serves a VM's images as files, without waiting on the store. A repeat gets the same paths
    /// and changes nothing.
    pub async fn attach(&self, attach: Attach) -> Result<Attached> {
        let request = wire::AttachRequest::from(attach);
        Ok(self.call(request, |mut to, it| async move { to.attach(it).await }).await?.into())
    }

    /// Writes `ranges` of an image, which are whole pages, end to end into a file that exists.
    pub async fn copy(
        &self,
        image: &ImageRef,
        keys: &[DataKey],
        ranges: &[Range<u64>],
        file: &Path,
    ) -> Result<()> {
        let request = wire::CopyRequest {
            image: image.to_bytes(),
            keys: keys.iter().map(wire::Key::from).collect(),
            ranges: wire::encode_ranges(ranges),
            file: wire::bytes(file.into()),
        };
        self.call(request, |mut to, it| async move { to.copy(it).await }).await.map(drop)
    }

    /// Starts to put whole pages of a VM's memory file in the page cache, and parts of its disk in
    /// the chunk cache. Open the memory file first, or the kernel does not take them.
    pub async fn prefetch(
        &self,
        name: &str,
        memory: &[Range<u64>],
        disk: &[Range<u64>],
    ) -> Result<()> {
        let (memory, disk) = (wire::encode_ranges(memory), wire::encode_ranges(disk));
        let request = wire::PrefetchRequest { name: name.into(), memory, disk };
        self.call(request, |mut to, it| async move { to.prefetch(it).await }).await.map(drop)
    }

    /// The first reads of a VM's disk, in their order. A later call gets none.
    pub async fn first_reads(&self, name: &str) -> Result<Vec<Range<u64>>> {
        let request = Name { name: name.into() };
        let reads =
            self.call(request, |mut to, it| async move { to.first_reads(it).await }).await?;
        Ok(wire::decode_ranges(&reads.ranges))
    }

    /// Freezes what the paused guest has written, for [`changes`](crate::changes) to read.
    pub async fn seal(&self, name: &str) -> Result<Sealed> {
        let request = Name { name: name.into() };
        Ok(Sealed(self.call(request, |mut to, it| async move { to.seal(it).await }).await?.layer))
    }

    /// Puts the disk on a new base, which holds the layers up to `through`, and deletes those.
    ///
    /// Record the new base durably first: the old base is incomplete without those layers.
    pub async fn rebase(&self, name: &str, disk: ImageRef, through: Option<Sealed>) -> Result<()> {
        let through = through.map(|sealed| wire::Sealed { layer: sealed.0 });
        let request = wire::RebaseRequest { name: name.into(), disk: disk.to_bytes(), through };
        self.call(request, |mut to, it| async move { to.rebase(it).await }).await.map(drop)
    }

    /// Merges all sealed layers into one. Earlier seals must not be used again.
    pub async fn merge(&self, name: &str) -> Result<()> {
        let request = Name { name: name.into() };
        self.call(request, |mut to, it| async move { to.merge(it).await }).await.map(drop)
    }

    /// Adds to the keys that later bases of the disk are opened with.
    pub async fn add_keys(&self, name: &str, keys: &[DataKey]) -> Result<()> {
        let keys = keys.iter().map(wire::Key::from).collect();
        let request = wire::AddKeysRequest { name: name.into(), keys };
        self.call(request, |mut to, it| async move { to.add_keys(it).await }).await.map(drop)
    }

    /// Gives the pager the S3 credentials that `store` uses. Its own may have been revoked since
    /// it started.
    pub async fn share_credentials(&self, store: &Store) -> Result<()> {
        within(WARNING_INTERVAL, self.send_credentials(store)).await
    }

    async fn send_credentials(&self, store: &Store) -> Result<()> {
        match store.credentials() {
            Some(Credentials::Keys { access_key_id, secret_access_key, session_token }) => {
                let keys = wire::Credentials { access_key_id, secret_access_key, session_token };
                self.call(keys, |mut to, it| async move { to.set_credentials(it).await }).await?;
            }
            Some(renewed) => {
                let source = wire::CredentialSource { variables: renewed.variables() };
                self.call(source, |mut to, it| async move { to.set_credential_source(it).await })
                    .await?;
            }
            None => {}
        }
        Ok(())
    }

    /// Stops serving a VM and makes its writes durable, leaving the layers' directory. Kill the VMM
    /// first. An unknown name is no error, and the name is detached even if the last flush fails.
    pub async fn detach(&self, name: &str) -> Result<()> {
        let request = Name { name: name.into() };
        self.call(request, |mut to, it| async move { to.detach(it).await }).await.map(drop)
    }

    /// The names that are attached, in order.
    pub async fn attachments(&self) -> Result<Vec<String>> {
        Ok(self.call(Empty {}, |mut to, it| async move { to.list(it).await }).await?.names)
    }

    /// Why a VM is waiting on its images, if it is: the last failure, or `slow`.
    pub async fn stall(&self, name: &str) -> Result<Option<String>> {
        let request = Name { name: name.into() };
        let call = self.call(request, |mut to, it| async move { to.get_stall(it).await });
        match timeout(REPORT_TIMEOUT, call).await {
            Ok(stall) => Ok(stall?.cause),
            Err(_) => Ok(Some(NO_ANSWER.into())),
        }
    }

    /// Returns the pager's metrics.
    pub async fn measure(&self) -> Result<wire::MetricsReply> {
        let call = self.call(Empty {}, |mut to, it| async move { to.measure(it).await });
        within(REPORT_TIMEOUT, call).await
    }

    /// Has the pager exit as soon as nothing is attached.
    pub async fn retire(&self) -> Result<()> {
        self.call(Empty {}, |mut to, it| async move { to.retire(it).await }).await.map(drop)
    }

    /// Makes a call, which must be safe to repeat.
    pub(crate) async fn call<R: Clone, T, Call: Future<Output = Result<Response<T>, Status>>>(
        &self,
        request: R,
        call: impl Fn(ControlClient<Channel>, R) -> Call,
    ) -> Result<T> {
        for attempt in 0..MAX_ATTEMPTS {
            let reply = warn_while_waiting(call(self.control.clone(), request.clone())).await;
            match reply.map_err(Error::from) {
                Err(error) if error.is_gone() && self.is_held() => {}
                reply => return reply.map(Response::into_inner),
            }
            sleep(RETRY_STEP * attempt).await;
        }
        Err(Error::Failed("the pager's server keeps dying; see the pager's log".into()))
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, call).await.map_err(|_| Error::Failed(NO_ANSWER.into()))?
}

async fn warn_while_waiting<T>(call: impl Future<Output = T>) -> T {
    let mut call = pin!(call);
    loop {
        match timeout(WARNING_INTERVAL, call.as_mut()).await {
            Ok(reply) => return reply,
            Err(_) => tracing::warn!("a call is still waiting for the pager; see pager.log"),
        }
    }
}
