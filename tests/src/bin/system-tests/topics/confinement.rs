//! A VMM is jailed, and its guest reaches neither the host nor a neighbour.

use std::{fs, os::unix::fs::MetadataExt};

use anyhow::{Context, Result};
use coppice_proto::agent::{CONTROL_LINK, PORT, USER_LINK};
use coppice_tests::host::{self, status_field};

use crate::test_env::{MEMORY_MIB, TestEnv};

cases! {
    each_vmm_has_its_own_user_root_namespaces_and_limits.brief(),
    a_guest_reaches_neither_the_host_nor_a_neighbour,
    a_guest_holds_no_key_and_no_file_of_a_neighbour,
}

/// Above every account of the host.
const FIRST_VM_UID: u32 = 0x7000_0000;

async fn each_vmm_has_its_own_user_root_namespaces_and_limits(t: &TestEnv) -> Result<()> {
    let guests = [t.sandbox().await?, t.sandbox().await?];
    let dev = t.process()?;
    let mut identities = Vec::new();
    for guest in &guests {
        let vm = guest.vm()?;
        let vmm = vm.vmm()?;
        let uid: u32 = status_field(&vmm.path("status"), "Uid")?.parse()?;
        assert!(uid >= FIRST_VM_UID, "the VMM runs as {uid}");
        assert_eq!(status_field(&vmm.path("status"), "CapEff")?, "0000000000000000");
        for task in host::entries(&vmm.path("task")) {
            let name = fs::read_to_string(task.join("comm")).unwrap_or_default();
            // The kernel lists workers of its own among a VMM's threads, and threads come and go.
            if let Ok(mode) = status_field(&task.join("status"), "Seccomp") {
                assert!(mode == "2" || name.starts_with("kvm-"), "{name:?} has no seccomp filter");
            }
        }

        assert_ne!(fs::metadata(vmm.path("root"))?.dev(), fs::metadata("/")?.dev());
        assert!(!vmm.path("root/etc/passwd").exists());
        assert!(!vmm.path("root").join(t.path("env").strip_prefix("/")?).exists());
        let (mounts, network) = (vmm.path("ns/mnt").read_link()?, vmm.path("ns/net").read_link()?);
        assert_ne!(mounts, dev.path("ns/mnt").read_link()?);
        assert_ne!(network, dev.path("ns/net").read_link()?);
        identities.push((uid, mounts, network));

        let memory_mib = vm.limit(&["memory.max", "memory.limit_in_bytes"])?.parse::<u64>()? >> 20;
        assert!((u64::from(MEMORY_MIB)..4096).contains(&memory_mib), "{memory_mib} MiB");
        assert_ne!(vm.limit(&["pids.max"])?, "max");
    }
    let (a, b) = (&identities[0], &identities[1]);
    assert!(a.0 != b.0 && a.1 != b.1 && a.2 != b.2, "{identities:?}");
    Ok(())
}

async fn a_guest_reaches_neither_the_host_nor_a_neighbour(t: &TestEnv) -> Result<()> {
    let (guest, neighbour) = (t.sandbox().await?, t.sandbox().await?);
    // Checked first, so that what the guest sends below has no way out of its namespace.
    let routes = fs::read_to_string(guest.vm()?.vmm()?.path("net/route"))?;
    let links: Vec<_> = routes.lines().skip(1).flat_map(|it| it.split('\t').next()).collect();
    assert_eq!(links, [USER_LINK.tap, CONTROL_LINK.tap]);

    let serve = "import socket; s = socket.socket(); s.bind(('', 8080)); s.listen(); input()";
    neighbour.start(&format!("python3 -Sc \"{serve}\"")).await?;
    neighbour.until(&format!("echo > /dev/tcp/{}/8080", USER_LINK.guest_ip)).await?;
    let api_port = t.api().url().port().context("the API has no port")?;
    let targets = [
        (USER_LINK.host_ip, api_port),
        (CONTROL_LINK.host_ip, api_port),
        (USER_LINK.guest_ip, 8080),
        (USER_LINK.host_ip, 8080),
        (CONTROL_LINK.guest_ip, PORT),
    ];
    for (address, port) in targets {
        // The gateway takes every connection that leaves the guest, and says why it goes no further.
        let attempt = guest.run(&format!("curl -sm 30 http://{address}:{port}/healthz")).await?;
        if address == USER_LINK.guest_ip {
            assert_eq!(attempt.exit_code, Some(7), "{attempt:?}");
        } else {
            assert!(attempt.stdout.contains("no rule in `allow`"), "{address}:{port}: {attempt:?}");
        }
    }
    Ok(())
}

async fn a_guest_holds_no_key_and_no_file_of_a_neighbour(t: &TestEnv) -> Result<()> {
    let (guest, neighbour) = (t.sandbox().await?, t.sandbox().await?);
    neighbour.sh("touch /root/secret /dev/shm/secret; sync").await?;
    guest.sh("[ ! -e /root/secret -a ! -e /dev/shm/secret ]").await?;
    let told = guest.sh("env; cat /proc/cmdline /proc/1/environ /proc/1/cmdline").await?;
    assert!(!told.contains(&t.key()) && !told.contains("AWS_"));
    assert_eq!(fs::metadata(t.path("env"))?.mode() & 0o777, 0o600);
    Ok(())
}
