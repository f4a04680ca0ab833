//! What a network slot costs while its sandbox is idle.

use std::process;

use anyhow::{Context, Result};
use coppice_tests::host::{Process, status_field};
use coppice_worker::NetworkSlot;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{client_slot::open_sockets, gateway::Gateway, origin::Origin};
use crate::{
    figure::{Figure, Measurement, Target, mib},
    sampling::scaled,
    servers::Servers,
};

pub async fn slots(_: &Servers) -> Result<Measurement> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    let (origin, count) = (Origin::start()?, scaled(1000, 20));
    let gateway = Gateway::start(&origin).await?;
    let worker = Process::find(process::id()).context("this process is not in /proc")?;

    let (before, mut slots) = (worker.private_bytes()?, Vec::new());
    for index in 0..count {
        let slot = NetworkSlot::make().await?;
        gateway.attach(index.to_string(), open_sockets(&slot).await?).await?;
        slots.push(slot);
    }
    let in_worker = worker.private_bytes()?.saturating_sub(before);
    let in_gateway =
        status_field(&gateway.process()?.path("status"), "VmRSS")?.parse::<u64>()? << 10;
    Ok(Measurement {
        method: format!(
            "{count} network slots, each attached with a policy and a secret. All that the gateway \
             has resident, its code included, and the growth of the process that makes and holds \
             the slots with the worker's code. The kernel's own memory is not counted."
        ),
        figures: vec![
            Figure::new("the gateway", "MiB", mib(in_gateway)),
            Figure::new("with the worker's share", "MiB", mib(in_gateway + in_worker))
                .target(Target::Under(100.0)),
        ],
    })
}
