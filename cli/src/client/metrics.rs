//! `metrics`.

use anyhow::Result;
use clap::Args;
use coppice_client::Client;

use crate::{
    output::{self, Format},
    units::{show_age, show_bytes},
};

#[derive(Args)]
pub struct Metrics {
    sandbox: String,
    /// List the samples that the host has taken, oldest first
    #[arg(long)]
    series: bool,
    #[command(flatten)]
    format: Format,
}

impl Metrics {
    pub async fn run(self, client: &Client) -> Result<()> {
        if self.series {
            return self.print_series(client).await;
        }
        let metrics = client.metrics(&self.sandbox).await?;
        if self.format.json {
            return output::json(&metrics);
        }
        if let Some(at) = metrics.sampled_at {
            output::note(format_args!("the sandbox is not running, so this is from {at}"));
        }
        self.format.table(&[metrics], ["CPU", "MEMORY", "DISK"], |it| {
            [
                format!("{}% of {}", it.cpu_percent, it.vcpus),
                share(it.memory_used_bytes, it.memory_bytes),
                share(it.disk_used_bytes, it.disk_bytes),
            ]
        })
    }

    async fn print_series(&self, client: &Client) -> Result<()> {
        let header = ["AGE", "CPU", "MEMORY", "DISK", "SENT", "RECEIVED"];
        self.format.table(&client.metric_series(&self.sandbox, None).await?, header, |it| {
            [
                show_age(it.at),
                format!("{}% of {}", it.cpu_percent, it.vcpus),
                share(it.memory_used_bytes, it.memory_bytes),
                share(it.disk_used_bytes, it.disk_bytes),
                show_bytes(it.sent_bytes),
                show_bytes(it.received_bytes),
            ]
        })
    }
}

fn share(used: u64, all: u64) -> String {
    format!("{} of {}", show_bytes(used), show_bytes(all))
}
