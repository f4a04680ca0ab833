//! Making the root filesystems that hold real TLS clients and Docker Engine. The tests that use
//! them have no route to a package archive.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::PathBuf,
};

use anyhow::Result;

use crate::{process::Run, root, tools, workspace};

/// Unlike Debian's builds, these bring their own CAs.
const WHEELS: [&str; 4] =
    ["deno==2.9.8", "grpcio==1.85.1", "typing_extensions==4.15.0", "uv==0.13.8"];

/// A folder with `docker.tar` and `tls-clients.tar`.
pub fn install() -> Result<PathBuf> {
    let (script, mut inputs) = (workspace::script("test-images.sh"), DefaultHasher::new());
    (fs::read(&script)?, WHEELS).hash(&mut inputs);
    tools::once(&format!("test-images-{:016x}", inputs.finish()), |dir| {
        let for_debian = ["--python-version", "3.11", "--no-compile", "--target", "wheels"];
        tools::pip("install")?.current_dir(dir).args(for_debian).args(WHEELS).run()?;
        // In a mount namespace of its own, no mount of the build can outlast it.
        let mut build = root::command("make the tests' root filesystems", &[], "unshare")?;
        build.args(["--mount", "bash"]).arg(&script).current_dir(dir).run()?;
        Ok(fs::remove_dir_all(dir.join("wheels"))?)
    })
}
