//! What was answered survives a crash, and every role starts after one.

use std::{fs, time::Instant};

use anyhow::{Context, Result};
use coppice_client::api::{MoveFile, SandboxFilter};
use coppice_tests::{Dev, DevOptions, Guest, retry_request, until};
use futures::future::try_join_all;
use nix::sys::signal::Signal;
use reqwest::{Method, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::{
    fixtures::{MIB, assert_same, random_bytes},
    small_disk::{LoopDisk, fill, free_bytes},
    test_env::TestEnv,
};

cases! {
    an_answered_upload_survives_a_killed_vmm,
    an_upload_does_not_flush_what_commands_wrote,
    every_answered_change_survives_a_power_cut.breakable().qemu_only().full(),
    it_starts_on_a_full_disk_and_a_delete_frees_room.breakable().qemu_only().full(),
    it_starts_after_a_kill_at_any_moment_of_a_first_start.breakable().full(),
    it_starts_with_everything_after_a_kill_at_any_moment_of_a_start.breakable().full(),
}

/// How many moments of a start are tried.
const KILLS: u32 = 40;

async fn an_answered_upload_survives_a_killed_vmm(t: &TestEnv) -> Result<()> {
    let (guest, content) = (t.sandbox().await?, random_bytes(MIB));
    let vmm = guest.vm()?.vmm()?;
    guest.write("/work/new/file", &content).await?;
    vmm.signal(Signal::SIGKILL);

    guest.failure().await?;
    guest.resume_disk_only().await?;
    assert_same("the upload", &guest.read("/work/new/file").await?, &content);
    Ok(())
}

async fn an_upload_does_not_flush_what_commands_wrote(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.sh("echo 0 > /proc/sys/vm/dirty_writeback_centisecs").await?;
    guest.sh("head -c 4M /dev/zero > /root/build").await?;
    guest.write("/root/source", b"edited").await?;
    let dirty_kib = guest.sh("grep ^Dirty: /proc/meminfo | tr -dc 0-9").await?;
    assert!(dirty_kib.parse::<u32>()? >= 3072, "only {dirty_kib} KiB are still dirty");
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Replace,
    Archive,
    MakeFolder,
    Move,
    Delete,
    E2bForm,
}

impl Change {
    const ALL: [Self; 6] =
        [Self::Replace, Self::Archive, Self::MakeFolder, Self::Move, Self::Delete, Self::E2bForm];

    /// Makes the change, and returns a script that succeeds only after it.
    async fn make(self, t: &TestEnv, guest: &Guest) -> Result<&'static str> {
        let (api, names) = (t.api(), (0..20).map(|n| format!("many/{n}")));
        let all_twenty = "[ $(cat /work/many/* | grep -cx new) = 20 ]";
        Ok(match self {
            Self::Replace => {
                guest.write("/work/old", b"new").await?;
                "grep -qx new /work/old"
            }
            Self::Archive => {
                let mut tar = tar::Builder::new(Vec::new());
                for name in names {
                    let mut header = tar::Header::new_gnu();
                    header.set_size(4);
                    header.set_mode(0o644);
                    tar.append_data(&mut header, name, &b"new\n"[..])?;
                }
                api.write_archive(guest, "/work", tar.into_inner()?).await?;
                all_twenty
            }
            Self::MakeFolder => {
                api.make_folder(guest, "/work/a/b").await?;
                "[ -d /work/a/b ]"
            }
            Self::Move => {
                guest.sh("echo unsynced > /work/draft").await?;
                api.move_file(guest, &MoveFile::new("/work/draft", "/root/final")).await?;
                "grep -qx unsynced /root/final && [ ! -e /work/draft ]"
            }
            Self::Delete => {
                api.remove_file(guest, "/work/old").await?;
                "[ -d /work ] && [ ! -e /work/old ]"
            }
            Self::E2bForm => {
                upload_form(t, guest, names.map(|name| format!("/work/{name}"))).await?;
                all_twenty
            }
        })
    }
}

/// Uploads files that each hold the line `new`, as E2B's SDKs do.
async fn upload_form(
    t: &TestEnv,
    guest: &Guest,
    paths: impl Iterator<Item = String>,
) -> Result<()> {
    let connect = t.anonymous(Method::POST, &format!("/sandboxes/{}/connect", guest.id()));
    let connect = connect.header("x-api-key", t.key()).json(&json!({"timeout": 3600}));
    let connected: Value = connect.send().await?.error_for_status()?.json().await?;
    let part = |path| {
        format!(
            "--cut\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{path}\"\r\n\r\n\
             new\n\r\n"
        )
    };
    let upload = t
        .anonymous(Method::POST, "/files")
        .header("e2b-sandbox-id", guest.id())
        .header("x-access-token", connected["envdAccessToken"].as_str().context("no token")?)
        .header(CONTENT_TYPE, "multipart/form-data; boundary=cut")
        .body(paths.map(part).collect::<String>() + "--cut--\r\n");
    Ok(upload.send().await?.error_for_status().map(drop)?)
}

