//! An earlier build of Coppice, which some benchmarks run as their baseline.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `COPPICE_TEST_RELEASED_BINARY` | Its `coppice`: the last release, unless the user chose another |
//! | `COPPICE_BENCH_EARLIER_IS_BASELINE` | `1` says that the user chose it, so its times count too |
//! | `COPPICE_BENCH_EARLIER_SEED_DIR` | A stopped data directory that it made, if there is one |

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use coppice_tests::{DevOptions, Settings};

pub fn dev_options() -> Result<DevOptions> {
    let binary = Settings::get().released_binary.clone();
    let binary = binary.context("there is no earlier build; set COPPICE_TEST_RELEASED_BINARY")?;
    let seed = env::var_os("COPPICE_BENCH_EARLIER_SEED_DIR").map(PathBuf::from);
    Ok(DevOptions::default().other_build(binary, seed))
}

pub fn is_baseline() -> bool {
    env::var_os("COPPICE_BENCH_EARLIER_IS_BASELINE").is_some_and(|flag| flag == "1")
}
