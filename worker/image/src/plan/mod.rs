//! Turns a recipe into steps, with no I/O but reading the context.
//!
//! A step's key chains on its parent's, so a change repeats that step and those after it, and
//! templates that begin alike begin with the same snapshots.

mod copy;
mod mounts;
mod recipe;
mod stage;
mod step;
mod step_list;

use std::collections::{BTreeMap, BTreeSet};

pub use self::{
    recipe::{Recipe, Source},
    step::{Action, Files, Filter, Mount, MountKind, Placement, Program, Run, Secret, Step},
};
use self::{
    recipe::{RecipeKind, Start},
    stage::State,
};
use crate::{
    Context, Digest, Location, Result, Settings,
    digest::Hasher,
    dockerfile::{self, CostMeter, Instruction, Line},
    error::invalid,
};

/// Raise this when a step starts to produce a different result from the same input.
const KEY_VERSION: &str = "1";

/// A [`Source`] after it has been looked up.
#[derive(Clone, Debug)]
pub enum Base {
    Image {
        layers: Vec<Digest>,
        settings: Settings,
    },
    /// `version` changes whenever the template's disk does.
    Template {
        version: String,
        settings: Settings,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Each comes after those that it needs, and no key comes twice.
    pub steps: Vec<Step>,
    /// The key of the template's disk.
    pub result: Digest,
    pub settings: Settings,
    /// Warnings for the build's log.
    pub notes: Vec<String>,
}

impl Plan {
    /// `bases` holds each of the recipe's sources. Keys match only within a `scope`, which must
    /// set tenants apart: an image can claim any layer's digest, and a cached step is not checked.
    pub fn new(
        recipe: &Recipe,
        bases: &BTreeMap<Source, Base>,
        context: &Context,
        scope: &str,
    ) -> Result<Self> {
        let mut seed = Hasher::default();
        seed.field(KEY_VERSION).field(scope);
        let mut planner = Planner {
            recipe,
            bases,
            context,
            seed: seed.finish(),
            cost: CostMeter::default(),
            stages: BTreeMap::new(),
            steps: Vec::new(),
            keys: BTreeSet::new(),
            notes: Vec::new(),
            unused: recipe.args.keys().filter(|it| !recipe.globals.contains_key(*it)).collect(),
            location: None,
            title: String::new(),
        };
        for &index in recipe.starts.keys() {
            planner.stage(index)?;
        }
        let last = planner.stages.pop_last();
        let (_, mut last) = last.ok_or_else(|| invalid!("there is nothing to build"))?;
        if last.has_caches {
            last.disk = planner.push(Some(&last.disk), Action::RemoveCaches, "")?;
        }
        let Planner { steps, mut notes, unused, .. } = planner;
        notes.extend(unused.iter().map(|name| format!("no ARG takes the argument `{name:.80}`")));
        Ok(Self { steps, result: last.disk, settings: last.settings, notes })
    }

    /// The steps that must run, in order, given which results are at hand.
    pub fn remaining(&self, is_cached: impl Fn(&Digest) -> bool) -> Vec<&Step> {
        let (mut wanted, mut steps) = (BTreeSet::from([&self.result]), Vec::new());
        for step in self.steps.iter().rev() {
            if wanted.contains(&step.key) && !is_cached(&step.key) {
                wanted.extend(step.needs());
                steps.push(step);
            }
        }
        steps.reverse();
        steps
    }
}

struct Planner<'a> {
    recipe: &'a Recipe,
    bases: &'a BTreeMap<Source, Base>,
    context: &'a Context,
    seed: Digest,
    cost: CostMeter,
    stages: BTreeMap<usize, State>,
    steps: Vec<Step>,
    keys: BTreeSet<Digest>,
    notes: Vec<String>,
    unused: BTreeSet<&'a String>,
    /// The location and title of the instruction that is being planned.
    location: Option<Location>,
    title: String,
}

