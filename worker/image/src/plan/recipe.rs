//! What a template is to be made of, and which images and templates that takes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use coppice_proto::cluster::Steps;

use super::{Base, step_list};
use crate::{
    Download, Error, Location, Result,
    dockerfile::{
        self, Copy, CostMeter, Dockerfile, Expander, From, Instruction, Line, MountFlag, Stage,
    },
    error::invalid,
    image::parse_reference,
    limits::SOURCES,
};

/// In `FROM` and `COPY --from`, it makes the name a template's.
const TEMPLATE: &str = "template://";

const PLATFORM: [(&str, &str); 5] = [
    ("PLATFORM", "linux/amd64"),
    ("OS", "linux"),
    ("OSVERSION", ""),
    ("ARCH", "amd64"),
    ("VARIANT", ""),
];

/// Something that a recipe builds on or copies from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Image(String),
    Template(String),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Image(name) => write!(f, "{name:.200}"),
            Self::Template(name) => write!(f, "{TEMPLATE}{name:.200}"),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Start {
    Scratch,
    Stage(usize),
    Source(Source),
}

/// The form in which the user gave a recipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RecipeKind {
    /// The name of an image or a template, and no instructions.
    Name,
    Dockerfile,
    Steps,
}

#[derive(Debug)]
pub struct Recipe {
    pub(super) file: Dockerfile,
    pub(super) kind: RecipeKind,
    pub(super) args: BTreeMap<String, String>,
    /// The values of the `ARG`s before the first `FROM`.
    pub(super) globals: BTreeMap<String, String>,
    /// The base of each stage that the target needs. The target is the last.
    pub(super) starts: BTreeMap<usize, Start>,
    sources: BTreeSet<Source>,
    reads_the_context: bool,
    /// What each download with no checksum turned out to be.
    pub(super) versions: BTreeMap<Download, String>,
}

impl Recipe {
    /// An image or a template as it is.
    pub fn of(source: Source) -> Self {
        Self::one_stage(RecipeKind::Name, source, Vec::new())
    }

    pub fn steps(steps: &Steps) -> Result<Self> {
        let (base, instructions) = step_list::read(steps)?;
        Ok(Self::one_stage(RecipeKind::Steps, base, instructions))
    }

    fn one_stage(kind: RecipeKind, source: Source, instructions: Vec<Line<Instruction>>) -> Self {
        let parsed = From { image: source.to_string(), platform: None, name: None };
        let from = Line { number: 0, title: format!("FROM {source}"), parsed };
        let reads_the_context = instructions.iter().any(|line| line.parsed.reads_the_context());
        let stages = vec![Stage { from, instructions }];
        Self {
            file: Dockerfile { escape: '\\', globals: Vec::new(), stages },
            kind,
            args: BTreeMap::new(),
            globals: BTreeMap::new(),
            starts: [(0, Start::Source(source.clone()))].into(),
            sources: [source].into(),
            reads_the_context,
            versions: BTreeMap::new(),
        }
    }

    /// `target` names the stage to build, in place of the last.
    pub fn dockerfile(
        text: &[u8],
        args: BTreeMap<String, String>,
        target: Option<&str>,
    ) -> Result<Self> {
        let file = Dockerfile::parse(text)?;
        let target = match target {
            None => file.stages.len() - 1,
            Some(name) => file.stage(name).ok_or_else(|| {
                Error::NotFound(format!("the Dockerfile has no stage called `{name:.80}`"))
            })?,
        };
        let (globals, starts, sources, reads_the_context, versions) = Default::default();
        let mut recipe = Self {
            file,
            kind: RecipeKind::Dockerfile,
            args,
            globals,
            starts,
            sources,
            reads_the_context,
            versions,
        };
        let cost = CostMeter::default();
        recipe.globals = recipe.declare_globals(target, &cost)?;
        recipe.collect_stages(target, &BTreeMap::new(), &cost)?;
        Ok(recipe)
    }

