//! Either of the pager's processes can be killed or replaced at any moment.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use coppice_pager::{Attach, Error, changes};
use coppice_storage::ImageRef;
use nix::{
    fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise},
    mount::{MsFlags, mount},
    sys::signal::Signal,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::task::{JoinSet, spawn_blocking};

use crate::{
    MIB,
    disk::{read, snapshot, write},
    host::{
        Host,
        Process::{Holder, Server},
    },
    until,
    vmm::Vmm,
};

const PAGE: usize = 4096;

/// Threads that use the pager's files, and check every byte that they read.
#[derive(Default)]
struct Load {
    threads: JoinSet<()>,
    stop: Arc<AtomicBool>,
    steps: Arc<AtomicU64>,
}

impl Load {
    fn repeat(&mut self, seed: u64, mut step: impl FnMut(&mut StdRng) + Send + 'static) {
        let (stop, steps) = (self.stop.clone(), self.steps.clone());
        self.threads.spawn_blocking(move || {
            let mut random = StdRng::seed_from_u64(seed);
            while !stop.load(SeqCst) {
                step(&mut random);
                steps.fetch_add(1, SeqCst);
            }
        });
    }

    /// Reads, writes and flushes the part of a disk that begins at `start` and now holds `model`.
    fn use_disk(&mut self, disk: &File, start: usize, mut model: Vec<u8>) {
        let disk = disk.try_clone().unwrap();
        self.repeat(start as u64, move |random| {
            let unit = [512, PAGE, PAGE][random.random_range(0..3)];
            let offset = random.random_range(0..model.len() / unit) * unit;
            let most = [2, 2, 100][random.random_range(0..3)];
            let len = (random.random_range(1..most) * unit).min(model.len() - offset);
            let (at, part) = (start + offset, &mut model[offset..][..len]);
            match random.random_range(0..40) {
                0 => disk.sync_data().unwrap(),
                // The second write shows a replay of the first.
                1..=12 => (0..2).for_each(|_| {
                    part.fill(random.random());
                    disk.write_all_at(part, at as u64).unwrap();
                }),
                _ => assert!(read(&disk, at, len) == part, "wrong bytes in {len} at {at}"),
            }
        });
    }

    fn use_memory(&mut self, path: &Path, bytes: Vec<u8>) {
        let path = path.to_owned();
        self.repeat(0, move |random| {
            let (file, at) =
                (File::open(&path).unwrap(), random.random_range(0..bytes.len() - PAGE));
            posix_fadvise(&file, 0, 0, POSIX_FADV_DONTNEED).unwrap();
            assert!(read(&file, at, PAGE) == bytes[at..][..PAGE], "wrong memory at {at}");
        });
    }

    async fn make_progress(&mut self) {
        let goal = self.steps.load(SeqCst) + 50;
        until(async || {
            assert!(self.threads.try_join_next().is_none(), "a thread has failed");
            self.steps.load(SeqCst) >= goal
        })
        .await;
    }

    /// A thread whose request was lost keeps this from returning.
    async fn finish(mut self) {
        self.stop.store(true, SeqCst);
        std::mem::take(&mut self.threads).join_all().await;
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
    }
}

pub async fn random_kills_and_upgrades_cost_readers_and_writers_nothing(host: Host) {
    const PART: usize = 2 * MIB;
    host.mount_tmpfs("vm", "size=256m");
    let ((mut base, bytes), (image, memory)) = (host.image(4 * PART).await, host.image(MIB).await);
    let (disk, mut load) = (host.disk("vm", &base).await, Load::default());
    for (index, part) in bytes.chunks(PART).enumerate() {
        load.use_disk(&disk, index * PART, part.to_vec());
    }
    load.use_memory(&host.memory("other", &image).await, memory);

    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..scaled(60) {
        load.make_progress().await;
        match random.random_range(0..10) {
            0 => host.upgrade().await.unwrap(),
            1 => host.replace(Holder).await,
            // The new layer makes each write claim its pages again.
            2 => {
                let through = Some(host.pager.seal("vm").await.unwrap());
                base = snapshot(&host, &base, through).await;
                host.pager.rebase("vm", base.clone(), through).await.unwrap();
            }
            3 => _ = host.pager.seal("vm").await.unwrap(),
            _ => host.replace(Server).await,
        }
    }
    load.finish().await;

    let last = read(&disk, 0, bytes.len());
    host.pager.detach("vm").await.unwrap();
    let salvaged = snapshot(&host, &base, None).await;
    assert!(read(&host.disk("salvaged", &salvaged).await, 0, last.len()) == last);
}

/// Multiplies a number of rounds by `COPPICE_TEST_PAGER_ROUNDS`.
fn scaled(rounds: u32) -> u32 {
    rounds * env::var("COPPICE_TEST_PAGER_ROUNDS").map_or(1, |factor| factor.parse().unwrap())
}

