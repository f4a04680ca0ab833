//! The network namespace that holds a VM's taps.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use coppice_proto::agent::{CONTROL_LINK, Link, USER_LINK};
pub use coppice_tests::Namespace;

/// A new one, as a guest expects to find it.
pub fn with_taps() -> Result<Namespace> {
    let namespace = Namespace::new()?;
    namespace.enter(|| {
        // Or the host would keep the guest busy with its solicitations. It may have no IPv6.
        _ = std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        [USER_LINK, CONTROL_LINK].into_iter().try_for_each(add_tap)
    })?;
    Ok(namespace)
}

fn add_tap(link: Link) -> Result<()> {
    let Link { tap, host_ip, guest_ip, prefix_len, .. } = link;
    let text = |mac: [u8; 6]| mac.map(|byte| format!("{byte:02x}")).join(":");
    for step in [
        format!("tuntap add {tap} mode tap vnet_hdr"),
        format!("link set {tap} address {} up", text(link.host_mac)),
        format!("address add {host_ip}/{prefix_len} dev {tap}"),
        format!("neighbour add {guest_ip} lladdr {} dev {tap} nud permanent", text(link.guest_mac)),
    ] {
        let status = Command::new("ip").args(step.split(' ')).status();
        ensure!(status.context("running `ip`; install iproute2")?.success(), "`ip {step}` failed");
    }
    Ok(())
}
