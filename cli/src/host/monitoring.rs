//! The monitoring flags that every role has, and the metrics of a node's host.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use coppice_mesh::Identity;
use coppice_telemetry::{Exporter, LogFormat, Probe, Probes, Receiver, Scrape};
use nix::sys::statvfs::statvfs;
use procfs::{Current, Meminfo};
use tokio::net::TcpListener;

#[derive(clap::Args)]
pub struct Monitoring {
    /// Serve /metrics, /healthz and /readyz on this address, without authentication [default: off]
    #[arg(long, value_name = "ADDR", env = "COPPICE_METRICS_LISTEN")]
    metrics_listen: Option<SocketAddr>,
    /// Send traces to this OTLP/gRPC receiver, as in http://127.0.0.1:4317 [default: none]
    #[arg(long, value_name = "URL", env = "COPPICE_OTLP_ENDPOINT")]
    otlp_endpoint: Option<Receiver>,
    /// The fraction of this node's new traces to export. A request's `traceparent` overrides it
    #[arg(long, value_name = "RATIO", env = "COPPICE_TRACE_SAMPLE_RATIO")]
    #[arg(value_parser = ratio, default_value_t = 1.0)]
    trace_sample_ratio: f64,
    /// The log format: `text` or `json`
    #[arg(long, value_name = "FORMAT", env = LogFormat::VARIABLE, default_value = "text")]
    log_format: LogFormat,
}

/// Where a process's log and spans go.
#[derive(Default)]
pub struct TelemetryConfig {
    pub format: LogFormat,
    traces: Option<(Receiver, f64, &'static str, String)>,
}

impl Monitoring {
    pub fn telemetry(&self, role: &'static str, name: &str) -> TelemetryConfig {
        let traces = |receiver| (receiver, self.trace_sample_ratio, role, name.to_owned());
        TelemetryConfig { format: self.log_format, traces: self.otlp_endpoint.clone().map(traces) }
    }

    /// Opens the port, if there is one. It is not ready until each of `roles` is.
    pub async fn listen(&self, roles: &[&'static str], setting: String) -> Result<Probes> {
        let probes = Probes::awaiting(roles);
        if let Some(address) = self.metrics_listen {
            let listener = TcpListener::bind(address).await;
            let listener =
                listener.with_context(|| format!("{setting}: cannot listen on {address}"))?;
            tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
            coppice_telemetry::start_metering();
            tokio::spawn(coppice_telemetry::serve(listener, probes.clone()));
        }
        Ok(probes)
    }
}

impl TelemetryConfig {
    /// Uses the log format of the worker that started this daemon.
    pub fn inherited() -> Self {
        Self { format: LogFormat::inherited(), traces: None }
    }

    /// Needs a runtime, if there are traces to send.
    pub fn start(self) -> Result<Option<Exporter>> {
        let export =
            |(to, ratio, role, name): (_, _, _, String)| Exporter::new(to, ratio, role, &name);
        let exporter = self.traces.map(export).transpose()?;
        coppice_telemetry::start(self.format, exporter.as_ref());
        Ok(exporter)
    }
}

fn ratio(text: &str) -> Result<f64> {
    let ratio = text.parse().unwrap_or(f64::NAN);
    ensure!((0.0..=1.0).contains(&ratio), "write a number from 0 to 1");
    Ok(ratio)
}

/// The probe for metrics that every node has, whatever its role.
pub struct Node {
    pub data_dir: PathBuf,
    pub identity: Option<Identity>,
}

#[async_trait]
impl Probe for Node {
    async fn measure(&self, scrape: &mut Scrape) {
        if let Some(valid) = self.identity.as_ref().map(Identity::validity) {
            let name = "coppice_certificate_issue_timestamp_seconds";
            scrape.time(name, "When the node's certificate was issued", valid.start);
            let name = "coppice_certificate_expiry_timestamp_seconds";
            scrape.time(name, "When the node's certificate expires", valid.end);
        }
        if let Ok(memory) = Meminfo::current() {
            scrape.gauge("coppice_memory_size_bytes", "Total host memory", memory.mem_total);
            if let Some(available) = memory.mem_available {
                scrape.gauge("coppice_memory_free_bytes", "Available host memory", available);
            }
        }
        let dir = self.data_dir.clone();
        if let Ok(Ok(disk)) = tokio::task::spawn_blocking(move || statvfs(&dir)).await {
            let (size, free) = (disk.blocks(), disk.blocks_available());
            let block = disk.fragment_size();
            let help = "The size of the data directory's filesystem";
            scrape.gauge("coppice_disk_size_bytes", help, size * block);
            let help = "Available space on the data directory's filesystem";
            scrape.gauge("coppice_disk_free_bytes", help, free * block);
        }
    }
}
