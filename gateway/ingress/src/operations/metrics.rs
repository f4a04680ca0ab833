//! What a sandbox uses.

use std::time::Duration;

use coppice_proto::{Result, agent::MeasureRequest, api::Metrics};

use super::{Caller, Operations, distrust, reach::refusal};

impl Operations {
    /// Looking is not use, so this wakes nothing.
    pub async fn metrics(&self, caller: &Caller, sandbox: &str) -> Result<Metrics> {
        if let Some(error) = refusal(&self.placement(caller, sandbox).await?.sandbox) {
            return Err(error);
        }
        let usage =
            self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
                distrust::answer(
                    workspace.client().measure(workspace.request(MeasureRequest {})).await,
                )
            });
        let usage = usage.await?;
        if !(0.0..=100.0).contains(&usage.cpu_percent) {
            return Err(distrust::nonsense("an impossible share of the CPU"));
        }
        Ok(usage.into())
    }
}
