//! One descriptor of a FUSE connection. A request is answered on the queue that it was read from.

use std::{
    fs::File,
    io::{self, IoSlice, Read, Write},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::protocol::{Notification, out_header};
use crate::peer::may_linger;

/// Set in a request's id, this names the interrupt of that request.
const INTERRUPT: u64 = 1;

nix::ioctl_read!(clone_connection, 229, 0, u32);

pub struct Queue(File);

impl Queue {
    /// Opens a queue that belongs to no connection yet.
    pub fn open() -> io::Result<Self> {
        File::options().read(true).write(true).open("/dev/fuse").map(Self)
    }

    /// Opens another queue of the same connection.
    pub fn sibling(&self) -> io::Result<Self> {
        let (sibling, mut source) = (Self::open()?, self.0.as_raw_fd().cast_unsigned());
        // SAFETY: The request takes a pointer to a descriptor's number, which outlives the call.
        unsafe { clone_connection(sibling.0.as_raw_fd(), &raw mut source) }?;
        Ok(sibling)
    }

    pub fn is_connected(&self) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::empty())], PollTimeout::ZERO) != Ok(1)
    }

    /// Waits for the next request.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(buffer)
    }

    pub fn reply(&self, id: u64, result: Result<&[u8], Errno>) {
        let (code, body) = result.map_or_else(|errno| (-(errno as i32), &[][..]), |body| (0, body));
        // The kernel fails a request if it must fault in the reply for a process that is being
        // killed. Zeros that were never written need such a fault, and a fresh copy does not.
        let message = [&out_header(id, code, body.len())[..], body].concat();
        if let Err(error) = (&self.0).write(&message) {
            tracing::debug!(%error, "the kernel refused a reply");
        }
    }

    /// Whether a request was read from this queue and has not been answered.
    ///
    /// This acknowledges an interrupt of the request. The kernel refuses that with `ENOENT` unless
    /// it awaits the request's reply, and otherwise does nothing.
    pub fn awaits(&self, id: u64) -> io::Result<bool> {
        match (&self.0).write(&out_header(id | INTERRUPT, 0, 0)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            acknowledged => acknowledged.map(|_| true),
        }
    }

    /// Blocks for as long as an unanswered request holds a lock that the notification needs.
    pub fn notify(&self, notification: &Notification) -> io::Result<()> {
        let (header, data) = notification.encode();
        may_linger(|| (&self.0).write_vectored(&[IoSlice::new(&header), IoSlice::new(data)]))?;
        Ok(())
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Queue {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }
}
