//! A role's TOML file. Its keys are the role's flags, so each setting is declared and checked in
//! one place, and the file's values are simply added to the command line where it has none.

use std::{
    collections::BTreeMap,
    error::Error as _,
    ffi::OsString,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, Command, ValueHint, builder::Resettable, parser::ValueSource};
use toml::{Spanned, Value};

const MAX_FILE_BYTES: u64 = 1 << 20;
const FLAG: &str = "config";

#[derive(clap::Args)]
pub struct ConfigFile {
    /// A TOML file whose keys are these flags, with `_` for `-`. Flags and environment variables
    /// override the file
    #[arg(long, global = true, value_name = "FILE", env = "COPPICE_CONFIG")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    /// Names a setting in an error message: by its file and key, or by its flag.
    pub fn setting(&self, key: &str) -> String {
        match &self.config {
            Some(file) => format!("{}: `{key}`", file.display()),
            None => format!("--{}", key.replace('_', "-")),
        }
    }
}

/// Returns the command line with the settings of its `--config` file added, if it names one.
pub fn expand_arguments(cli: Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let role = arguments.get(1).and_then(|word| cli.find_subcommand(word));
    let Some(role) = role.filter(|role| role.get_arguments().any(|it| it.get_id() == FLAG)) else {
        return Ok(arguments);
    };
    let Ok(given) = role.clone().ignore_errors(true).try_get_matches_from(&arguments[1..]) else {
        return Ok(arguments);
    };
    let Some(file) = given.get_one::<PathBuf>(FLAG) else { return Ok(arguments) };
    let text = read_text(file)?;
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let line = line_of(&text, error.span().map_or(0, |span| span.start));
        anyhow!("{}:{line}: {}", file.display(), error.message())
    })?;
    // `check` reads a worker's file, and skips the keys that are about the fleet.
    let owner = cli.find_subcommand("worker").filter(|_| role.get_name() == "check");
    for (key, value) in &table {
        let place = || format!("{}:{}: `{key}`", file.display(), line_of(&text, key.span().start));
        flag_for(owner.unwrap_or(role), key.get_ref()).with_context(place)?;
        let Ok(flag) = flag_for(role, key.get_ref()) else { continue };
        let words =
            words(flag, value.clone(), file.parent().unwrap_or(file)).with_context(place)?;
        let source = given.value_source(flag.get_id().as_str());
        if source.is_none_or(|source| source == ValueSource::DefaultValue) {
            arguments.splice(2..2, words);
        }
    }
    for key in role.get_arguments().filter(|it| it.is_required_set()).map(|it| it.get_id().as_str())
    {
        let is_set = table.contains_key(key) || given.contains_id(key);
        ensure!(is_set, "{}: `{key}`: it is missing", file.display());
    }
    Ok(arguments)
}

/// A small text file, without the byte-order mark that an editor may have added.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
        let text = str::from_utf8(&bytes).ok().context("it is not UTF-8; save it as that")?;
        Ok(coppice_proto::text::strip_bom(text).into())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn line_of(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

fn flag_for<'a>(role: &'a Command, key: &str) -> Result<&'a Arg> {
    let flags = || role.get_arguments().filter(|flag| flag.get_id() != FLAG);
    flags().find(|flag| flag.get_id() == key).with_context(|| {
        let keys = Vec::from_iter(flags().map(|flag| flag.get_id().as_str())).join(", ");
        format!("a {} has no such key; its keys are {keys}", role.get_name())
    })
}

