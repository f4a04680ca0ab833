//! The operator's limits on a sandbox's disk, as its VMM reports them.

use std::fs;

use anyhow::{Context, Result};
use coppice_client::api::CreateSandbox;
use coppice_tests::{Dev, DevOptions, Guest, Settings};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use crate::test_env::{MEMORY_MIB, TestEnv};

cases! {
    the_default_limits_are_the_documented_ones.brief(),
    a_restored_sandbox_has_its_workers_limits_and_not_its_snapshots.alone().full(),
}

async fn the_default_limits_are_the_documented_ones(t: &TestEnv) -> Result<()> {
    assert_eq!(limits_of(&t.sandbox().await?).await?, (400 << 20, 102_400));
    Ok(())
}

async fn a_restored_sandbox_has_its_workers_limits_and_not_its_snapshots(
    _: &TestEnv,
) -> Result<()> {
    // The server reads its limits from this file at each start.
    let file = tempfile::NamedTempFile::new()?;
    let set = |mib: u32, iops: u32| {
        fs::write(&file, format!("export COPPICE_DISK_MIB_PER_S={mib} COPPICE_DISK_IOPS={iops}"))
    };
    let wrapper =
        ["sh", "-c", r#". "$0" && exec "$@""#, &file.path().to_string_lossy()].map(str::to_owned);
    set(50, 9000)?;
    let dev = Dev::start(DevOptions::default().seeded().wrapper(wrapper.into())).await?;
    let request = CreateSandbox::default().memory_mib(MEMORY_MIB);
    let guest = dev.create(&request).await?;
    assert_eq!(limits_of(&guest).await?, (50 << 20, 9000));

    guest.suspend().await?;
    dev.stop().await?;
    set(70, 0)?;
    dev.ensure_running().await?;
    guest.resume().await?;
    assert_eq!(limits_of(&guest).await?, (70 << 20, 0));
    assert_eq!(limits_of(&dev.create(&request).await?).await?, (70 << 20, 0));

    guest.sh("echo kept > /root/note && sync").await?;
    guest.suspend().await?;
    guest.resume_disk_only().await?;
    assert_eq!(limits_of(&guest).await?, (70 << 20, 0));
    assert_eq!(guest.sh("cat /root/note").await?, "kept");
    dev.close().await
}

/// The bytes and the operations that the guest's VMM allows each second, with 0 for no limit.
async fn limits_of(guest: &Guest) -> Result<(u64, u64)> {
    let socket = guest.vm()?.vmm()?.path("root/coppice-vmm.sock");
    if Settings::get().vmm == "firecracker" {
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).unix_socket(socket);
        let response = http.build()?.get("http://localhost/vm/config").send().await?;
        let config: Value = response.error_for_status()?.json().await?;
        let per_second = |name: &str| {
            let bucket = &config["drives"][0]["rate_limiter"][name];
            let (size, refill_ms) = (bucket["size"].as_u64(), bucket["refill_time"].as_u64());
            size.zip(refill_ms).map_or(0, |(size, refill_ms)| size * 1000 / refill_ms)
        };
        return Ok((per_second("bandwidth"), per_second("ops")));
    }
    let mut qmp = UnixStream::connect(socket).await?;
    qmp.write_all(br#"{"execute": "qmp_capabilities"}{"execute": "query-block", "id": "disks"}"#)
        .await?;
    let mut lines = BufReader::new(qmp).lines();
    loop {
        let line = lines.next_line().await?.context("QEMU hung up")?;
        let message: Value = serde_json::from_str(&line)?;
        if message["id"] == "disks" {
            let disk = &message["return"][0]["inserted"];
            return disk["bps"].as_u64().zip(disk["iops"].as_u64()).context(line);
        }
    }
}
