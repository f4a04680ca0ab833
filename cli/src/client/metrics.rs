//! `metrics`.

use anyhow::Result;
use clap::Args;
use coppice_client::Client;

use crate::{
    output::{self, Format},
    units::show_bytes,
};

#[derive(Args)]
pub struct Metrics {
    sandbox: String,
    #[command(flatten)]
    format: Format,
}

impl Metrics {
    pub async fn run(self, client: &Client) -> Result<()> {
        let metrics = client.metrics(&self.sandbox).await?;
        if self.format.json {
            return output::json(&metrics);
        }
        let share = |used, all| format!("{} of {}", show_bytes(used), show_bytes(all));
        self.format.table(&[metrics], ["CPU", "MEMORY", "DISK"], |it| {
            [
                format!("{}% of {}", it.cpu_percent, it.vcpus),
                share(it.memory_used_bytes, it.memory_bytes),
                share(it.disk_used_bytes, it.disk_bytes),
            ]
        })
    }
}
