//! A suspended sandbox holds nothing on its worker, and comes back as it was.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Code,
    api::{ResumeSandbox, SandboxState},
};
use coppice_tests::{Dev, DevOptions, Guest, Settings, eventually, scaled_timeout};

use crate::{
    fixtures::{Adder, MOUNT_RAM, Marks, assert_refused},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    every_generation_of_writes_survives_suspending.brief(),
    forty_generations_of_writes_survive_suspending.full(),
    a_sandbox_suspended_on_purpose_is_not_woken,
    the_clock_is_right_before_the_first_command,
    lifecycle_requests_sent_at_once_leave_a_settled_state,
    a_disk_only_resume_keeps_unsynced_files_and_may_resize.brief(),
    what_qemu_suspended_resumes_whole_on_qemu_and_disk_only_elsewhere.brief(),
    pages_above_the_gap_in_guest_memory_come_back.full(),
}

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

async fn every_generation_of_writes_survives_suspending(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let (adder, mut marks) = (Adder::start(&guest, 100).await?, Marks::default());
    let boot = guest.sh(BOOT_ID).await?;
    for _ in 0..4 {
        marks.add(&guest).await?;
        adder.add(&guest, 1).await?;
        assert_eq!(guest.suspend().await?.state, SandboxState::Suspended);
        guest.wait_released().await?;
        assert_eq!(guest.resume().await?.state, SandboxState::Running);
    }
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 104);
    assert_eq!(guest.sh(BOOT_ID).await?, boot);
    Ok(())
}

async fn forty_generations_of_writes_survive_suspending(t: &TestEnv) -> Result<()> {
    let (guest, mut marks) = (t.sandbox().await?, Marks::default());
    for _ in 0..40 {
        marks.add(&guest).await?;
        guest.suspend().await?;
        guest.resume().await?;
    }
    marks.check(&guest).await
}

async fn a_sandbox_suspended_on_purpose_is_not_woken(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let adder = Adder::start(&guest, 5).await?;
    t.api().pause(&guest).await?;
    for _ in 0..2 {
        assert_eq!(guest.suspend().await?.state, SandboxState::Suspended);
    }
    assert_refused(guest.run("true").await, Code::SandboxSuspended);
    assert_refused(t.api().write_file(&guest, "/tmp/late", "text").await, Code::SandboxSuspended);
    guest.resume().await?;
    assert_eq!(adder.total(&guest).await?, 5);
    Ok(())
}

async fn the_clock_is_right_before_the_first_command(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    // The guest cannot tell this from a suspension of many years.
    guest.sh("date -s 2001-01-01").await?;
    guest.suspend().await?;
    let before = SystemTime::now();
    guest.resume().await?;
    let told = UNIX_EPOCH + Duration::from_secs(guest.sh("date +%s").await?.parse()?);
    let slack = scaled_timeout(3);
    assert!((before - slack..SystemTime::now() + slack).contains(&told), "{told:?} at {before:?}");
    Ok(())
}

async fn lifecycle_requests_sent_at_once_leave_a_settled_state(t: &TestEnv) -> Result<()> {
    let api = t.api();
    for with_delete in [false, false, true, true] {
        let guest = t.sandbox().await?;
        let adder = Adder::start(&guest, 9).await?;
        let delete = async { if with_delete { api.delete_sandbox(&guest).await } else { Ok(()) } };
        let (paused, suspended, resumed, deleted) =
            tokio::join!(api.pause(&guest), api.suspend(&guest), api.resume(&guest), delete);
        deleted?;
        for error in [paused, suspended, resumed].into_iter().filter_map(Result::err) {
            assert!(matches!(error.status(), Some(404 | 409)), "{error:?}");
        }

        let settled = eventually("the sandbox to settle", async || {
            use SandboxState::{Resuming, Suspending};
            Ok(Some(guest.record().await?.state).filter(|it| !matches!(it, Suspending | Resuming)))
        });
        assert_eq!(settled.await? == SandboxState::Deleted, with_delete);
        if with_delete {
            guest.wait_released().await?;
        } else {
            guest.resume().await?;
            assert_eq!(adder.total(&guest).await?, 9);
        }
    }
    Ok(())
}

