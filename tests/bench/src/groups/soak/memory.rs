//! The memory of the processes that last the whole soak.

use std::time::Duration;

use anyhow::Result;
use coppice_mesh::Role;
use coppice_tests::fleet::Fleet;
use tokio::time::{Instant, sleep};

use super::is_never_killed;
use crate::figure::{Figure, Target, mib};

const INTERVAL: Duration = Duration::from_secs(2);

pub async fn watch(fleet: &Fleet, end: Instant) -> Result<Vec<Figure>> {
    let mut watched = Vec::new();
    for node in fleet.nodes().iter().filter(|node| is_never_killed(node)) {
        watched.push((node.role.name(), node.process()?, Vec::new()));
        if node.role == Role::Worker {
            watched.push(("pager", node.resources.pager_server()?, Vec::new()));
            watched.push(("egress", node.resources.daemon("egress")?, Vec::new()));
        }
    }
    while Instant::now() < end {
        for (_, process, readings) in &mut watched {
            readings.push(process.private_bytes()?);
        }
        sleep(INTERVAL).await;
    }
    let figure = |(name, _, mut readings): (&str, _, Vec<u64>)| {
        let third = readings.len() / 3;
        let mut median =
            |nth: usize| mib(*readings[nth * third..][..third].select_nth_unstable(third / 2).1);
        let figure =
            Figure::new(format!("memory, {name}"), "MiB", median(2)).with_baseline(median(1));
        figure.target(Target::RatioAtMost(1.1))
    };
    Ok(watched.into_iter().map(figure).collect())
}
