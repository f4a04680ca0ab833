//! The manual's guides, run as a reader would run them.
//!
//! A guide's `sh` blocks run in order in one shell. A `text` block holds lines that the block
//! before it must print.
//!
//! The tutorial and the recipes show programs in `examples/`, where the linters see them too. A
//! page's blocks must add up to exactly that program, which must print the page's `text` blocks.

use std::{env, fmt::Write, fs};

use anyhow::{Context, Result, ensure};
use coppice_client::api::SandboxFilter;
use coppice_tests::Settings;
use tempfile::TempDir;

use crate::{
    egress::{A, B},
    suite::Suite,
    test_env::TestEnv,
};

cases! {
    the_agent_guide_runs_as_written.alone().qemu_only(),
    // It counts tenants and drains the worker, so it takes the `coppice dev` that few tests use.
    the_operator_guide_runs_as_written.breakable().qemu_only().full(),
    the_tutorial_runs_in_python.isolated().suite(),
    the_tutorial_runs_in_typescript.isolated().suite(),
    the_recipe_for_rollouts_runs.isolated().suite(),
    the_recipe_for_workspaces_runs.isolated().suite(),
    the_recipe_for_moving_from_e2b_runs.isolated().suite(),
}

const TUTORIAL: &str = include_str!("../../../../../docs/tutorial.md");
const RECIPES: &str = include_str!("../../../../../docs/recipes.md");

/// Printed after each block, to tell their outputs apart.
const SEPARATOR: &str = "--- end of a block ---";

struct Step<'a> {
    script: &'a str,
    expected: &'a str,
}

/// The language and the content of each code block.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

fn steps(guide: &str) -> Result<Vec<Step<'_>>> {
    let mut steps = Vec::<Step>::new();
    for block in blocks(guide) {
        match block {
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

async fn the_tutorial_runs_in_python(t: &TestEnv) -> Result<()> {
    follow_tutorial(t, "tutorial/tutorial.py").await
}

async fn the_tutorial_runs_in_typescript(t: &TestEnv) -> Result<()> {
    follow_tutorial(t, "tutorial/tutorial.ts").await
}

async fn the_recipe_for_rollouts_runs(t: &TestEnv) -> Result<()> {
    let page = recipe("Evaluation rollouts")?;
    check_output(t, page, example(page, "recipes/rollouts.py")?).await
}

async fn the_recipe_for_workspaces_runs(t: &TestEnv) -> Result<()> {
    let page = recipe("A workspace for each user")?;
    check_output(t, page, example(page, "recipes/workspaces.ts")?).await
}

async fn the_recipe_for_moving_from_e2b_runs(t: &TestEnv) -> Result<()> {
    let (page, settings) = (recipe("Moving from E2B")?, Settings::get());
    let e2b = settings.sdks.as_ref().context("COPPICE_TEST_SDKS is not set")?.join("python");
    let both_sdks = env::join_paths([settings.checkout()?.join("sdk/python/src"), e2b])?;
    check_output(t, page, example(page, "recipes/from_e2b.py")?.env("PYTHONPATH", both_sdks)).await
}

/// Runs it with a private git host and a package index on the isolated network.
async fn follow_tutorial(t: &TestEnv, file: &str) -> Result<()> {
    const TOKEN: &str = "tutorial-token";
    // The project's one dependency is also pytest's, so its wheel is made from that copy.
    let publish = format!(
        r#"checkout='{}'
        rm -rf repo simple; printf {TOKEN} >password
        cp -r "$checkout/examples/tutorial/releases" repo
        git -C repo init -q; git -C repo add .
        git -C repo -c user.name=Tests -c user.email=tests@example.test commit -qm Start
        mkdir -p simple/packaging; cd simple/packaging
        info=$(echo "$checkout"/sdk/python/.venv/lib/*/site-packages/packaging-*.dist-info)
        wheel=$(basename "$info" .dist-info)-py3-none-any.whl
        python3 -m zipfile --create "$wheel" "$info" "$(dirname "$info")/packaging"
        echo "<!DOCTYPE html><a href='$wheel'>$wheel</a>" >index.html"#,
        Settings::get().checkout()?.display()
    );
    t.internet().publish(&publish).await?;
    let program = example(TUTORIAL, file)?
        .env("REPO_URL", format!("https://{A}/git/releases.git"))
        .env("GIT_TOKEN", TOKEN)
        .env("PACKAGE_INDEX", format!("https://{B}/files/simple"));
    check_output(t, TUTORIAL, program).await
}

/// The section of the recipes' page whose heading starts so.
fn recipe(heading: &str) -> Result<&'static str> {
    let section = RECIPES.split("\n## ").find(|section| section.starts_with(heading));
    section.with_context(|| format!("no recipe is called {heading:?}"))
}

/// A program of `examples/`, once it is known to be the one that `page` shows.
fn example(page: &str, file: &str) -> Result<Suite> {
    let path = format!("examples/{file}");
    let (language, program) = if file.ends_with(".py") {
        ("python", Suite::python("sdk/python", &[&format!("../../{path}")])?)
    } else {
        ("ts", Suite::node(".", &[&path])?)
    };
    let source = fs::read_to_string(Settings::get().checkout()?.join(&path))?;
    // Its first line says what it is, which the page does in prose.
    let written = Vec::from_iter(source.lines().skip(1).filter(|line| !line.is_empty()));
    assert_eq!(lines_in(page, language), written, "the manual differs from {path}");
    Ok(program)
}

/// Checks that the program prints the page's `text` blocks in order, and cleans up after itself.
async fn check_output(t: &TestEnv, page: &str, program: Suite) -> Result<()> {
    let (expected, output) = (lines_in(page, "text"), program.output(t).await?);
    ensure!(!expected.is_empty(), "the page shows no output");
    let mut printed = output.lines();
    for line in expected {
        ensure!(printed.any(|it| it == line), "it did not print {line:?}, but:\n{output}");
    }
    assert_eq!(t.api().sandboxes(&SandboxFilter::default()).await?, []);
    Ok(())
}

/// The lines of a page's blocks in one language, without the empty ones.
fn lines_in<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let chosen = blocks(page).filter(|(its_language, _)| *its_language == language);
    chosen.flat_map(|(_, code)| code.lines()).filter(|line| !line.is_empty()).collect()
}
