//! Installing E2B's SDKs, and the other packages that `tests/e2b` pins.

use std::{fs, os::unix::fs::symlink, path::PathBuf, process::Command};

use anyhow::Result;

use crate::{node::Node, process::Run, tools, workspace};

const PINS: [&str; 3] = ["requirements.txt", "package.json", "package-lock.json"];

/// A folder with `bin/python3`, `bin/node`, `python/` and `node_modules/`.
pub fn install() -> Result<PathBuf> {
    let (sources, node) = (sources(), Node::install()?);
    let pinned = tools::fingerprint(PINS.map(|name| sources.join(name)))?;
    tools::once(&format!("e2b-sdks-{pinned}"), |dir| {
        for name in PINS {
            fs::copy(sources.join(name), dir.join(name))?;
        }
        let packages = ["--requirement", "requirements.txt", "--target", "python"];
        tools::pip("install")?.current_dir(dir).args(packages).run()?;
        node.install_locked(dir)?;

        // The one that pip chose wheels for, and not a shim that needs our environment.
        let python =
            Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).read()?;
        fs::create_dir(dir.join("bin"))?;
        symlink(python.trim(), dir.join("bin/python3"))?;
        Ok(symlink(node.program(), dir.join("bin/node"))?)
    })
}

/// A directory whose `node_modules/` holds Vite, which a test runs in a guest.
pub fn install_vite() -> Result<PathBuf> {
    let (sources, node) = (sources().join("vite"), Node::install()?);
    let pinned = tools::fingerprint([sources.join("package-lock.json")])?;
    tools::once(&format!("vite-{pinned}"), |dir| {
        for name in ["package.json", "package-lock.json"] {
            fs::copy(sources.join(name), dir.join(name))?;
        }
        node.install_locked(dir)
    })
}

/// Biome is pinned with the SDKs, which spares a download of its own.
pub fn biome() -> Result<Command> {
    let dir = install()?;
    let mut biome = Command::new(dir.join("bin/node"));
    biome.arg(dir.join("node_modules/@biomejs/biome/bin/biome"));
    Ok(biome)
}

fn sources() -> PathBuf {
    workspace::root().join("tests/e2b")
}
