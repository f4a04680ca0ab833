//! Scenarios and reports on disk.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_loadtest::{report::Report, scenario::Scenario};

use crate::{atomic_file, host::config_file::read_text};

const JSON: &str = "report.json";
const LARGEST_REPORT: u64 = 256 << 20;

/// A built-in scenario takes precedence over a file of the same name, which `./NAME` still selects.
pub fn scenario(name: &Path) -> Result<Scenario> {
    if let Some(shipped) = Scenario::shipped().find(|it| name.as_os_str() == it.name.as_str()) {
        return Ok(shipped);
    }
    let shipped = Vec::from_iter(Scenario::shipped().map(|it| it.name)).join(", ");
    ensure!(name.exists(), "{} is neither a file nor one of {shipped}", name.display());
    let stem = name.file_stem().unwrap_or_default().to_string_lossy();
    Scenario::parse(&stem, &read_text(name)?).map_err(|it| anyhow!("{}:{it}", name.display()))
}

/// The JSON of a report that is named by its directory, its page or that file.
pub fn json_of(report: &Path) -> PathBuf {
    match report.extension() {
        _ if report.is_dir() => report.join(JSON),
        Some(extension) if extension == "html" => report.with_extension("json"),
        _ => report.into(),
    }
}

pub fn report(path: &Path) -> Result<Report> {
    let path = json_of(path);
    let read = || {
        let mut text = String::new();
        File::open(&path)?.take(LARGEST_REPORT + 1).read_to_string(&mut text)?;
        ensure!(text.len() as u64 <= LARGEST_REPORT, "it is larger than 256 MiB");
        Report::from_json(&text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Finds out before a long run whether its report can be written, and returns the JSON's path.
pub fn prepare(dir: &Path) -> Result<PathBuf> {
    let made = fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir));
    made.with_context(|| format!("cannot write in {}", dir.display()))?;
    Ok(dir.join(JSON))
}

/// Returns the page's path. The JSON is replaced atomically, as it may be the only copy.
pub fn save(report: &Report, json: &Path) -> Result<PathBuf> {
    let page = json.with_extension("html");
    for (path, text) in [(json, serde_json::to_string(report)? + "\n"), (&page, report.page())] {
        let written = atomic_file::write(path, &text, 0o666);
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(page)
}
