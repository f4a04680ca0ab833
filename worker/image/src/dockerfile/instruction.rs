//! Parses a statement into an instruction.

use super::{
    From, MountFlag,
    lines::{Heredoc, Statement},
    words,
};
use crate::{Error, Result, download::is_remote, error::invalid, limits::MOUNTS};

pub enum Parsed {
    From(From),
    Other(Instruction),
}

#[derive(Debug)]
pub enum Instruction {
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    Run {
        command: Command,
        mounts: Vec<MountFlag>,
        is_offline: bool,
    },
    Copy(Copy),
    /// The text of an instruction for the stages that start from this one.
    OnBuild(String),
    /// An instruction such as `LABEL`, which describes the image and changes nothing in a sandbox.
    Metadata,
    /// Why a line cannot be built. That is an error only if the build needs its stage.
    Refused(String),
}

impl Instruction {
    /// Whether it may copy or mount a file from the context.
    pub fn reads_the_context(&self) -> bool {
        match self {
            Self::Copy(Copy { from: None, sources, .. }) => {
                sources.iter().any(|source| matches!(source, Origin::Path(it) if !is_remote(it)))
            }
            Self::Run { mounts, .. } => mounts.iter().any(MountFlag::may_read_the_context),
            _ => false,
        }
    }
}

#[derive(Debug)]
pub enum Command {
    Argv(Vec<String>),
    Shell(String),
    /// A heredoc that names its interpreter.
    Script(String),
}

#[derive(Debug, Default)]
pub struct Copy {
    pub is_add: bool,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
    pub exclude: Vec<String>,
    pub keeps_parents: bool,
    pub checksum: Option<String>,
    pub keeps_git_dir: bool,
    /// By default `ADD` unpacks a local tar, and not one that it fetches.
    pub unpacks: Option<bool>,
    pub sources: Vec<Origin>,
    pub destination: String,
}

#[derive(Debug)]
pub enum Origin {
    Path(String),
    Heredoc { name: String, body: String, is_quoted: bool },
}

type Flags<'a> = Vec<(&'a str, &'a str)>;

