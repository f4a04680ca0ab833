//! The TypeScript SDK. Its tests are in `sdk/typescript/test/system/`.

use anyhow::Result;

use crate::{egress::A, suite::Suite, test_env::TestEnv};

cases! {
    runs_commands_moves_files_and_branches.suite(),
    undoes_retries_and_cleans_up_after_ctrl_c.suite().full(),
    uses_ports_volumes_templates_events_keys_and_usage.suite().alone().full(),
    allows_a_host_and_sends_it_a_secret.suite().isolated().full(),
    runs_cells.suite().isolated().full(),
    works_in_a_browser.suite().full(),
}

pub fn suite(name: &str) -> Result<Suite> {
    Suite::node_test("sdk/typescript", &[&format!("test/system/{name}.test.ts")])
}

async fn runs_commands_moves_files_and_branches(t: &TestEnv) -> Result<()> {
    suite("sandbox")?.run(t).await
}

async fn undoes_retries_and_cleans_up_after_ctrl_c(t: &TestEnv) -> Result<()> {
    suite("history")?.run(t).await
}

async fn uses_ports_volumes_templates_events_keys_and_usage(t: &TestEnv) -> Result<()> {
    suite("resources")?.run(t).await
}

async fn allows_a_host_and_sends_it_a_secret(t: &TestEnv) -> Result<()> {
    suite("network")?.run(t).await?;
    let requests = t.internet().requests().into_iter();
    let sent = requests.map(|it| format!("{} {}", it.url, it.authorization.unwrap_or_default()));
    assert_eq!(Vec::from_iter(sent), [format!("https://{A}/ Bearer hidden")]);
    Ok(())
}

async fn runs_cells(t: &TestEnv) -> Result<()> {
    suite("interpreter")?.run(t).await
}

async fn works_in_a_browser(t: &TestEnv) -> Result<()> {
    suite("browser")?.run(t).await
}
