//! Reads a Dockerfile. Words keep their quotes and variables, since what those mean depends on the
//! base image; the planner expands them.

mod cost;
mod expand;
mod instruction;
mod lines;
mod mount;
mod words;

pub use self::{
    cost::CostMeter,
    expand::Expander,
    instruction::{Command, Copy, Instruction, Origin, boolean},
    lines::text_lines,
    mount::MountFlag,
};
use self::{instruction::Parsed, lines::Statements};
use crate::{
    Error, Result,
    error::invalid,
    limits::{DOCKERFILE_BYTES, INSTRUCTIONS},
};

#[derive(Debug)]
pub struct Dockerfile {
    pub escape: char,
    /// The `ARG`s before the first `FROM`.
    pub globals: Vec<Line<Instruction>>,
    /// The stages. There is at least one.
    pub stages: Vec<Stage>,
}

#[derive(Debug)]
pub struct Stage {
    pub from: Line<From>,
    pub instructions: Vec<Line<Instruction>>,
}

#[derive(Debug)]
pub struct From {
    pub image: String,
    pub platform: Option<String>,
    /// The stage's name, in lower case.
    pub name: Option<String>,
}

#[derive(Debug)]
pub struct Line<T> {
    pub number: usize,
    /// The instruction in short, for a log.
    pub title: String,
    pub parsed: T,
}

impl Dockerfile {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > DOCKERFILE_BYTES {
            let why = format!("the Dockerfile exceeds {} KiB", DOCKERFILE_BYTES >> 10);
            return Err(Error::TooLarge(why));
        }
        let mut statements = Statements::new(bytes)?;
        let mut file = Self { escape: statements.escape, globals: Vec::new(), stages: Vec::new() };
        let mut count = 0;
        while let Some(statement) = statements.next()? {
            let (number, title) = (statement.line, statement.title());
            count += 1;
            if count > INSTRUCTIONS {
                let why = invalid!("a Dockerfile may have {INSTRUCTIONS} instructions at most");
                return Err(why.at_line(number));
            }
            let is_in_a_stage = statement.keyword != "FROM" && !file.stages.is_empty();
            let parsed = match instruction::parse(statement, file.escape) {
                Err(why) if is_in_a_stage => {
                    Ok(Parsed::Other(Instruction::Refused(why.to_string())))
                }
                parsed => parsed,
            };
            parsed
                .and_then(|parsed| file.add(Line { number, title, parsed }))
                .map_err(|error| error.at_line(number))?;
        }
        if file.stages.is_empty() { Err(invalid!("the Dockerfile has no FROM")) } else { Ok(file) }
    }

    fn add(&mut self, Line { number, title, parsed }: Line<Parsed>) -> Result<()> {
        match (parsed, self.stages.last_mut()) {
            (Parsed::From(parsed), _) => {
                let from = Line { number, title, parsed };
                self.stages.push(Stage { from, instructions: Vec::new() });
            }
            (Parsed::Other(parsed), Some(stage)) => {
                stage.instructions.push(Line { number, title, parsed });
            }
            (Parsed::Other(parsed @ Instruction::Arg(_)), None) => {
                self.globals.push(Line { number, title, parsed });
            }
            (Parsed::Other(_), None) => return Err(invalid!("only ARG may come before FROM")),
        }
        Ok(())
    }

    pub fn stage(&self, name: &str) -> Option<usize> {
        self.stage_before(self.stages.len(), name)
    }

    /// The last stage of this name before the stage `end`. Several stages may share a name.
    pub fn stage_before(&self, end: usize, name: &str) -> Option<usize> {
        let name = Some(name.to_ascii_lowercase());
        self.stages[..end].iter().rposition(|stage| stage.from.parsed.name == name)
    }
}

/// Parses a base's `ONBUILD` instructions. They count as part of the `FROM` at line `number`.
pub fn triggers(
    texts: &[String],
    number: usize,
    cost: &CostMeter,
) -> Result<Vec<Line<Instruction>>> {
    let parse = |text: &String| -> Result<Line<Instruction>> {
        cost.spend_retained(size_of::<Line<Instruction>>() + text.len())?;
        // An error's own line number would be one within the text, so it is left out.
        let malformed = |_: Error| invalid!("it is not one whole instruction");
        let mut statements = Statements::new(text.as_bytes()).map_err(malformed)?;
        let statement = statements.next().map_err(malformed)?;
        let (Some(statement), Ok(None)) = (statement, statements.next()) else {
            return Err(invalid!("it is not one whole instruction"));
        };
        let title = format!("ONBUILD {}", statement.title());
        match instruction::parse(statement, statements.escape)? {
            Parsed::From(_) | Parsed::Other(Instruction::OnBuild(_)) => {
                Err(invalid!("ONBUILD cannot take FROM or ONBUILD"))
            }
            Parsed::Other(parsed) => Ok(Line { number, title, parsed }),
        }
    };
    if texts.len() > INSTRUCTIONS {
        let why = invalid!("the base has more than {INSTRUCTIONS} ONBUILD instructions");
        return Err(why.at_line(number));
    }
    let mut lines = Vec::new();
    for text in texts {
        let first_line = words::without_credentials(text.lines().next().unwrap_or_default());
        let subject = format!("`ONBUILD {first_line:.80}`");
        lines.push(parse(text).map_err(|error| error.with_context(subject).at_line(number))?);
    }
    Ok(lines)
}
