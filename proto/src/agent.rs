//! The agent's services, and what worker and agent assume about the machine between them.
//! Snapshots hold all of it, so none of it can change.

use std::net::Ipv4Addr;

pub use crate::generated::agent::v1::*;

/// The value of [`StatusReply::protocol`] in this build's agent. The oldest that was released, and
/// so can be in a snapshot, is 2.
pub const PROTOCOL: u32 = 3;

/// The agent's TCP port on [`CONTROL_LINK`].
pub const PORT: u16 = 1024;
/// The port on that link to which the host opens a connection for each mounted volume.
pub const VOLUME_PORT: u16 = 1025;

/// The id of a template's start command.
pub const START_COMMAND: &str = "start";

/// The deepest that a folder is listed.
pub const LIST_DEPTH: u32 = 32;

/// The most extents in [`FreeBlocks`].
pub const MAX_FREE_EXTENTS: usize = 1 << 16;

/// The largest [`RunRequest::note`].
pub const NOTE_BYTES: usize = 8 << 10;

/// The largest `Listing` or `Changes`. Decoded, a hostile one takes a hundred times its size.
pub const DESCRIPTION_BYTES: usize = 256 << 10;

/// A file in the initrd that names the modules to load, by path, one a line and in order.
pub const MODULE_LIST: &str = "/modules/load";

/// A directory in the initrd that stays in the guest's memory, for the agent's own files.
pub const INITRD_RUNTIME_DIR: &str = "/runtime";
/// The directory in there with the modules that load on demand, laid out as `/lib/modules` is.
pub const ON_DEMAND_MODULES: &str = "modules";

/// Where a guest keeps the egress root. `update-ca-certificates` reads that folder.
pub const EGRESS_ROOT_FILE: &str = "/usr/local/share/ca-certificates/coppice-egress.crt";
/// Every authority that a guest trusts, that one included.
pub const TRUST_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// A point-to-point link between a guest's NIC and a tap. Each sandbox has a network namespace to
/// itself, so all use the same addresses.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub tap: &'static str,
    pub host_mac: [u8; 6],
    pub host_ip: Ipv4Addr,
    pub guest_mac: [u8; 6],
    pub guest_ip: Ipv4Addr,
    pub prefix_len: u8,
}

/// The guest's `eth0`, with its default route and its resolver at the host's end.
pub const USER_LINK: Link = Link {
    tap: "tap0",
    host_mac: [0x06, 0xc0, 0, 0, 0, 1],
    host_ip: Ipv4Addr::new(169, 254, 40, 1),
    guest_mac: [0x06, 0xc0, 0, 0, 0, 2],
    guest_ip: Ipv4Addr::new(169, 254, 40, 2),
    prefix_len: 30,
};

/// The agent's link, which init moves out of the user's reach.
pub const CONTROL_LINK: Link = Link {
    tap: "tap1",
    host_mac: [0x06, 0xc0, 0, 0, 1, 1],
    host_ip: Ipv4Addr::new(169, 254, 41, 1),
    guest_mac: [0x06, 0xc0, 0, 0, 1, 2],
    guest_ip: Ipv4Addr::new(169, 254, 41, 2),
    prefix_len: 30,
};

/// Where a disk that is being built keeps its cache mounts. No step sees it, since procfs covers it.
pub const MOUNT_DIR: &str = "/proc/.coppice-mounts";
/// Where the files of a step's mounts are uploaded. It is removed after the step.
pub const MOUNT_UPLOAD_DIR: &str = "/proc/.coppice-mounts/uploads";
