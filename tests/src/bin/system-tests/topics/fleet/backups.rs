//! The runbook's ways back from a lost quorum, and from the loss of every host.

use anyhow::{Context, Result};
use coppice_client::{
    Client, Code,
    api::{CreateKey, SandboxState},
};
use coppice_mesh::Role;
use coppice_tests::until;

use super::{T, hosts, live_vms, running};
use crate::{
    fixtures::{Adder, Marks, assert_mentions, assert_refused},
    fleet_env::small,
};

cases! {
    on Fleet:
    with_every_node_wiped_the_bucket_and_the_key_bring_all_back.full(),
    a_lost_quorum_is_founded_again_under_running_sandboxes.full(),
}

async fn with_every_node_wiped_the_bucket_and_the_key_bring_all_back(t: &T) -> Result<()> {
    let (api, counting, saved) = (t.api(), t.create(&small()).await?, t.create(&small()).await?);
    counting.start("n=0; while sleep 0.1; do n=$((n + 1)); echo $n >> /run/count; done").await?;
    counting.until("test -s /run/count").await?;
    let (adder, marks) = (Adder::start(&counting, 7).await?, Marks::new(&saved).await?);
    let (snapshot, key) = (saved.snapshot().await?, api.create_key(&CreateKey::default()).await?);
    let templates = api.templates().await?;
    assert!(templates.iter().any(|it| it.name == "base" && it.built), "{templates:?}");
    counting.suspend().await?;
    assert!(t.cli(&["cluster", "backup"]).output().await?.status.success());

    // The fleet goes on without them, and only the backup keeps their chunks.
    t.delete_all().await?;
    api.delete_snapshot(&snapshot.id).await?;
    assert!(api.collect().await?.backup_objects > 1);
    for node in running(t) {
        node.destroy().await?;
    }

    let first = t.node("scheduler-1")?;
    let listed = first.run_subcommand(&["backups"])?;
    let restored = first.run_subcommand(&["restore"])?;
    let newest = listed.lines().last().and_then(|row| row.split(' ').next());
    assert_mentions(&restored, newest.context("no backup is listed")?);
    t.ensure_running().await?;

    Client::new(t.url(), &key.secret)?.resume(&counting).await?;
    let count: u32 = counting.sh("tail -n 1 /run/count").await?.parse()?;
    counting.until(&format!("test $(tail -n 1 /run/count) -gt {}", count + 3)).await?;
    counting.sh("awk '$1 != NR { exit 1 }' /run/count").await?;
    assert_eq!(adder.total(&counting).await?, 7);
    assert_eq!(
        saved.wait_for_state(SandboxState::Suspended).await?.reason.context("no reason")?.code,
        "restored"
    );
    marks.check(&t.create(&small().snapshot(&snapshot.id)).await?).await?;
    assert_eq!(api.templates().await?, templates);
    assert_eq!(api.verify().await?.faults, []);

    assert_refused(api.collect().await, Code::Conflict);
    assert!(t.cli(&["cluster", "collect", "--release"]).output().await?.status.success());
    Ok(api.delete_snapshot(&snapshot.id).await?)
}

async fn a_lost_quorum_is_founded_again_under_running_sandboxes(t: &T) -> Result<()> {
    let (api, steady, ahead) = (t.api(), t.create(&small()).await?, t.create(&small()).await?);
    let (adder, vmm) = (Adder::start(&steady, 1).await?, steady.vm()?.vmm()?);
    let mut marks = Marks::new(&ahead).await?;
    let snapshot = ahead.snapshot().await?;

    let (restarted, _) = hosts(t, &ahead).await?;

    // The survivor is down for the last few entries, so its record is behind the workers'.
    let (leader, first) = (t.leader().await?, t.node("scheduler-1")?);
    let schedulers = Vec::from_iter(running(t).into_iter().filter(|it| it.role == Role::Scheduler));
    let survivor =
        schedulers.iter().find(|node| node.name != leader.name).context("no follower")?;
    until("the followers to catch up", async || {
        Ok(api.members().await?.iter().all(|member| member.behind == 0))
    })
    .await?;
    survivor.stop().await?;
    marks.add(&ahead).await?;
    ahead.snapshot().await?;
    let unknown = t.create(&small()).await?;
    let (unknowns_adder, unknowns_marks) =
        (Adder::start(&unknown, 5).await?, Marks::new(&unknown).await?);
    for lost in schedulers.iter().filter(|node| node.name != survivor.name) {
        lost.destroy().await?;
    }
    adder.add(&steady, 2).await?;
    marks.add(&ahead).await?;
    // One worker has only what is on its disk to go by. The other runs throughout.
    restarted.kill().await?;

    survivor.run_subcommand(&["backup"])?;
    survivor.destroy().await?;
    first.run_subcommand(&["restore"])?;
    t.ensure_running().await?;

    until("the sandbox that the backup lacks", async || Ok(api.sandbox(&unknown).await.is_ok()))
        .await?;
    assert_eq!(live_vms(t).len(), 3);
    assert_eq!((adder.total(&steady).await?, steady.vm()?.vmm()?), (3, vmm));
    steady.suspend().await?;
    steady.resume().await?;
    assert_eq!(adder.total(&steady).await?, 3);
    // Their next snapshots must build on the right ones.
    for (guest, marks) in [(&ahead, &marks), (&unknown, &unknowns_marks)] {
        assert_eq!(guest.suspend().await?.generation, 1);
        guest.resume().await?;
        marks.check(guest).await?;
    }
    assert_eq!(unknowns_adder.total(&unknown).await?, 5);

    api.release_collection().await?;
    api.collect().await?;
    assert_eq!(api.verify().await?.faults, []);
    Ok(api.delete_snapshot(&snapshot.id).await?)
}