/// The arguments that give `flag` this value. A relative path starts at the file's directory.
fn words(flag: &Arg, value: Value, base_dir: &Path) -> Result<Vec<OsString>> {
    let takes_many = matches!(flag.get_action(), clap::ArgAction::Append);
    let values: Vec<String> = match value {
        Value::Array(items) if takes_many => items.into_iter().map(text).collect(),
        Value::Table(pairs) if takes_many => {
            pairs.into_iter().map(|(name, value)| Ok(format!("{name}={}", text(value)?))).collect()
        }
        value => text(value).map(|text| vec![text]),
    }?;
    let is_path = flag.get_value_hint() == ValueHint::AnyPath;
    let alone = flag.clone().env(None).required(false).requires(Resettable::Reset);
    let mut checker = Command::new("").no_binary_name(true).arg(alone);
    let word = |value: String| {
        ensure!(!value.is_empty(), "it is empty");
        let mut word = OsString::from(format!("--{}=", flag.get_long().unwrap_or_default()));
        word.push(if is_path { base_dir.join(&value) } else { PathBuf::from(&value) });
        checker.try_get_matches_from_mut([&word]).map_err(|error| {
            anyhow!(error.source().map_or_else(|| error.kind().to_string(), ToString::to_string))
        })?;
        Ok(word)
    };
    values.into_iter().map(word).collect()
}

fn text(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Array(_) | Value::Table(_) => bail!("it takes no {} here", value.type_str()),
        other => Ok(other.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use clap::{ArgMatches, CommandFactory};

    use super::*;
    use crate::Cli;

    const GOOD: &str = "name = \"w-1\"\nschedulers = [\"a:1\", \"b:1\"]\nstore = \"file:///s\"\n\
        data_dir = \"data\"\nmemory_overcommit = 1.5\n[labels]\nzone = \"a b\"\n";

    fn worker(file: impl AsRef<[u8]>, flags: &[&str]) -> Result<ArgMatches, String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("worker.toml");
        std::fs::write(&path, file).unwrap();
        let line = ["coppice", "worker", "--config", path.to_str().unwrap()];
        let line = line.iter().chain(flags).map(OsString::from).collect();
        let line = expand_arguments(Cli::command(), line).map_err(|error| format!("{error:#}"))?;
        Ok(Cli::command().try_get_matches_from(line).unwrap().remove_subcommand().unwrap().1)
    }

    fn values(matches: &ArgMatches, key: &str) -> Vec<String> {
        matches.get_raw(key).unwrap().map(|it| it.to_str().unwrap().to_owned()).collect()
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let windows = format!("\u{feff}{}", GOOD.replace('\n', "\r\n"));
        for file in [GOOD.as_bytes(), windows.as_bytes()] {
            let read = worker(file, &[]).unwrap();
            assert_eq!(values(&read, "schedulers"), ["a:1", "b:1"]);
            assert_eq!(values(&read, "labels"), ["zone=a b"]);
            assert_eq!(read.get_one::<f64>("memory_overcommit"), Some(&1.5));
            let beside = read.get_one::<PathBuf>("config").unwrap().with_file_name("data");
            assert_eq!(read.get_one("data_dir"), Some(&beside));
        }
    }

    #[test]
    fn a_flag_replaces_the_files_value() {
        let read = worker(GOOD, &["--schedulers", "c:1", "--name", "w-2"]).unwrap();
        assert_eq!(values(&read, "schedulers"), ["c:1"]);
        assert_eq!(values(&read, "name"), ["w-2"]);
    }

    #[test]
    fn a_mistake_is_named_with_its_file_line_key_and_reason() {
        for (line, expected) in [
            ("lsten = 1", "2: `lsten`: a worker has no such key; its keys are"),
            ("listen = \"nowhere\"", "2: `listen`: invalid socket"),
            ("listen = [1]", "2: `listen`: it takes no array here"),
            ("advertise = \"host\"", "write HOST:PORT"),
            ("cpu_overcommit = nan", "2: `cpu_overcommit`: write a number"),
            ("chunk_cache_mib = -1", "2: `chunk_cache_mib`: -1 is not in 0.."),
            ("cache_dir = \"\"", "2: `cache_dir`: it is empty"),
            ("vmm = qemu", "2: "),
        ] {
            let error = worker(format!("# a\n{line}\n{GOOD}"), &[]).unwrap_err();
            assert!(error.contains("worker.toml:2: ") && error.contains(expected), "{error}");
        }
        assert!(worker("", &[]).unwrap_err().ends_with("worker.toml: `name`: it is missing"));
    }
}