/// Each change has a sandbox of its own, so that no other's sync covers it.
async fn every_answered_change_survives_a_power_cut(t: &TestEnv) -> Result<()> {
    let mut disk = move_to_own_disk(t).await?;
    let guests = try_join_all(Change::ALL.map(async |_| {
        let guest = t.sandbox().await?;
        guest.sh("mkdir /work; echo old > /work/old; sync").await.map(|_| guest)
    }));
    let guests = guests.await?;
    let changes = Change::ALL.iter().zip(&guests).map(|(change, guest)| change.make(t, guest));
    let checks = try_join_all(changes).await?;

    disk.cut_power()?;
    t.kill_with_vms_and_daemons().await?;
    disk.remount()?;
    t.ensure_running().await?;
    for (guest, check) in guests.iter().zip(checks) {
        guest.failure().await?;
        guest.resume_disk_only().await?;
        guest.sh(check).await?;
    }
    move_back(t, disk).await
}

async fn it_starts_on_a_full_disk_and_a_delete_frees_room(t: &TestEnv) -> Result<()> {
    let (disk, dir) = (move_to_own_disk(t).await?, t.path(""));
    let (first, second) = (t.sandbox().await?, t.sandbox().await?);
    for guest in [&first, &second] {
        guest.sh("head -c 16M /dev/zero > /root/large; sync").await?;
    }

    // The first start adopts the daemons and the VMs, and the second has none to adopt.
    let mut ballast = Vec::new();
    for (guest, alone) in [(&first, true), (&second, false)] {
        ballast.push(fill(&dir)?);
        if alone {
            t.kill().await?
        } else {
            t.kill_with_vms_and_daemons().await?
        }
        ballast.push(fill(&dir)?);
        t.ensure_running().await?;
        ballast.push(fill(&dir)?);
        t.api().delete_sandbox(guest).await?;
        until("room", async || Ok(free_bytes(&dir)? > 8 << 20)).await?;
    }
    drop(ballast);
    // The worker's next heartbeat tells the scheduler of the room.
    let created = retry_request(async || t.api().create_sandbox(&t.small()).await).await?;
    t.guest(&created.id).sh("true").await?;
    move_back(t, disk).await
}

async fn move_to_own_disk(t: &TestEnv) -> Result<LoopDisk> {
    t.stop().await?;
    let disk = LoopDisk::take_over(t.path(""))?;
    t.ensure_running().await.map(|()| disk)
}

async fn move_back(t: &TestEnv, disk: LoopDisk) -> Result<()> {
    t.delete_all(&SandboxFilter::default()).await?;
    t.stop().await?;
    disk.hand_back()
}

/// Times a start of `timed`, and kills starts of `dev` at moments spread over that time.
async fn kill_starts(dev: &Dev, timed: &Dev) -> Result<()> {
    timed.kill().await?;
    let began = Instant::now();
    timed.ensure_running().await?;
    let length = began.elapsed();
    if dev.process().is_ok() {
        dev.kill().await?;
    }
    for moment in (0..KILLS).map(|step| length * step / KILLS) {
        dev.launch()?;
        tokio::time::sleep(moment).await;
        dev.kill().await.with_context(|| dev.log_tail())?;
    }
    dev.ensure_running().await
}

async fn it_starts_after_a_kill_at_any_moment_of_a_first_start(t: &TestEnv) -> Result<()> {
    let new = Dev::unstarted(DevOptions::default())?;
    kill_starts(&new, t).await?;
    new.close().await
}

async fn it_starts_with_everything_after_a_kill_at_any_moment_of_a_start(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.write("/run/in-memory", b"kept").await?;
    // This is what a kill leaves as sled begins to write its index.
    fs::write(t.path("scheduler/log/snap.7FFFFFFFFFFFFFFF.generating"), "")?;
    kill_starts(t, t).await?;
    let read = retry_request(async || t.api().read_file(&guest, "/run/in-memory").await);
    assert_eq!(read.await?.bytes().await?, b"kept");
    Ok(())
}
