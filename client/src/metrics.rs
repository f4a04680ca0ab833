//! What a sandbox uses.

use coppice_proto::api::Metrics;

use crate::{Client, Result};

impl Client {
    /// The CPU, memory and disk figures of a running sandbox. It wakes none.
    pub async fn metrics(&self, sandbox: &str) -> Result<Metrics> {
        self.get(&["sandboxes", sandbox, "metrics"])?.send_json().await
    }
}
