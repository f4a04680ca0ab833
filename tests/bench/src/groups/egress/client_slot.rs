//! A real network slot, with a namespace in the place of its VM.

use std::{
    fs::File,
    net::SocketAddr,
    os::fd::AsRawFd,
    process::{self, Command},
};

use anyhow::{Context, Result, ensure};
use coppice_egress::Sockets;
use coppice_proto::agent::{Link, USER_LINK};
use coppice_tests::Namespace;
use coppice_worker::NetworkSlot;
use tokio::net::{TcpSocket, TcpStream};

pub struct ClientSlot {
    guest: Namespace,
    _slot: NetworkSlot,
}

impl ClientSlot {
    /// Also gives the sockets that the slot's firewall redirects to.
    pub async fn new() -> Result<(Self, Sockets)> {
        let Link { tap, host_ip, guest_ip, prefix_len, .. } = USER_LINK;
        let (slot, guest) = (NetworkSlot::make().await?, Namespace::new()?);
        let handle = guest.enter(|| Ok(File::open("/proc/thread-self/ns/net")?))?;
        let far_end = format!("/proc/{}/fd/{}", process::id(), handle.as_raw_fd());
        // A tap needs a VMM to carry its frames. A veth needs nobody, and under the tap's name it
        // meets the same firewall.
        let steps = [
            format!("link delete {tap}"),
            format!("link add {tap} type veth peer name eth0 netns {far_end}"),
            format!("address add {host_ip}/{prefix_len} dev {tap}"),
            format!("link set {tap} up"),
        ];
        slot.enter(move || ip(&steps)).await?;
        guest.enter(|| {
            ip(&[
                format!("address add {guest_ip}/{prefix_len} dev eth0"),
                "link set eth0 up".into(),
                format!("route add default via {host_ip}"),
            ])
        })?;
        let sockets = open_sockets(&slot).await?;
        Ok((Self { guest, _slot: slot }, sockets))
    }

    pub async fn connect(&self, address: SocketAddr) -> Result<TcpStream> {
        let socket = self.guest.enter(|| Ok(TcpSocket::new_v4()?))?;
        socket.set_nodelay(true)?;
        Ok(socket.connect(address).await?)
    }
}

pub async fn open_sockets(slot: &NetworkSlot) -> Result<Sockets> {
    slot.enter(|| Ok(Sockets::open(USER_LINK.host_ip)?)).await
}

fn ip(steps: &[String]) -> Result<()> {
    steps.iter().try_for_each(|step| {
        let status = Command::new("ip").args(step.split(' ')).status();
        ensure!(status.context("running `ip`; install iproute2")?.success(), "`ip {step}` failed");
        Ok(())
    })
}
