//! The network namespace that holds a VM's taps.

use std::{fs::File, panic, process::Command, thread};

use anyhow::{Context, Result, ensure};
use coppice_proto::agent::{CONTROL_LINK, Link, USER_LINK};
use coppice_tests::host::Process;
use nix::sched::{CloneFlags, setns, unshare};

pub struct Namespace(File);

impl Namespace {
    pub fn of(process: Process) -> Result<Self> {
        Ok(Self(File::open(process.path("ns/net")).context("opening a VMM's namespace")?))
    }

    /// A new one, as a guest expects to find it.
    pub fn with_taps() -> Result<Self> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
            // Or the host would keep the guest busy with its solicitations. It may have no IPv6.
            _ = std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            [USER_LINK, CONTROL_LINK].into_iter().try_for_each(add_tap)?;
            Ok(Self(File::open("/proc/thread-self/ns/net")?))
        })
    }

    /// The sockets and processes that `work` makes stay inside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
            work()
        })
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|it| panic::resume_unwind(it))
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
