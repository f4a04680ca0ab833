//! `loadtest` and its subcommands.

mod files;
mod plan;
mod run;
mod summary;

use std::{ops::RangeInclusive, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Subcommand;
use coppice_client::Client;
use coppice_loadtest::{
    run::{Leftovers, leftovers, sweep},
    scenario::Scenario,
    show::counted,
};
use serde_json::json;

use crate::{
    connection,
    output::{self, Format},
    progress,
};

#[derive(Subcommand)]
pub enum Command {
    /// Run a scenario's load, and write a report
    Run(run::Run),
    /// Find the highest rate that meets a target, and the bottleneck beyond it
    Ramp(run::Ramp),
    /// Size a fleet from a report
    Plan(plan::Request),
    /// Predict a run from an earlier run's costs, and show the prediction's error
    Check(plan::Check),
    /// Print a report again, and regenerate its HTML page
    Report {
        /// A report's directory, or its JSON
        report: PathBuf,
        /// An earlier report to compare with
        #[arg(long, value_name = "REPORT")]
        compare: Option<PathBuf>,
        /// The directory to write the report to, instead of its current one
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// List the scenarios that come with Coppice
    Scenarios(Format),
    /// Validate a scenario and print it, as a starting point for your own
    Show {
        /// A name from `scenarios`, or a TOML file
        scenario: PathBuf,
    },
    /// Remove the resources that killed runs left behind. With no run given, list them
    Clean {
        runs: Vec<String>,
        /// Clean up every run of this tenant, including those that are still running
        #[arg(long, conflicts_with = "runs")]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Run(command) => return command.run(),
            Self::Ramp(command) => return command.run(),
            Self::Plan(command) => command.run()?,
            Self::Check(command) => command.run()?,
            Self::Report { report: path, compare, out, format } => {
                let mut report = files::report(&path)?;
                if let Some(earlier) = compare {
                    report.compare_with(&files::report(&earlier)?);
                }
                let page = match out {
                    Some(dir) => files::save(&report, &files::prepare(&dir)?)?,
                    None => files::save(&report, &files::json_of(&path))?,
                };
                summary::print(&report, &page, format)?;
            }
            Self::Scenarios(format) => {
                let about = |it: Scenario| json!({"name": it.name, "description": it.description});
                let all = Vec::from_iter(Scenario::shipped().map(about));
                format.table(&all, ["NAME", "DESCRIPTION"], |it| {
                    ["name", "description"].map(|key| it[key].as_str().unwrap_or_default().into())
                })?;
            }
            Self::Show { scenario } => output::write(files::scenario(&scenario)?.text.as_bytes())?,
            Self::Clean { runs, all, format } => {
                with_client(async |client| clean(client, runs, all, format).await)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Unlike the other commands, a load may need every CPU.
fn with_client<T>(work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
    let client = connection::connect()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work(&client));
    runtime.shutdown_background();
    outcome.map_err(|error| super::explain(&client, error))
}

async fn clean(client: &Client, mut runs: Vec<String>, all: bool, format: Format) -> Result<()> {
    // This fails at once where a sweep would wait for the cluster to come back.
    let found = leftovers(client).await?;
    if all {
        runs.extend(found.into_iter().map(|left| left.run));
    } else if runs.is_empty() {
        return format.table(&found, ["RUN", "SANDBOXES", "SNAPSHOTS"], |left| {
            [left.run.clone(), left.sandboxes.to_string(), left.snapshots.to_string()]
        });
    }
    let mut removed = Vec::new();
    for run in runs {
        removed.push(progress::during("removing", sweep(client, &run)).await?);
    }
    if format.json {
        return output::json(&removed);
    }
    removed.into_iter().try_for_each(|Leftovers { run, sandboxes, snapshots }| {
        let (sandboxes, snapshots) =
            (counted(sandboxes, "sandbox"), counted(snapshots, "snapshot"));
        output::line(format!("{run}: removed {sandboxes} and {snapshots}"))
    })
}

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}
