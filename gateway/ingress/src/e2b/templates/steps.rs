//! Translates the steps of an E2B build into the instructions that a worker runs. One step may take
//! several instructions, and each carries the step's number, for the build's log and its errors.

use coppice_proto::{
    BuildId, Result,
    cluster::{
        Argv, Instruction, Steps,
        instruction::{CopyFiles, Kind, Variable, Variables},
        steps,
    },
};
use serde::{Deserialize, Serialize};

use super::files::build_file;
use crate::service::invalid;

const MAX_STEPS: usize = 200;
/// The account that E2B's clients expect.
const USER: &str = "user";
const ADD_TOOLS: &str = include_str!("tools.sh");
const ADD_ACCOUNT: &str = include_str!("account.sh");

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

pub fn translate(base: &Base, steps: &[Step], build: &BuildId) -> Result<Steps> {
    if steps.len() > MAX_STEPS {
        return Err(invalid(format!("a build may have at most {MAX_STEPS} steps")));
    }
    let mut translator = Translator::on(base)?;
    let first_forced = steps.iter().position(|step| step.force == Some(true));
    for (index, step) in steps.iter().enumerate() {
        translator.step += 1;
        if first_forced == Some(index) {
            // The value is unique to this build, so every later command misses the cache.
            let variable = Variable { name: "E2B_BUILD".into(), value: build.to_string() };
            translator.push("ARG", "E2B_BUILD", Kind::Arg(variable));
        }
        let in_step = |why| invalid(format!("step {}, {:.20}: {why}", index + 1, step.r#type));
        translator.add(step).map_err(in_step)?;
    }
    Ok(translator.output)
}

pub fn in_login_shell(script: &str) -> Argv {
    Argv { items: ["/bin/bash", "-l", "-c", script].map(Into::into).into() }
}

#[derive(Default)]
struct Translator {
    output: Steps,
    /// The number of the current step. Steps count from 1, and 0 prepares the base.
    step: u32,
    user: String,
    /// Until a `WORKDIR` is set, the working directory is the user's home.
    has_workdir: bool,
}

impl Translator {
    fn on(base: &Base) -> Result<Self> {
        let mut this = Self { has_workdir: matches!(base, Base::Own(_)), ..Self::default() };
        this.output.base = Some(match base {
            Base::Image(image) => steps::Base::Image(checked(image)?),
            Base::BuiltIn(name) | Base::Own(name) => steps::Base::Template(checked(name)?),
        });
        if !matches!(base, Base::BuiltIn(_)) {
            this.run_as("root")?;
            this.run_script("(add the programs that E2B's clients need)", ADD_TOOLS, "");
            this.add_account(USER);
        }
        this.switch_to(USER)?;
        Ok(this)
    }

    fn add(&mut self, step: &Step) -> Result<()> {
        let args: Vec<_> = step.args.iter().map(String::as_str).collect();
        match (&*step.r#type.to_ascii_uppercase(), &args[..]) {
            ("RUN", [command] | [command, ""]) => self.run(command),
            ("RUN", [command, user]) => {
                self.run_as(user)?;
                self.run(command);
                self.run_as(&self.user.clone())?;
            }
            ("COPY", [source, destination, options @ ..]) if options.len() <= 2 => {
                self.copy(step, source, destination, options)?;
            }
            ("ENV", pairs) if !pairs.is_empty() && pairs.len() % 2 == 0 => self.env(pairs)?,
            ("WORKDIR", [path]) => {
                // To E2B the first one is relative to the root, and not to the home.
                let root = if std::mem::replace(&mut self.has_workdir, true) { "" } else { "/" };
                self.workdir(&format!("{root}{path}"))?;
            }
            ("USER", [name]) => {
                if is_account(name) && !["root", USER].contains(name) {
                    self.run_as("root")?;
                    self.add_account(name);
                }
                self.switch_to(name)?;
            }
            ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER", _) => {
                return Err(invalid(format!("it cannot take {} arguments", args.len())));
            }
            _ => return Err(invalid("a step is RUN, COPY, ENV, WORKDIR or USER")),
        }
        Ok(())
    }

    /// The log shows the instruction as `keyword` and the start of `detail`, on one line.
    fn push(&mut self, keyword: &str, detail: &str, kind: Kind) {
        let detail = Vec::from_iter(detail.split_whitespace()).join(" ");
        let title = format!("{keyword} {detail:.120}");
        self.output.instructions.push(Instruction { step: self.step, title, kind: Some(kind) });
    }

    fn run(&mut self, command: &str) {
        self.push("RUN", command, Kind::Run(in_login_shell(command)));
    }

    fn run_script(&mut self, purpose: &str, script: &str, argument: &str) {
        let script = script.trim_start_matches("#!/bin/sh\n");
        let items = ["/bin/sh", "-c", script, "sh", argument].map(Into::into).into();
        self.push("RUN", purpose, Kind::Run(Argv { items }));
    }

    fn add_account(&mut self, name: &str) {
        self.run_script(&format!("(add the account {name})"), ADD_ACCOUNT, name);
    }

    fn run_as(&mut self, name: &str) -> Result<()> {
        self.push("USER", name, Kind::User(checked(name)?));
        Ok(())
    }

    fn workdir(&mut self, path: &str) -> Result<()> {
        self.push("WORKDIR", path, Kind::Workdir(checked(path)?));
        Ok(())
    }

    /// Makes `name` the user of all later steps, and of the template.
    fn switch_to(&mut self, name: &str) -> Result<()> {
        self.user = name.into();
        self.run_as(name)?;
        match name {
            _ if self.has_workdir || !is_account(name) => Ok(()),
            "root" => self.workdir("/root"),
            _ => self.workdir(&format!("/home/{name}")),
        }
    }

    /// The client has packed just what its pattern matches. So what is copied is all that the tar
    /// holds below the pattern's last plain directory.
    fn copy(&mut self, step: &Step, pattern: &str, to: &str, options: &[&str]) -> Result<()> {
        let hash = step.files_hash.as_deref().ok_or_else(|| invalid("it has no `filesHash`"))?;
        let directory = format!("{}/", build_file(hash)?);
        let plain = pattern.split('/').take_while(|part| !part.contains(['*', '?', '[', '{']));
        let given = |index: usize| options.get(index).copied().filter(|it| !it.is_empty());
        let copy = CopyFiles {
            source: checked(&format!("{directory}{}", Vec::from_iter(plain).join("/")))?,
            destination: checked(to)?,
            owner: checked(given(0).unwrap_or(&self.user))?,
            mode: given(1).map(checked).transpose()?,
        };
        if !self.output.context.contains(&directory) {
            self.output.context.push(directory);
        }
        self.push("COPY", &format!("{pattern} {to}"), Kind::Copy(copy));
        Ok(())
    }

    fn env(&mut self, pairs: &[&str]) -> Result<()> {
        let mut items = Vec::new();
        for &[name, value] in pairs.as_chunks().0 {
            if name.is_empty() || name.contains(|it: char| it == '=' || it.is_whitespace()) {
                return Err(invalid(format!("{name:.80?} cannot be a variable's name")));
            }
            if value.contains('\0') {
                return Err(invalid(format!("the value of {name:.80} holds a NUL")));
            }
            items.push(Variable { name: checked(name)?, value: value.into() });
        }
        let names = Vec::from_iter(items.iter().map(|it| &*it.name)).join(" ");
        self.push("ENV", &names, Kind::Env(Variables { items }));
        Ok(())
    }
}

/// Whether this is a plain user name, and not a uid or `user:group`.
fn is_account(name: &str) -> bool {
    !name.is_empty() && !name.contains(':') && name.parse::<u32>().is_err()
}

/// Checks a name or a path.
fn checked(text: &str) -> Result<String> {
    if text.is_empty() || text.contains(char::is_control) {
        return Err(invalid(format!("{text:.80?} is empty, or holds a control character")));
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn on_base(steps: Value) -> Result<Steps> {
        let steps: Vec<Step> = serde_json::from_value(steps).unwrap();
        translate(&Base::BuiltIn("base".into()), &steps, &BuildId::random())
    }

    #[test]
    fn each_instruction_has_its_steps_number_and_its_text_unchanged() {
        let steps = on_base(json!([
            {"type": "RUN", "args": ["a\nb", "root"]},
            {"type": "COPY", "args": ["src/**/*.py", "my $app/", "", "0755"], "filesHash": "f0"},
            {"type": "ENV", "args": ["A", "$B \"c\"\n"]},
        ]));
        let copy = CopyFiles {
            source: "e2b:f0/src".into(),
            destination: "my $app/".into(),
            owner: "user".into(),
            mode: Some("0755".into()),
        };
        let variable = Variable { name: "A".into(), value: "$B \"c\"\n".into() };
        let expected = [
            (0, Kind::User("user".into())),
            (0, Kind::Workdir("/home/user".into())),
            (1, Kind::User("root".into())),
            (1, Kind::Run(in_login_shell("a\nb"))),
            (1, Kind::User("user".into())),
            (2, Kind::Copy(copy)),
            (3, Kind::Env(Variables { items: vec![variable] })),
        ];
        let Steps { instructions, context, .. } = steps.unwrap();
        assert_eq!(instructions[3].title, "RUN a b");
        let found = Vec::from_iter(instructions.into_iter().map(|it| (it.step, it.kind.unwrap())));
        assert_eq!(found, expected);
        assert_eq!(context, ["e2b:f0/"]);
    }

    #[test]
    fn a_bad_step_is_refused_by_its_number() {
        for (kind, args) in [
            ("USER", json!(["a\nRUN b"])),
            ("WORKDIR", json!([])),
            ("ENV", json!(["A B", "c"])),
            ("ENV", json!(["A", "b\0"])),
            ("COPY", json!(["a", "b"])),
            ("ADD", json!(["a", "b"])),
        ] {
            let error = on_base(json!([{"type": kind, "args": args}])).err().unwrap();
            assert!(error.message.starts_with(&format!("step 1, {kind}: ")), "{error}");
        }
    }
}
