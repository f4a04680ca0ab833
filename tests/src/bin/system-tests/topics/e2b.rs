//! E2B's own SDKs, unmodified. Their tests are in `tests/e2b/`, and run on the isolated network,
//! from which nothing can reach the hosted service.

use anyhow::Result;

use crate::{
    e2b_sdks::{node_test, pytest},
    egress::{A, B},
    test_env::TestEnv,
};

cases! {
    python_uses_commands_terminals_files_and_ports.isolated().qemu_only(),
    python_pauses_forks_and_kills.isolated().qemu_only(),
    python_keeps_the_disk_alone.isolated().qemu_only().full(),
    an_allowed_name_wins_over_a_denied_internet_and_gets_its_secret.isolated().qemu_only(),
    javascript_uses_a_sandbox_from_start_to_end.isolated().qemu_only(),
    python_fills_and_mounts_a_volume.isolated().qemu_only(),
    javascript_fills_and_mounts_a_volume.isolated().qemu_only(),
    the_base_image_has_the_tools_that_programs_expect.isolated().qemu_only().full(),
}

async fn python_uses_commands_terminals_files_and_ports(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_inside.py")).await
}

async fn python_pauses_forks_and_kills(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_lifecycle.py")).await
}

async fn python_keeps_the_disk_alone(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_disk_only.py")).await
}

async fn an_allowed_name_wins_over_a_denied_internet_and_gets_its_secret(
    t: &TestEnv,
) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_network.py")).await?;
    let requests = t.internet().requests().into_iter();
    let sent = requests.map(|it| format!("{} {}", it.url, it.authorization.unwrap_or_default()));
    let expected = [
        format!("https://{A}/ Bearer one"),
        format!("https://{A}/ Bearer two"),
        format!("http://{B}/ "),
    ];
    assert_eq!(Vec::from_iter(sent), expected);
    Ok(())
}

async fn javascript_uses_a_sandbox_from_start_to_end(t: &TestEnv) -> Result<()> {
    node_test(t, include_str!("../../../../e2b/sdk.test.ts")).await
}

async fn python_fills_and_mounts_a_volume(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_volumes.py")).await
}

async fn javascript_fills_and_mounts_a_volume(t: &TestEnv) -> Result<()> {
    node_test(t, include_str!("../../../../e2b/volumes.test.ts")).await
}

async fn the_base_image_has_the_tools_that_programs_expect(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_base_image.py")).await
}
