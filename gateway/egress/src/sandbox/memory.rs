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

use super::{Protocol, Sandbox, Tasks};
use crate::{refusal::Refusal, tcp::held_by};

/// How often the kernel is asked about each socket.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Memory {
    books: Mutex<Books>,
    opened: Notify,
}

#[derive(Default)]
struct Books {
    entries: HashMap<u64, Entry>,
    next_id: u64,
    /// Of all entries.
    total: usize,
}

struct Entry {
    heap: usize,
    kernel: usize,
    /// Each is taken off the list before it is closed.
    sockets: Vec<RawFd>,
    host: Host,
    port: u16,
    tasks: Tasks,
}

/// What one guest connection holds, with the connections to servers that were made for it.
pub struct Account {
    sandbox: Arc<Sandbox>,
    id: u64,
}

impl Account {
    /// `tasks` are cancelled if it must give way.
    pub fn open(sandbox: &Arc<Sandbox>, host: Host, port: u16, tasks: Tasks) -> Self {
        let mut books = sandbox.memory.books.lock();
        let id = books.next_id;
        books.next_id += 1;
        let entry = Entry { heap: 0, kernel: 0, sockets: Vec::new(), host, port, tasks };
        books.entries.insert(id, entry);
        sandbox.memory.opened.notify_one();
        Self { sandbox: sandbox.clone(), id }
    }

    pub fn set_heap(&self, bytes: usize) {
        let mut books = self.sandbox.memory.books.lock();
        let Books { entries, total, .. } = &mut *books;
        let Some(entry) = entries.get_mut(&self.id) else { return };
        *total = *total - entry.heap + bytes;
        entry.heap = bytes;
        books.settle(&self.sandbox);
    }

    pub fn add_socket(&self, tcp: &TcpStream) {
        self.with_sockets(|sockets| sockets.push(tcp.as_raw_fd()));
    }

    pub fn remove_socket(&self, tcp: &TcpStream) {
        self.with_sockets(|sockets| sockets.retain(|&it| it != tcp.as_raw_fd()));
    }

    fn with_sockets(&self, change: impl FnOnce(&mut Vec<RawFd>)) {
        if let Some(entry) = self.sandbox.memory.books.lock().entries.get_mut(&self.id) {
            change(&mut entry.sockets);
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.sandbox.memory.books.lock().close(self.id);
    }
}

/// Keeps the kernel's share up to date. A sandbox with no connection costs no wake-up.
pub async fn audit(sandbox: &Sandbox) {
    let Memory { books, opened } = &sandbox.memory;
    loop {
        while books.lock().entries.is_empty() {
            opened.notified().await;
        }
        sleep(AUDIT_INTERVAL).await;
        let mut books = books.lock();
        for entry in books.entries.values_mut() {
            entry.kernel = entry.sockets.iter().map(|&socket| held_by(socket)).sum();
        }
        books.total = books.entries.values().map(Entry::held).sum();
        books.settle(sandbox);
    }
}

impl Books {
    fn settle(&mut self, sandbox: &Sandbox) {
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
