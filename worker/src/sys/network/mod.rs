//! A network slot: a namespace that holds one VM's two taps and no other link.
//!
//! The namespace has no name and no mount. A descriptor and the VMM inside keep it alive, so it
//! cannot outlast them, whatever crashes.

mod firewall;
mod spares;

use std::{
    ffi::c_char,
    fs::{self, File},
    io,
    net::Ipv4Addr,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use coppice_egress::{SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LEN};
use coppice_proto::agent::{CONTROL_LINK, Link, USER_LINK};
use nix::{
    net::if_::if_nametoindex,
    sched::{CloneFlags, setns, unshare},
};
use rtnetlink::{
    LinkUnspec, RouteMessageBuilder,
    packet_route::route::{RouteScope, RouteType},
};
use tokio::{net::TcpSocket, runtime::Handle, sync::oneshot};

pub use self::spares::SlotPool;

/// This is above the ranges that accounts and container managers use.
const FIRST_UID: u32 = 0x7000_0000;

#[derive(Clone, Debug)]
pub struct NetworkSlot {
    namespace: Arc<File>,
    uid: u32,
}

impl NetworkSlot {
    pub async fn make() -> Result<Self> {
        let (slot, netlink, taps) = on_own_thread(|| -> Result<_> {
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
            let slot = Self::open("/proc/thread-self/ns/net")?;
            // This fails harmlessly on a kernel without IPv6.
            _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            // Without this, a client that tries QUIC many times a second is not always refused.
            _ = fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0");
            let tap = |link: Link| make_tap(link.tap, slot.uid).map(|index| (link, index));
            let taps = [tap(USER_LINK)?, tap(CONTROL_LINK)?];
            let (connection, netlink, _) = rtnetlink::new_connection()?;
            tokio::spawn(connection);
            Ok((slot, netlink, taps))
        })
        .await?;

        for (link, index) in taps {
            let up = LinkUnspec::new_with_index(index).address(link.host_mac.to_vec()).up();
            netlink.link().set(up.build()).execute().await?;
            netlink.address().add(index, link.host_ip.into(), link.prefix_len).execute().await?;
            // A static neighbour entry saves an ARP exchange at every restore.
            let neighbour = netlink.neighbours().add(index, link.guest_ip.into());
            neighbour.link_layer_address(&link.guest_mac).execute().await?;
        }
        // With this route, the gateway's UDP sockets receive at any synthetic address, and can
        // reply from it.
        let [(_, user_tap), _] = taps;
        let synthetic = RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LEN)
            .output_interface(user_tap)
            .table_id(libc::RT_TABLE_LOCAL.into())
            .kind(RouteType::Local)
            .scope(RouteScope::Host);
        netlink.route().add(synthetic.build()).execute().await?;
        slot.apply_firewall().await?;
        Ok(slot)
    }

    async fn apply_firewall(&self) -> Result<()> {
        // The `nft` program starts in the namespace of the thread that starts it.
        self.enter(|| Handle::current().block_on(firewall::apply())).await
    }

    /// The slot that a VMM is running in.
    pub fn of_process(pid: i32) -> Result<Self> {
        Self::open(&format!("/proc/{pid}/ns/net"))
    }

    fn open(path: &str) -> Result<Self> {
        let namespace = File::open(path).with_context(|| format!("opening {path}"))?;
        // No two live namespaces share an inode number, which the kernel counts up from
        // 0xF000_0000. So no two VMs on the host share a uid, even under different workers.
        let uid = FIRST_UID + u32::try_from(namespace.metadata()?.ino() & 0x0FFF_FFFF)?;
        Ok(Self { namespace: Arc::new(namespace), uid })
    }

    /// The user and group that the slot's VMM runs as, and that own its taps.
    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// Runs `work` on a thread that is inside the namespace, and ends with it.
    pub async fn enter<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let namespace = self.namespace.clone();
        on_own_thread(move || {
            setns(&*namespace, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
            work()
        })
        .await
    }

    /// A socket that can reach this guest, and nothing else.
    pub async fn socket(&self) -> Result<TcpSocket> {
        self.enter(|| Ok(TcpSocket::new_v4()?)).await
    }
}

/// Runs `work` on a new thread. Namespaces belong to a thread, so one from a pool must never change
/// them.
async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, result) = oneshot::channel();
    let runtime = Handle::current();
    thread::Builder::new().name("namespace".into()).spawn(move || {
        let _runtime = runtime.enter();
        _ = done.send(work());
    })?;
    result.await?
}

/// Makes a tap that lasts as long as the current namespace, and returns its index.
fn make_tap(name: &str, owner: u32) -> Result<u32> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    let tun = tun.context("opening /dev/net/tun")?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_flags: (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR).try_into()?,
        },
    };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = c_char::try_from(byte)?;
    }
    let fd = tun.as_raw_fd();
    // SAFETY: `fd` is an open tun device. The first call takes a pointer to an `ifreq`, which
    // outlives it, and the others take plain integers.
    let made = unsafe {
        libc::ioctl(fd, libc::TUNSETIFF, &raw mut request) == 0
            && libc::ioctl(fd, libc::TUNSETOWNER, libc::c_ulong::from(owner)) == 0
            && libc::ioctl(fd, libc::TUNSETPERSIST, 1 as libc::c_ulong) == 0
    };
    if !made {
        return Err(io::Error::last_os_error()).with_context(|| format!("making the tap {name}"));
    }
    Ok(if_nametoindex(name)?)
}
