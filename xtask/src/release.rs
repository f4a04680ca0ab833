//! The release archive, and a build of the last release.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    process::Run,
    projects,
    root::Scratch,
    tools,
    workspace::{self, BinDir, Binaries, cargo},
};

/// The commit that users run, from which every upgrade must work.
const LAST_RELEASE: &str = "0043ee2";

pub const NAME: &str = concat!("coppice-", env!("CARGO_PKG_VERSION"), "-x86_64-linux");

/// Each shell, and the file name that it looks for.
const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "coppice.bash"), ("fish", "coppice.fish"), ("zsh", "_coppice")];

/// Builds the archive, with its checksum beside it.
pub fn archive() -> Result<PathBuf> {
    let console = projects::console()?;
    ensure!(console.join("index.html").is_file(), "there is no console in {}", console.display());
    let binary = Binaries::default().product()?.program("coppice")?;
    let dist = workspace::target().join("dist");
    let contents = dist.join(NAME);
    if contents.exists() {
        fs::remove_dir_all(&contents)?;
    }
    fs::create_dir_all(contents.join("completions"))?;
    fs::copy(&binary, contents.join("coppice"))?;
    for name in ["LICENSE", "README.md"] {
        fs::copy(workspace::root().join(name), contents.join(name))
            .with_context(|| format!("cannot copy {name}"))?;
    }
    // Only what git knows of, since an operator's secrets may lie beside an inventory there.
    let tracked = Command::new("git")
        .current_dir(workspace::root())
        .args(["ls-files", "-z", "ansible", "monitoring"])
        .read()?;
    for name in tracked.split_terminator('\0') {
        let copy = contents.join(name);
        fs::create_dir_all(copy.parent().expect("it is in a folder"))?;
        fs::copy(workspace::root().join(name), copy)?;
    }
    fs::create_dir(contents.join("sdk"))?;
    projects::package_sdks(&contents.join("sdk"))?;
    for (shell, name) in COMPLETIONS {
        let file = fs::File::create(contents.join("completions").join(name))?;
        Command::new(&binary).args(["completions", shell]).stdout(file).run()?;
    }

    let archive = format!("{NAME}.tar.gz");
    Command::new("tar")
        .current_dir(&dist)
        .args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "-czf", &archive, NAME])
        .run()?;
    fs::remove_dir_all(contents)?;
    let checksum = fs::File::create(dist.join(format!("{archive}.sha256")))?;
    Command::new("sha256sum").current_dir(&dist).arg(&archive).stdout(checksum).run()?;
    Ok(dist.join(archive))
}

/// Builds the last release from this repository's history, once.
pub fn build_last() -> Result<BinDir> {
    let dir = tools::once(&format!("coppice-{LAST_RELEASE}"), |dir| {
        let source = Scratch::new("last-release")?;
        let archive = source.path().join("source.tar");
        Command::new("git")
            .current_dir(workspace::root())
            .args(["archive", LAST_RELEASE, "--output"])
            .arg(&archive)
            .run()
            .context("the upgrade test needs a clone with the project's history")?;
        Command::new("tar").current_dir(source.path()).arg("-xf").arg(archive).run()?;
        // In our own target directory, cargo would take its crates for ours.
        cargo(&["build", "--locked", "--package", "coppice", "--target-dir", "target"])
            .current_dir(source.path())
            .env("CARGO_INCREMENTAL", "0")
            .run()?;
        fs::copy(source.path().join("target/debug/coppice"), dir.join("coppice"))?;
        Ok(())
    })?;
    Ok(BinDir(dir))
}
