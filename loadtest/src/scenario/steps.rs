//! A scenario's steps, and whether a sandbox could take them in that order.

use coppice_proto::limits;

use super::{
    Action, Script, Step,
    operation::*,
    table::{Result, TableReader},
};

const MAX_STEPS: usize = 1000;
const MAX_FILE_KIB: u32 = 64 << 10;
/// The API takes no longer script.
const MAX_SCRIPT_BYTES: usize = 127 << 10;
const MAX_PATH_BYTES: usize = 4095;
const PLACEHOLDERS: [&str; 2] = ["token", "copy"];

/// Each kind of step, with the keys that it has besides `do`.
const KINDS: [(&str, &[&str]); 10] = [
    ("command", &["run", "expect", "contains", "exit_code", "name", "repeat"]),
    ("start", &["run"]),
    ("write", &["path", "kib", "name", "repeat"]),
    ("read", &["path", "name", "repeat"]),
    ("idle", &["time"]),
    ("suspend", &[]),
    ("resume", &[]),
    ("snapshot", &["repeat"]),
    ("restore", &["repeat"]),
    ("branch", &["count"]),
];

pub fn read(file: &TableReader, rounds: u32) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for keys in file.tables("step")? {
        if steps.len() == MAX_STEPS {
            return Err(keys.error("do", format!("a scenario has {MAX_STEPS} steps at most")));
        }
        let step = step(&keys)?;
        may_follow(&steps, &step.action).map_err(|why| keys.error("do", why))?;
        steps.push(step);
    }
    if rounds > 1 && (is_suspended(&steps) || has_branched(&steps)) {
        let why = "steps that branch, or that end suspended, cannot be taken again";
        return Err(file.error("rounds", why));
    }
    Ok(steps)
}

fn step(keys: &TableReader) -> Result<Step> {
    let Some(kind) = keys.text("do")? else {
        let mut any =
            Vec::from_iter(KINDS.iter().flat_map(|(_, known)| *known).copied().chain(["do"]));
        any.sort_unstable();
        any.dedup();
        keys.allow_only("a step", &any)?;
        return Err(keys.error("do", "it is missing"));
    };
    let Some((_, known)) = KINDS.iter().find(|(name, _)| *name == kind) else {
        let kinds = KINDS.map(|(name, _)| name).join(", ");
        return Err(keys.error("do", format!("{kind:?} is none of {kinds}")));
    };
    keys.allow_only(&format!("a {kind} step"), &[&["do"], *known].concat())?;
    let action = match kind.as_str() {
        "command" => Action::Command(Script {
            run: keys.require("run", script)?,
            exit_code: keys.integer("exit_code", 0..=255)?.unwrap_or(0),
            expect: pattern(keys, "expect")?,
            contains: pattern(keys, "contains")?,
        }),
        "start" => Action::Start(keys.require("run", script)?),
        "write" => Action::Write {
            path: keys.require("path", path)?,
            kib: keys.require("kib", |keys, key| keys.integer(key, 0..=MAX_FILE_KIB))?,
        },
        "read" => Action::Read { path: keys.require("path", path)? },
        "idle" => Action::Idle(keys.require("time", TableReader::time)?),
        "suspend" => Action::Suspend,
        "resume" => Action::Resume,
        "snapshot" => Action::Snapshot,
        "restore" => Action::Restore,
        _ => {
            Action::Branch(keys.require("count", |it, key| it.integer(key, limits::BRANCH_COUNT))?)
        }
    };
    let repeat = keys.integer("repeat", 1..=10_000)?.unwrap_or(1);
    Ok(Step { name: name(keys, kind)?, action, repeat })
}

fn name(keys: &TableReader, kind: String) -> Result<String> {
    let Some(name) = keys.text("name")?.filter(|name| *name != kind) else { return Ok(kind) };
    let ours = [CREATE, FIRST_OUTPUT, MARK, CHECK, DELETE_SNAPSHOT, DELETE];
    if ours.into_iter().chain(KINDS.map(|(kind, _)| kind)).any(|taken| taken == name) {
        return Err(keys.error("name", format!("{name:?} is another operation's")));
    }
    if !(1..=32).contains(&name.chars().count()) || name.contains(char::is_control) {
        return Err(keys.error("name", "expected 1 to 32 characters, on one line"));
    }
    Ok(name)
}

fn script(keys: &TableReader, key: &str) -> Result<Option<String>> {
    bounded(keys, key, pattern(keys, key)?, MAX_SCRIPT_BYTES)
}

fn path(keys: &TableReader, key: &str) -> Result<Option<String>> {
    bounded(keys, key, keys.text(key)?, MAX_PATH_BYTES)
}

fn bounded(
    keys: &TableReader,
    key: &str,
    text: Option<String>,
    most: usize,
) -> Result<Option<String>> {
    match text {
        Some(text) if text.trim().is_empty() || text.len() > most || text.contains('\0') => {
            Err(keys.error(key, format!("expected 1 to {most} bytes, with no NUL")))
        }
        text => Ok(text),
    }
}

/// Text with placeholders. Braces around anything but a word are a script's own.
fn pattern(keys: &TableReader, key: &str) -> Result<Option<String>> {
    let text = keys.text(key)?;
    let opened = text.iter().flat_map(|text| text.split("{{").skip(1));
    let mut words = opened.filter_map(|rest| Some(rest.split_once("}}")?.0));
    let is_word = |word: &str| !word.is_empty() && word.chars().all(char::is_alphabetic);
    if let Some(word) = words.find(|word| is_word(word) && !PLACEHOLDERS.contains(word)) {
        let why = format!("{{{{{word}}}}} is neither {{{{token}}}} nor {{{{copy}}}}");
        return Err(keys.error(key, why));
    }
    Ok(text)
}

fn may_follow(before: &[Step], action: &Action) -> Result<(), &'static str> {
    let earlier = || before.iter().map(|step| &step.action);
    let wrote =
        |wanted| earlier().any(|it| matches!(it, Action::Write { path, .. } if path == wanted));
    // A copy has none of its source's snapshots.
    let mut own = earlier().rev().take_while(|it| !matches!(it, Action::Branch(_)));
    match action {
        Action::Idle(_) => Ok(()),
        Action::Resume if is_suspended(before) => Ok(()),
        Action::Resume => Err("there is no suspend before this resume"),
        _ if is_suspended(before) => Err("the sandbox is suspended here; resume it first"),
        Action::Read { path } if !wrote(path) => Err("no step before this one writes that path"),
        Action::Restore if !own.any(|it| *it == Action::Snapshot) => {
            Err("this sandbox has taken no snapshot to restore")
        }
        Action::Branch(_) if has_branched(before) => Err("a scenario may branch only once"),
        _ => Ok(()),
    }
}

fn is_suspended(steps: &[Step]) -> bool {
    let last = steps.iter().rfind(|step| !matches!(step.action, Action::Idle(_)));
    last.is_some_and(|step| step.action == Action::Suspend)
}

fn has_branched(steps: &[Step]) -> bool {
    steps.iter().any(|step| matches!(step.action, Action::Branch(_)))
}
