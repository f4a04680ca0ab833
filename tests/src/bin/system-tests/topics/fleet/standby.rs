//! Standby VMs in a fleet: placement prefers them, the fence covers them, and a stale one ends.

use anyhow::Result;
use coppice_client::api::WorkerState;
use coppice_mesh::Role;
use coppice_tests::{retry_request, until};

use super::{T, hosts};
use crate::{fixtures::Marks, fleet_env::small};

cases! {
    on Fleet:
    a_woken_failover_vm_is_fenced_and_a_stale_standby_never_runs.full(),
}

async fn a_woken_failover_vm_is_fenced_and_a_stale_standby_never_runs(t: &T) -> Result<()> {
    for worker in t.all(Role::Worker) {
        worker.restart_with(&[("COPPICE_STANDBY_S", "3600")]).await?;
    }
    let guest = t.create(&small().failover(true)).await?;
    let ((first, second), mut marks) = (hosts(t, &guest).await?, Marks::new(&guest).await?);
    let is = async |name: &str, state: WorkerState| {
        let what = format!("{name} to be {state:?}");
        until(&what, async || Ok(t.api().worker(name).await?.state == state)).await
    };

    // The other worker is emptier now, and the standby VM outweighs that.
    let _ballast = t.create(&small().worker_label("host", &first.name)).await?;
    let woken = guest.vm()?.vmm()?;
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(guest.vm()?.vmm()?, woken);
    let metrics = first.http_get("/metrics")?.1;
    assert!(metrics.contains("\ncoppice_worker_standby_hits_total{} 1"), "{metrics}");

    t.connect(first, false)?;
    let has_moved = async || Ok(guest.record().await?.worker.as_ref() == Some(&second.name));
    until("the sandbox to fail over", has_moved).await?;
    assert!(!woken.is_alive(), "the fence missed a VM that was woken from standby");
    t.connect(first, true)?;
    is(&first.name, WorkerState::Ready).await?;
    retry_request(async || guest.run("true").await).await?;
    until("one VM to be left", async || Ok(guest.vms().len() == 1)).await?;

    let stale = guest.vm()?.vmm()?;
    guest.suspend().await?;
    t.connect(second, false)?;
    is(&second.name, WorkerState::Unreachable).await?;
    assert!(stale.is_alive(), "a standby VM needs no lease");
    assert_eq!(guest.resume().await?.worker.as_ref(), Some(&first.name));
    marks.add(&guest).await?;
    t.connect(second, true)?;
    until("the stale standby VM to end", async || Ok(!stale.is_alive())).await?;
    marks.check(&guest).await?;

    for worker in t.all(Role::Worker) {
        worker.restart_with(&[]).await?;
    }
    Ok(())
}
