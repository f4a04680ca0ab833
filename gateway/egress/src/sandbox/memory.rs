//! A limit on the memory that a sandbox's connections hold, here and in the kernel.
//!
//! A guest and its server can fill buffers of many kinds, most of them inside libraries. Sizes that
//! were safe when all are full would be too small to be fast. So what each connection really holds
//! is measured, and past the limit, the one that holds most is ended.

use std::{
    collections::HashMap,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    time::Duration,
};

use coppice_proto::network::Host;
use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::Notify, time::sleep};

use super::{Protocol, Sandbox, TaskGroup};
use crate::{refusal::Refusal, tcp::socket_memory};

/// How often the kernel is asked about each socket.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Memory {
    accounts: Mutex<Accounts>,
    opened: Notify,
}

#[derive(Default)]
struct Accounts {
    entries: HashMap<u64, Entry>,
    next_id: u64,
    /// The sum over all entries.
    total: usize,
}

struct Entry {
    heap: usize,
    kernel: usize,
    /// Each socket is taken off the list before it is closed.
    sockets: Vec<RawFd>,
    host: Host,
    port: u16,
    tasks: TaskGroup,
}

/// What one guest connection holds, with the connections to servers that were made for it.
pub struct MemoryAccount {
    sandbox: Arc<Sandbox>,
    id: u64,
}

impl MemoryAccount {
    /// `tasks` are cancelled if the connection is ended for holding too much.
    pub fn open(sandbox: &Arc<Sandbox>, host: Host, port: u16, tasks: TaskGroup) -> Self {
        let mut accounts = sandbox.memory.accounts.lock();
        let id = accounts.next_id;
        accounts.next_id += 1;
        let entry = Entry { heap: 0, kernel: 0, sockets: Vec::new(), host, port, tasks };
        accounts.entries.insert(id, entry);
        sandbox.memory.opened.notify_one();
        Self { sandbox: sandbox.clone(), id }
    }

    pub fn set_heap(&self, bytes: usize) {
        let mut accounts = self.sandbox.memory.accounts.lock();
        let Accounts { entries, total, .. } = &mut *accounts;
        let Some(entry) = entries.get_mut(&self.id) else { return };
        *total = *total - entry.heap + bytes;
        entry.heap = bytes;
        accounts.enforce_limit(&self.sandbox);
    }

    pub fn add_socket(&self, tcp: &TcpStream) {
        self.with_sockets(|sockets| sockets.push(tcp.as_raw_fd()));
    }

    pub fn remove_socket(&self, tcp: &TcpStream) {
        self.with_sockets(|sockets| sockets.retain(|&it| it != tcp.as_raw_fd()));
    }

    fn with_sockets(&self, change: impl FnOnce(&mut Vec<RawFd>)) {
        if let Some(entry) = self.sandbox.memory.accounts.lock().entries.get_mut(&self.id) {
            change(&mut entry.sockets);
        }
    }
}

impl Drop for MemoryAccount {
    fn drop(&mut self) {
        self.sandbox.memory.accounts.lock().close(self.id);
    }
}

/// Polls the memory in the kernel's socket buffers. A sandbox with no connection costs no wake-up.
pub async fn poll_socket_memory(sandbox: &Sandbox) {
    let Memory { accounts, opened } = &sandbox.memory;
    loop {
        while accounts.lock().entries.is_empty() {
            opened.notified().await;
        }
        sleep(POLL_INTERVAL).await;
        let mut accounts = accounts.lock();
        for entry in accounts.entries.values_mut() {
            entry.kernel = entry.sockets.iter().map(|&socket| socket_memory(socket)).sum();
        }
        accounts.total = accounts.entries.values().map(Entry::held).sum();
        accounts.enforce_limit(sandbox);
    }
}

impl Accounts {
    fn enforce_limit(&mut self, sandbox: &Sandbox) {
        let limit_mib = sandbox.gateway.limits.memory_mib;
        while self.total > (limit_mib as usize) << 20 {
            let largest = self.entries.iter().max_by_key(|(_, entry)| entry.held());
            let Some(entry) = largest.map(|(&id, _)| id).and_then(|id| self.close(id)) else {
                return;
            };
            let why = Refusal::TooMuchMemory(limit_mib);
            sandbox.log.refused(Protocol::Tcp, &entry.host, entry.port, &why);
            entry.tasks.cancel();
        }
    }

    fn close(&mut self, id: u64) -> Option<Entry> {
        self.entries.remove(&id).inspect(|entry| self.total -= entry.held())
    }
}

impl Entry {
    fn held(&self) -> usize {
        self.heap + self.kernel
    }
}
