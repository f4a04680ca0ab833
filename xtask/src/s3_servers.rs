//! Installing the S3 servers that the tests run, from conda-forge's packages.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{host, process::Run, tools};

const CHANNEL: &str = "https://conda.anaconda.org/conda-forge/linux-64";
const ARCHIVE: &str = "package.conda";

/// A package whose program needs no other package.
struct Package {
    name: &'static str,
    sha256: &'static str,
    program: &'static str,
    /// Names a program to use in its place.
    variable: &'static str,
}

const SEAWEEDFS: Package = Package {
    name: "seaweedfs-4.18-hfc2019e_0",
    sha256: "9267bfd6eaa3b3c0fd8278f28cca98b8f63c8593b1ab02b309aad26043445288",
    program: "bin/weed",
    variable: "COPPICE_TEST_SEAWEEDFS",
};

/// MinIO is archived, but fleets still run it.
const MINIO: Package = Package {
    name: "minio-server-2025.01.20.14.49.07-hbcca054_1",
    sha256: "64ec235861580506d91aea596e7459afe2587322567246a35b247318606db43b",
    program: "bin/minio",
    variable: "COPPICE_TEST_MINIO",
};

pub fn seaweedfs() -> Result<PathBuf> {
    SEAWEEDFS.program()
}

/// The package as the playbooks would download it. They verify it with their own checksum.
pub fn seaweedfs_package() -> Result<PathBuf> {
    Ok(SEAWEEDFS.install()?.join(ARCHIVE))
}

pub fn minio() -> Result<PathBuf> {
    MINIO.program()
}

impl Package {
    fn program(&self) -> Result<PathBuf> {
        match env::var_os(self.variable) {
            Some(chosen) => Ok(path::absolute(chosen)?),
            None => Ok(self.install()?.join(self.program)),
        }
    }

    fn install(&self) -> Result<PathBuf> {
        tools::once(self.name, |dir| {
            tools::packages(&[tools::UNZIP, tools::ZSTD])?;
            self.download(dir)?;
            // A package is a zip file, in which a tar file holds the programs.
            let tar = format!("pkg-{}.tar.zst", self.name);
            Command::new("unzip").current_dir(dir).args(["-q", ARCHIVE, &tar]).run()?;
            Command::new("tar").current_dir(dir).args(["-xf", &tar, self.program]).run()?;
            Ok(fs::remove_file(dir.join(tar))?)
        })
    }

    /// It prefers micromamba, which knows the user's mirror of conda-forge.
    fn download(&self, dir: &Path) -> Result<()> {
        let (file, archive) = (format!("{}.conda", self.name), dir.join(ARCHIVE));
        let url = format!("{CHANNEL}/{file}");
        let Some(micromamba) = host::find("micromamba") else {
            return tools::download(&url, self.sha256, &archive);
        };
        let scratch = dir.join("conda");
        Command::new(micromamba)
            .env("CONDA_PKGS_DIRS", scratch.join("packages"))
            .args(["create", "--yes", "--quiet", "--download-only", &url, "--prefix"])
            .arg(scratch.join("prefix"))
            .run()?;
        let found = Command::new("find").arg(&scratch).args(["-name", &file]).read()?;
        fs::rename(found.trim(), &archive)?;
        fs::remove_dir_all(scratch)?;
        tools::verify(&archive, self.sha256)
    }
}
