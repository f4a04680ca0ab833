//! Keeps a key that may only read out of a guest's `/proc`, which holds the environment and the
//! memory of every process.
//!
//! An agent reads as root and follows symlinks, and the agents in old snapshots cannot be changed.
//! So the gateway resolves the path itself, with `Stat` calls. The guest could lie, or change a link
//! afterwards, but it could as well print its environment. Such a key cannot change the guest.

use std::path::{Component, Path, PathBuf};

use coppice_proto::{
    Code, Result,
    agent::{Entry, PathRequest},
};

use crate::{
    limits::RESOLVED_PATH_PARTS,
    service::{
        agents::{AgentConnection, untrusted},
        check::invalid,
    },
};

/// Refuses a path that leads into `/proc` or through it, and the root directory, which holds it.
pub async fn refuse(agent: &AgentConnection, request: &PathRequest) -> Result<()> {
    // Only the agent knows where a relative path starts.
    let absolute = stat(agent, request.clone()).await?.path;
    let parts = Path::new(&absolute).components();
    if parts.clone().count() > RESOLVED_PATH_PARTS {
        return Err(invalid(format!(
            "with the scope `read`, a path may have at most {RESOLVED_PATH_PARTS} parts"
        )));
    }
    let forbidden =
        || Code::Forbidden.because("to read `/proc` or all of `/` needs the scope `use`");
    let mut real = PathBuf::from("/");
    for part in parts {
        match part {
            Component::Normal(name) => real = follow(agent, real.join(name)).await?,
            Component::ParentDir => _ = real.pop(),
            _ => {}
        }
        if real.starts_with("/proc") {
            return Err(forbidden());
        }
    }
    if real.parent().is_none() { Err(forbidden()) } else { Ok(()) }
}

/// Where a path ends up, given that only its last part can be a symlink.
async fn follow(agent: &AgentConnection, path: PathBuf) -> Result<PathBuf> {
    let request = PathRequest { path: path.to_string_lossy().into(), ..PathRequest::default() };
    let Some(link) = stat(agent, request).await?.link else { return Ok(path) };
    // A link into `/proc` can open a file that has no path, such as one in memory.
    let broken = || Code::NotFound.because(format!("{} is a broken symlink", path.display()));
    Ok(link.resolved.ok_or_else(broken)?.path.into())
}

async fn stat(agent: &AgentConnection, request: PathRequest) -> Result<Entry> {
    untrusted::reply(agent.client().stat(agent.request(request)).await)
}
