//! The process that serves volumes.

use std::fs;

use anyhow::Result;
use coppice_client::api::{CreateSandbox, SandboxFilter, VolumeMount};
use coppice_tests::{Dev, DevOptions, host::status_field, until};

use super::{
    mounts::{OpenFiles, new_volume},
    restarts::serves_again,
};
use crate::test_env::{MEMORY_MIB, TestEnv};

cases! {
    it_is_confined_and_a_new_one_takes_over_its_open_files.alone().full(),
}

async fn it_is_confined_and_a_new_one_takes_over_its_open_files(_: &TestEnv) -> Result<()> {
    // Each start has another pid, and so another setting for the server.
    let wrapper = ["sh", "-c", r#"COPPICE_VOLUME_CACHE_MIB=$$ exec "$@""#, "sh"].map(str::to_owned);
    let options = DevOptions::default().seeded().env("AWS_SECRET_ACCESS_KEY", "the-buckets-key");
    let dev = Dev::start(options.wrapper(wrapper.into())).await?;
    assert!(dev.volume_server().is_err(), "it runs although nothing uses a volume");
    let volume = new_volume(&dev.api()).await?;
    let request = CreateSandbox::default().memory_mib(MEMORY_MIB);
    let guest = dev.create(&request.volume(VolumeMount::new(&volume, "/data"))).await?;
    let mut files = OpenFiles::new(&guest, &volume).await?;

    let old = dev.volume_server()?;
    let status = |name| status_field(&old.path("status"), name);
    assert!(status("Uid")?.parse::<u32>()? > 1 << 30 && status("Gid")? == status("Uid")?);
    assert_eq!([status("CapPrm")?, status("CapEff")?], ["0000000000000000"; 2]);
    assert_eq!([status("NoNewPrivs")?, status("Seccomp")?], ["1", "2"]);
    assert!(!fs::read_to_string(old.path("environ"))?.contains("the-buckets-key"));

    dev.kill().await?;
    dev.ensure_running().await?;
    until("the old server to be replaced", async || Ok(!old.is_alive())).await?;
    serves_again(&guest).await?;
    files.check(&guest).await?;
    dev.delete_all(&SandboxFilter::default()).await?;
    dev.close().await
}