async fn a_disk_only_resume_keeps_unsynced_files_and_may_resize(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let (marks, boot) = (Marks::new(&guest).await?, guest.sh(BOOT_ID).await?);
    let old = guest.suspend().await?;
    assert_eq!((old.vcpus, old.memory_mib, old.disk_mib), (1, MEMORY_MIB, 4096));
    let larger = ResumeSandbox::default().vcpus(2).memory_mib(384).disk_mib(old.disk_mib + 1024);
    assert_refused(api.resume_with(&guest, &larger).await, Code::InvalidRequest);

    let new = api.resume_with(&guest, &larger.disk_only(true)).await?;
    assert_eq!((new.vcpus, new.memory_mib, new.disk_mib), (2, 384, old.disk_mib + 1024));
    assert_eq!((old.generation, new.generation), (1, 2));
    marks.check_disk(&guest).await?;
    assert_ne!(guest.sh(BOOT_ID).await?, boot);
    assert_eq!(guest.sh("nproc").await?, "2");
    let memory_kib: u32 = guest.sh("grep MemTotal /proc/meminfo | tr -dc 0-9").await?.parse()?;
    assert!((old.memory_mib..new.memory_mib).contains(&(memory_kib >> 10)), "{memory_kib} KiB");
    let disk_mib: u32 = guest.sh("df -m --output=size / | tr -dc 0-9").await?.parse()?;
    assert!(disk_mib > old.disk_mib, "the filesystem has {disk_mib} MiB");
    Ok(())
}

async fn what_qemu_suspended_resumes_whole_on_qemu_and_disk_only_elsewhere(
    t: &TestEnv,
) -> Result<()> {
    let settings = Settings::get();
    if settings.seed_dir.is_none() {
        ensure!(settings.vmm == "qemu", "this needs a COPPICE_TEST_SEED_DIR made under QEMU");
        let guest = t.sandbox().await?;
        guest.sh("echo from qemu | tee /root/seeded /dev/shm/seeded").await?;
        guest.suspend().await?;
        return find_seeded_files(t, &guest).await;
    }
    // The shared cluster deletes the seed's sandbox when it starts.
    let dev = Dev::start(DevOptions::default().seeded()).await?;
    let found = async {
        let seeded = dev.api().sandbox("seeded").await;
        let seeded = seeded.context("the seed has no sandbox `seeded`; make a new seed")?;
        find_seeded_files(&dev, &dev.guest(&seeded.id)).await
    };
    let found = found.await.with_context(|| dev.log_tail());
    found.and(dev.close().await)
}

async fn find_seeded_files(dev: &Dev, guest: &Guest) -> Result<()> {
    let vmm = Settings::get().vmm.as_str();
    if vmm == "qemu" {
        guest.resume().await?;
        assert_eq!(guest.read("/dev/shm/seeded").await?, b"from qemu\n");
    } else {
        assert_refused(dev.api().resume(guest).await, Code::NoCompatibleWorker);
        assert_eq!(guest.record().await?.state, SandboxState::Suspended);
        guest.resume_disk_only().await?;
        guest.sh("[ ! -e /dev/shm/seeded ]").await?;
    }
    assert_eq!(guest.record().await?.vmm.as_deref(), Some(vmm));
    assert_eq!(guest.read("/root/seeded").await?, b"from qemu\n");
    Ok(())
}

async fn pages_above_the_gap_in_guest_memory_come_back(t: &TestEnv) -> Result<()> {
    let guest = t.create(&t.small().memory_mib(4608)).await?;
    // The kernel hands out its highest zone first, and this shows that it did.
    let high_pages =
        "sed -n '/zone *Normal/,/pagesets/s/.*nr_zone_.*active_anon//p' /proc/zoneinfo";
    guest.sh(&format!("{MOUNT_RAM}; head -c 16M /dev/urandom > /ram/high")).await?;
    let counts = guest.sh(high_pages).await?;
    let high: u32 = counts.split_whitespace().flat_map(str::parse::<u32>).sum();
    assert!(high >= 2048, "only {high} pages are above 4 GiB");

    let (sum, mut marks) = (guest.sh("md5sum /ram/high").await?, Marks::default());
    for _ in 0..2 {
        marks.add(&guest).await?;
        guest.suspend().await?;
        guest.resume().await?;
    }
    assert_eq!(guest.sh("md5sum /ram/high").await?, sum);
    marks.check(&guest).await
}
