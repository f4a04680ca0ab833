//! Keeps a short Dockerfile from asking for much time or memory.

use std::cell::Cell;

use globset::GlobSet;

use crate::{Error, Result, limits::PLANNING_BYTES, pattern};

/// What a byte that stays in memory costs, against one that is only looked at.
const KEEPING: usize = 16;
const COMPILING: usize = 64 << 10;

#[derive(Default)]
pub struct Effort(Cell<usize>);

impl Effort {
    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.0.set(self.0.get().saturating_add(bytes));
        if self.0.get() > PLANNING_BYTES {
            let why = "the build expands or copies too much to be planned; split it into templates";
            return Err(Error::TooLarge(why.into()));
        }
        Ok(())
    }

    pub fn keep(&self, bytes: usize) -> Result<()> {
        self.spend(bytes.saturating_mul(KEEPING))
    }

    pub fn compile(&self, text: &str, in_paths: bool) -> Result<GlobSet> {
        self.spend(COMPILING)?;
        pattern::compile([pattern::parse(text, in_paths)?])
    }
}
