//! Coppice's benchmarks: each figure beside its baseline, from the same run on the same machine.
//!
//! Run it as root, with the settings that [`coppice_tests`] lists. `COPPICE_BENCH_QUICK=1` takes
//! few samples of little data, which shows that the benchmarks work and nothing else.

mod bare;
mod earlier;
mod figure;
mod groups;
mod report;
mod sampling;
mod servers;

use std::{env, path::PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Parser;
use coppice_tests::Settings;
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
};

use self::{groups::Bench, report::Report, servers::Servers};

/// Measures Coppice against its baselines. It fails if a benchmark cannot run, not on a miss.
#[derive(Parser)]
struct Args {
    /// Groups, or GROUP/BENCH for single benchmarks, separated by commas [default: all]
    names: Option<String>,
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let benches = groups::select(args.names.as_deref())?;
    Settings::load()?.check_host()?;
    let direct = env::var("NO_PROXY").or_else(|_| env::var("no_proxy")).unwrap_or_default();
    // SAFETY: There is no other thread yet.
    unsafe { env::set_var("NO_PROXY", format!("127.0.0.1,{direct}")) };

    let mut report = Report::begin()?;
    let outcome = Runtime::new()?.block_on(async {
        // Dropping the run clears its VMs and servers away.
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            outcome = run(&benches, &mut report) => outcome,
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
        }
    });
    report.end(args.json.as_deref())?;
    outcome
}

async fn run(benches: &[&Bench], report: &mut Report) -> Result<()> {
    let mut failed = Vec::new();
    for group in benches.chunk_by(|a, b| a.group() == b.group()) {
        let mut servers = Servers::default();
        for bench in group {
            match (bench.run)(&servers).await {
                Ok(measurement) => {
                    report.add(bench, measurement);
                    servers.clear().await?;
                }
                Err(error) => {
                    eprintln!("\n{} failed: {error:?}\n{}", bench.name, servers.log_tail());
                    failed.push(bench.name);
                    servers = Servers::default();
                }
            }
        }
        servers.close().await?;
    }
    ensure!(failed.is_empty(), "these could not be measured: {}", failed.join(", "));
    Ok(())
}
