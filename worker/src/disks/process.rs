//! How a reader process is started, and how it confines itself before it reads its first byte.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
};

use anyhow::{Context, Result};
use coppice_disk::server::Connection;
use nix::{
    errno::Errno,
    sched::{CloneFlags, unshare},
    sys::{
        prctl,
        resource::{Resource, setrlimit},
        signal::Signal,
    },
    unistd::{Gid, Uid, chdir, chroot, setgroups, setresgid, setresuid},
};
use tokio::sync::{mpsc, oneshot};

use crate::sys::{oom, process::Process, seccomp};

/// The memory that a reader may map, besides what it has when it starts.
pub const MEMORY_MIB: u64 = 512;
/// Just below the egress gateway's. Readers can share it, since none can signal or trace another.
const UID: u32 = 0x6FFF_FFFE;
const NICENESS: i32 = 5;

/// What the allocator, the standard library and the socket need. The signal calls let an abort end
/// the process.
const SYSTEM_CALLS: &[libc::c_long] = &[
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_mprotect,
    libc::SYS_madvise,
    libc::SYS_munmap,
    libc::SYS_clock_gettime,
    libc::SYS_getrandom,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_exit_group,
];

/// A command that runs [`serve`] on the directory that is added as its last argument.
#[derive(Clone, Debug)]
pub struct ReaderCommand {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
}

type Order = (UnixStream, oneshot::Sender<io::Result<Child>>);

/// A thread that starts every reader. They inherit its network namespace, which is empty, and the
/// kernel kills them when it ends.
pub struct Spawner(mpsc::UnboundedSender<Order>);

impl Spawner {
    /// `root` is made as an empty directory, which is all the filesystem that a reader sees.
    pub fn start(command: ReaderCommand, root: PathBuf) -> Result<Self> {
        fs::create_dir_all(&root).with_context(|| format!("making {}", root.display()))?;
        let (orders, mut queue) = mpsc::unbounded_channel::<Order>();
        thread::Builder::new().name("reader-spawner".into()).spawn(move || {
            let isolated = unshare(CloneFlags::CLONE_NEWNET);
            while let Some((socket, answer)) = queue.blocking_recv() {
                let isolated = isolated.map_err(io::Error::from);
                let child = isolated.and_then(|()| spawn(&command, &root, socket));
                if let Err(Ok(mut unwanted)) = answer.send(child) {
                    _ = unwanted.kill().and_then(|()| unwanted.wait());
                }
            }
        })?;
        Ok(Self(orders))
    }

    pub async fn spawn(&self) -> Result<(Process, tokio::net::UnixStream)> {
        let ((ours, theirs), (answer, child)) = (UnixStream::pair()?, oneshot::channel());
        ours.set_nonblocking(true)?;
        _ = self.0.send((theirs, answer));
        // In a task, so that the child is reaped even if the caller leaves. If anything fails, the
        // child finds its socket closed and exits.
        let adopt = tokio::spawn(async {
            let process = Process::open(child.await??.id().cast_signed())?;
            process.reap_later();
            oom::raise_oom_score(&process)?;
            anyhow::Ok(process)
        });
        Ok((adopt.await??, tokio::net::UnixStream::from_std(ours)?))
    }
}

fn spawn(command: &ReaderCommand, root: &Path, socket: UnixStream) -> io::Result<Child> {
    Command::new(&command.program)
        .arg0("coppice")
        .args(&command.arguments)
        .arg(root)
        .env_clear()
        // The allocator would otherwise reserve 1 GiB at the start, outside the limit.
        .env("MIMALLOC_ARENA_RESERVE", "32MiB")
        // A Ctrl-C is for the worker, which decides when its readers end.
        .process_group(0)
        .stdin(OwnedFd::from(socket))
        .stdout(Stdio::null())
        .spawn()
}

/// The body of a reader process, which must have only one thread. Its stdin is the socket.
pub fn serve(root: &Path) -> Result<()> {
    // SAFETY: This process has opened nothing yet, so it only loses what it inherited.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) })?;
    let connection = Connection::new(File::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    confine(root).context("confining a disk's reader")?;
    Ok(connection.serve()?)
}

fn confine(root: &Path) -> Result<()> {
    prctl::set_name(c"coppice-reader")?;
    let mapped_pages = procfs::process::Process::myself()?.statm()?.size;
    let address_space = mapped_pages * procfs::page_size() + (MEMORY_MIB << 20);
    setrlimit(Resource::RLIMIT_AS, address_space, address_space)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // SAFETY: The call takes an integer. Raising the niceness cannot fail.
    unsafe { libc::nice(NICENESS) };

    chroot(root)?;
    chdir("/")?;
    let (uid, gid) = (Uid::from_raw(UID), Gid::from_raw(UID));
    setgroups(&[])?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)?;
    // A change of user resets these two, so they come after it. If the worker has died already,
    // the first read ends the process.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    prctl::set_dumpable(false)?;
    prctl::set_no_new_privs()?;

    // Stderr is the worker's log, which a compromised reader must not write to. It stays open until
    // here, so that a failure above can be reported.
    nix::unistd::dup2_stderr(io::stdout())?;
    Ok(seccomp::allow_only(SYSTEM_CALLS)?)
}
