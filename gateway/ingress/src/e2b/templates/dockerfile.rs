//! Writes E2B's steps as a Dockerfile. Each step gets the same number of lines, so a line number in
//! the build's log or error identifies its step with no stored state.

use coppice_proto::{BuildId, Result, api::Map};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::files::build_file;
use crate::service::invalid;

/// The first block of lines sets up the base.
const LINES_PER_STEP: usize = 8;
const STEPS: usize = 200;
const USER: &str = "user";
const ADD_TOOLS: &str = include_str!("tools.sh");
const ADD_ACCOUNT: &str = include_str!("account.sh");
/// A Dockerfile cannot spell these, so they come in as arguments.
const LINE_ENDS: [(char, &str); 2] = [('\n', "E2B_LF"), ('\r', "E2B_CR")];

pub enum Base {
    Image(String),
    BuiltIn(String),
    /// One of the tenant's templates.
    Own(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Step {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
    /// This field and the next two are ignored: the client has already acted on them.
    force_upload: Option<bool>,
    resolve_symlinks: Option<bool>,
    gzip: Option<bool>,
}

#[derive(Default)]
pub struct Dockerfile {
    pub text: String,
    pub args: Map,
    pub context: Vec<String>,
    user: String,
    /// Until a `WORKDIR` is set, the working directory is the user's home.
    has_workdir: bool,
}

/// The step that a line belongs to. Steps count from 1, and the base is 0.
pub fn step_at(line: u32) -> usize {
    (line as usize).saturating_sub(1) / LINES_PER_STEP
}

pub fn in_login_shell(script: &str) -> Vec<String> {
    ["/bin/bash", "-l", "-c", script].map(Into::into).into()
}

impl Dockerfile {
    pub fn of(base: &Base, steps: &[Step], build: &BuildId) -> Result<Self> {
        if steps.len() > STEPS {
            return Err(invalid(format!("a build may have at most {STEPS} steps")));
        }
        let mut file = Self::default();
        let lines = file.base_lines(base)?;
        file.add(lines);
        let first_forced = steps.iter().position(|step| step.force == Some(true));
        for (index, step) in steps.iter().enumerate() {
            let in_step = |why| invalid(format!("step {}, {:.20}: {why}", index + 1, step.r#type));
            let mut lines = file.translate(step).map_err(in_step)?;
            if first_forced == Some(index) {
                // The value is unique to this build, so every later step misses the cache.
                lines.insert(0, format!("ARG E2B_BUILD={build}"));
            }
            file.add(lines);
        }
        Ok(file)
    }

    fn add(&mut self, mut lines: Vec<String>) {
        debug_assert!(lines.len() <= LINES_PER_STEP);
        lines.resize(LINES_PER_STEP, String::new());
        self.text.extend(lines.iter().flat_map(|line| [line, "\n"]));
    }

    fn base_lines(&mut self, base: &Base) -> Result<Vec<String>> {
        let source = match base {
            Base::Image(image) => literal(image)?,
            Base::BuiltIn(name) | Base::Own(name) => literal(&format!("template://{name}"))?,
        };
        let mut lines = vec![format!("FROM {source}")];
        if !matches!(base, Base::BuiltIn(_)) {
            lines.extend(["USER root".into(), script(ADD_TOOLS, ""), script(ADD_ACCOUNT, USER)]);
        }
        self.has_workdir = matches!(base, Base::Own(_));
        lines.extend(self.switch_to(USER)?);
        Ok(lines)
    }

    fn translate(&mut self, step: &Step) -> Result<Vec<String>> {
        let args: Vec<_> = step.args.iter().map(String::as_str).collect();
        let run = |command| format!("RUN {}", json!(in_login_shell(command)));
        Ok(match (&*step.r#type.to_ascii_uppercase(), &args[..]) {
            ("RUN", [command] | [command, ""]) => vec![run(command)],
            ("RUN", [command, other]) => vec![user(other)?, run(command), user(&self.user)?],
            ("COPY", [source, destination, options @ ..]) if options.len() <= 2 => {
                vec![self.copy(step, source, destination, options)?]
            }
            ("ENV", pairs) if !pairs.is_empty() && pairs.len() % 2 == 0 => self.env(pairs)?,
            ("WORKDIR", [path]) => {
                // To E2B the first one is relative to the root, and not to the home.
                let root = if std::mem::replace(&mut self.has_workdir, true) { "" } else { "/" };
                vec![format!("WORKDIR {}", literal(&format!("{root}{path}"))?)]
            }
            ("USER", [name]) => {
                let mut lines = Vec::new();
                if is_account(name) && !["root", USER].contains(name) {
                    lines = vec![user("root")?, script(ADD_ACCOUNT, name)];
                }
                [lines, self.switch_to(name)?].concat()
            }
            ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER", _) => {
                return Err(invalid(format!("it cannot take {} arguments", args.len())));
            }
            _ => return Err(invalid("a step is RUN, COPY, ENV, WORKDIR or USER")),
        })
    }

    fn switch_to(&mut self, name: &str) -> Result<Vec<String>> {
        self.user = name.into();
        let mut lines = vec![user(name)?];
        if !self.has_workdir && is_account(name) {
            let home = if name == "root" { "/root".into() } else { format!("/home/{name}") };
            lines.push(format!("WORKDIR {}", literal(&home)?));
        }
        Ok(lines)
    }

    /// The client has packed just what its pattern matches. So what is copied is all that the tar
    /// holds below the pattern's last plain directory.
    fn copy(&mut self, step: &Step, source: &str, to: &str, options: &[&str]) -> Result<String> {
        let hash = step.files_hash.as_deref().ok_or_else(|| invalid("it has no `filesHash`"))?;
        let directory = format!("{}/", build_file(hash)?);
        let plain = source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{']));
        let from = format!("{directory}{}", plain.collect::<Vec<_>>().join("/"));
        if !self.context.contains(&directory) {
            self.context.push(directory);
        }
        let given = |index: usize| options.get(index).copied().filter(|it| !it.is_empty());
        let mut line = format!("COPY --chown={}", literal(given(0).unwrap_or(&self.user))?);
        if let Some(mode) = given(1) {
            line = format!("{line} --chmod={}", literal(mode)?);
        }
        Ok(format!("{line} {}", json!([literal(&from)?, literal(to)?])))
    }

    /// A value's `$NAME` is expanded, as it is by E2B.
    fn env(&mut self, pairs: &[&str]) -> Result<Vec<String>> {
        let (mut lines, mut env) = (Vec::new(), String::from("ENV"));
        for &[name, value] in pairs.as_chunks().0 {
            if name.is_empty() || name.contains(|it: char| it == '=' || it.is_whitespace()) {
                return Err(invalid(format!("{name:.80?} cannot be a variable's name")));
            }
            let mut value = escaped(value, &['\\', '"']);
            for (end, argument) in LINE_ENDS {
                if value.contains(end) && self.args.insert(argument.into(), end.into()).is_none() {
                    lines.push(format!("ARG {argument}"));
                }
                value = value.replace(end, &format!("${{{argument}}}"));
            }
            env = format!("{env} {}=\"{value}\"", literal(name)?);
        }
        lines.push(env);
        Ok(lines)
    }
}

/// Whether this is a plain user name, and not a uid or `user:group`.
fn is_account(name: &str) -> bool {
    !name.is_empty() && !name.contains(':') && name.parse::<u32>().is_err()
}

fn user(name: &str) -> Result<String> {
    Ok(format!("USER {}", literal(name)?))
}

/// The shebang is removed because the log shows the script's start, which is then its comment.
fn script(text: &str, argument: &str) -> String {
    let text = text.trim_start_matches("#!/bin/sh\n");
    format!("RUN {}", json!(["/bin/sh", "-c", text, "sh", argument]))
}

/// Quotes the text as one Dockerfile word, with no expansion.
fn literal(text: &str) -> Result<String> {
    if text.is_empty() || text.contains(char::is_control) {
        return Err(invalid(format!("{text:.80?} is empty, or holds a control character")));
    }
    let is_plain = |it: char| it.is_alphanumeric() || "/._-:@".contains(it);
    if text.chars().all(is_plain) && !text.starts_with('-') {
        return Ok(text.into());
    }
    Ok(format!("\"{}\"", escaped(text, &['\\', '"', '$'])))
}

fn escaped(text: &str, special: &[char]) -> String {
    let escape = |it: char| special.contains(&it).then_some('\\').into_iter().chain([it]);
    text.chars().flat_map(escape).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn write(steps: Value) -> Result<Dockerfile> {
        let steps: Vec<Step> = serde_json::from_value(steps).unwrap();
        Dockerfile::of(&Base::BuiltIn("base".into()), &steps, &BuildId::random())
    }

    /// Each line that is not blank, after its step.
    fn lines(steps: Value) -> Vec<String> {
        let text = write(steps).unwrap().text;
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty());
        lines.map(|(number, line)| format!("{} {line}", step_at(number))).collect()
    }

    #[test]
    fn every_line_maps_back_to_its_step() {
        let steps = json!([
            {"type": "RUN", "args": ["a\nb", "root"]},
            {"type": "COPY", "args": ["src/**/*.py", "my $app/", "", "0755"], "filesHash": "f0"},
            {"type": "ENV", "args": ["A", "$B \"c\"\n"]},
        ]);
        let expected = [
            "0 FROM template://base",
            "0 USER user",
            "0 WORKDIR /home/user",
            "1 USER root",
            r#"1 RUN ["/bin/bash","-l","-c","a\nb"]"#,
            "1 USER user",
            r#"2 COPY --chown=user --chmod=0755 ["e2b:f0/src","\"my \\$app/\""]"#,
            "3 ARG E2B_LF",
            r#"3 ENV A="$B \"c\"${E2B_LF}""#,
        ];
        assert_eq!(lines(steps), expected);
    }

    #[test]
    fn a_step_that_cannot_be_written_is_refused_by_its_number() {
        for (kind, args) in [
            ("USER", json!(["a\nRUN b"])),
            ("WORKDIR", json!([])),
            ("ENV", json!(["A B", "c"])),
            ("COPY", json!(["a", "b"])),
            ("ADD", json!(["a", "b"])),
        ] {
            let error = write(json!([{"type": kind, "args": args}])).err().unwrap();
            assert!(error.message.starts_with(&format!("step 1, {kind}: ")), "{error}");
        }
    }
}
