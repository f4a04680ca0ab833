//! Memory that a guest no longer needs returns to the host.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::{private_guest_bytes, settle};
use crate::{
    figure::{Figure, Measurement, Target, mib},
    groups::workload::{self, SMALLEST_MIB, Workload, size_mib},
    sampling::scaled,
    servers::Servers,
};

pub async fn freed(servers: &Servers) -> Result<Measurement> {
    measure(servers, Workload::Memory, "fills and frees memory", 10, 16.0).await
}

pub async fn page_cache(servers: &Servers) -> Result<Measurement> {
    measure(servers, Workload::Template, "reads the template's files", 60, 32.0).await
}

async fn measure(
    servers: &Servers,
    workload: Workload,
    work: &str,
    wait_s: u64,
    limit_mib: f64,
) -> Result<Measurement> {
    let guest = servers.dev().await?.create(&workload::sandbox()).await?;
    let (vmm, wait_s) = (guest.vm()?.vmm()?, scaled(wait_s, 1));
    // Python's own files are then in the guest's page cache both before and after.
    workload.run(&guest, SMALLEST_MIB).await?;
    settle().await;
    let before = mib(private_guest_bytes(vmm)?);
    let figure = |name: String| -> Result<Figure> {
        Ok(Figure::new(name, "MiB", mib(private_guest_bytes(vmm)?)).with_baseline(before))
    };

    let holding = workload.hold(&guest, size_mib()).await?;
    let peak = figure("private memory at the peak".into())?;
    holding.exit().await?;
    sleep(Duration::from_secs(wait_s)).await;
    let after = figure(format!("private memory {wait_s} s later"))?;
    Ok(Measurement {
        method: format!(
            "The guest's private memory on the host, when Python {work} ({} MiB) and the sandbox then \
             idles. Baseline: the same before, after a first run on {SMALLEST_MIB} MiB.",
            size_mib()
        ),
        figures: vec![peak, after.target(Target::ExcessUnder(limit_mib))],
    })
}
