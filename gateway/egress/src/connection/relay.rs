//! Moves bytes between two sockets without looking at them.
//!
//! Short messages are copied, which takes the fewest system calls. Once a read fills the buffer,
//! the rest of that burst is spliced through a pipe, and never enters this process.

use std::{io, mem, os::fd::AsRawFd, ptr::null_mut};

use bytes::BytesMut;
use nix::errno::Errno;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    task::coop::consume_budget,
};

use super::socket::Socket;
use crate::{gateway::PIPE_BYTES, sandbox::Sandbox};

const BUFFER: usize = 16 << 10;

pub async fn between(mut guest: Socket, mut server: Socket, sandbox: &Sandbox) {
    let preamble = mem::take(&mut guest.unread);
    let ((from_guest, to_guest), (from_server, to_server)) =
        (guest.tcp.split(), server.tcp.split());
    let outcome = tokio::try_join!(
        pump(preamble, from_guest, to_server, sandbox),
        pump(BytesMut::new(), from_server, to_guest, sandbox),
    );
    if outcome.is_err() {
        guest.reset();
        server.reset();
    }
}

/// Fails only if reading does. A peer that accepts no more bytes may still have a reply to read.
async fn pump(
    mut buffer: BytesMut,
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    sandbox: &Sandbox,
) -> io::Result<()> {
    loop {
        if !buffer.is_empty() {
            sandbox.bandwidth.acquire(buffer.len()).await;
            if to.write_all(&buffer).await.is_err() {
                return Ok(());
            }
        }
        if buffer.len() >= BUFFER && !splice_burst(from.as_ref(), to.as_ref(), sandbox).await? {
            return Ok(());
        }
        buffer.clear();
        buffer.reserve(BUFFER);
        if from.read_buf(&mut buffer).await? == 0 {
            _ = to.shutdown().await;
            return Ok(());
        }
    }
}

/// Splices the bytes that `from` has ready. Returns whether `to` accepted them.
async fn splice_burst(from: &TcpStream, to: &TcpStream, sandbox: &Sandbox) -> io::Result<bool> {
    let pipes = &sandbox.gateway.pipes;
    let Some((pipe, _counted)) = pipes.take() else { return Ok(true) };
    loop {
        let mut held = match splice(from, &pipe.input, PIPE_BYTES as usize) {
            // Either may mean only that urgent data is next. A plain read finds out.
            Ok(0) | Err(Errno::EAGAIN) => break,
            result => result?,
        };
        sandbox.bandwidth.acquire(held).await;
        while held > 0 {
            let drain = || Ok(splice(&pipe.output, to, held)?);
            let Ok(moved) = to.async_io(Interest::WRITABLE, drain).await else { return Ok(false) };
            held -= moved;
        }
        consume_budget().await;
    }
    // Only here is the pipe known to be empty. On any other return it is closed.
    pipes.put_back(pipe);
    Ok(true)
}

fn splice(from: &impl AsRawFd, to: &impl AsRawFd, most: usize) -> nix::Result<usize> {
    let (from, to, flags) = (from.as_raw_fd(), to.as_raw_fd(), libc::SPLICE_F_NONBLOCK);
    // SAFETY: Both descriptors are borrowed for the call, and with no offsets it touches no memory.
    let moved = unsafe { libc::splice(from, null_mut(), to, null_mut(), most, flags) };
    Errno::result(moved).map(isize::cast_unsigned)
}