pub fn parse(statement: Statement, escape: char) -> Result<Parsed> {
    let Statement { keyword, rest, heredocs, .. } = statement;
    let (flags, rest) = flags(&rest, escape);
    let bare = || match flags.first() {
        Some((flag, _)) => Err(unsupported(&keyword, flag)),
        None if rest.is_empty() => Err(invalid!("{keyword} needs an argument")),
        None => Ok(rest),
    };
    Ok(Parsed::Other(match &*keyword {
        "FROM" => return from(&flags, rest, escape).map(Parsed::From),
        "RUN" => run(&flags, rest, &heredocs)?,
        "COPY" | "ADD" => Instruction::Copy(copy(&keyword, &flags, rest, heredocs, escape)?),
        "ARG" => Instruction::Arg(pairs(bare()?, escape)?),
        "ENV" => Instruction::Env(env(bare()?, escape)?),
        "WORKDIR" => Instruction::Workdir(bare()?.into()),
        "USER" => match words::split(bare()?, escape)[..] {
            [user] => Instruction::User(user.into()),
            _ => return Err(invalid!("USER takes one word, and a comment needs its own line")),
        },
        "CMD" => Instruction::Cmd(command(bare()?)?),
        "ENTRYPOINT" => Instruction::Entrypoint(command(bare()?)?),
        "SHELL" => match command(bare()?)? {
            Command::Argv(argv) if !argv.is_empty() => Instruction::Shell(argv),
            _ => return Err(invalid!(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#)),
        },
        "LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" | "HEALTHCHECK" => {
            Instruction::Metadata
        }
        "ONBUILD" => match &*words::first(bare()?).0.to_ascii_uppercase() {
            inner @ ("ONBUILD" | "FROM" | "MAINTAINER") => {
                return Err(invalid!("ONBUILD cannot take {inner}"));
            }
            _ => Instruction::OnBuild(with_heredocs(rest, &heredocs)),
        },
        _ => {
            let word = keyword.escape_debug().to_string();
            return Err(invalid!("`{word:.40}` is no instruction; is a {escape} missing above?"));
        }
    }))
}

fn unsupported(keyword: &str, flag: &str) -> Error {
    invalid!("{keyword} --{flag:.80} is not supported")
}

fn flags(mut text: &str, escape: char) -> (Flags<'_>, &str) {
    let mut flags = Vec::new();
    while let Some((word, rest)) = words::next(text, escape)
        && let Some(flag) = word.strip_prefix("--")
    {
        text = rest;
        if flag.is_empty() {
            break;
        }
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
    }
    (flags, text)
}

/// A flag or an option that is given with no value is true.
pub fn boolean(name: &str, value: &str) -> Result<bool> {
    match &*value.trim_matches(['"', '\'']).to_ascii_lowercase() {
        "" | "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(invalid!("`{name:.80}` takes true or false, not `{value:.80}`")),
    }
}

fn from(flags: &Flags, rest: &str, escape: char) -> Result<From> {
    let platform = match flags[..] {
        [] => None,
        [("platform", platform)] => Some(platform.into()),
        [("platform", _), (flag, _), ..] | [(flag, _), ..] => {
            return Err(unsupported("FROM", flag));
        }
    };
    let (image, name) = match words::split(rest, escape)[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => (image, Some(name)),
        _ => return Err(invalid!("expected FROM IMAGE or FROM IMAGE AS NAME, and nothing more")),
    };
    if let Some(name) = name
        && !(name.starts_with(|it: char| it.is_ascii_alphabetic())
            && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it)))
    {
        return Err(invalid!("a stage's name is a letter, then letters, digits, `-`, `_` or `.`"));
    }
    Ok(From { image: image.into(), platform, name: name.map(str::to_ascii_lowercase) })
}

fn pairs(text: &str, escape: char) -> Result<Vec<(String, Option<String>)>> {
    let words = words::split(text, escape).into_iter().take_while(|word| !word.starts_with('#'));
    let pairs = words.map(|word| match word.split_once('=') {
        Some(("", _)) => Err(invalid!("`=` needs a name right before it")),
        Some((name, value)) => Ok((name.into(), Some(value.into()))),
        None => Ok((word.into(), None)),
    });
    pairs.collect()
}

fn env(text: &str, escape: char) -> Result<Vec<(String, String)>> {
    let lacks = |name: &str| invalid!("`{name:.80}` has no value; write NAME=\"some value\"");
    match words::first(text) {
        (name, "") if !name.contains('=') => Err(lacks(name)),
        (name, value) if !name.contains('=') => Ok(vec![(name.into(), value.into())]),
        _ => pairs(text, escape)?
            .into_iter()
            .map(|(name, value)| value.ok_or_else(|| lacks(&name)).map(|value| (name, value)))
            .collect(),
    }
}

/// Text that is not JSON, such as `[ -f x ] && y`, is for the shell.
fn list(text: &str) -> Result<Option<Vec<String>>> {
    if serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).is_err() {
        return Ok(None);
    }
    serde_json::from_str(text).map(Some).map_err(|_| invalid!("a JSON list may hold only strings"))
}

fn command(text: &str) -> Result<Command> {
    Ok(list(text)?.map_or_else(|| Command::Shell(text.into()), Command::Argv))
}

