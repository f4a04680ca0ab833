use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::FileExt,
    process::Stdio,
};

use coppice_pager::Attach;
use coppice_storage::ImageRef;
use tokio::{process::Command, task::spawn_blocking};

use crate::{MIB, host::Host, until, vmm::Vmm};

pub async fn branches_share_one_file_that_stays_warm_after_them(host: Host) {
    let (image, bytes) = host.image(4 * MIB).await;
    let path = host.memory("a", &image).await;
    assert_eq!(host.memory("b", &image).await, path);
    assert_ne!(host.memory("c", &image.grown(8 << 20)).await, path);
    // The first overwrites all that it has read, which the second must not see.
    let (mut a, mut b) = (Vmm::start(&path), Vmm::start(&path));
    a.check(0..bytes.len(), &bytes).await;
    b.check(0..bytes.len(), &bytes).await;
    host.pager.detach("a").await.unwrap();
    host.pager.detach("b").await.unwrap();

    assert_eq!(host.memory("d", &image).await, path);
    let served = host.io("wchar").await;
    Vmm::start(&path).check(0..bytes.len(), &bytes).await;
    assert!(host.io("wchar").await - served < MIB, "the pages were served again");
}

pub async fn nothing_changes_a_memory_file(host: Host) {
    let (image, bytes) = host.image(MIB).await;
    let path = host.memory("a", &image).await;
    assert!(fs::read(&path).unwrap() == bytes);
    let file = File::options().read(true).write(true).open(&path).unwrap();
    let mut user = Command::new("sh");
    user.args(["-c", "echo hello"]).stdout(file.try_clone().unwrap()).stderr(Stdio::null());
    let served = host.io("wchar").await;
    assert!(!user.uid(61_234).gid(61_234).status().await.unwrap().success());
    assert!(fs::read(&path).unwrap() == bytes);
    assert!(host.io("wchar").await - served < 4096, "the write reached the page cache");

    for len in [10, 8192] {
        let refusal = file.write_at(&vec![1; len], 4096).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ReadOnlyFilesystem);
    }
    assert_eq!(file.set_len(0).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(File::create(&path).unwrap_err().kind(), ErrorKind::PermissionDenied);
    until(async || fs::read(&path).unwrap() == bytes).await;
}

pub async fn a_missing_chunk_stalls_a_fault_until_it_is_back(host: Host) {
    let (image, bytes) = host.image(MIB).await;
    host.hide_chunks();
    let mut vmm = Vmm::start(&host.memory("a", &image).await);
    host.memory("other", &ImageRef::zeros(4096)).await;
    vmm.touch(0..MIB).await;
    host.stalled_by("a", "is missing from the store").await;
    assert_eq!(host.pager.stall("other").await.unwrap(), None);

    host.restore_chunks();
    vmm.assert_read(&bytes).await;
    until(async || host.pager.stall("a").await.unwrap().is_none()).await;
}

pub async fn a_killed_vmm_dies_in_a_stall_and_its_sibling_gets_the_page(host: Host) {
    let (image, bytes) = host.image(MIB).await;
    host.hide_chunks();
    let mut live = Vmm::start(&host.memory("live", &image).await);
    // The first to fault has its readahead failed when it dies, and the second then asks for that
    // page alone, and so cannot be interrupted. The live one waits behind both.
    for name in ["first", "second"] {
        let mut doomed = Vmm::start(&host.memory(name, &image).await);
        doomed.touch(0..4096).await;
        until(async || is_waiting(&doomed)).await;
        host.stalled_by(name, "missing").await;
        if name == "second" {
            live.touch(0..4096).await;
            until(async || is_waiting(&live)).await;
        }
        doomed.process.start_kill().unwrap();
        host.pager.detach(name).await.unwrap();
        doomed.process.wait().await.unwrap();
        if name == "first" {
            until(async || host.pager.stall("live").await.unwrap().is_none()).await;
        }
    }
    host.stalled_by("live", "missing").await;
    host.restore_chunks();
    live.assert_read(&bytes[..4096]).await;
}

/// Whether it is in a page fault, which is the only way that it blocks outside a system call.
fn is_waiting(vmm: &Vmm) -> bool {
    let call = fs::read_to_string(format!("/proc/{}/syscall", vmm.process.id().unwrap()));
    call.unwrap().starts_with("-1 ")
}

pub async fn the_last_detach_ends_a_stalled_read(host: Host) {
    let (image, _) = host.image(MIB).await;
    host.hide_chunks();
    let path = host.memory("a", &image).await;
    host.memory("b", &image).await;
    let read = spawn_blocking(|| fs::read(path));
    host.stalled_by("a", "missing").await;
    host.pager.detach("a").await.unwrap();
    host.stalled_by("b", "missing").await;
    assert!(!read.is_finished());
    host.pager.detach("b").await.unwrap();
    assert_eq!(read.await.unwrap().unwrap_err().raw_os_error(), Some(nix::libc::EIO));
}

pub async fn scattered_faults_fetch_little_more_than_they_touch(host: Host) {
    const PIECE: usize = 256 << 10;
    let (image, bytes) = host.image(200 * PIECE).await;
    let mut vmm = Vmm::start(&host.memory("a", &image).await);
    let before = host.io("rchar").await;
    for start in [131, 17, 180, 66].map(|piece| piece * PIECE + 5 * 4096) {
        vmm.check(start..start + PIECE, &bytes).await;
    }
    until(async || host.pager.stall("a").await.unwrap().is_none()).await;
    let fetched = host.io("rchar").await - before;
    assert!(fetched < bytes.len() * 6 / 100, "touching 2% fetched {fetched} bytes");
}

pub async fn prefetched_pages_need_no_store(host: Host) {
    let (image, bytes) = host.image(8 * MIB).await;
    let before = host.io("rchar").await;
    let prefetch = vec![6 << 20..7 << 20, 1 << 40..1 << 41];
    let request = Attach { prefetch, ..host.request("a", Some(&image), &ImageRef::zeros(0)) };
    let path = host.pager.attach(request).await.unwrap().memory.unwrap();
    until(async || host.io("rchar").await - before > MIB).await;
    host.hide_chunks();
    Vmm::start(&path).check(6 * MIB + MIB / 4..6 * MIB + MIB / 2, &bytes).await;
}

pub async fn the_least_recently_used_file_is_evicted(host: Host) {
    let in_use = host.memory("stays", &ImageRef::zeros(1 << 30)).await;
    let mut paths = Vec::new();
    for pages in 1..=65 {
        paths.push(host.memory("a", &ImageRef::zeros(pages * 4096)).await);
        assert!(paths[0].exists());
        host.pager.detach("a").await.unwrap();
    }
    until(async || !paths[0].exists()).await;
    assert!(in_use.exists() && paths[1].exists());
    assert_eq!(fs::read_dir(host.path("mount")).unwrap().count(), 64 + 2);
}
