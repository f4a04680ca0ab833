//! The checkout's Python and TypeScript projects: installing, building and checking them.
//!
//! A project's pinned packages go where editors look for them, in its `.venv` or `node_modules`.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{node::Node, process::Run, system::Depth, tools, workspace};

/// Names the directory of built files that the console's crate embeds.
pub const CONSOLE_DIR: &str = "COPPICE_CONSOLE_DIR";

const PYTHON_SDK: &str = "sdk/python";
const TYPESCRIPT_SDK: &str = "sdk/typescript";
const CONSOLE: &str = "console";
const EXAMPLES: &str = "examples";
const MCP_TESTS: &str = "tests/mcp";
const NPM_PROJECTS: [&str; 4] = [TYPESCRIPT_SDK, CONSOLE, EXAMPLES, MCP_TESTS];

/// Installs and builds all that the suites need, and returns the variables that lead to it.
pub fn prepare(depth: Depth) -> Result<[(&'static str, OsString); 2]> {
    tools::packages(&[tools::CHROMIUM])?;
    install_python(PYTHON_SDK)?;
    install_python(MCP_TESTS)?;
    if depth.full {
        // Each framework has its own packages, since their requirements conflict.
        for pins in workspace::files(&["tests/frameworks/*requirements.txt"])? {
            install_python(pins.trim_end_matches("/requirements.txt"))?;
        }
    }
    NPM_PROJECTS.into_iter().try_for_each(install_npm)?;
    build_typescript_sdk()?;
    Ok([
        ("COPPICE_TEST_CHECKOUT", workspace::root().into()),
        ("COPPICE_TEST_NODE", Node::install()?.program().into()),
    ])
}

/// The directory of the built console, which is built now unless the user names one.
pub fn console() -> Result<PathBuf> {
    if let Some(given) = env::var_os(CONSOLE_DIR) {
        return Ok(path::absolute(given)?);
    }
    let built = workspace::target().join("console");
    let sources = [CONSOLE, ":!console/server", ":!console/tests", "sdk/typescript/src"];
    tools::when_changed(&built, &sources, || {
        npm(CONSOLE, &["run", "build", "--", "--emptyOutDir", "--outDir"])?.arg(&built).run()
    })?;
    Ok(built)
}

/// Writes the SDKs' packages, a wheel and a tarball, to `dir`.
pub fn package_sdks(dir: &Path) -> Result<()> {
    tools::pip("wheel")?
        .arg("--wheel-dir")
        .arg(dir)
        .arg(workspace::root().join(PYTHON_SDK))
        .run()?;
    build_typescript_sdk()?;
    npm(TYPESCRIPT_SDK, &["pack", "--pack-destination"])?.arg(dir).read().map(drop)
}

/// Runs mypy on the SDK and the examples, and checks that the SDK's generated code is current.
pub fn check_python() -> Result<()> {
    let sdk_python = install_python(PYTHON_SDK)?;
    for project in [PYTHON_SDK, EXAMPLES] {
        let mut mypy = tools::mypy()?;
        mypy.current_dir(workspace::root().join(project));
        mypy.arg("--python-executable").arg(&sdk_python).run()?;
    }
    python(PYTHON_SDK, &["scripts/generate.py", "--check"])?.env("RUFF", tools::ruff()?).run()
}

/// Runs each project's `check` script: `tsc`, and for the SDK the check of its generated code.
pub fn check_typescript() -> Result<()> {
    // The examples are checked against its declarations.
    build_typescript_sdk()?;
    run_npm_scripts("check")
}

/// Runs the tests that need no server.
pub fn unit_tests() -> Result<()> {
    python(PYTHON_SDK, &["-m", "pytest", "--quiet", "tests/unit"])?
        .env("PYTHONPATH", "src")
        .run()?;
    run_npm_scripts("test")
}

fn run_npm_scripts(script: &str) -> Result<()> {
    NPM_PROJECTS.into_iter().try_for_each(|it| npm(it, &["run", "--if-present", script])?.run())
}

fn build_typescript_sdk() -> Result<()> {
    let built = workspace::root().join(TYPESCRIPT_SDK).join("dist");
    tools::when_changed(&built, &[TYPESCRIPT_SDK], || npm(TYPESCRIPT_SDK, &["run", "build"])?.run())
}

fn python(project: &str, arguments: &[&str]) -> Result<Command> {
    let mut python = Command::new(install_python(project)?);
    python.current_dir(workspace::root().join(project)).args(arguments);
    Ok(python)
}

fn npm(project: &str, arguments: &[&str]) -> Result<Command> {
    install_npm(project)?;
    Node::install()?.npm(&workspace::root().join(project), arguments)
}

/// Returns the Python with the project's packages. A file `.python-version` chooses its version.
fn install_python(project: &str) -> Result<PathBuf> {
    let [pins, version] =
        ["requirements.txt", ".python-version"].map(|it| format!("{project}/{it}"));
    let environment = workspace::root().join(project).join(".venv");
    tools::when_changed(&environment, &[&pins, &version], || {
        let base = match fs::read_to_string(workspace::root().join(&version)) {
            Ok(version) => tools::python(version.trim())?,
            Err(_) => "python3".into(),
        };
        let mut pip = tools::pip_in_environment(&base, &environment)?;
        pip.args(tools::PINNED_WHEELS).arg("--requirement").arg(workspace::root().join(&pins)).run()
    })?;
    Ok(environment.join("bin/python"))
}

fn install_npm(project: &str) -> Result<()> {
    let dir = workspace::root().join(project);
    let pins = format!("{project}/package-lock.json");
    tools::when_changed(&dir.join("node_modules"), &[&pins], || {
        Node::install()?.install_locked(&dir)
    })
}