fn run(flags: &Flags, rest: &str, heredocs: &[Heredoc]) -> Result<Instruction> {
    let (mut mounts, mut is_offline) = (Vec::new(), false);
    for &(flag, value) in flags {
        match (flag, value.trim_matches(['"', '\''])) {
            ("mount", _) if mounts.len() == MOUNTS => {
                return Err(invalid!("a RUN may have {MOUNTS} mounts at most"));
            }
            ("mount", _) => mounts.push(MountFlag::parse(value)?),
            ("network", "none") => is_offline = true,
            // The build's VM is a step's host, and a step already has all of it.
            ("network", "default" | "host") | ("security", "sandbox" | "insecure") => {}
            _ => return Err(unsupported("RUN", &format!("{flag}={value}"))),
        }
    }
    let command = match heredocs {
        [] => command(rest)?,
        [Heredoc { marker, body }] if words::split(rest, '\\') == marker.words && is_bare(rest) => {
            let script = body.clone();
            if script.starts_with("#!") { Command::Script(script) } else { Command::Shell(script) }
        }
        _ => Command::Shell(with_heredocs(rest, heredocs)),
    };
    if rest.is_empty() || matches!(&command, Command::Argv(argv) if argv.is_empty()) {
        return Err(invalid!("RUN needs a command"));
    }
    Ok(Instruction::Run { command, mounts, is_offline })
}

fn with_heredocs(line: &str, heredocs: &[Heredoc]) -> String {
    let bodies = heredocs.iter().map(|it| format!("\n{}{}", it.body, it.marker.name));
    std::iter::once(line.to_owned()).chain(bodies).collect()
}

fn is_bare(marker: &str) -> bool {
    !marker.contains(['>', '|', ';', '&'])
}

fn copy(
    keyword: &str,
    flags: &Flags,
    rest: &str,
    heredocs: Vec<Heredoc>,
    escape: char,
) -> Result<Copy> {
    let mut copy = Copy { is_add: keyword == "ADD", ..Copy::default() };
    for &(flag, value) in flags {
        let slot = match flag {
            "from" if !copy.is_add => &mut copy.from,
            "chown" => &mut copy.chown,
            "chmod" => &mut copy.chmod,
            "checksum" if copy.is_add => &mut copy.checksum,
            "keep-git-dir" if copy.is_add => {
                copy.keeps_git_dir = boolean(flag, value)?;
                continue;
            }
            "unpack" if copy.is_add => {
                copy.unpacks = Some(boolean(flag, value)?);
                continue;
            }
            "exclude" if !value.is_empty() => {
                copy.exclude.push(value.into());
                continue;
            }
            "exclude" => return Err(invalid!("write --exclude=PATTERN")),
            "parents" if !copy.is_add => {
                copy.keeps_parents = boolean(flag, value)?;
                continue;
            }
            // It changes how Docker caches the step, and not what the step makes.
            "link" => continue,
            _ => return Err(unsupported(keyword, flag)),
        };
        if value.is_empty() || slot.replace(value.into()).is_some() {
            return Err(invalid!("write --{flag}=VALUE, once"));
        }
    }
    let words = list(rest)?;
    if words.is_none() && rest.starts_with('[') && rest.ends_with(']') && rest.contains(',') {
        return Err(invalid!("the list is not JSON; put each path in double quotes"));
    }
    let mut words =
        words.unwrap_or_else(|| words::split(rest, escape).into_iter().map(Into::into).collect());
    if words.iter().any(|word| word == "#") {
        return Err(invalid!("a comment needs its own line"));
    }
    copy.destination = words.pop().unwrap_or_default();
    let (mut words, mut heredocs) = (words.into_iter(), heredocs.into_iter().peekable());
    while let Some(word) = words.next() {
        copy.sources.push(match heredocs.next_if(|it| it.marker.words[0] == word) {
            Some(Heredoc { marker, body }) => {
                words.by_ref().take(marker.words.len() - 1).for_each(drop);
                Origin::Heredoc { name: marker.name, body, is_quoted: marker.is_quoted }
            }
            None => Origin::Path(word),
        });
    }
    if copy.sources.is_empty() || heredocs.next().is_some() {
        return Err(invalid!("{keyword} needs a source and then a destination"));
    }
    Ok(copy)
}
