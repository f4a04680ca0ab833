//! What the runbook says to do about a full disk, and about keys.

use std::{fs, process::Command};

use anyhow::{Context, Result, bail};
use coppice_client::{
    Client, Code,
    api::{ChangeWorker, CreateKey, SetSecret},
};
use coppice_mesh::Role;
use coppice_tests::{Guest, fleet::write_private, until};

use super::{T, hosts, retry_request, running};
use crate::{
    fixtures::{
        Adder, DROP_CACHES, MIB, assert_mentions, assert_refused, assert_same, random_bytes,
    },
    fleet_env::small,
    small_disk::SmallDisk,
};

cases! {
    on Fleet:
    a_guest_waits_for_room_on_its_workers_disk.full(),
    a_scheduler_stops_on_a_full_disk_and_comes_back_once_there_is_room.full(),
    a_restarted_worker_gives_its_pager_the_new_bucket_credentials.full(),
    the_cluster_key_changes_under_a_running_sandbox.full(),
}

/// Waits until the sandbox says that it is stalled, and returns the cause.
async fn stall(guest: &Guest) -> Result<String> {
    let cause =
        async || Ok(guest.record().await?.reason.filter(|it| it.code == "store_unavailable"));
    Ok(coppice_tests::eventually("a stall", cause).await?.message)
}

async fn a_guest_waits_for_room_on_its_workers_disk(t: &T) -> Result<()> {
    let disk = SmallDisk::mount(t.node("worker-1")?.data_dir().join("worker/vms"), "64m")?;
    let (guest, content) =
        (t.create(&small().worker_label("host", "worker-1")).await?, random_bytes(4 * MIB));
    guest.write("/run/content", &content).await?;

    let ballast = disk.fill()?;
    let copy = format!("cp /run/content /root/copy; {DROP_CACHES}");
    tokio::try_join!(guest.sh(&copy), async {
        assert_mentions(&stall(&guest).await?, "No space left on device");
        drop(ballast);
        Ok(())
    })?;
    guest.suspend().await?;
    guest.resume().await?;
    assert_same("the copy", &guest.read("/root/copy").await?, &content);
    t.delete_all().await
}

async fn a_scheduler_stops_on_a_full_disk_and_comes_back_once_there_is_room(t: &T) -> Result<()> {
    let (api, node) = (t.api(), t.node("scheduler-1")?);
    let copy = |from, to| Command::new("cp").arg("-aT").args([from, to]).status();
    let aside = tempfile::tempdir()?;
    node.stop().await?;
    assert!(copy(node.data_dir(), aside.path())?.success());
    let disk = SmallDisk::mount(node.data_dir().into(), "64m")?;
    assert!(copy(aside.path(), node.data_dir())?.success());
    t.ensure_running().await?;

    // Using up the reserve would take minutes, so it is taken away.
    let bulk_of_the_room = disk.fill()?;
    fs::write(node.data_dir().join("scheduler/reserve"), "")?;
    let (ballast, mut keys) = ((bulk_of_the_room, disk.fill()?), Vec::new());
    // The log has room in the blocks that it already holds.
    let bulk = SetSecret::new("x".repeat(4096), ["example.test"]);
    until("it to stop", async || {
        for _ in 0..64 {
            retry_request(async || api.set_secret("BULK", &bulk).await).await?;
        }
        keys.push(retry_request(async || api.create_key(&CreateKey::default()).await).await?);
        Ok(node.check().is_err())
    })
    .await?;
    assert_mentions(&node.log_tail(), "No space left on device");
    drop(ballast);
    t.ensure_running().await?;

    // There is no quorum without it.
    t.node("scheduler-2")?.kill().await?;
    retry_request(async || api.delete_secret("BULK").await).await?;
    for key in keys {
        retry_request(async || api.revoke_key(&key.key.id).await).await?;
        assert_refused(Client::new(t.url(), &key.secret)?.verify().await, Code::Unauthorized);
    }
    t.ensure_running().await?;
    node.stop().await?;
    let aside = tempfile::tempdir()?;
    assert!(copy(node.data_dir(), aside.path())?.success());
    drop(disk);
    fs::remove_dir_all(node.data_dir())?;
    assert!(
        Command::new("cp").arg("-aT").args([aside.path(), node.data_dir()]).status()?.success()
    );
    Ok(())
}

async fn a_restarted_worker_gives_its_pager_the_new_bucket_credentials(t: &T) -> Result<()> {
    let (guest, content) = (t.create(&small()).await?, random_bytes(4 * MIB));
    guest.write("/root/cold", &content).await?;
    // The guest's memory may hold the file's pages, and a move would fetch them ahead.
    guest.resume_disk_only().await?;
    let (first, second) = hosts(t, &guest).await?;
    t.api().drain(&first.name, &ChangeWorker::default()).await?;
    let vmm = guest.vm()?.vmm()?;

    // The pager is given keys that do not work, and later those that do.
    second.stop().await?;
    second.enter(|| second.start(second.command(&[]).env("AWS_SECRET_ACCESS_KEY", "revoked")))?;
    t.ensure_running().await?;
    let cause = tokio::select! {
        cause = stall(&guest) => cause?,
        read = guest.sh("cat /root/cold > /run/warm") => bail!("the read did not wait: {read:?}"),
    };
    assert_mentions(&cause, "refuses the credentials");

    second.stop().await?;
    t.ensure_running().await?;
    assert_same("the cold file", &guest.read("/root/cold").await?, &content);
    assert_eq!(guest.vm()?.vmm()?, vmm);
    Ok(())
}

async fn the_cluster_key_changes_under_a_running_sandbox(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    let (adder, vmm) = (Adder::start(&guest, 1).await?, guest.vm()?.vmm()?);
    let original = fs::read_to_string(t.dir().join("cluster.key"))?;
    // And back again, since the tests after this one know only the original.
    for key in [&hex::encode(rand::random::<[u8; 32]>()), original.trim()] {
        change_cluster_key(t, key).await?;
        retry_request(async || t.api().pause(&guest).await).await?;
        guest.resume().await?;
        adder.add(&guest, 1).await?;
    }
    assert_eq!(guest.vm()?.vmm()?, vmm);
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(adder.total(&guest).await?, 3);
    Ok(t.api().release_collection().await?)
}

async fn change_cluster_key(t: &T, key: &str) -> Result<()> {
    let (schedulers, others): (Vec<_>, Vec<_>) =
        running(t).into_iter().partition(|node| node.role == Role::Scheduler);
    let [current, former] = ["cluster.key", "former.key"].map(|name| t.dir().join(name));
    let members = retry_request(async || t.api().members().await).await?;
    let leader = t.node(&members.iter().find(|it| it.leader).context("no leader")?.name)?;
    for node in schedulers.iter().filter(|node| node.name != leader.name).chain([&leader]) {
        node.stop().await?;
    }
    leader.run_subcommand(&["backup"])?;
    for node in &schedulers {
        node.destroy().await?;
    }
    fs::rename(&current, &former)?;
    write_private(&current, key)?;
    schedulers[0].run_subcommand(&["restore", "--former-key-file", &former.to_string_lossy()])?;
    for node in &schedulers {
        node.ensure_running().await?;
    }
    for node in others {
        node.stop().await?;
        fs::remove_file(node.data_dir().join("node.pem"))?;
        t.give_token(node)?;
        node.ensure_running().await?;
    }
    until("the load balancer", async || Ok(t.api().ready().await.is_ok())).await
}
