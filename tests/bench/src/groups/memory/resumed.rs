//! A sandbox that was restored takes little more memory than one that never stopped.

use anyhow::Result;
use coppice_tests::{DevOptions, Guest, host::status_field};

use super::{page_cache, settle};
use crate::{
    figure::{Figure, Measurement, Target, mib},
    groups::workload,
    sampling::scaled,
    servers::{Servers, start_empty},
};

pub async fn against_running(_: &Servers) -> Result<Measurement> {
    // No other benchmark may have left pages of the template in the page cache.
    let (dev, count) = (start_empty(DevOptions::default().seeded()).await?, scaled(10, 2));
    let mut guests = Vec::new();
    for _ in 0..count {
        guests.push(dev.create(&workload::sandbox()).await?);
    }
    let running = run_python_and_measure(&guests).await?;
    for guest in &guests {
        guest.suspend().await?;
        guest.wait_released().await?;
        guest.resume().await?;
    }
    let resumed = run_python_and_measure(&guests).await?;
    dev.close().await?;

    let figure = |name: &str, of: fn(&HostMemory) -> u64| {
        Figure::new(name, "MiB", mib(of(&resumed))).with_baseline(mib(of(&running)))
    };
    Ok(Measurement {
        method: format!(
            "The VMMs of {count} sandboxes that were suspended, restored with standby off, and \
             then ran Python. Baseline: the same sandboxes before the suspend, after they ran \
             Python. The second figure is their anonymous memory, and every cached page of their \
             memory files, whether a VMM has touched it or not."
        ),
        figures: vec![
            figure("proportional set size", |it| it.pss).target(Target::RatioAtMost(1.1)),
            figure("with unmapped page cache", |it| it.anonymous + it.cached),
        ],
    })
}

/// In bytes, for all of the VMMs together.
struct HostMemory {
    pss: u64,
    anonymous: u64,
    cached: u64,
}

async fn run_python_and_measure(guests: &[Guest]) -> Result<HostMemory> {
    let mut vmms = Vec::new();
    for guest in guests {
        guest.sh("python3 -c 'import json; print(json.dumps({}))'").await?;
        vmms.push(guest.vm()?.vmm()?);
    }
    settle().await;
    let sum = |field: &str| -> Result<u64> {
        let each = vmms.iter().map(|vmm| status_field(&vmm.path("smaps_rollup"), field));
        each.map(|kib| Ok(kib?.parse::<u64>()? << 10)).sum()
    };
    let cached = page_cache::of_memory_files(&vmms)?;
    Ok(HostMemory { pss: sum("Pss")?, anonymous: sum("Anonymous")?, cached })
}