/// Kills the server at a random moment of a call, or just after it.
async fn interrupted<T>(host: &Host, random: &mut StdRng, call: impl Future<Output = T>) -> T {
    host.pager.attachments().await.unwrap();
    let server = host.process(Server).await;
    let delay = Duration::from_micros(random.random_range(0..1500));
    let kill = spawn_blocking(move || {
        std::thread::sleep(delay);
        nix::sys::signal::kill(server, Signal::SIGKILL).unwrap();
    });
    tokio::join!(call, kill).0
}

pub async fn a_kill_during_any_call_changes_none_of_its_results(host: Host) {
    host.mount_tmpfs("vm", "size=64m");
    let (mut base, mut model) = host.image(MIB).await;
    let (pager, random) = (&host.pager, &mut StdRng::seed_from_u64(2));
    for round in (0..=u8::MAX).cycle().take(scaled(8) as usize) {
        let request = host.request("vm", Some(&base), &ImageRef::zeros(MIB as u64));
        let (keys, keyless) = (request.keys.clone(), Attach { keys: Vec::new(), ..request });
        let paths = interrupted(&host, random, pager.attach(keyless.clone())).await.unwrap();
        assert_eq!(pager.attach(keyless).await.unwrap(), paths);
        interrupted(&host, random, pager.add_keys("vm", &keys)).await.unwrap();
        interrupted(&host, random, pager.rebase("vm", base.clone(), None)).await.unwrap();
        let disk = File::options().read(true).write(true).open(&paths.disk).unwrap();
        assert!(read(&disk, 0, MIB) == model, "after the attach of round {round}");

        let mut scribble = |random: &mut StdRng| {
            let bytes = vec![random.random(); random.random_range(1..MIB / 2)];
            write(&disk, &mut model, random.random_range(0..MIB / 2), &bytes);
            model.clone()
        };
        for _ in 0..3 {
            scribble(random);
            pager.seal("vm").await.unwrap();
        }
        interrupted(&host, random, pager.merge("vm")).await.unwrap();
        let sealed = scribble(random);
        let through = Some(interrupted(&host, random, pager.seal("vm")).await.unwrap());
        scribble(random);
        base = snapshot(&host, &base, through).await;
        assert!(read(&host.disk("copy", &base).await, 0, MIB) == sealed, "in round {round}");
        pager.detach("copy").await.unwrap();
        interrupted(&host, random, pager.rebase("vm", base.clone(), through)).await.unwrap();
        assert!(read(&disk, 0, MIB) == model, "after the rebase of round {round}");

        interrupted(&host, random, pager.detach("vm")).await.unwrap();
        assert!(pager.attachments().await.unwrap().is_empty());
    }
}

pub async fn a_seal_that_left_no_file_holds_for_the_successor(host: Host) {
    let disk = host.disk("vm", &ImageRef::zeros(MIB as u64)).await;
    let through = Some(host.pager.seal("vm").await.unwrap());
    host.replace(Server).await;
    for page in 0..3 {
        disk.write_all_at(&[1; PAGE], page * PAGE as u64).unwrap();
        host.replace(Server).await;
    }
    assert!(changes(&host.path("vm"), through).unwrap().is_empty());
    assert_eq!(changes(&host.path("vm"), None).unwrap().len(), 1, "restarts added layers");
    host.pager.rebase("vm", ImageRef::zeros(MIB as u64), through).await.unwrap();
    assert!(read(&disk, 0, 3 * PAGE) == [1; 3 * PAGE]);
}

pub async fn stalled_requests_are_answered_by_a_later_server(host: Host) {
    let ((base, mut model), (image, bytes)) = (host.image(MIB).await, host.image(2 * MIB).await);
    host.hide_chunks();
    let (disk, mut vmm) =
        (host.disk("vm", &base).await, Vmm::start(&host.memory("a", &image).await));
    vmm.touch(0..MIB).await;
    // A write to part of a page needs the rest of it from the store.
    model[10..20].fill(7);
    let written = spawn_blocking(move || disk.write_all_at(&[7; 10], 10).map(|()| disk));
    for process in [Server, Holder, Server, Server] {
        host.stalled_by("a", "missing").await;
        host.stalled_by("vm", "missing").await;
        host.replace(process).await;
    }
    host.upgrade().await.unwrap();
    host.restore_chunks();
    vmm.assert_read(&bytes[..MIB]).await;
    assert!(read(&written.await.unwrap().unwrap(), 0, MIB) == model);
    assert_eq!(host.restarts().await, [3, 1, 1]);
}

pub async fn a_server_that_cannot_exit_until_it_is_answered_is_replaced(host: Host) {
    let (base, _) = host.image(MIB).await;
    host.hide_chunks();
    let disk = host.pager.attach(host.request("vm", None, &base)).await.unwrap().disk;
    symlink(disk, host.path("linger-on")).unwrap();
    host.replace(Server).await;
    host.stalled_by("vm", "missing").await;
    fs::remove_file(host.path("linger-on")).unwrap();

    // The successor finds the request, and fails it because its caller is dying.
    let stuck = host.process(Server).await;
    host.replace(Server).await;
    until(async || !Path::new(&format!("/proc/{stuck}")).exists()).await;
}

