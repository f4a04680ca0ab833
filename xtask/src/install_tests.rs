//! Proof that each way of installing Coppice and its SDKs gives something that works.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    dev::Dev,
    host::Vmm,
    node::Node,
    process::Run,
    projects, release,
    root::Scratch,
    tools,
    workspace::{self, cargo},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const OLDEST_PYTHON: &str = "3.10";

/// What `/console/` holds when the console was built, and when it was not.
const CONSOLE: &str = r#"<script type="module""#;
const CONSOLE_ADVICE: &str = "npm";

const PYTHON_PROGRAM: &str = r#"
from coppice import Sandbox
with Sandbox.create() as box:
    print(box.run("uname").stdout, end="")
"#;
const JAVASCRIPT_PROGRAM: &str = r#"
import { Sandbox } from "@coppice/sdk";
const box = await Sandbox.create();
process.stdout.write((await box.run("uname")).stdout);
await box.delete();
"#;

pub fn run() -> Result<()> {
    let checkout = workspace::root().display();
    test("the release archive", |dir| {
        let contents = unpack(dir)?;
        let sdk = |name| format!("{}/sdk/{name}", contents.display());
        try_product(&contents.join("coppice"), CONSOLE, |dev| {
            try_python_sdk(dev, &sdk(format!("coppice-{VERSION}-py3-none-any.whl")))?;
            try_typescript_sdk(dev, &sdk(format!("coppice-sdk-{VERSION}.tgz")))
        })
    })?;
    test("a path, with npm", |dir| {
        let mut install = cargo_install(dir, &["--path", &format!("{checkout}/cli")]);
        install.arg("--target-dir").arg(workspace::target());
        install.env("PATH", Node::install()?.path()?).run()?;
        try_product(&dir.join("bin/coppice"), CONSOLE, |_| Ok(()))
    })?;
    test("git, without npm", |dir| {
        // A clone cannot share the checkout's target directory, where Cargo may take another
        // commit's generated code for current. A debug build is enough to test the packaging.
        let source = ["--debug", "--git", &format!("file://{checkout}"), "coppice"];
        cargo_install(dir, &source).env("NPM", dir.join("missing")).run()?;
        try_product(&dir.join("bin/coppice"), CONSOLE_ADVICE, |dev| {
            try_python_sdk(dev, &format!("git+file://{checkout}#subdirectory=sdk/python"))?;
            try_typescript_sdk(dev, &format!("git+file://{checkout}"))
        })
    })
}

fn test(source: &str, install_in: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    eprintln!("Installing from {source}");
    install_in(Scratch::new("install")?.path()).with_context(|| format!("installing from {source}"))
}

/// Returns the directory of the archive's contents.
fn unpack(dir: &Path) -> Result<PathBuf> {
    let archive = release::archive()?;
    Command::new("sha256sum")
        .current_dir(archive.parent().expect("it is in a folder"))
        .args(["--check", &format!("{}.tar.gz.sha256", release::NAME)])
        .run()?;
    Command::new("tar").current_dir(dir).arg("-xf").arg(archive).run()?;
    Ok(dir.join(release::NAME))
}

/// Runs outside the checkout as a user's would.
fn cargo_install(dir: &Path, source: &[&str]) -> Command {
    let mut install = cargo(&["install", "--locked"]);
    install.current_dir(dir).args(source).arg("--root").arg(dir).env_remove(projects::CONSOLE_DIR);
    install
}

/// Runs a sandbox, looks for `console_text` on the console's page, and then runs `more`.
fn try_product(
    binary: &Path,
    console_text: &str,
    more: impl FnOnce(&Dev) -> Result<()>,
) -> Result<()> {
    let mut dev = Dev::launch(binary, Vmm::Qemu)?;
    dev.smoke_test()?;
    let mut curl = tools::curl(&format!("{}/console/", dev.url()?))?;
    let page = curl.args(["--compressed", "--noproxy", "*"]).read()?;
    ensure!(page.contains(console_text), "the console's page lacks {console_text:?}:\n{page}");
    more(&dev)?;
    dev.stop()
}

/// Runs a sandbox with the installed package, and then the SDK's unit tests.
fn try_python_sdk(dev: &Dev, package: &str) -> Result<()> {
    let base = tools::python(OLDEST_PYTHON)?;
    let (environment, sdk) = (dev.scratch().join("venv"), workspace::root().join("sdk/python"));
    let python = environment.join("bin/python");
    // Alone at first, to show that the package declares all that it needs.
    tools::pip_in_environment(&base, &environment)?.arg(package).run()?;
    dev.expect_uname(dev.program(&python)?.args(["-I", "-c", PYTHON_PROGRAM]))?;

    let mut pip = tools::pip_in_environment(&base, &environment)?;
    pip.arg(package).arg("--requirement").arg(sdk.join("requirements.txt")).run()?;
    Command::new(python).current_dir(sdk).args(["-m", "pytest", "--quiet", "tests/unit"]).run()
}

fn try_typescript_sdk(dev: &Dev, package: &str) -> Result<()> {
    let node = Node::install_oldest_supported()?;
    fs::write(dev.scratch().join("package.json"), "{}")?;
    node.npm(dev.scratch(), &["install", package])?.run()?;
    let arguments = ["--input-type=module", "--eval", JAVASCRIPT_PROGRAM];
    dev.expect_uname(dev.program(node.program())?.args(arguments))
}
