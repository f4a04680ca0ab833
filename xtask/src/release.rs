//! The release archive, and proof that each way of installing Coppice gives one that works.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    dev::Dev,
    host::Vmm,
    process::Run,
    root::Scratch,
    tools,
    workspace::{self, BinDir, Binaries, cargo},
};

/// The commit that users run, from which every upgrade must work.
const LAST_RELEASE: &str = "0043ee2";

const NAME: &str = concat!("coppice-", env!("CARGO_PKG_VERSION"), "-x86_64-linux");

/// Each shell, and the file name that it looks for.
const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "coppice.bash"), ("fish", "coppice.fish"), ("zsh", "_coppice")];

/// Builds the archive, with its checksum beside it.
pub fn archive() -> Result<PathBuf> {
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

pub fn test_installs() -> Result<()> {
    let checkout = workspace::root().display();
    test_install("the release archive", unpack)?;
    test_install("a path", |dir| cargo_install(dir, &["--path", &format!("{checkout}/cli")]))?;
    test_install("git", |dir| {
        // Nothing of the checkout's build serves a clone, and what is tested is the packaging.
        cargo_install(dir, &["--debug", "--git", &format!("file://{checkout}"), "coppice"])
    })
}

fn test_install(source: &str, install: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<()> {
    eprintln!("Installing from {source}");
    let scratch = Scratch::new("install")?;
    let works = install(scratch.path()).and_then(|binary| {
        let mut dev = Dev::launch(&binary, Vmm::Qemu)?;
        dev.smoke_test()?;
        dev.stop()
    });
    works.with_context(|| format!("installing from {source}"))
}

fn unpack(dir: &Path) -> Result<PathBuf> {
    let archive = archive()?;
    Command::new("sha256sum")
        .current_dir(archive.parent().expect("it is in a folder"))
        .args(["--check", &format!("{NAME}.tar.gz.sha256")])
        .run()?;
    Command::new("tar").current_dir(dir).arg("-xf").arg(archive).run()?;
    Ok(dir.join(NAME).join("coppice"))
}

/// Runs outside the checkout as a user's would, but shares its compiled dependencies.
fn cargo_install(dir: &Path, source: &[&str]) -> Result<PathBuf> {
    let mut install = cargo(&["install", "--locked"]);
    install.current_dir(dir).args(source).arg("--root").arg(dir);
    install.arg("--target-dir").arg(workspace::target()).run()?;
    Ok(dir.join("bin/coppice"))
}
