//! What each instruction does to the stage that it is in.

use std::{collections::BTreeMap, path::Path};

use super::{
    Action, Files, MountKind, Placement, Planner, Program, Run, mounts::Mounts, recipe::Start,
};
use crate::{
    Digest, Error, Result, Settings,
    archive::normalize,
    dockerfile::{Command, Expander, Instruction},
    error::invalid,
    limits::VALUE_BYTES,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Build arguments that reach `RUN` with no `ARG`, in either case.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"];

pub(super) struct State {
    pub disk: Digest,
    pub settings: Settings,
    /// The `ARG`s, which the build sees and the template does not. Each overrides the `ENV` of its
    /// name, until a later `ENV` removes it from here.
    args: BTreeMap<String, String>,
    has_own_cmd: bool,
    /// Whether a step has left a cache mount's directory on the disk.
    pub has_caches: bool,
}

impl State {
    pub fn absolute(&self, path: &str) -> String {
        format!("/{}", normalize(&Path::new(&self.settings.workdir).join(path)).display())
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        match (command, &self.settings.shell[..]) {
            (Command::Argv(argv), _) => argv.clone(),
            (Command::Shell(text) | Command::Script(text), []) => {
                vec!["/bin/sh".into(), "-c".into(), text.clone()]
            }
            (Command::Shell(text) | Command::Script(text), shell) => {
                shell.iter().chain([text]).cloned().collect()
            }
        }
    }

    /// The bytes of state that a step or a later stage may copy.
    fn size(&self) -> usize {
        let Settings { env, user, workdir, entrypoint, cmd, shell, .. } = &self.settings;
        let variables = env.iter().chain(&self.args).flat_map(|(name, value)| [name, value]);
        let texts = variables.chain([user, workdir]).chain(entrypoint).chain(cmd).chain(shell);
        texts.map(|text| text.len() + 1).sum()
    }
}

impl Planner<'_> {
    pub(super) fn expander<'e>(&'e self, state: &'e State) -> Expander<'e> {
        self.recipe.expander([&state.args, &state.settings.env], &self.cost)
    }

    pub(super) fn begin(&mut self, start: &Start) -> Result<State> {
        let (disk, mut settings) = self.resolve(start)?;
        settings.env.entry("PATH".into()).or_insert_with(|| PATH.into());
        let mut state =
            State { disk, settings, args: BTreeMap::new(), has_own_cmd: false, has_caches: false };
        match start {
            // A stage begins by setting its base's `ENV` again.
            Start::Stage(earlier) => {
                let earlier = &self.stages[earlier];
                (state.args, state.has_caches) = (earlier.args.clone(), earlier.has_caches);
                state.args.retain(|name, _| !state.settings.env.contains_key(name));
            }
            // An image may name a working directory that none of its layers holds.
            Start::Source(super::Source::Image(_)) => {
                let workdir = state.absolute("");
                self.make_dir(&mut state, workdir, String::new())?;
            }
            _ => {}
        }
        self.check_size(&state)?;
        self.cost.spend_retained(state.size())?;
        Ok(state)
    }

    pub(super) fn apply(
        &mut self,
        state: &mut State,
        stage: usize,
        it: &Instruction,
    ) -> Result<()> {
        match it {
            Instruction::Arg(declared) => {
                for (name, default) in declared {
                    let value =
                        self.recipe.argument(name, default.as_deref(), self.expander(state))?;
                    let value = value.or_else(|| self.recipe.globals.get(name).cloned());
                    self.cost.spend(value.as_ref().map_or(0, String::len))?;
                    state.args.extend(value.map(|value| (name.clone(), value)));
                    self.unused.remove(name);
                }
            }
            Instruction::Env(pairs) => {
                // Each sees the variables as they were before the instruction.
                let expander = self.expander(state);
                let pairs = pairs.iter().map(|(name, value)| match expander.word(name)? {
                    name if name.is_empty() || name.contains('=') => {
                        Err(invalid!("`{name:.80}` cannot be a variable's name"))
                    }
                    name => Ok((name, expander.value(value)?)),
                });
                let pairs = pairs.collect::<Result<Vec<_>>>()?;
                for (name, value) in pairs {
                    state.args.remove(&name);
                    state.settings.env.insert(name, value);
                }
            }
            Instruction::Workdir(path) => {
                state.settings.workdir = state.absolute(&self.expander(state).word(path)?);
                let (workdir, user) = (state.settings.workdir.clone(), state.settings.user.clone());
                self.make_dir(state, workdir, user)?;
            }
            Instruction::User(user) => state.settings.user = self.expander(state).word(user)?,
            Instruction::Shell(shell) => state.settings.shell = shell.clone(),
            Instruction::Cmd(command) => {
                (state.settings.cmd, state.has_own_cmd) = (state.argv(command), true);
            }
            Instruction::Entrypoint(command) => {
                state.settings.entrypoint = state.argv(command);
                // An inherited CMD was meant for the old entrypoint.
                if !state.has_own_cmd {
                    state.settings.cmd.clear();
                }
            }
            Instruction::Run { command, mounts, is_offline } => {
                let mounts = self.mounts(state, stage, mounts)?;
                self.run(state, command, mounts, *is_offline)?;
            }
            Instruction::Copy(copy) => self.copy(state, stage, copy)?,
            Instruction::OnBuild(text) => state.settings.on_build.push(text.clone()),
            Instruction::Metadata => {}
            Instruction::Refused(why) => return Err(invalid!("{why}")),
        }
        self.check_size(state)
    }

    fn check_size(&self, state: &State) -> Result<()> {
        if state.size() <= VALUE_BYTES {
            return Ok(());
        }
        let limit = VALUE_BYTES >> 10;
        Err(Error::TooLarge(format!("the variables and settings exceed {limit} KiB together")))
    }

    fn make_dir(&mut self, state: &mut State, destination: String, owner: String) -> Result<()> {
        if destination == "/" {
            return Ok(());
        }
        let to = Placement { destination, is_folder: true, owner, ..Placement::default() };
        self.place(state, Files::Nothing, to, "")
    }

    fn run(
        &mut self,
        state: &mut State,
        command: &Command,
        mounts: Mounts,
        is_offline: bool,
    ) -> Result<()> {
        let program = match command {
            Command::Script(script) => Program::Script(script.clone()),
            command => match state.argv(command) {
                argv if argv.iter().all(|item| item.len() < VALUE_BYTES) => Program::Argv(argv),
                _ => {
                    let limit = VALUE_BYTES >> 10;
                    return Err(invalid!("the command exceeds {limit} KiB; COPY it as a script"));
                }
            },
        };
        let is_proxy = |name: &String| PROXIES.contains(&&*name.to_ascii_lowercase());
        self.unused.retain(|name| !is_proxy(name));
        let proxies = self.recipe.args.iter().filter(|(name, _)| is_proxy(name));
        let env = proxies.chain(&state.settings.env).chain(&state.args);
        let env = env.map(|(name, value)| (name.clone(), value.clone())).collect();
        self.cost.spend_retained(state.size())?;
        let (user, workdir) = (state.settings.user.clone(), state.absolute(""));
        let Mounts { list: mounts, secret_env, content } = mounts;
        state.has_caches |= mounts.iter().any(|mount| matches!(mount.kind, MountKind::Cache(_)));
        let run = Run { program, env, user, workdir, is_offline, mounts, secret_env };
        state.disk = self.push(Some(&state.disk), Action::Run(run), &content)?;
        Ok(())
    }
}
