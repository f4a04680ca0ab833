//! Opens a TCP connection, and limits and measures the kernel's buffers for it.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsRawFd, RawFd},
    time::Duration,
};

use libc::{c_int, socklen_t};
use nix::{
    errno::Errno,
    sys::socket::{setsockopt, sockopt},
};
use tokio::{net::TcpStream, time::timeout};

/// The timeout applies to each of a name's addresses.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// TCP keepalive finds dead peers, and keeps a NAT from forgetting a quiet connection.
const KEEPALIVE_S: u32 = 60;
/// This is enough to keep a link busy until the gateway next writes. Without a limit, the kernel
/// buffers megabytes for a peer that has stopped reading.
const MAX_UNSENT: c_int = 256 << 10;

pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    tcp.set_nodelay(true)?;
    limit_unsent(&tcp)?;
    setsockopt(&tcp, sockopt::KeepAlive, &true)?;
    setsockopt(&tcp, sockopt::TcpKeepIdle, &KEEPALIVE_S)?;
    Ok(tcp)
}

/// Limits the unsent bytes only. Bytes in flight are not limited, so a distant peer is not slowed.
pub fn limit_unsent(socket: &impl AsRawFd) -> io::Result<()> {
    const LENGTH: socklen_t = c_int::BITS / 8;
    let (socket, value) = (socket.as_raw_fd(), std::ptr::from_ref(&MAX_UNSENT).cast());
    // SAFETY: The value is an integer, of the length given.
    let result =
        unsafe { libc::setsockopt(socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, value, LENGTH) };
    Ok(Errno::result(result).map(drop)?)
}

/// The memory of a socket's send and receive queues.
pub fn socket_memory(socket: RawFd) -> usize {
    let (mut meminfo, mut length) = ([0_u32; 8], 8 * u32::BITS / 8);
    let into = meminfo.as_mut_ptr().cast();
    // SAFETY: The kernel writes at most `length` bytes, which is the size of `figures`.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, into, &raw mut length) };
    let field = |index: c_int| meminfo[index.cast_unsigned() as usize] as usize;
    field(libc::SK_MEMINFO_RMEM_ALLOC) + field(libc::SK_MEMINFO_WMEM_QUEUED)
}
