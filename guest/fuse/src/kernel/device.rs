//! One mount's connection to the kernel.

use std::{
    ffi::CString,
    fs::{self, File},
    io::{self, IoSlice, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    },
    path::Path,
};

use bytes::{BufMut, Bytes};
use nix::{
    errno::Errno,
    mount::{MsFlags, mount},
};
use parking_lot::Mutex;
use tokio::io::{Interest, unix::AsyncFd};

use super::{MAX_DATA, NodeId, Reply};
use crate::Result;

/// The kernel's 128 KiB would leave the link idle between a reader's requests.
const READ_AHEAD_KIB: &str = "2048";
const NOTIFY_INVALIDATE_INODE: i32 = 2;

pub struct Device {
    file: AsyncFd<File>,
    buffer: Mutex<Box<[u8]>>,
}

impl Device {
    /// Mounts a filesystem whose requests arrive on the current runtime.
    pub fn mount(path: &Path, read_only: bool) -> io::Result<Self> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/fuse")?;
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            file.as_raw_fd()
        );
        let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
        flags.set(MsFlags::MS_RDONLY, read_only);
        mount(Some("volume"), path, Some("fuse.coppice"), flags, Some(options.as_str()))?;
        // Root can unmount `/sys`, which must cost it only speed.
        _ = raise_read_ahead(path);
        // SAFETY: the file owns its descriptor, and is never replaced.
        let file = unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }?;
        Ok(Self { file, buffer: Mutex::new(vec![0; MAX_DATA as usize + 4096].into()) })
    }

    /// Waits for the next request. It fails once the filesystem is unmounted.
    pub async fn receive(&self) -> io::Result<Bytes> {
        self.file.async_io(Interest::READABLE | Interest::ERROR, |_| self.try_receive()).await
    }

    pub fn try_receive(&self) -> io::Result<Bytes> {
        let mut buffer = self.buffer.lock();
        let len = self.file.get_ref().read(&mut buffer)?;
        Ok(Bytes::copy_from_slice(&buffer[..len]))
    }

    /// Returns false if the request no longer awaits a reply.
    pub fn reply(&self, id: u64, reply: &Result<Reply>) -> bool {
        match reply {
            Ok(reply) => self.send(id, 0, &reply.encode()),
            Err(errno) => self.send(id, -(*errno as i32), &[]),
        }
    }

    /// Makes the kernel ask for a node's attributes at their next use. It touches no page, so it
    /// never waits for a request.
    pub fn invalidate_attributes(&self, node: NodeId) {
        let (no_pages, length) = (u64::MAX, 0);
        let body = [node, no_pages, length].map(u64::to_ne_bytes);
        self.send(0, NOTIFY_INVALIDATE_INODE, body.as_flattened());
    }

    fn send(&self, id: u64, code: i32, body: &[u8]) -> bool {
        let mut header = [0; 16];
        let mut fields = &mut header[..];
        fields.put_u32_ne(u32::try_from(16 + body.len()).expect("a reply is shorter than 4 GiB"));
        fields.put_i32_ne(code);
        fields.put_u64_ne(id);
        self.file.get_ref().write_vectored(&[IoSlice::new(&header), IoSlice::new(body)]).is_ok()
    }
}

/// The reply to `INIT` can only lower the mount's read-ahead, so this raises it first.
fn raise_read_ahead(mount: &Path) -> io::Result<()> {
    let path = CString::new(mount.as_os_str().as_bytes())?;
    // With this flag the kernel does not ask the filesystem, which is not yet served.
    let flags = libc::AT_STATX_DONT_SYNC;
    // SAFETY: the struct holds only integers.
    let mut found: libc::statx = unsafe { std::mem::zeroed() };
    // SAFETY: the path ends in NUL, and the call writes one `statx`.
    Errno::result(unsafe { libc::statx(libc::AT_FDCWD, path.as_ptr(), flags, 0, &raw mut found) })?;
    let (major, minor) = (found.stx_dev_major, found.stx_dev_minor);
    fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), READ_AHEAD_KIB)
}
