//! Installing the S3 servers that the tests run.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{host, process::Run, tools};

/// The playbooks install the same release.
const SEAWEEDFS_VERSION: &str = "4.18";
const SEAWEEDFS_BUILD: &str = "hfc2019e_0";
const SEAWEEDFS_RELEASES: &str = "https://github.com/seaweedfs/seaweedfs/releases";
const MINIO: &str = "minio-server=2025.01.20.14.49.07=hbcca054_1";

pub const NO_MINIO: &str = "MinIO is not on the PATH, and only micromamba can still install it";

pub fn seaweedfs() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("COPPICE_TEST_SEAWEEDFS") {
        return Ok(path::absolute(chosen)?);
    }
    let package = format!("seaweedfs={SEAWEEDFS_VERSION}={SEAWEEDFS_BUILD}");
    let install = |dir: &Path| match host::find("micromamba") {
        Some(micromamba) => tools::from_conda(&micromamba, &package, dir),
        None => official_seaweedfs(&dir.join("bin")),
    };
    Ok(tools::once(&format!("seaweedfs-{SEAWEEDFS_VERSION}"), install)?.join("bin/weed"))
}

/// Its makers publish an MD5 beside each archive.
fn official_seaweedfs(dir: &Path) -> Result<()> {
    let url = format!("{SEAWEEDFS_RELEASES}/download/{SEAWEEDFS_VERSION}/linux_amd64.tar.gz");
    let (md5, archive) = (tools::published_digest(&format!("{url}.md5"))?, dir.join("release.tgz"));
    tools::curl(&url)?.args(["--create-dirs", "--output"]).arg(&archive).run()?;
    tools::verify_with("md5sum", &archive, &md5)?;
    Command::new("tar").current_dir(dir).args(["-xf", "release.tgz", "weed"]).run()?;
    Ok(fs::remove_file(archive)?)
}

/// MinIO is archived and its download is gone, but fleets still run it.
pub fn minio() -> Result<Option<PathBuf>> {
    if let Some(chosen) = env::var_os("COPPICE_TEST_MINIO") {
        return Ok(Some(path::absolute(chosen)?));
    }
    if let Some(found) = host::find("minio") {
        return Ok(Some(found));
    }
    let Some(micromamba) = host::find("micromamba") else { return Ok(None) };
    let dir = tools::once("minio", |dir| tools::from_conda(&micromamba, MINIO, dir))?;
    Ok(Some(dir.join("bin/minio")))
}