    /// Adds what the `ONBUILD` instructions of these bases read. The recipe may then have more
    /// sources, and may read the context.
    pub fn add_triggers(&mut self, bases: &BTreeMap<Source, Base>) -> Result<()> {
        match self.starts.keys().next_back().copied() {
            Some(target) if self.kind == RecipeKind::Dockerfile => {
                self.collect_stages(target, bases, &CostMeter::default())
            }
            _ => Ok(()),
        }
    }

    /// Records what [`Download::verify`] returned. A plan's keys hold only once that is done for
    /// each of its downloads that has no checksum.
    pub fn set_version(&mut self, download: Download, version: String) {
        self.versions.insert(download, version);
    }

    /// What must be looked up before it can be planned.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.sources.iter()
    }

    /// Whether it copies or mounts any file from a context.
    pub fn reads_the_context(&self) -> bool {
        self.reads_the_context
    }

    /// Where the instruction with this number stands, if the user wrote any.
    pub(super) fn locate(&self, number: usize) -> Option<Location> {
        match self.kind {
            RecipeKind::Name => None,
            RecipeKind::Dockerfile => Some(Location::Line(number)),
            RecipeKind::Steps => Some(Location::Step(number)),
        }
    }

    pub(super) fn expander<'a>(
        &self,
        variables: [&'a BTreeMap<String, String>; 2],
        cost: &'a CostMeter,
    ) -> Expander<'a> {
        Expander {
            variables,
            escape: self.file.escape,
            is_literal: self.kind == RecipeKind::Steps,
            cost,
        }
    }

    fn declare_globals(&self, target: usize, cost: &CostMeter) -> Result<BTreeMap<String, String>> {
        let named = |side| PLATFORM.map(|(name, value)| (format!("{side}{name}"), value.into()));
        let mut globals: BTreeMap<String, String> =
            ["TARGET", "BUILD"].into_iter().flat_map(named).collect();
        let stage = self.file.stages[target].from.parsed.name.as_deref().unwrap_or("default");
        globals.insert("TARGETSTAGE".to_owned(), stage.to_owned());
        for (name, value) in &mut globals {
            if let Some(given) = self.args.get(name) {
                value.clone_from(given);
            }
        }
        for line in &self.file.globals {
            let Instruction::Arg(declared) = &line.parsed else { continue };
            for (name, default) in declared {
                let expander = self.expander([&globals; 2], cost);
                let value = self.argument(name, default.as_deref(), expander);
                let value = value.map_err(|error| error.at_line(line.number))?;
                globals.extend(value.map(|value| (name.clone(), value)));
            }
        }
        Ok(globals)
    }

    /// What an `ARG` stands for: the build's own value, or else its default.
    pub(super) fn argument(
        &self,
        name: &str,
        default: Option<&str>,
        expander: Expander,
    ) -> Result<Option<String>> {
        match self.args.get(name) {
            Some(given) => expander.cost.spend_retained(given.len()).map(|()| Some(given.clone())),
            None => default.map(|default| expander.word(default)).transpose(),
        }
    }

    /// Finds the stages and sources that the target needs. No other is fetched or built.
    fn collect_stages(
        &mut self,
        target: usize,
        bases: &BTreeMap<Source, Base>,
        cost: &CostMeter,
    ) -> Result<()> {
        let mut pending = BTreeSet::from([target]);
        while let Some(index) = pending.pop_last() {
            let Stage { from, instructions } = &self.file.stages[index];
            let start = self.base(index, cost).map_err(|error| error.at_line(from.number))?;
            let mut needed = vec![start.clone()];
            let triggers = dockerfile::triggers(&self.on_build(&start, bases), from.number, cost)?;
            for line in triggers.iter().chain(instructions) {
                self.reads_the_context |= line.parsed.reads_the_context();
                let inputs = self.inputs(index, &line.parsed);
                needed.extend(inputs.map_err(|error| error.at_line(line.number))?);
            }
            for start in needed {
                match start {
                    Start::Scratch => {}
                    Start::Stage(earlier) => _ = pending.insert(earlier),
                    Start::Source(source) => _ = self.sources.insert(source),
                }
            }
            self.starts.insert(index, start);
        }
        if self.sources.len() > SOURCES {
            let message = format!("the Dockerfile names more than {SOURCES} images and templates");
            return Err(Error::TooLarge(message));
        }
        Ok(())
    }

    /// The `ONBUILD` instructions of a stage's base, if that base is known yet.
    fn on_build(&self, start: &Start, bases: &BTreeMap<Source, Base>) -> Vec<String> {
        match start {
            Start::Scratch => Vec::new(),
            Start::Stage(earlier) => {
                let lines = self.file.stages[*earlier].instructions.iter();
                let texts = lines.filter_map(|line| match &line.parsed {
                    Instruction::OnBuild(text) => Some(text.clone()),
                    _ => None,
                });
                texts.collect()
            }
            Start::Source(source) => match bases.get(source) {
                Some(Base::Image { settings, .. } | Base::Template { settings, .. }) => {
                    settings.on_build.clone()
                }
                None => Vec::new(),
            },
        }
    }

    /// The stages, images and templates that an instruction reads.
    fn inputs(&self, stage: usize, instruction: &Instruction) -> Result<Vec<Start>> {
        match instruction {
            Instruction::Refused(why) => Err(invalid!("{why}")),
            Instruction::Copy(Copy { from: Some(name), .. }) => {
                Ok(vec![self.copy_source(stage, name)?])
            }
            Instruction::Run { mounts, .. } => {
                let names = mounts.iter().filter_map(MountFlag::origin);
                names.map(|name| self.copy_source(stage, name)).collect()
            }
            _ => Ok(Vec::new()),
        }
    }

    fn base(&self, stage: usize, cost: &CostMeter) -> Result<Start> {
        let From { image, platform, .. } = &self.file.stages[stage].from.parsed;
        let expander = self.expander([&self.globals; 2], cost);
        let platform = expander.word(platform.as_deref().unwrap_or_default())?;
        let architecture = platform.strip_prefix("linux/").unwrap_or(&platform);
        if !matches!(architecture.split('/').next(), Some("" | "linux" | "amd64" | "x86_64")) {
            return Err(invalid!("sandboxes are linux/amd64, not {platform:.80}"));
        }
        match expander.word(image)? {
            name if name.is_empty() => {
                Err(invalid!("`{image:.80}` is empty; give its ARG a value before the first FROM"))
            }
            name => self.start(stage, &name),
        }
    }

    /// Resolves the `--from` of a `COPY`, or the `from` of a mount, in this stage.
    pub(super) fn copy_source(&self, stage: usize, name: &str) -> Result<Start> {
        let name = name.trim_matches(['"', '\'']);
        let named = || self.file.stage_before(stage, name).or_else(|| self.file.stage(name));
        match name.parse().ok().or_else(named) {
            Some(earlier) if earlier < stage => Ok(Start::Stage(earlier)),
            Some(_) => Err(invalid!("the stage `{name:.80}` must come before this one")),
            None if name.contains('$') => {
                Err(invalid!("--from takes no variable; name a stage: FROM {name:.80} AS NAME"))
            }
            None => self.start(stage, name),
        }
    }

    fn start(&self, stage: usize, name: &str) -> Result<Start> {
        Ok(if let Some(earlier) = self.file.stage_before(stage, name) {
            Start::Stage(earlier)
        } else if name == "scratch" {
            Start::Scratch
        } else if let Some(template) = name.strip_prefix(TEMPLATE) {
            Start::Source(Source::Template(template.into()))
        } else {
            parse_reference(name)?;
            Start::Source(Source::Image(name.into()))
        })
    }
}
