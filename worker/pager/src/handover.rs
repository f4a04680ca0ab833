//! How each of the pager's two processes starts the other, and what it passes on.
//!
//! A holder outlives upgrades, and so starts servers of other releases. The variables, the order
//! of the descriptors and the formats in the two shared files must therefore never change.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{
            ffi::OsStringExt,
            net::{UnixListener, UnixStream},
            process::CommandExt,
        },
    },
    process::Command,
};

use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};

use crate::{Config, Error, Result, endpoints::Endpoints, fuse::Queue, mount, peer::Peer, wire};

/// Which process this is, and why it was started: `server CAUSE`, or `holder SERVER_PID`.
const ROLE: &str = "COPPICE_PAGER_ROLE";
/// The numbers of the [`SharedDescriptors`], separated by spaces.
const DESCRIPTORS: &str = "COPPICE_PAGER_DESCRIPTORS";

/// The cause of a pager's first server.
pub const FIRST_START: &str = "start";
/// The cause of a server whose failure makes the holder go back to the last program.
pub const UPGRADE: &str = "upgrade";

/// What both processes hold open, so that it survives either one.
pub struct SharedDescriptors {
    lock: File,
    alive: File,
    pub control: UnixListener,
    pub upgrades: UnixListener,
    /// The attachments, with their keys. Like a heap, it reaches a disk only as swap.
    pub saved: File,
    /// The unanswered requests.
    pub journal: File,
    pub queues: Vec<Queue>,
}

impl SharedDescriptors {
    /// Makes a new pager's sockets and mount, first clearing away what a dead one left.
    pub fn create(config: &Config) -> Result<Self> {
        let (endpoints, socket) = (Endpoints::of(&config.socket), &config.socket);
        let lock = endpoints.lock().map_err(Error::at("take", socket))?;
        let queues = mount::mount(&config.mount).map_err(Error::at("mount", &config.mount));
        let rest = |queues| {
            let memory = |name| memfd_create(name, MFdFlags::empty()).map(File::from);
            let shared = Self {
                lock: lock.try_clone()?,
                alive: endpoints.hold_alive()?,
                control: endpoints.listen_for_calls()?,
                upgrades: endpoints.listen_for_upgrades()?,
                saved: memory("saved")?,
                journal: memory("journal")?,
                queues,
            };
            // The pager starts no program but itself, so every child may inherit these.
            for descriptor in shared.descriptors() {
                fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            Ok(shared)
        };
        let shared = queues.and_then(|queues| rest(queues).map_err(Error::at("listen on", socket)));
        shared.inspect_err(|_| endpoints.remove())
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let Self { lock, alive, control, upgrades, saved, journal, queues } = self;
        let fixed: [&dyn AsFd; 6] = [lock, alive, control, upgrades, saved, journal];
        fixed.into_iter().map(AsFd::as_fd).chain(queues.iter().map(AsFd::as_fd))
    }

    fn inherit(numbers: &str) -> Option<Self> {
        // SAFETY: The pager's other process left these open for this one, which takes them once.
        let take = |number: &str| Some(unsafe { OwnedFd::from_raw_fd(number.parse().ok()?) });
        let mut descriptors = numbers.split(' ').map_while(take);
        Some(Self {
            lock: descriptors.next()?.into(),
            alive: descriptors.next()?.into(),
            control: descriptors.next()?.into(),
            upgrades: descriptors.next()?.into(),
            saved: descriptors.next()?.into(),
            journal: descriptors.next()?.into(),
            queues: descriptors.map(Queue::from).collect(),
        })
    }
}

pub enum Role {
    /// Serve the files and the worker's calls.
    Server { cause: String },
    /// Replace the holder of the server with this pid.
    Holder { server: u32 },
}

/// What a process gets from the pager's other process, if that is what started it.
pub struct HandoverFromPeer {
    pub role: Role,
    pub shared: SharedDescriptors,
    /// A socket whose other end only the other process holds.
    pub channel: UnixStream,
}

impl HandoverFromPeer {
    /// Call it only once.
    pub fn take() -> Result<Option<Self>> {
        let Ok(role) = env::var(ROLE) else { return Ok(None) };
        let parse = || {
            let role = match role.split_once(' ')? {
                ("server", cause) => Role::Server { cause: cause.into() },
                ("holder", server) => Role::Holder { server: server.parse().ok()? },
                _ => return None,
            };
            let shared = SharedDescriptors::inherit(&env::var(DESCRIPTORS).ok()?)?;
            let channel = io::stdin().as_fd().try_clone_to_owned().ok()?.into();
            Some(Some(Self { role, shared, channel }))
        };
        parse().ok_or_else(|| Error::Invalid(format!("only a pager may set {ROLE}")))
    }
}

/// A program that runs a pager.
pub struct Program {
    /// It is held open, since an upgrade may delete it or mount another in its place.
    executable: File,
    arguments: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
}

impl Program {
    pub fn current() -> io::Result<Self> {
        Ok(Self {
            executable: File::open("/proc/self/exe")?,
            arguments: env::args_os().skip(1).collect(),
            environment: env::vars_os().collect(),
        })
    }

    pub fn open(upgrade: wire::Upgrade) -> io::Result<Self> {
        let text = OsString::from_vec;
        let variables = upgrade.environment.into_iter();
        Ok(Self {
            executable: File::open(text(upgrade.executable))?,
            arguments: upgrade.arguments.into_iter().map(text).collect(),
            environment: variables.map(|it| (text(it.name), text(it.value))).collect(),
        })
    }

    pub fn start(&self, role: &Role, shared: &SharedDescriptors) -> io::Result<Peer> {
        let (name, role) = match role {
            Role::Server { cause } => ("coppice-pager-server", format!("server {cause}")),
            Role::Holder { server } => ("coppice", format!("holder {server}")),
        };
        let numbers = Vec::from_iter(shared.descriptors().map(|it| it.as_raw_fd().to_string()));
        let mut command = Command::new(format!("/proc/self/fd/{}", self.executable.as_raw_fd()));
        command.arg0(name).args(&self.arguments).env_clear().envs(self.environment.clone());
        command.env(ROLE, role).env(DESCRIPTORS, numbers.join(" "));
        Peer::spawn(name, command)
    }
}
