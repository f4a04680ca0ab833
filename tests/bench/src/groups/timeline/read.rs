//! Reading one small file from a snapshot, with no VM.

use anyhow::{Result, ensure};
use coppice_client::{Source, api::CreateSandbox};
use coppice_tests::Dev;

use crate::{
    figure::{Figure, Measurement, Target, mib},
    sampling::{Times, samples, timed},
    servers::Servers,
};

const PATH: &str = "/root/project/src/main.py";
const CONTENT: &[u8] = b"print('hello')\n";
/// Recent changes are still in the journal, which a reader has to go through.
const WORK: &str = "mkdir -p /root/project/lib && cd /root/project/lib && \
    seq 100000 | split -l 100 -a 4";

pub async fn small_file(servers: &Servers) -> Result<Measurement> {
    let (dev, proxy) = (servers.dev_on_s3().await?, servers.s3().await?.proxy());
    let guest = dev.create(&CreateSandbox::default()).await?;
    guest.sh(WORK).await?;
    guest.write(PATH, CONTENT).await?;
    let snapshot = Source::snapshot(guest.snapshot().await?.id);

    let rounds = samples(15, 5);
    let resume_and_read = async || {
        guest.suspend().await?;
        timed(async {
            guest.resume().await?;
            read(dev, &Source::sandbox(guest.id())).await
        })
        .await
    };
    let read_new = async || {
        guest.write("/root/round", &rand::random::<[u8; 8]>()).await?;
        let new = Source::snapshot(guest.snapshot().await?.id);
        timed(read(dev, &new)).await
    };
    let first = Times::interleave(rounds, read_new, &resume_and_read).await?;
    let read_again = async || timed(read(dev, &snapshot)).await;
    let again = Times::interleave(rounds, read_again, &resume_and_read).await?;

    dev.api().delete_sandbox(&guest).await?;
    dev.stop_and_wipe_worker().await?;
    dev.ensure_running().await?;
    let before = proxy.traffic().downloaded;
    read(dev, &snapshot).await?;
    let fetched = mib(proxy.traffic().downloaded - before);

    let target = Target::RatioAtMost(0.25);
    Ok(Measurement {
        method: format!(
            "Reading a file of {} bytes through the API, from a snapshot of a sandbox that has \
             just made 1,000 files. The first read of a snapshot starts a reader process and \
             replays the journal, and later ones do neither. Baseline: restoring the suspended \
             sandbox on the same worker, with no standby VM, and reading the file there. {rounds} \
             samples each. The bytes are those of one read on a new worker, with HTTP headers.",
            CONTENT.len()
        ),
        figures: vec![
            first.figure("first read of a snapshot", 50).target(target),
            again.figure("later reads", 50).target(target),
            Figure::new("fetched with a cold cache", "MiB", fetched).target(Target::Under(2.0)),
        ],
    })
}

async fn read(dev: &Dev, source: &Source) -> Result<()> {
    let content = dev.api().read_file(source, PATH).await?.bytes().await?;
    ensure!(content == CONTENT, "{PATH} of {source:?} has other content");
    Ok(())
}
