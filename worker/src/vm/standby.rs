//! Puts a suspended sandbox's VM on standby, and wakes it as a restore would.

use std::mem::take;

use anyhow::{Result, ensure};
use coppice_telemetry::Phase;

use super::{
    ASSIGN_TIMEOUT, Agent, AssignedMounts, EgressAttachment, Identity, RunState, Vm, mounts::Mounts,
};

impl Vm {
    /// Detaches a paused VM from the egress gateway, which resets its connections and leaves
    /// nothing in its namespace to connect to. `interrupted` says that calls were open in it.
    pub async fn isolate(&mut self, interrupted: bool) -> Result<()> {
        ensure!(self.is_paused(), "it is not paused");
        let Self { host, id, .. } = self;
        // Each late reply slows every later snapshot, and only a new VMM ends that.
        let lags = id.dir.files().lag.metadata().is_ok_and(|lag| lag.len() > 0);
        ensure!(!lags, "its VMM has been slow to reply");
        host.gateway.detach(id.dir.name()).await?;
        if let Some(mounts) = self.mounts.take() {
            mounts.detach().await?;
        }
        // When it wakes, the agent ends every connection but the one that wakes it, and with them
        // their calls. A connection with no calls is kept, which saves a handshake.
        if interrupted {
            self.agent = Agent::new(self.slot.clone());
        }
        Ok(())
    }

    /// Runs a standby VM for the placement `id`, whose directory already links to the VM's.
    ///
    /// It syncs nothing. The disk has no layer, and the first flush of a new one syncs the link.
    pub async fn wake_as(
        &mut self,
        id: Identity,
        egress: &EgressAttachment,
        assigned: &AssignedMounts,
    ) -> Result<()> {
        self.id = id;
        let Self { host, id, slot, monitor, agent, liveness, lookups, .. } = self;
        // As in a restore, the guest's programs must find the network there when they first run.
        Phase::Uplink.of(egress.connect(slot.clone(), take(lookups))).await?;
        let root = host.gateway.root().await?;
        // From the link on, the fence finds the VMM. A lease that ended before then missed it.
        ensure!(!host.fence.has_killed(&id.dir.placement()).await, "its lease has ended");
        id.dir.unmark_paused()?;
        let steps = async {
            Phase::Resume.of(monitor.resume()).await?;
            let activate = agent.activate(&id.hostname, Some(&root));
            Phase::Wake.of(Mounts::start(host, slot, agent, Some(assigned), &[], activate)).await
        };
        self.mounts = liveness.with_timeout(ASSIGN_TIMEOUT, steps).await?;
        self.run_state = RunState::Running;
        Ok(())
    }
}
