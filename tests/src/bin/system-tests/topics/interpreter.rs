//! The `code-interpreter-v1` template, through E2B's SDKs for it. Its disk takes minutes to make.

use anyhow::Result;
use coppice_client::api::CreateSandbox;

use crate::{
    e2b_sdks::{node_test, pytest},
    test_env::TestEnv,
};

cases! {
    javascript_runs_cells_and_reads_their_results.isolated().qemu_only().full(),
    python_runs_cells_in_three_languages_and_forks.isolated().qemu_only().full(),
}

async fn javascript_runs_cells_and_reads_their_results(t: &TestEnv) -> Result<()> {
    prepare(t).await?;
    node_test(t, include_str!("../../../../e2b/interpreter.test.ts")).await
}

async fn python_runs_cells_in_three_languages_and_forks(t: &TestEnv) -> Result<()> {
    prepare(t).await?;
    pytest(t, include_str!("../../../../e2b/test_interpreter.py")).await
}

/// The first create takes longer than the SDKs wait.
async fn prepare(t: &TestEnv) -> Result<()> {
    let first = t.create(&CreateSandbox::default().template("code-interpreter-v1")).await?;
    Ok(t.api().delete_sandbox(&first).await?)
}
