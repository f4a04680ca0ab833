//! A report, on the terminal.

use std::path::Path;

use anyhow::Result;
use coppice_loadtest::{
    report::{Cause, Change, Operation, Report},
    show::count,
};

use crate::output::{self, Format, line, tabulate};

pub fn print(report: &Report, page: &Path, format: Format) -> Result<()> {
    if format.json {
        return output::json(report);
    }
    line(format!("VMM: {}", report.setting.vmm()))?;
    line(format!("Hardware: {}", report.setting.hardware()))?;
    line(format!("Target: {}", report.target))?;
    let header = ["OPERATION", "DONE", "FAILED", "P50", "P90", "P99", "MAX"];
    table(header, report.main_stage().operations.iter().map(Operation::cells).collect())?;
    let row = |it: Cause| [it.cause, it.operation, count(it.count), it.example];
    let (errors, retried) = (report.causes(|it| &it.errors), report.causes(|it| &it.retried));
    for (title, causes) in [("ERROR", errors), ("RETRIED", retried)] {
        table([title, "OPERATION", "COUNT", "THE FIRST"], causes.into_iter().map(row).collect())?;
    }
    if let Some(earlier) = &report.comparison {
        let rows = earlier.changes.iter().map(Change::cells).collect();
        table(["FIGURE", "EARLIER", "NOW", "CHANGE"], rows)?;
        earlier.differences.iter().try_for_each(line)?;
    }
    line("")?;
    for (index, finding) in report.findings().into_iter().enumerate() {
        line(finding.text)?;
        let limit = report.knee.as_ref().and_then(|knee| knee.limit.as_ref());
        if let Some(limit) = limit.filter(|_| index == 0) {
            limit.evidence.iter().try_for_each(|text| line(format!("  {text}")))?;
            line(format!("  Not seen: {}.", limit.unseen.join("; ")))?;
        }
    }
    line(format!("The report is {}", page.display()))
}

/// After an empty line, if it has any rows.
pub fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    output::write(format!("\n{}", tabulate(header, rows.into_iter())).as_bytes())
}
