//! One mount's requests to its host, over whichever connection is the newest.
//!
//! A request waits for as long as it takes, and is sent again on each new connection. So a program
//! notices a suspend, a move or a restart of the host's server only as a delay.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use coppice_proto::volumes::{
    self, Attributes, Hello, Listing, REQUESTS_IN_FLIGHT, Reply, Request, Usage, hello::Origin,
    put_frame, reply::Outcome, request::Operation, take_frame,
};
use nix::errno::Errno;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    select,
    sync::{MutexGuard, Notify, Semaphore, mpsc, oneshot, watch},
    time::sleep,
};

use crate::{Result, now};

/// The host has normally committed a change by then, so asking costs it nothing.
const CONFIRM_AFTER: Duration = Duration::from_secs(5);

type Call = (Request, oneshot::Sender<Reply>);

pub struct Link {
    connection: watch::Receiver<mpsc::UnboundedSender<Call>>,
    last_id: AtomicU64,
    in_flight: Semaphore,
    /// It is fair, so changes reach the host in the order in which they asked for it.
    change_lock: tokio::sync::Mutex<()>,
    generation: AtomicU64,
    publishes_slowly: AtomicBool,
    commits: Mutex<CommitState>,
    changed: Notify,
}

/// What the guest knows of its changes' fate.
#[derive(Default)]
struct CommitState {
    /// The number of changes that the host has answered.
    answered: u64,
    /// How many of those are known to be committed, or to have failed.
    settled: u64,
    failures: u64,
    last_failure: Option<Errno>,
    /// How many of the failures a sync has reported.
    reported: u64,
}

impl CommitState {
    fn fail(&mut self, errno: Errno) {
        self.failures += 1;
        self.last_failure = Some(errno);
    }
}

impl Link {
    /// Returns a number that this link has not used, for a request or a handle.
    pub fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    pub fn publishes_slowly(&self) -> bool {
        self.publishes_slowly.load(Relaxed)
    }

    /// It rises whenever the host's session does not continue the one before.
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// Whether the host has ended the mount, so that every request fails.
    pub fn has_ended(&self) -> bool {
        self.connection.has_changed().is_err()
    }

    pub async fn call<T: FromOutcome>(&self, operation: Operation) -> Result<T> {
        debug_assert!(!operation.is_change());
        self.exchange(operation).await
    }

    /// Waits for the changes that asked earlier, and holds back all later ones.
    pub async fn lock_changes(&self) -> ChangeGuard<'_> {
        ChangeGuard { link: self, _lock: self.change_lock.lock().await }
    }

    pub async fn change<T: FromOutcome>(&self, operation: Operation) -> Result<T> {
        self.lock_changes().await.change(operation).await
    }

    /// Waits until the changes so far are committed. It fails if one was lost or refused, and no
    /// sync that ended before this one began has said so.
    pub async fn sync(&self) -> Result<()> {
        let reported = self.commits.lock().reported;
        drop(self.lock_changes().await);
        self.settle().await;
        let mut commits = self.commits.lock();
        commits.reported = commits.failures;
        commits.last_failure.filter(|_| commits.failures > reported).map_or(Ok(()), Err)
    }

    /// Keeps the error of a change whose caller is gone, for the next sync.
    pub fn defer_failure(&self, errno: Errno) {
        self.commits.lock().fail(errno);
    }

    /// Learns of the host's commits, so that a later loss of its session fails no sync needlessly.
    /// It never returns.
    pub async fn confirm_changes(&self) {
        loop {
            self.changed.notified().await;
            sleep(CONFIRM_AFTER).await;
            self.settle().await;
        }
    }

    async fn settle(&self) {
        let CommitState { answered, settled, .. } = *self.commits.lock();
        if settled < answered {
            let synced = self.call(Operation::Sync(volumes::Sync {})).await;
            let mut commits = self.commits.lock();
            commits.settled = commits.settled.max(answered);
            synced.unwrap_or_else(|errno| commits.fail(errno));
        }
    }

    async fn exchange<T: FromOutcome>(&self, operation: Operation) -> Result<T> {
        let _permit = self.in_flight.acquire().await.expect("it is never closed");
        let request = Request { id: self.new_id(), now: now(), operation: Some(operation) };
        let mut connection = self.connection.clone();
        loop {
            let (reply, replied) = oneshot::channel();
            // A connection that has ended drops the call, now or later.
            _ = connection.borrow_and_update().send((request.clone(), reply));
            match replied.await.map(|reply| reply.outcome) {
                Ok(Some(Outcome::Errno(errno))) => return Err(known_errno(errno)),
                Ok(outcome) => return T::from_outcome(outcome).ok_or(Errno::EIO),
                Err(_) => connection.changed().await.map_err(|_| Errno::ENOTCONN)?,
            }
        }
    }
}

/// ENOSYS would make the kernel skip that operation from then on, even an `fsync`.
fn known_errno(errno: i32) -> Errno {
    match Errno::from_raw(errno) {
        Errno::UnknownErrno => Errno::EIO,
        Errno::ENOSYS => Errno::EOPNOTSUPP,
        errno => errno,
    }
}

