//! Checks a request to run something, and works out the program, directory and environment.

use std::{
    collections::BTreeMap,
    ffi::{CString, OsStr},
    io::Read,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use coppice_proto::{
    Code, Error, Result,
    agent::{RunRequest, run_request::Program},
};
use nix::{errno::Errno, unistd::gethostname};

use super::spawn::{Failure, Step};
use crate::{
    defaults,
    failure::{quoted, shortened},
    files::open_regular,
    image_setup, trust,
    user::User,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SHELLS: [&str; 4] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh"];
/// The most of a command's arguments that a list shows, so that the longest list fits one message.
const LISTED_BYTES: usize = 1024;

pub struct Launch {
    pub user: User,
    pub program: CString,
    pub cwd: CString,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
}

impl Launch {
    pub fn prepare(request: &RunRequest) -> Result<Self> {
        let ResolvedCommand { user, cwd, argv, program } = ResolvedCommand::find(request)?;
        let template = &defaults::current().env;
        let env = environment(request, template, &user)?;
        image_setup::before_command(&user, &env, &cwd);
        let variable =
            |(name, value): (&String, &String)| c_string("`env`", format!("{name}={value}"));
        Ok(Self {
            program: c_string("the program's name", program)?,
            cwd: c_string("`cwd`", cwd)?,
            argv: argv.iter().map(|item| c_string("an argument", item)).collect::<Result<_>>()?,
            env: env.iter().map(variable).collect::<Result<_>>()?,
            user,
        })
    }

    /// The arguments, cut to a length fit for a list.
    pub fn listed_argv(&self) -> Vec<String> {
        let mut room = LISTED_BYTES;
        let cut = |item: &CString| {
            let listed = (room > 0).then(|| shortened(&item.to_string_lossy(), room))?;
            room = room.saturating_sub(listed.len() + size_of::<String>());
            Some(listed)
        };
        self.argv.iter().map_while(cut).collect()
    }

    pub fn explain(&self, Failure { step, errno }: Failure) -> Error {
        let program = quoted(OsStr::from_bytes(self.program.as_bytes()));
        let cwd = quoted(OsStr::from_bytes(self.cwd.as_bytes()));
        let cause = errno.desc();
        match (step, errno) {
            (_, Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE | Errno::ENOSPC) => {
                Code::LimitExceeded.because(format!(
                    "cannot start {program}: the sandbox is out of processes, memory or open \
                     files ({cause}); end a command first"
                ))
            }
            (Step::ChangeDir, _) => {
                Code::InvalidRequest.because(format!("cannot use {cwd} as `cwd`: {cause}"))
            }
            (Step::Execute, Errno::E2BIG) => Code::InvalidRequest.because(format!(
                "cannot run {program}: an argument is over 128 KiB, or all together are too \
                 long; pass the data as a file or on stdin"
            )),
            (Step::Execute, _) => {
                Code::ProgramNotFound.because(format!("cannot run {program}: {cause}"))
            }
            (Step::Prepare, _) => {
                Code::Internal.because(format!("cannot make a process for {program}: {cause}"))
            }
        }
    }
}

/// What a request's names lead to.
struct ResolvedCommand<'a> {
    user: User,
    cwd: PathBuf,
    argv: Vec<&'a str>,
    program: PathBuf,
}

impl<'a> ResolvedCommand<'a> {
    fn find(request: &'a RunRequest) -> Result<Self> {
        let user = User::find(&request.user)?;
        let cwd = match request.cwd.as_str() {
            // System accounts have homes that do not exist.
            "" if !user.resolve("").is_dir() => PathBuf::from("/"),
            cwd => user.resolve(cwd),
        };
        let argv = match &request.program {
            Some(Program::Shell(script)) => vec![shell()?, "-c", script],
            Some(Program::Argv(argv)) => argv.items.iter().map(String::as_str).collect(),
            None => Vec::new(),
        };
        let Some(name) = argv.first() else {
            return Err(Code::InvalidRequest.because("give `command` or `argv` to run"));
        };
        let defaults = defaults::current();
        let path = request.env.get("PATH").or(defaults.env.get("PATH"));
        let program = search(name, path.map_or(PATH, String::as_str), &cwd)?;
        Ok(Self { user, cwd, argv, program })
    }
}

/// Touches the files that starting the command will. A start blocks the agent's main thread, so this
/// lets another thread do the waiting if they are on a volume whose bucket is slow or away.
pub fn prefetch(request: &RunRequest) {
    // The start itself reports any error.
    if let Ok(ResolvedCommand { cwd, program, .. }) = ResolvedCommand::find(request) {
        _ = cwd.metadata();
        _ = open_regular(&cwd.join(program)).and_then(|mut program| program.read(&mut [0]));
    }
}

fn shell() -> Result<&'static str> {
    SHELLS.into_iter().find(|shell| is_executable(shell.as_ref())).ok_or_else(|| {
        Code::ProgramNotFound.because("the sandbox has neither bash nor /bin/sh; give `argv`")
    })
}

fn search(name: &str, path: &str, cwd: &Path) -> Result<PathBuf> {
    if name.contains('/') {
        return Ok(name.into());
    }
    let mut candidates = path.split(':').map(|dir| cwd.join(dir).join(name));
    candidates.find(|candidate| is_executable(candidate)).ok_or_else(|| {
        Code::ProgramNotFound.because(format!(
            "there is no program {} in PATH {}",
            quoted(name),
            quoted(path)
        ))
    })
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
}

fn environment(
    request: &RunRequest,
    template: &BTreeMap<String, String>,
    user: &User,
) -> Result<BTreeMap<String, String>> {
    let (home, host) = (user.home.to_string_lossy(), gethostname().unwrap_or_default());
    let host = host.to_string_lossy();
    let mut env = BTreeMap::from([
        ("PATH", PATH),
        ("HOME", &home),
        ("HOSTNAME", &host),
        ("USER", &user.name),
        ("LOGNAME", &user.name),
        ("SHELL", &user.shell),
        ("LANG", "C.UTF-8"),
    ]);
    env.extend(trust::VARIABLES);
    if request.pty.is_some() {
        env.insert("TERM", "xterm-256color");
    }
    for (name, value) in template.iter().chain(&request.env) {
        if name.is_empty() || name.contains('=') {
            return Err(Code::InvalidRequest
                .because(format!("{} cannot name an environment variable", quoted(name))));
        }
        env.insert(name, value);
    }
    for (name, saved) in image_setup::SAVED_VARIABLES {
        if let Some(value) = request.env.get(name).or(template.get(name)) {
            env.insert(saved, value);
        }
    }
    Ok(env.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

fn c_string(what: &str, text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_bytes())
        .map_err(|_| Code::InvalidRequest.because(format!("{what} holds a NUL byte")))
}
