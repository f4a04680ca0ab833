//! The holder: a small process that keeps the mount alive, and a server running on it.
//!
//! An upgrade is a kill followed by the start of another program, so there is only one way for a
//! server to be replaced. The holder never touches the mount, since nobody may be serving it.

use std::{
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    ptr,
    time::{Duration, Instant},
};

use nix::{
    libc,
    poll::{PollFd, PollFlags, poll},
};
use prost::Message;

use crate::{
    Config, Error, Result,
    endpoints::Endpoints,
    handover::{FIRST_START, Program, Role, SharedDescriptors, UPGRADE},
    mount,
    peer::Peer,
    wire,
};

/// How often the holder looks for a server that has died without exiting.
const TICK_MS: u8 = 50;
/// The time between the starts of two servers. It doubles while they fail to get ready.
const MIN_START_INTERVAL: Duration = Duration::from_millis(50);
const MAX_START_INTERVAL: Duration = Duration::from_secs(2);
const READY_TIMEOUT: Duration = Duration::from_secs(60);
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

struct Holder<'a> {
    shared: &'a SharedDescriptors,
    /// What the last good server ran.
    program: Program,
    server: Option<Peer>,
}

/// Holds a pager until its connection to the kernel ends, and then removes its mount and files.
/// `server` is the one that already runs, if this holder replaces another.
pub fn run(config: &Config, shared: &SharedDescriptors, server: Option<Peer>) -> Result<()> {
    let is_replacement = server.is_some();
    let held = hold(shared, server).map_err(Error::at("hold the pager on", &config.mount));
    if is_replacement && held.is_err() {
        // The server is unharmed, and starts another holder.
        return held;
    }
    let unmounted = mount::unmount(&config.mount).map_err(Error::at("unmount", &config.mount));
    Endpoints::of(&config.socket).remove();
    held.and(unmounted)
}

fn hold(shared: &SharedDescriptors, server: Option<Peer>) -> io::Result<()> {
    disable_numa_balancing();
    let mut holder = Holder { shared, program: Program::current()?, server };
    match holder.server {
        // A client takes the last process that called `listen` for the pager.
        Some(_) => {
            _ = nix::sys::socket::listen(&shared.control, nix::sys::socket::Backlog::MAXCONN)
        }
        None => holder.server = Some(start(&holder.program, FIRST_START, shared)?),
    }
    holder.supervise();
    if let Some(server) = holder.server {
        server.exits_within(EXIT_TIMEOUT);
        server.stop();
    }
    Ok(())
}

impl Holder<'_> {
    fn supervise(&mut self) {
        let (mut next_start, mut interval) = (Instant::now(), MIN_START_INTERVAL);
        loop {
            self.server.take_if(|server| server.has_stopped());
            if !self.shared.queues.iter().all(|queue| queue.is_connected()) {
                return;
            }
            if self.server.is_none() && Instant::now() >= next_start {
                let began = Instant::now();
                let started = start(&self.program, "crash", self.shared);
                interval = match &started {
                    Ok(_) => MIN_START_INTERVAL,
                    Err(error) => {
                        tracing::error!(%error, "cannot start a server; guests wait for one");
                        MAX_START_INTERVAL.min(interval * 2)
                    }
                };
                (self.server, next_start) = (started.ok(), began + interval);
            }
            if let Some(client) = self.wait_for_event() {
                let error = self.upgrade(&client).err().map(|error| error.to_string());
                // A worker that has died needs no answer.
                _ = (&client).write_all(&wire::Upgraded { error }.encode_length_delimited_to_vec());
            }
        }
    }

    /// Waits for the server's exit, the next tick, or a client, which it returns.
    fn wait_for_event(&self) -> Option<UnixStream> {
        let mut events = vec![PollFd::new(self.shared.upgrades.as_fd(), PollFlags::POLLIN)];
        events.extend(self.server.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::empty())));
        poll(&mut events, TICK_MS).ok()?;
        events[0].any()?.then(|| Some(self.shared.upgrades.accept().ok()?.0))?
    }

    /// Replaces the server. If the new program fails to start, the old one is started again.
    fn upgrade(&mut self, client: &UnixStream) -> io::Result<()> {
        let mut request = Vec::new();
        client.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        client.take(wire::MAX_REQUEST as u64).read_to_end(&mut request)?;
        let program = Program::open(wire::Upgrade::decode_length_delimited(&request[..])?)?;
        if let Some(server) = self.server.take() {
            tracing::info!("killing the server, to start a worker's program in its place");
            server.stop();
        }
        self.server = Some(start(&program, UPGRADE, self.shared)?);
        self.program = program;
        Ok(())
    }
}

fn start(program: &Program, cause: &str, shared: &SharedDescriptors) -> io::Result<Peer> {
    let server = program.start(&Role::Server { cause: cause.into() }, shared)?;
    match server.wait_until_ready(READY_TIMEOUT) {
        Ok(()) => Ok(server),
        Err(error) => {
            server.stop();
            Err(error)
        }
    }
}

/// NUMA balancing unmaps pages to see who uses them, and a kill fails the request whose buffer is
/// unmapped. It leaves out processes with an explicit policy, which servers inherit from here.
fn disable_numa_balancing() {
    // SAFETY: This policy takes no set of nodes. A kernel without NUMA refuses the call.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_LOCAL, ptr::null::<u64>(), 0u64) };
}
