//! Schedulers die, alone and together.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::{Context, Result};
use coppice_client::{
    Client, Code,
    api::{CreateKey, SandboxFilter, SandboxState},
};
use coppice_mesh::Role;
use coppice_tests::until;
use futures::future::{join_all, try_join_all};
use nix::sys::signal::Signal;

use super::{T, hosts, live_vms, retry_request, running};
use crate::{
    fixtures::{Adder, Marks, assert_refused},
    fleet_env::small,
};

cases! {
    on Fleet:
    a_leader_killed_in_a_burst_makes_each_sandbox_once_or_not_at_all,
    commands_and_files_work_without_a_quorum,
    killing_every_node_at_once_loses_nothing_acknowledged,
    the_leader_hands_over_and_is_replaced_while_the_fleet_serves,
}

async fn a_leader_killed_in_a_burst_makes_each_sandbox_once_or_not_at_all(t: &T) -> Result<()> {
    let (leader, api) = (t.leader().await?, t.api());
    let keyed = async |n: u32| {
        let (api, request) =
            (api.idempotent(format!("burst-{n}")), small().label("n", n.to_string()));
        retry_request(async || api.create_sandbox(&request).await).await
    };
    let plain = async |n: u32| api.create_sandbox(&small().label("n", n.to_string())).await;
    let kill = async {
        until("a first VM", async || Ok(!live_vms(t).is_empty())).await?;
        leader.kill().await
    };
    let (keyed, plain, killed) =
        tokio::join!(try_join_all((0..3).map(keyed)), join_all((3..6).map(plain)), kill);
    killed?;
    let acknowledged: Vec<_> = keyed?.into_iter().chain(plain.into_iter().flatten()).collect();

    let all = async || retry_request(async || api.sandboxes(&SandboxFilter::default()).await).await;
    let settled = async || Ok(all().await?.iter().all(|it| it.state == SandboxState::Running));
    until("every start to end", settled).await?;
    let records = all().await?;
    let numbers: BTreeSet<_> = records.iter().map(|it| &it.labels["n"]).collect();
    assert_eq!(numbers.len(), records.len(), "{records:#?}");
    assert!(acknowledged.iter().all(|it| records.iter().any(|record| record.id == it.id)));
    until("no VM to lack a record", async || Ok(live_vms(t).len() == records.len())).await?;
    for record in &records {
        assert_eq!(t.guest(&record.id).sh("hostname").await?, record.id);
    }
    assert_ne!(t.leader().await?.name, leader.name);
    Ok(())
}

async fn commands_and_files_work_without_a_quorum(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    let adder = Adder::start(&guest, 1).await?;
    let (leader, (worker, _)) = (t.leader().await?, hosts(t, &guest).await?);
    let vmm = guest.vm()?.vmm()?;
    leader.kill().await?;
    let running = t.all(Role::Scheduler).find(|node| node.process().is_ok());
    running.context("two are left")?.kill().await?;

    let hasty = t.api().patience(Duration::ZERO);
    // The survivor may name the dead leader for a moment.
    until("a create to be refused for want of a leader", async || {
        Ok(hasty.create_sandbox(&small()).await.unwrap_err().code() == Some(Code::NoLeader))
    })
    .await?;
    assert_refused(hasty.suspend(&guest).await, Code::NoLeader);
    assert!(t.api().cluster().await?.problem.is_some());
    // By now every lease has ended, and that is nothing to a sandbox without `failover`.
    adder.add(&guest, 2).await?;
    let marks = Marks::new(&guest).await?;
    marks.check(&guest).await?;

    t.ensure_running().await?;
    assert_eq!(adder.total(&guest).await?, 3);
    assert_eq!((guest.vm()?.vmm()?, &hosts(t, &guest).await?.0.name), (vmm, &worker.name));
    assert_eq!(t.api().sandboxes(&SandboxFilter::default()).await?.len(), 1);
    Ok(())
}

async fn killing_every_node_at_once_loses_nothing_acknowledged(t: &T) -> Result<()> {
    let (awake, suspended) = (t.create(&small()).await?, t.create(&small()).await?);
    let (adder, marks) = (Adder::start(&awake, 5).await?, Marks::new(&suspended).await?);
    let key = t.api().create_key(&CreateKey::default()).await?;
    let snapshot = suspended.snapshot().await?;
    suspended.suspend().await?;

    let nodes = running(t);
    nodes.iter().flat_map(|node| node.process()).for_each(|it| it.signal(Signal::SIGKILL));
    try_join_all(nodes.iter().map(|node| node.ended())).await?;
    t.ensure_running().await?;

    Client::new(t.url(), &key.secret)?.resume(&suspended).await?;
    marks.check(&suspended).await?;
    marks.check(&t.create(&small().snapshot(&snapshot.id)).await?).await?;
    assert_eq!(adder.total(&awake).await?, 5);
    assert_eq!(t.api().verify().await?.faults, []);
    Ok(t.api().delete_snapshot(&snapshot.id).await?)
}

async fn the_leader_hands_over_and_is_replaced_while_the_fleet_serves(t: &T) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&small()).await?);
    let (old, new) = (t.leader().await?, t.node("scheduler-4")?);
    let term = t.members()?.term;
    old.stop().await?;
    api.pause(&guest).await?;
    assert_eq!(t.members()?.term, term + 1);
    old.destroy().await?;
    fs::remove_file(old.file("toml"))?;

    new.ensure_running().await?;
    api.remove_member(&old.name).await?;
    assert!(api.add_member(&new.name, &new.address.to_string()).await?.voter);
    let members: Vec<_> = api.members().await?.into_iter().map(|it| it.name).collect();
    assert!(members.len() == 3 && members.contains(&new.name), "{members:?}");

    // With another founder gone, there is no quorum without the newcomer.
    let founder = t.all(Role::Scheduler).find(|node| node.process().is_ok());
    founder.context("two founders are left")?.kill().await?;
    retry_request(async || api.resume(&guest).await).await?;
    guest.sh("true").await.map(drop)
}
