//! Running a file of tests that use E2B's SDKs, with only the `env` file of `coppice dev` to go by.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result, ensure};
use coppice_tests::Settings;
use tempfile::TempDir;
use tokio::process::Command;

use crate::test_env::TestEnv;

pub async fn pytest(t: &TestEnv, source: &str) -> Result<()> {
    let (sdks, folder) = (installed()?, TempDir::new()?);
    fs::write(folder.path().join("conftest.py"), include_str!("../../../e2b/conftest.py"))?;
    fs::write(folder.path().join("test_sdk.py"), source)?;
    let mut python = Command::new(sdks.join("bin/python3"));
    python.env_clear().env("PYTHONPATH", sdks.join("python"));
    run(t, python.args(["-B", "-m", "pytest", "--tb=short"]).current_dir(&folder)).await
}

pub async fn node_test(t: &TestEnv, source: &str) -> Result<()> {
    let (sdks, folder) = (installed()?, TempDir::new()?);
    symlink(sdks.join("node_modules"), folder.path().join("node_modules"))?;
    fs::write(folder.path().join("sdk.test.mts"), source)?;
    let mut node = Command::new(sdks.join("bin/node"));
    run(t, node.env_clear().arg("sdk.test.mts").current_dir(&folder)).await
}

fn installed() -> Result<&'static Path> {
    let sdks = Settings::get().sdks.as_deref();
    sdks.context("COPPICE_TEST_SDKS is not set; `cargo xtask system` installs the SDKs and sets it")
}

async fn run(t: &TestEnv, tests: &mut Command) -> Result<()> {
    // This panics unless the test is isolated, so the SDKs never have a route to the hosted
    // service.
    t.internet();
    tests.envs(t.variables()?);
    tests.env("COPPICE_TEST_PATIENCE", Settings::get().patience.to_string());
    let output = tests.kill_on_drop(true).output().await?;
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the SDK's tests failed:\n{said}");
    Ok(())
}
