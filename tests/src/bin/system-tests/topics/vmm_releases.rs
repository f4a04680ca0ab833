//! What differs between releases of Firecracker, and the check that proves one on a host.

use std::{
    env, fs,
    net::UdpSocket,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Code,
    api::{BranchSandbox, CreateSandbox},
};
use coppice_proto::agent::USER_LINK;
use coppice_tests::{Dev, DevOptions, Guest, HostResources, Namespace, Settings, host::Process};
use nix::sys::signal::Signal;
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use crate::{
    fixtures::{Adder, assert_mentions, assert_refused, assert_same, random_bytes, read_until},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_kept_release_restores_and_branches_what_it_saved.firecracker_only().alone().full(),
    packets_that_arrive_between_two_snapshots_are_in_the_second.firecracker_only().full(),
    a_booted_guest_keeps_its_packets_too.firecracker_only().full(),
    a_check_passes_beside_a_running_worker_and_leaves_nothing.alone().full(),
    a_check_that_fails_or_is_interrupted_says_so_and_leaves_nothing.full(),
}

/// Only one release is at hand, so the newer is one that can say what it is, and start no VM.
const NEWER: &str = r#"#!/bin/sh
if [ "$1" = --version ]; then echo Firecracker v1.99.0; else echo v99.0.0; fi
"#;

async fn a_kept_release_restores_and_branches_what_it_saved(_: &TestEnv) -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    let real = env::split_paths(&path).find(|dir| dir.join("firecracker").exists());
    let (real, dir) = (real.context("Firecracker is not on the PATH")?, tempfile::tempdir()?);
    let [newer, current, older] = ["newer", "current", "older"].map(|name| dir.path().join(name));
    fs::create_dir(&newer)?;
    for program in ["firecracker", "jailer"].map(|name| newer.join(name)) {
        fs::write(&program, NEWER)?;
        fs::set_permissions(program, fs::Permissions::from_mode(0o755))?;
    }
    let install = |releases: [_; 2]| {
        [&current, &older].into_iter().zip(releases).try_for_each(|(link, release)| {
            _ = fs::remove_file(link);
            symlink(release, link)
        })
    };

    install([&real, &real])?;
    let dirs = format!("{},{}", current.display(), older.display());
    let dev = Dev::start(DevOptions::default().seeded().flag("--vmm-dirs", dirs)).await?;
    let guest = dev.create(&CreateSandbox::default().memory_mib(MEMORY_MIB)).await?;
    let adder = Adder::start(&guest, 1).await?;

    dev.kill().await?;
    install([&newer, &newer])?;
    dev.ensure_running().await?;
    assert_refused(
        dev.api().branch(&guest, &BranchSandbox::default()).await,
        Code::NoCompatibleWorker,
    );

    dev.kill().await?;
    install([&newer, &real])?;
    dev.ensure_running().await?;
    let copy = dev.guest(&dev.api().branch(&guest, &BranchSandbox::default()).await?.items[0].id);
    copy.suspend().await?;
    copy.resume().await?;
    assert_eq!(adder.total(&copy).await?, 1);
    let mut classes = dev.api().classes().await?;
    // The seed directory brings one of QEMU's.
    classes.retain(|class| class.vmm == "firecracker");
    let is_served =
        matches!(&classes[..], [it] if !it.format.starts_with("99.") && it.workers == ["dev"]);
    assert!(is_served, "{classes:?}");
    dev.close().await
}

const PACKET_BYTES: usize = 1400;

/// Leaves what comes to port 7000 unread until its input ends. Port 7001 gets the last packet of
/// each batch, and what comes to port 7002 is never read.
const RECEIVER: &str = r#"exec python3 -uc '
import socket, sys
data, last, ignored = sockets = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(3)]
for port, it in enumerate(sockets, 7000):
    it.bind(("", port))
print("listening")
for batch in range(2):
    last.recv(1)
    print("arrived")
sys.stdin.read()
with open("/dev/shm/received", "wb") as file:
    try:
        while True:
            file.write(data.recv(2000, socket.MSG_DONTWAIT))
    except BlockingIOError:
        pass
'"#;

async fn packets_that_arrive_between_two_snapshots_are_in_the_second(t: &TestEnv) -> Result<()> {
    check_unread_packets(t, &t.sandbox().await?).await
}

/// A booted guest's memory is anonymous, and so is found in another way than a restored one's.
async fn a_booted_guest_keeps_its_packets_too(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.suspend().await?;
    guest.resume_disk_only().await?;
    check_unread_packets(t, &guest).await
}

