//! A volume of a million files against one of a thousand.

use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_client::{
    Client, Source,
    api::{CreateSandbox, CreateVolume, VolumeMount},
};
use coppice_proto::volumes::{Create, ROOT_INODE};
use coppice_volume::testing::MemoryVolume;
use nix::libc::S_IFREG;

use super::{STORE_DELAY, distant_store, host_mount::WorkerView};
use crate::{
    figure::{Measurement, Target},
    sampling::{Times, samples, scaled, timed},
    servers::Servers,
};

const FEW: u32 = 1000;
const FILES_PER_ARCHIVE: u32 = 50_000;
const TARGET: Target = Target::RatioAtMost(1.25);

fn many() -> u32 {
    scaled(1_000_000, 5000)
}

/// The API's calls. A copy starts no VM, so only the create is emulated.
pub async fn copy_and_create(servers: &Servers) -> Result<Measurement> {
    distant_store(servers).await?;
    let api = servers.dev_on_s3().await?.api();
    for (name, count) in [("many", many()), ("few", FEW)] {
        upload_files(&api, name, count).await?;
    }
    let copy = async |from: &str| {
        let time =
            timed(async { Ok(api.create_volume(&CreateVolume::new("copy").from(from)).await?) });
        let time = time.await?;
        api.delete_volume("copy").await?;
        Ok(time)
    };
    let create = async |volume: &str| {
        let request = CreateSandbox::default().volume(VolumeMount::new(volume, "/data"));
        let (start, sandbox) = (Instant::now(), api.create_sandbox(&request).await?);
        let time = start.elapsed();
        api.delete_sandbox(&sandbox.id).await?;
        Ok(time)
    };
    let copies = Times::interleave(samples(30, 4), || copy("many"), || copy("few")).await?;
    let creates = Times::interleave(samples(20, 4), || create("many"), || create("few")).await?;
    Ok(Measurement {
        method: format!(
            "Through the API of `coppice dev`, on SeaweedFS with {STORE_DELAY:?} added to each \
             request. The volume has {} empty files in one directory. Baseline: one with {FEW}.",
            many()
        ),
        figures: vec![
            copies.figure("copy", 50).target(TARGET),
            creates.figure("create with the mount", 50).target(TARGET),
        ],
    })
}

/// All that a mount adds to a create, on the host, where no emulated guest can hide it.
pub async fn mount(servers: &Servers) -> Result<Measurement> {
    let s3 = distant_store(servers).await?;
    let volumes = [MemoryVolume::new(), MemoryVolume::new()];
    for (volume, count) in volumes.iter().zip([many(), FEW]) {
        make_files(&WorkerView::new(s3, volume)?, count).await?;
    }
    let cold = async |volume: &MemoryVolume, file: Option<&str>| -> Result<Duration> {
        let worker = WorkerView::new(s3, volume)?;
        let (start, mount) = (Instant::now(), worker.mount().await?);
        if let Some(file) = file {
            tokio::fs::metadata(mount.path().join(file)).await?;
        }
        Ok(start.elapsed())
    };
    let [large, small] = &volumes;
    let measure = async |file| {
        Times::interleave(samples(30, 4), || cold(large, file), || cold(small, file)).await
    };
    Ok(Measurement {
        method: format!(
            "The guest's FUSE code mounts a volume on the host, with nothing cached, from SeaweedFS \
             with {STORE_DELAY:?} added to each request. The volume has {} empty files in one \
             directory. Baseline: one with {FEW}.",
            many()
        ),
        figures: vec![
            measure(None).await?.figure("mount", 50).target(TARGET),
            measure(Some("500")).await?.figure("mount and a first stat", 50),
        ],
    })
}

async fn upload_files(api: &Client, name: &str, count: u32) -> Result<()> {
    api.create_volume(&CreateVolume::new(name)).await?;
    for first in (0..count).step_by(FILES_PER_ARCHIVE as usize) {
        let mut archive = tar::Builder::new(Vec::new());
        for number in first..count.min(first + FILES_PER_ARCHIVE) {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            header.set_size(0);
            archive.append_data(&mut header, number.to_string(), &[][..])?;
        }
        api.write_archive(Source::volume(name), "/", archive.into_inner()?).await?;
    }
    Ok(())
}

async fn make_files(worker: &WorkerView, count: u32) -> Result<()> {
    let client = coppice_volume::Client::new(worker.volume.session().await);
    for number in 0..count {
        let (name, mode) = (number.to_string().into(), S_IFREG | 0o644);
        client.create(Create { parent: ROOT_INODE, name, mode, ..Create::default() }).await?;
    }
    Ok(client.sync().await?)
}
