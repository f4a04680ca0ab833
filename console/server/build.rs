//! Compresses the console's files, and lists them for `include!`.
//!
//! The files come from the first of these:
//!
//! 1. `COPPICE_CONSOLE_DIR`, the output of `npm run build`. A release always sets it.
//! 2. A build with `$NPM` (`npm` by default), in a copy of the sources under `OUT_DIR`.
//! 3. `missing/`, a page that says how to get the console, so that `cargo install` needs no Node.js.

use std::{
    env,
    error::Error,
    fmt::Write as _,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Command,
};

use flate2::{Compression, write::GzEncoder};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The packages that the console is built from, relative to the workspace.
const PACKAGES: [&str; 2] = ["console", "sdk/typescript"];
/// What a package's directory may hold besides its sources.
const NOT_SOURCES: [&str; 5] = ["dist", "node_modules", "server", "test-results", "tests"];

fn main() -> Result<()> {
    let (own, out) = (directory("CARGO_MANIFEST_DIR")?, directory("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=COPPICE_CONSOLE_DIR");
    let built = match env::var_os("COPPICE_CONSOLE_DIR").filter(|given| !given.is_empty()) {
        Some(given) => {
            println!("cargo::rerun-if-changed={}", given.display());
            given.into()
        }
        None => build_with_npm(&own.join("../.."), &out.join("npm")).unwrap_or_else(|error| {
            println!("cargo::warning=building without the web console: {error}");
            // The cause lies outside the sources, so the next `cargo install` must try again. Cargo
            // takes a file that does not exist for one that has changed.
            let is_install = env::var("PROFILE").is_ok_and(|profile| profile == "release");
            println!("cargo::rerun-if-changed={}", if is_install { "retry" } else { "missing" });
            own.join("missing")
        }),
    };
    if !built.join("index.html").is_file() {
        return Err(
            format!("{} is not a built console: it has no index.html", built.display()).into()
        );
    }
    embed(&built, &out)
}

/// Returns the directory of the built files.
fn build_with_npm(workspace: &Path, scratch: &Path) -> Result<PathBuf> {
    if scratch.exists() {
        fs::remove_dir_all(scratch)?;
    }
    for package in PACKAGES {
        for entry in fs::read_dir(workspace.join(package))? {
            let entry = entry?;
            if !NOT_SOURCES.iter().any(|name| entry.file_name() == *name) {
                println!("cargo::rerun-if-changed={}", entry.path().display());
                for file in files_under(&entry.path())? {
                    let copy = scratch.join(file.strip_prefix(workspace)?);
                    fs::create_dir_all(copy.parent().unwrap_or(scratch))?;
                    fs::copy(file, copy)?;
                }
            }
        }
    }
    let console = scratch.join("console");
    npm(&console, &["ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--no-fund"])?;
    npm(&console, &["run", "build", "--", "--outDir", "dist"])?;
    fs::remove_dir_all(console.join("node_modules"))?;
    Ok(console.join("dist"))
}

fn npm(directory: &Path, arguments: &[&str]) -> Result<()> {
    println!("cargo::rerun-if-env-changed=NPM");
    let program = env::var_os("NPM").unwrap_or_else(|| "npm".into());
    // Cargo reads this script's stdout as instructions.
    let status =
        Command::new(&program).current_dir(directory).args(arguments).stdout(io::stderr()).status();
    match status.map_err(|error| format!("cannot run {}: {error}", program.display()))? {
        status if status.success() => Ok(()),
        _ => Err(format!(
            "`npm {}` failed in {}; it needs Node.js 20.19 or later, and `cargo -vv` shows its output",
            arguments.join(" "),
            directory.display()
        )
        .into()),
    }
}

/// Writes `files.rs`, a slice of each file's path and compressed content.
fn embed(built: &Path, out: &Path) -> Result<()> {
    let mut table = String::new();
    for (number, file) in files_under(built)?.iter().enumerate() {
        let compressed = out.join(format!("{number}.gz"));
        let mut encoder = GzEncoder::new(File::create(&compressed)?, Compression::best());
        io::copy(&mut File::open(file)?, &mut encoder)?;
        encoder.finish()?;
        writeln!(table, "({:?}, include_bytes!({compressed:?})),", file.strip_prefix(built)?)?;
    }
    Ok(fs::write(out.join("files.rs"), format!("&[\n{table}]\n"))?)
}

/// The files at or under a path, in an order that is the same on every machine.
fn files_under(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        files.extend(files_under(&entry?.path())?);
    }
    files.sort();
    Ok(files)
}

fn directory(name: &str) -> Result<PathBuf> {
    Ok(env::var_os(name).ok_or_else(|| format!("cargo did not set {name}"))?.into())
}
