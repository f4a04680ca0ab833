//! What nobody asked for is on record: a worker's silence, and the failover that follows.

use std::fs;

use anyhow::Result;
use coppice_client::{
    Paging,
    api::{EventFilter, EventType, SandboxState, Timestamp},
};
use coppice_mesh::Role;
use coppice_tests::until;
use serde_json::Value;

use super::{T, hosts};
use crate::fleet_env::small;

cases! {
    on Fleet:
    a_silent_worker_is_listed_and_its_failover_is_in_the_audit_log.full(),
}

async fn a_silent_worker_is_listed_and_its_failover_is_in_the_audit_log(t: &T) -> Result<()> {
    let (api, since) = (t.api(), EventFilter::default().from(Timestamp::now()));
    let moved = t.create(&small().failover(true).checkpoint_s(3600)).await?;
    let (silent, _) = hosts(t, &moved).await?;
    let stays = t.create(&small().worker_label("host", &silent.name)).await?;
    t.connect(silent, false)?;

    let is_audited = async || {
        let logs = t.all(Role::Gateway).map(|it| fs::read_to_string(it.file("audit")));
        let audit = logs.collect::<Result<String, _>>()?;
        Ok(audit.lines().flat_map(serde_json::from_str::<Value>).any(|line| {
            line["action"] == "sandbox.suspended"
                && line["target"] == moved.id()
                && line["reason"] == "failover"
        }))
    };
    until("the failover's audit record", is_audited).await?;
    let of_stays = since.clone().sandbox(stays.id());
    let is_last = async |kind| {
        anyhow::Ok(api.lifecycle_events(&of_stays).await?.last().is_some_and(|it| it.kind == kind))
    };
    until("the event of its silence", async || is_last(EventType::Unreachable).await).await?;
    t.connect(silent, true)?;
    until("the event of its return", async || is_last(EventType::Reachable).await).await?;
    moved.wait_for_state(SandboxState::Running).await?;

    let of_worker = since.worker(&silent.name);
    let mut events = api.cluster_event_page(None, &of_worker, Paging::default()).await?.items;
    events.retain(|event| event.tenant.is_none());
    for kind in
        [EventType::WorkerUnreachable, EventType::WorkerFailedOver, EventType::WorkerReachable]
    {
        assert!(events.iter().any(|event| event.kind == kind), "no {kind} in {events:?}");
    }
    Ok(())
}
