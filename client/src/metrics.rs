//! What a sandbox uses.

use coppice_proto::api::{MetricSample, Metrics, Page, Timestamp};

use crate::{Client, Result};

impl Client {
    /// A sandbox's CPU, memory and disk figures: the guest's own if it runs, or else the host's last
    /// sample. It wakes nothing.
    pub async fn metrics(&self, sandbox: &str) -> Result<Metrics> {
        self.get(&["sandboxes", sandbox, "metrics"])?.send_json().await
    }

    /// The samples that the host has taken of a sandbox in any state, oldest first. With `from`,
    /// the earlier ones are left out.
    pub async fn metric_series(
        &self,
        sandbox: &str,
        from: Option<Timestamp>,
    ) -> Result<Vec<MetricSample>> {
        let request = self.get(&["sandboxes", sandbox, "metrics", "series"])?;
        Ok(request.query(&[("from", from)]).send_json::<Page<_>>().await?.items)
    }
}
