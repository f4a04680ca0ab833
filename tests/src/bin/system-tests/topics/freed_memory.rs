//! Memory that a guest frees leaves the host and its snapshots, and is whole when it is used again.

use anyhow::{Context, Result};
use coppice_client::{
    Code,
    api::{BranchSandbox, CreateSnapshot},
};
use coppice_tests::{Guest, ProxyMode, host, until};

use crate::{fixtures::assert_refused, test_env::TestEnv};

cases! {
    freed_memory_leaves_the_host_and_is_whole_when_used_again,
    memory_freed_just_before_a_snapshot_is_not_uploaded,
    memory_freed_after_a_snapshot_leaves_the_store.alone().full(),
    reused_pages_outlast_failed_snapshots_restarts_suspends_and_branches.breakable().full(),
    a_booted_guest_reuses_freed_pages_too.full(),
    a_guest_over_3_gib_reuses_freed_pages_too.alone().full(),
    an_idle_guest_returns_the_cache_that_it_gained_and_keeps_its_templates.full(),
}

const BUFFER_MIB: u64 = 32;
const BUFFER_BYTES: u64 = BUFFER_MIB << 20;

/// Starts the program that holds the buffers. It runs on in every copy of the guest.
async fn start_buffers(guest: &Guest) -> Result<()> {
    guest.write("/dev/shm/buffers.py", include_bytes!("freed_memory.py")).await?;
    guest.start("exec python3 /dev/shm/buffers.py").await?;
    guest.until("[ -p /dev/shm/request ]").await
}

async fn ask(guest: &Guest, request: &str) -> Result<String> {
    guest.sh(&format!("echo {request} >/dev/shm/request; cat /dev/shm/answer")).await
}

async fn fill(guest: &Guest, name: &str) -> Result<()> {
    ask(guest, &format!("fill {name} {BUFFER_MIB}")).await.map(drop)
}

/// Whether the guest reports free pages, as it must on any VMM but Firecracker 1.12 and 1.13.
async fn has_balloon(guest: &Guest) -> Result<bool> {
    let found = guest.sh("ls /sys/bus/virtio/drivers/virtio_balloon").await?.contains("virtio");
    let classes = guest.api().classes().await?;
    let is_too_old = |format: &str| format.ends_with("+1.12") || format.ends_with("+1.13");
    assert_eq!(found, !classes.iter().any(|class| is_too_old(&class.format)), "{classes:?}");
    Ok(found)
}

/// Frees a buffer, and waits for the host to get most of it back if the VMM allows that.
async fn free_to_host(guest: &Guest, name: &str) -> Result<()> {
    let (vmm, is_reported) = (guest.vm()?.vmm()?, has_balloon(guest).await?);
    let held = vmm.private_bytes()?;
    ask(guest, &format!("free {name}")).await?;
    until("the host to get the memory back", async || {
        Ok(!is_reported || vmm.private_bytes()? < held - BUFFER_BYTES / 2)
    })
    .await
}

/// The kernel hands out reported pages last. So this first writes to much of a small guest's free
/// memory, and then keeps a buffer among those pages.
async fn reuse(guest: &Guest, name: &str) -> Result<()> {
    ask(guest, "fill filler 96").await?;
    ask(guest, "free filler").await?;
    fill(guest, name).await
}

/// Frees a buffer that a snapshot holds, and then fills it again with the same content.
async fn check_reuse(t: &TestEnv, guest: &Guest) -> Result<()> {
    start_buffers(guest).await?;
    fill(guest, "kept").await?;
    fill(guest, "reused").await?;
    guest.snapshot().await?;
    free_to_host(guest, "reused").await?;
    guest.snapshot().await?;
    fill(guest, "reused").await?;
    let copy = t.restore(&guest.snapshot().await?).await?;
    for guest in [guest, &copy] {
        assert_eq!(ask(guest, "check").await?, "kept reused");
    }
    Ok(())
}

async fn freed_memory_leaves_the_host_and_is_whole_when_used_again(t: &TestEnv) -> Result<()> {
    check_reuse(t, &t.sandbox().await?).await
}

async fn a_booted_guest_reuses_freed_pages_too(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.suspend().await?;
    guest.resume_disk_only().await?;
    check_reuse(t, &guest).await
}

/// Firecracker maps such a guest in two parts.
async fn a_guest_over_3_gib_reuses_freed_pages_too(t: &TestEnv) -> Result<()> {
    check_reuse(t, &t.create(&t.small().memory_mib(3584)).await?).await
}

