//! The Python SDK. Its tests are in `sdk/python/tests/system`.

use anyhow::Result;

use crate::{suite::Suite, test_env::TestEnv};

cases! {
    commands_files_ports_and_branches_work_sync_and_async.suite(),
    ctrl_c_leaves_nothing_behind.suite().full(),
    snapshots_timelines_and_volumes_work.suite().full(),
    keys_events_usage_and_the_cluster_are_reached.suite().full(),
    templates_build_with_their_logs.suite().full(),
    a_secret_reaches_only_the_allowed_host.suite().isolated().full(),
    cells_run_in_the_code_interpreter.suite().full(),
}

async fn pytest(t: &TestEnv, topic: &str) -> Result<()> {
    Suite::pytest("sdk/python", &[&format!("tests/system/test_{topic}.py")])?.run(t).await
}

async fn commands_files_ports_and_branches_work_sync_and_async(t: &TestEnv) -> Result<()> {
    pytest(t, "basics").await
}

async fn ctrl_c_leaves_nothing_behind(t: &TestEnv) -> Result<()> {
    pytest(t, "interrupts").await
}

async fn snapshots_timelines_and_volumes_work(t: &TestEnv) -> Result<()> {
    pytest(t, "state").await
}

async fn keys_events_usage_and_the_cluster_are_reached(t: &TestEnv) -> Result<()> {
    pytest(t, "tenant").await
}

async fn templates_build_with_their_logs(t: &TestEnv) -> Result<()> {
    pytest(t, "templates").await
}

async fn a_secret_reaches_only_the_allowed_host(t: &TestEnv) -> Result<()> {
    pytest(t, "network").await?;
    let requests = t.internet().requests().into_iter();
    let sent = requests.map(|it| format!("{} {}", it.url, it.authorization.unwrap_or_default()));
    assert_eq!(Vec::from_iter(sent), ["https://a.example.test/ Bearer hunter2"]);
    Ok(())
}

async fn cells_run_in_the_code_interpreter(t: &TestEnv) -> Result<()> {
    pytest(t, "interpreter").await
}
