//! How many writes a second a group commits.

use std::time::Duration;

use anyhow::Result;

use super::{VALUE_BYTES, Work, etcd::Etcd, schedulers::Schedulers};
use crate::{
    figure::{Figure, Measurement, Target},
    sampling::scaled,
    servers::Servers,
};

/// How many callers write at once, and the least ratio to etcd that they must reach.
const LOADS: [(usize, f64); 3] = [(1, 1.0), (32, 1.5), (256, 1.5)];
const WARM_UP_CALLERS: usize = 32;

pub async fn against_etcd(_: &Servers) -> Result<Measurement> {
    let (rounds, time) = scaled((4, Duration::from_secs(3)), (1, Duration::from_secs(1)));
    let (schedulers, etcd) = (Schedulers::start().await?, Etcd::start().await?);
    Work::default().add(&schedulers, WARM_UP_CALLERS, time / 3).await?;
    Work::default().add(&etcd, WARM_UP_CALLERS, time / 3).await?;

    let (mut figures, mut elections) = (Vec::new(), [0, 0]);
    for (callers, ratio) in LOADS {
        let (mut ours, mut theirs) = (Work::default(), Work::default());
        for _ in 0..rounds {
            ours.add(&schedulers, callers, time).await?;
            theirs.add(&etcd, callers, time).await?;
        }
        figures.extend([
            Figure::new(format!("commits, {callers} at once"), "/s", ours.per_second())
                .with_baseline(theirs.per_second())
                .target(Target::RatioAtLeast(ratio)),
            Figure::new(format!("CPU for each, {callers} at once"), "µs", ours.cpu_micros_each())
                .with_baseline(theirs.cpu_micros_each()),
        ]);
        elections = [elections[0] + ours.elections, elections[1] + theirs.elections];
    }
    let [ours, theirs] = elections.map(|count| count as f64);
    figures.push(Figure::new("elections under this load", "", ours).target(Target::Under(1.0)));
    figures.push(Figure::new("elections in etcd", "", theirs));
    let method = format!(
        "Callers write {VALUE_BYTES}-byte values to the leader of three members, over one gRPC \
         connection, for {rounds} × {time:?} on each side in turn. Ours: setting a secret, which \
         is encrypted, with mutual TLS on every link. Baseline: a put in etcd, with no TLS. The \
         CPU is that of all three members."
    );
    Ok(Measurement { method, figures })
}
