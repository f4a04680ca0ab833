//! Ends the connections that a restored guest had to the outside. Their other ends are gone, and a
//! program that only reads from one would never find out.

use std::{
    collections::HashSet,
    fs::{self, DirEntry},
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    path::{Path, PathBuf},
};

use coppice_proto::agent::USER_LINK;

/// The kernel can reset sockets by itself only with modules, and loading them would slow a restore.
/// So each socket's descriptor is duplicated from a process that holds it.
pub fn reset_connections() {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let lines = tables.iter().flatten().flat_map(|table| table.lines());
    let mut to_reset: HashSet<_> = lines.filter_map(outbound_socket).collect();
    if to_reset.is_empty() {
        return;
    }
    for (pid, process) in numbered(Path::new("/proc")) {
        for (fd, link) in numbered(&process.path().join("fd")) {
            if fs::read_link(link.path()).is_ok_and(|target| to_reset.remove(&target)) {
                // It may have been closed meanwhile.
                _ = duplicate_fd(pid, fd).map(disconnect);
            }
        }
    }
}

/// How `/proc` names the socket on this line of a table, if it leads out through `eth0`.
fn outbound_socket(line: &str) -> Option<PathBuf> {
    // This also matches the end of the IPv4-mapped address of an IPv6 socket.
    let own = format!("{:08X}:", u32::from_ne_bytes(USER_LINK.guest_ip.octets()));
    let fields: Vec<_> = line.split_whitespace().collect();
    let (local, remote, inode) = (fields.get(1)?, fields.get(2)?, fields.get(9)?);
    let outside = local.contains(&own) && !remote.contains(&own) && !remote.ends_with(":0000");
    (outside && *inode != "0").then(|| format!("socket:[{inode}]").into())
}

fn numbered(dir: &Path) -> impl Iterator<Item = (i32, DirEntry)> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry)))
}

fn duplicate_fd(pid: i32, fd: RawFd) -> Option<OwnedFd> {
    let own = |result: libc::c_long| {
        let fd = RawFd::try_from(result).ok().filter(|fd| *fd >= 0)?;
        // SAFETY: both calls below return a new descriptor, which nothing else owns.
        Some(unsafe { OwnedFd::from_raw_fd(fd) })
    };
    // SAFETY: the call takes only integers.
    let process = own(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: so does this one.
    own(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0) })
}

/// Connecting to no address resets a connection, and wakes whoever waits on it with an error.
fn disconnect(socket: OwnedFd) {
    const LENGTH: libc::socklen_t = 16;
    // A family of zero is `AF_UNSPEC`.
    let unspecified = libc::sockaddr { sa_family: 0, sa_data: [0; 14] };
    // SAFETY: the descriptor is open, and the address is as long as it is said to be.
    unsafe { libc::connect(socket.as_raw_fd(), &raw const unspecified, LENGTH) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_connections_through_eth0_count_as_outbound() {
        let socket = |local: &str, remote: &str| {
            outbound_socket(&format!(" 0: {local} {remote} 01 0:0 00:0 0 0 0 77 1"))
        };
        let outside = Some(PathBuf::from("socket:[77]"));
        assert_eq!(socket("0228FEA9:9C40", "010012C6:01BB"), outside);
        let mapped = |end| format!("0000000000000000FFFF0000{end}");
        assert_eq!(socket(&mapped("0228FEA9:9C40"), &mapped("010012C6:01BB")), outside);
        assert_eq!(socket("0100007F:9C40", "0100007F:1F90"), None);
        assert_eq!(socket("0228FEA9:9C40", "0228FEA9:1F90"), None);
        assert_eq!(socket("0228FEA9:1F90", "00000000:0000"), None);
    }
}
