//! The recipes of `docs/frameworks.md`, with each framework unmodified and a scripted model. They
//! run on the isolated network, from which nothing can reach a hosted service.

use std::fs;

use anyhow::{Result, ensure};
use coppice_tests::Settings;

use crate::{suite::Suite, test_env::TestEnv};

cases! {
    an_openai_agent_works_in_a_sandbox.suite().isolated().full(),
    a_deep_agent_works_in_a_sandbox.suite().isolated().full(),
    the_standard_suite_of_deepagents_passes.suite().isolated().full(),
    harbor_builds_runs_and_scores_a_task.suite().isolated().full(),
    inspect_runs_and_scores_a_sample.suite().isolated().full(),
}

async fn an_openai_agent_works_in_a_sandbox(t: &TestEnv) -> Result<()> {
    test_recipe(t, "openai_agents", "recipe.py").await
}

async fn a_deep_agent_works_in_a_sandbox(t: &TestEnv) -> Result<()> {
    test_recipe(t, "deepagents", "recipe.py").await
}

async fn the_standard_suite_of_deepagents_passes(t: &TestEnv) -> Result<()> {
    let suite =
        Suite::pytest("tests/frameworks/deepagents", &["--asyncio-mode=auto", "test_standard.py"])?;
    let report = suite.output(t).await?;
    ensure!(report.contains("= 86 passed"), "the manual says that 86 pass:\n{report}");
    Ok(())
}

async fn harbor_builds_runs_and_scores_a_task(t: &TestEnv) -> Result<()> {
    test_recipe(t, "harbor", "recipe.sh").await
}

async fn inspect_runs_and_scores_a_sample(t: &TestEnv) -> Result<()> {
    test_recipe(t, "inspect_ai", "recipe.py").await
}

/// Also checks that the manual shows the very code that is run.
async fn test_recipe(t: &TestEnv, framework: &str, recipe: &str) -> Result<()> {
    let (checkout, dir) = (Settings::get().checkout()?, format!("tests/frameworks/{framework}"));
    let code = fs::read_to_string(checkout.join(&dir).join(recipe))?;
    let manual = fs::read_to_string(checkout.join("docs/frameworks.md"))?;
    let shown = code.trim_start_matches("#!/bin/sh\n");
    ensure!(manual.contains(shown), "docs/frameworks.md does not show {dir}/{recipe} as it is");
    Suite::pytest(&dir, &["test_recipe.py"])?.run(t).await
}
