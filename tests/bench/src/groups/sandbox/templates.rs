//! What a rebuild costs, and whether a create's time follows its template's size.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coppice_client::api::CreateSandbox;
use coppice_tests::{Dev, images::ImageBuilder};

use crate::{
    figure::{Figure, Measurement, Target},
    groups::first_command::{discard, time_first_output},
    sampling::{Times, scaled, timed},
    servers::Servers,
};

const DOCKERFILE: &str = "FROM template://base
COPY app /app
RUN python3 -m compileall -q /app
CMD python3 -m http.server
";

async fn build(dev: &Dev, arguments: &[&str]) -> Result<Duration> {
    timed(async {
        let output = dev.cli(&[&["template", "build"], arguments].concat()).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    })
    .await
}

pub async fn rebuild(servers: &Servers) -> Result<Measurement> {
    let (dev, images, rounds) = (servers.dev().await?, ImageBuilder::new()?, scaled(3, 1));
    images.write("Dockerfile", DOCKERFILE)?;
    images
        .sh("mkdir app; for n in $(seq 200); do echo \"n = $n\" > app/m$n.py; done
             head -c 16M /dev/urandom > app/data")
        .await?;
    let again = ["rebuilt", &images.arg(""), "--ready-port", "8000"];
    let first = async || {
        _ = dev.api().delete_template("rebuilt").await;
        dev.api().clear_build_cache().await?;
        build(dev, &again).await
    };
    let times = Times::interleave(rounds, async || build(dev, &again).await, first).await?;
    Ok(Measurement {
        method: format!(
            "`coppice template build` with nothing changed: on `base`, a COPY of 200 files and 16 \
             MiB, a RUN, and a server with a readiness check. Baseline: the same with no earlier \
             version and an empty cache. {rounds} samples each."
        ),
        figures: vec![times.figure("rebuild", 50).target(Target::RatioUnder(0.05))],
    })
}

pub async fn create_from_large(servers: &Servers) -> Result<Measurement> {
    let (dev, images, rounds) = (servers.dev().await?, ImageBuilder::new()?, scaled(50, 2));
    let mut figures = Vec::new();
    for (name, mib) in [("large", scaled(2048, 20)), ("small", scaled(200, 2))] {
        let image = format!(
            "rm -rf root; busybox_root root; head -c {mib}M /dev/urandom > root/data
             tar -C root -cf layer .; rm -r root; saved image layer; rm layer"
        );
        images.sh(&image).await?;
        let time = build(dev, &[name, "--archive", &images.arg("image")]).await?;
        figures.push(Figure::new(format!("building the {name} one"), "s", time.as_secs_f64()));
    }
    let sample = async |template: &str| {
        let start = Instant::now();
        let guest = dev.create(&CreateSandbox::default().template(template)).await?;
        let time = time_first_output(dev, &guest, start).await?;
        discard(dev, &guest).await.map(|()| time)
    };
    let times =
        Times::interleave(rounds, async || sample("large").await, async || sample("small").await);
    figures.insert(
        0,
        times.await?.figure("create to first output", 50).target(Target::RatioAtMost(1.25)),
    );
    Ok(Measurement {
        method: format!(
            "From the create request to the first output of `echo`, for an image of BusyBox and \
             2 GiB of random bytes. Baseline: the same with 200 MiB. {rounds} samples each."
        ),
        figures,
    })
}
