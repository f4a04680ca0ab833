//! The manual's guides, run as a reader would run them.
//!
//! A guide's `sh` blocks run in order in one shell. A `text` block holds lines that the block
//! before it must print.

use std::{fmt::Write, fs};

use anyhow::{Context, Result, ensure};
use coppice_tests::Settings;
use tempfile::TempDir;

use crate::test_env::TestEnv;

cases! {
    the_agent_guide_runs_as_written.alone().qemu_only(),
    // It counts tenants and drains the worker, so it takes the `coppice dev` that few tests use.
    the_operator_guide_runs_as_written.breakable().qemu_only().full(),
}

/// Printed after each block, to tell their outputs apart.
const SEPARATOR: &str = "--- end of a block ---";

struct Step<'a> {
    script: &'a str,
    expected: &'a str,
}

fn steps(guide: &str) -> Result<Vec<Step<'_>>> {
    let mut steps = Vec::<Step>::new();
    for block in guide.split("```").skip(1).step_by(2) {
        match block.split_once('\n').context("a block has no lines")? {
            ("sh", script) => steps.push(Step { script, expected: "" }),
            ("text", lines) => steps.last_mut().into_iter().for_each(|it| it.expected = lines),
            _ => {}
        }
    }
    ensure!(steps.iter().any(|step| !step.expected.is_empty()), "the guide shows no output");
    Ok(steps)
}

async fn follow(t: &TestEnv, guide: &str) -> Result<()> {
    let (steps, dir) = (steps(guide)?, TempDir::new()?);
    let bin_dir = Settings::get().binary.parent().context("the binary is in no directory")?;
    let mut script = format!("PATH='{}':$PATH\n", bin_dir.display());
    for step in &steps {
        writeln!(script, "{}\necho '{SEPARATOR}'", step.script)?;
    }
    fs::write(dir.path().join("guide.sh"), script)?;

    let mut shell = tokio::process::Command::new("bash");
    shell.args(["-euxo", "pipefail", "guide.sh"]).current_dir(&dir).kill_on_drop(true);
    shell.env("COPPICE_URL", t.api().url().as_str()).env("COPPICE_API_KEY", t.key());
    shell.env("NO_PROXY", "*").env("no_proxy", "*").stdin(std::process::Stdio::null());
    let output = shell.output().await?;
    let (stdout, trace) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    ensure!(output.status.success(), "the guide failed:\n{stdout}\n{trace}");

    for (step, printed) in steps.iter().zip(stdout.split(SEPARATOR)) {
        for line in step.expected.lines() {
            let found = printed.lines().any(|printed| printed.trim_end() == line);
            ensure!(found, "{}did not print {line:?}, but:\n{printed}", step.script);
        }
    }
    Ok(())
}

async fn the_agent_guide_runs_as_written(t: &TestEnv) -> Result<()> {
    follow(t, include_str!("../../../../../docs/agent-guide.md")).await
}

async fn the_operator_guide_runs_as_written(t: &TestEnv) -> Result<()> {
    follow(t, include_str!("../../../../../docs/operator-guide.md")).await
}
