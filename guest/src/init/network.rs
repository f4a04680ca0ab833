//! Sets up the user's network, and the agent's link in a namespace that the user cannot reach.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use coppice_proto::agent::{CONTROL_LINK, Link, PORT, USER_LINK, VOLUME_PORT};
use futures::TryStreamExt;
use nix::sched::{CloneFlags, setns, unshare};
use rtnetlink::{
    Handle, LinkUnspec, RouteMessageBuilder,
    packet_route::{link::LinkAttribute, neighbour::NeighbourState},
};
use tokio::{net::TcpListener, task::JoinHandle};

use crate::host_files;

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";
const LOOPBACK: u32 = 1;

/// The agent's sockets on the control link.
pub struct Listeners {
    pub calls: TcpListener,
    pub volumes: std::net::TcpListener,
}

/// Brings both links up and returns the agent's listeners, which alone keep the control link's
/// namespace alive. No other task or thread may start meanwhile, as it would start in there.
pub async fn connect() -> Result<Listeners> {
    let user_namespace = File::open(OWN_NAMESPACE).context("cannot open the network namespace")?;
    let user = Netlink::open()?;

    unshare(CloneFlags::CLONE_NEWNET).context("cannot make the agent's network namespace")?;
    let listeners = listen(&user).await.context("cannot set up the control link")?;
    setns(user_namespace, CloneFlags::CLONE_NEWNET).context("cannot leave the agent's network")?;

    route(&user).await.context("cannot set up eth0")?;
    // A full disk must still boot.
    if let Err(error) = write_resolv_conf().context("cannot write /etc/resolv.conf") {
        super::warn(&error);
    }
    Ok(listeners)
}

/// Takes the control link from `user` into the current namespace, and listens on it.
async fn listen(user: &Netlink) -> Result<Listeners> {
    match fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1") {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(error).context("cannot turn IPv6 off");
        }
        _ => {}
    }
    let namespace = File::open(OWN_NAMESPACE)?;
    let moved = LinkUnspec::new_with_index(user.find(&CONTROL_LINK).await?)
        .setns_by_fd(namespace.as_raw_fd());
    user.handle.link().set(moved.build()).execute().await.context("cannot move it")?;

    let agent = Netlink::open()?;
    let index = agent.bring_up(&CONTROL_LINK, "control").await?;
    // With this, the first answer after a restore does not wait for ARP.
    let host = agent.handle.neighbours().add(index, CONTROL_LINK.host_ip.into());
    let host = host.link_layer_address(&CONTROL_LINK.host_mac).state(NeighbourState::Permanent);
    host.replace().execute().await.context("cannot add the host as a neighbour")?;
    let address = CONTROL_LINK.guest_ip;
    Ok(Listeners {
        calls: TcpListener::bind((address, PORT)).await.context("cannot listen")?,
        volumes: std::net::TcpListener::bind((address, VOLUME_PORT)).context("cannot listen")?,
    })
}

async fn route(user: &Netlink) -> Result<()> {
    let index = user.bring_up(&USER_LINK, "eth0").await?;
    let default = RouteMessageBuilder::<std::net::Ipv4Addr>::new()
        .output_interface(index)
        .gateway(USER_LINK.host_ip);
    user.handle.route().add(default.build()).execute().await.context("cannot add the route")
}

/// Prepares name lookups for a build step's command, whatever the steps before it replaced.
pub fn write_resolver_files() -> io::Result<()> {
    write_resolv_conf()?;
    host_files::mount()
}

fn write_resolv_conf() -> io::Result<()> {
    const RESOLVER: &str = "/etc/resolv.conf";
    fs::create_dir_all("/etc")?;
    let resolver = format!("nameserver {}\n", USER_LINK.host_ip);
    if !fs::read_to_string(RESOLVER).is_ok_and(|found| found == resolver) {
        // Images often have a symlink here, to a service that is not running.
        let _ = fs::remove_file(RESOLVER);
        fs::write(RESOLVER, resolver)?;
    }
    Ok(())
}

/// Configures the namespace that it was opened in.
struct Netlink {
    handle: Handle,
    connection: JoinHandle<()>,
}

impl Netlink {
    fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open netlink")?;
        Ok(Self { handle, connection: tokio::spawn(connection) })
    }

    /// Names depend on the order of probing, so a NIC is known by its MAC.
    async fn find(&self, link: &Link) -> Result<u32> {
        let nics: Vec<_> =
            self.handle.link().get().execute().try_collect().await.context("cannot list NICs")?;
        let address = LinkAttribute::Address(link.guest_mac.to_vec());
        let nic = nics.iter().find(|nic| nic.attributes.contains(&address));
        Ok(nic.with_context(|| format!("no NIC has the MAC {:02x?}", link.guest_mac))?.header.index)
    }

    /// Brings up loopback and the link's NIC, whose index it returns.
    async fn bring_up(&self, link: &Link, name: &str) -> Result<u32> {
        let index = self.find(link).await?;
        for change in [
            LinkUnspec::new_with_index(LOOPBACK).up(),
            LinkUnspec::new_with_index(index).name(name).up(),
        ] {
            self.handle.link().set(change.build()).execute().await.context("cannot bring it up")?;
        }
        let address = self.handle.address().add(index, link.guest_ip.into(), link.prefix_len);
        address.execute().await.context("cannot add its address")?;
        Ok(index)
    }
}

impl Drop for Netlink {
    fn drop(&mut self) {
        self.connection.abort();
    }
}
