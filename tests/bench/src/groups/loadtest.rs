//! How well the costs behind a capacity plan predict a load that has not been run.

use std::fs;

use anyhow::{Result, ensure};
use coppice_loadtest::{
    plan::{self, Costs},
    report::Report,
};
use coppice_tests::Dev;
use tempfile::TempDir;

use crate::{
    figure::{Figure, Measurement, mib},
    sampling::scaled,
    servers::Servers,
};

/// Arrivals a second, and the seconds that each idles. Two slow cores can carry both.
const KNOWN: (f64, u32) = (0.075, 10);
const UNKNOWN: (f64, u32) = (0.15, 20);

pub async fn prediction(servers: &Servers) -> Result<Measurement> {
    let (dev, proxy) = (servers.dev_on_s3().await?, servers.s3().await?.proxy());
    let seconds = scaled(200, 15);
    let earlier = run(dev, KNOWN, seconds).await?;
    let before = proxy.traffic().uploaded;
    let later = run(dev, UNKNOWN, seconds).await?;
    let uploaded = mib(proxy.traffic().uploaded - before);

    let checked = plan::check(&earlier, &later).into_iter();
    let mut figures = Vec::from_iter(
        checked.map(|it| Figure::new(it.figure, it.unit, it.predicted).with_baseline(it.measured)),
    );
    let predicted = Costs::of(&earlier).uploaded_bytes * later.main_stage().arrivals as f64;
    figures.push(
        Figure::new("received by the bucket", "MiB", predicted / 1_048_576.0)
            .with_baseline(uploaded),
    );
    Ok(Measurement {
        method: format!(
            "The `agent` scenario for {seconds} s at {} a second, idling {} s, predicts it at {} a \
             second, idling {} s. Ours is the prediction, and the baseline what that run then \
             measured, or what the bucket's server counted. A figure that either run could not \
             measure is left out.",
            KNOWN.0, KNOWN.1, UNKNOWN.0, UNKNOWN.1
        ),
        figures,
    })
}

async fn run(dev: &Dev, (rate, idle_s): (f64, u32), seconds: u32) -> Result<Report> {
    let folder = TempDir::new()?;
    let agent = String::from_utf8(dev.cli(&["loadtest", "show", "agent"]).output().await?.stdout)?;
    let text = agent.replacen("time = \"5s\"", &format!("time = {idle_s}"), 1);
    ensure!(text != agent, "the agent scenario no longer idles for 5 s");
    fs::write(folder.path().join("agent.toml"), text)?;
    let line = format!("loadtest run agent.toml --rate {rate} --duration {seconds} --out . --json");
    let output = dev.cli(&Vec::from_iter(line.split(' '))).current_dir(&folder).output().await?;
    ensure!(output.status.success(), "{line}: {output:?}");
    Report::from_json(str::from_utf8(&output.stdout)?)
}
