//! The pipes through which relays splice, shared by all sandboxes.

use std::os::fd::OwnedFd;

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    unistd::pipe2,
};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

pub const PIPE_BYTES: u32 = 256 << 10;
/// This stays within the kernel's limit on one user's pipe buffers. Past it, bytes are copied.
const MAX_PIPES: usize = 128;

pub struct Pipes {
    empty: Mutex<Vec<Pipe>>,
    in_use: Semaphore,
}

pub struct Pipe {
    pub input: OwnedFd,
    pub output: OwnedFd,
}

impl Default for Pipes {
    fn default() -> Self {
        Self { empty: Mutex::default(), in_use: Semaphore::new(MAX_PIPES) }
    }
}

impl Pipes {
    /// The pipe must be empty.
    pub fn put_back(&self, pipe: Pipe) {
        self.empty.lock().push(pipe);
    }

    pub fn take(&self) -> Option<(Pipe, SemaphorePermit<'_>)> {
        let counted = self.in_use.try_acquire().ok()?;
        let spare = self.empty.lock().pop();
        Some((spare.or_else(|| Pipe::new().ok())?, counted))
    }
}

impl Pipe {
    fn new() -> nix::Result<Self> {
        let (output, input) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        fcntl(&input, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES.cast_signed()))?;
        Ok(Self { input, output })
    }
}
