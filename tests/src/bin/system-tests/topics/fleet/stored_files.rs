//! A stored disk can be read through any gateway, on any worker.

use anyhow::Result;
use coppice_client::Source;
use coppice_mesh::Role;

use super::{T, hosts, retry_request};
use crate::fleet_env::small;

cases! {
    on Fleet:
    a_disk_is_read_without_its_worker_its_leader_or_either_gateway.full(),
}

async fn a_disk_is_read_without_its_worker_its_leader_or_either_gateway(t: &T) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&small()).await?);
    guest.write("/root/file", b"stored").await?;
    let (own, _) = hosts(t, &guest).await?;
    let snapshot = guest.snapshot().await?.id;
    guest.suspend().await?;

    for node in t.all(Role::Gateway).chain([own, t.leader().await?]) {
        node.kill().await?;
        for source in [Source::snapshot(&snapshot), Source::sandbox(guest.id())] {
            let read = async || api.read_file(&source, "/root/file").await?.bytes().await;
            assert_eq!(retry_request(read).await?, b"stored", "without {}", node.name);
        }
        t.ensure_running().await?;
    }
    retry_request(async || api.delete_snapshot(&snapshot).await).await
}
