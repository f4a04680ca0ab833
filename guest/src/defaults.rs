//! A template's defaults for commands and file requests: environment, user and working directory.
//!
//! They are kept on the disk, so that they follow every snapshot and boot. The file is hidden under
//! the `/proc` mount, so that users see only the image's own files.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    sync::{Arc, LazyLock, OnceLock},
};

use coppice_proto::{
    agent::{Argv, Defaults, RunRequest, START_COMMAND, run_request::Program},
    limits::AGENT_MESSAGE_BYTES,
};
use nix::{
    fcntl::{OFlag, openat},
    sys::stat::Mode,
};
use parking_lot::RwLock;
use prost::Message;

const DIR: &str = "/proc";
const NAME: &str = "coppice-defaults";

/// The disk's own `/proc` directory, opened before procfs was mounted over it.
static COVERED_DIR: OnceLock<File> = OnceLock::new();
static CURRENT: LazyLock<RwLock<Arc<Defaults>>> = LazyLock::new(RwLock::default);

pub fn current() -> Arc<Defaults> {
    CURRENT.read().clone()
}

/// Loads the defaults, and returns whether the disk has any. Call it before `/proc` is mounted.
pub fn load() -> io::Result<bool> {
    fs::create_dir_all(DIR)?;
    _ = COVERED_DIR.set(File::open(DIR)?);
    let mut bytes = Vec::new();
    match open(OFlag::O_RDONLY) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        file => file?.take(AGENT_MESSAGE_BYTES as u64).read_to_end(&mut bytes)?,
    };
    *CURRENT.write() = Arc::new(Defaults::decode(&*bytes)?);
    Ok(true)
}

pub fn store(defaults: Defaults) -> io::Result<()> {
    open(OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC)?
        .write_all(&defaults.encode_to_vec())?;
    *CURRENT.write() = Arc::new(defaults);
    Ok(())
}

/// The template's start command. It runs as a container's would, and does not keep its sandbox
/// awake.
pub fn start_command() -> Option<RunRequest> {
    let Defaults { start, workdir, .. } = &*current();
    (!start.is_empty()).then(|| RunRequest {
        id: START_COMMAND.into(),
        program: Some(Program::Argv(Argv { items: start.clone() })),
        cwd: if workdir.is_empty() { "/" } else { workdir }.into(),
        ..RunRequest::default()
    })
}

/// Opens the file defensively, since an image layer may have put anything at its path.
fn open(flags: OFlag) -> io::Result<File> {
    let dir = COVERED_DIR.get().ok_or(io::ErrorKind::NotFound)?;
    let flags = flags | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    Ok(openat(dir, NAME, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
}
