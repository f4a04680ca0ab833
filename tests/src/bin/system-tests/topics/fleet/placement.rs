//! Where sandboxes go, and what is held ready for them.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use coppice_client::{
    Client, Code,
    api::{ChangeWorker, CreateKey, SetPool, SetQuota},
};
use coppice_mesh::Role;
use coppice_tests::until;
use futures::future::try_join_all;
use nix::sys::signal::Signal;

use super::{T, hosts, live_vms};
use crate::{
    fixtures::{assert_mentions, assert_refused},
    fleet_env::{VCPUS, small},
    test_env::MEMORY_MIB,
};

cases! {
    on Fleet:
    a_burst_spreads_out_and_a_full_fleet_says_when_to_retry,
    a_pool_is_held_at_its_target_and_each_vm_serves_once,
    failed_starts_give_back_quota_and_capacity,
}

async fn a_burst_spreads_out_and_a_full_fleet_says_when_to_retry(t: &T) -> Result<()> {
    let (api, request) = (t.api(), small());
    try_join_all((0..4).map(|_| api.create_sandbox(&request))).await?;
    let held: Vec<_> = api.workers().await?.iter().map(|worker| worker.sandboxes).collect();
    // One worker has room for all four.
    assert_eq!(held, [2, 2]);
    assert_refused(
        api.create_sandbox(&small().worker_label("gpu", "yes")).await,
        Code::NoCompatibleWorker,
    );

    let status = t.cli(&["cluster", "status"]).output().await?;
    assert!(status.status.success(), "{status:?}");
    for word in ["leader", "scheduler-3", "worker-2", "qemu"] {
        assert_mentions(&String::from_utf8_lossy(&status.stdout), word);
    }

    try_join_all((4..2 * VCPUS).map(|_| api.create_sandbox(&request))).await?;
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let create = http.post(format!("{}/v1/sandboxes", t.url())).bearer_auth(t.key());
    let answer = create.json(&request).send().await?;
    assert_eq!(answer.status(), 503);
    assert!(answer.headers().contains_key("retry-after"));
    assert_mentions(&answer.text().await?, "no_capacity");
    Ok(())
}

async fn a_pool_is_held_at_its_target_and_each_vm_serves_once(t: &T) -> Result<()> {
    let api = t.api();
    let full = async || {
        until("the pool to be full", async || {
            Ok(api.pools().await?.iter().map(|pool| pool.ready).eq([2]) && live_vms(t).len() == 2)
        })
        .await
    };
    api.set_pool("base", &SetPool::target(2).memory_mib(MEMORY_MIB)).await?;
    let mut draws = BTreeSet::new();
    for _ in 0..3 {
        full().await?;
        let pooled: Vec<_> = live_vms(t).iter().flat_map(|vm| vm.processes()).collect();
        let guest = t.create(&small()).await?;
        let vmm = guest.vm()?.vmm()?;
        assert!(pooled.contains(&vmm));
        assert_eq!(
            guest.sh("[ ! -e /root/used ] && touch /root/used && hostname").await?,
            guest.id()
        );
        assert!(draws.insert(guest.sh("od -An -N16 -x /dev/urandom").await?));
        t.delete_all().await?;
        assert!(!vmm.is_alive());
    }

    // A VM from a pool is a sandbox's like any other.
    full().await?;
    let guest = t.create(&small()).await?;
    guest.sh("echo kept > /root/note").await?;
    let (worker, other) = hosts(t, &guest).await?;
    worker.stop().await?;
    t.ensure_running().await?;
    guest.suspend().await?;
    api.cordon(&worker.name, &ChangeWorker::default()).await?;
    let moved = async || Ok(api.worker(&other.name).await?.pooled == 2 && live_vms(t).len() == 2);
    until("the pool to move to the other worker", moved).await?;
    guest.resume().await?;
    assert_eq!(guest.sh("cat /root/note").await?, "kept");

    api.set_pool("base", &SetPool::target(0).memory_mib(MEMORY_MIB)).await?;
    until("the pool to go", async || Ok(live_vms(t).len() == 1)).await
}

async fn failed_starts_give_back_quota_and_capacity(t: &T) -> Result<()> {
    let api = t.api();
    api.set_tenant("frugal", &SetQuota::default().sandboxes(1).vcpus(1)).await?;
    let key = api.create_key(&CreateKey::default().tenant("frugal")).await?;
    let frugal = Client::new(t.url(), &key.secret)?;
    let kill_each_vmm = async || loop {
        t.all(Role::Worker).for_each(|worker| worker.resources.record_seen());
        live_vms(t).iter().flat_map(|vm| vm.processes()).for_each(|it| it.signal(Signal::SIGKILL));
        tokio::time::sleep(Duration::from_millis(2)).await;
    };
    let request = small();
    for _ in 0..8 {
        let outcome = tokio::select! {
            outcome = frugal.create_sandbox(&request) => outcome,
            never = kill_each_vmm() => never,
        };
        assert_refused(outcome, Code::StartFailed);
    }
    assert_eq!(api.cluster().await?.reserved.memory_mib, 0);
    let no_folder = async || Ok(t.all(Role::Worker).all(|it| it.resources.vms().is_empty()));
    until("their folders to go", no_folder).await?;

    let only = frugal.create_sandbox(&request).await?;
    assert_refused(frugal.create_sandbox(&request).await, Code::QuotaExceeded);
    Ok(frugal.delete_sandbox(&only.id).await?)
}
