//! A private network: a bridge in one namespace, with a veth pair to a namespace for each node. It
//! has no route to the host's network.

use std::{
    net::{IpAddr, Ipv4Addr},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::Namespace;

pub struct Switch {
    pub namespace: Namespace,
}

impl Switch {
    /// Where the services that stand beside the bridge listen.
    pub const ADDRESS: Ipv4Addr = Self::address(1);

    pub const fn address(host: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, host)
    }

    pub fn new() -> Result<Self> {
        let namespace = Namespace::new()?;
        // Without a fixed MAC address, a bridge changes its own as ports are added and removed.
        ip(&namespace, "link add switch address 02:00:00:00:00:01 type bridge")?;
        bring_up(&namespace, "switch", Self::ADDRESS.into())?;
        Ok(Self { namespace })
    }

    /// A new namespace with this address, on a veth pair with this name.
    pub fn attach(&self, veth: &str, address: IpAddr) -> Result<Namespace> {
        let host = Namespace::new()?;
        let far_end = format!("peer name eth0 netns {}", host.path());
        ip(&self.namespace, &format!("link add {veth} up master switch type veth {far_end}"))?;
        bring_up(&host, "eth0", address)?;
        Ok(host)
    }

    /// While it is not connected its packets vanish, with no error at either end.
    pub fn connect(&self, veth: &str, connected: bool) -> Result<()> {
        let master = if connected { "master switch" } else { "nomaster" };
        ip(&self.namespace, &format!("link set {veth} {master}"))
    }
}

fn bring_up(namespace: &Namespace, link: &str, address: IpAddr) -> Result<()> {
    ip(namespace, "link set lo up")?;
    ip(namespace, &format!("address add {address}/24 dev {link}"))?;
    ip(namespace, &format!("link set {link} up"))
}

fn ip(namespace: &Namespace, words: &str) -> Result<()> {
    let run = || Command::new("ip").args(words.split(' ')).output().context("running ip");
    let output = namespace.enter(run)?;
    ensure!(output.status.success(), "ip {words}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
