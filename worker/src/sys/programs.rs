//! Finds the programs that the worker runs, and asks them for their versions.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};

/// Finds a program on the `PATH`, or in the directories that an ordinary user's `PATH` leaves out.
pub fn find(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let usual = ["/usr/local/bin", "/usr/sbin", "/sbin"].map(PathBuf::from);
    let mut candidates = env::split_paths(&path).chain(usual).map(|dir| dir.join(name));
    match candidates.find(|candidate| candidate.is_file()) {
        Some(found) => Ok(found.canonicalize()?),
        None => bail!("`{name}` is not installed"),
    }
}

/// As [`find`], unless a directory is given.
pub fn find_in(dir: Option<&Path>, name: &str) -> Result<PathBuf> {
    let Some(path) = dir.map(|dir| dir.join(name)) else { return find(name) };
    path.canonicalize().with_context(|| format!("there is no {}", path.display()))
}

pub fn first_line(program: &Path, flag: &str) -> Result<String> {
    let output = Command::new(program).arg(flag).output();
    let output = output.with_context(|| format!("running {}", program.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let line = text.lines().next().filter(|_| output.status.success());
    Ok(line.with_context(|| format!("{} {flag} failed", program.display()))?.to_owned())
}
