//! Installing E2B's SDKs at the versions that `tests/e2b` pins, and a Node that they support.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{host, process::Run, tools, workspace};

const NODE: &str = "22.22.3";
const PINS: [&str; 3] = ["requirements.txt", "package.json", "package-lock.json"];

/// A folder with `bin/python3`, `bin/node`, `python/` and `node_modules/`.
pub fn install() -> Result<PathBuf> {
    let (sources, mut pinned) = (sources(), DefaultHasher::new());
    for name in PINS {
        fs::read(sources.join(name))?.hash(&mut pinned);
    }
    let node = node()?.join("bin");
    tools::once(&format!("e2b-sdks-{:016x}", pinned.finish()), |dir| {
        for name in PINS {
            fs::copy(sources.join(name), dir.join(name))?;
        }
        let packages = ["--requirement", "requirements.txt", "--target", "python"];
        tools::pip("install")?.current_dir(dir).args(packages).run()?;
        npm_ci(&node, dir)?;

        // The one that pip chose wheels for, and not a shim that needs our environment.
        let python =
            Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).read()?;
        fs::create_dir(dir.join("bin"))?;
        symlink(python.trim(), dir.join("bin/python3"))?;
        Ok(symlink(node.join("node"), dir.join("bin/node"))?)
    })
}

/// A directory whose `node_modules/` holds Vite, which a test runs in a guest.
pub fn install_vite() -> Result<PathBuf> {
    let (sources, mut pinned) = (sources().join("vite"), DefaultHasher::new());
    fs::read(sources.join("package-lock.json"))?.hash(&mut pinned);
    let node = node()?.join("bin");
    tools::once(&format!("vite-{:016x}", pinned.finish()), |dir| {
        for name in ["package.json", "package-lock.json"] {
            fs::copy(sources.join(name), dir.join(name))?;
        }
        npm_ci(&node, dir)
    })
}

/// Installs what the lock file in `dir` pins, with the Node whose programs are in `node`.
fn npm_ci(node: &Path, dir: &Path) -> Result<()> {
    let path =
        env::join_paths([node.to_owned()].into_iter().chain(env::split_paths(&host::path())))?;
    let install = ["ci", "--silent", "--ignore-scripts", "--no-audit", "--no-fund"];
    Command::new(node.join("npm")).env("PATH", path).current_dir(dir).args(install).run()
}

/// Checks the form of the TypeScript and of the interpreter's JavaScript, and lints them.
pub fn lint() -> Result<()> {
    let dir = install()?;
    let biome = dir.join("node_modules/@biomejs/biome/bin/biome");
    let check = ["ci", "--error-on-warnings", "--config-path=.", ".", "../../worker/recipes"];
    Command::new(dir.join("bin/node")).arg(biome).args(check).current_dir(sources()).run()
}

fn sources() -> PathBuf {
    workspace::root().join("tests/e2b")
}

/// Debian's is too old for the SDK.
fn node() -> Result<PathBuf> {
    tools::once(&format!("node-{NODE}"), |dir| match host::find("micromamba") {
        Some(micromamba) => tools::from_conda(&micromamba, &format!("nodejs={NODE}"), dir),
        None => official_node(dir),
    })
}

fn official_node(dir: &Path) -> Result<()> {
    let (release, archive) =
        (format!("https://nodejs.org/dist/v{NODE}"), format!("node-v{NODE}-linux-x64.tar.gz"));
    let published = tools::curl(&format!("{release}/SHASUMS256.txt"))?.read()?;
    let sha256 = published.lines().find_map(|line| line.strip_suffix(&archive));
    let sha256 = sha256.with_context(|| format!("{release} has no {archive}"))?;
    tools::download(&format!("{release}/{archive}"), sha256.trim(), &dir.join(&archive))?;
    Command::new("tar").current_dir(dir).args(["-xf", &archive, "--strip-components=1"]).run()
}
