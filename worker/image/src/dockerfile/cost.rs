//! Keeps a short Dockerfile from asking for much time or memory.

use std::cell::Cell;

use globset::GlobSet;
use regex::Regex;

use crate::{Error, Result, error::invalid, limits::PLANNING_BYTES, pattern};

/// The cost of a byte that stays in memory, relative to one that is only read.
const RETAINED_BYTE_COST: usize = 16;
const GLOB_COST: usize = 64 << 10;

#[derive(Default)]
pub struct CostMeter(Cell<usize>);

impl CostMeter {
    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.0.set(self.0.get().saturating_add(bytes));
        if self.0.get() > PLANNING_BYTES {
            let why = "the build expands or copies too much to be planned; split it into templates";
            return Err(Error::TooLarge(why.into()));
        }
        Ok(())
    }

    pub fn spend_retained(&self, bytes: usize) -> Result<()> {
        self.spend(bytes.saturating_mul(RETAINED_BYTE_COST))
    }

    pub fn spend_patterns(&self, count: usize) -> Result<()> {
        self.spend(count.saturating_mul(GLOB_COST))
    }

    pub fn compile(&self, text: &str) -> Result<GlobSet> {
        self.spend_patterns(1)?;
        pattern::compile([pattern::parse(text)?])
    }

    /// Compiles a regular expression, and charges for one search of `text` as well.
    pub fn compile_regex(&self, regex: &str, text: &str) -> Result<Regex> {
        self.spend(GLOB_COST.saturating_add(regex.len().saturating_mul(text.len())))?;
        Regex::new(&format!("(?s){regex}")).map_err(|_| invalid!("a pattern is too complex"))
    }
}
