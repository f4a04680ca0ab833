use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::Path,
    thread,
};

use coppice_pager::{Attach, Sealed, changes};
use coppice_storage::ImageRef;
use nix::{
    libc,
    sys::{
        signal::{SigHandler, Signal, signal},
        stat::{Mode, SFlag, mknod},
    },
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::task::spawn_blocking;

use crate::{MIB, host::Host};

pub fn read(disk: &File, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    disk.read_exact_at(&mut bytes, offset as u64).unwrap();
    bytes
}

pub fn write(disk: &File, model: &mut [u8], offset: usize, bytes: &[u8]) {
    disk.write_all_at(bytes, offset as u64).unwrap();
    model[offset..][..bytes.len()].copy_from_slice(bytes);
}

pub async fn snapshot(host: &Host, base: &ImageRef, through: Option<Sealed>) -> ImageRef {
    let upload = host.upload();
    let image = upload.write(base, changes(&host.path("vm"), through).unwrap()).await.unwrap();
    upload.finish().await.unwrap();
    image
}

pub async fn any_mix_of_reads_writes_and_snapshots_matches_a_plain_buffer(host: Host) {
    let (mut base, mut model) = host.image(MIB).await;
    let mut disk = host.disk("vm", &base).await;
    let (mut random, mut sealed) = (StdRng::seed_from_u64(1), None::<(Sealed, Vec<u8>)>);
    for step in 0..=u8::MAX {
        let unit = [1, 512, 4096][random.random_range(0..3)];
        let offset = random.random_range(0..MIB / unit) * unit;
        let len = (random.random_range(1..40) * unit).min(MIB - offset);
        match random.random_range(0..20) {
            0 => disk.sync_data().unwrap(),
            1..=2 => sealed = Some((host.pager.seal("vm").await.unwrap(), model.clone())),
            3..=4 if let Some((through, expected)) = sealed.take() => {
                base = snapshot(&host, &base, Some(through)).await;
                assert!(read(&host.disk("copy", &base).await, 0, MIB) == expected, "step {step}");
                host.pager.detach("copy").await.unwrap();
                let through = random.random_bool(0.7).then_some(through);
                host.pager.rebase("vm", base.clone(), through).await.unwrap();
            }
            5 => {
                host.pager.detach("vm").await.unwrap();
                (disk, sealed) = (host.disk("vm", &base).await, None);
            }
            6 => {
                host.pager.merge("vm").await.unwrap();
                // The sealed layer and the open one, with two files each.
                assert!(fs::read_dir(host.path("vm")).unwrap().count() <= 4, "step {step}");
                sealed = None;
            }
            7..=14 => write(&disk, &mut model, offset, &vec![step; len]),
            _ => assert!(read(&disk, offset, len) == model[offset..][..len], "step {step}"),
        }
    }
    let through = Some(host.pager.seal("vm").await.unwrap());
    host.pager.rebase("vm", snapshot(&host, &base, through).await, through).await.unwrap();
    assert_eq!(fs::read_dir(host.path("vm")).unwrap().count(), 0);
    assert!(read(&disk, 0, MIB) == model);

    assert_eq!(disk.read_at(&mut [0; 100], MIB as u64 - 1).unwrap(), 1);
    assert_eq!(disk.read_at(&mut [0; 100], 1 << 40).unwrap(), 0);
    assert!(disk.write_at(&[0; 2], MIB as u64 - 1).is_err());
}

pub async fn a_base_under_another_key_is_read_once_that_key_is_added(host: Host) {
    let (base, bytes) = host.image(MIB).await;
    let keyless =
        Attach { keys: Vec::new(), ..host.request("vm", None, &ImageRef::zeros(MIB as u64)) };
    let disk = File::open(host.pager.attach(keyless).await.unwrap().disk).unwrap();
    host.pager.add_keys("vm", &host.request("vm", None, &base).keys).await.unwrap();
    host.pager.rebase("vm", base, None).await.unwrap();
    assert!(read(&disk, 0, MIB) == bytes);
}

pub async fn writers_to_parts_of_one_page_keep_each_others_bytes(host: Host) {
    const PAGES: usize = 64;
    let (base, mut model) = host.image(PAGES * 4096).await;
    let disk = host.disk("vm", &base).await;
    let sectors = |writer: u8| (0..PAGES).map(move |page| page * 4096 + usize::from(writer) * 512);
    thread::scope(|scope| {
        for writer in 0..7 {
            let disk = &disk;
            scope.spawn(move || {
                sectors(writer).for_each(|at| disk.write_all_at(&[writer; 512], at as u64).unwrap())
            });
            sectors(writer).for_each(|at| model[at..][..512].fill(writer));
        }
    });
    assert!(read(&disk, 0, model.len()) == model);
}

pub async fn flushed_writes_outlive_the_loss_of_both_processes(mut host: Host) {
    let (base, mut model) = host.image(MIB).await;
    let disk = host.disk("vm", &base).await;
    write(&disk, &mut model, 100, &[1; 9000]);
    host.pager.seal("vm").await.unwrap();
    write(&disk, &mut model, 8000, &[0; 20_000]);
    disk.sync_all().unwrap();

    let old = host.pager.clone();
    host.kill().await;
    assert!(old.attachments().await.unwrap_err().is_gone());
    let salvaged = snapshot(&host, &base, None).await;
    host.restart().await;
    assert!(old.attachments().await.unwrap_err().is_gone());
    assert!(read(&host.disk("vm", &base).await, 0, MIB) == model);
    assert!(read(&host.disk("salvaged", &salvaged).await, 0, MIB) == model);
}

pub async fn a_full_host_disk_stalls_a_write_until_there_is_room(host: Host) {
    host.mount_tmpfs("vm", "size=1m");
    fs::write(host.path("vm/ballast"), vec![1; MIB - 8192]).unwrap();
    let disk = host.disk("vm", &ImageRef::zeros(1 << 40)).await;
    let write = spawn_blocking(move || {
        disk.write_all_at(&[7; 65536], 1 << 39).and_then(|()| disk.sync_data()).map(|()| disk)
    });
    host.stalled_by("vm", "No space left").await;
    fs::remove_file(host.path("vm/ballast")).unwrap();
    assert!(read(&write.await.unwrap().unwrap(), 1 << 39, 65536) == [7; 65536]);
    assert_eq!(host.pager.stall("vm").await.unwrap(), None);
}

pub async fn a_cold_read_holds_up_no_warm_one_and_ends_at_detach(host: Host) {
    let (base, mut model) = host.image(MIB).await;
    host.hide_chunks();
    let disk = host.disk("vm", &base).await;
    let cold: Vec<_> = (1..=16)
        .map(|page| {
            let disk = disk.try_clone().unwrap();
            spawn_blocking(move || disk.read_at(&mut [0; 512], page * 4096))
        })
        .collect();
    host.stalled_by("vm", "missing").await;
    write(&disk, &mut model, 0, &[3; 4096]);
    assert_eq!(read(&disk, 0, 4096), [3; 4096]);
    host.pager.seal("vm").await.unwrap();
    write(&disk, &mut model, 10, &[4; 10]);

    host.pager.detach("vm").await.unwrap();
    for read in cold {
        assert_eq!(read.await.unwrap().unwrap_err().raw_os_error(), Some(nix::libc::EIO));
    }
    host.restore_chunks();
    assert!(read(&host.disk("vm", &base).await, 0, MIB) == model);
}

pub async fn slow_disks_hold_up_no_other_vm(host: Host) {
    let (image, bytes) = host.image(MIB).await;
    let (memory, healthy) = (host.memory("memory", &image).await, host.disk("vm", &image).await);
    // Creating a layer's file blocks while this process holds a lease on it.
    let (mut leases, mut writes) = (Vec::new(), Vec::new());
    let more_than_threads = 2 * thread::available_parallelism().unwrap().get() + 3;
    for name in (0..more_than_threads).map(|number| format!("slow-{number}")) {
        let disk = host.disk(&name, &image).await;
        leases.push(Lease::take(&host.path(&name).join("00000001.data")));
        writes.push(spawn_blocking(move || disk.write_all_at(&[1; 4096], 0)));
        host.stalled_by(&name, "slow").await;
    }
    healthy.write_all_at(&[2; 4096], 0).unwrap();
    assert!(read(&healthy, 0, 8192) == [&[2; 4096], &bytes[4096..8192]].concat());
    assert!(fs::read(memory).unwrap() == bytes);
    assert!(!writes.iter().any(|write| write.is_finished()));
    drop(leases);
    for write in writes {
        write.await.unwrap().unwrap();
    }
}

/// Keeps other processes from opening a file for writing, until it is dropped.
struct Lease(File);

impl Lease {
    fn take(path: &Path) -> Self {
        // A process that another test is starting may hold a copy of any descriptor for a moment,
        // and a writable one would prevent the lease.
        mknod(path, SFlag::S_IFREG, Mode::S_IRWXU, 0).unwrap();
        let lease = Self(File::open(path).unwrap());
        // SAFETY: Ignoring a signal installs no handler.
        unsafe { signal(Signal::SIGIO, SigHandler::SigIgn) }.unwrap();
        assert_eq!(lease.set(libc::F_RDLCK), 0);
        lease
    }

    fn set(&self, kind: i32) -> i32 {
        // SAFETY: The call takes an open descriptor and two integers.
        unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_SETLEASE, kind) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set(libc::F_UNLCK);
    }
}
