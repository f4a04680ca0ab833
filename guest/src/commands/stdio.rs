//! The pipes or the terminal between the agent and a command.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::fs::{OpenOptionsExt, fchown},
    },
    sync::Arc,
};

use coppice_proto::{Code, Result, agent::TerminalSize};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::termios::{InputFlags, SetArg, SpecialCharacterIndices, tcgetattr, tcsetattr},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::log::Source;

nix::ioctl_write_ptr_bad!(set_locked, libc::TIOCSPTLCK, libc::c_int);
nix::ioctl_write_int_bad!(open_peer, libc::TIOCGPTPEER);
nix::ioctl_write_ptr_bad!(set_window, libc::TIOCSWINSZ, libc::winsize);

/// The agent's end of a pipe or terminal.
pub type AgentEnd = Arc<AsyncFd<OwnedFd>>;

pub struct Stdio {
    pub input: Option<AgentEnd>,
    pub outputs: Vec<(Source, AgentEnd)>,
    pub child: ChildEnds,
}

/// The command's ends. Its user owns them, or it could not open `/dev/stdout`.
pub enum ChildEnds {
    Pipes { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    Terminal(OwnedFd),
}

impl Stdio {
    pub fn pipes(uid: u32, with_input: bool) -> io::Result<Self> {
        let (stdout, child_stdout) = pipe(Interest::READABLE, uid)?;
        let (stderr, child_stderr) = pipe(Interest::READABLE, uid)?;
        let (input, stdin) = with_input.then(|| pipe(Interest::WRITABLE, uid)).transpose()?.unzip();
        Ok(Self {
            input,
            outputs: vec![(Source::Stdout, stdout), (Source::Stderr, stderr)],
            child: ChildEnds::Pipes { stdin, stdout: child_stdout, stderr: child_stderr },
        })
    }

    pub fn terminal(uid: u32, window: Window) -> io::Result<Self> {
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
        let ours = File::options().read(true).write(true).custom_flags(flags).open("/dev/ptmx")?;
        // SAFETY: `near` is open, the first call reads one int, and the second returns a new
        // descriptor that nothing else owns.
        let child = unsafe {
            set_locked(ours.as_raw_fd(), &0)?;
            let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
            OwnedFd::from_raw_fd(open_peer(ours.as_raw_fd(), flags)?)
        };
        fchown(&child, Some(uid), None)?;
        let mut settings = tcgetattr(&child)?;
        settings.input_flags |= InputFlags::IUTF8;
        tcsetattr(&child, SetArg::TCSANOW, &settings)?;

        let ours = register(ours.into(), Interest::READABLE | Interest::WRITABLE)?;
        window.apply(&ours)?;
        let outputs = vec![(Source::Stdout, ours.clone())];
        Ok(Self { input: Some(ours), outputs, child: ChildEnds::Terminal(child) })
    }
}

impl ChildEnds {
    /// Stdin, stdout and stderr.
    pub fn descriptors<'a>(&'a self, null: &'a File) -> [BorrowedFd<'a>; 3] {
        match self {
            Self::Pipes { stdin, stdout, stderr } => {
                [stdin.as_ref().map_or(null.as_fd(), AsFd::as_fd), stdout.as_fd(), stderr.as_fd()]
            }
            Self::Terminal(terminal) => [terminal.as_fd(); 3],
        }
    }
}

/// The agent's end, which does what `interest` says, and the command's.
fn pipe(interest: Interest, uid: u32) -> io::Result<(AgentEnd, OwnedFd)> {
    let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    let (ours, child) = if interest.is_readable() { (read, write) } else { (write, read) };
    fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    if uid != 0 {
        fchown(&child, Some(uid), None)?;
    }
    Ok((register(ours, interest)?, child))
}

pub fn register(fd: OwnedFd, interest: Interest) -> io::Result<AgentEnd> {
    // SAFETY: an owned descriptor stays open, and behind the `Arc` it cannot be swapped.
    Ok(Arc::new(unsafe { AsyncFd::register_with_interest(fd, interest) }?))
}

/// The character with which this terminal's user would end their input.
pub fn end_of_file(terminal: &AgentEnd) -> io::Result<u8> {
    Ok(tcgetattr(terminal.get_ref())?.control_chars[SpecialCharacterIndices::VEOF as usize])
}

/// A size that a terminal can have.
#[derive(Clone, Copy)]
pub struct Window(libc::winsize);

impl Window {
    pub fn new(TerminalSize { cols, rows }: TerminalSize) -> Result<Self> {
        match (cols.try_into(), rows.try_into()) {
            (Ok(ws_col @ 1..), Ok(ws_row @ 1..)) => {
                Ok(Self(libc::winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 }))
            }
            _ => Err(Code::InvalidRequest.because(format!(
                "a terminal cannot be {cols} by {rows}; `cols` and `rows` go from 1 to 65535"
            ))),
        }
    }

    pub fn apply(self, terminal: &AgentEnd) -> io::Result<()> {
        // SAFETY: the descriptor is open, and the call reads one `winsize`.
        unsafe { set_window(terminal.as_raw_fd(), &self.0) }?;
        Ok(())
    }
}
