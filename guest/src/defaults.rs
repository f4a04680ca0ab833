//! What a template says of the commands and files that say nothing themselves.
//!
//! It is kept on the disk, so that it follows every snapshot and boot, and beneath `/proc`, so
//! that the user's tree is the image's alone.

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

const FOLDER: &str = "/proc";
const NAME: &str = "coppice-defaults";

/// The disk's own folder, from before anything was mounted on it.
static BENEATH: OnceLock<File> = OnceLock::new();
static CURRENT: LazyLock<RwLock<Arc<Defaults>>> = LazyLock::new(RwLock::default);

pub fn current() -> Arc<Defaults> {
    CURRENT.read().clone()
}

/// Must come before `/proc` is mounted. Says whether the disk has any.
pub fn load() -> io::Result<bool> {
    fs::create_dir_all(FOLDER)?;
    _ = BENEATH.set(File::open(FOLDER)?);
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

/// It runs as a container's would, and does not keep its sandbox awake.
pub fn start_command() -> Option<RunRequest> {
    let Defaults { start, workdir, .. } = &*current();
    (!start.is_empty()).then(|| RunRequest {
        id: START_COMMAND.into(),
        program: Some(Program::Argv(Argv { items: start.clone() })),
        cwd: if workdir.is_empty() { "/" } else { workdir }.into(),
        ..RunRequest::default()
    })
}

/// A layer may have put anything in its place.
fn open(flags: OFlag) -> io::Result<File> {
    let folder = BENEATH.get().ok_or(io::ErrorKind::NotFound)?;
    let flags = flags | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    Ok(openat(folder, NAME, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
}
