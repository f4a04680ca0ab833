//! Applies a copy's `--parents` and `--exclude` to a directory of the context.

use std::path::{Path, PathBuf};

use super::ignore::{Ignore, fixed_start};
use crate::{Filter, Result, archive::Member, dockerfile::CostMeter};

pub struct Selection<'a> {
    /// The start of each pattern in `include`, which rules most paths out cheaply.
    starts: Vec<PathBuf>,
    /// It "excludes" the paths that are to be included.
    include: Ignore,
    exclude: Ignore,
    cost: &'a CostMeter,
}

impl<'a> Selection<'a> {
    pub fn new(Filter { include, exclude }: &Filter, cost: &'a CostMeter) -> Result<Self> {
        cost.spend_patterns(include.len() + exclude.len())?;
        Ok(Self {
            starts: include.iter().map(|pattern| fixed_start(pattern)).collect(),
            include: Ignore::of(include)?,
            exclude: Ignore::of(exclude)?,
            cost,
        })
    }

    /// Visits the selected members, each after the directories above it.
    pub fn visit<'m>(
        &self,
        members: impl Iterator<Item = (&'m Path, &'m Member)>,
        visit: &mut impl FnMut(&Path, &Member) -> Result<()>,
    ) -> Result<()> {
        let mut unvisited_parents: Vec<(&Path, &Member)> = Vec::new();
        for (name, member) in members {
            while unvisited_parents.last().is_some_and(|(dir, _)| !name.starts_with(dir)) {
                unvisited_parents.pop();
            }
            unvisited_parents.push((name, member));
            if self.selects(name)? {
                unvisited_parents.drain(..).try_for_each(|(name, member)| visit(name, member))?;
            }
        }
        Ok(())
    }

    fn selects(&self, name: &Path) -> Result<bool> {
        self.cost.spend(8 * self.starts.len())?;
        let includes_all = self.starts.is_empty();
        if !includes_all && !self.starts.iter().any(|start| name.starts_with(start)) {
            return Ok(false);
        }
        let is_selected =
            (includes_all || self.include.excludes(name)) && !self.exclude.excludes(name);
        // The visitor pays for what is selected.
        self.cost.spend(if is_selected { 0 } else { name.as_os_str().len() })?;
        Ok(is_selected)
    }
}
