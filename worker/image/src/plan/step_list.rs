//! Reads a build that arrives as a list of instructions, as one through E2B's API does.

use coppice_proto::cluster::{
    self, Steps,
    instruction::{CopyFiles, Kind, Variable},
    steps::Base,
};

use super::Source;
use crate::{
    Result,
    dockerfile::{Command, Copy, Instruction, Line, Origin},
    error::invalid,
    image::parse_reference,
    limits::INSTRUCTIONS,
};

/// Returns the base and the instructions, each of which is numbered by its step.
pub fn read(steps: &Steps) -> Result<(Source, Vec<Line<Instruction>>)> {
    if steps.instructions.len() > INSTRUCTIONS {
        return Err(invalid!("a build may have {INSTRUCTIONS} instructions at most"));
    }
    let base = match steps.base.clone().ok_or_else(|| invalid!("the steps have no base"))? {
        Base::Image(name) => parse_reference(&name).map(|_| Source::Image(name.clone()))?,
        Base::Template(name) => Source::Template(name),
    };
    Ok((base, steps.instructions.iter().cloned().map(line).collect::<Result<_>>()?))
}

fn line(
    cluster::Instruction { step, title, kind }: cluster::Instruction,
) -> Result<Line<Instruction>> {
    let parsed = match kind.ok_or_else(|| invalid!("this worker is too old for `{title:.120}`"))? {
        Kind::Run(argv) => {
            let command = Command::Argv(argv.items);
            Instruction::Run { command, mounts: Vec::new(), is_offline: false }
        }
        Kind::Copy(CopyFiles { source, destination, owner, mode }) => Instruction::Copy(Copy {
            chown: Some(owner),
            chmod: mode,
            sources: vec![Origin::Path(source)],
            destination,
            ..Copy::default()
        }),
        Kind::Env(variables) => {
            Instruction::Env(variables.items.into_iter().map(|it| (it.name, it.value)).collect())
        }
        Kind::Arg(Variable { name, value }) => Instruction::Arg(vec![(name, Some(value))]),
        Kind::User(user) => Instruction::User(user),
        Kind::Workdir(path) => Instruction::Workdir(path),
    };
    Ok(Line { number: step as usize, title, parsed })
}
