//! Helpers for the template tests.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use coppice_tests::Guest;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::test_env::{MEMORY_MIB, TestEnv};

/// What `coppice template build` printed.
pub struct Built {
    /// `NAME@BUILD`.
    pub version: String,
    pub log: String,
}

impl Built {
    /// The steps that were not cached, without their numbers.
    pub fn taken(&self) -> Vec<&str> {
        let steps = self.log.lines().filter_map(|line| line.strip_prefix('[')?.split_once("] "));
        steps.map(|(_, title)| title).filter(|title| !title.ends_with("(cached)")).collect()
    }
}

/// Whether it succeeded, and what it printed.
pub async fn run(mut cli: Command, input: &str) -> Result<(bool, Built)> {
    let mut cli =
        cli.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    cli.stdin.take().context("it has no input")?.write_all(input.as_bytes()).await?;
    let output = cli.wait_with_output().await?;
    let version = String::from_utf8(output.stdout)?.trim().to_owned();
    Ok((output.status.success(), Built { version, log: String::from_utf8(output.stderr)? }))
}

impl TestEnv {
    pub fn builder(&self, rest: &[&str]) -> Command {
        self.cli(&[&["template", "build", "--memory", &MEMORY_MIB.to_string()], rest].concat())
    }

    pub async fn build(&self, arguments: &[&str]) -> Result<Built> {
        let (succeeded, built) = run(self.builder(arguments), "").await?;
        ensure!(succeeded, "building with {arguments:?}:\n{}", built.log);
        Ok(built)
    }

    /// The log of a build that must fail.
    pub async fn fail_to_build(&self, arguments: &[&str]) -> Result<String> {
        let (succeeded, built) = run(self.builder(arguments), "").await?;
        ensure!(!succeeded, "{arguments:?} was built:\n{}", built.log);
        Ok(built.log)
    }

    pub async fn sandbox_of(&self, template: &str) -> Result<Guest> {
        self.create(&self.small().template(template)).await
    }
}
