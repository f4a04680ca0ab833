//! A VM's way through the warm pool: all that can be done ahead, and the little that cannot.

use std::time::Duration;

use anyhow::{Context, Result};
use coppice_telemetry::Phase;

use super::{ANSWER_LIMIT, Identity, Vm};
use crate::uplink::Uplink;

/// Takes the paths that nearly any first command takes, its output's among them.
const REHEARSAL: &str = "ls / >/dev/null; echo";
/// A fresh restore is the quicker way once a pooled guest has been silent for this long.
const TAKE_LIMIT: Duration = Duration::from_secs(5);

impl Vm {
    /// Goes through a take and a first command, so that the real ones find their pages in place.
    pub async fn rehearse(&mut self) -> Result<()> {
        let Self { agent, id, vitals, .. } = &*self;
        let steps = async {
            agent.exercise(REHEARSAL).await?;
            agent.activate(&id.hostname, None).await?;
            agent.exercise(REHEARSAL).await
        };
        vitals.within(ANSWER_LIMIT * 4, steps).await?;

        let pager = &vitals.pager.client;
        let too_old = "the pager is from before warm pools, and stays until it serves no sandbox";
        pager.add_keys(&vitals.name, &[]).await.context(too_old)?;
        id.folder.cgroup().bring_forward()
    }

    /// Makes it a sandbox's, whose folder already [stands for](super::Folder::stand_for) its own.
    pub async fn hand_to(&mut self, id: Identity, uplink: &Uplink) -> Result<()> {
        self.id = id;
        let lookups = std::mem::take(&mut self.lookups);
        let activate = self.vitals.within(TAKE_LIMIT, self.agent.activate(&self.id.hostname, None));
        let plug_in = Phase::Uplink.of(uplink.plug_in(self.slot.clone(), lookups));
        // The first flush of a new layer also syncs the link that makes this VM a sandbox's.
        let seal = self.vitals.pager.client.seal(&self.vitals.name);
        let (activated, plugged_in, sealed) = tokio::join!(Phase::Wake.of(activate), plug_in, seal);
        sealed?;
        activated.and(plugged_in)
    }
}