/// Only the VMM writes an unread packet's page, so KVM's log of the guest's writes lacks it.
async fn check_unread_packets(t: &TestEnv, guest: &Guest) -> Result<()> {
    let receiver = guest.start(RECEIVER).await?;
    let mut output = t.api().events(guest, &receiver).await?;
    read_until(&mut output, "listening").await?;
    let slot = Namespace::of(guest.vm()?.vmm()?)?;
    let socket = slot.enter(|| Ok(UdpSocket::bind((USER_LINK.host_ip, 0))?))?;
    let mut deliver = async |port: u16, bytes: &[u8]| {
        for packet in bytes.chunks(PACKET_BYTES) {
            socket.send_to(packet, (USER_LINK.guest_ip, port))?;
        }
        socket.send_to(b".", (USER_LINK.guest_ip, 7001))?;
        read_until(&mut output, "arrived").await
    };

    // KVM logs the first read of a page as a write, which would hide the fault. So the guest first
    // goes round its ring of 256 buffers, and fills it with pages that it has used.
    deliver(7002, &random_bytes(600 * PACKET_BYTES)).await?;
    guest.snapshot().await?;
    let sent = random_bytes(24 * PACKET_BYTES);
    deliver(7000, &sent).await?;

    let snapshot = guest.snapshot().await?;
    let copy = t.restore(&snapshot).await?;
    for (what, guest) in [("what the original read", guest), ("what the copy read", &copy)] {
        t.api().close_stdin(guest, &receiver).await?;
        guest.finish(&receiver).await?;
        assert_same(what, &guest.read("/dev/shm/received").await?, &sent);
    }
    Ok(())
}

/// `coppice check`, with the file of a worker whose fleet and bucket do not exist.
fn check_command(config_dir: &Path, data_dir: &Path) -> Result<Command> {
    let (config, vmm) = (config_dir.join("worker.toml"), &Settings::get().vmm);
    let fleet = "name = 'w'\nschedulers = ['127.0.0.1:1']\nstore = 'file:///nonexistent'";
    let host = format!("vmm = '{vmm}'\ndata_dir = '{}'\nlabels.zone = 'a'", data_dir.display());
    fs::write(&config, format!("{fleet}\n{host}\n"))?;
    let mut command = Command::from(coppice_tests::coppice());
    command.arg("check").arg("--config").arg(config).kill_on_drop(true);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}

/// Waits until a check has a sandbox, and notes all that it has on the host then.
async fn first_sandbox(check: &mut Child, folder: &Path) -> Result<HostResources> {
    let (stderr, mut said) = (check.stderr.as_mut().context("it is not piped")?, Vec::new());
    while !String::from_utf8_lossy(&said).contains("writing") {
        let is_open = stderr.read_buf(&mut said).await? > 0;
        ensure!(is_open, "the check ended early: {}", String::from_utf8_lossy(&said));
    }
    let resources = HostResources::new(folder.join("dev/worker"));
    resources.record_seen();
    ensure!(!resources.vms().is_empty(), "the check has no VM");
    Ok(resources)
}

async fn a_check_passes_beside_a_running_worker_and_leaves_nothing(t: &TestEnv) -> Result<()> {
    let (guest, config_dir) = (t.sandbox().await?, tempfile::tempdir()?);
    let adder = Adder::start(&guest, 1).await?;
    let mut check = check_command(config_dir.path(), &t.path(""))?.spawn()?;
    let resources = first_sandbox(&mut check, &t.path("coppice-check")).await?;

    let done = check.wait_with_output().await?;
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    assert_mentions(&String::from_utf8(done.stdout)?, &format!("ok: {}", Settings::get().vmm));
    assert!(!t.path("coppice-check").exists());
    assert_eq!(adder.total(&guest).await?, 1);
    resources.check_for_leaks().await
}

async fn a_check_that_fails_or_is_interrupted_says_so_and_leaves_nothing(
    _: &TestEnv,
) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (command, folder) =
        (|| check_command(dir.path(), dir.path()), dir.path().join("coppice-check"));

    let failed = command()?.arg("--vmm-dirs").arg(dir.path().join("absent")).output().await?;
    assert_eq!(failed.status.code(), Some(1));
    assert_mentions(&String::from_utf8(failed.stderr)?, "there is no /");
    assert!(!folder.exists());

    let mut check = command()?.spawn()?;
    let resources = first_sandbox(&mut check, &folder).await?;
    check.id().and_then(Process::find).context("the check has ended")?.signal(Signal::SIGINT);
    let interrupted = check.wait_with_output().await?;
    assert_eq!(interrupted.status.code(), Some(1));
    assert_mentions(&String::from_utf8(interrupted.stderr)?, "it was interrupted");
    assert!(!folder.exists());
    resources.check_for_leaks().await
}