pub async fn an_upgrade_runs_the_new_program_or_else_keeps_the_old(host: Host) {
    let (base, mut model) = host.image(MIB).await;
    let disk = host.disk("vm", &base).await;
    write(&disk, &mut model, 100, &[1; 9000]);
    let next = host.path("next-release");
    let copied = Command::new("cp").arg(env::current_exe().unwrap()).arg(&next).status();
    assert!(copied.unwrap().success());
    let arguments = [OsString::from("--as-pager"), host.path("").into()];
    host.pager.upgrade(&next, &arguments, &[("RELEASE".into(), "next".into())]).await.unwrap();
    fs::remove_file(&next).unwrap();

    let refusal = host.pager.upgrade(Path::new("/bin/false"), &[], &[]).await.unwrap_err();
    assert!(!refusal.is_gone() && refusal.to_string().contains("it exited"), "{refusal}");
    assert!(read(&disk, 0, MIB) == model);
    for process in [Server, Holder] {
        host.replace(process).await;
        let pid = host.process(process).await;
        let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap();
        assert!(program.to_str().unwrap().contains("next-release"));
        assert!(
            fs::read_to_string(format!("/proc/{pid}/environ")).unwrap().contains("RELEASE=next")
        );
    }
    assert!(read(&disk, 0, MIB) == model);
}

pub async fn a_vm_is_given_up_only_if_its_layers_stay_unreadable(host: Host) {
    let zeros = ImageRef::zeros(MIB as u64);
    let (disk, other) = (host.disk("vm", &zeros).await, host.disk("other", &zeros).await);
    [&disk, &other].iter().for_each(|disk| disk.write_all_at(&[1; PAGE], 0).unwrap());

    // The new program refuses to start, and the old one retries until the obstacle is gone.
    let obstacle = host.path("vm/00000009.log");
    fs::create_dir(&obstacle).unwrap();
    assert!(host.upgrade().await.is_err());
    fs::remove_dir(obstacle).unwrap();
    assert!(read(&disk, 0, PAGE) == [1; PAGE]);

    fs::write(host.path("vm/00000001.log"), "this is not a layer's log").unwrap();
    host.replace(Server).await;
    assert!(matches!(host.pager.stall("vm").await, Err(Error::NotAttached(_))));
    assert!(disk.read_at(&mut [0; PAGE], 0).is_err());
    assert!(read(&other, 0, PAGE) == [1; PAGE]);
}

pub async fn guests_wait_while_no_server_can_start(host: Host) {
    let (base, bytes) = host.image(MIB).await;
    let disk = host.disk("vm", &base).await;
    fs::write(host.path("refuse-to-start"), "").unwrap();
    nix::sys::signal::kill(host.process(Server).await, Signal::SIGKILL).unwrap();
    let refusals = || fs::read(host.path("refuse-to-start")).unwrap().len();
    until(async || refusals() >= 1).await;
    let waiting = spawn_blocking(move || read(&disk, 0, MIB));
    until(async || refusals() >= 4).await;
    assert!(host.pager.is_held() && !waiting.is_finished());
    fs::remove_file(host.path("refuse-to-start")).unwrap();
    assert!(waiting.await.unwrap() == bytes);
}

pub async fn a_successor_remembers_a_failed_sync(host: Host) {
    let run = |command: &mut Command| assert!(command.status().unwrap().success(), "{command:?}");
    // The filesystem is larger than the room behind its device, so writeback fails.
    host.mount_tmpfs("device", "size=2m");
    let image = host.path("device/image");
    File::create(&image).unwrap().set_len(32 << 20).unwrap();
    run(Command::new("mkfs.ext4").args(["-q", "-O", "^has_journal", "-N", "64"]).arg(&image));
    fs::create_dir(host.path("vm")).unwrap();
    run(Command::new("mount")
        .args(["-o", "loop,errors=continue"])
        .arg(&image)
        .arg(host.path("vm")));

    let disk = host.disk("vm", &ImageRef::zeros(8 << 20)).await;
    disk.write_all_at(&[1; PAGE], 0).unwrap();
    disk.sync_data().unwrap();
    disk.write_all_at(&vec![2; 4 * MIB], MIB as u64).unwrap();
    let flush = spawn_blocking(move || disk.sync_data());
    host.stalled_by("vm", "unflushed writes were lost").await;
    let more_room = Some("size=64m");
    mount(None::<&str>, &host.path("device"), None::<&str>, MsFlags::MS_REMOUNT, more_room)
        .unwrap();
    host.replace(Server).await;
    host.stalled_by("vm", "unflushed writes were lost").await;

    // This is what a server leaves if it is killed as the sync returns.
    fs::rename(host.path("vm/00000001.lost"), host.path("vm/00000001.syncing")).unwrap();
    host.replace(Server).await;
    host.stalled_by("vm", "unflushed writes were lost").await;
    assert!(host.pager.seal("vm").await.is_err());
    assert!(host.pager.detach("vm").await.is_err());
    assert!(flush.await.unwrap().is_err());
    let flushed = 0..PAGE as u64;
    assert_eq!(changes(&host.path("vm"), None).unwrap()[0].ranges, [flushed]);
}