/// The right to send changes. A handle's version stays as it is for all but the guard's holder.
pub struct ChangeGuard<'a> {
    link: &'a Link,
    _lock: MutexGuard<'a, ()>,
}

impl ChangeGuard<'_> {
    pub async fn change<T: FromOutcome>(&mut self, operation: Operation) -> Result<T> {
        let needs_commit = !matches!(operation, Operation::Write(_) | Operation::Truncate(_));
        let outcome = self.link.exchange(operation).await?;
        if needs_commit {
            self.link.commits.lock().answered += 1;
            self.link.changed.notify_one();
        }
        Ok(outcome)
    }
}

/// Gives a link its connections. Dropping it fails the link's requests.
pub struct Connector {
    pub link: Arc<Link>,
    connection: watch::Sender<mpsc::UnboundedSender<Call>>,
    newest: u64,
}

impl Default for Connector {
    fn default() -> Self {
        let (connection, receiver) = watch::channel(mpsc::unbounded_channel().0);
        let link = Link {
            connection: receiver,
            last_id: AtomicU64::new(0),
            in_flight: Semaphore::new(REQUESTS_IN_FLIGHT),
            change_lock: tokio::sync::Mutex::default(),
            generation: AtomicU64::new(0),
            publishes_slowly: AtomicBool::new(false),
            commits: Mutex::default(),
            changed: Notify::new(),
        };
        Self { link: link.into(), connection, newest: 0 }
    }
}

impl Drop for Connector {
    /// The link's receiver would otherwise keep the last connection running.
    fn drop(&mut self) {
        self.connection.send_replace(mpsc::unbounded_channel().0);
    }
}

impl Connector {
    /// Ends the link's connection and uses this one, unless a later one has already arrived.
    pub fn connect(&mut self, connection: Connection) {
        self.link.publishes_slowly.store(connection.hello.publishes_slowly, Relaxed);
        let origin = connection.hello.origin();
        if origin != Origin::Continued {
            self.link.generation.fetch_add(1, Relaxed);
        }
        let mut commits = self.link.commits.lock();
        if origin == Origin::Lost && commits.settled < commits.answered {
            commits.settled = commits.answered;
            commits.fail(Errno::EIO);
        }
        if connection.serial > self.newest {
            self.newest = connection.serial;
            let (sender, calls) = mpsc::unbounded_channel();
            self.connection.send_replace(sender);
            tokio::spawn(connection.run(calls));
        }
    }
}

pub struct Connection {
    pub hello: Hello,
    /// Counts connections from 1, in the order of their arrival.
    serial: u64,
    stream: TcpStream,
    input: BytesMut,
}

impl Connection {
    /// Waits for the host's first message.
    pub async fn accept(mut stream: TcpStream, serial: u64) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let mut input = BytesMut::new();
        loop {
            if let Some(hello) = take_frame(&mut input)? {
                return Ok(Self { hello, serial, stream, input });
            }
            require_progress(stream.read_buf(&mut input).await?)?;
        }
    }

    /// Carries calls until the connection fails or is replaced.
    async fn run(mut self, mut calls: mpsc::UnboundedReceiver<Call>) -> io::Result<()> {
        // From now on it is closed only when its peer is gone, so what is unsent can be discarded.
        self.stream.set_zero_linger()?;
        let (mut reader, mut writer) = self.stream.split();
        let (mut output, mut waiting) = (BytesMut::new(), HashMap::new());
        loop {
            while let Some(reply) = take_frame::<Reply>(&mut self.input)? {
                if let Some(caller) = waiting.remove(&reply.id) {
                    _ = oneshot::Sender::send(caller, reply);
                }
            }
            select! {
                biased;
                call = calls.recv() => {
                    let Some((request, caller)) = call else { return Ok(()) };
                    put_frame(&mut output, &request);
                    waiting.insert(request.id, caller);
                }
                written = writer.write_buf(&mut output), if !output.is_empty() => {
                    require_progress(written?)?;
                }
                read = reader.read_buf(&mut self.input) => require_progress(read?)?,
            }
        }
    }
}

fn require_progress(bytes: usize) -> io::Result<()> {
    if bytes == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

/// What an operation returns.
pub trait FromOutcome: Sized {
    fn from_outcome(outcome: Option<Outcome>) -> Option<Self>;
}

impl FromOutcome for () {
    fn from_outcome(_: Option<Outcome>) -> Option<Self> {
        Some(())
    }
}

macro_rules! outcomes {
    ($($variant:ident($type:ty)),*) => {$(
        impl FromOutcome for $type {
            fn from_outcome(outcome: Option<Outcome>) -> Option<Self> {
                if let Outcome::$variant(value) = outcome? { Some(value) } else { None }
            }
        }
    )*};
}

outcomes!(Attributes(Attributes), Data(Bytes), Listing(Listing), Usage(Usage), Version(u64));