impl Planner<'_> {
    fn stage(&mut self, index: usize) -> Result<()> {
        let recipe = self.recipe;
        let stage = &recipe.file.stages[index];
        let mut state =
            self.at_line(&stage.from, |planner, _| planner.begin(&recipe.starts[&index]))?;
        for line in &self.take_triggers(&mut state, stage.from.number)? {
            self.at_line(line, |planner, instruction| {
                let applied = planner.apply(&mut state, index, instruction);
                applied.map_err(|error| error.with_context(format_args!("`{}`", line.title)))
            })?;
        }
        for line in &stage.instructions {
            self.at_line(line, |planner, instruction| {
                planner.apply(&mut state, index, instruction)
            })?;
        }
        self.stages.insert(index, state);
        Ok(())
    }

    /// The `ONBUILD` instructions of the stage's base. They run once, and go no further.
    fn take_triggers(&mut self, state: &mut State, line: usize) -> Result<Vec<Line<Instruction>>> {
        // A template that is just an image keeps them, for the Dockerfiles that build on it.
        if self.recipe.kind == RecipeKind::Name || state.settings.on_build.is_empty() {
            return Ok(Vec::new());
        }
        let texts = std::mem::take(&mut state.settings.on_build);
        if self.recipe.kind == RecipeKind::Steps {
            self.note("the base's ONBUILD instructions are skipped, since they need a Dockerfile");
            return Ok(Vec::new());
        }
        dockerfile::triggers(&texts, line, &self.cost)
    }

    fn at_line<T, R>(
        &mut self,
        line: &Line<T>,
        plan: impl FnOnce(&mut Self, &T) -> Result<R>,
    ) -> Result<R> {
        (self.location, self.title) = (self.recipe.locate(line.number), line.title.clone());
        let planned = plan(self, &line.parsed);
        planned.map_err(|error| match self.location {
            Some(location) => error.at(location),
            None => error,
        })
    }

    /// Adds a warning about the current instruction.
    fn note(&mut self, text: &str) {
        self.notes.push(match self.location {
            Some(Location::Line(number)) => format!("line {number}: {text}"),
            Some(Location::Step(number)) => format!("step {number}: {text}"),
            None => text.into(),
        });
    }

    /// The disk and settings that a stage, an image or a template ends with.
    fn resolve(&mut self, start: &Start) -> Result<(Digest, Settings)> {
        let source = match start {
            Start::Scratch => {
                return Ok((self.push(None, Action::Empty, "")?, Settings::default()));
            }
            Start::Stage(index) => {
                let stage = self.stages.get(index);
                let stage = stage.ok_or_else(|| invalid!("stage {index} has not been planned"))?;
                return Ok((stage.disk.clone(), stage.settings.clone()));
            }
            Start::Source(source) => source,
        };
        match self.bases.get(source).ok_or_else(|| invalid!("{source} has not been looked up"))? {
            Base::Template { version, settings } => {
                Ok((self.push(None, Action::Template(source.clone()), version)?, settings.clone()))
            }
            Base::Image { layers, settings } => {
                let mut disk = self.push(None, Action::Empty, "")?;
                for (index, layer) in layers.iter().enumerate() {
                    let action = Action::Layer { image: source.clone(), index };
                    disk = self.push(Some(&disk), action, layer.as_str())?;
                }
                Ok((disk, settings.clone()))
            }
        }
    }

    fn push(&mut self, parent: Option<&Digest>, action: Action, content: &str) -> Result<Digest> {
        let key = action.key(parent.unwrap_or(&self.seed), content);
        if self.keys.insert(key.clone()) {
            self.cost.spend_retained(size_of::<Step>() + self.title.len())?;
            let (parent, location, title) = (parent.cloned(), self.location, self.title.clone());
            self.steps.push(Step { key: key.clone(), parent, location, title, action });
        }
        Ok(key)
    }
}