async fn memory_freed_just_before_a_snapshot_is_not_uploaded(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    // The second round meets the free blocks that the first has left.
    for _ in 0..2 {
        guest.sh(&format!("head -c {BUFFER_BYTES} /dev/urandom >/dev/shm/data")).await?;
        guest.sh("rm /dev/shm/data").await?;
        let snapshot = guest.snapshot().await?;
        assert!(snapshot.uploaded_bytes < BUFFER_BYTES / 4, "{snapshot:?}");
    }
    Ok(())
}

async fn memory_freed_after_a_snapshot_leaves_the_store(t: &TestEnv) -> Result<()> {
    let stored = || host::bytes_under(&t.path("store/chunks"));
    t.delete_snapshots().await?;
    until("the store to hold only live chunks", async || {
        let live = t.api().collect().await?.live_objects;
        Ok(host::files_under(&t.path("store/chunks")).len() as u64 == live)
    })
    .await?;
    let (guest, before) = (t.sandbox().await?, stored());
    guest.sh(&format!("head -c {} /dev/urandom >/dev/shm/data", 2 * BUFFER_BYTES)).await?;
    let full = guest.snapshot().await?;
    assert!(stored() > before + 2 * BUFFER_BYTES);

    let (vmm, is_reported) = (guest.vm()?.vmm()?, has_balloon(&guest).await?);
    let held = vmm.private_bytes()?;
    guest.sh("rm /dev/shm/data").await?;
    until("the host to get the memory back", async || {
        Ok(!is_reported || vmm.private_bytes()? < held - 3 * BUFFER_BYTES / 2)
    })
    .await?;
    guest.snapshot().await?;
    guest.suspend().await?;
    t.api().delete_snapshot(&full.id).await?;
    until("the store to shrink", async || {
        t.api().collect().await?;
        Ok(stored() < before + BUFFER_BYTES)
    })
    .await
}

async fn reused_pages_outlast_failed_snapshots_restarts_suspends_and_branches(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    let fail_a_snapshot = async || {
        t.proxy().set(ProxyMode::Refuse);
        let refused = t.api().create_snapshot(&guest, &CreateSnapshot::default()).await;
        t.proxy().set(ProxyMode::Forward);
        assert_refused(refused, Code::StoreUnavailable);
    };
    let check_a_copy = async |names: &str| {
        let copy = t.restore(&guest.snapshot().await?).await?;
        assert_eq!(ask(&copy, "check").await?, names);
        t.api().delete_sandbox(&copy).await.context("deleting a copy")
    };
    start_buffers(&guest).await?;
    fill(&guest, "a").await?;
    guest.snapshot().await?;

    // The failed snapshot names pages as freed that the next must hold.
    free_to_host(&guest, "a").await?;
    fail_a_snapshot().await;
    reuse(&guest, "b").await?;
    check_a_copy("b").await?;

    // The new worker process does not know what the old one saved.
    free_to_host(&guest, "b").await?;
    guest.snapshot().await?;
    t.kill().await?;
    t.ensure_running().await?;
    guest.until("true").await?;
    reuse(&guest, "c").await?;
    check_a_copy("c").await?;

    // These pages are freed before the suspend, and not yet reported.
    ask(&guest, "free c").await?;
    guest.suspend().await?;
    guest.resume().await?;
    reuse(&guest, "d").await?;
    let branch = t.guest(&t.api().branch(&guest, &BranchSandbox::default()).await?.items[0].id);

    // What one guest frees and reuses stays whole in the other.
    ask(&branch, "free d").await?;
    reuse(&branch, "e").await?;
    free_to_host(&branch, "e").await?;
    reuse(&branch, "f").await?;
    branch.suspend().await?;
    branch.resume().await?;
    assert_eq!([ask(&guest, "check").await?, ask(&branch, "check").await?], ["d", "f"]);
    Ok(())
}

async fn an_idle_guest_returns_the_cache_that_it_gained_and_keeps_its_templates(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    let (vmm, is_reported) = (guest.vm()?.vmm()?, has_balloon(&guest).await?);
    let write = format!("head -c {} /dev/urandom >/root/data; sync", 2 * BUFFER_BYTES);
    let sum = guest.sh(&format!("{write}; md5sum /root/data")).await?;
    let held = vmm.private_bytes()?;
    until("the host to get the cache back", async || {
        Ok(!is_reported || vmm.private_bytes()? < held - BUFFER_BYTES)
    })
    .await?;

    // The template has run Python, and this guest has not.
    let cached = guest.sh("fincore -nbo RES $(realpath /usr/bin/python3)").await?;
    assert!(cached.parse::<u64>()? > 1 << 20, "{cached}");
    assert_eq!(guest.sh("md5sum /root/data").await?, sum);
    Ok(())
}
