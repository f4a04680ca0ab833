//! The crate as the worker and the CLI use it.

mod images;
mod recipes;

use std::fmt::{Debug, Display};

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[track_caller]
fn assert_fails<T, E: Display + Debug>(outcome: Result<T, E>, cause: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("expected: {cause}")).to_string();
    assert!(error.contains(cause), "expected: {cause}\n     got: {error}");
}

/// Each entry as `folder/`, `file=content` or `symlink->target`.
fn listing(tar: &[u8]) -> Vec<String> {
    let mut archive = tar::Archive::new(tar);
    let entries = archive.entries().unwrap().map(Result::unwrap).map(|entry| {
        let name = entry.path().unwrap().components().collect::<std::path::PathBuf>();
        let name = name.display();
        match entry.link_name().unwrap() {
            Some(target) => format!("{name}->{}", target.display()),
            None if entry.header().entry_type().is_dir() => format!("{name}/"),
            None => format!("{name}={}", std::io::read_to_string(entry).unwrap()),
        }
    });
    entries.collect()
}

/// A directory with entries in that notation.
fn dir(entries: &[&str]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for entry in entries {
        let (name, rest) = entry.split_once("->").or(entry.split_once('=')).unwrap_or((entry, ""));
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        match entry {
            _ if entry.contains("->") => std::os::unix::fs::symlink(rest, path),
            _ if entry.ends_with('/') => std::fs::create_dir(path),
            _ => std::fs::write(path, rest),
        }
        .unwrap();
    }
    dir
}
