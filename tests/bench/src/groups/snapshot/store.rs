//! The chunk store by itself, with no VM.

use std::{env, ffi::OsStr, path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use coppice_storage::{DataKey, ImageRef, PAGE_SIZE, Store};
use coppice_tests::S3Server;
use tokio::process::Command;

use super::uploaded_by;
use crate::{
    figure::{Figure, MIB, Measurement, Target, mib},
    groups::random_file::RandomFile,
    sampling::{Times, scaled, timed},
    servers::{Servers, store_config},
};

pub async fn one_page(servers: &Servers) -> Result<Measurement> {
    const TRIES: usize = 20;
    let (s3, key, extents) = (servers.s3().await?, DataKey::generate(), scaled(100_000, 2000));
    let store = Store::open(store_config(s3, s3.proxy().address(), "extents"))?;
    let page = |number: u64| number * PAGE_SIZE..(number + 1) * PAGE_SIZE;

    // Every other page, so that no two can merge.
    let ranges: Vec<_> = (0..extents).map(|extent| page(2 * extent)).collect();
    let zeros = ImageRef::zeros(2 * extents * PAGE_SIZE);
    let file = RandomFile::new(zeros.len())?;
    let image = file.store_over(&zeros, &ranges, &store, &key).await?;

    let mut most = 0;
    for _ in 0..TRIES {
        let change = [page(2 * rand::random_range(0..extents) + 1)];
        most = most.max(uploaded_by(s3, file.store_over(&image, &change, &store, &key)).await?);
    }
    let figure = Figure::new("uploaded for one page", "KiB", most as f64 / 1024.0);
    Ok(Measurement {
        method: format!(
            "Bytes that reach the S3 server when one page changes in an image of {extents} \
             extents of data; the most of {TRIES} pages. Baseline: the page."
        ),
        figures: vec![figure.with_baseline(PAGE_SIZE as f64 / 1024.0).target(Target::Under(128.0))],
    })
}

pub async fn against_restic(servers: &Servers) -> Result<Measurement> {
    let (s3, bytes, rounds) = (servers.s3().await?, scaled(1024, 16) * MIB, scaled(3, 1));
    let (file, home) = (RandomFile::new(bytes)?, tempfile::tempdir()?);
    let fresh_prefix = || format!("store-{:016x}", rand::random::<u64>());
    let ours = async || {
        let config = store_config(s3, s3.address(), &fresh_prefix());
        timed(async { file.store(&Store::open(config)?, &DataKey::generate()).await }).await
    };
    let baseline = async || {
        let restic = Restic { s3, prefix: fresh_prefix(), home: home.path() };
        restic.run(&["init".as_ref()]).await?;
        timed(restic.run(&["backup".as_ref(), file.path().as_ref()])).await
    };
    let times = Times::interleave(rounds, ours, baseline).await?;
    let [ours, restic] = times.percentile(50).map(|time| mib(bytes) / time.as_secs_f64());
    let figure = Figure::new("speed of storing, p50", "MiB/s", ours).with_baseline(restic);
    Ok(Measurement {
        method: format!(
            "Storing a file of {} MiB of random bytes. Baseline: `restic backup` of the same file \
             to a fresh repository on the same server, without its `init`. {rounds} samples each.",
            bytes / MIB
        ),
        figures: vec![figure.target(Target::RatioAtLeast(2.0))],
    })
}

struct Restic<'a> {
    s3: &'a S3Server,
    prefix: String,
    home: &'a Path,
}

impl Restic<'_> {
    async fn run(&self, args: &[&OsStr]) -> Result<()> {
        let Self { s3, prefix, home } = self;
        let (address, (user, password)) = (s3.address(), s3.credentials());
        let output = Command::new("restic")
            .args(["--quiet", "--repo", &format!("s3:http://{address}/{}/{prefix}", s3.bucket())])
            .args(args)
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", home)
            .envs([("AWS_ACCESS_KEY_ID", user), ("AWS_SECRET_ACCESS_KEY", password)])
            .env("RESTIC_PASSWORD", password)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
            .context("running restic; install it")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "restic {args:?} failed: {complaint}");
        Ok(())
    }
}
