//! The console, as the gateway serves it, in Chromium. The tests are in `console/tests`, and their
//! tags say where each runs.

use anyhow::Result;
use coppice_tests::internet::OPENED;

use crate::{suite::Suite, test_env::TestEnv};

cases! {
    the_main_paths_work.suite(),
    what_needs_servers_outside_works.isolated().suite().full(),
    the_other_tests_pass_part_1.alone().suite().full(),
    the_other_tests_pass_part_2.alone().suite().full(),
    the_other_tests_pass_part_3.alone().suite().full(),
    the_other_tests_pass_part_4.alone().suite().full(),
}

async fn the_main_paths_work(t: &TestEnv) -> Result<()> {
    Suite::playwright("console", &["--grep=@brief"])?.run(t).await
}

async fn what_needs_servers_outside_works(t: &TestEnv) -> Result<()> {
    let suite = Suite::playwright("console", &["--grep=@isolated"])?;
    suite.env("COPPICE_TEST_OPEN_ADDRESS", OPENED.to_string()).run(t).await
}

/// Runs a quarter of the tests that have no tag. Together they take longer than one case may.
async fn run_untagged(t: &TestEnv, part: u32) -> Result<()> {
    let shard = format!("--shard={part}/4");
    Suite::playwright("console", &["--grep-invert=@brief|@isolated|@fleet", &shard])?.run(t).await
}

async fn the_other_tests_pass_part_1(t: &TestEnv) -> Result<()> {
    run_untagged(t, 1).await
}

async fn the_other_tests_pass_part_2(t: &TestEnv) -> Result<()> {
    run_untagged(t, 2).await
}

async fn the_other_tests_pass_part_3(t: &TestEnv) -> Result<()> {
    run_untagged(t, 3).await
}

async fn the_other_tests_pass_part_4(t: &TestEnv) -> Result<()> {
    run_untagged(t, 4).await
}
