//! What it costs to sync an upload before it is answered.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_mesh::{Callee, Dialer};
use coppice_proto::{
    Call,
    agent::{
        Done, Upload,
        upload::{Part, Target as UploadTarget},
        workspace_client::WorkspaceClient,
    },
    limits::CHUNK_BYTES,
};
use coppice_tests::{Dev, Guest};
use futures::{TryStreamExt, stream};

use crate::{
    figure::{Measurement, Target},
    groups::first_command::plain_sandbox,
    sampling::{Times, scaled, timed},
    servers::Servers,
};

const FILES: usize = 1000;
const FILE_BYTES: usize = 1024;
const DIRTY_MIB: u32 = 24;

pub async fn synced(servers: &Servers) -> Result<Measurement> {
    let (dev, rounds) = (servers.dev().await?, scaled(21, 1));
    let (guest, tar) = (dev.create(&plain_sandbox()).await?, archive()?);
    let unpack = async |sync| {
        guest.sh("rm -rf /work; sync").await?;
        unpack(dev, &guest, &tar, sync).await
    };
    let archives =
        Times::interleave(rounds, async || unpack(true).await, async || unpack(false).await)
            .await?;

    let write_beside = async |dirty_mib| {
        let build =
            format!("rm -f /root/build; sync; head -c {dirty_mib}M /dev/zero > /root/build");
        guest.sh(&build).await?;
        timed(guest.write("/root/source", &[b'x'; FILE_BYTES])).await
    };
    let (busy, quiet) = (async || write_beside(DIRTY_MIB).await, async || write_beside(0).await);
    let files = Times::interleave(rounds, busy, quiet).await?;

    Ok(Measurement {
        method: format!(
            "An archive of {FILES} files of {FILE_BYTES} bytes, sent to the worker. Baseline: the \
             same call with its sync turned off. Then one such file through the API, just after a \
             command wrote {DIRTY_MIB} MiB. Baseline: after it wrote nothing. {rounds} samples each."
        ),
        figures: vec![
            archives.figure("an archive of small files", 50).target(Target::RatioAtMost(1.2)),
            files.figure("a file beside unsynced data", 50),
        ],
    })
}

fn archive() -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for n in 0..FILES {
        let mut header = tar::Header::new_gnu();
        header.set_size(FILE_BYTES as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, format!("src/{}/{n}.txt", n / 20), &[b'x'; FILE_BYTES][..])?;
    }
    Ok(tar.into_inner()?)
}

/// The API has no way to skip the sync, so this calls the worker as a gateway does.
async fn unpack(dev: &Dev, guest: &Guest, tar: &[u8], sync: bool) -> Result<Duration> {
    let sockets = dev.pager()?.argument("--runtime-dir").context("the pager has no folder")?;
    let endpoint = format!("unix://{sockets}/worker.sock");
    let mut worker =
        WorkspaceClient::new(Dialer::default().link(&endpoint, Callee::Worker("dev"))?);
    let folder = guest.vm()?.dir.to_string_lossy().into_owned();
    let call = Call {
        tenant: "default".into(),
        sandbox: guest.id().into(),
        epoch: folder.rsplit('-').next().unwrap_or_default().parse()?,
        sync: Some(sync),
        ..Call::default()
    };
    let mut parts = vec![Part::Target(UploadTarget { path: "/work".into(), ..Default::default() })];
    parts.extend(tar.chunks(CHUNK_BYTES).map(|piece| Part::Data(piece.to_vec().into())));
    parts.push(Part::End(Done {}));
    let request = call.request(stream::iter(parts.into_iter().map(|it| Upload { part: Some(it) })));
    timed(async {
        let answers: Vec<_> =
            worker.write_archive(request).await?.into_inner().try_collect().await?;
        ensure!(answers.len() == 2, "the upload had {} answers", answers.len());
        Ok(())
    })
    .await
}
