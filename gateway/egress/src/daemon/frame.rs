//! A frame is a length in four bytes, then a message. Descriptors travel with its first byte.

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
};

const MAX_FRAME: u32 = 8 << 20;
/// The most that the kernel passes at once. With room for all, none is received and then lost.
const MAX_DESCRIPTORS: usize = 253;

pub async fn send(
    stream: &mut UnixStream,
    message: &impl Message,
    descriptors: &[RawFd],
) -> io::Result<()> {
    let length = u32::try_from(message.encoded_len()).map_err(io::Error::other)?;
    let mut frame = length.to_be_bytes().to_vec();
    message.encode(&mut frame)?;
    let send_start = || {
        let (data, rights) = ([IoSlice::new(&frame)], [ControlMessage::ScmRights(descriptors)]);
        Ok(sendmsg::<()>(stream.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None)?)
    };
    let sent = stream.async_io(Interest::WRITABLE, send_start).await?;
    stream.write_all(&frame[sent..]).await
}

pub async fn receive<M: Message + Default>(
    stream: &mut UnixStream,
) -> io::Result<(M, Vec<OwnedFd>)> {
    let mut length = [0; 4];
    let start = stream.async_io(Interest::READABLE, || receive_start(stream, &mut length));
    let (received, descriptors) = start.await?;
    stream.read_exact(&mut length[received..]).await?;
    let length = u32::from_be_bytes(length);
    if length > MAX_FRAME {
        return Err(io::Error::other(format!("a frame of {length} bytes is over the limit")));
    }
    let mut body = vec![0; length as usize];
    stream.read_exact(&mut body).await?;
    Ok((M::decode(&body[..])?, descriptors))
}

fn receive_start(stream: &UnixStream, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let (mut data, mut space) =
        ([IoSliceMut::new(buffer)], nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]));
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut data, Some(&mut space), flags)?;
    let mut descriptors = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(rights) = control {
            // SAFETY: The kernel has just made these descriptors, and nothing else knows of them.
            descriptors.extend(rights.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((message.bytes, descriptors))
}
